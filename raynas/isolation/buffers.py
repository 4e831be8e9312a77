"""Backups of the memory of arrays and tensors. Large ones go to a file, to spare memory."""

import ctypes
import functools
import tempfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np

MOST_IN_MEMORY = 2**26  # Over all the buffers of one snapshot.
_BLOCK = 2**18

Restore = Callable[[], None]


class Backups:
    def __init__(self) -> None:
        self._in_memory = 0
        self._file: IO[bytes] | None = None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def of_array(self, array: np.ndarray) -> Restore:
        array = array.view(np.ndarray)
        if array.flags.c_contiguous or array.flags.f_contiguous:
            flat = array.ravel("K").view(np.uint8).data
            return self._of_memory(lambda: flat)
        return functools.partial(np.copyto, array, array.copy())

    def of_storage(self, storage: Any) -> Restore:
        """A tensor's version does not count writes through `.data` or numpy, so bytes decide."""
        size = storage.nbytes()
        if storage.device.type != "cpu":
            return functools.partial(storage.copy_, storage.cpu())

        def memory() -> memoryview:
            if storage.nbytes() < size:
                storage.resize_(size)
            # `share_memory_` moves the bytes, and `.numpy()` would forbid resizing them.
            return memoryview((ctypes.c_char * size).from_address(storage.data_ptr())).cast("B")

        return self._of_memory(memory)

    def _of_memory(self, memory: Callable[[], memoryview]) -> Restore:
        size = len(memory())
        if size > _BLOCK and self._in_memory + size > MOST_IN_MEMORY:
            try:
                return self._on_disk(memory)
            except OSError:  # The disk is full.
                pass
        self._in_memory += size
        saved = bytearray(memory())

        def restore() -> None:
            if saved != (now := memory()):
                now[:] = saved

        return restore

    def _on_disk(self, memory: Callable[[], memoryview]) -> Restore:
        file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        offset = file.seek(0, 2)
        try:
            file.write(memory())
            file.flush()
        except OSError:
            file.truncate(offset)
            raise

        def restore() -> None:
            now, block = memory(), bytearray(_BLOCK)
            file.seek(offset)
            for start in range(0, len(now), _BLOCK):
                part = now[start : start + _BLOCK]
                del block[len(part) :]
                file.readinto(block)  # type: ignore[attr-defined]
                if block != part:
                    part[:] = block

        return restore
