"""A run's folder: its lock, its `run.json` and its copy of the config."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raynas.config import Config
from raynas.errors import InputError, listing, suggestion
from raynas.storage.schema import fits
from raynas.system.files import replacing

FORMAT = 2
PACKAGES = ("raynas", "ray", "torch", "numpy", "pymoo")
_ELSEWHERE = "another --out (in Python, `out`)"
_PARTS = {str: {str: str}}
_ABOUT = {
    "seed": int,
    "first_format?": int,
    "fingerprint": _PARTS,
    "finishes?": {str: _PARTS},
    "config": (None, {"path": str, "cwd": str, "run": str}),
}

Parts = Mapping[str, Mapping[str, str]]


class RunDirectory:
    """The paths of a run's files, its lock, and `run.json`, which says what it was made from."""

    def __init__(self, path: Path | str) -> None:
        if "working_dir_files" in Path.cwd().parts:  # `ray job submit` deletes its copy later.
            path = Path.home() / Path(path).expanduser()
        self.name = str(path)  # As the user wrote it, for messages.
        self.path = Path(path).expanduser().absolute()
        self.journal = self.path / "journal.jsonl"
        self.config = self.path / "config.py"
        self.activity = self.path / "activity.json"
        self.facts = self.path / "page.json"
        self.audit = self.path / "audit.json"
        self.report = self.path / "report.html"
        self._about = self.path / "run.json"

    @property
    def has_begun(self) -> bool:
        return self._about.exists()

    @property
    def first_format(self) -> int:
        """The format in which the run was begun."""
        about = self.about() if self.has_begun else {"format": FORMAT}
        return int(about.get("first_format", about["format"]))

    def about(self) -> dict[str, Any]:
        """What `run.json` holds."""
        if not self._about.is_file():
            raise InputError(
                f"{self.name} is not a run directory: it has no run.json.{self._hint()}"
            )
        try:
            about: dict[str, Any] = json.loads(self._about.read_bytes())
            newer = about["format"] > FORMAT
            if not (newer or fits(about, _ABOUT)):
                raise ValueError("a field is missing or of another kind")
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InputError(
                f"{self._about} is damaged ({error}). Put back a copy of it, or give {_ELSEWHERE}"
            ) from None
        if newer:
            raise InputError(
                f"{self.name} has format {about['format']}, and this raynas reads up to {FORMAT}. "
                "Upgrade raynas to open it"
            )
        return about

    def _hint(self) -> str:
        near = (self.path, self.path.parent, Path("runs"))
        runs = [os.path.relpath(file.parent) for at in near for file in at.glob("*/run.json")]
        if not runs:
            return " `raynas search CONFIG` makes one, under runs/"
        return suggestion(self.name, runs) or f" These are: {listing(dict.fromkeys(runs))}"

    def saved_config(self) -> Config | None:
        """The copy, placed where its modules and data are now: the project may have moved."""
        if not (places := self.about().get("config")):
            return None
        if not self.config.is_file():
            raise InputError(f"{self.name} has lost its config.py. Give one with --config")
        was = Path(places["path"]), Path(places["cwd"])
        alike = [
            Path(os.path.normpath(self.path.resolve() / os.path.relpath(p, places["run"])))
            for p in was
        ]
        here = Path.cwd() / was[0].name, Path.cwd()
        by_folder = was if was[0].parent.is_dir() else here  # The config may have been renamed.
        path, cwd = next((pair for pair in (alike, was, here) if pair[0].is_file()), by_folder)
        return Config(path, self.config.read_bytes(), cwd if cwd.is_dir() else Path.cwd())

    def home_of(self, config: Config | None) -> Path | None:
        """Where the config lies in its project, also if the run's own copy was given."""
        if config and config.path == self.config.resolve() and self.has_begun:
            config = self.saved_config() or config
        return config.path if config else None

    @contextlib.contextmanager
    def claimed(self, config: Config | None) -> Iterator[None]:
        """Make the folder, and keep other processes out. The lock ends with this process."""
        import filelock

        if self.path.is_file():
            raise InputError(f"{self.name} is a file, and a run needs a directory")
        if self.has_begun:
            self.about()
        else:
            self._spare_strangers(config)
        self.path.mkdir(_mode_like(config.path if config else _script()), True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"another search is running in {self.name}. Wait for it, or give {_ELSEWHERE}"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def _spare_strangers(self, config: Config | None) -> None:
        tables = "results.csv", "front.csv", "final.csv"
        for name in ("config.py", *tables, self.report.name, self.facts.name):
            file = self.path / name
            if file.exists() and not (config and config.path == file.resolve()):
                raise InputError(
                    f"{self.name} is not a run directory, and a run would overwrite its {name}. "
                    f"Give {_ELSEWHERE}"
                )

    def begin(self, fingerprint: Parts, seed: int, config: Config | None) -> None:
        """Record what this run is made of."""
        old = self.about() if self.has_begun else {}
        about: dict[str, Any] = {"fingerprint": fingerprint, "finishes": old.get("finishes", {})}
        versions = {
            name: found.version
            for name in PACKAGES
            for found in itertools.islice(importlib.metadata.distributions(name=name), 1)
        }
        about |= {"format": FORMAT, "first_format": self.first_format, "seed": seed}
        about["versions"] = {"python": platform.python_version(), **versions}
        is_copy = config is not None and config.path == self.config.resolve()
        if config and is_copy and old.get("config"):
            about["config"] = old["config"]
        else:
            about["config"] = config and {
                "path": str(config.path),
                "cwd": str(config.cwd),
                "run": str(self.path.resolve()),
            }
        self._write(about)
        if config and not is_copy:
            with replacing(self.config, like=config.path) as draft:
                draft.write_bytes(config.source)

    def amend(self, fingerprint: Parts) -> None:
        """Add parts to the search's fingerprint."""
        about = self.about()
        for subject, parts in fingerprint.items():
            about["fingerprint"].setdefault(subject, {}).update(parts)
        self._write(about)

    def record_finish(self, name: str, fingerprint: Parts) -> None:
        about = self.about()
        about.setdefault("finishes", {})[name] = fingerprint
        self._write(about)

    def _write(self, about: Mapping[str, Any]) -> None:
        with replacing(self._about) as draft:
            draft.write_text(json.dumps(about, indent=2, sort_keys=True) + "\n")


def _script() -> Path:
    return Path(getattr(sys.modules["__main__"], "__file__", ""))


def _mode_like(source: Path) -> int:
    """Whoever may not read the config may not enter the run, whose logs can quote it."""
    mode = source.stat().st_mode if source.is_file() else 0o777
    return 0o700 | (0o070 if mode & 0o040 else 0) | (0o007 if mode & 0o004 else 0)
