"""Every tensor of a network is loaded, and the network is its authors'."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from timm.models import _builder, _registry

from featcache import CachedDataset
from featcache.backbones.backbone import Backbone, load_backbone
from featcache.backbones.sources import given_name, stored_name
from featcache.backbones.weights import network_options, only_planning
from featcache.cache.reader import open_cache
from featcache.errors import DcclError
from trainer.models.loader import load_model
from trainer.models.settings import UseSettings

SMALL = {"embed_dim": 16, "depth": 8, "num_heads": 2}
DINOV3 = "vit_small_patch16_dinov3"
CLIP = "vit_base_patch16_clip_224"
FIVE = ["patch_embed", "blocks.1", "blocks.3", "blocks.5", "blocks.7"]


def local(architecture, state, classes=1000, arguments=None, **config):
    Path("net").mkdir(exist_ok=True)
    save_file(state, "net/model.safetensors")
    config = {"architecture": architecture, "num_classes": classes, "pretrained_cfg": config}
    Path("net/config.json").write_text(json.dumps(config | {"model_args": arguments or {}}))
    return "local-dir:net"


def small(architecture, classes, tag, **authors):
    """A folder like the published one, and the network as its authors run it."""
    arguments = SMALL | {"img_size": 32}
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=0, **arguments, **authors).eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    state = network.state_dict()
    return local(architecture, state, classes, arguments, tag=tag, classifier="head"), network


@pytest.fixture
def state(tiny):
    return load_file(tiny["weights"])


@pytest.mark.parametrize("lacking", ["layer4.", "bn1.running_var"])
def test_a_folder_that_lacks_a_tensor_is_refused(dccl, shapes, state, lacking):
    state = {key: value for key, value in state.items() if not key.startswith(lacking)}
    name = local("test_resnet", state, classifier="fc")
    error = dccl("cache", "build", dataset=shapes, backbone=name, image_size=32, fails=True).err
    assert f"missing or NaN, such as {lacking}" in error
    assert not Path("caches").exists()
    with only_planning(), pytest.raises(DcclError, match="do not fill"):
        load_backbone(name, 32)


def test_so_are_published_weights_and_timm_is_left_as_it_was(state, monkeypatch):
    del state["layer1.0.conv1.weight"]
    save_file(state, "short.safetensors")
    config = replace(timm.get_pretrained_cfg("test_resnet"), file="short.safetensors")
    monkeypatch.setitem(_registry._model_pretrained_cfgs, "test_resnet", config)
    with pytest.raises(DcclError, match=r"1 tensors are missing or NaN, such as layer1\.0"):
        load_backbone("test_resnet", 32)
    assert _builder.load_pretrained is timm.models.load_pretrained


def test_only_weights_published_without_the_last_norm_may_lack_it(random_weights):
    state = load_file(random_weights("test_convnext"))
    state = {key: value for key, value in state.items() if not key.startswith("head.")}
    backbone = load_backbone(local("test_convnext", state, classifier="head.fc", tag="fcmae"), 32)
    assert backbone.network.head.norm.weight.eq(1).all()
    with pytest.raises(DcclError, match=r"such as head\.norm"):
        load_backbone(local("test_convnext", state, classifier="head.fc"), 32)


def test_a_folder_with_a_deeper_networks_weights_is_refused(state):
    state["layer1.1.conv1.weight"] = torch.zeros(1)
    with pytest.raises(DcclError, match=r"of a larger network.*layer1\.1"):
        load_backbone(local("test_resnet", state, classifier="fc"), 32)


@pytest.mark.parametrize("prefix", ["model.", "net.encoder."])
def test_a_wrappers_prefix_is_taken_off(tiny, state, prefix):
    wrapped = {prefix + key: value for key, value in state.items()} | {"loss.scale": torch.ones(1)}
    folder = load_backbone(local("test_resnet", wrapped, classifier="fc"), 32)
    file = load_backbone("test_resnet", 32, Path("net/model.safetensors"))
    clean = load_backbone("test_resnet", 32, tiny["weights"])
    assert folder.pretrained_hash == file.pretrained_hash == clean.pretrained_hash


def test_two_networks_in_one_file_are_not_chosen_between(state):
    both = {f"{one}.{key}": state[key].clone() for one in ("student", "teacher") for key in state}
    with pytest.raises(DcclError, match="do not fill"):
        load_backbone(local("test_resnet", both, classifier="fc"), 32)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (f"{DINOV3}.lvd1689m", {"global_pool": "token"}),
        (DINOV3, {"global_pool": "token"}),
        (f"{CLIP}.openai", {"act_layer": "quick_gelu"}),
        (f"{CLIP}.metaclip_400m", {"act_layer": "quick_gelu"}),
        (f"{CLIP}.openai_ft_in1k", None),
        (f"{CLIP}.laion2b", None),
        ("vit_base_patch16_clip_quickgelu_224.openai", None),
        ("convnext_tiny.dinov3_lvd1689m", None),
        ("eva02_tiny_patch14_224", {}),
        ("vit_base_patch14_dinov2.lvd142m", None),
    ],
)
def test_which_names_are_corrected(name, arguments):
    is_corrected = arguments is not None
    assert stored_name(name) == (f"{name}+dccl" if is_corrected else name)
    assert given_name(name) == (f"{name}+timm" if is_corrected else name)
    assert stored_name(f"{name}+timm") == name
    assert network_options(stored_name(name), 32) == network_options(name, 32) | (arguments or {})


@pytest.mark.parametrize(
    ("architecture", "classes", "tag", "authors"),
    [
        (DINOV3, 0, "lvd1689m", {"global_pool": "token"}),
        (CLIP, 512, "openai", {"act_layer": "quick_gelu"}),
    ],
)
def test_the_embedding_is_the_authors_unless_it_was_fine_tuned(architecture, classes, tag, authors):
    images = torch.rand(2, 3, 32, 32)
    for count, is_authors in ((classes, True), (7, False)):
        name, network = small(architecture, count, tag, **authors)
        backbone = load_backbone(stored_name(name), 32)
        expected = network((images - backbone.mean) / backbone.deviation)
        assert torch.allclose(backbone(images).embedding, expected, atol=1e-5) == is_authors
        assert list(backbone.shapes.taps) == FIVE


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("eva02_tiny_patch14_224", SMALL),
        ("beit_base_patch16_224", SMALL),
        ("cait_xxs24_224", SMALL),
        ("xcit_nano_12_p16_224", SMALL),
        ("vit_relpos_small_patch16_224", SMALL),
        ("naflexvit_base_patch16_gap", SMALL),
        ("mixer_s16_224", {"mlp_ratio": 0.1}),
    ],
)
def test_a_stack_of_like_blocks_has_five_layers_as_a_vit_does(architecture, arguments):
    def taps(name):
        network = timm.create_model(architecture, num_classes=0, img_size=64, **arguments)
        return list(Backbone(name, network, 64).shapes.taps)

    assert taps(stored_name(architecture))[1:] == FIVE[1:]
    assert len(taps(architecture)) == 8


@pytest.mark.slow
def test_caches_models_and_exports_keep_the_network_that_they_were_made_with(dccl, shapes, brief):
    name, _ = small(DINOV3, 0, "lvd1689m")
    network = {"dataset": shapes, "image_size": 32, "device": "cpu", "precision": "fp32"}
    flags = brief | network | {"steps": 1, "test_domain": "red"}
    embeddings, runs = [], []
    for given, suffix, layers in ((f"{name}+timm", "", 8), (name, "+dccl", 5)):
        cache = open_cache(
            dccl("cache", "build", "--json", backbone=given, views=1, **network).json["path"]
        )
        assert cache.identity.backbone == f"local-dir:{Path('net').resolve()}{suffix}"
        assert len(CachedDataset(cache.path, device="cpu").backbone().shapes.taps) == layers
        assert ("+timm" in cache.build_command) == (not suffix)
        embeddings.append(cache.embeddings([0]))

        run = dccl("train", "--use-cache", "--json", backbone=name, **flags).json[0]
        assert (run["backbone"], run["cache"]["path"]) == (cache.identity.backbone, str(cache.path))
        runs.append(run)
        (planned,) = dccl("sweep", "variants", "--dry-run", "--json", **network).json["caches"]
        assert Path(planned["path"]).name == cache.path.name
    assert not np.allclose(*embeddings, atol=0.01)

    for run, pooling in zip(runs, ("avg", "token"), strict=True):
        dccl("export", run["path"], pooling)
        assert timm.create_model(f"local-dir:{pooling}", pretrained=True).global_pool == pooling
        assert load_backbone(stored_name(f"local-dir:{pooling}"), 32).network.global_pool == pooling
        warm = dccl("train", "--json", init=run["path"], **flags).json[0]
        assert warm["backbone"] == run["backbone"]


@pytest.mark.slow
def test_a_rerun_and_an_export_keep_the_network_of_their_run(dccl, shapes, brief):
    name, _ = small(DINOV3, 0, "lvd1689m")
    flags = brief | {"dataset": shapes, "image_size": 32, "steps": 1, "test_domain": "red"}
    for suffix, layers in (("+timm", 8), ("", 5)):
        (run,) = dccl("train", "--json", backbone=name + suffix, algorithm="erm", **flags).json
        assert dccl("rerun", run["path"], "--dry-run", "--json").json["differences"] == []
        dccl("export", run["path"], f"export{layers}")
        exported = load_model(Path(f"export{layers}"), UseSettings(device="cpu"))
        assert len(exported.network.backbone.shapes.taps) == layers
