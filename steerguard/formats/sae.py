"""Sparse autoencoders from SAELens, sparsify and Gemma Scope, read without those packages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from steerguard.core.errors import InputError, first_line
from steerguard.formats.source import Source
from steerguard.storage import files

WEIGHT_FILES = ("sae_weights.safetensors", "sae.safetensors", "params.npz", "params.safetensors")


@dataclass(frozen=True, eq=False)
class SAE:
    """Feature i's direction is `decoder[i]`. `extras` are the tensors of gated and JumpReLU encoders."""

    layer: int
    origin: str
    decoder: torch.Tensor
    encoder: torch.Tensor
    bias: torch.Tensor
    centre: torch.Tensor | None = None
    k: int | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    extras: Mapping[str, torch.Tensor] = field(default_factory=dict)

    def encode(self, states: torch.Tensor) -> torch.Tensor:
        """Activations [n, features] of states [n, d]."""
        x, normalise = states.float(), self.config.get("normalize_activations")
        if self.config.get("centred") or normalise == "layer_norm":
            x = x - x.mean(-1, keepdim=True)
        if normalise == "layer_norm":
            x = x / (x.std(-1, keepdim=True) + 1e-5)
        elif normalise == "constant_norm_rescale":
            x = x * (x.shape[-1] ** 0.5 / x.norm(dim=-1, keepdim=True))
        raw = (x if self.centre is None else x - self.centre.float()) @ self.encoder.float().T
        if "bgate" in self.extras:
            return (raw + self.extras["bgate"] > 0) * (raw * self.extras["rmag"].exp() + self.extras["bmag"]).relu()
        raw = raw + self.bias
        if self.config.get("rescale_acts_by_decoder_norm"):
            raw = raw * self.decoder.float().norm(dim=-1)
        if "threshold" in self.extras:
            return raw.relu() * (raw > self.extras["threshold"])
        if self.k is None:
            return raw.relu()
        if self.config.get("activation") == "groupmax":
            groups = raw.relu().unflatten(-1, (self.k, -1))
            return (groups * (groups == groups.amax(-1, keepdim=True))).flatten(-2)
        top = raw.topk(self.k, dim=-1)
        return torch.zeros_like(raw).scatter(-1, top.indices, top.values.relu())


def holds(content: Any) -> bool:
    return isinstance(content, dict) and any(str(name).lower() == "w_dec" for name in content)


def read(source: Source, content: Mapping[str, torch.Tensor]) -> SAE:
    tensors = {re.sub(r"[._]", "", name.lower()): tensor for name, tensor in content.items()}
    source.check_width(tensors["wdec"].shape[-1])
    sides = [source.path.with_name(name) for name in ("cfg.json", "config.json")]
    config: dict[str, Any] = next((files.read_json(side) for side in sides if side.is_file()), {})
    config = {**config, **config.get("metadata", {})}
    if (
        config.get("transcode")
        or "wskip" in tensors
        or "transcoder" in f"{config.get('architecture')} {config.get('type')}"
    ):
        raise InputError("this is a transcoder, whose features are not directions in one block's output")
    layer, origin = _site(source, config)
    if "encoderweight" in tensors:
        parts = tensors["wdec"], tensors["encoderweight"], tensors["encoderbias"], tensors["bdec"]
        return SAE(layer, f"sparsify SAE: {origin}", *parts, config.get("k"), config)
    lens = "hook_name" in config or "hook_point" in config
    # TransformerLens centres the stream of models with LayerNorm, and the oldest GPT-2 SAEs predate the setting.
    loaded = config.get("model_from_pretrained_kwargs") or {}
    centred = loaded.get("center_writing_weights", "hook_point" in config and "gpt2" in str(config.get("model_name")))
    subtracts = lens and config.get("apply_b_dec_to_input", True)
    return SAE(
        layer,
        f"{'SAELens' if lens else 'Gemma Scope'} SAE: {origin}",
        tensors["wdec"],
        tensors["wenc"].T,
        tensors.get("benc", torch.zeros(())),
        tensors["bdec"] if subtracts else None,
        config.get("k") or (config.get("activation_fn_kwargs") or {}).get("k"),
        {**config, "centred": centred},
        {name: tensors[name] for name in ("threshold", "bgate", "rmag", "bmag") if name in tensors},
    )


def _site(source: Source, config: Mapping[str, Any]) -> tuple[int, str]:
    """The block whose output the SAE reads, and how we know."""
    place = source.path.absolute().parent
    hook = config.get("hook_name") or config.get("hook_point") or config.get("hf_hook_point_in")
    if not hook and re.search(r"(^|\.)(layers|h)\.\d+|^embed", place.name):
        hook = place.name
    if hook:
        found = re.fullmatch(r"(?:.*\.)?(?:blocks|layers|h)\.(\d+)(\.hook_resid_post|\.hook_resid_pre|\.output)?", hook)
        layer = int(found[1]) - (found[2] == ".hook_resid_pre") if found else -1
        if layer < 0:
            raise InputError(f"this SAE reads {hook}, which is not the output of a decoder block")
        return layer, f"{hook} is block {layer}"
    if site := re.search(
        r"gemma-scope[^/]*-(mlp|att|transcoders)|/(mlp_out|attn_out|transcoder)[^/]*/layer_", str(place)
    ):
        raise InputError(f"this SAE reads the {site[1] or site[2]} site, which is not the output of a decoder block")
    if found := re.search(r"(?:gemma-scope[^/]*-res|/resid_post)(?:.*)/layer_(\d+)", place.as_posix()):
        return int(found[1]), f"layer_{found[1]} of a residual release is that block"
    return source.asked_layer("neither its config nor its path says where this SAE reads"), "the layer was given"


def download(name: str) -> Path:
    """The folder of one SAE on the hub, named OWNER/REPOSITORY[/FOLDER]."""
    owner, repository, folder, *_ = [*name.removeprefix("hf:").split("/", 2), "", ""]
    wanted = [f"{folder.rstrip('/')}/{file}".lstrip("/") for file in (*WEIGHT_FILES, "cfg.json", "config.json")]
    try:
        root = huggingface_hub.snapshot_download(f"{owner}/{repository}", allow_patterns=wanted)
    except Exception as error:  # names, HTTP and the cache each have errors of their own
        raise InputError(f"no such file or folder, and the hub has no such SAE ({first_line(error)})") from None
    return Path(root) / folder
