"""Decoding image files with Pillow, as torchvision does. It defines what a file's pixels are."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from raynas.errors import InputError
from raynas.tracking.reads import unwatched
from trials.data.images.augmentation import Box, random_box
from trials.data.images.prefetch import ahead

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
CHUNK = 8  # Images for one thread at a time: a single small one costs less than handing it over.


@contextlib.contextmanager
def opened(path: str) -> Iterator["Image"]:
    """The file with only its header read. A fault in decoding it names it."""
    from PIL import Image

    limit = f"the limit of {MOST_PIXELS // 10**6} megapixels. Scale it down"
    try:
        # The folder has a digest of its own, so the run need not record each file.
        with unwatched(), Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise InputError(f"{path} is {image.width}x{image.height}, past {limit}")
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{path} is past {limit}") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{path} is not an image, or is damaged. Replace or remove it") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read ({cause}). Replace or remove it") from None


def read(path: str, size: int = 0) -> "Image":
    """Upright, in 8-bit RGB, with white behind what is transparent.

    A JPEG decodes faster at a fraction of its size. A large one keeps the detail for any crop that
    is resized to `size`; without `size`, the reading only shows that the file is whole.
    """
    from PIL import Image, ImageOps

    with opened(path) as image:
        side = max(4 * size, 1024) if size else 1
        image.draft(None, (side, side))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":  # `convert` would clip these to white, or round them to black.
            values = np.asarray(image, np.float32) * (255 if image.mode == "F" else 1 / 257)
            if not -0.5 <= values.min() <= values.max() < 255.5:
                raise ValueError("its pixels are neither 16-bit numbers nor fractions of 1")
            image = Image.fromarray(values.round().astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def shorter_side(size: int) -> int:
    """What an image is resized to before its centre is cropped: 256 for 224."""
    return round(size * 8 / 7)


def centre_box(width: int, height: int, size: int) -> Box:
    """What torchvision's `Resize` and `CenterCrop` keep. An image of the size is kept whole."""
    if width == height == size:
        return 0, 0, size, size
    spans = []
    for side in (width, height):
        resized = shorter_side(size) * side // min(width, height)
        start = round((resized - size) / 2)
        spans.append((start * side / resized, (start + size) * side / resized))
    (left, right), (top, bottom) = spans
    return left, top, right, bottom


def from_files(
    batches: Iterator[list[str]],
    counts: Sequence[int],
    size: int,
    area: float,
    threads: int,
    rng: Generator,
) -> Iterator[Tensor]:
    """Bytes of each batch: random crops of at least that share of the area, or else the centres."""
    from PIL.Image import Resampling

    seeds = rng.spawn(1)[0]

    def chunks() -> Iterator[tuple[list[str], Generator]]:
        for paths in batches:
            for start in range(0, len(paths), CHUNK):
                yield paths[start : start + CHUNK], seeds.spawn(1)[0]

    def decode(chunk: tuple[list[str], Generator]) -> list[np.ndarray]:
        images = []
        for path in chunk[0]:
            image = read(path, size)
            box = random_box(*image.size, area, chunk[1]) if area else centre_box(*image.size, size)
            images.append(np.asarray(image.resize((size, size), Resampling.BILINEAR, box)))
        return images

    depth = max(2 * max(counts, default=0) // CHUNK, 2 * threads)
    images = itertools.chain.from_iterable(ahead(decode, chunks(), threads, depth))
    for count in counts:
        pixels = np.array(list(itertools.islice(images, count)), np.uint8)
        yield torch.from_numpy(pixels).view(count, size, size, 3).permute(0, 3, 1, 2)
