"""Every arm that the finals have tried on select questions, and what was found."""

from collections.abc import Iterator, Mapping, Sequence

from steerguard.core.edit import Edit
from steerguard.evaluation.dosing import Doser
from steerguard.evaluation.evaluator import Evaluation
from steerguard.evaluation.replies import ReplyScorer
from steerguard.evaluation.study import Study
from steerguard.ranking.choice import Standing
from steerguard.ranking.ladder import Arm, Ladder
from steerguard.ranking.prospects import Prospect

# A step over which the behaviour rises by this much may hide the only dose that would pass.
STEEP = 0.3
# Replies at each dose.
REPLIES = 20
# A behaviour that shows this often unsteered has about twice the variance in its gain, and so gets
# about twice the replies.
COMMON = 0.15


class Scoreboard(Mapping[Arm, Prospect]):
    """`order` has the contenders as they were admitted, and breaks ties."""

    def __init__(self, study: Study, doser: Doser) -> None:
        self.ladder = Ladder(doser, study.settings.has_fixed_dose)
        self.order: list[Standing] = []
        self._session = study.session
        self._doser = doser
        self._evaluator = study.select
        self._replies = REPLIES * (4 if study.settings.thorough else 1)
        self._is_free = isinstance(study.behaviour, ReplyScorer)
        self._questions = study.selecting  # choices cost so little that all are asked
        if self._is_free:
            self._questions = study.select.sized(self._replies)
        self._found: dict[Arm, Prospect] = {}

    def __getitem__(self, arm: Arm) -> Prospect:
        return self._found[arm]

    def __iter__(self) -> Iterator[Arm]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def open_with(self, arms: Sequence[Arm]) -> None:
        """Judge the first arms' replies, and from them settle how many the later ones get."""
        self.judge(arms)
        unsteered = self[arms[0]].evaluation.showing.unsteered
        if self._is_free and unsteered.mean() >= COMMON:
            self._questions = self._evaluator.sized(2 * self._replies)

    def judge(self, arms: Sequence[Arm]) -> None:
        """Their replies alone, without the known answers."""
        self._note(arms, self._evaluated(arms))

    def try_out(self, arms: Sequence[Arm]) -> None:
        """Their replies and the known answers, unless those have been asked for."""
        new = [arm for arm in arms if arm not in self or not self[arm].has_losses]
        if not new:
            return
        lines = self._evaluator.lines(list(map(self.edit, new)), self._questions)
        with self._session.stage("Finals"):
            self._session.write_ahead(lines)
        self._note(new, self._evaluator.with_losses(self._evaluated(new)))

    def read_long_replies(self, arm: Arm) -> None:
        self._note([arm], self._evaluator.with_long_replies([self[arm].evaluation]))

    def edit(self, arm: Arm) -> Edit:
        return self._doser.edit(arm.vector)

    def has_a_safe_one(self) -> bool:
        return self[self.best()].is_safe

    def best(self) -> Arm:
        tried = {arm: found for arm, found in self.items() if found.has_losses}
        best = max(tried, key=self._merit)
        above = best.moved(1)
        if above in tried and not tried[best].is_safe and tried[above].is_as_good_as(tried[best]):
            return above
        return best

    def best_to_pass(self, arms: Sequence[Arm]) -> Arm | None:
        passing = [arm for arm in arms if self[arm].may_pass]
        return max(passing, key=self._merit, default=None)

    def halfway_down(self, arms: Sequence[Arm]) -> list[Arm]:
        """From the one that rose most over a harmless step below it, if any rose steeply."""
        rises = {
            arm: self[arm].gain - self[below].gain
            for arm in arms
            for below in self.ladder.below(arm)
            if below in self and self[below].is_harmless
        }
        steep = sorted((arm for arm in rises if rises[arm] >= STEEP), key=lambda arm: -rises[arm])
        return [arm.moved(-0.5) for arm in steep[:1]]

    def _merit(self, arm: Arm) -> tuple[float, ...]:
        """A tie goes to the race's first, and then to the lower dose."""
        return *self[arm].merit, -self.order.index(arm.standing), -arm.step

    def _evaluated(self, arms: Sequence[Arm]) -> list[Evaluation]:
        with self._session.stage("Finals"):
            return self._evaluator.evaluate(list(map(self.edit, arms)), self._questions)

    def _note(self, arms: Sequence[Arm], evaluations: Sequence[Evaluation]) -> None:
        for arm, evaluation in zip(arms, evaluations, strict=True):
            self._found[arm] = Prospect(evaluation, self._evaluator)
