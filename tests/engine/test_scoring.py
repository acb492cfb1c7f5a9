import numpy as np
import pytest
import torch

from steerguard import InputError, SteerGuard, SteeringVector, steer
from steerguard.core.edit import BASELINE, Edit
from steerguard.core.positions import SPANS
from steerguard.core.prompt import Prompt
from steerguard.engine import anatomy, work
from steerguard.engine.cpu import attention, decoding
from steerguard.engine.jobs import score
from steerguard.engine.local import Prepared
from steerguard.engine.session import Line
from steerguard.engine.text import Row
from tests import oracle, tiny

# The second prompt is past Gemma's window of 12 tokens, and the first is the start of the third.
PROMPTS = ["what is", "how long was the question that goes on and on for you", "what is it"]
ANSWERS = [[" the answer", " no"], [" yes it is", " yes it was", " a"], [" no no", " that"]]


def vectors(width=tiny.WIDTH, layers=(1, 0, 2, 3), scale=1.0):
    a, b, c, d = (scale * tiny.direction(seed, width) for seed in range(4))
    single, low, high, last = layers
    return [
        SteeringVector("one", {single: a}),
        SteeringVector("two", {low: b, high: c}),
        SteeringVector("last", {last: d}),
    ]


def stepwise(model, tokenizer, pool, positions, window=None, prompts=PROMPTS, answers=ANSWERS):
    expected = np.full((len(pool), len(prompts), max(map(len, answers))), np.nan)
    for v, vector in enumerate(pool):
        for p, (prompt, own) in enumerate(zip(prompts, answers, strict=True)):
            ids = tokenizer(prompt)["input_ids"]
            for a, answer in enumerate(own):
                tokens = tokenizer(prompt + answer)["input_ids"][len(ids) :]
                expected[v, p, a] = oracle.logprob(
                    model, ids, tokens, oracle.adding(vector.layers), positions, window
                )
    return expected


@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_scores_equal_stepwise_cached_decoding_in_all_five_modes(architecture):
    model, tokenizer = tiny.model(architecture), tiny.tokenizer()
    guard = SteerGuard((model, tokenizer))
    found = {
        positions: guard.logprobs(vectors(), PROMPTS, ANSWERS, positions) for positions in SPANS
    }
    for positions, scores in found.items():
        np.testing.assert_allclose(
            scores, stepwise(model, tokenizer, vectors(), positions), atol=2e-3
        )
    assert len({np.nansum(scores).round(2) for scores in found.values()}) == 5, (
        "the modes must differ"
    )
    assert guard._session().plan.scorer == tiny.UNPACKED.get(architecture, "packed")


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "neox", *tiny.UNPACKED])
def test_contrasts_differ_between_answers_as_stepwise_decoding_does(architecture):
    model = tiny.model(architecture)
    session = SteerGuard((model, tiny.tokenizer()))._session()
    vector = vectors()[0]
    # Answers that part at once, late, or not at all, and two of three that stay together.
    by_row = [((7,), (8,)), ((7, 8, 9), (7, 8, 5, 6)), ((7, 8), (7,)), ((5, 6), (5, 7), (8, 9))]
    rows = [Row((5, 6, 9), answers) for answers in by_row]
    found = session.contrasts([(Edit.steering(vector), row) for row in rows])
    for row, contrasts in zip(rows, found, strict=True):
        changes = oracle.adding(vector.layers)
        expected = [oracle.logprob(model, row.prompt, answer, changes) for answer in row.answers]
        np.testing.assert_allclose(np.diff(contrasts), np.diff(expected), atol=2e-3)


@pytest.mark.parametrize(
    "architecture", ["llama", "qwen3", "gemma3", "gemma4", "gpt2", "neox", "mixtral", "phi3"]
)
@pytest.mark.parametrize("positions", ["decode", "all"])
def test_a_pass_long_enough_for_tiled_attention_equals_stepwise_decoding(
    architecture, positions, monkeypatch
):
    model = tiny.model(architecture).cpu()
    made, tiles_of = [], attention.tiles_of
    monkeypatch.setattr(attention, "tiles_of", lambda mask: made.append(tiles_of(mask)) or made[-1])
    pool = [SteeringVector("v", {0: tiny.direction(seed)}) for seed in range(24)]
    scores = SteerGuard((model, tiny.tokenizer())).logprobs(pool, PROMPTS, ANSWERS, positions)
    np.testing.assert_allclose(
        scores[1::11], stepwise(model, tiny.tokenizer(), pool[1::11], positions), atol=2e-3
    )
    assert any(made) and model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("seed", range(10))
