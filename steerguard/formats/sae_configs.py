"""What each maker's config says, as far as reading its SAE depends on that."""

from pydantic import BaseModel, JsonValue

from steerguard.core.errors import InputError, blaming
from steerguard.formats.sae import Normalisation
from steerguard.formats.sae_sites import CONFIG_FILES
from steerguard.formats.source import Source
from steerguard.storage import files

Config = dict[str, JsonValue]


def beside(source: Source) -> Config:
    """Empty if there is none. SAELens keeps some of its settings under `metadata`."""
    sides = [source.path.with_name(name) for name in CONFIG_FILES]
    if source.path.parent.name == "checkpoints":
        sides.append(source.path.parent.with_name("hyperparams.json"))
    side = next((side for side in sides if side.is_file()), None)
    if side is None:
        return {}
    with blaming(side.name):
        config = files.read_json(side)
        if not isinstance(config, dict):
            raise InputError("it should hold a JSON object of settings")
    metadata = config.get("metadata")
    return {**config, **metadata} if isinstance(metadata, dict) else config


class _TopK(BaseModel):
    k: int | None = None
    signed: bool | None = None


class _Loading(BaseModel):
    center_writing_weights: bool | None = None


class SAELens(BaseModel):
    """Its oldest files have `hook_point` for `hook_name`, and `k` in `activation_fn_kwargs`."""

    hook_name: str | None = None
    hook_point: str | None = None
    model_name: str | None = None
    architecture: str = "standard"
    k: int | None = None
    activation_fn_kwargs: _TopK | None = None
    model_from_pretrained_kwargs: _Loading | None = None
    normalize_activations: str | bool | None = None
    apply_b_dec_to_input: bool | None = True
    rescale_acts_by_decoder_norm: bool | None = None

    @property
    def top(self) -> _TopK:
        old = self.activation_fn_kwargs or _TopK()
        return _TopK(k=self.k or old.k, signed=self.architecture == "abstopk" or old.signed)

    @property
    def normalisation(self) -> Normalisation:
        if self.normalize_activations == "layer_norm":
            return "layer_norm"
        if self.normalize_activations == "constant_norm_rescale":
            return "constant_norm_rescale"
        return "centred" if self._is_centred else "none"

    @property
    def _is_centred(self) -> bool:
        """TransformerLens centres the stream of a model with LayerNorm.

        The oldest GPT-2 SAEs predate the setting.
        """
        stated = (self.model_from_pretrained_kwargs or _Loading()).center_writing_weights
        is_old_gpt2 = self.hook_point is not None and "gpt2" in (self.model_name or "")
        return is_old_gpt2 if stated is None else stated


class Sparsify(BaseModel):
    k: int
    activation: str | None = None


class GemmaScope(BaseModel):
    hf_hook_point_in: str | None = None


class LlamaScope(BaseModel):
    hook_point_in: str
    jump_relu_threshold: float | None = None
    dataset_average_activation_norm: dict[str, float] | None = None


class _Trainer(BaseModel):
    dict_class: str
    layer: int | str
    k: int | None = None
    submodule_name: str | None = None


class _Buffer(BaseModel):
    io: str | None = None


class DictionaryLearning(BaseModel):
    trainer: _Trainer
    buffer: _Buffer | None = None

    @property
    def hook(self) -> str:
        module = self.trainer.submodule_name or "resid_post"
        reads_input = "pre" in module or (self.buffer or _Buffer()).io == "in"
        return f"layers.{self.trainer.layer}" if "resid" in module and not reads_input else module
