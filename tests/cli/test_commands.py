import json
import shlex
import shutil

import pytest
import safetensors.torch
import torch

from evals.planted import INSTRUCTION, sea_rows
from steerguard import Basis, SteerGuard, load_vectors, save_vector
from steerguard.engine import loading
from tests import planted, tiny


@pytest.fixture(scope="module")
def basis(steerable, tmp_path_factory):
    path = tmp_path_factory.mktemp("basis") / "basis.safetensors"
    steerable.fit([1], tau=0.02).save(path)
    return path


def test_each_printed_command_leads_to_the_next(cli, model_folder, task_file, tmp_path):
    words = [
        "build",
        "--model",
        model_folder,
        "--task",
        task_file,
        "--layers",
        "1",
        "--out",
        tmp_path / "my pool",
    ]
    assert cli(*words, "--variants", "0")[0] == 0
    save_vector(planted.good(), tmp_path / "my pool" / "good.safetensors")
    words.append("--force")
    for expected in ("rank", "export"):
        status, out, _ = cli(*words)
        program, *words = shlex.split(out.splitlines()[-1].removeprefix("Next: "))
        assert (status, program, words[0]) == (0, "steerguard", expected)
    assert "Deploy good" in out and "unsteered" in out
    assert cli(*words)[0] == 0
    status, out, _ = cli(
        "generate",
        words[-1],
        "--model",
        model_folder,
        "--prompt",
        "what is",
        "--strength",
        50,
        "--json",
    )
    (reply,) = json.loads(out)["replies"]
    assert status == 0
    assert set(reply["steered"]) <= set("qzjk")
    assert reply["steered"] != reply["unsteered"]


@pytest.mark.slow
def test_the_command_after_build_keeps_the_instruction_and_works_for_prompts_alone(
    cli, talker_folder, tmp_path
):
    (tmp_path / "prompts.txt").write_text("\n".join(row["prompt"] for row in sea_rows()))
    words = [
        "--model",
        talker_folder,
        "--task",
        tmp_path / "prompts.txt",
        "--instruction",
        INSTRUCTION,
    ]
    out = cli("build", *words, "--layers", "0", "--variants", "0", "--out", tmp_path / "pool")[1]
    _, *words = shlex.split(out.splitlines()[-1].removeprefix("Next: "))
    status, out, _ = cli(*words, "--alphas", "0", "--no-regret", "--new-tokens", "12", "--json")
    assert INSTRUCTION in words
    assert status == 0
    assert json.loads(out)["verdict"]["shown"]["prompted"] is not None


@pytest.mark.slow
def test_the_demo_ends_on_a_verdict_whatever_the_model(cli, model_folder, tmp_path):
    status, out, _ = cli("demo", "--model", model_folder, "--out", tmp_path, "--json")
    result = json.loads(out)
    assert status == 0
    assert {own["kind"] for own in result["candidates"]} == {
        "caa",
        "instruction",
        "sae",
        "random",
    }
    assert (tmp_path / "winner.safetensors").exists() == (result["verdict"]["status"] == "deploy")


def test_fit_repair_and_inspect_agree_with_the_projection(cli, model_folder, tmp_path):
    basis, before, after = (
        tmp_path / f"{name}.safetensors" for name in ("basis", "before", "after")
    )
    save_vector(vector := planted.noise(1)[0], before)
    assert (
        cli("fit", "--model", model_folder, "--layers", "1,2", "--tau", 0.02, "--out", basis)[0]
        == 0
    )
    assert cli("repair", before, "--basis", basis, "--alpha", 0.5, "--out", after)[0] == 0
    q = Basis.load(basis)[1].basis
    expected = vector.flat - 0.5 * q @ q.T @ vector.flat
    torch.testing.assert_close(load_vectors(after)[0].flat, expected)
    (entry,) = json.loads(
        cli("inspect", after, "--model", model_folder, "--basis", basis, "--json")[1]
    )["vectors"]
    assert (entry["name"], entry["layer"], entry["alpha"]) == ("after", 1, 0.5) and q.shape[1] > 0
    assert (entry["norm"], entry["overlap"]) == pytest.approx(
        (float(expected.norm()), float((expected @ q).norm() / expected.norm())), rel=1e-4
    )
    assert "Shared basis" in cli("inspect", basis)[1]


