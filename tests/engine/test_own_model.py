"""The user's own model is scored as it is now, and left as it was."""

import gc

import nnsight
import peft
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from steerguard import InputError, SteerGuard, SteeringVector, steer
from tests import oracle, planted, tiny

VECTOR = SteeringVector("v", {1: tiny.direction(1)})
PROMPT = tiny.tokenizer()("what is")["input_ids"]
ANSWER = tiny.tokenizer()(" the answer")["input_ids"][1:]


def score(guard):
    return guard.logprobs([VECTOR], ["what is"], [[" the answer"]]).item()


def stepwise(model):
    return oracle.logprob(model, PROMPT, ANSWER, oracle.adding(VECTOR.layers))


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)


def test_each_change_of_adapter_moves_the_scores_and_the_key():
    plain = tiny.model()
    model = peft.get_peft_model(plain, lora(), "first")
    model.add_adapter("second", lora())
    guard, scores, keys = SteerGuard((model.eval(), tiny.tokenizer())), [], []

    def check():
        scores.append(score(guard))
        keys.append(guard._session().key)
        assert scores[-1] == pytest.approx(stepwise(plain), abs=2e-3)

    check()
    model.set_adapter("second")
    check()
    with model.disable_adapter():
        check()
    assert len({round(value, 2) for value in scores}) == len(set(keys)) == 3


def test_steer_takes_a_model_inside_pefts_wrapper():
    plain = tiny.model()
    model = peft.get_peft_model(plain, lora()).eval()
    with steer(model, VECTOR):
        reply = model.generate(
            input_ids=torch.tensor([PROMPT], device=plain.device), max_new_tokens=4
        )
    assert reply[0, len(PROMPT) :].tolist() == oracle.greedy(
        plain, PROMPT, 4, oracle.adding(VECTOR.layers)
    )


def test_an_adapter_that_adds_tokens_is_refused():
    model = peft.get_peft_model(
        tiny.model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(InputError, match="adds tokens to the prompt"):
        score(SteerGuard((model, tiny.tokenizer())))


def test_a_hook_counts_while_it_is_there_and_no_longer():
    model = tiny.model()
    guard = SteerGuard((model, tiny.tokenizer()))
    before = score(guard), guard._session().key
    with model.model.layers[2].register_forward_hook(lambda module, args, state: state + 1):
        assert score(guard) == pytest.approx(stepwise(model), abs=2e-3) != before[0]
        assert guard._session().key != before[1]
    assert (score(guard), guard._session().key) == before


def test_weights_that_are_trained_or_converted_between_calls_are_followed():
    model = tiny.model()
    guard = SteerGuard((model, tiny.tokenizer()))
    before = score(guard)
    with torch.no_grad():
        model.model.layers[3].mlp.down_proj.weight.mul_(2)
    assert score(guard) == pytest.approx(stepwise(model), abs=2e-3) != before
    model.model.layers[3].mlp.down_proj.weight.data = torch.zeros_like(
        model.model.layers[3].mlp.down_proj.weight
    )
    model.double()
    assert score(guard) == pytest.approx(stepwise(model), abs=2e-3)


def test_a_guard_keeps_no_weights_that_its_model_has_let_go():
    model = tiny.model()
    guard = SteerGuard((model, tiny.tokenizer()))
    score(guard)
    storage = StorageWeakRef(model.lm_head.weight.untyped_storage())
    model.bfloat16()
    gc.collect()
    assert storage.expired()


def test_a_fresh_8_bit_model_is_scored_and_not_spoiled():
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def quantised():
        model = tiny.model()
        for block in model.model.layers:
            dense = block.mlp.up_proj
            block.mlp.up_proj = bitsandbytes.nn.Linear8bitLt(
                *dense.weight.shape[::-1], False, has_fp16_weights=False
            )
            block.mlp.up_proj.load_state_dict(dense.state_dict())
            block.mlp.up_proj.to(model.device)
        assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.int8
        return model

    model, expected = quantised(), stepwise(quantised())
    assert score(SteerGuard((model, tiny.tokenizer()))) == pytest.approx(expected, abs=0.05)
    assert stepwise(model) == expected


@pytest.mark.parametrize("way", ["wrapped", "in place", "forward", "nnsight"])
def test_a_model_that_is_compiled_or_already_traced_is_scored(way):
    model = given = tiny.model()
    expected = stepwise(model)
    if way == "wrapped":
        given = torch.compile(model, backend="eager")
    elif way == "in place":
        model.compile(backend="eager")
    elif way == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    else:
        traced = nnsight.TransformersModel(
            model, task="text-generation", tokenizer=tiny.tokenizer(), device=model.device
        )
        with traced.trace("what is"):
            nnsight.save(traced.model.layers[1].output)
    assert score(SteerGuard((given, tiny.tokenizer()))) == pytest.approx(expected, abs=2e-3)


def test_a_lora_folder_loads_onto_its_base(model_folder, steerable, tmp_path):
    base = type(steerable.model).from_pretrained(model_folder)
    peft.get_peft_model(base, lora()).save_pretrained(tmp_path)
    vector = planted.good()
    expected = oracle.logprob(base.eval(), PROMPT, ANSWER, oracle.adding(vector.layers))
    found, plain = (
        guard.logprobs([vector], ["what is"], [[" the answer"]]).item()
        for guard in (SteerGuard(tmp_path, device="cpu"), steerable)
    )
    assert found == pytest.approx(expected, abs=2e-3) and abs(found - plain) > 0.01
