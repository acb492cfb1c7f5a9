"""Guided replies, their forecasts and their gradient, against sequences under plain hooks."""

import math

import pytest
import torch

from steerguard import SteerGuard
from steerguard.core.edit import BASELINE, Edit
from steerguard.engine.jobs.sampling import PLAUSIBLE
from steerguard.engine.jobs.types import Favour
from steerguard.engine.session import Line, Session
from tests import tiny
from tests.engine.test_gradient import VECTORS, by_autograd, log_distributions

PROMPTS = [tuple(range(5, 15)), (5, 6, 40), (50, 51, 52, 53)]


def session_of(architecture):
    model = tiny.model(architecture)
    return model, SteerGuard((model, tiny.tokenizer()))._session()


@pytest.mark.parametrize("architecture", ["llama", "bloom", "mamba"])
def test_a_guided_reply_and_its_forecast_follow_the_difference_of_two_prompts(architecture):
    model, session = session_of(architecture)
    lines = [Line(BASELINE, prompt, contrast=prompt[1:]) for prompt in PROMPTS]
    for line, lesson in zip(lines, session.lessons(lines, 6, guidance=2.0), strict=True):
        (reply,) = lesson.row.answers
        with torch.no_grad():
            toward, away = (
                log_distributions(model, own, reply, {}, "decode")
                for own in (line.prompt, line.contrast)
            )
        is_absurd = toward < toward.amax(-1, keepdim=True) + math.log(PLAUSIBLE)
        expected = (3 * toward - 2 * away).masked_fill(is_absurd, -math.inf).softmax(-1)
        tokens, probabilities = lesson.forecast
        assert list(reply) == expected.argmax(-1).tolist()
        torch.testing.assert_close(
            probabilities, expected.gather(1, tokens.long()), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("decoder", ["tree", "cache", "generate"])
def test_a_favour_starts_late_spares_what_was_said_and_fades_with_each_use(decoder, monkeypatch):
    model, session = session_of("llama")
    monkeypatch.setattr(Session, "plan", session.plan.model_copy(update={"decoder": decoder}))
    nats = {20: 9.0, 21: 9.0, 22: 4.5, 23: 6.0}
    favour = Favour(tokens=list(nats), nats=list(nats.values()), first_step=2, fading=0.5)
    lines = [Line(BASELINE, prompt) for prompt in PROMPTS]
    # This one leaves the batch first, and another takes its row.
    lines[0] = lines[0]._replace(until=((20,), (21,)))
    for lesson in session.lessons(lines, 8, favour=favour):
        (reply,) = lesson.row.answers
        with torch.no_grad():
            logits = log_distributions(model, lesson.row.prompt, reply, {}, "decode").clone()
        for step in range(2, len(reply)):
            left = 0.5 ** sum(nats.get(token, 0) / 9 for token in reply[:step])
            for token in nats.keys() - reply[:step]:
                logits[step, token] += nats[token] * left
        tokens, probabilities = lesson.forecast
        assert list(reply) == logits.argmax(-1).tolist() and reply[2] in nats
        expected = logits.softmax(-1).gather(1, tokens.long())
        torch.testing.assert_close(probabilities, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "positions"), [("llama", "decode"), ("llama", "all"), ("bloom", "decode")]
)
def test_the_teachers_gradient_is_that_of_the_kl_over_its_likeliest_tokens_and_the_rest(
    architecture, positions
):
    model, session = session_of(architecture)
    lessons = session.lessons([Line(Edit.steering(VECTORS[1]), prompt) for prompt in PROMPTS], 5)
    weights = [1.0, 0.5, 2.0]

    def loss(model, shifts, positions):
        total = 0
        for lesson, weight in zip(lessons, weights, strict=True):
            tokens, p = lesson.forecast
            log_q = log_distributions(
                model, lesson.row.prompt, lesson.row.answers[0], shifts, positions
            )
            rest = log_q.scatter(1, tokens.long(), -math.inf).logsumexp(-1)
            total -= weight * (
                (p * log_q.gather(1, tokens.long())).sum() + ((1 - p.sum(1)) * rest).sum()
            )
        return total

    found = session.teacher_gradient(Edit.steering(VECTORS[0], positions), lessons, weights)
    torch.testing.assert_close(
        found, by_autograd(loss, model, VECTORS[0], positions), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_a_line_ends_one_token_after_a_run_that_it_waits_for(architecture):
    _, session = session_of(architecture)
    whole = session.generate([Line(BASELINE, prompt) for prompt in PROMPTS], 8, 1.0)
    lines = [Line(BASELINE, PROMPTS[0], until=(whole[0][2:4],)), Line(BASELINE, PROMPTS[1])]
    assert session.generate(lines, 8, 1.0) == [whole[0][:5], whole[1]]
