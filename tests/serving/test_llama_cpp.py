import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest

from evals import llama
from steerguard import export, load_vectors, save_vector
from steerguard.formats import control_vector
from steerguard.serving.verify import MEASURED, UNSTEERED, judge
from tests import oracle, tiny

needs_server = pytest.mark.skipif(
    not llama.SERVER and not os.environ.get("CI"),
    reason="no llama-server; `.ci/tools llama.cpp` installs one",
)
PLAIN = "llama-server -m MODEL.gguf"


@pytest.fixture(scope="module")
def smol(real, tmp_path_factory):
    return llama.convert(real.model, real.tokenizer, tmp_path_factory.mktemp("gguf") / "model.gguf")


def exported(real, ranked, folder, strength):
    """The export of a run that is made to hold a random vector for the real model's block 14."""
    record = ranked[1].result.model_dump()
    record["model"], record["settings"]["positions"] = real.stamp.model_dump(), "all"
    record["vector"]["layers"] = {14: (strength * 1.5 * tiny.direction(0, 576)).tolist()}
    (folder / "result.json").write_text(json.dumps(record))
    return folder / "it's here.gguf", export(folder, folder / "it's here.gguf").serve


@needs_server
@pytest.mark.real
@pytest.mark.parametrize("strength", [0.5, 1.0])
def test_the_printed_command_applies_the_strength_once_to_two_thousandths_of_a_nat(
    real, ranked, smol, tmp_path, strength
):
    _, command = exported(real, ranked, tmp_path, strength)
    prompt = real.tokenizer("How was your week? It was")["input_ids"]
    request = {
        "prompt": prompt,
        "n_predict": 6,
        "n_probs": 20,
        "temperature": 0,
        "ignore_eos": True,
    }
    with llama.serving(command, smol, *llama.EXACT) as url:
        steps = httpx.post(f"{url}/completion", json=request, timeout=120).json()[
            "completion_probabilities"
        ]
    added = oracle.adding({14: strength * 1.5 * tiny.direction(0, 576)})
    expected = oracle.distributions(
        real.model, prompt, [step["id"] for step in steps], added, "all"
    )
    gaps = [
        top["logprob"] - own[top["id"]]
        for step, own in zip(steps, expected, strict=True)
        for top in step["top_logprobs"]
    ]
    print(f"largest gap: {np.abs(gaps).max():.1e} nats")
    assert len(gaps) == 120 and np.abs(gaps).max() < 0.002


@needs_server
@pytest.mark.real
@pytest.mark.slow
def test_verify_tells_our_vector_from_none_and_from_one_a_block_off(real, ranked, smol, tmp_path):
    path, command = exported(real, ranked, tmp_path, 1.0)
    (vector,) = load_vectors(path)
    (tmp_path / "off.gguf").write_bytes(
        control_vector.encode(replace(vector, layers={13: vector[14]}), "llama")
    )
    found = []
    for own in (command, PLAIN, f"{PLAIN} --control-vector {tmp_path / 'off.gguf'}"):
        with llama.serving(own, smol, *llama.EXACT) as url:
            found.append(real.verify(vector, url))
    assert [own.status for own in found] == [
        "steered as measured",
        "not steered",
        "steered otherwise",
    ]
    assert found[0].largest_gap < 0.002 and "one block lower" in found[2].reason


@needs_server
@pytest.mark.real
@pytest.mark.slow
@pytest.mark.minutes
def test_a_tuned_vector_of_many_layers_is_served_as_measured(real, smol, tmp_path):
    tuned = real.tune(instruction="Bring the sea into your reply.", target="llama.cpp")
    save_vector(tuned, tmp_path / "tuned.safetensors")
    command = export(
        tmp_path / "tuned.safetensors", tmp_path / "tuned.gguf", guard=real, allow_none=True
    ).serve
    with llama.serving(command, smol, *llama.EXACT) as url:
        found = real.verify(tuned, url)
    assert len(tuned.layers) > 10
    assert found.status == "steered as measured" and found.largest_gap < 0.002


@needs_server
@pytest.mark.real
@pytest.mark.slow
def test_a_quantised_server_is_never_accused_of_steering_otherwise(real, ranked, smol, tmp_path):
    path, command = exported(real, ranked, tmp_path, 0.1)
    quantise = [Path(llama.SERVER).with_name("llama-quantize"), smol, tmp_path / "q4.gguf", "Q4_0"]
    subprocess.run(quantise, check=True, capture_output=True)
    with llama.serving(command, tmp_path / "q4.gguf") as url:
        assert real.verify(load_vectors(path)[0], url).status == "can't tell"


@needs_server
def test_a_ranking_goes_through_the_command_line_to_a_verified_server(
    cli, steerable, ranked, tmp_path
):
    model = llama.convert(steerable.model, steerable.tokenizer, tmp_path / "model.gguf")
    status, out, _ = cli("export", ranked[0], "--out", tmp_path / "v.gguf", "--dtype", "float32")
    command = next(line for line in out.splitlines() if line.startswith("llama-server"))
    assert status == 0
    for own, expected in ((command, (0, "steered as measured")), (PLAIN, (1, "not steered"))):
        with llama.serving(own, model) as url:
            status, out, err = cli(
                "verify", tmp_path / "v.gguf", "--url", url, "--dtype", "float32", "--json"
            )
        assert out and (status, json.loads(out)["status"]) == expected, err
    status, _, err = cli("verify", tmp_path / "v.gguf", "--url", url)
    assert status == 2 and "no llama.cpp or vLLM server answers" in err


@pytest.mark.parametrize(
    ("server", "noise", "rounded", "expected"),
    [
        (1, 0.1, True, "steered as measured"),
        (0, 0.1, True, "not steered"),
        (1, 2.0, True, "can't tell"),
        (0, 2.0, True, "can't tell"),
        (1, 2.0, False, "steered otherwise"),
    ],
)
def test_noise_is_weighed_against_the_size_of_the_effect(server, noise, rounded, expected):
    plain, effect, jitter = np.random.default_rng(0).normal(size=(3, 500))
    found = judge(
        plain + server * effect + noise * jitter,
        {MEASURED: plain + effect, UNSTEERED: plain},
        rounded,
    )
    assert found.status == expected
