"""Attention that skips what a packed mask hides. It is for the CPU, and only on our own copy of a model's modules.

A branch sees its prompt and itself, a small part of its pass. So queries go in tiles, each with the keys that it sees.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from steerguard.engine.anatomy import text_config

_NAME = "steerguard_tiles"
_TILE = 32
_LANES = 16  # the kernel is quickest on a multiple of this many keys


class Tiles(NamedTuple):
    """Each tile's `queries` and `keys` by position, its `mask`, and each query's `place` among all the tiles' rows."""

    queries: torch.Tensor
    keys: torch.Tensor
    mask: torch.Tensor
    place: torch.Tensor


def tiles_of(mask: torch.Tensor) -> Tiles | None:
    """Cut an additive mask [query, key] into runs of queries. None where that would save little."""
    sees = (mask > torch.finfo(mask.dtype).min).numpy()
    rows = [int.from_bytes(row.tobytes()) for row in np.packbits(sees, axis=1)]
    # Each query adds its own key. All tiles are padded to the widest, so one ends where a second prompt would widen it.
    most = max(row.bit_count() for row in rows)
    width = _LANES * ((most + _TILE) // _LANES)
    height = width - most + 1
    starts, held = [0], 0
    for at, row in enumerate(rows):
        if at - starts[-1] == height or (held | row).bit_count() > width:
            starts.append(at)
            held = 0
        held |= row
    if len(starts) * height * width > 0.75 * mask.numel():
        return None
    runs = [torch.arange(start, end) for start, end in zip(starts, [*starts[1:], len(rows)], strict=True)]
    seen = [torch.from_numpy(np.flatnonzero(part.any(0))) for part in np.split(sees, starts[1:])]
    queries, keys = (pad_sequence(own, batch_first=True, padding_value=-1) for own in (runs, seen))
    parts = mask[queries[:, :, None], keys[:, None]].masked_fill_(keys[:, None] < 0, torch.finfo(mask.dtype).min)
    return Tiles(queries.clamp(min=0), keys.clamp(min=0), parts[:, None], (queries.flatten() >= 0).nonzero()[:, 0])


_known = WeakTensorKeyDictionary()  # every layer of a pass gets the same mask


def attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> tuple[Any, None]:
    """What transformers' sdpa attention computes."""
    mask, length = attention_mask, query.shape[2]
    packed = mask is not None and mask.is_floating_point() and mask.shape == (1, 1, length, length)
    tiles = None
    if packed and len(query) == 1 and mask.is_cpu and options.get("position_bias") is None:
        if mask not in _known:
            _known[mask] = tiles_of(mask[0, 0])
        tiles = _known[mask]
    if tiles is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    output = torch.nn.functional.scaled_dot_product_attention(
        _picked(query, tiles.queries),
        _picked(key, tiles.keys),
        _picked(value, tiles.keys),
        tiles.mask,
        scale=options.get("scaling"),
        enable_gqa=True,
    )
    return output.transpose(1, 2).flatten(0, 1).index_select(0, tiles.place)[None], None


def _picked(heads: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """[1, head, token, d] to [tile, head, token, d]."""
    return heads[0].transpose(0, 1).index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2)


def can_tile(model: Any) -> bool:
    uses_sdpa = text_config(model)._attn_implementation == "sdpa" and model.is_backend_compatible()
    return bool(uses_sdpa and model.device.type == "cpu")


def tile_attention(model: Any) -> None:
    if can_tile(model):
        transformers.AttentionInterface.register(_NAME, attend)
        transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
        text_config(model)._attn_implementation = _NAME
