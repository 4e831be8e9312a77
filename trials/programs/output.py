"""The steps in what a program prints: lines of JSON, or matches of regular expressions."""

import contextlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from raynas.errors import InputError


def checked_patterns(metrics: Any) -> dict[str, str]:
    example = r"""as in metrics={"loss": r"val loss: (\S+)"}"""
    if not isinstance(metrics, Mapping) or not metrics:
        raise InputError(f"metrics: map names to regular expressions, {example}")
    for name, pattern in metrics.items():
        try:
            groups = re.compile(pattern).groups
        except (re.error, TypeError) as error:
            raise InputError(f"metrics: that of {name} is no regular expression: {error}") from None
        if not groups:
            raise InputError(f"metrics: that of {name} needs brackets around the number, {example}")
    return dict(metrics)


def json_steps(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    for line in map(str.strip, lines):
        metrics = None
        if line.startswith("{"):
            with contextlib.suppress(ValueError, RecursionError):
                metrics = json.loads(line)
        if metrics:
            yield metrics


def matched_steps(
    lines: Iterable[str], patterns: Mapping[str, str], judged: Collection[str]
) -> Iterator[dict[str, Any]]:
    """A step ends once every pattern has matched, or when one of the `judged` matches again."""
    step: dict[str, Any] = {}
    for line in lines:
        matches = {name: re.search(pattern, line) for name, pattern in patterns.items()}
        found = {name: _number(name, match[1]) for name, match in matches.items() if match}
        if any(name in step and name in judged for name in found):
            yield step
            step = {}
        step |= found
        if len(step) == len(patterns):
            yield step
            step = {}
    if step:
        yield step


def _number(name: str, text: str | None) -> float:
    try:
        return float((text or "").rstrip(".,;%"))
    except ValueError:
        raise InputError(f"metrics: that of {name} matched {text!r}, which is no number") from None
