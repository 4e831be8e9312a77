"""The search as a whole for TensorBoard, where Tune logs only its workers or trials."""

import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import SummaryWriter, summary
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from raynas import pareto
from raynas.engine.controller import Controller
from raynas.engine.stepwise_controller import StepwiseController
from raynas.plain import to_text
from raynas.trial_result import TrialResult

UPDATE_SECONDS = 1.0
MOST_POINTS = 20  # In one update. A point costs more than a table's look-up.
MOST_REPLAYED = 200
MOST_RUNS = 500  # TensorBoard reads a folder for each candidate.
SCALE_ROWS = 20


class TensorBoardLogger:
    """Writes the best objectives and the hypervolume over time, and candidates' choices."""

    def __init__(self, controller: Controller, folder: Path) -> None:
        self._controller, self._goal, self._folder = controller, controller.goal, folder
        shutil.rmtree(folder / "search", ignore_errors=True)  # The goal may be another by now.
        self._writer = SummaryWriter(str(folder / "search"), flush_secs=5)
        self._seen, self._updated = 0, 0.0
        self._front = np.empty((0, len(self._goal.objectives)))
        self._scale: tuple[np.ndarray, np.ndarray] | None = None

    def update(self, last: bool = False) -> None:
        if not last and time.monotonic() < self._updated + UPDATE_SECONDS:
            return
        self._updated, results = time.monotonic(), self._controller.history.results
        # Hypervolume needs one reference for the whole curve, so the first rows give it.
        if self._scale is None and (first := self._losses(results[self._seen :])[:SCALE_ROWS]):
            if not (last or len(first) == SCALE_ROWS or len(results) > 5 * SCALE_ROWS):
                return  # The curve starts once it has a scale.
            table = np.array(first, dtype=float)
            span = np.ptp(table, axis=0)
            self._scale = table.min(axis=0), np.where(span > 0, span, 1)
        most = MOST_POINTS if self._seen else MOST_REPLAYED
        for part in np.array_split(np.arange(self._seen, len(results)), most):
            if len(part):
                self._log([results[place] for place in part], int(part[-1]))
        self._seen = len(results)

    def _losses(self, results: list[TrialResult]) -> list[tuple[float, ...]]:
        rows = (result.row(self._goal) for result in results)
        return [self._goal.losses(row) for row in rows if row["status"] == "ok"]

    def _log(self, results: list[TrialResult], place: int) -> None:
        if losses := self._losses(results):
            both = np.vstack([self._front, losses])
            self._front = both[pareto.nondominated(both, ties=False)]
        metrics = _numbers(results[-1].metrics)
        values = {f"metrics/{name}": value for name, value in metrics.items()}
        if self._scale and len(self._front):
            values["hypervolume"] = pareto.hypervolume(
                (self._front - self._scale[0]) / self._scale[1]
            )
            for name, best in zip(self._goal.objectives, self._front.min(axis=0), strict=True):
                values[f"best/{name}"] = -best if name in self._goal.maximize else best
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, place + 1)

    def close(self) -> None:
        self.update(last=True)
        self._writer.close()
        if not isinstance(self._controller, StepwiseController):  # Tune logs those trials.
            self._hyper_parameters()

    def _hyper_parameters(self) -> None:
        """A run for each candidate of the front, then for the newest others."""
        results, rows = self._controller.history.results, self._controller.history.rows()
        front = set(map(id, self._goal.front([row for row in rows if row["status"] == "ok"])))
        scored = (place for place in reversed(range(len(rows))) if "error" not in rows[place])
        shutil.rmtree(self._folder / "candidates", ignore_errors=True)
        for place in sorted(scored, key=lambda place: id(rows[place]) not in front)[:MOST_RUNS]:
            choices = {
                key: value if isinstance(value, bool | int | float) else to_text(value)
                for key, value in results[place].choices.items()
            }
            metrics = _numbers(results[place].metrics)
            # With no summary of the experiment, TensorBoard finds the columns in all runs.
            _, start, end = summary.hparams(choices, metrics)
            folder = self._folder / "candidates" / str(place + 1)
            folder.mkdir(parents=True)
            file = RecordWriter(str(folder / "events.out.tfevents.0"))
            for part in (start, *(summary.scalar(*pair) for pair in metrics.items()), end):
                file.write(Event(wall_time=time.time(), summary=part).SerializeToString())
            file.close()


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}
