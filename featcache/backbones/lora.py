"""Low-rank adapters on a transformer's attention (Hu et al. 2021).

A layer's weight becomes `weight + lora_up @ lora_down`. Its own tensors keep timm's names and their
values, so a state dict is the plain network's with two more tensors for each adapter.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from featcache.backbones.blocks import last_blocks
from featcache.errors import SettingsError

_DOWN, _UP = "lora_down", "lora_up"
# What timm's families call an attention's linear layers. A module with queries is an attention.
_QUERIES = {"qkv", "qk", "q", "q_proj", "wq", "to_query"}
_OTHERS = {"kv", "k", "v", "k_proj", "v_proj", "wk", "wv", "to_key", "proj", "o_proj"}


class AdaptedLinear(nn.Linear):
    lora_down: Tensor  # (rank, inputs)
    lora_up: Tensor  # (outputs, rank)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """With the adapter, since EVA, BEiT and SwinV2 read this and never call the layer."""
        with torch.autocast(self.lora_up.device.type, enabled=False):
            return torch.addmm(self._frozen_weight, self.lora_up, self.lora_down)

    @property
    def _frozen_weight(self) -> Tensor:
        weight = self._parameters["weight"]
        assert weight is not None
        return weight

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # rounds as the saved model will
            return F.linear(input, self.weight, self.bias)
        # Apart, so that no gradient of the whole weight is computed.
        update = F.linear(F.linear(input, self.lora_down), self.lora_up)
        return F.linear(input, self._frozen_weight, self.bias) + update


def add_adapters(
    backbone: str, network: nn.Module, rank: int, *, tune_last: int | None, seed: int
) -> None:
    """Freezes the network, and adapts its last blocks or all. Its outputs stay as they were."""
    layers = _attention_layers(backbone, network, tune_last)
    width = max(min(layer.in_features, layer.out_features) for layer in layers)
    if rank > width:
        raise SettingsError(
            f"--lora {rank} is too high: the attention of {backbone} has a width of {width}. "
            "Try --lora 8."
        )
    network.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for layer in layers:
        bound, device = layer.in_features**-0.5, layer.weight.device  # as in a new nn.Linear
        down = torch.empty(rank, layer.in_features).uniform_(-bound, bound, generator=generator)
        layer.register_parameter(_DOWN, nn.Parameter(down.to(device)))
        up = torch.zeros(layer.out_features, rank, device=device)
        layer.register_parameter(_UP, nn.Parameter(up))
        layer.__class__ = AdaptedLinear


def is_adapter(key: str) -> bool:
    """Of a key in a state dict."""
    return key.endswith((_DOWN, _UP))


def merged(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state of the plain network that computes the same."""
    plain = {key: tensor for key, tensor in state.items() if not is_adapter(key)}
    for key in state:
        layer = key.removesuffix(_UP)
        if key.endswith(_UP) and {layer + "weight", layer + _DOWN} <= state.keys():
            weight, down = state[layer + "weight"], state[layer + _DOWN]
            plain[layer + "weight"] = _merged_weight(weight, state[key], down)
    return plain


def _merged_weight(weight: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The same bits on any machine, since their hash names a run that starts from them.

    Products of floats are exact in doubles, and here they are summed in one order.
    """
    total = weight.to(torch.float64, copy=True)
    for column, row in zip(up.double().T, down.double(), strict=True):
        total.addcmul_(column[:, None], row)
    return total.to(weight.dtype)


def _attention_layers(backbone: str, network: nn.Module, tune_last: int | None) -> list[nn.Linear]:
    # Rows of blocks only: an attention that pools at the end does not make a transformer.
    rows = [row for row in network.children() if isinstance(row, nn.Sequential | nn.ModuleList)]
    layers = _layers_within(rows)
    if not layers:
        raise SettingsError(
            f"--lora adapts the linear layers of a transformer's attention, and {backbone} has "
            "none. Name a ViT or a Swin with --backbone, or use --tune-last without --lora."
        )
    if tune_last:
        names = last_blocks(backbone, network, tune_last)
        layers = _layers_within([network.get_submodule(name) for name in names])
    if not layers:
        raise SettingsError(
            f"--lora finds no attention in the blocks that --tune-last {tune_last} leaves of "
            f"{backbone}. Raise --tune-last, or leave it out."
        )
    return layers


def _layers_within(blocks: Sequence[nn.Module]) -> list[nn.Linear]:
    layers = []
    for module in nn.ModuleList(blocks).modules():
        linear = {name: own for name, own in module.named_children() if type(own) is nn.Linear}
        if linear.keys() & _QUERIES:
            layers += [layer for name, layer in linear.items() if name in _QUERIES | _OTHERS]
    return layers
