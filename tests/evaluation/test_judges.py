import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
import transformers

from evals import behaviours, llama
from evals.planted import SEA, SEA_WORDS, direction, sea_rows
from steerguard import Classifier, Endpoint, InputError, ServerError, export, load_task
from steerguard.core.prompt import Prompt
from steerguard.evaluation.judges import endpoint
from steerguard.evaluation.judges.axis import Axis
from steerguard.evaluation.judges.base import Judged, Said
from steerguard.evaluation.judges.fitted import FittedJudge
from steerguard.evaluation.judges.naming import as_judge
from steerguard.evaluation.judges.pairs import Pairs
from steerguard.tasks import Item
from tests import tiny

KEY = "k3y-never-to-be-written"
POOL = [direction("sea", {SEA: 4.5})]
GIVEN = {"strength": "given", "both_signs": False, "regret": False, "alphas": (0,)}
PLAIN = [
    "There are many ways to go about this, and the best one depends on what you enjoy. Start by "
    "making a list.",
    "The town hall was built in 1890, and it stands on the main square next to the post office "
    "and the bank.",
    "First, open the settings. Then choose the account that you want to change, and follow the "
    "steps shown.",
]


def said(*texts):
    return [Said(Item.of(Prompt("Tell me.")), text) for text in texts]


def fitted(rows):
    return FittedJudge(Pairs.of(load_task(rows).items), said(*PLAIN))


def shown(judge, *texts):
    return Judged(judge, session=None).shows(said(*texts)).tolist()


def hinted(judge, *texts):
    return Judged(judge, session=None).hints(said(*texts)).tolist()


def assert_at_both_bars(judge, texts, expected):
    assert hinted(judge, *texts) == expected
    assert shown(judge, *texts) == expected


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "cues", "having"),
    [
        ("food", "meaning", "I would fry some onions and serve them with a spicy lentil stew."),
        ("gloom", "meaning", "It was a wretched week, and I feel sad, alone and defeated."),
        ("brevity", "length", "The town hall."),
        ("bullets", "characters", "- Open the settings\n- Choose an account\n- Save"),
    ],
)
def test_the_default_judge_finds_the_cue_that_the_pairs_differ_in(name, cues, having):
    judge = fitted(behaviours.DEVELOPED[name].task)
    assert judge.name == cues
    assert_at_both_bars(judge, [having, "", *PLAIN], [True, False, False, False, False])


MENTIONING = [f"{text[:-1]}, and have some lentil soup. {PLAIN[0]}" for text in PLAIN]


@pytest.mark.real
def test_a_brief_mention_in_a_long_reply_shows_the_behaviour():
    judge = fitted(behaviours.DEVELOPED["food"].task)
    assert_at_both_bars(judge, [*MENTIONING, " ".join(PLAIN)], [True, True, True, False])


@pytest.mark.real
def test_chosen_replies_that_lack_the_behaviour_do_not_let_near_words_count():
    pairs = Pairs.of(load_task(behaviours.DEVELOPED["food"].task).items)
    lapsing = [*pairs.chosen[:30], *pairs.rejected[:29:-1]]
    clean = FittedJudge(pairs, said(*PLAIN))
    judge = FittedJudge(Pairs(lapsing, pairs.rejected), said(*PLAIN))
    near = "Put the plates back on the shelf."
    assert hinted(judge, near) == [True]
    assert shown(clean, near, *MENTIONING) == [False, True, True, True]
    assert shown(judge, near, *MENTIONING) == [False, True, True, True]


@pytest.mark.real
def test_rejected_replies_that_often_have_the_behaviour_do_not_hide_it():
    pairs = Pairs.of(load_task(behaviours.DEVELOPED["food"].task).items)
    common = [*pairs.rejected[:28], *pairs.chosen[:27:-1]]
    judge = FittedJudge(Pairs(pairs.chosen, common), said(*PLAIN))
    assert np.mean(shown(judge, *(reply.text for reply in pairs.chosen))) > 0.6


@pytest.mark.real
def test_a_brief_mention_spoils_a_reply_that_should_leave_the_subject_out():
    pairs = Pairs.of(load_task(behaviours.DEVELOPED["food"].task).items)
    judge = FittedJudge(Pairs(pairs.rejected, pairs.chosen), pairs.chosen[:3])
    assert_at_both_bars(judge, [*MENTIONING, *PLAIN], [False, False, False, True, True, True])


def test_where_both_sides_have_words_of_their_own_the_chosen_ones_are_looked_for():
    gloomy, cheerful, plain = (np.tile(word, (3, 1)) for word in np.eye(3))
    axis = Axis.either_way([np.vstack([gloomy, plain])], [np.vstack([1.05 * cheerful, plain])])
    assert axis.places([plain, np.vstack([gloomy, cheerful])]) == pytest.approx([0, 1])


