"""The text of the config that `raynas shrink` writes."""

import argparse
import importlib.util
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from raynas.cli.named_model import NamedModel, named_model
from raynas.errors import InputError, gist, listing
from raynas.networks.outputs import class_names_of, main_output
from searchspaces.shrinking.layer_calls import is_convolutional
from trials.data.dataset_parts import folded
from trials.data.images import folders
from trials.data.text_files import read_examples

SAMPLES, SECONDS, FINALISTS = 48, 420, 3
VALID_SHARE, MOST_VALID = 0.2, 1000  # Of the training examples, where no others are given.
LEAST_IMAGES = 10  # For each class, on average, for a new head to be trained.
TUNING_IMAGES, DISTILLING_IMAGES = 1600, 6400  # So many are seen, over all epochs.
MOST_EPOCHS = 30


@dataclass
class _Parts:
    """What the kind of data decides."""

    lines: list[str]
    names: list[str]  # To import from `trials`.
    imports: list[str] = field(default_factory=list)
    goal: tuple[str, ...] = ('maximize="accuracy"', 'minimize="latency_ms"')
    finish: tuple[str, ...] = ()


def config_text(arguments: argparse.Namespace, header: str) -> str:
    paths = {
        flag: Path(given).expanduser().resolve()
        for flag in ("data", "valid", "test")
        if (given := getattr(arguments, flag)) is not None
    }
    for flag, path in paths.items():
        if not path.exists():
            raise InputError(f"--{flag}: {path} does not exist")
        if path.is_dir() != paths["data"].is_dir():
            raise InputError(
                f"--data and --{flag} must both be files of text, or folders of images"
            )
    is_text = not paths["data"].is_dir()
    if is_text and arguments.size:
        raise InputError("--size is for images")
    found = named_model(arguments.model, for_images=not is_text)
    parts = _for_text(found, paths) if is_text else _for_images(found, paths, arguments.size)
    settings = [
        "space=space",
        "trial=Subnet(data, weights=space.weights, race=True)",
        'costs={"latency_ms": Latency()}',
        *parts.goal,
        f"samples={SAMPLES}",
        f"seconds={SECONDS}",
        *parts.finish,
    ]
    sections = [
        ['"""Faster versions of a model. After an edit, the command below runs this file."""'],
        [header],
        sorted([*found.imports, *parts.imports], key=lambda line: (line.startswith("from"), line)),
        [
            "from raynas import Latency, Search",
            "from searchspaces import shrink",
            f"from trials import {', '.join(sorted(['Subnet', *parts.names]))}",
        ],
        [*found.code, *parts.lines, "space = shrink(model, data=data)"],
        ["search = Search(", *(f"    {setting}," for setting in settings), ")"],
    ]
    return "\n\n".join(map("\n".join, sections)) + "\n"


def _call(target: str, function: str, arguments: list[str]) -> list[str]:
    return [f"{target} = {function}(", *(f"    {argument}," for argument in arguments), ")"]


def _splits(paths: dict[str, Path], count: int) -> list[str]:
    share = float(f"{min(VALID_SHARE, MOST_VALID / max(count, 1)):.2g}")
    given: dict[str, Any] = {"valid": share} | {flag: str(path) for flag, path in paths.items()}
    return [repr(given.pop("data")), *(f"{flag}={value!r}" for flag, value in given.items())]


def _for_text(found: NamedModel, paths: dict[str, Path]) -> _Parts:
    if found.tokenizer is None:
        raise InputError(
            f"--data is a file, so it is read as text, but {type(found.model).__name__} has no "
            "tokenizer. For images, give a folder that has a folder for each class"
        )
    count = 0 if "valid" in paths else len(read_examples(paths["data"]))
    arguments = [*_splits(paths, count), f"tokenizer={found.tokenizer}"]
    parts = _Parts(_call("data", "texts", arguments), ["texts"])
    if len(class_names_of(found.model)) == 1:  # It gives a number, not a class.
        parts.goal = ('minimize=["loss", "latency_ms"]',)
    return parts


