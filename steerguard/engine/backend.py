"""What a local and a remote model have in common."""

import copy
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from steerguard.core.errors import ServerError
from steerguard.core.plan import ExecutionPlan
from steerguard.core.prompt import TemplateArgs
from steerguard.core.stamp import Shape, Stamp
from steerguard.engine import anatomy
from steerguard.engine.jobs.types import Budget, ModelLayout, Survey, SurveyRequest, Traced
from steerguard.engine.text import Codec

Request = TypeVar("Request")
Outcome = TypeVar("Outcome")
Job = Callable[[Traced, ModelLayout, Request, Budget], Outcome]
# Told what a server is doing with a request, such as its place in the queue.
Waiting = Callable[[str], None]

SMALLEST_PASS = 8
# Lines decoded together. A step reads all the weights, so it needs this many to pay for that.
DECODE_LINES = 256
# The tokens that a probe feeds: a prompt and three answers, of three each.
PROBE_TOKENS = 12

log = logging.getLogger("steerguard")


class RequestTooLong(ServerError):
    """The server gave up on a request before it was done."""


@dataclass(frozen=True)
class Identity:
    """`key` covers everything about the model that affects a result."""

    stamp: Stamp
    key: str


@dataclass(frozen=True)
class Findings:
    layout: ModelLayout
    plan: ExecutionPlan


class Backend(ABC):
    """A model's description, which needs no weights."""

    def __init__(
        self, name: str, revision: str | None, config: Any, tokenizer: Any, stops: Any
    ) -> None:
        self.config = anatomy.text_config(config)
        self.revision = revision
        self.shape = Shape(
            name=name, width=self.config.hidden_size, depth=self.config.num_hidden_layers
        )
        self.tokenizer = tokenizer
        # nnsight changes a tokenizer's padding, and the user's may be set to truncate.
        self.private_tokenizer = copy.deepcopy(tokenizer)
        listed = stops if isinstance(stops, list) else [stops]
        self.stops: list[int] = sorted({*listed, tokenizer.eos_token_id} - {None})
        self.context: int | None = getattr(self.config, "max_position_embeddings", None)
        self.lock = threading.RLock()

    @abstractmethod
    def runner(self, waiting: Waiting) -> "Runner":
        """A runner for one call."""

    def codec(self, template_args: TemplateArgs | None = None) -> Codec:
        return Codec(self.private_tokenizer, self.context, self.stops, template_args)

    def unsurveyed_layout(self, model: Any, device: torch.device) -> ModelLayout:
        """What can be read off the modules. `with_survey` completes it."""
        return {
            "blocks": anatomy.blocks_path(model),
            "head": anatomy.head_path(model),
            "pad": next(iter(self.stops), 0),
            "stops": self.stops,
            "device": device,
            "dtype": torch.float32,
            "block_tuple": 0,
            "windows": anatomy.attention_windows(self.config),
            "last_fork": -1,
        }

    def with_survey(self, layout: ModelLayout, survey: Survey) -> ModelLayout:
        if not survey["plain_states"]:
            raise anatomy.refuse_state_shape(self.config)
        surveyed = layout.copy()
        surveyed["dtype"] = survey["dtype"]
        surveyed["block_tuple"] = survey["block_tuple"]
        surveyed["last_fork"] = survey["last_fork"]
        return surveyed

    def probe_request(self) -> SurveyRequest:
        order = torch.randperm(len(self.tokenizer), generator=torch.Generator().manual_seed(0))
        special = set(self.tokenizer.all_special_ids)
        ordinary = [token for token in order.tolist() if token not in special]
        tokens = (ordinary * PROBE_TOKENS)[:PROBE_TOKENS]
        return {"tokens": tokens, "try_packing": anatomy.may_pack(self.config)}

    def budget(self, pass_tokens: int, free_bytes: float, value_bytes: int) -> Budget:
        """`pass_tokens`, halved until it fits, and a cache that takes a third of what is free."""
        # Two copies of the logits, and a block's activations, in float32.
        token_bytes = 4 * (2 * self.config.vocab_size + 48 * self.shape.width)
        # GPT-2 and its kin also apply a fixed causal mask, as long as their context.
        most = min(free_bytes / 2 / token_bytes, self.context or pass_tokens)
        while pass_tokens > max(most, SMALLEST_PASS):
            pass_tokens //= 2
        cached_bytes = value_bytes * anatomy.cached_values_per_token(self.config)
        return {"pass_tokens": pass_tokens, "cache_tokens": int(free_bytes / 3 / cached_bytes)}


class Runner(ABC):
    """A model as it is during one call. What it learns there, such as a smaller pass, ends with it.

    Everything is found on first need, so that bad input is refused before the weights load.
    """

    backend: Backend

    @cached_property
    def identity(self) -> Identity:
        return self._identify()

    @cached_property
    def findings(self) -> Findings:
        return self._find()

    def afresh(self) -> "Runner":
        """One that remembers no prompt. What it remembers decides how its results are rounded."""
        return self

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype: ...

    @property
    @abstractmethod
    def request_tokens(self) -> int:
        """How many tokens one request should score. It is what is lost when a run is killed."""

    @property
    @abstractmethod
    def request_cache_tokens(self) -> int:
        """How many tokens one request should generate from."""

    @abstractmethod
    def refusal_of_gradients(self) -> str | None:
        """Why no gradient can be taken, or None if one can."""

    @abstractmethod
    def run(self, job: Job[Request, Outcome], requests: Iterable[Request]) -> Iterator[Outcome]:
        """The job's outcome for each request, in order."""

    @abstractmethod
    def _identify(self) -> Identity: ...

    @abstractmethod
    def _find(self) -> Findings: ...


def halved(budget: Budget) -> Budget:
    return {"pass_tokens": budget["pass_tokens"] // 2, "cache_tokens": budget["cache_tokens"] // 2}


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    signs = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(sign in text for sign in signs)
