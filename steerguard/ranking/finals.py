"""The finals: each contender climbs a ladder of doses, on free replies to select questions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import stats

from steerguard.core.edit import Edit
from steerguard.core.vector import TUNED, SteeringVector
from steerguard.evaluation.checks import HARMS
from steerguard.evaluation.dosing import Dosed, Doser
from steerguard.evaluation.evaluator import Evaluation
from steerguard.evaluation.keeps import Loss
from steerguard.evaluation.replies import ReplyScorer
from steerguard.evaluation.study import Study
from steerguard.ranking.choice import Standing
from steerguard.ranking.wording import CLEAR_GAIN
from steerguard.records.checks import Check, Rung

# Each step multiplies the dose by this, and so about doubles the damage.
STEP = math.sqrt(2)
# Steps from the race's dose: where a climb starts, and how far it may go.
FIRST_STEP, LOWEST_STEP, HIGHEST_STEP = 1, -3, 5
# A step over which the behaviour rises by this much may hide the only dose that would pass.
STEEP = 0.3
# Replies at each dose.
REPLIES = 20
# A behaviour that shows this often unsteered has about twice the variance in its gain, and so gets
# about twice the replies.
COMMON = 0.15
# Contenders that climb on after their first dose. Others do only if these all fail.
CLIMBERS = 2
# Leaders whose long replies are read, one after another, until one's are sound.
LONG_READS = 3
# Past this share, a stronger dose has nothing to add.
SATURATED = 0.9
# A dose is safe if it is this likely to pass confirmation, which measures a gain to within about
# this much.
SAFE, CONFIRMED_WITHIN = 0.75, 0.1


@dataclass(frozen=True)
class Arm:
    """A contender, at `step` on its ladder."""

    standing: Standing
    step: float


class Finals:
    def __init__(self, study: Study, doser: Doser) -> None:
        self._study = study
        self._doser = doser
        self._evaluator = study.select
        self._settings = study.settings
        self._questions = study.selecting  # choices cost so little that all are asked
        self._replies = REPLIES * (4 if study.settings.thorough else 1)
        self._is_free = isinstance(study.behaviour, ReplyScorer)
        if self._is_free:
            self._questions = study.select.sized(self._replies)
        self._order: list[Standing] = []
        self._found: dict[Arm, Evaluation] = {}

    def run(self, contenders: Sequence[Standing], repairs: Sequence[Standing]) -> None:
        """If the best contender does harm at its dose, its other `repairs` are tried there."""
        self._order = [*contenders, *repairs]
        arms = self._by_gain([self._first_arm(standing) for standing in contenders])
        # A tuned one loses fewer answers at equal damage, so it may go further.
        arms.sort(key=lambda arm: not _is_tuned(arm))
        climbers = arms[: self._study.cap(CLIMBERS)]
        self._climb(climbers)
        if not self._is_safe(self._best()):
            others = list(filter(self._shows, arms[len(climbers) :]))
            self._try(others)
            self._climb(list(filter(self._is_harmless, others)))
        best = self._best()
        if self._shows(best) and not self._is_safe(best):
            siblings = [repair for repair in repairs if repair.entrant == best.standing.entrant]
            self._try([*self._lower(best), *(Arm(sibling, best.step) for sibling in siblings)])

    def to_tune(self) -> SteeringVector | None:
        """The untuned vector that shows most, if tuning is asked for or no dose has proved safe.

        Where a tuned vector has competed already, a second one gains little.
        """
        arms = [arm for arm in self._found if not _is_tuned(arm)]
        if not arms or self._settings.tune is False:
            return None
        source = max(arms, key=lambda arm: (self._found[arm].is_sound, self._gain(arm)))
        may_gain = self._gain(source) >= CLEAR_GAIN and not self._settings.has_fixed_dose
        fails_a_check = not all(map(self._is_harmless, arms))
        is_first = len(arms) == len(self._found)
        is_needed = may_gain and fails_a_check and is_first and not self._is_safe(self._best())
        return self.vector(source) if self._settings.tune or is_needed else None

    def join(self, latecomers: Sequence[Standing]) -> None:
        self._order += latecomers
        self._climb(list(map(self._first_arm, latecomers)))
        if not self._is_safe(self._best()):
            self._try(self._lower(self._best()))

    def stand_in(self, leader: Arm, found: Rung) -> Arm | None:
        """Another arm to confirm, if the leader only did some harm, or only showed too little.

        The finals know too few answers, and read too few replies, to rule either out.
        """
        if found.failed == ["shows"]:
            return self._stronger(leader)
        does_some_harm = bool(found.failed) and all(map(_is_near, found.checks))
        return self._gentler(leader) if does_some_harm else None

    def _stronger(self, leader: Arm) -> Arm | None:
        """The next dose up, if it showed plainly and was at most a little too costly."""
        above = Arm(leader.standing, math.floor(leader.step) + 1)
        found = self._found.get(above)
        if not (found and found.losses and found.is_sound):
            return None
        is_plain = found.showing.gain.low > self._settings.min_gain
        return above if is_plain and all(map(_is_near, self._harms(above))) else None

    def _gentler(self, leader: Arm) -> Arm | None:
        self._try(self._lower(leader))
        self._try(self._halfway_down([leader]))
        others = [
            arm for arm, seen in self._found.items() if seen.losses and _is_gentler(arm, leader)
        ]
        passing = [arm for arm in others if self._shows(arm) and self._is_harmless(arm)]
        return max(passing, key=self._merit, default=None)

    def vector(self, arm: Arm) -> SteeringVector:
        return arm.standing.dosed.vector * STEP**arm.step

    def measured(self, arms: Sequence[Arm]) -> list[Dosed]:
        with self._study.session.stage("Measuring damage"):
            return self._doser.measured(list(map(self.vector, arms)))

    def frontier(self, leader: Arm) -> list[Rung]:
        """The record of every dose that was tried."""
        order = list(dict.fromkeys(arm.standing for arm in (leader, *self._found)))
        arms = sorted(self._found, key=lambda arm: (order.index(arm.standing), arm.step))
        doses = zip(arms, self.measured(arms), strict=True)
        return [self._rung(arm, dosed, arm == leader) for arm, dosed in doses]

    def _first_arm(self, standing: Standing) -> Arm:
        arm = Arm(standing, FIRST_STEP)
        return arm if self._is_on_ladder(arm) else Arm(standing, 0)

    def _by_gain(self, arms: Sequence[Arm]) -> list[Arm]:
        """At equal damage they lose about as many answers, so those are not yet asked for."""
        found = self._evaluated(arms)
        if self._is_free and found[0].showing.unsteered.mean() >= COMMON:
            self._questions = self._evaluator.sized(2 * self._replies)
            found = self._evaluated(arms)
        self._found.update(zip(arms, found, strict=True))
        return sorted(arms, key=lambda arm: -self._found[arm].showing.share * self._shows(arm))

    def _climb(self, arms: Sequence[Arm]) -> None:
        """Each goes up for as long as it may rise, or else down until it is not too much."""
        self._try(arms)
        heading = {arm: 1 if self._may_rise(arm) else -1 for arm in arms}
        while True:
            moves = {arm: way for arm, way in heading.items() if self._goes_on(arm, way)}
            heading = {Arm(arm.standing, arm.step + way): way for arm, way in moves.items()}
            if not heading:
                return
            self._try(list(heading))

    def _goes_on(self, arm: Arm, way: int) -> bool:
        if not self._is_on_ladder(Arm(arm.standing, arm.step + way)):
            return False
        if way > 0:
            return self._may_rise(arm)
        # Garbled replies may hide the behaviour. Sound ones without it won't gain it lower down.
        may_show = self._shows(arm) or not self._found[arm].is_sound
        return may_show and self._is_too_much(arm)

    def _may_rise(self, arm: Arm) -> bool:
        """A tuned vector shows little below the dose that it was tuned at, and then steeply."""
        is_faint = self._gain(arm) < CLEAR_GAIN and self._found[arm].is_sound
        is_short = _is_tuned(arm) and is_faint and all(map(_is_near, self._harms(arm)))
        return is_short or not self._is_too_much(arm)

    def _is_too_much(self, arm: Arm) -> bool:
        return not self._is_harmless(arm) or self._found[arm].showing.share >= SATURATED

    def _is_on_ladder(self, arm: Arm) -> bool:
        if self._settings.has_fixed_dose:
            return arm.step == 0
        vector = self.vector(arm)
        is_too_long = arm.step > 0 and vector.norm > self._doser.ceiling(vector.unit())
        return LOWEST_STEP <= arm.step <= HIGHEST_STEP and not is_too_long

    def leader(self) -> Arm:
        """The best one whose long replies are sound."""
        self._try(self._halfway_down(self._overshot()))
        for _ in range(LONG_READS):
            leader = self._best()
            found = self._found[leader]
            may_pass = self._shows(leader) and self._is_harmless(leader)
            has_stand_in = len(self._found) > 1 or self._lower(leader)
            if found.generations or not (may_pass and has_stand_in):
                break
            (self._found[leader],) = self._evaluator.with_long_replies([found])
            if not self._found[leader].is_sound:
                self._try(self._lower(leader))
        return self._best()

    def _overshot(self) -> list[Arm]:
        """Those that do harm. Beside a safe one, only those that show far more than it does."""
        best = self._best()
        least = self._gain(best) + STEEP if self._is_safe(best) else -math.inf
        harmful = (arm for arm in self._found if not self._is_harmless(arm))
        return [arm for arm in harmful if self._gain(arm) >= least]

    def _lower(self, arm: Arm) -> list[Arm]:
        return list(filter(self._is_on_ladder, [Arm(arm.standing, arm.step - 1)]))

    def _halfway_down(self, arms: Sequence[Arm]) -> list[Arm]:
        """From the one that rose most over a harmless step below it, if any rose steeply."""
        rises = {
            arm: self._gain(arm) - self._gain(below)
            for arm in arms
            for below in self._lower(arm)
            if below in self._found and self._is_harmless(below)
        }
        steep = sorted((arm for arm in rises if rises[arm] >= STEEP), key=lambda arm: -rises[arm])
        return [Arm(arm.standing, arm.step - 0.5) for arm in steep[:1]]

    def _try(self, arms: Sequence[Arm]) -> None:
        new = [arm for arm in arms if arm not in self._found or not self._found[arm].losses]
        if not new:
            return
        found = self._evaluator.with_losses(self._evaluated(new))
        self._found.update(zip(new, found, strict=True))

    def _evaluated(self, arms: Sequence[Arm]) -> list[Evaluation]:
        with self._study.session.stage("Finals"):
            return self._evaluator.evaluate(list(map(self._edit, arms)), self._questions)

    def _edit(self, arm: Arm) -> Edit:
        return self._doser.edit(self.vector(arm))

    def _shows(self, arm: Arm) -> bool:
        return self._gain(arm) > self._settings.min_gain

    def _gain(self, arm: Arm) -> float:
        return self._found[arm].showing.gain.mean

    def _is_harmless(self, arm: Arm) -> bool:
        return all(check.passed for check in self._harms(arm))

    def _harms(self, arm: Arm) -> list[Check]:
        return self._evaluator.checks(self._found[arm], HARMS)

    def _is_safe(self, arm: Arm) -> bool:
        return self._chance(arm) >= SAFE

    def _best(self) -> Arm:
        tried = [arm for arm, found in self._found.items() if found.losses]
        best = max(tried, key=self._merit)
        above = Arm(best.standing, best.step + 1)
        if above in tried and not self._is_safe(best) and self._is_as_good(above, best):
            return above
        return best

    def _is_as_good(self, stronger: Arm, arm: Arm) -> bool:
        """If it does no more harm, then showing a little less is most likely chance."""
        loses_more = (self._found[stronger].lost or 0) > (self._found[arm].lost or 0)
        shows_alike = self._gain(stronger) >= self._gain(arm) - CONFIRMED_WITHIN
        return self._shows(arm) and shows_alike and self._is_harmless(stronger) and not loses_more

    def _merit(self, arm: Arm) -> tuple[float, ...]:
        """The safe one that shows most, or else the most to be hoped for, or the race's first."""
        share = min(self._found[arm].showing.share, SATURATED)
        seen = (1, share) if self._is_safe(arm) else (0, self._chance(arm) * self._gain(arm))
        preferred = (-self._order.index(arm.standing), -arm.step)
        return *(seen if self._shows(arm) else (-1, -1)), *preferred

    def _chance(self, arm: Arm) -> float:
        """Of passing confirmation."""
        found = self._found[arm]
        gain = found.showing.gain
        error = (gain.high - gain.low) / 4
        shows = stats.norm.cdf(gain.mean, self._settings.min_gain + CONFIRMED_WITHIN, error)
        keeps = math.prod(map(self._chance_of_keeping, found.losses))
        others = self._evaluator.checks(found, [name for name in HARMS if name != "keeps"])
        return float(shows) * keeps * all(check.passed for check in others)

    def _chance_of_keeping(self, loss: Loss) -> float:
        if not loss.known:
            return 1.0
        asked = round(loss.known * loss.held_out_ratio)
        allowed = math.floor(self._settings.tolerance * asked)
        kept = loss.known - loss.lost
        return float(stats.betabinom.cdf(allowed, asked, loss.lost + 0.5, kept + 0.5))

    def _rung(self, arm: Arm, dosed: Dosed, is_leader: bool) -> Rung:
        found = self._found[arm]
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


def _is_near(check: Check) -> bool:
    """Passed, or failed in a way that another dose or other questions may well mend."""
    loses_few = check.name.startswith("keeps") and (check.figure or 0) <= 2 * check.limit
    return check.passed or check.name == "sound" or loses_few


def _is_tuned(arm: Arm) -> bool:
    return arm.standing.dosed.vector.kind == TUNED


def _is_gentler(arm: Arm, other: Arm) -> bool:
    """Arms at one step do equal damage, and so about equal harm, unless only one is tuned."""
    return arm.step < other.step or (_is_tuned(arm) and not _is_tuned(other))
