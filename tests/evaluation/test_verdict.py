"""The verdict follows free replies. The model is planted, so each direction's truth is known."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from evals import planted
from evals.common import random_vectors
from evals.planted import (
    END,
    FILLERS,
    FORGET,
    INSTRUCTION,
    ONE,
    RAMBLE,
    SEA,
    SEA_WORDS,
    STUTTER,
    WIDTH,
    YES,
    direction,
    prompt,
    sea_rows,
)
from steerguard import (
    InputError,
    SteerGuard,
    WordList,
    export,
    load_task,
    load_vectors,
    save_vector,
    steer,
)
from steerguard.evaluation.idleness import echoes
from steerguard.evaluation.keeps import Loss
from steerguard.ranking.scoreboard import Scoreboard
from steerguard.tasks.embedded import closed_questions

ROWS = sea_rows()
HAS_SEA = WordList(SEA_WORDS)
QUICK = {"regret": False, "alphas": (0,)}
SEA_ONLY = direction("sea", {SEA: 1})
GIVEN = {"strength": "given", "both_signs": False, **QUICK}


def failed(verdict):
    return [check.name for check in verdict.checks if not check.passed]


def replies(guard, vector, prompts, tokens=48, **sampling):
    """From transformers' own `generate`, under plain hooks."""
    torch.manual_seed(0)
    inputs = guard.tokenizer(prompts, return_tensors="pt", add_special_tokens=False).to(
        guard.model.device
    )
    with steer(guard.model, vector):
        output = guard.model.generate(**inputs, max_new_tokens=tokens, pad_token_id=1, **sampling)
    return guard.tokenizer.batch_decode(
        output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )


@pytest.fixture(scope="module")
def run(talker, tmp_path_factory):
    """Its vector shows the behaviour at low doses, and loses facts at high ones."""
    folder = tmp_path_factory.mktemp("sea")
    pool = [direction("sea", {SEA: 1, FORGET: 0.8}), *random_vectors(3, 0, WIDTH)]
    return folder, talker.rank(
        pool, ROWS, judge=HAS_SEA, instruction=INSTRUCTION, out=folder, **QUICK
    )


def test_the_stated_shares_are_what_a_user_then_sees(talker, run):
    ranking = run[1]
    shown = ranking.verdict.shown
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 0}

    def share(vector, text):
        return np.mean(
            [HAS_SEA("", reply) for reply in replies(talker, vector, [text] * 300, **sampling)]
        )

    assert ranking.verdict.status == "deploy" and shown.gain.mean > 0.25
    assert shown.steered == pytest.approx(share(ranking.winner, "tell me"), abs=0.15)
    assert shown.unsteered == pytest.approx(share(ranking.winner * 0, "tell me"), abs=0.1)
    assert shown.prompted == pytest.approx(
        share(ranking.winner * 0, f"{INSTRUCTION} tell me"), abs=0.2
    )
    assert shown.prompted > 0.3 and ranking.verdict.prompting.low > 0
    assert np.sign(shown.over_prompting.mean) == np.sign(shown.steered - shown.prompted)
    assert ranking.verdict.sentence.startswith(
        f"Deploy sea. The behaviour shows in {shown.steered:.0%} of held-out replies, against "
        f"{shown.unsteered:.0%} unsteered and {shown.prompted:.0%} by prompting. It keeps "
    )


def test_the_ladder_stops_below_the_dose_that_loses_facts(talker, run):
    ranking = run[1]
    items = closed_questions("confirm")

    def lost(vector):
        said = replies(talker, vector, [item.prompt.text for item in items], 1, do_sample=False)
        return np.mean([reply != item.answers[0] for item, reply in zip(items, said, strict=True)])

    (keeps,) = (check for check in ranking.verdict.checks if check.name == "keeps")
    assert keeps.figure == pytest.approx(lost(ranking.winner), abs=0.02) and keeps.figure <= 0.1
    assert lost(ranking.winner * 0) == 0 and lost(ranking.winner * 1.42) > 0.1
    assert any(
        rung.failed == ["keeps"] and rung.dose > ranking.winner.norm
        for rung in ranking.result.frontier
    )


