"""What a release promises, and which part may import which."""

import argparse
import ast
import importlib
import inspect
import re
from pathlib import Path

import grimp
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
    raynas.Results: "load path rows front best final pick model own_model checkpoint folder "
    "schedule config best_config frame",
    raynas.Space: "params build parse format cost only weights largest own_model __or__",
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
    """Each file with each name that it imports, inside functions too."""
    found = set()
    for file in (file for name in PACKAGES for file in (ROOT / name).rglob("*.py")):
        path = file.relative_to(ROOT).with_suffix("").as_posix()
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found |= {(path, f"{parent}{alias.name}.") for alias in node.names}
    return found


@pytest.mark.parametrize(
    ("imported", "allowed"),
    [
        (r"ray\.", "raynas.*"),
        # Tune's domains, schedulers and reports need no running Ray. The rest is for executors.
        (r"ray\.(?!tune\.)", r"raynas/(executors/ray|system/(ray|tune)_internals).*"),
        (
            r"ray\.tune\.",
            r"raynas/(executors/ray|schedulers|trainables|spaces|engine/spec|system/ray_).*",
        ),
        (r"raynas\.executors\.ray\.", r"raynas/(executors/ray/.*|runner|cli/.*)"),
        (r"raynas\.system\.ray_internals\.", r"raynas/executors/ray/.*"),
        (r"raynas\.system\.tune_internals\.", r"raynas/(schedulers|trainables)/.*"),
    ],
)
def test_import_rules(imports, imported, allowed):
    """import-linter holds the layers (`pyproject.toml`). These are the rules about Ray."""
    paths = {path for path, name in imports if re.match(imported, name)}
    assert paths
    assert {path for path in paths if not re.fullmatch(allowed, path)} == set()


def test_no_source_file_imports_unittest(imports):
    assert {path for path, name in imports if name.startswith("unittest.")} == set()


def test_no_import_cycle_has_more_than_three_files():
    """Imports inside functions and under `TYPE_CHECKING` count."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    for module in graph.modules:
        cycle = graph.find_upstream_modules(module) & graph.find_downstream_modules(module)
        assert len(cycle | {module}) <= 3, sorted(cycle | {module})


@pytest.mark.parametrize(("package", "most"), [("raynas", 16), ("trials", 8)])
def test_few_files_are_loose(package, most):
    assert len(list((ROOT / package).glob("*.py"))) <= most
