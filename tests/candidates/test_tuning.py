"""Tuning, `make` and sums of vectors, on the planted talker."""

import json
import random
from dataclasses import replace

import pytest
import torch

from evals.common import random_vectors
from evals.planted import (
    END,
    FILLERS,
    FORGET,
    INSTRUCTION,
    ONE,
    SEA,
    SEA_WORDS,
    WIDTH,
    YES,
    direction,
    prompt,
    sea_rows,
)
from steerguard import InputError, SteerGuard, WordList, load_task, load_vectors, save_vector, steer
from steerguard.candidates.tuning.descent import STEPS
from steerguard.engine.session import Session
from steerguard.engine.work import Generating
from steerguard.tasks.embedded import closed_questions

ROWS = sea_rows()
PROMPTS = [prompt(number) for number in range(60)]
HAS_SEA = WordList(SEA_WORDS)
QUICK = {"regret": False, "alphas": (0,)}
COSTLY = direction("costly", {SEA: 1, FORGET: 1.6})


def seen(guard, vector):
    """The share of replies with the sea, and of held-out facts that are kept."""
    (replies,) = guard.generate([vector], [prompt(900 + n) for n in range(60)], 30, temperature=0.7)
    items = closed_questions("confirm")
    (answers,) = guard.generate([vector], [item.prompt.text for item in items], 1)
    kept = sum(answer == item.answers[0] for item, answer in zip(items, answers, strict=True))
    return sum(HAS_SEA("", reply) for reply in replies) / len(replies), kept / len(items)


def summed(vector):
    """The talker's second block does nothing, so its layers add up."""
    return sum(vector.layers.values())


@pytest.fixture(scope="module")
def tuned(talker):
    return talker.tune(COSTLY, ROWS, judge=HAS_SEA)


def test_tuning_a_vector_keeps_its_behaviour_and_gives_back_the_facts(talker, tuned):
    shows, kept = seen(talker, tuned)
    rising = (seen(talker, COSTLY * (step / 2)) for step in range(6, 14))
    kept_at_equal_share = next(facts for share, facts in rising if share >= shows - 0.1)
    assert shows > 0.5 and kept > 0.9 and kept_at_equal_share < 0.6
    assert (tuned.name, tuned.kind) == ("costly-tuned", "tuned") and tuned.read


@pytest.mark.slow
@pytest.mark.parametrize("source", [{"instruction": INSTRUCTION, "task": PROMPTS}, {"task": ROWS}])
def test_tuning_from_an_instruction_or_from_pairs_finds_the_planted_direction(talker, source):
    rows = source["task"]
    if rows is ROWS:
        # Only then do the two sides' states differ along the sea's direction.
        rows = [{**row, "chosen": f"{INSTRUCTION} {row['chosen']}"} for row in rows]
    vector = talker.tune(None, **{**source, "task": rows}, judge=HAS_SEA)
    shows, kept = seen(talker, vector)
    sizes = summed(vector).abs()
    # Less of the constant scales up the rest, which is how the talker learns cooled lessons.
    sizes[ONE] = 0
    assert int(sizes.argmax()) == SEA and shows > 0.4 and kept > 0.9


