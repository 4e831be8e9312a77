"""What both ways onto Tune share: a quiet experiment that ends cleanly after any fault."""

import contextlib
import logging
import signal
import threading
import warnings
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune

from raynas.engine.controller import Controller
from raynas.engine.stepwise_controller import StepwiseController
from raynas.errors import SearchError
from raynas.executors.ray import task_queue
from raynas.executors.ray.cluster import Cluster
from raynas.executors.ray.payload import LOG, Payload
from raynas.executors.ray.tensorboard_logger import Board
from raynas.executors.resources import Resources
from raynas.system import activity
from raynas.system.scoped import environment

FALSE_STARTS = 3  # For each worker, in a row.
FORGIVEN_NODES = 3
_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}


@dataclass
class Setting:
    """Where a controller's candidates are evaluated."""

    cluster: Cluster
    resources: Resources
    payload: Payload
    refresh: Callable[[], None]


class Experiment(tune.Callback):
    """Runs in the driver's loop, so it is the controller's only caller and needs no lock."""

    def __init__(self, controller: Controller, setting: Setting) -> None:
        self.controller, self.setting, self.activity = controller, setting, activity.current()
        self.workers = 0  # How many should run. It follows the cluster.
        self.queue = task_queue.opened()
        self.fault: BaseException | None = None
        self.closed = self._inside = False
        self._false_starts = self._most_workers = 0
        self._losses: defaultdict[Hashable, set[str]] = defaultdict(set)
        self._nodes: dict[str, tuple[str, str]] = {}  # The id and address, by Tune's trial.
        self._path = controller.job.folder / ("tune/finish" if controller.job.finish else "tune")
        self._board = Board(controller, self._path)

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
        settings = _TUNE | {"TUNE_MAX_PENDING_TRIALS_PG": "100000"}  # `workers` is the limit.
        try:
            with environment(**settings), silenced(), self._catching_interrupts():
                tune.Tuner(
                    _as_actor(trainable, f"Raynas{worker.__name__}"),
                    tune_config=tune.TuneConfig(
                        num_samples=-1,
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
                self._board.close(
                    hyper_parameters=not isinstance(self.controller, StepwiseController)
                )
        if self.fault is not None:
            raise self.fault

    def on_step_begin(self, iteration: int, trials: Any, **_: Any) -> None:
        with self._guarded():
            if not self.closed:
                setting, left = self.setting, self.controller.remaining
                group_size, asked = self.controller.trial.workers, self.controller.search.workers
                most = max(min(left, asked or left), 1) * group_size
                started = bool(self._nodes)
                self.workers = (
                    setting.cluster.autoscale(setting.resources, most, group_size, started)
                    // group_size
                )
                self._most_workers = max(self._most_workers, self.workers)

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        with self._guarded():
            self._nodes[trial.trial_id] = self.setting.cluster.home_of(
                trial.temporary_state.ray_actor
            )

    def _node(self, trial: Any) -> str:
        return self._nodes.get(trial.trial_id, ("", ""))[1]

    def _lost_its_node(self, trial: Any, work: Hashable) -> bool:
        """If so, that work is not to blame, unless it is what takes down node after node."""
        node = self._nodes.pop(trial.trial_id, ("", ""))[0]
        if not node or self.setting.cluster.has(node):
            return False
        self._losses[work].add(node)
        return len(self._losses[work]) <= FORGIVEN_NODES

    def _false_start(self) -> None:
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

    @contextlib.contextmanager
    def _catching_interrupts(self) -> Iterator[None]:
        def interrupt(*_: Any) -> None:
            if self._inside or self.fault is not None:  # A second Ctrl-C does not wait.
                raise KeyboardInterrupt
            self.fault = KeyboardInterrupt()

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


def _as_actor(trainable: Any, name: str) -> type:
    """The trainable under a name for the dashboard, in a process that SIGTERM ends at once.

    Ray's handler raises `SystemExit` inside the trial, which would fail the candidate.
    """

    def setup(self: Any, config: dict[str, Any]) -> None:
        with contextlib.suppress(ValueError):  # Only the main thread can set a handler.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        trainable.setup(self, config)

    return type(name, (trainable,), {"setup": setup})


def cannot_start(problem: str) -> SearchError:
    return SearchError(
        f"a worker could not load the trial: {problem}\nMend that, and the same command goes on. "
        "--inline runs without workers"
    )


class _Stop(tune.Stopper):
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.experiment.closed


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\b")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
