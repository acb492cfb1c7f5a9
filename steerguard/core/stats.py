"""Effects, intervals and tests. Samples are paired and over questions throughout."""

from collections.abc import Hashable, Sequence

import numpy as np
import scipy  # it loads `stats`, which is slow, on first use
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict

LEVEL = 0.05


class Effect(BaseModel):
    """A mean with its 95% interval, over n questions."""

    model_config = ConfigDict(frozen=True)

    mean: float
    low: float
    high: float
    n: int

    def __str__(self) -> str:
        return f"{self.mean:+.3g} [{self.low:+.3g}, {self.high:+.3g}]"


def mean_effect(
    values: ArrayLike, weights: ArrayLike | None = None, strata: Sequence[Hashable] | None = None
) -> Effect:
    """Student's t interval for a mean. Weights must be equal within a stratum.

    Variance is taken within strata, so a shift between them that the weights cancel does not
    widen the interval. Values of only -1, 0 and 1 get `share_effect`'s interval.
    """
    x = np.asarray(values, dtype=float)
    if np.isin(x, (-1, 0, 1)).all():
        return share_effect(x, weights, strata)
    w, members = _stratified(len(x), weights, strata)
    n = int(np.count_nonzero(w))
    mean = float(w @ x)
    # A stratum of one has no variance of its own, and borrows the whole sample's.
    overall = float(x[w > 0].var(ddof=1)) if n > 1 else 0.0
    parts = np.array(
        [(w[i] ** 2).sum() * (x[i].var(ddof=1) if len(i) > 1 else overall) for i in members]
    )
    if not parts.any():
        return Effect(mean=mean, low=mean, high=mean, n=n)
    freedom = np.array([max(len(i) - 1, 1) for i in members])
    satterthwaite = 1 / ((parts / parts.sum()) ** 2 / freedom).sum()
    half = float(scipy.stats.t.ppf(1 - LEVEL / 2, satterthwaite) * np.sqrt(parts.sum()))
    return Effect(mean=mean, low=mean - half, high=mean + half, n=n)


def share_effect(
    changes: ArrayLike,
    weights: ArrayLike | None = None,
    strata: Sequence[Hashable] | None = None,
    replies: int = 1,
) -> Effect:
    """The change in a share, from each question's change over its `replies`.

    The interval is Bonett and Price's: one made-up question that gains and one that loses are
    added, so that it holds near 0 and 1, where the questions alone show too little variance.
    """
    x = np.asarray(changes, dtype=float)
    w, members = _stratified(len(x), weights, strata)
    centre = 0.0
    variance = 0.0
    for indices in members:
        weight = w[indices].sum()
        made_up = 2 * weight
        count = len(indices) + made_up
        mean = x[indices].sum() / count
        square = ((x[indices] ** 2).sum() + made_up / replies) / count
        centre += weight * mean
        variance += weight**2 * (square - mean**2) / count
    n = int(np.count_nonzero(w))
    half = scipy.stats.t.ppf(1 - LEVEL / 2, n + 1) * np.sqrt(variance)
    observed = float(w @ x)
    low = min(max(centre - half, -1), observed)
    high = max(min(centre + half, 1), observed)
    return Effect(mean=observed, low=low, high=high, n=n)


def _stratified(
    count: int, weights: ArrayLike | None, strata: Sequence[Hashable] | None
) -> tuple[np.ndarray, list[list[int]]]:
    """Weights that sum to 1, and the indices of each stratum's members that have any."""
    w = np.ones(count) if weights is None else np.asarray(weights, dtype=float)
    members: dict[Hashable, list[int]] = {}
    for index in np.flatnonzero(w).tolist():
        members.setdefault(None if strata is None else strata[index], []).append(index)
    return w / w.sum(), list(members.values())


def rate(hits: ArrayLike) -> Effect:
    """A share, with Wilson's interval."""
    x = np.asarray(hits, dtype=bool)
    interval = scipy.stats.binomtest(int(x.sum()), x.size).proportion_ci(1 - LEVEL, method="wilson")
    return Effect(
        mean=float(x.mean()), low=float(interval.low), high=float(interval.high), n=x.size
    )


def percentile_effect(estimate: float, resamples: ArrayLike, n: int) -> Effect | None:
    """A bootstrap interval around `estimate`, or None where the statistic is undefined."""
    draws = np.asarray(resamples, dtype=float)
    draws = draws[np.isfinite(draws)]
    if not np.isfinite(estimate) or not len(draws):
        return None
    low, high = np.quantile(draws, [LEVEL / 2, 1 - LEVEL / 2])
    return Effect(
        mean=float(estimate), low=float(min(low, estimate)), high=float(max(high, estimate)), n=n
    )


def bootstrap_effect(values: ArrayLike, seed: int = 0) -> Effect:
    """A percentile bootstrap interval for a mean."""
    x = np.asarray(values, dtype=float)
    low = high = mean = float(x.mean())
    if np.ptp(x) > 0:
        result = scipy.stats.bootstrap(
            (x,), np.mean, n_resamples=2000, method="percentile", rng=seed
        )
        low, high = result.confidence_interval
    return Effect(mean=mean, low=float(low), high=float(high), n=len(x))


def sign_flip_p(differences: ArrayLike, seed: int = 0) -> float:
    """One-sided p-value that paired differences have a mean above zero."""
    x = np.asarray(differences, dtype=float)
    x = x[x != 0]
    if len(x) < 2:
        return 0.5 if x.sum() > 0 else 1.0
    test = scipy.stats.permutation_test(
        (x,), np.mean, permutation_type="samples", alternative="greater", n_resamples=3999, rng=seed
    )
    return float(test.pvalue)


def holm(p_values: Sequence[float]) -> list[float]:
    p = np.asarray(p_values, dtype=float)
    order = np.argsort(p)
    adjusted = np.empty(len(p))
    adjusted[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)), 1)
    return adjusted.tolist()


def null_p(observed: float, nulls: ArrayLike) -> float:
    draws = np.asarray(nulls)
    return float((1 + (draws >= observed).sum()) / (len(draws) + 1))


def chance_level(controls: ArrayLike, pool_size: int) -> float:
    """What the best of `pool_size` random directions, in either sign, would reach.

    `controls` is [n, 2]: the mean effect of each control in both signs. This is a prediction bound
    for one more control, Bonferroni-corrected for 2N tries.
    """
    effects = np.asarray(controls, dtype=float)
    n = len(effects)
    quantile = scipy.stats.t.ppf(1 - LEVEL / (2 * pool_size), n)
    return float(effects.mean() + quantile * effects.std(ddof=1) * np.sqrt(1 + 1 / n))


def spearman(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """Rank correlation along the last axis; NaN where either side is constant."""
    x, y = (scipy.stats.rankdata(values, axis=-1) for values in (a, b))
    x = x - x.mean(-1, keepdims=True)
    y = y - y.mean(-1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        return (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))
