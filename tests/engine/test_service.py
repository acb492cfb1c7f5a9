import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from steerguard import SteerGuard, SteeringVector
from tests import planted, tiny


def call(guard, index):
    vector = SteeringVector("v", {index % 3: tiny.direction(index)})
    return guard.logprobs(
        [vector], [f"what is {index}"], [[" no", " yes it is"]]
    ).tolist(), guard.generate([vector], ["is"], 2)


def test_eight_threads_get_the_serial_results(guard):
    fresh = SteerGuard((guard.model, guard.tokenizer))
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda index: call(fresh, index), range(32)))
    assert together == [call(guard, index) for index in range(32)]


@pytest.mark.slow
def test_eight_threads_rank_as_one_does(steerable):
    def rank(seed):
        return steerable.rank(
            planted.noise(2, seed),
            planted.rows(),
            seed=seed,
            regret=False,
            budget=0.02,
            new_tokens=4,
        ).result

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(rank, [0, 1] * 4))
    assert together == [rank(0), rank(1)] * 4


@pytest.mark.slow
def test_two_hundred_calls_leave_nothing_behind(guard):
    def alive():
        gc.collect()
        objects = gc.get_objects()
        return np.array([sum(type(each) is torch.Tensor for each in objects), len(objects)])

    for index in range(10):
        call(guard, index)
    before = alive()
    for index in range(100):  # two calls each
        call(guard, index)
    tensors, objects = alive() - before
    assert tensors <= 0 and objects < 100


def test_a_model_spread_by_a_device_map_scores_the_same(steerable, model_folder, tmp_path):
    import transformers

    first = 0 if torch.cuda.is_available() else "cpu"
    places = {
        "model.embed_tokens": first,
        "model.rotary_emb": first,
        "model.norm": "cpu",
        "lm_head": first,
    }
    places.update(
        {
            f"model.layers.{layer}": (first, first, "disk", "cpu")[layer]
            for layer in range(tiny.DEPTH)
        }
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder, device_map=places, offload_folder=tmp_path
    )
    spread = SteerGuard((model, tiny.tokenizer()))
    pool = [
        SteeringVector(
            "v", {1: tiny.direction(1, planted.WIDTH), 2: tiny.direction(2, planted.WIDTH)}
        )
    ]
    scores = [own.logprobs(pool, ["what is"], [[" the answer"]]) for own in (spread, steerable)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert spread.generate(pool, ["what is"], 5) == steerable.generate(pool, ["what is"], 5)
