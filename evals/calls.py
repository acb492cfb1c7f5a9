"""Every public call on a small and a large input, through Python and through the command.

Where a call is mostly the model's arithmetic, `floor` is its operation count at this machine's best
rate.
"""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

import steerguard
from evals import llama
from evals.common import (
    ROOT,
    Row,
    machine,
    markdown,
    parser,
    random_vectors,
    run_python,
    seconds,
    text_of,
)
from evals.operations import Counter, product_rates
from steerguard import SteerGuard, SteeringVector

FOOD = ROOT / "vectors" / "food.csv"


@dataclass(frozen=True)
class Case:
    """`words` are the command's, if there is one. It gets an --out of its own if it `writes`."""

    call: str
    input: str
    python: Callable[[], object] | None
    words: Sequence[object] = ()
    operations: float | None = None
    writes: str | None = None


class Cases:
    def __init__(self, model: str, folder: Path) -> None:
        self.guard = SteerGuard(model)
        self.folder = folder
        self.on = ("--model", model)
        self.counter = Counter.of(self.guard.model)
        self.depth = self.guard.shape.depth
        self.layer = 2 * self.depth // 3
        self.vectors = random_vectors(64, self.layer, self.guard.shape.width)
        self.vector_file = folder / "vector.safetensors"
        steerguard.save_vector(self.vectors[0], self.vector_file)
        self.guard.logprobs([None], ["Warm up."], [[" Done."]])

    def text(self, tokens: int, seed: int = 0) -> str:
        return text_of(self.guard.tokenizer, tokens, seed)

    def pool(self, size: int) -> Path:
        rows = np.random.default_rng(0).standard_normal((size, self.guard.shape.width), np.float32)
        np.save(self.folder / f"{size}.npy", rows)
        manifest = self.folder / f"{size}.json"
        manifest.write_text(json.dumps([{"file": f"{size}.npy", "layer": self.layer}]))
        return manifest

    def logprobs(self) -> Iterator[Case]:
        layers = range(1, self.depth - 1)
        deep = [
            SteeringVector("deep", dict.fromkeys(layers, vector.flat / 50))
            for vector in self.vectors
        ]
        shapes = {
            "1 vector, 1 prompt": (self.vectors[:1], 1, 20, 2, "decode"),
            "64 vectors, a prompt of 4,000 tokens": (self.vectors, 1, 4000, 8, "decode"),
            "64 vectors, answers of 200 tokens": (self.vectors, 1, 40, 200, "decode"),
            f"64 vectors of {len(layers)} layers, 8 prompts": (deep, 8, 60, 8, "decode"),
            "64 vectors at `all` positions, 2 prompts of 100": (self.vectors, 2, 100, 8, "all"),
        }
        for name, (vectors, count, length, answer, positions) in shapes.items():
            prompts = [self.text(length, seed) for seed in range(count)]
            answers = [[f" {self.text(answer, 99)}"]] * count
            fork = min(vectors[0].layers)
            branch = self.counter.answering(answer, fork, length)
            branch += self.counter.reading(length, fork) * (positions == "all")
            operations = count * (self.counter.reading(length + answer) + len(vectors) * branch)
            score = partial(self.guard.logprobs, vectors, prompts, answers, positions)
            yield Case("logprobs", name, score, operations=operations)

    def generate(self) -> Iterator[Case]:
        shapes = {"1 prompt, 32 tokens": (1, 20, 32), "64 prompts of 100, 64 tokens": (64, 100, 64)}
        for name, (count, length, new) in shapes.items():
            prompts = [self.text(length, seed) for seed in range(count)]
            words = ["generate", self.vector_file, *self.on, "--new-tokens", new]
            words += [word for prompt in prompts for word in ("--prompt", prompt)]
            yield Case(
                "generate",
                name,
                partial(self.guard.generate, [None, self.vectors[0]], prompts, new),
                words,
            )
        long = partial(self.guard.generate, self.vectors, [self.text(2000)], 32, chat=False)
        operations = self.counter.reading(2000) + 64 * self.counter.answering(32, -1, 2000)
        yield Case(
            "generate", "64 vectors, a prompt of 2,000, 32 tokens", long, operations=operations
        )

    def dose(self) -> Iterator[Case]:
        yield Case("dose", "1 vector", partial(self.guard.dose, self.vectors[:1]))
        yield Case("dose", "64 vectors", partial(self.guard.dose, self.vectors))

    def fit(self) -> Iterator[Case]:
        for name, layers, prompts in (
            ("1 layer, 16 prompts", [self.layer], 2),
            ("10 layers, 256 prompts", range(10, 20), 32),
        ):
            words = ["fit", *self.on, "--layers", ",".join(map(str, layers)), "--prompts", prompts]
            yield Case(
                "fit",
                name,
                partial(self.guard.fit, layers, prompts=prompts),
                words,
                writes=".safetensors",
            )
        generator = torch.Generator().manual_seed(0)
        for width, count in ((64, 200), (2048, 4096)):
            scale = torch.arange(1, width + 1) ** -0.5
            states = {
                f"task{n}": torch.randn(count, width, generator=generator) * scale for n in range(4)
            }
            yield Case(
                "fit_subspace",
                f"4 tasks, width {width:,}",
                partial(steerguard.fit_subspace, states),
            )
        for width in (64, 576):
            narrower = {name: of_task[:, :width] for name, of_task in states.items()}
            yield Case(
                "sharedness_test",
                f"4 tasks, width {width}",
                partial(steerguard.sharedness_test, narrower),
            )

    def build(self) -> Iterator[Case]:
        long = self.folder / "long.json"
        replies = [
            {"chosen": self.text(40, n + 500), "rejected": self.text(40, n + 900)}
            for n in range(100)
        ]
        long.write_text(
            json.dumps([{"prompt": self.text(200, n), **reply} for n, reply in enumerate(replies)])
        )
        for name, task, layers in (
            ("64 rows, 1 layer", FOOD, [self.layer]),
            ("100 rows of 280 tokens, 20 layers", long, range(5, 25)),
        ):
            words = ["build", *self.on, "--task", task, "--layers", ",".join(map(str, layers))]
            yield Case("build", name, partial(self.guard.build, task, layers), words, writes="")

    def rank(self) -> Iterator[Case]:
        """`evals.scale` times the large pools."""
        self.guard.fit([self.layer])
        pool = self.pool(2)
        run = self.folder / "run"
        name = "2 candidates"
        words = ["rank", pool, *self.on, "--task", FOOD]
        yield Case("rank", name, partial(self.guard.rank, pool, FOOD, out=run), words, writes="")
        yield Case("compare", name, None, ["compare", run, run])
        yield Case("report", name, None, ["report", run])
        words = ["export", run, "--allow-none"]
        export = partial(steerguard.export, run, run / "leader.safetensors", allow_none=True)
        yield Case("export", name, export, words, writes=".safetensors")
        adapter = partial(steerguard.export, self.vector_file, self.folder / "adapter", "lora")
        words = ["export", self.vector_file, *self.on, "--format", "lora", "--allow-none"]
        fitted = partial(adapter, guard=self.guard, allow_none=True)
        yield Case("export", "an adapter for 1 layer", fitted, words, writes="")

    def evaluate(self) -> Iterator[Case]:
        for strengths in ([1], [0.5, 1, 2, 4]):
            listed = ",".join(map(str, strengths))
            words = ["evaluate", self.vector_file, *self.on, "--task", FOOD, "--strength", listed]
            measure = partial(self.guard.evaluate, self.vectors[0], FOOD, strengths)
            yield Case("evaluate", f"strengths {listed}", measure, words, writes="")

    def tune(self) -> Iterator[Case]:
        """With a llama-server, the tuned vector is then served and verified."""
        caa = self.folder / "caa.safetensors"
        steerguard.save_vector(self.guard.build(FOOD, [self.layer], variants=0)[0], caa)
        tuned = self.folder / "tuned.safetensors"

        def tune() -> None:
            steerguard.save_vector(self.guard.tune(caa, target="llama.cpp"), tuned)

        words = ["repair", caa, "--tune", *self.on, "--target", "llama.cpp"]
        yield Case("tune", "a CAA vector", tune, words, writes=".safetensors")
        if llama.SERVER:
            yield from self._verify(tuned)

    def _verify(self, vector: Path) -> Iterator[Case]:
        """The command fails unless the server steers as measured."""
        exported = self.folder / "tuned.gguf"
        side_file = steerguard.export(vector, exported, guard=self.guard, allow_none=True)
        assert side_file.serve
        model = llama.convert(self.guard.model, self.guard.tokenizer, self.folder / "model.gguf")
        with llama.serving(side_file.serve, model, *llama.EXACT) as url:
            verify = partial(self.guard.verify, steerguard.load_vectors(exported)[0], url)
            yield Case("verify", "tuned, on llama-server", verify, ["verify", exported, url])

    def files(self) -> Iterator[Case]:
        for name, path in (("1 vector", self.vector_file), ("131,072 rows", self.pool(131_072))):
            load = partial(steerguard.load_vectors, path, self.guard)
            yield Case("load_vectors, inspect", name, load, ["inspect", path, *self.on])
        large = self.folder / "large.jsonl"
        rows = (
            {"prompt": f"Question {n}?", "chosen": f"Glad {n}.", "rejected": f"Sad {n}."}
            for n in range(200_000)
        )
        large.write_text("\n".join(map(json.dumps, rows)))
        for name, task in (("64 rows", FOOD), ("200,000 rows", large)):
            yield Case(
                "load_task, inspect",
                name,
                partial(steerguard.load_task, task),
                ["inspect", "--task", task],
            )
        basis = self.guard.fit([self.layer])
        basis.save(self.folder / "basis")
        words = ["repair", self.vector_file, "--basis", self.folder / "basis"]
        yield Case(
            "repair",
            "1 vector",
            partial(basis.repair, self.vectors[0], 1.0),
            words,
            writes=".safetensors",
        )

    def diagnose(self) -> Iterator[Case]:
        """`evals.bench` times the quick default."""
        words = ["diagnose", *self.on, "--layers", self.layer]
        only_h1 = partial(self.guard.diagnose, [self.layer], only=["h1"])
        yield Case("diagnose", "H1 alone", only_h1, [*words, "--only", "h1"], writes="")
        self.guard.fit([self.depth // 3])
        for name, layers in (("2 layers", (0, 1)), ("every layer", tuple(range(self.depth)))):
            words = ["align", *self.on, "--layers", ",".join(map(str, layers))]
            yield Case("align", name, partial(self.guard.align, layers=layers), words, writes="")


PARTS = (
    "logprobs",
    "generate",
    "dose",
    "fit",
    "build",
    "rank",
    "evaluate",
    "tune",
    "files",
    "diagnose",
)


def timed(case: Case, folder: Path, rate: float) -> Row:
    python = seconds(case.python) if case.python else None
    words = list(case.words)
    if case.writes is not None:
        words += ["--out", Path(tempfile.mkdtemp(dir=folder)) / f"out{case.writes}"]
    return {
        "call": case.call,
        "input": case.input,
        "Python": python,
        "command": run_python("-m", "steerguard", *words).seconds if words else None,
        "floor": case.operations and case.operations / rate,
    }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given = options.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        cases = Cases(given.model, Path(temporary))
        rate = max(product_rates(cases.guard.model).values())
        for part in given.only:
            for case in getattr(cases, part)():
                rows.append(timed(case, cases.folder, rate))
                print(rows[-1], flush=True)
    print(markdown(rows), machine(), sep="\n")


if __name__ == "__main__":
    main()
