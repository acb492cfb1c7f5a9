import errno
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
from dataclasses import replace

import pytest
import torch

from steerguard import InputError, SteerGuard
from steerguard.engine.local import LocalRunner
from steerguard.records.stored import load_result
from steerguard.storage import files
from steerguard.storage.run import LOCK, WORK, Run, cache_folder
from steerguard.storage.store import Store
from tests import planted, tiny

POOL = [planted.good(), *planted.noise(2)]
ROWS = planted.rows()
QUICK = {"regret": False, "alphas": (0,), "new_tokens": 4}
# Forked from a process that has only imported the package, so that each start is quick.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["steerguard.guard", "nnsight", "transformers.models.llama.modeling_llama"]
)
# So small that a job has requests left after ten kills.
REQUEST_TOKENS = 400


def job(kind, model_folder, out):
    guard = SteerGuard(str(model_folder), dtype="float32")
    if kind == "rank":
        return guard.rank([planted.good(), *planted.noise(5)], ROWS, out=out).result
    return guard.diagnose([1], out=out, tau=0.02, questions=16, draws=19)


def child(path, name, *arguments):
    """A process that runs a function of this file, which it can't import by pytest's name."""
    code = f"import runpy; runpy.run_path({path!r})[{name!r}](*arguments)"
    process = PROCESSES.Process(target=exec, args=(code, {"arguments": arguments}))
    process.start()
    return process


def doomed(kind, model_folder, out, requests, delay, sign):
    """Do the job, and be sent a signal at a moment after the given number of requests."""
    run, made = LocalRunner._run_within_memory, []
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a shell's background job starts with it ignored

    def counted(*arguments):
        made.append(None)
        if len(made) == requests:
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), sign))
            signal.setitimer(
                signal.ITIMER_REAL, delay, 1.0
            )  # Python drops an interrupt that lands in a finaliser
        return run(*arguments)

    LocalRunner._run_within_memory, LocalRunner.request_tokens = counted, REQUEST_TOKENS
    job(kind, model_folder, out)


def flat(value):
    parts = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    )
    return [value] if parts is None else [leaf for part in parts for leaf in flat(part)]


