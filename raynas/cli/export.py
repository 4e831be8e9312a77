"""`raynas export`"""

from __future__ import annotations

import argparse
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from raynas.cli.configured import load_run
from raynas.cli.flags import input_shape, limit
from raynas.errors import InputError, figure
from raynas.system.progress import say

if TYPE_CHECKING:
    from raynas.networks.export import Forward
    from raynas.trained.loader import Network


def main(arguments: argparse.Namespace) -> None:
    if os.path.isdir(os.path.expanduser(arguments.run)):
        _of_run(arguments)
    else:
        _of_name(arguments)


def _of_name(arguments: argparse.Namespace) -> None:
    import torch

    from raynas.networks import export
    from raynas.networks.batch import InputSpec, takes_indices
    from raynas.statistics import named_networks

    name, path = arguments.run, Path(arguments.output).expanduser()
    given = None if arguments.shape is None else input_shape(arguments.shape)
    is_file = name.lower().endswith(".onnx")  # It may leave its shape open.
    shape = given if given and is_file else named_networks.shape_of(name, arguments.arch)
    if arguments.at_most or arguments.config:
        raise InputError(f"--at-most and --config are for a run, and {name[:60]} is not one")
    export.check_path(path)
    network = named_networks.network(name, arguments.arch, given, arguments.classes)
    shape = given or shape
    example = torch.randn(7, *shape)
    if takes_indices(network, example[:1] * 0):
        example = torch.randint(2, example.shape)
    try:
        with torch.no_grad():
            network(example[:1])
    except (RuntimeError, AssertionError) as error:  # torchvision's transformers assert.
        raise InputError(f"{name} cannot take an input of shape {shape}: {error}") from None
    like = Path(name).expanduser() if is_file else None
    _, gap = export.export(network, example, path, {"arch": arguments.arch or name}, like)
    weights = "its own" if is_file else "untrained"
    print(f"Wrote {path}: {arguments.arch or name}, with {weights} weights")
    print(f"Its outputs are within {gap:.1g} of the network's")
    print(f"It takes {InputSpec.of(example)}")


def _of_run(arguments: argparse.Namespace) -> None:
    if arguments.shape or arguments.classes:
        raise InputError("--shape and --classes are for a named network; a run has its data's")
    at_most = dict(map(limit, arguments.at_most or ()))
    results = load_run(arguments.run, arguments.config)
    wanted = results.best_network(at_most) if arguments.arch is None else arguments.arch
    from raynas.networks import export
    from raynas.trained.front_latency import before_export

    path = Path(arguments.output).expanduser()
    export.check_path(path)
    trained = results.networks
    network = trained.find(wanted)
    row, example, notes = network.row, network.example, {"arch": network.name, **network.notes}
    plan = trained.plan if trained.has_plan else None
    latencies = before_export(plan, results.history, network.module, network.name, at_most)
    forward, gap = export.export(network.module, example, path, notes, results.path, network.spec)
    counted = row if row or plan is None else plan.space.cost(network.name)
    costs = [f"{name} {figure(counted[name])}" for name in ("macs", "params") if name in counted]
    written = f"Wrote {path}: {network.name}" if network.name else f"Wrote {path}"
    print(f"{written} ({', '.join(costs)})" if costs else written)
    print(f"Its outputs are within {gap:.1g} of the network's.", end=" ")
    _print_scores(network, forward, results.goal.metrics)
    for line in latencies:
        print(line.replace("FILE" + path.suffix.lower(), shlex.quote(path.name)))
    if row.get("status") == "infeasible":
        say(f"warning: you named a network that has {results.goal.broken(row)}")
    note = f": {notes['input']}" if "input" in notes else ""
    print(f"It takes {network.spec}{note}")


def _print_scores(network: Network, forward: Forward, wanted: list[str]) -> None:
    row, where = network.row, "as trained alone" if network.is_finalist else "in the search"
    if network.evaluator is None:
        print("The run's validation data is not at hand, so it is not scored again.", end=" ")
        print(f"{where.capitalize()} it had:")
        for name in dict.fromkeys([*wanted, "accuracy", "loss"]):
            if isinstance(row.get(name), float):
                print(f"  {name} {row[name]:.4f}")
        return
    print("On the validation data it has:")
    for name, value in network.evaluator.measure(forward).items():
        recorded = f" ({where}: {row[name]:.4f})" if isinstance(row.get(name), float) else ""
        print(f"  {name} {value:.4f}{recorded}")
