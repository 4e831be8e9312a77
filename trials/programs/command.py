"""`Command`: a program as the trial."""

import contextlib
import os
import random
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raynas.errors import InputError, listing, suggestion
from raynas.spaces.choices import Computed
from raynas.spaces.space import Space, flat_values
from raynas.spaces.tune_dict import within
from raynas.tracking import reads, sources
from raynas.trainables.trial import UserEvaluator, UserTrial
from raynas.trial import Fingerprint, Job, StepEvaluator
from trials.programs import output, process, template

SEED = "seed"  # This field needs no choice.
_IMPORTED = re.compile(rb"^\s*(?:from|import)\s+(\w+)", re.MULTILINE)


class Command(UserTrial):
    """Runs a program for each candidate, with the choices as arguments.

    Each line of JSON that it prints is a step. Or `metrics` maps names to regular expressions,
    whose first group is the number.
    """

    def __init__(
        self, command: str | Sequence[str], metrics: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(_steps)
        self.words = template.words_of(command)
        self.patterns = None if metrics is None else output.checked_patterns(metrics)

    @property
    def metrics(self) -> Sequence[str] | None:
        return list(self.patterns) if self.patterns else None

    def fit(self, space: Space) -> Space:
        fields, keys = template.fields_of(self.words), {*space.known_keys, *space.row_keys}
        for name in fields:
            if name != SEED and not any(within(key, name) for key in keys):
                raise InputError(
                    f"the command has {{{name}}}, and the space has only {listing(sorted(keys))}."
                    + suggestion(name, keys),
                    argument="trial",
                )
        if not any(isinstance(choice, Computed) for choice in space.choices):
            for key in (choice.key for choice in space.choices):
                if not any(within(key, name) or within(name, key) for name in fields):
                    raise InputError(
                        f"the command never gets the choice {key}. Add it, as in --{key} {{{key}}}",
                        argument="trial",
                    )
        return space

    def fingerprint(self, job: Job) -> Fingerprint:
        reads.note_program(self.words)
        return {
            "trial": {"its command": shlex.join(self.words), "its metrics": repr(self.patterns)}
        }

    def prepare(self, job: Job) -> StepEvaluator:
        return _CommandEvaluator(self, job, keeps_files=True)

    def dry_run(self, job: Job) -> tuple[StepEvaluator, float]:
        return _CommandEvaluator(self, job, keeps_files=False), 0.0


@dataclass(frozen=True)
class _Program:
    words: list[str]
    patterns: dict[str, str] | None
    judged: list[str]  # The goal's metrics.
    last_step: int | None  # The scheduler's.
    variables: dict[str, str]  # Of its environment.


class _CommandEvaluator(UserEvaluator):
    """It brings the script and the modules beside it, for a node that lacks them."""

    def __init__(self, trial: Command, job: Job, keeps_files: bool) -> None:
        super().__init__(trial, job, keeps_files)
        variables = {"PYTHONUNBUFFERED": "1"}  # Or steps would arrive only at its end.
        self._program = _Program(
            trial.words, trial.patterns, job.goal.metrics, job.steps, variables
        )
        self._script = _script_in(trial.words)
        self._sources: sources.Sources = {}
        if self._script:
            script = Path(self._script).absolute()
            self._home, code = str(script.parent), script.read_bytes()
            imported = {name.decode() for name in _IMPORTED.findall(code)}
            self._sources = sources.gather([self._home], imported)
            self._sources.setdefault(self._home, {})[script.name] = code
        elif "-m" in trial.words[:-1]:
            self._home, module = os.getcwd(), trial.words[trial.words.index("-m") + 1]
            self._sources = sources.gather([self._home], {module.partition(".")[0]})

    def start(self, gpu: bool) -> None:
        program = self._program
        if self._sources and (here := sources.placed(self._sources, [self._home])[0]) != self._home:
            path = os.pathsep.join(filter(None, [here, os.environ.get("PYTHONPATH")]))
            variables = program.variables | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
            words = program.words
            if self._script:
                (copy := Path(here, Path(self._script).name)).chmod(0o700)
                words = [str(copy) if word == self._script else word for word in words]
            program = replace(program, words=words, variables=variables)
        self.parameters = {"program": program}
        super().start(gpu)


def _script_in(words: Sequence[str]) -> str | None:
    """The user's own program: a `.py` or `.sh` file, or a first word that is a relative path."""
    is_relative = "/" in words[0] and not os.path.isabs(words[0]) and "python" not in words[0]
    named = (word for word in words if re.fullmatch(r"[^-{=][^{=]*\.(py|sh)", word))
    scripts = [*named, *(words[:1] if is_relative else ())]
    script = next(filter(os.path.isfile, scripts), None)
    if script is None and scripts[:1] and scripts[0] in words[:2] and not shutil.which(scripts[0]):
        raise InputError(f"there is no {scripts[0]} in {os.getcwd()}", argument="trial")
    return script


def _steps(config: dict[str, Any], program: _Program) -> Iterator[dict[str, Any]]:
    values = {SEED: random.getrandbits(31)} | flat_values(config)
    arguments = template.filled(program.words, values)
    if arguments[0] in ("python", "python3"):  # Its virtual environment need not be activated.
        arguments[0] = sys.executable
    with contextlib.closing(process.lines_of(arguments, program.variables)) as lines:
        if program.patterns:
            steps = output.matched_steps(lines, program.patterns, program.judged)
        else:
            steps = output.json_steps(lines)
        number = 0
        for number, metrics in enumerate(steps, 1):
            if number == program.last_step:  # It may yet save its model, or fail.
                for later in steps:
                    if later.keys() & metrics.keys() & set(program.judged):
                        break
                    metrics |= later
            yield metrics
    if not number:
        wanted = "match of `metrics`" if program.patterns else 'line of JSON, like {"loss": 0.3}'
        hint = "" if program.patterns else ". For other output, give Command `metrics`"
        raise InputError(f"the program printed no {wanted} to its standard output{hint}")
