"""The files of NATS-Bench, NAS-Bench-201 and UniNAS, as rows."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from raynas.errors import InputError
from raynas.goal import Row
from raynas.system.progress import Bar
from raynas.tables import pickles

# By data set: the columns that its evaluations fill.
SPLITS = {
    "cifar10-valid": {"cifar10_valid": "x-valid"},
    "cifar10": {"cifar10_test": "ori-test"},
    "cifar100": {"cifar100_valid": "x-valid", "cifar100_test": "x-test"},
    "ImageNet16-120": {"imagenet16_valid": "x-valid", "imagenet16_test": "x-test"},
}
BIASES = 10  # The published `flop` counts those of the classifier.
EPOCHS = {"less": 12, "full": 200}  # NAS-Bench-201 names its budgets.


def rows_of(path: Path) -> list[Row]:
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if not path.is_dir():
        return _rows_of_file(path)
    if not (files := _files_in(path)):
        raise InputError(f"{path} has no files like 000011.pickle.pbz2, as NATS-Bench has")
    rows: dict[int, Row] = {}
    with Bar("Importing") as bar:
        for done, file in enumerate(files, 1):
            rows |= {row["index"]: row for row in _rows_of_file(file)}
            bar.show(done / len(files), f"{done:,}/{len(files):,}")
    return list(rows.values())


def most_private(path: Path) -> Path:
    """The file, or of a folder and its files the one that is least open to other users."""
    sources = [path, *_files_in(path)] if path.is_dir() else [path]
    return min(sources, key=lambda source: source.stat().st_mode & 0o044)


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if re.match(r"\d+\.pickle", file.name.lower()))


def _rows_of_file(path: Path) -> list[Row]:
    content = pickles.load(path)
    try:
        return sorted(_rows(content, path), key=lambda row: row["index"])
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"{path} is not a file of NATS-Bench, NAS-Bench-201 or UniNAS "
            f"({type(error).__name__}: {str(error)[:100]})"
        ) from None


def _rows(content: Mapping[Any, Any], path: Path) -> Iterator[Row]:
    if "results" in content:
        yield from (_of_uninas(index, entry) for index, entry in content["results"].items())
    elif "meta_archs" not in content:
        yield _of_nats(content)
    elif content["arch2infos"]:
        yield from map(_of_nats, content["arch2infos"].values())
    else:
        raise InputError(f"{path} only lists the architectures. Import its folder")


def _of_nats(budgets: Mapping[str, Any]) -> Row:
    """Means over the seeds, after the last epoch. Shorter trainings get a suffix like `_12ep`."""
    by_epochs = {int(EPOCHS.get(name, name)): entry for name, entry in budgets.items()}
    longest, found = max(by_epochs), defaultdict[str, list[Any]](list)
    for epochs, entry in sorted(by_epochs.items(), reverse=True):
        suffix = "" if epochs == longest else f"_{epochs}ep"
        for (data, _), result in entry["all_results"].items():
            for column, split in SPLITS.get(data, {}).items():
                found[column + suffix] += [result["eval_acc1es"].get(f"{split}@{epochs - 1}")]
            if data == "cifar10-valid":
                found["params"] += [result["params"] * 1e6]
                found["macs"] += [result["flop"] * 1e6 - BIASES]
                found["latency_ms"] += [1000 * x for x in result.get("latency") or () if x > 0]
                times = (result.get("train_times") or {}).values()
                found["train_seconds" + suffix] += [sum(filter(None, times)) or None]
    present = {name: [x for x in values if x is not None] for name, values in found.items()}
    means = {name: round(fmean(values), 4) for name, values in present.items() if values}
    means |= {name: round(means[name]) for name in ("params", "macs") if name in means}
    entry = by_epochs[longest]
    return {"index": int(entry["arch_index"]), "arch": str(entry["arch_str"]), **means}


def _of_uninas(index: int, entry: Mapping[str, Any]) -> Row:
    """As written, since the units differ between its files."""
    values = {}
    for kind in ("acc1", "loss", "params", "flops", "latency"):
        for data, given in entry.get(kind, {}).items():
            for split, value in given.items() if isinstance(given, Mapping) else [("", given)]:
                values["_".join(filter(None, (data, split, kind)))] = value
    known = {name: float(x) for name, x in values.items() if x is not None and x != -1}
    names = {"arch": str(entry["arch_str"]), "tuple": str(tuple(entry["arch_tuple"]))}
    return {"index": int(index), **names, **known}
