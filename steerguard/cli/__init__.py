"""The command line. Commands import the library when they run, so `--help` needs no torch."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from steerguard import __version__
from steerguard.cli import building, diagnosing, making, ranking, repairing, serving, vectors
from steerguard.cli.groups import flattened
from steerguard.core.errors import InputError, ServerError

COMMANDS = (
    building.demo,
    making.make,
    building.build,
    building.fit,
    ranking.rank,
    ranking.evaluate,
    ranking.compare,
    repairing.repair,
    serving.export,
    serving.verify,
    vectors.generate,
    vectors.inspect,
    diagnosing.diagnose,
    diagnosing.align,
    diagnosing.report,
)
# These take several words, as a shell glob gives them.
GREEDY_OPTIONS = ("--tasks", "--check")
# New objects between two of Python's collections. Its usual 700 costs a second during imports.
COLLECT_AFTER = 50_000

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in COMMANDS:
    app.command()(flattened(command))


def _version(asked: bool) -> None:
    if asked:
        print(f"steerguard {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    """Choose, repair and export steering vectors, or learn that none works."""


def main(arguments: list[str] | None = None) -> None:
    """Exit 2 for bad input or a server that can't be used, and 1 for a full disk or memory."""
    if arguments is None:  # the process is ours
        gc.set_threshold(COLLECT_AFTER)
        # The last collection would go through all of torch and transformers, for two seconds.
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's reply may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(_spread(sys.argv[1:] if arguments is None else arguments), prog_name="steerguard")
    except (InputError, ServerError, OSError, MemoryError) as error:
        from steerguard.cli.output import complain

        complain(error)
        sys.exit(2 if isinstance(error, InputError | ServerError | PermissionError) else 1)


def _spread(words: list[str]) -> list[str]:
    """Repeat a greedy option before each of its words."""
    spread: list[str] = []
    for word in words:
        if len(spread) > 1 and spread[-2] in GREEDY_OPTIONS and not word.startswith("-"):
            spread.append(spread[-2])
        spread.append(word)
    return spread
