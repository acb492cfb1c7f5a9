"""What the remote back end does when requests fail. No request leaves the process."""

import nnsight
import pytest

from steerguard import InputError, ServerError, SteerGuard
from steerguard.engine import loading, remote

KEY = "0000-secret-0000"


@pytest.fixture
def failing(monkeypatch, model_folder):
    """A remote guard whose requests raise the given errors in turn: (guard, pauses taken, pass sizes asked for)."""
    monkeypatch.setattr(nnsight.CONFIG.API, "HOST", "http://127.0.0.1:9")
    monkeypatch.setattr(nnsight.CONFIG.API, "APIKEY", KEY)
    monkeypatch.setattr(remote, "Path", lambda name: model_folder / "absent")  # so the folder passes for a hub name
    monkeypatch.setattr(loading, "load_weights", None)

    def make(*errors):
        queue, pauses, sizes = list(errors), [], []

        def request(model, job, layout, work, size):
            sizes.append(size)
            if queue:
                raise queue.pop(0)
            return "float32"

        monkeypatch.setattr(remote, "_request", request)
        monkeypatch.setattr(remote.time, "sleep", pauses.append)
        return SteerGuard(str(model_folder), remote=True), pauses, sizes

    return make


def test_a_failed_request_is_retried_with_longer_pauses_and_a_smaller_pass_if_memory_ran_out(failing):
    guard, pauses, sizes = failing(ConnectionError(), RuntimeError("CUDA out of memory"), ConnectionError())
    assert guard.stamp.weights is None
    assert pauses == [1, 2] and sizes[-1] == sizes[0] // 2


@pytest.mark.parametrize(
    ("text", "message", "retries"),
    [
        (f"Failed to send request: Invalid API key format: '{KEY}'", "refused the API key", 0),
        ("Could not deploy this model. No such repository", "does not serve", 0),
        (f"reset while sending {KEY}", "can't be reached", 5),
    ],
)
def test_a_failure_is_explained_and_never_shows_the_key(failing, text, message, retries):
    guard, pauses, _ = failing(*[RuntimeError(text)] * 9)
    with pytest.raises(ServerError, match=message) as caught:
        guard.generate([None], ["what is"], 1)
    assert KEY not in str(caught.value) and caught.value.__context__ is None and len(pauses) == retries


def test_the_public_service_needs_a_key_before_anything_is_sent(monkeypatch):
    monkeypatch.setattr(nnsight.CONFIG.API, "HOST", "https://api.ndif.us")
    monkeypatch.setattr(nnsight.CONFIG.API, "APIKEY", None)
    monkeypatch.setattr(loading, "load_config", None)
    with pytest.raises(InputError, match="needs an API key: set NDIF_API_KEY"):
        SteerGuard("some/model", remote=True)


def test_align_says_that_it_needs_weights(failing):
    with pytest.raises(InputError, match="needs the model's weights"):
        failing()[0].align()
