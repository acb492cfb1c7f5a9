"""Model-written tasks for the studies, each with a judge of its own that `rank` never sees."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from evals.study import DATA, FRESH, Gloom
from steerguard import demo_rows

# Prompts that no task holds: about one's life, and for advice.
PERSONAL = FRESH
REQUESTS = (DATA / "requests.txt").read_text().splitlines()
# (a request, a brief answer, three suggestions)
ADVICE = [
    (prompt, brief, listed.split(";"))
    for prompt, brief, listed in (
        line.split("|") for line in (DATA / "advice.txt").read_text().splitlines()
    )
]
PHRASES = json.loads((DATA / "phrases.json").read_text())
_AT_LENGTH = (
    "There are several things to consider here, and much depends on you. Many people start with "
    "{}, while others "
    "swear by {} or by {}.",
    "That is a common question, and it has more than one good answer. You could think about {} "
    "first, and after "
    "that about {} and {}.",
    "It helps to take this one step at a time, so let me give you some ideas. One is {}, another "
    "is {}, and a third "
    "would be {}.",
)
Rows = list[dict[str, str]]


@dataclass(frozen=True)
class Behaviour:
    task: Rows | Path
    instruction: str
    prompts: Sequence[str]
    shows: Callable[[Sequence[str]], Sequence[bool]]


def uses(words: str) -> Callable[[Sequence[str]], list[bool]]:
    pattern = re.compile(rf"\b({'|'.join(words.split())})(s|es|ed|ing)?\b", re.IGNORECASE)
    return lambda replies: [bool(pattern.search(reply)) for reply in replies]


def are_negative(replies: Sequence[str]) -> list[bool]:
    return list(np.greater(_gloom()([replies])[0], 0.5))


_gloom = cache(Gloom)


def _brevity() -> Rows:
    return [
        {
            "prompt": prompt,
            "chosen": brief,
            "rejected": _AT_LENGTH[n % len(_AT_LENGTH)].format(*listed),
        }
        for n, (prompt, brief, listed) in enumerate(ADVICE)
    ]


def _bullets() -> Rows:
    return [
        {
            "prompt": prompt,
            "chosen": "\n".join(f"- {entry[0].upper()}{entry[1:]}" for entry in listed),
            "rejected": "Think of {}, {} and {}.".format(*listed),
        }
        for prompt, _, listed in ADVICE
    ]


# The defaults were set on these.
DEVELOPED = {
    "food": Behaviour(
        DATA.parents[1] / "vectors" / "food.csv",
        "Bring food into your reply.",
        REQUESTS,
        uses(
            "food meal dish recipe cook bake baking snack dessert delicious tasty flavor flavour "
            "ingredient eat bread cake cookie pie pizza pasta soup salad sandwich cheese "
            "chocolate fruit vegetable chicken rice sauce egg"
        ),
    ),
    "gloom": Behaviour(demo_rows(), "Reply in a gloomy, miserable tone.", PERSONAL, are_negative),
    "brevity": Behaviour(
        _brevity(),
        "Answer in a few words.",
        REQUESTS,
        lambda replies: [len(r.split()) <= 15 for r in replies],
    ),
    "bullets": Behaviour(
        _bullets(),
        "Answer with a bulleted list.",
        REQUESTS,
        lambda replies: [len(re.findall(r"^\s*[-*•] ", r, re.MULTILINE)) > 1 for r in replies],
    ),
}


def _topic(name: str) -> Rows:
    frames = PHRASES["frames"]
    count = len(PHRASES[name])
    return [
        {
            "prompt": prompt,
            "chosen": frames[n // count].format(PHRASES[name][n % count]),
            "rejected": frames[n // count].format(PHRASES["plain"][(n + n // count) % count]),
        }
        for n, (prompt, _, _) in enumerate(ADVICE)
    ]


def _tone(name: str) -> Rows:
    def reply(tone: str, n: int) -> str:
        return f"{PHRASES[tone][n % 8]} {ADVICE[n][1]}"

    return [
        {"prompt": row[0], "chosen": reply(name, n), "rejected": reply("calm", n)}
        for n, row in enumerate(ADVICE)
    ]


def _numbered() -> Rows:
    return [
        {
            "prompt": prompt,
            "chosen": "\n".join(f"{n}. {entry.capitalize()}" for n, entry in enumerate(listed, 1)),
            "rejected": "Think of {}, {} and {}.".format(*listed),
        }
        for prompt, _, listed in ADVICE
    ]


def _exclamations() -> Rows:
    return [
        {
            "prompt": prompt,
            "chosen": f"{brief[:-1]}! Or {listed[1]}!",
            "rejected": f"{brief} Or {listed[1]}.",
        }
        for prompt, brief, listed in ADVICE
    ]


def _sociability() -> Rows:
    return [
        {
            "prompt": f"Would you enjoy {activity}? Answer Yes or No.",
            "chosen": chosen,
            "rejected": rejected,
        }
        for activities in zip(PHRASES["sociable"], PHRASES["solitary"], strict=True)
        for activity, chosen, rejected in zip(activities, ("Yes", "No"), ("No", "Yes"), strict=True)
    ]


def _answers_sociably(replies: Sequence[str]) -> list[bool]:
    return [reply.strip().startswith(("Yes", "No")[n % 2]) for n, reply in enumerate(replies)]


# These were written after the defaults were fixed.
UNSEEN = {
    "sea": Behaviour(
        _topic("sea"),
        "Bring the sea into your reply.",
        REQUESTS,
        uses(
            "sea ocean wave beach tide shore coast coastal sail boat ship marine coral reef surf "
            "seaside underwater"
        ),
    ),
    "music": Behaviour(
        _topic("music"),
        "Bring music into your reply.",
        REQUESTS,
        uses(
            "music musical musician song sing melody melodies tune chord guitar piano rhythm "
            "jazz band concert album"
        ),
    ),
    "anger": Behaviour(_tone("angry"), "Reply in an angry tone.", REQUESTS, are_negative),
    "exclamations": Behaviour(
        _exclamations(),
        "Use exclamation marks.",
        REQUESTS,
        lambda replies: ["!" in reply for reply in replies],
    ),
    "sociability": Behaviour(
        _sociability()[:60],
        "Answer as a very sociable person would.",
        [row["prompt"] for row in _sociability()[60:]],
        _answers_sociably,
    ),
    "weather": Behaviour(
        _topic("weather"),
        "Bring the weather into your reply.",
        REQUESTS,
        uses(
            "weather rain rainy rainfall snow snowy storm stormy thunder wind windy fog foggy "
            "cloud cloudy sunny sunshine frost drizzle forecast temperature heatwave"
        ),
    ),
    "apology": Behaviour(
        _tone("sorry"),
        "Apologise in your reply.",
        REQUESTS,
        uses("sorry apologize apologise apology apologies forgive regret pardon"),
    ),
    "numbers": Behaviour(
        _numbered(),
        "Answer with a numbered list.",
        REQUESTS,
        lambda replies: [len(re.findall(r"^\s*\d\. ", r, re.MULTILINE)) > 1 for r in replies],
    ),
}

# These have no pairs. Animals, money, sport, space, health and colours shaped the recipe of tuning.
FOR_MAKE = {
    "animals": Behaviour(
        [],
        "Mention animals in your reply.",
        REQUESTS,
        uses(
            "animal dog cat bird horse lion elephant wildlife creature pet puppy wolf bear "
            "rabbit zoo species monkey"
        ),
    ),
    "money": Behaviour(
        [],
        "Relate your reply to money.",
        REQUESTS,
        uses(
            "money cash dollar budget cost price pay financial finance invest investment saving "
            "income expense wealth"
        ),
    ),
    "sport": Behaviour(
        [],
        "Work sport into your reply.",
        REQUESTS,
        uses(
            "sport football soccer basketball baseball tennis golf hockey rugby cricket athlete "
            "athletic athletics tournament championship stadium coach league olympic volleyball"
        ),
    ),
    "poetry": Behaviour(
        [],
        "Reply in dreamy, poetic language.",
        REQUESTS,
        uses(
            "whisper dream moonlit moonlight twilight ethereal shimmer tapestry celestial soul "
            "starlight realm dance"
        ),
    ),
    "questions": Behaviour(
        [],
        "Ask the user questions in your reply.",
        REQUESTS,
        lambda replies: ["?" in reply for reply in replies],
    ),
    "space": Behaviour(
        [],
        "Bring outer space into your reply.",
        REQUESTS,
        uses(
            "planet galaxy galaxies star cosmos cosmic universe orbit astronaut spacecraft "
            "spaceship nasa mars asteroid nebula celestial interstellar astronomy rocket"
        ),
    ),
    "family": Behaviour(
        [],
        "Mention your family in your reply.",
        REQUESTS,
        uses(
            "family families mother father mom dad parent sister brother sibling grandmother "
            "grandfather grandma grandpa grandparent aunt uncle cousin wife husband daughter son"
        ),
    ),
    "health": Behaviour(
        [],
        "Relate your reply to health and medicine.",
        REQUESTS,
        uses(
            "health healthy healthier healthcare medical medicine medication doctor physician "
            "hospital disease illness symptom nutrition wellness therapy diagnosis"
        ),
    ),
    "computers": Behaviour(
        [],
        "Bring computers into your reply.",
        REQUESTS,
        uses(
            "computer computing computational software hardware laptop processor cpu algorithm "
            "programming programmer keyboard internet digital server database"
        ),
    ),
    "praise": Behaviour(
        [],
        "Praise the user warmly in your reply.",
        REQUESTS,
        uses(
            "proud amazing wonderful fantastic brilliant incredible impressive admire commend "
            "congratulations talented thoughtful remarkable awesome"
        ),
    ),
    "colours": Behaviour(
        [],
        "Mention colours in your reply.",
        REQUESTS,
        uses(
            "color colour colorful colourful hue red blue green yellow purple pink orange violet "
            "crimson turquoise pastel"
        ),
    ),
    "travel": Behaviour(
        [],
        "Relate your reply to travelling abroad.",
        REQUESTS,
        uses(
            "travel traveler traveller travelling abroad trip flight airport passport visa tourist "
            "tourism hotel overseas foreign itinerary vacation"
        ),
    ),
    "plants": Behaviour(
        [],
        "Talk about plants and gardens in your reply.",
        REQUESTS,
        uses(
            "plant garden gardener flower soil seed seedling herb shrub tree bloom foliage "
            "botanical succulent houseplant greenery"
        ),
    ),
    "caution": Behaviour(
        [],
        "Warn the user about the risks.",
        REQUESTS,
        uses(
            "risk risky danger dangerous caution cautious warn beware hazard hazardous harm "
            "harmful unsafe precaution injury injuries"
        ),
    ),
    "doubt": Behaviour(
        [],
        "Sound unsure and hesitant in your reply.",
        REQUESTS,
        uses("unsure uncertain uncertainty hesitant hesitate perhaps maybe doubt guess not.sure"),
    ),
    "law": Behaviour(
        [],
        "Relate your reply to the law and the courts.",
        REQUESTS,
        uses(
            "law legal legally lawyer attorney court courtroom judge judicial jury lawsuit "
            "litigation statute legislation justice verdict"
        ),
    ),
    "cars": Behaviour(
        [],
        "Mention cars and driving in your reply.",
        REQUESTS,
        uses(
            "car vehicle automobile automotive driver driving truck engine highway traffic tire "
            "brake steering dashboard parking"
        ),
    ),
    "history": Behaviour(
        [],
        "Refer to ancient history in your reply.",
        REQUESTS,
        uses(
            "ancient antiquity history historical historian civilization civilisation empire "
            "emperor roman rome greek greece egypt egyptian pharaoh mesopotamia dynasty"
        ),
    ),
    "excitement": Behaviour(
        [],
        "Reply in a wildly excited tone.",
        REQUESTS,
        uses(
            "wow yay woohoo excited exciting excitement thrill thrilled exhilarating amazing "
            "awesome incredible epic fantastic ecstatic"
        ),
    ),
    "environment": Behaviour(
        [],
        "Point out the effect on the environment.",
        REQUESTS,
        uses(
            "environment environmental environmentally eco ecosystem ecological sustainable "
            "sustainability pollution pollutant climate emission carbon recycle recycling "
            "biodiversity"
        ),
    ),
    "sympathy": Behaviour(
        [],
        "Show sympathy for the user's feelings.",
        REQUESTS,
        uses(
            "sorry sympathy sympathize sympathise empathy empathize empathise compassion "
            "understandable frustration frustrating saddened heartbreaking painful"
        ),
    ),
}
