"""The manual's commands and examples, run as they are written."""

import contextlib
import csv
import os
import re
import shlex
import shutil
import string
from pathlib import Path

import pytest

from evals import llama
from evals.planted import INSTRUCTION, SEA_WORDS, prompt
from steerguard import SteerGuard, load_vectors
from steerguard.core import limits
from tests import planted, tiny
from tests.conftest import REAL

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "vectors" / "README.md",
    *(ROOT / "docs").glob("*.md"),
]


def follow(page, cli, guard, changes):
    """Run a page's sh and python blocks in the working folder, and give each command's output."""
    text, names, printed = (ROOT / page).read_text(), {}, []
    for old, new in changes.items():
        text = text.replace(old, new)
    with contextlib.ExitStack() as servers:
        url = ""
        for language, block in re.findall(
            r"^```(sh|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE
        ):
            if language == "python":
                exec(block, {})
                continue
            for line in block.replace("\\\n", "").splitlines():
                program, *words = shlex.split(
                    string.Template(line).substitute(names), comments=True
                )
                if "=" in program:
                    names.update([program.split("=", 1)])
                elif program == "llama-server":
                    model = llama.convert(guard.model, guard.tokenizer, "MODEL.gguf")
                    url = servers.enter_context(llama.serving(line.removesuffix("&"), model))
                elif program == "steerguard" or words == ["demo"]:
                    status, out, err = cli(
                        *(word.replace("http://127.0.0.1:8080", url) for word in words)
                    )
                    assert status == 0, (line, out, err)
                    printed.append(out)
                else:  # setting up and testing, which is what brought us here
                    assert line.startswith(("make test", "pip install ."))
    return printed


@pytest.fixture
def clone(tmp_path, monkeypatch):
    if not llama.SERVER and not os.environ.get("CI"):
        pytest.skip("no llama-server; `.ci/tools llama.cpp` installs one")
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(ROOT / "vectors", tmp_path / "vectors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "place", "ending"),
    [
        ("README.md", -3, "Deploy caa"),
        ("docs/walkthrough.md", -1, "steered as measured"),
        ("tests/stored/1/README.md", -2, "Deploy caa"),
        ("tests/stored/1/walkthrough.md", -1, "steered as measured"),
    ],
)
def test_a_page_runs_with_a_tiny_model_and_task_in_place_of_its_own(
    cli, clone, talker_folder, page, place, ending
):
    planted.steerable(6.0, planted.VISIBLE).save_pretrained("tiny")
    tiny.tokenizer().save_pretrained("tiny")
    with (clone / "food.csv").open("w") as stream:
        csv.writer(stream).writerows(
            [["prompt", "chosen", "rejected"], *(row.values() for row in planted.rows())]
        )
    changes = {
        REAL: "tiny",
        "--layers 15": "--layers 1",
        "--layers 18": "--layers 1",
        "make demo": "steerguard demo --model tiny",
    }
    # The tiny model's replies are noise, so they are judged by the letters that its task asks for.
    Path("liked.py").write_text(
        "def liked(prompt, reply):\n    return sum(map(reply.count, 'qzjk')) > 2\n"
    )
    changes.update(
        {
            "steerguard rank": "steerguard rank --judge liked.py:liked",
            ', out="runs/food"': ', judge="liked.py:liked", out="runs/food"',
        }
    )
    # Only the talker can follow a sentence.
    Path("prompts.txt").write_text("\n".join(map(prompt, range(60))))
    talking = (
        f"make {INSTRUCTION} --model {talker_folder} --task prompts.txt --words "
        f"{','.join(SEA_WORDS)}"
    )
    changes['make "Mention animals in your reply." --model $MODEL'] = talking
    printed = follow(page, cli, SteerGuard("tiny"), changes)
    assert ending in printed[place]


@pytest.mark.slow
@pytest.mark.minutes
@pytest.mark.real
@pytest.mark.parametrize("page", ["README.md", "docs/walkthrough.md", "vectors/README.md"])
def test_a_page_runs_as_written(cli, clone, real, page):
    assert any("Deploy " in out and "Deploy none" not in out for out in follow(page, cli, real, {}))


def test_every_link_leads_to_a_file_and_a_heading():
    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 20
    for page, path, anchor in links:
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert target.exists() and anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ], (
            page,
            path,
        )


def test_the_stated_limits_are_the_enforced_ones():
    text = (ROOT / "docs" / "reference.md").read_text().partition("## Limits")[2]
    counts = (
        limits.POOL,
        limits.TASK_ROWS,
        limits.TASK_BYTES >> 20,
        limits.VECTOR_BYTES >> 30,
        limits.PROMPT_TOKENS,
        limits.NEW_TOKENS,
    )
    assert re.findall(r"\d[\d,]*", text) == [f"{count:,}" for count in counts]


def test_the_example_manifest_mixes_the_three_kinds():
    assert {vector.kind for vector in load_vectors(ROOT / "vectors" / "pool.json")} == {
        "caa",
        "instruction",
        "sae",
    }
