"""Reading a benchmark's pickles as plain data. No name in a file is ever imported or called."""

import bz2
import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np

from raynas.errors import InputError

TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # The first pickle of a file in torch's older format.


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # The byte order.


def _scalar(dtype: _Dtype, raw: bytes) -> Any:
    return np.frombuffer(raw, dtype.code).item()  # numpy makes no objects from a buffer.


class _Skipped:
    """Stands in for an object that no column needs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    **{f"builtins.{kind.__name__}": kind for kind in (set, frozenset, dict, list, float, int)},
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # How protocol 2 holds bytes.
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "uninas":
            return type(name, (_Skipped,), {})
        whole = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if whole not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {whole[:100]}, which is not plain data")
        # A pickle can set attributes on what it is given, so each gets a wrapper of its own.
        return lambda *arguments: _ALLOWED[whole](*arguments)


def load(path: Path) -> Any:
    """A pickle, also under bzip2 or as `torch.save` writes one."""
    try:
        if path.suffix.lower() in (".pbz2", ".bz2"):
            with io.BufferedReader(bz2.BZ2File(path)) as packed:
                return _first(packed)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                name = next((n for n in archive.namelist() if n.endswith("data.pkl")), "data.pkl")
                return _first(archive.open(name))
        with path.open("rb") as file:
            return _first(file)
    except Exception as error:  # A damaged pickle raises nearly anything.
        cause = str(error) or type(error).__name__
        raise InputError(f"{path} cannot be read as a benchmark's pickle: {cause}") from None


def _first(file: IO[bytes]) -> Any:
    found = _Unpickler(file).load()
    if isinstance(found, int) and found == TORCH_MAGIC:
        _, _, found = (_Unpickler(file).load() for _ in range(3))  # After a version and a system.
    return found
