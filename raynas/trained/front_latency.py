"""Timing the exported files of the front. A member that is over a limit leaves it."""

import contextlib
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial

from torch import nn

from raynas.engine.finalists import finalists_of
from raynas.engine.finish import MOST_LISTED
from raynas.engine.plan import Plan
from raynas.engine.spec import ladder_of
from raynas.errors import InputError, SearchError, counted, figure
from raynas.goal import Row, measured
from raynas.latency import timing
from raynas.latency.predictor import Predictor
from raynas.latency.profiling import reference_model
from raynas.latency.saved_timings import SavedTimings
from raynas.networks import int8
from raynas.networks.weight_files import read_weights
from raynas.spaces.space import Space
from raynas.storage.checkpoints import CheckpointStore
from raynas.storage.comparison import FILE_MB
from raynas.storage.directory import RunDirectory
from raynas.storage.history import History
from raynas.storage.journal import Journal
from raynas.system.progress import Bar, say
from raynas.tracking.fingerprint import digest
from raynas.trained.loader import Network, NetworkLoader
from raynas.trial_result import Event

FILE_SECONDS = 1.0
RETIMING_SECONDS = 10.0  # A slow spell of the machine must not put a network over its limit.
CLEARLY = 1.2  # So far over a limit, a quick timing without the real export is enough.
FAR_OFF = 1.25


def facts(predictor: Predictor) -> Event:
    """What the journal records of a latency. Measurements hold as long as `digest` does."""
    table, latency = predictor.table, predictor.latency
    setting = latency.setting.replace(latency.runtime, table.runtime or latency.runtime)
    known: Event = {"setting": setting, "device": table.device, "local": predictor.is_local}
    times = sorted((entry.stage, entry.input, entry.latency_ms) for entry in table.entries)
    known["digest"] = digest([setting, table.device, times])
    known["check"] = " ".join(["raynas profile", f"FILE{latency.suffix}", *latency.options])
    if predictor.family.pretrained:
        whole = Space(predictor.family.widest)
        known["original"] = whole.format(whole.largest)
    return known


def measure_front(plan: Plan, journal: Journal, folder: RunDirectory, is_finished: bool) -> None:
    """Once the `finish` is through, its finalists too: some may be off the search's front."""
    history = journal.history
    trained = cache(lambda: NetworkLoader(folder, history, plan.search))

    def network(row: Row) -> nn.Module:
        if plan.trial.keeps_weights and "status" in row:
            with contextlib.suppress(InputError):  # Its weights were deleted to save disk.
                return trained().find(row).module
        return timing.stand_in(lambda: Space(plan.space.network.widest).build(row["arch"]))

    def int8_file(row: Row) -> bytes | None:
        fresh = (r for r in history.results if r.arch == row["arch"] and not r.stale)
        paths = filter(None, (CheckpointStore(folder.path, None).path(r.checkpoint) for r in fresh))
        path = next(paths, None) if plan.trial.keeps_weights else None
        return int8.file_in(read_weights(path)) if path else None

    local = [predictor for predictor in plan.latencies.values() if predictor.is_local]
    limits = plan.goal.at_most
    timers = [_Timer(p, limits.get(p.metric, math.inf), network, int8_file, journal) for p in local]
    # Each that leaves the front may uncover others.
    while any([timer.time(_wanted(plan, history, is_finished)) for timer in timers]):  # noqa: C419
        pass
    for predictor in () if is_finished else local:
        _warn_if_far_off(predictor.metric, _fresh(history))


def _fresh(history: History) -> list[Row]:
    return [row for row in history.rows() if row["status"] not in ("stale", "outside")]


def _wanted(plan: Plan, history: History, is_finished: bool) -> list[Row]:
    rows = plan.goal.front([row for row in history.rows() if row["status"] == "ok"])
    if ladder := ladder_of(plan.search):  # Runners-up may be finalists too.
        count = min(ladder[0].finalists, MOST_LISTED)
        rows += [result.row(plan.goal) for result in finalists_of(plan, history, count)]
        rows += [row for _, row in history.final() if row["status"] == "ok" and is_finished]
    scored = (row for row in _fresh(history) if row["status"] != "failed")
    return [row for row in scored if row.get("arch") in history.baselines] + rows


