"""Attention that skips what a packed mask hides.

A branch sees its prompt and itself, a small part of its pass. So queries go in tiles, each with
only the keys that it sees.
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
from steerguard.engine.cpu import decoding

NAME = "steerguard_tiles"
# About this many queries share a tile.
TILE = 32
# The kernel is quickest on a multiple of this many keys.
LANES = 16
# Tiles pay only if they hold less than this share of the mask.
WORTHWHILE_SHARE = 0.75
# Each tile copies its keys, which costs more than it saves once there are this many.
MOST_KEYS = 1024
PADDING = -1


class Tiles(NamedTuple):
    """`queries` and `keys` are [tile, token] by position, and `mask` is [tile, 1, query, key].

    `places` gives each query's row among those of all the tiles.
    """

    queries: torch.Tensor
    keys: torch.Tensor
    mask: torch.Tensor
    places: torch.Tensor


def tiles_of(mask: torch.Tensor) -> Tiles | None:
    """Cut an additive mask [query, key] into runs of queries. None where that would save little."""
    hidden = torch.finfo(mask.dtype).min
    sees = (mask > hidden).numpy()
    key_sets = [int.from_bytes(row.tobytes()) for row in np.packbits(sees, axis=1)]
    most_seen = max(keys.bit_count() for keys in key_sets)
    # Each further query adds at least its own key.
    width = LANES * ((most_seen + TILE) // LANES)
    height = width - most_seen + 1
    starts = _tile_starts(key_sets, height, width)
    if width > MOST_KEYS or len(starts) * height * width > WORTHWHILE_SHARE * mask.numel():
        return None

    runs = list(torch.arange(len(key_sets)).tensor_split(starts[1:]))
    seen = [torch.from_numpy(np.flatnonzero(part.any(0))) for part in np.split(sees, starts[1:])]
    queries = pad_sequence(runs, batch_first=True, padding_value=PADDING)
    keys = pad_sequence(seen, batch_first=True, padding_value=PADDING)
    masks = mask[queries[:, :, None], keys[:, None]].masked_fill_(keys[:, None] == PADDING, hidden)
    places = (queries.flatten() != PADDING).nonzero()[:, 0]
    return Tiles(queries.clamp(min=0), keys.clamp(min=0), masks[:, None], places)


def _tile_starts(key_sets: list[int], height: int, width: int) -> list[int]:
    """All tiles are padded to the widest, so one ends where a second prompt would widen it."""
    starts = [0]
    held = 0
    for query, keys in enumerate(key_sets):
        if query - starts[-1] == height or (held | keys).bit_count() > width:
            starts.append(query)
            held = 0
        held |= keys
    return starts


# Every layer of a pass gets the same mask.
_tiles_by_mask = WeakTensorKeyDictionary()


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """What transformers' sdpa attention computes."""
    mask = attention_mask
    is_plain = all(options.get(name) is None for name in ("position_bias", "softcap"))
    if mask is None or not (is_plain and mask.is_floating_point() and mask.is_cpu):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if query.shape[2] == 1 and mask.shape[1] == 1:
        return decoding.attend(query, key, value, mask, options.get("scaling")), None
    if len(query) > 1 or mask.shape != (1, 1, query.shape[2], key.shape[2]):
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    if mask not in _tiles_by_mask:
        _tiles_by_mask[mask] = tiles_of(mask[0, 0])
    tiles = _tiles_by_mask[mask]
    if tiles:
        query = _picked(query, tiles.queries)
        key = _picked(key, tiles.keys)
        value = _picked(value, tiles.keys)
        mask = tiles.mask
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=options.get("scaling"), enable_gqa=True
    ).transpose(1, 2)
    return (output.flatten(0, 1).index_select(0, tiles.places)[None] if tiles else output), None


def _picked(heads: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """[1, head, token, d] to [tile, head, token, d]."""
    by_token = heads[0].transpose(0, 1).index_select(0, tokens.flatten())
    return by_token.unflatten(0, tokens.shape).transpose(1, 2)


def _explicit_mask(*args: Any, **options: Any) -> torch.Tensor:
    """Models leave a plain causal mask out only where they know that "sdpa" will supply it."""
    return sdpa_mask(*args, **{**options, "allow_is_causal_skip": False})


def uninstall(twin: Any) -> None:
    text_config(twin)._attn_implementation = "sdpa"


def install(twin: Any) -> bool:
    """Returns whether the model can use it."""
    config = text_config(twin)
    if config._attn_implementation != "sdpa" or not twin.is_backend_compatible():
        return False
    transformers.AttentionInterface.register(NAME, attend)
    transformers.AttentionMaskInterface.register(NAME, _explicit_mask)
    config._attn_implementation = NAME
    return True
