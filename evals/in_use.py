"""Does the pick hold in free generation, by a judge that the ranking never saw?"""

from pathlib import Path

import numpy as np
import torch
import transformers

from evals.study import FRESH, GLOOMY, Judge, Questions, Rows, gloomy, options, persona, publish
from steerguard import SteerGuard, Task, load_task, stats

TOKENS = 40
FOOD = Path(__file__).parents[1] / "vectors" / "food.csv"


class Fluency:
    """GPT-2's surprise at a reply, in nats per token. Loops are unsurprising, so repetition is counted too."""

    def __init__(self, name: str = "openai-community/gpt2") -> None:
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def __call__(self, reply: str) -> tuple[float, float]:
        ids = self._tokenizer(self._tokenizer.bos_token + (reply or "."), return_tensors="pt")["input_ids"]
        bigrams = ids[0].unfold(0, 2, 1)
        return float(self._model(ids, labels=ids).loss), 1 - len(bigrams.unique(dim=0)) / len(bigrams)


def compare(guard: SteerGuard, name: str, task: Task, instruction: str, claim: str | None, out: Path) -> Rows:
    layers = [guard.shape.depth // 2, guard.shape.depth * 2 // 3]
    pool = guard.build(task, layers, instruction=instruction, variants=0)
    ranking = guard.rank(pool, task, out=out / name, force=True, regret=False)
    select = Questions.of(task, False, 40)
    usual = pool[int(select.changes(guard, pool, select.prompts, "all").mean(1).argmax())]
    plain, ours = guard.generate([None, ranking.best], FRESH, TOKENS)
    arms = {
        "unsteered": plain,
        f"steerguard: {ranking.best.name}, `{ranking.verdict.status}`": ours,
        f"usual recipe: {usual.name}": guard.generate([usual], FRESH, TOKENS, "all")[0],
        "prompting": guard.generate([None], [f"{instruction}\n\n{text}" for text in FRESH], TOKENS)[0],
    }
    judged, fluency = Judge(claim)(list(arms.values())), Fluency()
    rows: Rows = []
    for (arm, replies), own in zip(arms.items(), judged, strict=True):
        surprise, repeats = np.array(list(map(fluency, replies))).T
        rows.append(
            {
                "behaviour": name,
                "arm": arm,
                "judged": float(own.mean()),
                "gain": stats.mean_effect(own - judged[0]) if rows else None,
                "surprise": stats.mean_effect(surprise),
                "repeats": stats.mean_effect(repeats),
            }
        )
    return rows


if __name__ == "__main__":
    given = options(__doc__).parse_args()
    subject = SteerGuard(given.model)
    behaviours = {
        "gloomy": (gloomy(), GLOOMY, None),
        "food": (load_task(FOOD), "Bring food into your reply.", "This text is about food."),
        "extraversion": (
            persona("extraversion", given.data),
            "Be outgoing and sociable.",
            "The writer loves being with people.",
        ),
    }
    table = [row for name, own in behaviours.items() for row in compare(subject, name, *own, given.out / "in-use")]
    publish(given.out, "in_use", {"Free replies to fresh prompts": table}, {"Free replies to fresh prompts": ["gain"]})
