"""`Augmented`: a training split of images that are held in memory, as bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from raynas.tracking.fingerprint import digest
from trials.data.devices import sent
from trials.data.images import dali
from trials.data.images.augmentation import Augmentation, generator
from trials.data.split import Batch, Split, Tensors


@dataclass(eq=False)
class Augmented(Tensors):
    augmentation: Augmentation = field(default_factory=Augmentation)
    loader: str = "torchvision"

    def batches(self, indices: Sequence[Tensor], device: torch.device) -> Iterator[Batch]:
        assert self.scale is not None
        rng = generator(indices)
        chosen = (self.inputs[sent(batch, self.inputs.device)] for batch in indices)
        if self.loader == "dali":
            most = max(map(len, indices), default=1)
            moved = dali.from_pixels(chosen, most, self.augmentation, device, rng)
        else:
            moved = (self.augmentation.move(sent(images, device), rng) for images in chosen)
        for images, batch in zip(moved, indices, strict=True):
            labels = sent(self.labels[sent(batch, self.labels.device)], device)
            yield self.augmentation.finish(images, self.scale, rng), labels

    def plain(self) -> Split:
        return Tensors(self.inputs, self.labels, self.scale)

    def to(self, device: torch.device) -> Split:
        return self if self.loader == "dali" else super().to(device)  # DALI copies for itself.

    def settings(self) -> dict[str, str]:
        return {"augmentation": str(self.augmentation), "loader": self.loader}

    def digest(self) -> str:
        return digest([super().digest(), self.settings()])


def augmented(split: Tensors, augmentation: Augmentation, loader: str = "torchvision") -> Split:
    if not augmentation and loader == "torchvision":
        return split
    return Augmented(split.inputs, split.labels, split.scale, augmentation, loader)
