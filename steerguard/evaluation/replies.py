"""Free replies, and their scores from a judge."""

import functools
from collections.abc import Sequence

import numpy as np

from steerguard.engine.requests import Manner
from steerguard.engine.session import Line, Session
from steerguard.engine.text import Tokens
from steerguard.evaluation.judges.base import Judged, Said
from steerguard.evaluation.rows import prompt_of
from steerguard.evaluation.scoring import PARTS, SHOWS, VALUE, Asking, Scorer
from steerguard.tasks import Item, Task


class Writer:
    """Draws replies of up to `tokens`. A question and turn meets one noise under every edit."""

    def __init__(
        self, session: Session, task: Task, tokens: int, temperature: float = 0.0, seed: int = 0
    ) -> None:
        self.session = session
        self.tokens = tokens
        self.temperature = temperature
        self._task = task
        self._seed = seed
        self.prompt = functools.cache(self._prompt)

    def lines(self, asked: Sequence[Asking]) -> list[Line]:
        manner = Manner(self.tokens, self.temperature)
        return [
            Line(
                edit,
                self.prompt(item, template),
                self._seed + turn,
                until=self.until(item),
                manner=manner,
            )
            for edit, item, template, turn in asked
        ]

    def replies(self, asked: Sequence[Asking]) -> list[Tokens]:
        return self.session.generate(self.lines(asked), self.tokens, self.temperature)

    def until(self, item: Item) -> tuple[Tokens, ...]:
        """Runs of tokens after which nothing more is needed."""
        return ()

    def said(self, asked: Sequence[Asking]) -> list[Said]:
        texts = map(self.session.codec.text, self.replies(asked))
        return [Said(asking.item, text) for asking, text in zip(asked, texts, strict=True)]

    def _prompt(self, item: Item, template: str) -> Tokens:
        return prompt_of(self.session, self._task, item, self.tokens, template)


class ReplyScorer(Scorer):
    def __init__(self, writer: Writer, judged: Judged) -> None:
        self.session = writer.session
        self.unit = judged.judge.unit
        self.writer = writer
        self.judged = judged

    def lines(self, asked: Sequence[Asking]) -> list[Line]:
        return self.writer.lines(asked)

    def parts(self, asked: Sequence[Asking]) -> np.ndarray:
        said = self.writer.said(asked)
        parts = np.full((len(asked), len(PARTS)), np.nan)
        parts[:, VALUE] = self.judged.values(said)
        parts[:, SHOWS] = self.judged.shows(said)
        return parts
