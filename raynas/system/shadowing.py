"""Explains name clashes between a user's file, such as `trials.py`, and an installed package."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

PACKAGES = ("raynas", "searchspaces", "trials")


def hidden_by_package(error: BaseException, folder: Path) -> str | None:
    """Advice, if the error arose because a package was imported in place of a file in `folder`."""
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        name = error.obj.__name__.partition(".")[0]
    elif isinstance(error, ImportError) and error.name:
        name = error.name.partition(".")[0]
    else:
        return None
    found = getattr(sys.modules.get(name), "__file__", None)
    if not found:
        return None
    for own in (folder / f"{name}.py", folder / name):
        has_code = own.is_file() or any(own.glob("*.py"))
        if has_code and not Path(found).resolve().is_relative_to(own.resolve()):
            whose = "raynas's" if name in PACKAGES else "the installed"
            return (
                f"{str(error).partition(' (')[0]}: that is {whose} package, not your "
                f"{own.name}{'/' if own.is_dir() else ''}. Rename yours, as to my_{own.name}"
            )
    return None


@functools.cache
def warn_of_hidden_packages() -> None:
    """Warn if a user's file hides `trials` or `searchspaces`, as in a script or notebook."""
    for name in PACKAGES[1:]:
        if name in sys.modules:
            found = getattr(sys.modules[name], "__file__", None)
        else:
            found = getattr(importlib.util.find_spec(name), "origin", None)
        if found and Path(found).parent != Path(__file__).parents[2] / name:
            own = Path(found).parent if found.endswith("__init__.py") else Path(found)
            print(
                f"warning: {own} hides raynas's package `{name}`. To import from that, rename "
                f"yours, as to my_{own.name}",
                file=sys.stderr,
            )
