"""The states of trials, as files in the run directory. The driver alone writes and deletes them."""

import os
import re
from collections.abc import Callable, Container
from pathlib import Path

from raynas.system.files import replacing

_OURS = re.compile(r"trial\d+-step\d+(-\d+)?\.\w+")


class Checkpoints:
    def __init__(self, run: Path, finish: str | None, suffix: str | None = None) -> None:
        self.folder = run / "finalists" / finish if finish else run / "checkpoints"
        self._suffix = suffix or ".zip"
        self._names = {path.name for path in self.folder.glob("*") if _OURS.fullmatch(path.name)}

    def __len__(self) -> int:
        return len(self._names)

    def write(self, trial: int, step: int, state: bytes) -> str:
        name, again = f"trial{trial}-step{step}{self._suffix}", 1
        while name in self._names:  # An exploit can take a trial back, and others may need this.
            again += 1
            name = f"trial{trial}-step{step}-{again}{self._suffix}"
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self.folder / name) as draft, draft.open("wb") as file:
            file.write(state)
            file.flush()
            os.fsync(file.fileno())
        self._names.add(name)
        return name

    def path(self, name: str | None) -> Path | None:
        """Its file, unless that has been deleted."""
        return self.folder / name if name and name in self._names else None

    def keep(self, names: Container[str | None], before: Callable[[], None]) -> None:
        """Delete all others. `before` makes the record of their successors outlast a power cut."""
        if doomed := [name for name in self._names if name not in names]:
            before()
        for name in doomed:
            (self.folder / name).unlink(missing_ok=True)
            self._names.remove(name)
