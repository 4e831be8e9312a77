"""What both ways onto Tune share: a quiet experiment that ends cleanly after any fault."""

import contextlib
import logging
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray import tune

from raynas.errors import SearchError
from raynas.ledger import Ledger
from raynas.runtime.mail import Mail
from raynas.runtime.session import environment

_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}


class Experiment(tune.Callback):
    """Runs in the driver's loop, so it is the ledger's only caller and needs no lock."""

    def __init__(self, ledger: Ledger, workers: int, refresh: Callable[[], None]) -> None:
        self.ledger, self.workers, self.refresh = ledger, workers, refresh
        self.mail: Any = ray.remote(num_cpus=0)(Mail).remote()
        self.fault: BaseException | None = None
        self.closed = self._inside = False

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, but a search resumes from the journal.

    def fit(self, worker: type, given: dict[str, Any], needs: Any, **tuning: Any) -> None:
        """Run trials of the class `worker`, whose `setup` gets what is `given`."""
        plan = self.ledger.plan
        limit = plan.search.trial_seconds
        trainable = tune.with_parameters(worker, mail=self.mail, trial_seconds=limit, **given)
        path = plan.job.folder / ("tune/finish" if plan.finish else "tune")
        settings = _TUNE | {"TUNE_MAX_PENDING_TRIALS_PG": str(self.workers)}
        try:
            with environment(**settings), silenced(), self._catching_interrupts():
                tune.Tuner(
                    tune.with_resources(trainable, needs),
                    tune_config=tune.TuneConfig(
                        num_samples=-1,
                        trial_dirname_creator=lambda trial: f"{trial}_{trial.trial_id}",
                        **tuning,
                    ),
                    run_config=tune.RunConfig(
                        name=path.name,
                        storage_path=str(path.parent),
                        callbacks=[self],
                        stop=_Stop(self),
                        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                        verbose=0,
                    ),
                ).fit()
        except Exception as error:
            if self.fault is None:
                raise SearchError(
                    f"Ray Tune stopped: {error.__cause__ or error}. The {self.ledger.count:,} "
                    "results so far are safe, and the same command goes on from them"
                ) from error
        finally:
            ray.kill(self.mail)
        if self.fault is not None:
            raise self.fault

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        with self._guarded():
            self.refresh()
            if self.fault is not None:
                self._close()

    def _busy(self) -> list[Any]:
        """The actors that are in the midst of an evaluation."""
        raise NotImplementedError

    def _close(self) -> None:
        if not self.closed:
            self.closed = True
            self.ledger.stop_clock()
            self.mail.close.remote()
            for actor in self._busy():  # Nobody will read their results.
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
