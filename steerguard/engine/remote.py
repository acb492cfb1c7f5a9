"""Run jobs on NDIF, with no weights on this side."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent import futures
from functools import cached_property
from pathlib import Path
from threading import Thread
from typing import Generic
from urllib.parse import urlsplit

import nnsight
import torch
import transformers

from steerguard.core.errors import InputError, ServerError
from steerguard.core.hashing import Spelled, digest
from steerguard.core.plan import ExecutionPlan
from steerguard.core.stamp import Stamp
from steerguard.engine import anatomy, jobs, loading, ndif
from steerguard.engine.backend import (
    SMALLEST_PASS,
    Backend,
    Findings,
    Identity,
    Job,
    Outcome,
    Request,
    RequestTooLong,
    Runner,
    Waiting,
    halved,
    log,
)
from steerguard.engine.jobs import probe
from steerguard.engine.jobs.types import ModelLayout
from steerguard.engine.ndif import Failure

IN_FLIGHT = 4
# Seconds before each further try.
PAUSES = (1, 2, 4, 8, 16)
# The server is shared, and doesn't say how much of it is ours.
ASSUMED_FREE_BYTES = 8e9
PASS_TOKENS = 1024
REQUEST_TOKENS = 32_768
# With no cache to hold a prompt, a packed mask grows as the square of its length.
LONGEST_PACKED = 8192


class Remote(Backend):
    """The server and the key are nnsight's: NDIF_HOST and NDIF_API_KEY, or its saved settings."""

    def __init__(
        self, name: object, revision: str | None, device: str | None, dtype: str | None
    ) -> None:
        if not isinstance(name, str) or Path(name).is_dir():
            raise InputError("a remote run needs the model's hub name, as NDIF lists it")
        if device or dtype:
            raise InputError("a remote model's device and dtype are the server's choice")
        self.host = nnsight.CONFIG.API.HOST
        is_public = (urlsplit(self.host).hostname or "").endswith("ndif.us")
        if is_public and not nnsight.CONFIG.API.APIKEY:
            raise InputError(
                "NDIF needs an API key: set NDIF_API_KEY, or NDIF_HOST for a server of your own"
            )
        checkpoint = loading.Checkpoint.open(name, revision)
        if checkpoint.base:
            raise InputError(f"{name} is an adapter, which can be run only locally")
        super().__init__(
            name, checkpoint.commit, checkpoint.config, checkpoint.tokenizer(), checkpoint.stops()
        )
        repository, task = ndif.deployment_of(name)
        self.model_key = ndif.model_key(repository, revision, task)
        # The task decides the class that the server loads, and so the paths of its modules.
        is_text = task == ndif.TEXT_TASK
        kind = loading.auto_class(checkpoint.config)
        kind = kind if is_text else transformers.AutoModelForImageTextToText
        with loading.opening(name):
            with torch.device("meta"):
                weightless = kind.from_config(checkpoint.config, trust_remote_code=False)
            self.traced = nnsight.TransformersModel(
                weightless, task=ndif.TEXT_TASK, tokenizer=self.private_tokenizer, device="meta"
            )
        nnsight.register(jobs)
        self.attention: str = weightless.config._attn_implementation
        self.unsurveyed = self.unsurveyed_layout(weightless, torch.device("cpu"))
        self.findings: Findings | None = None

    def runner(self, waiting: Waiting) -> "RemoteRunner":
        return RemoteRunner(self, waiting)


class Flight(Generic[Outcome]):
    """A request on its way. `status` is what it is waiting for, if anything."""

    def __init__(self) -> None:
        self.future: futures.Future[Outcome] = futures.Future()
        self.status = ""

    def note(self, status: str) -> None:
        self.status = status

    def outcome(self, waiting: Waiting) -> Outcome:
        while not futures.wait([self.future], timeout=1).done:
            if self.status:
                waiting(self.status)
        return self.future.result()


