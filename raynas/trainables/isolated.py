"""Running one trial after another in a process, so that each starts from the same state."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from raynas.isolation import copy_on_write, settings
from raynas.isolation.configs import copied
from raynas.isolation.directory import WorkingDirectory
from raynas.isolation.imports import ImportWatcher
from raynas.isolation.snapshot import Snapshot
from raynas.plain import flatten, is_metric, metric_value, plain
from raynas.trial import Steps
from raynas.trial_result import TrialResult


class Isolation:
    """Undoes each trial's changes to the process's settings and to all that `code` refers to.

    With `run`, the run directory, they also get a working directory of their own. If it is
    empty, their files are removed with the mirror.
    """

    def __init__(self, code: Any, run: str | None = None) -> None:
        self._code, self._run = code, run
        self._snapshot: Snapshot | None = None
        self._directory: WorkingDirectory | None = None
        self._trial: _Trial | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Isolation, (self._code, self._run)

    def start(self) -> Snapshot:
        if self._run is not None and self._directory is None and os.name == "posix":
            self._directory = WorkingDirectory()
        if self._snapshot is None:
            snapshot = Snapshot()
            snapshot.add(self._code)
            self._snapshot = snapshot
        return self._snapshot

    def close(self) -> None:
        try:
            if self._trial:
                self._trial.end()
        finally:
            for part in (self._snapshot, self._directory):
                if part is not None:
                    part.close()
            self._snapshot = self._directory = self._trial = None

    def steps(
        self,
        run: Callable[[dict[str, Any], str], Steps],
        config: dict[str, Any],
        folder: str = "",
        goes_on: bool = False,
    ) -> Steps:
        """The steps of `run(config, folder's path)`. Between them, the caller has its settings.

        What the trial writes is kept in `folder`, within the run directory. One that `goes_on`
        gets its files from there.
        """
        trial = self._begin(config, folder)
        steps: Steps | None = None
        try:
            if goes_on and self._directory:
                self._directory.bring_back(trial.folder)
            while True:
                with trial.running():
                    steps = steps or run(trial.config, trial.folder)
                    step = next(steps, None)
                    if step is None or step.last:
                        trial.goes_on = False
                        steps.close()
                if step is None:
                    return
                yield self._handed_over(step, trial.folder)
                if step.last:
                    return
        finally:
            try:
                if steps is not None and steps.gi_frame and not trial.has_ended:  # type: ignore[attr-defined]
                    with trial.running():
                        steps.close()
            finally:
                _despite_interrupt(trial.end)

    @contextlib.contextmanager
    def call(self, config: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Isolate a block, whose result outlives it: the modules that it imports stay."""
        trial = self._begin(config, "", keeps_modules=True)
        try:
            with trial.running():
                yield trial.config
        finally:
            _despite_interrupt(trial.end)

    def _begin(self, config: dict[str, Any], folder: str, keeps_modules: bool = False) -> "_Trial":
        if self._trial:
            self._trial.end()
        snapshot = self.start()
        config = copied(config, snapshot.reached, snapshot.add)
        if home := self._run or (self._directory and self._directory.home):
            folder = f"{home}/{folder}"
        self._trial = _Trial(config, snapshot, self._directory, folder, keeps_modules)
        snapshot.empty_collectors()
        return self._trial

    def _handed_over(self, step: TrialResult, folder: str) -> TrialResult:
        """With plain metrics, as the objects that held them will be restored."""
        if isinstance(step.metrics, Mapping):
            given = flatten(step.metrics)
            step.objects = {k: type(x).__name__ for k, x in given.items() if not is_metric(x)}
            step.metrics = {
                key: plain(x) if key in step.objects else metric_value(x)
                for key, x in given.items()
            }
        if self._directory:
            _keep(self._directory, folder)
        if self._directory and isinstance(step.metrics, dict):
            for key, value in step.metrics.items():
                if isinstance(value, str):
                    step.metrics[key] = self._directory.kept_path(value, folder)
        return step


class _Trial:
    """One trial's settings, swapped in while its code runs, and the clean-up after it."""

    def __init__(
        self,
        config: dict[str, Any],
        snapshot: Snapshot,
        directory: WorkingDirectory | None,
        folder: str,
        keeps_modules: bool,
    ) -> None:
        self.config, self.folder, self.has_ended = config, folder, False
        self.goes_on = True  # Whether its code may run again.
        self._snapshot, self._directory, self._keeps_modules = snapshot, directory, keeps_modules
        self._imports = ImportWatcher(settings.LIBRARIES, self._imported)
        self._own: settings.Settings | None = None  # The trial's, between its steps.
        self._callers: settings.Settings | None = None  # The caller's, during a step.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self.has_ended:
            raise RuntimeError("a trial cannot go on once another has begun in its process")
        try:
            self._enter()
            yield
        finally:
            _despite_interrupt(self._leave)

    def _enter(self) -> None:
        self._outer = copy_on_write.active  # A trial may run a search of its own.
        self._callers = settings.current()
        if self._own is not None:
            settings.apply(self._own)
        elif self._directory:
            sys.path[:] = [x if os.path.isabs(x) else os.path.abspath(x) for x in sys.path]
            os.chdir(self._directory.path)
        sys.meta_path.insert(0, self._imports)
        if self._directory:
            if torch := sys.modules.get("torch"):
                copy_on_write.announce_saves(torch)
            copy_on_write.active = self._directory.copy_on_write

    def _imported(self, library: ModuleType) -> None:
        if self._callers is not None:
            self._callers |= settings.of_library(library)
        if self._directory and library.__name__ == "torch":
            copy_on_write.announce_saves(library)

    def _leave(self) -> None:
        if self._callers is None:
            return
        copy_on_write.active = self._outer
        if self._imports in sys.meta_path:
            sys.meta_path.remove(self._imports)
        self._own = settings.current() if self.goes_on else None
        settings.apply(self._callers)
        self._callers = None

    def end(self) -> None:
        """It may be called again, if it was interrupted."""
        if self.has_ended:
            return
        self._leave()
        if not self._keeps_modules:
            self._imports.forget_users_modules()
        self._snapshot.restore()
        self.config, self._own = {}, None
        if self._directory:
            _keep(self._directory, self.folder)
            self._directory.reset(self.folder)
        self.has_ended = True


def _keep(directory: WorkingDirectory, folder: str) -> None:
    """Keep the trial's files. A node that cannot write the run directory only warns."""
    try:
        directory.keep(folder)
    except OSError as error:
        print(f"warning: a trial's files were not kept in {folder}: {error}", file=sys.stderr)


def _despite_interrupt(tidy: Callable[[], None]) -> None:
    """Run `tidy` to its end, even if Ctrl-C or the alarm of `trial_seconds` interrupts it."""
    try:
        tidy()
    except BaseException:
        tidy()
        raise
