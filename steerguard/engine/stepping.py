"""Generation on a local model that can be packed: prompts are read once, and rows leave the batch as they finish.

It holds the cache itself, which NDIF's sandbox would copy at every step, so it stays out of `jobs`.
"""

import inspect
from typing import Any

import nnsight
import torch
import transformers

from steerguard.engine.jobs import decode
from steerguard.engine.jobs.edits import edit_block, layers_of
from steerguard.engine.jobs.forest import copies, groves, grow, inputs


class _Room(transformers.DynamicLayer):
    """One layer's keys and values, allocated once. Growing them at every step costs as much as the step itself."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self._whole = keys, values
        self._show(len(keys), length)

    def _show(self, rows: int, length: int) -> None:
        self.keys, self.values = (side[:rows, :, :length] for side in self._whole)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._show(len(keys), self.keys.shape[2] + 1)
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values
        return self.keys, self.values

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        moved = (indices != torch.arange(len(indices))).nonzero()[:, 0]
        self.keys[moved], self.values[moved] = self.keys[indices[moved]], self.values[indices[moved]]
        self._show(len(indices), self.keys.shape[2])


def generate(model: Any, layout: dict[str, Any], work: dict[str, Any], size: int) -> dict[str, Any]:
    """The same contract as `decode.generate`."""
    return decode.in_batches(work, size, lambda lines: _decode(model, layout, work, lines, size))


def _decode(model: Any, layout: dict[str, Any], work: dict[str, Any], lines: list[Any], size: int) -> tuple[Any, Any]:
    terms = {layer: work["edits"]["terms"][layer] for layer in layers_of(work["edits"], {line[0] for line in lines})}
    cache, mask = _prefill(model, layout, work, terms, lines, size)
    owner, token = torch.tensor([[line[0], line[1][-1]] for line in lines]).split(1, dim=1)
    generators = [torch.Generator().manual_seed(line[2]) for line in lines]
    replies: list[list[int]] = [[] for _ in lines]
    states: dict[int, torch.Tensor] = {}
    live = list(range(len(lines)))
    for step in range(work["tokens"]):
        feed = {"input_ids": token, "position_ids": mask.sum(1, keepdim=True)}
        mask = feed["attention_mask"] = torch.cat([mask, torch.ones_like(token)], dim=1)
        logits, seen = _pass(
            model, layout, feed, cache, owner[live], torch.full_like(token, step), terms, work["layers"]
        )
        for layer, state in seen.items():
            if not step:
                states[layer] = state.new_zeros(len(lines), work["tokens"], state.shape[-1])
            states[layer][live, step] = state[:, 0]
        if work["temperature"]:
            logits = decode.noised(logits, work["temperature"], [generators[row] for row in live])
        token = logits.argmax(-1).cpu()
        for row, (picked,) in zip(live, token.tolist(), strict=True):
            replies[row].append(picked)
        going = [at for at, row in enumerate(live) if replies[row][-1] not in layout["stops"]]
        if not going:
            break
        if len(going) < len(live):
            # The last rows fill the gaps, and the others stay where they are.
            spare = [at for at in going if at >= len(going)]
            going = [at if at in going else spare.pop() for at in range(len(going))]
            cache.batch_select_indices(torch.tensor(going))
            live, token, mask = [live[at] for at in going], token[going], mask[going]
    return replies, states


def _prefill(
    model: Any, layout: dict[str, Any], work: dict[str, Any], terms: dict[int, Any], lines: list[Any], size: int
) -> tuple[Any, torch.Tensor]:
    """A left-padded cache of all but each prompt's last token, and its mask. Shared tokens are read once."""
    lengths = torch.tensor([len(line[1]) - 1 for line in lines])
    width, cache = int(lengths.max()), transformers.DynamicCache()
    # Lines whose edits leave the prompt alone share all of it.
    readers = [(line[0] if work["edits"]["own_prompt"][line[0]] else -1, line[1]) for line in lines]
    distinct = sorted({reader for reader in readers if len(reader[1]) > 1})
    places: dict[Any, list[int]] = {}
    parts: list[Any] = []
    queue = [[distinct[at] for at in run] for run in groves([((edit, *prompt), ()) for edit, prompt in distinct], size)]
    while queue:
        batch = queue.pop(0)
        forest = grow([(prompt, ()) for _, prompt in batch])
        early, _ = copies(forest, [(edit, row) for row, (edit, _) in enumerate(batch)], True)
        owner, node = torch.tensor(early).unbind(1)
        # Counted from 1, since `inputs` lets every edit see the tokens of owner -1.
        feed, read = inputs(forest, node, owner + 1, layout["dtype"]), transformers.DynamicCache()
        _pass(model, layout, feed, read, owner[None], forest["step"][node][None], terms, ())
        if len(batch) > 1 and read.layers[-1].values.isnan().any():
            # Zero attention to a NaN is still NaN, so one bad prompt spoils its pass. Halve until it is alone.
            queue[:0] = [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
            continue
        # Column 0 holds zeros, for padding.
        column = {copy: at for at, copy in enumerate(early, 1 + sum(part.get_seq_length() for part in parts))}
        places.update(
            {own: [column[own[0], n] for n in path] for own, path in zip(batch, forest["prompt"], strict=True)}
        )
        parts.append(read)
    index = torch.tensor([([0] * width + places.get(reader, []))[len(reader[1]) - 1 :] for reader in readers])
    index = torch.nn.functional.pad(index, (0, work["tokens"]))
    for held in zip(*(part.layers for part in parts), strict=True):
        sides = ([getattr(own, side)[0] for own in held] for side in ("keys", "values"))
        keys, values = (torch.cat([torch.zeros_like(own[0][:, :1]), *own], dim=1) for own in sides)
        cache.layers.append(_Room(keys[:, index].transpose(0, 1), values[:, index].transpose(0, 1), width))
    return cache, (torch.arange(width) >= width - lengths[:, None]).long()


def _pass(
    model: Any, layout: dict[str, Any], feed: dict[str, Any], cache: Any, owner: Any, step: Any, terms: Any, layers: Any
) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
    name = "cache" if "cache" in inspect.signature(type(model._module).forward).parameters else "past_key_values"
    with model.trace(**{**feed, name: cache, "use_cache": True}, logits_to_keep=1):
        found = nnsight.save(_forward(model, layout, owner, step, terms, layers))
    return found  # noqa: RET504 (a trace's body can't return)


def _forward(model: Any, layout: dict[str, Any], owner: Any, step: Any, terms: Any, layers: Any) -> tuple[Any, Any]:
    blocks = model.get(layout["blocks"])
    states = {layer: edit_block(blocks[layer], owner, step, terms.get(layer)) for layer in sorted({*terms, *layers})}
    return model.output.logits[:, -1:], {layer: states[layer] for layer in layers}
