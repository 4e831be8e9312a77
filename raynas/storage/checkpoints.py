"""`CheckpointStore`: the saved states of trials, by name."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from raynas.storage.shared import SharedStorage, is_shared
from raynas.system.files import replacing

_OURS = re.compile(r"trial\d+-step\d+(-\d+)?\.\w+")


class CheckpointStore:
    """The checkpoints of a search or of one `finish`. Only the driver deletes any.

    They are files in the run directory. If the search has `storage`, workers write those of
    unfinished trials there themselves, and their names contain a slash.
    """

    def __init__(
        self,
        run: Path,
        finish: str | None,
        suffix: str | None = None,
        shared: SharedStorage | None = None,
    ) -> None:
        self.folder = run / "finalists" / finish if finish else run / "checkpoints"
        self.shared, self._suffix = shared, suffix or ".zip"
        self._names = {path.name for path in self.folder.glob("*") if _OURS.fullmatch(path.name)}

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: str | None) -> bool:
        return name in self._names

    def write(self, trial: int, step: int, state: bytes) -> str:
        name, again = f"trial{trial}-step{step}{self._suffix}", 1
        while name in self._names:  # PBT can take a trial back a step, and others may need this.
            again += 1
            name = f"trial{trial}-step{step}-{again}{self._suffix}"
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self.folder / name) as draft, draft.open("wb") as file:
            file.write(state)
            file.flush()
            os.fsync(file.fileno())
        self._names.add(name)
        return name

    def add_shared(self, name: str) -> None:
        """Take charge of a checkpoint that a worker has written to `storage`."""
        self._names.add(name)

    def localise(self, name: str, trial: int, step: int) -> str:
        """Copy it into the run directory if it lies in `storage`, and give its name there."""
        if self.shared and is_shared(name):
            return self.write(trial, step, self.shared.get(name))
        return name

    def path(self, name: str | None) -> Path | None:
        """Its file in the run directory, if it has one."""
        return self.folder / name if name in self._names and not is_shared(name) else None

    def keep(self, names: Collection[str | None], before: Callable[[], None]) -> None:
        """Delete all others. `before` is called first, to flush the journal."""
        if unneeded := self._names.difference(names):
            before()
        for name in unneeded:
            if not is_shared(name):
                (self.folder / name).unlink(missing_ok=True)
            elif self.shared:
                self.shared.delete(name)
        self._names -= unneeded
