"""Finding the weights behind a row, which takes the run's config."""

import contextlib
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import nn

from raynas.checkpoints import Checkpoints
from raynas.config import Config
from raynas.errors import InputError
from raynas.finish import Finish
from raynas.goal import Goal, Row
from raynas.history import Event, History, row_of
from raynas.plan import Plan
from raynas.progress import say
from raynas.run_directory import RunDirectory
from raynas.search import Search
from raynas.spaces.candidate import Arch
from raynas.trial import NetworkEvaluator


@dataclass
class Network:
    module: nn.Module
    name: str
    row: Row  # Empty for a network of the super-net that the search never scored.
    evaluator: NetworkEvaluator
    plan: Plan


class Trained:
    def __init__(self, run: RunDirectory, history: History, search: Search | None) -> None:
        self._run, self._history, about = run, history, run.about()
        if search is None:
            if (config := run.saved_config()) is None:
                raise InputError(
                    f"{run.name} was made by search.run(), so it holds no config. Give one: "
                    "--config FILE on the command line, or Results.load(path, search=search)"
                )
            search = _loaded(config)
        self.plan = Plan(search, run.path, seed=about["seed"])
        run.verify(self.plan.fingerprint())
        self._evaluators: dict[str | None, NetworkEvaluator] = {}

    def find(self, given: Arch) -> Network:
        """A row gives its own weights. Choices alone give a finalist's, where there is one."""
        plan, history = self.plan, self._history
        owners = [name for name in (None, *history.finishes) if given in history.part(name).rows()]
        if owners and None not in owners and self._finish.finish not in owners:
            raise InputError("`finish` has changed since it trained this row. Undo the change")
        named = plan.space.named(given)
        retrained = self._fitting(self._finish, named) if history.finishes else []
        searched = self._fitting(plan, named)
        own = [entry for entry in (*retrained, *searched) if entry[2] == given]
        if None in owners and not plan.trial.state_suffix:
            retrained = []
        for source, result, row in (*own, *retrained, *([] if own else searched)):
            trial = source.trial
            path = Checkpoints(self._run.path, source.finish).path(result.get("checkpoint"))
            if path or not (trial.state_suffix and trial.keeps_weights):
                if own and row != given:
                    say("The row's own weights were deleted; these are of its later training")
                return self._network(source, result["choices"], row, path)
        if not (plan.trial.state_suffix and plan.trial.keeps_weights):
            return self._network(plan, given, {}, None)
        raise InputError(self._lost(given, own or searched))

    @cached_property
    def _finish(self) -> Plan:
        return Finish(self.plan)

    def _fitting(self, plan: Plan, named: Row) -> list[tuple[Plan, Event, Row]]:
        """The results that have those choices, the best first."""
        history = self._history.part(plan.finish)
        goal = history.goal or Goal()
        fitting = (r for r in history.results if named.items() <= r["choices"].items())
        found = [(plan, result, row_of(result, goal)) for result in fitting]
        scored = [entry for entry in found if entry[2]["status"] != "failed"]
        return sorted(scored, key=lambda e: (e[2]["status"] != "ok", goal.losses(e[2])))

    def _network(self, plan: Plan, arch: Arch, row: Row, state: Path | None) -> Network:
        if plan.finish not in self._evaluators:
            evaluator = plan.trial.restore(plan.job)
            if not plan.finish:
                self._run.verify(evaluator.fingerprint())
            self._evaluators[plan.finish] = evaluator
        evaluator = self._evaluators[plan.finish]
        module = evaluator.model(arch, state.read_bytes() if state else None)
        return Network(module, plan.space.format(arch), row, evaluator, plan)

    def _lost(self, given: Arch, entries: list[tuple[Plan, Event, Row]]) -> str:
        space = self.plan.space
        text = space.spell(entries[0][1]["choices"] if entries else space.named(given))
        saved = self._run.saved_config() if self._run.config.is_file() else None
        config = (
            str(saved.path if saved.path.is_file() else self._run.config) if saved else "CONFIG"
        )
        command = shlex.join(["raynas", "train", config, "--out", self._run.name, "--arch", text])
        cause = "were deleted to save disk" if entries else "were never trained to a score"
        return f"the weights of {text} {cause}. To train them: {command}"


def _loaded(config: Config) -> Search:
    try:
        with contextlib.chdir(config.cwd):
            return config.load()
    except InputError as error:
        if config.path.is_file():
            raise
        raise InputError(
            f"{error}\nThe run's project is not here. Put what its config needs into "
            f"{config.path.parent}, or give --config"
        ) from error
