"""Each further part of `--full`, on a model whose answers run through coordinate 0 of Q."""

import pytest
import torch

from steerguard import SteerGuard, SteeringVector, findings
from steerguard.report import html
from tests import planted

# Without coordinate 0 the model always says Yes, which is right half of the time.
HALF = pytest.approx(50, abs=6)
NOTHING = pytest.approx(0, abs=6)


def rows_of(kind, part, prefill_differs=False, change=lambda tasks: tasks):
    model, tokenizer, tasks = planted.circuit(True, prefill_differs)
    result = SteerGuard((model, tokenizer)).diagnose([0], change(tasks), only=[part], draws=39)
    assert kind.title in html.page(result).replace("&#39;", "'")
    return kind.read([*result.layers[0].tables, *result.tables])


def test_the_subspace_is_found_at_each_layer_and_temperature():
    layers = rows_of(findings.AtLayer, "stability")
    assert [(row.layer, row.shared, row.status) for row in layers] == [
        (0, 4, "supported"),
        (1, 4, "supported"),
    ]
    for row in rows_of(findings.AtTemperature, "stability"):
        assert row.similarity > 0.95 and row.mean_angle < 15 and row.chance_angle > 70


def test_the_cost_comes_with_full_removal_and_never_with_the_control():
    by_alpha = {row.alpha: row for row in rows_of(findings.AtAlpha, "sweep")}
    assert by_alpha[0].margin_lost.mean == pytest.approx(0, abs=1e-4)
    assert by_alpha[0.25].cost.mean == NOTHING and by_alpha[1].cost.mean == HALF
    # Past full removal the cue is reversed.
    assert by_alpha[1.25].cost.mean > 90
    assert all(row.control_cost.mean == NOTHING for row in by_alpha.values())


def test_a_basis_from_the_other_tasks_removes_the_answer_too():
    *tasks, pooled = rows_of(findings.LeftOutCosts, "loto")
    assert len(tasks) == 4 and all(row.shared_cost.mean > 40 for row in tasks)
    assert pooled.shared_cost.mean == HALF and pooled.k_matched_cost.mean == NOTHING


@pytest.mark.slow
def test_only_the_readout_that_the_model_can_give_is_above_chance():
    def as_choices(tasks):
        return [
            [
                {"prompt": row["prompt"], "choices": ["Yes", "No"], "answer": row["chosen"]}
                for row in rows
            ]
            for rows in tasks
        ]

    by_readout = {
        row.readout: row for row in rows_of(findings.Readout, "readouts", False, as_choices)
    }
    assert by_readout["label"].tasks_above_chance == "0 of 4"
    assert by_readout["option text"].tasks_above_chance == "4 of 4"
    assert by_readout["option text"].shared_cost.mean == HALF


def test_forced_replies_lose_their_answer_and_free_ones_have_none():
    rows = {(row.format, row.removed): row for row in rows_of(findings.Generation, "generation")}
    assert rows["free", "baseline"].extracted == 0
    assert (
        rows["forced", "baseline"].accuracy.mean
        == rows["forced", "alpha-matched"].accuracy.mean
        == 1
    )
    assert rows["forced", "shared"].cost.mean >= 50


@pytest.mark.slow
def test_the_part_that_reads_out_is_coordinate_0_and_carries_the_whole_cost():
    parts = {row.removed: row for row in rows_of(findings.Part, "contents")}
    assert (parts["Q_out"].rank, parts["Q_core"].rank) == (1, 3)
    assert parts["Q_out"].cost.mean == HALF and parts["Q_core"].cost.mean == NOTHING
    labels = rows_of(findings.Vocabulary, "contents")[0]
    assert labels.out > 0.5 and labels.core < 0.01


@pytest.mark.slow
def test_the_prefill_basis_misses_the_answer_under_other_conditions_too():
    rows = rows_of(findings.Variation, "transfer", prefill_differs=True)
    lost = {(row.run, row.basis): row.margin_lost.mean for row in rows}
    for run in ("equal numbers of states", "rank 16"):
        assert lost[run, "decode"] > 1 and lost[run, "prefill"] == pytest.approx(0, abs=0.01)


def test_repair_takes_the_shared_part_of_a_vector_and_its_effect_with_it():
    model, tokenizer, tasks = planted.circuit(True, False)
    # Coordinate 0 says Yes, and coordinate 90 does nothing.
    vector = SteeringVector("yes", {0: 0.3 * torch.eye(96)[0] + 0.4 * torch.eye(96)[90]})
    wants_yes = [{**row, "chosen": "Yes up0", "rejected": "No up0"} for row in tasks[0]]
    guard = SteerGuard((model, tokenizer))
    result = guard.diagnose([0], tasks, only=["h1"], draws=19, vector=vector, vector_task=wants_yes)
    rows = {(row.removed, row.alpha): row for row in findings.Repair.read(result.tables)}
    whole = rows["nothing", 0].effect.mean
    assert whole > 0.1 and rows["shared", 1].effect.mean < whole / 10
    for removed in ("shared", "shrunk to the same norm"):
        assert rows[removed, 1].norm == pytest.approx(0.4, abs=0.01)
    assert rows["shrunk to the same norm", 1].effect.mean == pytest.approx(0.8 * whole, rel=0.1)
    assert "your vector lowers its margin" in html.page(result)
