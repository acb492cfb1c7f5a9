"""Run jobs on a model whose weights are here."""

import copy
import gc
import os
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import psutil
import torch

from steerguard.core.errors import InputError
from steerguard.core.hashing import Spelled, digest
from steerguard.core.plan import ExecutionPlan
from steerguard.core.stamp import Stamp
from steerguard.engine import anatomy, loading, twin
from steerguard.engine.backend import (
    SMALLEST_PASS,
    Backend,
    Findings,
    Identity,
    Job,
    Outcome,
    Request,
    Runner,
    Waiting,
    halved,
    is_out_of_memory,
    log,
)
from steerguard.engine.caching import branching, stepping
from steerguard.engine.caching.memory import PromptMemory
from steerguard.engine.caching.tree import TreeCache
from steerguard.engine.cpu import attention, decoding, linear
from steerguard.engine.cpu.head import fused_head
from steerguard.engine.jobs import probe
from steerguard.engine.jobs.types import Budget, ModelLayout

# Products gain from a long pass, while dense attention and the logits' memory grow with it.
GPU_PASS = 4096
FAST_CPU_PASS = 1536
PLAIN_CPU_PASS = 512
# The arithmetic in one request, some ten seconds' worth, and the bounds on its tokens.
CPU_REQUEST_OPERATIONS = 4e12
GPU_REQUEST_OPERATIONS = 1e15
FEWEST_REQUEST_TOKENS = 1024
MOST_REQUEST_TOKENS = 32_768


class Local(Backend):
    """`source` is a hub name, a folder, or the user's (model, tokenizer)."""

    def __init__(
        self, source: Any, revision: str | None, device: str | None, dtype: str | None
    ) -> None:
        self._model: Any = None
        self._prepared: Prepared | None = None
        if isinstance(source, str | os.PathLike):
            self._placement = loading.placement(device, dtype)
            self._checkpoint = checkpoint = loading.Checkpoint.open(os.fspath(source), revision)
            super().__init__(
                checkpoint.name,
                checkpoint.commit,
                checkpoint.config,
                checkpoint.tokenizer(),
                checkpoint.stops(),
            )
            return
        if device or dtype or revision:
            raise InputError(
                "your own model is left as it is: "
                "set its device, dtype and revision when you load it"
            )
        self._model, tokenizer = source
        config = self._model.config
        name = config.name_or_path or type(self._model).__name__
        stops = getattr(getattr(self._model, "generation_config", None), "eos_token_id", None)
        super().__init__(name, getattr(config, "_commit_hash", None), config, tokenizer, stops)

    @property
    def model(self) -> Any:
        with self.lock:
            if self._model is None:
                self._model = self._checkpoint.weights(*self._placement)
            return self._model

    def runner(self, waiting: Waiting) -> "LocalRunner":
        return LocalRunner(self)

    def prepared(self) -> "Prepared":
        """The twin of the model as it is now. The user may change theirs between two calls."""
        with self.lock:
            model = anatomy.unwrapped(self.model)
            fingerprint = twin.fingerprint(model)
            if self._prepared is None or self._prepared.fingerprint != fingerprint:
                self._prepared = None
                self._prepared = Prepared(self, model, fingerprint)
            return self._prepared