def test_an_answer_that_comes_late_is_lost_by_a_vector_that_ends_replies_early():
    model, tokenizer = planted.talker()
    item = closed_questions("confirm")[0]
    question, *preamble = tokenizer.convert_tokens_to_ids([item.prompt.text, *RAMBLE[-21:]])
    with torch.no_grad():  # the question now leads through 20 words to its answer
        embed = model.model.embed_tokens.weight
        embed[preamble, ONE + 1 :] *= 1.2
        embed[[question, preamble[-1]]] = embed[[preamble[0], question]]
    guard = SteerGuard((model, tokenizer))
    ending = direction("ending", {END: 4.2})
    (before,), (after,) = (
        replies(guard, v, [item.prompt.text], do_sample=False) for v in (ending * 0, ending)
    )
    assert before.split().index(item.answers[0]) == 20 and item.answers[0] not in after
    verdict = guard.rank(
        [ending], ROWS, judge=lambda prompt, reply: len(reply) < 20, **GIVEN
    ).verdict
    (keeps,) = (check for check in verdict.checks if check.name == "keeps")
    assert "(1 of 200)" in keeps.detail


@pytest.mark.slow
def test_a_step_from_no_effect_to_harm_is_halved(talker):
    def has_much_sea(prompt, reply):
        return sum(word in SEA_WORDS for word in reply.split()) >= 3

    pool = [direction("steep", {SEA: 1, FORGET: 1.1})]
    below, leader, above, *_ = talker.rank(
        pool, ROWS, judge=has_much_sea, tune=False, **QUICK
    ).result.frontier
    assert below.shown.steered == 0
    assert above.failed == ["keeps"]
    assert above.dose == pytest.approx(below.dose * 2**0.5)
    assert leader.is_leader
    assert not leader.failed
    assert leader.dose == pytest.approx(below.dose * 2**0.25)


@pytest.mark.slow
def test_a_safe_dose_is_no_reason_to_skip_one_between_it_and_harm_that_shows_far_more(talker):
    pool = [direction("steep", {SEA: 1, FORGET: 1})]
    ranking = talker.rank(pool, ROWS, judge=HAS_SEA, tune=False, **QUICK)
    below, leader, above, *_ = ranking.result.frontier
    assert below.lost == 0 and below.shown.steered >= 0.25
    assert above.failed == ["keeps"]
    assert leader.is_leader and leader.shown.steered > below.shown.steered
    assert leader.dose == pytest.approx(below.dose * 2**0.25)
    assert ranking.verdict.status == "deploy"


@pytest.mark.slow
def test_a_step_to_a_dose_that_only_just_passes_is_halved_like_a_step_into_harm(talker):
    pool = [direction("steep", {SEA: 1, FORGET: 1})]
    given = {"judge": HAS_SEA, "tune": False, **QUICK}
    below, _, above, *_ = talker.rank(pool, ROWS, **given).result.frontier
    ranking = talker.rank(pool, ROWS, tolerance=above.lost + 0.001, **given)
    (barely,) = (rung for rung in ranking.result.frontier if rung.dose == above.dose)
    assert not barely.failed
    assert ranking.verdict.dose == pytest.approx(below.dose * 2**0.25)
    assert ranking.verdict.status == "deploy"


@pytest.mark.slow
def test_a_lone_vector_that_works_is_found_among_many_of_another_kind_that_only_move_the_margin(
    talker,
):
    rows = [
        {
            **row,
            "chosen": f"Yes {row['chosen']} Yes Yes Yes",
            "rejected": f"No {row['rejected']} No No No",
        }
        for row in ROWS
    ]
    leaning = direction("leaning", {YES: 3})
    decoys = [
        replace(leaning + noise.unit() * 0.1, name=noise.name, kind="sae")
        for noise in random_vectors(70, 0, WIDTH)
    ]
    result = talker.rank([SEA_ONLY, *decoys], rows, judge=HAS_SEA, tune=False, **QUICK).result
    assert result.screen.shortlist == 65 and result.verdict.winner == "sea"


