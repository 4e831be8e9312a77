"""The ResNet of He et al. (2016) for CIFAR-10."""

from collections.abc import Iterator

from raynas import Stage
from searchspaces.blocks import classifier, conv, require_image


def resnet44(shape: tuple[int, ...], classes: int) -> Iterator[Stage]:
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
