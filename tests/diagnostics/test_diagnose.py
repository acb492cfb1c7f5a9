import functools

import numpy as np
import pytest
import torch

from steerguard import SteerGuard, fit_subspace
from steerguard.core.edit import BASELINE, Edit
from steerguard.diagnostics import ablations, patchback
from steerguard.diagnostics.contents import probe, split_by_readout
from steerguard.diagnostics.controls import ALPHA_MATCH, K_MATCH, matched_controls
from steerguard.diagnostics.site import Site
from steerguard.diagnostics.study import Study
from steerguard.engine.session import Session
from steerguard.engine.text import Row
from steerguard.records.diagnostics import DiagnoseSettings
from steerguard.report import views
from steerguard.subspace import Spectrum
from steerguard.subspace.geometry import similarity
from steerguard.subspace.moments import task_moments
from steerguard.tasks.embedded import suite
from tests import planted


@functools.cache
def diagnosed(answer_in_shared, prefill_differs, **options):
    model, tokenizer, tasks = planted.circuit(answer_in_shared, prefill_differs)
    return SteerGuard((model, tokenizer)).diagnose([0], tasks, draws=39, **options)


def table(result, key):
    return next(own for own in (*result.layers[0].tables, *result.tables) if own.key == key)


def test_h2_is_supported_where_the_answer_runs_through_the_planted_subspace():
    result = diagnosed(True, False)
    assert (result.layers[0].size, result.h1.status, result.h2.status) == (
        4,
        "supported",
        "supported",
    )
    assert table(result, "h2-arms").rows[0]["cost (points)"].mean == pytest.approx(50, abs=5)


@pytest.mark.slow
def test_h2_is_not_supported_where_the_planted_subspace_is_inert():
    result = diagnosed(False, False)
    assert (result.layers[0].size, result.h1.status, result.h2.status) == (
        4,
        "supported",
        "not supported",
    )
    assert table(result, "h2-tasks").column("counts") == ["yes"] * 4


def test_h3_is_supported_only_where_prefill_and_decode_subspaces_differ():
    differing, same = diagnosed(True, True), diagnosed(True, False)
    assert (differing.h3.status, same.h3.status) == ("supported", "not supported")
    assert table(differing, "h3-angles").rows[0]["mean"] > 70
    assert table(same, "h3-angles").rows[0]["mean"] < 25


def test_tasks_at_chance_are_flagged_and_leave_h2_inconclusive():
    result = diagnosed(True, True)  # with no answer prefix, this model can't see its cue
    assert result.h2.status == "inconclusive" and "at chance" in result.h2.reason
    assert set(table(result, "h2-tasks").column("counts")) == {"no: at chance"}


def test_patching_back_the_items_own_state_rescues_it_and_controls_do_not():
    rescued = {
        row["patch"]: row["rescued"].mean
        for row in table(diagnosed(True, False), "h2-patchback").rows
    }
    assert rescued[patchback.EVERY_STEP] == rescued[patchback.FIRST_STEP] == 1
    assert rescued["control: a non-shared subspace"] < 0.2 and 0.2 < rescued["another item"] < 0.8


def test_an_empty_shared_set_is_a_result():
    result = diagnosed(True, False, tau=0.6)
    assert [own.status for own in (result.h1, result.h2, result.h3)] == ["inconclusive"] * 3


@pytest.fixture(scope="module")
def site(guard):
    return Site(Study(guard._session(), suite(), DiagnoseSettings(layers=(1,), tau=0.03), [1]), 1)