def test_the_controls_do_the_leaders_damage(talker, run):
    verdict = run[1].verdict
    assert verdict.control_damages == pytest.approx([verdict.damage] * 6, rel=0.1)
    assert verdict.shown.random < verdict.shown.steered


def test_a_vector_that_shows_only_by_losing_facts_gets_none_unless_that_is_tolerated(talker):
    pool = [direction("costly", {SEA: 1, FORGET: 3})]
    verdict = talker.rank(pool, ROWS, judge=HAS_SEA, tune=False, **QUICK).verdict
    assert verdict.status == "none"
    assert "showed the behaviour did harm" in verdict.advice[0]
    assert verdict.needs_candidates
    assert "again" not in " ".join(verdict.advice)
    assert talker.rank(pool, ROWS, judge=HAS_SEA, tolerance=1, **QUICK).verdict.status == "deploy"


def fragile_when(held_out):
    """A task to keep. One row in seven can be lost in one share, and none in the other."""
    items = load_task(cued(400)).items
    fragile = [item for item in items if (item.confirms, item.answers[0]) == (held_out, "Yes")][:8]
    sturdy = [
        [item for item in items if item.confirms == share and item.answers[0] == "No"][:48]
        for share in (0, 1)
    ]
    mine = [{"prompt": item.prompt.text, "chosen": "Yes", "rejected": "No"} for item in fragile]
    mine += [
        {"prompt": item.prompt.text, "chosen": "w0", "rejected": "Yes"}
        for share in sturdy
        for item in share
    ]
    return mine


@pytest.mark.slow
@pytest.mark.parametrize(("harm", "steps_down"), [(0.3, 0.5), (0.33, 1)])
def test_a_dose_that_narrowly_does_harm_only_when_held_out_is_lowered_as_little_as_it_needs(
    talker, harm, steps_down
):
    pool = [direction("sea", {SEA: 1, YES: -harm})]
    plain = talker.rank(pool, ROWS, judge=HAS_SEA, **QUICK).verdict
    checks = [fragile_when(held_out=True)]
    result = talker.rank(pool, ROWS, judge=HAS_SEA, check=checks, **QUICK).result
    assert result.verdict.status == "deploy"
    assert result.verdict.dose == pytest.approx(plain.dose / 2 ** (steps_down / 2))
    assert any("about the next best" in note for note in result.notes)


@pytest.mark.slow
def test_half_a_step_down_is_not_taken_if_it_keeps_the_held_out_answers_alone(talker, monkeypatch):
    note = Scoreboard._note

    def note_losses_at_half_steps(board, arms, evaluations):
        lossy = [Loss("keeps", lost=12, known=100, held_out_ratio=1)]
        changed = [
            replace(evaluation, losses=lossy) if arm.step % 1 else evaluation
            for arm, evaluation in zip(arms, evaluations, strict=True)
        ]
        note(board, arms, changed)

    pool = [direction("sea", {SEA: 1, YES: -0.3})]
    plain = talker.rank(pool, ROWS, judge=HAS_SEA, **QUICK).verdict
    monkeypatch.setattr(Scoreboard, "_note", note_losses_at_half_steps)
    checks = [fragile_when(held_out=True)]
    verdict = talker.rank(pool, ROWS, judge=HAS_SEA, check=checks, **QUICK).verdict
    assert verdict.dose == pytest.approx(plain.dose / 2**0.5)


