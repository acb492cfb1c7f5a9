"""Find the parts of a transformers model by their structure, not by its class."""

import copy
import itertools
from typing import Any

import torch

from steerguard.core.errors import InputError
from steerguard.core.hashing import digest


def text_config(model_or_config: Any) -> Any:
    return getattr(model_or_config, "config", model_or_config).get_text_config()


def blocks_path(model: Any) -> str:
    """The list of decoder blocks: the largest one that is as long as the model is deep."""
    depth = text_config(model).num_hidden_layers
    lists = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth
    }
    if not lists:
        raise InputError(f"{type(model).__name__} has no list of {depth} decoder blocks to steer")
    return max(lists, key=lists.__getitem__)


def head_path(model: Any) -> str:
    head = model.get_output_embeddings()
    if head is None:
        raise InputError(f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM")
    return next(name for name, module in model.named_modules() if module is head)


def packing_limit(config: Any) -> int | None:
    """The longest sequence for which one plain causal mask is what the model would use; None if it always is."""
    if getattr(config, "alibi", False) or "local" in getattr(config, "attention_layers", ()):
        return 0
    rope = getattr(config, "rope_parameters", None) or {}
    bounds = [getattr(config, "sliding_window", None), getattr(config, "attention_chunk_size", None)]
    if rope.get("rope_type") == "longrope":  # it switches frequencies by the longest position in a pass
        bounds.append(rope.get("original_max_position_embeddings"))
    return min((bound for bound in bounds if bound), default=None)


def twin(model: Any) -> Any:
    """The same weights under new module objects, so that nnsight and eval() leave the original as it was."""
    shared: dict[int, Any] = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    for module in model.modules():
        if hasattr(module, "_hf_hook"):  # accelerate's hook may hold offloaded weights
            shared[id(module._hf_hook)] = module._hf_hook
    return copy.deepcopy(model, shared).eval()


def sampled_weights(model: Any) -> str:
    """A digest that tells fine-tunes apart, yet is the same in every dtype that the checkpoint may be loaded in."""
    samples = []
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point() and not weight.is_meta:
            flat = weight.detach().flatten()
            samples.append(flat[:: max(len(flat) // 257, 1)].cpu().to(torch.bfloat16).float())
    values = torch.cat(samples)
    # float16 keeps all of bfloat16's digits only above 2^-14.
    return digest(torch.where(values.abs() > 2**-13, values, 0.0).numpy().tobytes())


def weight_sums(model: Any) -> str:
    """A digest that any change of weights moves."""
    sums = (weight.detach().sum(-1, dtype=torch.float32) for weight in model.parameters() if not weight.is_meta)
    return digest(*(total.cpu().numpy().tobytes() for total in sums))
