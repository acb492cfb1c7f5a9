"""What a dose's few replies and answers in the finals say of its chance in confirmation."""

import math
from dataclasses import dataclass
from functools import cached_property

import scipy

from steerguard.core.stats import Effect
from steerguard.evaluation.checks import HARMS
from steerguard.evaluation.evaluator import Evaluation, Evaluator
from steerguard.evaluation.keeps import Loss
from steerguard.records.checks import Check, is_of_answers

# Past this share, a stronger dose has nothing to add.
SATURATED = 0.9
# A dose is safe if it is this likely to pass confirmation, which measures a gain to within about
# this much.
SAFE, CONFIRMED_WITHIN = 0.75, 0.1


@dataclass(frozen=True)
class Prospect:
    evaluation: Evaluation
    evaluator: Evaluator

    @property
    def has_losses(self) -> bool:
        """Whether the known answers have been asked for."""
        return bool(self.evaluation.losses)

    @property
    def share(self) -> float:
        return self.evaluation.showing.share

    @property
    def gain(self) -> float:
        return self._effect.mean

    @property
    def shows(self) -> bool:
        return self.gain > self.evaluator.settings.min_gain

    @property
    def surely_shows(self) -> bool:
        return self._effect.low > self.evaluator.settings.min_gain

    @property
    def is_saturated(self) -> bool:
        return self.share >= SATURATED

    @property
    def is_sound(self) -> bool:
        return self.evaluation.is_sound

    @property
    def is_harmless(self) -> bool:
        return all(check.passed for check in self._harms)

    @property
    def is_nearly_harmless(self) -> bool:
        return self.is_sound and all(map(is_near, self._harms))

    @property
    def may_pass(self) -> bool:
        return self.has_losses and self.shows and self.is_harmless

    @property
    def is_safe(self) -> bool:
        return self._chance >= SAFE

    @property
    def merit(self) -> tuple[float, float]:
        """First comes the safe one that shows most, and then the most to be hoped for."""
        if not self.shows:
            return -1, -1
        if self.is_safe:
            return 1, min(self.share, SATURATED)
        return 0, self._chance * self.gain

    def is_as_good_as(self, weaker: "Prospect") -> bool:
        """If it does no more harm, then showing a little less is most likely chance."""
        loses_more = (self.evaluation.lost or 0) > (weaker.evaluation.lost or 0)
        shows_alike = self.gain >= weaker.gain - CONFIRMED_WITHIN
        return weaker.shows and shows_alike and self.is_harmless and not loses_more

    @cached_property
    def _effect(self) -> Effect:
        return self.evaluation.showing.gain

    @cached_property
    def _harms(self) -> list[Check]:
        return self.evaluator.checks(self.evaluation, HARMS)

    @cached_property
    def _chance(self) -> float:
        """Of passing confirmation."""
        error = (self._effect.high - self._effect.low) / 4
        needed = self.evaluator.settings.min_gain + CONFIRMED_WITHIN
        shows = scipy.stats.norm.cdf(self.gain, needed, error)
        keeps = math.prod(map(self._chance_of_keeping, self.evaluation.losses))
        others = self.evaluator.checks(self.evaluation, [name for name in HARMS if name != "keeps"])
        return float(shows) * keeps * all(check.passed for check in others)

    def _chance_of_keeping(self, loss: Loss) -> float:
        if not loss.known:
            return 1.0
        asked = round(loss.known * loss.held_out_ratio)
        allowed = math.floor(self.evaluator.settings.tolerance * asked)
        kept = loss.known - loss.lost
        return float(scipy.stats.betabinom.cdf(allowed, asked, loss.lost + 0.5, kept + 0.5))


def is_near(check: Check) -> bool:
    """Passed, or failed in a way that another dose or other questions may well mend."""
    loses_few = is_of_answers(check.name) and (check.figure or 0) <= 2 * check.limit
    return check.passed or check.name == "sound" or loses_few
