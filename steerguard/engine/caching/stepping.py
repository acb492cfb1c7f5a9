"""Generate a step at a time, each line under its own edit. Lines leave the batch as they end."""

import torch

from steerguard.core.edit import BASELINE
from steerguard.engine.caching.batches import Batch, NativeBatch, TreeBatch
from steerguard.engine.cpu import packing
from steerguard.engine.jobs.decode import batches_of, decoded_lines, has_ended
from steerguard.engine.jobs.edits import Ownership
from steerguard.engine.jobs.forward import Forward, Pass
from steerguard.engine.jobs.sampling import Sampler
from steerguard.engine.jobs.types import (
    Budget,
    Decoded,
    DecodeLine,
    GenerateRequest,
    ModelLayout,
    SurveyRequest,
    Traced,
)
from steerguard.engine.requests import Decoding, Line, generate_request


def generate_from_tree(
    model: Traced, layout: ModelLayout, request: GenerateRequest, budget: Budget
) -> list[Decoded]:
    return _generate(Forward(model, layout, request["edits"]), request, budget, TreeBatch)


def generate_from_cache(
    model: Traced, layout: ModelLayout, request: GenerateRequest, budget: Budget
) -> list[Decoded]:
    return _generate(Forward(model, layout, request["edits"]), request, budget, NativeBatch)


def can_share_prefix(
    model: Traced, layout: ModelLayout, request: SurveyRequest, budget: Budget
) -> bool:
    """False for a model that reworks its cached keys, or attends in a way of its own."""
    sharing = layout.copy()
    sharing["fewest_spared"] = 1
    lines = [Line(BASELINE, tuple(request["tokens"]))] * 2
    try:
        generate_from_tree(model, sharing, generate_request(lines, Decoding(tokens=1)), budget)
    except (RuntimeError, ValueError):  # the mask is then wider than the keys
        return False
    return True


def _generate(
    forward: Forward, request: GenerateRequest, budget: Budget, kind: type[Batch]
) -> list[Decoded]:
    decoded = []
    for lines in batches_of(request, budget):
        batch = kind(forward, lines, request["tokens"], budget["pass_tokens"])
        with packing.in_use(forward.model._module, request["tokens"]):
            decoded += _decode(forward, request, lines, batch)
        del batch  # before the next one's cache is made
    return decoded


def _decode(
    forward: Forward, request: GenerateRequest, lines: list[DecodeLine], batch: Batch
) -> list[Decoded]:
    device = forward.device
    sampler = Sampler(request, lines)
    replies: list[list[int]] = [[] for _ in lines]
    recorded = []
    forecasts = []
    live = list(range(len(lines)))
    for step in range(request["tokens"]):
        fed = [replies[line][-1] if step else lines[line]["prompt"][-1] for line in live]
        inputs = batch.inputs(torch.tensor(fed)[:, None].to(device))
        owner = torch.tensor([[lines[line]["edit"]] for line in live])
        ownership = Ownership(owner, torch.tensor(step), device)
        result = forward.run(Pass(inputs, ownership, read=1, record=request["layers"]))
        if result.states:
            states = [state.to(device) for state in result.states.values()]
            recorded.append((live, torch.cat(states, dim=1)))

        logits, forecast = sampler.step(result.outputs[:, 0], live, step)
        if forecast is not None:
            forecasts.append((live, forecast))
        for line, token in zip(live, logits.max(-1).indices.tolist(), strict=True):
            replies[line].append(token)
        rows = _surviving_rows([has_ended(replies[n], lines[n], forward.layout) for n in live])
        if not rows:
            break
        if len(rows) < len(live):
            batch.keep(rows)
            live = [live[row] for row in rows]
    return decoded_lines(replies, _by_line(recorded, len(lines)), _by_line(forecasts, len(lines)))


def _surviving_rows(ended: list[bool]) -> list[int]:
    """The last rows fill the gaps and the others stay, so that little of the cache moves."""
    count = ended.count(False)
    spare = [row for row in range(count, len(ended)) if not ended[row]]
    return [spare.pop() if ended[row] else row for row in range(count)]


def _by_line(recorded: list[tuple[list[int], torch.Tensor]], lines: int) -> torch.Tensor | None:
    """[line, layer, step, d] on the host, from each step's live lines and their states."""
    if not recorded:
        return None
    states = torch.cat([step_states for _, step_states in recorded]).cpu()
    line_of = [line for live, _ in recorded for line in live]
    step_of = [step for step, (live, _) in enumerate(recorded) for _ in live]
    by_line = states.new_zeros(lines, states.shape[1], len(recorded), states.shape[2])
    by_line[line_of, :, step_of] = states
    return by_line
