"""`Command`, on real programs."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from ray import cloudpickle, tune

from raynas import ASHA, Grid, InputError, Search
from raynas.engine.plan import Plan
from raynas.trial import ResumePoint
from trials import Command
from trials.programs.output import matched_steps

ECHO = "import json, sys\nprint('{ no JSON')\nprint(json.dumps({'loss': 1, 'got': sys.argv[1:]}))"
# It leaves a child that ignores SIGTERM, and notes that one's id.
SPAWNS = """
    import subprocess, sys, time
    child = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 300"])
    print(child.pid, file=open(sys.argv[2], "a"), flush=True)
    for step in range(3):
        print('{"loss": %s}' % sys.argv[1])
        time.sleep(float(sys.argv[1]))
"""


def rows(space, command, metrics=None, **options):
    search = Search(space, Command(command, metrics), strategy=Grid(), minimize="loss", **options)
    return search.run("run", inline=True).rows


def all_end(file):
    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids, deadline = list(map(int, file.read_text().split())), time.monotonic() + 20
    while any(map(lives, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return pids and not any(map(lives, pids))


def test_a_value_is_one_argument_whatever_it_holds(write):
    write(ECHO, "echo.py")
    values = ["a b", "$(touch x); `id` > y", "{x}", "'\"", ""]
    found = rows({"x": tune.choice(values)}, "python echo.py --x {x} --y=<{x}>")
    assert [row["got"] for row in found] == [["--x", x, f"--y=<{x}>"] for x in values]


def test_lists_flags_formats_and_absent_choices(write):
    write(ECHO, "echo.py")
    sgd = {"name": "sgd", "more": ["--nesterov"], "momentum": tune.choice([0.91234])}
    space = {"o": tune.choice([sgd, {"name": "adam", "more": []}]), "sizes": [8, 4], "clip": None}
    command = (
        "python echo.py {o/name} {o/more} -m {o/momentum:.2f} -s {sizes} --clip={clip} '{\"a\": 1}'"
    )
    assert [row["got"] for row in rows(space, command)] == [
        ["sgd", "--nesterov", "-m", "0.91", "-s", "8", "4", '{"a": 1}'],
        ["adam", "-s", "8", "4", '{"a": 1}'],
    ]


def test_each_repeat_gets_another_seed(write):
    write("import sys\nprint('loss', sys.argv[2])", "t.py")
    (row,) = rows(
        {"x": tune.choice([1])}, "python t.py {x} {seed}", {"loss": r"loss (\d+)"}, repeats=3
    )
    assert row["repeats"] == 3 and row["loss_sem"] > 0


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("a 1|b 2|a 3|b 4", [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
        ("b 9|b 2|a 1,|b 4 a 3.", [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
        ("a 1|a 2|b 7", [{"a": 1}, {"a": 2, "b": 7}]),
    ],
)
def test_matches_make_steps(text, steps):
    patterns = {"a": r"a (\S+)", "b": r"b (\S+)"}
    assert list(matched_steps(text.split("|"), patterns, ["a"])) == steps


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("print('{\"loss\": 1}')\n1 / 0", "status 1: ZeroDivisionError: division by zero\n"),
        ("import sys\nsys.exit('x\\n' * 10**5 + 'the end')", "status 1: the end"),
        ("import os\nos.kill(os.getpid(), 9)", "signal 9"),
        ("print('loss: 1')", "no line of JSON"),
    ],
    ids=["raises", "floods", "killed", "silent"],
)
def test_a_failure_names_its_cause(write, code, words):
    (row,) = rows({"x": tune.choice([1])}, f"python {write(code, 't.py')} {{x}}")
    assert row["status"] == "failed" and words in row["error"] and len(row["error"]) < 1000


@pytest.mark.parametrize(
    ("options", "status"),
    [({"scheduler": ASHA(3)}, "pruned"), ({"trial_seconds": 2}, "failed")],
    ids=["stopped", "timed out"],
)
def test_the_whole_process_group_ends(write, tmp_path, options, status):
    command = f"python {write(SPAWNS, 't.py')} {{x}} {tmp_path / 'pids'}"
    found = rows({"x": tune.choice([0, 0.001, 0.002, 100])}, command, **options)
    assert (found[0]["status"], found[-1]["status"]) == ("ok", status)
    assert all_end(tmp_path / "pids")


def test_the_group_ends_when_its_worker_is_killed(write, tmp_path):
    pids = tmp_path / "pids"
    arguments = [sys.executable, "-u", write(SPAWNS, "t.py"), "100", str(pids)]
    code = f"from trials.programs.process import lines_of\nlist(lines_of({arguments}, {{}}))"
    with subprocess.Popen([sys.executable, "-u", "-c", code], stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        for process in [*psutil.Process(worker.pid).children(), worker]:  # As Ray does.
            process.kill()
    assert all_end(pids)


def test_an_edit_of_the_script_or_its_module_is_a_change(write):
    write("import helper\nprint('{\"loss\": %s}' % helper.LOSS)", "src/t.py")
    write("LOSS = 1", "src/helper.py")
    arguments = {"x": tune.choice([1])}, "python src/t.py {x}"
    assert rows(*arguments) == rows(*arguments)
    write("LOSS = 2", "src/helper.py")
    with pytest.raises(InputError, match=r"helper\.py"):
        rows(*arguments)


@pytest.mark.parametrize("command", ["python src/t.py {x}", "python -m src.t {x}"])
def test_the_script_reaches_a_node_that_has_an_older_one(write, command):
    helper = "src.helper" if "-m" in command else "helper"
    write(f"from {helper} import LOSS\nprint('{{\"loss\": %s}}' % LOSS)", "src/t.py")
    write("LOSS = 7", "src/helper.py")
    plan = Plan(Search({"x": tune.choice([1])}, Command(command), minimize="loss"), Path("run"))
    evaluator = cloudpickle.loads(cloudpickle.dumps(plan.trial.prepare(plan.job)))
    shutil.rmtree("src")
    write("1 / 0", "src/t.py")
    evaluator.start(False)
    assert [step.metrics for step in evaluator.steps(plan.example(), ResumePoint(1))] == [
        {"loss": 7}
    ]
    evaluator.close()


@pytest.mark.parametrize(
    ("command", "metrics", "words"),
    [
        ("python t.py {lr} | tee log", None, "no shell"),
        ("python t.py {lr} {rl}", None, "has {rl}"),
        ("python t.py", None, "never gets the choice lr"),
        ("python absent.py {lr}", None, "no absent.py"),
        ("python 't.py {lr}", None, "closing quotation"),
        ("python t.py {lr}", {"loss": "loss .*"}, "brackets"),
        ("python t.py {lr}", {"los": "loss (.*)"}, "no metric 'loss'"),
    ],
)
def test_a_wrong_command_is_refused_before_any_trial(write, command, metrics, words):
    write(ECHO, "t.py")
    with pytest.raises(InputError, match=words):
        rows({"lr": tune.choice([1])}, command, metrics)


@pytest.mark.slow
def test_on_ray_the_last_step_may_still_save_its_model(write, cli, tmp_path):
    write(SPAWNS + "    open('model', 'w').write(sys.argv[1])", "t.py")
    write(f"""
        from ray import tune
        from raynas import ASHA, Grid, Search
        from trials import Command
        trial = Command("python t.py {{x}} {tmp_path / "pids"}")
        space = dict(x=tune.choice([0.1, 0.11, 0.12, 0.13, 100]))
        search = Search(space, trial, strategy=Grid(), scheduler=ASHA(3), minimize="loss")
    """)
    assert cli("check", "config.py").status == cli("search", "config.py").status == 0
    assert Path("runs/config/trials/1/model").read_text() == "0.1"
    assert all_end(tmp_path / "pids")