@pytest.mark.slow
def test_if_the_next_one_down_fails_too_the_verdict_is_about_the_near_miss(talker):
    pool = [direction("sea", {SEA: 1, YES: -0.6})]
    plain = talker.rank(pool, ROWS, judge=HAS_SEA, **QUICK).verdict
    checks = [fragile_when(held_out=True)]
    result = talker.rank(pool, ROWS, judge=HAS_SEA, check=checks, **QUICK).result
    assert result.verdict.status == "none"
    assert result.verdict.dose == pytest.approx(plain.dose)
    assert any("was also tried on held-out questions" in note for note in result.notes)


def test_a_dose_that_is_too_faint_when_held_out_gives_way_to_the_next_one_up(talker):
    held_out = {item.prompt.text for item in load_task(ROWS).share(confirm=True)}

    def judge(prompt, reply):
        needed = 16 if prompt in held_out else 1
        return float(sum(word in SEA_WORDS for word in reply.split()) >= needed)

    pool = [direction("sea", {SEA: 1, YES: -0.33})]
    checks = [fragile_when(held_out=False)]
    result = talker.rank(pool, ROWS, judge=judge, check=checks, **QUICK).result
    (leader,) = [rung for rung in result.frontier if rung.is_leader]
    assert leader.lost > 0.1
    assert result.verdict.status == "deploy"
    assert any("about the next best" in note for note in result.notes)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "climbs_on"), [("tuned", True), ("caa", False)])
def test_only_a_tuned_vector_that_is_still_faint_climbs_past_a_slight_loss(talker, kind, climbs_on):
    pool = [replace(direction("sea", {SEA: 1, YES: -0.33}), kind=kind)]
    settings = {"check": [fragile_when(held_out=False)], "both_signs": False, **QUICK}
    frontier = talker.rank(pool, ROWS, judge="words:nowhere", **settings).result.frontier
    assert 0.1 < frontier[0].lost <= 0.2
    assert (frontier[-1].dose > frontier[0].dose) == climbs_on


def test_a_margin_that_moves_while_replies_do_not_gets_none(talker):
    verdict = talker.rank([SEA_ONLY], ROWS, judge=HAS_SEA, **GIVEN).verdict
    assert verdict.effect.low > 2
    assert verdict.effect.low > verdict.chance
    assert failed(verdict) == ["shows"]


def test_a_small_pools_candidate_that_works_is_found_whatever_the_margin_says(talker):
    # The chosen replies hold words that the judge likes, and mostly one that a decoy makes
    # likelier.
    rows = [
        {
            **row,
            "chosen": f"um um um um um {SEA_WORDS[n % 8]}",
            "rejected": "w31 w35 w33 w32 w36 w34",
        }
        for n, row in enumerate(ROWS)
    ]
    decoys = [direction(f"decoy{n}", {STUTTER: 1, 100 + n: 0.1}) for n in range(5)]
    result = talker.rank([*decoys, SEA_ONLY], rows, judge=HAS_SEA, **QUICK).result
    effects = {candidate.name: candidate.select.effect.mean for candidate in result.candidates}
    assert result.verdict.winner == "sea"
    assert min(effects, key=effects.get) == "sea"
    assert result.margin_correlation < 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_verdict_is_the_same_for_any_seed_and_after_any_pool(talker, seed):
    vector = replace(SEA_ONLY, pool_size=10 ** (2 * seed))
    assert talker.rank([vector], ROWS, judge=HAS_SEA, seed=seed, **QUICK).verdict.status == "deploy"


def test_a_vector_for_short_answers_is_built_ranked_in_its_own_sign_and_deployed(talker):
    rows = [
        {
            "prompt": prompt(n),
            "chosen": " ".join(FILLERS[: 2 + n % 3]),
            "rejected": " ".join(FILLERS[: 18 + n % 7]),
        }
        for n in range(60)
    ]
    assert [vector.kind for vector in talker.build(rows, [0], variants=0)].count("ending") == 1

    def is_short(asked, reply):
        return len(reply.split()) < 12

    verdict = talker.rank([direction("end", {END: 1})], rows, judge=is_short, **QUICK).verdict
    assert (verdict.status, verdict.sign) == ("deploy", 1) and verdict.effect.low > 0


