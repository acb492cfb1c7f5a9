"""Which model an artifact belongs to."""

from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict

from steerguard.core.errors import InputError
from steerguard.core.hashing import Spelled, record


class Shape(BaseModel):
    """What is known of a model without its weights."""

    model_config = ConfigDict(frozen=True)

    name: str
    width: int
    depth: int

    def check_layers(self, layers: Iterable[int]) -> None:
        for layer in layers:
            if not 0 <= layer < self.depth:
                raise InputError(
                    f"layer {layer} does not exist: {self.name} has layers 0 to {self.depth - 1}"
                )

    def check_width(self, width: int) -> None:
        if width != self.width:
            raise InputError(
                f"its width is {width}, but the hidden size of {self.name} is {self.width}"
            )


class Stamp(Shape):
    """A model's identity. `weights` is a digest of sampled weights; a remote client has none."""

    revision: str | None = None
    weights: str | None = None

    @property
    def spelled(self) -> Spelled:
        """What stored digests hash."""
        shape = {"name": self.name, "width": self.width, "depth": self.depth}
        return record("Stamp", {**shape, "revision": self.revision, "weights": self.weights})

    def same_model(self, other: "Stamp") -> bool:
        if (self.width, self.depth) != (other.width, other.depth):
            return False
        if self.weights and other.weights:
            return self.weights == other.weights
        revisions = {self.revision, other.revision} - {None}
        return self.name == other.name and len(revisions) < 2
