"""The modules that a trial is the first to import."""

import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from raynas.system.imports import AfterImport
from raynas.tracking import reads
from raynas.tracking.user_code import is_users_module


class ImportWatcher(AfterImport):
    """While on `sys.meta_path`, it also notes the name of each module that is imported."""

    def __init__(self, names: Collection[str], imported: Callable[[ModuleType], None]) -> None:
        super().__init__(names, imported)
        self._new: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in sys.modules:
            self._new.add(name)
        return super().find_spec(name, path, target)

    def forget_users_modules(self) -> None:
        """The next trial imports them afresh. Packages with compiled modules do not allow that."""
        loaded = {name: sys.modules[name] for name in self._new if sys.modules.get(name)}
        own = {name: vars(loaded[name]).get("__file__") for name in loaded if is_users_module(name)}
        compiled = {
            name.split(".")[0] for name, file in own.items() if not str(file).endswith(".py")
        }
        if own:
            reads.note_modules()
        for name in own:
            if name.split(".")[0] not in compiled:
                parent, _, child = name.rpartition(".")
                if getattr(sys.modules.get(parent), "__dict__", {}).get(child) is loaded[name]:
                    delattr(sys.modules[parent], child)
                del sys.modules[name]
        self._new.clear()
