import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from steerguard import (
    ExtractedAnswer,
    InputError,
    SteerGuard,
    SteeringVector,
    WordList,
    load_task,
    steer,
)
from steerguard.ranking.race import race
from steerguard.ranking.regret import regret_at
from steerguard.tasks.embedded import neutral_prompts
from tests import oracle, planted, tiny

ROWS = planted.rows()
QUICK = {"regret": False, "alphas": (0,), "new_tokens": 12}


def test_a_planted_vector_among_noise_wins_and_its_effect_is_what_steer_gives(steerable, ranked):
    ranking = ranked[1]
    assert (ranking.verdict.status, ranking.verdict.winner) == ("deploy", "good")
    assert len(ranking.result.candidates) == ranking.winner.pool_size == 6

    def margin(item):
        ids = steerable.tokenizer(f"<u>{item.prompt.text}\n<a>")["input_ids"]
        answers = [
            steerable.tokenizer(f"{text}</s>", add_special_tokens=False)["input_ids"]
            for text in item.answers
        ]
        good, bad = (oracle.logprob(steerable.model, ids, answer, {}) for answer in answers)
        return good - bad

    held_out = [item for item in load_task(ROWS).items if item.confirms]
    before = list(map(margin, held_out))
    after = []
    for item in held_out:
        with steer(
            steerable.model,
            ranking.winner,
            prompt_length=len(steerable.tokenizer(f"<u>{item.prompt.text}\n<a>")["input_ids"]),
        ):
            after.append(margin(item))
    expected = stats.ttest_rel(after, before).confidence_interval()
    bare = ranking.verdict.by_template["{prompt}"]
    assert (bare.low, bare.high) == pytest.approx(tuple(expected), abs=2e-3)


def test_the_dose_does_the_damage_that_was_budgeted(steerable, ranked):
    winner, total, tokens = ranked[1].winner, 0.0, 0
    for prompt in neutral_prompts()[:6]:
        ids = steerable.tokenizer(f"<u>{prompt.text}\n<a>")["input_ids"]
        reply = oracle.greedy(steerable.model, ids, 20, {})
        p, q = (
            oracle.distributions(steerable.model, ids, reply, changes)
            for changes in ({}, oracle.adding(winner.layers))
        )
        total, tokens = total + float((p.exp() * (p - q)).sum()), tokens + len(reply)
    assert ranked[1].verdict.damage == pytest.approx(total / tokens, rel=0.01)
    assert steerable.rank([winner], ROWS, budget=0.03, **QUICK).verdict.damage == pytest.approx(
        0.03, rel=0.1
    )


def test_a_pool_of_random_vectors_gets_none_though_its_best_has_a_margin(steerable):
    ranking = steerable.rank(planted.noise(48), ROWS, **QUICK)
    verdict = ranking.verdict
    assert (verdict.status, verdict.winner, ranking.winner) == ("none", None, None)
    assert verdict.effect.low > 0 and ranking.best.name == verdict.leader
    controls = np.array(verdict.controls)
    expected = (
        controls.mean() + stats.t.ppf(1 - 0.05 / 2, 3) * controls.std(ddof=1) * (1 + 1 / 3) ** 0.5
    )
    assert len(controls) == 6 and verdict.chance == pytest.approx(expected)


def coin_flips(rows):
    coin = random.Random(0)
    return [
        {**row, "chosen": row["rejected"], "rejected": row["chosen"]}
        if coin.random() < 0.5
        else row
        for row in rows
    ]


def test_a_task_labelled_by_coin_flips_gets_none(steerable):
    assert (
        steerable.rank(
            [planted.good(), *planted.noise(3)], coin_flips(ROWS), **QUICK
        ).verdict.status
        == "none"
    )