class _Timer:
    def __init__(
        self,
        predictor: Predictor,
        limit: float,
        network: Callable[[Row], nn.Module],
        int8_file: Callable[[Row], bytes | None],
        journal: Journal,
    ) -> None:
        self._predictor, self._limit, self._network = predictor, limit, network
        self._latency, self._int8_file = predictor.latency, int8_file
        self._journal, self._name = journal, measured(predictor.metric)
        self._rounds = 0

    @cached_property
    def _watch(self) -> timing.Stopwatch:
        return timing.Stopwatch(
            reference_model(self._predictor.instances, self._latency), self._latency
        )

    def time(self, rows: Sequence[Row]) -> bool:
        """Time the networks that have no measurement yet, and say whether there were any."""
        history = self._journal.history
        original = history.latencies[self._predictor.metric].get("original")
        # Rows that differ in hyper-parameters alone share a network.
        by_arch = {} if original is None else {original: {"arch": original}}
        by_arch |= {row["arch"]: row for row in _fresh(history) if row.get("arch") in by_arch}
        by_arch |= {row["arch"]: row for row in rows}
        new = [r for arch, r in by_arch.items() if self._name not in history.measured.get(arch, ())]
        if not new:
            return False
        if not self._rounds:
            say(f"Timing {counted(len(new), 'exported file')}, for {self._name}")
        self._rounds += 1
        ratios, sizes, about = {}, {}, history.latencies[self._predictor.metric]["digest"]
        saved = SavedTimings(self._predictor.path.with_suffix(".front.partial"), about)
        with Bar("Timing the front") as bar:
            for done, row in enumerate(new):
                bar.show(done / len(new), f"{done}/{len(new)}")
                arch = row["arch"]
                ratios[arch], sizes[arch] = saved.of(arch, partial(self._ratio_and_size, row))
            if saved.reused:
                say(f"Went on from {counted(saved.reused, 'earlier timing')}")
                self._watch.wait(2 * FILE_SECONDS)
            longest = max((x for arch, x in ratios.items() if arch != original), default=0)
            if self._rounds == 1 and longest * self._watch.reference_ms > self._limit:
                self._watch.wait(RETIMING_SECONDS)
        if self._rounds == 1:
            self._watch.warn_if_busy()
        for arch, ratio in ratios.items():
            metrics = {self._name: float(f"{ratio * self._watch.reference_ms:.4g}")}
            if sizes[arch] and self._predictor.family.calibration:
                metrics[FILE_MB] = round(sizes[arch] / 1e6, 3)
            self._journal.write({"event": "measured", "arch": arch, "metrics": metrics})
        saved.discard()
        return True

    def _ratio_and_size(self, row: Row) -> tuple[float, int | None]:
        family, latency, watch = self._predictor.family, self._latency, self._watch
        spec = self._predictor.instances.spec
        if family.is_int8(row) and family.calibration:
            file = self._int8_file(row) or timing.file_of(
                self._network(row), spec, latency, family.calibration.quantiser
            )
            return watch.ratio(timing.of_file(file, spec, latency), FILE_SECONDS), len(file)
        network = self._network(row)
        if self._rounds > 2:  # The table is off, so many may follow, and exporting is slow.
            ratio = watch.ratio(timing.quick_network(network, spec, latency), FILE_SECONDS / 2)
            if ratio * watch.reference_ms > CLEARLY * self._limit:
                return ratio, None
        call, size = timing.real(network, spec, latency)
        return watch.ratio(call, FILE_SECONDS), size


def _warn_if_far_off(metric: str, rows: Sequence[Row]) -> None:
    ratios = [
        r[measured(metric)] / r[metric] for r in rows if r.get(measured(metric)) and r[metric]
    ]
    if ratios and not 1 / FAR_OFF < (ratio := statistics.median(ratios)) < FAR_OFF:
        say(
            f"warning: the files take {figure(round(ratio, 2))} times the predicted {metric}. The "
            "table is off, or this machine was busy. On an idle one, `raynas profile` makes a new "
            "table, and the search then goes on with it and times its front again"
        )


def before_export(
    plan: Plan | None,
    history: History,
    network: Network,
    files: Mapping[str, bytes],
    at_most: Mapping[str, float],
) -> list[str]:
    """What is known of a network's latencies. It is an error if one is measured over its limit.

    `files` has what is about to be written, by suffix.
    """
    arch = network.name
    lines, limits = [], history.goal.at_most if history.goal else {}
    for metric, known in history.latencies.items():
        predictor = plan.latencies.get(metric) if plan else None
        limit = min(limits.get(metric, math.inf), at_most.get(metric, math.inf))
        rows = (r for part in history.parts for r in part.results if not r.stale)
        predicted = next((r.metrics.get(metric) for r in rows if r.arch == arch), None)
        if predicted is None and plan and predictor:
            predicted = predictor(plan.space.parse(arch))
        if predicted is None:
            continue
        ms = history.measured.get(arch, {}).get(measured(metric))
        if ms is None and predictor and known["local"] and predictor.is_on(known["device"]):
            spec, latency = predictor.instances.spec, predictor.latency
            say(f"Timing it, for {measured(metric)}")
            if latency.suffix in files:
                call = timing.of_file(files[latency.suffix], spec, latency)
            else:
                call, _ = timing.real(network.module, spec, latency)
            ms = timing.milliseconds(call, predictor.latency, 2 * FILE_SECONDS)
            if ms > limit:
                ms = min(ms, timing.milliseconds(call, predictor.latency, RETIMING_SECONDS))
        both = "" if ms is None else f"{figure(ms)} measured and "
        both += f"{figure(predicted)} predicted ({known['setting']}, on {known['device']})"
        if ms is not None and ms > limit:
            raise SearchError(
                f"{arch or 'the network'} is over the limit of {figure(limit)} on "
                f"{metric}, with {both}. Choose a member of the front, or raise the limit and "
                "run the search again"
            )
        check = f". To time the file on that device, run there: {known['check']}"
        lines.append(f"Its {metric} is {both}{check if ms is None else ''}")
    return lines
