"""Attention for one new token in each row, which reads every key once.

transformers would copy a key for each head that shares it, and a batch would copy the start that
its prompts have in common for each row.
"""

import torch
from torch.utils.weak import WeakTensorKeyDictionary

# A shared prefix takes more operations, which pay once it spares this many copies of a token.
FEWEST_SPARED = 2048

# For the keys of a batch's rows: the keys and values [1, head, column, width] before them all.
prefixes = WeakTensorKeyDictionary()


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    scale: float | None,
) -> torch.Tensor:
    """[row, 1, head, width], for a `query` [row, head, 1, width].

    The additive `mask` [row, 1, 1, column] covers the prefix too, if `key` has one.
    """
    rows, heads, _, width = query.shape
    # The heads that share a key are as good as so many tokens of one head.
    grouped = query.reshape(rows, key.shape[1], -1, width) * (scale or width**-0.5)
    # With so few queries, this order of product is quicker than the other, and than torch's kernel.
    scores = (key @ grouped.mT).mT
    if key in prefixes:
        output = _after_prefix(grouped, scores, prefixes[key], value, mask)
    else:
        output = _weights(scores + mask) @ value
    return output.reshape(rows, 1, heads, -1)


def _after_prefix(
    query: torch.Tensor,
    own_scores: torch.Tensor,
    prefix: tuple[torch.Tensor, torch.Tensor],
    value: torch.Tensor,
    mask: torch.Tensor,
) -> torch.Tensor:
    """`query` is [row, head, member, width]. All rows meet the prefix in one product."""
    prefix_key, prefix_value = (side[0] for side in prefix)
    length = prefix_key.shape[1]
    on_prefix = torch.einsum("rhmw,hcw->rhmc", query, prefix_key)
    weights = _weights(torch.cat([on_prefix, own_scores], dim=-1).add_(mask))
    from_prefix = torch.einsum("rhmc,hcw->rhmw", weights[..., :length], prefix_value)
    return from_prefix + weights[..., length:] @ value


def _weights(scores: torch.Tensor) -> torch.Tensor:
    return scores.softmax(-1, dtype=torch.float32).to(scores.dtype)
