"""Each maker's layout of an SAE, against that maker's own code where it installs."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

from steerguard import InputError, load_vectors
from steerguard.core.stamp import Shape
from steerguard.formats import load_sae

WIDTH, FEATURES = 16, 40
SHAPE = Shape(name="tiny", width=WIDTH, depth=4)
STATES = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(1))


def maker(module):
    """Their packages import tools for training and logging, which encoding doesn't need."""
    while True:
        try:
            __import__(module)
            return sys.modules[module]
        except ModuleNotFoundError as missing:
            if missing.name.partition(".")[0] == module.partition(".")[0]:
                pytest.skip(f"{module} is not installed")
            sys.modules[missing.name] = stand_in(missing.name)


def stand_in(name):
    module = mock.MagicMock(__path__=[], __spec__=mock.MagicMock(), __name__=name)
    module.HookPoint = type("HookPoint", (torch.nn.Identity,), {})
    module.HookedRootModule = type("Root", (torch.nn.Module,), {"setup": lambda self: None})
    module.Serializable = type("Serializable", (), {})
    return module


@pytest.fixture(autouse=True)
def own_imports():
    yield
    for name in [
        name for name, module in sys.modules.items() if isinstance(module, mock.MagicMock)
    ]:
        del sys.modules[name]


def scrambled(sae):
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in sae.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(
                    torch.rand_like(tensor) if "threshold" in name else torch.randn_like(tensor) / 2
                )
    return sae


def assert_same(path, theirs, layer=2):
    ours = load_sae(path, SHAPE)
    assert ours.layer == layer
    assert ours.decoder.shape == (FEATURES, WIDTH)
    assert 0 < theirs.count_nonzero() < theirs.numel()
    torch.testing.assert_close(ours.encode(STATES), theirs.float(), atol=1e-4, rtol=1e-4)
    assert len(load_vectors(path, SHAPE)) == FEATURES


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Standard", {}),
        ("Standard", {"normalize_activations": "layer_norm", "apply_b_dec_to_input": False}),
        ("Standard", {"normalize_activations": "constant_norm_rescale"}),
        ("Gated", {}),
        ("JumpReLU", {}),
        ("TopK", {"k": 3, "rescale_acts_by_decoder_norm": True}),
        ("AbsTopK", {"k": 3}),
    ],
)
def test_saelens(tmp_path, kind, options):
    lens = maker("sae_lens")
    config = getattr(lens, f"{kind}SAEConfig")(d_in=WIDTH, d_sae=FEATURES, **options)
    config.metadata.hook_name = "blocks.2.hook_out"
    sae = scrambled(getattr(lens, f"{kind}SAE")(config))
    sae.save_model(tmp_path)
    assert_same(tmp_path, sae.encode(STATES).detach())


