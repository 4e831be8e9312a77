"""Whether another node has this raynas. Ray itself refuses a node with another Ray or Python."""

import functools
from collections.abc import Callable

Found = tuple[str, str] | None  # The version, and a digest of the source.


def reader() -> Callable[[], Found]:
    """A nested function is pickled by value, so it runs where raynas is missing or different."""

    def read() -> "tuple[str, str] | None":
        import hashlib
        import importlib.metadata
        import importlib.util
        from pathlib import Path

        spec = importlib.util.find_spec("raynas")
        if spec is None or spec.origin is None:
            return None
        root, source = Path(spec.origin).parent.parent, hashlib.sha256()
        for package in ("raynas", "searchspaces", "trials"):
            for file in sorted((root / package).rglob("*.py")):
                source.update(file.read_bytes().replace(b"\r", b""))
        installed = importlib.metadata.distributions(name="raynas")
        return next((found.version for found in installed), "?"), source.hexdigest()

    return read


@functools.cache
def _ours() -> Found:
    return reader()()


def difference(theirs: Found) -> str | None:
    ours = _ours()
    if theirs is None or ours is None:
        return None if theirs == ours else "no raynas"
    if theirs[0] != ours[0]:
        return f"raynas {theirs[0]}, and this one has {ours[0]}"
    return None if theirs == ours else f"another copy of raynas {ours[0]}, whose source differs"
