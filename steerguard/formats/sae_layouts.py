"""Each maker's files as an `SAE`, read without that maker's package."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeGuard

import torch

from steerguard.core.errors import InputError, Model, blaming, validated
from steerguard.formats import sae_configs, sae_sites
from steerguard.formats.sae import SAE, Gate
from steerguard.formats.source import Source

_DECODERS = ("wdec", "decoderweight", "decoderlinearweight")
_TRANSCODER_TENSORS = ("wskip", "bdecout", "affineskipconnection")
# The SAELens architectures that `SAE.encode` runs.
_LENS_RULES = ("standard", "gated", "jumprelu", "topk", "abstopk")
_LENS_HOOKS = {"hook_name", "hook_point"}


@dataclass(frozen=True)
class _Stored:
    """`tensors` are named in lower case, with no dots or underscores."""

    source: Source
    tensors: Mapping[str, torch.Tensor]
    config: sae_configs.Config

    def first(self, *names: str) -> torch.Tensor | None:
        return next((self.tensors[name] for name in names if name in self.tensors), None)

    def settings(self, maker: type[Model]) -> Model:
        with blaming("its config"):
            return validated(maker, self.config)

    def need(self, keys: set[str], file: str) -> None:
        """One of the `keys` must be in the config."""
        if keys.isdisjoint(self.config):
            raise InputError(
                f"its {file} is missing, and only that tells an SAE of a block's output from a "
                "transcoder"
            )

    def site(self, maker: str, hook: str | None = None) -> tuple[int, str]:
        layer, how = sae_sites.site(self.source, hook)
        return layer, f"{maker} SAE: {how}"


def holds(content: object) -> TypeGuard[dict[str, torch.Tensor]]:
    return isinstance(content, dict) and any(_plain(name) in _DECODERS for name in content)


def read(source: Source, content: Mapping[str, torch.Tensor]) -> SAE:
    tensors = {_plain(name): tensor for name, tensor in content.items()}
    stored = _Stored(source, tensors, sae_configs.beside(source))
    _check_no_transcoder(stored)
    if "trainer" in stored.config or source.path.name == "ae.pt":
        found = _dictionary_learning(stored)
    elif "hook_point_in" in stored.config:
        found = _llama_scope(stored)
    elif "decoderlinearweight" in stored.tensors:
        found = _goodfire(stored)
    elif source.path.name.endswith(".sae.pt"):
        found = _qwen_scope(stored)
    elif {"wdec", "encoderweight"} <= stored.tensors.keys():
        found = _sparsify(stored)
    elif _LENS_HOOKS & stored.config.keys() or source.path.name == "sae_weights.safetensors":
        found = _saelens(stored)
    elif source.path.stem == "params" or source.path.suffix == ".npz":
        found = _gemma_scope(stored)
    else:
        found = _unknown(stored)
    source.check_width(found.decoder.shape[-1])
    return found


def _plain(name: object) -> str:
    return re.sub(r"[._]", "", str(name).lower())


def _check_no_transcoder(stored: _Stored) -> None:
    config = stored.config
    described = f"{config.get('architecture')} {config.get('type')} {stored.source.path.name}"
    has_two_sites = config.get("hook_point_in") != config.get(
        "hook_point_out", config.get("hook_point_in")
    )
    has_its_tensors = stored.first(*_TRANSCODER_TENSORS) is not None
    is_marked = (
        config.get("transcode") or config.get("is_transcoder") or "transcoder" in described.lower()
    )
    if is_marked or has_two_sites or has_its_tensors:
        raise InputError(
            "this is a transcoder, whose features are not directions in one block's output"
        )


def _saelens(stored: _Stored) -> SAE:
    stored.need(_LENS_HOOKS, "cfg.json")
    config = stored.settings(sae_configs.SAELens)
    tensors = stored.tensors
    site = stored.site("SAELens", config.hook_point or config.hook_name)
    decoder = tensors["wdec"]
    if config.architecture not in _LENS_RULES:
        return SAE(*site, decoder, None, unknown=config.architecture)
    is_gated = "bgate" in tensors
    return SAE(
        *site,
        decoder=decoder,
        encoder=tensors["wenc"].T,
        bias=stored.first("benc"),
        centre=tensors["bdec"] if config.apply_b_dec_to_input else None,
        k=config.top.k,
        top="absolute" if config.top.signed else "largest",
        threshold=stored.first("threshold"),
        gate=Gate(tensors["bgate"], tensors["rmag"], tensors["bmag"]) if is_gated else None,
        gain=decoder.float().norm(dim=-1) if config.rescale_acts_by_decoder_norm else None,
        normalisation=config.normalisation,
    )


def _sparsify(stored: _Stored) -> SAE:
    site = stored.site("sparsify")
    stored.need({"k"}, "cfg.json")
    config = stored.settings(sae_configs.Sparsify)
    tensors = stored.tensors
    return SAE(
        *site,
        decoder=tensors["wdec"],
        encoder=tensors["encoderweight"],
        bias=tensors["encoderbias"],
        centre=tensors["bdec"],
        k=config.k,
        top="groupmax" if config.activation == "groupmax" else "largest",
    )


def _gemma_scope(stored: _Stored) -> SAE:
    tensors = stored.tensors
    site = stored.site("Gemma Scope", stored.settings(sae_configs.GemmaScope).hf_hook_point_in)
    threshold = stored.first("threshold")
    return SAE(*site, tensors["wdec"], tensors["wenc"].T, tensors["benc"], threshold=threshold)


def _qwen_scope(stored: _Stored) -> SAE:
    """Only its repository's name says how many features are active."""
    tensors = stored.tensors
    site = stored.site("Qwen-Scope")
    if active := re.search(r"-L0_(\d+)", str(stored.source.path.absolute())):
        return SAE(*site, tensors["wdec"].T, tensors["wenc"], tensors["benc"], k=int(active[1]))
    return SAE(
        *site,
        tensors["wdec"].T,
        None,
        unknown="no folder of its path ends in -L0_K, which gives its k",
    )