def test_alpha_zero_is_the_baseline_and_a_full_patch_restores_it(site):
    session, q, row = site.study.session, site.subspace.basis, Row((0, 40, 50), ((60, 70, 80),))
    shared = session.record([row], [1])[0][0, :-1] @ q @ q.T
    edits = [
        BASELINE,
        Edit.ablation(1, q, 0.0),
        patchback.patched(site, shared),
        patchback.patched(site, shared[:1]),
        Edit.ablation(1, q),
    ]
    plain, none, restored, partly, ablated = np.concatenate(
        session.score([(edit, row) for edit in edits])
    )
    assert none == pytest.approx(plain, abs=1e-4) and restored == pytest.approx(plain, abs=1e-4)
    assert min(abs(partly - plain), abs(ablated - plain), abs(ablated - partly)) > 0.01


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("alpha", [0.5, 1.0])
def test_a_matched_controls_energy_is_within_5_percent_or_flagged(seed, alpha):
    states, basis = planted.task_states(seed, shared=3)
    # In half of the cases, a mean inside Q that no control can match.
    states = {
        name: own - own.mean(0) + 3 * basis[:, 0] * (seed % 2) for name, own in states.items()
    }
    spectrum = Spectrum(task_moments(states))
    subspace = spectrum.subspace()

    def removed(q, scale):
        return np.mean(
            [float((scale * own @ q.double()).square().sum(1).mean()) for own in states.values()]
        )

    controls = matched_controls(spectrum, subspace, alpha)
    for control in controls.values():
        ratio = removed(control.basis, control.alpha) / removed(subspace.basis, alpha)
        assert control.reached == pytest.approx(ratio, rel=1e-4)
        assert control.matched == (abs(ratio - 1) <= 0.05)
        assert ("FAILED" in control.remark) != control.matched
        assert (control.basis.T @ subspace.basis).abs().max() < 1e-5
    assert controls[ALPHA_MATCH].matched
    assert not (seed % 2 and alpha == 1 and controls[K_MATCH].matched)


def test_a_leave_one_out_basis_never_saw_its_task(site):
    fits = ablations.left_out_bases(site)
    assert len(fits) == 7
    for task, (_, subspace) in fits.items():
        others = fit_subspace(
            {name: own for name, own in site.moments.items() if name != task}, tau=0.03
        )
        assert task not in subspace.tasks and torch.equal(subspace.basis, others.basis)
        assert not torch.equal(subspace.components[:, 0], site.subspace.components[:, 0])


@pytest.mark.parametrize("width", [32, 4096])
def test_no_question_that_a_basis_was_fitted_on_is_scored(guard, monkeypatch, width):
    monkeypatch.setattr(guard._backend, "shape", guard.shape.model_copy(update={"width": width}))
    read = []
    record = Session.record
    monkeypatch.setattr(Session, "record", lambda *call: read.extend(call[1]) or record(*call))
    study = Study(guard._session(), suite(), DiagnoseSettings(layers=(1,)), [1])
    fitted = {own.prompt for own in (*study.lines, *(study.prefill and read))}
    scored = [item.prompt for task in study.battery.questions for item in study.battery.items(task)]
    assert len(scored) == 448
    assert len(read) >= 512
    assert fitted.isdisjoint(map(study.session.codec.prompt, scored))


@pytest.mark.slow
def test_a_test_too_small_to_show_an_effect_is_inconclusive_and_says_what_it_needs():
    few = diagnosed(False, False, questions=12).h2
    assert few.status == "inconclusive" and "48 questions from 4 of 4 tasks" in few.reason
    needed = int(few.reason.rpartition("--questions ")[2].rstrip("."))
    assert diagnosed(False, False, questions=needed).h2.status == "not supported"


def test_q_out_is_the_part_that_reads_out_and_a_probe_finds_only_what_is_there():
    q, rng = torch.eye(8)[:, :4], np.random.default_rng(0)
    out, core = split_by_readout(
        q, torch.tensor([[9.0, 1, 1, 0, 5, 0, 0, 0], [9.0, -1, -1, 0, -5, 0, 0, 0]])
    )
    assert similarity(out, torch.tensor([[0.0, 1, 1, 0, 0, 0, 0, 0]]).T / 2**0.5) == pytest.approx(
        1
    )
    assert core.shape[1] == 3
    features, replies = rng.normal(size=(800, 3)), np.arange(800) // 10
    assert (
        probe(features, features[:, 0] > 1, replies)
        > 0.98
        > 0.6
        > probe(features, rng.random(800) < 0.2, replies)
    )


def test_the_findings_say_what_they_rest_on_and_what_they_mean_for_repair():
    causal, inert = diagnosed(True, False), diagnosed(False, False)
    assert (causal.h2.tasks, causal.h2.questions, causal.h1.tasks) == (4, 160, 4)
    meaning, _, about_h2, _ = views.headlines(causal)
    assert meaning.text.startswith("Repair is worth trying at layer 0.")
    assert about_h2.text.endswith("This rests on 160 questions from 4 tasks.")
    assert views.headlines(inert)[0].text.startswith("Expect little from repair")
    assert "changes nothing" in views.headlines(diagnosed(True, False, tau=0.6))[0].text


def test_only_picks_some_parts():
    only = diagnosed(True, False, only=("h1",))
    assert (only.h1, only.h2, only.h3) == (diagnosed(True, False).h1, None, None)
