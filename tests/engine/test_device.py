"""What would cross between the host and a GPU, counted without one.

Under `Traffic`, a tensor counts as on the device if it is a weight, was made or moved with a
`device`, or was computed from one that is. `.cpu()`, `.tolist()` and the like bring it back.
"""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from steerguard import SteerGuard, SteeringVector
from steerguard.core.edit import BASELINE, Edit
from steerguard.engine import local
from steerguard.engine.jobs.forward import Forward
from steerguard.engine.session import Line
from steerguard.engine.text import Row
from tests import tiny

TO_HOST = {"cpu", "tolist", "item", "numpy", "__bool__", "__int__", "__float__", "nonzero"}
VOCABULARY = 4000
ROWS = [Row((5, *range(10 * row + 6, 10 * row + 40)), ((30, 31, 32), (33, 34))) for row in range(3)]
SINGLES = [Row(row.prompt, row.answers[:1]) for row in ROWS]
EDITS = [
    Edit.steering(SteeringVector("v", {1: tiny.direction(seed), 2: tiny.direction(0)}))
    for seed in range(20)
]
ABLATION = Edit.ablation(1, torch.eye(tiny.WIDTH)[:, :3])
LINES = [Line(edit, ROWS[seed % 3].prompt, seed) for seed, edit in enumerate(EDITS)]
VERBS = {
    "score": lambda session: session.score(
        [(edit, row) for edit in [*EDITS, ABLATION] for row in ROWS]
    ),
    "contrasts": lambda session: session.contrasts([(ABLATION, row) for row in ROWS]),
    "kl": lambda session: session.divergence([(edit, row) for edit in EDITS for row in SINGLES]),
    "gradient": lambda session: session.gradient([(EDITS[0], row) for row in ROWS], [[1, -1]] * 3),
    "fisher": lambda session: session.fisher_samples([(EDITS[0], row) for row in SINGLES], 4, 0),
    "record": lambda session: session.record(SINGLES, [1, 2]),
    "sample": lambda session: session.generate(LINES, 6, temperature=1.0),
    "moments": lambda session: session.moments(
        [Line(BASELINE, row.prompt) for row in ROWS], 6, [1, 2]
    ),
}


def is_on_device(value):
    return isinstance(value, torch.nn.Parameter) or getattr(value, "on_device", False)


class Traffic(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.downloads, self.uploads, self.dtypes = [], [], set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name, result = getattr(function, "__name__", ""), function(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        tensors = [value for value in given if isinstance(value, torch.Tensor)]
        if name in TO_HOST:
            self.downloads += [name] * is_on_device(args[0])
            return result.view_as(result) if name == "cpu" else result
        if name == "__getitem__" and any(
            is_on_device(index) and index.dtype == torch.bool for index in tensors[1:]
        ):
            self.downloads.append("a boolean index")
        if name == "__get__" or not any(
            is_on_device(value) or isinstance(value, torch.device) for value in given
        ):
            return result
        self.uploads += [
            value.numel() for value in tensors if value.ndim and not is_on_device(value)
        ]
        if name == "to" and not is_on_device(args[0]):
            result = result.view_as(result)  # the original stays on the host
        for made in tree_leaves(result):
            if isinstance(made, torch.Tensor):
                made.on_device = True
                self.dtypes.add(made.dtype)
        return result


@pytest.fixture
def session():
    model = tiny.model("gemma3", vocab_size=VOCABULARY)
    for buffer in model.buffers():
        buffer.on_device = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "uses_cpu_kernels", lambda device: False)
        made = SteerGuard((model, tiny.tokenizer()))._session()
        assert (made.plan.attention, made.runner.refusal_of_gradients()) == ("sdpa", None)
    return made


def test_the_count_sees_what_it_is_to_forbid():
    weight = torch.nn.Parameter(torch.ones(3))
    with Traffic() as traffic:
        (weight * torch.rand(500, 3)).double().sum().item()
    assert (traffic.uploads, traffic.downloads, torch.float64 in traffic.dtypes) == (
        [1500],
        ["item"],
        True,
    )


@pytest.mark.parametrize("verb", VERBS)
def test_a_pass_makes_one_download_uploads_only_indices_and_uses_no_float64(
    session, verb, monkeypatch
):
    passes, run = [], Forward.run
    monkeypatch.setattr(Forward, "run", lambda self, plan: passes.append(plan) or run(self, plan))
    with Traffic() as traffic:
        VERBS[verb](session)
    assert 0 < len(traffic.downloads) <= len(passes), traffic.downloads
    assert torch.float32 in traffic.dtypes and torch.float64 not in traffic.dtypes
    # A mask, or one row of noise, would be larger than this.
    assert max(traffic.uploads) < VOCABULARY
    assert len(traffic.uploads) <= 8 * len(passes) + 8
