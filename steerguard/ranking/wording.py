"""A verdict in words, for someone who has not read the paper."""

from collections.abc import Sequence

from steerguard.records.checks import Judging, Rung, Shown, is_of_answers
from steerguard.records.ranking import RankSettings

# A dose in the finals with this gain would have passed, had it done no harm.
CLEAR_GAIN = 0.25
# With less probability on the listed answers, a free reply is seldom one of them.
FREELY_GIVEN = 0.5
BUILD = "Build candidates at other layers"


def sentence(found: Rung, sign: int, is_choice: bool) -> str:
    shares = shares_text(found.shown, is_choice)
    if found.failed:
        failed = [check for check in found.checks if not check.passed]
        faults = [f'the check "{check.name}": {check.detail}' for check in failed]
        leader = found.name + " with its sign flipped" * (sign < 0)
        return f"Deploy none. The leader, {leader}, fails {'; and '.join(faults)}. {shares}"
    kept = "" if found.lost is None else f" It keeps {1 - found.lost:.0%} of right answers."
    flipped = "with its sign flipped, " * (sign < 0)
    repair = f"repaired at alpha {found.alpha:g}" if found.alpha else "unrepaired"
    usage = f"It is used {flipped}{repair}, at norm {found.dose:.3g}."
    return f"Deploy {found.name}. {shares}{kept} {usage}"


def shares_text(shown: Shown, is_choice: bool) -> str:
    steered = f"The behaviour shows in {shown.steered:.0%} of held-out replies"
    if is_choice:
        steered = f"{shown.steered:.0%} of held-out questions are answered the matching way"
    by_prompting = "" if shown.prompted is None else f" and {shown.prompted:.0%} by prompting"
    return f"{steered}, against {shown.unsteered:.0%} unsteered{by_prompting}."


def advice(
    found: Rung, frontier: Sequence[Rung], settings: RankSettings, judging: Judging
) -> list[str]:
    """What to do about the first check that failed, and whether prompting would serve better."""
    remedy = [_remedy(found, frontier, settings, judging)] if found.failed else []
    return remedy + _about_prompting(found)


def about_a_forced_choice(valid_mass: float) -> list[str]:
    if valid_mass >= FREELY_GIVEN:
        return []
    return [
        f"These shares are of a forced choice: left free, only {valid_mass:.0%} of replies open "
        "with one of the listed answers. To judge what the model writes, add --judge extracted."
    ]


def _remedy(found: Rung, frontier: Sequence[Rung], settings: RankSettings, judging: Judging) -> str:
    failed = found.failed
    if "judge" in failed:
        if judging.is_fitted:
            return (
                "No difference between the examples could be learnt. Write pairs that differ in "
                "one way, and in the same way each time, or name a judge with --judge."
            )
        return "The judge doesn't agree with the task's pairs. Check its label, claim or question."
    if "labels" in failed and "shows" not in failed:
        return "The vector favours one label. Build from questions in which each label is right."
    if found.shown.unsteered > 1 - CLEAR_GAIN:
        return "The unsteered model mostly does this already. Rank on prompts where it doesn't."
    harmful = [rung for rung in frontier if rung.failed and rung.shown.gain.mean >= CLEAR_GAIN]
    if "shows" not in failed or harmful:
        if settings.has_fixed_dose:
            return "This dose does harm. Leave out --budget and --as-given, and a dose is found."
        may_tune = settings.tune is False
        may_accept = any(is_of_answers(name) for rung in (found, *harmful) for name in rung.failed)
        return (
            f"The doses that showed the behaviour did harm. {BUILD}"
            + ", or leave out --no-tune" * may_tune
            + ", or raise --tolerance if you can spare those answers" * may_accept
            + "."
        )
    if found.shown.gain.mean >= 2 * settings.min_gain + 0.05:
        return (
            f"There may be a gain, but {found.shown.gain.n} held-out questions can't settle it. "
            "Write more questions."
        )
    return (
        f"Nothing in this pool brings the behaviour out. {BUILD}, or from pairs "
        "that show it more plainly."
    )


def _about_prompting(found: Rung) -> list[str]:
    shown = found.shown
    if shown.prompted is None or shown.over_prompting is None:
        return []
    prompting = f"the instruction in the {shown.prompted_in}"
    if found.failed:
        works = shown.prompted - shown.unsteered >= CLEAR_GAIN
        return [f"Prefer prompting: {prompting} does bring the behaviour out."] * works
    if shown.over_prompting.low > 0:
        return [f"Prefer the vector: it clearly beats {prompting}."]
    if shown.over_prompting.high < 0:
        return [f"Prefer prompting, if you can: {prompting} clearly beats the vector."]
    return [f"Prefer prompting, if you can: the vector doesn't clearly beat {prompting}."]
