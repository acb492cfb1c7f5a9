"""Speed, each figure a ratio to a baseline measured in the same run."""

from typing import Any

import torch
import transformers

from evals.common import machine, markdown, parser, random_vectors, seconds
from steerguard import Moments, SteerGuard, fit_subspace, load_task, steer
from steerguard.engine.anatomy import blocks_path
from steerguard.ranking.pool import Pool
from steerguard.ranking.protocol import SELECT_QUESTIONS, choose
from steerguard.records.ranking import RankSettings
from steerguard.runs import working
from steerguard.subspace import Spectrum
from steerguard.tasks.embedded import demo_rows, neutral_prompts
from steerguard.tasks.labels import Split

Rows = list[dict[str, Any]]
VECTORS, PROMPTS, TOKENS = 256, 16, 85


def row(what: str, ours: float, baseline: str, theirs: float, target: str) -> dict[str, Any]:
    """The ratio is put as the target is: a speed-up, an overhead, or a share of a bound."""
    ratio = (
        f"{theirs / ours:.1f}×"
        if "×" in target
        else f"{ours / theirs - 1:+.1%}"
        if "+" in target
        else f"{theirs / ours:.0%}"
    )
    return {
        "what": what,
        "seconds": ours,
        "baseline": baseline,
        "its seconds": theirs,
        "ratio": ratio,
        "target": target,
    }


def logprobs(guard: SteerGuard) -> Rows:
    """256 vectors at the middle layer, 16 prompts of 85 tokens that share no prefix, and one-token answers."""
    model, tokenizer, layer = guard.model, guard.tokenizer, guard.shape.depth // 2
    texts = [prompt.text for prompt in neutral_prompts()]
    whole = [f"{chr(65 + at)} {' '.join((texts[at:] + texts[:at]) * 2)}" for at in range(PROMPTS)]
    prompts = [tokenizer.decode(tokenizer(text)["input_ids"][:TOKENS], skip_special_tokens=True) for text in whole]
    ids = tokenizer(prompts, return_tensors="pt")["input_ids"].to(model.device)
    answers, vectors = [[" yes", " no"]] * PROMPTS, random_vectors(VECTORS, layer, guard.shape.width)
    targets = [tokenizer(answer, add_special_tokens=False)["input_ids"][0] for answer in answers[0]]
    blocks = model.get_submodule(blocks_path(model))
    sample: list[torch.Tensor] = []

    @torch.no_grad()
    def stepwise() -> None:
        shift = vectors[len(sample)][layer].to(model.device, model.dtype)
        cache = model(ids[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
        with blocks[layer].register_forward_hook(lambda module, args, state: state + shift):
            sample.append(
                model(ids[:, -1:], past_key_values=cache).logits[:, -1].float().log_softmax(-1)[:, targets].cpu()
            )

    scores = guard.logprobs(vectors[:4], prompts, answers)
    ours, theirs = seconds(lambda: guard.logprobs(vectors, prompts, answers), 5), seconds(stepwise, 4) * VECTORS
    gap = float((torch.stack(sample) - torch.tensor(scores)).abs().max())
    print(f"Packed and stepwise scores differ by {gap:.1e} nats.")

    # What any method must compute: each prompt once, and each branch through the upper blocks and the head.
    per_block = 2 * sum(weight.numel() for weight in blocks[0].parameters() if weight.ndim > 1)
    length, width, upper = ids.shape[1], guard.shape.width, len(blocks) - layer - 1
    prompt = length * len(blocks) * (per_block + 2 * length * width)
    branch = upper * (per_block + 4 * length * width) + 2 * model.get_output_embeddings().weight.numel()
    side = 2048 if model.device.type == "cpu" else 8192
    square = torch.randn(side, side, dtype=model.dtype, device=model.device)
    rate = 2 * side**3 / seconds(lambda: square @ square, 10)
    bound = PROMPTS * (prompt + VECTORS * branch) / rate
    return [
        row("logprobs", ours, "a batched prefill and a cached step per vector (4 timed)", theirs, "60×"),
        row("logprobs", ours, f"its operation count at {rate / 1e9:,.0f} GFLOP/s", bound, "80%"),
    ]


def choice(guard: SteerGuard) -> Rows:
    """Dosing, racing and the finals for 64 vectors in both signs, against scoring each on the same 60 questions."""
    from steering_vectors import SteeringVector

    model, tokenizer, layer = guard.model, guard.tokenizer, guard.shape.depth // 2
    task, vectors = load_task(demo_rows()), random_vectors(64, layer, guard.shape.width)
    basis, pool, session = guard.fit([layer]), Pool.of(vectors, guard.shape, True, True), guard._session()

    def chosen(settings: RankSettings) -> float:
        with working(None, "", False) as session.store:
            return seconds(lambda: choose(session, task, pool, None, settings, basis))

    times = {"": chosen(RankSettings(alphas=(0,))), ", repairs too": chosen(RankSettings())}
    rows = [session.codec.row(item.prompt, item.answers) for item in Split.of(task, 0).select.items[:SELECT_QUESTIONS]]
    lines = sorted(([*own.prompt, *answer] for own in rows for answer in own.answers), key=len)
    keep = max(len(answer) for own in rows for answer in own.answers) + 1
    batches = [
        tokenizer.pad({"input_ids": lines[at : at + 20]}, padding_side="left", return_tensors="pt")
        for at in range(0, len(lines), 20)
    ]

    @torch.no_grad()
    def one_sign() -> None:
        with SteeringVector({layer: vectors[0][layer].to(model.device, model.dtype)}).apply(
            model, min_token_index=-keep
        ):
            for batch in batches:
                logits = model(**batch.to(model.device), use_cache=False, logits_to_keep=keep).logits[:, :-1]
                logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1 - keep :, None]).sum(1).cpu()

    theirs = seconds(one_sign, 2) * 2 * len(vectors)
    baseline = "steering-vectors, batched (2 of 128 timed)"
    return [row(f"choice among 64{more}", own, baseline, theirs, "20×") for more, own in times.items()]


