"""`raynas export`"""

import argparse
import os
import shlex
from pathlib import Path

from raynas.cli.flags import input_shape, limit
from raynas.config import Config
from raynas.errors import InputError, figure
from raynas.results import Results


def main(arguments: argparse.Namespace) -> None:
    if os.path.isdir(os.path.expanduser(arguments.run)):
        _of_run(arguments)
    else:
        _of_name(arguments)


def _of_name(arguments: argparse.Namespace) -> None:
    import torch

    from raynas import export
    from raynas.cli import named

    name, path = arguments.run, Path(arguments.output).expanduser()
    given = None if arguments.shape is None else input_shape(arguments.shape)
    is_file = name.lower().endswith(".onnx")  # It may leave its shape open.
    shape = given if given and is_file else named.shape_of(name, arguments.arch)
    if arguments.at_most or arguments.config:
        raise InputError(f"--at-most and --config are for a run, and {name[:60]} is not one")
    export.check_path(path)
    network, shape = named.network(name, arguments.arch, given, arguments.classes), given or shape
    example = torch.randn(7, *shape)
    try:
        with torch.no_grad():
            network(example[:1])
    except (RuntimeError, AssertionError) as error:  # torchvision's transformers assert.
        raise InputError(f"{name} cannot take an input of shape {shape}: {error}") from None
    _, gap = export.export(network, example, path, {"arch": arguments.arch or name})
    weights = "its own" if is_file else "untrained"
    print(f"Wrote {path}: {arguments.arch or name}, with {weights} weights")
    print(f"Its outputs are within {gap:.1g} of the network's")
    print(f"It takes floats of shape ({', '.join(map(str, ['N', *shape]))})")


def _of_run(arguments: argparse.Namespace) -> None:
    if arguments.shape or arguments.classes:
        raise InputError("--shape and --classes are for a named network; a run has its data's")
    at_most = dict(map(limit, arguments.at_most or ()))
    results = Results.load(arguments.run)
    wanted = results._wanted(at_most) if arguments.arch is None else arguments.arch
    from raynas import export
    from raynas.latency.measuring import before_export

    path = Path(arguments.output).expanduser()
    export.check_path(path)
    if arguments.config:
        results = Results.load(arguments.run, search=Config.read(arguments.config).load())
    network = results._trained.find(wanted)
    evaluator, space, row = network.evaluator, network.plan.space, network.row
    notes = {"arch": network.name, **evaluator.input_notes()}
    plan, history = results._trained.plan, results._history
    latencies = before_export(plan, history, network.module, network.name, at_most)
    example = evaluator.example(7)
    forward, gap = export.export(network.module, example, path, notes)
    costs = space.cost(network.name) if space.family else {}
    about = ", ".join(f"{name} {figure(value)}" for name, value in costs.items())
    print(
        f"Wrote {path}"
        + (f": {network.name}" if network.name else "")
        + (f" ({about})" if about else "")
    )
    print(f"Its outputs are within {gap:.1g} of the network's. On the validation data it has:")
    where = "as trained alone" if network.plan.finish else "in the search"
    for name, value in evaluator.measure(forward).items():
        recorded = f" ({where}: {row[name]:.4f})" if isinstance(row.get(name), float) else ""
        print(f"  {name} {value:.4f}{recorded}")
    for line in latencies:
        print(line.replace("FILE" + path.suffix.lower(), shlex.quote(path.name)))
    shape = ", ".join(map(str, ["N", *example.shape[1:]]))
    print(
        f"It takes floats of shape ({shape})" + (f": {notes['input']}" if "input" in notes else "")
    )
