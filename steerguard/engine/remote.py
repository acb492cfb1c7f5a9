"""Run jobs on NDIF, with no weights on this side."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

import nnsight
import torch
from nnsight.intervention.backends.remote import RemoteBackend
from nnsight.modeling import huggingface

from steerguard.core.errors import InputError, ServerError
from steerguard.core.hashing import Spelled, digest
from steerguard.core.stamp import Stamp
from steerguard.engine import jobs, loading
from steerguard.engine.backend import SMALLEST_PASS, Backend, Job, is_out_of_memory
from steerguard.engine.jobs.probe import dtype_of

IN_FLIGHT = 4
PAUSES = (1, 2, 4, 8, 16)


class Remote(Backend):
    """The server and the key are nnsight's: NDIF_HOST and NDIF_API_KEY, or its saved configuration."""

    request_tokens = 32_768

    def __init__(self, name: Any, revision: str | None, device: str | None, dtype: str | None) -> None:
        if not isinstance(name, str) or Path(name).is_dir():
            raise InputError("a remote run needs the model's hub name, as NDIF lists it")
        if device or dtype:
            raise InputError("a remote model's device and dtype are the server's choice")
        self._host = nnsight.CONFIG.API.HOST
        if (urlsplit(self._host).hostname or "").endswith("ndif.us") and not nnsight.CONFIG.API.APIKEY:
            raise InputError("NDIF needs an API key: set NDIF_API_KEY, or NDIF_HOST for a server of your own")
        config = loading.load_config(name, revision)
        stops = loading.load_stops(name, revision, config)
        super().__init__(name, config, loading.load_tokenizer(name, revision), stops)
        with loading.opening(name):
            self._traced = nnsight.TransformersModel(
                name, task="text-generation", tokenizer=self._tokenizer, revision=revision
            )
        huggingface._ID_CACHE.setdefault(name, name)  # else nnsight asks the hub for the name, even offline
        nnsight.register(jobs)
        self._layout = self._layout_of(self._traced._module)
        self._size = self._pass_tokens(4096, 8e9) // 4

    @property
    def layout(self) -> dict[str, Any]:
        with self.lock:
            if "dtype" not in self._layout:
                self._layout["dtype"] = self._retrying(dtype_of, dict(self._layout), {})
        return self._layout

    def identify(self) -> tuple[Stamp, str]:
        stamp = Stamp(**self.shape.model_dump(), revision=self.revision)
        return stamp, digest(self._host, stamp.spelled, Spelled(str(self.layout["dtype"])), self.stops)

    def run(self, job: Job, works: Sequence[dict[str, Any]]) -> Iterator[Any]:
        layout = self.layout
        flying: list[Future[Any]] = []
        for work in works:
            flying.append(Future())
            # Daemon threads, not a pool: Ctrl-C must not wait for a queue on the server.
            Thread(target=self._settle, args=(flying[-1], job, layout, work), daemon=True).start()
            if len(flying) == IN_FLIGHT:
                yield flying.pop(0).result()
        for future in flying:
            yield future.result()

    def _settle(self, future: Future[Any], job: Job, layout: dict[str, Any], work: dict[str, Any]) -> None:
        try:
            future.set_result(self._retrying(job, layout, work))
        except BaseException as error:
            future.set_exception(error)

    def _retrying(self, job: Job, layout: dict[str, Any], work: dict[str, Any]) -> Any:
        pauses = iter(PAUSES)
        while True:
            size = self._size
            try:
                return _request(self._traced, job, layout, work, size)
            except Exception as error:  # sockets, HTTP, the object store and the server each have their own
                text, too_large = f"{type(error).__name__}: {error}", is_out_of_memory(error)
            # Raised out here, so that no traceback leads back to a request and the key in its headers.
            if too_large and size > SMALLEST_PASS:
                self._size = size // 2
                continue
            key = nnsight.CONFIG.API.APIKEY
            cause = (text.replace(key, "***") if key else text).strip().splitlines()[-1][:300]
            if refusal := self._refusal(text.lower()):
                raise ServerError(f"NDIF at {self._host} {refusal} ({cause})")
            if (pause := next(pauses, None)) is None:
                raise ServerError(
                    f"NDIF at {self._host} can't be reached or keeps failing: {len(PAUSES) + 1} tries ({cause}). "
                    "Run the same command again to resume."
                )
            time.sleep(pause)

    def _refusal(self, text: str) -> str | None:
        """What a failure means, if trying again can't mend it."""
        if any(sign in text for sign in ("api key", "api-key", "status 401", "status 403")):
            return "refused the API key: check NDIF_API_KEY"
        if any(sign in text for sign in ("could not deploy", "not deployed", "hotswap")):
            return f"does not serve {self.shape.name}"
        return None


def _request(model: Any, job: Job, layout: dict[str, Any], work: dict[str, Any], size: int) -> Any:
    backend = RemoteBackend(model.to_model_key(), env=model._remoteable_get_env())
    backend.display.enabled = False
    with model.session(backend=backend):  # noqa: SIM117 (only the session's body travels)
        with torch.no_grad():
            result = nnsight.save(job(model, layout, work, size))
    return result
