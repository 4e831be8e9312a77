"""Converts other libraries' distributions in a Tune dict to Tune's domains, or refuses them."""

import functools
import math
from collections import deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from raynas.errors import InputError
from raynas.input_limits import check_choices

# By the modules of their classes, so that none of these libraries is imported.
_LIBRARIES = {
    "optuna.distributions": "Optuna",
    "scipy.stats._distn_infrastructure": "SciPy",
    "scipy.stats._distribution_infrastructure": "SciPy",
    "hyperopt.pyll": "Hyperopt",
    "skopt.space": "scikit-optimize",
    "ConfigSpace": "ConfigSpace",
    "nevergrad.parametrization": "Nevergrad",
    "ax.core.parameter": "Ax",
    "flaml.tune.sample": "FLAML",
    "syne_tune.config_space": "Syne Tune",
    "nni.mutable": "NNI",
}
MOST_EXAMINED = 20_000  # Objects inside one constant, which may be a whole data set.


def as_domain(value: Any, key: str) -> Any:
    """Tune's equivalent of another library's distribution. Any other value stays as it is."""
    library = _library_of(value)
    if library is None:
        return value
    convert = {"Optuna": _from_optuna, "SciPy": _from_scipy}.get(library)
    if convert and (domain := convert(value)) is not None:
        return domain
    name = getattr(getattr(value, "dist", None), "name", type(value).__name__)
    raise InputError(
        f"{key}: raynas cannot search this {name} from {library}. Write it as tune.uniform, "
        "tune.loguniform, tune.randint, tune.choice or tune.sample_from. If it is meant as a "
        "constant, make it inside the trial",
        argument="space",
    )


def with_domains(node: Any, key: str = "") -> Any:
    """Apply `as_domain` throughout a Tune dict, for a plain `tune.Tuner`."""
    if isinstance(node, dict):
        items = {name: with_domains(item, str(name)) for name, item in node.items()}
        return node if all(items[name] is item for name, item in node.items()) else items
    if type(node) in (list, tuple):
        return type(node)(with_domains(item, key) for item in node)
    return as_domain(node, key)


def is_grid(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"grid_search"}


def refuse_domains_inside(constant: Any, key: str) -> None:
    """Only dicts, lists and tuples are searched. A domain in another object is never sampled."""
    from ray.tune.search.sample import Domain

    for item in contents(constant):
        if isinstance(item, Domain) or is_grid(item) or _library_of(item):
            raise InputError(
                f"{key}: this {type(constant).__name__} holds a value to search, and only dicts, "
                "lists and plain tuples are searched. Write it as a dict, and make the "
                f"{type(constant).__name__} from that in the trial",
                argument="space",
            )


def contents(value: Any) -> Iterator[Any]:
    """The value, and what its containers and public attributes hold, the nearest first."""
    waiting, seen = deque([value]), {id(value): value}
    while waiting:
        yield (holder := waiting.popleft())
        for item in _held(holder):
            if len(seen) >= MOST_EXAMINED:
                break
            if id(item) not in seen:
                seen[id(item)] = item
                waiting.append(item)


def _held(value: Any) -> Iterator[Any]:
    if isinstance(value, str | int | float | type | ModuleType | FunctionType):
        return
    if isinstance(value, dict):
        yield from dict.values(value)
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from value
    elif isinstance(value, functools.partial):
        yield from (*value.args, *value.keywords.values())
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from value.flat
    elif isinstance(value, Mapping) and not hasattr(value, "__dict__"):
        yield from value.values()
    # Other mappings may load their values when read, so they count by their attributes.
    state: Any = object.__getstate__(value)
    for attributes in state if isinstance(state, tuple) else [state]:
        for name, item in (attributes or {}).items():
            if isinstance(value, Mapping) or not str(name).startswith("_"):
                yield item


def _library_of(value: Any) -> str | None:
    if isinstance(value, dict) and value.keys() == {"_type", "_value"}:
        return "NNI"
    return _library_of_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _library_of_class(kind: type) -> str | None:
    for base in kind.__mro__:
        for module, library in _LIBRARIES.items():
            if f"{base.__module__}.".startswith(f"{module}."):
                return library
    return None


def _from_optuna(given: Any) -> Any:
    """Both bounds are included, and steps count from the lower one."""
    from optuna import distributions
    from ray import tune

    if isinstance(given, distributions.CategoricalDistribution):
        return tune.choice(list(given.choices))
    if not isinstance(given, distributions.IntDistribution | distributions.FloatDistribution):
        return None
    low: Any = given.low
    high: Any = given.high
    step: Any = given.step
    is_whole = isinstance(given, distributions.IntDistribution)
    if is_whole and step == 1:
        return (tune.lograndint if given.log else tune.randint)(low, high + 1)
    if step is None:
        return (tune.loguniform if given.log else tune.uniform)(low, high)
    first, last, stride = (Decimal(str(number)) for number in (low, high, step))
    if first % stride == 0:
        return (tune.qrandint if is_whole else tune.quniform)(low, high, step)
    count = round((last - first) / stride) + 1  # Tune's steps count from 0.
    check_choices(1, count)
    return tune.choice([type(step)(first + place * stride) for place in range(count)])


def _from_scipy(given: Any) -> Any:
    from ray import tune

    name = getattr(getattr(given, "dist", None), "name", None)
    if name not in ("uniform", "loguniform", "reciprocal", "randint", "norm"):
        return None
    bounds = given.support()
    if any(getattr(bound, "ndim", 0) or math.isnan(bound) for bound in bounds):
        return None
    low, high = map(float, bounds)
    if name == "norm":
        return tune.randn(float(given.mean()), float(given.std()))
    if name == "randint":
        return tune.randint(int(low), int(high) + 1)
    if name == "uniform":
        return tune.uniform(low, high)
    is_unshifted = low > 0 and math.isclose(given.median(), math.sqrt(low * high))
    return tune.loguniform(low, high) if is_unshifted else None
