"""Replacing a mirror's links with copies, just before a trial would write through them.

Python announces its file operations as audit events. Native code does not, so `torch.save` is
wrapped, and a subprocess gets a mirror with more copies in it.
"""

import functools
import os
import sys
import threading
from types import ModuleType
from typing import Any

from raynas.isolation.mirror import BYTECODE, Budget, Mirror
from raynas.tracking.reads import unwatched

FOR_SUBPROCESSES = Budget(entries=20_000, size=2**30)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_EVENT_PREFIXES = "open", "os.", "shutil.", "pathlib.", "subprocess.", "sqlite3.", "raynas."

active: "CopyOnWrite | None" = None  # Set while a trial's code runs.


class CopyOnWrite:
    """Gets a mirror ready for the file operation that an audit event announces."""

    def __init__(self, mirror: Mirror) -> None:
        _install()
        self._mirror, self._process = mirror, os.getpid()
        self._is_filled = False
        self.is_walking = False  # Whether this trial has begun a walk that does not enter links.

    def handle(self, *event: Any) -> None:
        """`event` is its name, followed by its arguments."""
        match event:
            case "open", path, _, flags:
                self._open(path, flags)
            case "raynas.save", path:
                self._open(path, os.O_WRONLY | os.O_TRUNC)
            case "sqlite3.connect", database:
                self._connect(database)
            case "os.truncate" | "os.chmod" | "os.chown" | "os.utime", path, *_:
                if found := self._located(path, writing=True):
                    self._mirror.make_directory(found)
                    self._mirror.make_file(found)
            case ("os.remove", path, directory) | ("os.symlink", _, path, directory):
                self._located(path, True, directory)
            case "os.chdir" | "os.rmdir" | "shutil.rmtree", *where:
                self._enter(*where)
            case "os.mkdir", path, _, directory:
                # After `makedirs(exist_ok=True)`, it may be native code that writes there.
                if found := self._located(path, True, directory):
                    self._mirror.make_directory(found, FOR_SUBPROCESSES.entries)
            case "os.rename" | "os.link", source, target, source_at, target_at:
                if found := self._located(source, True, source_at):
                    self._mirror.make_tree(found)
                self._enter(target, target_at)
            case "os.walk" | "pathlib.Path.walk" | "pathlib.Path.rglob", *_:
                self.is_walking = True
            case "pathlib.Path.glob", _, pattern:
                self.is_walking |= "**" in str(pattern)
            case "os.scandir", path:
                found = self._located(path or ".", writing=False)
                if found and self.is_walking:
                    self._mirror.make_subdirectories(found)
            case "subprocess.Popen", _, _, directory, *_:
                self._enter(directory)
                self._fill()
            case "os.system" | "os.posix_spawn", *_:
                self._fill()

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

    def _open(self, path: Any, flags: int) -> None:
        if found := self._located(path, writing=bool(flags & _WRITING)):
            if os.getpid() == self._process:  # To the parent, a child's copy is a written file.
                self._mirror.refresh(found)
            if flags & _WRITING and not flags & os.O_EXCL:
                self._mirror.make_file(found, empty=bool(flags & os.O_TRUNC))

    def _connect(self, database: Any) -> None:
        if isinstance(database, str) and database.startswith("file:"):
            database, _, options = database.removeprefix("file:").partition("?")
            if "mode=ro" in options:
                return
        self._open(database, os.O_RDWR)

    def _enter(self, path: Any, directory: int | None = None) -> None:
        if found := self._located(path, True, directory):
            self._mirror.make_directory(found)

    def _fill(self) -> None:
        if not self._is_filled and os.getpid() == self._process:
            self._is_filled = True
            self._mirror.fill(FOR_SUBPROCESSES)


_lock = threading.RLock()
_is_handling = False  # The handlers' own file operations raise events too.


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    global _is_handling
    if (current := active) is not None and event.startswith(_EVENT_PREFIXES):
        with _lock:
            if _is_handling:
                return
            try:
                _is_handling = True
                with unwatched():
                    current.handle(event, *arguments)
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
        sys.audit("raynas.save", file)
        return opener(file)

    torch.serialization._open_zipfile_writer = announced
