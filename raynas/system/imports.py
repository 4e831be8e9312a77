"""Dealing with libraries that may not have been imported, without importing them."""

import importlib.util
import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def is_instance(value: Any, module: str, name: str) -> bool:
    """Whether the value's type is the class `module.name`, or derives from it."""
    return module in sys.modules and issubclass(type(value), getattr(sys.modules[module], name))


def import_without(name: str, optional: str) -> None:
    """Import a library as if an `optional` one, which is slow to load, were not installed."""
    if optional not in sys.modules:
        sys.modules[optional] = None  # type: ignore[assignment]
        try:
            importlib.import_module(name)
        finally:
            del sys.modules[optional]


class AfterImport:
    """While on `sys.meta_path`, it calls `imported(module)` after each named module has loaded."""

    def __init__(self, names: Collection[str], imported: Callable[[ModuleType], None]) -> None:
        self._names, self._imported = names, imported
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or name in self._finding or name in sys.modules:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)  # It asks every finder, this one too.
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
