"""Decode steps that read each weight as float16, and still compute in float32.

A step of a few rows mostly waits for the weights to come from memory. Published weights have only
16 bits, so a copy of half the size loses nothing, and FBGEMM's kernel reads it twice as fast.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import psutil
import torch

from steerguard.engine.cpu.linear import FastLinear

# Fewer steps would not pay for checking the copies.
FEWEST_STEPS = 4
# The share of the free memory that the copies may take.
MOST_MEMORY = 1 / 3


class _Copy(NamedTuple):
    """`packed` is None if float16 can't hold the weight. `sums` tell whether that has changed."""

    packed: torch.ScriptObject | None
    sums: torch.Tensor


_copies: WeakKeyDictionary[FastLinear, _Copy] = WeakKeyDictionary()


@contextmanager
def in_use(twin: torch.nn.Module, steps: int) -> Iterator[None]:
    """Inside, the twin's products read the copies, where there are any."""
    layers = [module for module in twin.modules() if isinstance(module, FastLinear)]
    if steps < FEWEST_STEPS or not (_has_kernel() and _has_room(layers)):
        layers = []
    try:
        for layer in layers:
            layer.packed = _current_copy(layer).packed
        yield
    finally:
        for layer in layers:
            layer.packed = None


def _has_kernel() -> bool:
    is_set = torch.backends.quantized.engine in ("x86", "fbgemm")
    return is_set and hasattr(torch.ops.quantized, "linear_dynamic_fp16")


def _has_room(layers: list[FastLinear]) -> bool:
    values = sum(layer.weight.numel() for layer in layers if layer not in _copies)
    return values * torch.float16.itemsize <= MOST_MEMORY * psutil.virtual_memory().available


def _current_copy(layer: FastLinear) -> _Copy:
    """The user may have changed the weight in place since the last call."""
    weight = layer.weight.detach()
    sums = torch.cat([weight.sum(0), weight.sum(1)])
    if layer not in _copies or not torch.equal(_copies[layer].sums, sums):
        packed = torch.ops.quantized.linear_prepack_fp16(weight) if _fits(weight) else None
        _copies[layer] = _Copy(packed, sums)
    return _copies[layer]


def _fits(weight: torch.Tensor) -> bool:
    """Values near zero may move, by no more than float32 rounds the largest one."""
    allowed = torch.finfo(torch.float32).eps * torch.linalg.vector_norm(weight, torch.inf)
    # In slices, since the head's weight is large.
    errors = ((rows.half() - rows).abs().max() for rows in weight.split(1024))
    return all(error <= allowed for error in errors)