def test_an_architecture_that_we_cant_run_gives_its_directions_and_no_activations(tmp_path):
    safetensors.torch.save_file(
        {"W_dec": STATES, "b_dec": STATES[0].clone()}, tmp_path / "sae_weights.safetensors"
    )
    config = {
        "architecture": "matching_pursuit",
        "metadata": {"hook_name": "blocks.2.hook_resid_post"},
    }
    (tmp_path / "cfg.json").write_text(json.dumps(config))
    assert len(load_vectors(tmp_path, SHAPE)) == len(STATES)
    with pytest.raises(InputError, match="matching_pursuit"):
        load_sae(tmp_path).encode(STATES)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (["blocks.2.hook_resid_post"], "cfg.json: it should hold a JSON object"),
        ({"hook_name": "blocks.2.hook_resid_post", "k": "many"}, "its config: k: .*integer"),
        ({"trainer": {"layer": 2}}, "its config: trainer.dict_class: Field required"),
    ],
)
def test_a_faulty_config_is_refused_by_its_setting(tmp_path, config, cause):
    safetensors.torch.save_file({"W_dec": STATES}, tmp_path / "sae_weights.safetensors")
    (tmp_path / "cfg.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=cause):
        load_sae(tmp_path)


def test_a_config_that_opens_with_a_comment_is_refused_by_its_line(tmp_path):
    safetensors.torch.save_file({"W_dec": STATES}, tmp_path / "sae_weights.safetensors")
    (tmp_path / "cfg.json").write_text('// mine\n{"hook_name": "blocks.2.hook_resid_post"}')
    with pytest.raises(InputError, match="cfg.json: line 1: broken or cut JSON"):
        load_vectors(tmp_path)


@pytest.mark.parametrize(
    ("module", "kind", "options"),
    [
        ("dictionary", "AutoEncoder", ()),
        ("dictionary", "AutoEncoderNew", ()),
        ("dictionary", "GatedAutoEncoder", ()),
        ("dictionary", "JumpReluAutoEncoder", ()),
        ("trainers.top_k", "AutoEncoderTopK", (3,)),
        ("trainers.batch_top_k", "BatchTopKSAE", (3,)),
        ("trainers.matryoshka_batch_top_k", "MatryoshkaBatchTopKSAE", (3, [10, 30])),
    ],
)
def test_dictionary_learning(tmp_path, module, kind, options):
    sae = scrambled(
        getattr(maker(f"dictionary_learning.{module}"), kind)(WIDTH, FEATURES, *options)
    )
    torch.save(sae.state_dict(), tmp_path / "ae.pt")
    trainer = {"dict_class": kind, "layer": 2, "k": 3, "submodule_name": "resid_post_layer_2"}
    (tmp_path / "config.json").write_text(json.dumps({"trainer": trainer, "buffer": {"io": "out"}}))
    assert_same(tmp_path, sae.encode(STATES).detach())
    (tmp_path / "config.json").write_text(
        json.dumps({"trainer": {**trainer, "submodule_name": "mlp_out_layer_2"}})
    )
    with pytest.raises(InputError, match="not the output of a decoder block"):
        load_sae(tmp_path)


def linear_pair(encoder="encoder", decoder="decoder"):
    generator = torch.Generator().manual_seed(0)
    shapes = {
        f"{encoder}.weight": (FEATURES, WIDTH),
        f"{encoder}.bias": (FEATURES,),
        f"{decoder}.weight": (WIDTH, FEATURES),
        f"{decoder}.bias": (WIDTH,),
    }
    return {
        name: torch.randn(shape, generator=generator).bfloat16().float()
        for name, shape in shapes.items()
    }


def by_saelens(loader, repository, name, root, **overrides):
    """These releases come with no package, and SAELens's loaders are how people run them."""
    lens = maker("sae_lens")
    loaders = maker("sae_lens.loading.pretrained_sae_loaders")

    def download(repo_id, filename, subfolder="", **options):
        return str(root / subfolder / filename)

    sizes = {
        "d_in": WIDTH,
        "d_sae": FEATURES,
        "dtype": "float32",
        "normalize_activations": "none",
        **overrides,
    }
    with mock.patch.object(loaders, "hf_hub_download", download):
        config, weights, _ = getattr(loaders, loader)(
            repository, name, device="cpu", cfg_overrides=sizes
        )
    sae = lens.SAE.from_dict(loaders.handle_config_defaulting({"device": "cpu", **config}))
    sae.load_state_dict(weights)
    return sae


def test_qwen_scope_from_a_folder_or_the_hub(tmp_path, monkeypatch):
    repository = "Qwen/SAE-Res-Qwen3-1.7B-Base-W32K-L0_5"
    root = tmp_path / f"models--{repository.replace('/', '--')}" / "snapshots" / "abc"
    root.mkdir(parents=True)
    tensors = dict(zip(("W_enc", "b_enc", "W_dec", "b_dec"), linear_pair().values(), strict=True))
    for layer in (1, 2):
        torch.save(tensors, root / f"layer{layer}.sae.pt")
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda _, allow_patterns: asked.extend(allow_patterns) or root,
    )
    assert len(load_vectors(f"hf:{repository}", SHAPE, layer=2)) == FEATURES
    assert "layer2.sae.pt" in asked and "layer1.sae.pt" not in asked
    sae = by_saelens("qwen_scope_sae_huggingface_loader", repository, "layer2.sae.pt", root)
    assert_same(root / "layer2.sae.pt", sae.encode(STATES).detach())


def test_goodfire(tmp_path):
    name = "Llama-3.1-8B-Instruct-SAE-l19"
    torch.save(linear_pair("encoder_linear", "decoder_linear"), tmp_path / f"{name}.pth")
    sae = by_saelens("get_goodfire_huggingface_loader", f"Goodfire/{name}", f"{name}.pth", tmp_path)
    assert load_sae(tmp_path).layer == 19
    assert_same(
        Path(tmp_path / f"{name}.pth").rename(tmp_path / "Tiny-SAE-l2.pth"),
        sae.encode(STATES).detach(),
    )


def test_llama_scope(tmp_path):
    folder = tmp_path / "L2R-8x"
    (folder / "checkpoints").mkdir(parents=True)
    safetensors.torch.save_file(linear_pair(), folder / "checkpoints" / "final.safetensors")
    hook = "blocks.2.hook_resid_post"
    config = {"d_model": WIDTH, "d_sae": FEATURES, "hook_point_in": hook, "hook_point_out": hook}
    config.update(jump_relu_threshold=3.0, dataset_average_activation_norm={"in": 2.0})
    (folder / "hyperparams.json").write_text(json.dumps(config))
    sae = by_saelens("llama_scope_sae_huggingface_loader", "fnlp/scope", folder.name, tmp_path)
    assert_same(folder, sae.encode(STATES * WIDTH**0.5 / 2.0).detach())


@pytest.mark.parametrize(
    ("path", "tensors"),
    [
        ("layers.2/sae.safetensors", ("W_dec", "encoder.weight", "encoder.bias", "b_dec")),
        ("any/sae_weights.safetensors", ("W_dec", "W_enc", "b_enc", "b_dec")),
        ("any/weights.safetensors", ("W_dec", "W_enc", "b_enc", "b_dec", "b_dec_out")),
    ],
)
def test_what_may_be_a_transcoder_is_refused_without_its_config(tmp_path, path, tensors):
    (tmp_path / path).parent.mkdir()
    safetensors.torch.save_file({name: STATES.clone() for name in tensors}, tmp_path / path)
    with pytest.raises(InputError, match="transcoder"):
        load_vectors(tmp_path / path, SHAPE, layer=2)
