"""One run from start to end: lock the folder, search, train the finalists, write the tables.

Start reading here, then `engine/plan.py` and `engine/controller.py`.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from raynas.config import Config
from raynas.engine import prior
from raynas.engine.changes import Review
from raynas.engine.controller import Controller
from raynas.engine.finalists import finalists_of
from raynas.engine.finish import finish_plan, rung_plan
from raynas.engine.plan import Plan
from raynas.engine.restore import SCORED, Terms
from raynas.engine.spec import SearchSpec, ladder_of
from raynas.engine.stepwise_controller import StepwiseController
from raynas.errors import InputError, SearchError, counted
from raynas.executors.executor import Executor
from raynas.goal import Goal, Row
from raynas.report import facts
from raynas.report.page import write_report
from raynas.storage.directory import RunDirectory
from raynas.storage.history import History
from raynas.storage.journal import Journal, read
from raynas.storage.run import Run
from raynas.storage.shared import SharedStorage
from raynas.system import activity
from raynas.system.files import write_csv
from raynas.system.progress import duration, say
from raynas.system.signals import interruptible
from raynas.trial_result import TrialResult


def run(
    search: SearchSpec,
    out: Path | str,
    address: str | None = None,
    inline: bool = False,
    config: Config | None = None,
    finished: Callable[[Run], None] = lambda run: None,
    changed: str | None = None,
    retry_failed: bool = False,
) -> Run:
    """Run a search, or go on with it. `finished` sees the run before `require` is checked."""
    if inline and address:
        raise InputError("--inline runs without Ray, so it takes no --address")
    folder = RunDirectory(out)
    executor, launch_group = Executor(folder), None
    if not inline:
        from raynas.executors.ray.executor import RayExecutor

        executor = RayExecutor(search, folder, config, address)
        launch_group = executor.launch_group
    plan = Plan(search, folder.path, launch_group=launch_group, config=folder.home_of(config))
    plan.check_space()
    # Their faults show before the search.
    finishes = [finish_plan(plan, rung=rung) for rung in range(len(ladder_of(search)))]
    final = finishes[-1] if finishes else plan
    if search.finish and search.storage:
        SharedStorage.of(search.storage, folder.path, ".test")
    with _claimed(folder, config) as journal:
        for each in (plan, *finishes):
            each.trial.refresh()
        review = Review(plan, folder, journal.history, changed)
        _calibrate(plan)
        for predictor in plan.latencies.values():
            if not review.scores_hold and review.changes.keys() & {"space", "inputs"}:
                predictor.set_aside()
            predictor.prepare()
        plan.example()
        from_prior = prior.new_results(plan, journal.history)
        review.mark_stale(journal)
        terms = Terms(review.scores_hold, retry_failed, review.keeps)
        controller = _controller(plan, journal, replace(terms, prior=from_prior))
        folder.begin(review.record(), plan.job.seed, config)
        names = review.names_of(finishes)
        finishes = [finish_plan(plan, name=name, rung=rung) for rung, name in enumerate(names)]
        with _optional(folder.facts):
            facts.record(folder, plan.problem(), plan.trial, final.trial)
        try:
            with executor:
                _record_latencies(plan, journal)
                _search(plan, controller, journal, executor, terms)
                _measure_latencies(plan, journal, folder)
                _save_networks([plan], folder, journal.history)
                _score_on_test(plan, journal)
                _train_finalists(plan, names, journal, executor, terms)
        except BaseException as fault:
            with contextlib.suppress(OSError):  # The first fault is the one to report.
                history = read(folder.journal)[0]
                _write_tables(folder, history)
                if isinstance(fault, KeyboardInterrupt):
                    _save_networks([plan, *finishes], folder, history)
            raise
        result = _write_tables(folder, journal.history)
    finished(result)
    _check_outcome(result, final.require if search.require else None)
    return result


@contextlib.contextmanager
def _claimed(folder: RunDirectory, config: Config | None) -> Iterator[Journal]:
    with (
        interruptible(),
        folder.claimed(config),
        contextlib.closing(Journal(folder.journal)) as journal,
        activity.published(folder.activity),
    ):
        yield journal


def _calibrate(plan: Plan) -> None:
    if plan.space.family and plan.space.family.calibration:
        plan.space.family.calibration.save()


def _controller(plan: Plan, journal: Journal, terms: Terms) -> Controller:
    if plan.trial.can_step and journal.history.part(plan.finish).steps:
        plan.stepwise = True  # An earlier run has seen it report steps.
    return (StepwiseController if plan.stepwise else Controller)(plan, journal, terms)


def _evaluate(
    plan: Plan,
    controller: Controller,
    journal: Journal,
    executor: Executor,
    terms: Terms,
    title: str,
) -> Controller:
    """Run the opened controller to its end. Returns the one that ended the search."""
    if controller.has_work():
        executor.run(plan, controller, title)
    if controller.found_steps:
        say("The trial reports several steps, so it starts again with each step recorded")
        plan.stepwise = True
        controller = _controller(plan, journal, replace(terms, scores_hold=True))
        controller.open()
        return _evaluate(plan, controller, journal, executor, terms, title)
    controller.close(controller.reason or "the workers have stopped")
    return controller


def _search(
    plan: Plan, controller: Controller, journal: Journal, executor: Executor, terms: Terms
) -> None:
    for note in plan.notes:
        say(f"warning: {note}")
    if plan.known and plan.space.family and (inputs := plan.space.family.inputs) and inputs.length:
        say(f"Costs are for a length of {inputs.length}")
    controller.open()
    if controller.count or controller.pending:
        running = f" and {controller.pending:,} unfinished trials" if controller.pending else ""
        say(f"Going on from {controller.count:,} results{running} in {executor.folder.name}")
    controller = _evaluate(plan, controller, journal, executor, terms, "Searching")
    if unconfirmed := sum(result.unfinished for result in journal.history.results):
        say(
            f"Left off the front as unfinished, with too few evaluations to trust: "
            f"{counted(unconfirmed, 'row')}. A larger budget repeats them"
        )
    if outside := sum(result.outside and not result.stale for result in journal.history.results):
        say(f"Left off the front, as outside the space: {counted(outside, 'earlier row')}")
    history, took = controller.history, duration(controller.elapsed)
    say(f"Stopped after {controller.count:,} evaluations in {took}: {history.reason}")
    if history.unfinished:
        say(f"Unfinished trials: {len(history.unfinished):,}. They go on when the search does")
    _warn(plan, history.rows())


def _train_finalists(
    plan: Plan, names: list[str], journal: Journal, executor: Executor, terms: Terms
) -> None:
    """Run each trial of the `finish` on its finalists."""
    history, counts = journal.history, [rung.finalists for rung in ladder_of(plan.search)]
    if history.finalists and not (names and finalists_of(plan, history, 1)):
        journal.write({"event": "finalists", "of": None, "choices": []})
    for rung, name in enumerate(names):
        if (finish := rung_plan(plan, history, names[: rung + 1])) is None:
            return
        choices = [candidate.values for candidate in finish.first]
        event = {"event": "finalists", "of": name, "choices": choices, "counts": counts}
        journal.write(event | {"after": names[:rung], "is_open": not finish.is_listed})
        title = f"Training {counted(len(choices) or counts[rung], 'finalist')}"
        title += f" by trial {rung + 1} of {len(names)}" if len(names) > 1 else ""
        _train(finish, journal, executor, terms.keeps, title)
        _warn(finish, [row for _, row in history.final()])
        _save_networks([finish], executor.folder, history)
    if names:
        _measure_latencies(plan, journal, executor.folder, is_finished=True)


def _train(finish: Plan, journal: Journal, executor: Executor, keeps: bool, title: str) -> None:
    terms = Terms(scores_hold=True, keeps=keeps)
    controller = _controller(finish, journal, terms)
    controller.open()
    _evaluate(finish, controller, journal, executor, terms, title)


# The next four import torch, which a search of the user's own function may not need.


def _save_networks(plans: list[Plan], folder: RunDirectory, history: History) -> None:
    for plan in dict.fromkeys(plans):
        if plan.trial.keeps_weights:
            from raynas.trained.saving import save_networks

            save_networks(plan.trial, plan.job, folder, history)


def _record_latencies(plan: Plan, journal: Journal) -> None:
    if plan.latencies or journal.history.latencies:
        from raynas.trained.front_latency import facts

        known = {metric: facts(predictor) for metric, predictor in plan.latencies.items()}
        if known != journal.history.latencies:
            journal.write({"event": "latencies", "of": known})


def _measure_latencies(
    plan: Plan, journal: Journal, folder: RunDirectory, is_finished: bool = False
) -> None:
    """Before the finalists, so that none is trained which is over a limit."""
    if plan.latencies:
        from raynas.trained.front_latency import measure_front

        measure_front(plan, journal, folder, is_finished)


def _score_on_test(plan: Plan, journal: Journal) -> None:
    if journal.history.is_refitted:
        from raynas.trained.testing import score_on_test

        score_on_test(plan, journal)


def _warn(plan: Plan, rows: list[Row]) -> None:
    if failed := [row for row in rows if row["status"] == "failed"]:
        say(f"warning: {len(failed):,} failed. The first: {failed[0]['error'].splitlines()[0]}")
        if not plan.finish and len(failed) < len(rows):
            say("To try them again, add --retry-failed (in Python, retry_failed=True)")
    for warning in plan.trial.score_warnings([row for row in rows if row["status"] != "stale"]):
        say(f"warning: {warning}")


def _write_tables(folder: RunDirectory, history: History) -> Run:
    result = Run(folder, history)
    write_csv(folder.path / "results.csv", result.rows)
    write_csv(folder.path / "front.csv", result.front)
    if history.finalists:
        write_csv(folder.path / "final.csv", result.final)
    with _optional(folder.report):
        write_report(folder)
    return result


def _check_outcome(result: Run, required: Goal | None) -> None:
    if result.final and all(row["status"] == "failed" for row in result.final):
        raise SearchError(
            f"every finalist failed. The first: {result.final[0]['error']}\n"
            "The fault is in `finish`, and the search's results stand. Mend `finish` and its "
            "settings, and the same command trains the finalists again"
        )
    if required is None:
        return
    best = result.final[0] if result.final else result.best
    if not required.met_by(best):
        name = "the best finalist" if result.final else "the best"
        missed = required.invalid_reason(best) or f"{name} has {required.broken(best)}"
        raise SearchError(f"the required result was missed: {missed}")


@contextlib.contextmanager
def _optional(path: Path) -> Iterator[None]:
    """No fault of the page is worth a search."""
    try:
        yield
    except Exception as error:
        say(f"warning: {path.name} was not written: {type(error).__name__}: {error}")


def train(
    search: SearchSpec, out: Path | str, config: Config | None = None, changed: str | None = None
) -> Path:
    """Train the search's shared weights alone, into its run directory."""
    with _opened(search, out, config, changed) as (plan, *_):
        return plan.trial.train(plan.job)


