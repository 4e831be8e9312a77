"""Settings of the whole process, changed for a while. torch counts only once it is imported."""

import contextlib
import logging
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from raynas.system import gpu
from raynas.system.imports import AfterImport


def seed_all(seed: int) -> None:
    """The global generators. torch is seeded when it is imported, if that is later."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed % 2**63)
        if cuda := gpu.in_use():
            cuda.manual_seed(seed % 2**63)
    else:
        _late_torch.seed = seed
        if _late_torch not in sys.meta_path:
            sys.meta_path.insert(0, _late_torch)


class _SeedOnImport(AfterImport):
    """Importing torch only to seed it would cost seconds in searches that do not use it."""

    seed: int | None = None

    def __init__(self) -> None:
        super().__init__(["torch"], self._seed_torch)

    def _seed_torch(self, torch: Any) -> None:
        if self.seed is not None:
            torch.default_generator.manual_seed(self.seed % 2**63)
            torch.cuda.manual_seed_all(self.seed % 2**63)


_late_torch = _SeedOnImport()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    cuda = gpu.in_use()
    cuda_state = cuda and cuda.get_rng_state()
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
        if cuda:
            cuda.set_rng_state(cuda_state)


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        yield


@contextlib.contextmanager
def environment(**values: str) -> Iterator[None]:
    """Set environment variables for a while. Changes to other variables stay."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of a module or class for a while. It must exist."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def log_level(level: int, *names: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield


@contextlib.contextmanager
def signal_handler(number: int, handler: Callable[..., None]) -> Iterator[bool]:
    """Handle a signal for a while. Off the main thread that cannot be done, and it gives False."""
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    before = signal.signal(number, handler)
    try:
        yield True
    finally:
        signal.signal(number, before)
