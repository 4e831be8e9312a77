"""Transformer encoders that classify token sequences, with a choice of each layer's size."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from raynas import InputError, Stage, space
from raynas.errors import require_number
from searchspaces.blocks import Choose, Shape
from searchspaces.tokens import Fields, format_digits, parse_digits

HEADS = 4  # The most in a layer. They then add up to the width.
BERT_VOCABULARY = 30_522


def _fields(layers: int) -> Fields:
    kinds = {"heads": [0, 1, 2, HEADS], "ratio": [0, 1, 2, 4]}
    return {f"{kind}{layer}": options for layer in range(layers) for kind, options in kinds.items()}


@space(
    parse=lambda text, layers: parse_digits(text, _fields(layers)),
    format=lambda arch, layers: format_digits(arch, _fields(layers)),
)
def transformer(
    choose: Choose,
    shape: Shape = (128,),
    classes: int = 2,
    vocabulary: int | None = None,
    width: int = 128,
    layers: int = 4,
) -> Iterator[Stage]:
    """Pre-norm encoders. Each layer has its own number of heads and ratio of its MLP; 0 skips."""
    require_number("width", width, HEADS, whole=True)
    require_number("layers", layers, 1, whole=True)
    if len(shape) != 1:
        raise InputError(
            f"transformer takes token ids, not inputs of shape {shape}", argument="space"
        )
    yield Stage("embedding", Embedding, vocabulary or BERT_VOCABULARY, width)
    fields = _fields(layers)
    for layer in range(layers):
        if heads := choose(f"heads{layer}", fields[f"heads{layer}"]):
            yield Stage(f"attention{layer}", Attention, width, heads, width // HEADS)
        if ratio := choose(f"ratio{layer}", fields[f"ratio{layer}"]):
            yield Stage(f"mlp{layer}", MLP, width, ratio * width)
    yield Stage("head", Head, width, classes)


class Embedding(nn.Module):
    """Adds sinusoidal positions, so that any length will do, and hands on the mask."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.tokens, self.segments = nn.Embedding(vocabulary, width), nn.Embedding(2, width)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        x = self.tokens(input_ids)
        if token_type_ids is not None:
            x = x + self.segments(token_type_ids)
        places, channels = (torch.arange(size, device=x.device) for size in x.shape[1:])
        angles = places[:, None] / 1e4 ** (channels // 2 * 2 / x.shape[2])
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return x + torch.where(channels % 2 == 0, angles.sin(), angles.cos()), mask.bool()


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, size: int) -> None:
        super().__init__()
        self.norm, self.size = nn.LayerNorm(width), size
        self.query, self.key, self.value = (nn.Linear(width, heads * size) for _ in range(3))
        self.out = nn.Linear(heads * size, width)

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        normed, layers = self.norm(x), (self.query, self.key, self.value)
        q, k, v = (layer(normed).unflatten(2, (-1, self.size)).transpose(1, 2) for layer in layers)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return x + self.out(mixed.transpose(1, 2).flatten(2)), mask


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return x + self.down(functional.gelu(self.up(self.norm(x)))), mask


class Head(nn.Module):
    """Classifies the mean of the tokens that are not padding."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, classes)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        total = (self.norm(x) * mask[..., None]).sum(1)
        logits: Tensor = self.linear(total / mask.sum(1, keepdim=True).clamp_min(1))
        return logits
