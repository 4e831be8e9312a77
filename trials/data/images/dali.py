"""Decoding, cropping and flipping with NVIDIA DALI, on the device that the batches are for.

raynas chooses each batch's rows, and a worker's share of them, so the pipelines use external
sources, not readers. They give bytes, which `Augmentation.finish` normalises for either loader.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from raynas.errors import InputError
from trials.data.images import pillow
from trials.data.images.augmentation import ASPECTS, ATTEMPTS, Augmentation
from trials.data.images.prefetch import ahead

Inputs = dict[str, Any]  # One batch for each of a pipeline's sources.

ORIENTATION = 0x0112  # The EXIF tag.
END_OF_JPEG = b"\xff\xd9"
# Markers that cannot be part of the pixels. A progressive file has tables between its scans.
MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
PROGRESSIVE_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff\xc4\xda]")


def library() -> Any:
    try:
        from nvidia import dali
    except ImportError as error:
        raise InputError(
            f"loader: DALI cannot be imported ({error}). It runs on Linux, after "
            "pip install '.[dali]'",
            argument="loader",
        ) from None
    return dali


def from_files(
    batches: Iterable[list[str]],
    most: int,
    size: int,
    augmentation: Augmentation,
    device: torch.device,
    rng: Generator,
) -> Iterator[Tensor]:
    """Cropped and flipped bytes of each batch of up to `most` files."""
    dali, area = library(), augmentation.least_area
    fn = dali.fn
    decoding = {
        "device": "mixed" if device.type == "cuda" else "cpu",
        "output_type": dali.types.RGB,
    }
    resizing = {"size": [size, size], "interp_type": dali.types.INTERP_TRIANGULAR}

    def graph() -> Any:
        files = fn.external_source(name="files")
        if area:
            images = fn.decoders.image_random_crop(files, **decoding, **_random_box(area))
            return _moved(fn.resize(images, **resizing), augmentation, size)
        box = {name: fn.external_source(name=name) for name in ("roi_start", "roi_end")}
        images = fn.resize(fn.decoders.image(files, **decoding), **resizing, **box)
        return _moved(images, augmentation, size)

    def read(paths: list[str]) -> tuple[list[str], Inputs]:
        files = [_encoded(path, size) for path in paths]
        inputs: Inputs = {"files": [np.frombuffer(content, np.uint8) for content, _ in files]}
        if files and not area:
            boxes = np.array([pillow.centre_box(*sides, size) for _, sides in files], np.float32)
            inputs |= {"roi_start": boxes[:, [1, 0]].copy(), "roi_end": boxes[:, [3, 2]].copy()}
        return paths, inputs

    run = _pipeline(graph, most, size, device, rng)

    def decode(batch: tuple[list[str], Inputs]) -> Tensor:
        try:
            return run(batch[1])
        except RuntimeError:  # DALI does not say which file it was, and the pipeline is unusable.
            alone = _pipeline(graph, 1, size, device, rng)
            for path in batch[0]:
                try:
                    alone(read([path])[1])
                except RuntimeError as error:
                    detail = str(error).rpartition("encountered:")[2].strip()
                    cause = detail.splitlines()[0].rstrip(" :")
                    raise InputError(
                        f"{path} cannot be read by DALI ({cause}). Replace or remove it"
                    ) from None
            raise

    return ahead(decode, ahead(read, batches, threads=2, depth=2), threads=1, depth=2)


def from_pixels(
    batches: Iterable[Tensor],
    most: int,
    augmentation: Augmentation,
    device: torch.device,
    rng: Generator,
) -> Iterator[Tensor]:
    """The same for CIFAR's images, which are decoded already."""
    fn, area, size = library().fn, augmentation.least_area, 32

    def graph() -> Any:
        images = fn.external_source(name="images", layout="HWC")
        images = images.gpu() if device.type == "cuda" else images
        if area:
            images = fn.random_resized_crop(images, size=[size, size], **_random_box(area))
        return _moved(images, augmentation, size)

    inputs = ({"images": images.permute(0, 2, 3, 1).contiguous().numpy()} for images in batches)
    return ahead(_pipeline(graph, most, size, device, rng), inputs, threads=1, depth=2)


def _random_box(area: float) -> dict[str, Any]:
    return {"random_area": [area, 1.0], "random_aspect_ratio": ASPECTS, "num_attempts": ATTEMPTS}


def _moved(images: Any, augmentation: Augmentation, size: int) -> Any:
    fn, padding = library().fn, augmentation.padding
    if padding:
        corner = fn.random.uniform(values=list(range(-padding, padding + 1)), shape=[2])
        images = fn.slice(
            images,
            start=fn.cast(corner, dtype=library().types.INT32),
            shape=[size, size],
            axis_names="HW",
            out_of_bounds_policy="pad",
        )
    return fn.flip(images, horizontal=fn.random.coin_flip()) if augmentation.flip else images


def _pipeline(
    graph: Callable[[], Any], most: int, size: int, device: torch.device, rng: Generator
) -> Callable[[Inputs], Tensor]:
    """It runs one batch at a time, so that a failure belongs to a known batch."""
    gpu = None
    if device.type == "cuda":
        gpu = torch.cuda.current_device() if device.index is None else device.index
    pipeline = library().Pipeline(
        batch_size=max(most, 1),
        num_threads=torch.get_num_threads(),
        device_id=gpu,
        seed=int(rng.integers(1, 2**31)),
        prefetch_queue_depth=1,
    )
    with pipeline:
        pipeline.set_outputs(graph())
    pipeline.build()

    def run(inputs: Inputs) -> Tensor:
        if not any(map(len, inputs.values())):  # A worker's share of a short batch.
            return torch.empty(0, 3, size, size, dtype=torch.uint8, device=device)
        (images,) = pipeline.run(**inputs)
        return torch.from_dlpack(images.as_tensor()).permute(0, 3, 1, 2).clone()

    return run


def _encoded(path: str, size: int) -> tuple[bytes, tuple[int, int]]:
    """A file for DALI, and its width and height.

    Only whole, ordinary JPEGs go as they are. DALI fails on GIFs, drops transparency, and returns
    half a damaged JPEG without an error. So Pillow decodes the rest, and both loaders agree.
    """
    with pillow.opened(path) as image:
        ordinary = image.format == "JPEG" and image.mode in ("RGB", "L")
        if ordinary and image.getexif().get(ORIENTATION, 1) == 1:
            content = Path(path).read_bytes()
            marker = PROGRESSIVE_MARKER if image.info.get("progressive") else MARKER
            first = marker.search(content, image.fp.tell())  # type: ignore[attr-defined]
            if first and first[0] == END_OF_JPEG:
                return content, image.size
    image, buffer = pillow.read(path, size), io.BytesIO()
    image.save(buffer, "BMP")
    return buffer.getvalue(), image.size
