"""The finals: each contender climbs a ladder of doses, on free replies to select questions."""

import math
from collections.abc import Sequence

from steerguard.core.vector import SteeringVector
from steerguard.evaluation.dosing import Dosed, Doser
from steerguard.evaluation.study import Study
from steerguard.ranking.choice import Standing
from steerguard.ranking.ladder import Arm
from steerguard.ranking.scoreboard import STEEP, Scoreboard
from steerguard.ranking.wording import CLEAR_GAIN
from steerguard.records.checks import Rung

# Contenders that climb on after their first dose. Others do only if none of these proves safe.
CLIMBERS = 2
# An untuned climber with less than this share of the best one's gain waits with those others.
FAR_BEHIND = 0.5


class Finals:
    def __init__(self, study: Study, doser: Doser) -> None:
        self.board = Scoreboard(study, doser)
        self._study = study
        self._doser = doser
        self._settings = study.settings
        self._ladder = self.board.ladder

    def run(self, contenders: Sequence[Standing], repairs: Sequence[Standing]) -> None:
        """If the best contender does harm at its dose, its other `repairs` are tried there."""
        self.board.order = [*contenders, *repairs]
        arms = self._by_gain(list(map(self._ladder.first, contenders)))
        # A tuned one loses fewer answers at equal damage, so it may go further than it seems.
        climbers = sorted(arms, key=lambda arm: not arm.is_tuned)[: self._study.cap(CLIMBERS)]
        waiting = self._far_behind(climbers)
        self._climb([arm for arm in climbers if arm not in waiting])
        if not self.board.has_a_safe_one():
            others = [arm for arm in arms if arm not in climbers and self.board[arm].shows]
            self.board.try_out([*waiting, *others])
            self._climb([*waiting, *(arm for arm in others if self.board[arm].is_harmless)])
        best = self.board.best()
        if self.board[best].shows and not self.board.has_a_safe_one():
            siblings = [repair for repair in repairs if repair.entrant == best.standing.entrant]
            beside = [Arm(sibling, best.step) for sibling in siblings]
            self.board.try_out([*self._ladder.below(best), *beside])

    def to_tune(self) -> SteeringVector | None:
        """The untuned vector that shows most, if tuning is asked for or no dose has proved safe.

        Where a tuned vector has competed already, a second one gains little.
        """
        untuned = {arm: found for arm, found in self.board.items() if not arm.is_tuned}
        if not untuned or self._settings.tune is False:
            return None
        source = max(untuned, key=lambda arm: (untuned[arm].is_sound, untuned[arm].gain))
        may_gain = untuned[source].gain >= CLEAR_GAIN and not self._ladder.is_fixed
        fails_a_check = not all(found.is_harmless for found in untuned.values())
        is_first = len(untuned) == len(self.board)
        is_needed = may_gain and fails_a_check and is_first and not self.board.has_a_safe_one()
        return source.vector if self._settings.tune or is_needed else None

    def join(self, latecomers: Sequence[Standing]) -> None:
        self.board.order += latecomers
        self._climb(list(map(self._ladder.first, latecomers)))
        if not self.board.has_a_safe_one():
            self.board.try_out(self._ladder.below(self.board.best()))

    def leader(self) -> Arm:
        self.board.try_out(self.board.halfway_down(self._overshot()))
        return self.board.best()

    def measured(self, arms: Sequence[Arm]) -> list[Dosed]:
        with self._study.session.stage("Measuring damage"):
            return self._doser.measured([arm.vector for arm in arms])

    def frontier(self, leader: Arm) -> list[Rung]:
        """The record of every dose that was tried."""
        order = list(dict.fromkeys(arm.standing for arm in (leader, *self.board)))
        arms = sorted(self.board, key=lambda arm: (order.index(arm.standing), arm.step))
        doses = zip(arms, self.measured(arms), strict=True)
        return [self._rung(arm, dosed, arm == leader) for arm, dosed in doses]

    def _by_gain(self, arms: Sequence[Arm]) -> list[Arm]:
        """At equal damage they lose about as many answers, so those are not yet asked for."""
        self.board.open_with(arms)
        return sorted(arms, key=lambda arm: -self.board[arm].share * self.board[arm].shows)

    def _far_behind(self, climbers: Sequence[Arm]) -> list[Arm]:
        """By all the replies that a climber gets."""
        self.board.judge(climbers)
        gains = {arm: self.board[arm].gain for arm in climbers}
        best = max(gains.values())
        if best <= 0 or self._settings.thorough:
            return []
        return [arm for arm in climbers if not arm.is_tuned and gains[arm] < FAR_BEHIND * best]

    def _climb(self, arms: Sequence[Arm]) -> None:
        """Each goes up for as long as it may rise, or else down for as long as it may fall."""
        self.board.try_out(arms)
        rising = [arm for arm in arms if self._may_rise(arm)]
        falling = [arm for arm in arms if arm not in rising]
        while rising or falling:
            rising = self._moved(list(filter(self._may_rise, rising)), 1)
            falling = self._moved(list(filter(self._may_fall, falling)), -1)
            self.board.try_out([*rising, *falling])

    def _moved(self, arms: Sequence[Arm], steps: int) -> list[Arm]:
        return [arm.moved(steps) for arm in arms if arm.moved(steps) in self._ladder]

    def _may_rise(self, arm: Arm) -> bool:
        """A tuned vector shows little below the dose that it was tuned at, and then steeply."""
        found = self.board[arm]
        is_short = arm.is_tuned and found.gain < CLEAR_GAIN and found.is_nearly_harmless
        return (found.is_harmless or is_short) and not found.is_saturated

    def _may_fall(self, arm: Arm) -> bool:
        """Garbled replies may hide the behaviour. Sound ones without it won't gain it lower."""
        found = self.board[arm]
        is_too_much = found.is_saturated or not found.is_harmless
        return is_too_much and (found.shows or not found.is_sound)

    def _overshot(self) -> list[Arm]:
        """Those that show far more than the best safe one. With none safe, those that do harm."""
        best = self.board[self.board.best()]
        if best.is_safe:
            return [arm for arm, found in self.board.items() if found.gain >= best.gain + STEEP]
        return [arm for arm, found in self.board.items() if not found.is_harmless]

    def _rung(self, arm: Arm, dosed: Dosed, is_leader: bool) -> Rung:
        found = self.board[arm].evaluation
        checks = self._study.select.checks(found)
        return Rung(
            name=("-" if arm.standing.sign < 0 else "") + dosed.vector.name,
            alpha=dosed.vector.alpha,
            dose=dosed.vector.norm,
            damage=dosed.damage if math.isfinite(dosed.damage or 0) else None,
            shown=found.showing.record(),
            lost=found.lost,
            # So few replies can't settle whether it shows.
            checks=[check for check in checks if check.name != "shows"],
            is_leader=is_leader,
        )
