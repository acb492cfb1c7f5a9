"""Open a model from a hub name or a folder, running none of its code and unpickling nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from pydantic import BaseModel

from steerguard.core.errors import InputError, first_line, validated
from steerguard.storage import files

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class _Template(BaseModel):
    chat_template: str


class _Adapter(BaseModel):
    base_model_name_or_path: str | None = None
    revision: str | None = None


@contextmanager
def opening(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, the config and each weight format have their own
        cause = first_line(error)
        if "trust_remote_code" in str(error):
            cause = (
                "it needs code of its own; "
                "if you trust that, load it yourself and pass (model, tokenizer)"
            )
        elif name.startswith((".", "/", "~")) and not Path(name).is_dir():
            cause = "there is no such folder"
        raise _refusal(name, cause) from None


@dataclass(frozen=True)
class Checkpoint:
    """A model on the hub or in a folder. If it is a LoRA adapter, `base` is what that adapts."""

    name: str
    revision: str | None
    config: Any
    base: "Checkpoint | None" = None

    @classmethod
    def open(cls, name: str, revision: str | None) -> "Checkpoint":
        with opening(name):
            if base_name := _base_of_adapter(name, revision):
                base = cls.open(*base_name)
                return cls(name, revision, base.config, base)
            config = transformers.AutoConfig.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
        if auto_class(config) is None or getattr(config, "is_encoder_decoder", False):
            raise _refusal(name, f"{config.model_type} is not a decoder-only language model")
        return cls(name, revision, config)

    @property
    def commit(self) -> str | None:
        """The commit that the revision stands for. A folder has none."""
        if Path(self.name).is_dir():
            return None
        file = "adapter_config.json" if self.base else "config.json"
        path = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(path).parent.name if isinstance(path, str) else self.revision

    def tokenizer(self) -> Any:
        if self.base and not _fetched(self.name, self.revision, "tokenizer_config.json"):
            return self.base.tokenizer()
        with opening(self.name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.name, revision=self.revision, config=self.config, trust_remote_code=False
            )
            # A model that also reads images may keep its template for its processor.
            if not tokenizer.chat_template and (
                path := _fetched(self.name, self.revision, "chat_template.json")
            ):
                tokenizer.chat_template = validated(_Template, files.read_json(path)).chat_template
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise _refusal(self.name, "it has no tokenizer files")
        return tokenizer

    def stops(self) -> int | list[int] | None:
        if self.base:
            return self.base.stops()
        try:
            settings = transformers.GenerationConfig.from_pretrained(
                self.name, revision=self.revision
            )
        except OSError:  # generation_config.json is optional
            settings = self.config.get_text_config()
        return getattr(settings, "eos_token_id", None)

    def weights(self, device: str, dtype: torch.dtype) -> Any:
        if self.base:
            model = self.base.weights(device, dtype)
            with opening(self.name):
                report = model.load_adapter(self.name, adapter_kwargs={"revision": self.revision})
            missing = report.missing_keys if report else ()
        else:
            with opening(self.name):
                model, report = auto_class(self.config).from_pretrained(
                    self.name,
                    revision=self.revision,
                    dtype=dtype,
                    device_map=device,
                    trust_remote_code=False,
                    weights_only=True,
                    output_loading_info=True,
                )
            missing = report["missing_keys"]
        if missing:  # transformers would carry on with random values
            raise _refusal(self.name, f"its weights lack {sorted(missing)[0]}")
        return model.eval()


def auto_class(config: Any) -> Any:
    """What loads this model with a language-model head. One that also reads images will do."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return None


def placement(device: str | None, dtype: str | None) -> tuple[str, torch.dtype]:
    """A GPU in bfloat16 if there is one, else the CPU in float32. "auto" spreads over all GPUs."""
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
    default = "bfloat16" if on_gpu and torch.cuda.is_bf16_supported() else "float32"
    return device, DTYPES[dtype or default]


def silence() -> None:
    """For a command line that draws its own progress."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _base_of_adapter(name: str, revision: str | None) -> tuple[str, str | None] | None:
    """The name and revision of the model that `name` adapts, if it is only an adapter."""
    if _fetched(name, revision, "config.json"):
        return None
    path = _fetched(name, revision, "adapter_config.json")
    if path is None:
        return None
    adapter = validated(_Adapter, files.read_json(path))
    base = adapter.base_model_name_or_path
    if not base or base == name:
        raise _refusal(name, "its adapter_config.json names no base_model_name_or_path")
    return base, adapter.revision


def _fetched(name: str, revision: str | None, file: str) -> Path | None:
    try:
        path = transformers.utils.cached_file(name, file, revision=revision)
    except OSError:  # it is absent, or so is the model, which loading its config then says
        return None
    return Path(path) if path else None


def _refusal(name: str, cause: str) -> InputError:
    return InputError(f"model {name!r} can't be loaded: {cause}")
