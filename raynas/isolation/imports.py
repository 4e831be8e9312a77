"""The modules that a trial is the first to import."""

import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from raynas.tracking import reads
from raynas.tracking.user_code import is_users_module


class ImportWatcher:
    """On `sys.meta_path`, it notes each import, and calls back after those of some modules."""

    def __init__(self, names: Collection[str], imported: Callable[[ModuleType], None]) -> None:
        self._names, self._imported = names, imported
        self._new: set[str] = set()
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in sys.modules:
            self._new.add(name)
        if name not in self._names or name in self._finding:
            return None
        self._finding.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in list(sys.meta_path))
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve several modules.
                    self._imported(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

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
