"""The user's modules, for nodes that have no copy of them or an older one."""

import atexit
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from raynas.errors import InputError
from raynas.tracking.user_code import is_users_file, is_users_module

MOST_BYTES = 64 * 2**20

Sources = dict[str, dict[str, bytes]]  # By entry of the import path, then by path within it.


def gather(path: list[str], imported: Collection[str] = ()) -> Sources:
    """What can be imported from the user's own folders, a trial's late imports included.

    Folders without `__init__.py` count only if they are loaded, or among the `imported`.
    """
    loaded = {name.split(".")[0] for name in list(sys.modules) if is_users_module(name)}
    sources: Sources = {}
    size = 0
    for entry in dict.fromkeys(path):
        for file in _importable(Path(entry), {*loaded, *imported}):
            size += file.stat().st_size
            if size > MOST_BYTES:
                raise InputError(
                    f"{entry} has over {MOST_BYTES >> 20} MiB of Python files, which is too much "
                    "to send to each node. Move the config to a folder of its own"
                )
            sources.setdefault(entry, {})[file.relative_to(entry).as_posix()] = file.read_bytes()
    return sources


def _importable(root: Path, loaded: set[str]) -> Iterator[Path]:
    """Top-level modules, packages and imported folders. `root` may be a whole home folder."""
    if not (root.is_dir() and is_users_file(f"{root}/_.py")):
        return
    yield from filter(Path.is_file, root.glob("*.py"))
    packages = {file.parent.name for file in root.glob("*/__init__.py")}
    for name in sorted(packages | loaded):
        if is_users_file(f"{root / name}/_.py"):
            yield from filter(Path.is_file, (root / name).rglob("*.py"))


def placed(sources: Sources, path: list[str]) -> list[str]:
    """The import path on this node. A folder that has the same files is used as it is, so that
    its modules find the data beside them."""
    moved = {}
    for entry, files in sources.items():
        here = ((Path(entry, name), content) for name, content in files.items())
        if not all(file.is_file() and file.read_bytes() == content for file, content in here):
            moved[entry] = folder = tempfile.mkdtemp(prefix="raynas-code-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
    return [moved.get(entry, entry) for entry in path]