def test_a_push_toward_one_label_is_reported_apart_and_does_not_deploy(steerable):
    # The rarer label is dealt by lot, so that nothing in a question tells it.
    rare = set(random.Random(0).sample(range(120), 24))
    rows = [
        {"prompt": f"what is {n}?", "chosen": "qx"[n in rare], "rejected": "xq"[n in rare]}
        for n in range(120)
    ]
    verdict = steerable.rank([planted.good()], rows, **QUICK).verdict
    assert verdict.status == "none" and verdict.label_push[1] > 10 * abs(verdict.effect.mean)
    assert verdict.label_push[0] == "qx"[verdict.sign < 0]


def test_the_order_of_the_pool_and_of_the_rows_changes_nothing(steerable, ranked, task_file):
    task = load_task(task_file)
    again = steerable.rank(
        [*planted.noise(5)[::-1], planted.good()], replace(task, items=task.items[::-1])
    )
    assert again.result == ranked[1].result


@pytest.mark.slow
def test_scaled_and_negated_copies_tie_and_count_once(steerable):
    v = SteeringVector("v", {1: planted.good()[1] + 0.01 * tiny.direction(1, planted.WIDTH)})
    pool = [
        v,
        *(replace(v * factor, name=f"v*{factor}") for factor in (0.001, 1000, -1)),
        *planted.noise(1),
    ]
    result = steerable.rank(pool, ROWS, **QUICK).result
    assert result.verdict.tied == ["v*-1", "v*0.001", "v*1000"] and result.verdict.pool_size == 2
    assert [own.sign for own in result.candidates[:4]] == [1, -1, 1, 1]
    alone = [steerable.rank([own], ROWS, **QUICK).verdict.effect.mean for own in pool[1:4]]
    assert alone == pytest.approx([result.verdict.effect.mean] * 3, abs=1e-3)


def test_repair_wins_where_the_shared_part_only_does_damage(steerable):
    basis = steerable.fit([1], tau=0.02)
    junk = basis[1].basis[:, 0]
    result = steerable.rank(
        [SteeringVector("muddy", {1: planted.good()[1] + 4 * junk})],
        ROWS,
        basis=basis,
        regret=False,
        budget=0.1,
    ).result
    leader = result.candidates[0]
    assert result.verdict.alpha == 1 and leader.repair_gain.low > 0 and leader.overlap > 0.9
    assert abs(torch.tensor(result.vector.layers[1]) @ junk) < 1e-3
    damages = [own.damage for own in result.variants if own.name == "muddy"]
    assert damages == pytest.approx([0.1] * 3, rel=0.12)
    assert damages == pytest.approx([damages[0]] * 3, rel=0.02)


def test_given_strengths_are_kept_and_garbled_generations_get_none(steerable):
    ranking = steerable.rank([planted.good() * 300], ROWS, strength="given", **QUICK)
    assert ranking.best.norm == pytest.approx(300) and ranking.verdict.effect.low > 0
    assert ranking.verdict.status == "none" and "loop" in ranking.verdict.generations.fault


@pytest.mark.slow
def test_a_candidate_that_makes_nan_fails_visibly_and_spoils_no_other():
    model = planted.steerable()
    poison = lambda module, args, out: torch.where(out[..., 5:6].abs() > 100, torch.nan, out)  # noqa: E731
    model.model.layers[2].register_forward_hook(poison)
    pool = [
        planted.good() * 12,
        SteeringVector("poison", {1: 1000 * torch.eye(planted.WIDTH)[5]}),
        *planted.noise(2),
    ]
    result = (
        SteerGuard((model, tiny.tokenizer())).rank(pool, ROWS, strength="given", alphas=(0,)).result
    )
    assert result.verdict.leader == "good"
    assert {own.name for own in result.candidates if own.failure} == {"poison"}


@pytest.mark.slow
def test_a_function_scores_sampled_generations(steerable):
    def liked(prompt, reply):
        return sum(map(reply.count, "qzjk"))

    settings = {**QUICK, "temperature": 1.0, "samples": 2}
    verdict = steerable.rank(
        [-planted.good(), *planted.noise(1)],
        [row["prompt"] for row in ROWS],
        readout=liked,
        **settings,
    ).verdict
    assert (verdict.leader, verdict.sign) == ("good", -1) and verdict.effect.low > 0


