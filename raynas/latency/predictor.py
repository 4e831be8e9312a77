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
from raynas.system import extras
from raynas.system.progress import duration, say


class Predictor:
    """The cost function of a `Latency`: it predicts a config's milliseconds from a latency table.

    The table is read or profiled on first use, which never happens in a worker.
    """

    def __init__(self, metric: str, latency: Latency, space: Space, folder: Path) -> None:
        if space.family is None:
            raise InputError(
                f"costs: {metric} needs a space of networks, such as macro() or shrink(model)",
                argument="costs",
            )
        if space.family.has_int8 and (latency.runtime, latency.device) != ("onnxruntime", "cpu"):
            raise InputError(
                f"costs: INT8 files are for ONNX Runtime on a CPU, and {metric} is for "
                f'{latency.runtime} on {latency.device}. Give shrink precisions=["fp32"]',
                argument="costs",
            )
        if latency.runtime == "onnxruntime" and latency.table is None:
            extras.require("onnxruntime", f"costs: {metric}")
        self.metric, self.latency, self.family = metric, latency, space.family
        self.instances = StageInstances(space.family, latency.batch)
        name = "" if metric == "latency_ms" else "-" + re.sub(r"\W", "_", metric)
        self.path = folder / f"latency{name}.csv"

    def __call__(self, config: Config) -> float:
        return self.table.predict(self.instances.of(config))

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
        """Read or profile the table, before anything else loads the machine."""
        _ = self.table

    def set_aside(self) -> None:
        """Rename the run's table so that it is profiled again, as the layers may have changed."""
        if self.path.exists():
            self.path.replace(self.path.with_suffix(".csv.old"))

    def dry_run(self) -> str:
        """For `raynas check`: use the table or a few seconds of timing, and say which."""
        if table := self._existing():
            self.table = table
            return f"{self.metric}: from {table.name}, measured on {table.device}"
        self.table = profiling.profile(self.instances, self.latency, profiling.ROUGH)
        most = duration(profiling.FULL.stage_seconds + profiling.FULL.network_seconds)
        return (
            f"{self.metric}: a rough estimate for {self.latency.setting}, on {self.table.device}. "
            f"The search first profiles this machine, for at most about {most}"
        )

    def profile(self, path: Path) -> Table:
        device = timing.require_device(self.latency)
        say(f"Profiling {self.latency.setting}, on {device}. Keep this machine idle meanwhile")
        started, partial = time.monotonic(), path.with_suffix(".partial")
        table = profiling.profile(self.instances, self.latency, partial_file=partial)
        table.write(path)
        partial.unlink(missing_ok=True)
        rest = ". The space has more, which will be estimated from these" if table.is_sample else ""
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
        name, latency, wanted = table.name, self.latency, self.instances.input
        fix = "Give Latency the same, or make the table again with `raynas profile`"
        if table.runtime in RUNTIMES and table.runtime != latency.runtime:
            raise InputError(f"{name} is for runtime={table.runtime!r}. {fix}", argument="table")
        if table.threads not in (None, latency.threads):
            raise InputError(f"{name} is for threads={table.threads}. {fix}", argument="table")
        if table.network and key("", table.network.input) != key("", wanted):
            raise InputError(
                f"{name} is for inputs of {table.network.input}, and has no times for this "
                f"search's {wanted} (the batch comes first). Make it again with `raynas profile` "
                "and this config",
                argument="table",
            )
        configs = itertools.islice(self.instances.configs(), 3)
        first = (instance for config in configs for instance in self.instances.of(config))
        needed = list(dict.fromkeys(first) if table.is_sample else self.instances.trace())
        if changed := next(filter(table.is_outdated, needed), None):
            raise InputError(
                f"{name} has other macs or params for {changed} than that stage has, so its "
                "time is that of other layers. Make the table again with `raynas profile` and this "
                "config, or empty those two columns if the times hold",
                argument="table",
            )
        can_estimate = all(instance.is_int8 in table.estimates for instance in needed)
        if table.is_sample and can_estimate and any(map(table.entry_of, needed)):
            return
        if missing := [instance for instance in needed if not table.entry_of(instance)]:
            raise table.lacks(missing)
