import json
import random
import re
import shlex
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from steerguard import InputError, SteeringVector, export, load_vectors
from steerguard.core.stamp import Shape
from steerguard.serving.targets import TARGETS, Served
from tests import planted

QUICK = {"regret": False, "alphas": (0,)}


def arbitrary(seed, target):
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = Shape(name="m", width=pick.choice([1, 7, 64, 577]), depth=pick.randint(2, 40))
    layers = pick.sample(
        range(target.lowest_layer, shape.depth), pick.randint(1, min(shape.depth - 1, 5))
    )
    rows = {
        n: torch.randn(shape.width, generator=generator) * 10 ** pick.uniform(-20, 20)
        for n in layers
    }
    facts = {
        "origin": 'é "quoted" \n',
        "model": "m",
        "alpha": pick.random(),
        "pool_size": pick.randint(1, 10**5),
    }
    return shape, SteeringVector("v", rows, pick.choice(target.positions), **facts)


def written(tmp_path, seed, name):
    target = TARGETS[name]
    shape, vector = arbitrary(seed, target)
    served = Served(vector, tmp_path / f"v{target.suffix}", "m", "llama", shape.depth)
    served.path.write_bytes(target.encode(served))
    return shape, served


@pytest.mark.parametrize("name", TARGETS)
def test_any_vector_reads_back_bit_for_bit(tmp_path, name):
    for seed in range(40):
        shape, served = written(tmp_path, seed, name)
        (back,) = load_vectors(served.path, shape)
        assert back.digest == served.vector.digest
        if name in ("safetensors", "llama.cpp", "easysteer"):
            assert {**vars(back), "layers": None} == {**vars(served.vector), "layers": None}


def by_repeng(served):
    with mock.patch.dict(vars(np), float_=np.float64):  # repeng's annotations predate NumPy 2
        return pytest.importorskip("repeng").ControlVector.import_gguf(served.path).directions


def by_vllm_lens(served):
    kind = pytest.importorskip("vllm_lens._helpers.types").SteeringVector
    (own,) = (kind.model_validate(entry) for entry in json.loads(served.path.read_text()))
    assert not own.norm_match
    return dict(zip(own.layer_indices, own.scale * own.activations, strict=True))


def by_hotwire(served):
    module = pytest.importorskip("hotwire._state")
    start, request = map(shlex.split, TARGETS["hotwire"].serve(served).splitlines())
    state = module.SteerState(
        served.depth, served.vector.width, 8, torch.device("cpu"), torch.float32, 16
    )
    state.load_store(start[0].removeprefix("HOTWIRE_VECTORS="))
    spec = module.parse_spec(json.loads(request[-1])["vllm_xargs"]["hotwire"])
    assert {own["decode_only"] for own in spec} == {served.vector.positions == "generated"}
    return {
        own["layer"]: state.bank.bank[state.slot_for(own["id"], own["layer"], own["scale"])]
        for own in spec
    }


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("llama.cpp", by_repeng),
        ("easysteer", by_repeng),
        ("vllm-lens", by_vllm_lens),
        ("hotwire", by_hotwire),
    ],
)
def test_other_tools_own_loaders_find_the_same_values_at_the_same_blocks(tmp_path, name, loader):
    for seed in range(5):
        served = written(tmp_path, seed, name)[1]
        found = {layer: row.tolist() for layer, row in loader(served).items()}
        assert found == {layer: row.tolist() for layer, row in served.vector.layers.items()}


@pytest.fixture(scope="module")
def run(ranked, tmp_path_factory):
    return shutil.copytree(ranked[0], tmp_path_factory.mktemp("copy") / "run")


@pytest.mark.parametrize("name", [name for name in TARGETS if name != "lora"])
@pytest.mark.slow
def test_an_export_is_dosed_and_confirmed_in_positions_that_its_engine_steers(
    steerable, ranked, run, tmp_path, name
):
    path, winner = tmp_path / f"v{TARGETS[name].suffix}", ranked[1].winner
    side = export(run, path, name, guard=steerable)
    (back,) = load_vectors(path, steerable)
    assert (
        side.positions
        == back.positions
        == ("decode" if name in ("safetensors", "easysteer") else "all")
    )
    assert (side.verdict, back.pool_size, side.layers) == ("deploy", 6, [planted.LAYER])
    torch.testing.assert_close(back.unit().flat, winner.unit().flat)
    if side.positions == "decode":
        assert back.digest == winner.digest and side.effect == ranked[1].verdict.effect
    else:
        direct = steerable.rank([winner], planted.rows(), target=name, **QUICK).verdict
        assert side.effect.mean == pytest.approx(direct.effect.mean, abs=1e-3)
        assert side.effect != ranked[1].verdict.effect
        assert side.chance == pytest.approx(direct.chance, abs=1e-3)
    with pytest.raises(InputError, match="already exists"):
        export(run, path, name, guard=steerable)


@pytest.mark.slow
def test_a_winner_that_fails_in_the_engines_positions_is_refused(
    steerable, run, tmp_path, monkeypatch
):
    monkeypatch.setattr("steerguard.evaluation.soundness.Excess.is_allowed", False)
    with pytest.raises(InputError, match="steers 'all' positions.*fails there"):
        export(run, tmp_path / "v.gguf", guard=steerable)
    assert not (tmp_path / "v.gguf").exists()


def test_a_verdict_of_none_exports_only_on_request(steerable, tmp_path):
    ranking = steerable.rank(planted.noise(3), planted.rows(), out=tmp_path, **QUICK)
    with pytest.raises(InputError, match="verdict is `none`.*--allow-none"):
        export(tmp_path, tmp_path / "v.safetensors")
    assert export(tmp_path, tmp_path / "v.safetensors", allow_none=True).verdict == "none"
    assert load_vectors(tmp_path / "v.safetensors")[0].digest == ranking.best.digest


def test_block_zero_is_refused_for_llama_cpp_before_any_work(steerable):
    with pytest.raises(InputError, match="can't steer block 0"):
        steerable.rank(
            [replace(planted.good(), layers={0: planted.good().flat})],
            planted.rows(),
            target="llama.cpp",
        )


@pytest.mark.parametrize("name", [name for name in TARGETS if name != "safetensors"])
def test_a_path_or_a_model_name_stays_one_word_in_the_printed_command(tmp_path, name):
    odd = "a b'; $(touch x) `y`"
    served = Served(arbitrary(0, TARGETS[name])[1], tmp_path / f"{odd}.pt", odd, "llama", 40)
    words = shlex.split(TARGETS[name].serve(served))
    assert any(odd in word for word in words)
    assert all(odd in word for word in words if re.search("touch|`", word))
