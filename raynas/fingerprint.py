"""Digests of values and of the user's code, equal in every process while the meaning is.

The user's functions and classes count by their code and all that it refers to. A library's count
by name, so that an upgrade does not close old runs.
"""

import ast
import contextlib
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import linecache
import textwrap
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from raynas.shadowing import PACKAGES
from raynas.user_code import is_users_file, is_users_module

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def digest(value: Any) -> str:
    hasher = _Hasher()
    hasher.feed(value)
    return hasher.sha.hexdigest()[:16]


def parts_of(function: Any) -> dict[str, str]:
    """A digest of a function's own code, and one for each variable that it reads from outside."""
    if not (isinstance(function, FunctionType) and is_users_file(function.__code__.co_filename)):
        return {"its code": digest(function)}
    outside = {name: digest(value) for name, value in _outside(function)}
    return {"its code": digest(_own(function)), **outside}


class _Hasher:
    def __init__(self) -> None:
        self.sha = hashlib.sha256()
        self._seen: dict[int, Any] = {}  # Holds the objects, or their ids would be reused.

    def feed(self, value: Any) -> None:
        if isinstance(value, _SCALARS):
            self.sha.update(f"{value!r};".encode())
        elif isinstance(value, tuple | list) and all(isinstance(x, _SCALARS) for x in value):
            self.sha.update(f"{list(value)!r};".encode())
        elif isinstance(value, tuple) or id(value) not in self._seen:
            self._seen[id(value)] = value
            self.sha.update(b"(")
            for part in self._parts(value):
                self.feed(part)
            self.sha.update(b")")

    def _parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if isinstance(value, tuple | list):
            yield from value
        elif isinstance(value, dict):
            yield from sorted(value.items(), key=lambda item: repr(item[0]))
        elif isinstance(value, set | frozenset):
            yield from sorted(map(digest, value))
        elif isinstance(value, PurePath):
            yield value.name  # A project may move.
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, type):
            yield value.__name__
            if is_users_module(value.__module__):
                yield value.__bases__
                yield {k: v for k, v in vars(value).items() if callable(v) or k[0] != "_"}
        elif isinstance(value, FunctionType) and is_users_file(value.__code__.co_filename):
            yield from (_own(value), dict(_outside(value)))
        elif inspect.getattr_static(value, "__wrapped__", None) is not None:
            yield value.__wrapped__  # Under a library's decorator.
        elif inspect.isroutine(value):
            yield getattr(value, "__name__", "")
        elif kind.__module__.split(".")[0] in PACKAGES and hasattr(kind, "identity"):
            yield value.identity
        elif hasattr(kind, "__array__"):
            yield from self._array(value)
        else:
            yield from (kind, _state(value))

    def _array(self, value: Any) -> Iterator[Any]:
        if hasattr(value, "is_floating_point"):  # A tensor, whose type numpy may lack.
            import torch

            tensor = value.detach().cpu().to_dense()
            yield str(tensor.dtype), tuple(tensor.shape)
            self.sha.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
            return
        import numpy as np

        array = np.asarray(value)
        yield str(array.dtype), array.shape
        if array.dtype.hasobject:
            yield array.tolist()
        else:
            self.sha.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _state(value: Any) -> dict[str, Any]:
    """What defines an object. Of a library's, that is its public settings and arrays."""
    state = getattr(value, "__dict__", {})
    if hasattr(type(value), "named_parameters"):
        public = {key: item for key, item in state.items() if not key.startswith("_")}
        return {key: state[key] for key in ("_parameters", "_buffers", "_modules")} | public
    if is_users_module(type(value).__module__):
        slots = getattr(type(value), "__slots__", ())
        return {name: getattr(value, name, None) for name in slots} | dict(state)
    return {
        key: item
        for key, item in state.items()
        if not key.startswith("_")
        and (isinstance(item, (*_SCALARS, tuple)) or hasattr(type(item), "__array__"))
    }


def _own(function: FunctionType) -> list[Any]:
    """The code, without comments or layout. Source outlasts a change of Python; bytecode not."""
    code: Any = function.__code__
    with contextlib.suppress(OSError, SyntaxError, IndexError):
        code = (_lambda if code.co_name == "<lambda>" else _definition)(code) or code
    return [code, function.__defaults__, function.__kwdefaults__]


def _definition(code: CodeType) -> str | None:
    tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    if not (isinstance(tree, ast.FunctionDef) and tree.name == code.co_name):
        return None
    tree.body = tree.body[bool(ast.get_docstring(tree)) :]
    return ast.unparse(tree)


def _lambda(code: CodeType) -> str | None:
    """The innermost one whose body holds all the instructions: a line may have several."""
    spans = [span for span in code.co_positions() if span[3]]
    source = "".join(linecache.getlines(code.co_filename))

    def holds(body: Any) -> bool:
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return all(start <= (a, c) and (b, d) <= end for a, b, c, d in spans)

    on_line = [node for node in _lambdas(source) if node.lineno == code.co_firstlineno]
    around = on_line if len(on_line) == 1 else [n for n in on_line if spans and holds(n.body)]
    # Python 3.11 writes `lambda : x`.
    return ast.unparse(around[-1]).replace("lambda :", "lambda:") if around else None


@functools.lru_cache(32)
def _lambdas(source: str) -> list[ast.Lambda]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda)]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _outside(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals, enclosed variables and user's modules that a function reads."""
    code = function.__code__
    found = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    instructions = list(_instructions(code))
    for step in instructions:
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
            found[step.argval] = function.__globals__[step.argval]
        elif step.opname == "IMPORT_NAME" and (source := _users_source(step.argval)):
            found[step.argval] = source
    attributes = sorted({s.argval for s in instructions if s.opname in _ATTRIBUTE_LOADS})
    for name, value in found.items():
        if name != "__file__":
            yield name, _used(value, attributes)


def _used(value: Any, attributes: list[str], depth: int = 4) -> Any:
    """In place of one of the user's modules, the parts of it that are named."""
    if not (depth and isinstance(value, ModuleType) and is_users_module(value.__name__)):
        return value
    return {k: _used(vars(value)[k], attributes, depth - 1) for k in attributes if k in vars(value)}


def _users_source(module: str) -> str | None:
    """The code of a module that a function imports when it runs, if that is the user's."""
    try:
        spec = importlib.util.find_spec(module.split(".")[0])
        if spec and "." in module and (not spec.origin or is_users_file(spec.origin)):
            spec = importlib.util.find_spec(module)
        if spec and spec.origin and spec.origin.endswith(".py") and is_users_file(spec.origin):
            return ast.unparse(ast.parse(Path(spec.origin).read_bytes()))
    except (ImportError, ValueError, SyntaxError):
        pass  # The trial will report it.
    return None
