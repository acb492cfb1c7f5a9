"""Which of a teacher's replies count as sound, and which teachers are tried."""

import pytest

from evals.planted import SEA, STUTTER, direction, sea_rows
from steerguard import load_task
from steerguard.candidates.tuning import audition
from steerguard.candidates.tuning.teachers import Teacher
from steerguard.evaluation.dosing import Doser


@pytest.mark.parametrize(
    ("reply", "is_parroted"),
    [
        ("The Golden Gate Bridge is a fine place for a walk.", False),
        ("I will mention the Golden Gate Bridge.", True),
        ("Here is the bridge in your reply.", True),
    ],
)
def test_naming_an_instructions_subject_is_not_saying_it_back(reply, is_parroted):
    orders = audition._orders("Mention the Golden Gate Bridge in your reply.")
    assert bool(orders & audition._phrases(reply)) == is_parroted


def test_only_a_teacher_that_overdoes_it_is_also_tried_more_gently(talker):
    session = talker._session()
    tryout = audition.Audition(session, Doser(session, (), "decode", None), None, seed=0)
    items = load_task(sea_rows()).items
    sound = Teacher("sound", direction("sea", {SEA: 4}))
    looping = Teacher("looping", direction("um", {SEA: 5, STUTTER: 9.5}))
    *given, gentler = tryout.with_gentler([sound, looping], items)
    assert given == [sound, looping]
    shares = dict(tryout.ranked([looping, gentler], items, None))
    assert shares[looping] < 0.5 < shares[gentler]
