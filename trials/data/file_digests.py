"""A digest of each of many files. A large folder's are cached, by each file's status."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from raynas.errors import InputError
from raynas.system.progress import say
from raynas.tracking.fingerprint import digest

CACHED_FILES, CACHED_BYTES = 1000, 32 << 20  # A smaller folder is read at every start.
ANNOUNCED_BYTES = 1 << 30
TICK_NS, COARSE_TICK_NS = 20_000_000, 2_000_000_000  # Of file systems' clocks.


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "raynas").expanduser()


def status_of(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})") from None


def stamp(status: os.stat_result) -> tuple[int, int, int, int]:
    """Any write changes it: a program can set a file's mtime back, but not its ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino % 2**63


def digests_of(folder: str, paths: list[str]) -> Tensor:
    stamps = np.array([stamp(status_of(path)) for path in paths], np.int64)
    return file_digests(folder, stamps, paths.__getitem__)


def file_digests(folder: str, stamps: np.ndarray, path: Callable[[int], str]) -> Tensor:
    """64 bits of each file's content. `stamps` has a row for each file, and `path` names it."""
    is_cached = len(stamps) >= CACHED_FILES or stamps[:, 0].sum() >= CACHED_BYTES
    cache = cache_folder() / "digests" / f"{digest(os.path.realpath(folder))}.npy"
    known = _load(cache) if is_cached else np.zeros((0, 5), np.int64)
    if np.array_equal(known[:, :4], stamps):
        return torch.from_numpy(known[:, 4].copy())
    by_stamp = {tuple(row[:4]): row[4] for row in known.tolist()}
    found = [by_stamp.get(tuple(row)) for row in stamps.tolist()]
    unread = [row for row, value in enumerate(found) if value is None]
    if (size := stamps[unread, 0].sum()) >= ANNOUNCED_BYTES:
        say(f"Reading {size / 2**30:,.0f} GiB in {folder} once, to notice later changes")
    started = time.time_ns()
    for row in unread:
        found[row] = _read(path(row))
    table = np.column_stack([stamps, np.array(found, np.int64)])
    if is_cached:
        # A second write within one tick of the clock would leave the same stamp.
        ticks = np.where(stamps[:, 2] % 10**9, TICK_NS, COARSE_TICK_NS)
        _save(cache, table[stamps[:, 2] + ticks < started])
    return torch.from_numpy(table[:, 4].copy())


def _read(path: str) -> int:
    try:
        content = np.frombuffer(Path(path).read_bytes(), "u1")
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})") from None
    return int.from_bytes(bytes.fromhex(digest(content)), signed=True)


def _load(cache: Path) -> np.ndarray:
    with contextlib.suppress(OSError, ValueError, EOFError):
        table: np.ndarray = np.load(cache, allow_pickle=False)
        if table.dtype == np.int64 and table.shape[1:] == (5,):
            return table
    return np.zeros((0, 5), np.int64)


def _save(cache: Path, table: np.ndarray) -> None:
    """Searches may start side by side, so each has its own draft. Without a cache, all works."""
    with contextlib.suppress(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache.parent) as scratch:
            np.save(draft := Path(scratch, cache.name), table)
            draft.chmod(0o600)
            draft.replace(cache)
