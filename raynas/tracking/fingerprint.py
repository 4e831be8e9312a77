"""Digests of values and of the user's code, equal in every process while their meaning is.

Values count whole. The user's functions and classes count by their instructions and by every
variable that they read. A library's count by name, as `packages.py` covers their code. No name
that is internal to raynas counts, so stored runs outlast a renaming.
"""

import contextlib
import copyreg
import dis
import enum
import functools
import gc
import hashlib
import inspect
import io
import os
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from raynas.system.shadowing import PACKAGES
from raynas.tracking import reads
from raynas.tracking.collectors import is_collector
from raynas.tracking.user_code import is_users_function, is_users_module, used_variables

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range)
_NUMBERS = {type(None), bool, int, float}
_LAYOUT = ("NOP", "EXTENDED_ARG")  # Instructions that come and go with line breaks.
# Their objects only take output or stand for a process, and differ at each start.
_NO_INPUT = (
    "tqdm",
    "rich.",
    "logging",
    "wandb.",
    "mlflow.",
    "tensorboardX",
    "ray.actor",
    "torch.utils.tensorboard",
)
_END = object()


def digest(value: Any) -> str:
    parts = _Walk(ordered=False).parts({"": value})
    return parts[""] if len(parts) == 1 else digest(parts)


def parts_of(values: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each value, and one for each variable that their code reads, by name."""
    return _Walk(ordered=True).parts(values)


class _Walk:
    """Goes through a value without recursion, as a traced graph is a very long chain."""

    def __init__(self, ordered: bool) -> None:
        self._ordered = ordered  # Whether the order of a dict counts.
        self._variables: deque[tuple[str, Any]] = deque()
        self._queued: dict[tuple[str, int], Any] = {}
        self._functions: set[int] = set()
        self._folders = [os.getcwd()]  # Paths count from these, so that a project may move.

    def parts(self, values: Mapping[str, Any]) -> dict[str, str]:
        found = {name: self._digest(value) for name, value in values.items()}
        while self._variables:
            name, value = self._variables.popleft()
            # Two modules or closures may use one name.
            found[name] = self._digest([found[name], value] if name in found else value)
        return found

    def _digest(self, root: Any) -> str:
        sha = hashlib.sha256()
        seen: dict[int, tuple[int, Any]] = {}  # Holds the objects, or their ids would be reused.
        stack: list[Iterator[Any]] = [iter([root])]
        while stack:
            value: Any = next(stack[-1], _END)
            if value is _END:
                stack.pop()
                sha.update(b")" if stack else b"")
            elif isinstance(value, memoryview):
                sha.update(value if value.c_contiguous else value.tobytes())
            elif type(value) is list and is_collector(value):
                sha.update(b"[];")
            elif _is_scalar(value):
                sha.update(f"{self._portable(value)!r};".encode(errors="backslashreplace"))
            elif type(value) in (tuple, list) and all(map(_is_scalar, value)):
                items = value if {*map(type, value)} <= _NUMBERS else map(self._portable, value)
                sha.update(f"{list(items)!r};".encode(errors="backslashreplace"))
            elif id(value) in seen:
                sha.update(f"@{seen[id(value)][0]};".encode())
            else:
                if not isinstance(value, tuple | frozenset):  # Python may share equal ones.
                    seen[id(value)] = len(seen), value
                sha.update(b"(")
                stack.append(self._contents(value))
        return sha.hexdigest()[:16]

    def _portable(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        reads.mention(value)
        if value.startswith(os.sep):
            for folder in self._folders:
                if value == folder or value.startswith(folder + os.sep):
                    return "." + value.removeprefix(folder)
        return value

    def _contents(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind in (tuple, list):
            yield from value
        elif kind is dict or (isinstance(value, dict) and _is_state_dict(value)):
            in_order = self._ordered and not _is_state_dict(value)
            items = value.items()
            yield from list(items) if in_order else sorted(items, key=lambda x: _sort_key(x[0]))
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=_sort_key)
        elif isinstance(value, PurePath):
            yield str(value)
        elif isinstance(value, enum.Enum):
            yield from (kind, value.name, value.value)
        elif isinstance(value, ModuleType):
            yield from self._module(value)
        elif isinstance(value, CodeType):
            yield from _instructions(value)
        elif isinstance(value, type):
            yield from _class(value)
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif is_users_function(value):
            yield from self._function(value)
        elif inspect.getattr_static(value, "__wrapped__", None) is not None:
            # Under a library's decorator, whose settings count too.
            yield from (value.__wrapped__, [x for x in _enclosed(value) if _is_scalar(x)])
            yield list(getattr(value, "registry", {}).items())  # Of `singledispatch`.
            if hasattr(value, "cache_info"):  # What it has cached may come from a file.
                yield [x for x in gc.get_referents(value) if x is not vars(value)]
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, FunctionType | MethodType | type(len)):
            yield from _routine(value)
        elif hasattr(kind, "named_parameters"):
            yield from _network(value)
        elif _is_ours(kind):
            yield from _ours(value)
        elif hasattr(kind, "__array__"):
            yield from _array(value)
        else:
            yield from _pickled(value)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        if isinstance(file := function.__globals__.get("__file__"), str):
            folder = os.path.dirname(os.path.abspath(file))
            if folder not in self._folders[:-1]:
                self._folders.insert(-1, folder)
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield {name: x for name, x in vars(function).items() if not name.startswith("__")}
        if id(function) not in self._functions:
            self._functions.add(id(function))
            for name, value in used_variables(function).items():
                if name in function.__code__.co_names or not _describes_search(value):
                    self._queue(name, value)

    def _module(self, module: ModuleType) -> Iterator[Any]:
        yield module.__name__.partition(".")[0] if _is_ours(module) else module.__name__
        if is_users_module(module.__name__):
            for name, value in list(vars(module).items()):
                if not (name.startswith("__") or _describes_search(value)):
                    self._queue(f"{module.__name__}.{name}", value)

    def _queue(self, name: str, value: Any) -> None:
        # Equal numbers and texts may or may not be one object, so each use of them is listed.
        is_new = _is_scalar(value) or (name, id(value)) not in self._queued
        if is_new and name != "__file__":
            self._queued[name, id(value)] = value
            self._variables.append((name, value))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS) and not isinstance(value, enum.Enum)


def _sort_key(value: Any) -> str:
    """It does not follow references, which may lead back to the set that is being sorted."""
    if _is_scalar(value) or isinstance(value, PurePath | enum.Enum):
        return repr(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(_sort_key, value))})"
    if isinstance(value, frozenset):
        return repr(sorted(map(_sort_key, value)))
    if isinstance(value, type | FunctionType):
        return f"{value.__module__} {value.__qualname__}"
    if type(value).__repr__ is not object.__repr__:
        return repr(value)
    settings = [(k, x) for k, x in getattr(value, "__dict__", {}).items() if _is_scalar(x)]
    return f"{type(value).__qualname__} {settings}"


def _is_state_dict(values: dict[Any, Any]) -> bool:
    """Weights are the same in whatever order a file lists them."""
    return bool(values) and all(
        "." in str(key) and hasattr(type(x), "__array__") for key, x in values.items()
    )


def _is_ours(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0] in PACKAGES and not is_users_module(name)


def _describes_search(value: Any, depth: int = 3) -> bool:
    """Whether it is a search or a Tune dict, whose ranges may change freely."""
    if isinstance(value, dict) and depth:
        return any(_describes_search(item, depth - 1) for item in value.values())
    return type(value).__module__ in ("ray.tune.search.sample", "raynas.search")


def _name(value: Any) -> str:
    """A library's function or class. One of ours has a name only if that is public."""
    name = getattr(value, "__qualname__", "")
    if not _is_ours(value):
        return f"{getattr(value, '__module__', '')} {name}"
    public = (getattr(sys.modules.get(package), "__all__", ()) for package in PACKAGES)
    is_public = value.__module__ == "searchspaces.blocks" or any(name in x for x in public)
    return name if is_public else ""


def _instructions(code: CodeType) -> Iterator[Any]:
    """What the code does: without comments, layout, annotations or the names of locals."""
    steps = list(dis.get_instructions(code))
    places, count = {}, 0
    for step in steps:
        places[step.offset] = count
        count += step.opname not in _LAYOUT
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    guarded = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    yield [places.get(offset) for x in guarded for offset in (x.start, x.end, x.target)]
    for step in steps:
        if step.opname in _LAYOUT:
            continue
        if step.opcode in dis.hasconst:
            yield step.opname, code.co_consts[step.arg or 0]
        elif step.opcode in dis.hasjrel:
            yield step.opname, places[step.argval]
        elif step.opcode in dis.hasname:
            yield f"{step.opname} {step.argrepr}"
        else:
            yield f"{step.opname} {step.arg}"


def _class(kind: type) -> Iterator[Any]:
    if not is_users_module(kind.__module__) and kind.__module__ in sys.modules:
        yield _name(kind)
        return
    yield from (kind.__name__, kind.__bases__)
    for name, member in sorted(vars(kind).items()):
        is_pythons = name.startswith(("__", "_abc_")) and not callable(member)
        if not (is_pythons or inspect.ismemberdescriptor(member)):
            yield name, member


def _enclosed(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _routine(value: Any) -> Iterator[Any]:
    """A bound method, or a library's function."""
    yield value.__func__ if isinstance(value, MethodType) else _name(value)
    yield from _enclosed(value)
    owner, numpy = getattr(value, "__self__", None), sys.modules.get("numpy.random")
    # The global generators are seeded before each trial.
    shared = [random.random.__self__, numpy and numpy.rand.__self__]  # type: ignore[attr-defined]
    if not any(owner is generator for generator in shared):
        yield owner


def _network(module: Any) -> Iterator[Any]:
    yield type(module)
    for name, value in sorted(vars(module).items()):
        if "_hooks" in name and isinstance(value, Mapping):
            yield list(value.values())  # Their keys count all hooks of the process.
        elif name == "_parameters":
            yield [(key, x, x is not None and x.requires_grad) for key, x in value.items()]
        elif name == "_modules":
            yield list(value.items())
        else:
            yield value if _is_ours(type(module)) else (name, value)


def _ours(value: Any) -> Iterator[Any]:
    if hasattr(type(value), "identity"):
        yield from (value.identity, getattr(value, "test_identity", None))
    elif hasattr(type(value), "digest"):
        yield value.digest()
    elif not _describes_search(value):
        yield from getattr(value, "__dict__", {}).values()


def _array(value: Any) -> Iterator[Any]:
    if hasattr(value, "is_floating_point"):  # A tensor, whose type numpy may lack.
        import torch

        if torch.nn.parameter.is_lazy(value) or value.is_meta:
            return
        tensor = value.detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        yield str(tensor.dtype), tuple(tensor.shape)
        yield tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data
        return
    import numpy as np

    if hasattr(value, "columns") and hasattr(value, "iloc"):  # A DataFrame.
        yield list(value.items())
        return
    if (categories := getattr(getattr(value, "dtype", None), "categories", None)) is not None:
        yield from (np.asarray(categories), value.dtype.ordered)
    array = np.asarray(value)
    yield str(array.dtype), array.shape
    if array.dtype.names:  # The bytes between fields are not set.
        yield from (array[name] for name in array.dtype.names)
    elif array.dtype.hasobject or array.dtype.kind == "U":
        yield array.reshape(-1).tolist()
    else:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    if hasattr(value, "axes"):  # A Series.
        yield from (str(value.dtype), np.asarray(value.index))
    if isinstance(value, np.ma.MaskedArray):
        yield value.mask


def _pickled(value: Any) -> Iterator[Any]:
    """What pickle would store of an object."""
    kind = type(value)
    yield kind
    if kind.__name__ == "ObjectRef" and (ray := sys.modules.get("ray")):
        yield ray.get(value)
    elif isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
        reads.mention(str(getattr(value, "name", "")))
    elif kind.__module__ == "sqlite3" and hasattr(value, "cursor"):
        with contextlib.suppress(Exception):  # It may be closed, or of another thread.
            for *_, file in value.execute("PRAGMA database_list"):
                reads.repeat({("named", file): None})
    elif not (kind.__module__.startswith(_NO_INPUT) or value is os.environ):
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # A lock or a connection, say.
            reduced = None, getattr(value, "__dict__", None)
        if isinstance(reduced, str):
            yield reduced
            return
        for part in reduced[1:]:
            if isinstance(part, dict):  # scikit-learn's vectorizers keep an address.
                part = {key: item for key, item in part.items() if key != "_stop_words_id"}
            yield list(part) if isinstance(part, Iterator) else part