def test_tiled_attention_equals_dense_attention_on_any_forest(seed):
    torch.manual_seed(seed)
    length = int(torch.randint(300, 500, ()))
    sees = torch.eye(length, dtype=torch.bool)
    for node in range(1, length):
        sees[node] |= sees[int(torch.randint(node, ()))]
    mask = torch.where(sees, torch.randn(length, length), torch.finfo().min)[None, None]
    query, key, value = (torch.randn(1, heads, length, 8) for heads in (6, 2, 2))
    weights = (0.7 * query @ key.repeat_interleave(3, 1).mT + mask).softmax(-1)
    expected = (weights @ value.repeat_interleave(3, 1)).transpose(1, 2)
    assert attention.tiles_of(mask[0, 0])
    torch.testing.assert_close(
        attention.attend(None, query, key, value, mask, scaling=0.7)[0], expected
    )


@pytest.mark.real
@pytest.mark.parametrize("positions", SPANS)
def test_scores_and_steer_equal_stepwise_decoding_on_a_real_model(real, positions):
    pool = vectors(576, (15, 8, 20, 29), 2.0)[:2]
    prompts = ["The weather is", "How was your day? It was"]
    answers = [[" fine today", " bad"], [" a very good one"]]
    expected = stepwise(real.model, real.tokenizer, pool, positions, None, prompts, answers)
    np.testing.assert_allclose(
        real.logprobs(pool, prompts, answers, positions), expected, atol=2e-3
    )
    inputs = real.tokenizer(prompts[0], return_tensors="pt")
    with steer(real.model, pool[1], positions):
        out = real.model.generate(
            **inputs,
            max_new_tokens=3,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
    reply = out.sequences[0, -3:]
    served = sum(
        float(step[0].log_softmax(-1)[token]) for step, token in zip(out.logits, reply, strict=True)
    )
    row = Row(tuple(inputs["input_ids"][0].tolist()), (tuple(reply.tolist()),))
    assert real._session().score([(Edit.steering(pool[1], positions), row)])[0][0] == pytest.approx(
        served, abs=2e-3
    )


@pytest.mark.parametrize(
    ("positions", "window"),
    [("decode", (1, 1)), ("decode", (0, 2)), ("all", (0, 1)), ("generated", (0, 2))],
)
def test_a_window_limits_the_steps(guard, positions, window):
    expected = stepwise(guard.model, guard.tokenizer, vectors(), positions, window)
    np.testing.assert_allclose(
        guard.logprobs(vectors(), PROMPTS, ANSWERS, positions, window=window), expected, atol=2e-3
    )


@pytest.mark.parametrize(
    "architecture", ["llama", "gemma3", "gemma4", "gpt-oss", "mistral", "gpt2", "qwen3.5", "mpt"]
)
@pytest.mark.parametrize("positions", ["decode", "all"])
def test_a_prompt_longer_than_a_pass_is_read_in_stretches_and_changes_no_score(
    architecture, positions, monkeypatch
):
    model = tiny.model(architecture)
    monkeypatch.setattr(Prepared, "budget", lambda self: {"pass_tokens": 6, "cache_tokens": 200})
    guard = SteerGuard((model, tiny.tokenizer()))
    expected = stepwise(model, tiny.tokenizer(), vectors(), positions)
    np.testing.assert_allclose(
        guard.logprobs(vectors(), PROMPTS, ANSWERS, positions), expected, atol=2e-3
    )
    row = Row(tuple(range(5, 35)), ((11, 12),))
    (states,) = guard._session().record([row], [2])
    torch.testing.assert_close(
        states[0], oracle.states(model, (*row.prompt, 11, 12), 2)[29:], atol=1e-3, rtol=1e-4
    )


def test_eager_attention_gives_the_same_scores(guard):
    model = tiny.model()
    model.set_attn_implementation("eager")
    eager = SteerGuard((model, tiny.tokenizer()))
    np.testing.assert_allclose(
        *(own.logprobs(vectors(), PROMPTS, ANSWERS) for own in (eager, guard)), atol=1e-4
    )


@pytest.mark.parametrize("offset", [0, -300])
def test_scores_hold_for_logits_far_from_zero_and_from_each_other(offset):
    model = tiny.model("gpt2", tie_word_embeddings=False, vocab_size=1300)
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 1
        model.lm_head.weight.mul_(25)[:, 0] = offset
    expected = stepwise(model, tiny.tokenizer(), vectors(), "decode")
    assert np.nanmin(expected[:, 0, 1]) < -90 < np.nanmax(expected)
    scores = SteerGuard((model, tiny.tokenizer())).logprobs(vectors(), PROMPTS, ANSWERS)
    np.testing.assert_allclose(scores, expected, atol=2e-3)


@pytest.mark.parametrize(("architecture", "untouched"), [("llama", True), ("gemma2", False)])
def test_scores_come_from_the_heads_input_only_if_nothing_follows_the_head(architecture, untouched):
    model = tiny.model(
        architecture, pad_token_id=0
    ).cpu()  # its logits after token 0 are zero, capped or not
    assert SteerGuard((model, tiny.tokenizer()))._session().plan.head == (
        "fused" if untouched else "logits"
    )


def test_a_prompt_may_have_every_token_as_an_answer(guard):
    size, session = guard.model.config.vocab_size, guard._session()
    row = Row((5, 6, 7), tuple((token,) for token in range(size)))
    pool = [SteeringVector("v", {1: tiny.direction(seed)}) for seed in range(20)]
    expected = [
        oracle.distributions(guard.model, row.prompt, [0], oracle.adding(own.layers))[0]
        for own in pool
    ]
    np.testing.assert_allclose(
        session.score([(Edit.steering(own), row) for own in pool]), expected, atol=2e-3
    )


def test_strength_zero_equals_plain_logits(guard):
    ids = guard.tokenizer("what is no", return_tensors="pt")["input_ids"].to(guard.model.device)
    plain = guard.model(ids).logits[0, -2].log_softmax(-1)[ids[0, -1]].item()
    assert guard.logprobs(
        [vectors()[0] * 0, None], ["what is"], [[" no"]]
    ).ravel() == pytest.approx([plain] * 2, abs=1e-4)


@pytest.mark.parametrize("positions", ["decode", "all"])
def test_running_out_of_memory_halves_the_pass_for_that_call_alone_and_changes_no_score(
    guard, monkeypatch, positions
):
    expected = guard.logprobs(vectors() * 5, PROMPTS, ANSWERS, positions)
    sizes = []
    log_probs = score.log_probs

    def cramped(model, layout, request, budget):
        sizes.append(budget["pass_tokens"])
        if sizes[-1] > 16 and min(sizes) == sizes[-1]:
            raise torch.OutOfMemoryError("out of memory")
        return log_probs(model, layout, request, budget)

    monkeypatch.setitem(work.MEASURES, "score", cramped)
    np.testing.assert_allclose(
        guard.logprobs(vectors() * 5, PROMPTS, ANSWERS, positions), expected, atol=1e-4
    )
    assert sizes == [sizes[0] >> turn for turn in range(len(sizes))] and sizes[-2] > 16 >= sizes[-1]
    guard.logprobs(vectors(), PROMPTS, ANSWERS, positions)
    assert sizes[-1] == sizes[0]


@pytest.mark.parametrize("architecture", ["llama", "gemma4", "falcon-alibi", "qwen3.5"])
@pytest.mark.parametrize("positions", ["decode", "prefill"])
def test_divergence_is_the_kl_of_stepwise_distributions(architecture, positions):
    model = tiny.model(architecture)
    session = SteerGuard((model, tiny.tokenizer()))._session()
    rows = [
        session.codec.row(Prompt(prompt), own[:1])
        for prompt, own in zip(PROMPTS, ANSWERS, strict=True)
    ]
    expected = []
    for vector in vectors():
        for row in rows:
            p, q = (
                oracle.distributions(model, row.prompt, row.answers[0], c, positions)
                for c in ({}, oracle.adding(vector.layers))
            )
            expected.append(float((p.exp() * (p - q)).sum()))
    edits = [Edit.steering(vector, positions) for vector in vectors()]
    np.testing.assert_allclose(
        session.divergence([(edit, row) for edit in edits for row in rows]), expected, atol=1e-3
    )


def test_ablation_equals_a_plain_projection_hook(guard):
    q = torch.linalg.qr(torch.stack([tiny.direction(seed) for seed in range(5)], 1)).Q
    mean = tiny.direction(9)
    session = guard._session()
    row = session.codec.row(Prompt("what is"), [" the answer"])
    for keep in (None, mean):
        centre = 0 if keep is None else keep
        hook = {1: lambda h, centre=centre: h - (0.7 * (h.cpu() - centre) @ q @ q.T).to(h)}
        expected = oracle.logprob(guard.model, row.prompt, row.answers[0], hook)
        assert session.score([(Edit.ablation(1, q, 0.7, keep=keep), row)])[0][0] == pytest.approx(
            expected, abs=1e-3
        )


@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_generation_and_its_states_equal_stepwise_decoding(architecture):
    model = tiny.model(architecture)
    prompts = [tuple(tiny.tokenizer()(prompt)["input_ids"]) for prompt in PROMPTS]
    # A second stop token, which ends one row early while the others go on.
    stops = [1, oracle.greedy(model, prompts[0], 3, {})[-1]]
    model.generation_config.update(eos_token_id=stops, do_sample=True, repetition_penalty=5.0)
    session = SteerGuard((model, tiny.tokenizer()))._session()
    lines = [
        Line(Edit.steering(vector, positions), p)
        for positions in SPANS
        for vector in vectors()[:2]
        for p in prompts
    ]
    expected = [
        oracle.greedy(model, p, 6, oracle.adding(vector.layers), positions, stops=stops)
        for positions in SPANS
        for vector in vectors()[:2]
        for p in prompts
    ]
    assert list(map(list, session.generate(lines, 6))) == expected
    replies = [oracle.greedy(model, prompt, 7, {}, stops=stops) for prompt in prompts]
    assert len(replies[0]) < max(map(len, replies))
    moments = session.moments(
        [Line(BASELINE, prompt, group="all") for prompt in prompts], 6, [1, 3]
    )
    for layer in (1, 3):
        states = torch.cat(
            [
                oracle.states(model, [*p, *r[:-1]], layer)[len(p) :]
                for p, r in zip(prompts, replies, strict=True)
            ]
        )
        assert moments["all", layer].count == len(states)
        torch.testing.assert_close(
            moments["all", layer].covariance.float(),
            states.T.cov(correction=0),
            atol=2e-3,
            rtol=1e-3,
        )
    assert session.generate([Line(BASELINE, prompts[0])], 20) == [tuple(replies[0])], (
        "every row may stop early"
    )


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "gpt2", "qwen3.5", "bloom"])
@pytest.mark.parametrize(
    "prompts", [[(5,)], [(5,), (5, 6), (5, 6, 7), (5, 6, 7, 8, 9), (6, 6, 7, 8, 9), (5, 6, 7)]]
)
def test_prompts_that_share_tokens_generate_as_if_alone_under_every_edit(
    architecture, prompts, monkeypatch
):
    model = tiny.model(architecture)
    session = SteerGuard((model, tiny.tokenizer()))._session()
    # Several passes of prompts, and several batches.
    monkeypatch.setattr(Prepared, "budget", lambda self: {"pass_tokens": 8, "cache_tokens": 200})
    cases = [
        (vector, positions, prompt)
        for vector in vectors()
        for positions in SPANS
        for prompt in prompts
    ]
    lines = [Line(Edit.steering(vector, positions), prompt) for vector, positions, prompt in cases]
    expected = [
        oracle.greedy(model, prompt, 4, oracle.adding(v.layers), positions)
        for v, positions, prompt in cases
    ]
    assert list(map(list, session.generate(lines, 4))) == expected
    sampled = session.generate(lines, 4, temperature=1.0)
    monkeypatch.setattr(
        anatomy, "length_limit", lambda config: 0
    )  # now by the model's own `generate`
    session = SteerGuard((model, tiny.tokenizer()))._session()
    assert session.generate(lines, 4, temperature=1.0) == sampled != list(map(tuple, expected))


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU's attention shares a prefix")
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "gemma4", "mistral", "gpt2"])
@pytest.mark.parametrize("endings", [[()], [(), (9,), (40, 41, 42, 43, 44, 45)]])
def test_rows_that_hold_their_common_prefix_once_generate_as_if_alone(
    architecture, endings, monkeypatch
):
    monkeypatch.setattr(decoding, "FEWEST_SPARED", 1)
    model = tiny.model(architecture)
    prompts = [(*range(5, 20), *ending) for ending in endings]  # past a window of 12
    cases = [(vector, prompt) for vector in vectors() for prompt in prompts]
    stops = [1, oracle.greedy(model, prompts[0], 3, oracle.adding(vectors()[0].layers))[-1]]
    model.generation_config.update(eos_token_id=stops)
    session = SteerGuard((model, tiny.tokenizer()))._session()
    assert session.plan.decoder == "tree"
    used, after_prefix = [], decoding._after_prefix
    monkeypatch.setattr(
        decoding, "_after_prefix", lambda *given: used.append(1) or after_prefix(*given)
    )
    replies = session.generate([Line(Edit.steering(vector), prompt) for vector, prompt in cases], 8)
    expected = [
        oracle.greedy(model, prompt, 8, oracle.adding(v.layers), stops=stops) for v, prompt in cases
    ]
    assert list(map(list, replies)) == expected and used


