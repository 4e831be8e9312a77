"""Neural architecture search and hyper-parameter tuning on Ray Tune."""

import importlib
from typing import Any

from raynas.system import extras
from raynas.system.shadowing import warn_of_hidden_packages

# Names load on first use: `raynas --help` stays quick, and scoring needs torch alone.
_MODULES = {
    "ASHA": "schedulers.asha",
    "Forecast": "schedulers.forecast",
    "PBT": "schedulers.pbt",
    "Allocate": "strategies.allocate",
    "Bayes": "strategies.bayes.strategy",
    "Annealing": "strategies.annealing",
    "Reinforce": "strategies.reinforce",
    "DDPG": "strategies.ddpg",
    "Optuna": "strategies.optuna",
    "OptunaSampler": "strategies.optuna_sampler",
    "Pymoo": "strategies.pymoo",
    "Strategy": "strategies.strategy",
    "TuneSearcher": "executors.ray.searcher",
    "Grid": "strategies.random_and_grid",
    "InputError": "errors",
    "Latency": "latency.cost",
    "NSGA2": "strategies.nsga2",
    "Random": "strategies.random_and_grid",
    "Results": "results",
    "Search": "search",
    "SearchError": "errors",
    "Space": "spaces.space",
    "Stage": "spaces.stage",
    "space": "spaces.decorator",
    "stats": "statistics.stats",
}
__all__ = [
    "ASHA",
    "DDPG",
    "NSGA2",
    "PBT",
    "Allocate",
    "Annealing",
    "Bayes",
    "Forecast",
    "Grid",
    "InputError",
    "Latency",
    "Optuna",
    "OptunaSampler",
    "Pymoo",
    "Random",
    "Reinforce",
    "Results",
    "Search",
    "SearchError",
    "Space",
    "Stage",
    "Strategy",
    "TuneSearcher",
    "space",
    "stats",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'raynas' has no attribute {name!r}")
    warn_of_hidden_packages()
    if name.startswith("Optuna") and not extras.has("optuna"):  # `import *` must still work.
        return extras.stand_in("optuna", name)
    return getattr(importlib.import_module(f"raynas.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
