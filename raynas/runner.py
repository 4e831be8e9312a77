"""One run from start to end: claim the folder, prepare the trial, feed workers, write tables."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from raynas.attempt import attempt
from raynas.config import Config
from raynas.errors import InputError, SearchError, figure
from raynas.journal import History, Journal, read
from raynas.ledger import Ledger
from raynas.plan import Plan
from raynas.progress import Bar, duration, say
from raynas.results import Results
from raynas.run_directory import RunDirectory
from raynas.search import Search
from raynas.trial import Evaluator, FunctionTrial

REFRESH_SECONDS = 0.1


def run(
    search: Search,
    out: Path | str,
    address: str | None = None,
    inline: bool = False,
    config: Config | None = None,
    finished: Callable[[Results], None] = lambda results: None,
) -> Results:
    """`finished` sees the results before they are held against `require`."""
    if inline and address:
        raise InputError("--inline runs without Ray, so it takes no --address")
    folder = RunDirectory(out)
    plan = Plan(search, folder.path)
    with folder.claimed(config), contextlib.closing(Journal(folder.journal)) as journal:
        fingerprint = plan.fingerprint()
        if keep := journal.history.has_scores:
            folder.verify(fingerprint)
        reusable = keep or folder.matches(fingerprint)
        ledger = Ledger(plan, journal, reusable)
        folder.begin(fingerprint, plan.job.seed, config, keep)
        ledger.open()
        if ledger.count:
            say(f"Going on from {ledger.count:,} results in {folder.name}")
        try:
            if ledger.has_work():
                _evaluate(ledger, folder, address, inline, config)
            reason = ledger.reason or "the workers have stopped"
            ledger.close(reason)
        except BaseException:
            with contextlib.suppress(OSError):  # The first fault is the one to report.
                _conclude(plan, folder, read(folder.journal)[0], inline)
            raise
        results = _conclude(plan, folder, journal.history, inline)
    say(f"Stopped after {ledger.count:,} evaluations in {duration(ledger.elapsed)}: {reason}")
    if failed := [row for row in results.rows if row["status"] == "failed"]:
        say(f"warning: {len(failed):,} failed. The first: {failed[0]['error'].splitlines()[0]}")
    for doubt in plan.trial.doubts(results.rows):
        say(f"warning: {doubt}")
    finished(results)
    if search.require and not plan.require.met_by(best := results.best):
        missed = plan.require.flaw(best) or f"the best has {plan.require.broken(best)}"
        raise SearchError(f"the required result was missed: {missed}")
    return results


def train(search: Search, out: Path | str, config: Config | None = None) -> Path:
    """Train the search's shared weights alone, into its run directory."""
    folder = RunDirectory(out)
    plan = Plan(search, folder.path)
    with folder.claimed(config):
        fingerprint = plan.fingerprint()
        if keep := read(folder.journal)[0].has_scores:
            folder.verify(fingerprint)
        folder.begin(fingerprint, plan.job.seed, config, keep)
        return plan.trial.train(plan.job)


def _evaluate(
    ledger: Ledger, folder: RunDirectory, address: str | None, inline: bool, config: Config | None
) -> None:
    plan = ledger.plan
    if inline:
        evaluator = _prepare(plan, folder)
        evaluator.start(plan.job.gpu)
        with _Display(ledger) as display:
            while batch := ledger.ask():
                ledger.tell(batch[0], attempt(evaluator, batch[0], plan.search.trial_seconds))
                display.refresh()
        return
    from raynas.runtime import feed, session

    with session.connected(address):
        resources = session.resources(plan.search)  # Before hours of training, not after.
        evaluator = _prepare(plan, folder)
        say(f"Searching on {resources}")
        with _Display(ledger) as display:
            feed.run(ledger, evaluator, resources, config, display.refresh)


def _prepare(plan: Plan, folder: RunDirectory) -> Evaluator:
    evaluator = plan.trial.prepare(plan.job)
    if fingerprint := evaluator.fingerprint():
        folder.verify(fingerprint)
        folder.amend("fingerprint", fingerprint)
    return evaluator


def _conclude(plan: Plan, folder: RunDirectory, history: History, inline: bool) -> Results:
    results = Results(folder, history, plan.search)
    folder.write_table("results.csv", results.rows)
    folder.write_table("front.csv", results.front)
    if inline and isinstance(plan.trial, FunctionTrial):
        # A function that counts its calls or fills a cache is still the same function.
        folder.amend("fingerprint_at_stop", plan.trial.fingerprint(plan.job))
    return results


class _Display(Bar):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__("Searching")
        self._ledger, self._shown = ledger, 0.0
        samples, size = ledger.plan.samples, ledger.plan.size
        self._total = min(samples or size, size)

    def refresh(self) -> None:
        if time.monotonic() < self._shown + REFRESH_SECONDS:
            return
        self._shown = time.monotonic()
        ledger, seconds = self._ledger, self._ledger.plan.search.seconds
        position, shares, notes = f"{ledger.count:,}", [], []
        if self._total < 1e9:
            position += f"/{self._total:,.0f}"
            shares.append(ledger.count / self._total)
        if seconds:
            shares.append(ledger.elapsed / seconds)
        if best := ledger.best:
            scores = (f"{name} {figure(best[name])}" for name in ledger.goal.objectives)
            notes.append(f"best {' at '.join(scores)}")
        if ledger.failures:
            notes.append(f"{ledger.failures:,} failed")
        self.show(max(shares, default=None), position, ", ".join(notes))
