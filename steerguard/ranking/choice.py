"""Choose one leader on the select share: race both signs, then try the finalists' repairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from steerguard.core.errors import InputError
from steerguard.core.hashing import seed_from
from steerguard.core.vector import SteeringVector
from steerguard.ranking.dosing import CLOSE, TOLERANCE, Dosed, Doser
from steerguard.ranking.pool import Pool
from steerguard.ranking.race import race
from steerguard.ranking.scoring import Exam, Scorer
from steerguard.subspace import Basis

_OWN_DOSES = 32
_CROSSED = 3
_SLICE = 1024


@dataclass(frozen=True)
class Standing:
    """How one candidate did, at one sign and repair, on the last exam that it sat."""

    index: int
    sign: int
    alpha: float
    dose: float
    damage: float | None
    exam: Exam
    changes: np.ndarray

    @property
    def mean(self) -> float:
        failed = self.damage is not None and not math.isfinite(self.damage)
        return math.nan if failed else float(self.exam.mean(self.changes))


@dataclass(frozen=True)
class Choice:
    leader: Standing
    dosed: Dosed
    tied: list[int]
    finals: list[Standing]
    raced: list[Standing]


class Chooser:
    """An entrant is a distinct candidate in one sign. Its vector is made when it is scored, and not kept."""

    def __init__(self, pool: Pool, scorer: Scorer, doser: Doser, exam: Exam, basis: Basis | None) -> None:
        self._pool, self._scorer, self._doser, self._exam, self._basis = pool, scorer, doser, exam, basis
        self._settings, self._session = scorer.settings, scorer.session
        self._signs = (1, -1) if self._settings.both_signs else (1,)
        self._own: dict[int, Dosed] = {}
        self._shared: dict[tuple[int, ...], float] = {}
        self._raced: dict[int, Standing] = {}

    def choose(self) -> Choice:
        count = len(self._pool.distinct) * len(self._signs)
        finalists = race(count, len(self._exam.sample), self._round, self._settings.thorough)
        variants = self._variants(finalists)
        self._session.stage = "Finals"
        finals = self._sit(variants, self._exam)
        order = sorted(
            (at for at, own in enumerate(finals) if math.isfinite(own.mean)), key=lambda at: -finals[at].mean
        )
        if not order:
            raise InputError("every candidate made the model's output NaN; try --dtype float32, or a lower strength")
        # Only those that the finals left in doubt sit every template.
        best = [
            at for at in order[:_CROSSED] if self._exam.effect(finals[order[0]].changes - finals[at].changes).low <= 0
        ]
        if len(best) > 1:
            crossed = self._sit([variants[at] for at in best], self._exam.head(None, crossed=True))
            best = [best[int(np.argmax(np.nan_to_num([own.mean for own in crossed], nan=-np.inf)))]]
        leader = finals[best[0]]
        rivals = (finals[at] for at in order if finals[at].index != leader.index)
        tied = [own.index for own in rivals if self._exam.effect(leader.changes - own.changes).low <= 0]
        return Choice(leader, variants[best[0]][2], list(dict.fromkeys(tied)), finals, list(self._raced.values()))

    def as_given(self, indices: Sequence[int]) -> list[Dosed]:
        """Candidates in their own sign, each at its own dose."""
        return self._own_doses([index * len(self._signs) for index in indices])

    def _vector(self, entrant: int) -> SteeringVector:
        index, side = divmod(entrant, len(self._signs))
        return self._pool.distinct[index] * self._signs[side]

    def _round(self, entrants: Sequence[int], questions: int) -> np.ndarray:
        exam = self._exam.head(questions)
        own = len(entrants) <= _OWN_DOSES or self._settings.thorough
        for at in range(0, len(entrants), _SLICE):
            part = entrants[at : at + _SLICE]
            dosed = self._own_doses(part) if own else self._shared_doses(part)
            progress = f", from {at + 1:,}" if len(entrants) > _SLICE else ""
            self._session.stage = f"Racing {len(entrants):,} on {questions} questions{progress}"
            standings = self._sit([(entrant, 0.0, each) for entrant, each in zip(part, dosed, strict=True)], exam)
            self._raced.update(zip(part, standings, strict=True))
        return np.array([self._raced[entrant].mean for entrant in entrants])

    def _sit(self, variants: Sequence[tuple[int, float, Dosed]], exam: Exam) -> list[Standing]:
        changes = self._scorer.changes([self._doser.edit(dosed.vector) for _, _, dosed in variants], exam)
        sides = len(self._signs)
        return [
            Standing(entrant // sides, self._signs[entrant % sides], alpha, dosed.vector.norm, dosed.damage, exam, own)
            for (entrant, alpha, dosed), own in zip(variants, changes, strict=True)
        ]

    def _dose(
        self,
        vectors: Sequence[SteeringVector],
        starts: Sequence[float] | None = None,
        damages: Sequence[float] = (),
        tolerance: float = TOLERANCE,
    ) -> list[Dosed]:
        if self._settings.strength == "given":
            return self._doser.measured(vectors)
        return self._doser.dose(vectors, damages or self._settings.budget, starts, tolerance)

    def _own_doses(self, entrants: Sequence[int]) -> list[Dosed]:
        new = [entrant for entrant in entrants if entrant not in self._own]
        starts = [self._raced[entrant].dose for entrant in new] if self._raced.keys() >= set(new) else None
        self._session.stage = "Dosing"
        self._own.update(zip(new, self._dose([self._vector(entrant) for entrant in new], starts), strict=True))
        return [self._own[entrant] for entrant in entrants]

    def _shared_doses(self, entrants: Sequence[int]) -> list[Dosed]:
        """A large field starts from one dose for each set of layers: a random direction's."""
        vectors = [self._vector(entrant) for entrant in entrants]
        if self._settings.strength == "given":
            return [Dosed(vector) for vector in vectors]
        new = sorted({tuple(vector.layers) for vector in vectors} - self._shared.keys())
        even = [SteeringVector("", dict.fromkeys(layers, np.ones(vectors[0].width))) for layers in new]
        probes = [vector.random_like("", seed_from(self._settings.seed, "shared dose")) for vector in even]
        self._session.stage = "Dosing"
        self._shared.update(zip(new, (dosed.vector.norm for dosed in self._dose(probes)), strict=True))
        units = [vector.unit() for vector in vectors]
        return [Dosed(unit * min(self._shared[tuple(unit.layers)], self._doser.ceiling(unit))) for unit in units]

    def _variants(self, finalists: Sequence[int]) -> list[tuple[int, float, Dosed]]:
        """Each finalist at each α, dosed afresh, so that a repair must win at equal damage."""
        originals = dict(zip(finalists, self._own_doses(finalists), strict=True))
        settings, basis = self._settings, self._basis
        plain, repaired = [], []
        for entrant, dosed in originals.items():
            own = []
            if basis and (settings.top or not basis.is_empty(dosed.vector.layers)):
                tried = [(a, basis.repair(dosed.vector, a, settings.top)) for a in sorted(set(settings.alphas)) if a]
                # A vector inside the subspace leaves only rounding error, which dosing would blow up.
                own = [(entrant, alpha, vector) for alpha, vector in tried if vector.norm > 1e-3 * dosed.vector.norm]
            repaired += own
            if 0 in settings.alphas or not own:
                plain.append((entrant, 0.0, dosed))
        self._session.stage = "Dosing the repairs"
        vectors, before = [vector for _, _, vector in repaired], [originals[entrant] for entrant, _, _ in repaired]
        damages = [own.damage if own.damage and own.damage > 1e-6 else settings.budget for own in before]
        doses = self._dose(vectors, [own.vector.norm for own in before], damages, CLOSE)
        return plain + [(entrant, alpha, dosed) for (entrant, alpha, _), dosed in zip(repaired, doses, strict=True)]


def halved(choice: Choice, doser: Doser) -> Choice:
    return replace(choice, dosed=doser.measured([choice.dosed.vector * 0.5])[0])
