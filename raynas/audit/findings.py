"""`audit.json`: an audit's figures and words, for the terminal, the page and a picture."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raynas.audit import agreement, verdict
from raynas.report import scatter
from raynas.storage.directory import RunDirectory
from raynas.system.files import replacing

MOST_DRAWN = 2000

Findings = dict[str, Any]


def findings(
    archs: Sequence[str],
    predictors: Mapping[str, Sequence[float]],
    truth: tuple[str, Sequence[float]],
    lower: Sequence[bool],
    gaps: Sequence[float] | None,
    at_chance: bool,
    is_supernet: bool,
) -> Findings:
    """The first predictor is the run's score, and one is `macs`.

    `lower` says for that score and for the truth whether less is better. `gaps` are between two
    trainings of a network, and None if the truth is a table's.
    """
    score, true = next(iter(predictors)), np.array(truth[1], float) * (-1 if lower[1] else 1)
    rising = {name: np.array(values, float) for name, values in predictors.items()}
    rising[score] *= -1 if lower[0] else 1
    figures = agreement.agreement(rising, true, rising["macs"])
    ceiling = agreement.ceiling(true, gaps or ())
    grade, sentence = verdict.verdict(figures, at_chance)
    trained = 0 if gaps is None else len(archs)
    drawn = slice(None, None, len(archs) // MOST_DRAWN + 1)
    return {
        "verdict": grade,
        "summary": sentence,
        "next": verdict.advice(
            grade, figures, ceiling["kendall"] if ceiling else None, is_supernet, trained
        ),
        "networks": len(archs),
        "score": score,
        "truth": truth[0],
        "kendall": {
            name: {kind: estimate._asdict() for kind, estimate in own.items()}
            for name, own in figures.items()
        },
        "ceiling": ceiling,
        "points": {
            "arch": list(archs[drawn]),
            "truth": list(truth[1][drawn]),
            "predictors": {name: list(values[drawn]) for name, values in predictors.items()},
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
        panels.append(scatter.Panel(title, label, found["truth"], values, points["truth"]))
    scatter.save(panels, folder.audit.with_suffix(".png"))
