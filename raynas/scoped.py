"""Settings of the whole process, changed for a while. torch counts only once it is imported."""

import contextlib
import os
import random
import sys
from collections.abc import Iterator

import numpy as np


def seed_all(seed: int) -> None:
    """The CPU's global generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed % 2**63)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    seed_all(seed)
    try:
        yield
    finally:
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
