"""A `Latency` in one search: finding or making its table, and predicting from it."""

import itertools
import re
import time
from functools import cached_property
from pathlib import Path

from raynas.errors import InputError
from raynas.latency import profiling, timing
from raynas.latency.cost import RUNTIMES, Latency
from raynas.latency.stage_instances import Config, StageInstances
from raynas.latency.table import Table, key, read
from raynas.spaces.space import Space
from raynas.system.progress import duration, say

MOST_NAMED = 5


class Predictor:
    """Nothing is read or timed until it is needed, which in a worker is never."""

    def __init__(self, metric: str, latency: Latency, space: Space, folder: Path) -> None:
        if space.family is None:
            raise InputError(
                f"costs: {metric} needs a space of networks, such as macro() or shrink(model)",
                argument="costs",
            )
        self.metric, self.latency, self.family = metric, latency, space.family
        self.pieces = StageInstances(space.family, latency.batch)
        name = "" if metric == "latency_ms" else "-" + re.sub(r"\W", "_", metric)
        self.path = folder / f"latency{name}.csv"

    def __call__(self, config: Config) -> float:
        return self.table.predict(self.pieces.of(config))

    @cached_property
    def table(self) -> Table:
        return self._existing() or self.profile(self.path)

    @property
    def is_local(self) -> bool:
        """Whether this machine can time what the table predicts."""
        return self.is_on(self.table.device) and self.table.runtime in (None, self.latency.runtime)

    def is_on(self, device: str) -> bool:
        here = timing.device_name(self.latency) or ""
        return here.lower().split() == device.lower().split()

    def prepare(self) -> None:
        """Have the table, before anything else loads the machine."""
        _ = self.table

    def set_aside(self) -> None:
        """The layers may have changed since this run profiled them, so it will do that again."""
        if self.path.exists():
            self.path.replace(self.path.with_suffix(".csv.old"))

    def dry_run(self) -> str:
        """Make do with a few seconds of timing if there is no table, and say which it is."""
        if table := self._existing():
            self.table = table
            return f"{self.metric}: from {table.name}, measured on {table.device}"
        self.table = profiling.profile(self.pieces, self.latency, profiling.ROUGH)
        most = duration(profiling.FULL.piece_seconds + profiling.FULL.network_seconds)
        return (
            f"{self.metric}: a rough estimate for {self.latency.setting}, on {self.table.device}. "
            f"The search first profiles this machine, for at most about {most}"
        )

    def profile(self, path: Path) -> Table:
        device = timing.require_device(self.latency)
        say(f"Profiling {self.latency.setting}, on {device}. Keep this machine idle meanwhile")
        started, table = time.monotonic(), profiling.profile(self.pieces, self.latency)
        table.write(path)
        rest = ". The space has more, which will be estimated from these" * table.is_sample
        say(f"Timed {len(table.entries):,} stages in {duration(time.monotonic() - started)}{rest}")
        return read(path)  # Rounded as a later run will find it.

    def _existing(self) -> Table | None:
        if self.latency.table:
            table = read(Path(self.latency.table))
            self._check(table)
            return table
        if not self.path.exists():
            return None
        table = read(self.path)
        try:
            self._check(table)
        except InputError:
            say(f"{self.path.name} in the run directory is for other settings or another space")
            return None
        return table

    def _check(self, table: Table) -> None:
        latency, wanted = self.latency, self.pieces.input
        fix = "Give Latency the same, or make the table again with `raynas profile`"
        if table.runtime in RUNTIMES and table.runtime != latency.runtime:
            raise InputError(
                f"{table.name} is for runtime={table.runtime!r}. {fix}", argument="table"
            )
        if table.threads not in (None, latency.threads):
            raise InputError(
                f"{table.name} is for threads={table.threads}. {fix}", argument="table"
            )
        if table.network and key("", table.network.input) != key("", wanted):
            raise InputError(
                f"{table.name} is for inputs of {table.network.input}, and has no times for this "
                f"search's {wanted} (the batch comes first). Make it again with `raynas profile` "
                "and this config",
                argument="table",
            )
        first = (p for c in itertools.islice(self.pieces.configs(), 3) for p in self.pieces.of(c))
        pieces = list(dict.fromkeys(first) if table.is_sample else self.pieces.trace())
        if changed := next(filter(table.is_outdated, pieces), None):
            raise InputError(
                f"{table.name} has other macs or params for {changed} than that stage has, so its "
                "time is that of other layers. Make the table again with `raynas profile` and this "
                "config, or empty those two columns if the times hold",
                argument="table",
            )
        if table.is_sample and table.can_estimate and any(map(table.has, pieces)):
            return
        if missing := list(
            itertools.islice(itertools.filterfalse(table.has, pieces), MOST_NAMED + 1)
        ):
            raise table.lacks(missing[:MOST_NAMED], more=len(missing) > MOST_NAMED)
