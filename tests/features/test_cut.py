"""A network in two parts gives what it gives whole."""

import copy

import pytest
import timm
import torch
from timm.models import Eva, RegNet, SwinTransformer, VisionTransformer
from timm.models.deit import VisionTransformerDistilled
from timm.models.regnet import RegNetCfg

from featcache.backbones.backbone import Backbone, Frozen
from featcache.backbones.batch_norm import fold_batch_norms
from featcache.backbones.blocks import tokens_entering
from featcache.backbones.cut import find_cut
from featcache.backbones.lora import add_adapters
from featcache.backbones.sealed import NotPixelsError, sealed, unsealed
from featcache.device.runtime import Runtime
from featcache.errors import SettingsError

SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 2}
NETWORKS = {
    "vit": lambda: VisionTransformer(**SMALL, num_classes=0, init_values=0.5),
    "registers": lambda: VisionTransformer(**SMALL, num_classes=0, reg_tokens=2, qkv_bias=False),
    "key norm": lambda: VisionTransformer(**SMALL, num_classes=0, qk_norm=True),
    "mean pool": lambda: VisionTransformer(**SMALL, num_classes=0, global_pool="avg"),
    "distilled": lambda: VisionTransformerDistilled(**SMALL, num_classes=0),
    "rope": lambda: Eva(
        **SMALL, num_classes=0, use_rot_pos_emb=True, global_pool="token", init_values=0.5
    ),
    "dinov3": lambda: timm.create_model(
        "vit_small_patch16_dinov3", num_classes=0, img_size=32, depth=3, embed_dim=48
    ),
    "resnet": lambda: timm.create_model("test_resnet", num_classes=0, zero_init_last=False),
    "regnet": lambda: RegNet(RegNetCfg(w0=8, wa=12, wm=2, group_size=8, depth=6), num_classes=0),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=0, ls_init_value=0.5),
    "swin": lambda: SwinTransformer(
        32, 2, num_classes=0, embed_dim=8, depths=(1, 2, 1), num_heads=(1, 2, 2), window_size=4
    ),
}
OF_CLASS_TOKEN = ["vit", "registers", "key norm", "rope"]
CPU = Runtime.choose("cpu", "fp32")


def whole(kind):
    torch.manual_seed(0)
    network = NETWORKS[kind]()
    network.pretrained_cfg = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    for weight in network.parameters():  # or biases are zero, and attention is nearly even
        weight.detach().add_(0.1 * torch.randn_like(weight))
    fold_batch_norms(network)
    return Backbone(kind, network, 32)


def cut_copy(backbone, count):
    cut, backbone = find_cut(backbone, count), copy.deepcopy(backbone)
    backbone.start_at(cut)
    return backbone


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_two_parts_are_the_whole(kind):
    backbone, images = whole(kind), torch.rand(3, 3, 32, 32)
    parted = cut_copy(backbone, 2)
    with tokens_entering(backbone.network, parted.cut.blocks[0]) as stored:
        expected = backbone(images)
    assert_close(parted.tokens(images), stored[0])
    for actual in (parted(stored[0].detach()), Frozen(parted, CPU)(images)):
        assert_close(actual.embedding, expected.embedding)
        assert 0 < len(actual.maps) == len(parted.shapes.taps) < len(expected.maps)
        assert_close(list(actual.maps), expected.maps[-len(actual.maps) :])
    assert parted.embeds_class_token == (kind in OF_CLASS_TOKEN)

    parted(images).embedding.square().sum().backward()
    for name, weight in parted.network.named_parameters():
        assert weight.requires_grad == (weight.grad is not None), name


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("kind", OF_CLASS_TOKEN)
def test_the_class_token_alone_gives_the_same_embedding_and_gradients(kind, rank):
    backbone = cut_copy(whole(kind), 2)
    if rank:
        add_adapters(kind, backbone.network, rank, tune_last=2, seed=0)
    weights = [weight for weight in backbone.parameters() if weight.requires_grad]
    for weight in weights:
        weight.detach().add_(0.1 * torch.randn_like(weight))
    tokens, direction = backbone.tokens(torch.rand(3, 3, 32, 32)), torch.randn(32)

    def results(features, reads_map):
        loss = (features.embedding @ direction).sum()
        loss = loss + features.maps[-1].square().mean() if reads_map else loss
        return features.embedding, torch.autograd.grad(loss, weights)

    for reads_map in (False, True):
        brief = backbone.completed(backbone(tokens, class_token=True), CPU.autocast)
        assert_close(results(brief, reads_map), results(backbone(tokens), reads_map))


def test_the_other_tokens_wait_until_their_map_is_read():
    backbone, lengths = cut_copy(whole("vit"), 1), []
    features = Frozen(backbone, CPU)(torch.rand(2, 3, 32, 32))
    mlp = backbone.network.blocks[-1].mlp
    with mlp.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1])):
        assert not backbone.embeds_class_token  # a hook may want them all
        backbone(backbone.blank_input(2), class_token=True)
        assert len(features.maps) == 1
        assert lengths == [1]
        assert features.maps[0] is features.maps[-1]
    assert lengths == [1, 17]


class Doubling(torch.nn.Linear):
    def forward(self, tokens):
        return 2 * super().forward(tokens)


@pytest.mark.parametrize(
    "edit",
    [
        lambda block: setattr(block.attn, "qkv", Doubling(32, 96)),
        lambda block: setattr(block.attn, "qkv", torch.nn.Sequential(block.attn.qkv)),
        lambda block: setattr(block.attn, "forward", lambda tokens, **_: tokens.flip(1)),
    ],
    ids=["replaced", "wrapped", "patched"],
)
def test_a_methods_edit_of_the_last_block_is_not_skipped(edit):
    backbone, images = cut_copy(whole("vit"), 1), torch.rand(2, 3, 32, 32)
    edit(backbone.network.blocks[-1])
    assert_close(Frozen(backbone, CPU)(images).embedding, backbone(images).embedding)


def test_a_network_that_does_not_agree_is_refused():
    backbone = whole("vit")
    features = backbone.network.forward_features
    backbone.network.forward_features = lambda images, **_: features(images) + images.std()
    with pytest.raises(SettingsError, match="another result than its whole pass"):
        find_cut(backbone, 1)


def test_sealed_tokens_regroup_and_do_nothing_else():
    tokens = torch.rand(6, 5, 4)
    view = sealed(tokens)
    by_source = view.reshape(2, -1, *view.shape[1:])
    assert torch.equal(unsealed(torch.cat([*by_source][::-1])), tokens.roll(3, 0))
    assert torch.equal(unsealed(view[torch.tensor([4, 0])]), tokens[[4, 0]])
    for misuse in (
        lambda: 1 - view,
        lambda: torch.ones(1) * view,
        lambda: view.flip(-1),
        lambda: view[:, :3],
        lambda: view.flatten(1),
        lambda: torch.nn.functional.interpolate(view, 2),
    ):
        with pytest.raises(NotPixelsError):
            misuse()
