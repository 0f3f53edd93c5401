"""A pre-trained network that gives its embedding and the maps at its layers."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from featcache.backbones.batch_norm import Folded, alike_convolutions, fold, fold_batch_norms
from featcache.backbones.cut import Cut, LateMaps
from featcache.backbones.description import CORRECTED, Shapes, full_name
from featcache.backbones.layers import layer_names, patch_size
from featcache.backbones.sealed import unsealed
from featcache.backbones.weights import network_with, pretrained_network, weights_hash
from featcache.device.runtime import Runtime
from featcache.errors import SettingsError

log = logging.getLogger(__name__)


class Features(NamedTuple):
    embedding: Tensor  # float32 (B, D): what a classifier gets
    maps: Sequence[Tensor]  # (B, positions, C) for each layer


def _is_channels_last(module: nn.Module) -> bool:
    return getattr(module, "output_fmt", None) == "NHWC"


class _LayerOutput:
    """A forward hook that keeps its module's output, as (B, positions, C), until it is taken."""

    output: Any = None

    def __init__(self, is_channels_last: bool) -> None:
        self._is_channels_last = is_channels_last

    def __call__(self, module: nn.Module, inputs: object, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            is_channels_last = self._is_channels_last or _is_channels_last(module)
            output = output.flatten(1, 2) if is_channels_last else output.flatten(2).mT
        self.output = output

    def take(self) -> Tensor:
        output: Tensor = self.output
        self.output = None
        return output


class Backbone(nn.Module):
    """Takes images in [0, 1]. Never leaves evaluation mode: frozen statistics, no dropout.

    Once it has a cut, it takes the tokens at the cut too, and gives only the maps above it.
    """

    cut: Cut | None
    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, network: Any, image_size: int) -> None:
        super().__init__()
        self.name = name
        self.image_size = image_size
        self.network = network
        self.cut = None
        self.pretrained_hash = weights_hash(network)
        self.normalization = {key: list(network.pretrained_cfg[key]) for key in ("mean", "std")}
        for buffer, values in zip(("mean", "deviation"), self.normalization.values(), strict=True):
            self.register_buffer(buffer, torch.tensor(values).view(1, 3, 1, 1), persistent=False)
        layers = layer_names(network, is_corrected=name.endswith(CORRECTED))
        self._layers = {layer: _LayerOutput(_is_channels_last(network)) for layer in layers}
        hooks = [
            network.get_submodule(layer).register_forward_hook(hook)
            for layer, hook in self._layers.items()
        ]
        self._alike = alike_convolutions(network)
        self.eval()
        self.shapes = self._measure()
        if not self.shapes.taps:
            self._layers.clear()
            for handle in hooks:
                handle.remove()

    def forward(
        self, images: Tensor, folded: Folded | None = None, *, class_token: bool = False
    ) -> Features:
        """`folded` lets passes between which no weight changes share one folding.

        With `class_token` the last block computes only that, and the result is for `completed`.
        """
        convolutions = [conv for alike in self._alike for conv in alike] if folded else []
        for convolution, weights in zip(convolutions, folded or [], strict=True):
            convolution.folded = weights
        try:
            embedding, maps = self._pass(unsealed(images), class_token)
        finally:
            for convolution in convolutions:
                convolution.folded = None
        if embedding.ndim > 2:  # an encoder without pooling gives tokens, or a map
            embedding = embedding.mean(dim=1 if embedding.ndim == 3 else (2, 3))
        return Features(embedding, maps)

    def _pass(self, images: Tensor, class_token: bool) -> Features:
        network, cut = self.network, self.cut
        if cut is None:
            return Features(network(self._normalised(images)).float(), self.take_maps())
        values = cut.before_last(network, images if images.ndim == 3 else self.tokens(images))
        output = cut.after_last(network, cut.last(network, values, class_token=class_token))
        maps = [self._layers[name].take() for name in self.shapes.taps]
        return Features(output.float(), [*maps[:-1], values] if class_token else maps)

    def _normalised(self, images: Tensor) -> Tensor:
        images = (images - self.mean) / self.deviation
        return images.contiguous(memory_format=torch.channels_last)

    def take_maps(self) -> list[Tensor]:
        """Those of the network's latest pass, which the hooks then let go of."""
        return [layer.take() for layer in self._layers.values()]

    def start_at(self, cut: Cut) -> None:
        """Freezes all that lies below the cut."""
        self.cut = copy.deepcopy(cut)
        taps = {name: width for name, width in self.shapes.taps.items() if cut.is_above(name)}
        self.shapes = dataclasses.replace(self.shapes, taps=taps)
        self.tune_only({name for name, _ in self.network.named_parameters()})

    def tokens(self, images: Tensor) -> Tensor:
        """The frozen blocks' output, (B, positions, C), without gradients."""
        assert self.cut is not None
        tokens: Tensor = self.cut.tokens(self.network, self._normalised(images))
        self.take_maps()
        return tokens

    @property
    def embeds_class_token(self) -> bool:
        """Whether a pass from the cut can leave out the last block's other tokens."""
        cut = self.cut
        if cut is None or cut.blocks[-1] not in self.shapes.taps:
            return False
        return cut.embeds_class_token(self.network)

    def completed(self, features: Features, autocast: Callable[[], torch.autocast]) -> Features:
        """After a pass for the class token. The last block runs whole if its map is read."""
        cut, has_gradients = self.cut, torch.is_grad_enabled()
        assert cut is not None

        def last_block(values: Tensor) -> Tensor:
            with autocast(), torch.set_grad_enabled(has_gradients):
                cut.last(self.network, values)
            return self._layers[cut.blocks[-1]].take()

        return Features(features.embedding, LateMaps(features.maps, last_block))

    def trained_layers(self) -> nn.Module:
        """The whole network, or what lies above the cut."""
        if self.cut is None:
            return self
        return nn.ModuleList(map(self.network.get_submodule, self.cut.layers))

    def blank_input(self, count: int) -> Tensor:
        """Of the shape that a training pass starts from."""
        shape = self.cut.token_shape if self.cut else (3, self.image_size, self.image_size)
        return self.mean.new_zeros(count, *shape)

    def folded(self, dtype: torch.dtype) -> Folded:
        return [weights for alike in self._alike for weights in fold(alike, dtype)]

    def tune_only(self, names: Collection[str]) -> None:
        for name, parameter in self.network.named_parameters():
            parameter.requires_grad_(name in names and (not self.cut or self.cut.is_above(name)))
        self._alike = alike_convolutions(self.trained_layers())

    def unfolded(self) -> "Backbone":
        """A copy on the CPU whose batch norms are layers of their own again."""
        network = network_with(self.name, self.network.state_dict(), self.image_size)
        backbone = _prepared(self.name, network, self.image_size, folded=False)
        if self.cut:
            backbone.start_at(self.cut)
        return backbone.cpu()

    def require_layers(self) -> None:
        """For whatever takes feature maps. An embedding needs none."""
        if not self.shapes.taps:
            raise SettingsError(
                f"{self.name} gives an embedding but no feature maps: timm names no stages of it "
                "that do. `dccl cache build --views 0` takes it, for a probe or as a teacher. For "
                "anchors, use a ResNet, RegNet, ViT, Swin or nearly any convolutional network."
            )

    def warn_unless_patches_fit(self) -> None:
        patch, size = patch_size(self.network), self.image_size
        if left := size % patch:
            log.warning(
                f"{self.name} cuts an image into patches of {patch} px, so of --image-size {size} "
                f"it never sees the last {left} px, right and below. Use {size - left} or "
                f"{size - left + patch}."
            )

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def _measure(self) -> Shapes:
        size = self.image_size
        try:
            embedding, maps = self(torch.linspace(0, 1, 3 * size**2).view(1, 3, size, size))
        except (RuntimeError, AssertionError) as error:
            raise SettingsError(f"{self.name} cannot take --image-size {size}: {error}") from error
        if not (maps and all(isinstance(layer, Tensor) and layer.ndim == 3 for layer in maps)):
            return Shapes({}, embedding.shape[1], embedding_is_pooled=False)
        pooled = maps[-1].mean(dim=1)
        return Shapes(
            {name: layer.shape[2] for name, layer in zip(self._layers, maps, strict=True)},
            embedding.shape[1],
            pooled.shape == embedding.shape and torch.allclose(pooled, embedding, 1e-3, 1e-5),
        )


