"""Replacing a mirror's links with copies, just before a trial would write through them.

Python announces its file operations as audit events. Native code does not, so `torch.save` is
wrapped, and a subprocess gets a mirror with more copies in it.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from raynas.isolation.mirror import BYTECODE, Budget, Mirror
from raynas.tracking.reads import unwatched

FOR_SUBPROCESSES = Budget(entries=20_000, size=2**30)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SAVE = "raynas.save"

active: "CopyOnWrite | None" = None  # Set while a trial's code runs.


class CopyOnWrite:
    """Handles audit events. Each public method takes the arguments of those in `_HANDLERS`."""

    def __init__(self, mirror: Mirror) -> None:
        _install()
        self._mirror, self._process = mirror, os.getpid()
        self._is_filled = False
        self.is_walking = False  # Whether this trial has begun a walk that does not enter links.

    def _located(self, path: Any, writing: bool, directory: int | None = None) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike) or (directory or -1) >= 0:
            return None
        text = os.fsdecode(path)
        if BYTECODE in text:
            return None
        try:
            text = text if os.path.isabs(text) else f"{os.getcwd()}/{text}"
        except FileNotFoundError:  # The trial has removed the directory that it is in.
            return None
        return self._mirror.locate(text, writing)

    def open(self, path: Any, _: Any, flags: int) -> None:
        if found := self._located(path, writing=bool(flags & _WRITING)):
            if os.getpid() == self._process:  # To the parent, a child's copy is a written file.
                self._mirror.refresh(found)
            if flags & _WRITING and not flags & os.O_EXCL:
                self._mirror.make_file(found, empty=bool(flags & os.O_TRUNC))

    def save(self, path: Any) -> None:
        self.open(path, None, os.O_WRONLY | os.O_TRUNC)

    def connect(self, database: Any) -> None:
        if isinstance(database, str) and database.startswith("file:"):
            database, _, options = database.removeprefix("file:").partition("?")
            if "mode=ro" in options:
                return
        self.open(database, None, os.O_RDWR)

    def change(self, path: Any, *_: Any) -> None:
        if found := self._located(path, writing=True):
            self._mirror.make_directory(found)
            self._mirror.make_file(found)

    def remove(self, path: Any, directory: int | None) -> None:
        self._located(path, True, directory)

    def enter(self, path: Any, directory: int | None = None) -> None:
        if found := self._located(path, True, directory):
            self._mirror.make_directory(found)

    def mkdir(self, path: Any, _: int, directory: int) -> None:
        """After `makedirs(exist_ok=True)`, it may be native code that writes there."""
        if found := self._located(path, True, directory):
            self._mirror.make_directory(found, FOR_SUBPROCESSES.entries)

    def rename(self, source: Any, target: Any, source_at: int, target_at: int) -> None:
        if found := self._located(source, True, source_at):
            self._mirror.make_tree(found)
        self.enter(target, target_at)

    def symlink(self, _: Any, target: Any, directory: int) -> None:
        self._located(target, True, directory)

    def walk(self, *_: Any) -> None:
        self.is_walking = True

    def glob(self, _: Any, pattern: Any) -> None:
        self.is_walking |= "**" in str(pattern)

    def scandir(self, path: Any) -> None:
        found = self._located(path or ".", writing=False)
        if found and self.is_walking:
            self._mirror.make_subdirectories(found)

    def popen(self, _: Any, arguments: Any, directory: Any, *__: Any) -> None:
        self.enter(directory)
        self.spawn()

    def spawn(self, *_: Any) -> None:
        if not self._is_filled and os.getpid() == self._process:
            self._is_filled = True
            self._mirror.fill(FOR_SUBPROCESSES)


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": CopyOnWrite.open,
    _SAVE: CopyOnWrite.save,
    "sqlite3.connect": CopyOnWrite.connect,
    "os.truncate": CopyOnWrite.change,
    "os.chmod": CopyOnWrite.change,
    "os.chown": CopyOnWrite.change,
    "os.utime": CopyOnWrite.change,
    "os.remove": CopyOnWrite.remove,
    "os.chdir": CopyOnWrite.enter,
    "os.rmdir": CopyOnWrite.enter,
    "shutil.rmtree": CopyOnWrite.enter,
    "os.mkdir": CopyOnWrite.mkdir,
    "os.rename": CopyOnWrite.rename,
    "os.link": CopyOnWrite.rename,
    "os.symlink": CopyOnWrite.symlink,
    "os.walk": CopyOnWrite.walk,
    "pathlib.Path.walk": CopyOnWrite.walk,
    "pathlib.Path.rglob": CopyOnWrite.walk,
    "pathlib.Path.glob": CopyOnWrite.glob,
    "os.scandir": CopyOnWrite.scandir,
    "subprocess.Popen": CopyOnWrite.popen,
    "os.system": CopyOnWrite.spawn,
    "os.posix_spawn": CopyOnWrite.spawn,
}
_lock = threading.RLock()
_is_handling = False  # The handlers' own file operations raise events too.


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    global _is_handling
    if (current := active) is not None and event in _HANDLERS:
        with _lock:
            if _is_handling:
                return
            try:
                _is_handling = True
                with unwatched():
                    _HANDLERS[event](current, *arguments)
            finally:
                _is_handling = False


def _after_fork() -> None:
    global _lock, _is_handling
    _lock, _is_handling = threading.RLock(), False


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)
    os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def announce_saves(torch: ModuleType) -> None:
    """Make `torch.save`, which opens its file in C++, raise an audit event first."""
    opener = torch.serialization._open_zipfile_writer

    def announced(file: Any) -> Any:
        sys.audit(_SAVE, file)
        return opener(file)

    torch.serialization._open_zipfile_writer = announced
