"""The service object: one model, its fitted bases, and every call that needs them."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from steerguard.core.bank import CandidateBank
from steerguard.core.edit import BASELINE, Edit
from steerguard.core.errors import InputError, blaming, validated
from steerguard.core.positions import Window
from steerguard.core.prompt import Prompt, PromptLike, TemplateArgs
from steerguard.core.stamp import Stamp
from steerguard.core.vector import SteeringVector
from steerguard.diagnostics import alignment
from steerguard.diagnostics import protocol as diagnostics
from steerguard.engine.backend import Backend
from steerguard.engine.local import Local
from steerguard.engine.session import Line, Progress, Session, check_reached
from steerguard.evaluation.brief import Brief
from steerguard.evaluation.dosing import TOLERANCE
from steerguard.evaluation.judges.naming import JudgeLike, as_judge
from steerguard.evaluation.judges.rules import Function
from steerguard.extraction.bases import Bases
from steerguard.extraction.basis import FitPlan, fit_basis
from steerguard.extraction.build import BuildSettings, build_pool
from steerguard.formats import load_bank, load_sae
from steerguard.ranking import frontier
from steerguard.ranking import protocol as ranking
from steerguard.ranking.pool import Pool, check_bank
from steerguard.records import Result
from steerguard.records.diagnostics import PARTS, QUICK, AlignResult, AlignSettings, DiagnoseResult, DiagnoseSettings
from steerguard.records.ranking import RankSettings
from steerguard.records.stored import load_result
from steerguard.report.folder import report_files
from steerguard.report.spreadsheets import csv_text
from steerguard.results import Frontier, Ranking
from steerguard.serving.targets import target_named
from steerguard.serving.verify import Verification, verify
from steerguard.storage.files import PathLike
from steerguard.storage.run import ALL_CANDIDATES, QUESTIONS, RESULT, Run
from steerguard.subspace import Basis
from steerguard.tasks import Task, TaskLike, load_task
from steerguard.tasks.embedded import suite
from steerguard.tasks.loading import load_tasks


class SteerGuard:
    """`model` is a hub name, a folder, or your own (model, tokenizer), which is left as it is.

    With `remote`, the model runs on NDIF and no weights are loaded here. `progress(stage, done, total)` is called as
    work goes on. `template_args` go to the chat template. One guard serves any number of calls and threads.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        remote: bool = False,
        device: str | None = None,
        dtype: str | None = None,
        revision: str | None = None,
        progress: Progress | None = None,
        template_args: TemplateArgs | None = None,
    ) -> None:
        source = model if tokenizer is None else (model, tokenizer)
        if not isinstance(source, str | os.PathLike | tuple | list):
            raise InputError("give a hub name, a folder, or your model together with its tokenizer")
        self._backend: Backend
        if remote:
            from steerguard.engine.remote import Remote

            self._backend = Remote(source, revision, device, dtype)
        else:
            self._backend = Local(source, revision, device, dtype)
        self.shape, self.tokenizer = self._backend.shape, self._backend.tokenizer
        self._progress, self._bases = progress, Bases()
        self._codec = self._backend.codec(template_args)

    def with_template_args(self, template_args: TemplateArgs) -> "SteerGuard":
        """A guard on the same loaded model, whose chat template gets these arguments."""
        other = copy.copy(self)
        other._codec = self._backend.codec(template_args)
        return other

    @property
    def model(self) -> Any:
        """The transformers model, for `steer`."""
        if not isinstance(self._backend, Local):
            raise InputError("this needs the model's weights, which a remote run doesn't have; run it on a local model")
        return self._backend.model

    @property
    def stamp(self) -> Stamp:
        """The model's identity, as bases and results record it."""
        return self._session().stamp

    def logprobs(
        self,
        vectors: Sequence[SteeringVector | None],
        prompts: Sequence[PromptLike],
        answers: Sequence[Sequence[str]],
        positions: str = "decode",
        chat: bool | None = False,
        window: Window | None = None,
    ) -> np.ndarray:
        """Summed log-probabilities as [vector, prompt, answer]. `answers[i]` lists prompt i's answers.

        A vector of None is the unsteered model. Where a prompt has fewer answers than others, the rest is NaN.
        """
        if len(prompts) != len(answers) or isinstance(prompts, str) or any(isinstance(own, str) for own in answers):
            raise InputError("answers must hold one list of answers for each prompt")
        session, rows = self._session(), []
        for index, (prompt, own) in enumerate(zip(prompts, answers, strict=True)):
            with blaming(f"prompt {index}"):
                rows.append(session.codec.row(Prompt.of(prompt), own, chat))
        edits = [self._edit(vector, positions, window) for vector in vectors]
        cells = [(edit, row) for edit in edits for row in rows]
        check_reached(cells)
        result = np.full((len(cells), max(map(len, answers), default=0)), np.nan)
        with session.stage("Scoring"):
            scores = session.score(cells)
        for index, own_scores in enumerate(scores):
            result[index, : len(own_scores)] = own_scores
        return result.reshape(len(edits), len(rows), result.shape[1])

    def generate(
        self,
        vectors: Sequence[SteeringVector | None],
        prompts: Sequence[PromptLike],
        new_tokens: int = 64,
        positions: str | None = None,
        window: Window | None = None,
        chat: bool | None = None,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[list[str]]:
        """Replies as [vector][prompt], at each vector's own positions unless others are given. None is unsteered."""
        if new_tokens < 1 or not temperature >= 0 or isinstance(prompts, str):
            raise InputError(
                "generating needs a list of prompts, at least one new token, and a temperature of 0 or more"
            )
        session = self._session()
        tokens = [session.codec.prompt(Prompt.of(prompt), new_tokens, chat) for prompt in prompts]
        edits = [self._edit(vector, positions, window) for vector in vectors]
        if any(edit.first_step >= new_tokens for edit in edits):
            raise InputError(f"the edit reaches no position in a reply of {new_tokens} tokens")
        lines = [Line(edit, prompt, seed) for edit in edits for prompt in tokens]
        with session.stage("Generating"):
            replies = iter(session.generate(lines, new_tokens, temperature))
        return [[session.codec.text(next(replies)) for _ in tokens] for _ in edits]

    def dose(
        self,
        vectors: Sequence[SteeringVector],
        budget: float = 0.1,
        positions: str | None = None,
        tolerance: float = TOLERANCE,
    ) -> list[SteeringVector]:
        """Each vector scaled to `budget` nats of damage, as a ranking would, or to the median state's norm.

        It is dosed at its own positions and window, unless other `positions` are given.
        """
        settings = validated(RankSettings, {"budget": budget})
        placed = [replace(vector, positions=positions, window=None) if positions else vector for vector in vectors]
        return ranking.dosed(self._session(), placed, settings.race_budget, tolerance)

    def fit(
        self,
        layers: Iterable[int],
        tasks: Iterable[TaskLike] | None = None,
        data: PathLike | None = None,
        **plan: Any,
    ) -> Basis:
        """The decode-shared basis at `layers`, on the embedded prompts or on two or more `tasks` of your own.

        `plan` takes rho, tau, m, prompts, tokens, temperature and seed.
        """
        layers = sorted(set(layers))
        self.shape.check_layers(layers)
        if not layers:
            raise InputError("give at least one layer")
        chosen = FitPlan(load_tasks(tasks, data) if tasks else suite(), **plan)
        if chosen == FitPlan():
            return self._bases.at(self._session(), layers)
        return fit_basis(self._session(), layers, chosen)

    def build(
        self,
        task: TaskLike,
        layers: Iterable[int] = (),
        methods: Iterable[str] | None = None,
        instruction: str | Sequence[str] = (),
        sae: PathLike | None = None,
        **settings: Any,
    ) -> list[SteeringVector]:
        """Candidates from the task's select share. `settings` are the other fields of `BuildSettings`."""
        instructions = [instruction] if isinstance(instruction, str) else instruction
        given = {"layers": tuple(layers), "methods": methods and tuple(methods), "instructions": instructions}
        chosen = validated(BuildSettings, {**given, **settings})
        coder = load_sae(sae, self.shape, chosen.layers[0] if len(chosen.layers) == 1 else None) if sae else None
        return build_pool(self._session(), load_task(task), chosen, coder)

    def rank(
        self,
        vectors: Iterable[SteeringVector] | CandidateBank | PathLike,
        task: TaskLike,
        *,
        out: PathLike | None = None,
        force: bool = False,
        basis: Basis | PathLike | None = None,
        judge: JudgeLike | None = None,
        readout: JudgeLike | None = None,
        check: Iterable[TaskLike] | PathLike = (),
        **settings: Any,
    ) -> Ranking:
        """Choose the vector to deploy and its dose, or none. `settings` are the fields of `RankSettings`.

        `judge`, or `readout`, says whether a reply shows the behaviour. `check` has tasks that must not get worse. With
        `out`, the result and the report go to that folder, and so does finished work, from which a rerun resumes.
        """
        chosen = _rank_settings(settings)
        loaded = load_task(task)
        bank = self._bank(vectors)
        pool = Pool.of(bank, self.shape, chosen.strength != "given", chosen.both_signs)
        for group in bank.groups if chosen.target else ():
            target_named(chosen.target or "").check_layers(group.vector(0))
        brief = _brief(loaded, chosen, bank.facts, judge, readout, check)
        session = self._session()
        ranking.check(session, brief, pool.vector(0))
        given = self._given_basis(session, basis, pool.layers)
        contents = sorted(zip(bank.names, bank.digests(), (facts.pool_size for facts in bank.facts), strict=True))
        inputs = (session.key, session.codec.template, contents, brief.digest, given and given.digest)

        def basis_at(layers: Sequence[int]) -> Basis | None:
            return given or (self._bases.at(session, layers) if any(chosen.alphas) else None)

        with Run.open(out, *inputs, force=force) as run:
            ranked = ranking.rank(session.saving_to(run.store), brief, pool, basis_at)
            _complete(ranked.result, session, run)
            if not force:
                _check_repeated(run, ranked.result, brief)
            others = {QUESTIONS: ranked.questions.model_dump_json()}
            if ranked.all_candidates:
                others[ALL_CANDIDATES] = csv_text(ranked.all_candidates)
            _save(run, ranked.result, others)
        return Ranking(ranked.result)

    def evaluate(
        self,
        vector: SteeringVector | PathLike,
        task: TaskLike,
        strength: float | Iterable[float] = (0.5, 1.0, 2.0),
        *,
        out: PathLike | None = None,
        force: bool = False,
        judge: JudgeLike | None = None,
        check: Iterable[TaskLike] | PathLike = (),
        **settings: Any,
    ) -> Frontier:
        """What `vector` shows and breaks at each `strength`, by `rank`'s checks and with its settings.

        It steers its own positions, unless others are given.
        """
        strengths = frontier.checked_strengths(strength)
        loaded = load_task(task)
        bank = self._bank([vector] if isinstance(vector, SteeringVector) else vector)
        if len(bank) != 1:
            raise InputError(f"there are {len(bank):,} vectors, and `evaluate` takes one; `rank` chooses among several")
        check_bank(bank, self.shape)
        steering = bank[0]
        if not (settings.get("positions") or settings.get("target")):
            settings = {"window": steering.window, **settings, "positions": steering.positions}
        brief = _brief(loaded, _rank_settings({**settings, "strength": "given"}), [steering], judge, None, check)
        session = self._session()
        ranking.check(session, brief, steering)
        inputs = ("evaluate", session.key, session.codec.template, steering.digest, strengths, brief.digest)
        with Run.open(out, *inputs, force=force) as run:
            result = frontier.evaluate(session.saving_to(run.store), brief, steering, strengths)
            _complete(result, session, run)
            if not force:
                _check_repeated(run, result, brief)
            _save(run, result)
        return Frontier(result)

    def diagnose(
        self,
        layers: Iterable[int],
        tasks: Iterable[TaskLike] | None = None,
        *,
        out: PathLike | None = None,
        force: bool = False,
        full: bool = False,
        only: Iterable[str] | None = None,
        data: PathLike | None = None,
        vector: SteeringVector | None = None,
        vector_task: TaskLike | None = None,
        **settings: Any,
    ) -> DiagnoseResult:
        """Test H1 to H3 at each of `layers`. With `vector` and its `vector_task`, also diagnose its repair."""
        parts = tuple(only) if only else PARTS if full else QUICK
        chosen = validated(DiagnoseSettings, {"layers": tuple(dict.fromkeys(layers)), "parts": parts, **settings})
        loaded = load_tasks(tasks, data) if tasks else suite()
        repair = None if vector_task is None else load_task(vector_task)
        session = self._session()
        diagnostics.check(session, loaded, chosen, vector, repair)
        contents = (
            [(name, task.digest) for name, task in loaded.items()],
            vector and vector.digest,
            repair and repair.digest,
        )
        with Run.open(out, session.key, session.codec.template, contents, chosen.spelled, force=force) as run:
            result = diagnostics.diagnose(session.saving_to(run.store), loaded, chosen, vector, repair)
            _complete(result, session, run)
            _save(run, result)
        return result

    def align(
        self,
        *,
        out: PathLike | None = None,
        force: bool = False,
        basis: Basis | PathLike | None = None,
        **settings: Any,
    ) -> AlignResult:
        """Weight-space alignment between heads, within them, and with the shared basis. It needs local weights."""
        chosen, model, session = validated(AlignSettings, settings), self.model, self._session()
        self.shape.check_layers([*(chosen.layers or ()), chosen.basis_layer or 0])
        given = self._given_basis(session, basis, [] if chosen.basis_layer is None else [chosen.basis_layer])
        layer = chosen.basis_layer
        if layer is None:
            layer = min(given.layers) if given else self.shape.depth // 3
        heads = alignment.heads_of(model, chosen, self.shape.depth)
        with Run.open(out, session.key, chosen.spelled, given and given.digest, force=force) as run:
            result = alignment.align(session, heads, (given or self._bases.at(session, [layer]))[layer], layer, chosen)
            _complete(result, session, run)
            _save(run, result)
        return result

    def verify(self, vector: SteeringVector, url: str, key: str | None = None) -> Verification:
        """Whether the llama.cpp server at `url` applies `vector` as it was measured."""
        return verify(self._session(), vector, url, key)

    def _session(self) -> Session:
        return Session.open(self._backend, self._codec, self._progress)

    def _bank(self, vectors: Iterable[SteeringVector] | CandidateBank | PathLike) -> CandidateBank:
        if isinstance(vectors, str | os.PathLike):
            return load_bank(vectors, self)
        return vectors if isinstance(vectors, CandidateBank) else CandidateBank(vectors)

    def _edit(self, vector: SteeringVector | None, positions: str | None, window: Window | None) -> Edit:
        if vector is None:
            return BASELINE
        vector.check_fits(self.shape)
        return Edit.steering(vector, positions, window)

    def _given_basis(self, session: Session, basis: Basis | PathLike | None, layers: Sequence[int]) -> Basis | None:
        """The user's basis, checked against the model, and completed with default fits at the layers that it lacks."""
        if basis is None:
            return None
        loaded = basis if isinstance(basis, Basis) else Basis.load(basis)
        with blaming("the basis" if loaded is basis else basis):
            loaded.check_model(session.stamp)
        missing = [layer for layer in layers if layer not in loaded.layers]
        fitted = self._bases.at(session, missing).layers if missing else {}
        return Basis(loaded.model, loaded.settings, {**loaded.layers, **fitted})


def _complete(result: Result, session: Session, run: Run) -> None:
    """Note in the record how it was made."""
    result.inputs = run.inputs
    result.plan = session.plan
    result.template_args = session.codec.template_args


def _save(run: Run, result: Result, others: Mapping[str, str] | None = None) -> None:
    if run.folder:
        run.save(result.model_dump_json(indent=1), {**(others or {}), **report_files(result)})


def _check_repeated(run: Run, result: Result, brief: Brief) -> None:
    """The user's function may read any data, so only its result shows whether it has changed."""
    if not (isinstance(brief.judge, Function) and run.folder and (run.folder / RESULT).exists()):
        return
    if load_result(run.folder).model_dump_json() != result.model_dump_json():
        raise InputError(
            f"{run.folder / RESULT}: holds a finished result, and the readout now gives another. Choose another "
            "--out, or pass --force to replace it; the saved replies are reused"
        )


def _brief(
    task: Task,
    settings: RankSettings,
    vectors: Sequence[SteeringVector],
    judge: JudgeLike | None,
    readout: JudgeLike | None,
    check: Iterable[TaskLike] | PathLike,
) -> Brief:
    if judge is not None and readout is not None:
        raise InputError("`readout` is another name for `judge`; give one of them")
    sources = [check] if isinstance(check, str | os.PathLike | Task) else check
    checks = tuple(replace(loaded, name=name) for name, loaded in load_tasks(sources).items())
    return Brief.of(task, settings, vectors, as_judge(readout if judge is None else judge), checks)


def _rank_settings(given: dict[str, Any]) -> RankSettings:
    """With a target, the positions default to that engine's, and must be ones that it can steer."""
    if not given.get("target"):
        return validated(RankSettings, given)
    target = target_named(given["target"])
    settings = validated(RankSettings, {"positions": target.positions[0], **given, "target": target.name})
    if not target.can_steer(settings.positions, settings.window):
        raise InputError(
            f"{target.name} steers only {' or '.join(map(repr, target.positions))} positions, with no window"
        )
    return settings
