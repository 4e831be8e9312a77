"""`Results`, which users read a run through."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raynas.errors import InputError
from raynas.goal import Row
from raynas.storage.directory import RunDirectory
from raynas.storage.history import History
from raynas.storage.run import Run
from raynas.system.progress import say

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import nn

    from raynas.engine.spec import SearchSpec
    from raynas.trained.loader import NetworkLoader


class Results(Run):
    """The rows of a run, its front, and the trained networks behind them.

    `Search.run` returns one, and `Results.load` reads one from a run directory.
    """

    def __init__(
        self, directory: RunDirectory, history: History, search: SearchSpec | None = None
    ) -> None:
        super().__init__(directory, history)
        self.search = search

    @classmethod
    def load(cls, path: Path | str, *, search: SearchSpec | None = None) -> Results:
        """Open a run directory. No code from it runs until `model` is called without `search`."""
        run = Run.open(path)
        return cls(run.directory, run.history, search)

    def __repr__(self) -> str:
        counts = f"{len(self.rows)} rows, {len(self.front)} on the front"
        return f"<Results of {self.directory.name}: {counts}>"

    def config(self, row: Row) -> dict[str, Any]:
        """The config as the row's trial received it: nested, with its constants and objects."""
        candidate = self.networks.plan.space.recorded(self._result(row).result.choices)
        if candidate is None:
            raise InputError(f"the space no longer has {self._name(row)}. Its row has the choices")
        return copy.deepcopy(candidate.config)

    @property
    def best_config(self) -> dict[str, Any]:
        """The config of `best`."""
        return self.config(self.best)

    def frame(self) -> DataFrame:
        """`rows` as a pandas `DataFrame`, whose index is the rows' numbers."""
        import pandas

        return pandas.DataFrame(self.rows, pandas.RangeIndex(1, len(self.rows) + 1))

    def model(self, row: Row | str) -> nn.Module:
        """The network with the weights and batch-norm statistics that earned the row's score."""
        network = self.networks.find(row)
        if network.is_int8:
            say("This is the network in FP32. `raynas export` gives the INT8 file that was scored")
        return network.module

    def own_model(self, row: Row | str) -> nn.Module:
        """Of a run of `shrink`: that network as an instance of the model's own class."""
        return self.networks.own_model(row)

    def best_network(self, at_most: Mapping[str, float]) -> Row:
        """A search that was given to `load` may have tighter limits than the run."""
        given = (self.search and self.search.at_most) or {}
        tighter = {name: min(bound, given.get(name, bound)) for name, bound in at_most.items()}
        return super().best_network({**given, **tighter})

    @cached_property
    def networks(self) -> NetworkLoader:
        from raynas.trained.loader import NetworkLoader

        return NetworkLoader(self.directory, self.history, self.search)
