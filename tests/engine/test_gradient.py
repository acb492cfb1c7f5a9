"""The gradient verb, against autograd through plain hooks on whole sequences."""

import pytest
import torch

from steerguard import SteerGuard, SteeringVector
from steerguard.core.edit import Edit
from steerguard.core.positions import SPANS
from steerguard.engine.local import LocalRunner, Prepared
from steerguard.engine.session import GradientsUnavailable
from steerguard.engine.text import Row
from tests import oracle, tiny

ROWS = [Row(tuple(range(5, 25)), ((30, 31, 32), (33, 34))), Row((5, 6, 40), ((41, 42), (43,)))]
WEIGHTS = [[0.7, -0.7], [0.3, -0.3]]
VECTORS = [
    SteeringVector("two", {0: tiny.direction(1), 2: tiny.direction(2)}),
    SteeringVector("one", {1: tiny.direction(3)}),
]


def log_distributions(model, prompt, answer, shifts, positions):
    first, last = SPANS[positions]
    tokens = torch.tensor([[*prompt, *answer[:-1]]], device=model.device)
    steps = (torch.arange(tokens.shape[1]) - len(prompt) + 1).clamp(min=-1)
    reached = ((first <= steps) & (steps <= last))[:, None]
    changes = {layer: lambda h, v=v: h + (reached * v).to(h) for layer, v in shifts.items()}
    with oracle.hooked(model, changes):
        return model(tokens, use_cache=False).logits[0, len(prompt) - 1 :].log_softmax(-1).cpu()


def margin(model, shifts, positions):
    total = 0
    for row, weights in zip(ROWS, WEIGHTS, strict=True):
        for answer, weight in zip(row.answers, weights, strict=True):
            log_p = log_distributions(model, row.prompt, answer, shifts, positions)
            total += weight * log_p[range(len(answer)), answer].sum()
    return total


def kl(model, shifts, positions):
    total = 0
    for row in ROWS:
        p, q = (
            log_distributions(model, row.prompt, row.answers[0], s, positions) for s in ({}, shifts)
        )
        total += (p.exp() * (p - q)).sum()
    return total


def by_autograd(objective, model, vector, positions):
    shifts = {layer: vector[layer].clone().requires_grad_() for layer in vector.layers}
    return dict(
        zip(
            shifts,
            torch.autograd.grad(objective(model, shifts, positions), list(shifts.values())),
            strict=True,
        )
    )


@pytest.mark.parametrize(
    "architecture", ["llama", "gemma2", "gemma4", "gpt2", "mixtral", "qwen3.5", "bloom"]
)
@pytest.mark.parametrize("positions", ["decode", "all", "generated"])
def test_gradients_of_a_margin_and_of_a_kl_equal_autograd_through_hooks(architecture, positions):
    model = tiny.model(architecture)
    session = SteerGuard((model, tiny.tokenizer()))._session()
    edits = [Edit.steering(vector, positions) for vector in VECTORS]
    of_margin = session.gradient([(edit, row) for edit in edits for row in ROWS], WEIGHTS * 2)
    of_kl = session.kl_gradient(
        [(edit, Row(row.prompt, row.answers[:1])) for edit in edits for row in ROWS], [1] * 4
    )
    for edit, vector in zip(edits, VECTORS, strict=True):
        for found, objective in ((of_margin, margin), (of_kl, kl)):
            torch.testing.assert_close(
                found[edit], by_autograd(objective, model, vector, positions), atol=1e-3, rtol=1e-3
            )


def test_a_gradient_is_the_same_in_many_small_passes_and_requests(guard, monkeypatch):
    monkeypatch.setattr(Prepared, "budget", lambda self: {"pass_tokens": 16, "cache_tokens": 200})
    monkeypatch.setattr(LocalRunner, "request_tokens", 20)
    edit = Edit.steering(VECTORS[0])
    found = guard._session().gradient([(edit, row) for row in ROWS], WEIGHTS)[edit]
    torch.testing.assert_close(
        found, by_autograd(margin, guard.model, VECTORS[0], "decode"), atol=1e-3, rtol=1e-3
    )


@pytest.mark.slow
def test_fisher_samples_have_the_hessian_of_the_kl_as_their_mean_outer_product():
    model = tiny.model(attn_implementation="eager")  # sdpa has no second derivative
    origin = torch.zeros(tiny.WIDTH)
    hessian = torch.autograd.functional.hessian(
        lambda shift: kl(model, {1: shift}, "decode"), origin
    )
    edit = Edit.steering(SteeringVector("origin", {1: origin}))
    session = SteerGuard((model, tiny.tokenizer()))._session()
    samples = session.fisher_samples(
        [(edit, Row(row.prompt, row.answers[:1])) for row in ROWS], 2000, 0
    )[edit][1]
    assert (samples.T @ samples / len(samples) - hessian).norm() < 0.12 * hessian.norm()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_users_gradients_are_never_touched_whatever_their_mode(mode):
    model = tiny.model()
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    edit = Edit.steering(VECTORS[1])
    with mode():
        found = (
            SteerGuard((model, tiny.tokenizer()))
            ._session()
            .gradient([(edit, row) for row in ROWS], WEIGHTS)
        )
    assert [name for name, weight in model.named_parameters() if weight.grad is not None] == [
        "lm_head.weight"
    ]
    assert model.lm_head.weight.grad.eq(1).all()
    assert all(weight.requires_grad for weight in model.parameters())
    torch.testing.assert_close(
        found[edit], by_autograd(margin, model, VECTORS[1], "decode"), atol=1e-3, rtol=1e-3
    )


def test_a_model_that_takes_no_gradients_says_so():
    model = tiny.model()
    model.model.layers[-1].register_forward_hook(lambda module, args, state: state.detach())
    with pytest.raises(GradientsUnavailable, match="does not require grad"):
        SteerGuard((model, tiny.tokenizer()))._session().gradient(
            [(Edit.steering(VECTORS[1]), ROWS[0])], WEIGHTS[:1]
        )
