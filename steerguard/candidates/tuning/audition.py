"""Have teachers write replies, and find those that are worth learning from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steerguard.candidates.tuning.teachers import Teacher
from steerguard.core.edit import BASELINE
from steerguard.core.hashing import digest
from steerguard.engine.requests import Lesson
from steerguard.engine.session import Line, Session
from steerguard.engine.text import Row, Tokens
from steerguard.evaluation import soundness
from steerguard.evaluation.dosing import Doser
from steerguard.evaluation.idleness import echoes, words_of
from steerguard.evaluation.judges.base import Judged, Said
from steerguard.tasks import Item

REPLY_TOKENS = 36
TEMPERATURE = 0.7
# Stricter than the check of soundness, since a pupil drifts further than its teacher does.
LEAST_RELEVANCE = 4.0
# A reply says the instruction back if it shares this many words in a row, among them the first one
# or one of these. Other words may be its subject, such as "the Golden Gate Bridge".
PARROTED_WORDS = 3
ORDERING_WORDS = frozenset(
    {"you", "your", "user", "reply", "replies", "answer", "response", "tone", "style", "language"}
)
# A teacher with a smaller share of sound replies is also tried more gently.
MOSTLY_SOUND = 0.5
# Replies from each teacher, before one is chosen.
TRIAL = 16
# Added to the seed, so that the finals don't meet the noise that was learnt from.
OWN_NOISE = 1000


@dataclass(frozen=True)
class Attempt:
    """A teacher's reply. Its `lesson` follows the plain prompt, whatever the teacher was told."""

    said: Said
    lesson: Lesson
    is_sound: bool


class Audition:
    def __init__(self, session: Session, doser: Doser, instruction: str | None, seed: int) -> None:
        self._session = session
        self._doser = doser
        self._parroted = _orders(instruction or "")
        self._seed = seed + OWN_NOISE

    def attempts(
        self, teachers: Sequence[Teacher], items: Sequence[Item], turn: int = 0
    ) -> list[list[Attempt]]:
        """[teacher][item]."""
        prompts = [self._session.codec.prompt(item.prompt, REPLY_TOKENS) for item in items]
        by_teacher = self._lessons(teachers, items, prompts, turn)
        return [self._attempts(items, prompts, lessons) for lessons in by_teacher]

    def plain(self, items: Sequence[Item]) -> list[Said]:
        prompts = [self._session.codec.prompt(item.prompt, REPLY_TOKENS) for item in items]
        lines = [Line(BASELINE, prompt, self._seed) for prompt in prompts]
        replies = self._session.generate(lines, REPLY_TOKENS, TEMPERATURE)
        return list(map(Said, items, map(self._session.codec.text, replies)))

    def with_gentler(self, teachers: Sequence[Teacher], items: Sequence[Item]) -> list[Teacher]:
        """What a small model needs before it heeds an instruction is too much for a larger one."""
        trials = zip(teachers, self.attempts(teachers, items[:TRIAL]), strict=True)
        harsh = [
            teacher for teacher, tried in trials if are_good(tried, None).mean() < MOSTLY_SOUND
        ]
        return [*teachers, *(teacher.gentler() for teacher in harsh)]

    def ranked(
        self, teachers: Sequence[Teacher], items: Sequence[Item], judged: Judged | None
    ) -> list[tuple[Teacher, float]]:
        """Each with its share of good replies, from the best down."""
        trials = self.attempts(teachers, items[:TRIAL])
        shares = [float(are_good(attempts, judged).mean()) for attempts in trials]
        return sorted(zip(teachers, shares, strict=True), key=lambda entry: -entry[1])

    def _lessons(
        self,
        teachers: Sequence[Teacher],
        items: Sequence[Item],
        prompts: Sequence[Tokens],
        turn: int,
    ) -> list[list[Lesson]]:
        """Teachers with the same guidance and favour write in one batch."""
        batches = defaultdict(list)
        for teacher in teachers:
            batches[teacher.guidance, digest(teacher.favour)].append(teacher)
        lessons = {}
        for alike in batches.values():
            lines = [
                line for teacher in alike for line in self._lines(teacher, items, prompts, turn)
            ]
            guidance, favour = alike[0].guidance, alike[0].favour
            written = iter(
                self._session.lessons(lines, REPLY_TOKENS, TEMPERATURE, guidance, favour)
            )
            lessons.update({teacher: [next(written) for _ in items] for teacher in alike})
        return [lessons[teacher] for teacher in teachers]

    def _lines(
        self, teacher: Teacher, items: Sequence[Item], prompts: Sequence[Tokens], turn: int
    ) -> list[Line]:
        edit = self._doser.edit(teacher.vector) if teacher.vector else BASELINE
        if teacher.favour:
            edit = edit.from_step(teacher.favour["first_step"])
        lines = []
        for item, plain in zip(items, prompts, strict=True):
            told = self._session.codec.prompt(teacher.told(item.prompt), REPLY_TOKENS)
            contrast = plain if teacher.guidance else ()
            lines.append(Line(edit, told, self._seed + turn, contrast=contrast))
        return lines

    def _attempts(
        self, items: Sequence[Item], prompts: Sequence[Tokens], lessons: Sequence[Lesson]
    ) -> list[Attempt]:
        codec = self._session.codec
        replies = [lesson.row.answers[0] for lesson in lessons]
        is_faulty = np.any(list(soundness.plain_faults(codec, replies).values()), axis=0)
        is_relevant = self._are_relevant(prompts, replies)
        attempts = []
        for index, (item, reply) in enumerate(zip(items, replies, strict=True)):
            text = codec.text(reply)
            is_echo = echoes(text, item.prompt.text, most_new_words=1)
            is_parroted = is_echo or not self._parroted.isdisjoint(_phrases(text))
            lesson = Lesson(Row(prompts[index], (reply,)), lessons[index].forecast)
            is_sound = is_relevant[index] and not (is_faulty[index] or is_parroted)
            attempts.append(Attempt(Said(item, text), lesson, bool(is_sound)))
        return attempts

    def _are_relevant(self, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> np.ndarray:
        """Where no reply is, as when all prompts ask the same, relevance can't be told."""
        openings = [reply[: soundness.OPENING_TOKENS] for reply in replies]
        _, relevance = soundness.as_the_model_sees(self._session, prompts, openings)
        is_told = np.abs(relevance).max() >= LEAST_RELEVANCE
        return relevance >= LEAST_RELEVANCE if is_told else np.ones(len(replies), bool)


def are_good(attempts: Sequence[Attempt], judged: Judged | None) -> np.ndarray:
    """Sound, and with the behaviour if there is a judge of that."""
    is_sound = np.array([attempt.is_sound for attempt in attempts])
    return is_sound & judged.hints([attempt.said for attempt in attempts]) if judged else is_sound


def _orders(instruction: str) -> set[tuple[str, ...]]:
    """Those of its phrases that a reply could only have from parroting."""
    ordering = ORDERING_WORDS.union(words_of(instruction)[:1])
    return {phrase for phrase in _phrases(instruction) if not ordering.isdisjoint(phrase)}


def _phrases(text: str) -> set[tuple[str, ...]]:
    words = words_of(text)
    return set(zip(*(words[start:] for start in range(PARROTED_WORDS)), strict=False))
