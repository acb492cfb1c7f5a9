"""Open a model from a hub name or a folder, running none of its code and unpickling nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from steerguard.core.errors import InputError, first_line

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@contextmanager
def opening(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, the config and each weight format have errors of their own
        cause = first_line(error)
        if "trust_remote_code" in str(error):
            cause = "it needs code of its own; if you trust that, load it yourself and pass (model, tokenizer)"
        elif name.startswith((".", "/", "~")) and not Path(name).is_dir():
            cause = "there is no such folder"
        raise InputError(f"model {name!r} can't be loaded: {cause}") from None


def load_config(name: str, revision: str | None) -> Any:
    with opening(name):
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"model {name!r} can't be loaded: {config.model_type} is not a decoder-only language model")
    return config


def load_tokenizer(name: str, revision: str | None) -> Any:
    with opening(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"model {name!r} can't be loaded: it has no tokenizer files")
    return tokenizer


def load_stops(name: str, revision: str | None, config: Any) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(name, revision=revision).eos_token_id
    except OSError:  # generation_config.json is optional
        return getattr(config, "eos_token_id", None)


def placement(device: str | None, dtype: str | None) -> tuple[str, torch.dtype]:
    """A GPU in bfloat16 where there is one, else the CPU in float32. Device "auto" spreads over all GPUs."""
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"dtype is {dtype!r}; it must be one of {', '.join(DTYPES)}")
    if device is None:
        device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if device != "auto":
        try:
            torch.empty(1, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"device {device!r} can't be used: {first_line(error)}") from None
    on_gpu = torch.cuda.is_available() and device.startswith(("cuda", "auto"))
    return device, DTYPES[dtype or ("bfloat16" if on_gpu and torch.cuda.is_bf16_supported() else "float32")]


def load_weights(name: str, revision: str | None, device: str, dtype: torch.dtype) -> Any:
    with opening(name):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            revision=revision,
            dtype=dtype,
            device_map=device,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    if report["missing_keys"]:  # transformers would carry on with random values
        raise InputError(f"model {name!r} can't be loaded: its weights lack {sorted(report['missing_keys'])[0]}")
    return model.eval()


def silence() -> None:
    """For a command line that draws its own progress."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