class Prepared:
    """A twin, wrapped for tracing, with the plan that a trial has found for it."""

    def __init__(self, backend: Local, model: Any, fingerprint: object) -> None:
        from nnsight import TransformersModel

        self.fingerprint = fingerprint
        self._backend = backend
        self.twin = twin.twin_of(model)
        self.device = self.twin.device
        on_cpu = uses_cpu_kernels(self.device)
        self._uses_onednn = on_cpu and linear.install(self.twin) and linear.uses_onednn()
        self._has_tiles = on_cpu and attention.install(self.twin)
        self._head = fused_head(self.twin) if on_cpu else None
        if on_cpu:
            # Once glibc has freed a block this large, it keeps one layer's memory for the next.
            torch.empty(31 * 2**20, dtype=torch.uint8)
        placement = {} if getattr(self.twin, "hf_device_map", None) else {"device": self.device}
        self._traced = TransformersModel(
            self.twin, task="text-generation", tokenizer=backend.private_tokenizer, **placement
        )

    def budget(self) -> Budget:
        if self.device.type != "cpu":
            fastest = GPU_PASS
        else:
            fastest = FAST_CPU_PASS if self._has_tiles and self._head else PLAIN_CPU_PASS
        return self._backend.budget(fastest, _free_bytes(self.device), self.twin.dtype.itemsize)

    def run(
        self, job: Job[Request, Outcome], layout: ModelLayout, request: Request, budget: Budget
    ) -> Outcome:
        # nnsight is not thread-safe. The lock is per request, so a long call lets short ones by.
        with self._backend.lock, twin.frozen(self.twin), torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*was never reached")  # all rows ended early
            return job(self._traced, layout, request, budget)

    @cached_property
    def findings(self) -> Findings:
        backend = self._backend
        request = backend.probe_request()
        layout = backend.unsurveyed_layout(self.twin, self.device)
        survey = self.run(probe.survey, layout, request, self.budget())
        layout = backend.with_survey(layout, survey)
        layout["tree_cache"] = TreeCache
        layout["prompt_memory"] = PromptMemory(0, self.device)  # each call puts in its own
        layout["fused_head"] = self._head
        if self._has_tiles and not survey["packs"]:
            attention.uninstall(self.twin)
            self._has_tiles = False
        if self._has_tiles and self.run(stepping.can_share_prefix, layout, request, self.budget()):
            layout["fewest_spared"] = decoding.FEWEST_SPARED
        if survey["packs"]:
            ways = {"scorer": "packed", "decoder": "tree"}
        elif self.run(branching.is_exact, layout, request, self.budget()):
            ways = {"scorer": "branched", "decoder": "cache"}
        else:
            ways = {"scorer": "sequences", "decoder": "generate"}
        implementation = anatomy.text_config(self.twin)._attn_implementation
        kernels = {
            "head": "fused" if self._head else "logits",
            "attention": "tiled" if self._has_tiles else implementation,
            "products": "onednn" if self._uses_onednn else "torch",
        }
        limits = {
            "last_fork": layout["last_fork"],
            "length_limit": anatomy.length_limit(backend.config),
        }
        plan = ExecutionPlan.model_validate({**ways, **kernels, **limits})
        log.info("%s runs with %s", backend.shape.name, plan)
        return Findings(layout, plan)

    @cached_property
    def refusal_of_gradients(self) -> str | None:
        request = self._backend.probe_request()
        return self.run(probe.refusal_of_gradients, self.findings.layout, request, self.budget())

    def behaviour(self) -> bytes:
        """The logits for a few tokens, which show what hooks and adapters do."""
        tokens = torch.tensor([self._backend.probe_request()["tokens"]], device=self.device)
        with self._backend.lock, torch.no_grad():
            logits = self.twin(tokens, use_cache=False).logits
        return bytes(logits.float().cpu().numpy())


class LocalRunner(Runner):
    backend: Local

    def __init__(self, backend: Local) -> None:
        self.backend = backend

    @cached_property
    def _prepared(self) -> Prepared:
        return self.backend.prepared()

    @cached_property
    def _budget(self) -> Budget:
        return self._prepared.budget()

    @cached_property
    def _prompt_memory(self) -> PromptMemory:
        return PromptMemory(self._budget["cache_tokens"], self._prepared.device)

    def afresh(self) -> "LocalRunner":
        runner = copy.copy(self)
        vars(runner).pop("_prompt_memory", None)
        return runner

    @property
    def dtype(self) -> torch.dtype:
        return self.backend.model.dtype

    @cached_property
    def request_tokens(self) -> int:
        model = self._prepared.twin
        on_cpu = model.device.type == "cpu"
        operations = CPU_REQUEST_OPERATIONS if on_cpu else GPU_REQUEST_OPERATIONS
        tokens = int(operations / (2 * model.num_parameters()))
        return min(max(tokens, FEWEST_REQUEST_TOKENS), MOST_REQUEST_TOKENS)

    @property
    def request_cache_tokens(self) -> int:
        return self._budget["cache_tokens"]

    def refusal_of_gradients(self) -> str | None:
        return self._prepared.refusal_of_gradients

    def run(self, job: Job[Request, Outcome], requests: Iterable[Request]) -> Iterator[Outcome]:
        for request in requests:
            yield self._run_within_memory(job, request)

    def _run_within_memory(self, job: Job[Request, Outcome], request: Request) -> Outcome:
        layout = self.findings.layout.copy()
        while True:
            layout["prompt_memory"] = self._prompt_memory
            try:
                return self._prepared.run(job, layout, request, self._budget)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self._budget["pass_tokens"] <= SMALLEST_PASS:
                    message = f"{layout['device']} is out of memory even for one prompt at a time"
                    raise MemoryError(message) from None
            # Out here, where the traceback no longer holds the failed pass.
            self._budget = halved(self._budget)
            del self._prompt_memory, layout["prompt_memory"]
            gc.collect()
            torch.cuda.empty_cache()

    def _find(self) -> Findings:
        with self.backend.lock:
            return self._prepared.findings

    def _identify(self) -> Identity:
        backend = self.backend
        model = anatomy.unwrapped(backend.model)
        weights = anatomy.sampled_weights(model)
        stamp = Stamp(**backend.shape.model_dump(), revision=backend.revision, weights=weights)
        config = backend.config.to_dict()
        settings = {name: value for name, value in config.items() if not name.startswith("_")}
        parts = [
            anatomy.weight_sums(model),
            Spelled(str(model.dtype)),
            model.device.type,
            backend.stops,
            # transformers decides what a config holds, so this part can't be pinned.
            Spelled(str(settings)),
        ]
        if twin.is_altered(model):
            parts.append(self._prepared.behaviour())
        return Identity(stamp, digest(*parts))


def uses_cpu_kernels(device: torch.device) -> bool:
    return device.type == "cpu"


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle
