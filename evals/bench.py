"""Speed, each figure a ratio to a baseline measured in the same run."""

import json
import tempfile
from collections.abc import Sequence
from functools import partial

import torch

from evals.common import (
    BASELINE,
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
from steerguard import Moments, SteerGuard, SteeringVector, Task, fit_subspace, load_task, steer
from steerguard.candidates.tuning import descent
from steerguard.candidates.tuning.audition import REPLY_TOKENS
from steerguard.candidates.tuning.tuner import ANSWER_TOKENS, usual_layers
from steerguard.core.bank import CandidateBank
from steerguard.core.edit import BASELINE as UNSTEERED
from steerguard.core.edit import Edit
from steerguard.core.prompt import Prompt
from steerguard.engine.anatomy import blocks_path
from steerguard.engine.requests import Lesson
from steerguard.engine.session import Line
from steerguard.evaluation.brief import Brief
from steerguard.evaluation.dosing import Doser
from steerguard.evaluation.study import SELECT_QUESTIONS, Study
from steerguard.ranking.choice import Chooser
from steerguard.ranking.pool import Pool
from steerguard.records.ranking import RankSettings
from steerguard.storage.store import Store
from steerguard.subspace import Spectrum
from steerguard.tasks import Item
from steerguard.tasks.embedded import (
    demo_rows,
    everyday_prompts,
    neutral_prompts,
    practice_questions,
    suite,
)
from steerguard.tasks.split import Split

Rows = list[Row]
VECTORS, PROMPTS, TOKENS = 256, 16, 85
NEW_TOKENS = 32


def row(what: str, ours: float, baseline: str, theirs: float, as_share: bool = False) -> Row:
    """The ratio is a speed-up, or else our speed as a share of theirs."""
    ratio = f"{theirs / ours:.0%}" if as_share else f"{theirs / ours:.1f}×"
    return {
        "what": what,
        "seconds": ours,
        "baseline": baseline,
        "its seconds": theirs,
        "ratio": ratio,
    }


def against_the_bound(what: str, ours: float, operations: float, guard: SteerGuard) -> Rows:
    rows = []
    for library, rate in product_rates(guard.model).items():
        bound = f"its operation count at {library}'s {rate / 1e9:,.0f} GFLOP/s"
        rows.append(row(what, ours, bound, operations / rate, as_share=True))
    return rows


def logprobs(guard: SteerGuard) -> Rows:
    """At the middle layer, on prompts that share no prefix, with one-token answers."""
    model = guard.model
    tokenizer = guard.tokenizer
    layer = guard.shape.depth // 2
    prompts = [text_of(tokenizer, TOKENS, seed) for seed in range(PROMPTS)]
    ids = tokenizer(prompts, return_tensors="pt")["input_ids"].to(model.device)
    answers = [[" yes", " no"]] * PROMPTS
    targets = [tokenizer(answer, add_special_tokens=False)["input_ids"][0] for answer in answers[0]]
    vectors = random_vectors(VECTORS, layer, guard.shape.width)
    block = model.get_submodule(blocks_path(model))[layer]
    sample: list[torch.Tensor] = []

    @torch.no_grad()
    def stepwise() -> None:
        shift = vectors[len(sample)][layer].to(model.device, model.dtype)
        cache = model(ids[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
        with block.register_forward_hook(lambda module, args, state: state + shift):
            logits = model(ids[:, -1:], past_key_values=cache).logits[:, -1]
        sample.append(logits.float().log_softmax(-1)[:, targets].cpu())

    scores = guard.logprobs(vectors[:4], prompts, answers)
    ours = seconds(lambda: guard.logprobs(vectors, prompts, answers), 5)
    theirs = seconds(stepwise, 4) * VECTORS
    gap = float((torch.stack(sample) - torch.tensor(scores)).abs().max())
    print(f"Packed and stepwise scores differ by {gap:.1e} nats.")

    # What any method must compute: each prompt once, and each branch through the upper blocks and
    # the head.
    counter = Counter.of(model)
    operations = PROMPTS * (counter.reading(TOKENS) + VECTORS * counter.answering(1, layer, TOKENS))
    speed_up = row("logprobs", ours, "a batched prefill and a cached step per vector", theirs)
    return [speed_up, *against_the_bound("logprobs", ours, operations, guard)]


def architectures(guard: SteerGuard) -> Rows:
    """256 vectors on 2 prompts of 256 tokens.

    The baseline's cost is linear in the vectors, so it scores 16.
    """
    rows = []
    for name in ("Gemma 3", "Qwen3.5"):
        words = ("-m", "evals.architectures", name, "--model", guard.tokenizer.name_or_path)
        ours = json.loads(run_python(*words).output.splitlines()[-1])
        theirs = json.loads(
            run_python(*words, "--vectors", 16, baseline=True).output.splitlines()[-1]
        )
        gap = max(abs(a - b) for a, b in zip(ours["first"], theirs["first"], strict=True))
        print(f"{name}: scores differ from the baseline's by {gap:.1e} nats.")
        scaled = theirs["seconds"] * VECTORS / 16
        rows.append(
            row(f"logprobs, {name}", ours["seconds"], f"{BASELINE} (16 of 256 timed)", scaled)
        )
    return rows


def long_prompts(guard: SteerGuard) -> Rows:
    """Peak memory by a prompt's length, up to the limit, on a model of width 32."""
    for tokens in (256, 8192, 16_384, 32_760):
        words = ("-m", "evals.architectures", "narrow", "--model", guard.tokenizer.name_or_path)
        finished = run_python(*words, "--tokens", tokens, "--prompts", 1, "--vectors", 16)
        print(f"A prompt of {tokens:,} tokens peaks at {finished.peak_bytes / 1e9:.2f} GB.")
    return []


def batches(guard: SteerGuard) -> Rows:
    """Every row under its own vector: with one prompt, and with a prompt each."""
    model = guard.model
    session = guard._session()
    edits = list(
        map(Edit.steering, random_vectors(VECTORS, guard.shape.depth // 2, guard.shape.width))
    )
    texts = [item.prompt.text for task in suite().values() for item in task.items]
    short = sorted(set(texts), key=lambda text: (len(text), text))[:VECTORS]
    cases = {"one prompt": [neutral_prompts()[0].text] * VECTORS, "256 prompts": short}
    # Every row is made to run to the end on both sides, so that they do the same work.
    session.runner.findings.layout["stops"] = []
    rows = []
    for name, chosen in cases.items():
        prompts = [session.codec.prompt(Prompt(text)) for text in chosen]
        steered = [Line(edit, prompt) for edit, prompt in zip(edits, prompts, strict=True)]
        plain = [Line(UNSTEERED, prompt) for prompt in prompts]
        padded = guard.tokenizer.pad(
            {"input_ids": list(map(list, prompts))}, padding_side="left", return_tensors="pt"
        )
        settings = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        theirs = seconds(partial(model.generate, **padded.to(model.device), **settings))
        pairs = [
            [seconds(partial(session.generate, lines, NEW_TOKENS)) for lines in (steered, plain)]
            for _ in range(2)
        ]
        ours, unsteered = map(min, zip(*pairs, strict=True))
        what = f"256 vectors generate, {name}"
        rows.append(row(what, ours, "the same rows unsteered", unsteered, as_share=True))
        rows.append(row(what, ours, "transformers' generate, unsteered", theirs))
    session.runner.findings.layout["stops"] = session.runner.backend.stops
    return rows


def tuning(guard: SteerGuard) -> Rows:
    """A step of the descent, on replies to everyday prompts and to closed questions."""
    session = guard._session()
    layers = usual_layers(guard.shape)

    def lessons(items: Sequence[Item], tokens: int) -> list[Lesson]:
        lines = [Line(UNSTEERED, session.codec.prompt(item.prompt)) for item in items]
        return session.lessons(lines, tokens)

    wanted = lessons(everyday_prompts().items[: descent.WANTED], REPLY_TOKENS)
    kept = lessons(practice_questions()[: descent.KEPT], ANSWER_TOKENS)
    start = SteeringVector("", {layer: torch.zeros(guard.shape.width) for layer in layers})
    descend = partial(
        descent.descend, session, start, dict.fromkeys(layers, 1.0), wanted, [kept], 0
    )
    ours = seconds(descend) / descent.STEPS

    # Each distinct prompt token is read once, for all the steps. A reply goes up through all blocks
    # and the head, and back down to the lowest steered one.
    counter = Counter.of(guard.model)
    rows = [lesson.row for lesson in wanted + kept]
    beginnings = {row.prompt[:end] for row in rows for end in range(1, len(row.prompt))}
    operations = counter.reading(len(beginnings)) / descent.STEPS
    for prompt, (reply,) in rows:
        operations += counter.answering(len(reply), -1, len(prompt))
        operations += counter.answering(len(reply), layers[0], len(prompt))
    return against_the_bound("a tuning step", ours, operations, guard)


def choice(guard: SteerGuard) -> Rows:
    """The race of 64 vectors in both signs, against scoring each on the same questions."""
    layer = guard.shape.depth // 2
    task = load_task(demo_rows())
    vectors = random_vectors(64, layer, guard.shape.width)
    basis = guard.fit([layer])
    pool = Pool.of(CandidateBank(vectors), guard.shape, any_scale=True, any_sign=True)
    theirs = _by_steering_vectors(guard, task, vectors[0]) * 2 * len(vectors)
    rows = []
    for what, alphas in {"choice among 64": (0,), "with repairs": (0, 0.5, 1)}.items():
        session = guard._session().saving_to(Store())
        study = Study(session, Brief(task, RankSettings(alphas=alphas)))
        chooser = Chooser(pool, study, Doser(session, [layer], "decode", None), basis)
        baseline = "steering-vectors, batched (2 of 128 timed)"
        rows.append(row(what, seconds(chooser.choose), baseline, theirs))
    return rows


@torch.no_grad()
def _by_steering_vectors(guard: SteerGuard, task: Task, vector: SteeringVector) -> float:
    """The seconds that the package takes to score one vector in one sign."""
    import steering_vectors

    model = guard.model
    codec = guard._session().codec
    items = Split.of(task, 0).select.items[:SELECT_QUESTIONS]
    pairs = [codec.row(item.prompt, item.answers) for item in items]
    lines = sorted(([*pair.prompt, *answer] for pair in pairs for answer in pair.answers), key=len)
    kept = max(len(answer) for pair in pairs for answer in pair.answers) + 1
    pad = partial(guard.tokenizer.pad, padding_side="left", return_tensors="pt")
    batches = [pad({"input_ids": lines[at : at + 20]}) for at in range(0, len(lines), 20)]
    layers = {layer: vector[layer].to(model.device, model.dtype) for layer in vector.layers}

    def score() -> None:
        for batch in batches:
            logits = model(**batch.to(model.device), use_cache=False, logits_to_keep=kept).logits
            targets = batch["input_ids"][:, 1 - kept :, None]
            logits[:, :-1].log_softmax(-1).gather(-1, targets).sum(1).cpu()

    with steering_vectors.SteeringVector(layers).apply(model, min_token_index=-kept):
        return seconds(score, 2)


def refit(guard: SteerGuard) -> Rows:
    """From the moments of 48,000 states in 8 tasks at d = 2048, whose variances fall as 1/i."""
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(8, 6000, 2048, generator=generator) / torch.arange(1, 2049) ** 0.5
    moments = {f"task{index}": Moments.of(of_task) for index, of_task in enumerate(states)}
    pooled = (states - states.mean(1, keepdim=True)).flatten(0, 1)
    theirs = seconds(lambda: torch.linalg.svd(pooled, full_matrices=False), 2)
    spectrum = Spectrum(moments)
    spectrum.subspace()
    times = {
        "refit for new tasks": seconds(lambda: fit_subspace(moments), 2),
        "refit for a new rho or tau": seconds(lambda: spectrum.subspace(0.97, 1e-3)),
    }
    return [row(what, times[what], "an SVD of the states in float32", theirs) for what in times]


def generation(guard: SteerGuard) -> Rows:
    """One prompt: the median ratio of 15 pairs of runs, in alternating order."""
    model = guard.model
    (vector,) = random_vectors(1, guard.shape.depth // 2, guard.shape.width)
    inputs = guard.tokenizer(neutral_prompts()[0].text, return_tensors="pt").to(model.device)

    def plain() -> None:
        length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        model.generate(**inputs, do_sample=False, **length)

    def steered() -> None:
        with steer(model, vector):
            plain()

    plain()
    orders = [(plain, steered) if turn % 2 else (steered, plain) for turn in range(15)]
    pairs = [{work: seconds(work) for work in order} for order in orders]
    middle = sorted(pairs, key=lambda pair: pair[steered] / pair[plain])[len(pairs) // 2]
    return [row("steer()", middle[steered], "plain generation", middle[plain], as_share=True)]


def diagnose(guard: SteerGuard) -> Rows:
    """The quick default, through the command."""
    words = ["-m", "steerguard", "diagnose", "--model", guard.tokenizer.name_or_path]
    words += ["--layers", guard.shape.depth // 3]
    with tempfile.TemporaryDirectory() as folder:
        ours = run_python(*words, "--out", f"{folder}/ours").seconds
        theirs = run_python(*words, "--out", f"{folder}/theirs", baseline=True).seconds
    return [row("diagnose", ours, BASELINE, theirs)]


PARTS = {
    part.__name__: part
    for part in (
        logprobs,
        architectures,
        batches,
        tuning,
        choice,
        refit,
        generation,
        diagnose,
        long_prompts,
    )
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    given = options.parse_args()
    subject = SteerGuard(given.model)
    table = [measured for name in given.only for measured in PARTS[name](subject)]
    print(markdown(table) if table else "", machine(), sep="\n")
