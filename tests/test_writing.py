"""No file that steerguard didn't write is ever changed, and a folder is one run's, whole."""

import json
import random
import shutil
import sqlite3

import pytest
import safetensors.torch
import torch

from steerguard import InputError, SteerGuard, export, load_vectors, save_vector
from steerguard.records.stored import load_result
from steerguard.storage import files
from steerguard.storage.run import cache_folder
from tests import planted

QUICK = {"regret": False, "alphas": (0,)}
# Every name that some command writes, or once wrote, in its folder.
NAMES = [
    *[
        "result.json",
        "report.html",
        "questions.json",
        "work.sqlite",
        "tables/candidates.csv",
        "tables/checks.csv",
    ],
    *[
        "caa-L1.safetensors",
        "v.safetensors",
        "v.safetensors.steerguard.json",
        "v.gguf",
        "v.pt",
        "examples.jsonl",
    ],
    *[
        "adapter_config.json",
        "Modelfile",
        ".lock",
        ".draft.partial",
        ".steerguard.json",
        "task.jsonl",
        "tables",
    ],
]


def plant(path, lots, task_file):
    """As a user's file of that name might be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        safetensors.torch.save_file({"layer.1": planted.good().flat}, path)
    elif path.suffix == ".sqlite" and lots.random() < 0.5:
        with sqlite3.connect(path) as database:
            database.execute("CREATE TABLE mine (x)")
    else:
        path.write_bytes(lots.choice([task_file.read_bytes(), b'{"inputs": "x"}', b"{}"]))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_no_command_changes_a_file_that_steerguard_did_not_write(
    cli, model_folder, task_file, ranked, tmp_path, seed
):
    lots = random.Random(seed)
    save_vector(planted.good(), tmp_path / "good.safetensors")
    vector = tmp_path / "good.safetensors"
    model = ["--model", model_folder]
    task = ["--task", task_file]
    commands = [
        (["rank", vector, *model, *task, "--alphas", "0", "--no-regret"], ""),
        (["evaluate", vector, *model, *task, "--strength", "1"], ""),
        (["build", *model, *task, "--layers", "1"], ""),
        (["fit", *model, "--layers", "1", "--prompts", "2"], "v.safetensors"),
        (["repair", vector, *model], lots.choice(["v.safetensors", "v.gguf", "v.pt"])),
        (["export", ranked[0]], "v.safetensors"),
        (["export", vector, *model], lots.choice(["v.gguf", "v.pt", "questions.json"])),
        (["export", vector, *model, "--format", "lora", "--allow-none"], ""),
    ]
    statuses = set()
    for number, (words, name) in enumerate(lots.sample(commands, len(commands))):
        folder = tmp_path / f"out{number}"
        if lots.random() < 0.5:
            shutil.copytree(ranked[0], folder)
        for own in sorted(
            {name or NAMES[0], *NAMES} if lots.random() < 0.2 else lots.sample(NAMES, 3),
            reverse=True,
        ):
            if not (folder / own).is_dir():
                (folder / own).unlink(missing_ok=True)
                plant(folder / own, lots, task_file)
                (folder / own).touch()
        ours = {path.read_bytes() for path in ranked[0].rglob("*") if path.is_file()}
        before = {
            p: p.read_bytes()
            for p in folder.rglob("*")
            if p.is_file() and p.read_bytes() not in ours
        }
        for force in ([], ["--force"]):
            statuses.add(cli(*words, "--out", folder / name, *force)[0])
            assert {path: path.read_bytes() for path in before} == before, (words, force)
    assert 2 in statuses and statuses <= {0, 1, 2}


def test_a_file_of_ours_that_the_user_has_edited_is_theirs(steerable, ranked, tmp_path):
    folder = shutil.copytree(ranked[0], tmp_path / "run")
    with (folder / "tables" / "checks.csv").open("a") as table:
        table.write("my own row")
    with pytest.raises(InputError, match="checks.csv.*changed since"):
        steerable.rank(planted.noise(2), planted.rows(), out=folder, force=True, **QUICK)


def test_a_new_result_takes_the_old_winner_with_it(
    cli, steerable, ranked, model_folder, task_file, tmp_path
):
    folder = shutil.copytree(ranked[0], tmp_path / "run")
    export(folder, folder / "winner.gguf", guard=steerable)
    (folder / "mine.txt").write_text("notes")
    words = [
        "rank",
        folder / "winner.gguf",
        "--model",
        model_folder,
        "--task",
        task_file,
        "--out",
        folder,
        "--force",
    ]
    status, _, err = cli(*words)
    assert status == 2 and "is an input" in err
    assert (
        steerable.rank(planted.noise(2), planted.rows(), out=folder, force=True, **QUICK).winner
        is None
    )
    left = {
        path.name for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")
    }
    assert not any("winner" in name or "prox" in name for name in left) and "mine.txt" in left
    assert list(folder.rglob("result.json")) == [folder / "result.json"]


def test_a_forced_build_replaces_the_pool_and_a_killed_one_is_no_pool(
    cli, model_folder, task_file, tmp_path, monkeypatch
):
    def build(*more):
        return cli(
            "build",
            "--model",
            model_folder,
            "--task",
            task_file,
            "--out",
            tmp_path,
            "--variants",
            0,
            *more,
        )[0]

    def names():
        return sorted(vector.name for vector in load_vectors(tmp_path))

    assert build("--layers", 1) == build("--layers", 2) == 0 and len(names()) == 4
    assert build("--layers", 1) == 2
    assert build("--layers", 3, "--force") == 0
    assert names() == ["caa-L3", "caa-last-L3"]
    write = files.write

    def failing(path, content):
        if path.name == "caa-last-L1.safetensors":
            raise OSError("No space left on device")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(files, "write", failing)
        assert build("--layers", 1) == 1
    with pytest.raises(InputError, match="did not finish"):
        names()
    assert build("--layers", 1) == 0 and len(names()) == 4


@pytest.mark.slow
def test_damaged_work_is_done_again(steerable, tmp_path):
    first = steerable.rank([planted.good()], planted.rows(), out=tmp_path, **QUICK).result
    with sqlite3.connect(tmp_path / "work.sqlite") as database:
        rows = [
            (value[:-1] + bytes([value[-1] ^ 64]), key)
            for key, value in database.execute("SELECT * FROM work")
        ]
        database.executemany("UPDATE work SET value = ? WHERE key = ?", rows)
    assert steerable.rank([planted.good()], planted.rows(), out=tmp_path, **QUICK).result == first


def test_a_damaged_basis_in_the_cache_is_fitted_again(model_folder):
    expected = SteerGuard(model_folder).fit([2])[2].components
    for path in cache_folder().glob("basis-*-L2.safetensors"):
        path.write_bytes(path.read_bytes()[:-600] + bytes(600))
    torch.testing.assert_close(SteerGuard(model_folder).fit([2])[2].components, expected)


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record["vector"]["layers"][str(planted.LAYER)].pop(),
        lambda record: record["candidates"].clear(),
    ],
)
def test_a_damaged_result_is_refused(ranked, tmp_path, damage):
    record = json.loads((ranked[0] / "result.json").read_text())
    damage(record)
    (tmp_path / "result.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="result.json"):
        load_result(tmp_path)


@pytest.mark.parametrize("text", ["[" * 10**5, "[" + "9" * 5000 + "]"])
def test_json_past_pythons_limits_is_bad_input(cli, tmp_path, text):
    save_vector(planted.good(), tmp_path / "v.safetensors")
    for name in ("v.safetensors.steerguard.json", "task.json"):
        (tmp_path / name).write_text(text)
    assert (
        cli("inspect", tmp_path / "v.safetensors")[0]
        == cli("inspect", "--task", tmp_path / "task.json")[0]
        == 2
    )


@pytest.mark.slow
def test_a_run_on_a_relative_folder_says_so_when_it_is_exported_from_elsewhere(
    cli, model_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(model_folder.parent)
    SteerGuard(f"./{model_folder.name}").rank(
        [planted.good()], planted.rows(), out=tmp_path, **QUICK
    )
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("export", tmp_path, "--out", "v.gguf")
    assert status == 2 and "--model says where" in err
    assert cli("export", tmp_path, "--out", "v.gguf", "--model", model_folder)[0] == 0


def test_any_vector_file_is_exported_with_what_is_known_of_it(
    cli, steerable, ranked, model_folder, tmp_path
):
    export(ranked[0], tmp_path / "won.safetensors")
    assert (
        export(tmp_path / "won.safetensors", tmp_path / "a.gguf", "easysteer").verdict == "deploy"
    )
    moved = export(tmp_path / "won.safetensors", tmp_path / "b.gguf")
    assert (moved.verdict, moved.positions, moved.shown) == ("unconfirmed", "all", None)
    assert "unconfirmed" in load_vectors(tmp_path / "b.gguf")[0].notes[0]
    torch.save(planted.good().flat, tmp_path / "bare.pt")
    words = [
        "export",
        tmp_path / "bare.pt",
        "--layer",
        1,
        "--strength",
        2,
        "--out",
        tmp_path / "c.json",
    ]
    assert cli(*words)[0] == 2 and cli(*words, "--model", model_folder)[0] == 0
    torch.testing.assert_close(load_vectors(tmp_path / "c.json")[0].flat, 2 * planted.good().flat)
    with pytest.raises(InputError, match="names another format"):
        export(ranked[0], tmp_path / "d.gguf", "safetensors")
