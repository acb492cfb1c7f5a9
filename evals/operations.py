"""The least arithmetic that a job needs, and how fast this machine can do it."""

from dataclasses import dataclass
from typing import Any

import torch

from evals.common import seconds
from steerguard.engine.anatomy import blocks_path, text_config
from steerguard.engine.cpu import linear


@dataclass(frozen=True)
class Counter:
    """Floating-point operations, for a model whose blocks are alike."""

    per_block: int
    per_head: int
    width: int
    depth: int

    @classmethod
    def of(cls, model: Any) -> "Counter":
        blocks = model.get_submodule(blocks_path(model))
        per_block = 2 * sum(weight.numel() for weight in blocks[0].parameters() if weight.ndim > 1)
        per_head = 2 * model.get_output_embeddings().weight.numel()
        return cls(per_block, per_head, text_config(model).hidden_size, len(blocks))

    def reading(self, tokens: int, above: int = -1, after: int = 0) -> float:
        """`tokens` that follow `after` others, through the blocks above layer `above`."""
        attention = 4 * self.width * (after + tokens / 2)
        return tokens * (self.depth - 1 - above) * (self.per_block + attention)

    def answering(self, tokens: int, above: int, after: int) -> float:
        return self.reading(tokens, above, after) + tokens * self.per_head


def product_rates(model: Any) -> dict[str, float]:
    """Operations a second in large square products, by library."""
    side = 2048 if model.device.type == "cpu" else 8192
    square = torch.randn(side, side, dtype=model.dtype, device=model.device)
    products = {"torch": lambda: square @ square}
    if square.is_cpu and square.dtype == torch.float32 and linear.uses_onednn():
        products["oneDNN"] = lambda: linear.product(square, square)
    return {name: 2 * side**3 / seconds(product, 10) for name, product in products.items()}