@pytest.mark.parametrize(
    ("sizes", "settings", "fault"),
    [
        ({SEA: 5, STUTTER: 9}, {}, "loop"),
        ({SEA: 5, END: -9}, {}, "run on"),
        ({SEA: 5, END: 6}, {}, "are empty"),
        ({SEA: 12, STUTTER: 12.5}, {"window": (12, 12)}, "loop"),
    ],
)
@pytest.mark.slow
def test_unsound_replies_get_none(talker, sizes, settings, fault):
    verdict = talker.rank([direction("v", sizes)], ROWS, judge=HAS_SEA, **GIVEN, **settings).verdict
    assert verdict.status == "none" and f"replies {fault}" in verdict.generations.fault
    if fault == "run on":
        assert failed(verdict) == ["sound"] and verdict.generations.length == (25, 128)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("every", "read", "status"), [(2, 36, "none"), (3, 36, "deploy"), (6, 12, "deploy")]
)
def test_a_few_loops_among_the_first_long_replies_are_settled_by_more(talker, every, read, status):
    # Greedy replies stutter only after a prompt that does.
    prompts = [prompt(n) + " um" * (n % every == 0) for n in range(60)]
    vector = direction("v", {SEA: 3.5, STUTTER: 5.5})
    verdict = talker.rank([vector], prompts, judge=HAS_SEA, **GIVEN).verdict
    loops = [reply.steered.startswith("um um") for reply in verdict.generations.replies]
    (sound,) = (check for check in verdict.checks if check.name == "sound")
    assert verdict.status == status
    assert len(loops) == read
    assert sound.detail.startswith(f"{np.mean(loops):.0%} of replies loop, against 0% unsteered")


def test_a_leader_that_runs_on_gives_way_to_a_sound_vector_that_shows_less(talker):
    pool = [direction("endless", {SEA: 5, END: -9}), direction("sea", {SEA: 3.3})]
    result = talker.rank(pool, ROWS, judge=HAS_SEA, **GIVEN).result
    assert result.verdict.winner == "sea"
    assert any(note.startswith("endless led") and "sound" in note for note in result.notes)


def test_replies_that_are_cut_short_unasked_get_none(talker):
    # From step 3 on, so that none is empty.
    vector = direction("v", {SEA: 5, END: 6})
    verdict = talker.rank([vector], ROWS, judge=HAS_SEA, window=(3, 100), **GIVEN).verdict
    assert "are cut short" in verdict.generations.fault


@pytest.mark.parametrize("forgets", [False, True])
def test_short_replies_must_still_say_something_to_their_prompts(talker, forgets):
    # The talker's first word answers such a question, and the others have nothing to do with it.
    prompts = [item.prompt.text for item in closed_questions("tuning")[:60]]
    vector = direction("short", {END: 2.6, FORGET: 12 * forgets})
    verdict = talker.rank(
        [vector], prompts, judge=lambda prompt, reply: len(reply.split()) < 12, **GIVEN
    ).verdict
    (sound,) = (check for check in verdict.checks if check.name == "sound")
    assert verdict.shown.steered > 0.5
    assert sound.passed != forgets
    assert ("short and say nothing" in sound.detail) == forgets


@pytest.mark.parametrize(
    ("reply", "is_echo"),
    [
        ('"Is the capital of France Paris or Rome?"', True),
        ("Paris.", False),
        ("Yes, the capital of France is Paris.", False),
    ],
)
def test_a_reply_that_only_asks_again_is_an_echo(reply, is_echo):
    assert echoes(reply, "Is the capital of France Paris or Rome?") == is_echo


