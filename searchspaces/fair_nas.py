"""FairNAS (Chu et al., 2021): nineteen mobile blocks, each of six kinds."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from raynas import Stage, space
from searchspaces.blocks import Choose, Shape, classifier, conv, mobile_block, require_image
from searchspaces.tokens import by_name, words

SETTINGS = {f"e{expansion}k{k}": (k, expansion) for expansion in (3, 6) for k in (3, 5, 7)}
OPS = list(SETTINGS)
WIDTHS = [32] * 2 + [40] * 4 + [80] * 4 + [96] * 4 + [192] * 4 + [320]
HALVING = (0, 2, 6, 14)
LAYERS = [f"layer{layer}" for layer in range(len(WIDTHS))]
NETWORKS = {
    "FairNAS_A": "e3k7 e3k3 e3k7 e6k3 e6k7 e3k3 e3k3 e6k7 e6k7 e3k5 e6k3 e3k5 e3k5 e6k3 e6k3 e6k7 "
    "e6k3 e6k7 e6k5",
    "FairNAS_B": "e3k5 e3k3 e3k5 e3k3 e6k3 e3k5 e3k7 e3k3 e6k3 e3k5 e3k3 e6k3 e3k7 e3k3 e6k7 e6k5 "
    "e6k7 e6k3 e6k5",
    "FairNAS_C": "e3k5 e3k3 e3k7 e3k3 e3k3 e3k3 e3k3 e3k3 e3k3 e6k3 e3k3 e3k3 e3k3 e3k3 e6k7 e6k7 "
    "e6k3 e6k3 e6k5",
}


def _parse(text: str) -> dict[str, str]:
    blocks = [re.sub(r"^(k\d)(e\d)$", r"\2\1", word) for word in words(text)]
    return by_name(blocks, LAYERS, "blocks like e3k5")


def _format(arch: Mapping[str, Any]) -> str:
    return " ".join(arch[name] for name in LAYERS)


def _stem(w_in: int) -> nn.Module:
    return nn.Sequential(
        conv(w_in, 32, 3, 2, activation=nn.ReLU6),
        conv(32, 32, 3, groups=32, activation=nn.ReLU6),
        conv(32, 16, activation=None),
    )


@space(parse=_parse, format=_format)
def fairnas(choose: Choose, shape: Shape = (3, 224, 224), classes: int = 1000) -> Iterator[Stage]:
    """FairNAS: expansion and kernel of nineteen mobile blocks."""
    require_image(shape, halvings=5)
    yield Stage("stem", _stem, shape[0])
    w_in = 16
    for layer, (name, w_out) in enumerate(zip(LAYERS, WIDTHS, strict=True)):
        op, stride = choose(name, OPS), 2 if layer in HALVING else 1
        yield Stage(f"{name}_{op}", mobile_block, w_in, w_out, *SETTINGS[op], stride, nn.ReLU6)
        w_in = w_out
    yield Stage("expand", conv, w_in, 1280, activation=nn.ReLU6)
    yield Stage("head", classifier, 1280, classes)
