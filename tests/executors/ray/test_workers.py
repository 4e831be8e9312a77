"""Searches on one real Ray, which the tests start as a user's program would."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from ray import tune

from raynas import NSGA2, Grid, InputError, Random, Results, Search, SearchError
from trials import Subnet

LINE = {"i": tune.randint(0, 6)}
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]


def run(space, trial, out="run", **arguments):
    return Search(space, trial, **{"maximize": "score", "gpus": 0} | arguments).run(out)


def test_workers_share_the_work_and_a_gpu_and_none_waits_for_a_generation():
    project = Path.cwd()

    def trial(config):
        Path(project, f"worker{os.getpid()}").touch()
        # One candidate of the first generation lasts until the third is under way.
        Path(project, f"started{config['i']}").touch()
        while config["i"] == 0 and len(list(project.glob("started*"))) < 12:
            time.sleep(0.05)
        return {"score": config["i"], "card": os.environ["CUDA_VISIBLE_DEVICES"]}

    arguments = {"strategy": NSGA2(4), "first": [{"i": 0}], "samples": 20, "trial_seconds": 60}
    rows = run({"i": tune.randint(0, 99)}, trial, workers=2, gpus=None, **arguments).rows
    assert [(row["status"], row["card"]) for row in rows] == [("ok", "0")] * 20
    assert len(list(Path().glob("worker*"))) == 2


def test_one_worker_makes_the_search_that_inline_makes():
    space = {name: tune.randint(0, 9) for name in "abcd"}
    search = Search(
        space, lambda c: {"s": sum(c.values())}, maximize="s", strategy=NSGA2(8), workers=1, gpus=0
    )
    on_ray, inline = search.run("a").rows, search.run("b", inline=True).rows
    assert [row | {"seconds": 0} for row in on_ray] == [row | {"seconds": 0} for row in inline]


def test_subnet_scores_on_workers_as_it_does_inline(convnet, data, weights):
    trial = Subnet(data, weights=weights)
    search = Search(convnet(), trial, maximize="accuracy", strategy=Random(), samples=12, gpus=0)
    on_ray, inline = (
        {row["arch"]: row["loss"] for row in search.run(out, inline=out == "b").rows}
        for out in "ab"
    )
    assert on_ray == pytest.approx(inline, abs=1e-5)


def test_a_killed_worker_is_replaced_and_only_a_true_killer_fails():
    project = Path.cwd()

    def trial(config):
        unlucky = config["i"] == 40 and not Path(project, "once").exists()
        if unlucky or config["i"] == 20:
            Path(project, "once" if unlucky else "other").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"score": config["i"]}

    rows = run({"i": tune.randint(0, 60)}, trial, strategy=Grid()).rows
    assert sorted(row["i"] for row in rows) == list(range(60))
    (failed,) = (row for row in rows if row["status"] == "failed")
    assert (failed["i"], "worker died" in failed["error"]) == (20, True)


def test_hung_trials_fail_even_inside_c_code():
    def trial(config):
        if config["i"] == 1:
            time.sleep(3600)
        if config["i"] == 3:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            ctypes.PyDLL(None).sleep(3600)
        return {"score": 1}

    rows = run(LINE, trial, trial_seconds=2).rows
    assert len(rows) == 6
    assert {row["i"] for row in rows if "trial_seconds=2" in row.get("error", "")} == {1, 3}
    assert run(LINE, trial, trial_seconds=2).rows == rows


def test_a_failed_or_interrupted_search_frees_the_users_ray():
    with pytest.raises(SearchError, match="first 10 trials all failed"):
        run({"x": tune.uniform(0, 1)}, lambda config: 1 / 0, "failed")
    driver = os.getpid()

    def interrupting(config):
        if config["i"] == 3:
            os.kill(driver, signal.SIGINT)
            time.sleep(3600)
        return {"score": 1}

    with pytest.raises(KeyboardInterrupt):
        run(LINE, interrupting, "interrupted", strategy=Grid(), workers=1)
    assert Results.load("interrupted").rows[0]["i"] == 0
    assert len(run(LINE, lambda config: {"score": 1}, cpus=2).rows) == 6


def test_what_cannot_run_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be sent to workers.*lock"):
        run(LINE, lambda config: {"score": lock.locked()})
    with pytest.raises(InputError, match="gpus=2 is more than there is: 1 GPU"):
        run(LINE, lambda config: {"score": 1}, gpus=2)


ORDINARY = """
from __future__ import annotations
import dataclasses, functools, multiprocessing, os, threading
from pathlib import Path
import numpy as np
from ray import tune
from raynas import Search
import helper

helper.SCALE = 3
BIG = np.ones(150_000_000, dtype=np.uint8)
GUARD = %s

