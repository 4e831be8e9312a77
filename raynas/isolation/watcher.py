"""Which entries of some directories were touched, from Linux's inotify."""

import ctypes
import os
import struct
import sys

# IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE and IN_DELETE.
_CHANGES = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
_OVERFLOW = 0x4000
_EVENT = struct.Struct("iIII")


class Watcher:
    """Spares a scan of the whole mirror after each step. Without inotify it knows nothing."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._file = -1
        if sys.platform == "linux":
            self._libc = ctypes.CDLL(None)
            self._file = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def add(self, directory: str, name: str) -> None:
        """Events will give the directory's entries as `name/entry`."""
        if self._file >= 0:
            watch = self._libc.inotify_add_watch(self._file, os.fsencode(directory), _CHANGES)
            self._names[watch] = name
            if watch < 0:  # The user's limit on watches is reached.
                self.close()

    def touched(self) -> set[str] | None:
        """The entries touched since the last call. None if that is not known."""
        if self._file < 0:
            return None
        found, complete = set(), True
        while events := self._read():
            start = 0
            while start < len(events):
                watch, mask, _, length = _EVENT.unpack_from(events, start)
                start += _EVENT.size + length
                if mask & _OVERFLOW:
                    complete = False
                elif entry := events[start - length : start].rstrip(b"\0"):
                    found.add(f"{self._names[watch]}/{os.fsdecode(entry)}")
        return found if complete else None

    def _read(self) -> bytes:
        try:
            return os.read(self._file, 2**16)
        except BlockingIOError:
            return b""

    def close(self) -> None:
        file, self._file = self._file, -1
        if file >= 0:
            os.close(file)
