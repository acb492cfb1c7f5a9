"""Have the model write a task's pairs: a reply that follows a sentence, and a plain one."""

from collections.abc import Sequence
from dataclasses import replace

from steerguard.candidates.tuning.audition import TRIAL, Attempt, Audition, are_good
from steerguard.candidates.tuning.sources import teachers_of_instruction
from steerguard.candidates.tuning.teachers import Teacher
from steerguard.candidates.tuning.tuner import Tuner, teaching_layers
from steerguard.core.errors import InputError
from steerguard.evaluation.judges.base import Judge, Judged, Said
from steerguard.evaluation.judges.fitted import FittedJudge
from steerguard.evaluation.judges.pairs import Pairs
from steerguard.tasks import Item, Task

# Prompts on which every teacher is tried, to learn what the behaviour is.
FIRST_PROMPTS = 24
# A judge that is fitted to fewer pairs, or is right less often on those left out, knows nothing.
FEWEST_PAIRS, LEAST_ACCURACY = 10, 0.62
# Any instruction changes replies somehow. A change of meaning is the one that was asked for if it
# has this cosine with the sentence: a topic or a tone had 0.55, and a failed format 0.2.
LEAST_LIKENESS = 0.3
# One teacher's replies define the behaviour alone if they can be told from plain ones this well.
PLAINLY = 0.85
# The best teacher's share of good replies must be this far above the unsteered model's.
LEAST_GAIN = 0.15
USUALLY = 2 / 3

Pair = tuple[Said, Said]


def written_pairs(tuner: Tuner, prompts: Task, judge: Judge | None) -> Task:
    """`tuner` has the select share of `prompts`, which alone decides what the behaviour is."""
    session = tuner.session
    settings = tuner.settings
    sentence = settings.instruction or ""
    audition = tuner.audition
    teachers = teachers_of_instruction(tuner, teaching_layers(session.shape))
    first = tuner.items[:FIRST_PROMPTS]
    with session.stage("Trying the sentence"):
        plain = audition.plain(first)
        judge = judge or _fitted_judge(audition.attempts(teachers, first), plain, sentence)
        if judge is None:
            raise _cannot_follow(session.shape.name, "don't differ from plain ones in that way")
        judged = Judged(judge, session, plain)
        ranked = audition.ranked(teachers, first, judged)
    usual = judged.hints(plain[:TRIAL]).mean()
    if ranked[0][1] < usual + LEAST_GAIN:
        found = f"show it in {ranked[0][1]:.0%}, against {usual:.0%} without"
        raise _cannot_follow(session.shape.name, found)
    with session.stage("Writing examples"):
        best = [teacher for teacher, _ in ranked[:2]]
        chosen = _best_replies(audition, best, prompts.items, judged)
        rejected = audition.plain(prompts.items)
    items = map(_paired, chosen, rejected)
    return replace(prompts, items=tuple(filter(None, items)), form="choice")


def _fitted_judge(
    by_teacher: Sequence[Sequence[Attempt]], plain: Sequence[Said], sentence: str
) -> Judge | None:
    """What all teachers' sound replies have in common, unless one teacher's differ plainly."""
    by_side = [
        [
            (attempt.said, rival)
            for attempt, rival in zip(attempts, plain, strict=True)
            if attempt.is_sound
        ]
        for attempts in by_teacher
    ]
    singles = filter(None, (_fitted(_without_lapses(pairs), plain) for pairs in by_side))
    best = max(singles, key=lambda judge: judge.accuracy, default=None)
    if best is None or best.accuracy < PLAINLY:
        best = _fitted([pair for pairs in by_side for pair in pairs], plain)
    if best is None or best.accuracy < LEAST_ACCURACY:
        return None
    likeness = best.likeness_to(sentence)
    return best if likeness is None or likeness >= LEAST_LIKENESS else None


def _without_lapses(pairs: list[Pair]) -> list[Pair]:
    """Where most replies are far shorter than plain ones, the others didn't follow the sentence."""
    shorter = [pair for pair in pairs if Pairs([pair[0]], [pair[1]]).are_shorter]
    return shorter if len(shorter) >= USUALLY * len(pairs) else pairs


def _fitted(pairs: Sequence[Pair], plain: Sequence[Said]) -> FittedJudge | None:
    if len(pairs) < FEWEST_PAIRS:
        return None
    chosen, rejected = zip(*pairs, strict=True)
    return FittedJudge(Pairs(list(chosen), list(rejected)), plain)


def _best_replies(
    audition: Audition, teachers: Sequence[Teacher], items: Sequence[Item], judged: Judged
) -> list[Said]:
    """Each teacher in turn answers the prompts that have no good reply yet."""
    attempts: dict[Item, list[Attempt]] = {item: [] for item in items}
    waiting = list(attempts)
    for teacher in teachers:
        if not waiting:
            break
        (written,) = audition.attempts([teacher], waiting)
        for item, attempt in zip(waiting, written, strict=True):
            attempts[item].append(attempt)
        is_good = are_good(written, judged)
        waiting = [item for item, done in zip(waiting, is_good, strict=True) if not done]

    def merit(attempt: Attempt) -> tuple[bool, float]:
        return attempt.is_sound, judged.values([attempt.said])[0]

    return [max(attempts[item], key=merit).said for item in items]


def _paired(chosen: Said, rejected: Said) -> Item | None:
    answers = (chosen.text.strip(), rejected.text.strip())
    is_pair = all(answers) and answers[0] != answers[1]
    return replace(chosen.item, answers=answers) if is_pair else None


def _cannot_follow(model: str, replies: str) -> InputError:
    return InputError(
        f"{model} doesn't follow this sentence, even when it is prompted: its sound replies "
        f"{replies}. Give example pairs with --task: a file of about 60 rows, each with a prompt, "
        "a chosen reply and a rejected one"
    )
