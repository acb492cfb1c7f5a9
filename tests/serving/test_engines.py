"""Exports on real Ollama and vLLM servers, where only loopback exists."""

import contextlib
import copy
import json
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import httpx
import peft
import pytest

from evals import llama
from steerguard import SteerGuard, SteeringVector, export, save_vector
from tests import tiny

pytestmark = pytest.mark.engine
TOOLS = Path(__file__).parents[2] / ".tools"
VLLM_ON_CPU = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A guard on a small model that vLLM takes; a folder with it, a vector and its adapter."""
    folder = tmp_path_factory.mktemp("served")
    tiny.model(hidden_size=128, head_dim=32, intermediate_size=1024).save_pretrained(
        folder / "model"
    )
    tiny.tokenizer().save_pretrained(folder / "model")
    guard = SteerGuard(folder / "model", dtype="float32")
    layers = {layer: 2 * tiny.direction(layer, 128) for layer in (1, 2)}
    save_vector(SteeringVector("v", layers, "all"), folder / "v.safetensors")
    return (
        guard,
        folder,
        export(
            folder / "v.safetensors", folder / "adapter", "lora", guard=guard
        ).serve.splitlines(),
    )


@contextlib.contextmanager
def running(words, environment, health, log):
    with log.open("w") as stream:
        server = subprocess.Popen(
            words, env=environment, stdout=stream, stderr=stream, start_new_session=True
        )
    deadline = time.monotonic() + 600
    try:
        while not is_up(health):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.5)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def is_up(url):
    with contextlib.suppress(httpx.HTTPError):
        return httpx.get(url, trust_env=False).is_success


def test_ollama_serves_the_modelfile(served, tmp_path):
    guard, folder, commands = served
    llama.convert(guard.model, guard.tokenizer, folder / "adapter" / "MODEL.gguf")
    program, url = TOOLS / "ollama" / "bin" / "ollama", "http://127.0.0.1:11434"
    environment = {**os.environ, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(guard.model), folder / "adapter")

    def likeliest(model, text):
        ids = guard.tokenizer(text, return_tensors="pt", add_special_tokens=False)
        return model(**ids).logits[0, -1].log_softmax(-1).topk(10)

    # Ollama holds back a token that is only part of a character.
    prompts = (f"How was week {number}" for number in range(99))
    prompt = next(
        text
        for text in prompts
        if guard.tokenizer.decode(likeliest(adapted, text).indices[0]).isalnum()
    )
    request = {
        "model": "steered",
        "prompt": prompt,
        "raw": True,
        "stream": False,
        "logprobs": True,
        "top_logprobs": 10,
    }
    with running([program, "serve"], environment, url, tmp_path / "log"):
        subprocess.run(
            [program, *shlex.split(commands[2])[1:]],
            env=environment,
            check=True,
            capture_output=True,
        )
        options = {"options": {"num_predict": 1, "temperature": 0}}
        reply = httpx.post(f"{url}/api/generate", json=request | options, timeout=120).json()
    assert "logprobs" in reply, reply
    theirs = [top["logprob"] for top in reply["logprobs"][0]["top_logprobs"]]
    assert theirs != pytest.approx(likeliest(guard.model, prompt).values.tolist(), abs=0.1)
    assert theirs == pytest.approx(likeliest(adapted, prompt).values.tolist(), abs=0.02)


@pytest.mark.parametrize("kind", ["lora", "vllm-lens"])
def test_vllm_serves_the_printed_command(served, tmp_path, kind):
    guard, folder, commands = served
    path = folder / "adapter"
    if kind == "vllm-lens":
        path = tmp_path / "v.json"
        commands = export(folder / "v.safetensors", path, guard=guard).serve.splitlines()
        assert json.loads(path.read_text())[0]["layer_indices"] == [1, 2]
    # Its LoRA layers take only half precision.
    dtype = "bfloat16" if kind == "lora" else "float32"
    words = [TOOLS / "vllm" / "bin" / "vllm", *shlex.split(commands[0])[1:]]
    words += ["--host", "127.0.0.1", "--dtype", dtype, "--max-model-len", "256", "--enforce-eager"]
    url = "http://127.0.0.1:8000"
    with running(words, {**os.environ, **VLLM_ON_CPU}, f"{url}/health", tmp_path / "log"):
        found = guard.verify(path, url)
    print(found)
    assert found.status == "steered as measured" and "gets none" in found.reason