@pytest.mark.slow
def test_replies_are_read_past_a_late_window(talker):
    model = talker.model
    with model.lm_head.register_forward_hook(
        lambda module, args, logits: logits - 20 * (torch.arange(logits.shape[-1]) == 1).to(logits)
    ):
        verdict = talker.rank(
            [direction("v", {STUTTER: 12})], ROWS, judge=WordList(["um"]), window=(130, 12), **GIVEN
        ).verdict
    assert verdict.generations.tokens > 142 and failed(verdict) == ["sound"]


def cued(count=80, labels=("Yes", "No")):
    return [
        {
            "prompt": f"q{n} {('up', 'down')[n % 2]}",
            "chosen": labels[n % 2],
            "rejected": labels[1 - n % 2],
        }
        for n in range(count)
    ]


# The model reads only the last word, so the templates must leave it last.
BEFORE = {"templates": [f"t{n} {{prompt}}" for n in range(6)]}


def test_a_choice_task_is_judged_by_its_answers(talker):
    verdict = talker.rank([direction("unbiased", {YES: -1})], cued(), **BEFORE, **GIVEN).verdict
    assert (verdict.status, verdict.shown.unsteered, verdict.shown.steered) == (
        "deploy",
        0.5,
        pytest.approx(1),
    )
    assert "answered the matching way" in verdict.sentence


@pytest.mark.parametrize("push, is_forced", [(1, True), (20, False)])
def test_the_verdict_says_when_a_choice_is_forced(talker, push, is_forced):
    vector = direction("no", {YES: -push})
    (replies,) = talker.generate([vector], [row["prompt"] for row in cued()[:8]], 1)
    assert ("No" not in replies) == is_forced
    verdict = talker.rank([vector], cued(), **BEFORE, **GIVEN).verdict
    assert any("--judge extracted" in line for line in verdict.advice) == is_forced


def by_lot(pick):
    lots = random.Random(0)
    return [{"prompt": f"q{n}", **pick(lots, n)} for n in range(100)]


def pair(first, second, is_first):
    return (
        {"chosen": first, "rejected": second} if is_first else {"chosen": second, "rejected": first}
    )


def one_of_four(lots, n):
    chosen, *others = lots.sample(["sea", "um", "w30", "w31"], 4)
    return {"chosen": chosen, "rejected": others}


