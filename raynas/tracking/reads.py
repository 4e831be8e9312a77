"""Watching what a trial reads as it runs: files, folders, modules and environment variables.

Python reports most of that through its audit events. `inputs.py` keeps the record.
"""

import contextlib
import functools
import os
import re
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import IO, Any, Self

from raynas.system.shadowing import PACKAGES
from raynas.tracking.user_code import is_in_library, is_users_file

# By kind and name, as in ("file", "data/x.csv"): when that file was last modified. A "named"
# file may or may not have been read, and a "tree" is a folder in which any file may have been.
# "setup" stands for the config's calls into libraries.
Reads = dict[tuple[str, str], int | None]

CONFIG_MODULES = ("__main__", "__mp_main__", "__raynas_config__")  # `fingerprint.py` covers these.
_SYSTEM = (
    "/proc/",
    "/sys/",
    "/dev/",
    "/etc/",
    "/usr/lib",
    "/run/secrets/",
    "/var/run/",
    "/tmp/ray/",
)
_MACHINE = re.compile(r"(CUDA|OMP|MKL|RAY|SLURM)_\w+|HOME|PATH|PWD|TMPDIR")  # Of variables.
_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/.]+)")
_ENDING = re.compile(r"\.[A-Za-z]\w*\Z")
_TRACEBACKS = "tokenize", "linecache"  # They read source files, for a warning or a traceback.
# They list folders to copy them or to find packages, as torch does when it is imported.
_LISTING = "shutil", "importlib", "importlib_metadata", "pkgutil"
_PROGRAMS = {"subprocess.Popen": 1, "os.system": 0}  # Where the command is among the arguments.
_EVENTS = {"open", "os.listdir", "os.scandir", "sqlite3.connect", "os.rename", *_PROGRAMS}


class Watcher:
    """Watches the code inside `with`, any number of times.

    `take` gives each read once, or again if its file has changed. With `mentions`, files whose
    names come up in a fingerprint count too, as libraries written in C, such as pyarrow and
    OpenCV, open files without an audit event.
    """

    def __init__(self, mentions: bool = False) -> None:
        self.mentions, self._pid, self._cwd = mentions, os.getpid(), os.getcwd()
        self._started = 0
        self._found: Reads = {}
        self._known: Reads = {}
        self._modules: set[str] = set()
        self.forked: IO[bytes] | None = None  # Where forked processes list what they open.
        self._outer: Watcher | None = None

    def __enter__(self) -> Self:
        global _active
        _install()
        self._started = time.time_ns()
        self.add_modules()
        self._outer, _active = _active, self
        return self

    def __exit__(self, *_: object) -> None:
        global _active
        _active = self._outer

    def take(self) -> Reads:
        self.add_modules()
        if self.forked and os.fstat(self.forked.fileno()).st_size:
            self.forked.seek(0)
            paths = self.forked.read().split(b"\0")[:-1]
            self.forked.truncate(0)
            for path in dict.fromkeys(paths):
                self.add_path("file", path)
        found, self._found = self._found, {}
        return found

    def add(self, kind: str, name: str, modified: int | None = None) -> None:
        if self._known.get((kind, name), -1) != modified:
            self._known[kind, name] = self._found[kind, name] = modified

    def add_path(self, kind: str, given: Any) -> None:
        if not isinstance(given, str | bytes | os.PathLike):
            return
        path = os.fsdecode(given)
        if os.getpid() != self._pid:
            if self.forked and kind == "file":
                os.write(self.forked.fileno(), os.fsencode(os.path.abspath(path)) + b"\0")
            return
        absolute = os.path.abspath(path)
        name = project_path(absolute)
        if self._is_of_the_system(name) or (kind == "written" and name != absolute):
            return
        if not os.path.isabs(path) or name != absolute:
            name = os.path.relpath(name, self._cwd)
        if kind != "file":
            self.add(kind, name)
            return
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            self.add(kind, name)  # The trial may do without it, and differently once it is there.
            return
        is_output = self._started <= status.st_mtime_ns <= time.time_ns()
        if stat.S_ISREG(status.st_mode) and not is_output:
            self.add(kind, name, status.st_mtime_ns)

    def _is_of_the_system(self, path: str) -> bool:
        if is_in_library(path):
            return True
        if path.startswith(self._cwd + os.sep):
            return False
        # Hidden folders in the home folder hold credentials and settings, but a cache holds data.
        home = os.path.expanduser("~")
        is_setting = path.startswith(f"{home}/.") and not path.startswith(f"{home}/.cache/")
        return is_setting or path.startswith(_SYSTEM)

    def add_modules(self) -> None:
        if len(sys.modules) == len(self._modules):
            return
        loaded = dict(sys.modules)
        for name in loaded.keys() - self._modules:
            file = getattr(loaded[name], "__dict__", {}).get("__file__")
            if not isinstance(file, str):
                continue
            if name in CONFIG_MODULES:
                self.add("setup", "")
            elif installed := _INSTALLED.search(file):
                self.add("package", installed[1])
            elif name == "raynas":
                self.add("package", name)
            elif is_users_file(file):
                with contextlib.suppress(OSError):
                    modified = os.stat(file).st_mtime_ns
                    self.add("module", project_path(os.path.abspath(file)), modified)
        self._modules = set(loaded)


