"""A model that jobs can be run on. `Local` holds the weights; `remote.Remote` sends the jobs to NDIF."""

import copy
import gc
import os
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import psutil
import torch
import transformers

from steerguard.core.errors import InputError
from steerguard.core.hashing import Spelled, digest
from steerguard.core.stamp import Shape, Stamp
from steerguard.engine import anatomy, loading
from steerguard.engine.attention import can_tile, tile_attention
from steerguard.engine.head import tile_head
from steerguard.engine.hooks import remove_steering
from steerguard.engine.text import Codec

Job = Callable[[Any, dict[str, Any], dict[str, Any], int], Any]
SMALLEST_PASS = 8
_LOGITS = 80_000_000  # values in one pass on the CPU, unless that would make it short


class Backend(ABC):
    def __init__(self, name: str, config: Any, tokenizer: Any, stops: Any) -> None:
        self.config = anatomy.text_config(config)
        self.revision: str | None = getattr(config, "_commit_hash", None)
        self.shape = Shape(name=name, width=self.config.hidden_size, depth=self.config.num_hidden_layers)
        self.tokenizer = tokenizer
        # Our own copy: nnsight changes a tokenizer's padding, and the user's may be set to truncate.
        self._tokenizer = copy.deepcopy(tokenizer)
        self.stops = sorted({*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id} - {None})
        self.codec = Codec(self._tokenizer, getattr(self.config, "max_position_embeddings", None), self.stops)
        self.lock = threading.RLock()
        self.packs: bool | None = None

    @property
    @abstractmethod
    def layout(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def request_tokens(self) -> int:
        """How many tokens one request should hold: what is lost when a run is killed."""

    @abstractmethod
    def identify(self) -> tuple[Stamp, str]:
        """The model's stamp, and a key for everything about it that affects a result."""

    @abstractmethod
    def run(self, job: Job, works: Sequence[dict[str, Any]]) -> Iterator[Any]:
        """The job's result for each piece of work, in order."""

    def _layout_of(self, model: Any) -> dict[str, Any]:
        paths = {"blocks": anatomy.blocks_path(model), "head": anatomy.head_path(model)}
        return {**paths, "stops": self.stops, "pad": next(iter(self.stops), 0)}

    def _pass_tokens(self, size: int, free_bytes: float) -> int:
        """Tokens in one pass: `size`, halved until it fits."""
        per_token = 4 * (2 * self.config.vocab_size + 48 * self.shape.width)
        # GPT-2 and its kin also apply a fixed causal mask, as long as their context.
        while size > SMALLEST_PASS and (size * per_token > free_bytes / 2 or size > self.codec.context):
            size //= 2
        return size


class Local(Backend):
    """Weights load on first need, so that bad input is refused before that wait."""

    def __init__(self, source: Any, revision: str | None, device: str | None, dtype: str | None) -> None:
        self._model: Any = None
        self._traced: Any = None
        self._ceiling = 2**20
        if isinstance(source, str | os.PathLike):
            name = os.fspath(source)
            self._loading = (name, revision, *loading.placement(device, dtype))
            config = loading.load_config(name, revision)
            tokenizer, stops = loading.load_tokenizer(name, revision), loading.load_stops(name, revision, config)
        else:
            if device or dtype or revision:
                raise InputError("your own model is left as it is: set its device, dtype and revision when you load it")
            self._model, tokenizer = source
            config, stops = self._model.config, getattr(self._model, "generation_config", None)
            name, stops = config.name_or_path or type(self._model).__name__, getattr(stops, "eos_token_id", None)
        super().__init__(name, config, tokenizer, stops)

    @property
    def model(self) -> Any:
        with self.lock:
            if self._model is None:
                self._model = loading.load_weights(*self._loading)
            return self._model

    @property
    def layout(self) -> dict[str, Any]:
        return {**self._paths, "dtype": self.model.dtype}

    @cached_property
    def _paths(self) -> dict[str, Any]:
        return self._layout_of(self.model)

    @cached_property
    def request_tokens(self) -> int:
        operations = 2.5e12 if self.model.device.type == "cpu" else 1e15
        return int(min(max(operations / (2 * self.model.num_parameters()), 64), 32_768))

    def identify(self) -> tuple[Stamp, str]:
        # Not remembered: the user's own model may be trained between two calls.
        model = self.model
        stamp = Stamp(**self.shape.model_dump(), revision=self.revision, weights=anatomy.sampled_weights(model))
        settings = {name: value for name, value in self.config.to_dict().items() if not name.startswith("_")}
        return stamp, digest(
            anatomy.weight_sums(model), Spelled(str(model.dtype)), model.device.type, self.stops, settings
        )

    def run(self, job: Job, works: Sequence[dict[str, Any]]) -> Iterator[Any]:
        for work in works:
            # nnsight is not thread-safe. The lock is per request, so a long call lets short ones through.
            with self.lock:
                result = self._halving(job, work)
            yield result

    def _halving(self, job: Job, work: dict[str, Any]) -> Any:
        device = self.model.device
        size = min(self._pass_tokens(self._fastest_pass(), _free_bytes(device)), self._ceiling)
        while True:
            try:
                with torch.no_grad(), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", message=".*was never reached")  # every row stopped early
                    model, from_states = self._wrapped()
                    return job(model, {**self.layout, "from_states": from_states}, work, size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size <= SMALLEST_PASS:
                    raise MemoryError(f"{device} is out of memory even for one prompt at a time") from None
            size = self._ceiling = size // 2
            gc.collect()
            torch.cuda.empty_cache()

    def _fastest_pass(self) -> int:
        """Matrix products gain from a long pass, while dense attention and the logits' memory grow with it."""
        if self.model.device.type != "cpu":
            return 4096
        return min(max(_LOGITS // self.config.vocab_size, 512), 1536) if can_tile(self.model) else 512

    def _wrapped(self) -> tuple[Any, Any]:
        from nnsight import TransformersModel

        state = (self.model.device, self.model.dtype, [id(weight) for weight in self.model.parameters()])
        if self._traced is None or self._traced[0] != state:
            model = anatomy.twin(self.model)
            remove_steering(model)
            from_states = tile_head(model)
            tile_attention(model)
            # Once glibc has freed a block this large, it keeps a layer's memory for the next, and faults in no more.
            torch.empty(31 * 2**20, dtype=torch.uint8)
            model.generation_config = transformers.GenerationConfig()
            where = {} if getattr(model, "hf_device_map", None) else {"device": model.device}
            traced = TransformersModel(model, task="text-generation", tokenizer=self._tokenizer, **where)
            self._traced = state, (traced, from_states)
        return self._traced[1]


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle
