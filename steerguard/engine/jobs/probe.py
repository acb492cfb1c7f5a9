"""The jobs that find out, by trying, which short cuts are exact on a model.

In half precision a wrong short cut can hide in the rounding. So each test compares two passes of
the same shape, which round alike.
"""

from __future__ import annotations

import nnsight
import torch

from steerguard.engine.jobs.edits import hidden, with_hidden
from steerguard.engine.jobs.forward import Fork, Forward, Pass, right_padded
from steerguard.engine.jobs.tree import TokenTree
from steerguard.engine.jobs.types import Budget, ModelLayout, Survey, SurveyRequest, Traced

# Float32 rounds logits by about a hundredth of this, as a share of the largest.
FLOAT32_TOLERANCE = 1e-3
# Between passes of one shape, only float32's last bits may differ. Half precision has no such bits.
SAME_SHAPE_TOLERANCE = 1e-5


def survey(model: Traced, layout: ModelLayout, request: SurveyRequest, budget: Budget) -> Survey:
    """Of `layout`, it uses nothing that it is to find out."""
    tokens = request["tokens"]
    with model.trace(**right_padded([tokens], layout["pad"]), use_cache=False):
        output = nnsight.save(model.get(layout["blocks"])[0].output)
    state = hidden(output)
    found: Survey = {
        "plain_states": state.ndim == 3 and state.shape[:2] == (1, len(tokens)),
        "dtype": state.dtype,
        "block_tuple": len(output) if isinstance(output, (tuple, list)) else 0,
        "last_fork": -1,
        "packs": False,
    }
    if found["plain_states"]:
        known = layout.copy()
        known["dtype"] = found["dtype"]
        known["block_tuple"] = found["block_tuple"]
        forward = Forward(model, known)
        found["last_fork"] = _last_fork(forward, tokens)
        found["packs"] = request["try_packing"] and _packs(forward, tokens)
    return found


def refusal_of_gradients(
    model: Traced, layout: ModelLayout, request: SurveyRequest, budget: Budget
) -> str | None:
    """Why no gradient can be taken here, or None if one can."""
    forward = Forward(model, layout)
    inputs = right_padded([request["tokens"]], layout["pad"])
    try:
        with torch.inference_mode(False), torch.enable_grad():
            with model.trace(**inputs, use_cache=False):
                found = nnsight.save(_logits_and_shift(forward))
            torch.autograd.grad(found[0].sum(), found[1])
    except Exception as error:  # sandboxes, quantised layers and custom kernels each have their own
        reraise_if_out_of_memory(error)
        return str(error).strip().splitlines()[-1]
    return None


def reraise_if_out_of_memory(error: Exception) -> None:
    """Running out of memory says nothing about a model."""
    if isinstance(error, MemoryError) or "memory" in str(error):
        raise error


def are_close(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether logits agree, where `dtype` is precise enough to tell."""
    return dtype.itemsize < 4 or _are_within(FLOAT32_TOLERANCE, found, expected)


def _are_within(tolerance: float, found: torch.Tensor, expected: torch.Tensor) -> bool:
    finite = expected.isfinite()
    gap = (found[finite] - expected[finite]).abs().max()
    return bool(gap <= tolerance * expected[finite].abs().max())


def _logits_and_shift(forward: Forward) -> tuple[torch.Tensor, torch.Tensor]:
    output = forward.blocks[0].output
    shift = torch.zeros_like(hidden(output)).requires_grad_()
    forward.blocks[0].output = with_hidden(output, hidden(output) + shift)
    return forward.model.output.logits, shift


def _last_fork(forward: Forward, tokens: list[int]) -> int:
    """A later block may read more than the state: Gemma 4's use the keys of earlier ones."""
    depth = len(forward.blocks)
    inputs = right_padded([tokens], forward.layout["pad"])
    whole = forward.run(Pass(inputs, read=len(tokens), record=range(depth)))
    exact = -1
    wrong = depth - 1
    layer = depth - 2  # nearly every model passes this first try
    while wrong - exact > 1:
        fork = Fork(layer, whole.states[layer])
        if _gives(forward, Pass(inputs, fork=fork, read=len(tokens)), whole.outputs):
            exact = layer
        else:
            wrong = layer
        layer = (exact + wrong) // 2
    return depth - 1 if exact == depth - 2 else exact


def _gives(forward: Forward, plan: Pass, expected: torch.Tensor) -> bool:
    try:
        return _are_within(SAME_SHAPE_TOLERANCE, forward.run(plan).outputs, expected)
    except Exception as error:  # a model that misses an input says so in its own way
        reraise_if_out_of_memory(error)
        return False


def _packs(forward: Forward, tokens: list[int]) -> bool:
    """Whether a branch depends on its own ancestors and positions, and on nothing else."""
    prompt = tokens[:3]
    first, second, last = (tokens[start : start + 3] for start in (3, 6, 9))
    try:
        logits = forward.run(_branches(forward, prompt, [first, second, last])).outputs
    except Exception as error:  # a model that takes no 4D mask says so in its own way
        reraise_if_out_of_memory(error)
        return False

    # A recurrent or convolving layer lets the siblings show. They are exchanged, not replaced, so
    # that the experts of a mixture get as many tokens as before, and round as before.
    if not _gives(forward, _branches(forward, prompt, [second, first, last]), logits):
        return False

    # ALiBi counts columns, and ignores the positions that it is given.
    moved = _branches(forward, prompt, [first, second, last])
    moved.inputs["position_ids"] = moved.inputs["position_ids"] * 2
    if _gives(forward, moved, logits):
        return False

    alone = Pass(right_padded([prompt + last], forward.layout["pad"]), read=len(last))
    return are_close(logits, forward.run(alone).outputs, forward.layout["dtype"])


def _branches(forward: Forward, prompt: list[int], answers: list[list[int]]) -> Pass:
    """A packed pass that reads the last answer."""
    tree = TokenTree([{"prompt": prompt, "answers": answers}], forward.layout, whole=True)
    return Pass(tree.lay_out(tree.shared_copies()).inputs, read=len(answers[-1]))
