"""hotwire's .pt file: [depth, d], in which row N is block N. `bare` reads it back."""

import io

import torch

from steerguard.core.vector import SteeringVector


def encode(vector: SteeringVector, depth: int) -> bytes:
    rows = torch.zeros(depth, vector.width)
    for layer in vector.layers:
        rows[layer] = vector[layer]
    buffer = io.BytesIO()
    torch.save(rows, buffer)
    return buffer.getvalue()
