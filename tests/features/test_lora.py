import copy

import pytest
import timm
import torch

from featcache.backbones.lora import add_adapters, is_adapter, merged
from featcache.errors import SettingsError

FLAT = {"depth": 2, "embed_dim": 48, "num_heads": 2, "img_size": 32}
STAGED = {"depths": (1, 1), "num_heads": (1, 2), "embed_dim": 16, "img_size": 32, "window_size": 4}
# The attention of the last three reads its weight, and never calls the layer.
FAMILIES = {
    "vit_tiny_patch16_224": FLAT,
    "cait_xxs24_224": FLAT,
    "swin_tiny_patch4_window7_224": STAGED,
    "eva02_tiny_patch14_224": FLAT,
    "beit_base_patch16_224": FLAT,
    "swinv2_tiny_window8_256": STAGED,
}


def network(name="vit_tiny_patch16_224"):
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=0, **FAMILIES[name]).eval()


def adapted(plain, rank=2, tune_last=None, seed=0):
    result = copy.deepcopy(plain)
    add_adapters("it", result, rank, tune_last=tune_last, seed=seed)
    return result


def trained(module):
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("name", FAMILIES)
def test_adapters_begin_as_no_change_all_learn_and_merge_into_the_plain_network(name):
    plain, images = network(name), torch.rand(2, 3, 32, 32)
    for weight in plain.parameters():  # some families begin with their blocks switched off
        torch.nn.init.normal_(weight, std=0.3)
    tuned = copy.deepcopy(adapted(plain))
    torch.testing.assert_close(tuned(images), plain(images))
    adapters = trained(tuned)
    assert len(adapters) >= 8
    assert all(map(is_adapter, adapters))
    for weight in adapters.values():
        torch.nn.init.normal_(weight, std=0.3)
    outputs = tuned(images)
    outputs.square().sum().backward()
    assert all(weight.grad.any() for weight in adapters.values())
    assert not torch.allclose(outputs, plain(images), atol=1e-4)

    same = {key: weight.clone() for key, weight in tuned.named_parameters()}
    assert torch.equal(torch.func.functional_call(tuned, same, images), outputs)
    plain.load_state_dict(merged(tuned.state_dict()))
    torch.testing.assert_close(plain(images), outputs, atol=1e-5, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(tuned(images), outputs, atol=1e-5, rtol=1e-4)


def test_only_the_last_blocks_attention_is_adapted_and_the_seed_alone_decides_how():
    plain = network()
    first, same, other = (trained(adapted(plain, tune_last=1, seed=seed)) for seed in (0, 0, 1))
    assert {name.rpartition(".")[0] for name in first} == {
        "blocks.1.attn.qkv",
        "blocks.1.attn.proj",
    }
    name = "blocks.1.attn.qkv.lora_down"
    assert torch.equal(first[name], same[name])
    assert not torch.equal(first[name], other[name])


def test_a_rank_above_the_width_and_attention_that_only_pools_are_refused():
    with pytest.raises(SettingsError, match="a width of 48"):
        adapted(network(), rank=49)
    with torch.device("meta"), pytest.raises(SettingsError, match="has none"):
        adapted(timm.create_model("resnet50_clip"))
