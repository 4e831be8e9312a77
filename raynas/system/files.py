"""Atomic file writes, through a temporary file (a draft), that never widen permissions."""

import contextlib
import csv
import io
import json
import os
import platform
import re
import secrets
import stat
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

ABANDONED_SECONDS = 24 * 3600  # For a draft whose process cannot be looked up.
_DRAFT = re.compile(r"\.raynas-draft-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{8}(\..*)?")


@contextlib.contextmanager
def replacing(path: Path, *, like: Path | None = None) -> Iterator[Path]:
    """Give an empty draft to write, which takes the place of `path` only if all goes well.

    A file that is replaced keeps its mode. With `like`, neither the draft nor the file is more open
    to other users than that one. Drafts that dead processes left in the folder are deleted.
    """
    with _draft_name(path) as draft:
        draft.touch(_first_mode(path, like), exist_ok=False)
        yield draft
        _set_access(draft, path, like)
        draft.replace(path)


def write_bytes(path: Path, content: bytes, *, like: Path | None = None) -> None:
    """As `replacing`, but a kill leaves no draft: on Linux it has no name until it is whole."""
    with _draft_name(path) as draft:
        mode = _first_mode(path, like)
        descriptor = _open_unnamed(path.parent, mode)
        is_unnamed = descriptor is not None
        if not is_unnamed:
            draft.touch(mode, exist_ok=False)
        with open(draft if descriptor is None else descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            written = Path(f"/proc/self/fd/{descriptor}") if is_unnamed else draft
            _set_access(written, path, like)
            if is_unnamed:  # Given a descriptor, Python calls `linkat`, which follows /proc's link.
                os.link(written, draft, src_dir_fd=descriptor)
        draft.replace(path)


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], *, like: Path | None = None) -> None:
    columns = list({key: None for row in rows for key in row})
    columns.sort(key=lambda key: (key == "error", key == "status"))
    writer = csv.writer(text := io.StringIO(newline=""))
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(key, "")) for key in columns] for row in rows)
    write_bytes(path, text.getvalue().encode("utf-8", "replace"), like=like)


def _cell(value: Any) -> Any:
    """Spreadsheets run text that starts like a formula; an apostrophe keeps it text."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return json.dumps(value) if isinstance(value, list | dict) else value


@contextlib.contextmanager
def _draft_name(path: Path) -> Iterator[Path]:
    """A name beside `path` that no other writer has. Errors name `path` in its place."""
    _delete_abandoned(path.parent)
    writer = f"{_host()}-{os.getpid()}-{secrets.token_hex(4)}"
    draft = path.with_name(f".raynas-draft-{writer}{path.suffix.lower()}")
    try:
        yield draft
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _open_unnamed(folder: Path, mode: int) -> int | None:
    """None where the system or the file system has no such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


def _host() -> str:
    """The same for processes that see each other's ids: those of one machine or container."""
    namespace = _status(Path("/proc/self/ns/pid"))
    name = f"{platform.node()} {namespace.st_ino if namespace else None}"
    return f"{zlib.crc32(name.encode()):08x}"


def _delete_abandoned(folder: Path) -> None:
    try:
        drafts = list(filter(None, map(_DRAFT.fullmatch, os.listdir(folder))))
    except OSError:
        return
    for match in drafts:
        import psutil

        with contextlib.suppress(OSError):
            is_old = (folder / match[0]).stat().st_mtime < time.time() - ABANDONED_SECONDS
            if is_old or (match["host"] == _host() and not psutil.pid_exists(int(match["pid"]))):
                (folder / match[0]).unlink()


def _status(path: Path | None) -> os.stat_result | None:
    try:
        return path.stat() if path else None
    except OSError:
        return None


def _allowed(source: os.stat_result | None, group: int | None) -> int:
    """The permission bits with which a file of that group is no more open than the source."""
    if source is None:
        return 0o777
    if group == source.st_gid:
        return 0o700 | source.st_mode & 0o077
    everyone = source.st_mode & source.st_mode >> 3 & 0o007
    return 0o700 | everyone << 3 | everyone


def _first_mode(path: Path, like: Path | None) -> int:
    """The mode to create a draft with, when its group is not known yet."""
    return 0o666 & _allowed(_status(path), None) & _allowed(_status(like), None)


def _set_access(draft: Path, path: Path, like: Path | None) -> None:
    """Give the draft the owner, group and mode of the file that it replaces, if there is one."""
    if (old := _status(path)) is None:
        return
    if hasattr(os, "chown"):
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.chown(draft, owner, group)
    group = draft.stat().st_gid
    mode = stat.S_IMODE(old.st_mode) & _allowed(old, group) & _allowed(_status(like), group)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        draft.chmod(mode)
