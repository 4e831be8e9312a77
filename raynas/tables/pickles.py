"""Reading a benchmark's pickles as plain data. No name in a file is ever imported or called."""

import bz2
import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

from raynas.errors import InputError
from raynas.system.pickles import Record, RestrictedUnpickler, from_buffer

TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # The first pickle of a file in torch's older format.


def _scalar(dtype: Record, raw: bytes) -> Any:
    return from_buffer(raw, dtype).item()


_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    **{f"builtins.{kind.__name__}": kind for kind in (set, frozenset, dict, list, float, int)},
    "numpy.dtype": Record,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
}


def _stand_in(module: str, name: str) -> Any:
    if module.partition(".")[0] == "uninas":  # No column needs these objects.
        return Record
    whole = f"{module.replace('__builtin__', 'builtins')}.{name}"
    if whole not in _ALLOWED:
        raise pickle.UnpicklingError(f"it refers to {whole[:100]}, which is not plain data")
    return _ALLOWED[whole]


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
    found = RestrictedUnpickler(file, _stand_in).load()
    if isinstance(found, int) and found == TORCH_MAGIC:  # A version and a system come first.
        _, _, found = (RestrictedUnpickler(file, _stand_in).load() for _ in range(3))
    return found
