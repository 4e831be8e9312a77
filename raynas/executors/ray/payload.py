"""Getting the user's code and data into a worker, so that it acts as it does when run by hand."""

import contextlib
import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import threadpoolctl
from ray import cloudpickle

from raynas.config import MODULE, Config
from raynas.engine.finish import finish_plan
from raynas.engine.plan import Plan
from raynas.engine.spec import load_search
from raynas.errors import InputError
from raynas.spaces.space import Space
from raynas.tracking import collectors, sources
from raynas.tracking.user_code import is_users_module
from raynas.trial import Evaluator, Job

LOG = "workers.log"

_THREADS = "OMP_NUM_THREADS"
_SETTINGS = (bool, int, float, str, Path, tuple, list, dict, set, type(None))


@dataclass
class Payload:
    """What a worker needs to make the space and the evaluator: their pickle, or the config.

    It holds plain data only, so that it unpickles before the user's modules can be imported.
    """

    path: list[str]
    cwd: str
    pickled: bytes | None
    config: Config | None
    folder: Path
    finish: str | None  # Its name, if it is the config's `finish` that is to be run.
    rung: int
    sources: sources.Sources | None  # Given where workers may be on other machines.
    hides_gpus: bool

    def log_output(self) -> None:
        if self.folder.is_dir():  # On another machine, output stays in Ray's logs.
            with (self.folder / LOG).open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)

    def unpack(self, cpus: float) -> tuple[Space, Evaluator]:
        if self.hides_gpus:  # Ray leaves them visible to a worker that has asked for none.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        collectors.is_collecting = False
        path = self.path
        if self.sources is not None:
            path = sources.placed(self.sources, path)
            os.environ[_THREADS] = str(max(int(cpus), 1))  # `ray up` gives 1, whatever the share.
        if (threads := os.environ.get(_THREADS, "")).isdecimal() and int(threads):
            threadpoolctl.threadpool_limits(int(threads))  # Some were loaded before Ray set it.
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(int(threads))
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        if os.path.isdir(self.cwd):
            os.chdir(self.cwd)
        if self.pickled is None:
            assert self.config is not None
            plan = Plan(load_search(self.config), self.folder)
            plan = finish_plan(plan, name=self.finish, rung=self.rung) if self.finish else plan
            return plan.space, plan.trial.prepare(plan.job)
        space, evaluator, settings = cloudpickle.loads(self.pickled)
        for name, values in settings.items():
            vars(importlib.import_module(name)).update(values)
        code = getattr(evaluator, "code", None)
        _make_importable(getattr(getattr(code, "step", code), "__globals__", {}))
        return space, evaluator


def pack(
    job: Job, evaluator: Evaluator, config: Config | None, can_rebuild: bool, spread: bool
) -> Payload:
    """Pickle once for all workers. Where that cannot be done, they run the config themselves.

    `can_rebuild` is false for an evaluator that workers could not make from the config.
    """
    path = [os.path.abspath(entry) for entry in sys.path]
    code = sources.gather(path) if spread else None
    pickled = None
    if config:
        cloudpickle.register_pickle_by_value(sys.modules[MODULE])
    try:
        with collectors.emptied():
            pickled = cloudpickle.dumps((job.space, evaluator, _settings(config) if config else {}))
    except Exception as error:
        if not (config and can_rebuild):
            raise InputError(
                f"the trial cannot be sent to workers: {error}. Make that object where it is used, "
                f"or run with {'--inline' if config else '`raynas search` or inline=True'}"
            ) from error
    return Payload(
        path, os.getcwd(), pickled, config, job.folder, job.finish, job.rung, code, not job.gpu
    )


def _settings(config: Config) -> dict[str, dict[str, Any]]:
    """Plain globals of the modules beside the config, which the config may have changed."""
    found = {}
    for name, module in list(sys.modules.items()):
        if not name.startswith("__") and isinstance(module, ModuleType) and is_users_module(name):
            with contextlib.suppress(KeyError):
                if Path(vars(module)["__file__"]).is_relative_to(config.path.parent):
                    found[name] = {
                        key: value
                        for key, value in vars(module).items()
                        if not key.startswith("__")
                        and (isinstance(value, _SETTINGS) or hasattr(type(value), "__array__"))
                    }
    return found


def _make_importable(namespace: dict[str, Any]) -> None:
    """Let the trial pickle its own functions by name, as `multiprocessing` does."""
    name = namespace.get("__name__")
    if name in (MODULE, "__main__"):
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update({k: v for k, v in namespace.items() if not k.startswith("__")})
