"""A shared folder or bucket, where workers write the checkpoints of unfinished trials."""

import contextlib
import functools
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raynas.errors import InputError, SearchError

_OURS = re.compile(r"(?!\.\./)[^/]+/trial\d+-step\d+-[0-9a-f]+\.\w+")


def is_shared(checkpoint: str | None) -> bool:
    """Whether that name, from the journal, is of a file in storage and not in the run directory."""
    return bool(_OURS.fullmatch(checkpoint or ""))


@dataclass(frozen=True)
class SharedStorage:
    """A search's `storage`. The journal holds names within it, as its URI may have a password."""

    uri: str
    folder: str
    suffix: str

    @classmethod
    def of(cls, given: Path | str, run: Path, suffix: str) -> "SharedStorage":
        uri = str(given) if "://" in str(given) else str(Path(given).expanduser().absolute())
        storage = cls(uri, run.name, suffix)
        try:
            files, root = _opened(uri)
            files.create_dir(f"{root}/{run.name}")
            storage.delete(storage.put(0, 0, b""))
        except (OSError, ValueError, SearchError) as error:
            raise InputError(f"storage: {error}".replace(uri, "it"), argument="storage") from None
        return storage

    def is_reached(self) -> bool:
        """Only the driver makes the folder, so a node with a disk of its own lacks it."""
        files, root = _opened(self.uri)
        return bool(files.get_file_info(f"{root}/{self.folder}").type.name == "Directory")

    def put(self, trial: int, step: int, state: bytes) -> str:
        # An exploit can take a trial back, and other runs may have this one's name.
        name = f"{self.folder}/trial{trial}-step{step}-{secrets.token_hex(6)}{self.suffix}"
        with self._file(name, "write") as (files, path), files.open_output_stream(path) as file:
            file.write(state)
        return name

    def get(self, name: str) -> bytes:
        with self._file(name, "read") as (files, path), files.open_input_stream(path) as file:
            return bytes(file.read())

    def delete(self, name: str) -> None:
        with contextlib.suppress(SearchError), self._file(name, "delete") as (files, path):
            files.delete_file(path)

    @contextlib.contextmanager
    def _file(self, name: str, verb: str) -> Iterator[tuple[Any, str]]:
        try:
            files, root = _opened(self.uri)
            yield files, f"{root}/{name}"
        except OSError as error:
            raise SearchError(f"cannot {verb} {name} in `storage`: {error}") from None


@functools.cache
def _opened(uri: str) -> tuple[Any, str]:
    from pyarrow import fs

    files, root = fs.FileSystem.from_uri(uri)
    return files, root.rstrip("/")
