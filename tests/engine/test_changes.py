"""Going on after an edit: every change is noticed, and none is a dead end."""

import contextlib
import os
import shutil
import signal
import sqlite3
import stat
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from PIL import Image
from ray import tune
from torchvision import datasets, transforms

from raynas import ASHA, PBT, Grid, InputError, Random, Results, Search, SearchError
from trials import Data, Train

RUN = "runs/config"


@pytest.fixture
def search(cli):
    """`raynas search config.py`, with the project's modules loaded anew as in a new process."""

    def search(*flags):
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(Path.cwd().parent)):
                del sys.modules[name]
        for cache in Path("..").rglob("__pycache__"):
            shutil.rmtree(cache)
        return cli("search", "config.py", "--inline", *flags)

    return search


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def config(before, score):
    return "\n".join(
        [
            "from ray import tune\nfrom raynas import Grid, Search",
            textwrap.dedent(before),
            f"def trial(config):\n    return {{'score': config['x'] + float({score})}}",
            "search = Search({'x': tune.randint(0, 9)}, trial, maximize='score', samples=3)",
        ]
    )


def is_named(done, name):
    ways_on = "--changed keep" in done.err and "--changed rescore" in done.err
    return done.status == 2 and ways_on and name in done.err.partition("so its scores")[0]


