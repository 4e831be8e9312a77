"""A directory tree that looks like the file system around a project, and can be reset.

Paths here are the real ones, with "" for `/`; the mirror has each at `root + path`. An entry is a
directory, a private copy of a file, or a link to the real entry.
"""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from raynas.isolation.watcher import Watcher

BYTECODE = "__pycache__"
MOST_NEIGHBOURS = 1000  # In a directory above the project. Others are linked when opened.
_TOOLS_FOLDERS = ".git", ".cache", "node_modules", BYTECODE
_TOOLS_FILES = "journal.jsonl", "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"

Signature = tuple[int, int, int, int]


@dataclass(frozen=True)
class Budget:
    """How much of the project is mirrored in full, and not by links."""

    entries: int
    size: int


class Mirror:
    """A tree under `root` in which the project's files can be read, and written without harm.

    It starts as links to the real entries. The `make_*` methods replace links with copies before
    a write, `changes` lists what a trial has changed, and `reset` undoes that.
    """

    def __init__(self, root: str, project: str) -> None:
        self.root, self.project = root, project
        self._directories: dict[str, set[str]] = {}  # With the names of their entries.
        self._copies: dict[str, tuple[Signature, Signature | None]] = {}  # And their originals'.
        self._touched: set[str] = set()
        self._watcher = Watcher()
        parts = project.split("/")
        for count in range(1, len(parts)):
            self._expand("/".join(parts[:count]), MOST_NEIGHBOURS)
            self._directories["/".join(parts[:count])].add(parts[count])
        self._expand(project)

    def close(self) -> None:
        self._watcher.close()

    def fill(self, budget: Budget) -> None:
        """Replace the links to the project's small folders and files, the smallest first.

        A folder is taken whole or not at all, as `find` and its like do not enter links.
        """
        top = _entries(self.project)
        files = [entry for entry in top if entry.is_file()]
        folders = [_whole(entry, budget.entries // 2) for entry in top if _is_users_folder(entry)]
        left = budget.entries
        for entries in sorted(folders, key=len):
            if (left := left - len(entries)) < 0:
                break
            for entry in entries:
                if entry.is_file():
                    files.append(entry)
                elif _is_users_folder(entry):
                    self.make_directory(entry.path)
        sizes = sorted((_size(entry), entry.path) for entry in files)
        left = min(budget.size, shutil.disk_usage(self.root).free // 50)
        for size, path in sizes[: 2 * budget.entries]:
            if (left := left - size) < 0:
                break
            if self._is_link(path):
                with contextlib.suppress(OSError):  # It cannot be read, and stays a link.
                    self._copy(path)

    def locate(self, path: str, writing: bool) -> str | None:
        """The real path that an absolute one inside the mirror stands for.

        For writing, the directories on the way are made the mirror's own. None if the path leads
        out of the mirror.
        """
        if not path.startswith(self.root + "/"):
            return None
        found = ""
        for name in path[len(self.root) :].split("/"):
            if name in ("", "."):
                continue
            if writing or name == "..":
                self.make_directory(found)
            if name == "..":
                found = found.rpartition("/")[0]
                continue
            names, found = self._directories.get(found), f"{found}/{name}"
            if names is None or name in names:
                continue
            if os.path.lexists(found) and self._has_real_parents(found):  # It has no link yet.
                with contextlib.suppress(FileExistsError, FileNotFoundError):
                    os.symlink(found, self.root + found)
                    names.add(name)
        return found

    def refresh(self, path: str) -> None:
        """Copy a file again if its original has changed, and the copy has not."""
        if path in self._copies:
            copy, original = self._copies[path]
            if signature(path) not in (original, None) and signature(self.root + path) == copy:
                self._copy(path)

    def make_directory(self, path: str, most: int | None = None) -> None:
        """Replace a link to a directory, of `most` entries at most, with a directory of links."""
        fits = most is None or len(_entries(path, most + 1)) <= most
        if self._is_link(path) and os.path.isdir(path) and fits:
            self._expand(path)

    def make_subdirectories(self, path: str) -> None:
        """Replace the links to subdirectories, which `os.walk` would not enter."""
        if path in self._directories:
            for entry in filter(_is_users_folder, _entries(path)):
                self.make_directory(entry.path)

    def make_file(self, path: str, empty: bool = False) -> None:
        """Replace a link to a file with a copy, or with an empty file if it is to be truncated."""
        if not self._is_link(path):
            return
        if not os.path.exists(path):
            os.unlink(self.root + path)
        elif not os.path.isfile(path):
            return
        elif empty:
            os.unlink(self.root + path)
            mode = stat.S_IMODE(os.stat(path).st_mode)
            os.close(os.open(self.root + path, os.O_CREAT | os.O_WRONLY, mode))
        else:
            self._copy(path)

    def make_tree(self, path: str) -> None:
        """Leave no link at or below the path, except for the user's own links to directories."""
        self.make_file(path)
        if not os.path.islink(path):
            self.make_directory(path)
        for name in list(self._directories.get(path, ())):
            self.make_tree(f"{path}/{name}")

    def changes(self) -> list[str]:
        """The entries that were added, changed or removed since the last reset."""
        touched = self._watcher.touched()
        self._touched |= {""} if touched is None else touched
        # Checking from the top follows no link that a trial has put in a directory's place.
        tops = [path for path in self._touched if self._touched.isdisjoint(_parents(path))]
        return [changed for path in tops for changed in self._differences(path)]

    def reset(self) -> None:
        for path in self.changes():
            remove(self.root + path)
            if self._is_known(path):
                self._put_back(path)
        if self._touched:
            for path in self._directories:  # One that was removed and made again has no watch.
                if path in self._touched or not self._touched.isdisjoint(_parents(path)):
                    self._watcher.add(self.root + path, path)
            self.settle()

    def settle(self) -> None:
        """Take the mirror to be unchanged, whatever has been touched."""
        self._watcher.touched()
        self._touched.clear()

    def _differences(self, path: str) -> Iterator[str]:
        mirrored = self.root + path
        if path in self._directories and is_directory(mirrored):
            if not os.access(mirrored, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(mirrored, 0o700)
            for name in self._directories[path].union(os.listdir(mirrored)):
                yield from self._differences(f"{path}/{name}")
        elif path in self._copies:
            if signature(mirrored) != self._copies[path][0]:
                yield path
        elif path in self._directories or (
            not is_link_to(mirrored, path) and (self._is_known(path) or os.path.lexists(mirrored))
        ):
            yield path

    def _is_known(self, path: str) -> bool:
        parent, _, name = path.rpartition("/")
        return name in self._directories.get(parent, ())

    def _is_link(self, path: str) -> bool:
        """Whether the mirror itself holds a link here, and the link leads to the real entry."""
        return is_link_to(self.root + path, path) and self._has_real_parents(path)

    def _has_real_parents(self, path: str) -> bool:
        """Whether no link is on the way to the entry."""
        directory = os.path.dirname(self.root + path)
        return os.path.realpath(directory) == directory

    def _expand(self, path: str, most: int | None = None) -> None:
        names = {entry.name for entry in _entries(path, most)}
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.root + path)
        os.mkdir(self.root + path)
        for name in names:
            os.symlink(f"{path}/{name}", f"{self.root}{path}/{name}")
        self._directories[path] = names
        self._watcher.add(self.root + path, path)

    def _copy(self, path: str) -> None:
        original, draft = signature(path), f"{self.root}.draft{os.getpid()}"
        try:
            shutil.copy2(path, draft)
            os.replace(draft, self.root + path)
        finally:
            remove(draft)
        copy = signature(self.root + path)
        assert copy is not None
        self._copies[path] = copy, original

    def _put_back(self, path: str) -> None:
        if path in self._directories:
            os.mkdir(self.root + path)
            for name in self._directories[path]:
                self._put_back(f"{path}/{name}")
            return
        if path in self._copies:
            with contextlib.suppress(OSError):  # The original has gone, or the disk is full.
                return self._copy(path)
            del self._copies[path]
        os.symlink(path, self.root + path)


def signature(path: str) -> Signature | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode


def is_directory(path: str) -> bool:
    return not os.path.islink(path) and os.path.isdir(path)


def is_link_to(path: str, target: str) -> bool:
    try:
        return os.readlink(path) == target
    except OSError:
        return False


def remove(path: str) -> None:
    """Remove a file, link or tree, if it is there. No link is followed."""
    if is_directory(path):
        os.chmod(path, 0o700)
        for name in os.listdir(path):
            remove(f"{path}/{name}")
        os.rmdir(path)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _entries(path: str, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path or "/") as entries:
            return list(itertools.islice(entries, most))
    except OSError:
        return []


def _whole(folder: os.DirEntry[str], most: int) -> list[os.DirEntry[str]]:
    """The folder and all entries below it, parents first. Nothing if over `most` are below it."""
    found = _entries(folder.path, most + 1)
    for entry in found:
        if len(found) > most:
            return []
        if _is_users_folder(entry):
            found += _entries(entry.path, most + 1 - len(found))
    return [folder, *found]


def _is_users_folder(entry: os.DirEntry[str]) -> bool:
    """Whether it is a directory, and no run directory, virtual environment or tool's cache."""
    if not entry.is_dir(follow_symlinks=False) or entry.name in _TOOLS_FOLDERS:
        return False
    return not any(os.path.exists(f"{entry.path}/{name}") for name in _TOOLS_FILES)


def _size(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_size
    except OSError:
        return 0


def _parents(path: str) -> Iterator[str]:
    while path:
        path = path.rpartition("/")[0]
        yield path
