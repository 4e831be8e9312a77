"""Running the user's own code for one candidate."""

import sys
import zlib
from collections.abc import Callable
from typing import Any

from raynas.spaces.candidate import Candidate
from raynas.system.scoped import seed_all
from raynas.tracking.fingerprint import digest
from raynas.trainables.isolated import Isolation
from raynas.trial import Job, ResumePoint, StepEvaluator, Steps


def trial_folder(candidate: Candidate, number: int, finish: str | None) -> str:
    """Where a trial's files are, within the run directory. Only stepwise trials have a number."""
    name = number or digest(candidate.key)
    return f"trials/final-{finish[:8]}-{name}" if finish else f"trials/{name}"


class UserEvaluator(StepEvaluator):
    """Runs the user's code, seeded and isolated. `run` turns that kind of code into steps."""

    def __init__(
        self,
        code: Any,
        parameters: dict[str, Any],
        run: Callable[..., Steps],
        job: Job,
        keeps_files: bool = True,
    ) -> None:
        self.code, self.parameters, self.run = code, parameters, run
        self.seed, self.finish = job.trial_seed, job.finish
        self._isolation = Isolation((code, parameters), str(job.folder) if keeps_files else "")

    def start(self, gpu: bool) -> None:
        self._isolation.start()

    def close(self) -> None:
        self._isolation.close()

    def steps(self, candidate: Candidate, origin: ResumePoint) -> Steps:
        def run(config: dict[str, Any], folder: str) -> Steps:
            # A score then depends on neither the worker nor what ran before.
            seed = zlib.crc32(f"{self.seed} {candidate.key}".encode(), origin.step)
            seed_all(seed)
            if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
                torch.cuda.manual_seed_all(seed)
            return self.run(self.code, config, self.parameters, origin, folder)

        name = trial_folder(candidate, origin.trial, self.finish)
        return self._isolation.steps(run, candidate.config, name, goes_on=origin.step > 0)
