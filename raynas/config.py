"""A config file: ordinary Python that leaves a `Search` in the variable `search`."""

from __future__ import annotations

import ast
import contextlib
import contextvars
import importlib.util
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from raynas.errors import InputError, suggestion
from raynas.system.shadowing import hidden_by_package

MODULE = "__raynas_config__"

_UNKNOWN_ARGUMENT = re.compile(r"(\w+)[\w.]*\(\) got an unexpected keyword argument '(\w+)'")
_UNKNOWN_IMPORT = re.compile(r"cannot import name '(\w+)' from '(raynas|trials|searchspaces)'")

loading = contextvars.ContextVar("loading", default=False)


@dataclass(frozen=True)
class Config:
    """A Python file of the user's, with its text as it was when it was read."""

    path: Path
    source: bytes
    cwd: Path  # Relative paths in the config start here.

    @classmethod
    def read(cls, path: Path | str) -> Config:
        file = Path(path).expanduser()
        if file.is_dir():
            raise InputError(f"{path} is a directory; give a config, which is a Python file")
        if not file.exists():
            siblings = [str(other) for other in file.parent.glob("*.py")]
            raise InputError(f"{path} does not exist.{suggestion(str(path), siblings)}")
        if file.suffix.lower() in (".yaml", ".yml", ".json", ".toml", ".ipynb"):
            raise InputError(f"{path} is not Python; a config is a .py file that sets `search`")
        source = file.read_bytes()
        try:
            importlib.util.decode_source(source)
        except (SyntaxError, UnicodeDecodeError):
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8") from None
        return cls(file.resolve(), source, Path.cwd())

    def run(self, name: str) -> dict[str, Any]:
        """Run the file as the module of that name, as `python FILE` would, and give its globals."""
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(self.path)
        if str(self.path.parent) not in sys.path:
            sys.path.append(str(self.path.parent))  # Last, or a trials.py there would hide ours.
        importlib.invalidate_caches()
        with self.running():
            code = compile(self.source, self.path, "exec", dont_inherit=True)
            # Tracebacks must see this text, whatever the file holds by now.
            lines = importlib.util.decode_source(self.source).splitlines(keepends=True)
            linecache.cache[str(self.path)] = (len(self.source), None, lines, str(self.path))
            exec(code, vars(module))
        return vars(module)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Its code sees none of our arguments, prints no result, and fails with its line."""
        argv, sys.argv = sys.argv, [str(self.path)]
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except (Exception, SystemExit) as error:
            message = self.explain(error) or f"{self.path.name}: {_reworded(error)[0]}"
            raise InputError(message) from error
        finally:
            sys.argv = argv

    def explain(self, error: BaseException) -> str | None:
        """The error in one message that starts with its line, if it comes from the user's code."""
        from raynas.tracking.user_code import is_users_file

        if isinstance(error, SyntaxError):
            where = f"{Path(error.filename or self.path).name}, line {error.lineno or 1}"
            return f"{where}: SyntaxError: {error.msg}\n    {(error.text or '').strip()}".rstrip()
        text, argument = _reworded(error)
        text = hidden_by_package(error, self.path.parent) or text
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if f.filename[0] != "<" and is_users_file(f.filename)]
        if theirs and Path(theirs[-1].filename) != self.path:
            return f"{Path(theirs[-1].filename).name}, line {theirs[-1].lineno}: {text}"
        line = self._line(argument, theirs[-1].lineno if theirs else None)
        return f"{self.path.name}, line {line}: {text}" if line else None

    def _line(self, argument: str | None, call: int | None) -> int | None:
        """Where that keyword is passed, in the call at the given line or else in any."""
        for node in ast.walk(ast.parse(self.source)):
            if isinstance(node, ast.Call) and call in (None, node.lineno):
                for keyword in node.keywords:
                    if argument and keyword.arg == argument:
                        return keyword.lineno
        return call


def _reworded(error: BaseException) -> tuple[str, str | None]:
    """The error's text, with a hint for a misspelt name, and the argument that it is about."""
    if isinstance(error, InputError):
        return str(error), error.argument
    text = f"{type(error).__name__}: {error}"
    if match := _UNKNOWN_ARGUMENT.search(text):
        function, argument = match.groups()
        if callable(called := getattr(sys.modules.get(MODULE), function, None)):
            hint = suggestion(argument, inspect.signature(called).parameters)
            text = f"{function} has no argument {argument!r}.{hint}"
        return text, argument
    if match := _UNKNOWN_IMPORT.search(text):
        name, package = match.groups()
        hint = suggestion(name, vars(sys.modules[package]).get("__all__", ()))
        text = f"{package} has no {name!r}; `raynas list` shows what there is.{hint}"
    elif isinstance(error, ModuleNotFoundError):
        text += ". Install its package, or put its file beside the config"
    return text, None
