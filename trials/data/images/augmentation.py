"""`Augmentation`: random changes to a whole batch on its device, with a draw for each image."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from raynas.errors import InputError, listing, require_number
from raynas.system import extras
from trials.data.devices import sent
from trials.data.images.autoaugment import POLICIES, autoaugment
from trials.data.split import Scale, laid_out, normalise

Box = tuple[float, float, float, float]  # Left, top, right and bottom, in pixels.

ASPECTS = (3 / 4, 4 / 3)  # Of a resized crop, from Szegedy et al., 2015.
ATTEMPTS = 10
LUMA = (0.2989, 0.587, 0.114)


@dataclass(frozen=True)
class Augmentation:
    crop: float = 0  # Pixels of padding or, below 1, the least share of the area to keep.
    flip: bool = False
    cutout: int = 0
    jitter: float = 0
    autoaugment: str = ""

    @classmethod
    def checked(
        cls, size: int, crop: float, flip: bool, cutout: int, jitter: float, policy: bool | str
    ) -> "Augmentation":
        """From a user's keywords, for images of that side."""
        crop, cutout, jitter = crop or 0, cutout or 0, jitter or 0
        require_number("crop", crop, 0, most=size)
        if crop >= 1 and isinstance(crop, float):
            raise InputError(
                f"crop: {crop} is neither a whole number of pixels to pad by, such as 4, nor a "
                "share of the area below 1, such as 0.08",
                argument="crop",
            )
        require_number("cutout", cutout, 0, most=size, whole=True)
        require_number("jitter", jitter, 0, most=1)
        if flip not in (True, False):
            raise InputError(f"flip: {flip!r} is not True or False", argument="flip")
        if policy is True:
            policy = "cifar10" if size <= 32 else "imagenet"
        if policy and policy not in POLICIES:
            raise InputError(
                f"autoaugment: {policy!r} is not one of True, False, {listing(POLICIES)}",
                argument="autoaugment",
            )
        if policy:
            extras.require("torchvision", "autoaugment")
        return cls(float(crop), bool(flip), int(cutout), float(jitter), policy or "")

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in asdict(self).items() if value)

    def __bool__(self) -> bool:
        return self != Augmentation()

    @property
    def padding(self) -> int:
        return int(self.crop)

    @property
    def least_area(self) -> float:
        return self.crop if self.crop < 1 else 0

    def move(self, images: Tensor, rng: Generator, *, cropped: bool = False) -> Tensor:
        """Crop and flip bytes. `cropped` says that a decoder has made the resized crop."""
        count, _, height, width = images.shape
        if self.padding:
            corners = rng.integers(2 * self.padding + 1, size=(2, count))
            images = shifted(images, self.padding, torch.from_numpy(corners))
        elif self.least_area and not cropped:
            boxes = [random_box(width, height, self.least_area, rng) for _ in range(count)]
            images = zoomed(images, torch.tensor(boxes))
        if self.flip:
            mirrored = sent(torch.from_numpy(rng.random(count) < 0.5), images.device)
            images = torch.where(mirrored.view(-1, 1, 1, 1), images.flip(3), images)
        return images

    def finish(self, images: Tensor, scale: Scale, rng: Generator) -> Tensor:
        """From cropped and flipped bytes to a network's inputs."""
        count, _, height, width = images.shape
        if self.autoaugment:
            images = autoaugment(images, self.autoaugment, rng)
        images = laid_out(images).float()
        if self.jitter:
            factors = rng.uniform(1 - self.jitter, 1 + self.jitter, (3, count))
            images = jittered(images, sent(torch.from_numpy(factors).float(), images.device))
        images = normalise(images, scale)
        if self.cutout:  # After normalising, so that the hole has the mean colour.
            centres = np.stack([rng.integers(side, size=count) for side in (height, width)])
            images = cut_out(images, self.cutout, torch.from_numpy(centres))
        return laid_out(images)


def generator(indices: Sequence[Tensor]) -> Generator:
    """For one pass over batches. Workers that share a seed differ by their first rows."""
    first = indices[0].tolist() if len(indices) else []
    return np.random.default_rng([int(torch.randint(2**62, ())), *map(abs, first)])


def random_box(width: int, height: int, least_area: float, rng: Generator) -> Box:
    """Distributed as the box of torchvision's `RandomResizedCrop`."""
    for _ in range(ATTEMPTS):
        area = width * height * rng.uniform(least_area, 1)
        aspect = math.exp(rng.uniform(math.log(ASPECTS[0]), math.log(ASPECTS[1])))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = map(int, rng.integers([width - across + 1, height - down + 1]))
            return left, top, left + across, top + down
    across, down = min(width, round(height * ASPECTS[1])), min(height, round(width / ASPECTS[0]))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def shifted(images: Tensor, padding: int, corners: Tensor) -> Tensor:
    """Windows of the images' size, at these (tops, lefts) of the images padded with black."""
    count, _, height, width = images.shape
    windows = functional.pad(images, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
    tops, lefts = sent(corners, images.device)
    return windows[torch.arange(count, device=images.device), :, tops, lefts]


def zoomed(images: Tensor, boxes: Tensor) -> Tensor:
    """Each image's box, enlarged to the image's size."""
    _, _, height, width = images.shape
    shares = sent(boxes / torch.tensor([width, height] * 2, dtype=torch.float), images.device)
    starts, ends = shares[:, :2], shares[:, 2:]
    affine = torch.cat([torch.diag_embed(ends - starts), (starts + ends - 1)[:, :, None]], 2)
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    values = functional.grid_sample(images.float(), grid, "bilinear", "border", False)
    return values.round_().byte()


def jittered(images: Tensor, factors: Tensor) -> Tensor:
    """Scale brightness, contrast and saturation, in that order, by one row of `factors` each."""
    weights = sent(torch.tensor(LUMA if images.shape[1] == 3 else [1.0]), images.device).view(
        -1, 1, 1
    )
    brightness, contrast, saturation = factors.view(3, -1, 1, 1, 1)
    images = (images * brightness).clamp_(0, 255)
    mean = (images.mean((2, 3), keepdim=True) * weights).sum(1, keepdim=True)
    images = torch.lerp(mean, images, contrast).clamp_(0, 255)
    grey = (images * weights).sum(1, keepdim=True)
    return torch.lerp(grey, images, saturation).clamp_(0, 255)


def cut_out(images: Tensor, side: int, centres: Tensor) -> Tensor:
    """Zero a square at these (rows, columns). It may overhang (DeVries and Taylor, 2017)."""
    starts = sent(centres, images.device)[:, :, None] - side // 2
    rows, columns = (
        torch.arange(length, device=images.device) - start
        for length, start in zip(images.shape[2:], starts, strict=True)
    )
    inside = [(offsets >= 0) & (offsets < side) for offsets in (rows, columns)]
    return images.masked_fill_(inside[0][:, None, :, None] & inside[1][:, None, None, :], 0)
