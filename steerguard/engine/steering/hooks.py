"""The hooks on a model, which all of its open blocks share."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from steerguard.core.errors import InputError
from steerguard.engine import anatomy
from steerguard.engine.jobs.edits import hidden, with_hidden
from steerguard.engine.steering import caches, scope
from steerguard.engine.steering.block import Block, Placement, PromptEnds
from steerguard.engine.steering.sharing import Shared

# A model that is already compiled would run past new hooks.
_uncompiled = Shared(lambda: torch.compiler.set_stance("force_eager"))
_lock = threading.RLock()
_hooked: dict[int, "HookedModel"] = {}


class SteeringHook:
    """Marks a hook as ours. It is not copied along with a model."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> "SteeringHook":
        return self


@contextmanager
def holding(blocks: Sequence[Block]) -> Iterator[None]:
    """Keep these blocks' hooks on their model."""
    with _lock:
        for block in blocks:
            if id(block.model) not in _hooked:
                _hooked[id(block.model)] = HookedModel(block.model)
            _hooked[id(block.model)].hold(block)
    try:
        yield
    finally:
        with _lock:
            for block in blocks:
                if not _hooked[id(block.model)].release(block):
                    del _hooked[id(block.model)]


class ThreadState(threading.local):
    """What one thread is doing with the model."""

    # Fixed for the whole of a `generate`, and None outside one.
    generating: dict[Block, Placement] | None = None
    # For the pass under way: what is added, and the column after its last token.
    placements: dict[Block, Placement] | None = None
    stop = 0


class HookedModel:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._state = ThreadState()
        self._hooks_by_block: dict[Block, ExitStack] = {}
        path = anatomy.blocks_path(model)
        self._layers = model.get_submodule(path)
        decoder = model.get_submodule(path.rpartition(".")[0])
        self._undo = ExitStack()
        self._undo.enter_context(_uncompiled.held())
        begin = SteeringHook(self._begin_pass)
        self._undo.enter_context(decoder.register_forward_pre_hook(begin, with_kwargs=True))
        self._undo.enter_context(decoder.register_forward_hook(SteeringHook(self._end_pass)))
        self._undo.enter_context(self._wrapping_generate())

    def hold(self, block: Block) -> None:
        block.holders += 1
        if block in self._hooks_by_block:
            return
        hooks = self._hooks_by_block[block] = ExitStack()
        for layer in block.vector.layers:
            add = SteeringHook(functools.partial(self._add, block, layer))
            hooks.enter_context(self._layers[layer].register_forward_hook(add, prepend=True))

    def release(self, block: Block) -> bool:
        """Returns whether any block is left."""
        block.holders -= 1
        if not block.holders:
            self._hooks_by_block.pop(block).close()
        if not self._hooks_by_block:
            self._undo.close()
        return bool(self._hooks_by_block)

    def _blocks_here(self) -> list[Block]:
        return [block for block in scope.open_blocks() if block.model is self._model]

    def _begin_pass(self, module: Any, args: Any, kwargs: dict[str, Any] | None = None) -> None:
        state = self._state
        state.placements = None
        blocks = self._blocks_here() if state.generating is None else list(state.generating)
        # Another thread's pass may meet the hook before it is marked as taking `kwargs`.
        if not blocks or kwargs is None:
            for block in list(self._hooks_by_block):
                block.missed_passes += 1
            return
        history = caches.history_of(caches.cache_among([*args, *kwargs.values()]))
        state.stop = history.length + _tokens(args, kwargs).shape[1]
        placements = state.generating
        if placements is None:
            ends = _prompt_ends(state.stop, kwargs.get("attention_mask"))
            # A direct call goes on from the prompt that began its cache.
            ends = history.placements[0].prompt_ends if history.placements else ends
            placements = {block: block.placement(ends) for block in blocks}
        caches.check(history, list(placements.values()))
        state.placements = placements
        for block in blocks:
            block.passes += 1
            block.new_threads.discard(threading.current_thread())

    def _end_pass(self, module: Any, args: Any, output: Any) -> None:
        state = self._state
        if state.placements:
            cache = caches.cache_among(output.values() if hasattr(output, "values") else output)
            caches.note(cache, caches.History(state.stop, tuple(state.placements.values())))
        state.placements = None

    def _add(self, block: Block, layer: int, module: Any, args: Any, output: Any) -> Any:
        placement = (self._state.placements or {}).get(block)
        if placement is None:
            return None
        state = hidden(output)
        if state.ndim != 3:
            raise anatomy.refuse_state_shape(anatomy.text_config(self._model))
        return with_hidden(output, block.added(layer, state, placement, self._state.stop))

    @contextmanager
    def _wrapping_generate(self) -> Iterator[None]:
        """Only `generate` knows its prompt's length: with the cache off, no one pass shows it."""
        model = self._model
        shadowed = vars(model).get("generate")
        model.generate = SteeringHook(functools.partial(self._generate, model.generate))
        try:
            yield
        finally:
            del model.generate
            if shadowed is not None:
                model.generate = shadowed

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as held:
            with _lock:
                if not self._hooks_by_block:
                    raise InputError("this `generate` is from a `steer` block that has ended")
                blocks = self._blocks_here()
                held.enter_context(holding(blocks))
            ends = _generate_prompt_ends(args, kwargs) if blocks else ()
            outer = self._state.generating
            self._state.generating = {block: block.placement(ends) for block in blocks}
            try:
                return generate(*args, **kwargs)
            finally:
                self._state.generating = outer


def _tokens(args: Any, kwargs: dict[str, Any]) -> Any:
    given = [kwargs.get("inputs_embeds"), *args[:1], kwargs.get("input_ids"), kwargs.get("inputs")]
    return next((value for value in given if value is not None), None)


def _generate_prompt_ends(args: Any, kwargs: dict[str, Any]) -> PromptEnds:
    mask = kwargs.get("attention_mask")
    columns = _tokens(args, kwargs) if mask is None else mask
    # With no input at all, the prompt is one start token.
    length = 1 if columns is None else columns.shape[1]
    if _prompt_ends(length, mask) != (length,):
        raise InputError(
            "generate got prompts padded on the right; set tokenizer.padding_side = 'left'"
        )
    return (length,)


def _prompt_ends(length: int, mask: object) -> PromptEnds:
    """One for each row only when some are padded on the right."""
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or mask[:, -1].all():
        return (length,)
    padding = mask.flip(1).long().argmax(1)
    return tuple((mask.shape[1] - padding).tolist())
