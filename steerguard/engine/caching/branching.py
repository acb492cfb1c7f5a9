"""Score by branching from the model's own cache, where packing would be wrong.

That is so with recurrent layers and with ALiBi. A prompt is still read once, and so are the lower
blocks of its answers. Each branch then takes a row of a batch through the upper blocks.
"""

import torch

from steerguard.engine.caching import native
from steerguard.engine.caching.layers import Cache
from steerguard.engine.jobs.edits import Ownership
from steerguard.engine.jobs.families import Family, families_of, split_evenly
from steerguard.engine.jobs.forward import Fork, Forward, Pass, right_padded
from steerguard.engine.jobs.probe import are_close, reraise_if_out_of_memory
from steerguard.engine.jobs.readers import Reader, Reading
from steerguard.engine.jobs.types import (
    SHARED,
    Budget,
    ModelInputs,
    ModelLayout,
    ScoreRequest,
    SurveyRequest,
    TokenRow,
    Traced,
)

# The copies of a cache that one pass may hold, for each token that it is allowed.
CACHE_BYTES_PER_TOKEN = 2**19


def score(forward: Forward, request: ScoreRequest, size: int, reader: Reader) -> None:
    for index, row in enumerate(request["rows"]):
        cells = [cell for cell in request["cells"] if cell[1] == index]
        RowScorer(forward, index, row, size, reader).score(families_of(forward, cells))
        reader.forget_rows()


class RowScorer:
    """Scores one row. A *feed* is what the model reads of an answer: all but its last token.

    Answers of one token all have the same feed, and so need one branch between them.
    """

    def __init__(
        self, forward: Forward, index: int, row: TokenRow, size: int, reader: Reader
    ) -> None:
        self._forward = forward
        self._index = index
        self._size = size
        self._reader = reader
        *self._prompt, last = row["prompt"]
        answers_by_feed: dict[tuple[int, ...], list[int]] = {}
        for answer, tokens in enumerate(row["answers"]):
            answers_by_feed.setdefault((last, *tokens[:-1]), []).append(answer)
        self._feeds = list(answers_by_feed)
        self._answers = list(answers_by_feed.values())
        self._tokens = right_padded(self._feeds, forward.layout["pad"])["input_ids"]

    def score(self, families: list[Family]) -> None:
        shared, _ = native.read_prompts(self._forward, [SHARED], [self._prompt], self._size)
        most = self._branches_per_pass(shared)
        layers = sorted({family.fork_layer for family in families if family.fork_layer >= 0})
        states = self._unedited_states(shared, layers, most)
        for family in families:
            layer = family.fork_layer
            fork = Fork(layer, states[layer]) if layer >= 0 else None
            edits = [edit for edit, _ in family.cells]
            if not family.edits_prompt:
                self._score_edits(dict.fromkeys(edits, 0), shared, fork, most)
                continue
            for batch in split_evenly(edits, min(self._size // (len(self._prompt) + 1), most)):
                prompts = [self._prompt] * len(batch)
                cache, _ = native.read_prompts(self._forward, batch, prompts, self._size)
                self._score_edits({edit: row for row, edit in enumerate(batch)}, cache, fork, most)

    def _branches_per_pass(self, cache: Cache) -> int:
        by_tokens = self._size // self._tokens.shape[1]
        by_memory = self._size * CACHE_BYTES_PER_TOKEN // max(native.bytes_held(cache), 1)
        return min(by_tokens, by_memory)

    def _unedited_states(
        self, cache: Cache, layers: list[int], most: int
    ) -> dict[int, torch.Tensor]:
        """[feed, step, d] by layer."""
        parts = []
        for feeds in split_evenly(list(range(len(self._feeds))), most) if layers else ():
            inputs = self._inputs(cache, [0] * len(feeds), feeds, first_layer=0)
            parts.append(self._forward.run(Pass(inputs, record=layers)).states)
        return {layer: torch.cat([part[layer] for part in parts]) for layer in layers}

    def _score_edits(
        self, cache_rows: dict[int, int], cache: Cache, fork: Fork | None, most: int
    ) -> None:
        """`cache_rows` gives, for each edit, the row of `cache` that holds its prompt."""
        device = self._forward.device
        steps = self._tokens.shape[1]
        branches = [(edit, feed) for edit in cache_rows for feed in range(len(self._feeds))]
        for batch in split_evenly(branches, most):
            edits = [edit for edit, _ in batch]
            feeds = [feed for _, feed in batch]
            rows = [cache_rows[edit] for edit in edits]
            plan = Pass(self._inputs(cache, rows, feeds, fork.layer + 1 if fork else 0), read=steps)
            plan.ownership = Ownership(torch.tensor(edits)[:, None], torch.arange(steps), device)
            if fork:
                plan.fork = Fork(fork.layer, fork.state[torch.tensor(feeds).to(fork.state.device)])
            outputs = self._forward.run(plan).outputs
            self._reader.take(outputs.flatten(0, 1), self._readings(batch, steps))

    def _inputs(
        self, cache: Cache, rows: list[int], feeds: list[int], first_layer: int
    ) -> ModelInputs:
        device = self._forward.device
        branch = native.branched(cache, torch.tensor(rows).to(device), first_layer)
        tokens = self._tokens[feeds].to(device)
        mask = tokens.new_ones(len(feeds), len(self._prompt) + tokens.shape[1])
        return native.continuing(self._forward, branch, tokens, mask)

    def _readings(self, branches: list[tuple[int, int]], steps: int) -> list[Reading]:
        readings = []
        for place, (edit, feed) in enumerate(branches):
            places = range(place * steps, place * steps + len(self._feeds[feed]))
            readings += [Reading(edit, self._index, at, places) for at in self._answers[feed]]
        return readings


def is_exact(model: Traced, layout: ModelLayout, request: SurveyRequest, budget: Budget) -> bool:
    """Whether several tokens can be fed at once after a branch of the cache."""
    forward = Forward(model, layout)
    try:
        return _continues(forward, request["tokens"], budget["pass_tokens"])
    except Exception as error:  # a model with a cache of its own kind says so in its own way
        reraise_if_out_of_memory(error)
        return False


def _continues(forward: Forward, tokens: list[int], size: int) -> bool:
    prompt = tokens[:-3]
    fed = torch.tensor([tokens[-3:]] * 2).to(forward.device)
    mask = fed.new_ones(len(fed), len(tokens))
    cache, _ = native.read_prompts(forward, [SHARED], [prompt], size)

    def logits_after(branch: Cache) -> torch.Tensor:
        return forward.run(Pass(native.continuing(forward, branch, fed, mask), read=3)).outputs

    # Some recurrent layers start afresh when fed several tokens. No rounding can hide a NaN.
    rows = fed.new_zeros(len(fed))
    for kind in ("conv_states", "recurrent_states"):
        branch = native.branched(cache, rows)
        held = [state for layer in branch.layers for state in getattr(layer, kind, {}).values()]
        spoiled = [state.fill_(torch.nan) for state in held if state is not None]
        if spoiled and not logits_after(branch).isnan().any():
            return False
    whole = forward.run(Pass(right_padded([tokens] * 2, forward.layout["pad"]), read=3)).outputs
    return are_close(logits_after(native.branched(cache, rows)), whole, forward.layout["dtype"])
