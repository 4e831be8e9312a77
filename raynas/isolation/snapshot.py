"""All that the user's code can reach, recorded once and restored in place after each trial."""

import array
import functools
import gc
import operator
import os
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from raynas.isolation.buffers import Backups, Restore
from raynas.isolation.configs import PLAIN
from raynas.isolation.containers import KINDS, Containers
from raynas.isolation.libraries import attributes, is_left_alone, is_users_class
from raynas.system.imports import is_instance
from raynas.tracking import collectors
from raynas.tracking.user_code import is_users_file, is_users_function, names_in, outside_variables

_MISSING = object()
_HEAP_TYPE = 1 << 9
_OF_PYTHON = {"__annotations__", "__dataclass_fields__", "__slotnames__", "_abc_impl"}
_NEUTRAL = "builtins", "abc", "typing"
_CACHED = type(functools.cache(print))
# What these hold is reached through the named attributes.
_HOLDERS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Snapshot:
    """Records the state of objects, and restores it in place so that references stay valid.

    `add` follows attributes, items, closures and the globals of the user's functions. For each
    mutable object it keeps a function that undoes any change, and `restore` calls them all.
    """

    def __init__(self) -> None:
        collectors.forget_unused()
        self.reached: dict[int, Any] = {}  # By id. Holding the objects keeps their ids unique.
        self._containers = {kind: Containers(kind) for kind in KINDS}
        self._restores: list[Restore] = [each.restore for each in self._containers.values()]
        self._collectors: list[collectors.Collector] = []
        self._backups = Backups()

    def add(self, root: Any) -> None:
        """Record an object and all that it leads to, unless that is recorded already."""
        waiting = [(root, True)]
        while waiting:
            value, is_users = waiting.pop()
            if id(value) in self.reached or type(value) in PLAIN:
                continue
            self.reached[id(value)] = value
            children = [x for x in self._record(value, is_users) if type(x) not in PLAIN]
            if children:
                is_users = _holds_users_values(value, is_users)
                waiting += [(child, is_users) for child in children]

    def empty_collectors(self) -> None:
        for collector in self._collectors:
            collector.lend()

    def restore(self) -> None:
        for restore in self._restores:
            restore()

    def close(self) -> None:
        self._backups.close()

    def _record(self, value: Any, is_users: bool) -> Iterable[Any]:
        """Record the object's own state, and give the objects that it holds."""
        kind = type(value)
        if kind in (tuple, frozenset):
            return value
        if kind is list and is_users and (not value or collectors.is_collector(value)):
            self._collectors.append(collectors.Collector(value))
            self._restores.append(self._collectors[-1].restore)
            return ()
        if kind in (dict, list, set):
            return self._containers[kind].add(value)
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, PurePath | np.generic | np.dtype) or is_left_alone(value):
            return ()
        if is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series"):
            return [kind, *self._table(value)]
        return [kind, *self._instance(value), *self._contents(value)]

    def _variables(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        saved = {name: namespace.get(name, _MISSING) for name in names}

        def restore() -> None:
            for name, value in saved.items():
                if value is _MISSING:
                    namespace.pop(name, None)
                else:
                    namespace[name] = value

        self._restores.append(restore)

    def _slot(self, owner: Any, member: Any) -> Any:
        """A slot or a closure's cell, which may be unset."""

        def read() -> Any:
            try:
                return member.__get__(owner)
            except (AttributeError, ValueError):
                return _MISSING

        def restore() -> None:
            if read() is saved:
                return
            if saved is _MISSING:
                member.__delete__(owner)
            else:
                member.__set__(owner, saved)

        saved = read()
        self._restores.append(restore)
        return saved

    def _module(self, module: types.ModuleType) -> list[Any]:
        names = vars(module)
        if not _is_users(module):
            return []
        saved = {name: value for name, value in names.items() if not name.startswith("__")}
        self._variables(names, saved)

        def remove_added() -> None:
            for name in names.keys() - saved.keys():
                if not (name.startswith("__") or isinstance(names[name], types.ModuleType)):
                    del names[name]

        self._restores.append(remove_added)
        return list(saved.values())

    def _function(self, function: types.FunctionType) -> list[Any]:
        cells = function.__closure__ or ()
        if not is_users_function(function):  # It may be a decorator around one that is.
            enclosed = [item for cell in cells for item in gc.get_referents(cell)]
            return [vars(function).get("__wrapped__"), *filter(is_users_function, enclosed)]
        for cell in cells:
            self._slot(cell, vars(types.CellType)["cell_contents"])
        variables = outside_variables(function)
        assigned = names_in(function.__code__, "STORE_GLOBAL", "DELETE_GLOBAL")
        self._variables(function.__globals__, [*variables.keys() & function.__globals__, *assigned])
        held = vars(function), function.__defaults__, function.__kwdefaults__
        return [*variables.values(), *_imported_modules(function), *held]

    def _class(self, kind: type) -> list[Any]:
        if not is_users_class(kind):
            return []
        saved = dict(vars(kind))

        def restore() -> None:
            now = vars(kind)
            if len(now) != len(saved) or not all(map(operator.is_, now.values(), saved.values())):
                for name in now.keys() - saved.keys():
                    type.__delattr__(kind, name)
                for name, value in saved.items():
                    if now.get(name, _MISSING) is not value:
                        type.__setattr__(kind, name, value)

        self._restores.append(restore)
        return [*kind.__bases__, *(x for name, x in saved.items() if name not in _OF_PYTHON)]

    def _instance(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if (names := attributes(value)) is attributes(value):  # Else it has no `__dict__`.
            yield names
        for base in kind.__mro__:
            for name in _HOLDERS.get(base, ()):
                yield getattr(value, name)
            if "__slots__" in vars(base):
                for member in vars(base).values():
                    if isinstance(member, types.MemberDescriptorType):
                        yield self._slot(value, member)
        if kind.__dictoffset__ and kind.__flags__ & _HEAP_TYPE:

            def restore() -> None:
                if type(value) is not kind:  # As a lazy layer's is, once it has run.
                    object.__setattr__(value, "__class__", kind)
                if attributes(value) is not names:
                    object.__setattr__(value, "__dict__", names)

            self._restores.append(restore)

    def _contents(self, value: Any) -> Iterable[Any]:
        """What objects hold outside their attributes."""
        kind = type(value)
        for base in KINDS:
            if issubclass(kind, base):
                return self._containers[base].add(value)
        if issubclass(kind, tuple | frozenset):
            return list(value)
        if issubclass(kind, np.ndarray):
            return self._array(value)
        if is_instance(value, "torch", "Tensor"):
            return self._tensor(value)
        if kind is _CACHED:
            return self._cache(value)
        if kind is types.MappingProxyType:
            return list(value.values())
        if issubclass(kind, np.random.Generator):
            return [value.bit_generator]
        if is_instance(value, "torch", "UntypedStorage") and value.data_ptr():
            self._restores.append(self._backups.of_storage(value))
        elif issubclass(kind, bytearray | array.array):
            self._put_back(functools.partial(value.__setitem__, slice(None)), value[:])
        elif issubclass(kind, np.random.BitGenerator):
            self._put_back(functools.partial(setattr, value, "state"), value.state)
        elif issubclass(kind, np.random.RandomState):
            self._put_back(value.set_state, value.get_state(legacy=False))
        elif is_instance(value, "torch", "Generator"):
            self._put_back(value.set_state, value.get_state())
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            self._put_back(value.setstate, value.getstate())
        return ()

    def _put_back(self, setter: Callable[[Any], Any], state: Any) -> None:
        self._restores.append(functools.partial(setter, state))

    def _array(self, value: np.ndarray) -> Iterable[Any]:
        shape = value.shape

        def restore_shape() -> None:
            if value.shape != shape:
                value.resize(shape, refcheck=False)

        self._restores.append(restore_shape)
        if isinstance(value.base, np.ndarray) or is_instance(value.base, "torch", "Tensor"):
            return [value.base]
        if isinstance(value, np.memmap) or not (value.flags.writeable and value.size):
            return ()  # A mapped file is shared, like any file with an absolute path.
        if value.dtype.hasobject:
            self._put_back(functools.partial(np.copyto, value), value.copy())
            return list(value.flat) if value.dtype == object else ()
        self._restores.append(self._backups.of_array(value))
        return ()

    def _tensor(self, tensor: Any) -> list[Any]:
        torch = sys.modules["torch"]
        if torch.nn.parameter.is_lazy(tensor):
            self._put_back(functools.partial(setattr, tensor, "data"), tensor.data)
            return []
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            return []
        data, is_leaf, trains = tensor.data, tensor.is_leaf, tensor.requires_grad
        gradient = tensor.grad if is_leaf else None
        hooks = dict(tensor._backward_hooks or {})

        def restore() -> None:
            if is_leaf and not tensor.is_leaf:
                tensor.detach_()
            is_alike = tensor.device == data.device and tensor.dtype == data.dtype
            if not (is_alike and tensor.is_set_to(data)):
                tensor.data = data
            if is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient
            if is_leaf and tensor.requires_grad != trains:
                tensor.requires_grad_(trains)
            for key in (tensor._backward_hooks or {}).keys() - hooks.keys():
                del tensor._backward_hooks[key]

        self._restores.append(restore)
        return [data.untyped_storage(), gradient]

    def _table(self, table: Any) -> list[Any]:
        """A shallow copy is enough from pandas 3 on, which copies shared columns on a write."""
        saved = table.copy(deep=False)

        def restore() -> None:
            table._update_inplace(saved.copy(deep=False))
            table.attrs = saved.attrs
            if table.ndim == 1:
                table.name = saved.name

        self._restores.append(restore)
        is_old = int(sys.modules["pandas"].__version__.split(".")[0]) < 3
        return [block.values for block in saved._mgr.blocks if is_old or block.dtype == object]

    def _cache(self, cached: Any) -> list[Any]:
        """A result that one trial has cached, and perhaps trained, must not reach the next."""
        if not is_users_function(cached.__wrapped__):
            return []
        misses = cached.cache_info().misses

        def restore() -> None:
            nonlocal misses
            if cached.cache_info().misses != misses:
                cached.cache_clear()
                misses = 0

        self._restores.append(restore)
        held = gc.get_referents(cached)
        results = [item for part in held if type(part) is dict for item in part.values()]
        return [item for item in [*held, *results] if type(item) is not dict]


def _is_users(module: types.ModuleType) -> bool:
    names = vars(module)
    if file := names.get("__file__"):
        return os.path.isabs(file) and is_users_file(file)
    folders = names.get("__path__", ()) if type(module) is types.ModuleType else ()
    return any(is_users_file(f"{folder}/_.py") for folder in folders)


def _holds_users_values(value: Any, is_users: bool) -> bool:
    """Whether an empty list in it is the user's, and not a part of some library's object."""
    kind = type(value)
    if kind.__module__ in ("builtins", "collections", "functools", "argparse", "types"):
        return is_users or kind in (types.FunctionType, types.ModuleType, type)
    return all(base.__module__ in _NEUTRAL or is_users_class(base) for base in kind.__mro__)


def _imported_modules(function: types.FunctionType) -> Iterator[types.ModuleType | None]:
    """The loaded modules that the imports inside a function may stand for."""
    package = function.__globals__.get("__package__")
    for name in names_in(function.__code__, "IMPORT_NAME"):
        yield from map(sys.modules.get, (name, name.split(".")[0], f"{package}.{name}".rstrip(".")))
