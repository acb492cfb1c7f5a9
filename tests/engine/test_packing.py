"""Decode steps that read float16 copies of the weights give what the weights themselves give."""

import copy

import pytest
import torch

from steerguard import SteerGuard, SteeringVector
from steerguard.core.edit import Edit
from steerguard.engine.cpu import linear, packing
from steerguard.engine.session import Line
from tests import oracle, tiny

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not linear.is_x86(), reason="for x86 processors"
)
VECTOR = SteeringVector("v", {1: tiny.direction(1)})
PROMPT = tuple(tiny.tokenizer()("what is the answer")["input_ids"])


def published(**changes):
    """Its weights have 16 bits, and its biases are not zero."""
    model = tiny.model(**changes)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_()
    return model.bfloat16().float()


def check_against_plain_decoding(guard, model):
    line = Line(Edit.steering(VECTOR), PROMPT)
    (lesson,) = guard._session().lessons([line], 8)
    (reply,) = lesson.row.answers
    expected = oracle.distributions(model, PROMPT, reply, oracle.adding(VECTOR.layers)).exp()
    tokens, probabilities = lesson.forecast
    assert len(reply) > 1
    assert torch.allclose(probabilities, expected.gather(1, tokens.long()), atol=2e-5)


def copies_of(guard):
    modules = guard._session().runner._prepared.twin.modules()
    return [packing._copies[module].packed for module in modules if module in packing._copies]


@pytest.mark.parametrize("has_bias", [False, True])
def test_weights_of_16_bits_are_copied_and_decode_as_before(has_bias):
    model = published(attention_bias=has_bias)
    guard = SteerGuard((model, tiny.tokenizer()))
    check_against_plain_decoding(guard, model)
    assert {packed is None for packed in copies_of(guard)} == {False}


@pytest.mark.parametrize("uses_onednn", [False, True])
def test_either_library_gives_the_same_products_and_gradients(uses_onednn, monkeypatch):
    monkeypatch.setattr(linear, "uses_onednn", lambda: uses_onednn)
    plain = torch.nn.Linear(40, 24)
    fast = copy.deepcopy(plain)
    assert linear.install(fast)
    states = torch.randn(2, 5, 40, requires_grad=True)
    found = [torch.autograd.grad(layer(states).square().sum(), states) for layer in (plain, fast)]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(fast(states.detach()), plain(states))


@pytest.mark.parametrize(
    ("name", "instructions", "expected"),
    [("AMD EPYC", "AVX512", True), ("AMD EPYC", "AVX2", False), ("Intel Xeon", "AVX512", False)],
)
def test_onednn_is_used_only_where_it_is_the_quicker(name, instructions, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    assert linear.uses_onednn.__wrapped__() == expected


def test_weights_of_32_bits_are_not_rounded():
    model = tiny.model()
    guard = SteerGuard((model, tiny.tokenizer()))
    check_against_plain_decoding(guard, model)
    assert set(copies_of(guard)) == {None}


@pytest.mark.parametrize("change", [torch.neg, torch.flipud, torch.fliplr, lambda w: w * 1.37])
def test_a_weight_that_changes_in_place_is_read_afresh(change):
    model = published()
    guard = SteerGuard((model, tiny.tokenizer()))
    check_against_plain_decoding(guard, model)
    weight = model.model.layers[2].mlp.down_proj.weight
    weight.data.copy_(change(weight.data))
    check_against_plain_decoding(guard, model)