def train_alone(
    search: SearchSpec,
    out: Path | str,
    config: Config | None,
    arch: str,
    changed: str | None = None,
) -> Row:
    """Train one network as a finalist is trained, and keep it in the run directory."""
    with _opened(search, out, config, changed) as (plan, journal, executor, review):
        name = review.name_of(finish_plan(plan))
        finish = finish_plan(plan, [_named(arch, plan, journal.history)], name)
        _train(finish, journal, executor, review.keeps, "Training")
        _save_networks([finish], executor.folder, journal.history)
        result = journal.history.part(name).latest(finish.first[0].values)
        assert result is not None
        row = result.row(finish.goal)
        if row["status"] == "failed":
            raise SearchError(f"the training failed: {row['error']}")
        return row


def _named(arch: str, plan: Plan, history: History) -> TrialResult:
    """The result that a text names. What it leaves open is as in the best result that fits it."""
    named = plan.space.named(arch)
    scored = [result for result in history.results if result.status(plan.goal) in SCORED]
    scored.sort(key=lambda result: (result.pruned, plan.goal.losses(result.metrics)))
    for result in scored:
        if named.items() <= result.choices.items():
            return result
    best = scored[0].choices if scored else {}
    hyper = {key: value for key, value in best.items() if key not in history.in_arch}
    return TrialResult({}, choices=plan.space.candidate(hyper | named).values)


@contextlib.contextmanager
def _opened(
    search: SearchSpec, out: Path | str, config: Config | None, changed: str | None
) -> Iterator[tuple[Plan, Journal, Executor, Review]]:
    """For a training in this process, which needs Ray only if it has several workers."""
    from raynas.executors.ray.executor import RayExecutor

    folder = RunDirectory(out)
    on_ray = RayExecutor(search, folder, config, None)
    plan = Plan(search, folder.path, None, on_ray.launch_group, folder.home_of(config))
    with _claimed(folder, config) as journal, on_ray, Executor(folder) as executor:
        review = Review(plan, folder, journal.history, changed)
        _calibrate(plan)
        review.mark_stale(journal)
        folder.begin(review.record(), plan.job.seed, config)
        yield plan, journal, executor, review
