"""Compare a llama.cpp server's log-probabilities with ours, under the vector and under the likely mistakes."""

from dataclasses import replace
from typing import Any, Literal

import httpx
import numpy as np
from pydantic import BaseModel

from steerguard.core.edit import BASELINE, Edit
from steerguard.core.errors import InputError, ServerError, first_line
from steerguard.core.vector import SteeringVector
from steerguard.engine.session import Session
from steerguard.engine.text import Row, Tokens
from steerguard.tasks.embedded import neutral_prompts

_PROMPTS, _STEPS, _TOP = 6, 8, 10
MEASURED, UNSTEERED = "the vector as measured", "no vector"
Status = Literal["steered as measured", "not steered", "steered otherwise", "can't tell"]


class Verification(BaseModel):
    """`gaps` has the root-mean-square gap in nats between the server and each account of what it does."""

    status: Status
    reason: str
    largest_gap: float
    gaps: dict[str, float]
    values: int


def verify(session: Session, vector: SteeringVector, url: str, key: str | None = None) -> Verification:
    vector.check_fits(session.shape)
    vector.check_nonzero()
    prompts = [session.codec.prompt(prompt, _STEPS) for prompt in neutral_prompts()[:_PROMPTS]]
    rows, theirs, quantised = _ask(url.rstrip("/"), key, prompts, session.config.vocab_size)
    accounts = _accounts(vector, session.shape.depth)
    with session.stage("Replaying the server's replies"):
        scores = session.score([(edit, row) for edit in accounts.values() for row in rows])
    # Each answer is the reply so far plus one token, so a step's own term is the difference from the reply's.
    terms = [_step_terms(own, row) for own, row in zip(scores, rows * len(accounts), strict=True)]
    predictions = np.concatenate(terms).reshape(len(accounts), -1)
    return judge(theirs, dict(zip(accounts, predictions, strict=True)), quantised or "16" in session.dtype)


def judge(server: np.ndarray, predictions: dict[str, np.ndarray], rounded: bool) -> Verification:
    """An account fits if what it leaves unexplained is small beside its distance from the others.

    Rounding and quantisation are then only noise. With `rounded` weights on either side, a poor fit may be that noise.
    """

    def rms(values: np.ndarray) -> float:
        return float(np.sqrt(np.mean(values**2)))

    gaps = {name: rms(server - own) for name, own in predictions.items()}
    best = min(gaps, key=gaps.__getitem__)
    noise, signal = gaps[best], rms(predictions[MEASURED] - predictions[UNSTEERED])
    # An account that predicts the same as the vector, such as its own positions at the last block, is no rival.
    apart = {name: rms(own - predictions[best]) for name, own in predictions.items()}
    rivals = [distance for name, distance in apart.items() if distance > 1e-4 or {name, best} == {MEASURED, UNSTEERED}]
    status: Status
    if best == MEASURED and noise < min(rivals) / 2:
        status, reason = "steered as measured", f"The server is {noise:.2g} nats from our steered model"
    elif best == UNSTEERED and noise < signal / 2:
        status, reason = "not steered", f"The server is {noise:.2g} nats from our unsteered model"
    elif best not in (MEASURED, UNSTEERED) and noise < min(apart[MEASURED], apart[UNSTEERED]) / 2:
        status, reason = "steered otherwise", f"The server is {noise:.2g} nats from {best}"
    elif rounded or noise < 0.02:
        status, reason = "can't tell", f"Quantisation or rounding leaves a gap of {noise:.2g} nats to every account"
    else:
        status, reason = "steered otherwise", f"The server is {noise:.2g} nats or more from every account that we tried"
    return Verification(
        status=status,
        reason=f"{reason}; the vector moves log-probabilities by {signal:.2g}.",
        largest_gap=float(np.abs(server - predictions[MEASURED]).max()),
        gaps=gaps,
        values=len(server),
    )


def _accounts(vector: SteeringVector, depth: int) -> dict[str, Edit]:
    accounts = {MEASURED: Edit.steering(vector), UNSTEERED: BASELINE}
    for shift, word in ((-1, "lower"), (1, "higher")):
        if layers := {layer + shift: vector[layer] for layer in vector.layers if 0 <= layer + shift < depth}:
            accounts[f"the vector one block {word}"] = Edit.steering(replace(vector, layers=layers))
    accounts.update({f"the vector times {factor:g}": Edit.steering(vector * factor) for factor in (-1, 0.5, 2)})
    for positions in ("all", "decode"):
        if positions != vector.positions:
            accounts[f"the vector at {positions!r} positions"] = Edit.steering(vector, positions)
    return accounts


def _step_terms(sums: np.ndarray, row: Row) -> np.ndarray:
    total = {(): 0.0, **dict(zip(row.answers, sums, strict=True))}
    return np.array([total[answer] - total[answer[:-1]] for answer in row.answers])


def _ask(url: str, key: str | None, prompts: list[Tokens], vocabulary: int) -> tuple[list[Row], np.ndarray, bool]:
    """The server's top tokens at each step, as rows to score; its log-probabilities; and whether it is quantised."""
    rows: list[Row] = []
    values: list[float] = []
    settings: dict[str, Any] = {"n_predict": _STEPS, "n_probs": _TOP, "temperature": 0, "cache_prompt": False}
    # The server fails on a reply that is not UTF-8. A grammar changes what it picks, and not what it reports.
    settings["grammar"] = r"root ::= [ -~\n]+"
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with httpx.Client(base_url=url if "://" in url else f"http://{url}", headers=headers, timeout=300) as client:
            meta = client.get("/v1/models").raise_for_status().json()["data"][0]["meta"]
            if meta["n_vocab"] != vocabulary:
                raise InputError(
                    f"{url} serves another model: its vocabulary has {meta['n_vocab']} tokens, not {vocabulary}"
                )
            for prompt in prompts:
                reply = client.post("/completion", json={"prompt": prompt, **settings}).raise_for_status().json()
                found = _top_tokens(reply)
                rows += [Row(prompt, tuple(found))] * bool(found)
                values += found.values()
            quantised = meta["size"] < 3.9 * meta["n_params"]
    except InputError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ServerError(f"{url}: no llama.cpp server answers there ({first_line(error)})") from None
    except (KeyError, IndexError, TypeError, ValueError):
        raise ServerError(f"{url}: its answer is not a llama.cpp server's") from None
    return rows, np.array(values), quantised


def _top_tokens(reply: dict[str, Any]) -> dict[Tokens, float]:
    found: dict[Tokens, float] = {}
    so_far: Tokens = ()
    for step in reply["completion_probabilities"]:
        found.update({(*so_far, top["id"]): top["logprob"] for top in step["top_logprobs"]})
        so_far = (*so_far, step["id"])
        if so_far not in found:
            break
    return found