@pytest.mark.parametrize(
    ("before", "score", "old", "new", "named"),
    [
        (
            "import torch\nfrom torch.utils.data import DataLoader, TensorDataset\n"
            "loader = DataLoader(TensorDataset(torch.ones(4)))",
            "next(iter(loader))[0]",
            "ones(4)",
            "zeros(4)",
            "loader",
        ),
        (
            "import argparse\nargs = argparse.Namespace(w=[1, 2])",
            "args.w[1]",
            "1, 2",
            "1, 3",
            "args",
        ),
        (
            "from torchvision import transforms as T\nsteps = T.Compose([T.Resize(8)])",
            "steps.transforms[0].size",
            "Resize(8)",
            "Resize(9)",
            "steps",
        ),
        ("import pathlib\nP = pathlib.Path('v1/x.csv')", "P.parts[0][1]", "v1", "v2", "(P)"),
        ("import numpy as np\nrng = np.random.default_rng(1)", "rng.random()", "(1)", "(2)", "rng"),
        ("import pandas\nT = pandas.DataFrame({'a': [1]})", "'a' in T", "{'a'", "{'b'", "(T)"),
        (
            "STEPS = {'a': 1, 'b': 2}",
            "[*STEPS.values()][0]",
            "'a': 1, 'b': 2",
            "'b': 2, 'a': 1",
            "STEPS",
        ),
        ("def f(): return 1\nNAME = 'f'", "globals()[NAME]()", "return 1", "return 2", "(f)"),
        ("K = 1\nclass A:\n    def _f(self): return K", "A()._f()", "K = 1", "K = 2", "(K)"),
        ("class A:\n    _k = 1", "A._k", "_k = 1", "_k = 2", "(A)"),
        (
            "import sys\ndef f(): return 1",
            "getattr(sys.modules[__name__], 'f')()",
            "n 1",
            "n 2",
            "(f)",
        ),
        ("class A: pass\nclass B(A): k = 1", "A.__subclasses__()[0].k", "k = 1", "k = 2", "(B)"),
        (
            "import functools\n@functools.singledispatch\ndef f(x): pass\n"
            "@f.register(int)\ndef _(x): return 1",
            "f(0)",
            "return 1",
            "return 2",
            "(f)",
        ),
        (
            "import sklearn\nN = 64\nsklearn.set_config(working_memory=N)",
            "1",
            "64",
            "32",
            "libraries",
        ),
        (
            "import pandas as pd\nT = pd.DataFrame({'a': pd.Categorical([1], categories=[1, 2])})",
            "T.a.cat.codes[0]",
            "[1, 2]",
            "[2, 1]",
            "(T)",
        ),
        (
            "from scipy.signal import convolve",
            "convolve([1], [1])[0]",
            "signal",
            "ndimage",
            "convolve",
        ),
        (
            "import numpy as np\nD = {'x': np.ones(1), 'y': np.zeros(1)}",
            "[*D.values()][0][0]",
            "'x': np.ones(1), 'y': np.zeros(1)",
            "'y': np.zeros(1), 'x': np.ones(1)",
            "(D)",
        ),
        (
            "import tqdm\nfrom sklearn.feature_extraction.text import CountVectorizer as C\n"
            "bar, words = tqdm.tqdm(), C(stop_words=['no']).fit(['aa bb'])",
            "len(words.vocabulary_) + bar.n * 0",
            "aa bb",
            "aa",
            "(words)",
        ),
        (
            "import os\nos.environ.update(RAYNAS_K='1')",
            "[*os.environ] and os.path.expandvars('$RAYNAS_K')",
            "'1'",
            "'2'",
            "RAYNAS_K",
        ),
        ("import re\nR = re.compile('a')", "bool(R.match('a'))", "compile('a", "compile('b", "(R)"),
        (
            "from sklearn.linear_model import Ridge\nfrom sklearn.pipeline import make_pipeline\n"
            "model = make_pipeline(Ridge(1.0))",
            "model[0].alpha",
            "1.0",
            "2.0",
            "model",
        ),
        (
            "import os\nos.environ['RAYNAS_K'] = '1'",
            "os.getenv('RAYNAS_K')",
            "'1'",
            "'2'",
            "RAYNAS_K",
        ),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
@pytest.mark.slow
def test_a_changed_value_is_named(search, write, monkeypatch, before, score, old, new, named):
    monkeypatch.setenv("RAYNAS_K", "0")
    write(config(before, score))
    assert search().status == 0
    assert Results.load(RUN).best["status"] == "ok"
    assert (again := search()).status == 0, again.err
    edit("config.py", old, new)
    assert is_named(done := search(), named), done.err


@pytest.mark.parametrize(
    ("before", "score", "file"),
    [
        ("", "open('data/x.csv').read()", "data/x.csv"),
        ("import os", "open(os.path.dirname(__file__) + '/data/x' + '.csv').read()", "data/x.csv"),
        ("import pandas", "pandas.read_csv('data/x' + '.' * 1 + 'csv').columns[0]", "data/x.csv"),
        ("import pyarrow", "pyarrow.OSFile('data/x.csv').read()", "data/x.csv"),
        ("import glob", "open(glob.glob('data/*')[0]).read()", "data/x.csv"),
        ("import runpy", "runpy.run_path('train.py')['K']", "train.py"),
        ("import importlib", "importlib.import_module('train').K", "train.py"),
        (
            "import subprocess, sys",
            "subprocess.check_output([sys.executable, 'train.py'])",
            "train.py",
        ),
        ("import subprocess", "subprocess.check_output('cat data/*', shell=True)", "data/x.csv"),
        ("import subprocess", "subprocess.check_output(['cat', 'data/x.csv'])", "data/x.csv"),
    ],
    ids=range(10),
)
@pytest.mark.slow
def test_a_corrected_file_is_named_and_a_touched_one_is_not(search, write, before, score, file):
    write("1", "data/x.csv")
    write("K = 1\nprint(K)\n", "train.py")
    write(config(before, score))
    assert search().status == 0
    Path(file).write_text(Path(file).read_text())
    assert (again := search()).status == 0, again.err
    times = Path(file).stat()
    edit(file, "1", "7")  # Of the same size and, next, the same date.
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert is_named(done := search(), file), done.err
    assert search("--changed", "rescore").status == 0
    best = Results.load(RUN).best
    assert best["score"] == best["x"] + 7


def test_a_file_that_a_data_loaders_processes_read_is_noticed(search, write):
    before = """
        from torch.utils.data import DataLoader
        class Rows:
            def __len__(self): return 1
            def __getitem__(self, i): return int(open(f"data/{i}").read())
    """
    write("1", "data/0")
    write(config(before, "sum(DataLoader(Rows(), num_workers=1))"))
    assert search().status == 0
    write("2", "data/0")
    assert is_named(search(), "data/0")


def test_a_file_that_joins_a_listed_folder_or_appears_is_noticed(search, write):
    write("1", "data/a")
    helper = """
        import os
        def extra():
            try: return len(open("more").read())
            except OSError: return 0
    """
    write(config(helper, "len(os.listdir('data')) + extra()"))
    assert search().status == 0
    write("1", "data/b")
    assert is_named(search(), "the files in data/")
    assert search("--changed", "keep").status == 0
    write("1", "more")
    assert is_named(search(), "more")


def test_what_trials_write_and_what_they_never_read_is_no_change(search, write, tmp_path):
    before = f"""
        import os, tempfile, torch
        def work():
            with open("{tmp_path}/calls.txt", "a") as file: file.write("x")
            open("{tmp_path}/calls.txt").read()
            with tempfile.TemporaryDirectory() as folder:
                open(folder + "/a", "w").close()
                open(folder + "/a").read()
            return len(dict(os.environ)) * 0
    """
    write(config(before, "work()"))
    write("mine", "notes.txt")
    assert search().status == 0
    write("edited", "notes.txt")
    edit("config.py", "samples=3", "samples=5")
    assert (done := search()).status == 0, done.err
    assert search().status == 0
    assert (tmp_path / "calls.txt").read_text() == "xxxxx"


def test_a_file_that_is_corrected_during_the_search_stops_it(search, write):
    outside = Path("../x.csv").resolve()
    outside.write_text("1")
    before = f"""
        import os, time
        def read():
            text = open("{outside}").read()
            os.spawnlp(os.P_WAIT, "sh", "sh", "-c", "echo 2 > {outside}")
            time.sleep(0.02)
            return text
    """
    write(config(before, "read()"))
    done = search()
    assert (done.status, "x.csv changed while the search was running" in done.err) == (2, True)
    assert len(Results.load(RUN).rows) == 1
    assert is_named(search(), "x.csv")


@pytest.mark.parametrize("by_pip", [False, True])
@pytest.mark.slow
def test_a_changed_package_is_named(search, write, tmp_path, by_pip):
    (site := tmp_path / "site-packages").mkdir()
    write("K = 1\n", site / "mylib" / "__init__.py")
    if by_pip:
        write("mylib/__init__.py,sha256=abc,6\n", site / "mylib-1.0.dist-info" / "RECORD")
        os.utime(site / "mylib-1.0.dist-info" / "RECORD", (0, 0))
    sys.path.append(str(site))
    write(config("import mylib", "mylib.K"))
    assert (search().status, search().status) == (0, 0)
    edit(site / "mylib" / "__init__.py", "1", "2")
    assert is_named(search(), "the installed package mylib")
    if by_pip:
        assert search("--changed", "keep").status == 0
        (site / "mylib-1.0.dist-info").rename(site / "mylib-1.1.dist-info")
        assert is_named(search(), "the installed package mylib")


@pytest.mark.slow
def test_keep_lets_all_rows_stand_and_is_asked_once(search, write):
    write(config("K = 1", "K"))
    search()
    rows = Results.load(RUN).rows
    edit("config.py", "K = 1", "K = 1.0")
    edit("config.py", "samples=3", "samples=4")
    assert search().status == 2
    assert search("--changed", "keep").status == 0
    assert Results.load(RUN).rows[:3] == rows
    assert (search().status, len(Results.load(RUN).rows)) == (0, 4)


def run(space, trial, **arguments):
    flags = {key: arguments.pop(key) for key in ("changed", "retry_failed") if key in arguments}
    return Search(space, trial, maximize="score", **arguments).run("run", inline=True, **flags)


def rising(config):
    return {"score": config["x"]}


def falling(config):
    return {"score": -config["x"]}


class Listener(Random):
    def tell(self, candidate, outcome):
        with Path("told").open("a") as file:
            print(outcome.metrics["score"], file=file)


@pytest.mark.slow
def test_rescore_measures_the_best_first_and_stale_rows_only_guide(cli):
    space = {"x": tune.randint(1, 1000)}
    old = run(space, rising, samples=12).rows
    results = run(space, falling, samples=8, changed="rescore", strategy=Listener())
    assert results.rows[:12] == [row | {"status": "stale"} for row in old]
    fresh, ranked = results.rows[12:], sorted((row["x"] for row in old), reverse=True)
    assert [row["status"] for row in fresh] == ["ok"] * 8
    assert [row["x"] for row in fresh[:5]] == ranked[:5]
    assert results.front == [max(fresh, key=lambda row: row["score"])]
    assert sorted(map(int, Path("told").read_text().split()[:7])) == sorted(ranked[5:])
    # The flag may stay in a script.
    assert run(space, falling, samples=8, changed="rescore").rows == results.rows
    assert "12 stale" in cli("show", "run", "--plot", "front.png").out
    with pytest.raises(InputError, match="'forget' is not one of keep, rescore"):
        run(space, falling, changed="forget")


def curve(config):
    for step in range(4):
        yield {"score": config["x"] + step}


def other_curve(config):
    for step in range(4):
        yield {"score": -config["x"] - step}


@pytest.mark.slow
def test_stale_curves_do_not_prune_new_trials():
    space, asha = {"x": tune.randint(1, 1000)}, ASHA(steps=4)
    run(space, curve, samples=9, scheduler=asha)
    results = run(space, other_curve, samples=9, scheduler=asha, changed="rescore")
    assert (results.best["score"] < 0, results.best["step"]) == (True, 4)


@pytest.mark.slow
def test_wider_and_narrower_ranges_just_go_on():
    def space(high, kinds):
        return {"x": tune.randint(0, high), "kind": tune.choice(kinds)}

    first = run(space(3, ["a"]), rising, strategy=Grid()).rows
    wider = run(space(6, ["a", "b"]), rising, strategy=Grid())
    assert (wider.rows[:3], len(wider.rows), wider.best["x"]) == (first, 12, 5)
    narrower = run(space(2, ["b"]), rising, strategy=Grid())
    assert (len(narrower.rows), narrower.best["x"], narrower.best["kind"]) == (12, 1, "b")
    assert [row["status"] for row in narrower.rows].count("outside") == 10
    assert Results.load("run").rows == narrower.rows
    assert run(space(6, ["a", "b"]), rising, strategy=Grid()).rows == wider.rows


@pytest.mark.slow
def test_a_branch_may_be_added_and_an_edited_option_is_noticed():
    def trial(config):
        return {"score": config["f"](config["o"]["lr"])}

    def double(x):
        return 2 * x

    sgd, adam = {"name": "sgd", "lr": tune.choice([1, 2])}, {"name": "adam", "lr": 3}
    run({"f": tune.choice([double]), "o": tune.choice([sgd])}, trial, strategy=Grid())
    space = {"f": tune.choice([abs, double]), "o": tune.choice([adam, sgd])}
    assert sorted(r["score"] for r in run(space, trial, strategy=Grid()).rows) == [1, 2, 2, 3, 4, 6]

    def double(x):
        return 3 * x

    with pytest.raises(InputError, match=r"space has changed \(f=double\)"):
        run(space | {"f": tune.choice([double])}, trial)


@pytest.mark.parametrize("steps", [False, True])
@pytest.mark.slow
def test_failed_candidates_are_tried_again_on_request(tmp_path, steps):
    def once(config):
        if config["x"] % 2 and (tmp_path / "outage").exists():
            raise OSError("no disk")
        return {"score": config["x"]}

    def stepwise(config):
        yield {"score": 0}
        yield once(config)

    def statuses(**flags):
        results = run(
            {"x": tune.randint(0, 4)},
            stepwise if steps else once,
            samples=4,
            strategy=Grid(),
            **flags,
        )
        assert results.rows == Results.load("run").rows
        return [row["status"] for row in results.rows]

    (tmp_path / "outage").touch()
    assert statuses() == statuses(retry_failed=True) == ["ok", "failed", "ok", "failed"]
    (tmp_path / "outage").unlink()
    assert statuses() == ["ok", "failed", "ok", "failed"]
    assert statuses(retry_failed=True) == ["ok"] * 4


class Slow:
    def __init__(self, config):
        self.epoch = 0

    def step(self):
        import time

        time.sleep(0.02)
        self.epoch += 1
        return {"score": self.epoch, "done": self.epoch == 40}

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


@pytest.mark.parametrize("scheduler", [None, ASHA(steps=40)])
@pytest.mark.slow
def test_a_training_that_seconds_cuts_off_is_unfinished_and_goes_on(scheduler):
    space = {"x": tune.choice([1])}
    for _ in range(2):
        results = run(space, Slow, seconds=0.05, scheduler=scheduler)
        (row,) = results.rows
        assert (row["status"], row["step"] < 40, results.front) == ("unfinished", True, [])
    with pytest.raises(SearchError, match="Raise `seconds`"):
        results.best  # noqa: B018
    (row,) = run(space, Slow, seconds=300, scheduler=scheduler).rows
    assert (row["status"], row["step"], row["score"]) == ("ok", 40, 40)
    assert Path("run/journal.jsonl").read_text().count('"event": "step"') == 40


BLOCKS = """
from torch import nn

class Dense(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) * 0
"""
SUPERNET = """
import blocks
from raynas import Grid, Search, Stage, space
from trials import Subnet, Supernet, digits

@space
def net(choose, shape, classes):
    width = choose("width", [8, 16, 32])
    yield Stage("hidden", getattr(blocks, choose("op", ["Dense"])), 64, width)
    yield Stage("head", blocks.nn.Linear, width, classes)

trial = Subnet(digits(), weights=Supernet(4))
search = Search(net(), trial, maximize="accuracy", minimize="params", strategy=Grid())
"""


@pytest.mark.parametrize("place", [".", "../site-packages"])
@pytest.mark.slow
def test_a_neighbours_supernet_is_not_used_once_its_code_is_mended(search, write, place):
    write(BLOCKS, f"{place}/blocks.py")
    sys.path.append(os.path.abspath(place))
    write(SUPERNET)
    assert "Training the super-net" in search().err
    assert "Using the super-net in" in search("--out", "runs/same").err
    edit(f"{place}/blocks.py", " * 0", "")
    assert "Training the super-net" in search("--out", "runs/mended").err
    assert (
        Results.load("runs/mended").best["accuracy"]
        > 0.85
        > 0.2
        > Results.load(RUN).best["accuracy"]
    )
    assert is_named(search(), "blocks")
    assert "Using the super-net in" in search("--changed", "rescore").err
    assert Results.load(RUN).best["accuracy"] == Results.load("runs/mended").best["accuracy"]


@pytest.mark.slow
def test_the_supernet_outlasts_keep_and_a_narrower_space(search, write):
    write(BLOCKS.replace(" * 0", ""), "blocks.py")
    write(
        SUPERNET.replace("Grid()", "Grid(), samples=1").replace(
            "(net()", "(net().only(width=[8, 16])"
        )
    )
    search()
    edit("blocks.py", "flatten(1)", "reshape(len(x), -1)")
    assert search("--changed", "keep").status == 0
    edit("config.py", "[8, 16])", "[16])")
    edit("config.py", "samples=1", "samples=2")
    done = search()
    assert (done.status, "Training" in done.err) == (0, False), done.err
    assert [row["status"] for row in Results.load(RUN).rows] == ["outside", "ok"]
    # Its widest slices were never trained.
    edit("config.py", "[16])", "[16, 32])")
    refused = search("--changed", "keep")
    assert (refused.status, "width has options that they lack" in refused.err) == (2, True)
    assert "Training the super-net" in search("--changed", "rescore").err


@pytest.mark.slow
def test_keep_holds_for_finalists_unless_their_training_is_another(search, write):
    write(BLOCKS.replace(" * 0", ""), "blocks.py")
    text = SUPERNET.replace("digits\n", "Train, digits\n")
    write(text.replace("Grid())", "Grid(), finish=Train(digits(), 2), finalists=1)"))
    search()
    final = Results.load(RUN).final
    edit("blocks.py", "flatten(1)", "reshape(len(x), -1)")
    assert (search("--changed", "keep").status, search().status) == (0, 0)
    assert Results.load(RUN).final == final
    edit("config.py", "digits(), 2", "digits(), 3")
    search("--changed", "keep")
    assert Results.load(RUN).final[0]["step"] == 3


@pytest.mark.slow
def test_a_table_may_be_searched_in_another_part(write):
    from trials import Lookup

    write("x,score\n0,5\n1,6\n2,7\n", "t.csv")
    assert run({"x": tune.choice([0, 1])}, Lookup("t.csv")).best["score"] == 6
    assert run({"x": tune.choice([0, 1, 2])}, Lookup("t.csv")).best["score"] == 7


@pytest.mark.slow
def test_ranges_in_a_module_may_change_and_a_moved_project_goes_on(search, write, monkeypatch):
    write(
        "from ray import tune\nSPACE = {'x': tune.randint(0, 9)}\ndef k(): return 1\n", "parts.py"
    )
    write("1", "k.txt")
    text = config(
        "import parts, pathlib\nP = pathlib.Path(__file__).parent / 'k.txt'",
        "parts.k() + int(P.read_text())",
    )
    write(text.replace("{'x': tune.randint(0, 9)}", "parts.SPACE"))
    assert search().status == 0
    edit("parts.py", "(0, 9)", "(0, 20)")
    shutil.copytree(".", "../copy")
    sys.path.remove(str(Path.cwd()))
    monkeypatch.chdir("../copy")
    assert (done := search()).status == 0, done.err
    write("2", "k.txt")
    assert is_named(search(), "k.txt")


def test_a_private_config_makes_a_private_run(search, write):
    Path(write(config("TOKEN = 'secret'", 1))).chmod(0o600)
    assert search().status == 0
    assert stat.S_IMODE(Path(RUN, "config.py").stat().st_mode) == 0o600
    assert stat.S_IMODE(Path(RUN).stat().st_mode) == 0o700


@pytest.mark.slow
def test_steps_that_are_reported_out_of_sight_are_recorded():
    class Logger:
        def log(self, **metrics):
            from ray.tune import report

            report(metrics)

    def trial(config):
        for step in range(3):
            Logger().log(score=step)

    rows = run({"x": tune.randint(0, 2)}, trial).rows
    assert [(row["step"], row["score"]) for row in rows] == [(3, 2), (3, 2)]
    assert Path("run/journal.jsonl").read_text().count('"event": "step"') == 6


def test_an_attribute_named_report_makes_no_steps():
    import argparse

    args = argparse.Namespace(report=1)
    (row,) = run({"x": tune.choice([1])}, lambda config: {"score": args.report}).rows
    assert "step" not in row


def test_a_trial_that_catches_ctrl_c_gets_no_row():
    def trial(config):
        with contextlib.suppress(KeyboardInterrupt):
            if config["x"] == 1:
                signal.raise_signal(signal.SIGINT)
        return {"score": config["x"]}

    with pytest.raises(KeyboardInterrupt):
        run({"x": tune.randint(0, 3)}, trial, strategy=Grid())
    assert [row["x"] for row in Results.load("run").rows] == [0]


@pytest.mark.slow
def test_a_rows_files_stay_with_it_through_a_rescore():
    def writing(text):
        def trial(config):
            Path("best.txt").write_text(f"{text} {config['x']}")
            return {"score": config["x"]}

        return trial

    run({"x": tune.randint(0, 2)}, writing("old"))
    results = run({"x": tune.randint(0, 2)}, writing("new"), changed="rescore")
    for row in Results.load("run").rows:
        text = "old" if row["status"] == "stale" else "new"
        assert (results.folder(row) / "best.txt").read_text() == f"{text} {row['x']}"
    assert len(results.rows) == 4


@pytest.mark.parametrize(
    ("before", "score"),
    [
        (
            "import functools\nf = functools.cache(lambda x: open(x + '.txt').read())\nf('k')",
            "f('k')",
        ),
        ("import helper\ndef k():\n    from helper import K\n    return K", "k()"),
    ],
)
@pytest.mark.slow
def test_a_file_that_was_read_before_the_search_is_noticed(search, write, before, score):
    write("1", "k.txt")
    write("K = open('k' + chr(46) + 'txt').read()", "helper.py")
    write(config(before, score))
    assert (search().status, search().status) == (0, 0)
    write("2", "k.txt")
    assert search().status == 2


def test_a_database_and_a_file_from_the_future_are_noticed(search, write):
    with contextlib.closing(sqlite3.connect("d", isolation_level=None)) as database:
        database.execute("create table t as select 1 as k")
        os.utime(write("1", "k"), (2**32, 2**32))
        before = "import sqlite3\ndb = sqlite3.connect('d')"
        write(config(before, "db.execute('select k from t').fetchone()[0] + int(open('k').read())"))
        assert (search().status, search().status) == (0, 0)
        database.execute("update t set k = 2")
    write("2", "k")
    assert is_named(search(), "(d, k)")


@pytest.mark.slow
def test_under_pbt_a_retry_replaces_its_own_row_and_a_narrower_range_goes_on(tmp_path):
    class Member(Slow):
        def __init__(self, config):
            self.epoch, self.x = 0, config["x"]

        def step(self):
            if self.x < 50 and (tmp_path / "outage").exists():
                raise OSError("no disk")
            self.epoch += 1
            return {"score": self.x * self.epoch}

    def statuses(low, **flags):
        first = [{"x": max(x, low + n)} for n, x in enumerate((10, 20, 60, 90))]
        scheduler = PBT(population=4, steps=4)
        results = run(
            {"x": tune.uniform(low, 100)}, Member, scheduler=scheduler, first=first, **flags
        )
        return [row["status"] for row in results.rows]

    (tmp_path / "outage").touch()
    assert statuses(0).count("failed") == 2
    (tmp_path / "outage").unlink()
    assert statuses(0, retry_failed=True) == ["ok"] * 4
    assert statuses(95).count("ok") == 4


def test_a_new_choice_leaves_the_search_able_to_go_on():
    run({"x": tune.randint(0, 9)}, rising, samples=3)
    space = {"x": tune.randint(0, 9), "y": tune.randint(0, 9)}
    rows = run(space, rising, samples=3, changed="keep").rows
    assert [row["status"] for row in rows] == ["outside"] * 3 + ["ok"] * 3


class Rows:
    def __init__(self):
        self.labels = [number % 2 for number in range(500)]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.tensor([float(index)]), self.labels[index]


@pytest.mark.parametrize("kind", ["tensors", "dataset", "folder"])
@pytest.mark.slow
def test_data_that_is_edited_in_place_between_two_searches_is_noticed(kind):
    inputs, rows = torch.rand(40, 1), Rows()
    for number in range(200):
        os.makedirs(f"images/{number % 2}", exist_ok=True)
        Image.new("L", (1, 1), number).save(f"images/{number % 2}/{number}.png")
    given = {
        "tensors": (inputs, torch.arange(40) % 2),
        "dataset": rows,
        "folder": datasets.ImageFolder("images", transforms.ToTensor()),
    }[kind]
    data = Data(given, given)

    def model(config):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(2))

    search = Search({}, Train(data, 1, model=model, lr=1e-4), maximize="accuracy")
    assert search.run("run", inline=True).rows == search.run("run", inline=True).rows
    inputs[1], rows.labels[1] = 7, 0
    Image.new("L", (1, 1), 255).save("images/0/10.png")
    with pytest.raises(InputError, match="the data has changed"):
        search.run("run", inline=True)


@pytest.mark.slow
def test_a_torn_line_in_the_record_of_inputs_is_cut_off(search, write):
    write("1", "x.txt")
    write(config("", "open('x.txt').read()"))
    assert search().status == 0
    record = Path(RUN, "inputs/search.jsonl")
    kept = [line for line in record.read_text().splitlines(True) if "x.txt" not in line]
    record.write_text("".join(kept) + '["named", "x.t')
    assert [search().status, search().status] == [0, 0]
    write("2", "x.txt")
    assert is_named(search(), "x.txt")
