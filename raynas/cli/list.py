"""`raynas list`"""

import argparse
import inspect
import textwrap

import raynas
import trials
from raynas.cli.named import SPACES
from raynas.strategies.strategy import Strategy
from searchspaces import shrink
from searchspaces.named import SHAPES


def main(arguments: argparse.Namespace) -> None:
    ours, others = (
        [getattr(package, name) for name in package.__all__] for package in (raynas, trials)
    )
    groups = {
        "Spaces (from searchspaces)": [*SPACES.values(), shrink],
        "Data sets (from trials)": [item for item in others if inspect.isfunction(item)],
        "Trials and their parts (from trials)": [item for item in others if inspect.isclass(item)],
        "Strategies (from raynas)": [
            item
            for item in ours
            if inspect.isclass(item) and issubclass(item, Strategy) and item is not Strategy
        ],
        "Schedulers (from raynas)": [raynas.ASHA, raynas.PBT],
    }
    for title, items in groups.items():
        print(title)
        for item in items:
            print(f"  {item.__name__:<20}{(inspect.getdoc(item) or '').splitlines()[0]}")
        print()
    print("Networks (searchspaces.network, raynas stats, raynas export)")
    names = f"{', '.join(SHAPES)}, and torchvision's classifiers, such as mobilenet_v2"
    print(textwrap.indent(textwrap.fill(names, 96, break_on_hyphens=False), "  "))
