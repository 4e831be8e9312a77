import json
import subprocess
import sys
from pathlib import Path

import pytest

from raynas import InputError, Results
from raynas.cli.flags import limit

GOOD = """
from ray import tune
from raynas import Grid, Search

def trial(config):
    print("a word from the trial")
    return {"mse": (config["x"] - 2) ** 2}

search = Search(
    space={"x": tune.randint(0, 5), "tag": tune.choice(["[bold]a[/]"])},
    trial=trial,
    strategy=Grid(),
    minimize="mse",
)
"""
NETWORKS = """
from raynas import Search
from searchspaces import macro
from trials import Subnet, Supernet, digits

search = Search(
    space=macro(width=2),
    trial=Subnet(digits(), weights=Supernet(epochs=1)),
    maximize="accuracy",
    samples=2,
)
"""


def test_search_prints_the_front_alone_and_show_repeats_it(cli, write):
    searched = cli("search", write(GOOD), "--inline")
    assert searched.status == 0
    assert searched.out.splitlines()[2].split() == ["3", "0", "2", "[bold]a[/]"]
    assert "a word" in searched.err
    assert cli("show", "runs/config").out == searched.out
    assert json.loads(cli("show", "runs/config", "--json").out) == Results.load("runs/config").front
    files = {path.name for path in Path("runs/config").glob("[!.]*")}
    page = {"report.html", "page.json", "activity.json"}
    record = {"run.json", "config.py", "journal.jsonl", "inputs"}
    assert files == {*record, "results.csv", "front.csv", *page}


@pytest.mark.slow
def test_help_and_show_load_neither_torch_nor_ray_nor_the_config(cli, write):
    cli("search", write(GOOD), "--inline")
    write("raise SystemExit('the config ran')", "runs/config/config.py")
    for arguments in (["--help"], ["show", "runs/config"]):
        command = [sys.executable, "-X", "importtime", "-m", "raynas", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
        assert "argparse" in imported
        assert not imported & {"torch", "ray"}


@pytest.mark.parametrize("command", [["search", "--inline"], ["check"]], ids=["search", "check"])
@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (GOOD, "def trial(config):", "def trial(config)", "config.py, line 4: SyntaxError"),
        (GOOD, "search =", "serach =", "no variable `search`. Rename `serach`"),
        (GOOD, "minimize", "minimise", "line 12: Search has no argument 'minimise'. Did you mean"),
        (GOOD, "Grid()", "Gird()", "line 11: NameError"),
        (GOOD, "Grid,", "Gird,", "line 2: raynas has no 'Gird'"),
        (GOOD, "strategy=Grid()", "samples=-1", "line 11: samples: -1 is not"),
        (GOOD, "space={", "space={} and {", "line 9: the space is empty"),
        (GOOD, "strategy=Grid()", "costs={'c': lambda c: c['y']}", "line 11: KeyError: 'y'"),
        (GOOD, '"mse",\n)', '"mse",\n)\nsearch.run()', "line 14: raynas runs a config's search"),
        (NETWORKS, '"accuracy"', '"acuracy"', "line 8: maximize: there is no metric 'acuracy'"),
        (NETWORKS, "epochs", "epoch", "line 7: Supernet has no argument 'epoch'"),
        (NETWORKS, "digits()", "digits", "line 7: Subnet needs a Data"),
        (NETWORKS, "samples=2", "at_most={'macs': 1}", "line 9: no candidate has macs at most 1"),
    ],
    ids=lambda value: "" if value in (GOOD, NETWORKS) else value[:20],
)
@pytest.mark.slow
def test_a_bad_config_gets_a_short_message_with_its_line(
    cli, write, command, text, old, new, message
):
    done = cli(*command, write(text.replace(old, new)))
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert len(done.err.splitlines()) <= 2


def test_a_config_saved_on_windows(cli):
    Path("config.py").write_bytes(("\ufeff# é" + GOOD).replace("\n", "\r\n").encode())
    assert cli("search", "config.py", "--inline").status == 0


