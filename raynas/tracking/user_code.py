"""Telling the user's own code from libraries, and finding the variables that it reads."""

import contextlib
import dis
import functools
import itertools
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from raynas.system.shadowing import PACKAGES

# Code that uses one of these can reach any global of its module.
_DYNAMIC_LOOKUPS = {"globals", "eval", "exec"}
_DYNAMIC_ATTRIBUTES = {"__subclasses__", "__globals__", "f_globals"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


@functools.cache
def is_users_file(path: str) -> bool:
    if path.startswith("<"):
        return not path.startswith("<frozen")
    return not is_in_library(os.path.realpath(path)) and "site-packages" not in path


def is_in_library(real_path: str) -> bool:
    """Whether the file belongs to Python, raynas or an installed package."""
    return real_path.startswith(_libraries()) or "site-packages" in real_path


@functools.cache
def _libraries() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages()]
    folders += [str(Path(__file__).parents[2] / package) for package in PACKAGES]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


def is_users_module(name: str) -> bool:
    file = vars(sys.modules[name]).get("__file__") if sys.modules.get(name) else None
    return name == "__main__" or (file is not None and is_users_file(file))


def is_users_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and is_users_file(value.__code__.co_filename)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the code, and of the functions and classes that it defines."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.lru_cache(4 * 4096)
def names_in(code: CodeType, *operations: str) -> tuple[str, ...]:
    """The names that those operations take, anywhere in the code, in the order of first use."""
    steps = (step for step in _instructions(code) if step.opname in operations)
    return tuple(dict.fromkeys(step.argval for step in steps))


def outside_variables(function: FunctionType) -> dict[str, Any]:
    """The globals and enclosed variables that a function can read, by name."""
    code, namespace = function.__code__, function.__globals__
    names = names_in(code, "LOAD_GLOBAL", "LOAD_NAME")
    if (
        _DYNAMIC_LOOKUPS.intersection(names)
        or _DYNAMIC_ATTRIBUTES.intersection(names_in(code, *_ATTRIBUTE_LOADS))
        or "modules" in (_attributes_read(code).get("sys") or ())
    ):
        names = tuple(name for name in namespace if not name.startswith("_"))
    found = {name: namespace[name] for name in names if name in namespace}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def used_variables(function: FunctionType) -> dict[str, Any]:
    """As `outside_variables`, with `helper.SCALE` in place of a module that is only read so."""
    found: dict[str, Any] = {}
    variables, attributes = outside_variables(function), _attributes_read(function.__code__)
    for name in names_in(function.__code__, "IMPORT_NAME"):
        if name in sys.modules and is_users_module(name):
            variables[name] = sys.modules[name]  # It is loaded already, so it will read no file.
    for name, value in variables.items():
        is_module = isinstance(value, ModuleType) and is_users_module(value.__name__)
        read = attributes.get(name) if is_module else None
        if read and all(key in vars(value) for key in read):
            found |= {f"{name}.{key}": vars(value)[key] for key in read}
        else:
            found[name] = value
    return found


@functools.lru_cache(4096)
def _attributes_read(code: CodeType) -> dict[str, list[str] | None]:
    """For each outside variable, the attributes that are read of it. None if it is passed on."""
    found: dict[str, list[str] | None] = {}
    steps = (step for step in _instructions(code) if step.opname != "EXTENDED_ARG")
    for step, following in itertools.pairwise(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            known = found.setdefault(step.argval, [])
            if known is not None and following.opname in _ATTRIBUTE_LOADS:
                known.append(following.argval)
            else:
                found[step.argval] = None
    return found


def refers_to(function: Any, targets: list[Any]) -> bool:
    """Whether the user's function, or one that it calls by name, holds one of those objects."""
    waiting, seen = [function], set()
    while waiting:
        value = waiting.pop()
        if any(value is target for target in targets):
            return True
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, functools.partial):
            waiting.append(value.func)
        elif is_users_function(value):
            attributes = _attributes_read(value.__code__)
            for name, variable in outside_variables(value).items():
                if isinstance(variable, ModuleType):
                    waiting += [vars(variable).get(key) for key in attributes.get(name) or ()]
                else:
                    waiting.append(variable)
    return False
