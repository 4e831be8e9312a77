"""A command line with `{choice}` in it, as the arguments of a program. No shell reads it."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from raynas.errors import InputError
from raynas.plain import is_metric, plain

# Other braces, such as those of JSON, stay as they are. `${name}` is a shell's or Hydra's.
_FIELD = re.compile(r"(?<![$\{])\{([^\W\d][\w/.\-]*)(?::([^{}\s\"']*))?\}")
_OF_A_SHELL = re.compile(r"[|&;]+|\d?>>?(&\d)?|&>|<")


def words_of(command: str | Sequence[str]) -> list[str]:
    try:
        is_text = isinstance(command, str)
        words = (
            shlex.split(str(command).replace("\\\n", " "))
            if is_text
            else list(map(os.fspath, command))
        )
    except (ValueError, TypeError) as error:
        raise InputError(f"Command: cannot split {command!r} into arguments: {error}") from None
    if not words:
        raise InputError('Command: give a command line, as in "python train.py --lr {lr}"')
    if is_text and (operator := next(filter(_OF_A_SHELL.fullmatch, words), None)):
        raise InputError(
            f"Command: no shell reads the command, so {operator} would be an argument. Put such "
            "steps in a script, and run that"
        )
    return ["env", *words] if re.match(r"\w+=", words[0]) else words


def fields_of(words: Sequence[str]) -> list[str]:
    return [match[1] for word in words for match in _FIELD.finditer(word)]


def filled(words: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """A value that is None or absent leaves its option out, so that the program's default holds."""
    arguments: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        alone = _FIELD.fullmatch(word)
        if any(values.get(name) is None for name in fields_of([word])):
            if before.startswith("-") and "=" not in before and not word.startswith("-"):
                arguments = arguments[:-1] if arguments[-1] == before else arguments
        elif alone and isinstance(items := values[alone[1]], list | tuple):
            arguments += [_spelt(item, alone) for item in items]
        else:
            arguments.append(_FIELD.sub(lambda field: _spelt(values[field[1]], field), word))
    return arguments


def _spelt(value: Any, field: re.Match[str]) -> str:
    if not is_metric(value):
        raise InputError(f"{field[1]} is a {type(value).__name__}, which no command line can hold")
    return format(plain(value), field[2] or "")
