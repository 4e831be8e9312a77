"""The state of an installed package: its version, and a digest of its Python files."""

import base64
import functools
import hashlib
import importlib.metadata
import os
import sys
from pathlib import Path

from raynas.system.shadowing import PACKAGES

LARGE = 300  # A package with more Python files is looked at once in a process.
_large: dict[tuple[Path, str, int], str] = {}


def state(name: str) -> str:
    """Of the package that `import name` would find, without importing it."""
    if name in PACKAGES:
        found = importlib.metadata.distributions(name="raynas")
        return next((each.version for each in found), "a checkout")
    for entry in sys.path:
        if entry.endswith("-packages") and os.path.isdir(entry):
            if records := _records(entry, os.stat(entry).st_mtime_ns).get(name):
                return ", ".join(_installed(record, name) for record in records)
            files = [*Path(entry, name).rglob("*.py"), Path(entry, f"{name}.py")]
            if hashes := [_hash(file) for file in sorted(files) if file.is_file()]:
                return _digest(hashes)
    return "missing"


@functools.cache
def _records(folder: str, modified: int) -> dict[str, list[Path]]:
    """By top-level name, the installer's lists of files that hold it."""
    found: dict[str, list[Path]] = {}
    for record in sorted(Path(folder).glob("*.dist-info/RECORD")):
        tops = {line.partition(b"/")[0] for line in record.read_bytes().splitlines()}
        for name in {os.fsdecode(top).partition(".")[0] for top in tops}:
            found.setdefault(name, []).append(record)
    return found


def _installed(record: Path, name: str) -> str:
    """The installer has hashed each file, so only those edited since are read."""
    installed = record.stat().st_mtime_ns
    if (key := (record, name, installed)) in _large:
        return _large[key]
    hashes, folder = [], record.parent.parent
    for line in record.read_text("utf-8").splitlines():
        path, _, rest = line.partition(",")
        if path.endswith(".py") and path.startswith((f"{name}/", f"{name}.py")):
            try:
                is_edited = os.stat(f"{folder}/{path}").st_mtime_ns > installed
            except OSError:
                continue
            listed = rest.partition(",")[0].removeprefix("sha256=")
            hashes.append(listed if listed and not is_edited else _hash(folder / path))
    found = f"{record.parent.stem.partition('-')[2]} {_digest(sorted(hashes))}"
    if len(hashes) > LARGE:
        _large[key] = found
    return found


def _hash(file: Path) -> str:
    """As a wheel's RECORD writes it."""
    return base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest()).decode().rstrip("=")


def _digest(hashes: list[str]) -> str:
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()[:8]
