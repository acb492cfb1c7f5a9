"""Decide which cells go through the model together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from steerguard.engine.jobs.forward import Forward
from steerguard.engine.jobs.tree import Copy, TokenTree
from steerguard.engine.jobs.types import UNEDITED, Cell

Item = TypeVar("Item")


class Family:
    """Cells that leave the unedited model after the same block, and treat the prompt alike."""

    def __init__(self, fork_layer: int, edits_prompt: bool) -> None:
        self.fork_layer = fork_layer
        self.edits_prompt = edits_prompt
        self.cells: list[Cell] = []


def families_of(forward: Forward, cells: Sequence[Cell]) -> list[Family]:
    """Each family's cells are in order of row.

    The unedited cells ride with the family that forks last, so that they round as it does. That
    family goes first, since a KL needs its reference.
    """
    edits_prompt = forward.editor.edits["edits_prompt"]
    edits = {edit for edit, _ in cells} - {UNEDITED}
    kinds = {edit: (forward.fork_layer(edit), edits_prompt[edit]) for edit in edits}
    on_shared_prompt = [kind for kind in kinds.values() if not kind[1]]
    kinds[UNEDITED] = max(on_shared_prompt, default=(forward.fork_layer(UNEDITED), False))
    families = {kinds[UNEDITED]: Family(*kinds[UNEDITED])}
    for edit, row in sorted(cells, key=lambda cell: cell[::-1]):
        if kinds[edit] not in families:
            families[kinds[edit]] = Family(*kinds[edit])
        families[kinds[edit]].cells.append((edit, row))
    return [family for family in families.values() if family.cells]


def split_into_passes(tree: TokenTree, family: Family, size: int, cached: bool) -> list[list[Cell]]:
    """Passes of about `size` tokens. With `cached`, prompts are read beforehand."""
    if family.edits_prompt:
        # Such edits share nothing with each other, but each shares the template among its rows.
        pieces = [[cell] for cell in sorted(family.cells)]
        if cached:
            return pieces
    else:
        pieces = _even_pieces(tree, family.cells, size, cached)
    passes: list[list[Cell]] = []
    held: set[Copy] = set()
    for piece in pieces:
        needed = set(tree.reply_copies(piece))
        if not cached:
            needed.update(tree.prompt_copies(piece, family.edits_prompt))
        if not passes or len(held) + len(needed - held) > size:
            passes.append([])
            held = set()
        passes[-1] += piece
        held |= needed
    return passes


def _even_pieces(tree: TokenTree, cells: list[Cell], size: int, cached: bool) -> list[list[Cell]]:
    """Each row's cells, in the fewest equal pieces that each fit a pass."""
    by_row: dict[int, list[Cell]] = {}
    for cell in cells:
        by_row.setdefault(cell[1], []).append(cell)
    pieces = []
    for row, branches in by_row.items():
        prompt = 0 if cached else len(tree.prompts[row])
        # Each pass repeats the prompt, so even a long one gets as many tokens of branches again.
        room = max(size - prompt, prompt)
        pieces += split_evenly(branches, room // len(tree.replies[row]))
    return pieces


def split_evenly(items: list[Item], most: int) -> list[list[Item]]:
    """The fewest runs of at most `most` items, and at least one, as equal as can be."""
    count = math.ceil(len(items) / max(most, 1))
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]
