"""Once-for-All (Cai et al., 2020): a MobileNetV3 of elastic depth, kernel, width and resolution."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from raynas import InputError, Stage, space
from raynas.errors import listing, require_number
from searchspaces.blocks import Activation, Choose, Residual, Shape, conv, require_image
from searchspaces.tokens import QUOTES, words

DEPTHS, KERNELS, EXPANSIONS = [2, 3, 4], [3, 5, 7], [3, 4, 6]
DEEPEST = DEPTHS[-1]
STAGES = [  # Width, stride, activation, and whether it has squeeze-excite.
    (24, 2, nn.ReLU, False),
    (40, 2, nn.ReLU, True),
    (80, 2, nn.Hardswish, False),
    (112, 1, nn.Hardswish, True),
    (160, 2, nn.Hardswish, True),
]
NETWORKS = {  # At width 1.2.
    "ofa_398": "224: k3e3 k3e3 / k5e3 k5e6 k3e3 / k5e4 k5e4 k3e3 / k5e6 k5e4 k3e4 k3e4 / "
    "k3e6 k3e6 k7e6 k3e3",
    "ofa_482": "224: k5e3 k3e3 k3e3 / k5e4 k3e4 k5e4 k3e3 / k5e4 k5e6 k3e3 k3e3 / "
    "k5e6 k7e6 k3e6 k5e4 / k7e6 k3e6 k3e6 k3e3",
    "ofa_595": "236: k3e3 k5e4 k3e3 / k5e4 k5e4 k3e6 k5e3 / k7e6 k5e6 k3e3 k5e4 / "
    "k3e6 k5e6 k7e6 k3e4 / k3e6 k3e6 k5e6 k3e3",
}
_LISTS = re.compile(rf"\b(ks|e|d|r)[{QUOTES}]?\s*[:=]\s*(\[[^\[\]]*\]|\d+)")


def rounded(width: float) -> int:
    """The nearest multiple of 8, but never more than 10% down."""
    nearest = max(8, int(width + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * width else nearest


class Resize(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.size = side, side

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] == self.size:
            return x
        return nn.functional.interpolate(x, self.size, mode="bilinear")


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(width, rounded(width // 4), 1)
        self.expand = nn.Conv2d(rounded(width // 4), width, 1)

    def forward(self, x: Tensor) -> Tensor:
        squeezed = self.reduce(x.mean((2, 3), keepdim=True)).relu()
        return x * nn.functional.hardsigmoid(self.expand(squeezed))


def _block(
    w_in: int,
    w_out: int,
    kernel: int,
    expansion: int,
    stride: int,
    activation: Activation,
    excite: bool,
) -> nn.Module:
    hidden = rounded(w_in * expansion)
    # Each kernel has weights of its own: the authors' small ones are not the large one's centre.
    names = (f"kernel{kernel}", "norm", "activation")
    depthwise = conv(hidden, hidden, kernel, stride, hidden, activation)
    layers = OrderedDict[str, nn.Module](
        expand=conv(w_in, hidden, activation=activation),
        depthwise=nn.Sequential(OrderedDict(zip(names, depthwise, strict=True))),
        excite=SqueezeExcite(hidden) if excite else nn.Identity(),
        project=conv(hidden, w_out, activation=None),
    )
    return Residual(layers) if stride == 1 and w_in == w_out else nn.Sequential(layers)


def _first(width: int) -> nn.Module:
    return Residual(conv(width, width, 3, groups=width), conv(width, width, activation=None))


def _head(w_in: int, hidden: int, classes: int) -> nn.Module:
    mix = nn.Conv2d(w_in, hidden, 1, bias=False)
    pool, linear = nn.AdaptiveAvgPool2d(1), nn.Linear(hidden, classes)
    return nn.Sequential(pool, mix, nn.Hardswish(inplace=True), nn.Flatten(), linear)


def _parse(text: str, resolutions: Sequence[int]) -> dict[str, Any]:
    """Without a resolution, it is the largest."""
    if lists := {key: words(value) for key, value in _LISTS.findall(text.lower())}:
        resolution, stages = "".join(lists.get("r", [])), _from_lists(lists)
    else:
        start, _, rest = text.rpartition(":")
        resolution, stages = "".join(words(start)), list(map(words, rest.split("/")))
    if len(stages) != len(STAGES):
        raise InputError(
            f"the text form has {len(stages)}, not {len(STAGES)} stages. Write them as in "
            "224: k3e3 k5e4 / k7e6 k3e3 k3e4 / ..."
        )
    arch: dict[str, Any] = {"resolution": resolution or max(resolutions)}
    for stage, blocks in enumerate(stages, 1):
        if len(blocks) not in DEPTHS:
            raise InputError(f"depth{stage}: {len(blocks)} is not one of {listing(DEPTHS)}")
        arch[f"depth{stage}"] = len(blocks)
        for index, block in enumerate(blocks):
            found = re.fullmatch(r"k(\d+)e([\d.]+)", re.sub(r"^(e\d+)(k\d+)$", r"\2\1", block))
            if not found:
                raise InputError(f"stage {stage}, block {index}: {block[:40]} is not like k3e4")
            arch[f"kernel{stage}_{index}"], arch[f"expansion{stage}_{index}"] = found.groups()
    return arch


def _from_lists(lists: Mapping[str, list[str]]) -> list[list[str]]:
    """The authors' form lists four blocks for each stage, used or not."""
    for key, length in (("ks", DEEPEST * 5), ("e", DEEPEST * 5), ("d", 5)):
        if len(lists.get(key, ())) != length:
            raise InputError(f"{key}: it lists {len(lists.get(key, ()))} numbers, not {length}")
    blocks = [f"k{kernel}e{e}" for kernel, e in zip(lists["ks"], lists["e"], strict=True)]
    for stage, depth in enumerate(lists["d"], 1):
        if depth not in map(str, DEPTHS):
            raise InputError(f"depth{stage}: {depth[:40]} is not one of {listing(DEPTHS)}")
    return [blocks[DEEPEST * stage :][: int(depth)] for stage, depth in enumerate(lists["d"])]


