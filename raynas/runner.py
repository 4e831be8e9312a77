"""One run from start to end: claim the folder, search, train the finalists, write the tables."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from raynas.config import Config
from raynas.engine.changes import Review
from raynas.engine.controller import SCORED, Controller, Terms
from raynas.engine.finish import Finish, finalists
from raynas.engine.plan import Plan
from raynas.errors import InputError, SearchError
from raynas.executors.executor import Executor
from raynas.goal import Row
from raynas.report import facts
from raynas.report.page import write_report
from raynas.results import Results
from raynas.search import Search
from raynas.storage.directory import RunDirectory
from raynas.storage.history import Event, History, row_of
from raynas.storage.journal import Journal, read
from raynas.storage.shared import Storage
from raynas.system import activity
from raynas.system.files import write_csv
from raynas.system.progress import duration, say
from raynas.system.signals import interruptible


def run(
    search: Search,
    out: Path | str,
    address: str | None = None,
    inline: bool = False,
    config: Config | None = None,
    finished: Callable[[Results], None] = lambda results: None,
    changed: str | None = None,
    retry_failed: bool = False,
) -> Results:
    """`finished` sees the results before they are held against `require`."""
    if inline and address:
        raise InputError("--inline runs without Ray, so it takes no --address")
    folder = RunDirectory(out)
    evaluation = Executor(search, folder, config, address, inline)
    team = None if inline else evaluation.team
    plan = Plan(search, folder.path, team=team, config=folder.home_of(config))
    plan.check_space()
    judge = Finish(plan) if search.finish else plan  # Its faults show before the search, too.
    if search.finish and search.storage:
        Storage.of(search.storage, folder.path, ".test")
    with _claimed(folder, config) as journal:
        plan.trial.refresh()
        judge.trial.refresh()
        review = Review(plan, folder, journal.history, changed)
        for predictor in plan.latencies.values():
            if not review.scores_hold and review.changes.keys() & {"space", "inputs"}:
                predictor.set_aside()
            predictor.prepare()
        plan.example()
        _mark_stale(review, journal, folder)
        terms = Terms(review.scores_hold, retry_failed, review.keeps)
        controller = evaluation.controller(plan, journal, terms)
        folder.begin(review.record(), plan.job.seed, config)
        finish = review.name_of(judge) if search.finish else None
        with _optional(folder.facts):
            facts.record(folder, plan, judge)
        try:
            with evaluation:
                _record_latencies(plan, journal)
                _search(controller, evaluation)
                _measure(plan, journal, folder)
                _save_networks(plan, folder, journal.history)
                _finish(plan, finish, journal, evaluation, review)
                _save_networks(judge, folder, journal.history, finish)
        except BaseException as fault:
            with contextlib.suppress(OSError):  # The first fault is the one to report.
                history = read(folder.journal)[0]
                _conclude(plan, folder, history)
                if isinstance(fault, KeyboardInterrupt):
                    _save_networks(plan, folder, history)
                    _save_networks(judge, folder, history, finish)
            raise
        results = _conclude(plan, folder, journal.history)
    finished(results)
    if results.final and all(row["status"] == "failed" for row in results.final):
        raise SearchError(
            f"every finalist failed. The first: {results.final[0]['error']}\n"
            "The fault is in `finish`, and the search's results stand. Mend `finish` and its "
            "settings, and the same command trains the finalists again"
        )
    if search.require:
        best = results.final[0] if results.final else results.best
        if not judge.require.met_by(best):
            name = "the best finalist" if results.final else "the best"
            missed = (
                judge.require.invalid_reason(best) or f"{name} has {judge.require.broken(best)}"
            )
            raise SearchError(f"the required result was missed: {missed}")
    return results


@contextlib.contextmanager
def _claimed(folder: RunDirectory, config: Config | None) -> Iterator[Journal]:
    with (
        interruptible(),
        folder.claimed(config),
        contextlib.closing(Journal(folder.journal)) as journal,
        activity.published(folder.activity),
    ):
        yield journal


def _mark_stale(review: Review, journal: Journal, folder: RunDirectory) -> None:
    if review.rescores:
        count = sum("stale" not in result for result in journal.history.results)
        event: Event = {"event": "stale"}
        if (written := folder.path / "trials").exists():  # New trials would write over these.
            event["trials"] = f"trials-stale-{len(journal.history.results)}"
            written.rename(folder.path / event["trials"])
        journal.write(event)
        journal.sync()
        for verdict in (folder.audit, folder.audit.with_suffix(".png")):  # Its trainings stay.
            verdict.unlink(missing_ok=True)
        say(f"{count:,} rows are stale, as {review.description}")


def _search(controller: Controller, evaluation: Executor) -> None:
    for note in controller.plan.notes:
        say(f"warning: {note}")
    controller = evaluation.run(controller, "Searching")
    history, took = controller.history, duration(controller.elapsed)
    say(f"Stopped after {controller.count:,} evaluations in {took}: {history.reason}")
    if history.unfinished:
        say(f"Unfinished trials: {len(history.unfinished):,}. They go on when the search does")
    _warn(controller.plan, history.rows())


def _save_networks(
    plan: Plan, folder: RunDirectory, history: History, finish: str | None = None
) -> None:
    if plan.trial.keeps_weights and bool(plan.finish) == bool(finish):
        from raynas.trained.saving import save_networks

        save_networks(plan, folder, history, finish)


def _record_latencies(plan: Plan, journal: Journal) -> None:
    if plan.latencies or journal.history.latencies:
        from raynas.trained import front_latency

        known = {
            metric: front_latency.facts(predictor) for metric, predictor in plan.latencies.items()
        }
        if known != journal.history.latencies:
            journal.write({"event": "latencies", "of": known})


def _measure(plan: Plan, journal: Journal, folder: RunDirectory) -> None:
    """Before the finalists, so that none is trained which is over a limit."""
    if plan.latencies:
        from raynas.trained import front_latency

        front_latency.measure_front(plan, journal, folder)


def _finish(
    plan: Plan, name: str | None, journal: Journal, evaluation: Executor, review: Review
) -> None:
    history = journal.history
    chosen = finalists(history.results, plan.goal, plan.search.finalists) if name else []
    if chosen or history.finalists:
        choices = [result["choices"] for result in chosen]
        journal.write({"event": "finalists", "of": name if chosen else None, "choices": choices})
    if name and chosen:
        finish = Finish(plan, chosen, name)
        controller = evaluation.controller(finish, journal, Terms(True, keeps=review.keeps))
        evaluation.run(controller, f"Training {len(chosen)} finalist{'s' * (len(chosen) > 1)}")
        _warn(finish, [row for _, row in history.final()])


def _warn(plan: Plan, rows: list[Row]) -> None:
    if failed := [row for row in rows if row["status"] == "failed"]:
        say(f"warning: {len(failed):,} failed. The first: {failed[0]['error'].splitlines()[0]}")
        if not plan.finish and len(failed) < len(rows):
            say("To try them again, add --retry-failed (in Python, retry_failed=True)")
    for doubt in plan.trial.score_warnings([row for row in rows if row["status"] != "stale"]):
        say(f"warning: {doubt}")


def _conclude(plan: Plan, folder: RunDirectory, history: History) -> Results:
    results = Results(folder, history, plan.search)
    write_csv(folder.path / "results.csv", results.rows)
    write_csv(folder.path / "front.csv", results.front)
    if history.finalists:
        write_csv(folder.path / "final.csv", results.final)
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


def train(
    search: Search, out: Path | str, config: Config | None = None, changed: str | None = None
) -> Path:
    """Train the search's shared weights alone, into its run directory."""
    with _opened(search, out, config, changed) as (plan, *_):
        return plan.trial.train(plan.job)


