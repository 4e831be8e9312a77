"""The user's files beside a config, whatever their names and encodings."""

import subprocess
import sys
from pathlib import Path

import pytest

from raynas.tracking.fingerprint import digest

CONFIG = """
from raynas import Grid, Search
from ray import tune
from trials import Lookup

search = Search({"x": tune.choice([1, 2])}, Lookup("table.csv"), strategy=Grid(), minimize="loss")
"""


@pytest.fixture(params=["trials.py", "trials/__init__.py", "trials/mine.py"])
def own(request, write):
    write("x,loss\n1,0.5\n2,0.25\n", "table.csv")
    return Path(write("def objective(config):\n    return {}\n", request.param))


@pytest.mark.slow
def test_the_users_trials_do_not_hide_ours(own, cli, write):
    done = cli("search", write(CONFIG), "--inline")
    assert (done.status, done.out.splitlines()[2].split()[1:]) == (0, ["0.2500", "2"])


@pytest.mark.parametrize(
    "line",
    ["from trials import objective", "import trials.mine", "import trials; trials.objective"],
)
def test_importing_the_users_trials_names_the_clash(own, cli, write, line):
    done = cli("search", write(line), "--inline")
    assert done.status == 2
    assert f"raynas's package, not your {own.parts[0]}" in done.err
    assert f"Rename yours, as to my_{own.parts[0]}" in done.err


def test_so_does_a_module_named_like_any_installed_one(cli, write):
    write("def load(): pass", "yaml.py")
    assert "installed package, not your yaml.py" in cli("check", write("from yaml import mine")).err
    assert "Rename" not in cli("check", write("from json import mine")).err


@pytest.mark.slow
def test_python_itself_beside_the_users_trials(write):
    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)

    write("", "trials.py")
    script = python(write("from raynas import Search\nfrom trials import Lookup"))
    assert "trials.py hides raynas's package `trials`. To import from that, rename" in script.stderr
    listed = python("-m", "raynas", "list")
    assert (listed.returncode, listed.stderr, "Subnet" in listed.stdout) == (0, "", True)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_config_in_another_encoding(cli, encoding):
    Path("config.py").write_text("\n\n# Größe" + CONFIG, encoding)
    assert cli("check", "config.py").err.endswith("is not UTF-8 text. Save it as UTF-8\n")


def test_a_lambda_counts_by_what_it_does_and_is_the_same_in_every_process(write):
    pair = [lambda x: x + 1, lambda x: lambda: x]
    assert digest(pair[0]) == digest(lambda x: (x) + (1)) != digest(pair[1])  # fmt: skip
    write(
        "from raynas.tracking.fingerprint import digest\nprint(digest(lambda x: lambda: x))", "a.py"
    )
    assert subprocess.check_output([sys.executable, "a.py"], text=True).strip() == digest(pair[1])
