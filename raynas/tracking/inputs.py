"""The record of what scores were made from, beyond the config's values.

That is the files, folders, modules, packages and environment variables that `reads.py` has seen.
"""

import functools
import hashlib
import json
import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from raynas.system.files import replacing
from raynas.tracking import packages, source
from raynas.tracking.reads import Reads, unwatched
from raynas.tracking.user_code import is_users_file

MOST_HASHED_BYTES = 1 << 30  # Past that, a file counts as changed once it is touched or copied.
MOST_IN_TREE = 10_000
_PROJECT = "{project}/"  # Before a path that starts at the config's folder.
_NOT_PATHS = ("package", "variable", "setup")
_FILES = ("file", "named", "written")


class _Entry(NamedTuple):
    kind: str
    name: str
    state: str = ""  # A digest or a version.
    status: str = ""  # The file's size and times. While they stay the same, it is not read again.

    @property
    def label(self) -> str:
        name = self.name.removeprefix(_PROJECT)
        described = {
            "package": f"the installed package {name}",
            "variable": f"the environment variable {name}",
            "setup": "the settings that the config gives to libraries",
            "folder": f"the files in {os.path.join(name or '.', '')}",
        }
        return described.get(self.kind, name)


def _key(kind: str, name: str) -> tuple[str, str]:
    return "file" if kind in _FILES else kind, name


