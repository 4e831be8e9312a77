"""A run's audit in words, the same on the page and in the terminal."""

import json
from typing import Any

from raynas.storage.directory import RunDirectory

COLUMNS = ("predictor", "Kendall (95%)", "at like cost", "the search's lead")


def recorded(folder: RunDirectory) -> dict[str, Any] | None:
    """The page does without a file that is missing or damaged."""
    try:
        found = json.loads(folder.audit.read_bytes())
        return {key: found[key] for key in ("score", "truth", "points")} | worded(found)
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return None


def worded(found: dict[str, Any]) -> dict[str, Any]:
    rows = []
    for name, own in found["kendall"].items():
        is_ours = name == found["score"]
        kinds = ("overall", "like_cost", "lead")
        cells = ["{value:5.2f} ({low:.2f} to {high:.2f})".format(**own[kind]) for kind in kinds]
        rows.append([f"the search's {name}", *cells[:2], ""] if is_ours else [name, *cells])
    limit = "The ceiling is unknown, as no network has results of two seeds."
    if ceiling := found["ceiling"]:
        limit = (
            "Training noise sets a ceiling of {kendall:.2f}: over {repeats} networks trained "
            "twice, the seed moves a result by {noise:.2g}.".format(**ceiling)
        )
    return {
        "heading": f"{found['networks']:,} networks, against {found['truth']}",
        "columns": COLUMNS,
        "rows": rows,
        "ceiling": limit,
        "verdict": f"Verdict: {found['verdict']}. {found['summary']}",
        "next": list(map(str, found["next"])),
    }