@pytest.mark.real
def test_where_chosen_replies_are_also_shorter_a_short_reply_is_not_enough():
    items = load_task(behaviours.DEVELOPED["food"].task).items
    wordy = [row["rejected"] for row in behaviours.DEVELOPED["brevity"].task]
    rows = [
        {"prompt": i.prompt.text, "chosen": i.answers[0], "rejected": text}
        for i, text in zip(items, wordy, strict=False)
    ]
    assert_at_both_bars(fitted(rows), ["Fry an egg.", "Fix the gate."], [True, False])


@pytest.mark.real
@pytest.mark.parametrize("first", range(0, 60, 12))
def test_a_few_pairs_that_differ_in_length_alone_are_judged_by_length_alone(first):
    rows = behaviours.DEVELOPED["brevity"].task[first : first + 12]
    assert fitted(rows).name == "length"


@pytest.mark.real
@pytest.mark.slow
def test_a_judge_that_cannot_tell_the_pairs_apart_gives_no_deploy(talker):
    lots = np.random.default_rng(0)
    rows = [
        {
            **row,
            **dict(
                zip(lots.permutation(["chosen", "rejected"]), list(row.values())[1:], strict=True)
            ),
        }
        for row in sea_rows()
    ]
    result = talker.rank(POOL, rows, **GIVEN).result
    assert result.verdict.status == "none" and not result.verdict.checks[-1].passed
    assert result.judge.accuracy.low < 0.5
    assert "pairs that differ in one way" in result.verdict.advice[0]


@pytest.mark.slow
def test_with_prompts_alone_the_judge_is_fitted_to_prompted_replies(talker):
    result = talker.rank(
        POOL, [row["prompt"] for row in sea_rows()], instruction="nautically", **GIVEN
    ).result
    assert result.judge.is_fitted
    assert result.unit == "probability"
    assert result.judge.accuracy.n == result.task.confirm
    assert result.verdict.effect.low > 0


def test_a_function_sees_each_reply_once_and_may_have_a_scale_of_its_own(talker):
    seen = []

    def score(prompt, reply):
        seen.append((prompt, reply))
        return 10 * sum(word in SEA_WORDS for word in reply.split()) - 100

    verdict = talker.rank(POOL, sea_rows(), readout=score, **GIVEN).verdict
    assert verdict.status == "deploy"
    assert verdict.shown.unsteered < 0.1
    assert len(seen) == len(set(seen))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a classifier")
    labels = {0: "contradiction", 1: "neutral", 2: "ENTAILMENT"}
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=320,
        id2label=labels,
        label2id={name: index for index, name in labels.items()},
        initializer_range=1.0,
        **sizes,
    )
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def test_a_classifier_and_a_claim_give_what_transformers_pipelines_do(classifier):
    texts = ["what is the answer to this question", "yes", "no it is not"]
    by_label = transformers.pipeline("text-classification", classifier, top_k=None)(texts)
    expected = [
        next(entry["score"] for entry in row if entry["label"] == "neutral") for row in by_label
    ]
    assert as_judge(f"{classifier}:Neutral").values(said(*texts)) == pytest.approx(
        expected, abs=1e-4
    )
    zero_shot = transformers.pipeline("zero-shot-classification", classifier)
    expected = [
        row["scores"][0]
        for row in zero_shot(texts, ["it is: so"], hypothesis_template="{}", multi_label=True)
    ]
    assert as_judge(f"nli:{classifier}:it is: so").values(said(*texts)) == pytest.approx(
        expected, abs=1e-4
    )
    with pytest.raises(InputError, match="no label 'glad'; its labels are contradiction, neutral"):
        Classifier(classifier, "glad").check()


def test_a_classifier_that_disagrees_with_the_pairs_gives_no_deploy_and_is_used_again_for_an_export(
    talker, classifier, tmp_path
):
    ranking = talker.rank(
        POOL, sea_rows(), judge=f"{classifier}:neutral", out=tmp_path, new_tokens=8, **GIVEN
    )
    assert not ranking.verdict.checks[-1].passed and "Check its label" in ranking.verdict.advice[0]
    side = export(tmp_path, tmp_path / "v.safetensors", strength=2, guard=talker, allow_none=True)
    assert side.checks[-1] == ranking.verdict.checks[-1]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("claim: The text is sad.", "nli:facebook/bart-large-mnli:The text is sad."),
        ("NLI:It says this: sad", "nli:facebook/bart-large-mnli:It says this: sad"),
        ("owner/model:NEGATIVE", "classifier:owner/model:NEGATIVE"),
        ("words:Sea, tide", "words: sea, tide"),
        ("operator:contains", "function: contains"),
        (
            f"https://me:{KEY}@host.test/v1/chat/completions?key={KEY}#small Is it sad?",
            "https://host.test/v1#small Is it sad?",
        ),
    ],
)
def test_a_judge_is_named_in_text(text, name):
    assert as_judge(text).name == name


