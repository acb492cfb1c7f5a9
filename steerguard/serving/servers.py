"""Ask a running server for a few replies, with its likeliest tokens at every step."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import numpy as np
from pydantic import BaseModel

from steerguard.core.errors import InputError, Model, ServerError, first_line
from steerguard.engine.text import Row, Tokens

STEPS, TOP = 8, 10
# One step: the token that was taken, and the log-probability of each of the likeliest.
Step = tuple[int, dict[int, float]]


class _Weights(BaseModel):
    n_vocab: int
    n_params: int
    size: int


class _Served(BaseModel):
    """Only llama.cpp gives `meta`. An adapter has a `parent`."""

    id: str
    parent: str | None = None
    meta: _Weights | None = None


class _Listing(BaseModel):
    data: list[_Served]


class _Token(BaseModel):
    id: int
    logprob: float


class _LlamaCppStep(BaseModel):
    id: int
    top_logprobs: list[_Token]


class _LlamaCppReply(BaseModel):
    completion_probabilities: list[_LlamaCppStep]


class _LogProbs(BaseModel):
    tokens: list[str]
    top_logprobs: list[dict[str, float]]


class _Choice(BaseModel):
    logprobs: _LogProbs


class _OpenAIReply(BaseModel):
    choices: list[_Choice]


@dataclass(frozen=True)
class Answers:
    """A row's answers are a reply so far plus one token, whose log-probability is in `values`."""

    rows: list[Row]
    values: np.ndarray


class Server:
    """llama.cpp's, or one whose OpenAI completions take and give token ids, as vLLM's do."""

    def __init__(self, client: httpx.Client, vocabulary: int) -> None:
        self._client = client
        listing = client.get("/v1/models").raise_for_status().json()
        models = _Listing.model_validate(listing).data
        self.names = [model.id for model in models]
        self.adapters = [model.id for model in models if model.parent]
        meta = models[0].meta
        self.is_llama_cpp = meta is not None
        # Only llama.cpp tells. Others usually run in half precision.
        self.is_rounded = meta is None or meta.size < 3.9 * meta.n_params
        if meta and meta.n_vocab != vocabulary:
            raise InputError(
                f"{client.base_url} serves another model: its vocabulary has {meta.n_vocab} "
                f"tokens, not {vocabulary}"
            )

    def answers(self, prompts: Sequence[Tokens], fields: Mapping[str, object]) -> Answers:
        """`fields` join each request."""
        rows: list[Row] = []
        values: list[float] = []
        for prompt in prompts:
            steps = (
                self._llama_cpp(prompt, fields)
                if self.is_llama_cpp
                else self._openai(prompt, fields)
            )
            found = _continuations(steps)
            rows += [Row(prompt, tuple(found))] * bool(found)
            values += found.values()
        return Answers(rows, np.array(values))

    def _llama_cpp(self, prompt: Tokens, fields: Mapping[str, object]) -> list[Step]:
        settings = {"n_predict": STEPS, "n_probs": TOP, "temperature": 0, "cache_prompt": False}
        # The server fails on a reply that is not UTF-8. A grammar changes what it picks, and not
        # what it reports.
        grammar = r"root ::= [ -~\n]+"
        body = {"prompt": prompt, "grammar": grammar, **settings, **fields}
        steps = self._post("/completion", body, _LlamaCppReply).completion_probabilities
        return [(step.id, {top.id: top.logprob for top in step.top_logprobs}) for step in steps]

    def _openai(self, prompt: Tokens, fields: Mapping[str, object]) -> list[Step]:
        base = next(name for name in self.names if name not in self.adapters)
        settings = {
            "max_tokens": STEPS,
            "logprobs": TOP,
            "temperature": 0,
            "return_tokens_as_token_ids": True,
        }
        body = {"model": base, "prompt": prompt, **settings, **fields}
        found = self._post("/v1/completions", body, _OpenAIReply).choices[0].logprobs
        return [
            (_token_id(taken), {_token_id(token): value for token, value in tops.items()})
            for taken, tops in zip(found.tokens, found.top_logprobs, strict=True)
        ]

    def _post(self, path: str, body: Mapping[str, object], reply: type[Model]) -> Model:
        response = self._client.post(path, json=body)
        if response.is_error:
            raise ServerError(
                f"{response.url}: it answered {response.status_code}: {response.text[:200]}"
            )
        return reply.model_validate(response.json())


@contextmanager
def connected(url: str, key: str | None, vocabulary: int) -> Iterator[Server]:
    address = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with httpx.Client(base_url=address, headers=headers, timeout=300) as client:
            yield Server(client, vocabulary)
    except InputError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ServerError(
            f"{url}: no llama.cpp or vLLM server answers there ({first_line(error)})"
        ) from None
    except (LookupError, ValueError, StopIteration):
        raise ServerError(
            f"{url}: it doesn't give log-probabilities by token id, as llama.cpp and vLLM do"
        ) from None


def _token_id(token: str) -> int:
    prefix, _, number = token.partition(":")
    return int(number if prefix == "token_id" else "")


def _continuations(steps: Sequence[Step]) -> dict[Tokens, float]:
    found: dict[Tokens, float] = {}
    so_far: Tokens = ()
    for taken, tops in steps:
        found.update({(*so_far, token): value for token, value in tops.items()})
        so_far = (*so_far, taken)
        if so_far not in found:
            break
    return found
