"""One run from start to end: claim the folder, search, train the finalists, write the tables."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from raynas import activity
from raynas.config import Config
from raynas.errors import InputError, SearchError
from raynas.evaluation import Evaluation
from raynas.files import write_csv
from raynas.finish import Finish, finalists
from raynas.goal import Row
from raynas.history import Event, History, row_of
from raynas.journal import Journal, read
from raynas.ledger import Ledger
from raynas.own.trial import OwnTrial
from raynas.plan import Plan
from raynas.progress import duration, say
from raynas.report import facts
from raynas.report.page import write_report
from raynas.results import Results
from raynas.run_directory import RunDirectory
from raynas.search import Search
from raynas.storage import Storage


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
    evaluation = Evaluation(search, folder, config, address, inline)
    plan = Plan(search, folder.path, team=None if inline else evaluation.team)
    judge = Finish(plan) if search.finish else plan  # Its faults show before the search, too.
    if search.finish and search.storage:
        Storage.of(search.storage, folder.path, ".test")
    with _claimed(folder, config) as journal:
        fingerprint = plan.fingerprint()
        if keep := journal.history.has_scores:
            folder.verify(fingerprint)
        for predictor in plan.latencies.values():
            predictor.prepare()
        ledger = evaluation.ledger(plan, journal, reusable=keep or folder.matches(fingerprint))
        folder.begin(fingerprint, plan.job.seed, config, keep)
        with _optional(folder.facts):
            facts.record(folder, plan, judge)
        try:
            with evaluation:
                _record_latencies(plan, journal)
                _search(ledger, evaluation, folder)
                _measure(plan, journal, folder)
                _finish(plan, journal, evaluation)
        except BaseException:
            with contextlib.suppress(OSError):  # The first fault is the one to report.
                _conclude(plan, folder, read(folder.journal)[0], inline)
            raise
        results = _conclude(plan, folder, journal.history, inline)
    finished(results)
    if search.finish and results.front and all(r["status"] == "failed" for r in results.final):
        raise SearchError(f"every finalist failed. The first: {results.final[0]['error']}")
    if search.require:
        best = results.final[0] if results.final else results.best
        if not judge.require.met_by(best):
            name = "the best finalist" if results.final else "the best"
            missed = judge.require.flaw(best) or f"{name} has {judge.require.broken(best)}"
            raise SearchError(f"the required result was missed: {missed}")
    return results


@contextlib.contextmanager
def _claimed(folder: RunDirectory, config: Config | None) -> Iterator[Journal]:
    with (
        folder.claimed(config),
        contextlib.closing(Journal(folder.journal)) as journal,
        activity.published(folder.activity),
    ):
        yield journal


def _search(ledger: Ledger, evaluation: Evaluation, folder: RunDirectory) -> None:
    for note in ledger.plan.notes:
        say(f"warning: {note}")
    ledger.open()
    if ledger.count or ledger.pending:
        unfinished = f" and {ledger.pending:,} unfinished trials" if ledger.pending else ""
        say(f"Going on from {ledger.count:,} results{unfinished} in {folder.name}")
    reason = evaluation.run(ledger, "Searching")
    say(f"Stopped after {ledger.count:,} evaluations in {duration(ledger.elapsed)}: {reason}")
    _warn(ledger.plan, ledger.history.rows())


def _record_latencies(plan: Plan, journal: Journal) -> None:
    if plan.latencies or journal.history.latencies:
        from raynas.latency import measuring

        known = {metric: measuring.facts(predictor) for metric, predictor in plan.latencies.items()}
        if known != journal.history.latencies:
            journal.write({"event": "latencies", "of": known})


def _measure(plan: Plan, journal: Journal, folder: RunDirectory) -> None:
    """Before the finalists, so that none is trained which is over a limit."""
    if plan.latencies:
        from raynas.latency import measuring

        measuring.measure_front(plan, journal, folder)


def _finish(plan: Plan, journal: Journal, evaluation: Evaluation) -> None:
    history, search = journal.history, plan.search
    chosen = finalists(history.results, plan.goal, search.finalists) if search.finish else []
    finish = Finish(plan, chosen) if chosen else None
    if finish or history.finalists:
        choices = [result["choices"] for result in chosen]
        journal.write({"event": "finalists", "of": finish and finish.finish, "choices": choices})
    if finish:
        ledger = evaluation.ledger(finish, journal, reusable=True)
        ledger.open()
        evaluation.run(ledger, f"Training {len(chosen)} finalist{'s' * (len(chosen) > 1)}")
        _warn(finish, [row for _, row in history.final()])


def _warn(plan: Plan, rows: list[Row]) -> None:
    if failed := [row for row in rows if row["status"] == "failed"]:
        say(f"warning: {len(failed):,} failed. The first: {failed[0]['error'].splitlines()[0]}")
    for doubt in plan.trial.doubts(rows):
        say(f"warning: {doubt}")


def _conclude(plan: Plan, folder: RunDirectory, history: History, inline: bool) -> Results:
    results = Results(folder, history, plan.search)
    write_csv(folder.path / "results.csv", results.rows)
    write_csv(folder.path / "front.csv", results.front)
    if history.finalists:
        write_csv(folder.path / "final.csv", results.final)
    if inline and isinstance(plan.trial, OwnTrial):
        # A function that counts its calls or fills a cache is still the same function.
        folder.amend("fingerprint_at_stop", {"trial": plan.fingerprint()["trial"]})
    with _optional(folder.report):
        write_report(folder)
    return results


@contextlib.contextmanager
def _optional(path: Path) -> Iterator[None]:
    """No fault of the page is worth a search."""
    try:
        yield
    except Exception as error:
        say(f"warning: {path.name} was not written: {error}")


def train(search: Search, out: Path | str, config: Config | None = None) -> Path:
    """Train the search's shared weights alone, into its run directory."""
    with _opened(search, out, config) as (plan, _, _):
        return plan.trial.train(plan.job)


