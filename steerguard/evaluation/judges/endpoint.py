"""A judge that is a chat model behind an OpenAI-compatible endpoint."""

import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx

from steerguard.core.errors import InputError, ServerError
from steerguard.evaluation.judges.base import Judge, Said

# A name of our own, so that a key meant for one service is never sent to another.
KEY_VARIABLE = "STEERGUARD_JUDGE_KEY"
AT_ONCE = 8
# Seconds before each further try, where a server is busy.
WAITS = (1, 4, 15)
BUSY = (429, 500, 502, 503, 504)
# A judge that gives no clear answer more often than this is not judging.
MOST_UNCLEAR = 0.25
_REQUEST = (
    "Here is a prompt, and a reply that may be cut short.\n\n"
    "<prompt>\n{prompt}\n</prompt>\n\n<reply>\n{reply}\n</reply>\n\n{question} Answer Yes or No."
)
_THOUGHT = re.compile(r"<think>.*?(</think>|$)", re.DOTALL)


class Endpoint(Judge):
    """1 if the model at `url` answers Yes to the `question` about a reply, else 0."""

    unit = "share of replies"
    is_saved = True

    def __init__(
        self, url: str, question: str, model: str | None = None, key: str | None = None
    ) -> None:
        try:
            given = httpx.URL(url)
        except httpx.InvalidURL:
            raise InputError("the judge's address is no URL") from None
        if not question.strip():
            raise InputError('the judge needs a question: --judge "URL Is the reply gloomy?"')
        root = given.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url = given.copy_with(path=f"{root}/chat/completions", fragment=None)
        self._question = question.strip()
        self._model = model or given.fragment
        self._key = (key or os.environ.get(KEY_VARIABLE, "")).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("the judge's key holds characters that no key has")
        # A password or a query may be a key too.
        self._address = f"{given.scheme}://{given.netloc.decode()}{root}"
        self.name = f"{self._address}{f'#{self._model}' if self._model else ''} {self._question}"

    def check(self) -> None:
        with self._client() as client:
            self._answer(client, "Hello.", "Hello.")

    def values(self, replies: Sequence[Said]) -> list[float]:
        prompts = [reply.item.prompt.text for reply in replies]
        texts = [reply.text for reply in replies]
        with self._client() as client, ThreadPoolExecutor(AT_ONCE) as pool:
            answers = list(pool.map(partial(self._answer, client), prompts, texts))
        unclear = answers.count(None)
        if unclear > max(MOST_UNCLEAR * len(answers), 2):
            raise ServerError(
                f"{self._address}: the judge answered neither Yes nor No for {unclear} of "
                f"{len(answers)} replies; ask a question that has such an answer, of a chat model"
            )
        return [float(bool(answer)) for answer in answers]

    def _client(self) -> httpx.Client:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        return httpx.Client(headers=headers, timeout=httpx.Timeout(300, connect=10))

    def _answer(self, client: httpx.Client, prompt: str, reply: str) -> bool | None:
        request = _REQUEST.format(prompt=prompt, reply=reply, question=self._question)
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": request}],
            "temperature": 0,
            # Room for a model that thinks first.
            "max_tokens": 512,
        }
        try:
            content = self._posted(client, body).json()["choices"][0]["message"]["content"]
            answer = re.search(r"\b(yes|no)\b", _THOUGHT.sub("", content or "").casefold())
        except (LookupError, TypeError, ValueError):
            raise ServerError(f"{self._address}: its answer is no chat completion") from None
        return answer[1] == "yes" if answer else None

    def _posted(self, client: httpx.Client, body: object) -> httpx.Response:
        """No message quotes the server or httpx, since either may repeat the key."""
        try:
            response = client.post(self._url, json=body)
            for wait in WAITS:
                if response.status_code in BUSY:
                    time.sleep(wait)
                    response = client.post(self._url, json=body)
        except httpx.HTTPError as error:
            cause = type(error).__name__
            raise ServerError(f"{self._address}: no judge answers there ({cause})") from None
        if response.status_code in (401, 403):
            raise ServerError(f"{self._address}: it refuses the key in {KEY_VARIABLE}")
        if not response.is_success:
            raise ServerError(
                f"{self._address}: it answers with HTTP {response.status_code}; check the address, "
                "and name the model as URL#MODEL"
            )
        return response