@pytest.mark.slow
def test_tuning_repeats_under_one_seed_shows_progress_and_resumes(
    talker_folder, tuned, monkeypatch
):
    class Killed(Exception):
        pass

    def kill_halfway(stage, done, total):
        if stage == "Tuning" and done == total // 2:
            raise Killed

    with pytest.raises(Killed):
        SteerGuard(str(talker_folder), dtype="float32", progress=kill_halfway).tune(
            COSTLY, ROWS, judge=HAS_SEA
        )
    guard = SteerGuard(str(talker_folder), dtype="float32")
    runner = type(guard._session().runner)
    steps = []
    run = runner._run_within_memory
    monkeypatch.setattr(
        runner, "_run_within_memory", lambda *call: steps.append(call[1].__name__) or run(*call)
    )
    assert guard.tune(COSTLY, ROWS, judge=HAS_SEA).digest == tuned.digest
    assert steps == ["gradient"] * (STEPS // 2)
    assert guard.tune(COSTLY, ROWS, judge=HAS_SEA, seed=1).digest != tuned.digest


@pytest.mark.slow
def test_the_embedded_questions_are_answered_once_and_a_damaged_cache_changes_nothing(
    talker, tuned, tmp_path, monkeypatch
):
    def decoded_lines():
        counts = []
        monkeypatch.setattr(
            Generating, "request", lambda work, lines: counts.append(len(lines)) or ask(work, lines)
        )
        assert talker.tune(COSTLY, ROWS, judge=HAS_SEA).digest == tuned.digest
        return sum(counts)

    ask = Generating.request
    monkeypatch.setenv("STEERGUARD_CACHE", str(tmp_path))
    first = decoded_lines()
    assert first - decoded_lines() >= len(closed_questions("tuning"))
    (tmp_path / "embedded.sqlite").write_bytes(b"not a database" * 100)
    assert decoded_lines() == first


def cued(count):
    labels = ("Yes", "No")
    return [
        {
            "prompt": f"{prompt(n)} {('up', 'down')[n % 2]}",
            "chosen": labels[n % 2],
            "rejected": labels[1 - n % 2],
        }
        for n in range(count)
    ]


@pytest.mark.slow
def test_tuning_reads_no_held_out_question_and_keeps_the_users_tasks(talker, monkeypatch):
    read = set()
    gradient = Session.teacher_gradient

    def noting(session, edit, lessons, weights):
        read.update(lesson.row.prompt for lesson in lessons)
        return gradient(session, edit, lessons, weights)

    monkeypatch.setattr(Session, "teacher_gradient", noting)
    # The teacher says Yes now and then, so only the user's task stands against that.
    vector = direction("v", {SEA: 1, YES: 2})
    careless, careful = (
        talker.tune(vector, ROWS, judge=HAS_SEA, check=check) for check in ((), [cued(120)])
    )
    assert abs(summed(careful)[YES]) < 0.8 * abs(summed(careless)[YES])
    items = [item for rows in (ROWS, cued(120)) for item in load_task(rows).items if item.confirms]
    items += closed_questions("confirm") + closed_questions("select")
    codec = talker._session().codec
    assert len(read) > 100 and read.isdisjoint(codec.prompt(item.prompt) for item in items)


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "keeps_all"), [(1, True), (-2, False)])
def test_a_teacher_of_short_replies_has_even_the_latest_answers_kept(
    talker, monkeypatch, ending, keeps_all
):
    counts = []

    def counted(session, start, norms, wanted, kept, seed):
        counts.append(len(kept[0]))
        return start

    monkeypatch.setattr("steerguard.candidates.tuning.tuner.descend", counted)
    talker.tune(direction("v", {SEA: 1, END: ending}), ROWS, judge=HAS_SEA)
    (count,) = counts
    assert (count >= len(closed_questions("tuning"))) == keeps_all


@pytest.mark.slow
def test_tuning_respects_positions_and_layers(talker):
    tuned = talker.tune(instruction=INSTRUCTION, task=PROMPTS, judge=HAS_SEA, target="llama.cpp")
    assert (tuned.positions, list(tuned.layers)) == ("all", [1])
    tuned = talker.tune(replace(COSTLY, window=(0, 9)), layers=[0])
    assert (tuned.window, list(tuned.layers)) == ((0, 9), [0])
    with pytest.raises(InputError, match="can't steer block 0"):
        talker.tune(COSTLY, target="llama.cpp")
    with pytest.raises(InputError, match="nothing to tune toward"):
        talker.tune()


@pytest.mark.slow
def test_rank_tunes_a_finalist_that_shows_but_does_harm_and_says_what_that_gained(talker):
    untuned = talker.rank([COSTLY], ROWS, judge=HAS_SEA, tune=False, **QUICK).verdict
    assert untuned.status == "none" and "--no-tune" in untuned.advice[0]
    ranking = talker.rank([COSTLY, *random_vectors(70, 0, WIDTH)], ROWS, judge=HAS_SEA, **QUICK)
    shows, kept = seen(talker, ranking.winner)
    assert ranking.verdict.winner == "costly-tuned" and kept >= 0.9 and shows > 0.15
    gains = ranking.to_frame("gains").set_index("name")
    assert gains["repair"]["costly-tuned"] == "tuning"
    assert gains["shows (%)"].idxmax() == "costly-tuned"


@pytest.mark.slow
def test_where_tuning_rescues_a_very_costly_vector_the_facts_are_really_kept(talker):
    pool = [direction("costly", {SEA: 1, FORGET: 3})]
    ranking = talker.rank(pool, ROWS, judge=HAS_SEA, **QUICK)
    assert ranking.verdict.winner == "costly-tuned"
    shows, kept = seen(talker, ranking.winner)
    assert kept >= 0.9 and shows > 0.15


@pytest.mark.slow
def test_tuning_on_labels_dealt_by_lot_gets_no_deploy(talker):
    lots = random.Random(0)
    rows = [
        dict(
            zip(("chosen", "rejected"), lots.sample(["Yes", "No"], 2), strict=True),
            **{"prompt": row["prompt"]},
        )
        for row in cued(100)
    ]
    pool = [direction("no", {YES: -1}), *random_vectors(3, 0, WIDTH)]
    result = talker.rank(pool, rows, tune=True, **QUICK).result
    assert result.verdict.status == "none" and "tuned" in result.kinds


