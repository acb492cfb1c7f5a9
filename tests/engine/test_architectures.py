"""Which short cuts each model gets, and that none of them is wrong on it."""

import logging

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from steerguard import InputError, SteerGuard, SteeringVector, steer
from steerguard.engine import anatomy
from steerguard.engine.local import Prepared
from tests import oracle, planted, tiny

VECTOR = SteeringVector("v", {1: tiny.direction(1)})
PROMPT, ANSWER = "how long was the question that goes on and on", " yes it is"


def stepwise(model, positions="decode"):
    prompt, whole = (tiny.tokenizer()(text)["input_ids"] for text in (PROMPT, PROMPT + ANSWER))
    return oracle.logprob(
        model, prompt, whole[len(prompt) :], oracle.adding(VECTOR.layers), positions
    )


def score(guard, positions="decode"):
    """Among siblings, which a wrong short cut would let it see."""
    siblings = [SteeringVector("sibling", {1: 3 * tiny.direction(seed)}) for seed in range(2, 8)]
    return guard.logprobs([*siblings, VECTOR], [PROMPT], [[" no no no", ANSWER]], positions)[
        -1, 0, 1
    ]


@pytest.mark.parametrize(
    "architecture", ["mpt", "lfm2", "falcon-h1", "qwen3.5", "nemotron-h", "mamba"]
)
@pytest.mark.parametrize("spread", [0.02, 0.05, 0.1])
def test_the_trial_alone_refuses_to_pack_these_in_half_precision(architecture, spread, monkeypatch):
    monkeypatch.setattr(anatomy, "may_pack", lambda config: True)
    guard = SteerGuard(
        (tiny.model(architecture, initializer_range=spread).bfloat16(), tiny.tokenizer())
    )
    assert guard._session().plan.scorer != "packed"
    assert score(guard) == pytest.approx(stepwise(guard.model), abs=0.06)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "gemma4", "gpt-oss", "mixtral"])
def test_the_trial_packs_these_in_half_precision(architecture):
    guard = SteerGuard(
        (tiny.model(architecture, initializer_range=0.05).bfloat16(), tiny.tokenizer())
    )
    assert guard._session().plan.scorer == "packed"
    assert score(guard) == pytest.approx(stepwise(guard.model), abs=0.06)


def test_flash_attention_never_gets_a_packed_mask():
    model = tiny.model()
    expected = stepwise(model)
    model.config._attn_implementation = (
        "flash_attention_2"  # not installed, so one pass under it would raise
    )
    assert score(SteerGuard((model, tiny.tokenizer()))) == pytest.approx(expected, abs=2e-3)
    assert model.config._attn_implementation == "flash_attention_2"


def test_no_block_that_lends_its_keys_is_skipped():
    kinds = ["sliding_attention", "full_attention"] * 4
    model = tiny.model("gemma4", num_hidden_layers=8, layer_types=kinds, num_kv_shared_layers=4)
    guard = SteerGuard((model, tiny.tokenizer()))
    assert guard._session().plan.last_fork == 1  # blocks 2 and 3 lend theirs
    late = SteeringVector("late", {5: tiny.direction(1)})
    prompt = tiny.tokenizer()(PROMPT)["input_ids"]
    expected = oracle.logprob(
        model, prompt, tiny.tokenizer()(" no")["input_ids"][1:], oracle.adding(late.layers)
    )
    assert guard.logprobs([late], [PROMPT], [[" no"]]).item() == pytest.approx(expected, abs=2e-3)


@pytest.mark.slow
def test_gemma_4_is_ranked_and_its_later_blocks_are_steered_from_the_first_token():
    model, last = tiny.model("gemma4"), SteeringVector("last", {3: tiny.direction(1)})
    guard = SteerGuard((model, tiny.tokenizer()))
    assert guard.rank([last], planted.rows(), regret=False, alphas=(0,)).verdict.leader == "last"
    prompt = torch.arange(5, 25, device=model.device)[None]
    with steer(model, last):
        out = model.generate(
            prompt, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
        )
    expected = oracle.distributions(model, range(5, 25), [0], oracle.adding(last.layers))
    torch.testing.assert_close(out.logits[0].log_softmax(-1).cpu(), expected, atol=2e-3, rtol=0)


