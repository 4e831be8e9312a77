"""PaddleSlim's two token spaces around MobileNetV2 (Sandler et al., 2018)."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

from torch import nn

from raynas import InputError, Stage, space
from searchspaces.blocks import Choose, Shape, classifier, conv, mobile_block, require_image
from searchspaces.tokens import Fields, format_tokens, parse_tokens

WIDTHS = [3, 4, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 144, 160, 192, 224, 256, 320, 384, 512]
STAGES = [(2, 3, 48), (2, 8, 80), (2, 16, 128), (1, 24, 192), (2, 32, 224), (1, 64, 512)]
STEM, LAST = 32, 1280


def _group(name: str, expansions: list[int], least: int, most: int) -> Fields:
    return {
        f"{name}_expansion": expansions,
        f"{name}_width": [width for width in WIDTHS if least <= width <= most],
        f"{name}_repeats": [1, 2, 3, 4, 5, 6],
        f"{name}_kernel": [3, 5],
    }


GROUPS = {
    f"stage{index}": (stride, _group(f"stage{index}", [1, 2, 3, 4, 6], least, most))
    for index, (stride, least, most) in enumerate(STAGES, 1)
}
FIELDS = {"first_width": WIDTHS[:7]} | {
    name: options for _, group in GROUPS.values() for name, options in group.items()
}


def _units(
    name: str, w_in: int, stride: int, expansion: int, width: int, repeats: int, kernel: int
) -> Iterator[Stage]:
    # The first has no shortcut, so each of its layers is a stage: far fewer need counting.
    hidden = w_in * expansion
    yield Stage(f"{name}_expand", conv, w_in, hidden, 1, 1, 1, nn.ReLU6)
    yield Stage(f"{name}_depthwise", conv, hidden, hidden, kernel, stride, hidden, nn.ReLU6)
    yield Stage(f"{name}_project", conv, hidden, width, 1, 1, 1, None)
    for unit in range(1, repeats):
        yield Stage(
            f"{name}_unit{unit}", mobile_block, width, width, kernel, expansion, 1, nn.ReLU6
        )


def _network(shape: Shape, classes: int, groups: Mapping[str, list[int]]) -> Iterator[Stage]:
    """Each group is a stride, an expansion, a width, repeats and a kernel."""
    require_image(shape, halvings=1 + sum(group[0] == 2 for group in groups.values()))
    yield Stage("stem", conv, shape[0], STEM, 3, 2, activation=nn.ReLU6)
    w_in = STEM
    for name, group in groups.items():
        yield from _units(name, w_in, *group)
        w_in = group[2]
    yield Stage("expand", conv, w_in, LAST, activation=nn.ReLU6)
    yield Stage("head", classifier, LAST, classes)


@space(parse=partial(parse_tokens, fields=FIELDS), format=partial(format_tokens, fields=FIELDS))
def mobilenetv2(
    choose: Choose, shape: Shape = (3, 224, 224), classes: int = 1000
) -> Iterator[Stage]:
    """PaddleSlim's MobileNetV2: expansion, width, depth and kernel of six stages."""
    groups = {"first": [1, 1, choose("first_width", FIELDS["first_width"]), 1, 3]}
    for name, (stride, fields) in GROUPS.items():
        groups[name] = [stride, *(choose(*field) for field in fields.items())]
    yield from _network(shape, classes, groups)


@cache
def _block(index: int) -> Fields:
    return _group(f"block{index}", [1, 2, 3, 4, 5, 6], WIDTHS[0], WIDTHS[-1])


def _fields(mask: Sequence[int]) -> Fields:
    return {name: x for index in range(len(mask)) for name, x in _block(index).items()}


@space(
    parse=lambda text, mask: parse_tokens(text, _fields(mask)),
    format=lambda arch, mask: format_tokens(arch, _fields(mask)),
)
def mobilenetv2_blocks(
    choose: Choose,
    shape: Shape = (3, 224, 224),
    classes: int = 1000,
    mask: Sequence[int] = (0, 1, 1, 1, 0),
) -> Iterator[Stage]:
    """PaddleSlim's MobileNetV2 blocks: one for each entry of `mask`, where 1 means stride 2."""
    if not (isinstance(mask, list | tuple) and mask and all(x in (0, 1) for x in mask)):
        raise InputError(f"mask: {mask!r} is not a list of 0 and 1", argument="mask")
    groups = {
        f"block{index}": [1 + int(halves), *(choose(*field) for field in _block(index).items())]
        for index, halves in enumerate(mask)
    }
    yield from _network(shape, classes, groups)
