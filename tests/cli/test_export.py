import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from raynas import Results, SearchError
from raynas.cli import main
from raynas.networks.export import export

pytestmark = pytest.mark.slow

CONFIG = """
from pathlib import Path
from raynas import Random, Search
from searchspaces import macro
from trials import Subnet, Supernet, digits

search = Search(
    space=macro(width=int((Path(__file__).parent / "width.txt").read_text())),
    trial=Subnet(digits(), weights=Supernet(epochs=4), calibrate=500),
    strategy=Random(),
    first=["00000000", "22222222"],
    maximize="accuracy",
    minimize="macs",
    samples=5,
)
"""
CONSUMER = """
import json, sys
sys.modules.update(dict.fromkeys(["raynas", "searchspaces", "trials"]))
import numpy as np, onnxruntime, torch
inputs, outputs = np.load("inputs.npy"), {}
for file in sys.argv[1:]:
    if file.endswith(".onnx"):
        session = onnxruntime.InferenceSession(file)
        forward = lambda x: session.run(None, {"input": x})[0]
    else:
        module = torch.jit.load(file) if file.endswith(".pt") else torch.export.load(file).module()
        forward = lambda x: module(torch.from_numpy(x))
    outputs[file] = [forward(inputs[:size]).tolist() for size in (1, 7, len(inputs))]
print(json.dumps(outputs))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    (folder / "config.py").write_text(CONFIG)
    (folder / "width.txt").write_text("4")
    assert (
        main(["search", str(folder / "config.py"), "--inline", "--out", str(folder / "run")]) == 0
    )
    (folder / "config.py").unlink()
    return folder / "run"


def test_files_earn_the_journals_accuracy_in_a_process_without_raynas(cli, run, data):
    results = Results.load(run)
    files = {f"{row['arch']}.onnx": row for row in results.rows}
    files |= {"net.pt": results.rows[1], "net.pt2": results.rows[1]}
    for file, row in files.items():
        done = cli("export", run, "--arch", row["arch"], "-o", file)
        assert (done.status, "warning" in done.err) == (0, False)
        assert f"accuracy {row['accuracy']:.4f} (in the search: {row['accuracy']:.4f})" in done.out
    inputs, targets = (torch.stack(part) for part in zip(*data.valid, strict=True))
    np.save("inputs.npy", inputs.contiguous().numpy())
    outputs = json.loads(subprocess.check_output([sys.executable, "-c", CONSUMER, *files]))
    for file, row in files.items():
        expected = results.model(row)(inputs).detach().numpy()
        for logits in outputs[file]:
            assert np.abs(logits - expected[: len(logits)]).max() < 1e-4
        assert (np.argmax(outputs[file][-1], 1) == targets.numpy()).mean() == row["accuracy"]
    assert b".py" not in Path("22222222.onnx").read_bytes().replace(b".python", b"")


def test_the_best_within_a_limit_from_a_copied_run(cli, run):
    results = Results.load(shutil.copytree(run, "copy"))
    assert results.best["arch"] in cli("export", "copy", "-o", "new/best.pt").out
    cheapest = f"macs={results.rows[0]['macs']}"
    assert "00000000" in cli("export", "copy", "--at-most", cheapest, "-o", "small.pt").out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-o", "net.h5"], 2, ".onnx, .pt2, .pt"),
        (["-o", "net.pt", "--arch", "00000003"], 2, "layer7: 3 is not one of"),
        (["-o", "net.pt", "--at-most", "mac=1"], 2, "Did you mean 'macs'"),
        (["-o", "net.pt", "--at-most", "macs=1"], 1, "The nearest, 00000000"),
    ],
)
def test_bad_requests_write_nothing(cli, run, arguments, status, message):
    done = cli("export", run, *arguments)
    assert (done.status, message in done.err) == (status, True)
    assert not list(Path().iterdir())


def test_a_file_that_computes_something_else_does_not_replace_the_old_one():
    class Fickle(nn.Module):
        def forward(self, x):
            return x + int(len(x) == 2)

    Path("net.pt").write_text("old")
    with pytest.raises(SearchError, match="was not written"):
        export(Fickle(), torch.zeros(7, 2), Path("net.pt"), {})
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
