"""Export a finished run for an engine, confirming it again where that engine steers other positions."""

from collections.abc import Callable
from pathlib import Path

from steerguard.core.errors import InputError, blaming
from steerguard.formats import side_file
from steerguard.formats.side_file import SideFile
from steerguard.guard import SteerGuard
from steerguard.ranking.protocol import Ranking
from steerguard.ranking.readouts import ExtractedAnswer, Readout, WordList, describe
from steerguard.records import stored
from steerguard.serving.export import write_export
from steerguard.serving.targets import Target, target_for, target_named
from steerguard.storage import files
from steerguard.storage.run import PAGE, QUESTIONS, RESULT, WORK


def export(
    run: files.PathLike,
    out: files.PathLike,
    format: str | None = None,
    *,
    guard: SteerGuard | Callable[[str], SteerGuard] = SteerGuard,
    readout: Readout | None = None,
    allow_none: bool = False,
    force: bool = False,
) -> SideFile:
    """Write the run's winner to `out`, and a side file beside it.

    `guard`, or a function that makes one from the run's model name, is used only to confirm again. So is `readout`,
    for a run that was ranked by a function of yours. `allow_none` exports a leader that did not pass.
    """
    path, ranking = Path(out), Ranking(stored.load_ranking(run))
    folder, settings = Path(run).parent if Path(run).is_file() else Path(run), ranking.result.settings
    target = target_named(format) if format else target_for(path, settings.target)
    target.check_path(path)
    target.check_layers(ranking.best)
    for written in (path, side_file.path_for(path)):
        files.check_free(written, force, [folder / name for name in (RESULT, QUESTIONS, WORK, PAGE)])
    refusal = f"{run}: the verdict is `none`, so there is no winner."
    if (ranking.winner or allow_none) and not target.can_steer(settings.positions, settings.window):
        ranking = _confirm_again(folder, ranking, target, guard, readout)
        refusal = f"{run}: {target.name} steers {target.positions[0]!r} positions, and the winner fails there."
    if not ranking.winner and not allow_none:
        raise InputError(f"{refusal} {ranking.verdict.sentence} To export it all the same, pass --allow-none")
    return write_export(ranking, target, path)


def _confirm_again(
    folder: Path,
    ranking: Ranking,
    target: Target,
    guard: SteerGuard | Callable[[str], SteerGuard],
    readout: Readout | None,
) -> Ranking:
    """A ranking of this one vector, dosed afresh, that still has to beat the chance level of the pool that it won."""
    result = ranking.result
    task = stored.load_questions(folder, result)
    # A function is never loaded on a result file's word.
    if result.readout == "extracted":
        readout = ExtractedAnswer()
    elif result.words:
        readout = WordList(result.words)
    if describe(readout)[0] != result.readout:
        raise InputError(
            f"{folder}: it was ranked by {result.readout}; give that --readout to confirm it for {target.name}"
        )
    guard = guard if isinstance(guard, SteerGuard) else guard(result.model.name)
    with blaming(folder):
        if not result.model.same_model(guard.stamp):
            raise InputError(f"it was ranked on {result.model.name}, and {guard.shape.name} has other weights")
    guard = guard.with_template_args(result.template_args)
    changes = {"positions": target.positions[0], "window": None, "target": target.name, "wording": None}
    settings = {**dict(result.settings), **changes, "alphas": (0.0,), "both_signs": False, "regret": False}
    again = guard.rank(
        [ranking.best], task, out=folder / "targets" / target.positions[0], force=True, readout=readout, **settings
    )
    # Passing here doesn't undo a `none` from the first look at the same questions.
    if not ranking.winner:
        again.result.verdict.status, again.result.verdict.winner = "none", None
    return again