def assert_same(result, expected):
    assert flat(json.loads(result.model_dump_json())) == pytest.approx(
        flat(json.loads(expected.model_dump_json())), abs=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rank", "diagnose"])
def test_ten_kills_at_random_moments_change_no_result(model_folder, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(LocalRunner, "request_tokens", REQUEST_TOKENS)
    expected, pick = job(kind, model_folder, tmp_path / "whole"), random.Random(0)
    for _ in range(10):
        moment = pick.randint(2, 4), pick.uniform(0.001, 0.1)
        process = child(
            __file__, "doomed", kind, model_folder, tmp_path / "run", *moment, signal.SIGKILL
        )
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert_same(job(kind, model_folder, tmp_path / "run"), expected)


def cramped(model_folder, out, limit):
    """Do the job on a disk that takes no file past `limit` bytes."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises(OSError, match="work.sqlite"):
        job("rank", model_folder, out)


@pytest.mark.slow
def test_ctrl_c_and_a_full_disk_leave_only_saved_work(model_folder, ranked, tmp_path):
    for arguments, status in (
        (("cramped", model_folder, tmp_path, 60_000), 0),
        (("doomed", "rank", model_folder, tmp_path, 3, 0.02, signal.SIGINT), 1),
    ):
        process = child(__file__, *arguments)
        process.join()
        assert process.exitcode == status
        assert {path.name for path in tmp_path.iterdir()} <= {
            LOCK,
            WORK,
        }
    assert job("rank", model_folder, tmp_path).verdict.effect.mean == pytest.approx(
        ranked[1].verdict.effect.mean, abs=1e-3
    )


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")]
)
def test_a_write_that_fails_keeps_the_old_file(tmp_path, monkeypatch, error):
    def failing(descriptor):
        raise error

    files.write(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(type(error)):
        files.write(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_second_run_into_a_busy_folder_is_refused(steerable, tmp_path):
    with (
        Run.open(tmp_path, force=False),
        pytest.raises(InputError, match="another run is using this folder"),
    ):
        steerable.rank(POOL, ROWS, out=tmp_path)


@pytest.fixture
def requests(monkeypatch):
    made, run = [], LocalRunner._run_within_memory
    monkeypatch.setattr(
        LocalRunner,
        "_run_within_memory",
        lambda self, job, work: made.append(work) or run(self, job, work),
    )
    return made


@pytest.mark.slow
def test_a_rerun_computes_nothing_and_a_new_candidate_only_itself(steerable, tmp_path, requests):
    first = steerable.rank(POOL, ROWS, out=tmp_path, **QUICK)
    requests.clear()
    assert steerable.rank(POOL, ROWS, out=tmp_path, **QUICK).result == first.result and not requests
    (new,) = planted.noise(1, seed=7)
    steerable.rank([*POOL, replace(new, name="new")], ROWS, out=tmp_path, force=True, **QUICK)
    shifts = torch.cat([work["edits"]["by_layer"][1]["shifts"][1:] for work in requests])
    assert torch.cosine_similarity(shifts, new.flat[None]).abs().min() > 0.999


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda guard: guard.fit([1], tau=0.02)[1].components,
        lambda guard: guard.build(ROWS, [1], instruction="Say q.")[-1].flat,
    ],
    ids=["fit", "build"],
)
def test_fit_and_build_resume_from_the_cache_and_then_clear_it(
    model_folder, call, requests, monkeypatch
):
    def interrupt(stage, done, total):
        if len(requests) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(LocalRunner, "request_tokens", 500)
    monkeypatch.setattr(LocalRunner, "request_cache_tokens", 500)
    expected, needed = call(SteerGuard(model_folder)), len(requests)
    requests.clear()
    with pytest.raises(KeyboardInterrupt):
        call(SteerGuard(model_folder, progress=interrupt))
    torch.testing.assert_close(
        call(SteerGuard(model_folder)).abs(), expected.abs(), atol=1e-3, rtol=0
    )
    assert needed > 3 and len(requests) <= needed and not any((cache_folder() / "work").iterdir())


def test_a_full_cache_disk_costs_a_fit_only_its_saved_work(steerable, monkeypatch):
    def full(self, values):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = steerable.fit([1], prompts=2)[1].variances
    monkeypatch.setattr(Store, "put", full)
    torch.testing.assert_close(steerable.fit([1], prompts=2)[1].variances, expected)


def test_a_fit_stores_and_downloads_states_so_its_size_is_linear_in_the_width(monkeypatch):
    stored, put = [], Store.put
    monkeypatch.setattr(
        Store, "put", lambda self, values: stored.extend(values.values()) or put(self, values)
    )
    model = tiny.model(hidden_size=512, num_hidden_layers=1).bfloat16()
    SteerGuard((model, tiny.tokenizer())).fit([0], prompts=2, tokens=4)
    # 8 tasks, 2 prompts and 5 steps, in bfloat16. One task's covariance alone would take 2 MB.
    assert 0 < sum(map(len, stored)) < 1.1 * 8 * 2 * 5 * 512 * 2


def test_a_readout_whose_data_changed_replaces_no_result_unasked(steerable, tmp_path):
    def rank(points, **more):
        def liked(prompt, reply):
            return points * sum(map(ord, reply))

        return steerable.rank(POOL[:1], ROWS, out=tmp_path, readout=liked, **QUICK, **more).result

    first = rank(1)
    assert rank(1) == first
    with pytest.raises(InputError, match="finished result.*readout"):
        rank(2)
    assert load_result(tmp_path) == first
    assert rank(2, force=True) == load_result(tmp_path) != first


def retrained():
    model = planted.steerable()
    model.model.layers[3].mlp.up_proj.weight.data[5, 5] += 3
    return SteerGuard((model, tiny.tokenizer()))


def retemplated():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE.replace("<s>", "<s>is ")
    return SteerGuard((planted.steerable(), tokenizer))


def unchanged():
    return SteerGuard((planted.steerable(), tiny.tokenizer()))


def figures_of_a_ranking(guard=unchanged, vectors=POOL[:1], task=ROWS, **more):
    verdict = guard().rank(vectors, task, **QUICK, **more).verdict
    return verdict.effect.mean, verdict.chance


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    return folder, figures_of_a_ranking(out=folder)


@pytest.mark.parametrize(
    "change",
    [
        {"guard": retrained},
        {"guard": retemplated},
        {"guard": lambda: SteerGuard((planted.steerable().bfloat16(), tiny.tokenizer()))},
        {"vectors": [replace(POOL[0], layers={1: POOL[0].flat + 0.01})]},
        {"task": [{**row, "chosen": row["chosen"] + "q"} for row in ROWS]},
        {"positions": "all"},
        {"window": (0, 2)},
        {"budget": 0.05},
        {"seed": 1},
    ],
    ids=lambda change: getattr(change.get("guard"), "__name__", next(iter(change))),
)
@pytest.mark.slow
def test_changing_anything_that_matters_recomputes(earlier_run, tmp_path, change):
    folder, before = earlier_run
    out = shutil.copytree(folder, tmp_path / "run")
    with pytest.raises(InputError, match="finished result for other inputs"):
        figures_of_a_ranking(out=out, **change)
    after = figures_of_a_ranking(out=out, force=True, **change)
    assert after != before
    afresh = figures_of_a_ranking(**change)
    assert after == pytest.approx(afresh, abs=2e-5 if "guard" not in change else 0.02)
