"""`@space`, which turns a generator of stages into a function that returns a `Space`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from raynas.errors import InputError, suggestion
from raynas.plain import plain
from raynas.spaces.candidate import Arch
from raynas.spaces.family import OF_DATA, Family
from raynas.spaces.space import Space
from raynas.spaces.stage import Stage


def space(
    generator: Callable[..., Iterator[Stage]] | None = None,
    *,
    examples: Sequence[Arch] = (),
    parse: Callable[..., Mapping[str, Any]] | None = None,
    format: Callable[..., str] | None = None,
) -> Any:
    """Turn a generator of stages into a function that returns a `Space`.

    `examples` shows branches too rare to be found by chance. `parse` and `format` translate
    between a published text form and a dict of choices. After their first parameter they may name
    any of the generator's, to receive its value.
    """
    if generator is None:
        return functools.partial(space, examples=examples, parse=parse, format=format)
    if not inspect.isgeneratorfunction(generator):
        raise InputError(f"@space needs a generator, and {plain(generator)} yields no Stage")
    if (parse is None) != (format is None):
        raise InputError("@space takes `parse` and `format` together")
    signature = inspect.signature(generator)
    signature = signature.replace(parameters=list(signature.parameters.values())[1:])

    @functools.wraps(generator)
    def make(*args: Any, **kwargs: Any) -> Space:
        of_data = {name: kwargs.pop(name) for name in OF_DATA if name in kwargs}
        try:
            arguments = signature.bind_partial(*args).arguments | kwargs
            signature.bind_partial(**kwargs)
        except TypeError as error:
            unknown = kwargs.keys() - signature.parameters.keys()
            hints = "".join(suggestion(name, signature.parameters) for name in unknown)
            raise InputError(f"{generator.__name__}(): {error}.{hints}") from None
        arguments |= {name: value for name, value in of_data.items() if value is not None}
        if "shape" in arguments:
            arguments["shape"] = tuple(arguments["shape"])
        return Space(Family(generator, arguments, parse, format, examples))

    make.__signature__ = signature  # type: ignore[attr-defined]
    return make
