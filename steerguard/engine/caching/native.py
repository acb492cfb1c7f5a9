"""The model's own cache, whatever its layers keep: keys and values, or recurrent states."""

import copy
import itertools
from collections.abc import Sequence

import torch
import transformers

from steerguard.engine.caching.layers import Cache, cache_inputs, takes
from steerguard.engine.jobs.edits import Ownership
from steerguard.engine.jobs.forward import Forward, Pass, left_padded
from steerguard.engine.jobs.types import PROMPT_STEP, ModelInputs


def read_prompts(
    forward: Forward, owners: Sequence[int], prompts: Sequence[Sequence[int]], size: int
) -> tuple[Cache, torch.Tensor]:
    """A cache of `prompts`, padded on the left, each under its owner's edit; and its mask.

    They are read in stretches, so that no mask grows as the square of their length.
    """
    cache = transformers.DynamicCache(config=forward.model._module.config)
    lengths = set(map(len, prompts))
    # A recurrent layer takes a pass of one token for a decode step, and ignores its padding. So
    # the first stretch has all the padding, in two columns or more.
    width = max(lengths) if len(lengths) == 1 else max(*lengths, 2)
    stretch = max(size // len(prompts), 1)
    first_stretch = max(stretch, width - min(lengths), 2)
    padded = left_padded(prompts, forward.layout["pad"], width)
    tokens = padded["input_ids"].to(forward.device)
    mask = padded["attention_mask"].to(forward.device)
    owner = torch.tensor(owners)[:, None]
    starts = [0, *range(first_stretch, width, stretch)] if width else []
    for start, stop in itertools.pairwise([*starts, width]):
        inputs = continuing(forward, cache, tokens[:, start:stop], mask[:, :stop])
        ownership = Ownership(owner, torch.full((stop - start,), PROMPT_STEP), forward.device)
        forward.run(Pass(inputs, ownership, fills_cache=True))
    return cache, mask


def continuing(
    forward: Forward, cache: Cache, tokens: torch.Tensor, mask: torch.Tensor
) -> ModelInputs:
    """Inputs that feed `tokens` after the cache. `mask` [row, column] covers both."""
    inputs = {"input_ids": tokens, "attention_mask": mask, **cache_inputs(forward, cache)}
    if cache.is_linear and all(cache.is_linear):  # with no attention, it masks only what is fed
        inputs["attention_mask"] = mask[:, -tokens.shape[1] :]
    if takes(forward, "position_ids"):
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs["position_ids"] = positions[:, -tokens.shape[1] :]
    return inputs


def branched(cache: Cache, rows: torch.Tensor, first_layer: int = 0) -> Cache:
    """A new cache of these rows, repeated as asked. Layers below `first_layer` are not to be run.

    The original is left as it is, whatever a pass then writes.
    """
    branch = copy.copy(cache)
    branch.layers = list(cache.layers)
    for index in range(first_layer, len(cache.layers)):
        layer = copy.copy(cache.layers[index])
        for name, value in vars(cache.layers[index]).items():
            is_counter = isinstance(value, torch.Tensor) and value.ndim == 0
            if is_counter or isinstance(value, dict | list):
                setattr(layer, name, value.clone() if is_counter else value.copy())
        layer.reorder_cache(rows)
        branch.layers[index] = layer
    return branch


def bytes_held(cache: Cache) -> int:
    held: list[object] = []
    for layer in cache.layers:
        for value in vars(layer).values():
            held += value.values() if isinstance(value, dict) else [value]
    return sum([value.nbytes for value in held if isinstance(value, torch.Tensor)])