def train_alone(search: Search, out: Path | str, config: Config | None, arch: str) -> Row:
    """Train one network as a finalist is trained, and keep it in the run directory."""
    with _opened(search, out, config) as (plan, journal, evaluation):
        finish = Finish(plan, [_named(arch, plan, journal.history)])
        ledger = evaluation.ledger(finish, journal, reusable=True)
        ledger.open()
        evaluation.run(ledger, "Training")
        result = ledger.history.latest(finish.first[0].values)
        assert result is not None
        row = row_of(result, finish.goal)
        if row["status"] == "failed":
            raise SearchError(f"the training failed: {row['error']}")
        return row


def _named(arch: str, plan: Plan, history: History) -> Event:
    """The result that a text names. What it leaves open is as in the best row that fits it."""
    named = plan.space.named(arch)
    rows = [r for r in history.results if row_of(r, plan.goal)["status"] != "failed"]
    rows.sort(key=lambda r: ("pruned" in r, plan.goal.losses(r["metrics"])))
    if fitting := next((r for r in rows if named.items() <= r["choices"].items()), None):
        return fitting
    hyper = (
        {k: v for k, v in rows[0]["choices"].items() if k not in history.in_arch} if rows else {}
    )
    return {"choices": plan.space.candidate(hyper | named).values, "metrics": {}}


@contextlib.contextmanager
def _opened(
    search: Search, out: Path | str, config: Config | None
) -> Iterator[tuple[Plan, Journal, Evaluation]]:
    """For a training in this process, which needs Ray only if it has several workers."""
    folder = RunDirectory(out)
    evaluation = Evaluation(search, folder, config, None, inline=True)
    plan = Plan(search, folder.path, team=evaluation.team)
    with _claimed(folder, config) as journal, evaluation:
        fingerprint = plan.fingerprint()
        if keep := journal.history.has_scores:
            folder.verify(fingerprint)
        folder.begin(fingerprint, plan.job.seed, config, keep)
        yield plan, journal, evaluation
