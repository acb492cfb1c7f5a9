"""An entrant is a distinct candidate in one sign. They are numbered, and made on need."""

from dataclasses import dataclass

from steerguard.core.vector import SteeringVector
from steerguard.ranking.pool import Pool


@dataclass(frozen=True)
class Entrants:
    pool: Pool
    signs: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.pool) * len(self.signs)

    def index(self, entrant: int) -> int:
        """Of its candidate, in the pool."""
        return entrant // len(self.signs)

    def sign(self, entrant: int) -> int:
        return self.signs[entrant % len(self.signs)]

    def as_given(self, index: int) -> int:
        """The entrant that is a candidate in its own sign."""
        return index * len(self.signs)

    def vector(self, entrant: int) -> SteeringVector:
        return self.pool.vector(self.index(entrant)) * self.sign(entrant)
