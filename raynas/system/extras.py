"""The packages that only some features need, and the extra that installs each."""

import importlib.util
import sys
from collections.abc import Callable

from raynas.errors import InputError

EXTRAS = {
    "onnx2pytorch": "onnx-import",
    "onnxruntime": "onnx",
    "optuna": "optuna",
    "torchvision": "vision",
}
_NOTES = {
    "onnxruntime": ". For a GPU, install onnxruntime-gpu instead",
    "torchvision": ". To keep your torch, install the torchvision that goes with it instead",
}


def has(package: str) -> bool:
    return bool(sys.modules.get(package) or importlib.util.find_spec(package))


def stand_in(package: str, name: str) -> Callable[..., None]:
    """For a class that cannot be imported without the package."""
    return lambda *_, **__: require(package, name)


def require(package: str, feature: str) -> None:
    if not has(package):
        raise InputError(
            f"{feature} needs {package}: pip install 'raynas[{EXTRAS[package]}]'"
            + _NOTES.get(package, "")
        )
