"""What the batched and stepwise executors share: a Tune experiment that always ends cleanly."""

import contextlib
import logging
import warnings
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from signal import SIGINT
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from raynas.engine.controller import Controller
from raynas.errors import SearchError
from raynas.executors.ray import task_queue
from raynas.executors.ray.cluster import Cluster, on_node
from raynas.executors.ray.payload import LOG, Payload
from raynas.executors.ray.resources import Resources
from raynas.executors.ray.tensorboard_logger import TensorBoardLogger
from raynas.system import activity, ray_internals
from raynas.system.scoped import environment, log_level, signal_handler

FALSE_STARTS = 3  # For each worker, in a row.
FORGIVEN_NODES = 3
_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",  # `workers` is the limit.
}


@dataclass
class Setting:
    """Where a controller's candidates are evaluated."""

    cluster: Cluster
    resources: Resources
    payload: Payload
    refresh: Callable[[], None]


class Experiment(tune.Callback):
    """Runs a `tune.Tuner` for a controller, and is that Tuner's callback.

    Tune calls it from one loop in the driver, so the controller needs no lock. It follows the
    cluster's size, and holds back any error or Ctrl-C until Tune has released its actors.
    """

    def __init__(self, controller: Controller, setting: Setting) -> None:
        self.controller, self.setting, self.activity = controller, setting, activity.current()
        self.workers = 0  # How many should run. It follows the cluster.
        self.queue = task_queue.opened(on_node())  # Here, it outlives any worker's node.
        self.fault: BaseException | None = None
        self.closed = self._inside = False
        self._false_starts = self._most_workers = 0
        self._losses: defaultdict[Hashable, set[str]] = defaultdict(set)
        self._nodes: dict[str, tuple[str, str]] = {}  # The id and address, by Tune's trial.
        self._path = controller.job.folder / ("tune/finish" if controller.job.finish else "tune")
        self._board = TensorBoardLogger(controller, self._path)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, but a search resumes from the journal.

    def fit(
        self,
        worker: type,
        needs: dict[str, float],
        given: dict[str, Any],
        callbacks: Sequence[Any] = (),
        **tuning: Any,
    ) -> None:
        """Run trials of the class `worker`, whose `setup` gets what is `given`."""
        given |= {"payload": self.setting.payload, "resources": self.setting.resources}
        limit, path = self.controller.search.trial_seconds, self._path
        trainable = tune.with_parameters(worker, queue=self.queue, trial_seconds=limit, **given)
        trainable = tune.with_resources(trainable, tune.PlacementGroupFactory([needs]))
        try:
            with environment(**_TUNE), silenced(), signal_handler(SIGINT, self._interrupt):
                tune.Tuner(
                    type("RaynasWorker", (trainable,), {}),  # The name is for Ray's dashboard.
                    tune_config=tune.TuneConfig(
                        num_samples=-1,
                        search_alg=_Searcher(self),
                        trial_dirname_creator=lambda trial: f"{trial}_{trial.trial_id}",
                        **tuning,
                    ),
                    run_config=tune.RunConfig(
                        name=path.name,
                        storage_path=str(path.parent),
                        callbacks=[self, *callbacks],
                        stop=_Stop(self),
                        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                        verbose=0,
                        progress_reporter=tune.CLIReporter(),  # A notebook's would wipe the cell.
                    ),
                ).fit()
        except Exception as error:
            if self.fault is None:
                raise SearchError(
                    f"Ray Tune stopped: {error.__cause__ or error}. The {self.controller.count:,} "
                    "results so far are safe, and the same command goes on from them"
                ) from error
        finally:
            ray.kill(self.queue)
            with contextlib.suppress(OSError):  # The journal has it all.
                self._board.close()
        if self.fault is not None:
            raise self.fault

    def on_step_begin(self, iteration: int, trials: Any, **_: Any) -> None:
        with self._guarded():
            if not self.closed:
                setting, left = self.setting, self.controller.remaining
                group_size, asked = self.controller.trial.workers, self.controller.search.workers
                most = max(min(left, asked or left), 1) * group_size
                started = bool(self._nodes)
                processes = setting.cluster.autoscale(setting.resources, most, group_size, started)
                self.workers = processes // group_size
                self._most_workers = max(self._most_workers, self.workers)

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        with self._guarded():
            self._nodes[trial.trial_id] = ray_internals.node_of(trial.temporary_state.ray_actor)

    def _node(self, trial: Any) -> str:
        return self._nodes.get(trial.trial_id, ("", ""))[1]

    def _lost_its_node(self, trial: Any, work: Hashable) -> bool:
        """Whether the worker died with its node. Work that loses many nodes counts as the cause."""
        node = self._nodes.pop(trial.trial_id, ("", ""))[0]
        if not node or self.setting.cluster.is_reachable(node):
            return False
        self._losses[work].add(node)
        return len(self._losses[work]) <= FORGIVEN_NODES

    def _false_start(self) -> None:
        """Count a worker that died before it had any work."""
        self._false_starts += 1
        if self._false_starts >= FALSE_STARTS * self._most_workers:
            raise SearchError(
                "workers keep dying as they start, as when memory runs out. Try fewer `workers`, "
                f"or --inline to see the fault. They print to {self.controller.job.folder / LOG}"
            )

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        with self._guarded():
            self.setting.refresh()
            self._board.update()
            if self.fault is not None:
                self._close()

    @abstractmethod
    def next_config(self, trial_id: str, unfinished: int) -> dict[str, Any] | None:
        """The config of a new Tune trial, or None if `unfinished` trials are enough for now."""

    @abstractmethod
    def _busy(self) -> list[Any]:
        """The trials that are in the midst of an evaluation."""

    def _close(self) -> None:
        if not self.closed:
            self.closed = True
            self.controller.stop_clock()
            self.queue.close.remote()
            for trial in self._busy():  # Nobody will read their results.
                if actor := trial.temporary_state.ray_actor:
                    ray.kill(actor)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Keep a fault until Tune has released its actors, which a raise would leave behind."""
        try:
            self._inside = True
            yield
        except BaseException as fault:
            self.fault = self.fault or fault
            self._close()
        finally:
            self._inside = False

    def _interrupt(self, *_: Any) -> None:
        if self._inside or self.fault is not None:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self.fault = KeyboardInterrupt()


def cannot_start(problem: str) -> SearchError:
    return SearchError(
        f"a worker could not load the trial: {problem}\nMend that, and the same command goes on. "
        "--inline runs without workers"
    )


class _Searcher(Searcher):
    def __init__(self, experiment: Experiment) -> None:
        super().__init__()
        self.experiment, self.unfinished = experiment, 0

    def suggest(self, trial_id: str) -> Any:
        if self.experiment.closed:
            return Searcher.FINISHED
        config = self.experiment.next_config(trial_id, self.unfinished)
        if config is not None:
            self.unfinished += 1
        return config

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        self.unfinished -= 1


class _Stop(tune.Stopper):
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.experiment.closed


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    with log_level(logging.CRITICAL, "ray", "ray.tune", "ray.train"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"ray\b")
        yield
