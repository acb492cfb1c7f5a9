import ast
import subprocess
import sys
from pathlib import Path

import pytest

from steerguard.candidates.settings import BuildSettings
from steerguard.engine import jobs
from steerguard.fitting.basis import FitPlan
from steerguard.records.diagnostics import AlignSettings, DiagnoseSettings
from steerguard.records.ranking import RankSettings
from steerguard.service import keywords

ON_THE_SERVER = {"__future__", "collections", "math", "typing", "torch", "nnsight"}


def test_jobs_import_only_what_a_server_has():
    imported = set()
    for path in Path(jobs.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    outside = {name.partition(".")[0] for name in imported if not name.startswith(jobs.__name__)}
    assert {"torch", "nnsight"} <= outside <= ON_THE_SERVER


@pytest.mark.parametrize(
    ("typed", "settings", "named_apart"),
    [
        (keywords.RankKeywords, RankSettings, set()),
        (keywords.BuildKeywords, BuildSettings, {"layers", "methods", "instructions"}),
        (keywords.FitKeywords, FitPlan, {"tasks"}),
        (keywords.DiagnoseKeywords, DiagnoseSettings, {"layers", "parts"}),
        (keywords.AlignKeywords, AlignSettings, set()),
    ],
)
def test_an_editor_is_offered_every_setting(typed, settings, named_apart):
    assert typed.__optional_keys__ == settings.model_fields.keys() - named_apart


def test_help_answers_without_torch():
    script = """
import sys, steerguard.cli
try:
    steerguard.cli.main(["rank", "--help"])
finally:
    print("torch" in sys.modules)
"""
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "--task" in out and "--device" in out and out.endswith("False\n")


@pytest.mark.slow
def test_libraries_that_few_calls_need_are_not_imported_with_the_guard():
    script = "import sys; from steerguard import SteerGuard; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "steerguard.diagnostics.contents" in imported
    assert not {"scipy.stats", "sklearn", "matplotlib", "pandas"} & set(imported)


@pytest.mark.slow
def test_a_program_can_still_use_anyio_after_importing_the_guard():
    # In a process of its own, since pytest imports anyio first.
    script = (
        "from steerguard import SteerGuard; import nnsight; "
        "import anyio.streams.file, anyio.streams.tls; print(anyio.connect_tcp.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "connect_tcp\n"