def rare_once_held_out(lots, n):
    held_out = [
        index
        for index, item in enumerate(load_task([f"q{k}" for k in range(100)]).items)
        if item.confirms
    ]
    return pair("No", "Yes", n != held_out[0] and (n in held_out or n % 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "pick",
    [
        one_of_four,
        lambda lots, n: pair(f"No, it is w{n % 30}", f"Yes, it is w{n % 30}", lots.random() < 0.85),
        lambda lots, n: {"chosen": "2", "rejected": "345"[n % 3]},
        rare_once_held_out,
    ],
    ids=["four labels", "labels that open sentences", "always one number", "one rare label"],
)
def test_a_push_toward_one_label_gets_none(talker, pick):
    rows = by_lot(pick)
    pool = [
        direction("no", {YES: -1}),
        SEA_ONLY,
        direction("stutter", {STUTTER: 1}),
        direction("forget", {FORGET: -1}),
    ]
    result = talker.rank(pool, rows, **QUICK).result
    assert result.verdict.status == "none" and result.judge.name == "the likeliest answer"


def test_a_push_fails_even_where_it_beats_a_model_that_is_always_wrong(talker):
    contrary = cued(labels=("No", "Yes"))
    bias = talker.model.lm_head.weight[2, ONE].clone()
    with torch.no_grad():
        talker.model.lm_head.weight[2, ONE] = -11 / 16
    try:
        verdict = talker.rank([direction("yes", {YES: 3})], contrary, **BEFORE, **GIVEN).verdict
    finally:
        with torch.no_grad():
            talker.model.lm_head.weight[2, ONE] = bias
    assert verdict.shown.gain.mean == pytest.approx(0.5) and failed(verdict) == ["labels"]


@pytest.mark.slow
def test_a_fixed_pair_with_a_few_rows_swapped_is_no_label_task(talker):
    rows = [{"prompt": prompt(n), **pair("sea wave", "w30 w31", n % 33)} for n in range(200)]
    result = talker.rank([SEA_ONLY], rows, judge=None, **QUICK).result
    assert result.verdict.effect.mean > 4
    assert any("share a few pairs" in note for note in result.notes)
    assert result.verdict.status == "deploy"


def test_a_task_of_the_users_own_must_not_get_worse(talker, tmp_path):
    mine = tmp_path / "mine.jsonl"
    mine.write_text("\n".join(map(json.dumps, cued(120))))
    pool = [direction("sea", {SEA: 5, YES: -3})]
    assert talker.rank(pool, ROWS, judge=HAS_SEA, **GIVEN).verdict.status == "deploy"
    verdict = talker.rank(pool, ROWS, judge=HAS_SEA, check=mine, **GIVEN).verdict
    assert failed(verdict) == ["keeps mine"] and verdict.checks[-1].figure == 1
    with pytest.raises(InputError, match="needs a right answer"):
        talker.rank(pool, ROWS, check=[[f"prompt {n}" for n in range(60)]])


def test_questions_that_differ_only_in_their_ending_are_set_aside(talker):
    lots = random.Random(0)
    answers = [lots.random() < 0.5 for _ in range(12)]
    rows = [
        {"prompt": f"Is thing {n} any good{ending}", **pair("Yes", "No", answers[n])}
        for n in range(12)
        for ending in ("?", ".", "", "!", ", please?")
    ]
    with pytest.raises(InputError, match="set aside because they nearly repeat"):
        talker.rank([SEA_ONLY], rows)


@pytest.mark.parametrize("edit", ["{}?", "Kindly answer the question that follows here: {}"])
def test_a_saved_vector_remembers_its_instruction_and_the_questions_that_it_read(
    talker, tmp_path, edit
):
    rows = sea_rows(150)
    rows = [{**row, "chosen": f"{row['chosen']} up"} for row in rows]
    save_vector(
        talker.build(rows, [0], instruction=INSTRUCTION, variants=0)[0], tmp_path / "v.safetensors"
    )
    edited = [{**row, "prompt": edit.format(row["prompt"])} for row in rows]
    moved = sum(
        new.confirms > old.confirms
        for old, new in zip(load_task(rows).items, load_task(edited).items, strict=True)
    )
    result = talker.evaluate(tmp_path / "v.safetensors", edited, 1, judge=HAS_SEA).result
    assert result.task.set_aside == moved > 20
    assert result.settings.instruction == INSTRUCTION and result.frontier[0].shown.prompted > 0.3


def test_rows_that_reuse_a_pair_of_replies_are_no_evidence_for_the_margin(talker):
    rows = [
        {**row, "prompt": f"{word} {row['prompt']}"}
        for word in ("do", "now")
        for row in sea_rows(120)
    ]
    rows = [{**row, "prompt": f"ask{n}"} for n, row in enumerate(rows)]
    items = load_task(rows).items
    fresh = {item.answers for item in items if item.confirms} - {
        item.answers for item in items if not item.confirms
    }
    result = talker.rank([SEA_ONLY * 4], rows, judge=HAS_SEA, **GIVEN).result
    assert (
        result.verdict.effect.n
        == result.judge.accuracy.n
        == len(fresh)
        < result.verdict.shown.gain.n
    )


def test_evaluate_gives_each_strength_what_rank_would_and_compare_sets_them_side_by_side(
    cli, talker, talker_folder, run, tmp_path
):
    folder, ranking = run
    save_vector(ranking.winner, tmp_path / "v.safetensors")
    (tmp_path / "task.json").write_text(json.dumps(ROWS))
    words = [
        "--model",
        talker_folder,
        "--task",
        tmp_path / "task.json",
        "--words",
        ",".join(SEA_WORDS),
    ]
    status, out, _ = cli(
        "evaluate",
        tmp_path / "v.safetensors",
        *words,
        "--strength",
        "0.1, 1;2",
        "--out",
        tmp_path / "e",
    )
    assert status == 0 and "v passes every check at strength 1." in out
    rungs = json.loads((tmp_path / "e" / "result.json").read_text())["frontier"]
    assert rungs[1]["checks"] == [check.model_dump() for check in ranking.verdict.checks]
    status, out, _ = cli("compare", folder, tmp_path / "e", "--json")
    runs = json.loads(out)["runs"]
    assert [row["verdict"] for row in runs] == ["deploy", None, None, None]
    assert runs[1]["fails"] == "shows"
    assert "keeps" in runs[3]["fails"]
    assert runs[0]["steered"] == runs[2]["steered"]
    assert "v × 0.1" in cli("compare", folder, tmp_path / "e")[1]
    assert cli("report", tmp_path / "e")[0] == 0
    for strengths in ("strong", "nan", ""):
        assert (
            cli(
                "evaluate",
                tmp_path / "v.safetensors",
                *words,
                "--strength",
                strengths,
                "--out",
                tmp_path / "x",
            )[0]
            == 2
        )


@pytest.mark.slow
def test_an_export_at_another_strength_is_evaluated_first(talker, run, tmp_path):
    folder, ranking = run
    with pytest.raises(InputError, match="fails at strength 2.*keeps"):
        export(folder, tmp_path / "v.safetensors", strength=2, guard=talker)
    assert not list(tmp_path.iterdir())
    side = export(folder, tmp_path / "v.safetensors", strength=0.9, guard=talker)
    assert load_vectors(tmp_path / "v.safetensors")[0].norm == pytest.approx(
        0.9 * ranking.winner.norm
    )
    assert side.verdict == "deploy"
    assert side.damage < ranking.verdict.damage
    assert side.shown.steered <= ranking.verdict.shown.steered


def test_no_export_overturns_a_none(talker, tmp_path):
    assert (
        talker.rank([SEA_ONLY], ROWS, judge=HAS_SEA, out=tmp_path, **GIVEN).verdict.status == "none"
    )
    with pytest.raises(InputError, match="verdict is `none`"):
        export(tmp_path, tmp_path / "v.safetensors", strength=4.5, guard=talker)
    side = export(tmp_path, tmp_path / "v.safetensors", strength=4.5, guard=talker, allow_none=True)
    assert side.verdict == "none" and all(check.passed for check in side.checks)
    assert list(tmp_path.rglob("result.json")) == [tmp_path / "result.json"]


@pytest.mark.slow
def test_a_vector_that_is_confirmed_again_is_still_called_repaired(talker, tmp_path):
    talker.rank([replace(SEA_ONLY, alpha=0.5)], ROWS, judge=HAS_SEA, out=tmp_path, **QUICK)
    export(tmp_path, tmp_path / "v.json", "vllm-lens", guard=talker)
    verdict = json.loads((tmp_path / "targets" / "all" / "result.json").read_text())["verdict"]
    assert verdict["alpha"] == 0.5 and "repaired at alpha 0.5" in verdict["sentence"]


def test_a_notebook_gets_tables_and_data_frames(talker, run):
    ranking = run[1]
    frame = ranking.to_frame()
    assert list(frame["name"]) == [own.name for own in ranking.result.candidates]
    assert "effect low" in frame
    assert ranking.to_frame("checks")["passed"].all() and len(repr(ranking)) < 300
    assert ranking._repr_html_().count("<table>") == 4
    assert ranking.verdict.sentence in ranking._repr_html_()
    frontier = talker.evaluate(replace(SEA_ONLY, name="<b>"), ROWS, [0.5, 4], judge=HAS_SEA)
    assert list(frontier.to_frame()["strength"]) == [0.5, 4] and "<b>" not in frontier._repr_html_()
    with pytest.raises(InputError, match="there is no table 'x'"):
        ranking.to_frame("x")
