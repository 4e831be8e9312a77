"""Closing the loop: the front's real files are timed, and members over a limit leave it."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from torch import nn

from raynas.errors import InputError, SearchError, figure
from raynas.fingerprint import digest
from raynas.finish import finalists
from raynas.goal import Row, measured
from raynas.journal import Event, History, Journal, row_of
from raynas.latency import timing
from raynas.latency.predictor import Predictor
from raynas.plan import Plan
from raynas.progress import Bar, say
from raynas.run_directory import RunDirectory
from raynas.spaces.space import Space
from raynas.trained import Trained

FILE_SECONDS = 1.0
CLEARLY = 1.1  # So far over a limit, a network's fate does not hang on its exporter.
FAR_OFF = 1.25


def facts(predictor: Predictor) -> Event:
    """What the journal records of a latency. Measurements hold as long as `digest` does."""
    table, latency = predictor.table, predictor.latency
    setting = latency.setting.replace(latency.runtime, table.runtime or latency.runtime)
    known: Event = {"setting": setting, "device": table.device, "local": predictor.is_local}
    times = sorted((entry.stage, entry.input, entry.latency_ms) for entry in table.entries)
    known["digest"] = digest([setting, table.device, times])
    known["check"] = " ".join(["raynas profile", f"FILE{latency.suffix}", *latency.options])
    whole = Space(predictor.family.widest)
    if (largest := getattr(whole, "largest", None)) is not None:
        known["original"] = whole.format(largest)
        with contextlib.suppress(InputError):  # The table may be of a narrowed space.
            known["original_ms"] = predictor(largest)
    return known


def measure_front(plan: Plan, journal: Journal, folder: RunDirectory) -> None:
    history = journal.history
    trained = cache(lambda: Trained(folder, history, plan.search))

    def network(row: Row) -> nn.Module:
        if plan.trial.keeps_weights and "status" in row:
            with contextlib.suppress(InputError):  # Its weights were deleted to save disk.
                return trained().find(row).module
        return timing.stand_in(lambda: Space(plan.space.network.widest).build(row["arch"]))

    local = [predictor for predictor in plan.latencies.values() if predictor.is_local]
    timers = [_Timer(p, plan.goal.at_most.get(p.metric), network, journal) for p in local]
    # Each that leaves the front may uncover others.
    while any([timer.time(_wanted(plan, history)) for timer in timers]):  # noqa: C419
        pass
    for predictor in local:
        _doubt(predictor.metric, history.rows())


def _wanted(plan: Plan, history: History) -> list[Row]:
    rows = plan.goal.front([row for row in history.rows() if row["status"] == "ok"])
    if plan.search.finish:  # With one objective, runners-up are finalists too.
        chosen = finalists(history.results, plan.goal, plan.search.finalists)
        rows += [row_of(result, plan.goal) for result in chosen]
    return rows


class _Timer:
    def __init__(
        self,
        predictor: Predictor,
        limit: float | None,
        network: Callable[[Row], nn.Module],
        journal: Journal,
    ) -> None:
        self._predictor, self._limit, self._network = predictor, limit, network
        self._journal, self._name = journal, measured(predictor.metric)
        self._rounds, self._ratio = 0, 0.0

    def time(self, rows: Sequence[Row]) -> bool:
        """Time the networks that have no measurement yet, and say whether there were any."""
        history, predictor = self._journal.history, self._predictor
        original = history.latencies[predictor.metric].get("original")
        # Rows that differ in hyper-parameters alone share a network.
        by_arch = {} if original is None else {original: {"arch": original}}
        by_arch |= {row["arch"]: row for row in rows}
        new = [r for arch, r in by_arch.items() if self._name not in history.measured.get(arch, ())]
        if not new:
            return False
        if not self._rounds:
            say(f"Timing {len(new)} exported file{'s' * (len(new) > 1)}, for {self._name}")
        self._rounds += 1
        with Bar("Timing the front") as bar:
            if self._rounds > 2:  # The table is off, so many may follow, and exporting is slow.
                new = [row for row in new if not self._is_clearly_over(row)]

            def calls() -> Iterator[timing.Call]:
                for done, row in enumerate(new):
                    bar.show(done / len(new), f"{done}/{len(new)}")
                    yield real(self._network(row), predictor)

            times = timing.milliseconds(calls(), predictor.latency, FILE_SECONDS)
            for row, ms in zip(new, times, strict=True):
                self._record(row, ms)
        return True

    def _is_clearly_over(self, row: Row) -> bool:
        if self._limit is None:
            return False
        pieces, latency = self._predictor.pieces, self._predictor.latency
        network = timing.stand_in(lambda: pieces.build(row))
        self._ratio = self._ratio or timing.file_ratio(network, pieces.shape, latency)
        call = timing.quick_network(network, pieces.shape, latency)
        (ms,) = timing.milliseconds([call], latency, FILE_SECONDS / 2)
        if is_over := ms * self._ratio > CLEARLY * self._limit:
            self._record(row, ms * self._ratio)
        return is_over

    def _record(self, row: Row, ms: float) -> None:
        metrics = {self._name: float(f"{ms:.4g}")}
        self._journal.write({"event": "measured", "arch": row["arch"], "metrics": metrics})


def real(network: nn.Module, predictor: Predictor) -> timing.Call:
    """The exported file or, where torch cannot write one, the nearest thing to it."""
    try:
        return timing.exported(network, predictor.pieces.shape, predictor.latency)
    except SearchError as error:
        say(f"warning: a network is timed without its file: {error}")
        return timing.quick_network(network, predictor.pieces.shape, predictor.latency)


def _doubt(metric: str, rows: Sequence[Row]) -> None:
    ratios = [
        r[measured(metric)] / r[metric] for r in rows if r.get(measured(metric)) and r[metric]
    ]
    if ratios and not 1 / FAR_OFF < (ratio := statistics.median(ratios)) < FAR_OFF:
        say(
            f"warning: the files take {figure(round(ratio, 2))} times the predicted {metric}. The "
            "table is off, or this machine was busy. On an idle one, `raynas profile` makes a new "
            "table, and the search then goes on with it and times its front again"
        )


def before_export(plan: Plan, history: History, module: nn.Module, arch: str) -> list[str]:
    """What is known of a network's latencies. It is an error if one is measured over its limit."""
    lines, limits = [], history.goal.at_most if history.goal else {}
    for metric, predictor in plan.latencies.items():
        if not (known := history.latencies.get(metric)):
            continue
        recorded = (r["metrics"].get(metric) for r in history.results if r.get("arch") == arch)
        predicted = next(recorded, None) or predictor(plan.space.parse(arch))
        ms = history.measured.get(arch, {}).get(measured(metric))
        if ms is None and metric in limits and known["local"] and predictor.is_local:
            (ms,) = timing.milliseconds([real(module, predictor)], predictor.latency, FILE_SECONDS)
        both = "" if ms is None else f"{figure(ms)} measured and "
        both += f"{figure(predicted)} predicted ({known['setting']}, on {known['device']})"
        if ms is not None and ms > limits.get(metric, ms):
            raise SearchError(
                f"{arch or 'the network'} is over the limit of {figure(limits[metric])} on "
                f"{metric}, with {both}. Choose a member of the front, or raise the limit and "
                "run the search again"
            )
        check = f". To time the file on that device, run there: {known['check']}"
        lines.append(f"Its {metric} is {both}{check * (ms is None)}")
    return lines