def tensors(**layers):
    return safetensors.torch.save(
        {name.replace("_", "."): values for name, values in layers.items()}
    )


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


GOOD, ROWS = tensors(layer_1=planted.good().flat), planted.rows()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("v.safetensors", None, "no such file"),
        ("v.safetensors", b"", "empty"),
        ("v.safetensors", GOOD[:-9], "cut short"),
        ("v.safetensors", tensors(layer_1=torch.full((128,), torch.nan)), "layer 1 holds NaN"),
        ("v.safetensors", tensors(layer_1=torch.zeros(128)), "all zeros"),
        ("v.safetensors", tensors(layer_1=torch.ones(512)), "width is 512"),
        ("v.safetensors", tensors(layer_9=torch.ones(128)), "layer 9 does not exist"),
        ("t.jsonl", None, "no such file"),
        ("t.jsonl", b"", "empty"),
        ("t.jsonl", lines(ROWS)[:-9], "line 60: broken or cut"),
        ("t.jsonl", lines(ROWS[:12]), "too few questions"),
        (
            "t.jsonl",
            lines([*ROWS, {"prompt": "p", "chosen": "a", "rejected": "a"}]),
            "line 61: the matching answer",
        ),
        ("t.jsonl", lines([*ROWS, {**ROWS[0], "prompt": "z " * 900}]), "line 61: the prompt's"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_before_any_weights_load(
    cli, model_folder, tmp_path, monkeypatch, name, content, cause
):
    for own, data in {"v.safetensors": GOOD, "t.jsonl": lines(ROWS), name: content}.items():
        if data is not None:
            (tmp_path / own).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading.Checkpoint, "weights", None)
    status, out, err = cli(
        "rank", "v.safetensors", "--model", model_folder, "--task", "t.jsonl", "--out", "run"
    )
    assert (status, out) == (2, "") and err.count("\n") == 1 and name in err and cause in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("fault", ["absent", "cut weights", "own code"])
def test_a_model_that_cannot_be_loaded_is_named_and_its_code_is_not_run(
    cli, model_folder, tmp_path, fault
):
    folder = tmp_path / "model"
    if fault != "absent":
        shutil.copytree(model_folder, folder)
        (folder / "model.safetensors").write_bytes(
            (folder / "model.safetensors").read_bytes()[:5000]
        )
    if fault == "own code":
        (folder / "config.json").write_text(
            json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
        )
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    status, _, err = cli("fit", "--model", folder, "--layers", 1, "--out", tmp_path / "basis")
    assert status == 2
    assert f"model '{folder}' can't be loaded" in err
    assert not (tmp_path / "ran").exists()


def test_a_basis_for_another_model_of_the_same_shape_is_refused(
    cli, model_folder, task_file, tmp_path
):
    SteerGuard((tiny.model(seed=1, hidden_size=planted.WIDTH), tiny.tokenizer())).fit([1]).save(
        tmp_path / "other"
    )
    save_vector(planted.good(), tmp_path / "v")
    words = (
        "--model",
        model_folder,
        "--task",
        task_file,
        "--basis",
        tmp_path / "other",
        "--out",
        tmp_path / "run",
    )
    status, _, err = cli("rank", tmp_path / "v", *words)
    assert status == 2 and "other: this basis is for another model" in err


def test_no_input_or_finished_result_is_overwritten_unasked(
    cli, model_folder, task_file, ranked, basis, tmp_path
):
    run, vector = shutil.copytree(ranked[0], tmp_path / "run"), tmp_path / "v.safetensors"
    save_vector(planted.good(), vector)
    before = {path: path.read_bytes() for path in (vector, basis, run / "result.json")}
    for words in (
        ("repair", vector, "--basis", basis, "--out", vector, "--force"),
        ("fit", "--model", model_folder, "--layers", 1, "--out", basis),
        ("export", run, "--out", vector),
        ("export", run, "--format", "safetensors", "--out", run / "result.json", "--force"),
        ("rank", vector, "--model", model_folder, "--task", task_file, "--out", run),
        ("diagnose", "--model", model_folder, "--layers", 1, "--out", run),
    ):
        assert cli(*words)[0] == 2, words
    assert before == {path: path.read_bytes() for path in before}
