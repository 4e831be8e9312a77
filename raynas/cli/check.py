"""`raynas check`"""

import argparse
import contextlib
import math
import sys
from collections.abc import Iterator

from raynas.attempt import attempt
from raynas.cli.configured import configured
from raynas.errors import SearchError, figure
from raynas.journal import read
from raynas.plan import Plan
from raynas.progress import duration
from raynas.run_directory import RunDirectory
from raynas.runtime.session import local_resources
from raynas.strategies.strategy import started

DRAWS = 200


def main(arguments: argparse.Namespace) -> None:
    stdout = sys.stdout

    def report(line: str) -> None:
        print(line, file=stdout, flush=True)

    with configured(arguments) as (_, search, out):
        folder = RunDirectory(out)
        plan = Plan(search, folder.path)
        strategy, candidate = started(search.strategy, plan.problem()), plan.example()
        for line in _describe(plan):
            report(line)
        resources = local_resources(search)
        report(f"Strategy: {strategy!r}, on {resources}")
        history = read(folder.journal)[0]
        if history.has_scores:
            folder.verify(plan.fingerprint())

        evaluator, training = plan.trial.rehearse(plan.job)
        evaluator.start(plan.job.gpu)
        with _threads(resources.cpus):
            tried = attempt(evaluator, candidate, search.trial_seconds)
        metrics = tried.metrics | plan.problem().costs(candidate)
        if tried.error:
            raise SearchError(f"the trial failed on {candidate}: {tried.error}")
        for goal in (plan.goal, plan.until, plan.require):
            if flaw := goal.flaw(metrics):
                raise SearchError(f"on {candidate}, {flaw}")
        scores = [f"{k} {figure(v)}" for k, v in metrics.items() if isinstance(v, int | float)]
        report(f"Tried {candidate}{' with untrained weights' if training else ''}:")
        report(f"  {', '.join(scores)}")

        done = len(history.results) if history.has_scores else 0
        count = max(min(plan.samples or math.inf, plan.size) - done, 0)
        seconds = min(count * metrics["seconds"] / resources.workers, search.seconds or math.inf)
        parts = [f"{duration(training)} to train the super-net"] if training else []
        if seconds < math.inf:
            what = f"{count:,.0f} evaluations" if search.seconds is None else "the search"
            parts.append(f"{duration(seconds)} for {what}")
        else:
            parts.append(f"{duration(metrics['seconds'])} an evaluation, until the target is met")
        report(f"Estimate: {', then '.join(parts)}")


def _describe(plan: Plan) -> list[str]:
    space, problem = plan.space, plan.problem()
    size = "endless" if space.size == math.inf else figure(space.size)
    rough = "about " if space.conditional and 20_000 < space.size < math.inf else ""
    lines = [f"Space: {space!r}, {rough}{size} candidates"]
    lines += [f"  {choice.name}: {choice}" for choice in space.choices]
    if plan.catalogue:
        lines.append(f"The table has {len(plan.catalogue.genes):,} of them")
    if problem.known:
        drawn = [problem.at([math.nan] * len(space.choices)) for _ in range(DRAWS)]
        lines.append(f"Of {DRAWS} random candidates:")
        for name in problem.known:
            values = [problem.costs(candidate)[name] for candidate in drawn]
            lines.append(f"  {name} {figure(min(values))} to {figure(max(values))}")
        if set(problem.known) & set(plan.goal.limited):
            lines.append(f"  {sum(map(problem.admits, drawn))} are within the limits")
    if space.family:
        from raynas.spaces.effects import idle_choices

        for name in idle_choices(space.family):
            lines.append(f"warning: {name} has no effect: all its options give the same network")
    return lines


@contextlib.contextmanager
def _threads(cpus: float) -> Iterator[None]:
    """Time the candidate with a worker's threads."""
    if torch := sys.modules.get("torch"):
        before = torch.get_num_threads()
        torch.set_num_threads(max(1, int(cpus)))
    try:
        yield
    finally:
        if torch:
            torch.set_num_threads(before)
