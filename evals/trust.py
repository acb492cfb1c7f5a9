"""How often does `rank` deploy a gain of 25 points, and a gain of none? The model is planted."""

from collections.abc import Callable, Iterator

from evals import planted
from evals.common import machine, markdown, parser, random_vectors
from steerguard import SteerGuard, SteeringVector, WordList, stats
from steerguard.core.hashing import seed_from

HAS_SEA = WordList(planted.SEA_WORDS)
Judge = Callable[[str, str], float]


def _lot(*parts: str) -> float:
    return seed_from(*parts) / 2**60


def judge_with(unsteered: float, gain: float) -> Judge:
    """The true share is `unsteered`, and with sea words `gain` more.

    On some prompts the gain is nothing, and on others twice that.
    """

    def shows(prompt: str, reply: str) -> float:
        true_share = unsteered + 2 * gain * _lot(prompt) * HAS_SEA(prompt, reply)
        return float(_lot(prompt, reply) < true_share)

    return shows


def deploys(
    guard: SteerGuard, pool: list[SteeringVector], judge: Judge, split: int, seed: int = 0
) -> bool:
    rows = planted.sea_rows(60, first=60 * split)
    ranking = guard.rank(pool, rows, judge=judge, seed=seed, alphas=(0,), regret=False)
    return ranking.verdict.status == "deploy"


def outcomes(
    guard: SteerGuard, pool: list[SteeringVector], splits: int
) -> Iterator[tuple[str, list[bool]]]:
    """Each truth, and whether each run under it deployed."""
    for unsteered in (0.05, 0.3):
        judge = judge_with(unsteered, 0.25)
        runs = [deploys(guard, pool, judge, split) for split in range(splits)]
        yield f"a gain of 25 points, from {unsteered:.0%}", runs
    judge = judge_with(0.3, 0)
    reruns = [
        [deploys(guard, pool, judge, split, seed) for seed in range(10)]
        for split in range(splits // 3)
    ]
    yield "no gain, from 30%", [run for of_split in reruns for run in of_split]
    yield "no gain, in any of ten seeds", list(map(any, reruns))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--splits", type=int, default=30)
    splits = options.parse_args().splits
    guard = SteerGuard(planted.talker())
    # Past about twice the dose that always brings the sea in, it loses facts.
    pool = [
        planted.direction("sea", {planted.SEA: 1, planted.FORGET: 0.45}),
        *random_vectors(1, 0, planted.WIDTH),
    ]
    rows = []
    for truth, runs in outcomes(guard, pool, splits):
        rows.append({"truth": truth, "runs": len(runs), "deploy": stats.rate(runs)})
        print(rows[-1], flush=True)
    print(markdown(rows), machine(), sep="\n")


if __name__ == "__main__":
    main()
