"""`Audit`: getting true scores for a sample of a run's networks, by training or from a table."""

import contextlib
import dataclasses
import re
from argparse import Namespace
from pathlib import Path

from raynas.audit.findings import Findings, Scores, Truth, findings
from raynas.engine import changes
from raynas.engine.plan import Plan
from raynas.engine.spec import ladder_of
from raynas.errors import InputError, SearchError
from raynas.goal import Row
from raynas.results import Results
from raynas.search import Search
from raynas.spaces.space import Space
from raynas.strategies.random_and_grid import Grid
from raynas.system.files import write_csv
from raynas.system.progress import say
from raynas.tables.reading import read_table
from raynas.tables.table import arch_key
from raynas.tracking.fingerprint import digest
from raynas.trial import Trial
from trials import Data, Proxy, Subnet, Supernet, Train

FEWEST = 8
NETWORKS, REPEATS = 30, 6
PROXY, MOST_FOR_PROXY = "nwot", 1000


class Audit:
    """Measures how well a run's cheap scores, MACs and a zero-cost proxy rank its networks.

    The true scores come from training a sample of the networks alone, or from a table. `options`
    are the arguments of `raynas audit`.
    """

    def __init__(self, results: Results, options: Namespace) -> None:
        self.options, self.folder = options, results.path / "audit"
        self.plan: Plan = results.networks.plan
        inputs = self.plan.job.inputs(changes.SEARCH)
        if changed := changes.since(results.directory, self.plan.fingerprint(), inputs):
            raise InputError(
                f"{changes.described(changed, options.run)}, so new trainings would not match "
                "its scores. Undo that, or first run the search with --changed keep or rescore"
            )
        self.space, goal = Space(self.plan.space.network), results.goal
        self.data: Data | None = getattr(self.plan.trial, "data", None)
        measured = [k for k in goal.objectives if k not in (*self.plan.known, "seconds")]
        if not measured:
            raise InputError(f"every objective of {options.run} is a cost, which needs no audit")
        self.metric, self.is_lower = measured[0], measured[0] in goal.minimize
        scored = [row for row in results.rows if row["status"] in ("ok", "infeasible")]
        # In an order that a longer run or a larger sample keeps, so that trainings are reused.
        scored.sort(key=lambda row: digest(row["arch"]))
        self.rows: dict[str, Row] = {row["arch"]: row for row in scored}

    def make(self) -> Findings:
        truth = self._looked_up() if self.options.table else self._trained()
        if len(set(truth.scores.values())) == 1:
            raise InputError(f"{truth.name} is constant, so there is no order to compare with")
        rows = [self.rows[arch] for arch in truth.scores]
        predictors = {
            self.metric: [row[self.metric] for row in rows],
            "macs": [row.get("macs") or self.space.cost(row)["macs"] for row in rows],
            **self._proxy(list(truth.scores)),
        }
        trial = self.plan.trial
        at_chance, is_supernet = bool(trial.score_warnings(rows)), isinstance(trial, Subnet)
        return findings(predictors, self.is_lower, truth, at_chance, is_supernet)

    def _require_enough(self, count: int, where: str) -> None:
        if count < FEWEST:
            raise InputError(
                f"an audit takes {FEWEST} networks or more, and {where} has {count}. Raise "
                "`samples`, and run the search again"
            )

    def _looked_up(self) -> Truth:
        table = read_table(Path(self.options.table).expanduser(), ["arch"])
        try:
            column = table.column(self.options.column or self.metric)
        except InputError as error:
            raise InputError(f"--column: {error}") from None
        values, places = table.scores(column), table.by_arch()
        shared = {
            arch: values[places[key]] for arch in self.rows if (key := arch_key(arch)) in places
        }
        if not shared:
            raise InputError(f"{table.name} and {self.options.run} have no architecture in common")
        truth = [(arch, value) for arch, value in shared.items() if value is not None]
        if left := len(self.rows) - len(truth):
            say(f"Left out {left:,} networks, for which {table.name} has no {column}")
        self._require_enough(len(truth), f"what {table.name} shares with {self.options.run}")
        is_lower = bool(re.search("loss|error|mse|mae|perplexity", column.lower()))
        is_lower = self.is_lower if column.lower() == self.metric.lower() else is_lower
        name = f"{column} of {Path(table.name).name}{', lower is better' if is_lower else ''}"
        return Truth(name, is_lower, dict(truth[: self.options.networks]), gaps=None)

    def _trained(self) -> Truth:
        self._require_enough(len(self.rows), self.options.run)
        first, second = self._training(0), self._training(1)
        metric, is_lower = self.metric, self.is_lower
        if metric not in first.metrics:
            is_lower = "accuracy" not in first.metrics
            metric = "loss" if is_lower else "accuracy"
        archs = list(self.rows)[: self.options.networks or NETWORKS]
        say(f"Training {len(archs)} networks alone, for {first.steps} epochs each")
        truth = self._score(first, archs, metric, is_lower)
        if len(truth) < FEWEST:
            raise SearchError(f"only {len(truth)} trainings worked, and an audit takes {FEWEST}")
        repeats = REPEATS if self.options.repeats is None else self.options.repeats
        if again := list(truth)[:repeats]:
            say(f"Training {len(again)} of them again, with another seed")
        twice = self._score(second, again, metric, is_lower) if again else {}
        gaps = [value - truth[arch] for arch, value in twice.items()]
        return Truth(f"{metric} when trained alone", is_lower, truth, gaps)

    def _training(self, repeat: int) -> Train:
        """The recipe of `finish`, or else of the super-net, without inheriting shared weights."""
        finish = next((rung.trial for rung in reversed(ladder_of(self.plan.search))), None)
        trial, family = self.plan.trial, self.space.network
        if self.data is None:
            raise InputError("the run's trial has no data to train on. Give --table")
        shared = trial.source.recipe if isinstance(trial, Subnet) else None
        recipe, data = (shared or Supernet(0)).settled(family), self.data
        names = ("epochs", "optimizer", "lr", "batch", "weight_decay")
        settings = {name: getattr(recipe, name) for name in names}
        if isinstance(finish, Train):
            own, data = dataclasses.asdict(finish.recipe), finish.data
            settings = own if not finish.inherits else settings | {"epochs": own["epochs"]}
            if finish.inherits and shared:
                settings["epochs"] += shared.epochs
        if not (epochs := self.options.epochs or settings["epochs"]):
            raise InputError("the run does not say how long to train a network. Give --epochs")
        settings |= {"epochs": epochs, "seed": self.plan.job.seed + repeat}
        return Train(data, inherit=recipe.trained(family) or False, **settings)

    def _proxy(self, archs: list[str]) -> dict[str, list[float]]:
        name = "synflow" if self.metric == PROXY else PROXY
        if self.data is None:
            return {}
        if len(archs) > MOST_FOR_PROXY:
            say(f"To compare {name} too, give --networks {MOST_FOR_PROXY} or fewer")
            return {}
        say(f"Scoring them by {name}")
        with contextlib.suppress(SearchError):
            scores = self._score(Proxy(self.data, name), archs, name, is_lower=False)
            if len(scores) == len(archs):
                return {name: list(scores.values())}
        say(f"warning: {name} is left out, as it fails on these networks")
        return {}

    def _score(self, trial: Trial, archs: list[str], metric: str, is_lower: bool) -> Scores:
        """Score the networks in a search inside the run's folder, so that it can be resumed."""
        ours, listed = self.plan.search, self.folder / "networks.csv"
        self.folder.mkdir(exist_ok=True)
        write_csv(listed, [{"arch": arch} for arch in archs])
        search = Search(
            self.space,
            trial,
            strategy=Grid(listed),
            maximize=[] if is_lower else metric,
            minimize=metric if is_lower else [],
            **{name: getattr(ours, name) for name in ("workers", "cpus", "gpus")},
            seed=self.plan.job.seed,
        )
        name = f"{type(trial).__name__.lower()}-{digest(Plan(search, self.folder).fingerprint())}"
        inline = self.options.inline or isinstance(trial, Proxy)
        address = None if inline else self.options.address
        rows = search.run(self.folder / name, address, inline, changed="rescore").rows
        found = {row["arch"]: row[metric] for row in rows if row["status"] == "ok"}
        return {arch: found[arch] for arch in archs if arch in found}
