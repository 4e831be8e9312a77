"""Settings of the whole process, changed for a while. torch counts only once it is imported."""

import contextlib
import importlib.abc
import os
import random
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import numpy as np


def seed_all(seed: int) -> None:
    """The CPU's global generators. torch is seeded when it is imported, if that is later."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed % 2**63)
    else:
        _late_torch.seed = seed
        if _late_torch not in sys.meta_path:
            sys.meta_path.insert(0, _late_torch)


class _SeedOnImport(importlib.abc.MetaPathFinder):
    """Importing torch only to seed it would cost seconds in searches that do not use it."""

    seed: int | None = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_seed(torch: Any) -> None:
                load(torch)
                if self.seed is not None:
                    torch.default_generator.manual_seed(self.seed % 2**63)

            spec.loader.exec_module = load_and_seed  # type: ignore[assignment]
        return spec


_late_torch = _SeedOnImport()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    outer = _late_torch.seed
    seed_all(seed)
    try:
        yield
    finally:
        _late_torch.seed = outer
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        yield


@contextlib.contextmanager
def environment(**values: str) -> Iterator[None]:
    """Set variables for a while. Unlike `mock.patch.dict`, it leaves the others alone."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
