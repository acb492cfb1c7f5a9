"""Each pool member's entry in the record."""

import math
from collections import defaultdict

from steerguard.core.vector import SteeringVector
from steerguard.ranking.choice import Choice, Standing
from steerguard.ranking.pool import Pool
from steerguard.records.ranking import Candidate, Variant
from steerguard.subspace import Basis


def candidates(pool: Pool, choice: Choice, basis: Basis | None) -> list[Candidate]:
    """The leader first, then by how far each got, then by effect. A repeat follows the vector that it repeats."""
    standings: dict[int, list[tuple[bool, Standing]]] = defaultdict(list)
    for finalist, group in ((False, choice.raced), (True, choice.finals)):
        for standing in group:
            standings[standing.index].append((finalist, standing))
    copies = defaultdict(list)
    for vector, index, sign in pool.copies:
        copies[index].append((vector, sign))

    def reach(entry: tuple[bool, Standing]) -> tuple[bool, bool, bool, int, float]:
        finalist, own = entry
        sound = math.isfinite(own.mean)
        return own is choice.leader, sound, finalist, len(own.exam.sample), own.mean if sound else 0.0

    best = {index: max(own, key=reach) for index, own in standings.items()}
    entries = []
    for index in sorted(best, key=lambda index: (reach(best[index]), -index), reverse=True):
        finalist, own = best[index]
        facts: dict[str, object] = {"sign": own.sign, "questions": len(own.exam.sample), "finalist": finalist}
        if broken := [other for _, other in standings[index] if not math.isfinite(other.mean)]:
            facts["failure"] = f"the model's output was NaN at norm {broken[0].dose:.3g}, sign {broken[0].sign:+}"
        if math.isfinite(own.mean):
            facts.update(alpha=own.alpha, dose=own.dose, damage=own.damage, select=own.exam.profile(own.changes))
            tried = [o for final, o in standings[index] if final and o.sign == own.sign and math.isfinite(o.mean)]
            tried.sort(key=lambda other: other.alpha)
            if len(tried) > 1 and not tried[0].alpha:
                facts["repair_gain"] = own.exam.effect(tried[-1].changes - tried[0].changes)
        first = pool.distinct[index]
        entries.append(_entry(first, basis, facts))
        for vector, sign in copies[index]:
            entries.append(_entry(vector, basis, {**facts, "sign": own.sign * sign, "same_as": first.name}))
    return entries


def variants(pool: Pool, choice: Choice) -> list[Variant]:
    return [
        Variant(
            name=("-" if own.sign < 0 else "") + pool.distinct[own.index].name,
            alpha=own.alpha,
            dose=own.dose,
            damage=own.damage or 0.0,
            effect=own.exam.effect(own.changes),
        )
        for own in sorted(choice.finals, key=lambda own: (own.index, -own.sign, own.alpha))
        if math.isfinite(own.mean)
    ]


def _entry(vector: SteeringVector, basis: Basis | None, facts: dict[str, object]) -> Candidate:
    overlap = {"overlap": basis.overlap(vector), "overlap_chance": basis.chance(vector)} if basis else {}
    known = {"name": vector.name, "kind": vector.kind, "origin": vector.origin, "notes": vector.notes}
    return Candidate.model_validate({**known, "layers": list(vector.layers), "norm": vector.norm, **overlap, **facts})