class Inputs:
    """A file of JSON lines, `[kind, name, state, status]`. The last line for a name holds."""

    def __init__(self, path: Path, run: Path, config: Path | None) -> None:
        self.path, self._run, self._config = path, os.path.join(run, ""), str(config or "")
        self._project = os.path.join(config.parent if config else Path.cwd(), "")
        self._cwd, self._started = os.getcwd(), time.time_ns()
        self._budget, self._torn = MOST_HASHED_BYTES, b""
        try:
            with unwatched():
                *lines, self._torn = path.read_bytes().split(b"\n")
            entries = [_Entry(*x) for x in json.loads(b"[%b]" % b",".join(filter(None, lines)))]
        except FileNotFoundError:
            entries = []
        except (ValueError, TypeError, RecursionError):
            entries = [_Entry("file", str(path))]  # A damaged record counts as a change.
        self._entries = {_key(entry.kind, entry.name): entry for entry in entries}

    def changed(self) -> list[str]:
        """Those that differ from the record, named for a message."""
        with unwatched():
            return list(dict.fromkeys(x.label for x in self._entries.values() if self._differs(x)))

    def _differs(self, entry: _Entry) -> bool:
        if entry.kind == "written":
            return False
        if entry.kind in ("file", "named", "module"):
            status = _status(self._located(entry.name))
            if status and (status == entry.status or not entry.state):
                return status != entry.status
            if not status and entry.kind == "named":  # A trial that needs it will fail.
                return False
        return self._now(entry.kind, entry.name).state != entry.state

    def add(self, reads: Reads) -> list[str]:
        """Record new reads. Returns the labels of known ones that have been read in a new state."""
        new, changed = [], []
        with unwatched():
            for (kind, name), modified in self._expanded(reads):
                if kind not in _NOT_PATHS:
                    name = self._stored(kind, name)
                known = self._entries.get(_key(kind, name))
                if known is None or (kind == "written" != known.kind):
                    entry = self._first(kind, name, modified)
                elif kind in ("file", "module") and known.kind != "written":
                    if f" {modified} " not in known.status and self._differs(known):
                        changed.append(known.label)
                    entry = known._replace(kind=kind)
                else:
                    continue
                if entry and entry != known:
                    self._entries[_key(kind, name)] = entry
                    new.append(entry)
            if new:
                self.path.parent.mkdir(exist_ok=True)
                with self.path.open("ab") as file:
                    if self._torn:  # A kill or a full disk has left part of a last line.
                        file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
                        self._torn = b""
                    file.write(_lines(new))
        return changed

    def as_reads(self) -> Reads:
        def name(entry: _Entry) -> str:
            return self._located(entry.name) if entry.name.startswith(_PROJECT) else entry.name

        return {
            (entry.kind, name(entry)): _modified(self._located(entry.name)) or None
            for entry in self._entries.values()
            if entry.kind not in ("package", "setup")
        }

    def accept(self) -> None:
        """Record everything as it is now."""
        with unwatched():
            for key, entry in self._entries.items():
                if self._differs(entry):
                    self._entries[key] = self._within_budget(entry.kind, entry.name)
            self.path.parent.mkdir(exist_ok=True)
            with replacing(self.path) as draft:
                draft.write_bytes(_lines(self._entries.values()))

    def clear(self) -> None:
        self._entries = {}
        self.path.unlink(missing_ok=True)

    def _first(self, kind: str, name: str, modified: int | None) -> _Entry | None:
        if kind in _NOT_PATHS:
            return self._now(kind, name)
        path = self._located(name)
        if path.startswith(self._run) or (kind == "named" and path in (self._config, _script())):
            return None
        if kind == "written":
            return _Entry(kind, name)
        if kind == "named" and not (os.path.isfile(path) and os.path.getsize(path)):
            return None
        now = _modified(path)
        if not now and (modified or kind == "folder"):
            return None  # It was temporary, or lies on another node.
        if modified and self._started < now != modified:
            return _Entry(kind, name)  # It was edited after it was read, so its state is unknown.
        return self._within_budget(kind, name)

    def _within_budget(self, kind: str, name: str) -> _Entry:
        if kind in _FILES and (status := _status(self._located(name))):
            size = int(status.partition(" ")[0])
            if size > self._budget:
                return _Entry(kind, name, "", status)
            self._budget -= size
        return self._now(kind, name)

    def _now(self, kind: str, name: str) -> _Entry:
        if kind == "package":
            return _Entry(kind, name, packages.state(name))
        if kind == "variable":
            return _Entry(kind, name, _hashed(repr(os.environ.get(name)).encode()))
        if kind == "setup":
            main = self._config or _script()
            text = Path(main).read_bytes() if os.path.isfile(main) and is_users_file(main) else b""
            return _Entry(kind, name, _hashed(source.of_config(text)))
        path = self._located(name)
        if kind == "folder":
            return _Entry(kind, name, _hashed(ascii([x.name for x in self._listed(path)]).encode()))
        try:
            with open(path, "rb") as file:
                status = _status(path)
                if kind == "module":
                    return _Entry(kind, name, _hashed(source.of_module(file.read())), status)
                content = hashlib.file_digest(file, "sha256")
                return _Entry(kind, name, content.hexdigest()[:16], status)
        except (OSError, ValueError):
            return _Entry(kind, name, "missing")

    def _expanded(self, reads: Reads) -> Iterator[tuple[tuple[str, str], int | None]]:
        """A folder that was listed stands for its files too, and a tree for those at any depth."""
        for (kind, name), modified in sorted(reads.items(), key=lambda x: x[0][0] != "written"):
            if kind == "written" and name.startswith(self._cwd + os.sep):
                yield (kind, os.path.relpath(name, self._cwd)), None  # It may be read by this name.
            if kind not in ("folder", "tree"):
                yield (kind, name), modified
                continue
            if os.path.isabs(name) and _modified(name) > self._started:
                continue  # Trials write there.
            if kind == "folder":
                yield (kind, name), None
            waiting, count = deque([name]), 0
            while waiting and count < MOST_IN_TREE:
                folder = waiting.popleft()
                for entry in self._listed(self._located(folder)):
                    count += 1
                    path = os.path.normpath(os.path.join(folder, entry.name))
                    if entry.is_file():
                        yield ("named", path), None
                    elif kind == "tree":
                        waiting.append(path)

    def _listed(self, folder: str) -> list[os.DirEntry[str]]:
        """Without what is no input: hidden files, logs, the config, runs and environments."""
        try:
            with os.scandir(folder) as entries:
                listed = sorted(entries, key=lambda entry: entry.name)
        except OSError:
            return []
        return [
            entry
            for entry in listed
            if not entry.name.startswith((".", "__pycache__"))
            and not (entry.name.endswith((".log", ".out")) and folder == self._cwd)
            and entry.path not in (self._config, _script())
            and not (entry.is_dir() and self._is_foreign(entry.path))
        ]

    def _is_foreign(self, folder: str) -> bool:
        marks = ("run.json", "pyvenv.cfg", "conda-meta")
        holds_this_run = self._run.startswith(os.path.join(folder, ""))
        return holds_this_run or any(os.path.exists(f"{folder}/{mark}") for mark in marks)

    def _stored(self, kind: str, name: str) -> str:
        """Files in the project, and modules beside it, are still found when it has moved."""
        if name.startswith(self._project):
            return _PROJECT + name.removeprefix(self._project)
        if kind == "module" and name.startswith(f"{Path(self._project).parent}/"):
            return _PROJECT + os.path.relpath(name, self._project)
        return name

    def _located(self, name: str) -> str:
        if name.startswith(_PROJECT):
            return os.path.normpath(self._project + name.removeprefix(_PROJECT))
        return name if name.startswith(os.sep) else os.path.normpath(f"{self._cwd}/{name}")


def _lines(entries: Iterable[_Entry]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


@functools.cache
def _script() -> str:
    return os.path.abspath(getattr(sys.modules["__main__"], "__file__", ""))


def _status(path: str) -> str:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _modified(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except (OSError, ValueError):
        return 0


def _hashed(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