def _goodfire(stored: _Stored) -> SAE:
    encoder, bias = (stored.tensors[f"encoderlinear{part}"] for part in ("weight", "bias"))
    return SAE(*stored.site("Goodfire"), stored.tensors["decoderlinearweight"].T, encoder, bias)


def _llama_scope(stored: _Stored) -> SAE:
    """It scales states to a mean norm of √d, and weighs its threshold by each direction's norm."""
    config = stored.settings(sae_configs.LlamaScope)
    tensors = stored.tensors
    site = stored.site("Llama Scope", config.hook_point_in)
    decoder = tensors["decoderweight"].T
    if not config.dataset_average_activation_norm or config.jump_relu_threshold is None:
        return SAE(*site, decoder, None, unknown="its config gives no scale and threshold")
    scale = decoder.shape[1] ** 0.5 / config.dataset_average_activation_norm["in"]
    threshold = config.jump_relu_threshold * scale / decoder.float().norm(dim=-1)
    return SAE(
        *site,
        decoder,
        tensors["encoderweight"],
        tensors["encoderbias"],
        threshold=threshold,
        scale=scale,
    )


def _dictionary_learning(stored: _Stored) -> SAE:
    tensors = stored.tensors
    stored.need({"trainer"}, "config.json")
    config = stored.settings(sae_configs.DictionaryLearning)
    kind = config.trainer.dict_class
    is_top_k = kind == "AutoEncoderTopK"
    if is_top_k and not config.trainer.k:
        raise InputError("its config gives no k, which an AutoEncoderTopK needs")
    is_centred = kind not in ("JumpReluAutoEncoder", "AutoEncoderNew")
    is_gated = "gatebias" in tensors
    return SAE(
        *stored.site("dictionary_learning", config.hook),
        decoder=tensors["wdec"] if "wdec" in tensors else tensors["decoderweight"].T,
        encoder=tensors["wenc"].T if "wenc" in tensors else tensors["encoderweight"],
        bias=stored.first("benc", "encoderbias"),
        centre=stored.first("bdec", "bias", "decoderbias") if is_centred else None,
        k=config.trainer.k if is_top_k else None,
        threshold=None if is_top_k else stored.first("threshold"),
        gate=Gate(tensors["gatebias"], tensors["rmag"], tensors["magbias"]) if is_gated else None,
    )


def _unknown(stored: _Stored) -> SAE:
    decoder = (
        stored.tensors["wdec"] if "wdec" in stored.tensors else stored.tensors["decoderweight"].T
    )
    centre = stored.first("bdec", "decoderbias")
    if centre is not None and len(centre) != decoder.shape[1]:
        decoder = decoder.T
    return SAE(*stored.site("Another maker's"), decoder, None, unknown="no config says who made it")
