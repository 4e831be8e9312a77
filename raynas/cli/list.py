"""`raynas list`"""

import argparse
import inspect
import textwrap

import raynas
import trials
from raynas.statistics.named_networks import SPACES
from raynas.strategies.strategy import Strategy
from searchspaces import shrink
from searchspaces.named import SHAPES


def main(arguments: argparse.Namespace) -> None:
    ours, others = (
        [getattr(package, name) for name in package.__all__] for package in (raynas, trials)
    )
    classes = [item for item in (*ours, *others) if inspect.isclass(item) and item is not Strategy]
    strategies = [item for item in classes if issubclass(item, Strategy)]
    functions = [item for item in others if inspect.isfunction(item)]
    groups = {
        "Spaces (from searchspaces)": [*SPACES.values(), shrink],
        "Data sets (from trials)": [x for x in functions if x is not trials.fine_tuned],
        "Models (from trials)": [trials.fine_tuned],
        "Trials and their parts (from trials)": [
            c for c in classes if c in others and c not in strategies
        ],
        "Strategies (from raynas)": [item for item in strategies if item in ours],
        "Strategies that train (from trials)": [item for item in strategies if item in others],
        "Schedulers (from raynas)": [raynas.Forecast, raynas.ASHA, raynas.PBT],
    }
    for title, items in groups.items():
        print(title)
        for item in items:
            print(f"  {item.__name__:<20}{(inspect.getdoc(item) or '').splitlines()[0]}")
        print()
    print("Networks (searchspaces.network, raynas stats, raynas export)")
    names = f"{', '.join(SHAPES)}, and torchvision's classifiers, such as mobilenet_v2"
    print(textwrap.indent(textwrap.fill(names, 96, break_on_hyphens=False), "  "))
