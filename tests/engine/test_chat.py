"""Where an answer stands, in made-up templates that behave as those of real models do."""

import json

import pytest

from steerguard import InputError, SteerGuard, export, save_vector
from steerguard.core.prompt import Prompt
from steerguard.engine.text import Codec
from tests import planted, tiny


def template(finished="<a>", opening="<a>", start="", system="<sys>{{ m.content }}\n"):
    return (
        f"{start}{{% for m in messages %}}{{% if m.role == 'system' %}}{system}"
        f"{{% elif m.role == 'user' %}}<u>{{{{ m.content }}}}\n"
        f"{{% else %}}{finished}{{{{ m.content }}}}</s>{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )


SWITCHED = template(
    "<a><think></think>", "<a>{% if enable_thinking is false %}<think></think>{% endif %}"
)


def codec(text, **arguments):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = text
    return Codec(tokenizer, 512, [1], arguments)


def shown(tokens):
    return tiny.tokenizer().decode(tokens)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (template(), "<a>"),
        (SWITCHED, "<a><think></think>"),
        (template(opening="<a><think>\n"), "<a>"),
        (template("<a><think>", "<a><think>"), "<a><think></think>\n\n"),
        (template("<a><|channel|>final<|message|>"), "<a><|channel|>final<|message|>"),
        (template(opening="<a><|channel>thought\n<channel|>"), "<a><|channel>thought\n<channel|>"),
    ],
    ids=[
        "plain",
        "switch",
        "ends on think",
        "always thinks",
        "channels",
        "closed only when prompting",
    ],
)
def test_thinking_is_off_or_closed_and_answers_and_replies_start_at_one_place(text, expected):
    row = codec(text).row(Prompt("is it"), ["Yes", "No"])
    assert shown(row.prompt) == f"<u>is it\n{expected}" and shown(row.answers[0]) == "Yes"
    assert codec(text).prompt(Prompt("is it")) == row.prompt


def test_a_space_before_the_finished_answer_is_the_answers_own():
    spaced = codec(template("<a> "))
    row = spaced.row(Prompt("is it"), ["yes", "no"])
    assert [shown(row.prompt), *map(shown, row.answers)] == ["<u>is it\n<a>", " yes", " no"]
    assert spaced.prompt(Prompt("is it")) == row.prompt


def test_thinking_can_be_asked_for_and_an_answer_still_stands_after_it():
    thinking = codec(SWITCHED, enable_thinking=True)
    assert shown(thinking.prompt(Prompt("is it"))) == "<u>is it\n<a>"
    assert shown(thinking.row(Prompt("is it"), ["Yes"]).prompt) == "<u>is it\n<a><think></think>"
    assert thinking.template != codec(SWITCHED).template


def test_the_date_is_fixed():
    dated = codec(template(start="{{ strftime_now('%d %b %Y') }}"))
    assert shown(dated.prompt(Prompt("is it"))) == "26 Jul 2024<u>is it\n<a>"


def test_a_template_that_we_add_nothing_to_keeps_the_name_that_bases_have_stored():
    assert codec(tiny.TEMPLATE).template == "chat:4140e3c6e169"


@pytest.mark.parametrize(
    "system", ["{{ raise_exception('no system role') }}", ""], ids=["refused", "dropped"]
)
def test_without_a_system_role_its_text_joins_the_first_user_turn(system):
    prompt = Prompt("c", (("system", "Be brief."), ("user", "a"), ("assistant", "b")))
    assert (
        shown(codec(template(system=system)).prompt(prompt))
        == "<u>Be brief.\n\na\n<a>b</s><u>c\n<a>"
    )
    assert shown(codec(template()).prompt(prompt)).startswith("<sys>Be brief.\n<u>a")


def test_bad_template_arguments_are_refused():
    with pytest.raises(InputError, match="tokenize can't be given"):
        codec(template(), tokenize=True)
    with pytest.raises(InputError, match="has no chat template"):
        codec(None, mood="glad")


@pytest.mark.slow
def test_template_arguments_reach_the_model_the_record_and_a_later_confirmation(
    cli, task_file, tmp_path, monkeypatch
):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template(start="{{ mood }}{{ level + 1 if level }}")
    planted.steerable().save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    save_vector(planted.good(), tmp_path / "good.safetensors")
    words = [
        "rank",
        tmp_path / "good.safetensors",
        "--model",
        tmp_path / "model",
        "--task",
        task_file,
        "--json",
    ]
    words += ["--out", tmp_path / "run", "--alphas", "0", "--no-regret"]
    status, out, _ = cli(*words, "--template-arg", "mood=glad", "--template-arg", "level=2")
    assert status == 0 and json.loads(out)["template_args"] == {"mood": "glad", "level": 2}
    assert "finished result for other inputs" in cli(*words)[2]

    guard = SteerGuard(tmp_path / "model", template_args={"mood": "glad", "level": 2})
    assert shown(guard._session().codec.prompt(Prompt("is it"))).startswith("glad3<u>")
    again, rank = [], SteerGuard.rank
    monkeypatch.setattr(
        SteerGuard, "rank", lambda *args, **named: again.append(rank(*args, **named)) or again[0]
    )
    export(tmp_path / "run", tmp_path / "out.gguf", "llama.cpp", allow_none=True)
    assert again[0].result.template_args == {"mood": "glad", "level": 2}
