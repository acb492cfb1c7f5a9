"""One traced pass through a model. Scoring, recording and stepping are all made of these."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import nnsight
import torch

from steerguard.engine.jobs.edits import Editor, Ownership, hidden, with_hidden
from steerguard.engine.jobs.types import EditBatch, ModelInputs, ModelLayout, Traced


class Fork:
    """Where a pass starts: after block `layer`, from its unedited `state` [row, token, d]."""

    def __init__(self, layer: int, state: torch.Tensor) -> None:
        self.layer = layer
        self.state = state


class Pass:
    """What to compute for `inputs`.

    `read` counts the last tokens of each row whose outputs are wanted, and `record` lists the
    layers whose states are. A pass that reads nothing ends after its last recorded layer, unless
    it `fills_cache`.
    """

    def __init__(
        self,
        inputs: ModelInputs,
        ownership: Ownership | None = None,
        fork: Fork | None = None,
        read: int = 0,
        record: Sequence[int] = (),
        fills_cache: bool = False,
    ) -> None:
        self.inputs = inputs
        self.ownership = ownership
        self.fork = fork
        self.read = read
        self.record = record
        self.fills_cache = fills_cache


class PassResult:
    """`outputs` [row, read, ...] are logits, or the head's input. `states` are [row, token, d]."""

    def __init__(self, outputs: torch.Tensor, states: dict[int, torch.Tensor]) -> None:
        self.outputs = outputs
        self.states = states


class Forward:
    """Runs passes under one request's edits. With `skips_head`, the caller applies the head."""

    def __init__(
        self,
        model: Traced,
        layout: ModelLayout,
        edits: EditBatch | None = None,
        skips_head: bool = False,
    ) -> None:
        self.model = model
        self.layout = layout
        self.device = layout["device"]
        self.blocks = model.get(layout["blocks"])
        no_edits: EditBatch = {"by_layer": {}, "layers": [], "edits_prompt": []}
        self.editor = Editor(edits or no_edits, self.device)
        self.skips_head = skips_head

    def run(self, plan: Pass) -> PassResult:
        return _trace(self.model, self, plan)

    def fork_layer(self, edit: int) -> int:
        """The last block that is the same with and without `edit`, and that can be skipped to."""
        layers = self.editor.edits["layers"][edit]
        return min(layers[0] if layers else len(self.blocks) - 1, self.layout["last_fork"])

    def intervene(self, plan: Pass) -> PassResult:
        """The body of a trace. Modules must be touched in the order in which they run."""
        self._feed(plan)
        edited_layers = self.editor.layers_of(plan.ownership) if plan.ownership else set()
        states = {}
        resumed = -1
        if plan.fork:
            resumed = plan.fork.layer
            state = self._edited(resumed, plan.fork.state, plan, edited_layers)
            self._skip(range(resumed + 1), state)
        for layer in sorted({*edited_layers, *plan.record}):
            if layer <= resumed:
                continue
            output = self.blocks[layer].output
            state = self._edited(layer, hidden(output), plan, edited_layers)
            if layer in edited_layers:
                self.blocks[layer].output = with_hidden(output, state)
            if layer in plan.record:
                states[layer] = state
        if not plan.read and not plan.fills_cache:
            # The sandbox can't stop a trace, so the rest is skipped.
            self._skip(range(max(states) + 1, len(self.blocks)), states[max(states)])
        return PassResult(self._outputs(plan.read), states)

    def _feed(self, plan: Pass) -> None:
        """Swap the real inputs in, since nnsight would split, pad and reinterpret them."""
        device = self.model.inputs[1]["input_ids"].device
        # 0 keeps every token, which a recorded layer needs.
        kept = plan.read or (0 if plan.record else 1)
        inputs = {"use_cache": False, **plan.inputs, "logits_to_keep": kept}
        self.model.inputs = ((), _on_device(inputs, device))

    def _edited(
        self, layer: int, state: torch.Tensor, plan: Pass, edited_layers: set[int]
    ) -> torch.Tensor:
        if plan.ownership is None or layer not in edited_layers:
            return state
        return self.editor.apply(layer, state, plan.ownership)

    def _skip(self, layers: range, state: torch.Tensor) -> None:
        length = self.layout["block_tuple"]
        form = (None,) * length if length else None
        for layer in layers:
            # Only the last one's output is used, and the sandbox copies each over a socket.
            stand_in = state if layer == layers[-1] else state[:, :1]
            self.blocks[layer].skip(with_hidden(form, stand_in))

    def _outputs(self, read: int) -> torch.Tensor:
        if read and not self.skips_head:
            logits = self.model.output.logits
            # Even a slice of everything would have its gradient copied.
            return logits if logits.shape[1] == read else logits[:, -read:]
        head = self.model.get(self.layout["head"])
        states = head.input
        head.skip(states[:, -1:, :1])
        return states[:, states.shape[1] - read :]


def _trace(model: Traced, forward: Forward, plan: Pass) -> PassResult:
    with model.trace(input_ids=torch.zeros(1, 1, dtype=torch.long)):
        result = nnsight.save(forward.intervene(plan))
    return result  # noqa: RET504 (a trace's body can't return)


def _on_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _on_device(entry, device) for name, entry in value.items()}
    return value.to(device) if isinstance(value, torch.Tensor) else value


def right_padded(sequences: Sequence[Sequence[int]], pad: int) -> ModelInputs:
    """No real token can see padding on its right, so the model's own causal mask will do."""
    longest = max(map(len, sequences))
    rows = [[*tokens, *[pad] * (longest - len(tokens))] for tokens in sequences]
    return {"input_ids": torch.tensor(rows)}


def left_padded(sequences: Sequence[Sequence[int]], pad: int, width: int = 0) -> ModelInputs:
    longest = max(width, *map(len, sequences))
    rows = [[*[pad] * (longest - len(tokens)), *tokens] for tokens in sequences]
    lengths = torch.tensor([len(tokens) for tokens in sequences])
    is_token = torch.arange(longest) >= longest - lengths[:, None]
    return {"input_ids": torch.tensor(rows, dtype=torch.long), "attention_mask": is_token.long()}


def attention_masks(
    visible: torch.Tensor,
    query_positions: torch.Tensor,
    key_positions: torch.Tensor,
    layout: ModelLayout,
) -> torch.Tensor | dict[str, torch.Tensor]:
    """`visible` [row, query, key] as the model takes it: a mask for each kind of attention layer.

    The positions broadcast against `visible`.
    """
    zero = torch.zeros((), dtype=layout["dtype"], device=visible.device)
    masks = {}
    for kind, window in layout["windows"].items():
        seen = visible if window is None else visible & (key_positions > query_positions - window)
        # Additive, because eager attention would add a boolean mask as zeros and ones.
        masks[kind] = torch.where(seen, zero, torch.finfo(zero.dtype).min)[:, None]
    return masks if len(masks) > 1 else masks.popitem()[1]
