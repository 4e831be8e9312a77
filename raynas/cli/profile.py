"""`raynas profile`"""

import argparse
import dataclasses
import sys
from pathlib import Path

from raynas.cli.configured import configured
from raynas.engine.spec import SearchSpec
from raynas.errors import InputError, figure, gist, listing, suggestion
from raynas.latency.cost import Latency
from raynas.spaces.space import as_space
from raynas.storage.directory import RunDirectory
from raynas.trainables.trial import as_trial

RUNTIMES = {".onnx": "onnxruntime", ".pt2": "torch"}
FILE_SECONDS = 5.0


def main(arguments: argparse.Namespace) -> None:
    given = {name: getattr(arguments, name) for name in ("threads", "batch", "device")}
    given = {name: value for name, value in given.items() if value is not None}
    path = Path(arguments.config).expanduser()
    if path.suffix.lower() == ".pt":
        raise InputError(f"{path} does not hold the size of its input. Export it as .pt2 or .onnx")
    if runtime := RUNTIMES.get(path.suffix.lower()):
        if arguments.output or arguments.out or arguments.metric:
            raise InputError("-o, --out and --metric go with a config. A file's time is printed")
        _time_file(path, Latency(runtime, **given))
    elif given:
        name, value = given.popitem()
        raise InputError(f"--{name} goes with a file. In a config, write Latency({name}={value!r})")
    else:
        _write_table(arguments)


def _time_file(path: Path, latency: Latency) -> None:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    from raynas.latency import timing

    device = timing.require_device(latency)
    try:
        call, shape = timing.loaded(path, latency)
        ms = timing.milliseconds(call, latency, FILE_SECONDS)
    except InputError:
        raise
    except Exception as error:  # Each runtime has errors of its own.
        raise InputError(f"{latency.runtime} cannot run {path}: {gist(error)}") from error
    size = "x".join(map(str, shape))
    print(f"measured_latency_ms {figure(ms)} ({latency.setting}, input {size}, on {device})")


def _write_table(arguments: argparse.Namespace) -> None:
    output = Path(arguments.output).expanduser() if arguments.output else None
    if output and (output.suffix.lower() != ".csv" or output.is_dir()):
        raise InputError(f"-o: {output} is not the name of a .csv file")
    stdout = sys.stdout
    with configured(arguments) as (config, search, out):
        from raynas.latency.predictor import Predictor

        folder, space = RunDirectory(out), as_trial(search.trial).fit(as_space(search.space))
        latencies = _latencies(search, arguments.metric)
        if output and len(latencies) > 1:
            raise InputError(f"-o takes one table. Give --metric, one of {listing(latencies)}")
        for metric, latency in latencies.items():
            predictor = Predictor(
                metric, dataclasses.replace(latency, table=None), space, folder.path
            )
            if output:
                output.parent.mkdir(parents=True, exist_ok=True)
                predictor.profile(output)
            else:
                with folder.claimed(config):
                    predictor.profile(predictor.path)
            print(path := output or out / predictor.path.name, file=stdout)
            if latency.table and Path(latency.table).resolve() != path.resolve():
                print(f"The config reads {latency.table}; put this file in its place to use it")


def _latencies(search: SearchSpec, metric: str | None) -> dict[str, Latency]:
    """A config that has none is profiled as `Latency()` would be."""
    found = {k: cost for k, cost in (search.costs or {}).items() if isinstance(cost, Latency)}
    found = found or {"latency_ms": Latency()}
    if metric and metric not in found:
        hint = suggestion(metric, found)
        raise InputError(f"--metric: {metric!r} is not one of {listing(found)}.{hint}")
    return {metric: found[metric]} if metric else found