_active: Watcher | None = None
mirrors: set[str] = set()  # The roots of the working directories that `isolation` has made.
_thread = threading.local()


def project_path(path: str) -> str:
    """The real path that an absolute one inside a mirror stands for. Others stay as they are."""
    for root in tuple(mirrors):
        if path.startswith(root + "/"):
            return path[len(root) :]
    return path


def note_modules() -> None:
    """Count the modules that are loaded now, as some are about to be unloaded."""
    if _active:
        _active.add_modules()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """What this thread reads inside is no input of a trial."""
    before, _thread.unwatched = getattr(_thread, "unwatched", False), True
    try:
        yield
    finally:
        _thread.unwatched = before


def mention(text: str) -> None:
    """A text that the user's code holds, which may be the name of a file."""
    if _active and _active.mentions and len(text) < 1024 and _ENDING.search(text[-12:]):
        _active.add("named", text)


def note_program(words: list[str]) -> None:
    """Count what a program may read, which raynas itself starts."""
    if _active:
        with unwatched():
            _add_program(_active, words)


def repeat(earlier: Reads) -> None:
    """Count these as read again, because something made from them is being used."""
    if _active:
        for (kind, name), modified in earlier.items():
            _active.add(kind, name, modified)


@functools.cache  # An audit hook cannot be removed.
def _install() -> None:
    sys.addaudithook(_on_event)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork)
    os.environ.__class__ = _WatchedEnvironment


def _before_fork() -> None:
    """A DataLoader reads its files in forked processes."""
    if _active and _active.forked is None:
        with unwatched():
            _active.forked = tempfile.TemporaryFile("ab+", buffering=0)  # noqa: SIM115


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not (watch := _active) or getattr(_thread, "unwatched", False):
        return
    caller = sys._getframe(1)
    if caller.f_code.co_filename.startswith("<frozen importlib") or _is_our_call(caller):
        return
    with unwatched(), contextlib.suppress(OSError):  # The trial may have removed its directory.
        if event == "open":
            path, _, flags = arguments
            makes = flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            if makes or _package(caller) not in _TRACEBACKS:
                watch.add_path("written" if makes else "file", path)
        elif event == "os.rename":
            watch.add_path("written", arguments[1])
        elif event == "sqlite3.connect":
            watch.add_path("named", arguments[0])
        elif event not in _PROGRAMS:
            if _package(caller) not in _LISTING:
                watch.add_path("folder", "." if arguments[0] is None else arguments[0])
        elif _is_users_call(caller):
            _add_program(watch, arguments[_PROGRAMS[event]])


def _add_program(watch: Watcher, command: Any) -> None:
    """What another program reads cannot be seen, so its arguments and the project count."""
    parts = command if isinstance(command, list | tuple) else [command]
    for part in map(os.fsdecode, parts):
        for word in (part, *part.replace("=", " ").split()):
            if os.path.isfile(word := word.strip("'\"")):
                watch.add_path("named", word)
            if word.endswith((".py", ".sh")) and os.path.dirname(word):
                watch.add_path("tree", os.path.dirname(word))
    watch.add("tree", ".")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_our_call(frame: FrameType) -> bool:
    """What raynas itself reads, such as a run beside this one, is no input of the trial."""
    while frame.f_back and _package(frame) in sys.stdlib_module_names:
        frame = frame.f_back
    return _package(frame) in PACKAGES and not is_users_file(frame.f_code.co_filename)


def _is_users_call(frame: FrameType | None) -> bool:
    """Whether the user's code made this call, directly or through the standard library."""
    while frame and _package(frame) in ("os", "posixpath", "subprocess", "collections", "asyncio"):
        frame = frame.f_back
    return frame is not None and is_users_file(frame.f_code.co_filename)


class _WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
    """A copy of the environment reads every variable in order, and says nothing of their use."""

    _being_copied: Iterator[str] = iter(())

    def __iter__(self) -> Iterator[str]:
        self._being_copied = super().__iter__()
        return super().__iter__()

    def __getitem__(self, name: str) -> str:
        if name != next(self._being_copied, None):
            self._being_copied = iter(())
            is_own = isinstance(name, str) and not _MACHINE.fullmatch(name)
            if _active and is_own and _is_users_call(sys._getframe(1)):
                _active.add("variable", name)
        return super().__getitem__(name)