def refit(guard: SteerGuard) -> Rows:
    """d = 2048 and 48,000 states in 8 tasks, with variances that fall as 1/i. We start from each task's moments."""
    generator, width = torch.Generator().manual_seed(0), 2048
    states = {
        f"task{n}": torch.randn(6000, width, generator=generator) / torch.arange(1, width + 1) ** 0.5 for n in range(8)
    }
    moments = {name: Moments.of(own) for name, own in states.items()}
    pooled = torch.cat([(own - own.mean(0)) / len(own) ** 0.5 for own in states.values()])
    theirs = seconds(lambda: torch.linalg.svd(pooled, full_matrices=False), 2)
    spectrum = Spectrum(moments)
    times = {
        "tasks": seconds(lambda: fit_subspace(moments), 2),
        "rho or tau": (spectrum.subspace(), seconds(lambda: spectrum.subspace(0.97, 1e-3)))[1],
    }
    baseline = "an SVD of the states in float32"
    return [row(f"refit for new {what}", own, baseline, theirs, "10×") for what, own in times.items()]


def generation(guard: SteerGuard) -> Rows:
    """32 tokens for one prompt: the median ratio of 15 pairs of runs, in alternating order."""
    model, (vector,) = guard.model, random_vectors(1, guard.shape.depth // 2, guard.shape.width)
    inputs = guard.tokenizer(neutral_prompts()[0].text, return_tensors="pt").to(model.device)

    def plain() -> None:
        model.generate(**inputs, do_sample=False, min_new_tokens=32, max_new_tokens=32)

    def steered() -> None:
        with steer(model, vector):
            plain()

    plain()
    pairs = [{work: seconds(work) for work in (plain, steered)[:: (-1) ** turn]} for turn in range(15)]
    middle = sorted(pairs, key=lambda pair: pair[steered] / pair[plain])[len(pairs) // 2]
    return [row("steer()", middle[steered], "plain generation", middle[plain], "+3%")]


def seven_billion(tokenizer: str) -> SteerGuard:
    """Random weights in Llama-2-7B's shape, in bfloat16 on the GPU."""
    loaded = transformers.AutoTokenizer.from_pretrained(tokenizer)
    config = transformers.LlamaConfig(vocab_size=max(len(loaded), 32_000), eos_token_id=loaded.eos_token_id)
    with torch.device("cuda"):
        return SteerGuard((transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval(), loaded))


PARTS = {part.__name__: part for part in (logprobs, choice, refit, generation)}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options.add_argument("--random-7b", action="store_true", help="a 7B shape on the GPU, with --model's tokenizer")
    given = options.parse_args()
    subject = seven_billion(given.model) if given.random_7b else SteerGuard(given.model)
    print(markdown([own for name in given.only for own in PARTS[name](subject)]), machine(), sep="\n")
