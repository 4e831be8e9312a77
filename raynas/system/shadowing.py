"""Where a file of the user's and an installed package have one name, as `trials.py` may."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

PACKAGES = ("raynas", "searchspaces", "trials")


def hidden_by_package(error: BaseException, folder: Path) -> str | None:
    """What to do, if the error comes of a package being found in place of a file in that folder."""
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        name = error.obj.__name__.partition(".")[0]
    elif isinstance(error, ImportError) and error.name:
        name = error.name.partition(".")[0]
    else:
        return None
    found = getattr(sys.modules.get(name), "__file__", None)
    for own in (folder / f"{name}.py", folder / name) if found else ():
        has_code = own.is_file() or any(own.glob("*.py"))
        if has_code and not Path(str(found)).resolve().is_relative_to(own.resolve()):
            whose = "raynas's" if name in PACKAGES else "the installed"
            return (
                f"{str(error).partition(' (')[0]}: that is {whose} package, not your "
                f"{own.name}{'/' * own.is_dir()}. Rename yours, as to my_{own.name}"
            )
    return None


@functools.cache
def warn_of_hidden_packages() -> None:
    """In a script or notebook it is the other way round, and Python's own error would baffle."""
    for name in PACKAGES[1:]:
        spec = None if name in sys.modules else importlib.util.find_spec(name)
        found = getattr(sys.modules.get(name), "__file__", None) or (spec and spec.origin)
        if found and Path(found).parent != Path(__file__).parents[2] / name:
            own = Path(found).parent if found.endswith("__init__.py") else Path(found)
            print(
                f"warning: {own} hides raynas's package `{name}`. To import from that, rename "
                f"yours, as to my_{own.name}",
                file=sys.stderr,
            )
