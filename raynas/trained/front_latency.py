"""Timing the exported files of the front. A member that is over a limit leaves it."""

import contextlib
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property

from torch import nn

from raynas.engine.finish import finalists
from raynas.engine.plan import Plan
from raynas.errors import InputError, SearchError, counted, figure
from raynas.goal import Row, measured
from raynas.latency import timing
from raynas.latency.predictor import Predictor
from raynas.latency.profiling import reference_model
from raynas.spaces.space import Space
from raynas.storage.directory import RunDirectory
from raynas.storage.history import History
from raynas.storage.journal import Journal
from raynas.system.progress import Bar, say
from raynas.tracking.fingerprint import digest
from raynas.trained.loader import NetworkLoader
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


def measure_front(plan: Plan, journal: Journal, folder: RunDirectory) -> None:
    history = journal.history
    trained = cache(lambda: NetworkLoader(folder, history, plan.search))

    def network(row: Row) -> nn.Module:
        if plan.trial.keeps_weights and "status" in row:
            with contextlib.suppress(InputError):  # Its weights were deleted to save disk.
                return trained().find(row).module
        return timing.stand_in(lambda: Space(plan.space.network.widest).build(row["arch"]))

    local = [predictor for predictor in plan.latencies.values() if predictor.is_local]
    limits = plan.goal.at_most
    timers = [_Timer(p, limits.get(p.metric, math.inf), network, journal) for p in local]
    # Each that leaves the front may uncover others.
    while any([timer.time(_wanted(plan, history)) for timer in timers]):  # noqa: C419
        pass
    for predictor in local:
        _warn_if_far_off(predictor.metric, _fresh(history))


def _fresh(history: History) -> list[Row]:
    return [row for row in history.rows() if row["status"] not in ("stale", "outside")]


def _wanted(plan: Plan, history: History) -> list[Row]:
    rows = plan.goal.front([row for row in history.rows() if row["status"] == "ok"])
    if plan.search.finish:  # With one objective, runners-up are finalists too.
        chosen = finalists(history.results, plan.goal, plan.search.finalists)
        rows += [result.row(plan.goal) for result in chosen]
    return rows


class _Timer:
    def __init__(
        self,
        predictor: Predictor,
        limit: float,
        network: Callable[[Row], nn.Module],
        journal: Journal,
    ) -> None:
        self._predictor, self._limit, self._network = predictor, limit, network
        self._latency = predictor.latency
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
        ratios = {}
        with Bar("Timing the front") as bar:
            for done, row in enumerate(new):
                bar.show(done / len(new), f"{done}/{len(new)}")
                ratios[row["arch"]] = self._ratio(self._network(row))
            longest = max((x for arch, x in ratios.items() if arch != original), default=0)
            if self._rounds == 1 and longest * self._watch.reference_ms > self._limit:
                self._watch.wait(RETIMING_SECONDS)
        if self._rounds == 1:
            self._watch.warn_if_busy()
        for arch, ratio in ratios.items():
            metrics = {self._name: float(f"{ratio * self._watch.reference_ms:.4g}")}
            self._journal.write({"event": "measured", "arch": arch, "metrics": metrics})
        return True

    def _ratio(self, network: nn.Module) -> float:
        spec, watch = self._predictor.instances.spec, self._watch
        if self._rounds > 2:  # The table is off, so many may follow, and exporting is slow.
            quick = timing.quick_network(network, spec, self._latency)
            ratio = watch.ratio(quick, FILE_SECONDS / 2)
            if ratio * watch.reference_ms > CLEARLY * self._limit:
                return ratio
        return watch.ratio(timing.real(network, spec, self._latency), FILE_SECONDS)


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
    plan: Plan | None, history: History, module: nn.Module, arch: str, at_most: Mapping[str, float]
) -> list[str]:
    """What is known of a network's latencies. It is an error if one is measured over its limit."""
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
            call = timing.real(module, predictor.instances.spec, predictor.latency)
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