def train_alone(
    search: Search, out: Path | str, config: Config | None, arch: str, changed: str | None = None
) -> Row:
    """Train one network as a finalist is trained, and keep it in the run directory."""
    with _opened(search, out, config, changed) as (plan, journal, evaluation, review):
        name = review.name_of(Finish(plan))
        finish = Finish(plan, [_named(arch, plan, journal.history)], name)
        controller = evaluation.controller(finish, journal, Terms(True, keeps=review.keeps))
        controller = evaluation.run(controller, "Training")
        _save_networks(finish, RunDirectory(out), journal.history, name)
        result = controller.history.latest(finish.first[0].values)
        assert result is not None
        row = row_of(result, finish.goal)
        if row["status"] == "failed":
            raise SearchError(f"the training failed: {row['error']}")
        return row


def _named(arch: str, plan: Plan, history: History) -> Event:
    """The result that a text names. What it leaves open is as in the best row that fits it."""
    named = plan.space.named(arch)
    rows = [r for r in history.results if row_of(r, plan.goal)["status"] in SCORED]
    rows.sort(key=lambda r: ("pruned" in r, plan.goal.losses(r["metrics"])))
    if fitting := next((r for r in rows if named.items() <= r["choices"].items()), None):
        return fitting
    hyper = (
        {k: v for k, v in rows[0]["choices"].items() if k not in history.in_arch} if rows else {}
    )
    return {"choices": plan.space.candidate(hyper | named).values, "metrics": {}}


@contextlib.contextmanager
def _opened(
    search: Search, out: Path | str, config: Config | None, changed: str | None
) -> Iterator[tuple[Plan, Journal, Executor, Review]]:
    """For a training in this process, which needs Ray only if it has several workers."""
    folder = RunDirectory(out)
    evaluation = Executor(search, folder, config, None, inline=True)
    plan = Plan(search, folder.path, team=evaluation.team, config=folder.home_of(config))
    with _claimed(folder, config) as journal, evaluation:
        review = Review(plan, folder, journal.history, changed)
        _mark_stale(review, journal, folder)
        folder.begin(review.record(), plan.job.seed, config)
        yield plan, journal, evaluation, review
