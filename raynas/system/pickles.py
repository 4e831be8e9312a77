"""Reading pickles as plain data. No name in a file is ever imported or called."""

import pickle
from collections.abc import Callable
from typing import IO, Any

import numpy as np


class Record:
    """Stands in for a class. It only keeps the arguments and the state that the pickle gives."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class RestrictedUnpickler(pickle.Unpickler):
    """`stand_in(module, name)` gives a harmless function or a `Record` class, or raises."""

    def __init__(
        self, file: IO[bytes], stand_in: Callable[[str, str], Any], encoding: str = "ASCII"
    ) -> None:
        super().__init__(file, encoding=encoding)
        self._stand_in = stand_in

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 holds bytes.
            return lambda text, _: text.encode("latin-1")
        found = self._stand_in(module, name)
        # A pickle can set attributes on what it is given, so it gets a subclass or a wrapper.
        if isinstance(found, type) and issubclass(found, Record):
            return type(name, (found,), {})
        return lambda *arguments: found(*arguments)


def from_buffer(content: bytes, dtype: Record) -> np.ndarray:
    """The values of a pickled array or scalar. numpy makes no objects from a buffer."""
    code, byte_order = as_text(dtype.arguments[0]), as_text(dtype.state[1])
    return np.frombuffer(content, np.dtype(code).newbyteorder(byte_order))  # type: ignore[arg-type]


def as_text(value: bytes | str) -> str:
    """Python 2's strings are read as bytes under `encoding="bytes"`."""
    return value.decode() if isinstance(value, bytes) else value
