"""Real inputs for a network, as arrays from a file or from memory."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from raynas.errors import InputError

Arrays = dict[str, np.ndarray]


def read(given: Any) -> Arrays:
    """From a .npy or .npz file, an array or tensor, or a dict or tuple of them."""
    where = str(given) if isinstance(given, str | Path) else "inputs"
    if isinstance(given, str | Path):
        given = _load(Path(given).expanduser())
    if isinstance(given, tuple):
        given = {f"arr_{place}": value for place, value in enumerate(given)}
    named = given if isinstance(given, Mapping) else {"arr_0": given}
    arrays = {str(name): _array(value) for name, value in named.items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InputError(f"{where}: {name} holds {array.dtype}, not real numbers")
    if not arrays or not all(array.size for array in arrays.values()):
        raise InputError(f"{where} holds no values")
    return arrays


def _array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    return np.asarray(value)


def _load(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not a whole .npy or .npz file of numbers. Write one array with numpy.save, "
            "or several with numpy.savez. Pickled objects, such as a saved dict, are never loaded"
        ) from error


def batches(arrays: Arrays, size: int | None) -> Iterator[Arrays]:
    """They stay whole without a size, or if they do not agree on the number of examples."""
    lengths = {len(array) for array in arrays.values() if array.ndim}
    if size is None or len(lengths) != 1:
        yield arrays
        return
    for start in range(0, lengths.pop(), size):
        yield {k: x[start : start + size] if x.ndim else x for k, x in arrays.items()}
