"""`raynas list`"""

import argparse
import inspect

import raynas
import searchspaces
import trials
from raynas.strategies.strategy import Strategy


def main(arguments: argparse.Namespace) -> None:
    ours, spaces, others = (
        [getattr(package, name) for name in package.__all__]
        for package in (raynas, searchspaces, trials)
    )
    groups = {
        "Spaces (from searchspaces)": spaces,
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
            print(f"  {item.__name__:<15}{(inspect.getdoc(item) or '').splitlines()[0]}")
        print()
