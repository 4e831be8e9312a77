"""What a candidate goes through: data, super-net training and scoring."""

import importlib
from typing import Any

# Names load on first use, as `Command` and `Lookup` need no torch.
_MODULES = {
    "Command": "programs.command",
    "Data": "data.data",
    "Differentiable": "differentiable.strategy",
    "Lookup": "lookup",
    "Proxy": "proxy",
    "Subnet": "subnet",
    "Supernet": "supernet.supernet",
    "Train": "train",
    "cifar10": "data.datasets",
    "cifar100": "data.datasets",
    "digits": "data.datasets",
    "fashion_mnist": "data.datasets",
    "fine_tuned": "fine_tuning",
    "image_folder": "data.datasets",
    "imagenet": "data.datasets",
    "mnist": "data.datasets",
    "texts": "data.texts",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'trials' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trials.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