def test_missing_files_are_named(cli, write):
    write(GOOD)
    assert "Did you mean 'config.py'" in cli("search", "confg.py").err
    assert "is not a run directory" in cli("show", ".").err
    assert "is a file" in cli("search", "config.py", "--out", "config.py").err


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("at_most={'mse': -1}", "The nearest, x=2"),
        ("require={'mse': -1}", "the best has mse 0 where at most -1 is asked"),
    ],
)
@pytest.mark.slow
def test_a_missed_goal_exits_with_1(cli, write, addition, message):
    done = cli("search", write(GOOD.replace("strategy=Grid()", addition)), "--inline")
    assert done.status == 1
    assert message in done.err


def test_check_describes_tries_and_estimates_without_writing(cli, write):
    done = cli("check", write(NETWORKS))
    assert done.status == 0
    for part in ("6,561 candidates", "layer7: skip, k3e3, k5e6", "accuracy 0.", "to train"):
        assert part in done.out
    assert "warning" not in done.out
    assert not Path("runs").exists()


def test_check_reports_faults(cli, write):
    idle = """
        from torch import nn
        from raynas import Search, Stage, space

        @space
        def net(choose):
            choose("kernel", [3, 5])
            yield Stage("fc", nn.Linear, 2, choose("width", [1, 2]))

        search = Search(net(), lambda config: {"loss": 1}, minimize="loss")
    """
    assert "warning: kernel has no effect" in cli("check", write(idle)).out
    typo = cli("check", write(GOOD.replace('minimize="mse"', 'minimize="msee"')))
    assert (typo.status, "Did you mean 'mse'" in typo.err) == (1, True)
    absent = cli("check", write(GOOD.replace("strategy=Grid()", "gpus=99")))
    assert (absent.status, "line 11: gpus=99 is more than there is" in absent.err) == (2, True)


@pytest.mark.slow
def test_train_makes_the_super_net_that_search_uses(cli, write):
    assert cli("train", write(NETWORKS)).out == "runs/config/supernet.safetensors\n"
    assert "Using the super-net" in cli("search", "config.py", "--inline").err
    longer = cli("train", write(NETWORKS.replace("epochs=1", "epochs=2")))
    assert (longer.status, "(epochs)" in longer.err) == (2, True)
    assert "no super-net to train" in cli("train", write(GOOD, "plain.py")).err


def test_list(cli):
    names = {line.split()[0] for line in cli("list").out.splitlines() if line.startswith(" ")}
    assert names >= {"macro", "digits", "fashion_mnist", "Subnet", "Random", "Grid", "NSGA2"}
    assert names >= {"Train", "ASHA", "PBT", "cifar10", "image_folder"}


def test_limits_as_people_type_them():
    for text in ("macs=2500000", "macs = 2.5e6", "macs=2.5M", "macs=2,500,000", "macs=2_500k"):
        assert limit(text) == ("macs", 2.5e6)
    for text in ("macs", "macs=2,5", "macs=0,500", "=3", "macs=nan"):
        with pytest.raises(InputError, match="not of the form"):
            limit(text)


@pytest.mark.parametrize(
    ("layer", "words"),
    [("nn.ReLU", "It ran stage by stage"), ("Noisy", "stage odd, it draws random numbers")],
)
def test_check_says_which_way_a_space_is_scored(cli, write, layer, words):
    config = f"""
        import torch
        from torch import nn
        from raynas import Search, Stage, space
        from trials import Subnet, Supernet, digits

        class Noisy(nn.Module):
            def forward(self, x):
                return x + torch.rand_like(x)

        @space
        def mlp(choose, shape, classes):
            yield Stage("flat", nn.Flatten)
            yield Stage("hidden", nn.Linear, 64, width := choose("width", [8, 16]))
            yield Stage("odd", {layer})
            yield Stage("head", nn.Linear, width, classes)

        search = Search(mlp(), Subnet(digits(), weights=Supernet(1)), maximize="accuracy")
    """
    assert words in cli("check", write(config)).out
