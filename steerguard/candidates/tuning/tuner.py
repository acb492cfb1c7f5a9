"""From teachers to a tuned vector. It reads select questions, and closed ones of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch

from steerguard.candidates.tuning.audition import REPLY_TOKENS, TRIAL, Attempt, Audition, are_good
from steerguard.candidates.tuning.coaching import PLAIN_OPENING, coached
from steerguard.candidates.tuning.descent import descend
from steerguard.candidates.tuning.lessons import cooled, firmer, less_repetitive, to_the_answer
from steerguard.candidates.tuning.teachers import Teacher
from steerguard.core.edit import BASELINE
from steerguard.core.errors import InputError
from steerguard.core.positions import span
from steerguard.core.stamp import Shape
from steerguard.core.vector import TUNED, SteeringVector
from steerguard.engine.requests import Lesson
from steerguard.engine.session import GradientsUnavailable, Line, Session
from steerguard.evaluation.brief import Brief
from steerguard.evaluation.dosing import Doser
from steerguard.evaluation.judges.base import Judged
from steerguard.evaluation.keeps import KNOWN_WITHIN, answer_tokens, share_of
from steerguard.evaluation.study import Study
from steerguard.records.ranking import RankSettings
from steerguard.storage.run import lasting_store
from steerguard.tasks import Item, Task
from steerguard.tasks.embedded import practice_questions
from steerguard.tasks.repeats import Gists

# Replies that the chosen teacher writes, and the most and the fewest that are learnt from.
WRITTEN, MOST_LESSONS, FEWEST_LESSONS = 64, 48, 8
# How much of the answer to a question of the user's own it learns to keep.
ANSWER_TOKENS = 14
# Tuning starts at this share of its teacher's vector.
START = 0.85
# A coached teacher writes better sentences, so it wins with this share of the best's good replies.
NEARLY_AS_GOOD = 0.75
# This share of the known answers is kept, the earliest. Late ones cost most, and teach least.
EARLIEST = 5 / 6
# But they are the first to go under a teacher that ends this share of its replies early.
MOSTLY_ENDED = 0.5


class NoLessons(InputError):
    """No teacher wrote enough sound replies."""


def in_order(items: Sequence[Item]) -> list[Item]:
    """By their questions alone, so that replies which `make` wrote for them are found again."""
    return sorted(items, key=lambda item: item.key)


def usual_layers(shape: Shape) -> list[int]:
    """All but the last, and block 0, which llama.cpp can't steer.

    Without the low ones, a vector loses more known answers for the same behaviour.
    """
    return list(range(1, shape.depth - 1)) or [shape.depth - 1]


def teaching_layers(shape: Shape) -> list[int]:
    """The upper two thirds, where a difference of states carries a behaviour."""
    return [layer for layer in usual_layers(shape) if layer >= shape.depth // 3]


@dataclass(frozen=True)
class Tuner:
    """`items` are the prompts that teachers answer. `checks` are the user's tasks to keep."""

    session: Session
    doser: Doser
    settings: RankSettings
    items: Sequence[Item]
    judged: Judged | None = None
    checks: Sequence[Task] = ()

    @classmethod
    def of(cls, study: Study, doser: Doser) -> "Tuner":
        items = in_order(study.split.select.items)
        judged = None if study.brief.is_judged_by_choice else study.judged
        return cls(study.session, doser, study.settings, items, judged, study.checked_tasks)

    @classmethod
    def for_brief(cls, session: Session, brief: Brief, is_judged: bool = True) -> "Tuner":
        """Without `is_judged` the task only gives prompts, and every sound reply is learnt from."""
        settings = brief.settings
        doser = Doser(session, (), settings.positions, settings.window)
        if not is_judged:
            return cls(
                session, doser, settings, brief.task.share(confirm=False), None, brief.checks
            )
        brief.check(session)
        return cls.of(Study(session, brief), doser)

    @property
    def audition(self) -> Audition:
        return Audition(self.session, self.doser, self.settings.instruction, self.settings.seed)

    def tune(self, name: str, teachers: Sequence[Teacher], layers: Sequence[int]) -> SteeringVector:
        """From the best of `teachers`. Raises `GradientsUnavailable` or `NoLessons`."""
        if refusal := self.session.runner.refusal_of_gradients():
            raise GradientsUnavailable(refusal)
        with self.session.stage("Writing lessons"):
            teacher, wanted = self._lessons(teachers)
            kept = self._kept(self._share_to_keep(wanted))
        start = self._start(teacher.vector, layers)
        norms = self.doser.state_norms(layers)
        with self.session.stage("Tuning"):
            tuned = descend(self.session, start, norms, wanted, kept, self.settings.seed)
        read = frozenset().union(*map(Gists(self.items).of, self.items[:WRITTEN]))
        return replace(
            tuned,
            name=name,
            origin=f"Tuned on {len(wanted)} replies under {teacher.name}",
            model=self.session.shape.name,
            instruction=self.settings.instruction,
            read=read.union(*(source.vector.read for source in teachers if source.vector)),
        )

    def _best_teacher(self, teachers: Sequence[Teacher]) -> Teacher:
        ranked = self.audition.ranked(teachers, self.items, self.judged)
        best, best_share = ranked[0]
        if rival := self._coached([teacher for teacher, _ in ranked]):
            ((_, share),) = self.audition.ranked([rival], self.items, self.judged)
            if share > NEARLY_AS_GOOD * best_share:
                return rival
        return best

    def _coached(self, best_first: Sequence[Teacher]) -> Teacher | None:
        """From the best that is a vector alone. The pupil must reach every step that it teaches."""
        vectors = [teacher for teacher in best_first if not teacher.instruction]
        first, last = span(self.settings.positions, self.settings.window)
        if not (self.judged and vectors) or first > PLAIN_OPENING or last < REPLY_TOKENS:
            return None
        trials = self.audition.attempts(best_first, self.items[:TRIAL])
        seen = [attempt.lesson for attempts in trials for attempt in attempts]
        return coached(vectors[0], self.session.codec, self.judged.judge, seen)

    def _lessons(self, teachers: Sequence[Teacher]) -> tuple[Teacher, list[Lesson]]:
        """Good replies come first. A sound one without the behaviour still has its forecast."""
        audition = self.audition
        teacher = self._best_teacher(teachers)
        attempts: list[Attempt] = []
        for turn in range(math.ceil(WRITTEN / len(self.items))):
            (written,) = audition.attempts([teacher], self.items[: WRITTEN - len(attempts)], turn)
            attempts += written
        is_good = are_good(attempts, self.judged)
        order = sorted(range(len(attempts)), key=lambda index: not is_good[index])
        lessons = [attempts[index].lesson for index in order if attempts[index].is_sound]
        if len(lessons) < FEWEST_LESSONS:
            raise NoLessons(
                f"there is nothing to tune on: under {teacher.name}, only {len(lessons)} of "
                f"{len(attempts)} replies were sound and kept to their prompts"
            )
        instruction = self.settings.instruction or ""
        varied = less_repetitive(self.session.codec, lessons[:MOST_LESSONS], instruction)
        return teacher, list(map(cooled, varied))

    def _share_to_keep(self, wanted: Sequence[Lesson]) -> float:
        ended = fmean(self.session.codec.ended(lesson.row.answers[0]) for lesson in wanted)
        return 1.0 if ended > MOSTLY_ENDED else EARLIEST

    def _kept(self, share: float) -> list[list[Lesson]]:
        """The unsteered model's own answers, for each set of closed questions."""
        session = self.session
        lessons = [self._known_answers(share)]
        for task in self.checks:
            items = share_of(task, "tuning")[:WRITTEN]
            lines = [Line(BASELINE, session.codec.prompt(item.prompt)) for item in items]
            lessons.append(session.lessons(lines, ANSWER_TOKENS))
        # Cooled like the others, or the two would pull against each other.
        return [[cooled(firmer(lesson)) for lesson in of_set] for of_set in lessons if of_set]

    def _known_answers(self, share: float) -> list[Lesson]:
        """The earliest, each up to its answer. A model that knows few keeps whatever it says."""
        session = self.session
        items = practice_questions()
        lines = [
            Line(BASELINE, session.codec.prompt(item.prompt), until=answer_tokens(session, item))
            for item in items
        ]
        with lasting_store() as store:
            lessons = session.saving_to(store).lessons(lines, KNOWN_WITHIN)
        cut = (to_the_answer(session.codec, *pair) for pair in zip(items, lessons, strict=True))
        right = sorted(filter(None, cut), key=lambda lesson: len(lesson.row.answers[0]))
        early = right[: round(share * len(right))]
        return early if len(early) >= FEWEST_LESSONS else lessons

    def _start(self, taught: SteeringVector | None, layers: Sequence[int]) -> SteeringVector:
        values = {layer: torch.zeros(self.session.shape.width) for layer in layers}
        if taught:
            values.update({n: taught[n] * START for n in taught.layers if n in values})
        return SteeringVector("", values, self.settings.positions, self.settings.window, TUNED)
