"""Choose one leader on the select share: screen a large pool, race at equal KL, then try the finalists' repairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from steerguard.core.errors import InputError
from steerguard.core.vector import SteeringVector
from steerguard.ranking.dosing import CLOSE, TOLERANCE, Dosed, Doser
from steerguard.ranking.entrants import Entrants
from steerguard.ranking.pool import Pool
from steerguard.ranking.race import race
from steerguard.ranking.scoring import Exam, Scorer
from steerguard.ranking.screen import SHORTLIST, SLICE, Screen, screen
from steerguard.subspace import Basis

# The most finalists that answer under every template, to break a tie.
MAX_TIEBREAK = 3
# What is left of a vector that lies inside the subspace is rounding error, which dosing would blow up.
LEAST_REMAINDER = 1e-3
# A smaller KL can't be matched in float32.
LEAST_KL = 1e-6


@dataclass(frozen=True)
class Trial:
    """An entrant, repaired by `alpha`, at its dose."""

    entrant: int
    alpha: float
    dosed: Dosed


@dataclass(frozen=True)
class Standing:
    """How one candidate did, at one sign and repair, on the last exam that it sat."""

    entrant: int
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
    """`opening` has the race's first round, in which the whole shortlist answered the same questions."""

    leader: Standing
    dosed: Dosed
    tied: list[int]
    finals: list[Standing]
    raced: list[Standing]
    opening: list[Standing]
    entrants: Entrants
    screen: Screen | None