@dataclasses.dataclass
class Settings:
    offset: int = 5

def square(x):
    return x * x

def trial(config):
    import late
    print("a word from the trial")
    BIG[0] = 1
    with multiprocessing.get_context("fork").Pool(1) as pool:
        squares = pool.map(square, [2])
    return {
        "score": 1,
        "found": [
            helper.scaled(1), late.VALUE, Settings().offset, int(BIG.sum()), squares[0],
            Path("here.txt").read_text(), (Path(__file__).parent / "late.py").exists(),
            config["f"] is square, os.path.expanduser("~"), GUARD is not None,
        ],
    }

search = Search({"f": tune.choice([square])}, trial, maximize="score", gpus=0)
if __name__ == "__main__":
    search.run()
"""


@pytest.mark.parametrize("guard", ["1", "threading.Lock()"], ids=["pickled", "run again"])
def test_whatever_works_by_hand_works_in_a_trial(cli, write, guard):
    write("SCALE = 1\ndef scaled(x):\n    return SCALE * x\n", "code/helper.py")
    write("VALUE = 4", "code/late.py")
    write("relative", "here.txt")
    done = cli("search", write(ORDINARY % guard, "code/config.py"))
    assert done.status == 0, done.err
    expected = [3, 4, 5, 150_000_000, 4, "relative", True, True, str(Path.home()), True]
    assert Results.load("runs/config").best["found"] == expected
    assert "a word" in Path("runs/config/workers.log").read_text()


def test_params_serve_a_plain_tuner(convnet):
    space = convnet(shape=(1, 8, 8), classes=10)
    tuner = tune.Tuner(
        lambda config: {"depth": config["depth"]},
        param_space=space.params,
        run_config=tune.RunConfig(storage_path=str(Path.cwd()), verbose=0),
    )
    (result,) = tuner.fit()
    assert len(space.build(result.config)) == result.metrics["depth"] + 1


@pytest.mark.parametrize("stepwise", [False, True])
def test_trials_on_two_workers_keep_their_files_and_globals_apart(stepwise):
    Path("best.txt").write_text("by hand")
    model, seen = torch.nn.Linear(1, 1, bias=False), []
    torch.nn.init.zeros_(model.weight)

    def function(config):
        found = Path("best.txt").read_text()
        Path("best.txt").write_text(str(config["i"]))
        model.weight.data += 1
        seen.append(1)
        time.sleep(0.3)
        score = int(Path("best.txt").read_text())
        return {"score": score, "found": [found, model.weight.item(), len(seen)]}

    def generator(config):
        yield function(config) | {"mirror": os.getcwd().split("/root/")[0]}

    trial = generator if stepwise else function
    rows = run({"i": tune.randint(0, 8)}, trial, strategy=Grid(), workers=2).rows
    assert [(row["score"], row["found"]) for row in rows] == [
        (row["i"], ["by hand", 1, 1]) for row in rows
    ]
    kept = sorted(int(file.read_text()) for file in Path("run/trials").glob("*/best.txt"))
    assert (kept, Path("best.txt").read_text()) == (list(range(8)), "by hand")
    assert not any(Path(row["mirror"]).exists() for row in rows if stepwise)


@pytest.mark.parametrize("yields", [False, True])
def test_a_worker_whose_gpu_is_lost_is_replaced(yields):
    def trial(config):
        def synchronize():
            raise RuntimeError("CUDA error: device-side assert triggered")

        if config["i"] == 2:  # It lasts, as changes to a library are not undone.
            torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return {"score": 1}

    def generator(config):
        yield trial(config)

    rows = run(LINE, generator if yields else trial, strategy=Grid(), workers=1).rows
    assert {row["i"]: row["status"] for row in rows} == dict.fromkeys(range(6), "ok") | {
        2: "failed"
    }
    assert "device-side assert" in Path("run/workers.log").read_text()


def test_gpus_0_hides_the_cards_and_a_worker_knows_its_share():
    def trial(config):
        names = "CUDA_VISIBLE_DEVICES", "RAYNAS_GPU_SHARE"
        return {"score": 1, "seen": [os.environ.get(name) for name in names]}

    assert run(LINE, trial, "a", samples=1).best["seen"][0] == ""
    assert run(LINE, trial, "b", samples=1, gpus=0.25).best["seen"] == ["0", "0.25"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
def test_a_gpu_that_torch_cannot_use_is_not_claimed(convnet, data, weights, capsys):
    run(convnet(), Subnet(data, weights=weights), maximize="accuracy", samples=2, gpus=None)
    said = capsys.readouterr().err
    assert "torch cannot use" in said and "on 2 workers with 1 CPU each" in said