def load_backbone(
    name: str,
    image_size: int,
    weights: Path | None = None,
    *,
    folded: bool = True,
    quiet: bool = False,
) -> Backbone:
    """A timm model with its pre-trained weights, or those of a file, on the CPU.

    `name` is a stored one. That of a user goes through `stored_name` first.
    """
    backbone = _prepared(name, pretrained_network(name, weights, image_size), image_size, folded)
    if not quiet:
        backbone.warn_unless_patches_fit()
    return backbone


def backbone_with(name: str, image_size: int, state: dict[str, Tensor]) -> Backbone:
    return _prepared(name, network_with(name, state, image_size), image_size, folded=True)


def _prepared(name: str, network: nn.Module, image_size: int, folded: bool) -> Backbone:
    if folded:
        fold_batch_norms(network)
    network.to(memory_format=torch.channels_last)
    return Backbone(full_name(name), network, image_size)


class Frozen:
    """Passes without gradients through a backbone whose weights stay as they are."""

    @torch.no_grad()
    def __init__(self, backbone: Backbone, runtime: Runtime) -> None:
        self.backbone = backbone
        self.runtime = runtime
        self._folded = backbone.folded(runtime.dtype)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Features:
        backbone = self.backbone
        with self.autocast():
            if backbone.embeds_class_token:
                partial = backbone(images, self._folded, class_token=True)
                return backbone.completed(partial, self.autocast)
            features: Features = backbone(images, self._folded)
        return features

    def each(self, views: Sequence[Tensor]) -> list[Features]:
        return [self(images) for images in views]

    def autocast(self) -> torch.autocast:
        return self.runtime.autocast()
