"""Keeping the process's memory near the cache's budget.

glibc holds on to the blocks of evicted activations, and later ones of other sizes do not fit there.
"""

import ctypes
import mmap
import sys
from pathlib import Path

SLACK_BYTES = 100 << 20


class Heap:
    def __init__(self, budget: int) -> None:
        is_linux = sys.platform == "linux"
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if is_linux else None
        self._most = _resident() + budget + SLACK_BYTES if self._trim else 0

    def check(self) -> None:
        """Return free pages only when that is needed: touching them again takes time."""
        if self._trim and _resident() > self._most:
            self._trim(0)
            self._most = max(self._most, _resident() + SLACK_BYTES)


def _resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
