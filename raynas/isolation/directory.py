"""The working directory of a process's trials, and keeping what each of them writes there."""

import contextlib
import glob
import logging
import os
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator

from raynas.isolation.copy_on_write import CopyOnWrite
from raynas.isolation.mirror import (
    BYTECODE,
    Budget,
    Mirror,
    Signature,
    is_directory,
    is_link_to,
    remove,
    signature,
)
from raynas.tracking.reads import mirrors, project_path, unwatched

AT_THE_START = Budget(entries=1000, size=2**27)
ABOVE = "_parent"  # In a trial's folder, it stands for `..`.
_PREFIX = "raynas-mirror-"
_CLOCK_TICK_NS = 50_000_000  # A file may change again within this time and keep its signature.


class WorkingDirectory:
    """A mirror of the current directory, in which one trial after another runs.

    `keep` copies what a trial has written to its folder in the run directory, `bring_back` does
    the reverse for a resumed trial, and `reset` readies the mirror for the next.
    """

    def __init__(self) -> None:
        import filelock

        remove_abandoned_mirrors()
        project = os.getcwd().rstrip("/")
        self.home = home = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
        with unwatched():
            lock = filelock.FileLock(f"{home}/lock", thread_local=False)
            lock.acquire()
            self._mirror = mirror = Mirror(f"{home}/root", project)
            self.close = weakref.finalize(self, _dispose, mirror, lock, os.getpid())
            mirror.fill(AT_THE_START)
            mirror.settle()
        mirrors.add(mirror.root)
        self.path = mirror.root + project
        self.copy_on_write = CopyOnWrite(mirror)
        # This trial's files, as they were last put in its folder.
        self._kept: dict[str, Signature | None] = {}

    def bring_back(self, folder: str) -> None:
        """Give a trial that goes on the files that it wrote before."""
        if not os.path.isdir(folder):
            return
        with unwatched():
            for kept in list(_tree(folder)):
                names = os.path.relpath(kept, folder).split("/")
                relative = "/".join(".." if name == ABOVE else name for name in names)
                path = self._mirror.locate(f"{self.path}/{relative}", writing=True)
                if path is not None and names[-1] not in (".", ABOVE):
                    self._mirror.make_directory(path)
                    _duplicate(kept, self._mirror.root + path)
                    self._kept[path] = None

    def keep(self, folder: str) -> None:
        """Bring the trial's folder up to date. It is called at each step, in case of a kill."""
        root = self._mirror.root
        with unwatched():
            written = [
                mirrored[len(root) :]
                for changed in self._mirror.changes()
                for mirrored in _tree(root + changed)
                if BYTECODE not in mirrored and not is_link_to(mirrored, mirrored[len(root) :])
            ]
            for path in sorted(self._kept.keys() - set(written), reverse=True):
                del self._kept[path]
                if not os.path.lexists(root + path):
                    with contextlib.suppress(OSError):
                        kept = self._place(path, folder)
                        if is_directory(kept):
                            os.rmdir(kept)
                        else:
                            os.unlink(kept)
            for path in written:
                now = signature(root + path)
                if now is None or now != self._kept.get(path):
                    self._kept[path] = None
                    with contextlib.suppress(FileNotFoundError):  # A thread has removed it.
                        _duplicate(root + path, self._place(path, folder))
                    if now is not None and time.time_ns() - now[2] > _CLOCK_TICK_NS:
                        self._kept[path] = now

    def kept_path(self, text: str, folder: str) -> str:
        """Where an absolute path that a trial reports will be once the mirror is reset."""
        if not text.startswith(self._mirror.root + "/"):
            return text
        path = os.path.normpath(project_path(text))
        kept = self._place(path, folder)
        return kept if os.path.lexists(kept) else path

    def reset(self, folder: str) -> None:
        if self._kept or os.path.isdir(folder):
            _close_log_files((self._mirror.root + "/", folder + "/"))
        self._kept.clear()
        self.copy_on_write.is_walking = False
        with unwatched():
            self._mirror.reset()

    def _place(self, path: str, folder: str) -> str:
        names = os.path.relpath(path or "/", self._mirror.project or "/").split("/")
        return os.path.normpath(os.path.join(folder, *(ABOVE if n == ".." else n for n in names)))


def remove_abandoned_mirrors() -> None:
    """Remove the mirrors of this user's processes that have ended without doing so."""
    import filelock

    with unwatched():
        for root in glob.glob(f"{glob.escape(tempfile.gettempdir())}/{_PREFIX}*/root"):
            home = os.path.dirname(root)
            with contextlib.suppress(OSError):  # Which includes a lock that is held.
                is_own = is_directory(home) and os.stat(home).st_uid == os.getuid()
                if is_own and os.path.realpath(root) not in mirrors:
                    with filelock.FileLock(f"{home}/lock", blocking=False):
                        remove(root)
                        remove(home)


def _dispose(mirror: Mirror, lock: "contextlib.AbstractContextManager[object]", pid: int) -> None:
    if os.getpid() != pid:  # A forked child is leaving.
        return
    mirrors.discard(mirror.root)
    mirror.close()
    with unwatched(), contextlib.suppress(OSError):
        remove(mirror.root)
        remove(os.path.dirname(mirror.root))
    lock.__exit__(None, None, None)
    for entry, finder in list(sys.path_importer_cache.items()):
        if str(getattr(finder, "path", "")).startswith(mirror.root):
            del sys.path_importer_cache[entry]


def _tree(path: str) -> Iterator[str]:
    """The path, if it exists, and all below it, parents first. No link is followed."""
    if os.path.lexists(path):
        yield path
    if is_directory(path):
        for name in os.listdir(path):
            yield from _tree(f"{path}/{name}")


def _duplicate(source: str, target: str) -> None:
    """Within one file system, a hard link saves the copy."""
    if is_directory(source):
        if not is_directory(target):
            remove(target)
            os.makedirs(target, exist_ok=True)
        return
    if not (os.path.islink(source) or os.path.isfile(source)):  # A pipe or a socket.
        return
    os.makedirs(os.path.dirname(target), exist_ok=True)
    draft = f"{target}.draft{os.getpid()}"
    try:
        if os.path.islink(source):
            os.symlink(os.readlink(source), draft)
        else:
            try:
                os.link(source, draft)
            except OSError:
                shutil.copy2(source, draft)
        if is_directory(target):
            remove(target)
        os.replace(draft, target)
    finally:
        remove(draft)


def _close_log_files(folders: tuple[str, ...]) -> None:
    """A handler that stayed on its logger would write later trials' lines to this one's file."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in list(getattr(logger, "handlers", ())):
            is_file = isinstance(handler, logging.FileHandler)
            if is_file and handler.baseFilename.startswith(folders):
                logger.removeHandler(handler)  # type: ignore[union-attr]
                handler.close()