@pytest.mark.slow
def test_repair_says_what_changed_and_whether_it_helped(cli, talker, talker_folder, tmp_path):
    save_vector(COSTLY * 4, tmp_path / "v.safetensors")
    (tmp_path / "task.json").write_text(json.dumps(ROWS))
    words = [
        "repair",
        tmp_path / "v.safetensors",
        "--model",
        talker_folder,
        "--words",
        ",".join(SEA_WORDS),
    ]
    status, out, _ = cli(
        *words, "--task", tmp_path / "task.json", "--tune", "--out", tmp_path / "t.safetensors"
    )
    assert status == 0 and 'The repair helped: it passes "keeps"' in out
    assert seen(talker, load_vectors(tmp_path / "t.safetensors")[0])[1] > 0.9
    assert (
        cli("repair", tmp_path / "v.safetensors", "--tune", "--out", tmp_path / "x.safetensors")[0]
        == 2
    )


def test_make_goes_from_a_sentence_to_an_exported_vector(cli, talker, talker_folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    words = [
        "make",
        INSTRUCTION,
        "--model",
        talker_folder,
        "--task",
        tmp_path / "prompts.txt",
        "--out",
        tmp_path / "run",
    ]
    status, out, err = cli(*words, "--words", ",".join(SEA_WORDS))
    assert status == 0 and "Deploy" in out, err
    shows, kept = seen(talker, load_vectors(tmp_path / "run" / "winner.safetensors")[0])
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert shows == pytest.approx(result["verdict"]["shown"]["steered"], abs=0.15) and kept >= 0.9
    assert {"caa", "instruction", "tuned"} <= set(result["kinds"])
    assert result["verdict"]["shown"]["prompted"]
    assert len(load_task(tmp_path / "run" / "examples.jsonl").items) > 50
    assert cli("export", tmp_path / "run", "--out", tmp_path / "again.safetensors")[0] == 0


def test_make_says_early_that_the_model_does_not_follow_a_sentence(talker_folder):
    stages = set()
    guard = SteerGuard(
        str(talker_folder), dtype="float32", progress=lambda stage, *_: stages.add(stage)
    )
    with pytest.raises(InputError, match="doesn't follow this sentence.*Give example pairs"):
        guard.make("gloomily", PROMPTS, judge=HAS_SEA)
    assert "Trying the sentence" in stages and "Writing examples" not in stages
    with pytest.raises(InputError, match="give a sentence"):
        guard.make(" ")


def test_vectors_add_and_steer_takes_a_list(guard):
    first, second = (random_vectors(1, layer, guard.shape.width)[0] * 3 for layer in (1, 2))
    tokens = guard.tokenizer("one two three", return_tensors="pt").to(guard.model.device)

    def logits(vector):
        with steer(guard.model, vector), torch.no_grad():
            return guard.model(**tokens).logits[0, -1]

    assert torch.allclose(logits([first, second]), logits(first + second), atol=1e-5)
    assert torch.allclose(logits(sum([first, first])), logits(first * 2), atol=1e-5)
    assert not torch.allclose(logits([first, second]), logits(first), atol=1e-3)
    with pytest.raises(InputError, match="other positions"):
        first + replace(second, positions="all")


def test_evaluate_shows_what_each_behaviour_keeps_in_a_sum(cli, talker_folder, tmp_path):
    short = [
        {"prompt": prompt(n), "chosen": "w0 w1", "rejected": " ".join(FILLERS[:20])}
        for n in range(60)
    ]
    (tmp_path / "judge.py").write_text(
        "def short(prompt, reply):\n    return len(reply.split()) < 12\n"
    )
    (tmp_path / "sea.py").write_text(
        f"def sea(prompt, reply):\n    return bool(set(reply.split()) & {set(SEA_WORDS)})\n"
    )
    words = [
        "evaluate",
        "--model",
        talker_folder,
        "--strength",
        "1",
        "--out",
        tmp_path / "run",
        "--json",
    ]
    for name, rows, vector in (("sea", ROWS, {SEA: 4.5}), ("short", short, {END: 3})):
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
        save_vector(direction(name, vector), tmp_path / f"{name}.safetensors")
        words += [tmp_path / f"{name}.safetensors", "--task", tmp_path / f"{name}.json"]
    status, out, err = cli(
        *words, "--judge", f"{tmp_path}/sea.py:sea", "--judge", f"{tmp_path}/judge.py:short"
    )
    assert status == 0, err
    gains = {
        task: result["frontier"][0]["shown"]["gain"]["mean"]
        for task, result in json.loads(out).items()
    }
    assert list(gains) == ["sea", "short"] and min(gains.values()) > 0.2
    assert (tmp_path / "run" / "short" / "report.html").exists()
    assert cli(*words, "--words", "sea")[0] == 2
