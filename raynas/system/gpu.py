"""The state of this process's GPU. torch counts only once it is imported and has used the card."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from typing import Any

SHARE = "RAYNAS_GPU_SHARE"  # This variable holds a worker's share of its card.


def in_use() -> Any:
    """`torch.cuda`, if this process has used it. Else None."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def is_lost() -> bool:
    """After some errors, such as a device-side assert, every later call of the process fails."""
    try:
        if cuda := in_use():
            cuda.synchronize()
    except RuntimeError:
        return True
    return False


def release() -> None:
    """Give the memory of dead tensors back to the card, for other processes and libraries."""
    if cuda := in_use():
        gc.collect()
        cuda.empty_cache()


def quarter(device: Any) -> int:
    """In bytes: of this process's share of the card, or of what is free if that is less."""
    free, total = sys.modules["torch"].cuda.mem_get_info(device)
    return int(min(free, total * min(float(os.environ.get(SHARE, 1)), 1)) / 4)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Scores need full precision, or an exported file would get others. Training does not."""
    backends = sys.modules["torch"].backends
    owners = [x for x in (backends.cudnn, backends.cuda.matmul) if in_use() and x.allow_tf32]
    try:
        for owner in owners:
            owner.allow_tf32 = False
        yield
    finally:
        for owner in owners:
            owner.allow_tf32 = True
