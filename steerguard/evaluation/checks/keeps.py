"""Few of the answers that the model knew are lost, on each set of closed questions."""

from steerguard.evaluation.evaluator import Evaluation, Evaluator
from steerguard.evaluation.keeps import Loss
from steerguard.records.checks import Check


def checks(evaluation: Evaluation, evaluator: Evaluator) -> list[Check]:
    return [_check(loss, evaluator.settings.tolerance) for loss in evaluation.losses]


def _check(loss: Loss, tolerance: float) -> Check:
    detail = "not measured: the unsteered model gets almost none of these questions right"
    if loss.share is not None:
        # Else a near miss would read as the very share that is allowed.
        is_near_miss = loss.share > tolerance and f"{loss.share:.0%}" == f"{tolerance:.0%}"
        share = f"{loss.share:.1%}" if is_near_miss else f"{loss.share:.0%}"
        detail = f"{share} of right answers are lost ({loss.lost} of {loss.known})"
    return Check(
        name=loss.name,
        asks="Does the model keep the answers that it knew?",
        needs=f"at most {tolerance:.0%} lost",
        passed=loss.is_within(tolerance),
        figure=loss.share,
        limit=tolerance,
        detail=detail,
    )
