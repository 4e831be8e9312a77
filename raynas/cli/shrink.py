"""`raynas shrink`"""

import argparse
import math
import os
import re
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

from raynas import runner
from raynas.cli.configured import explaining
from raynas.cli.search import print_outcome
from raynas.config import MODULE, Config
from raynas.engine.spec import SearchSpec, load_search
from raynas.errors import InputError, listing
from raynas.storage.directory import RunDirectory
from raynas.system.files import write_bytes
from raynas.system.progress import say

CHECKED_EXAMPLES = 128


def main(arguments: argparse.Namespace) -> None:
    name = re.sub(r"[^\w.-]+", "_", Path(arguments.model).name).strip("._") or "model"
    folder, header = RunDirectory(arguments.out or Path("runs", name)), _header(arguments)
    if folder.config.is_file():
        config = Config.read(folder.config)
        if header.encode() not in config.source.splitlines():
            raise InputError(
                f"{folder.name} has the config of another command. Give another --out or, to run "
                f"that config: raynas search {shlex.quote(os.path.join(folder.name, 'config.py'))} "
                f"--out {shlex.quote(folder.name)}"
            )
        search = load_search(config)
    else:
        config, search = _new_config(arguments, folder, header)
    stdout = sys.stdout
    with explaining(config):
        finished = partial(print_outcome, search, stdout)
        runner.run(search, folder.name, None, True, config, finished, arguments.changed)


def _header(arguments: argparse.Namespace) -> str:
    """The command as a comment, which tells a later one whether the config is its own."""
    words = ["raynas", "shrink", arguments.model]
    for flag in ("data", "valid", "test", "size", "out"):
        if (value := getattr(arguments, flag)) is not None:
            words += [f"--{flag}", os.path.normpath(str(value))]
    return "# " + "".join(x if x.isprintable() else ascii(x)[1:-1] for x in shlex.join(words))


def _new_config(
    arguments: argparse.Namespace, folder: RunDirectory, header: str
) -> tuple[Config, SearchSpec]:
    """The file is written only once the model and the data have been seen to fit."""
    from raynas.cli.shrink_config import config_text

    if folder.has_begun or folder.path.is_file():
        raise InputError(f"{folder.name} holds something else. Give another --out")
    text = config_text(arguments, header)
    config = Config(folder.config.resolve(), text.encode(), Path.cwd())
    try:
        search = load_search(config)
    except InputError as error:  # The user has not seen the lines that it names.
        raise InputError(re.sub(r"^config\.py(, line \d+)?: ", "", str(error))) from None
    variables = vars(sys.modules[MODULE])
    _check_labels(variables["model"], variables["data"], variables["space"])
    folder.path.mkdir(parents=True, exist_ok=True)
    write_bytes(folder.config, config.source)
    say(f"Wrote {os.path.join(folder.name, 'config.py')}. Edit it, and the same command runs it")
    return config, search


def _check_labels(model: Any, data: Any, space: Any) -> None:
    """Refuse labels that the model has no outputs for, or does not get right beyond chance."""
    import torch

    from raynas.networks.batch import call, each
    from searchspaces.shrinking.preparing import copied
    from trials.data.split import CPU

    family, own = space.network, space.network.pretrained.classes
    data, names = data.for_family(family), family.pretrained.class_names
    known = f"the labels {listing(names, 6)}" if names else f"{own} outputs"
    if data.classes != own or (data.valid.label_names and data.valid.label_names != names):
        given = f"the labels {listing(data.class_names, 6)}" if data.class_names else "fractions"
        raise InputError(
            f"the data has {given}, and the model has {known}. Write the model's words or their "
            "numbers. For classes of your own, write a config with fine_tuned(model, data, epochs)"
        )
    if data.classification is None:
        return
    examples, network = data.train.sample(CHECKED_EXAMPLES), copied(model)
    rows = examples.scoring_batches(torch.arange(len(examples)), 16)
    say(f"Trying the model on {len(examples)} examples")
    with torch.no_grad():
        pairs = [
            (data.task.scores(call(network, each(torch.Tensor.contiguous, x))).argmax(1), y)
            for x, y in examples.batches(rows, CPU)
        ]
    answers, labels = map(torch.cat, zip(*pairs, strict=True))
    right = float((answers == labels).double().mean())
    chance = float((answers[:, None] == labels).double().mean())
    # Cohen's kappa must be clearly above 0.
    error = math.sqrt(chance / max(1 - chance, 1e-9) / len(labels))
    if right - chance <= min(2.5 * error, 0.25) * (1 - chance):
        raise InputError(
            f"the labels do not fit the model: it gets {right:.0%} of {len(labels)} examples "
            f"right, where chance gets {chance:.0%}. It has {known}. Check that the classes are "
            "numbered as the model's, and that the model was trained for them"
        )