def test_a_model_that_reworks_its_cached_keys_shares_no_prefix(monkeypatch):
    monkeypatch.setattr(decoding, "FEWEST_SPARED", 1)
    sizes = {
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "first_k_dense_replace": 4,
    }
    heads = {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 6}
    monkeypatch.setitem(
        tiny.CONFIGS, "latent", ("deepseek_v3", {**tiny.CONFIGS["llama"][1], **sizes, **heads})
    )
    model, prompt = tiny.model("latent"), tuple(range(5, 20))
    session = SteerGuard((model, tiny.tokenizer()))._session()
    replies = session.generate([Line(Edit.steering(vector), prompt) for vector in vectors()], 4)
    assert list(map(list, replies)) == [
        oracle.greedy(model, prompt, 4, oracle.adding(v.layers)) for v in vectors()
    ]


@pytest.mark.parametrize("place", range(3))
def test_a_vector_that_makes_nan_in_a_prompt_spoils_no_other_reply(place):
    model = tiny.model()
    model.model.layers[1].register_forward_hook(
        lambda _, args, out: out.masked_fill(out.abs() > 1e4, torch.nan)
    )
    prompts, good = [(5, 6, 7), (8, 9, 10, 11, 12)], vectors()[:2]
    edits = [Edit.steering(vector, "all") for vector in good]
    edits.insert(
        place, Edit.steering(SteeringVector("poison", {0: 1e6 * tiny.direction(0)}), "all")
    )
    session = SteerGuard((model, tiny.tokenizer()))._session()
    replies = session.generate([Line(edit, prompt) for edit in edits for prompt in prompts], 4)
    del replies[2 * place : 2 * place + 2]
    expected = [
        oracle.greedy(model, prompt, 4, oracle.adding(v.layers), "all")
        for v in good
        for prompt in prompts
    ]
    assert list(map(list, replies)) == expected


