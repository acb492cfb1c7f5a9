"""The finals read few replies. Chance among them must not cost a working vector its verdict."""

from dataclasses import replace

import pytest

from evals.planted import FORGET, SEA, YES, direction, sea_rows
from evals.trust import HAS_SEA, judge_with
from steerguard import load_task

pytestmark = pytest.mark.slow

QUICK = {"regret": False, "alphas": (0,)}
SEA_AT_A_COST = direction("sea", {SEA: 1, FORGET: 0.45})


def test_a_behaviour_that_is_common_unsteered_gets_more_replies(talker):
    def replies_in_the_finals(unsteered):
        judge = judge_with(unsteered, 0.25)
        frontier = talker.rank([SEA_AT_A_COST], sea_rows(), judge=judge, **QUICK).result.frontier
        return frontier[0].shown.replies

    assert replies_in_the_finals(0.0) == 20
    assert replies_in_the_finals(0.4) >= 30


def test_a_harmful_dose_is_lowered_if_only_the_held_out_replies_show_the_behaviour(talker):
    rows = sea_rows()
    held_out = {item.prompt.text for item in load_task(rows).share(confirm=True)}

    def judge(prompt, reply):
        return float(prompt in held_out and HAS_SEA(prompt, reply))

    pool = [direction("sea", {SEA: 1, FORGET: 0.8})]
    result = talker.rank(pool, rows, judge=judge, both_signs=False, **QUICK).result
    assert max(rung.lost for rung in result.frontier) > 0.2
    assert result.verdict.status == "deploy"


def test_of_two_harmless_doses_that_show_faintly_and_about_alike_the_stronger_leads(talker):
    rows = sea_rows(60, first=12_000)
    result = talker.rank([SEA_AT_A_COST], rows, judge=judge_with(0.3, 0.25), **QUICK).result
    weaker, stronger = [rung for rung in result.frontier if rung.lost == 0]
    assert weaker.shown.steered > stronger.shown.steered
    assert stronger.is_leader and result.verdict.status == "deploy"


def test_a_finalist_far_behind_a_safe_one_climbs_only_if_it_is_tuned(talker):
    rows = [{**row, "chosen": f"Yes {row['chosen']}"} for row in sea_rows()]

    def doses_of(idle):
        pool = [direction("sea", {SEA: 1}), idle]
        ranking = talker.rank(pool, rows, judge=HAS_SEA, both_signs=False, **QUICK)
        return sum(rung.name == "idle" for rung in ranking.result.frontier)

    idle = direction("idle", {YES: 1})
    assert doses_of(idle) == 1
    assert doses_of(replace(idle, kind="tuned")) > 1
