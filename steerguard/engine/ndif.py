"""Send one request to NDIF, wait for it, and tell what a failure means."""

import enum
import json
from collections.abc import Callable
from contextlib import closing
from typing import Any

import httpx
import huggingface_hub
import nnsight
import torch
import websocket
from nnsight.intervention.backends.remote import RemoteBackend, RemoteError
from nnsight.schema.response import Status
from transformers.pipelines import TASK_ALIASES

from steerguard.engine.backend import Job, Outcome, Request, is_out_of_memory
from steerguard.engine.jobs.types import Budget, ModelLayout, Traced

TEXT_TASK = "text-generation"
# A connection that is quiet for this long is pinged, and given up after as long again.
QUIET_SECONDS = 30
WAITING = (Status.QUEUED, Status.PROVISIONING, Status.DEPLOYING)


class Failure(enum.Enum):
    OUT_OF_MEMORY = enum.auto()
    TOO_LONG = enum.auto()
    BAD_KEY = enum.auto()
    NOT_SERVED = enum.auto()
    PASSING = enum.auto()
    LASTING = enum.auto()


# The server reports failures only as text.
SIGNS = {
    Failure.TOO_LONG: ("exceeded the execution timeout",),
    Failure.BAD_KEY: ("api key", "api-key", "status 401", "status 403"),
    Failure.NOT_SERVED: ("could not deploy", "not deployed", "hotswap"),
    Failure.PASSING: ("try again", "preempted", "unavailable"),
}


def failure_of(error: Exception) -> Failure:
    if is_out_of_memory(error):
        return Failure.OUT_OF_MEMORY
    for failure, signs in SIGNS.items():
        if any(sign in str(error).lower() for sign in signs):
            return failure
    cause = error.__cause__ if isinstance(error, RemoteError) and error.__cause__ else error
    if isinstance(cause, httpx.HTTPStatusError):
        status = cause.response.status_code
        if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            return Failure.TOO_LONG
        is_busy = status == httpx.codes.TOO_MANY_REQUESTS or httpx.codes.is_server_error(status)
        return Failure.PASSING if is_busy else Failure.LASTING
    is_network = isinstance(cause, OSError | httpx.HTTPError | websocket.WebSocketException)
    return Failure.PASSING if is_network else Failure.LASTING


def deployment_of(name: str) -> tuple[str, str]:
    """The hub's own name for a model, and its task. NDIF names a deployment by both."""
    try:
        card = huggingface_hub.model_info(name)
    except Exception:  # offline, or a model of a private server: the name must do
        return name, TEXT_TASK
    task = card.pipeline_tag or TEXT_TASK
    return card.id, TASK_ALIASES.get(task, task)


def model_key(repository: str, revision: str | None, task: str) -> str:
    facts = {"repo_id": repository, "revision": revision, "task": task}
    return f"nnsight.modeling.transformers.TransformersModel:{json.dumps(facts)}"


class Connection(RemoteBackend):
    """nnsight's, but it notices a dead server, and hands on what a queued request waits for."""

    def __init__(self, key: str, attention: str, waiting: Callable[[str], None]) -> None:
        super().__init__(key, env={"attn_implementation": attention})
        self.display.enabled = False
        self._waiting = waiting

    def request(self, request: Any, tracer: Any) -> Any:
        blob = self._serialize(tracer)
        header = {"ndif-api-key": self.api_key} if self.api_key else None
        address = f"{self.ws_host}/subscribe"
        with closing(websocket.create_connection(address, QUIET_SECONDS, header=header)) as socket:
            request.session_id = json.loads(_next_message(socket))["session_id"]
            self.send(request, blob)
            while True:
                response = self.parse(_next_message(socket))
                self._waiting(response.description if response.status in WAITING else "")
                result = self.handle(response)
                if response.status == Status.COMPLETED:
                    return result


def _next_message(socket: websocket.WebSocket) -> str | bytes:
    """A queue may be silent for hours, so silence alone is no failure. An unanswered ping is."""
    was_pinged = False
    while True:
        try:
            opcode, data = socket.recv_data(control_frame=True)
        except websocket.WebSocketTimeoutException:
            if was_pinged:
                raise TimeoutError("the connection went silent") from None
            socket.ping()
            was_pinged = True
            continue
        was_pinged = False
        if opcode == websocket.ABNF.OPCODE_CLOSE:
            raise ConnectionError("the server closed the connection")
        if opcode == websocket.ABNF.OPCODE_TEXT:
            return data.decode()
        if opcode == websocket.ABNF.OPCODE_BINARY:
            return data


def send(
    connection: Connection,
    model: Traced,
    job: Job[Request, Outcome],
    layout: ModelLayout,
    request: Request,
    budget: Budget,
) -> Outcome:
    with model.session(backend=connection):  # noqa: SIM117 (only the session's body travels)
        with torch.no_grad():
            outcome = nnsight.save(job(model, layout, request, budget))
    return outcome
