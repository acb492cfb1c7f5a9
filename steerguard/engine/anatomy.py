"""Find the parts of a transformers model by their structure, not by its class."""

from typing import Any

import torch

from steerguard.core.errors import InputError
from steerguard.core.hashing import digest

SLIDING = "sliding_attention"


def text_config(model_or_config: Any) -> Any:
    return getattr(model_or_config, "config", model_or_config).get_text_config()


def blocks_path(model: Any) -> str:
    """The list of decoder blocks: the text model's largest that is as long as it is deep."""
    depth = text_config(model).num_hidden_layers
    in_decoder = set(model.get_decoder().modules())
    lists = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth and module in in_decoder
    }
    if not lists:
        raise InputError(f"{type(model).__name__} has no list of {depth} decoder blocks to steer")
    return max(lists, key=lists.__getitem__)


def head_path(model: Any) -> str:
    head = model.get_output_embeddings()
    if head is None:
        raise InputError(
            f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM"
        )
    return next(name for name, module in model.named_modules() if module is head)


def unwrapped(model: Any) -> Any:
    """The transformers model inside torch.compile's and PEFT's wrappers. LoRA layers are in it."""
    model = getattr(model, "_orig_mod", model)
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("an adapter that adds tokens to the prompt can't be steered; LoRA can")
    return unwrapped(model.get_base_model())


def attention_windows(config: Any) -> dict[str, int | None]:
    """Each kind of layer that needs a mask of its own, with its sliding window if it has one."""
    window = getattr(config, "sliding_window", None) or None
    # Without a list of kinds, a window holds in every layer, as in Mistral.
    kinds = getattr(config, "layer_types", None) or [SLIDING if window else "full_attention"]
    if SLIDING not in kinds:
        return {"full_attention": None}
    return {kind: window if kind == SLIDING else None for kind in sorted(set(kinds))}


def may_pack(config: Any) -> bool:
    """False for layers that a short trial would pass, and a long pass would get wrong."""
    kinds = set(getattr(config, "layer_types", None) or ())
    has_other_layers = bool(kinds - {"full_attention", "chunked_attention", SLIDING})
    counts_columns = "local" in getattr(config, "attention_layers", ())  # GPT-Neo
    return not (has_other_layers or counts_columns)


def length_limit(config: Any) -> int | None:
    """The length past which a sequence must go through the model whole and alone."""
    limits = [getattr(config, "attention_chunk_size", None)]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # it switches by the longest position in a pass
        limits.append(rope.get("original_max_position_embeddings"))
    return min(filter(None, limits), default=None)


def cached_values_per_token(config: Any) -> int:
    """The keys and values of one token, as if every layer kept them."""
    heads = getattr(config, "num_attention_heads", None) or 1
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    cached_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * cached_heads * head_width)


def refuse_state_shape(config: Any) -> InputError:
    return InputError(
        f"{config.model_type} models can't be steered: a block's output is not one state for each "
        "token, so a vector has no one place to be added"
    )


def sampled_weights(model: Any) -> str:
    """A digest that tells fine-tunes apart, yet is the same in every dtype of one checkpoint."""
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
    sums = (
        weight.detach().sum(-1, dtype=torch.float32)
        for weight in model.parameters()
        if not weight.is_meta
    )
    return digest(*(total.cpu().numpy().tobytes() for total in sums))
