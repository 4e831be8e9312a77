"""The settings of a process that a trial may change: reading them all, and applying them again."""

import contextlib
import functools
import gc
import logging
import os
import random
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from raynas.tracking.user_code import is_in_library


@dataclass(frozen=True, eq=False)
class Setting:
    """One setting of the process, as a getter and a setter."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    is_comparable: bool = True  # If not, it is set each time.


Settings = dict[Setting, Any]
_UNKNOWN = object()


def current() -> Settings:
    found = {setting: _value(setting) for setting in _OF_PYTHON}
    for name in LIBRARIES:
        if module := sys.modules.get(name):
            found |= of_library(module)
    return found


def of_library(module: ModuleType) -> Settings:
    return {setting: _value(setting) for setting in _listed(module)}


def apply(settings: Settings) -> None:
    for setting, value in settings.items():
        if value is not _UNKNOWN and (not setting.is_comparable or _value(setting) != value):
            setting.set(value)


def _value(setting: Setting) -> Any:
    try:
        return setting.get()
    except (RuntimeError, OSError):  # Old and new precision flags are mixed, or the cwd is gone.
        return _UNKNOWN


@functools.cache
def _listed(module: ModuleType) -> list[Setting]:
    return list(LIBRARIES[module.__name__](module))


def _attribute(owner: Any, name: str) -> Setting:
    return Setting(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _items(owner: Any, name: str) -> Setting:
    """An attribute that is a list, which may be changed or replaced."""

    def put(value: tuple[list[Any], list[Any]]) -> None:
        value[0][:] = value[1]
        setattr(owner, name, value[0])
        if owner is warnings:
            warnings._filters_mutated()

    return Setting(lambda: (getattr(owner, name), list(getattr(owner, name))), put)


def _set_environment(wanted: dict[Any, Any]) -> None:
    values = {os.fsdecode(name): os.fsdecode(value) for name, value in wanted.items()}
    for name in os.environ.keys() - values.keys():
        del os.environ[name]
    os.environ.update(values.items() - os.environ.items())


def _set_import_path(wanted: list[str]) -> None:
    """A library that has added a folder of its own still needs it."""
    added = [entry for entry in sys.path if entry not in wanted]
    sys.path[:] = [*wanted, *(entry for entry in added if is_in_library(f"{entry}/"))]


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _handler(number: signal.Signals) -> Setting:
    def put(handler: Any) -> None:
        with contextlib.suppress(ValueError, TypeError):  # Off the main thread, or set from C.
            signal.signal(number, handler)

    return Setting(functools.partial(signal.getsignal, number), put)


_OF_PYTHON = [
    Setting(os.getcwd, os.chdir),
    # Decoding the variables would take longer than all the rest.
    Setting(lambda: dict(getattr(os.environ, "_data", os.environ)), _set_environment),
    Setting(lambda: list(sys.path), _set_import_path),
    _items(sys, "argv"),
    _attribute(sys, "stdout"),
    _attribute(sys, "stderr"),
    Setting(sys.getrecursionlimit, sys.setrecursionlimit),
    Setting(gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
    Setting(_umask, os.umask),
    _handler(signal.SIGINT),
    _handler(signal.SIGTERM),
    _attribute(tempfile, "tempdir"),
    _items(warnings, "filters"),
    _items(logging.root, "handlers"),
    Setting(lambda: logging.root.level, logging.root.setLevel),
    Setting(lambda: logging.root.manager.disable, logging.disable),
    Setting(random.getstate, random.setstate, is_comparable=False),
    Setting(np.random.get_state, np.random.set_state, is_comparable=False),
    Setting(np.geterr, lambda state: np.seterr(**state)),
    Setting(np.get_printoptions, lambda options: np.set_printoptions(**options)),
]


def _of_torch(torch: Any) -> Iterator[Setting]:
    native, backends = torch._C, torch.backends

    def default_device() -> Any:  # `get_default_device` cannot tell the CPU from none.
        context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        return context.device if context else None

    def precision(*where: str) -> Setting:
        def put(value: str) -> None:
            native._set_fp32_precision_setter(*where, "none")  # It then follows its backend's.
            if native._get_fp32_precision_getter(*where) != value:
                native._set_fp32_precision_setter(*where, value)

        return Setting(functools.partial(native._get_fp32_precision_getter, *where), put)

    yield Setting(torch.get_rng_state, torch.set_rng_state, is_comparable=False)
    yield Setting(torch.get_default_dtype, torch.set_default_dtype)
    yield Setting(default_device, torch.set_default_device)
    yield Setting(torch.is_grad_enabled, torch.set_grad_enabled)
    yield Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled)
    yield Setting(torch.get_num_threads, torch.set_num_threads)
    yield Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode)
    for device in ("cpu", "cuda"):
        for get, put in [
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        ]:
            yield Setting(functools.partial(get, device), functools.partial(put, device))
    for name in ("enabled", "benchmark", "deterministic", "allow_tf32"):
        yield _attribute(backends.cudnn, name)
    yield _attribute(backends.mkldnn, "enabled")
    yield Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    yield precision("generic", "all")
    for backend in ("cuda", "mkldnn"):
        for operation in ("all", "matmul", "conv", "rnn"):
            yield precision(backend, operation)
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        get = getattr(backends.cuda, f"{kernel}_sdp_enabled")
        yield Setting(get, getattr(backends.cuda, f"enable_{kernel}_sdp"))


def _of_sklearn(sklearn: Any) -> Iterator[Setting]:
    yield Setting(sklearn.get_config, lambda config: sklearn.set_config(**config))


def _of_pyplot(pyplot: Any) -> Iterator[Setting]:
    """The open figures, as `plt.plot` would draw over an earlier trial's curves, and the style."""
    figures, style = pyplot._pylab_helpers.Gcf.figs, pyplot.rcParams

    def put_figures(wanted: list[Any]) -> None:
        figures.clear()
        figures.update(wanted)

    def get_style() -> dict[str, Any]:
        values = dict(dict.items(style))
        del values["backend"]  # It is chosen once, with the first figure.
        return values

    yield Setting(lambda: list(figures.items()), put_figures)
    yield Setting(get_style, lambda values: dict.update(style, values))


LIBRARIES: dict[str, Callable[[Any], Iterator[Setting]]] = {
    "torch": _of_torch,
    "sklearn": _of_sklearn,
    "matplotlib.pyplot": _of_pyplot,
}
