"""A stand-in for `nn.MultiheadAttention` whose heads can be cut."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Attention(nn.Module):
    """Computes what `nn.MultiheadAttention` does, from tensors of the same names.

    That class needs its heads to add up to the embedding. Here the weights set their number.
    """

    in_proj_bias: Tensor | None
    _qkv_same_embed_dim = False  # It keeps torch's transformer layers off their fused path.

    def __init__(self, original: nn.MultiheadAttention) -> None:
        super().__init__()
        self.in_proj_weight = original.in_proj_weight
        self.register_parameter("in_proj_bias", original.in_proj_bias)
        self.out_proj = original.out_proj
        self.head_dim, self.dropout = original.head_dim, original.dropout
        self.batch_first, self.training = original.batch_first, original.training

    @property
    def num_heads(self) -> int:
        return len(self.in_proj_weight) // 3 // self.head_dim

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        weights, bias = self.in_proj_weight.chunk(3), self.in_proj_bias
        biases: Any = [None] * 3 if bias is None else bias.chunk(3)
        projected = map(functional.linear, (query, key, value), weights, biases)
        order = (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)).permute(order) for x in projected)
        mask = _additive(attn_mask, q)
        if mask is not None and mask.ndim == 3:  # One for each example and head.
            mask = mask.unflatten(0, (q.shape[0], -1))
        if (padding := _additive(key_padding_mask, q)) is not None:
            mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
        dropout, shares = self.dropout if self.training else 0.0, None
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, dropout)
        if need_weights:
            scores = q @ k.transpose(-1, -2) / math.sqrt(self.head_dim)
            shares = (scores if mask is None else scores + mask).softmax(-1)
            shares = shares.mean(1) if average_attn_weights else shares
        order = (0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)
        return self.out_proj(mixed.permute(order).flatten(2)), shares


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    """In torch's boolean masks, True marks what is not attended to."""
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


def replace_attention(model: nn.Module) -> None:
    """Put an `Attention` in place of each plain `nn.MultiheadAttention`."""
    replaced: dict[nn.Module, Attention] = {}
    for parent in list(model.modules()):
        if isinstance(parent, nn.TransformerEncoder):
            parent.use_nested_tensor = False
        for name, layer in parent.named_children():
            if type(layer) is nn.MultiheadAttention and _is_plain(layer):
                setattr(parent, name, replaced.setdefault(layer, Attention(layer)))


def _is_plain(layer: nn.MultiheadAttention) -> bool:
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    has_extras = layer.bias_k is not None or layer.add_zero_attn
    return layer._qkv_same_embed_dim and not (has_hooks or has_extras)
