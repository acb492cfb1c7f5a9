"""Another arm to confirm, if the leader only did some harm, or only showed too little.

The finals know too few answers, and read too few and short replies, to rule either out.
"""

import math
from collections.abc import Sequence

from steerguard.evaluation.evaluator import Evaluator
from steerguard.ranking.ladder import Arm
from steerguard.ranking.prospects import is_near
from steerguard.ranking.scoreboard import Scoreboard
from steerguard.records.checks import Rung, is_of_answers

# After an unsound leader, so many others have their long replies read, until one's are sound.
LONG_READS = 3


def stand_in_for(
    leader: Arm, confirmed: Rung, board: Scoreboard, held_out: Evaluator
) -> Arm | None:
    if confirmed.failed == ["shows"]:
        return _stronger(leader, board)
    if not confirmed.failed or "shows" in confirmed.failed:
        return None
    if not board[leader].shows and not board[leader].is_harmless:
        return _harmless_below(leader, board)
    if not all(map(is_near, confirmed.checks)):
        return None
    only_loses_answers = all(map(is_of_answers, confirmed.failed))
    if only_loses_answers and (nearly := _nearly_as_strong(leader, board, held_out)):
        return nearly
    board.try_out(board.ladder.below(leader))
    board.try_out(board.halfway_down([leader]))
    if "sound" in confirmed.failed:
        return _sounder(leader, board)
    return board.best_to_pass(_gentler(leader, board))


def _stronger(leader: Arm, board: Scoreboard) -> Arm | None:
    """The next dose up, if it showed plainly and was at most a little too costly."""
    above = Arm(leader.standing, math.floor(leader.step) + 1)
    found = board.get(above)
    is_fit = found and found.has_losses and found.surely_shows and found.is_nearly_harmless
    return above if is_fit else None


def _harmless_below(arm: Arm, board: Scoreboard) -> Arm | None:
    """The finals saw no behaviour by chance, and so had no reason to come down."""
    while lower := board.ladder.below(arm):
        board.try_out(lower)
        (arm,) = lower
        if board[arm].is_harmless:
            return arm
    return None


def _nearly_as_strong(leader: Arm, board: Scoreboard, held_out: Evaluator) -> Arm | None:
    """Half a step down, if that keeps enough answers. A whole one may halve the gain.

    It may keep the held-out ones by luck, so it must keep those of the finals too.
    """
    nearly = leader.moved(-0.5)
    if nearly not in board.ladder or not held_out.keeps(board.edit(nearly)):
        return None
    board.try_out([nearly])
    return nearly if board[nearly].may_pass else None


def _sounder(leader: Arm, board: Scoreboard) -> Arm | None:
    """The best with sound long replies. At equal damage another vector is a last resort."""
    rivals = [arm for arm in board if arm.standing != leader.standing]
    for _ in range(LONG_READS):
        arm = _best_of(_gentler(leader, board), board) or _best_of(rivals, board)
        if arm is None:
            return None
        board.read_long_replies(arm)
        if board[arm].is_sound:
            return arm
        board.try_out(board.ladder.below(arm))
    return None


def _gentler(leader: Arm, board: Scoreboard) -> list[Arm]:
    return [arm for arm in board if arm.is_gentler_than(leader)]


def _best_of(arms: Sequence[Arm], board: Scoreboard) -> Arm | None:
    """Some have had only their replies judged so far."""
    board.try_out([arm for arm in arms if board[arm].shows])
    return board.best_to_pass(arms)
