"""Freeing the memory of networks that are no longer used."""

import atexit
import ctypes
import functools
import gc
import sys

SLACK_BYTES = 256 << 20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # Of glibc's `mallopt`.
_resident_after = 0  # Bytes, after the last collection.


def collect_less_often() -> None:
    """For a process of raynas's own. Collections take a fifth of the time of importing torch.

    At the exit they would take another second, to free what the system is about to.
    """
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


@functools.cache
def keep_freed_blocks() -> None:
    """glibc would return each step's activations to the system, and fault their pages in again."""
    if sys.platform == "linux" and (configure := getattr(ctypes.CDLL(None), "mallopt", None)):
        configure(M_MMAP_THRESHOLD, 32 << 20)  # Its largest.
        configure(M_TRIM_THRESHOLD, SLACK_BYTES)


def collect_if_grown() -> None:
    """Call it before a large allocation.

    A traced module is part of a reference cycle, and Python's collector counts objects, not bytes.
    So gigabytes of dead networks can wait for it. glibc then holds on to their pages.
    """
    import psutil

    global _resident_after
    process = psutil.Process()
    if (resident := process.memory_info().rss) > _resident_after + SLACK_BYTES:
        gc.collect()
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
        resident = process.memory_info().rss
        _resident_after = resident
    _resident_after = min(_resident_after, resident)