def _format(arch: Mapping[str, Any]) -> str:
    def blocks(stage: int) -> str:
        places = [f"{stage}_{index}" for index in range(arch[f"depth{stage}"])]
        return " ".join(f"k{arch['kernel' + at]}e{arch['expansion' + at]}" for at in places)

    return f"{arch['resolution']}: " + " / ".join(map(blocks, range(1, len(STAGES) + 1)))


@space(parse=_parse, format=_format)
def ofa(
    choose: Choose,
    shape: Shape = (3, 224, 224),
    classes: int = 1000,
    width: float = 1.0,
    resolutions: Sequence[int] = tuple(range(128, 225, 4)),
) -> Iterator[Stage]:
    """Once-for-All: resolution, depth, kernel and expansion of a MobileNetV3."""
    require_number("width", width, 0.01)
    require_image(shape, halvings=0)
    if not isinstance(resolutions, list | tuple | range):
        raise InputError("resolutions: give a list, like [160, 224]", argument="resolutions")
    side = choose("resolution", resolutions)
    require_number("resolutions", side, 17, whole=True)  # It is halved five times.
    yield Stage("resize", Resize, side)
    w_in = rounded(16 * width)
    yield Stage("stem", conv, shape[0], w_in, 3, 2, activation=nn.Hardswish)
    yield Stage("first", _first, w_in)
    for stage, (base, stride, *parts) in enumerate(STAGES, 1):
        w_out = rounded(base * width)
        for index in range(choose(f"depth{stage}", DEPTHS)):
            at = f"{stage}_{index}"
            sizes = choose(f"kernel{at}", KERNELS), choose(f"expansion{at}", EXPANSIONS)
            yield Stage(f"block{at}", _block, w_in, w_out, *sizes, 1 if index else stride, *parts)
            w_in = w_out
    yield Stage("expand", conv, w_in, rounded(960 * width), activation=nn.Hardswish)
    yield Stage("head", _head, rounded(960 * width), rounded(1280 * width), classes)
