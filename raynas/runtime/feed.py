"""The Tune experiment: long-lived workers, and the callback that feeds them from the ledger.

A Tune trial for each candidate would cost some 20 ms of the driver and drop warm workers.
"""

import contextlib
import logging
import math
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray import cloudpickle, tune
from ray.tune.search import Searcher

from raynas.attempt import Report, overtime
from raynas.config import Config
from raynas.errors import SearchError
from raynas.ledger import Ledger
from raynas.resources import Resources
from raynas.runtime.mail import Mail
from raynas.runtime.session import environment
from raynas.runtime.shipping import pack
from raynas.runtime.worker import LOG, Worker
from raynas.spaces.space import Candidate
from raynas.trial import Evaluator

BATCH_SECONDS = 0.25  # At this length a worker takes about 2% of the driver.
LARGEST_BATCH = 1000
FALSE_STARTS = 3

_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}


def run(
    ledger: Ledger,
    evaluator: Evaluator,
    resources: Resources,
    config: Config | None,
    refresh: Callable[[], None],
) -> None:
    job = ledger.plan.job
    parcel = pack(job, evaluator, config)
    mail: Any = ray.remote(num_cpus=0)(Mail).remote()
    workers = int(min(resources.workers, ledger.wanted, ledger.plan.size))
    feed = Feed(ledger, mail, workers, refresh)
    worker = tune.with_parameters(
        Worker,
        mail=mail,
        parcel=parcel,
        trial_seconds=ledger.plan.search.trial_seconds,
        gpu=resources.gpus > 0,
    )
    try:
        with environment(**_TUNE), _silenced(), feed.catching_interrupts():
            tune.Tuner(
                tune.with_resources(worker, {"cpu": resources.cpus, "gpu": resources.gpus}),
                tune_config=tune.TuneConfig(
                    search_alg=_Hire(),
                    num_samples=-1,
                    max_concurrent_trials=workers,
                    trial_name_creator=lambda trial: f"worker_{trial.config['worker']}",
                    trial_dirname_creator=lambda trial: f"{trial}_{trial.trial_id}",
                ),
                run_config=tune.RunConfig(
                    name="tune",
                    storage_path=str(job.folder),
                    callbacks=[feed],
                    stop=_Stop(feed),
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                    verbose=0,
                ),
            ).fit()
    except Exception as error:
        if feed.fault is None:
            raise SearchError(
                f"Ray Tune stopped: {error.__cause__ or error}. The {ledger.count:,} results so "
                "far are safe, and the same command goes on from them"
            ) from error
    finally:
        ray.kill(mail)
    if feed.fault is not None:
        raise feed.fault


class Feed(tune.Callback):
    """Runs in the driver's loop, so it is the ledger's only caller and needs no lock."""

    def __init__(self, ledger: Ledger, mail: Any, workers: int, refresh: Callable[[], None]):
        self.ledger, self.mail, self.workers, self.refresh = ledger, mail, workers, refresh
        self.fault: BaseException | None = None
        self.closed = False
        self._actors: dict[str, Any] = {}
        self._idle: list[str] = []
        self._held: dict[str, tuple[list[Candidate], float]] = {}
        self._batch_size = 1
        self._suspects: set[str] = set()  # They were in a batch when its worker died.
        self._killers: set[str] = set()  # They were alone when it did.
        self._false_starts = 0
        self._inside = False

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, but a search resumes from the journal.

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        reports, problem = result.pop("reports", None), result.pop("cannot_start", None)
        if "actor" in result:
            self._actors[trial.trial_id] = result.pop("actor")
        with self._guarded():
            if problem:
                raise SearchError(f"a worker could not load the trial: {problem}")
            if reports is None or self.closed:
                return
            self._false_starts = 0
            batch, _dealt = self._held.pop(trial.trial_id, ([], 0))
            self.ledger.give_back(batch[len(reports) :])
            for candidate, report in zip(batch, reports, strict=False):
                self.ledger.tell(candidate, report, trial.config["worker"])
                self._suspects.discard(candidate.key)
            if reports:
                fitting = BATCH_SECONDS * len(reports) / max(result["batch_seconds"], 1e-6)
                self._batch_size = max(1, int(min(fitting, 2 * self._batch_size, LARGEST_BATCH)))
            if best := self.ledger.best:
                result |= {f"best/{name}": best[name] for name in self.ledger.goal.objectives}
            result["evaluations"] = self.ledger.count
            self._idle.append(trial.trial_id)
            self._deal()

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        with self._guarded():
            if self.closed:
                return
            if trial.trial_id in self._held:
                self._recover(*self._held.pop(trial.trial_id), trial.config["worker"])
            elif trial.trial_id in self._idle:
                self._idle.remove(trial.trial_id)
            else:
                self._false_starts += 1
                if self._false_starts >= FALSE_STARTS * self.workers:
                    raise SearchError(
                        "workers keep dying as they start, as when memory runs out. Try fewer "
                        "`workers`, or --inline to see the fault. Their output is in "
                        f"{self.ledger.plan.job.folder / LOG}"
                    )
            self._deal()

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        with self._guarded():
            self.refresh()
            if self.fault is not None:
                self._close()

    def _recover(self, batch: list[Candidate], dealt: float, worker: int) -> None:
        """Give a dead worker's batch out again, one by one, and fail what kills a worker twice."""
        limit, first = self.ledger.plan.search.trial_seconds, batch[0]
        if len(batch) == 1 and limit is not None and time.monotonic() - dealt > limit:
            self.ledger.tell(first, Report(error=overtime(limit)), worker)
        elif len(batch) == 1 and first.key in self._killers:
            error = f"its worker died twice: it crashed, exited or ran out of memory. See {LOG}"
            self.ledger.tell(first, Report(error=error), worker)
        else:
            if len(batch) == 1:
                self._killers.add(first.key)
            self._suspects.update(candidate.key for candidate in batch)
            self.ledger.give_back(batch)
            return
        self._suspects.discard(first.key)

    def _deal(self) -> None:
        while self._idle:
            share = math.ceil(min(self.ledger.wanted, 1e9) / self.workers)
            batch = self.ledger.ask(1 if self._suspects else min(self._batch_size, share))
            if not batch:
                break
            worker = self._idle.pop()
            self._held[worker] = batch, time.monotonic()
            self.mail.put.remote(worker, cloudpickle.dumps([c.genes for c in batch]))
        if not self._held and not self.ledger.has_work():
            self._close()

    def _close(self) -> None:
        if not self.closed:
            self.closed = True
            self.ledger.stop_clock()
            self.mail.close.remote()
            for worker in self._held:  # Nobody will read their results.
                ray.kill(self._actors[worker])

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
    def catching_interrupts(self) -> Iterator[None]:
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


class _Hire(Searcher):
    """Suggests a worker whenever there is room for one, so a dead one is replaced."""

    hired = 0

    def suggest(self, trial_id: str) -> dict[str, Any]:
        self.hired += 1
        return {"worker": self.hired}

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        pass


class _Stop(tune.Stopper):
    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.feed.closed


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune")]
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
