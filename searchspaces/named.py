"""`network`: one published network, by its name."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torch import nn

from raynas import InputError, Stage
from raynas.errors import require_number, suggestion
from raynas.system import extras
from searchspaces import fair_nas, single_path
from searchspaces.blocks import Shape, classifier, conv, require_image
from searchspaces.darts_cells import genotype
from searchspaces.darts_cells.families import evaluated
from searchspaces.darts_cells.published import GENOTYPES
from searchspaces.once_for_all import family as once_for_all

CIFAR, IMAGENET = (3, 32, 32), (3, 224, 224)
SHAPES = {
    **dict.fromkeys([*GENOTYPES, "ResNet-44"], CIFAR),
    **dict.fromkeys([*single_path.NETWORKS, *fair_nas.NETWORKS], IMAGENET),
    **{name: (3, *[int(text.split(":")[0])] * 2) for name, text in once_for_all.NETWORKS.items()},
}


def network(
    name: str | Path, *, shape: Sequence[int] | None = None, classes: int | None = None
) -> nn.Module:
    """A published network or torchvision model with fresh weights, a genotype, or an ONNX file."""
    if _is_file(name):
        from searchspaces.onnx_import import onnx_file

        if classes is not None:
            raise InputError(f"classes: {name} has its own outputs", argument="classes")
        return onnx_file.load(Path(name).expanduser())
    if classes is not None:
        require_number("classes", classes, 1, whole=True)
    name = _known(str(name))
    shape = shape_of(name) if shape is None else tuple(shape)
    if _is_genotype(name) or name in GENOTYPES:
        return _chain(evaluated(GENOTYPES.get(name) or genotype.read(name), shape, classes))
    if name == "ResNet-44":
        return _chain(_resnet44(shape, classes or 10))
    if name in once_for_all.NETWORKS:
        require_image(shape, halvings=5)
        space = once_for_all.ofa(shape, classes or 1000, 1.2, resolutions=SHAPES[name][-1:])
        return space.build(once_for_all.NETWORKS[name])[1:]  # It takes its input as it is.
    if name in single_path.NETWORKS:
        return single_path.spos(shape=shape, classes=classes).build(single_path.NETWORKS[name])
    if name in fair_nas.NETWORKS:
        return fair_nas.fairnas(shape=shape, classes=classes).build(fair_nas.NETWORKS[name])
    return _torchvision(name, shape, classes or 1000)


def shape_of(name: str | Path) -> Shape:
    """The published shape of one input."""
    if _is_file(name):
        from searchspaces.onnx_import import onnx_file

        if shape := onnx_file.shape_of(Path(name).expanduser()):
            return shape
        raise InputError(f"{name} leaves the shape of its input open; give it with --shape")
    name = _known(str(name))
    usual = (3, 299, 299) if name == "inception_v3" else IMAGENET
    return CIFAR if _is_genotype(name) else SHAPES.get(name, usual)


def is_named(name: str) -> bool:
    try:
        return _is_file(name) or bool(_known(name))
    except InputError:
        return False


def _is_file(name: str | Path) -> bool:
    return str(name).lower().endswith(".onnx")


def _is_genotype(text: str) -> bool:
    return re.search(r"normal\W{0,9}[=:]", text, re.IGNORECASE) is not None


def _known(name: str) -> str:
    """The name as it is spelt here, whatever its letter case and separators."""

    def bare(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    def among(names: Iterable[str]) -> str | None:
        return next((other for other in names if bare(other) == bare(name)), None)

    if _is_genotype(name):
        return name
    if found := among(SHAPES):
        return found
    extras.require("torchvision", "any other network's name")
    from torchvision import models

    others = models.list_models(models)
    if found := among(others):
        return found
    raise InputError(
        f"there is no network {name[:80]!r}; `raynas list` shows the names."
        + suggestion(name[:80], [*SHAPES, *others])
    )


def _chain(stages: Iterable[Stage]) -> nn.Module:
    return nn.Sequential(OrderedDict((stage.name, stage.build()) for stage in stages))


def _resnet44(shape: Shape, classes: int) -> Iterator[Stage]:
    """The ResNet of He et al. (2016) for CIFAR-10."""
    extras.require("torchvision", "ResNet-44")
    from torchvision.models.resnet import BasicBlock

    def block(w_in: int, w_out: int) -> BasicBlock:
        stride = w_out // w_in
        shortcut = conv(w_in, w_out, 1, 2, activation=None) if stride == 2 else None
        return BasicBlock(w_in, w_out, stride, shortcut)

    require_image(shape, halvings=2)
    widths = [16] * 7 + [32] * 7 + [64] * 7
    yield Stage("stem", conv, shape[0], 16, 3)
    for index, (w_in, w_out) in enumerate(zip([16, *widths], widths, strict=False)):
        yield Stage(f"block{index}", block, w_in, w_out)
    yield Stage("head", classifier, 64, classes)


def _torchvision(name: str, shape: Shape, classes: int) -> nn.Module:
    from torchvision import models

    require_image(shape, halvings=0)
    if shape[0] != 3:
        raise InputError(f"shape: torchvision's {name} takes 3 channels, not {shape[0]}")
    # With their auxiliary heads, these two would return tuples in training.
    plain = {"aux_logits": False, "init_weights": True}
    settings = plain if name in ("googlenet", "inception_v3") else {}
    return models.get_model(name, num_classes=classes, **settings)
