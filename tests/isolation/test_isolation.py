"""What one trial does to files, its config or its process reaches no other."""

import argparse
import contextlib
import functools
import logging
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from ray import tune
from sklearn.linear_model import SGDRegressor
from torch import nn

from raynas import PBT, Grid, Search
from raynas.isolation import buffers, directory, watcher
from raynas.isolation.mirror import Budget
from raynas.tracking.collectors import is_collector
from raynas.tracking.reads import project_path
from raynas.trainables.isolated import Isolation
from trials import Train

SPACE = {"x": tune.choice([1, 2, 3])}


def run(trial, space=SPACE, out="run", **more):
    arguments = {"strategy": Grid(), "maximize": "score"} | more
    return Search(space, trial, **arguments).run(out, inline=True)


def column(name, trial, space=SPACE, **more):
    rows = run(trial, space, **more).rows
    assert [row.get("error") for row in rows] == [None] * len(rows)
    return [row[name] for row in rows]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture(autouse=True)
def temp(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temp")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.glob("raynas-mirror-*"))


@pytest.fixture(params=["copies", "links", "no inotify"])
def mirror(request, monkeypatch):
    if request.param == "links":  # As in a project whose files are too large to copy.
        monkeypatch.setattr(directory, "AT_THE_START", Budget(0, 0))
    if request.param == "no inotify":
        monkeypatch.setattr(watcher.Watcher, "add", lambda self, *_: self.close())


def append(path, text="+"):
    with open(path, "a") as file:
        file.write(text)


def insert():
    with contextlib.closing(sqlite3.connect("kept/log.db")) as database, database:
        database.execute("insert into log values (1)")


WRITES = {
    "write": lambda: Path("kept/best.txt").write_text("new"),
    "append": lambda: append("kept/best.txt"),
    "add": lambda: Path("kept/deep/new.txt").touch(),
    "delete": lambda: os.remove("kept/deep/old.txt"),
    "truncate": lambda: os.truncate("kept/best.txt", 1),
    "rename": lambda: (os.rename("kept", "moved"), append("moved/deep/old.txt")),
    "replace": lambda: (Path("draft").touch(), os.replace("draft", "kept/best.txt")),
    "rmtree": lambda: (shutil.rmtree("kept"), os.makedirs("kept/deep"), append("kept/deep/a")),
    "chdir": lambda: (os.chdir("kept/deep"), append("old.txt"), os.chdir("../..")),
    "torch.save": lambda: torch.save(1, "kept/best.txt"),
    "sqlite": insert,
    "subprocess": lambda: subprocess.run("echo >>kept/best.txt; rm -r kept/deep", shell=True),
    "link": lambda: (
        shutil.rmtree("kept"),
        os.symlink(project_path(os.getcwd()) + "/more", "kept"),
    ),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.slow
def test_a_change_to_existing_files_reaches_neither_other_trials_nor_the_project(name, mirror):
    for folder in ("kept", "more"):
        os.makedirs(f"{folder}/deep")
        Path(folder, "best.txt").write_text(f"by hand in {folder}")
        Path(folder, "deep/old.txt").write_text("old")
    with contextlib.closing(sqlite3.connect("kept/log.db")) as database:
        database.execute("create table log (x)")
    before, more = contents("kept"), contents("more")

    def trial(config):
        if config["x"] == 1:  # No walk comes before its change.
            WRITES[name]()
            return {"score": contents("kept") != before}
        found = contents("kept")
        WRITES[name]()
        return {"score": found == before != contents("kept")}

    assert column("score", trial) == [True] * 3
    assert (contents("kept"), contents("more")) == (before, more)
    assert sorted(os.listdir()) == ["kept", "more", "run"]


@pytest.mark.slow
def test_what_a_trial_writes_is_in_its_folder_and_one_that_only_reads_has_none(mirror):
    Path("best.txt").write_text("old")
    Path("../logs").mkdir()

    def trial(config):
        if config["x"] > 1:
            append("best.txt", str(config["x"]))
            append("../logs/log", "line")
        yield {"score": len(Path("best.txt").read_text()), "path": os.path.abspath("best.txt")}

    paths = column("path", trial)
    assert [Path(path).read_text() for path in paths] == ["old", "old2", "old3"]
    assert contents("run/trials") == {
        "2/best.txt": b"old2",
        "3/best.txt": b"old3",
        "2/_parent/logs/log": b"line",
        "3/_parent/logs/log": b"line",
    }
    assert sorted(os.listdir("run/trials")) == ["2", "3"]
    assert not os.listdir("../logs")


@pytest.mark.slow
def test_the_projects_files_modules_and_scripts_open(write, mirror, monkeypatch):
    write("4", "../data/x.csv")
    write("VALUES = [5]", "late.py")
    write("import late; print(late.VALUES[0] + 1)", "train.py")
    os.makedirs("images/cats")
    for number in range(7):
        Path(f"images/cats/{number}.png").touch()
    monkeypatch.setattr(sys, "path", ["", *sys.path])

    def trial(config):
        import late

        late.VALUES.append(0)
        walked = sum(len(files) for _, _, files in os.walk("images"))
        printed = subprocess.check_output([sys.executable, "train.py"])
        found = int(Path("../data/x.csv").read_text()), sum(late.VALUES), int(printed), walked
        return {"score": 1, "found": [*found, len(late.VALUES)]}

    assert column("found", trial) == [[4, 5, 6, 7, 2]] * 3
    assert not Path("run/trials").exists()
    write("9", "../data/x.csv")
    assert column("found", trial, out="again")[0][0] == 9


def test_a_large_folder_is_not_copied_and_a_file_corrected_meanwhile_is_seen():
    os.mkdir("images")
    for number in range(1500):
        Path(f"images/{number}").touch()
    table = Path("table.csv").absolute()
    table.write_text("0")

    def trial(config):
        score = int(Path("table.csv").read_text())
        table.write_text(str(10 ** config["x"]))
        return {"score": score * os.path.islink("images")}

    assert column("score", trial) == [0, 10, 100]


def test_each_trial_has_its_own_log_file():
    def trial(config):
        logger = logging.getLogger("training")
        logger.addHandler(logging.FileHandler("train.log"))
        logger.warning("x is %d", config["x"])
        yield {"score": 1}

    run(trial)
    assert contents("run/trials") == {f"{x}/train.log": b"x is %d\n" % x for x in (1, 2, 3)}


class Logging:
    def __init__(self, config):
        self.count = 0

    def step(self):
        self.count += 1
        append("log", str(self.count))
        return {"score": 1, "log": Path("log").read_text(), "done": self.count == 4}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_paused_trial_finds_its_files_again():
    scheduler = PBT(steps=4, population=2, every=1, mutate=["lr"])
    space = {"lr": tune.uniform(0, 1)}
    assert column("log", Logging, space, scheduler=scheduler, strategy=None) == ["1234"] * 2


@pytest.mark.slow
def test_a_killed_search_leaves_its_trials_files_and_the_next_removes_its_mirror(write, temp):
    script = """
        import os, signal, sys
        from pathlib import Path
        from ray import tune
        from raynas import Search
        class Trial(tune.Trainable):
            def step(self):
                if self.iteration == 2 and "KILL" in os.environ:
                    os.kill(os.getpid(), signal.SIGKILL)
                with open("log", "a") as log:
                    log.write(str(self.iteration))
                return {"score": 1, "done": self.iteration == 3}
            def save_checkpoint(self, folder): return {}
            def load_checkpoint(self, state): pass
        Search({"x": tune.choice([1])}, Trial, maximize="score").run("run", inline=True)
    """
    command, environment = [sys.executable, write(script)], os.environ | {"TMPDIR": str(temp)}
    assert subprocess.run(command, env=environment | {"KILL": "1"}).returncode == -signal.SIGKILL
    assert len(list(temp.glob("raynas-mirror-*"))) == 1
    subprocess.run(command, env=environment, check=True)
    assert Path("run/trials/1/log").read_text() == "0123"


def test_finalists_have_fresh_seeds_and_folders_of_their_own():
    def trial(config):
        Path("noise").write_text(str(noise := random.random()))
        yield {"score": noise}

    results = run(trial, finish=trial)
    scores = {row["score"] for row in [*results.rows, *results.final]}
    assert len(scores) == 6
    assert set(map(float, contents("run/trials").values())) == scores


def test_check_leaves_no_file(cli, write):
    config = """
        from ray import tune
        from raynas import Search
        def trial(config):
            open("best.txt", "w").close()
            return {"score": 1}
        search = Search({"x": tune.uniform(0, 1)}, trial, maximize="score")
    """
    assert cli("check", write(config)).status == 0
    assert os.listdir() == ["config.py"]


def process():
    return [
        os.environ.get("LEAK"),
        "leak" in sys.path,
        "--leak" in sys.argv,
        str(torch.ones(1).dtype),
        str(torch.ones(1).device),
        torch.is_grad_enabled(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_float32_matmul_precision(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cudnn.benchmark,
        np.geterr()["divide"],
        project_path(os.getcwd()),
    ]


def change_process():
    os.environ["LEAK"] = "1"
    sys.path.append("leak")
    sys.argv.append("--leak")
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    torch.set_num_threads(torch.get_num_threads() + 1)
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.benchmark = True
    np.seterr(divide="raise")
    os.chdir("/")


def test_settings_last_through_a_trials_steps_and_the_driver_keeps_its_own():
    before, between = process(), []

    class Trial:
        def __init__(self, config):
            self.first = process()
            change_process()
            self.changed, self.count = process(), 0

        def step(self):
            self.count += 1
            is_right = self.first == before and process() == self.changed
            return {"score": is_right, "done": self.count == 3}

    class Watching(tune.schedulers.FIFOScheduler):
        def on_trial_result(self, *_, **__):
            between.append([*process(), os.getcwd()])
            return self.CONTINUE

    assert column("score", Trial, scheduler=Watching()) == [True] * 3
    assert between == [[*before, os.getcwd()]] * 6
    assert process() == before


@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt, None])
def test_the_process_is_put_back_after_an_error_ctrl_c_or_a_timeout(fault):
    before, state = [*process(), os.getcwd()], {"lr": 1}

    def trial(config):
        if config["x"] == 2:
            Path("partial").touch()
            change_process()
            state["lr"] = 2
            if fault:
                raise fault
            time.sleep(60)
        return {"score": 1}

    with contextlib.suppress(KeyboardInterrupt):
        run(trial, trial_seconds=0.5)
    assert ([*process(), os.getcwd()], state) == (before, {"lr": 1})
    assert len(list(Path("run/trials").glob("*/partial"))) == 1


@pytest.mark.slow
def test_torch_that_a_trial_imports_first_is_put_back_too(write):
    script = """
        import sys
        from ray import tune
        from raynas import Grid, Search
        def trial(config):
            import torch
            found = str(torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            return {"score": 1, "found": found}
        space = {"x": tune.choice([1, 2])}
        search = Search(space, trial, maximize="score", strategy=Grid())
        assert "torch" not in sys.modules
        print(*(row.get("found") or row for row in search.run("run", inline=True).rows))
    """
    printed = subprocess.check_output([sys.executable, write(script)], text=True)
    assert printed.split() == ["torch.float32"] * 2


def descend(model, optimizer):
    loss = (model(torch.ones(2, 3)) - 5).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def test_a_model_as_an_option_and_a_constant_are_fresh_for_each_trial():
    model, lock = nn.Linear(3, 1), threading.Lock()
    untrained = (model(torch.ones(3)) - 5).square().item()

    def trial(config):
        config["args"].layers.append(1)
        config["widths"] *= 2
        first = descend(config["model"], config["optimizer"])
        learnt = descend(config["model"], config["optimizer"]) < first
        found = len(config["args"].layers), int(config["widths"][0]), learnt, config["f"] is descend
        return {"score": first, "found": [*found, config["lock"].locked()]}

    space = SPACE | {
        "model": tune.choice([model]),
        "optimizer": torch.optim.SGD(model.parameters(), 0.01),
        "args": argparse.Namespace(layers=[1]),
        "widths": np.array([8]),
        "f": descend,
        "lock": lock,
    }
    rows = run(trial, space).rows
    assert [row["score"] for row in rows] == pytest.approx([untrained] * 3)
    assert [row["found"] for row in rows] == [[2, 16, True, True, False]] * 3


def test_costs_and_sample_from_do_not_change_the_space():
    def grown(config):
        config["layers"].append(1)
        return len(config["layers"])

    space = SPACE | {"layers": [1], "depth": tune.sample_from(grown)}
    rows = run(lambda c: {"score": len(c["layers"])}, space, costs={"cost": grown}).rows
    assert [(row["score"], row["cost"], row["depth"]) for row in rows] == [(1, 2, 2)] * 3


class Counter:
    __slots__ = ("count",)
    total = 0

    def __init__(self):
        self.count = 0

    def __call__(self, config):
        self.count += 1
        Counter.total += 1
        return {"score": self.count + Counter.total}


def counting(config, counts={"calls": 1}):  # noqa: B006
    counts["calls"] += 1
    return {"score": counts["calls"]}


BEST = 1


def assigning(config):
    global BEST
    BEST += 1
    return {"score": BEST}


@functools.cache
def loaded():
    return {"calls": 1}


@pytest.mark.parametrize(
    "trial",
    [
        Counter(),
        Counter().__call__,
        counting,
        torch.no_grad()(counting),
        functools.partial(counting, counts={"calls": 1}),
        tune.with_parameters(counting, counts={"calls": 1}),
        lambda config: counting(config, loaded()),
        assigning,
    ],
)
@pytest.mark.slow
def test_what_the_trial_itself_holds_is_restored(trial):
    assert column("score", trial) == [2, 2, 2]


def network():
    model = nn.Sequential(nn.LazyLinear(2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    model(torch.eye(3))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)


def train(state):
    model, optimizer, schedule = state
    losses = [descend(model, optimizer) for _ in range(2)]
    schedule.step()
    found = [*losses, model[1].running_mean.sum().item(), len(model)]
    model.double().eval().requires_grad_(False).append(nn.ReLU())
    return found


def edit(table):
    table["a"] *= 2
    table.loc[0, "b"] += 1
    table[f"new{table.shape[1]}"] = 1
    table.index += 1
    return table.to_numpy().tolist()


STATES = {
    "network": (network, train),
    "estimator": (
        lambda: SGDRegressor(random_state=0),
        lambda model: model.partial_fit([[1.0]], [2.0]).coef_.tolist(),
    ),
    "table": (lambda: pd.DataFrame({"a": [1.0, 2, 3], "b": [4, 5, 6]}), edit),
    "array": (lambda: np.arange(6.0).reshape(2, 3).T[1:], lambda x: np.add(x, 1, x).tolist()),
    "large array": (lambda: np.zeros(100_001), lambda x: np.add.at(x, [77, -1], 1) or x.sum()),
    "tensor": (lambda: torch.ones(2), lambda x: x.data.mul_(2).tolist()),
    "namespace": (
        lambda: argparse.Namespace(),
        lambda a: setattr(a, f"x{len(vars(a))}", 1) or str(a),
    ),
    "set": (lambda: {0}, lambda seen: seen.add(len(seen)) or sorted(seen)),
    "list": (lambda: [[3, 1, 2]], lambda nested: nested[0].pop()),
    "numpy's generator": (lambda: np.random.default_rng(0), lambda rng: rng.random()),
    "numpy's old generator": (lambda: np.random.RandomState(0), lambda rng: rng.normal()),
    "Python's generator": (lambda: random.Random(0).random, lambda draw: draw()),
    "torch's generator": (
        lambda: torch.Generator().manual_seed(0),
        lambda rng: torch.rand(1, generator=rng).item(),
    ),
}


@pytest.mark.parametrize("name", STATES)
@pytest.mark.slow
def test_each_trial_finds_a_global_as_it_was_made(name, monkeypatch):
    monkeypatch.setattr(buffers, "MOST_IN_MEMORY", 10_000)
    make, use = STATES[name]
    torch.manual_seed(0)
    expected = use(make())
    torch.manual_seed(0)
    state = make()
    assert column("found", lambda config: {"score": 1, "found": use(state)}) == [expected] * 3
    assert use(state) == expected


def test_a_lazy_layer_is_lazy_again():
    layer = nn.LazyLinear(2)
    isolation = Isolation(layer)
    for width in (3, 4):
        with isolation.call({}):
            layer(torch.ones(width))
            assert layer.weight.shape == (2, width)


def test_a_trial_is_scored_where_its_folder_cannot_be_made(capsys):
    def trial(config):
        Path("best.txt").touch()
        return {"score": 1}

    Path("run").mkdir()
    Path("run/trials").touch()
    assert column("score", trial) == [1, 1, 1]
    assert "files were not kept" in capsys.readouterr().err


def test_a_users_module_is_restored_and_metrics_that_are_globals_keep_their_values(write):
    write("SCALE = 1\nMETRICS = {'score': 0}", "helper.py")
    sys.path.append(os.getcwd())
    import helper

    def trial(config):
        helper.SCALE *= 2
        helper.METRICS["score"] += config["x"] * helper.SCALE + hasattr(helper, "NEW")
        helper.NEW = True
        return helper.METRICS

    assert column("score", trial) == [2, 4, 6]


def test_an_empty_list_is_empty_for_each_trial_and_collects_for_the_caller():
    seen = []

    def trial(config):
        seen.append(config["x"])
        return {"score": len(seen)}

    assert column("score", trial) == column("score", trial, out="again") == [1, 1, 1]
    assert (seen, is_collector(seen)) == ([1, 2, 3] * 2, True)
    seen.append(0)
    assert not is_collector(seen)


def test_a_model_function_reaches_no_other_trial_and_its_network_is_handed_over(data):
    widths, settings, found = [8], {"scale": 0.0}, []

    class Scale(nn.Module):
        def forward(self, x):
            return x * settings["scale"]

    def model(config):
        widths.append(10)
        config["layers"].append(1)
        found.append((len(widths), len(config["layers"]), settings["scale"], "LEAK" in os.environ))
        settings["scale"] = config["x"]
        if config["x"] == 1:
            os.environ["LEAK"] = "1"
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), Scale())

    results = run(Train(data, 2, model=model), SPACE | {"layers": [1]}, maximize="accuracy")
    assert len(found) > 3  # It also builds the networks that get a snapshot.
    assert set(found) == {(2, 2, 0.0, False)}
    found.clear()
    assert min(row["accuracy"] for row in results.rows) > 0.7
    try:
        assert results.model(results.best)(torch.ones(1, 1, 8, 8)).any()
    finally:
        os.environ.pop("LEAK", None)