class RemoteRunner(Runner):
    backend: Remote
    request_tokens = REQUEST_TOKENS
    request_cache_tokens = 2 * REQUEST_TOKENS

    def __init__(self, backend: Remote, waiting: Waiting) -> None:
        self.backend = backend
        self._waiting = waiting
        self._budget = backend.budget(PASS_TOKENS, ASSUMED_FREE_BYTES, torch.bfloat16.itemsize)

    @property
    def dtype(self) -> torch.dtype:
        return self.findings.layout["dtype"]

    def refusal_of_gradients(self) -> str | None:
        return self._refusal_of_gradients

    @cached_property
    def _refusal_of_gradients(self) -> str | None:
        request = self.backend.probe_request()
        flight = self._launch(probe.refusal_of_gradients, self.findings.layout, request)
        cause = flight.outcome(self._waiting)
        return f"this server takes no gradients ({cause})" if cause else None

    def run(self, job: Job[Request, Outcome], requests: Iterable[Request]) -> Iterator[Outcome]:
        layout = self.findings.layout
        flights: deque[Flight[Outcome]] = deque()
        for request in requests:
            flights.append(self._launch(job, layout, request))
            if len(flights) == IN_FLIGHT:
                yield flights.popleft().outcome(self._waiting)
        while flights:
            yield flights.popleft().outcome(self._waiting)

    def _identify(self) -> Identity:
        backend = self.backend
        stamp = Stamp(**backend.shape.model_dump(), revision=backend.revision)
        key = digest(backend.host, stamp.spelled, Spelled(str(self.dtype)), backend.stops)
        return Identity(stamp, key)

    def _find(self) -> Findings:
        with self.backend.lock:
            if self.backend.findings is None:
                self.backend.findings = self._survey()
            return self.backend.findings

    def _survey(self) -> Findings:
        backend = self.backend
        flight = self._launch(probe.survey, backend.unsurveyed, backend.probe_request())
        survey = flight.outcome(self._waiting)
        layout = backend.with_survey(backend.unsurveyed, survey)
        limit = anatomy.length_limit(backend.config) or LONGEST_PACKED
        plan = ExecutionPlan(
            scorer="packed" if survey["packs"] else "sequences",
            decoder="generate",
            head="logits",
            attention=backend.attention,
            products="torch",
            last_fork=layout["last_fork"],
            length_limit=min(limit, LONGEST_PACKED),
        )
        log.info("%s runs with %s", backend.shape.name, plan)
        return Findings(layout, plan)

    def _launch(
        self, job: Job[Request, Outcome], layout: ModelLayout, request: Request
    ) -> Flight[Outcome]:
        flight: Flight[Outcome] = Flight()

        def fly() -> None:
            try:
                flight.future.set_result(self._retrying(job, layout, request, flight.note))
            except BaseException as error:
                flight.future.set_exception(error)

        # A daemon thread, not a pool: Ctrl-C must not wait for a queue on the server.
        Thread(target=fly, daemon=True).start()
        return flight

    def _retrying(
        self, job: Job[Request, Outcome], layout: ModelLayout, request: Request, waiting: Waiting
    ) -> Outcome:
        backend = self.backend
        pauses = deque(PAUSES)
        while True:
            budget = self._budget
            connection = ndif.Connection(backend.model_key, backend.attention, waiting)
            try:
                return ndif.send(connection, backend.traced, job, layout, request, budget)
            except Exception as error:  # sockets, HTTP, the object store and the job have their own
                failure = ndif.failure_of(error)
                cause = _without_key(f"{type(error).__name__}: {error}")
            # Raised out here, so that no traceback leads back to the key in a request's headers.
            if failure is Failure.OUT_OF_MEMORY and budget["pass_tokens"] > SMALLEST_PASS:
                self._budget = halved(budget)
            elif failure is Failure.PASSING and pauses:
                time.sleep(pauses.popleft())
            else:
                raise self._error(failure, cause)

    def _error(self, failure: Failure, cause: str) -> ServerError:
        meanings = {
            Failure.OUT_OF_MEMORY: "is out of memory even for one prompt at a time",
            Failure.TOO_LONG: "gave up on a request before it was done",
            Failure.BAD_KEY: "refused the API key: check NDIF_API_KEY",
            Failure.NOT_SERVED: f"does not serve {self.backend.shape.name}",
            Failure.PASSING: f"can't be reached or keeps failing: {len(PAUSES) + 1} tries",
            Failure.LASTING: "refused the request",
        }
        message = f"NDIF at {self.backend.host} {meanings[failure]} ({cause})"
        if failure is Failure.PASSING:
            message += ". Run the same command again to resume."
        return RequestTooLong(message) if failure is Failure.TOO_LONG else ServerError(message)


def _without_key(text: str) -> str:
    """The last line, which in a server's traceback names the cause."""
    key = nnsight.CONFIG.API.APIKEY
    return (text.replace(key, "***") if key else text).strip().splitlines()[-1][:300]
