"""Taking `tune.with_parameters` and `tune.with_resources` off a trainable.

The first keeps its values in the Ray that was running, and a search may start and end its own.
"""

import inspect
import sys
import weakref
from typing import Any

from raynas.errors import InputError

_WRAPPERS = "ray.tune.trainable.util"
_parameters: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def unwrapped(code: Any) -> tuple[Any, dict[str, Any], dict[str, float]]:
    """The user's own function or class, its keyword arguments, and the resources it asks for."""
    needs = _needs(code)
    parameters: dict[str, Any] = {}
    while getattr(code, "__module__", None) == _WRAPPERS:
        wrapper = vars(code).get("setup") if isinstance(code, type) else code
        enclosed = inspect.getclosurevars(wrapper).nonlocals if wrapper else {}
        if "parameter_registry" in enclosed and code not in _parameters:
            registry, prefix = enclosed["parameter_registry"], enclosed["prefix"]
            _parameters[code] = {key: registry.get(prefix + key) for key in enclosed["keys"]}
        parameters |= _parameters.get(code, {})
        code = code.__base__ if isinstance(code, type) else enclosed["trainable"]
    return code, parameters, needs


def _needs(code: Any) -> dict[str, float]:
    if "ray.tune" not in sys.modules:
        return {}
    asked = getattr(code, "_resources", None)
    try:
        if hasattr(code, "default_resource_request"):
            asked = code.default_resource_request({})
        total = {} if asked is None else asked.required_resources
    except (LookupError, AttributeError):
        raise InputError(
            "trial: its resources depend on the config, and all workers are alike. Give Search "
            "`cpus` and `gpus` instead",
            argument="trial",
        ) from None
    return {"cpus": total.get("CPU", 0), "gpus": total.get("GPU", 0)} if total else {}
