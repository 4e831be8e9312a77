"""Runs that releases have made, each interrupted. Every later release must take them as they are.

Their CSV files are what the release that made them read from their journals.
"""

import csv
import json
import shutil
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch

from raynas import Results
from raynas.storage.directory import FORMAT

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
RUNS = sorted(HERE.glob("format*/*/"))
KINDS = {"supernet", "asha", "pbt", "shrink", "latency", "lookup", "own"}
WITH_NETWORKS = [path for path in RUNS if path.name not in ("lookup", "own")]


def name_of(path):
    return f"{path.parent.name}-{path.name}"


@pytest.fixture(params=RUNS, ids=name_of)
def run(request):
    return shutil.copytree(request.param, Path("copied"))


def as_text(rows):
    return [{key: str(value) for key, value in row.items()} for row in rows]


def recorded(path):
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else ()
    return [{key: cell for key, cell in row.items() if cell} for row in rows]


def untimed(rows):
    return [{k: x for k, x in row.items() if "latency" not in k} for row in rows]


def work(results):
    rows = results.rows + results.final
    return len(rows) + sum("measured_latency_ms" in row for row in rows)


def test_this_format_has_its_runs():
    assert {path.name for path in HERE.glob(f"format{FORMAT}/*")} == KINDS


def test_it_opens(run, cli):
    results = Results.load(run)
    assert as_text(results.rows) == recorded(run / "results.csv") != []
    assert as_text(results.front) == recorded(run / "front.csv")
    assert as_text(results.final) == recorded(run / "final.csv")
    assert cli("show", run, "--plot", "front.svg").status == 0


@pytest.mark.parametrize("run", WITH_NETWORKS, ids=name_of, indirect=True)
def test_its_best_network_is_exported_and_earns_its_recorded_score(run, cli, data):
    best = (recorded(run / "final.csv") or recorded(run / "front.csv"))[0]
    assert cli("export", run, "-o", "best.onnx").status == 0
    inputs, targets = next(data.valid.in_order(360, torch.device("cpu")))
    (logits,) = onnxruntime.InferenceSession("best.onnx").run(None, {"input": inputs.numpy()})
    accuracy = (logits.argmax(1) == targets.numpy()).mean()
    assert accuracy == pytest.approx(float(best["accuracy"]), abs=0.003)  # One image.
    assert accuracy > 0.3


def test_it_goes_on_from_its_checkpoints_and_repeats_nothing(run, cli):
    before, journal = Results.load(run), (run / "journal.jsonl").read_bytes()
    command = "search", run / "config.py", "--out", run, "--inline"
    if json.loads((run / "run.json").read_text())["format"] < FORMAT:
        asked = cli(*command)
        assert (asked.status, "--changed keep" in asked.err) == (2, True)
        assert (run / "journal.jsonl").read_bytes() == journal
    done = cli(*command, "--changed", "keep")  # Installed packages may be others, too.
    assert (done.status, "Training the super-net" in done.err) == (0, False), done.err
    after = Results.load(run)
    assert untimed(after.rows)[: len(before.rows)] == untimed(before.rows)
    assert work(after) > work(before)
    assert {row["status"] for row in after.rows + after.final} <= {"ok", "pruned"}
    longer = (run / "journal.jsonl").read_bytes()
    assert longer.startswith(journal)
    steps = [e for e in map(json.loads, longer.splitlines()) if e["event"] == "step"]
    assert len({(e["trial"], e["step"]) for e in steps}) == len(steps)
    again = cli(*command)
    assert (again.status, "Training" in again.err) == (0, False), again.err
    assert Results.load(run).rows == after.rows


def test_a_newer_format_is_refused_by_every_command_and_left_alone(cli):
    run = shutil.copytree(RUNS[0], Path("copied"))
    (run / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    files = {path: path.read_bytes() for path in run.rglob("*.*")}
    for command in (
        *([name, run] for name in ("show", "watch", "stats", "audit")),
        *([name, run / "config.py", "--out", run] for name in ("search", "train", "check")),
        ["export", run, "-o", "best.onnx"],
        ["table", "top", run],
    ):
        done = cli(*command)
        assert (done.status, f"has format {FORMAT + 1}" in done.err) == (2, True), command
    assert {path: path.read_bytes() for path in run.rglob("*.*")} == files


PROJECT = """
import torch
from layers import model
from raynas import Search
from trials import Data, Train

search = Search({}, Train(Data(torch.load("data.pt")), 1, model=model), maximize="accuracy")
"""


@pytest.fixture
def project(cli, write, monkeypatch):
    """A run whose config needs a module and a file beside it."""
    write(PROJECT, "old/config.py")
    write("import torch\ndef model(config):\n    return torch.nn.Linear(2, 2)", "old/layers.py")
    torch.save((torch.randn(40, 2), torch.arange(40) % 2), "old/data.pt")
    with monkeypatch.context() as patch:
        patch.chdir("old")
        patch.setattr(sys, "path", list(sys.path))
        assert cli("search", "config.py", "--inline").status == 0
    del sys.modules["layers"]
    return Path("old")


def test_a_moved_project_exports_from_anywhere(project, cli):
    project.rename("new")
    assert cli("export", "new/runs/config", "-o", "best.pt").status == 0


def test_a_copied_project_uses_its_own_files(project, cli):
    shutil.copytree(project, "new")
    (project / "layers.py").write_text("raise SystemExit('the old one')")
    assert cli("export", "new/runs/config", "-o", "best.pt").status == 0


def test_a_run_moved_out_of_its_project_finds_that_or_else_looks_here(project, cli):
    (project / "runs" / "config").rename("archived")
    assert Results.load("archived").model(Results.load("archived").best).in_features == 2
    del sys.modules["layers"]
    project.rename("gone")
    done = cli("export", "archived", "-o", "best.pt")
    assert (done.status, "No module named 'layers'" in done.err) == (0, True)
    assert "not scored again" in done.out
    assert "Put what its config needs into" in cli("audit", "archived").err
    for name in ("layers.py", "data.pt"):
        shutil.copy(Path("gone", name), name)
    assert "On the validation data it has" in cli("export", "archived", "-o", "best.pt").out
