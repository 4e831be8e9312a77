"""`raynas check`"""

import argparse
import contextlib
import functools
import math
import sys
from collections.abc import Callable

from raynas.cli.configured import configured
from raynas.engine import prior
from raynas.engine.changes import Review
from raynas.engine.finish import finish_plan
from raynas.engine.plan import ENDLESS, Plan
from raynas.engine.spec import ladder_of
from raynas.engine.stepwise_controller import StepwiseTask
from raynas.errors import SearchError, counted, figure
from raynas.executors.attempt import StepwiseAttempt, attempt
from raynas.executors.ray.resources import Resources
from raynas.executors.ray.session import local_resources
from raynas.spaces.candidate import Candidate
from raynas.storage.directory import RunDirectory
from raynas.storage.journal import read
from raynas.strategies.default import started
from raynas.system.progress import duration
from raynas.system.scoped import threads
from raynas.tracking.reads import Watcher
from raynas.trial import ResumePoint, StepEvaluator

DRAWS = 200


def main(arguments: argparse.Namespace) -> None:
    report = functools.partial(print, file=sys.stdout, flush=True)
    with configured(arguments) as (config, search, out):
        folder = RunDirectory(out)
        if folder.has_begun:
            folder.about()
        plan = Plan(search, folder.path, config=folder.home_of(config))
        plan.check_space()
        ladder = [
            (finish_plan(plan, rung=at), x.finalists) for at, x in enumerate(ladder_of(search))
        ]
        latencies = [predictor.dry_run() for predictor in plan.latencies.values()]
        strategy, candidate = started(plan.strategy, plan.problem()), plan.example()
        for line in _describe(plan) + latencies:
            report(line)
        history = read(folder.journal)[0]
        review = Review(plan, folder, history, arguments.changed)
        fresh = sum(result.evaluations for result in history.results if not result.stale)
        done = fresh if history.has_scores and not review.rescores else 0
        count = max(plan.evaluations - done, 0)
        prior.new_results(plan, history)
        resources = local_resources(search, plan.trial, count if plan.stepwise else None)
        scheduler = f" under {_named(search.scheduler)}" if search.scheduler else ""
        report(f"Strategy: {strategy!r}{scheduler}, on {resources}")
        for note in plan.notes:
            report(f"warning: {note}")

        each, training = _try(plan, candidate, resources, report)
        parts = [f"{duration(training)} to train the super-net"] if training else []
        if ahead := strategy.dry_run():
            parts.append(f"{duration(ahead)} for the strategy's training")
        steps = min(filter(None, (plan.steps, plan.trial.steps)), default=math.inf)
        steps = steps if plan.stepwise else 1
        seconds = count * steps * each / resources.workers if count and each else 0
        if (seconds := min(seconds, search.seconds or math.inf)) < math.inf:
            what = counted(count, "evaluation") if search.seconds is None else "the search"
            bound = "at most " if plan.prunes else ""
            parts.append(f"{bound}{duration(seconds)} for {what}")
        elif steps == math.inf:
            parts.append(f"{duration(each)} a step")
        else:
            parts.append(f"{duration(each * steps)} an evaluation, until the target is met")
        for finish, count in ladder:
            resources = local_resources(search, finish.trial, count)
            each, _ = _try(finish, finish.space.candidate(candidate.values), resources, report)
            length = finish.trial.steps if finish.stepwise else 1
            seconds = each * (length or 1) * count / resources.workers
            who = counted(count, "finalist") if len(ladder) > 1 else "the finalists"
            parts.append(f"{duration(seconds)}{'' if length else ' a step'} for {who}")
        report(f"Estimate: {', then '.join(parts)}")


def _named(scheduler: object) -> str:
    return repr(scheduler) if hasattr(scheduler, "steps") else type(scheduler).__name__


def _try(
    plan: Plan, candidate: Candidate, resources: Resources, report: Callable[[str], None]
) -> tuple[float, float]:
    """The seconds of one evaluation or step, and those of training the super-net."""
    evaluator, training = plan.trial.dry_run(plan.job)
    evaluator.start(plan.job.gpu)
    # As many threads as a worker has.
    with contextlib.closing(evaluator), threads(max(1, int(resources.cpus))):
        if (plan.stepwise or plan.trial.can_step) and isinstance(evaluator, StepEvaluator):
            task = StepwiseTask(candidate.genes, ResumePoint(trial=1), 0, 0.0)
            stepping = StepwiseAttempt(
                plan.space, evaluator, task, plan.search.trial_seconds, Watcher()
            )
            with contextlib.closing(stepping):
                tried = stepping.advance()
            plan.stepwise = plan.stepwise or not (tried.last or tried.error)
        else:
            tried = attempt(evaluator, candidate, plan.search.trial_seconds, Watcher())
    metrics = tried.metrics | plan.problem().costs(candidate)
    who, name = "`finish`" if plan.finish else "the trial", str(candidate) or "the model"
    if tried.error:
        raise SearchError(f"{who} failed on {name}: {tried.error}")
    may_come_later = plan.finish or (plan.stepwise and not tried.last)
    for goal in (plan.goal, plan.until, plan.require):
        given = dict.fromkeys(plan.trial.final_metrics, 0) | metrics
        if (reason := goal.invalid_reason(given)) and not may_come_later:
            raise SearchError(f"on {name}, {reason}")
        if reason and not plan.finish:
            report(f"warning: in its first step, {reason}")
    scores = [f"{k} {figure(v)}" for k, v in metrics.items() if isinstance(v, int | float)]
    if plan.stepwise:
        name = f"the start of {who} on {name}"
    elif plan.finish:
        name = f"{who} on {name}"
    report(f"Tried {name}{' with untrained weights' if training else ''}:")
    report(f"  {', '.join(scores)}")
    for note in evaluator.notes():
        report(f"  {note}")
    if plan.ends_only_if_done and not tried.last and not plan.finish:
        report(f"It is not done after one step: {ENDLESS}")
    return metrics["seconds"], training


def _describe(plan: Plan) -> list[str]:
    space, problem = plan.space, plan.problem()
    size = "endless" if space.size == math.inf else figure(space.size)
    rough = "about " if space.conditional and 20_000 < space.size < math.inf else ""
    lines = [f"Space: {space!r}, {rough}{size} candidates"]
    pretrained = space.family.pretrained if space.family else None
    described = space.largest if pretrained and not space.network.masks else {}
    lines += [
        f"  {choice.name}: {choice}" for choice in space.choices if choice.name not in described
    ]
    if pretrained:
        lines += pretrained.notes
    if plan.benchmark:
        lines.append(f"The table has {len(plan.benchmark.genes):,} of them")
    if problem.known:
        drawn = [problem.at([math.nan] * len(space.choices)) for _ in range(DRAWS)]
        length = space.family and space.family.inputs and space.family.inputs.length
        lines.append(
            f"Of {DRAWS} random candidates{f', at a length of {length}' if length else ''}:"
        )
        for name in problem.known:
            values = [problem.costs(candidate)[name] for candidate in drawn]
            lines.append(f"  {name} {figure(min(values))} to {figure(max(values))}")
        if set(problem.known) & set(plan.goal.limited):
            lines.append(f"  {sum(map(problem.admits, drawn))} are within the limits")
    if space.family and not pretrained:
        from raynas.spaces.effects import idle_choices

        for name in idle_choices(space.family):
            lines.append(f"warning: {name} has no effect: all its options give the same network")
    return lines
