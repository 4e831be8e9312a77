"""`ImageFiles`: a split of images that are decoded whenever they are read."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from raynas.tracking.fingerprint import digest
from trials.data.devices import sent
from trials.data.file_digests import digests_of
from trials.data.images import dali, pillow
from trials.data.images.augmentation import Augmentation, generator
from trials.data.split import CPU, Batch, Scale, Split, Tensors, formula

# Decoded images stay in memory up to RESIDENT_BYTES. As few as a batch-norm calibration takes may
# use FEW_IMAGES_BYTES. So a larger folder does not take more memory.
RESIDENT_BYTES = 64 << 20
FEW_IMAGES, FEW_IMAGES_BYTES = 2048, 512 << 20
PROBED_FILES, PROBED_BYTES = 2000, 32 << 20
THUMBNAIL_BYTES = 4096


@dataclass(eq=False)
class ImageFiles(Split):
    """Labelled files. Names share one string: a million `Path`s would take 400 MB a worker."""

    root: str
    names: bytes
    table: Tensor  # For each file: where its name starts and ends, its bytes, label and digest.
    size: int
    scale: Scale
    loader: str
    augmentation: Augmentation = field(default_factory=Augmentation)
    is_of_files = True

    def __len__(self) -> int:
        return len(self.table)

    def rows(self, indices: Tensor) -> "ImageFiles":
        return replace(self, table=self.table[indices.cpu()])

    def paths(self) -> list[str]:
        names = (self.names[start:end] for start, end in self.table[:, :2].tolist())
        return [os.path.join(self.root, os.fsdecode(name)) for name in names]

    def file_sizes(self) -> Tensor:
        return self.table[:, 2]

    def targets(self) -> Tensor:
        return self.table[:, 3]

    def input_keys(self) -> Tensor:
        return self.table[:, 4].contiguous()

    def reread(self) -> Split:
        digests = digests_of(self.root, self.paths())
        return replace(self, table=torch.column_stack([self.table[:, :4], digests]))

    def batches(self, indices: Sequence[Tensor], device: torch.device) -> Iterator[Batch]:
        rng = generator(indices) if self.augmentation else np.random.default_rng(0)
        for images, batch in zip(self._pixels(indices, device, rng), indices, strict=True):
            labels = sent(self.targets()[batch.cpu()], device)
            yield self.augmentation.finish(images, self.scale, rng), labels

    def _pixels(
        self, indices: Sequence[Tensor], device: torch.device, rng: Generator
    ) -> Iterator[Tensor]:
        paths = (self.rows(batch).paths() for batch in indices)
        counts, augmentation = list(map(len, indices)), self.augmentation
        if self.loader == "dali":
            most = max(counts, default=1)
            return dali.from_files(paths, most, self.size, augmentation, device, rng)
        # Python does most of the work on a thumbnail, so more threads would only contend.
        small = self.size <= 64 and self.file_sizes().sum() < THUMBNAIL_BYTES * len(self)
        threads = 1 if small else torch.get_num_threads()
        decoded = pillow.from_files(paths, counts, self.size, augmentation.least_area, threads, rng)
        return (augmentation.move(sent(images, device), rng, cropped=True) for images in decoded)

    def plain(self) -> "ImageFiles":
        return replace(self, augmentation=Augmentation())

    def fits(self) -> bool:
        room = FEW_IMAGES_BYTES if len(self) <= FEW_IMAGES else RESIDENT_BYTES
        return len(self) * 3 * self.size**2 <= room

    def decoded(self) -> Tensors:
        """In memory, unaugmented."""
        pixels = torch.empty(len(self), 3, self.size, self.size, dtype=torch.uint8)
        indices = torch.arange(len(self)).split(64)
        decoded = self.plain()._pixels(indices, CPU, np.random.default_rng(0))
        for images, batch in zip(decoded, indices, strict=True):
            pixels[batch] = images
        return Tensors(pixels, self.targets().clone(), self.scale)

    def fixed(self) -> Split:
        return self.decoded() if self.fits() else self.plain()

    def check(self) -> None:
        """Name a damaged file now, not hours into a run. In a small folder, this finds any."""
        step = max(len(self) / PROBED_FILES, int(self.file_sizes().sum()) / PROBED_BYTES)
        for path in self.rows(torch.arange(0, len(self), math.ceil(step))).paths():
            pillow.read(path)

    def settings(self) -> dict[str, str]:
        return {"augmentation": str(self.augmentation), "loader": self.loader}

    def digest(self) -> str:
        contents = [f"{key % 2**64:016x}" for key in self.input_keys().tolist()]
        files = [self.file_sizes(), self.targets(), contents]
        return digest([files, self.size, self.scale, self.settings()])

    def preprocessing(self) -> dict[str, Any]:
        sizes = {"shorter_side": pillow.shorter_side(self.size), "centre_crop": self.size}
        return {"mean": self.scale[0], "std": self.scale[1], **sizes}

    def preparation(self) -> str:
        return (
            f"{formula(self.scale)}. An image of another size has its shorter side resized to "
            f"{pillow.shorter_side(self.size)} and its centre cropped"
        )