class Chooser:
    def __init__(self, pool: Pool, scorer: Scorer, doser: Doser, exam: Exam, basis: Basis | None) -> None:
        self._scorer = scorer
        self._doser = doser
        self._exam = exam
        self._basis = basis
        self._settings = scorer.settings
        self._session = scorer.session
        self._entrants = Entrants(pool, (1, -1) if self._settings.both_signs else (1,))
        self._screen: Screen | None = None
        self._dosed: dict[int, Dosed] = {}
        self._rounds: list[list[Standing]] = []

    def choose(self) -> Choice:
        field: Sequence[int] = range(len(self._entrants))
        if len(field) > SHORTLIST and not self._settings.thorough:
            self._screen = screen(self._entrants, self._scorer, self._doser, self._exam)
            field = self._screen.shortlist

        def round_of(places: Sequence[int], questions: int) -> np.ndarray:
            return self._round([field[place] for place in places], questions)

        places = race(len(field), len(self._exam.sample), round_of, self._settings.thorough)
        trials = self._with_repairs([field[place] for place in places])
        with self._session.stage("Finals"):
            finals = self._sit(trials, self._exam)
            sound = [place for place, standing in enumerate(finals) if math.isfinite(standing.mean)]
            if not sound:
                raise InputError(
                    "every candidate made the model's output NaN; try --dtype float32, or a lower strength"
                )
            ranked = sorted(sound, key=lambda place: -finals[place].mean)
            contenders = [place for place in ranked[:MAX_TIEBREAK] if self._is_tied(finals[ranked[0]], finals[place])]
            best = contenders[self._break_tie([trials[place] for place in contenders])]

        leader = finals[best]
        tied = [finals[place].index for place in ranked if self._is_tied(leader, finals[place])]
        last_standings = {standing.entrant: standing for standings in self._rounds for standing in standings}
        return Choice(
            leader=leader,
            dosed=trials[best].dosed,
            tied=[index for index in dict.fromkeys(tied) if index != leader.index],
            finals=finals,
            raced=list(last_standings.values()),
            opening=self._rounds[0] if self._rounds else [],
            entrants=self._entrants,
            screen=self._screen,
        )

    def as_given(self, indices: Sequence[int]) -> list[Dosed]:
        """Candidates in their own sign, each at its own dose."""
        return self._doses(list(map(self._entrants.as_given, indices)))

    def _is_tied(self, leader: Standing, rival: Standing) -> bool:
        """Whether the leader's paired advantage could be zero."""
        return self._exam.effect(leader.changes - rival.changes).low <= 0

    def _break_tie(self, contenders: Sequence[Trial]) -> int:
        if len(contenders) == 1:
            return 0
        means = [standing.mean for standing in self._sit(contenders, self._exam.head(None, crossed=True))]
        return int(np.argmax(np.nan_to_num(means, nan=-np.inf)))

    def _round(self, entrants: Sequence[int], questions: int) -> np.ndarray:
        exam = self._exam.head(questions)
        standings = []
        for start in range(0, len(entrants), SLICE):
            part = entrants[start : start + SLICE]
            trials = [Trial(entrant, 0.0, dosed) for entrant, dosed in zip(part, self._doses(part), strict=True)]
            with self._session.stage(f"Racing {len(entrants):,} on {questions} questions"):
                standings += self._sit(trials, exam)
        self._rounds.append(standings)
        return np.array([standing.mean for standing in standings])

    def _sit(self, trials: Sequence[Trial], exam: Exam) -> list[Standing]:
        edits = [self._doser.edit(trial.dosed.vector) for trial in trials]
        return [
            Standing(
                entrant=trial.entrant,
                index=self._entrants.index(trial.entrant),
                sign=self._entrants.sign(trial.entrant),
                alpha=trial.alpha,
                dose=trial.dosed.vector.norm,
                damage=trial.dosed.damage,
                exam=exam,
                changes=changes,
            )
            for trial, changes in zip(trials, self._scorer.changes(edits, exam), strict=True)
        ]

    def _dose(
        self,
        vectors: Sequence[SteeringVector],
        starts: Sequence[float] | None,
        budgets: Sequence[float] = (),
        tolerance: float = TOLERANCE,
    ) -> list[Dosed]:
        if self._settings.strength == "given":
            return self._doser.measured(vectors)
        return self._doser.dose(vectors, budgets or self._settings.budget, starts, tolerance)

    def _doses(self, entrants: Sequence[int]) -> list[Dosed]:
        new = [entrant for entrant in entrants if entrant not in self._dosed]
        starts = self._screen.doses[new].tolist() if self._screen else None
        with self._session.stage("Dosing"):
            dosed = self._dose(list(map(self._entrants.vector, new)), starts)
        self._dosed.update(zip(new, dosed, strict=True))
        return [self._dosed[entrant] for entrant in entrants]

    def _with_repairs(self, finalists: Sequence[int]) -> list[Trial]:
        """Each finalist at each α, dosed afresh, so that a repair must win at equal damage."""
        plain = []
        repaired = []
        budgets = []
        starts = []
        for entrant, original in zip(finalists, self._doses(finalists), strict=True):
            repairs = self._repairs(original.vector)
            if 0 in self._settings.alphas or not repairs:
                plain.append(Trial(entrant, 0.0, original))
            kl = original.damage if original.damage and original.damage > LEAST_KL else self._settings.budget
            for alpha, vector in repairs.items():
                repaired.append(Trial(entrant, alpha, Dosed(vector)))
                budgets.append(kl)
                starts.append(original.vector.norm)
        with self._session.stage("Dosing the repairs"):
            doses = self._dose([trial.dosed.vector for trial in repaired], starts, budgets, CLOSE)
        return plain + [replace(trial, dosed=dosed) for trial, dosed in zip(repaired, doses, strict=True)]

    def _repairs(self, vector: SteeringVector) -> dict[float, SteeringVector]:
        top = self._settings.top
        if not self._basis or (not top and self._basis.is_empty(vector.layers)):
            return {}
        repairs = {alpha: self._basis.repair(vector, alpha, top) for alpha in sorted(self._settings.alphas) if alpha}
        return {alpha: left for alpha, left in repairs.items() if left.norm > LEAST_REMAINDER * vector.norm}


def halved(choice: Choice, doser: Doser) -> Choice:
    return replace(choice, dosed=doser.measured([choice.dosed.vector * 0.5])[0])
