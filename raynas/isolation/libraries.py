"""Telling values that a trial may change from libraries' loggers, locks, clients and handles."""

import functools
import io
import sys
from typing import Any

from raynas.system.shadowing import PACKAGES
from raynas.tracking.user_code import is_users_module

# Objects of these packages stand for something outside the process, or belong to the search.
_SERVICES = tuple(
    f"{name}."
    for name in """
        _io _pytest _socket _ssl _thread aim asyncio boto3 botocore clearml comet_ml concurrent
        filelock greenlet grpc http httpx logging loguru matplotlib mlflow mmap multiprocessing
        neptune optuna os queue _queue ray requests rich selectors socket sqlite3 ssl subprocess
        tempfile tensorboard tensorboardX threading torch.distributed.distributed_c10d
        torch.utils.tensorboard tqdm typing unittest urllib3 wandb weakref
    """.split()  # noqa: SIM905
)
_MODELS = "torch", "torchvision", "sklearn", "pandas", "numpy", "argparse", "types", "collections"
_DEPTH = 4


def is_left_alone(value: Any) -> bool:
    """Whether the object is neither copied nor restored."""
    kind: Any = type(value)
    return _is_service(kind) or (_may_be_client(kind) and _holds_service(value, _DEPTH))


def is_users_class(kind: type) -> bool:
    module = str(vars(kind).get("__module__", "builtins"))
    if module not in sys.modules:  # As for a class that was sent to a worker by value.
        return True
    names = getattr(sys.modules[module], "__dict__", {})
    has_no_file = not names.get("__file__") and not names.get("__spec__") and "." not in module
    return has_no_file or is_users_module(module)


@functools.lru_cache(4096)
def _is_service(kind: type) -> bool:
    modules = [f"{base.__module__}." for base in kind.__mro__]
    # A dataset or a class of the user's often derives from typing's `Generic` or `Protocol`.
    modules[1:] = [module for module in modules[1:] if module != "typing."]
    own = tuple(f"{package}." for package in PACKAGES)
    is_ours = modules[0].startswith(own) or any(name.startswith("raynas.") for name in modules)
    in_library = (name.startswith(_SERVICES) and not is_users_module(name[:-1]) for name in modules)
    return is_ours or issubclass(kind, io.IOBase) or any(in_library)


@functools.lru_cache(4096)
def _may_be_client(kind: type) -> bool:
    packages = {str(base.__module__).split(".")[0] for base in kind.__mro__}
    return packages != {"builtins"} and packages.isdisjoint(_MODELS) and not is_users_class(kind)


def _holds_service(value: Any, depth: int) -> bool:
    """A client of any other package is known by its lock, socket or connection."""
    kind: Any = type(value)
    if kind in (list, tuple, dict):
        children = list(value.values() if kind is dict else value)[:20]
    elif _is_service(kind):
        return not kind.__module__.startswith(("logging", "typing", "weakref"))
    else:
        children = list(attributes(value).values()) if _may_be_client(kind) else []
    return depth > 0 and any(_holds_service(child, depth - 1) for child in children)


def attributes(value: Any) -> dict[str, Any]:
    """An object's `__dict__`, without running its `__getattr__`."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}
