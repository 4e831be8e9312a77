"""`texts`: labelled sentences, tokenized for a model from Hugging Face."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError, gist, listing, require_number
from raynas.system.progress import say
from trials.data.columns import Columns
from trials.data.data import Data
from trials.data.sequences import columns_of
from trials.data.text_files import Example, as_cell, read_examples


def texts(
    train: Any,
    valid: Any = 0.1,
    test: Any = None,
    *,
    tokenizer: Any,
    max_length: int = 128,
    length: int | None = None,
) -> Data:
    """Sentences or pairs of sentences, each with a label.

    A split is a CSV, TSV or JSON Lines file, or a pair of lists: sentences and labels. `valid` may
    be a fraction of `train`. `tokenizer` is one of Hugging Face's, or its name. Costs are for
    `length` tokens, by default the median.
    """
    require_number("max_length", max_length, 1, whole=True)
    given = {"train": train, "valid": valid, "test": test}
    examples = {k: _examples(x, k) for k, x in given.items() if not isinstance(x, Real | None)}
    if len({len(example.texts) for split in examples.values() for example in split}) > 1:
        raise InputError("some examples are pairs of sentences, and others are single ones")
    for split in examples.values():
        _check_texts(split)
    names, labels = _labels(examples)
    tokenizer = _loaded(tokenizer)
    most = min(int(max_length), tokenizer.model_max_length)
    splits = {
        name: replace(_tokenized(split, labels[name], tokenizer, most, name), label_names=names)
        for name, split in examples.items()
    }
    return Data(
        splits.get("train", train),
        splits.get("valid", valid),
        splits.get("test", test),
        loss=None if names else nn.MSELoss(),
        class_names=names or None,
        length=length,
    )


def _examples(given: Any, name: str) -> list[Example]:
    if isinstance(given, str | Path):
        return read_examples(Path(given).expanduser())
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if not is_pair or any(isinstance(x, str) or not hasattr(x, "__len__") for x in given):
        raise InputError(
            f"{name}: give the path of a CSV, TSV or JSON Lines file, or a pair of lists: "
            "(sentences, labels)",
            argument=name,
        )
    sentences, labels = map(_listed, given)
    if len(sentences) != len(labels) or not labels:
        raise InputError(f"{name} has {len(sentences):,} sentences and {len(labels):,} labels")
    examples = []
    for place, (text, label) in enumerate(zip(sentences, labels, strict=True)):
        parts = tuple(text) if isinstance(text, tuple | list) else (text,)
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise InputError(f"{name}, example {place}: {text!r:.60} is not a sentence or a pair")
        where = f"{name}, example {place}"
        label = label.tolist() if hasattr(label, "tolist") else label
        examples.append(Example(where, parts, as_cell(label, where)))
    return examples


def _listed(values: Any) -> list[Any]:
    if hasattr(values, "notna"):  # From pandas, which has several marks for a missing value.
        values = values.astype(object).where(values.notna(), None).to_numpy()
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _check_texts(examples: list[Example]) -> None:
    """A few empty texts are usual. Most tokenizers would give them tokens, and hide the rest."""
    empty = [example for example in examples if not all(map(str.strip, example.texts))]
    if len(empty) > len(examples) / 2:
        raise InputError(f"{empty[0].where}, has no text, and nor have most other examples")
    if empty:
        say(
            f"warning: {empty[0].where}, has no text ({len(empty):,} of {len(examples):,} examples)"
        )


def _number(label: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(label.replace(",", "."))
    return None


def _labels(splits: Mapping[str, list[Example]]) -> tuple[list[str], dict[str, Tensor]]:
    """The classes' names, and each split's labels. Fractions have no names: they are regressed."""
    every = [example for split in splits.values() for example in split]
    numbers = {label: _number(label) for label in {example.label for example in every}}
    is_numbered = sum(numbers[example.label] is not None for example in every) > len(every) / 2
    for example in every:
        number = numbers[example.label]
        if not example.label.strip() or not math.isfinite(number or 0):
            raise InputError(f"{example.where}, has no label")
        if is_numbered and number is None:
            raise InputError(
                f"{example.where}: the label {example.label!r:.60} is not a number, as others are"
            )
    keys: dict[str, Any] = numbers if is_numbered else {x: x.strip().casefold() for x in numbers}
    if is_numbered and not all(key.is_integer() for key in keys.values()):
        return [], {k: torch.tensor([keys[x.label] for x in split]) for k, split in splits.items()}
    spelled = {keys[example.label]: example.label.strip() for example in reversed(splits["train"])}
    for example in every:
        if keys[example.label] not in spelled:
            raise InputError(
                f"{example.where}: the label {example.label!r:.60} is not among those of train: "
                f"{listing(sorted(spelled.values()))}"
            )
    places = {key: place for place, key in enumerate(sorted(spelled))}
    names = [str(int(key)) if is_numbered else spelled[key] for key in places]
    return names, {k: torch.tensor([places[keys[x.label]] for x in xs]) for k, xs in splits.items()}


def _loaded(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, str | Path):
        if not (callable(tokenizer) and hasattr(tokenizer, "model_max_length")):
            raise InputError(
                "tokenizer: give one of Hugging Face's, or its name", argument="tokenizer"
            )
        return tokenizer
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InputError(
            "a tokenizer's name needs transformers: pip install 'raynas[text]'"
        ) from None
    try:
        return AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"tokenizer: {gist(error)}", argument="tokenizer") from None


def _tokenized(
    examples: list[Example], labels: Tensor, tokenizer: Any, most: int, name: str
) -> Columns:
    sides = [list(side) for side in zip(*(example.texts for example in examples), strict=True)]
    tokens = tokenizer(*sides, truncation=True, max_length=most, padding=False)
    for example, ids in zip(examples, tokens["input_ids"], strict=True):
        if not ids:
            raise InputError(f"{example.where}, has no text")
    split = columns_of(dict(tokens), labels, name, always_ragged=True)
    fill = next((x for x in (tokenizer.pad_token_id, tokenizer.eos_token_id) if x is not None), 0)
    columns = [replace(x, fill=fill) if x.name == "input_ids" else x for x in split.columns]
    about = {"tokenizer": _public_name(tokenizer), "max_length": most, "truncation": True}
    about |= {"pairs": len(sides) == 2, "vocabulary": len(tokenizer)}
    return replace(split, columns=columns, tokenization=about)


def _public_name(tokenizer: Any) -> str:
    """Its name on the hub. Of a folder, only the last part goes into an exported file."""
    name = str(tokenizer.name_or_path)
    return Path(name).name if name and Path(name).exists() else name
