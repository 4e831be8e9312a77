"""The state of a user's trial as bytes, which travel to the run directory and back."""

import io
import pickle
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from raynas.errors import InputError, listing


def dumped(state: Any) -> bytes:
    import torch

    file = io.BytesIO()
    torch.save(state, file)
    try:  # A state that will not load must fail now, not when it is needed.
        loaded(file.getvalue(), "meta")
    except pickle.UnpicklingError:
        file.seek(0)
        with torch.serialization.safe_globals(_harmless()):
            others = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        raise InputError(
            f"state_dict() holds {listing(others) or 'objects'}. A checkpoint is data, so that "
            "loading it runs no code: give tensors, arrays, numbers and text, in dicts and lists"
        ) from None
    return file.getvalue()


def loaded(state: bytes, device: str | None = None) -> Any:
    import torch

    device = device or (None if torch.cuda.is_available() else "cpu")
    with torch.serialization.safe_globals(_harmless()):
        return torch.load(io.BytesIO(state), map_location=device, weights_only=True)


def _harmless() -> list[Any]:
    """What torch's reader of plain data may make, beyond its own list."""
    import numpy as np

    rebuilders = [value.__reduce__()[0] for value in (np.zeros(1), np.float64(0))]
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDUS"]
    containers = [list, dict, frozenset, range, bytes, type(Path())]
    return [np.ndarray, np.dtype, *rebuilders, *dtypes, *containers]


def zipped(folder: str) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        for path in sorted(Path(folder).rglob("*")):
            archive.write(path, path.relative_to(folder))
    return file.getvalue()


def unzipped(state: bytes, stack: ExitStack) -> Any:
    """A `tune.Checkpoint`, whose files last as long as the stack."""
    from ray import tune

    folder = stack.enter_context(tempfile.TemporaryDirectory())
    with zipfile.ZipFile(io.BytesIO(state)) as archive:
        archive.extractall(folder)
    return tune.Checkpoint.from_directory(folder)
