import argparse
import copy
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

from featcache.backbones.backbone import Backbone, load_backbone
from featcache.backbones.batch_norm import FoldedNorm
from featcache.errors import DcclError


def outputs_and_gradients(backbone, images):
    embedding, maps = backbone(images)
    sum(values.square().mean() for values in (embedding, *maps)).backward()
    gradients = {name: parameter.grad for name, parameter in backbone.named_parameters()}
    return {"embedding": embedding, "maps": maps, "gradients": gradients}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_resnet", "resnet18", "regnety_002"])
def test_folding_keeps_outputs_gradients_and_saved_weights(random_weights, name):
    plain = load_backbone(name, 32, random_weights(name), folded=False).double()
    folded = copy.deepcopy(load_backbone(name, 32, random_weights(name))).double()
    norms = [module for module in folded.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    assert sum(isinstance(norm, FoldedNorm) for norm in norms) >= len(norms) - 1

    images = torch.rand(2, 3, 32, 32, dtype=torch.double)
    torch.testing.assert_close(*(outputs_and_gradients(one, images) for one in (folded, plain)))
    torch.testing.assert_close(folded.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "positions", "is_pooled"),
    [
        ("resnet18", [256, 256, 64, 16, 4], True),  # the first is after max-pooling
        ("regnetx_002", [1024, 256, 64, 16, 4], True),
        ("test_vit", [16, 17, 17, 17, 17], False),
        ("test_efficientnet", [1024, 256, 64, 16, 4], False),
    ],
)
def test_layers(random_weights, name, positions, is_pooled):
    backbone = load_backbone(name, 64, random_weights(name))
    embedding, maps = backbone(torch.rand(2, 3, 64, 64))
    assert [layer.shape[1] for layer in maps] == positions
    assert [layer.shape[2] for layer in maps] == list(backbone.shapes.taps.values())
    assert embedding.shape == (2, backbone.shapes.width)
    assert backbone.shapes.embedding_is_pooled == is_pooled


def test_statistics_stay_frozen_in_training_mode(random_weights):
    backbone = load_backbone("test_efficientnet", 32, random_weights("test_efficientnet"))
    before = copy.deepcopy(backbone.state_dict())
    backbone.train()(torch.rand(2, 3, 32, 32))
    torch.testing.assert_close(backbone.state_dict(), before, atol=0, rtol=0)


def test_the_hash_is_of_the_values_whatever_the_file(random_weights):
    path = random_weights("test_resnet")
    state = {f"module.{name}": value for name, value in safetensors.torch.load_file(path).items()}
    torch.save({"state_dict": state}, "weights.pth")
    files = [path, Path("weights.pth"), random_weights("test_resnet", seed=1)]
    first, same, other = (load_backbone("test_resnet", 32, file).pretrained_hash for file in files)
    assert first == same != other


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state, other: {f"_orig_mod.{key}": value for key, value in state.items()},
        lambda state, other: {f"module._orig_mod.{key}": value for key, value in state.items()},
        lambda state, other: {key.replace(".", "._orig_mod.", 1): state[key] for key in state},
        lambda state, other: {"model": state, "epoch": 3, "args": argparse.Namespace(lr=0.1)},
        lambda state, other: {"model_ema": state},
        lambda state, other: {"state_dict": state, "state_dict_ema": other},
    ],
)
def test_checkpoints_as_people_save_them_give_the_same_weights(random_weights, wrap):
    files = [random_weights("test_resnet", seed) for seed in (0, 1)]
    torch.save(wrap(*map(safetensors.torch.load_file, files)), "saved.pt")
    saved, clean = (load_backbone("test_resnet", 32, file) for file in (Path("saved.pt"), files[0]))
    assert saved.pretrained_hash == clean.pretrained_hash


