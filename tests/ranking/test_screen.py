"""Large pools: the screen, its fallback, and what the record keeps of them."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from steerguard import InputError, SteerGuard, SteeringVector, load_task, load_vectors, save_vector
from steerguard.core.bank import CandidateBank
from steerguard.evaluation.brief import Brief
from steerguard.evaluation.dosing import Doser
from steerguard.evaluation.study import Study
from steerguard.formats import load_bank
from steerguard.ranking import screen, summary
from steerguard.ranking.entrants import Entrants
from steerguard.ranking.pool import Pool
from steerguard.records.ranking import RankSettings
from tests import planted, tiny

ROWS = planted.rows()
QUICK = {"regret": False, "alphas": (0,), "budget": 0.02, "new_tokens": 8}


def without_gradients():
    model = planted.steerable()
    model.model.layers[-1].register_forward_hook(lambda module, args, state: state.detach())
    return SteerGuard((model, tiny.tokenizer()))


def decoys(count):
    """At one norm each moves the margin more than `good`, but does far more damage."""
    return [
        replace(noise, layers={1: torch.eye(planted.WIDTH)[1] + 0.02 * noise[1]})
        for noise in planted.noise(count)
    ]


@pytest.mark.parametrize("method", ["gradient", "racing"])
@pytest.mark.slow
def test_a_quiet_vector_beats_loud_decoys_whatever_the_pools_size(method):
    model = without_gradients().model if method == "racing" else planted.steerable()
    with torch.no_grad():
        head = model.lm_head.weight
        damage = 1.5 * tiny.direction(7, len(head)).to(head)
        head[:, 1] = torch.where(head[:, 0] == 0, damage, 3 * head[:, 0])
    guard = SteerGuard((model, tiny.tokenizer()))
    at_one_norm = guard.rank(
        [planted.good(), *(v.unit() for v in decoys(3))], ROWS, strength="given", **QUICK
    )
    assert at_one_norm.verdict.leader != "good", "the decoys must be tempting"
    results = [
        guard.rank([planted.good(), *decoys(count)], ROWS, **QUICK).result for count in (15, 16, 80)
    ]
    assert [result.verdict.leader for result in results] == ["good"] * 3
    assert [result.screen and result.screen.method for result in results] == [None, None, method]
    assert any("screened by racing" in note for note in results[-1].notes) == (method == "racing")


@pytest.mark.parametrize(("positions", "layers"), [("decode", [[1]]), ("all", [[0], [2], [0, 2]])])
def test_estimates_are_the_exact_doses_and_effects_at_a_small_budget(steerable, positions, layers):
    settings, session = RankSettings(budget=1e-4, positions=positions), steerable._session()
    # Three rivals, so that the gradient must weigh them all.
    task = load_task(
        [
            {"question": row["prompt"], "choices": ["q", "x", "w", "zz"], "answer": n % 4}
            for n, row in enumerate(ROWS)
        ]
    ).worded("text")
    vectors = [
        SteeringVector(
            f"v{seed}",
            {
                layer: tiny.direction(9 * seed + layer, planted.WIDTH)
                for layer in layers[seed % len(layers)]
            },
        )
        for seed in range(12)
    ]
    entrants = Entrants(Pool.of(CandidateBank(vectors), steerable.shape, True, True), (1, -1))
    study = Study(session, Brief(task, settings))
    doser = Doser(session, entrants.pool.layers, positions, None)
    found = screen.by_gradient(entrants, study, study.racer, doser)
    dosed = [
        own.vector
        for own in doser.dose(list(map(entrants.vector, range(24))), 1e-4, tolerance=0.02)
    ]
    effects = study.selecting.mean(
        study.racer.changes(list(map(doser.edit, dosed)), study.selecting)
    )
    np.testing.assert_allclose(found.doses, [vector.norm for vector in dosed], rtol=0.2)
    np.testing.assert_allclose(found.effects, effects, atol=0.2 * np.abs(effects).max())


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """20,000 rows, of which row 12,345 is the good vector flipped, and row 7 a multiple of it."""
    rows = np.random.default_rng(0).standard_normal((20_000, planted.WIDTH), np.float32)
    rows[12_345] = -planted.good()[1]
    rows[7] = 3 * rows[12_345]
    path = tmp_path_factory.mktemp("large") / "rows.npy"
    np.save(path, rows)
    return path


@pytest.mark.slow
def test_a_large_file_is_ranked_as_a_matrix_and_its_long_tail_goes_to_csv(
    cli, model_folder, task_file, large, tmp_path, monkeypatch
):
    made, checked = [], SteeringVector.__post_init__
    monkeypatch.setattr(
        SteeringVector, "__post_init__", lambda self: made.append(None) or checked(self)
    )
    words = [
        "--model",
        model_folder,
        "--task",
        task_file,
        "--out",
        tmp_path,
        "--alphas",
        "0",
        "--budget",
        "0.02",
    ]
    status, out, _ = cli("rank", large, "--layer", "1", *words)
    assert status == 0 and "and 19,992 more" in out and "How well the screen predicted" in out
    assert len(made) < 5000, "no vector is made for a row that only the screen saw"

    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["verdict"]["leader"], result["verdict"]["sign"]) == ("rows/12345", -1)
    assert result["verdict"]["tied"] == ["rows/7"] and result["verdict"]["pool_size"] == 19_999
    assert (result["screen"]["entrants"], result["screen"]["leader_place"]) == (39_998, 1)
    assert len(result["candidates"]) == summary.LISTED
    assert (tmp_path / "result.json").stat().st_size < 400_000
    with (tmp_path / "tables" / "all-candidates.csv").open(encoding="utf-8-sig") as stream:
        table = list(csv.DictReader(stream))
    assert sorted(row["name"] for row in table) == sorted(f"rows/{n}" for n in range(20_000))
    assert list(dict.fromkeys(row["reached"] for row in table)) == [
        "confirmation",
        "finals",
        "race",
        "screen",
    ]
    estimates = [float(row["estimate"]) for row in table if row["reached"] == "screen"]
    assert estimates == sorted(estimates, reverse=True)

    save_vector(planted.good(), tmp_path / "good.safetensors")
    assert cli("rank", tmp_path / "good.safetensors", *words, "--force")[0] == 0
    assert not (tmp_path / "tables" / "all-candidates.csv").exists()


def test_a_bank_holds_what_the_list_of_its_vectors_does(steerable, large, tmp_path):
    entries = [
        {"file": str(large), "layer": 1, "features": "3,9-11", "strength": -2, "kind": "mine"}
    ]
    entries.append(
        {"file": str(large), "layer": 1, "features": "11,12", "strength": -2, "kind": "mine"}
    )
    (tmp_path / "pool.json").write_text(json.dumps(entries))
    bank, vectors = (load(tmp_path / "pool.json", steerable) for load in (load_bank, load_vectors))
    assert (
        bank.names
        == [vector.name for vector in vectors]
        == [f"rows/{n}" for n in (3, 9, 10, 11, 12)]
    )
    assert (
        bank.digests() == CandidateBank(vectors).digests() == [vector.digest for vector in vectors]
    )
    assert torch.equal(vectors[1][1], -2 * torch.from_numpy(np.load(large)[9]))
    assert vectors[1].kind == "mine"


@pytest.mark.parametrize(
    ("value", "message"),
    [(0, "all zeros"), (np.nan, "NaN or infinite"), (np.inf, "NaN or infinite")],
)
def test_a_bad_row_of_a_matrix_is_named(steerable, tmp_path, value, message):
    rows = np.ones((300, planted.WIDTH), np.float32)
    rows[211] = value
    np.save(tmp_path / "rows.npy", rows)
    with pytest.raises(InputError, match=f"'rows/211'.*{message}"):
        load_bank(tmp_path / "rows.npy", steerable, layer=1)


def test_thousands_of_copies_are_one_candidate(steerable):
    copies = [replace(planted.good() * (-1.5) ** (n % 7), name=f"copy{n:04}") for n in range(3000)]
    pool = Pool.of(CandidateBank([*copies, *planted.noise(2)]), steerable.shape, True, True)
    assert len(pool) == 3 and [repeat.sign for repeat in pool.repeats[:3]] == [-1, 1, -1]


def test_a_readout_screens_by_racing_and_says_why(steerable):
    def liked(prompt, reply):
        return sum(map(reply.count, "qzjk"))

    settings = {**QUICK, "new_tokens": 3, "temperature": 1.0, "strength": "given"}
    result = steerable.rank(
        [30 * planted.good(), *planted.noise(40)],
        [row["prompt"] for row in ROWS],
        readout=liked,
        **settings,
    ).result
    assert result.verdict.leader == "good" and "no gradient" in result.screen.reason
