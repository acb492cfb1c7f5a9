"""A few free replies from each of the best candidates, so that the margin can't drop what works."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steerguard.core.stats import spearman
from steerguard.evaluation.dosing import Doser
from steerguard.evaluation.scoring import SHOWS, VALUE
from steerguard.evaluation.study import Study
from steerguard.ranking.choice import Standing

# Replies in all, and the fewest and most for one candidate.
REPLIES, FEWEST_EACH, MOST_EACH = 64, 4, 8
# Times the race's dose. It is strong, so that a few replies tell.
STRENGTH = 1.8


@dataclass(frozen=True)
class Taste:
    """`find` showed the behaviour most of those that are not yet finalists, if any did.

    `correlation` is Spearman's, between the candidates' margins and their judged replies.
    """

    find: Standing | None = None
    correlation: float | None = None


def taste(
    study: Study, doser: Doser, standings: Sequence[Standing], finalists: Sequence[Standing]
) -> Taste:
    taken = {finalist.entrant for finalist in finalists}
    others = [place for place, standing in enumerate(standings) if standing.entrant not in taken]
    if not others or study.behaviour is study.racer:
        return Taste()
    questions = study.selecting.head(
        int(np.clip(REPLIES // len(standings), FEWEST_EACH, MOST_EACH))
    )
    strength = 1.0 if study.settings.has_fixed_dose else STRENGTH
    edits = [doser.edit(standing.dosed.vector * strength) for standing in standings]
    with study.session.stage("Tasting each candidate"):
        (scores,) = study.behaviour.scores((edits, questions))
    gains = questions.mean(scores.changes(SHOWS))
    values = questions.mean(scores.changes(VALUE))
    best = max(others, key=lambda place: (gains[place], values[place]))
    correlation = float(spearman([standing.mean for standing in standings], values))
    return Taste(
        find=standings[best] if gains[best] > 0 else None,
        correlation=correlation if len(standings) > 3 and math.isfinite(correlation) else None,
    )
