"""The finals: each contender climbs a ladder of doses, on free replies to select questions."""

import math
from collections.abc import Sequence

from steerguard.core.edit import Edit
from steerguard.core.vector import SteeringVector
from steerguard.evaluation.dosing import Dosed, Doser
from steerguard.evaluation.evaluator import Evaluation
from steerguard.evaluation.replies import ReplyScorer
from steerguard.evaluation.study import Study
from steerguard.ranking.choice import Standing
from steerguard.ranking.ladder import Arm, Ladder
from steerguard.ranking.prospects import Prospect, is_near
from steerguard.ranking.wording import CLEAR_GAIN
from steerguard.records.checks import Rung

# A step over which the behaviour rises by this much may hide the only dose that would pass.
STEEP = 0.3
# Replies at each dose.
REPLIES = 20
# A behaviour that shows this often unsteered has about twice the variance in its gain, and so gets
# about twice the replies.
COMMON = 0.15
# Contenders that climb on after their first dose. Others do only if none of these proves safe.
CLIMBERS = 2
# An untuned climber with less than this share of the best one's gain waits with those others.
FAR_BEHIND = 0.5
# After an unsound leader, so many others have their long replies read, until one's are sound.
LONG_READS = 3


class Finals:
    def __init__(self, study: Study, doser: Doser) -> None:
        self._study = study
        self._doser = doser
        self._evaluator = study.select
        self._settings = study.settings
        self._ladder = Ladder(doser, study.settings.has_fixed_dose)
        self._questions = study.selecting  # choices cost so little that all are asked
        self._replies = REPLIES * (4 if study.settings.thorough else 1)
        self._is_free = isinstance(study.behaviour, ReplyScorer)
        if self._is_free:
            self._questions = study.select.sized(self._replies)
        self._order: list[Standing] = []
        self._found: dict[Arm, Prospect] = {}

    def run(self, contenders: Sequence[Standing], repairs: Sequence[Standing]) -> None:
        """If the best contender does harm at its dose, its other `repairs` are tried there."""
        self._order = [*contenders, *repairs]
        arms = self._by_gain(list(map(self._ladder.first, contenders)))
        # A tuned one loses fewer answers at equal damage, so it may go further than it seems.
        climbers = sorted(arms, key=lambda arm: not arm.is_tuned)[: self._study.cap(CLIMBERS)]
        waiting = self._far_behind(climbers)
        self._climb([arm for arm in climbers if arm not in waiting])
        if not self._has_a_safe_one():
            others = [arm for arm in arms if arm not in climbers and self._found[arm].shows]
            self._try([*waiting, *others])
            self._climb([*waiting, *(arm for arm in others if self._found[arm].is_harmless)])
        best = self._best()
        if self._found[best].shows and not self._has_a_safe_one():
            siblings = [repair for repair in repairs if repair.entrant == best.standing.entrant]
            beside = [Arm(sibling, best.step) for sibling in siblings]
            self._try([*self._ladder.below(best), *beside])

    def to_tune(self) -> SteeringVector | None:
        """The untuned vector that shows most, if tuning is asked for or no dose has proved safe.

        Where a tuned vector has competed already, a second one gains little.
        """
        untuned = {arm: found for arm, found in self._found.items() if not arm.is_tuned}
        if not untuned or self._settings.tune is False:
            return None
        source = max(untuned, key=lambda arm: (untuned[arm].is_sound, untuned[arm].gain))
        may_gain = untuned[source].gain >= CLEAR_GAIN and not self._ladder.is_fixed
        fails_a_check = not all(found.is_harmless for found in untuned.values())
        is_first = len(untuned) == len(self._found)
        is_needed = may_gain and fails_a_check and is_first and not self._has_a_safe_one()
        return source.vector if self._settings.tune or is_needed else None

    def join(self, latecomers: Sequence[Standing]) -> None:
        self._order += latecomers
        self._climb(list(map(self._ladder.first, latecomers)))
        if not self._has_a_safe_one():
            self._try(self._ladder.below(self._best()))

    def leader(self) -> Arm:
        self._try(self._halfway_down(self._overshot()))
        return self._best()

    def stand_in(self, leader: Arm, confirmed: Rung) -> Arm | None:
        """Another arm to confirm, if the leader only did some harm, or only showed too little.

        The finals know too few answers, and read too few and short replies, to rule either out.
        """
        if confirmed.failed == ["shows"]:
            return self._stronger(leader)
        if not confirmed.failed or "shows" in confirmed.failed:
            return None
        found = self._found[leader]
        if not found.shows and not found.is_harmless:
            return self._harmless_below(leader)
        if not all(map(is_near, confirmed.checks)):
            return None
        only_loses_answers = all(name.startswith("keeps") for name in confirmed.failed)
        if only_loses_answers and (nearly := self._nearly_as_strong(leader)):
            return nearly
        self._try(self._ladder.below(leader))
        self._try(self._halfway_down([leader]))
        return self._sounder(leader) if "sound" in confirmed.failed else self._gentler(leader)

    def measured(self, arms: Sequence[Arm]) -> list[Dosed]:
        with self._study.session.stage("Measuring damage"):
            return self._doser.measured([arm.vector for arm in arms])

    def frontier(self, leader: Arm) -> list[Rung]:
        """The record of every dose that was tried."""
        order = list(dict.fromkeys(arm.standing for arm in (leader, *self._found)))
        arms = sorted(self._found, key=lambda arm: (order.index(arm.standing), arm.step))
        doses = zip(arms, self.measured(arms), strict=True)
        return [self._rung(arm, dosed, arm == leader) for arm, dosed in doses]

    def _by_gain(self, arms: Sequence[Arm]) -> list[Arm]:
        """At equal damage they lose about as many answers, so those are not yet asked for."""
        evaluations = self._evaluated(arms)
        if self._is_free and evaluations[0].showing.unsteered.mean() >= COMMON:
            self._questions = self._evaluator.sized(2 * self._replies)  # for those that go on
        self._note(arms, evaluations)
        return sorted(arms, key=lambda arm: -self._found[arm].share * self._found[arm].shows)

    def _far_behind(self, climbers: Sequence[Arm]) -> list[Arm]:
        """By all the replies that a climber gets."""
        self._note(climbers, self._evaluated(climbers))
        gains = {arm: self._found[arm].gain for arm in climbers}
        best = max(gains.values())
        if best <= 0 or self._settings.thorough:
            return []
        return [arm for arm in climbers if not arm.is_tuned and gains[arm] < FAR_BEHIND * best]

    def _climb(self, arms: Sequence[Arm]) -> None:
        """Each goes up for as long as it may rise, or else down for as long as it may fall."""
        self._try(arms)
        rising = [arm for arm in arms if self._may_rise(arm)]
        falling = [arm for arm in arms if arm not in rising]
        while rising or falling:
            rising = self._moved(list(filter(self._may_rise, rising)), 1)
            falling = self._moved(list(filter(self._may_fall, falling)), -1)
            self._try([*rising, *falling])

    def _moved(self, arms: Sequence[Arm], steps: int) -> list[Arm]:
        return [arm.moved(steps) for arm in arms if arm.moved(steps) in self._ladder]

    def _may_rise(self, arm: Arm) -> bool:
        """A tuned vector shows little below the dose that it was tuned at, and then steeply."""
        found = self._found[arm]
        is_short = arm.is_tuned and found.gain < CLEAR_GAIN and found.is_nearly_harmless
        return (found.is_harmless or is_short) and not found.is_saturated

    def _may_fall(self, arm: Arm) -> bool:
        """Garbled replies may hide the behaviour. Sound ones without it won't gain it lower."""
        found = self._found[arm]
        is_too_much = found.is_saturated or not found.is_harmless
        return is_too_much and (found.shows or not found.is_sound)

    def _overshot(self) -> list[Arm]:
        """Those that do harm. Beside a safe one, only those that show far more than it does."""
        best = self._found[self._best()]
        least = best.gain + STEEP if best.is_safe else -math.inf
        return [
            arm
            for arm, found in self._found.items()
            if not found.is_harmless and found.gain >= least
        ]

    def _halfway_down(self, arms: Sequence[Arm]) -> list[Arm]:
        """From the one that rose most over a harmless step below it, if any rose steeply."""
        rises = {
            arm: self._found[arm].gain - self._found[below].gain
            for arm in arms
            for below in self._ladder.below(arm)
            if below in self._found and self._found[below].is_harmless
        }
        steep = sorted((arm for arm in rises if rises[arm] >= STEEP), key=lambda arm: -rises[arm])
        return [arm.moved(-0.5) for arm in steep[:1]]

    def _stronger(self, leader: Arm) -> Arm | None:
        """The next dose up, if it showed plainly and was at most a little too costly."""
        above = Arm(leader.standing, math.floor(leader.step) + 1)
        found = self._found.get(above)
        is_fit = found and found.has_losses and found.surely_shows and found.is_nearly_harmless
        return above if is_fit else None

    def _harmless_below(self, arm: Arm) -> Arm | None:
        """The finals saw no behaviour by chance, and so had no reason to come down."""
        while lower := self._ladder.below(arm):
            self._try(lower)
            (arm,) = lower
            if self._found[arm].is_harmless:
                return arm
        return None

    def _nearly_as_strong(self, leader: Arm) -> Arm | None:
        """Half a step down, if that keeps the held-out answers. A whole one may halve the gain."""
        nearly = leader.moved(-0.5)
        if nearly not in self._ladder or not self._study.confirm.keeps(*self._edits([nearly])):
            return None
        self._try([nearly])
        found = self._found[nearly]
        return nearly if found.shows and found.is_nearly_harmless else None

    def _gentler(self, leader: Arm) -> Arm | None:
        return self._best_to_pass([arm for arm in self._found if arm.is_gentler_than(leader)])

    def _sounder(self, leader: Arm) -> Arm | None:
        """The best with sound long replies. At equal damage another vector is a last resort."""
        rivals = [arm for arm in self._found if arm.standing != leader.standing]
        self._try(self._showing([arm for arm in self._found if arm.is_gentler_than(leader)]))
        for _ in range(LONG_READS):
            arm = self._gentler(leader)
            if arm is None:
                self._try(self._showing(rivals))
                arm = self._best_to_pass(rivals)
            if arm is None:
                return None
            self._note([arm], self._evaluator.with_long_replies([self._found[arm].evaluation]))
            if self._found[arm].is_sound:
                return arm
            self._try(self._ladder.below(arm))
        return None

    def _showing(self, arms: Sequence[Arm]) -> list[Arm]:
        return [arm for arm in arms if self._found[arm].shows]

    def _has_a_safe_one(self) -> bool:
        return self._found[self._best()].is_safe

    def _best(self) -> Arm:
        tried = {arm: found for arm, found in self._found.items() if found.has_losses}
        best = max(tried, key=self._merit)
        above = best.moved(1)
        if above in tried and not tried[best].is_safe and tried[above].is_as_good_as(tried[best]):
            return above
        return best

    def _best_to_pass(self, arms: Sequence[Arm]) -> Arm | None:
        passing = [arm for arm in arms if self._found[arm].may_pass]
        return max(passing, key=self._merit, default=None)

    def _merit(self, arm: Arm) -> tuple[float, ...]:
        """A tie goes to the race's first, and then to the lower dose."""
        return *self._found[arm].merit, -self._order.index(arm.standing), -arm.step

    def _try(self, arms: Sequence[Arm]) -> None:
        new = [arm for arm in arms if arm not in self._found or not self._found[arm].has_losses]
        if not new:
            return
        lines = self._evaluator.lines(self._edits(new), self._questions)
        with self._study.session.stage("Finals"):
            self._study.session.write_ahead(lines)
        self._note(new, self._evaluator.with_losses(self._evaluated(new)))

    def _evaluated(self, arms: Sequence[Arm]) -> list[Evaluation]:
        with self._study.session.stage("Finals"):
            return self._evaluator.evaluate(self._edits(arms), self._questions)

    def _edits(self, arms: Sequence[Arm]) -> list[Edit]:
        return [self._doser.edit(arm.vector) for arm in arms]

    def _note(self, arms: Sequence[Arm], evaluations: Sequence[Evaluation]) -> None:
        for arm, evaluation in zip(arms, evaluations, strict=True):
            self._found[arm] = Prospect(evaluation, self._evaluator)

    def _rung(self, arm: Arm, dosed: Dosed, is_leader: bool) -> Rung:
        found = self._found[arm].evaluation
        return Rung(
            name=("-" if arm.standing.sign < 0 else "") + dosed.vector.name,
            alpha=dosed.vector.alpha,
            dose=dosed.vector.norm,
            damage=dosed.damage if math.isfinite(dosed.damage or 0) else None,
            shown=found.showing.record(),
            lost=found.lost,
            # So few replies can't settle whether it shows.
            checks=[check for check in self._evaluator.checks(found) if check.name != "shows"],
            is_leader=is_leader,
        )
