"""`examples/shrink_resnet18.py`, against the fine-tuned original and against Torch-Pruning.

Of the example's front, the network is taken that has the best validation accuracy at twice the
original's measured speed; the test split chooses nothing. It is trained as a finalist is. The
original and the uniformly pruned one each get the epochs of the super-net and of a finalist
together, with the same optimiser. The pruned one is the widest that is as fast, give or take 5%.
Latency is the median at batch 1 on one thread of ONNX Runtime, with the files timed in turns.
"""

import argparse
import contextlib
import copy
import io
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import onnxruntime
import psutil
import timm
import torch
import torch_pruning

from raynas import Results, Search
from trials import Train

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "shrink_resnet18.py"
SPEED_UP = 2.1  # The margin is for the noise of timing.
ROUNDS = 10  # Of 20 timings each.


def session(network, shape):
    file, options = io.BytesIO(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with warnings.catch_warnings(action="ignore"):  # The older exporter takes a tenth of the time.
        torch.onnx.export(network.eval(), torch.zeros(1, *shape), file, dynamo=False)
    return onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])


def latencies_ms(sessions):
    times = [[] for _ in sessions]
    for _ in range(ROUNDS):
        for own, runner in zip(times, sessions, strict=True):
            (given,) = runner.get_inputs()
            inputs = {given.name: torch.randn(given.shape).numpy()}
            for run in range(25):
                started = time.perf_counter()
                runner.run(None, inputs)
                if run >= 5:  # The first fill the caches.
                    own.append(1000 * (time.perf_counter() - started))
    return [statistics.median(own) for own in times]


def pruned(model, shape, ratio):
    model = copy.deepcopy(model).eval()
    torch_pruning.pruner.MagnitudePruner(
        model,
        torch.zeros(1, *shape),
        torch_pruning.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=ratio,
        ignored_layers=[model.fc],
        round_to=8,
    ).step()
    return model


def run_example():
    """Its memory is that of all its processes together, with shared pages counted once."""
    started, peak = time.monotonic(), 0
    with subprocess.Popen([sys.executable, "-m", "raynas", "search", EXAMPLE]) as search:
        top = psutil.Process(search.pid)
        while search.poll() is None:
            with contextlib.suppress(psutil.Error):
                processes = top, *top.children(recursive=True)
                peak = max(peak, sum(process.memory_full_info().pss for process in processes))
            time.sleep(3)
    if search.returncode:
        sys.exit("The example failed")
    print(f"\nThe example: {time.monotonic() - started:.0f} s, at most {peak / 1e9:.1f} GB")


def compare():
    example, results = runpy.run_path(str(EXAMPLE)), Results.load(f"runs/{EXAMPLE.stem}")
    data, space, search = example["data"], example["space"], example["search"]
    recipe, shape = search.finish.recipe, data.shape

    def trained(name, space, epochs, **how):
        how |= {"optimizer": recipe.optimizer, "lr": recipe.lr, "warmup": recipe.warmup}
        alone = Search(space, Train(data, epochs, **how), maximize="accuracy")
        found = alone.run(f"runs/{name}", inline=True)
        return found.best, session(found.model(found.best), shape)

    original = next(row for row in results.rows if row["arch"] == space.format(space.largest))
    most = original["measured_latency_ms"] / SPEED_UP
    row = next(row for row in results.front if row["measured_latency_ms"] <= most)
    print(f"Taken: {row['arch']}")
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=data.classes)
    ours = session(results.model(row), shape)
    for ratio in (twentieths / 20 for twentieths in range(3, 18)):
        uniform = pruned(model, shape, ratio)
        theirs, fast = latencies_ms([session(uniform, shape), ours])
        if theirs <= 1.05 * fast:
            break

    epochs = search.trial.source.recipe.epochs + recipe.epochs
    only = space.only(**{name: [row[name]] for name in space.largest})
    found = {
        "original": trained("original", {}, epochs, model=lambda _: model),
        "shrunk": trained("shrunk", only, recipe.epochs, inherit=results.path),
        f"pruned by {ratio:.0%}": trained(f"pruned{ratio}", {}, epochs, model=lambda _: uniform),
    }
    timed = latencies_ms([network for _, network in found.values()])
    print("\n| Network | Validation | Test | Latency, ms | Speed |\n|---|--:|--:|--:|--:|")
    for (name, (row, _)), ms in zip(found.items(), timed, strict=True):
        scores = f"{row['accuracy']:.1%} | {row['test_accuracy']:.1%}"
        print(f"| {name} | {scores} | {ms:.2f} | {timed[0] / ms:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="train/ and test/, in a folder or an archive")
    parser.add_argument("--out", type=Path, help="keep the runs here, to go on from them")
    parser.add_argument("--only", choices=["example", "comparison"], help="one half, with --out")
    arguments = parser.parse_args()
    images = arguments.images.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(folder):
            if not (own := Path("images")).exists():
                shutil.unpack_archive(images, own) if images.is_file() else own.symlink_to(images)
            if arguments.only != "comparison":
                run_example()
            if arguments.only != "example":
                compare()


if __name__ == "__main__":
    main()
