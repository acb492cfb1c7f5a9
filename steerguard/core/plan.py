"""How the engine runs one model."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class ExecutionPlan(BaseModel):
    """The short cuts that a trial found exact. docs/architecture.md describes each."""

    model_config = ConfigDict(frozen=True)

    scorer: Literal["packed", "branched", "sequences"]
    decoder: Literal["tree", "cache", "generate"]
    head: Literal["fused", "logits"]
    # "tiled", or the name of transformers' own implementation.
    attention: str
    products: Literal["onednn", "torch"]
    # The last block up to which work is shared among edits, or -1.
    last_fork: int
    # A longer sequence gets the scorer "sequences" and the decoder "generate".
    length_limit: int | None

    def __str__(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in self)

    def allows(self, length: int) -> bool:
        return self.length_limit is None or length <= self.length_limit