def test_a_pickled_module_and_a_file_that_lacks_a_tensor_are_refused(random_weights):
    torch.save(torch.nn.Linear(1, 1), "module.pth")
    with pytest.raises(DcclError, match="no readable state dict"):
        load_backbone("test_resnet", 32, Path("module.pth"))
    state = safetensors.torch.load_file(random_weights("test_vit"))
    del state["norm.bias"]
    torch.save(state, "short.pth")
    with pytest.raises(DcclError, match=r"1 tensors are missing.*norm\.bias"):
        load_backbone("test_vit", 32, Path("short.pth"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "config.json of local-dir:"),
        ('{"model_type": "dinov2"}', "is no timm model"),
        ('{"architecture": "later_net"}', "Upgrade timm"),
        ('{"architecture": "test_resnet", "input_size": [1, 32, 32]}', "1-channel"),
        ('{"architecture": "test_resnet"}', "weights of local-dir:.* could not be had"),
    ],
)
def test_a_folder_that_is_no_usable_model_is_refused(config, message):
    Path("config.json").write_text(config)
    with pytest.raises(DcclError, match=message):
        load_backbone("local-dir:.", 32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("resnet81", None, "Did you mean resnet"),
        ("timm/resnet18.a1_in1k", None, "give hf-hub:timm/resnet18.a1_in1k"),
        ("resnet50.nonsense", None, "Invalid pretrained tag"),
        ("regnetx_002", "test_resnet", "does not fit regnetx_002"),
        ("resnet10t", "absent.pth", "no such file"),
        ("resnet200", None, "--weights FILE"),  # timm has no weights for it
    ],
)
def test_weights_that_cannot_be_had_are_an_error(random_weights, name, weights, message):
    if weights:
        weights = Path(weights) if "." in weights else random_weights(weights)
    with pytest.raises(DcclError, match=message):
        load_backbone(name, 32, weights)


def test_swin_has_its_stages_as_layers():
    options = {"embed_dim": 6, "num_heads": [1] * 4, "num_classes": 0}
    backbone = Backbone("swin", timm.create_model("swin_tiny_patch4_window7_224", **options), 224)
    maps = backbone(torch.rand(1, 3, 224, 224)).maps
    assert [layer.shape[1:] for layer in maps] == [(56**2, 6), (28**2, 12), (14**2, 24), (49, 48)]


@pytest.mark.parametrize("stages", [[], [{"module": "absent"}], [{"module": "global_pool"}]])
def test_a_network_without_feature_maps_gives_its_embedding_and_refuses_more(stages):
    network = timm.create_model("test_efficientnet", num_classes=0)
    network.feature_info = stages
    backbone = Backbone("odd", network, 32)
    embedding, maps = backbone(torch.rand(2, 3, 32, 32))
    assert (embedding.shape, maps, backbone.shapes.taps) == ((2, backbone.shapes.width), [], {})
    with pytest.raises(DcclError, match="odd gives an embedding but no feature maps"):
        backbone.require_layers()


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_an_encoder_without_pooling_gives_the_mean_of_its_positions(name):
    size = {"img_size": 32} if name == "test_vit" else {}
    network = timm.create_model(name, num_classes=0, global_pool="", **size)
    backbone = Backbone(name, network, 32)
    embedding, maps = backbone(torch.rand(2, 3, 32, 32))
    last = network.norm(maps[-1]) if name == "test_vit" else maps[-1]
    torch.testing.assert_close(embedding, last.mean(dim=1))


@pytest.mark.slow
def test_passes_that_share_a_folding_give_the_same_gradients(random_weights):
    alone = load_backbone("resnet18", 32, random_weights("resnet18")).double()
    together, images = copy.deepcopy(alone), torch.rand(2, 2, 3, 32, 32, dtype=torch.double)
    for backbone, folded in ((alone, None), (together, together.folded(torch.double))):
        sum(backbone(view, folded).maps[-1].square().mean() for view in images).backward()
    for one, other in zip(alone.parameters(), together.parameters(), strict=True):
        torch.testing.assert_close(other.grad, one.grad)
        assert other.grad.stride() == other.stride()  # as fused Adam needs
