"""What a release promises, and which part may import which."""

import argparse
import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import raynas
from raynas.cli.arguments import parser
from raynas.problem import Problem
from raynas.statistics.records import Statistics

ROOT = Path(raynas.__file__).parent.parent
PACKAGES = ["raynas", "searchspaces", "trials"]
# The members that the manual names. Users make neither a Results nor a Space themselves.
MEMBERS = {
    raynas.Search: "run",
    raynas.Results: "load path rows front best final pick model checkpoint folder schedule",
    raynas.Space: "params build parse format cost only weights largest __or__",
    raynas.Strategy: "start ask tell",
    Problem: "draw near admits costs point at",
    Statistics: "as_dict write_graph",
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return re.sub(r"^\(self(, )?", "(", text)


def calls():
    for name in PACKAGES:
        package = importlib.import_module(name)
        for export in package.__all__:
            item = getattr(package, export)
            is_made_for_users = item in (raynas.Results, raynas.Space, raynas.SearchError)
            yield f"{name}.{export}{'' if is_made_for_users else signature(item)}"
    for owner, names in MEMBERS.items():
        for name in names.split():
            member = getattr(owner, name)
            yield f"{owner.__name__}.{name}{signature(member) if callable(member) else ''}"


def flags(command):
    words, below = [command.prog], []
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            below += action.choices.values()
        elif not isinstance(action, argparse._HelpAction):
            word = "|".join(action.option_strings) or action.metavar
            word += "=" * bool(action.option_strings and action.nargs != 0)
            word += str(action.default or "") + "..." * isinstance(action, argparse._AppendAction)
            words.append(word if action.required else f"[{word}]")
    yield " ".join(words)
    for other in below:
        yield from flags(other)


def test_signatures_and_flags_are_as_recorded():
    """Programs are written against that file. It may gain names and optional arguments only."""
    recorded = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert [*calls(), *flags(parser())] == recorded


@pytest.mark.parametrize("name", PACKAGES)
def test_every_export_loads_and_is_in_the_docs(name):
    package = importlib.import_module(name)
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for export in package.__all__:
        assert getattr(package, export).__name__ == export
        assert re.search(rf"`@?{export}\b", docs), export


@pytest.fixture(scope="module")
def imports():
    """Each folder with each name that it imports, inside functions too."""
    found = set()
    for file in (file for name in PACKAGES for file in (ROOT / name).rglob("*.py")):
        folder = "/".join(file.relative_to(ROOT).parent.parts[:2])
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found |= {(folder, f"{parent}{alias.name}.") for alias in node.names}
    return found


@pytest.mark.parametrize(
    ("imported", "allowed"),
    [
        (r"trials\.", "trials.*|raynas/cli"),
        (r"searchspaces\.", "searchspaces.*|raynas/cli"),
        (r"raynas\.cli\.", "raynas|raynas/cli"),  # `__main__`, and `stats` in `__init__`.
        (r"raynas\.runtime\.", "raynas|raynas/(cli|runtime)"),
        (r"ray\.", "raynas.*"),
        # Tune's domains, schedulers and reports need no running Ray.
        (r"ray\.(?!tune\.|train\._internal\.session\.)", "raynas/runtime"),
    ],
)
def test_import_rules(imports, imported, allowed):
    folders = {folder for folder, name in imports if re.match(imported, name)}
    assert folders
    assert {folder for folder in folders if not re.fullmatch(allowed, folder)} == set()