def test_sampling_follows_the_tempered_distribution_and_repeats():
    model = tiny.model("gemma2")  # its logits are capped after the head
    session = SteerGuard((model, tiny.tokenizer()))._session()
    lines = [Line(BASELINE, (0, 50, 60), seed) for seed in range(1500)]
    drawn = session.generate(lines, 1, temperature=0.3)
    expected = (oracle.distributions(model, (0, 50, 60), [0], {})[0] / 0.3).softmax(-1).topk(3)
    for probability, token in zip(*expected, strict=True):
        assert drawn.count((int(token),)) / len(drawn) == pytest.approx(
            float(probability), abs=0.04
        )
    assert session.generate(lines[5:9], 1, temperature=0.3) == drawn[5:9]


@pytest.mark.parametrize("architecture", ["llama", "gemma4", "bloom"])
def test_recorded_states_do_not_depend_on_batch_or_padding(architecture):
    model = tiny.model(architecture)
    rows = [Row(tuple(range(5, 8)), ((9, 10),)), Row(tuple(range(5, 35)), ((11,),))]
    for side in ("left", "right"):
        tokenizer = tiny.tokenizer()
        tokenizer.padding_side = side
        session = SteerGuard((model, tokenizer))._session()
        for found in (session.record(rows, [2]), [session.record([row], [2])[0] for row in rows]):
            for row, states in zip(rows, found, strict=True):
                expected = oracle.states(model, row.prompt + row.answers[0], 2)[
                    len(row.prompt) - 1 :
                ]
                torch.testing.assert_close(states[0], expected, atol=1e-3, rtol=1e-4)


def test_the_unembedding_holds_the_final_norms_gain():
    model = tiny.model()
    with torch.no_grad():
        model.model.norm.weight.uniform_(0.5, 2)
    rows = (model.lm_head.weight * model.model.norm.weight).detach().cpu()
    found = SteerGuard((model, tiny.tokenizer()))._session().unembedding([3, 40])
    torch.testing.assert_close(
        found / tiny.WIDTH**0.5, (rows - rows.mean(0))[[3, 40]], atol=1e-3, rtol=1e-3
    )


def test_an_edit_that_reaches_no_position_is_an_error(guard):
    with pytest.raises(InputError, match="reaches no position"):
        guard.logprobs(vectors(), ["what is"], [[" no", " yes"]], "generated")
    with pytest.raises(InputError, match="holds none"):
        guard.logprobs(vectors(), PROMPTS, ANSWERS, "prefill", window=(2, 3))
