"""The ledger stands between a strategy and the workers.

It owns what every strategy would otherwise repeat: limits, duplicates, failed results, the stop
rules and the journal. It is plain Python, and the same with or without Ray.
"""

import base64
import dataclasses
import time
from collections import deque
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from raynas.engine.changes import SEARCH, refuse_midway
from raynas.engine.plan import Plan
from raynas.errors import InputError, SearchError, figure
from raynas.executors.attempt import Report
from raynas.goal import Row
from raynas.spaces.candidate import Candidate, key_of
from raynas.storage.checkpoints import Checkpoints
from raynas.storage.history import Event, row_of
from raynas.storage.journal import Journal
from raynas.strategies.strategy import propose, started
from raynas.system.progress import say
from raynas.tracking.inputs import Inputs
from raynas.tracking.reads import Reads
from trials.scoring.affinity import MOST_WAITING, CacheAffinity
from trials.scoring.incumbents import Incumbents

HOPELESS = 10  # If so many trials fail before any works, the fault is not the candidates'.


SCORED = ("ok", "infeasible", "pruned")
RESCORED = 5  # After `rescore`, the front and at least so many of the best are measured first.


@dataclasses.dataclass(frozen=True)
class Terms:
    """How a search goes on from its journal."""

    scores_hold: bool = False  # The journal is of this space, trial and data.
    retry_failed: bool = False
    keeps: bool = False  # The user has said that edits alter no score.


