"""AutoAugment (Cubuk et al., 2019) on a batch, with torchvision's policies and operations.

torchvision's own transform would give a whole batch one draw.
"""

import contextlib
import functools
import math
from collections import defaultdict
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trials.data.devices import sent

POLICIES = ("cifar10", "imagenet", "svhn")
UNSIGNED = ("AutoContrast", "Equalize", "Invert", "Posterize", "Solarize")

Step = tuple[str, float, int | None]  # An operation, its probability and its level from 0 to 9.


def autoaugment(images: Tensor, policy: str, rng: Generator) -> Tensor:
    """Images that drew the same operation go through it together."""
    pairs = _pairs(policy)
    drawn = [pairs[index] for index in rng.integers(len(pairs), size=len(images))]
    images = images.clone(memory_format=torch.contiguous_format)
    for steps in zip(*drawn, strict=True):
        groups = defaultdict(list)
        for row, (name, probability, level) in enumerate(steps):
            if rng.random() < probability:
                sign = 1 if name in UNSIGNED or rng.random() < 0.5 else -1
                groups[name, sign * (level or 0)].append(row)
        for (name, level), rows in groups.items():
            chosen = sent(torch.tensor(rows), images.device)
            with _WithoutWaiting() if images.is_cuda else contextlib.nullcontext():
                images[chosen] = operate(images[chosen], name, level / 9)
    return images


class _WithoutWaiting(TorchFunctionMode):
    """torchvision makes its matrices with `torch.tensor(..., device=...)`, which has to wait."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.tensor and (device := kwargs.pop("device", None)):
            return sent(func(*args, **kwargs), torch.device(device))
        return func(*args, **kwargs)


@functools.cache
def _pairs(policy: str) -> list[tuple[Step, Step]]:
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy

    return AutoAugment(AutoAugmentPolicy(policy)).policies


def operate(images: Tensor, name: str, strength: float) -> Tensor:
    """`strength` runs from -1 to 1 over the operation's published range."""
    from torchvision.transforms.v2 import functional

    affine = functools.partial(
        functional.affine, images, angle=0, translate=[0, 0], scale=1, shear=[0, 0]
    )
    slant, factor = math.degrees(math.atan(0.3 * strength)), 1 + 0.9 * strength
    down, across = (int(strength * side * 150 / 331) for side in images.shape[2:])
    operations = {
        "ShearX": lambda: affine(shear=[slant, 0], center=[0, 0]),
        "ShearY": lambda: affine(shear=[0, slant], center=[0, 0]),
        "TranslateX": lambda: affine(translate=[across, 0]),
        "TranslateY": lambda: affine(translate=[0, down]),
        "Rotate": lambda: functional.rotate(images, 30 * strength),
        "Brightness": lambda: functional.adjust_brightness(images, factor),
        "Color": lambda: functional.adjust_saturation(images, factor),
        "Contrast": lambda: functional.adjust_contrast(images, factor),
        "Sharpness": lambda: functional.adjust_sharpness(images, factor),
        "Posterize": lambda: functional.posterize(images, round(8 - 4 * strength)),
        "Solarize": lambda: functional.solarize(images, round(255 * (1 - strength), 3)),
        "AutoContrast": lambda: functional.autocontrast(images),
        "Equalize": lambda: functional.equalize(images),
        "Invert": lambda: functional.invert(images),
    }
    return operations[name]()
