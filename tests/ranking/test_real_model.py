"""Whole rankings on SmolLM2."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from evals.common import random_vectors
from steerguard import demo_rows, load_vectors

pytestmark = [pytest.mark.slow, pytest.mark.minutes, pytest.mark.real]
ROWS, QUICK = demo_rows(), {"regret": False, "alphas": (0,), "tolerance": 0.2}


@pytest.fixture(scope="module")
def caa(real):
    return real.build(demo_rows(), [20], variants=0)[0]


def test_caa_wins_among_random_vectors_in_any_order_and_at_any_scale(real, caa):
    pool = [
        caa,
        replace(caa * 0.001, name="small"),
        replace(caa * 1000, name="vast"),
        *random_vectors(7, 15, 576),
    ]
    result = real.rank(pool, ROWS, **QUICK).result
    assert (result.verdict.winner, result.verdict.tied) == (caa.name, ["small", "vast"])
    assert real.rank(pool[::-1], ROWS, **QUICK).result == result
    assert [own.norm for own in real.dose(pool[:3])] == pytest.approx(
        [result.candidates[0].dose] * 3, rel=1e-3
    )


def test_forty_eight_random_vectors_get_none(real):
    assert real.rank(random_vectors(48, 15, 576), ROWS, **QUICK).verdict.status == "none"


def test_a_task_labelled_by_coin_flips_gets_none(real, caa):
    coin = random.Random(0)
    rows = [
        {**row, "chosen": row["rejected"], "rejected": row["chosen"]}
        if coin.random() < 0.5
        else row
        for row in ROWS
    ]
    assert (
        real.rank([caa, *real.build(rows, [15], variants=0)], rows, **QUICK).verdict.status
        == "none"
    )


def test_one_ranking_takes_every_tools_sample_with_our_own_kinds(real, caa, corpus):
    samples = load_vectors(corpus / "samples", real)
    examples = load_vectors(Path(__file__).parents[2] / "vectors" / "pool.json", real)
    result = real.rank([*samples, *examples, replace(caa, name="tone")], ROWS, **QUICK).result
    print(len(result.candidates), result.verdict.sentence)
    assert len(result.candidates) == len(samples) + len(examples) + 1
    assert result.verdict.status == "deploy"
    assert not any(own.failure for own in result.candidates)