def _for_images(found: NamedModel, paths: dict[str, Path], size: int | None) -> _Parts:
    settings = found.images | ({"size": size} if size is not None else {})
    if not settings.get("size"):
        raise InputError("give --size, the side in pixels of the images that the model takes")
    splits = folders.find_splits(paths["data"])
    names = folders.find_classes(splits["train"])
    count = folders.count_images(splits["train"])
    example = torch.zeros(2, 3, max(settings["size"], 1), max(settings["size"], 1))
    outputs = _outputs(found, example)
    arguments = [x for x in _splits(paths, count) if "val" not in splits or "valid=0" not in x[:7]]
    arguments += [f"{name}={value!r}" for name, value in settings.items()]
    parts = _Parts([], ["image_folder"])

    def epochs(images: int) -> int:
        return min(max(round(images / (count * (1 - VALID_SHARE))), 1), MOST_EPOCHS)

    classes = _model_classes(found, names, outputs)
    is_few = len(names) < outputs / 2 and count >= LEAST_IMAGES * len(names)
    if classes and not is_few:
        arguments.append(f"classes={classes[0]}")
        parts.imports += classes[1]
    parts.lines = _call("data", "image_folder", arguments)
    if is_few or not (classes or len(names) == outputs):
        if count < LEAST_IMAGES * len(names):
            raise InputError(
                f"the folders {listing(names, 4)} are not among the model's {outputs:,} labels, "
                f"and {count:,} images are too few to learn {len(names):,} new classes. Name them "
                f"as the model names or numbers its labels, or give {LEAST_IMAGES} images for each"
            )
        cache = 'cache=Path(__file__).with_name("original.safetensors")'
        parts.lines += _call(
            "model", "fine_tuned", ["model", "data", f"epochs={epochs(TUNING_IMAGES)}", cache]
        )
        parts.imports.append("from pathlib import Path")
        parts.names.append("fine_tuned")
    if is_convolutional(found.model, example):  # A refit alone leaves these far below the original.
        train = (
            f"Train(data, epochs={epochs(DISTILLING_IMAGES)}, distill=True, batch=32, warmup=0.5)"
        )
        parts.finish = f"finish={train}", f"finalists={FINALISTS}"
        parts.names.append("Train")
    return parts


@torch.no_grad()
def _outputs(found: NamedModel, example: torch.Tensor) -> int:
    name = type(found.model).__name__
    found.model.to("cpu", torch.float32)
    found.model.eval()
    try:
        scores = main_output(found.model(example))
    except Exception as error:  # The model's code may raise anything.
        size = example.shape[-1]
        raise InputError(f"{name} fails on RGB images of {size} pixels: {gist(error)}") from None
    if scores is None or scores.ndim != 2:
        raise InputError(f"{name} does not give a score for each class. Write a config for it")
    return scores.shape[1]


def _model_classes(
    found: NamedModel, names: list[str], outputs: int
) -> tuple[str, list[str]] | None:
    """Code for a list of the model's labels that has all these folders' names, and its imports."""
    labels = class_names_of(found.model)
    listed = "[model.config.id2label[label]{} for label in range(model.config.num_labels)]"
    known = [(labels, listed.format(""), list[str]())]
    known.append(([x.split(",")[0] for x in labels], listed.format('.split(",")[0]'), []))
    if outputs == 1000 and importlib.util.find_spec("timm"):
        wnids = importlib.import_module("timm.data").ImageNetInfo().label_names()
        known.append(
            (wnids, "ImageNetInfo().label_names()", ["from timm.data import ImageNetInfo"])
        )
    if len(names) != outputs:  # As many folders are numbered in their sorted order, as in training.
        known.insert(0, (list(map(str, range(outputs))), f"range({outputs})", []))
    for own, code, imports in known:
        if set(map(folded, names)) <= set(map(folded, own)):
            is_placeholder = own is labels and all(map(str.isdecimal, labels))
            return (f"range({outputs})", []) if is_placeholder else (code, imports)
    return None
