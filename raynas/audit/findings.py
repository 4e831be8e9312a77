"""`audit.json`: an audit's figures and words, for the terminal, the page and a picture."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raynas.audit import agreement, verdict
from raynas.report import picture
from raynas.storage.directory import RunDirectory
from raynas.system.files import replacing

MOST_DRAWN = 2000

Findings = dict[str, Any]
Scores = dict[str, float]  # By text form.


class Truth(NamedTuple):
    name: str
    is_lower: bool  # Whether less is better.
    scores: Scores
    gaps: Sequence[float] | None  # Between two trainings of one network. None for a table.


def findings(
    predictors: Mapping[str, Sequence[float]],
    is_lower: bool,
    truth: Truth,
    at_chance: bool,
    is_supernet: bool,
) -> Findings:
    """The first predictor is the run's score, which `is_lower` is about, and one is `macs`."""
    score, archs, values = next(iter(predictors)), list(truth.scores), list(truth.scores.values())
    true = np.array(values, float) * (-1 if truth.is_lower else 1)
    rising = {name: np.array(own, float) for name, own in predictors.items()}
    rising[score] *= -1 if is_lower else 1
    figures = agreement.agreement(rising, true, rising["macs"])
    ceiling = agreement.ceiling(true, truth.gaps or ())
    grade, sentence = verdict.verdict(figures, at_chance)
    trained = 0 if truth.gaps is None else len(archs)
    drawn = slice(None, None, len(archs) // MOST_DRAWN + 1)
    return {
        "verdict": grade,
        "summary": sentence,
        "next": verdict.advice(
            grade, figures, ceiling["kendall"] if ceiling else None, is_supernet, trained
        ),
        "networks": len(archs),
        "score": score,
        "truth": truth.name,
        "kendall": {
            name: {kind: estimate._asdict() for kind, estimate in own.items()}
            for name, own in figures.items()
        },
        "ceiling": ceiling,
        "points": {
            "arch": archs[drawn],
            "truth": values[drawn],
            "predictors": {name: list(own[drawn]) for name, own in predictors.items()},
        },
    }


def save(found: Findings, folder: RunDirectory) -> None:
    with replacing(folder.audit) as draft:
        draft.write_text(json.dumps(found, allow_nan=False))
    points, panels = found["points"], []
    for name, values in points["predictors"].items():
        title = "Kendall {value:.2f} ({low:.2f} to {high:.2f})"
        title = title.format(**found["kendall"][name]["overall"])
        label = f"{name} in the search" if name == found["score"] else name
        panels.append(picture.Panel(title, label, found["truth"], values, points["truth"]))
    picture.save(picture.scatter(panels), folder.audit.with_suffix(".png"))
