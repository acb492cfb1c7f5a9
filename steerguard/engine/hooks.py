"""`steer`: the scored edit, on the user's own transformers model, by plain hooks."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from steerguard.core.errors import InputError
from steerguard.core.positions import Span, Window
from steerguard.core.stamp import Shape
from steerguard.core.vector import SteeringVector
from steerguard.engine import anatomy
from steerguard.engine.jobs.edits import hidden, with_hidden


@contextmanager
def steer(
    model: Any,
    vector: SteeringVector | None,
    positions: str | None = None,
    window: Window | None = None,
    prompt_length: int | None = None,
) -> Iterator[None]:
    """Add `vector` to `model` inside the block, at the vector's own positions and window unless others are given.

    `model.generate` needs nothing more. In a direct call of the model, a pass with an empty cache is taken as the
    prompt; give `prompt_length` where that pass also holds an answer.
    """
    if vector is None:
        raise InputError("there is no vector to steer with: the verdict was `none`. `ranking.best` holds the leader")
    config = anatomy.text_config(model)
    vector.check_fits(Shape(name="this model", width=config.hidden_size, depth=config.num_hidden_layers))
    clock = _Clock(vector.steps(positions, window), prompt_length)
    path = anatomy.blocks_path(model)
    blocks, decoder = model.get_submodule(path), model.get_submodule(path.rpartition(".")[0])
    with ExitStack() as undo:
        undo.enter_context(decoder.register_forward_pre_hook(_Hook(clock.begin_pass), with_kwargs=True))
        for layer in vector.layers:
            add = functools.partial(clock.add, vector[layer], {})
            undo.enter_context(blocks[layer].register_forward_hook(_Hook(add), prepend=True))
        undo.enter_context(_telling_prompts(model, clock))
        yield
    if clock.passes and not clock.reached:
        raise InputError(f"{vector.label} reached no token: the model ran, but not at the positions that it steers")


class _Hook:
    """Marks a hook as ours, and is not copied along with a model."""

    def __init__(self, call: Any) -> None:
        self.call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> "_Hook":
        return self


def remove_steering(model: Any) -> None:
    """Clear a copy that was made inside a `steer` block."""
    for module in model.modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
                del hooks[key]
        if isinstance(module.__dict__.get("generate"), _Hook):
            del module.generate


class _Clock:
    """Tells each token's step from its column: the cache gives a pass's offset, and the call gives the prompt's end."""

    def __init__(self, steps: Span, prompt_length: int | None) -> None:
        self.first, self.last = steps
        self.prompt_length = prompt_length
        self.passes = 0
        self.reached = False
        self.call = threading.local()

    def begin_pass(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        call = self.call
        self.passes += 1
        cache = next((value for value in (*args, *kwargs.values()) if hasattr(value, "get_seq_length")), None)
        length = _tokens(args, kwargs).shape[1]
        if cache is None:
            call.offset = 0
        elif any(getattr(cache, "is_linear", ())):  # a recurrent state has no length
            call.offset = call.seen if cache.has_previous_state() else 0
        else:
            call.offset = int(cache.get_seq_length())
        call.seen = call.offset + length
        if not getattr(call, "generating", False) and (call.offset == 0 or not hasattr(call, "ends")):
            call.ends = self.prompt_length or _prompt_ends(call.seen, kwargs.get("attention_mask"))

    def add(self, shift: torch.Tensor, copies: dict[Any, Any], module: Any, args: Any, output: Any) -> Any:
        state, offset, ends = hidden(output), self.call.offset, self.call.ends
        if state.device not in copies:
            copies[state.device] = shift.to(state.device)
        shift = copies[state.device]
        if state.shape[1] == 1 and isinstance(ends, int):  # a decode step, with no index tensors to build
            if not self.first <= max(offset - ends + 1, -1) <= self.last:
                return output
            self.reached = True
            return with_hidden(output, (state + shift).to(state.dtype))
        columns = torch.arange(offset, offset + state.shape[1])
        steps = (columns - torch.as_tensor(ends).reshape(-1, 1) + 1).clamp(min=-1)
        reached = (self.first <= steps) & (steps <= self.last)
        self.reached |= bool(reached.any())
        return with_hidden(output, (state + reached.to(state.device)[..., None] * shift).to(state.dtype))


def _tokens(args: Any, kwargs: dict[str, Any]) -> Any:
    given = [kwargs.get("inputs_embeds"), *args[:1], kwargs.get("input_ids"), kwargs.get("inputs")]
    return next((value for value in given if value is not None), None)


def _prompt_ends(length: int, mask: Any) -> int | torch.Tensor:
    """Where the prompt ends: one column, or one for each row when rows are padded on the right."""
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or bool(mask[:, -1].all()):
        return length
    return mask.shape[1] - mask.flip(1).long().argmax(1).cpu()


@contextmanager
def _telling_prompts(model: Any, clock: _Clock) -> Iterator[None]:
    """Have `generate` tell the clock its prompt's length. With the cache off, no single pass would show it."""
    inner, shadowed = model.generate, model.__dict__.get("generate")

    def generate(*args: Any, **kwargs: Any) -> Any:
        tokens, mask = _tokens(args, kwargs), kwargs.get("attention_mask")
        length = mask.shape[1] if mask is not None else 1 if tokens is None else tokens.shape[1]
        if not isinstance(_prompt_ends(length, mask), int):
            raise InputError("generate got prompts padded on the right; set tokenizer.padding_side = 'left'")
        clock.call.ends, clock.call.generating = clock.prompt_length or length, True
        try:
            return inner(*args, **kwargs)
        finally:
            clock.call.generating = False

    model.generate = _Hook(generate)
    try:
        yield
    finally:
        del model.generate
        if shadowed is not None:
            model.generate = shadowed
