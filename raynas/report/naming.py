"""A candidate as people read it, and as `raynas export` takes it."""

import shlex
from collections.abc import Callable, Collection
from typing import Any

from raynas.plain import to_text
from raynas.storage.history import TrialState
from raynas.trial_result import TrialResult


def label(result: TrialResult | TrialState, in_arch: Collection[str]) -> str:
    return ", ".join(_parts(result, in_arch, short))


def export_options(result: TrialResult, in_arch: Collection[str]) -> str:
    """Those that name a finalist, whose place among the others may yet change."""
    text = ",".join(_parts(result, in_arch, to_text))
    # Text that starts with a dash would pass for an option.
    words = [f"--arch={text}"] if text.startswith("-") else ["--arch", text]
    return shlex.join(words) if text else ""


def short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else to_text(value)


def _parts(
    result: TrialResult | TrialState, in_arch: Collection[str], spell: Callable[[Any], str]
) -> list[str]:
    arch, choices = getattr(result, "arch", None), result.choices.items()
    others = [f"{key}={spell(x)}" for key, x in choices if not (arch and key in in_arch)]
    return [arch, *others] if arch else others
