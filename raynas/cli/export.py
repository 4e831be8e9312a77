"""`raynas export`"""

from __future__ import annotations

import argparse
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from raynas.cli.configured import load_run
from raynas.cli.flags import input_shape, limit
from raynas.errors import InputError, figure, listing
from raynas.goal import Row
from raynas.results import Results
from raynas.spaces.family import FP32, INT8, PRECISION
from raynas.storage.comparison import comparison
from raynas.storage.selection import cheapest_within
from raynas.system.progress import say

if TYPE_CHECKING:
    from raynas.networks.export import Exported, Forward
    from raynas.trained.loader import Network, NetworkLoader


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
    if arguments.at_most or arguments.within or arguments.config or arguments.row:
        raise InputError(
            f"--row, --at-most, --within and --config are for a run, and {name[:60]} is not one"
        )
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
    results, path = load_run(arguments.run, arguments.config), Path(arguments.output).expanduser()
    if arguments.within:
        wanted: Row | str = _within(results, arguments.within, path)
    elif arguments.row is not None:
        wanted = results.numbered(arguments.row)
    else:
        wanted = results.best_network(at_most) if arguments.arch is None else arguments.arch
    say("Loading the network")
    from raynas.networks import export, int8

    export.check_path(path)
    trained = results.networks
    network = trained.find(wanted)
    row, plan = network.row, trained.plan if trained.has_plan else None
    file = _file(network, trained, path)
    latencies: list[str] = []
    if results.history.latencies:
        from raynas.trained.front_latency import before_export

        files = {path.suffix.lower(): file.content}
        latencies = before_export(plan, results.history, network, files, at_most)
    file.write(path, like=results.path)
    counted = row if row or plan is None else plan.space.cost(network.name)
    costs = [f"{name} {figure(counted[name])}" for name in ("macs", "params") if name in counted]
    written = f"Wrote {path}: {network.name}" if network.name else f"Wrote {path}"
    print(f"{written} ({', '.join(costs)})" if costs else written)
    if network.is_int8:
        floats = listing(int8.fp32_layers(file.content))
        print(f"It is in INT8{f', but for {floats}' if floats else ''}.", end=" ")
    else:
        print(f"Its outputs are within {file.gap:.1g} of the network's.", end=" ")
    _print_scores(network, file.forward, results.goal.metrics)
    _print_gain(results, row)
    for line in latencies:
        print(line.replace("FILE" + path.suffix.lower(), shlex.quote(path.name)))
    if row.get("status") == "infeasible":
        say(f"warning: you named a network that has {results.goal.broken(row)}")
    note = f": {network.notes['input']}" if "input" in network.notes else ""
    print(f"It takes {network.spec}{note}")


def _within(results: Results, texts: list[str], path: Path) -> Row:
    def is_wanted(row: Row) -> bool:
        return path.suffix.lower() == ".onnx" or not results.history.is_int8(row)

    results.pick()  # A run without results is explained.
    tolerances = dict(limit(text, "--within") for text in texts)
    row, references = cheapest_within(results.directory, results.history, tolerances, is_wanted)
    say(
        "The cheapest with "
        + " and ".join(
            f"{name} within {tolerances[name]:g} of {figure(x)}" for name, x in references.items()
        )
        + f" has {listing(figure(row[name]) for name in references)}"
    )
    return row


def _file(network: Network, trained: NetworkLoader, path: Path) -> Exported:
    from raynas.networks import export

    module, example, spec = network.module, network.example, network.spec
    notes = {"arch": network.name, **network.notes}
    if not network.is_int8:
        say(f"Writing it as {path.suffix}")
        return export.exported(module, example, path, notes, spec)
    if path.suffix.lower() != ".onnx":
        in_fp32 = network.name.replace(f"{PRECISION}={INT8}", f"{PRECISION}={FP32}")
        raise InputError(
            f"this network is in INT8, which only .onnx files hold. Give such a name, choose with "
            f"--within, or give --arch {shlex.quote(in_fp32)}"
        )
    if (content := network.int8_file) is None:
        say("Quantising it")
        calibration = trained.plan.space.network.calibration
        assert calibration is not None
        content = calibration.quantiser.file(export.signature_of(module, example, spec))
    with export.quietly():
        return export.of_int8(content, module, example, notes, spec)


def _print_gain(results: Results, row: Row) -> None:
    compared = comparison(results.history)
    for member in compared.members if compared else ():
        if compared and member.entry.row == row and member.gain:
            gain = f"{member.gain:.1f} times"
            gain += " as fast" if compared.is_time else f" fewer {compared.cost}"
            tested = row.get(f"test_{compared.score}")
            print(f"Against the original: {gain}", end="")
            if tested is not None and member.test_drop:
                before = tested + member.test_drop.value * (
                    1 if compared.score in results.goal.maximize else -1
                )
                print(f", and test_{compared.score} {tested:.4f} for {before:.4f}", end="")
            print()


def _print_scores(network: Network, forward: Forward, wanted: list[str]) -> None:
    row, where = network.row, "as trained alone" if network.is_finalist else "in the search"
    if network.evaluator is None:
        print("The run's validation data is not at hand, so it is not scored again.", end=" ")
        print(f"{where.capitalize()} it had:")
        for name in dict.fromkeys([*wanted, "accuracy", "loss"]):
            if isinstance(row.get(name), float):
                print(f"  {name} {row[name]:.4f}")
        return
    print("On the validation data it has:", flush=True)
    for name, value in network.evaluator.measure(forward).items():
        recorded = f" ({where}: {row[name]:.4f})" if isinstance(row.get(name), float) else ""
        print(f"  {name} {value:.4f}{recorded}")
