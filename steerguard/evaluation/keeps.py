"""Of the closed questions that the unsteered model gets right, how many an edit loses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steerguard.core.edit import BASELINE, Edit
from steerguard.engine.session import Line, Session
from steerguard.engine.text import Tokens
from steerguard.evaluation.judges.base import Judge, Judged, Said
from steerguard.evaluation.judges.rules import ExtractedAnswer
from steerguard.evaluation.margin import MarginScorer
from steerguard.evaluation.questions import QuestionSet
from steerguard.evaluation.replies import ReplyScorer, Writer
from steerguard.evaluation.scoring import SHOWS, Scorer, askings
from steerguard.storage.run import lasting_store
from steerguard.tasks import Item, Task
from steerguard.tasks.embedded import Share, closed_questions
from steerguard.tasks.labels import Sample
from steerguard.tasks.task import one_per_question

# An answer is known if it comes this soon, which may be in a second sentence: a vector that cuts
# replies short loses just those. A steered reply has longer, since it may only be late.
KNOWN_WITHIN, KEPT_WITHIN = 28, 36
# A model that gets fewer right has nothing to keep: those are luck.
FEWEST_KNOWN = 5
# For a check task whose answers are worked out in the reply.
WORKING_TOKENS = 256


@dataclass(frozen=True)
class Loss:
    """`held_out_ratio` is the confirm share's size over this one's."""

    name: str
    lost: int
    known: int
    held_out_ratio: float

    @property
    def share(self) -> float | None:
        return self.lost / self.known if self.known else None

    def is_within(self, tolerance: float) -> bool:
        return self.share is None or self.share <= tolerance


class Keeper:
    """`is_right` says which of the `questions` the unsteered model gets right."""

    def __init__(
        self,
        name: str,
        scorer: Scorer,
        questions: QuestionSet,
        is_right: Sequence[bool],
        held_out: int,
    ) -> None:
        self.name = name
        self._ratio = held_out / max(len(questions), 1)
        self._scorer = scorer
        self._known = questions.where(is_right if sum(is_right) >= FEWEST_KNOWN else [])

    def lines(self, edits: Sequence[Edit]) -> list[Line]:
        return self._scorer.lines(askings(edits, self._known))

    def losses(self, edits: Sequence[Edit]) -> list[Loss]:
        lost = (~_are_right(self._scorer, edits, self._known)).sum(1)
        return [Loss(self.name, int(number), len(self._known), self._ratio) for number in lost]


class _Mention(Judge):
    name = "mention"

    def values(self, replies: Sequence[Said]) -> list[float]:
        return [float(names_answer(item, text)) for item, text in replies]


class _AnswerWriter(Writer):
    """Stops once it has named the answer."""

    def until(self, item: Item) -> tuple[Tokens, ...]:
        return answer_tokens(self.session, item)


def names_answer(item: Item, reply: str) -> bool:
    """One of a closed question's answers, or its plural."""
    names = "|".join(map(re.escape, item.answers))
    return bool(re.search(rf"\b({names})(s|es)?\b", reply, re.IGNORECASE))


def answer_tokens(session: Session, item: Item) -> tuple[Tokens, ...]:
    """The runs of tokens that name one of a closed question's answers."""
    # A single digit or letter is often the start of something else.
    words = [answer for answer in item.answers if len(answer) > 1]
    return tuple(sorted(set().union(*map(session.codec.spellings, words))))


def embedded_keeper(session: Session, share: Share) -> Keeper:
    """It reads free replies, since an answer that is likely need not be given.

    An answer that the model barely knows counts too: those go first, and the user sees them go.
    """
    task = Task("the embedded questions", tuple(closed_questions(share)))
    questions = QuestionSet(Sample.of(task.items, labelled=False))

    def scorer_of(session: Session, tokens: int) -> Scorer:
        return ReplyScorer(_AnswerWriter(session, task, tokens), Judged(_Mention(), session))

    def known() -> list[bool]:
        with lasting_store() as store, session.stage("Finding what the model knows"):
            unsteered = scorer_of(session.saving_to(store), KNOWN_WITHIN)
            (is_right,) = _are_right(unsteered, [BASELINE], questions)
        return is_right.tolist()

    is_right = session.remembered(("known", session.codec.template, task.digest), known)
    scorer = scorer_of(session, KEPT_WITHIN)
    return Keeper("keeps", scorer, questions, is_right, len(closed_questions("confirm")))


def share_of(task: Task, share: Share) -> list[Item]:
    """Of a user's own task. Tuning takes every third select question, and the finals the others."""
    items = one_per_question(task.share(confirm=share == "confirm"))
    if share == "confirm":
        return items
    return [item for place, item in enumerate(items) if (place % 3 == 0) == (share == "tuning")]


def task_keeper(session: Session, task: Task, share: Share, most: int | None) -> Keeper:
    sample = Sample.of(share_of(task, share), labelled=False)
    questions = QuestionSet(sample).head(most)
    scorer: Scorer = MarginScorer(session, task, whole_replies=False)
    if task.form != "choice":
        writer = Writer(session, task, WORKING_TOKENS)
        scorer = ReplyScorer(writer, Judged(ExtractedAnswer(task.form), session))
    with session.stage("Finding what the model knows"):
        is_right = _are_right(scorer, [BASELINE], questions)[0].tolist()
    held_out = len(share_of(task, "confirm")[:most])
    return Keeper(f"keeps {task.name}", scorer, questions, is_right, held_out)


def _are_right(scorer: Scorer, edits: Sequence[Edit], questions: QuestionSet) -> np.ndarray:
    """[edit, question]."""
    asked = askings(edits, questions)
    shows = scorer.parts(asked)[:, SHOWS] if asked else np.zeros(0)
    return shows.reshape(len(edits), len(questions)) > 0
