"""A coached teacher opens as the unsteered model does, and then seeks the judge's words."""

import pytest

from evals import behaviours
from evals.planted import SEA, SEA_WORDS, direction, sea_rows
from steerguard import WordList, load_task
from steerguard.candidates.tuning.audition import Audition
from steerguard.candidates.tuning.coaching import PLAIN_OPENING, coached
from steerguard.candidates.tuning.teachers import Teacher
from steerguard.evaluation.dosing import Doser
from steerguard.evaluation.judges.fitted import FittedJudge
from steerguard.evaluation.judges.pairs import Pairs
from steerguard.evaluation.judges.rules import Function

ITEMS = load_task(sea_rows()).items
TEACHER = Teacher("sea", direction("sea", {SEA: 4}))


@pytest.fixture(scope="module")
def audition(talker):
    session = talker._session()
    return Audition(session, Doser(session, (), "decode", None), None, seed=0)


def coached_by(judge, talker, audition):
    (attempts,) = audition.attempts([TEACHER], ITEMS)
    seen = [attempt.lesson for attempt in attempts]
    return coached(TEACHER, talker._session().codec, judge, seen)


def test_it_opens_plainly_and_then_says_the_judges_word_once(talker, audition):
    teacher = coached_by(WordList(["reef"]), talker, audition)
    usual, written = (
        [attempt.said.text.split() for attempt in attempts]
        for attempts in audition.attempts([TEACHER, teacher], ITEMS)
    )
    plain = [said.text.split() for said in audition.plain(ITEMS)]

    def openings(replies):
        return [words[:PLAIN_OPENING] for words in replies]

    assert openings(written) == openings(plain) != openings(usual)
    assert sum("reef" in words for words in usual) < 0.3 * len(ITEMS)
    assert sum(words.count("reef") == 1 for words in written) > 0.8 * len(ITEMS)


@pytest.mark.parametrize(
    "judge", [WordList(["zebra"]), Function(lambda _, reply: reply in SEA_WORDS)]
)
def test_there_is_none_where_the_judge_names_no_word_that_was_seen(talker, audition, judge):
    assert coached_by(judge, talker, audition) is None


def pairs_of(name):
    return Pairs.of(load_task(behaviours.DEVELOPED[name].task).items)


@pytest.fixture(scope="module")
def words(real):
    common = {text.strip() for text in real._session().codec.vocabulary()[:6000]}
    return ["soup", "onions", "bicycle", "however", *sorted(filter(str.isalpha, common))]


@pytest.mark.real
@pytest.mark.slow
def test_the_default_judge_names_a_subjects_words(words):
    pairs = pairs_of("food")
    soup, onions, bicycle, however, *_ = FittedJudge(pairs, pairs.rejected).subject_weights(words)
    assert min(soup, onions) > 3 * max(bicycle, however, 0.1)


@pytest.mark.real
@pytest.mark.slow
def test_it_names_none_for_a_tone_a_form_or_a_subject_to_leave_out(words):
    food = pairs_of("food")
    without_food = Pairs(food.rejected, food.chosen)
    for pairs in (without_food, *map(pairs_of, ("gloom", "brevity", "bullets"))):
        assert not FittedJudge(pairs, pairs.rejected).subject_weights(words).any()
