"""A vector as a LoRA adapter: in peft, on a real llama-server, and behind OpenAI's completions."""

import contextlib
import copy
import http.server
import json
import threading

import peft
import pytest
import torch
import transformers

from evals import llama
from steerguard import (
    InputError,
    SteerGuard,
    SteeringVector,
    export,
    load_vectors,
    save_vector,
    steer,
)
from steerguard.serving.targets import TARGETS
from tests import planted, tiny
from tests.serving.test_llama_cpp import PLAIN, needs_server, smol  # noqa: F401

TEXT = "A quiet morning is a good time to mend a fence, or to write a long letter to an old friend."


def kl(wanted, found):
    return float(
        (wanted.softmax(-1) * (wanted.log_softmax(-1) - found.log_softmax(-1))).sum(-1).mean()
    )


def assert_peft_steers(guard, folder, vector, most):
    chat = [{"role": "user", "content": "Any thoughts?"}, {"role": "assistant", "content": TEXT}]
    tokens = guard.tokenizer.apply_chat_template(chat, return_tensors="pt").to(guard.model.device)
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(guard.model), folder)
    with torch.no_grad():
        plain = guard.model(**tokens).logits[0, 1:]
        with steer(guard.model, vector, "all"):
            wanted = guard.model(**tokens).logits[0, 1:]
        assert kl(wanted, adapted(**tokens).logits[0, 1:]) < most * kl(wanted, plain)


@pytest.fixture(scope="module")
def spread(real, tmp_path_factory):
    """A file with a vector at every layer that tuning uses; its adapter's folder and side file."""
    folder = tmp_path_factory.mktemp("spread")
    layers = {layer: 0.12 * (1 + layer / 8) * tiny.direction(layer, 576) for layer in range(1, 29)}
    save_vector(
        SteeringVector("spread", layers, "all", model=real.shape.name), folder / "v.safetensors"
    )
    return folder, export(folder / "v.safetensors", folder / "adapter", "lora", guard=real)