@pytest.mark.slow
def test_word_lists_and_extracted_answers_score_generations():
    model, tokenizer, tasks = planted.circuit(answer_in_shared=True, prefill_differs=False)
    with (
        torch.no_grad()
    ):  # Yes and No outbid the ring once the signal is a few times its usual size
        model.lm_head.weight[2:4, 0] *= 10
    guard, vector = SteerGuard((model, tokenizer)), SteeringVector("yes", {0: 5 * torch.eye(96)[0]})
    rows = [{"prompt": row["prompt"], "chosen": "Yes", "rejected": "nope"} for row in tasks[0]]
    for readout in (WordList(["YES"]), ExtractedAnswer()):
        settings = {
            **QUICK,
            "new_tokens": 2,
            "strength": "given",
            "templates": [f"{n} {{prompt}}" for n in range(6)],
        }
        verdict = guard.rank([vector], rows, readout=readout, **settings).verdict
        assert (verdict.sign, verdict.shown.gain.mean) == (1, pytest.approx(1))
    assert WordList(["no", "ye olde"])("", "Nothing, YE OLDE") == 1
    assert WordList(["no"])("", "nothing") == 0


def test_regret_follows_its_definition(ranked):
    assert regret_at(np.array([3.0, 2, 1]), np.array([1.0, 5, 4]), 2) == pytest.approx(4.5 - 3)
    result = ranked[1].result
    held = [effect.mean for effect in result.held_out.effects]
    assert [proxy.name for proxy in result.proxies][:4] == [
        "decode",
        "prefill",
        "prefill-last",
        "all",
    ]
    for proxy in result.proxies:
        assert proxy.spearman.mean == pytest.approx(stats.spearmanr(proxy.scores, held).statistic)
        assert proxy.regret[1].mean == pytest.approx(max(held) - held[np.argmax(proxy.scores)])
        assert proxy.coincides_with is None


def test_with_one_token_answers_proxies_coincide_and_generated_positions_are_refused(steerable):
    rows = [
        {**row, "chosen": "qz"[n % 2], "rejected": "xw"[n % 2]}
        for n, row in enumerate(planted.rows(80))
    ]
    rows[::3] = [{**row, "chosen": row["rejected"], "rejected": row["chosen"]} for row in rows[::3]]
    proxies = steerable.rank(planted.noise(3), rows, alphas=(0,)).result.proxies
    assert {proxy.name: proxy.coincides_with for proxy in proxies if proxy.coincides_with} == {
        "prefill-last": "decode",
        "all": "prefill",
    }
    with pytest.raises(InputError, match="reaches no position"):
        steerable.rank(planted.noise(3), rows, positions="generated")


@pytest.mark.slow
def test_half_precision_reports_its_noise_floor(model_folder, ranked):
    verdict = (
        SteerGuard(str(model_folder), dtype="bfloat16")
        .rank([planted.good()], ROWS, **QUICK)
        .verdict
    )
    assert ranked[1].verdict.noise_floor is None
    assert 1e-3 < verdict.noise_floor < 0.2
    assert verdict.effect.low > 1


@pytest.mark.parametrize("entrants", [32, 240, 2048])
def test_racing_finds_the_exhaustive_winner_or_its_tie_at_a_fraction_of_the_cost(entrants):
    found, cost = [], []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        scores = rng.normal(0, 0.84, (entrants, 1)) + rng.normal(0, 1.2, (entrants, 60))
        asked = np.zeros(entrants)

        def score(alive, questions, scores=scores, asked=asked):
            asked[alive] = questions
            return scores[alive, :questions].mean(1)

        pick = max(race(entrants, 60, score), key=lambda index: scores[index].mean())
        best = scores.mean(1).argmax()
        found.append(pick == best or stats.ttest_rel(scores[best], scores[pick]).pvalue > 0.05)
        cost.append(asked.sum() / scores.size)
    assert np.mean(found) >= 0.95 and np.mean(cost) < 0.5
