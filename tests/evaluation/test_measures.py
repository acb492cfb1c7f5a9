"""The margin, its profile, and intervals for shares."""

import numpy as np
import pytest

from steerguard import SteeringVector, load_task, stats
from steerguard.core.edit import Edit
from steerguard.evaluation.checks import keeps
from steerguard.evaluation.keeps import Loss
from steerguard.evaluation.margin import MarginScorer
from steerguard.evaluation.questions import QuestionSet
from steerguard.tasks.embedded import (
    CLOSED_SHARES,
    OPEN_SHARES,
    closed_questions,
    demo_rows,
    open_prompts,
    practice_questions,
)
from steerguard.tasks.labels import Sample
from tests import oracle, planted, tiny


def test_the_margin_is_against_every_rival_at_equal_length_with_the_end_of_the_turn(steerable):
    answers = ["qz", "xwvb xwvb", "w", "the answer is"]
    task = load_task([{"prompt": "what is", "chosen": answers[0], "rejected": answers[1:]}])
    vector = SteeringVector("v", {1: 3 * tiny.direction(3, planted.WIDTH)})
    scorer = MarginScorer(steerable._session(), task, whole_replies=True)
    (found,) = scorer.changes([Edit.steering(vector)], QuestionSet(Sample.of(task.items))).ravel()

    prompt = steerable.tokenizer("<u>what is\n<a>")["input_ids"]
    replies = [
        steerable.tokenizer(f"{answer}</s>", add_special_tokens=False)["input_ids"]
        for answer in answers
    ]
    per_token = [
        (
            oracle.logprob(steerable.model, prompt, reply, oracle.adding(vector.layers))
            - oracle.logprob(steerable.model, prompt, reply, {})
        )
        / len(reply)
        for reply in replies
    ]
    assert found == pytest.approx(
        (per_token[0] - np.mean(per_token[1:])) * np.mean(list(map(len, replies))), abs=2e-3
    )


def test_a_profile_gives_the_worst_template_and_the_share_that_goes_the_wrong_way():
    questions = QuestionSet(
        Sample.of(load_task(planted.rows(8)).items), ("a {prompt}", "b {prompt}")
    ).crossed(None)
    changes = np.where(questions.grid == 0, 3.0, 0.5)
    changes[0, 1] = changes[1, 1] = -7.5
    profile = questions.profile(changes)
    assert (profile.worst, profile.wrong_way, profile.spread) == pytest.approx((-1.5, 2 / 16, 2.25))


@pytest.mark.parametrize("count", [16, 24, 60])
@pytest.mark.parametrize(
    ("before", "after"), [(0, 0.05), (0, 0.3), (0.05, 0.05), (0.3, 0.55), (0.02, 0.97)]
)
@pytest.mark.parametrize(("replies", "are_alike"), [(1, False), (3, False), (3, True), (8, False)])
def test_intervals_for_shares_cover_near_0_and_1(count, before, after, replies, are_alike):
    """Where a question's replies `are_alike`, they say little more than one would."""
    draws = np.random.default_rng(0).random((400, 2, count, replies))
    if are_alike:
        draws[..., 1] = draws[..., 0]
    changes = (1.0 * (draws[:, 1] < after) - (draws[:, 0] < before)).mean(-1)
    effects = [
        stats.mean_effect(row) if replies == 1 else stats.share_effect(row, replies=replies)
        for row in changes
    ]
    assert all(effect.high > effect.low for effect in effects)
    # 93%, less twice the error of 400 draws.
    assert np.mean([effect.low <= after - before <= effect.high for effect in effects]) >= 0.905


def test_each_stage_has_embedded_questions_of_its_own_and_the_demo_repeats_no_reply():
    for kind, shares in ((closed_questions, CLOSED_SHARES), (open_prompts, OPEN_SHARES)):
        keys = [item.key for share in shares for item in kind(share)]
        assert len(keys) == len(set(keys))
    assert len(closed_questions("confirm")) == 200
    judged = closed_questions("select") + closed_questions("confirm")
    assert {item.key for item in practice_questions()}.isdisjoint(item.key for item in judged)
    texts = [text for row in demo_rows() for text in row.values()]
    assert len(texts) == len(set(texts))


def test_dose_heeds_a_vectors_own_window(steerable):
    whole, windowed = steerable.dose(
        [planted.good(), SteeringVector("v", planted.good().layers, window=(0, 2))], 0.005
    )
    assert windowed.window == (0, 2) and windowed.norm > 1.5 * whole.norm


@pytest.mark.parametrize(("lost", "share"), [(12, "9%"), (13, "10.1%"), (14, "11%")])
def test_a_loss_just_past_the_tolerance_does_not_read_as_the_tolerance(lost, share):
    check = keeps._check(Loss("keeps", lost, 129, 1.0), 0.1)
    assert check.detail.startswith(f"{share} of") and check.passed == (lost == 12)
