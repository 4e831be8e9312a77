"""Calibrating and validating a graph, batch by batch, from the deepest cached outputs."""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raynas.networks.batch import tensors_in
from raynas.spaces.stage import Stage
from raynas.system import gpu
from trials.data.split import Split
from trials.scoring.cache import Cache, Heap
from trials.scoring.cuda_graphs import Graphs
from trials.scoring.graph import DATA, Call, Graph, Key
from trials.scoring.unit import Outputs, Unit, built

CALIBRATION, VALIDATION = "calibration", "validation"
MOST_UNIT_BYTES = 128 << 20
MOST_UNITS = MOST_STATISTICS = 2000
STREAMS = 4

Batches = tuple[Split, Sequence[Tensor]]  # A split, and the rows of each batch.
Values = dict[Key, Outputs]
Units = Mapping[Hashable, Unit]


@dataclass(eq=False)
class Passes:
    """Runs a graph's uncached calls: first to calibrate batch norm, then on validation batches.

    A batch goes through all its stages before the next, while it is in the processor's cache.
    """

    weights: Mapping[str, Tensor]
    device: torch.device
    cache: Cache
    splits: Mapping[str, Batches]  # `VALIDATION` and, if there is one, `CALIBRATION`.
    mixed_precision: bool

    def __post_init__(self) -> None:
        self._heap = Heap(self.cache.budget)
        self._units: OrderedDict[Hashable, Unit] = OrderedDict()
        self._statistics: OrderedDict[Key, list[Tensor]] = OrderedDict()
        is_gpu = self.device.type == "cuda"
        self._streams = [torch.cuda.Stream(self.device) for _ in range(STREAMS)] if is_gpu else []
        self._graphs = Graphs(gpu.quarter(self.device) // 2 if is_gpu else 0)

    def outputs(self, graph: Graph, stages: Callable[[], Iterator[Stage]]) -> Iterator[Any]:
        """The network's outputs for each validation batch. Read them only after `join`."""
        cache, final = self.cache, {key for key, _ in graph.outputs}
        plans = [
            graph.needed(final, partial(cache.has, VALIDATION, batch))
            for batch in range(len(self.splits[VALIDATION][1]))
        ]
        validated = _distinct(plans)
        unknown = [call.key for call in validated if self._lacks_statistics(call)]
        calibrated = graph.needed(unknown, self._is_calibrated)
        read = {key for call in [*calibrated, *validated] for key in call.sources}
        cache.note(call for call in graph.calls if call.key in read)
        units = self._prepare([*calibrated, *validated], stages)
        if calibrated:
            self._calibrate(calibrated, units, read)
        with self._precision():
            for call in validated:
                units[call.unit].validate(self._statistics.get(call.key))
        while len(self._statistics) > MOST_STATISTICS:
            self._statistics.popitem(last=False)
        for batch, values in enumerate(self._begin(VALIDATION, plans, read)):
            with self._stream(batch, values), self._precision():
                self._run(VALIDATION, batch, plans[batch], units, values, final)
            yield graph.nesting.unflatten([values[key][place] for key, place in graph.outputs])

    def _calibrate(self, calls: list[Call], units: Units, read: set[Key]) -> None:
        batches = self.splits[CALIBRATION][1]
        if batches[0].ndim == 2:
            self._calibrate_jointly(calls, units, read)
            return
        for call in calls:
            units[call.unit].calibrate()
        for batch, values in enumerate(self._begin(CALIBRATION, [calls] * len(batches), read)):
            self._run(CALIBRATION, batch, calls, units, values)
        for call in calls:
            if call.trace.has_norms:
                self._statistics[call.key] = units[call.unit].statistics()

    def _calibrate_jointly(self, calls: list[Call], units: Units, read: set[Key]) -> None:
        """Each entry of the split's batches is a matrix, whose rows are the real batches."""
        matrices = self.splits[CALIBRATION][1]
        moments: dict[Key, list[list[Tensor]]] = {call.key: [] for call in calls}

        def run(shape: tuple[int, ...], call: Call, values: Values) -> Outputs:
            outputs, found = units[call.unit].jointly(call, values, shape, self._graphs)
            moments[call.key].append(found)
            return outputs

        for batch, values in enumerate(self._begin(CALIBRATION, [calls] * len(matrices), read)):
            runners = dict.fromkeys(units, partial(run, tuple(matrices[batch].shape)))
            self._run(CALIBRATION, batch, calls, runners, values)
        for call in calls:
            if call.trace.has_norms:
                parts = zip(*moments[call.key], strict=True)
                self._statistics[call.key] = [
                    (torch.cat(rows) if len(rows) > 1 else rows[0]).mean(0) for rows in parts
                ]

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, enabled=self.mixed_precision)

    def _lacks_statistics(self, call: Call) -> bool:
        if call.key in self._statistics:
            self._statistics.move_to_end(call.key)
            return False
        return call.trace.has_norms and CALIBRATION in self.splits

    def _is_calibrated(self, key: Key) -> bool:
        return self.cache.has(CALIBRATION, len(self.splits[CALIBRATION][1]) - 1, key)

    def _prepare(self, calls: list[Call], stages: Callable[[], Iterator[Stage]]) -> Units:
        missing = {call.place: call for call in calls if call.unit not in self._units}
        # A stage is built as it is read: a lambda then sees its loop's variables.
        if missing:
            for place, stage in enumerate(stages()):
                if call := missing.get(place):
                    self._units[call.unit] = Unit(built(stage, self.weights, self.device), call)
        units = {call.unit: self._units[call.unit] for call in calls}
        for name in units:
            self._units.move_to_end(name)
        size = sum(unit.size for unit in self._units.values())
        while size > MOST_UNIT_BYTES or len(self._units) > MOST_UNITS:
            size -= self._units.popitem(last=False)[1].size
        return units

    def _begin(self, name: str, plans: list[list[Call]], read: set[Key]) -> Iterator[Values]:
        """Make room in the cache, then give the data for each batch whose plan starts there."""
        split, batches = self.splits[name]
        self.cache.admit([c for c in _distinct(plans) if c.key in read], name, len(split), read)
        are_read = [any(DATA in call.sources for call in calls) for calls in plans]
        inputs = split.batches(
            [x.flatten() for x in itertools.compress(batches, are_read)], self.device
        )
        for is_read in are_read:
            self._heap.check()
            yield {DATA: tensors_in(next(inputs)[0])} if is_read else {}

    def _run(
        self,
        name: str,
        batch: int,
        calls: list[Call],
        units: Mapping[Hashable, Callable[[Call, Values], Outputs]],
        values: Values,
        kept: Collection[Key] = (),
    ) -> None:
        entries = self.cache.entries
        last_reader = {key: call for call in calls for key in call.sources}
        for call in calls:
            for key in call.sources:
                if key not in values:
                    values[key] = entries[key, name].batches[batch]
            values[call.key] = units[call.unit](call, values)
            if entry := entries.get((call.key, name)):
                entry.batches[batch] = values[call.key]
            for key in call.sources:
                if last_reader[key] is call and key not in kept:
                    values.pop(key, None)

    @contextlib.contextmanager
    def _stream(self, batch: int, values: Values) -> Iterator[None]:
        """A small network leaves most of a GPU idle, so its batches run side by side.

        A batch always has the same stream, and only that stream touches its cached outputs.
        """
        if not self._streams:
            yield
            return
        stream = self._streams[batch % STREAMS]
        stream.wait_stream(torch.cuda.current_stream(self.device))
        for x in values.get(DATA, ()):
            x.record_stream(stream)
        with torch.cuda.stream(stream):
            yield

    def free_memory(self) -> None:
        self.cache.shrink()
        self._units.clear()
        self._graphs.drop()

    def join(self) -> None:
        """Make what the streams have computed safe to read. The host does not wait."""
        for stream in self._streams:
            torch.cuda.current_stream(self.device).wait_stream(stream)


def _distinct(plans: list[list[Call]]) -> list[Call]:
    return list({call.key: call for calls in plans for call in calls}.values())
