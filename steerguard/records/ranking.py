"""The record of a ranking."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from steerguard.core import limits
from steerguard.core.positions import Positions, Window
from steerguard.core.stats import Effect
from steerguard.records.base import Record, Settings

Reach = Literal["screen", "race", "finals", "confirmation"]


class RankSettings(Settings):
    """docs/reference.md says what each does."""

    hashed_name = "RankSettings"
    hashed_fields = (
        "positions window seed budget strength alphas top both_signs regret thorough templates wording "
        "instruction target new_tokens temperature samples"
    )

    positions: Positions = "decode"
    window: Window | None = None
    seed: int = 0
    budget: float = Field(default=0.1, gt=0)
    strength: Literal["equal-kl", "given"] = "equal-kl"
    alphas: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field(default=(0.0, 0.5, 1.0), min_length=1)
    top: int | None = Field(default=None, gt=0)
    both_signs: bool = True
    regret: bool = True
    thorough: bool = False
    templates: tuple[str, ...] = ()
    wording: str | None = None
    instruction: str | None = None
    target: str | None = None
    new_tokens: int = Field(default=32, gt=0, le=limits.NEW_TOKENS)
    temperature: float = Field(default=0.0, ge=0)
    samples: int = Field(default=1, gt=0, le=256)


class TaskSummary(BaseModel):
    name: str
    digest: str
    rows: int
    select: int
    confirm: int
    repeated: int
    one_direction: int
    wording: str | None
    select_templates: list[str]
    confirm_templates: list[str]


class Profile(BaseModel):
    """An effect, and how evenly it holds: its standard deviation and its lowest mean over templates."""

    effect: Effect
    spread: float
    worst: float
    wrong_way: float


class Candidate(BaseModel):
    """A pool member at its best sign and repair, as far as it got. `estimate` is the screen's of its effect."""

    name: str
    kind: str
    origin: str
    layers: list[int]
    norm: float
    overlap: float | None = None
    overlap_chance: float | None = None
    sign: int = 1
    alpha: float = 0.0
    dose: float | None = None
    damage: float | None = None
    questions: int = 0
    finalist: bool = False
    reached: Reach | None = None
    estimate: float | None = None
    select: Profile | None = None
    repair_gain: Effect | None = None
    same_as: str | None = None
    failure: str | None = None
    notes: list[str] = []


class Screening(BaseModel):
    """How a large pool was cut to a shortlist, and how well that predicted the exact race.

    `correlation` is Spearman's, between the shortlist's estimates and its first round. `dose_ratios` are the least
    and the greatest of its estimated doses over its exact ones.
    """

    method: Literal["gradient", "racing"]
    reason: str | None
    entrants: int
    shortlist: int
    leader_place: int
    correlation: float | None
    dose_ratios: tuple[float, float]


class Variant(BaseModel):
    """A finalist at one repair, or the leader at one dose, on the select share."""

    name: str
    alpha: float
    dose: float
    damage: float
    effect: Effect


class Reply(BaseModel):
    prompt: str
    unsteered: str
    steered: str


class Generations(BaseModel):
    """Free replies, as (unsteered, steered): the share of repeated bigrams, and the mean length in tokens."""

    repetition: tuple[float, float]
    length: tuple[float, float]
    fault: str | None
    replies: list[Reply]


class Verdict(BaseModel):
    """From the confirm share, for the leader alone. `needed` is the smallest mean effect that would have passed."""

    status: Literal["deploy", "none"]
    sentence: str
    winner: str | None
    leader: str
    tied: list[str]
    effect: Effect
    chance: float
    needed: float
    pool_size: int
    sign: int
    alpha: float
    dose: float
    damage: float
    halvings: int
    profile: Profile
    by_template: dict[str, Effect]
    controls: list[float]
    generations: Generations
    accuracy_before: float | None = None
    accuracy: Effect | None = None
    probability_before: float | None = None
    probability: Effect | None = None
    valid_mass: tuple[float, float] | None = None
    label_push: tuple[str, float] | None = None
    prompting: Effect | None = None
    noise_floor: float | None = None


class Proxy(BaseModel):
    """How well one way of scoring predicts the held-out effect. `scores` follow `RankResult.held_out`."""

    name: str
    scores: list[float]
    pick: str
    spearman: Effect | None
    regret: dict[int, Effect | None]
    pick_effect: Effect
    pick_worst: float
    flip_rate: float
    coincides_with: str | None = None


class HeldOut(BaseModel):
    names: list[str]
    effects: list[Effect]
    reliability: float | None


class StoredVector(BaseModel):
    name: str
    kind: str
    origin: str
    alpha: float
    layers: dict[int, list[float]]


class RankResult(Record):
    kind: Literal["rank"] = "rank"
    settings: RankSettings
    model_type: str
    readout: str
    words: list[str] = []
    unit: str
    task: TaskSummary
    verdict: Verdict
    candidates: list[Candidate]
    # The whole pool's members by kind, of which `candidates` may list only the first.
    kinds: dict[str, int] = {}
    screen: Screening | None = None
    variants: list[Variant]
    doses: list[Variant]
    proxies: list[Proxy]
    held_out: HeldOut | None
    vector: StoredVector