@pytest.mark.slow
@pytest.mark.minutes
@pytest.mark.real
@needs_server
def test_an_adapter_of_many_layers_loads_in_peft_and_is_served_by_llama_cpp(real, spread, smol):  # noqa: F811
    folder, side = spread
    (vector,) = load_vectors(folder / "v.safetensors")
    assert side.verdict == "unconfirmed"
    assert side.checks[0].figure < 0.05
    assert "prompts of 1," in side.checks[0].detail
    assert_peft_steers(real, folder / "adapter", vector, most=0.05)
    command = next(line for line in side.serve.splitlines() if line.startswith("llama-server"))
    with llama.serving(command, smol, *llama.EXACT) as url:
        found = real.verify(folder / "adapter", url)
    assert found.status == "steered as measured"
    assert found.largest_gap < 0.01
    assert "gets none" in found.reason
    with llama.serving(
        export(folder / "v.safetensors", folder / "v.gguf", guard=real).serve, smol, *llama.EXACT
    ) as url:
        found = real.verify(folder / "v.gguf", url)
    assert found.status == "steered as measured" and found.largest_gap < 0.002


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its last projections have inputs enough to make a constant of."""
    folder = tmp_path_factory.mktemp("wide")
    tiny.model(intermediate_size=512).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    guard = SteerGuard(folder, dtype="float32")
    save_vector(
        SteeringVector("v", {1: tiny.direction(0), 2: tiny.direction(1)}, "all"),
        folder / "v.safetensors",
    )
    export(folder / "v.safetensors", folder / "adapter", "lora", guard=guard)
    return guard, folder


@needs_server
def test_the_printed_command_serves_an_adapter_and_verify_tells_it_from_none(cli, wide, tmp_path):
    guard, folder = wide
    model = llama.convert(guard.model, guard.tokenizer, tmp_path / "model.gguf")
    serve = json.loads((folder / "adapter" / "vector.safetensors.steerguard.json").read_text())[
        "serve"
    ]
    command = next(line for line in serve.splitlines() if line.startswith("llama-server"))
    for own, expected in ((command, (0, "steered as measured")), (PLAIN, (1, "not steered"))):
        with llama.serving(own, model, *llama.EXACT) as url:
            status, out, err = cli(
                "verify", folder / "adapter", "--url", url, "--dtype", "float32", "--json"
            )
        assert out and (status, json.loads(out)["status"]) == expected, err


@pytest.mark.slow
def test_a_winners_adapter_is_confirmed_itself_and_one_that_fails_is_refused(tmp_path, monkeypatch):
    # This model's weights are random, and four in five of its replies loop even unsteered.
    monkeypatch.setattr("steerguard.evaluation.soundness.ALLOWANCE", 0.25)
    steerable = SteerGuard(
        (planted.steerable(slope=planted.VISIBLE, intermediate_size=1024), tiny.tokenizer())
    )
    steerable.rank(
        [planted.good()], planted.rows(), target="lora", out=tmp_path, regret=False, alphas=(0,)
    )
    side = export(tmp_path, tmp_path / "adapter", guard=steerable)
    assert side.verdict == "deploy"
    assert side.shown.gain.low > 0.05
    assert side.checks[-1].name == "adapter"
    monkeypatch.setattr(
        "steerguard.engine.adapters._reader", lambda passes: torch.zeros(passes[0].shape[1])
    )
    with pytest.raises(
        InputError, match='the adapter fails the check "shows".*the check "adapter"'
    ):
        export(tmp_path, tmp_path / "idle", guard=steerable)
    assert not (tmp_path / "idle").exists()


def other(kind, **settings):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "vocab_size": len(tiny.tokenizer()),
    }
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    return SteerGuard(
        (transformers.AutoModelForCausalLM.from_config(config).eval(), tiny.tokenizer())
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gemma2", {"head_dim": 8}), ("mixtral", {"num_local_experts": 4})],
)
def test_an_architecture_that_allows_no_adapter_is_named(kind, settings):
    guard = other(kind, intermediate_size=64, num_key_value_heads=4, **settings)
    with pytest.raises(InputError, match=f"no LoRA adapter can add a vector in a {kind} model"):
        guard.adapter(SteeringVector("v", {1: tiny.direction(0)}))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"n_inner": 512}),
        ("granite", {"intermediate_size": 512, "residual_multiplier": 0.25}),
    ],
)
def test_other_projections_and_scaled_residuals_get_a_true_adapter(tmp_path, kind, settings):
    guard = other(kind, **settings)
    vector = SteeringVector("v", {1: 0.02 * tiny.direction(0)})
    save_vector(vector, tmp_path / "v.safetensors")
    side = export(tmp_path / "v.safetensors", tmp_path / "adapter", "lora", guard=guard)
    assert ("ollama" in side.serve) == (kind == "granite")
    assert_peft_steers(guard, tmp_path / "adapter", vector, most=0.2)


def test_hotwire_is_refused_where_it_would_steer_nothing():
    with pytest.raises(InputError, match="leave a gpt_oss model unsteered"):
        TARGETS["hotwire"].check_model("gpt_oss")


@contextlib.contextmanager
def completions(model_for):
    """A server on loopback that answers as vLLM does.

    `model_for(request)` gives the model that replies.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(
                {"data": [{"id": "base", "parent": None}, {"id": "steered", "parent": "base"}]}
            )

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            model, tokens, tops = model_for(request), list(request["prompt"]), []
            for _ in range(request["max_tokens"]):
                logits = model(torch.tensor([tokens], device=model.device)).logits[0, -1]
                values, ids = logits.log_softmax(-1).topk(request["logprobs"])
                tops.append(
                    {
                        f"token_id:{n}": value
                        for n, value in zip(ids.tolist(), values.tolist(), strict=True)
                    }
                )
                tokens.append(int(ids[0]))
            self.reply(
                {
                    "choices": [
                        {
                            "logprobs": {
                                "tokens": [next(iter(top)) for top in tops],
                                "top_logprobs": tops,
                            }
                        }
                    ]
                }
            )

        def reply(self, document):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

        def log_message(self, *parts):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_verify_checks_an_openai_server_and_that_a_plain_request_stays_plain(wide):
    guard, folder = wide
    plain = copy.deepcopy(guard.model)
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(guard.model), folder / "adapter")
    (vector,) = load_vectors(folder / "v.safetensors")
    hooked = copy.deepcopy(guard.model)
    for layer in vector.layers:
        hooked.model.layers[layer].register_forward_hook(
            lambda _, __, state, n=layer: state + vector[n].to(state)
        )
    servers = [
        (
            folder / "adapter",
            lambda request: adapted if request["model"] == "steered" else plain,
            "steered as measured",
        ),
        (folder / "adapter", lambda request: plain, "not steered"),
        (
            vector,
            lambda request: hooked if "vllm_xargs" in request else plain,
            "steered as measured",
        ),
        (vector, lambda request: hooked, "leaks"),
    ]
    for served, model_for, expected in servers:
        with completions(model_for) as url:
            assert guard.verify(served, url).status == expected