class Controller:
    def __init__(self, plan: Plan, journal: Journal, terms: Terms) -> None:
        """Check that the search can be run."""
        self.plan, self.goal, self.journal, self.terms = plan, plan.goal, journal, terms
        self.history = history = journal.history.part(plan.finish)
        # Failures alone say more about a fault, since mended perhaps, than about candidates.
        # If the fault was a misspelt metric, what they measured holds.
        rows = [] if history.has_scores else history.rows(self.goal)
        of_use = history.has_checkpoints or any(r["status"] in SCORED for r in rows)
        self._afresh = not history.has_scores and not (terms.scores_hold and of_use)
        self._recorded = [r for r in history.results if "stale" in r or not self._afresh]
        self._earlier = 0.0 if self._afresh else history.elapsed
        self._retried: dict[str, int] = {}  # By candidate: the failed row that it will replace.
        self.found_steps = False  # Whether a trial that was run in one go has reported steps.
        self.newest: Event = {}
        self._cut_off: list[Event] = []  # The trials that a stop rule has left unfinished.
        self.problem = plan.problem(told=len(self._recorded))
        self._strategy = started(plan.strategy, self.problem)
        self.count = self.failures = self.pending = 0
        self.best: Row | None = None
        self._reached = self._spent = False
        self._clock: float | None = None
        self._queue: deque[Candidate] = deque()
        self._routes, self._rivals = CacheAffinity(), Incumbents(self.goal)
        self._checkpoints = Checkpoints(plan.job.folder, plan.finish, plan.trial.state_suffix)
        self._kept: dict[str, Row] = {}  # The rows whose checkpoints stay, by file.
        self._refuse_unmeasured([r for r in self._recorded if "stale" not in r])
        plan.example()

    def open(self) -> None:
        """Go through the recorded results, as if they had just come in."""
        start = {"event": "start", "time": time.time(), "goal": dataclasses.asdict(self.goal)}
        family = self.plan.space.family
        start["in_arch"] = list(family.trace.choices) if family else []
        start |= {"original": self.plan.original.arch} if self.plan.original else {}
        is_void = any("stale" not in result for result in self.history.results)
        start |= {"afresh": True} if self._afresh and (is_void or self.history.trial_states) else {}
        candidates = [self._candidate_of(result) for result in self._recorded]
        outside = [index for index, candidate in enumerate(candidates) if candidate is None]
        self._write(start | ({"outside": outside} if outside else {}))
        again: dict[str, Candidate] = {}
        stale: dict[str, tuple[Candidate, Event]] = {}
        for index, (result, candidate) in enumerate(zip(self._recorded, candidates, strict=True)):
            if candidate is None:
                self.count += "stale" not in result and not self.plan.finish
                continue
            if "stale" in result:
                stale[candidate.key] = candidate, result
                continue
            has_failed = row_of(result, self.goal)["status"] == "failed"
            if has_failed and self.plan.finish:
                continue  # There are few finalists, and each is worth another try.
            costs = self.problem.costs(candidate)
            if not costs.items() <= result["metrics"].items():
                self._write({"event": "costs", "row": index, "metrics": costs})
            self.problem.take(candidate)
            if has_failed and self._tries_again(candidate):
                again[candidate.key], self._retried[candidate.key] = candidate, index
            elif self._lost_a_void_race(candidate, result):
                again[candidate.key] = candidate
            else:
                again.pop(candidate.key, None)
                self._learn(candidate, result)
        unfinished = self._unfinished()
        self._queue.extend(c for key, c in again.items() if key not in unfinished)
        # What was on the front of an earlier goal stays: a mistyped limit must not cost weights.
        self._spared = {r.get("checkpoint") for r in self._recorded} - self._kept.keys()
        self._take_up_unfinished()
        self._use_stale(list(stale.values()))
        self._queue.extend(self._admitted(self.plan.first))
        if (original := self.plan.original) and self.problem.is_open(original):
            self.problem.take(original)  # Past a limit too: the others are judged beside it.
            self._queue.append(original)

    def _candidate_of(self, result: Event) -> Candidate | None:
        candidate = self.plan.space.recorded(result["choices"])
        return candidate if candidate and self.problem.can_score(candidate) else None

    def _unfinished(self) -> set[str]:
        return {key_of(state.choices) for state in self.history.trial_states.values()}

    def _tries_again(self, failed: Candidate) -> bool:
        """A second try that was interrupted goes on without the flag."""
        if self.problem.violation(failed):
            return False
        return self.terms.retry_failed or failed.key in self._unfinished()

    def _use_stale(self, stale: list[tuple[Candidate, Event]]) -> None:
        """Queue the best stale rows to be measured again, and tell the strategy the others."""
        scored = []
        for candidate, result in stale:
            metrics = result["metrics"] | self.problem.costs(candidate)
            if not (result.get("error") or self.goal.invalid_reason(metrics)):
                scored.append({"candidate": candidate, "result": result, "metrics": metrics})
        within = [x["metrics"] for x in scored if not self.goal.violation(x["metrics"])]
        stopped = {id(x["metrics"]) for x in scored if "pruned" in x["result"]}
        left = [metrics for metrics in within if id(metrics) not in stopped]
        best: dict[int, int] = {}  # By the id of its metrics: its place in the queue.
        while left and len(best) < RESCORED:
            best |= {id(metrics): len(best) + n for n, metrics in enumerate(self.goal.front(left))}
            left = [metrics for metrics in left if id(metrics) not in best]
        for entry in sorted(scored, key=lambda x: best.get(id(x["metrics"]), len(best))):
            candidate = entry["candidate"]
            if id(entry["metrics"]) in best and self.problem.admits(candidate):
                self.problem.take(candidate)
                self._queue.append(candidate)
            elif self.problem.is_open(candidate):
                self._strategy.tell(candidate, self.problem.outcome(entry["metrics"]))

    def _lost_a_void_race(self, candidate: Candidate, result: Event) -> bool:
        """New limits or objectives may have taken its rival away, or races have been ended."""
        if "pruned" not in result or self.plan.stepwise or self.problem.violation(candidate):
            return False
        return self._rivals.would_lead(result["metrics"] | {"status": "ok"})

    def _take_up_unfinished(self) -> None:
        """Only stepwise trials leave any."""

    def _write(self, event: Event) -> None:
        self.journal.write(event | {"finish": self.plan.finish} if self.plan.finish else event)

    def _refuse_unmeasured(self, results: list[Event]) -> None:
        measured = {name for result in results for name in result["metrics"]}
        if (
            results
            and not self.plan.finish
            and (
                invalid_reason := self.goal.invalid_reason(
                    dict.fromkeys([*measured, *self.problem.known], 0)
                )
            )
        ):
            raise InputError(f"in the results so far, {invalid_reason}")

    def _admitted(self, first: Iterable[Candidate]) -> Iterable[Candidate]:
        for candidate in first:
            if self.problem.admits(candidate):
                self.problem.take(candidate)
                yield candidate
            elif not self.problem.can_score(candidate):
                say(f"warning: {candidate} is in `first`, but is left out: the table lacks it")
            elif self.problem.violation(candidate) and not self._is_original(candidate):
                broken = self.goal.broken(self.problem.costs(candidate))
                say(f"warning: {candidate} is in `first`, but is left out: it has {broken}")

    def _is_original(self, candidate: Candidate) -> bool:
        return self.plan.original is not None and candidate.key == self.plan.original.key

    @property
    def elapsed(self) -> float:
        """Seconds of searching, earlier runs' included, from the first candidate handed out."""
        return self._earlier + (time.monotonic() - self._clock if self._clock else 0)

    def _start_clock(self) -> None:
        self._clock = self._clock or time.monotonic()

    def stop_clock(self) -> None:
        self._earlier, self._clock = self.elapsed, None

    @property
    def wanted(self) -> float:
        """How many more candidates may be handed out."""
        if self._rule_met or self.found_steps:
            return 0
        return (self.plan.samples or float("inf")) - self.count - self.pending

    @property
    def _rule_met(self) -> str | None:
        if self.plan.samples is not None and self.count >= self.plan.samples:
            reached = "every member is through" if self.plan.population else None
            return self._cut_short or reached or f"it reached samples={self.plan.samples}"
        return self._cut_short

    @property
    def _cut_short(self) -> str | None:
        search = self.plan.search
        if self._reached:
            values = ", ".join(f"{name} {figure(x)}" for name, x in (search.until or {}).items())
            return f"it reached {values}"
        if search.seconds is not None and self.elapsed >= search.seconds:
            return f"it ran for seconds={search.seconds:g}"
        return None

    @property
    def reason(self) -> str | None:
        """Why the search is over, once it is."""
        if self.pending:
            return None
        if not self._rule_met and self._spent and not (self._queue or self._routes):
            if self.problem.draw() is None:
                return self.problem.why_exhausted()
            return "the strategy has no more to propose"
        return self._rule_met

    def has_work(self) -> bool:
        """Look ahead, so that a finished search starts no worker."""
        if self.wanted > 0 and not (self._queue or self._routes) and (candidate := self._propose()):
            self._queue.append(candidate)
        return self.wanted > 0 and bool(self._queue or self._routes)

    def ask(self, most: int = 1, worker: int = 0) -> list[Candidate]:
        """Up to `most` candidates for one worker. On one worker, `most` never changes the order."""
        self._start_clock()
        if self.plan.search.until or self.count == self.failures or self.plan.trial.races:
            most = 1  # Any result may be the last, or the next one's rival.
        batch: list[Candidate] = []
        while len(batch) < most and self.wanted > 0:
            if batch and not self._strategy.can_run_ahead(self.pending):
                break
            candidate = self._queue.popleft() if self._queue else self._next_for(worker)
            if candidate is None:
                break
            if self.plan.trial.races:
                candidate.rival = self._rivals.against(self.problem.costs(candidate))
            batch.append(candidate)
            self.pending += 1
        return batch

    def _next_for(self, worker: int) -> Candidate | None:
        """Of all that the strategy can propose without further results, what suits the worker."""
        if not self.plan.trial.reuses_prefixes:
            return self._propose()
        routes = self._routes
        while len(routes) < min(self.wanted, MOST_WAITING):
            is_free = not routes or self._strategy.can_run_ahead(self.pending + len(routes))
            if not (is_free and (candidate := self._propose())):
                break
            routes.add(candidate)
        return routes.take(worker) if routes else None

    def _propose(self) -> Candidate | None:
        candidate = None if self._spent else propose(self._strategy)
        self._spent = candidate is None
        return candidate

    def give_back(self, candidates: list[Candidate]) -> None:
        """Take back candidates that were not evaluated; they are handed out first."""
        self.pending -= len(candidates)
        self._queue.extendleft(reversed(candidates))

    def tell(self, candidate: Candidate, report: Report, worker: int = 0) -> None:
        self.note(report.reads)
        if report.has_steps:
            self.found_steps = True
            self.give_back([candidate])
            return
        more: Event = {"worker": worker} | ({"step": report.step} if report.step else {})
        if report.state is not None:
            more["checkpoint"] = self._checkpoints.write(self.count + 1, report.step, report.state)
        if report.pruned:
            more["pruned"] = True
        elif report.marks:  # Only those of the front are needed, and go into the journal.
            result = {"choices": {}, "metrics": report.metrics | self.problem.costs(candidate)}
            if self._rivals.would_lead(row_of(result, self.goal)):
                more["marks"] = base64.b64encode(report.marks).decode()
        self._record(candidate, report.metrics, report.error, more)

    def note(self, reads: Reads) -> None:
        """Record what a trial has read. It is an error if that has changed under the search."""
        changed = self._inputs.add(reads) if reads else []
        if not self.terms.keeps:
            refuse_midway(changed)

    @cached_property
    def _inputs(self) -> Inputs:
        """Read late, as a `Review` first brings the file up to date."""
        return self.plan.job.inputs(self.plan.finish or SEARCH)

    def _record(
        self, candidate: Candidate, metrics: dict[str, Any], error: str | None, more: Event
    ) -> None:
        result: Event = {"event": "result", "choices": candidate.values}
        if candidate.arch is not None:
            result["arch"] = candidate.arch
        result["metrics"] = self._with_known(candidate, metrics, error)
        if error:
            result["error"] = error
        if folder := self.plan.trial.folder(self.plan.job, candidate, more.get("trial", 0)):
            result["folder"] = folder
        if candidate.key in self._retried:
            result["replaces"] = self._retried.pop(candidate.key)
        self.newest = result | more | {"elapsed": round(self.elapsed, 3)}
        self._write(self.newest)
        self.pending -= 1
        self._learn(candidate, result | more)
        self._sweep()
        if self.failures == self.count >= HOPELESS:
            error = next(r["error"] for r in self.history.rows() if r["status"] == "failed")
            raise SearchError(f"the first {HOPELESS} trials all failed. The first: {error}")

    def _with_known(self, candidate: Candidate, metrics: Event, error: str | None) -> Event:
        """A finalist also shows what only the search has measured, unless it has failed."""
        costs, carried = self.problem.costs(candidate), self.plan.carried.get(candidate.key, {})
        if error and self.plan.finish:  # Scores of its earlier steps are no result.
            metrics = {name: value for name, value in metrics.items() if name == "seconds"}
        has_failed = error or self.goal.invalid_reason(carried | metrics | costs)
        return ({} if has_failed else carried) | metrics | costs

    def _sweep(self, also: Iterable[str | None] = ()) -> None:
        """Delete the checkpoints of all but the front, finalists and unfinished trials."""
        if not self._checkpoints:
            return
        unfinished = (state.checkpoint for state in self.history.trial_states.values())
        self._checkpoints.keep({*self._kept, *self._spared, *unfinished, *also}, self.journal.sync)

    def _learn(self, candidate: Candidate, result: Event) -> None:
        row = row_of(result, self.goal)
        self.count += 1
        self.failures += row["status"] == "failed"
        if row["status"] == "ok":
            self.best = min(self.best or row, row, key=self.goal.losses)
            self._reached |= bool(self.plan.search.until) and self.plan.until.met_by(row)
        if "marks" in result and self.plan.trial.races:
            self._rivals.add(row, result["marks"])
        if "checkpoint" in result and self.plan.finish:
            self._kept[result["checkpoint"]] = row
        elif "checkpoint" in result and row["status"] in ("ok", "infeasible"):
            self._kept[result["checkpoint"]] = row
            front = set(map(id, self.goal.worth_keeping(list(self._kept.values()))))
            self._kept = {name: row for name, row in self._kept.items() if id(row) in front}
        self._spent = False  # What it has learned may give the strategy more to propose.
        self._strategy.tell(candidate, self.problem.outcome(result["metrics"], result.get("error")))

    def close(self, reason: str) -> None:
        stop = {"event": "stop", "reason": reason, "elapsed": round(self.elapsed, 3)}
        self._write(stop | ({"unfinished": self._cut_off} if self._cut_off else {}))
