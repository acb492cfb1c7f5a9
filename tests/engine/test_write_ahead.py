"""Replies of several manners, written in one batch, are those that each would be alone."""

import pytest

from steerguard import SteerGuard, SteeringVector
from steerguard.core.edit import Edit
from steerguard.engine.jobs.forward import Forward
from steerguard.engine.requests import Line, Manner
from steerguard.storage.store import Store
from tests import tiny

EDIT = Edit.steering(SteeringVector("v", {1: tiny.direction(1)}))
MANNERS = (Manner(9, 0.0), Manner(4, 0.7), Manner(6, 2.0))
PROMPTS = ((5, 6, 9), (5, 6, 7, 8, 9))


@pytest.fixture
def passes(monkeypatch):
    plans, run = [], Forward.run
    monkeypatch.setattr(Forward, "run", lambda self, plan: plans.append(plan) or run(self, plan))
    return plans


@pytest.mark.parametrize("architecture", ["llama", "gemma3", *tiny.UNPACKED])
def test_generate_finds_the_same_replies_without_running_the_model(architecture, passes):
    alone = SteerGuard((tiny.model(architecture), tiny.tokenizer()))._session()
    lines = [Line(EDIT, prompt) for prompt in PROMPTS]
    expected = [alone.generate(lines, *manner) for manner in MANNERS]
    assert len(set(map(tuple, expected))) == len(MANNERS)

    session = alone.saving_to(Store())
    session.write_ahead([line._replace(manner=manner) for manner in MANNERS for line in lines])
    passes.clear()
    assert [session.generate(lines, *manner) for manner in MANNERS] == expected
    assert not passes


def test_short_prompts_are_not_padded_to_a_far_longer_one(passes):
    session = SteerGuard((tiny.model(), tiny.tokenizer()))._session().saving_to(Store())
    assert session.plan.decoder == "tree"
    passes.clear()
    session.write_ahead(
        [Line(EDIT, (5,), manner=MANNERS[0]), Line(EDIT, (5,) * 40, manner=MANNERS[1])]
    )
    assert not passes
