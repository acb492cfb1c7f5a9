"""How a whole `steerguard rank` grows with its pool: one good vector, hidden among random ones on disk."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from evals.common import BASELINE, machine, markdown, parser, run_python
from steerguard import SteerGuard, demo_rows, save_vector

GLAD = "Wonderful Great Lovely Amazing Fantastic Excellent Beautiful Happy Perfect Fun Nice Good Awesome"
SAD = "Bad Poor Sad Worst Wrong Ugly Dead Pain Terrible Horrible Awful"


def one_word_rows() -> list[dict[str, str]]:
    """The demo's prompts, each with a pair of words of its own."""
    glad, sad = GLAD.split(), SAD.split()
    return [{**row, "chosen": glad[n % len(glad)], "rejected": sad[n % len(sad)]} for n, row in enumerate(demo_rows())]


def ranked(folder: Path, model: str, size: int, layer: int, width: int, baseline: bool = False) -> dict[str, Any]:
    """Memory is the process's peak, less the file that it maps."""
    noise, out = folder / "noise.npy", Path(tempfile.mkdtemp(dir=folder))
    np.save(noise, np.random.default_rng(0).standard_normal((size - 1, width), np.float32))
    (folder / "pool.json").write_text(json.dumps([{"file": noise.name, "layer": layer}, {"file": "good.safetensors"}]))
    # A fit of its own, so that the ranking finds the basis cached.
    warm_up = f"import steerguard; steerguard.SteerGuard({model!r}).fit([{layer}])"
    run_python("-c", warm_up, baseline=baseline)
    words = ["rank", folder / "pool.json", "--model", model, "--task", folder / "task.json", "--out", out]
    finished = run_python("-m", "steerguard", *words, baseline=baseline)
    verdict = json.loads((out / "result.json").read_text())["verdict"]
    return {
        "release": BASELINE if baseline else "this",
        "pool": size,
        "seconds": finished.seconds,
        "GB": (finished.peak_bytes - noise.stat().st_size) / 1e9,
        "leader": verdict["leader"],
        "effect": verdict["effect"]["mean"],
        "chance": verdict["chance"],
        "verdict": verdict["status"],
    }


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--sizes", nargs="+", type=int, default=[16, 131_072])
    options.add_argument("--sentences", action="store_true", help="the demo's whole replies, in place of one word")
    given = options.parse_args()
    subject, task = SteerGuard(given.model), demo_rows() if given.sentences else one_word_rows()
    middle = subject.shape.depth // 2
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        (root / "task.json").write_text(json.dumps(task))
        save_vector(subject.build(demo_rows(), [middle], variants=0)[0], root / "good.safetensors")
        table = [ranked(root, given.model, size, middle, subject.shape.width) for size in given.sizes]
        table.append(ranked(root, given.model, given.sizes[0], middle, subject.shape.width, baseline=True))
    print(markdown(table), machine(), sep="\n")
