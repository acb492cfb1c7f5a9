"""A call reads a prompt once, and what it remembers changes no result."""

import random

import numpy as np
import pytest
import torch

from steerguard import SteerGuard, SteeringVector
from steerguard.core.edit import Edit
from steerguard.engine.caching import memory
from steerguard.engine.jobs import packed
from steerguard.engine.jobs.forward import Forward
from steerguard.engine.session import Line
from steerguard.engine.text import Row
from tests import oracle, tiny

PACKED = [name for name in tiny.CONFIGS if name not in tiny.UNPACKED]
VECTOR = SteeringVector("v", {1: tiny.direction(1)})
ANSWER = (7, 8)


@pytest.fixture(autouse=True)
def short_prompts_are_cached(monkeypatch):
    monkeypatch.setattr(packed, "FEWEST_CACHED", 1)


def prompts_of(lots, count):
    """Of few different tokens, so that many begin alike."""
    return [tuple(lots.choices((5, 6, 9), k=lots.randint(1, 15))) for _ in range(count)]


def check_against_stepwise_decoding(model, session, prompts, positions):
    edit = Edit.steering(VECTOR, positions)
    changes = oracle.adding(VECTOR.layers)
    scores = session.score([(edit, Row(prompt, (ANSWER,))) for prompt in prompts])
    expected = [oracle.logprob(model, prompt, ANSWER, changes, positions) for prompt in prompts]
    np.testing.assert_allclose(np.concatenate(scores), expected, atol=2e-3)
    replies = session.generate([Line(edit, prompt) for prompt in prompts], 2)
    expected = [oracle.greedy(model, prompt, 2, changes, positions) for prompt in prompts]
    assert replies == list(map(tuple, expected))


@pytest.mark.parametrize("architecture", PACKED)
def test_remembered_prompts_give_what_stepwise_decoding_does(architecture):
    model = tiny.model(architecture)
    session = SteerGuard((model, tiny.tokenizer()))._session()
    first, second, third = prompts_of(random.Random(0), 3)
    check_against_stepwise_decoding(model, session, [first, second], "decode")
    check_against_stepwise_decoding(model, session, [second + third, first], "decode")


@pytest.mark.parametrize("capacity", [0, 7, 30])
def test_neither_forgetting_nor_an_edit_of_the_prompt_spoils_a_later_request(capacity, monkeypatch):
    monkeypatch.setattr(memory, "MOST_TOKENS", capacity)
    model = tiny.model()
    session = SteerGuard((model, tiny.tokenizer()))._session()
    lots = random.Random(capacity)
    known = prompts_of(lots, 8)
    for positions in ("all", "decode", "decode", "all", "decode", "decode"):
        check_against_stepwise_decoding(model, session, lots.sample(known, 3), positions)


@pytest.mark.parametrize("fewest_cached", [1, 1000])
def test_other_edits_of_the_same_rows_fork_from_remembered_states(fewest_cached, monkeypatch):
    monkeypatch.setattr(packed, "FEWEST_CACHED", fewest_cached)
    model = tiny.model()
    session = SteerGuard((model, tiny.tokenizer()))._session()
    prompts = prompts_of(random.Random(1), 3)

    def check(vector, positions):
        edit = Edit.steering(vector, positions)
        scores = session.score([(edit, Row(prompt, (ANSWER,))) for prompt in prompts])
        changes = oracle.adding(vector.layers)
        expected = [oracle.logprob(model, prompt, ANSWER, changes, positions) for prompt in prompts]
        np.testing.assert_allclose(np.concatenate(scores), expected, atol=2e-3)

    check(VECTOR, "decode")
    check(VECTOR, "all")
    check(SteeringVector("lower", {0: tiny.direction(2)}), "decode")
    plans, run = [], Forward.run
    monkeypatch.setattr(Forward, "run", lambda self, plan: plans.append(plan) or run(self, plan))
    check(VECTOR * -2, "decode")
    check(VECTOR * 3, "all")
    assert {plan.fork.layer for plan in plans} == {1}


def test_a_prompt_is_read_once_in_a_call_and_again_in_the_next(monkeypatch):
    model = tiny.model()
    guard = SteerGuard((model, tiny.tokenizer()))
    session = guard._session()
    prompt = (5, 6, 9) * 10
    cells = [(Edit.steering(VECTOR), Row(prompt, (ANSWER,)))]
    with torch.inference_mode():
        session.score(cells)
    session.runner.refusal_of_gradients()

    widths, run = [], Forward.run
    monkeypatch.setattr(
        Forward,
        "run",
        lambda self, plan: widths.append(plan.inputs["input_ids"].shape[1]) or run(self, plan),
    )
    session.score(cells)
    session.generate([Line(Edit.steering(VECTOR), (*prompt, 5))], 1)
    session.gradient([(Edit.steering(VECTOR), Row((*prompt, 6, 6), (ANSWER,)))], [[1.0]])
    assert max(widths) <= 2 * len(ANSWER)

    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(3)
    check_against_stepwise_decoding(model, guard._session(), [prompt], "decode")
