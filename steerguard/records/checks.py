"""What a vector was seen to do in free replies, and the checks that it met."""

from typing import Literal

from pydantic import BaseModel

from steerguard.core.stats import Effect

Placement = Literal["system prompt", "user's turn"]


class Check(BaseModel):
    """`figure` is None where it could not be measured.

    For the reader, `asks` is its question, `needs` its limit in words, and `detail` what was found.
    """

    name: str
    asks: str | None = None
    needs: str | None = None
    passed: bool
    figure: float | None
    limit: float
    detail: str


def is_of_answers(name: str) -> bool:
    """Whether a check is of known answers: the embedded ones, or those of a user's task."""
    return name.startswith("keeps")


class Reply(BaseModel):
    """The marks say whether the judge saw the behaviour."""

    prompt: str
    unsteered: str
    steered: str
    unsteered_shows: bool | None = None
    steered_shows: bool | None = None


class Generations(BaseModel):
    """Long greedy replies. Each pair is (unsteered, steered).

    `repetition` is the share of repeated bigrams, `length` the mean in tokens, and `unended` the
    share of replies that had not ended within `tokens`.
    """

    repetition: tuple[float, float]
    length: tuple[float, float]
    unended: tuple[float, float] | None = None
    tokens: int = 48
    fault: str | None
    replies: list[Reply]


class Shown(BaseModel):
    """The share of replies with the behaviour.

    For a choice task, of questions answered the matching way.

    `random` is the share under random directions that do the same damage. `over_prompting` is
    steered less prompted.
    """

    unsteered: float
    steered: float
    prompted: float | None = None
    gain: Effect
    replies: int
    random: float | None = None
    prompted_in: Placement | None = None
    over_prompting: Effect | None = None
    examples: list[Reply] = []


class Judging(BaseModel):
    """How replies were drawn and judged.

    `accuracy` is on held-out pairs, and `tokens` None for a choice task.
    """

    name: str
    is_fitted: bool = False
    tokens: int | None = None
    accuracy: Effect | None = None


class Rung(BaseModel):
    """A vector at one dose.

    `lost` is the share of known answers that it loses, on the worst set of them.
    """

    name: str
    alpha: float
    dose: float
    damage: float | None
    shown: Shown
    lost: float | None
    checks: list[Check]
    strength: float | None = None
    is_leader: bool = False
    generations: Generations | None = None

    @property
    def failed(self) -> list[str]:
        return [check.name for check in self.checks if not check.passed]
