import json
import os
from pathlib import Path

import pytest

from evals.planted import talker as wired_talker
from steerguard import SteerGuard
from steerguard.cli import main
from tests import planted, tiny

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Bases go to a cache of the tests' own, and nothing can reach the public NDIF service."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEERGUARD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("NDIF_HOST", "http://127.0.0.1:9")
        yield


@pytest.fixture(scope="session")
def guard():
    return SteerGuard((tiny.model(), tiny.tokenizer()))


@pytest.fixture(scope="session")
def real():
    return SteerGuard(REAL, device="cpu")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny model that `planted.good()` steers toward the matching answers of `planted.rows()`."""
    folder = tmp_path_factory.mktemp("model")
    planted.steerable(slope=planted.VISIBLE).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def steerable(model_folder):
    return SteerGuard(str(model_folder), dtype="float32")


@pytest.fixture(scope="session")
def talker_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talker")
    for part in wired_talker():
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def talker(talker_folder):
    return SteerGuard(str(talker_folder), dtype="float32")


@pytest.fixture(scope="session")
def task_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("task") / "task.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in planted.rows()))
    return path


@pytest.fixture(scope="session")
def ranked(steerable, task_file, tmp_path_factory):
    """A finished run with a winner: (folder, ranking)."""
    folder = tmp_path_factory.mktemp("run")
    return folder, steerable.rank([planted.good(), *planted.noise(5)], task_file, out=folder)


@pytest.fixture(scope="session")
def corpus():
    """Other people's files, which are not part of the project: sample vectors and public data."""
    folder = Path(os.environ.get("STEERGUARD_CORPUS", Path(__file__).parents[2] / "shared"))
    if not (folder / "samples").is_dir():
        pytest.skip("STEERGUARD_CORPUS names no folder of samples and data")
    return folder


@pytest.fixture
def cli(capsys):
    """Run the command in this process: (exit status, stdout, stderr)."""

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        return (stop.value.code, *capsys.readouterr())

    return run
