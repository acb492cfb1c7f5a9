"""What jobs are given and what they return. Edits, rows and answers are named by their index."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NotRequired, TypedDict

import torch

# nnsight's wrapper of a model or of one of its modules.
Traced = Any
# The keyword arguments of a transformers model's forward.
ModelInputs = dict[str, Any]
# (edit, row)
Cell = tuple[int, int]
Objective = Literal["logprob", "kl", "fisher", "teacher"]
# [2, step, k] in float32: the ids of each step's k likeliest tokens, and their probabilities.
Forecast = torch.Tensor
# By layer, the states [1, node, d] of a tree's nodes.
States = dict[int, torch.Tensor]

# The owner of a token that no edit has touched.
SHARED = -1
# Edit 0 of every scoring request changes nothing.
UNEDITED = 0
# The step of every prompt token but the last.
PROMPT_STEP = -1


class ModelLayout(TypedDict):
    """What a job must know about a model."""

    # Module paths.
    blocks: str
    head: str
    # Token ids.
    pad: int
    stops: list[int]
    # Where inputs are built, and the dtype of the states.
    device: torch.device
    dtype: torch.dtype
    # The length of the tuple that a block returns, or 0 for a bare tensor.
    block_tuple: int
    # Each kind of attention layer with its sliding window, if it has one.
    windows: dict[str, int | None]
    # The last block that a pass may skip to, or -1. Later ones need more than the state.
    last_fork: int
    # Only a local model has these: a faster `Head`, the class `caching.tree.TreeCache`, and the
    # call's `caching.memory.PromptMemory`.
    fused_head: NotRequired[Any]
    tree_cache: NotRequired[Any]
    prompt_memory: NotRequired[Any]
    # Where decoding can hold its rows' common prefix once: the copies of tokens that it must spare.
    fewest_spared: NotRequired[int]


class Budget(TypedDict):
    """The tokens that one pass, and one generation's cache, may hold."""

    pass_tokens: int
    cache_tokens: int


class Projection(TypedDict):
    """h - alpha * basis basisᵀ h + shift, for one edit, from step `first` to step `last`."""

    edit: int
    first: int
    last: int
    shift: torch.Tensor | None
    basis: torch.Tensor | None
    alpha: float


class LayerEdits(TypedDict):
    """All the edits at one layer. Those that only add a vector share a table of slots.

    `slots` [edit + 1] gives each edit's row in `spans` [slot, 2] and `shifts` [slot, d]. Slot 0
    reaches no step, and the last entry of `slots` leads there for the owner `SHARED`.
    """

    slots: torch.Tensor
    spans: torch.Tensor
    shifts: torch.Tensor | None
    projections: list[Projection]


class EditBatch(TypedDict):
    by_layer: dict[int, LayerEdits]
    # For each edit: its layers in rising order, and whether it reaches the prompt.
    layers: list[list[int]]
    edits_prompt: list[bool]


class TokenRow(TypedDict):
    prompt: Sequence[int]
    answers: Sequence[Sequence[int]]


class ScoreRequest(TypedDict):
    """`scorer` lays the cells out in passes: see `readers.Reader`."""

    scorer: Callable[..., None]
    edits: EditBatch
    rows: list[TokenRow]
    cells: list[Cell]


class GradientRequest(ScoreRequest):
    """The gradient of a sum over `weights`, which has one weight for each answer of a cell.

    "logprob" sums log-probabilities, and "kl" sums KL(unedited ‖ edited). "fisher" takes `draws`
    random sums, whose gradients have the KL's Hessian as their mean outer product. "teacher" sums
    KL(teacher ‖ edited), where `forecasts` has the teacher's for each row.
    """

    objective: Objective
    weights: dict[Cell, list[float]]
    forecasts: dict[int, Forecast]
    draws: int
    seed: int


class RecordRequest(TypedDict):
    rows: list[TokenRow]
    layers: list[int]
    summary: bool
    packed: bool


class DecodeLine(TypedDict):
    edit: int
    prompt: Sequence[int]
    tokens: int
    temperature: float
    seed: int
    # The reply may end one token after any of these runs.
    until: Sequence[Sequence[int]]


class Favour(TypedDict):
    """From `first_step` on, each of `tokens` gains its `nats`, until a reply has used it.

    Each use also multiplies the others' gains by `fading`, or by a root of it for a lesser token.
    """

    tokens: Sequence[int]
    nats: Sequence[float]
    first_step: int
    fading: float


class GenerateRequest(TypedDict):
    """With `guidance`, lines come in pairs that write one reply: see `sampling.Sampler`."""

    edits: EditBatch
    lines: list[DecodeLine]
    # The most of any line.
    tokens: int
    guidance: float
    favour: Favour | None
    # The layers whose states are returned, and the k of the forecast, or 0 for none.
    layers: list[int]
    likeliest: int


class Decoded(TypedDict):
    """A reply, with its stop token if it reached one, and the states [layer, step, d] behind it."""

    reply: list[int]
    states: torch.Tensor | None
    forecast: Forecast | None


class UnembeddingRequest(TypedDict):
    tokens: list[int]
    width: int


class SurveyRequest(TypedDict):
    """`tokens` are a dozen distinct ids to try the model on."""

    tokens: list[int]
    try_packing: bool


class Survey(TypedDict):
    """What trying a model has shown. Without `plain_states`, the rest means nothing."""

    plain_states: bool
    dtype: torch.dtype
    block_tuple: int
    last_fork: int
    packs: bool
