"""`Controller`: the search loop between a strategy and the workers."""

import dataclasses
import math
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raynas.engine.changes import SEARCH, refuse_midway
from raynas.engine.plan import Plan
from raynas.engine.restore import SCORED, Restored, Terms, restore
from raynas.engine.spec import ladder_of
from raynas.errors import InputError, SearchError, counted, figure
from raynas.goal import Row
from raynas.problem import Problem
from raynas.spaces.candidate import Candidate
from raynas.storage.checkpoints import CheckpointStore
from raynas.storage.history import History
from raynas.storage.journal import Journal
from raynas.storage.repeats import REPEATS, merge
from raynas.strategies.default import started
from raynas.strategies.strategy import propose
from raynas.system.progress import say
from raynas.tracking.inputs import Inputs
from raynas.tracking.reads import Reads
from raynas.trial_result import Event, TrialResult, record_step

if TYPE_CHECKING:
    from raynas.engine.repeats import Repeats

MOST_FIRST_FAILURES = 10  # If so many trials fail before any works, the search is stopped.


class Controller:
    """Hands out candidates, records their results, and says when the search is over.

    It does what every strategy would otherwise repeat: limits, duplicates, failures, stop rules,
    the journal and checkpoints. It runs no trial, and is the same with or without Ray. An executor
    calls `open`, then `ask` and `tell` while `has_work`, then `close`.
    """

    def __init__(self, plan: Plan, journal: Journal, terms: Terms) -> None:
        """Check that the search can be run. Nothing is written until `open`."""
        self._plan, self._journal, self._terms = plan, journal, terms
        self.search, self.trial, self.job, self.goal = plan.search, plan.trial, plan.job, plan.goal
        self.history = history = journal.history.part(plan.finish)
        # A journal of nothing but failures is discarded, as their cause may have been mended. If
        # that was a misspelt metric, what they measured holds.
        is_usable = history.has_checkpoints or any(
            result.status(self.goal) in SCORED for result in history.evaluations
        )
        self._afresh = not history.has_scores and not (terms.scores_hold and is_usable)
        self._recorded = [r for r in history.results if r.stale or not self._afresh]
        self._recorded += terms.prior
        self.problem = plan.problem(told=len(self._recorded))
        self._strategy = started(plan.strategy, self.problem)
        self._dispatcher = plan.trial.dispatcher(self.problem)
        # A trial that has no states of its own still keeps the files of INT8 candidates.
        suffix = plan.trial.state_suffix or (".safetensors" if plan.trial.keeps_weights else None)
        self._checkpoints = CheckpointStore(plan.job.folder, plan.finish, suffix)

        self.count = self.failures = self.pending = 0
        self.best: Row | None = None
        self.found_steps = False  # Whether a trial that was run in one go has reported steps.
        self._queue: deque[Candidate] = deque()  # These come before the strategy's proposals.
        self._retried: dict[str, int] = {}  # By candidate: the failed result that it will replace.
        self._repeats = _repeats_for(self.problem, self.search.repeats)
        self._named_objects: set[str] = set()
        self._kept: dict[str, Row] = {}  # The rows whose checkpoints stay, by checkpoint.
        self._baseline_files: set[str | None] = set()  # They stay, on the front or off it.
        self._cut_off: list[TrialResult] = []  # The trials that a stop rule has left unfinished.
        self._has_reached_until = self._is_exhausted = False
        self._earlier_seconds = 0.0 if self._afresh else history.elapsed
        self._started_at: float | None = None
        self._curves: dict[int, list[Event]] = {}  # By trial, until the strategy has them.
        for step in () if self._afresh else history.steps:
            self._extend_curve(step)
        self._refuse_unmeasured_metrics()
        plan.example()

    def _extend_curve(self, step: Event) -> None:
        """With `best_step` a curve is of the best so far, so that it ends at its trial's row."""
        curve = self._curves.setdefault(step["trial"], [])
        is_beaten = self._plan.best_step and curve and "best" not in step
        record_step(curve, step["step"], curve[-1] if is_beaten else step["metrics"])

    def _refuse_unmeasured_metrics(self) -> None:
        measured = {name for r in self._recorded if not r.stale for name in r.metrics}
        if measured and not self._plan.finish:
            names = [*measured, *self.problem.known]
            if reason := self.goal.invalid_reason(dict.fromkeys(names, 0)):
                raise InputError(f"in the results so far, {reason}")

    def open(self) -> None:
        """Record the start, and learn from the journal's results as if they had just come in."""
        plan, running = self._plan, History() if self._afresh else self.history
        past = restore(self._recorded, running, self.problem, self._terms, bool(plan.finish))
        self._write_start(past)
        for result in self._terms.prior:
            self._journal.write_result(result, None)
        for row, costs in past.new_costs.items():
            self._write({"event": "costs", "row": row, "metrics": costs})
        self._retried = past.retried
        if past.retried:
            say(f"Trying {counted(len(past.retried), 'failed candidate')} again")
        # Rows outside the space count towards `samples`, unless that would leave no result.
        if past.valid and not (plan.finish or plan.population):
            outside = (self._recorded[index] for index in past.outside)
            self.count = sum(result.evaluations for result in outside if not result.stale)
        repeated: dict[str, Candidate] = {}
        for index, (candidate, result) in past.valid.items():
            if not plan.stepwise and self._dispatcher.must_repeat(candidate, result):
                repeated[candidate.key] = candidate
            else:
                repeated.pop(candidate.key, None)
                self._learn(candidate, result, index, result.draws or {})
        # What was on the front of an earlier goal stays: a mistyped limit must not cost weights.
        self._spared = {result.checkpoint for result in self._recorded} - self._kept.keys()
        self._resume_unfinished()
        self._strategy.guide([(c, self.problem.judged(result)) for c, result in past.guides])
        self._queue.extend([*repeated.values(), *past.queue, *self._admitted(plan.first)])
        for baseline in filter(self.problem.is_open, plan.baselines):
            self.problem.take(baseline)  # Past a limit too: others are compared with it.
            self._queue.append(baseline)

    def _write_start(self, past: Restored) -> None:
        family, original, history = self.job.space.family, self._plan.original, self.history
        start = {"event": "start", "time": time.time(), "goal": dataclasses.asdict(self.goal)}
        start["in_arch"] = list(family.trace.choices) if family else []
        if original:
            start["original"] = original.arch
        if family and family.calibration:
            start["baselines"] = [baseline.arch for baseline in self._plan.baselines]
        if self._repeats:
            start["repeats"] = self._repeats.most
        if rungs := len(ladder_of(self.search)):
            start["rungs"] = rungs
        if self._afresh and (history.trial_states or not all(r.stale for r in history.results)):
            start["afresh"] = True
        if past.outside:
            start["outside"] = past.outside
        self._write(start)

    def _resume_unfinished(self) -> None:
        """Only stepwise trials leave any."""

    def _admitted(self, first: Iterable[Candidate]) -> Iterator[Candidate]:
        baselines = [baseline.key for baseline in self._plan.baselines]
        for candidate in first:
            if self.problem.is_open(candidate) and not self.problem.violation(candidate):
                self.problem.take(candidate)
                yield candidate
            elif not self.problem.can_score(candidate):
                say(f"warning: {candidate} is in `first`, but is left out: the table lacks it")
            elif self.problem.violation(candidate) and candidate.key not in baselines:
                broken = self.goal.broken(self.problem.costs(candidate))
                say(f"warning: {candidate} is in `first`, but is left out: it has {broken}")

    # Handing out candidates.

    def has_work(self) -> bool:
        """It asks the strategy ahead, so that a finished search starts no worker."""
        if self.wanted > 0 and not self._has_waiting and (candidate := self._propose()):
            self._queue.append(candidate)
        return self.wanted > 0 and self._has_waiting

    def ask(self, most: int = 1, worker: int = 0) -> list[Candidate]:
        """Up to `most` candidates for one worker. On one worker, `most` never changes the order."""
        self._start_clock()
        is_adaptive = self.search.until or self._repeats or not self._dispatcher.allows_batches
        if is_adaptive or self.count == self.failures:
            most = 1  # The next result may end the search, or change what is handed out.
        batch: list[Candidate] = []
        while len(batch) < most and self.wanted > 0:
            if batch and not self._strategy.can_run_ahead(self.pending):
                break
            candidate = self._queue.popleft() if self._queue else self._next_for(worker)
            if candidate is None:
                break
            candidate.hint = self._dispatcher.hint(candidate)
            batch.append(candidate)
            self.pending += 1
        return batch

    def give_back(self, candidates: list[Candidate]) -> None:
        """Take back candidates that were not evaluated. They are handed out first."""
        self.pending -= len(candidates)
        self._queue.extendleft(reversed(candidates))

    def _next_for(self, worker: int) -> Candidate | None:
        """The dispatcher picks among all that the strategy can propose without further results."""
        dispatcher = self._dispatcher
        while (waiting := len(dispatcher)) < min(self.wanted, dispatcher.most_waiting):
            if waiting and not self._strategy.can_run_ahead(self.pending + waiting):
                break
            if (candidate := self._propose()) is None:
                break
            dispatcher.add(candidate)
        return dispatcher.take(worker) if len(dispatcher) else None

    def _propose(self) -> Candidate | None:
        if self._is_exhausted:
            return None
        candidate = self._due_repeat() or propose(self._strategy)
        if candidate is None and self._repeats:
            candidate = self._repeats.propose()
        self._is_exhausted = candidate is None
        return candidate

    def _due_repeat(self) -> Candidate | None:
        """Near the end of the budget, or for a row that has reached `until`."""
        if not (repeats := self._repeats):
            return None
        left, seconds, begun = self.wanted, self.search.seconds, self.count + self.pending
        if seconds and self.count:
            left = min(left, self.count * seconds / max(self.elapsed, 1e-9) - begun - 1)
        if left < math.inf and repeats.is_due(left, begun + left):
            return repeats.propose()
        return repeats.propose(self._plan.until) if self.search.until else None

    @property
    def _has_waiting(self) -> bool:
        return bool(self._queue) or len(self._dispatcher) > 0

    # Recording results.

    def tell(self, candidate: Candidate, result: TrialResult, worker: int = 0) -> None:
        """Record the result of a trial that was run in one go."""
        self._receive(result)
        if result.has_steps:
            self.found_steps = True
            self.give_back([candidate])
            return
        result.worker, result.replaces = worker, self._retried.pop(candidate.key, None)
        if result.state is not None:
            result.checkpoint = self._checkpoints.write(self.count + 1, result.step, result.state)
        self._record(candidate, result)

    def _receive(self, result: TrialResult) -> None:
        """Act on what a worker reports beside the metrics."""
        self.record_reads(result.reads)
        for name in result.objects.keys() - self._named_objects:
            self._named_objects.add(name)
            say(
                f"warning: the trial's {name!r} is a {result.objects[name]}, which is no metric, "
                "so rows leave it out. To keep it, save it to a relative path in the trial, and "
                "find that in results.folder(row)"
            )

    def record_reads(self, reads: Reads) -> None:
        """Record what a trial has read. It is an error if that has changed under the search."""
        changed = self._inputs.add(reads) if reads else []
        if not self._terms.keeps:
            refuse_midway(changed)

    @cached_property
    def _inputs(self) -> Inputs:
        """Read late, as a `Review` first brings the file up to date."""
        return self.job.inputs(self._plan.finish or SEARCH)

    def _record(self, candidate: Candidate, result: TrialResult) -> None:
        """The journal comes first, so the strategy never knows more than a resumed one would."""
        result.choices, result.arch = candidate.values, candidate.arch
        own = result.metrics
        result.metrics = self._with_known(candidate, own, result.error)
        carried = self._plan.carried.get(candidate.key, {}).keys() & result.metrics.keys()
        result.carried = sorted(carried - own.keys() - {*self.problem.known}) or None
        result.state, result.reads = None, {}
        result.folder = self.trial.folder(self.job, candidate, result.trial or 0)
        result.elapsed = round(self.elapsed, 3)
        result.extra = self._dispatcher.to_record(result)
        if self._repeats:
            self._merge(candidate, result, self._repeats)
        index = len(self.history.results) if result.replaces is None else result.replaces
        self._journal.write_result(result, self._plan.finish)
        self.pending -= 1
        self._learn(candidate, result, index, [str(candidate.repeat)] if result.draws else ())
        self._delete_unneeded_checkpoints()
        if self.failures == self.count >= MOST_FIRST_FAILURES:
            error = next(r["error"] for r in self.history.rows() if r["status"] == "failed")
            raise SearchError(f"the first {self.count} trials all failed. The first: {error}")

    def _merge(self, candidate: Candidate, result: TrialResult, repeats: "Repeats") -> None:
        """A repeat replaces its candidate's row, with the means and with its own weights."""
        earlier = None
        if (index := repeats.rows.get(candidate.key)) is not None:
            result.replaces, earlier = index, self.history.results[index]
            self._kept.pop(earlier.checkpoint or "", None)
        merge(result, candidate.repeat, earlier, self.problem.known)

    def _with_known(self, candidate: Candidate, metrics: Event, error: str | None) -> Event:
        """With its known costs and, for a finalist, what only the search has measured."""
        costs, carried = self.problem.costs(candidate), self._plan.carried.get(candidate.key, {})
        if error and self._plan.finish:  # Scores of its earlier steps are no result.
            metrics = {name: value for name, value in metrics.items() if name == "seconds"}
        if carried and not (error or self.goal.invalid_reason(carried | metrics | costs)):
            return carried | metrics | costs
        return metrics | costs

    def _learn(
        self, candidate: Candidate, result: TrialResult, index: int, draws: Collection[str]
    ) -> None:
        """Of a repeated candidate, `draws` are the evaluations that are new."""
        row = result.row(self.goal)
        self.count += len(draws) or 1
        self.failures += row["status"] == "failed"
        if row["status"] == "ok":
            self.best = min(self.best or row, row, key=self.goal.losses)
            if self.search.until and result.evaluations >= self.search.repeats:
                self._has_reached_until |= self._plan.until.met_by(row)
        if self._repeats:
            self._repeats.observe(candidate, result, index)
            self.best = self._repeats.leader()
        if result.checkpoint and self._plan.finish:
            self._kept[result.checkpoint] = row
        elif result.checkpoint and row["status"] in ("ok", "infeasible"):
            self._kept[result.checkpoint] = row
            kept = set(map(id, self.goal.worth_keeping(list(self._kept.values()))))
            # A repeated row returns to the front if a lucky one ahead of it falls back.
            kept |= {id(x) for x in self._kept.values() if self._repeats and x.get(REPEATS) != 1}
            self._kept = {name: row for name, row in self._kept.items() if id(row) in kept}
        if result.arch in self.history.baselines:
            self._baseline_files.add(result.checkpoint)
        self._dispatcher.observe(result)
        result.curve = self._curves.pop(result.trial or 0, [])
        self._is_exhausted = False  # What it has learned may give the strategy more to propose.
        costs = self.problem.costs(candidate)
        outcomes = [TrialResult(x | costs) for k, x in (result.draws or {}).items() if k in draws]
        for outcome in outcomes or [result]:
            self._strategy.tell(candidate, self.problem.judged(outcome))

    def _delete_unneeded_checkpoints(self, also_needed: Iterable[str | None] = ()) -> None:
        """Those of the front, of finalists and of unfinished trials stay."""
        if self._checkpoints:
            unfinished = (
                name for x in self.history.trial_states.values() for name in x.checkpoints
            )
            needed = {*self._kept, *self._spared, *unfinished, *also_needed}
            needed |= self._baseline_files
            self._checkpoints.keep(needed, self._journal.sync)

    def _write(self, event: dict[str, Any]) -> None:
        finish = self._plan.finish
        self._journal.write(event | {"finish": finish} if finish else event)

    # Stop rules.

    @property
    def elapsed(self) -> float:
        """Seconds of searching, earlier runs' included, from the first candidate handed out."""
        running = time.monotonic() - self._started_at if self._started_at else 0
        return self._earlier_seconds + running

    def _start_clock(self) -> None:
        self._started_at = self._started_at or time.monotonic()

    def stop_clock(self) -> None:
        self._earlier_seconds, self._started_at = self.elapsed, None

    @property
    def wanted(self) -> float:
        """How many more candidates may be handed out."""
        if self._rule_met or self.found_steps:
            return 0
        return (self._plan.samples or math.inf) - self.count - self.pending

    @property
    def remaining(self) -> float:
        """The most trials that are still to end, which bounds the number of workers."""
        return min(self.wanted + self.pending, self._plan.evaluations)

    @property
    def _rule_met(self) -> str | None:
        samples = self._plan.samples
        if self._cut_short or samples is None or self.count < samples:
            return self._cut_short
        return (
            "every member is through" if self._plan.population else f"it reached samples={samples}"
        )

    @property
    def _cut_short(self) -> str | None:
        """The stop rule that is met, of those that do not wait for running trials."""
        if self._has_reached_until:
            until = self.search.until or {}
            return f"it reached {', '.join(f'{name} {figure(x)}' for name, x in until.items())}"
        if self.search.seconds is not None and self.elapsed >= self.search.seconds:
            return f"it ran for seconds={self.search.seconds:g}"
        return None

    @property
    def reason(self) -> str | None:
        """Why the search is over, once it is."""
        if self.pending:
            return None
        if not self._rule_met and self._is_exhausted and not self._has_waiting:
            if self.problem.draw() is None:
                return self.problem.why_exhausted()
            return "the strategy has no more to propose"
        return self._rule_met

    def close(self, reason: str) -> None:
        stop: Event = {"event": "stop", "reason": reason, "elapsed": round(self.elapsed, 3)}
        if self._cut_off:
            stop["unfinished"] = [result.to_event() for result in self._cut_off]
        self._write(stop)


def _repeats_for(problem: Problem, most: int) -> "Repeats | None":
    if most == 1:
        return None
    from raynas.engine.repeats import Repeats  # It imports SciPy.

    return Repeats(problem, most)
