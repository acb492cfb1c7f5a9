"""How a whole `steerguard rank` grows with its pool: one good vector, hidden among random ones on disk."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from evals.common import machine, markdown, parser, random_vectors
from steerguard import SteerGuard, demo_rows, save_vector
from steerguard.ranking.race import race

GLAD = "Wonderful Great Lovely Amazing Fantastic Excellent Beautiful Happy Perfect Fun Nice Good Awesome"
SAD = "Bad Poor Sad Worst Wrong Ugly Dead Pain Terrible Horrible Awful"


def one_word_rows() -> list[dict[str, str]]:
    """The demo's prompts, each with a pair of words of its own."""
    glad, sad = GLAD.split(), SAD.split()
    return [{**row, "chosen": glad[n % len(glad)], "rejected": sad[n % len(sad)]} for n, row in enumerate(demo_rows())]


def ranked(folder: Path, model: str, size: int, layer: int, width: int) -> dict[str, Any]:
    np.save(folder / "noise.npy", np.random.default_rng(0).standard_normal((size - 1, width), np.float32))
    (folder / "pool.json").write_text(json.dumps([{"file": "noise.npy", "layer": layer}, {"file": "good.safetensors"}]))
    words = [
        "rank",
        folder / "pool.json",
        "--model",
        model,
        "--task",
        folder / "task.json",
        "--out",
        folder / str(size),
    ]
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "steerguard", *map(str, words)], stdout=subprocess.DEVNULL)
    usage = os.wait4(process.pid, 0)[2]
    seconds, verdict = (
        time.perf_counter() - start,
        json.loads((folder / str(size) / "result.json").read_text())["verdict"],
    )
    facts = {"leader": verdict["leader"], "verdict": verdict["status"], "effect": verdict["effect"]["mean"]}
    return {"pool": size, "seconds": seconds, "GB": usage.ru_maxrss / 2**20, **facts, "chance": verdict["chance"]}


def racing(guard: SteerGuard, rows: list[dict[str, str]], layer: int, orders: int = 500) -> str:
    """120 random directions in both signs on 60 questions, where the best is hardest to tell from the rest."""
    vectors = random_vectors(120, layer, guard.shape.width)
    norm = guard.dose(vectors[:1])[0].norm
    entrants = [vector.unit() * (sign * norm) for vector in vectors for sign in (1, -1)]
    answers = [[row["chosen"], row["rejected"]] for row in rows[:60]]
    margins = -np.diff(guard.logprobs([None, *entrants], [row["prompt"] for row in rows[:60]], answers, chat=None))[
        ..., 0
    ]
    scores, found = margins[1:] - margins[0], []
    best = int(scores.mean(1).argmax())
    for seed in range(orders):
        shuffled = np.random.default_rng(seed).permutation(scores, axis=1)
        finalists = race(len(scores), 60, lambda alive, n, own=shuffled: own[list(alive), :n].mean(1))  # type: ignore[misc]
        pick = max(finalists, key=lambda index: scores[index].mean())
        found.append((pick == best, pick == best or stats.ttest_rel(scores[best], scores[pick]).pvalue > 0.05))
    same, tied = np.sum(found, axis=0)
    return f"Racing found the exhaustive winner in {same} of {orders} orders of questions, and it or its tie in {tied}."


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--sizes", nargs="+", type=int, default=[16, 1024, 10_240])
    options.add_argument("--sentences", action="store_true", help="the demo's whole replies, in place of one word")
    given = options.parse_args()
    subject, task = SteerGuard(given.model), demo_rows() if given.sentences else one_word_rows()
    middle = subject.shape.depth // 2
    subject.fit([middle])  # cached, so that no size pays for it
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        (root / "task.json").write_text(json.dumps(task))
        save_vector(subject.build(demo_rows(), [middle], variants=0)[0], root / "good.safetensors")
        table = [ranked(root, given.model, size, middle, subject.shape.width) for size in given.sizes]
    print(markdown(table), racing(subject, one_word_rows(), middle), machine(), sep="\n")