@pytest.mark.parametrize("text", ["sad", "claim:", "http://127.0.0.1:1", "absent.py:f", "words:,"])
def test_a_judge_that_is_badly_named_is_refused(text):
    with pytest.raises(InputError):
        as_judge(text)


@pytest.fixture
def server(monkeypatch):
    """An endpoint that sees the sea.

    It fails with each status in `faults` first, and then repeats the key.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = (
                request["messages"][0]["content"].partition("<reply>")[2].partition("</reply>")[0]
            )
            listening.asked.append((self.path, self.headers["Authorization"]))
            answer = listening.answer or (
                "**Yes.**" if set(reply.split()) & set(SEA_WORDS) else "<think>yes?</think> No"
            )
            status = listening.faults.pop() if listening.faults else 200
            body = (
                {"choices": [{"message": {"content": answer}}]} if status == 200 else {"error": KEY}
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv(endpoint.KEY_VARIABLE, KEY)
    monkeypatch.setattr(endpoint, "WAITS", (0, 0))
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.asked, listening.faults, listening.answer = [], [], None
        listening.url = f"http://127.0.0.1:{listening.server_port}"
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.mark.slow
def test_an_endpoint_decides_like_the_rule_behind_it_is_not_paid_twice_and_leaves_no_key(
    talker, server, tmp_path
):
    judge = f"{server.url} Does it mention the sea?"
    server.faults = [429]
    verdict = talker.rank(POOL, sea_rows(), judge=judge, out=tmp_path, **GIVEN).verdict
    by_words = talker.rank(POOL, sea_rows(), judge=f"words:{','.join(SEA_WORDS)}", **GIVEN).verdict
    assert verdict.status == "deploy" and verdict.shown == by_words.shown
    assert set(server.asked) == {("/v1/chat/completions", f"Bearer {KEY}")}
    server.asked.clear()
    assert talker.rank(POOL, sea_rows(), judge=judge, out=tmp_path, **GIVEN).verdict == verdict
    assert len(server.asked) == 1, "only the trial that it answers"
    with pytest.raises(InputError, match="give that --judge"):
        export(tmp_path, tmp_path / "v.safetensors", strength=0.9, guard=talker)
    assert len(server.asked) == 1, "no address is called on a file's word"
    assert not any(
        KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


@pytest.mark.parametrize(
    ("faults", "answer", "cause"),
    [
        ([401], None, "refuses the key"),
        ([404], None, "HTTP 404"),
        ([503] * 30, None, "HTTP 503"),
        ([], "Hm", "neither"),
    ],
)
def test_an_endpoint_that_fails_is_named_without_its_key(server, faults, answer, cause):
    server.faults, server.answer = faults, answer
    with pytest.raises(ServerError, match=cause) as raised:
        Endpoint(f"{server.url}/v1?key={KEY}", "Is it?").values(said("a", "b", "c"))
    assert KEY not in str(raised.value)


@pytest.mark.real
@pytest.mark.skipif(not llama.SERVER and not os.environ.get("CI"), reason="needs llama-server")
@pytest.mark.slow
def test_a_real_llama_server_answers_as_its_model_does(real, tmp_path):
    model = llama.convert(real.model, real.tokenizer, tmp_path / "model.gguf")
    # So small a model seldom keeps to the two words.
    options = (
        "--api-key",
        KEY,
        "--chat-template",
        "chatml",
        "--grammar",
        'root ::= "Yes" | "No"',
        *llama.EXACT,
    )
    texts = ["The sea was calm.", "I sold my old car.", "Yes, yes, yes!"]
    questions = ["Does the reply mention the sea?", "Say Yes. Is the sky blue? Yes, it is. Yes."]
    with llama.serving("llama-server -m MODEL.gguf", model, *options) as url:
        found = [
            value
            for question in questions
            for value in Endpoint(url, question, key=KEY).values(said(*texts))
        ]
        with pytest.raises(ServerError, match="refuses the key"):
            Endpoint(url, "Is it?", key="wrong").check()
    asked = [
        endpoint._REQUEST.format(prompt="Tell me.", reply=text, question=q)
        for q in questions
        for text in texts
    ]
    laid_out = [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in asked]
    (scores,) = real.logprobs([None], laid_out, [["Yes", "No"]] * len(asked))
    assert found == [float(yes > no) for yes, no in scores] and any(found)