def test_gemma_3n_is_refused_by_name():
    model = tiny.model("gemma3n")
    with pytest.raises(InputError, match="gemma3n_text models can't be steered"):
        score(SteerGuard((model, tiny.tokenizer())))
    with (
        pytest.raises(InputError, match="gemma3n_text models can't be steered"),
        steer(model, VECTOR),
    ):
        model.generate(torch.arange(5, 9, device=model.device)[None], max_new_tokens=1)


def test_past_a_chunk_of_chunked_attention_a_sequence_goes_whole():
    sizes = {
        "intermediate_size_mlp": 48,
        "num_local_experts": 2,
        "head_dim": 8,
        "attention_chunk_size": 8,
    }
    config = transformers.Llama4TextConfig(
        **tiny.CONFIGS["llama"][1], **sizes, vocab_size=320, initializer_range=0.2
    )
    model = transformers.Llama4ForCausalLM(config).eval()
    guard = SteerGuard((model, tiny.tokenizer()))
    assert guard._session().plan.length_limit == 8
    assert score(guard) == pytest.approx(stepwise(model), abs=2e-3)


def test_the_plan_is_logged_and_recorded(caplog, ranked):
    with caplog.at_level(logging.INFO, "steerguard"):
        score(SteerGuard((tiny.model("qwen3.5"), tiny.tokenizer())))
    assert "scorer branched, decoder cache" in caplog.text
    assert (ranked[1].result.plan.scorer, ranked[1].result.plan.last_fork) == (
        "packed",
        tiny.DEPTH - 1,
    )


def vision_model(kind):
    text = {
        **tiny.CONFIGS["llama"][1],
        "vocab_size": 320,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    if kind == "mistral3":
        # As deep as the text model and larger, so that size alone would pick the wrong blocks.
        vision = {
            "model_type": "pixtral",
            "hidden_size": 64,
            "num_hidden_layers": 4,
            "num_attention_heads": 2,
        }
        vision["intermediate_size"] = 64
        text.update(model_type="mistral", head_dim=8, sliding_window=None)
    else:
        vision = {
            "depth": 1,
            "hidden_size": 16,
            "num_heads": 2,
            "intermediate_size": 16,
            "out_hidden_size": 32,
        }
        text["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": [2, 1, 1],
        }
        text["head_dim"] = 8
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize("kind", ["mistral3", "qwen2_5_vl", "qwen3_vl"])
def test_a_folder_of_a_model_that_also_reads_images_loads_and_is_exact(kind, tmp_path):
    model = vision_model(kind)
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    guard = SteerGuard(tmp_path, device="cpu")
    for positions in ("decode", "all"):
        assert score(guard, positions) == pytest.approx(stepwise(model, positions), abs=2e-3)
    prompt = tiny.tokenizer()(PROMPT)["input_ids"]
    expected = tiny.tokenizer().decode(
        oracle.greedy(model, prompt, 4, oracle.adding(VECTOR.layers)), True
    )
    assert guard.generate([VECTOR], [PROMPT], 4, chat=False) == [[expected]]


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "gpt-oss", "qwen3.5"])
def test_memory_is_linear_in_a_prompts_length(architecture, monkeypatch):
    monkeypatch.setattr(
        Prepared, "budget", lambda self: {"pass_tokens": 128, "cache_tokens": 10**5}
    )
    guard = SteerGuard((tiny.model(architecture), tiny.tokenizer()))

    def largest(tokens):
        with LargestTensor() as seen:
            for positions in ("decode", "all"):
                guard.logprobs([VECTOR], ["7" * tokens], [["77"]], positions)
            guard.generate([VECTOR], ["7" * tokens], 2, chat=False)
        return seen.values

    largest(4)
    assert largest(1020) / largest(255) < 4.5  # a quadratic would give 16
