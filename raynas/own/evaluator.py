"""Running the user's own code for one candidate."""

import sys
import zlib
from collections.abc import Callable
from typing import Any

from raynas.fingerprint import digest
from raynas.scoped import seed_all
from raynas.spaces.candidate import Candidate
from raynas.trial import Job, Origin, StepEvaluator, Steps


class OwnEvaluator(StepEvaluator):
    def __init__(
        self, code: Any, parameters: dict[str, Any], run: Callable[..., Steps], job: Job
    ) -> None:
        self.code, self.parameters, self.run = code, parameters, run
        self.seed, self.folder = job.trial_seed, job.folder

    def steps(self, candidate: Candidate, origin: Origin) -> Steps:
        # A score then depends on neither the worker nor what ran before.
        seed = zlib.crc32(f"{self.seed} {candidate.key}".encode(), origin.step)
        seed_all(seed)
        if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            torch.cuda.manual_seed_all(seed)
        folder = f"{self.folder}/trials/{origin.trial or digest(candidate.key)}"
        return self.run(self.code, _copied(candidate.config), self.parameters, origin, folder)


def _copied(value: Any) -> Any:
    """New dicts and lists, so that a trial which edits its config does not edit the space."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value
