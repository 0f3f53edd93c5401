"""A transformer's last block for the class token alone, where nothing else is read of it."""

from typing import Any

import torch
from timm.layers.attention import Attention
from timm.models.eva import EvaBlock
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from featcache.backbones.lora import AdaptedLinear


def embeds_class_token(network: nn.Module, last_block: nn.Module) -> bool:
    return (
        type(last_block) in (Block, EvaBlock)
        and getattr(network, "global_pool", None) == "token"
        and getattr(network, "attn_pool", None) is None
    )


def structure(layer: nn.Module) -> list[object]:
    """It changes if a method replaces, patches or hooks any part of the layer."""
    return [
        (
            nn.Linear if type(part) is AdaptedLinear else type(part),  # its weight has the adapter
            "forward" in vars(part),
            len(part._forward_pre_hooks),
            len(part._forward_hooks),
        )
        for part in layer.modules()
    ]


def class_token_after(block: Any, tokens: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """`block(tokens)[:, :1]`, with the same gradients."""
    normed = block.norm1(tokens)
    if _is_plain(block.attn):
        attended = _class_attention(block.attn, normed)
    else:
        attended = block.attn(normed, *arguments, **keywords)[:, :1]
    token: Tensor = tokens[:, :1] + _scaled(block, 1, attended)
    return token + _scaled(block, 2, block.mlp(block.norm2(token)))


def _scaled(block: Any, branch: int, output: Tensor) -> Tensor:
    """By the branch's layer scale."""
    scaled: Tensor
    if type(block) is Block:
        scaled = getattr(block, f"ls{branch}")(output)
    else:
        gamma = getattr(block, f"gamma_{branch}")
        scaled = output if gamma is None else gamma * output
    return scaled


def _is_plain(attention: Any) -> bool:
    return (
        type(attention) is Attention
        and isinstance(attention.k_norm, nn.Identity)
        and getattr(attention, "gate", None) is None
    )


def _class_attention(attention: Any, tokens: Tensor) -> Tensor:
    """With one query no key or value need be computed.

    The query goes back through the keys' weights to meet the tokens themselves, and the values'
    weights are applied once, to the tokens' weighted mean. The keys' bias cancels in the softmax.
    """
    heads, bias = attention.num_heads, attention.qkv.bias
    with torch.autocast(tokens.device.type, enabled=False):  # little work, and logits can be large
        tokens = tokens.float()
        of_queries, of_keys, of_values = attention.qkv.weight.chunk(3)
        query_bias, _, value_bias = (None, None, None) if bias is None else bias.chunk(3)
        query = F.linear(tokens[:, 0], of_queries, query_bias).unflatten(1, (heads, -1))
        query = attention.q_norm(query) * attention.scale
        sought = torch.einsum("bhd,hdc->bhc", query, of_keys.unflatten(0, (heads, -1)))
        means = (sought @ tokens.mT).softmax(dim=2) @ tokens
        values = torch.einsum("bhc,hdc->bhd", means, of_values.unflatten(0, (heads, -1))).flatten(1)
        values = values if value_bias is None else values + value_bias
    output: Tensor = attention.proj(attention.norm(values[:, None]))
    return output
