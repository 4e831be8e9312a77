"""A shrunk ResNet-18 against the fine-tuned original and against Torch-Pruning, on class folders.

The shrunk network has `--shared` epochs in the super-net and `--alone` by itself. The original and
the uniformly pruned one each have as many epochs in all, with the same optimiser. Of the front, the
network is taken that has the best validation accuracy at twice the original's speed; the test split
chooses nothing. The pruned one is the widest that is as fast, give or take 5%. Latency is the
median at batch 1 on one thread of ONNX Runtime, with the files timed in turns.
"""

import argparse
import copy
import io
import shutil
import statistics
import tempfile
import threading
import time
import warnings
from pathlib import Path

import onnxruntime
import psutil
import timm
import torch
import torch_pruning

import raynas
from raynas import Search
from searchspaces import shrink
from trials import Subnet, Supernet, Train, image_folder

SPEED_UP = 2.1  # The margin is for the noise of timing.
TUNING = {"optimizer": "adamw", "warmup": 0.2}


def session(network, shape):
    file, options = io.BytesIO(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with warnings.catch_warnings(action="ignore"):  # The older exporter takes a tenth of the time.
        torch.onnx.export(network.eval(), torch.zeros(1, *shape), file, dynamo=False)
    return onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])


def latencies_ms(sessions, rounds):
    times = [[] for _ in sessions]
    for _ in range(rounds):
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


class Memory(threading.Thread):
    """The peak of this process and its children together, with shared pages counted once."""

    peak = 0

    def run(self):
        while True:
            total = 0
            for process in (me := psutil.Process(), *me.children(recursive=True)):
                try:
                    total += process.memory_full_info().pss
                except psutil.Error:
                    continue
            self.peak = max(self.peak, total)
            time.sleep(3)


def compare(arguments, folder):
    images, cost, inline = arguments.images, arguments.cost, arguments.inline
    if images.is_file():
        shutil.unpack_archive(images, images := folder / "images")
    data = image_folder(images, size=arguments.size, crop=2)
    shape, rounds = data.shape, arguments.rounds

    def trained(name, space, epochs, **how):
        started = time.monotonic()
        search = Search(space, Train(data, epochs, **TUNING, **how), maximize="accuracy")
        results = search.run(folder / name, inline=True)
        network = session(results.model(results.best), shape)
        return results.best, network, time.monotonic() - started

    memory = Memory(daemon=True)
    memory.start()
    started = time.monotonic()
    space = shrink(timm.create_model("resnet18.a1_in1k", pretrained=True), shape=shape)
    results = Search(
        space,
        Subnet(data, weights=Supernet(arguments.shared, start=space.weights), calibrate=500),
        costs={cost: raynas.Latency()} if cost == "latency_ms" else None,
        maximize="accuracy",
        minimize=cost,
        samples=arguments.samples,
    ).run(folder / "search", inline=inline)
    seconds = time.monotonic() - started
    print(f"Shrinking, the super-net and the search: {seconds:.0f} s, {memory.peak / 1e9:.1f} GB")

    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=data.classes)
    whole, fitted = session(model, shape), results._trained._plan.space
    print(f"The original's validation accuracy in the super-net: {results._original['accuracy']}")
    for row in results.front:
        ours = session(fitted.build(row), shape)
        slow, fast = latencies_ms([whole, ours], rounds)
        print(f"  validation accuracy {row['accuracy']:.3f} at {slow / fast:.2f} times the speed")
        if slow / fast >= SPEED_UP:
            break
    print(f"Taken: {row['arch']}")
    for ratio in (twentieths / 20 for twentieths in range(3, 18)):
        uniform = pruned(model, shape, ratio)
        theirs, fast = latencies_ms([session(uniform, shape), ours], rounds)
        if theirs <= 1.05 * fast:
            break

    epochs, only = arguments.shared + arguments.alone, {name: [row[name]] for name in space.largest}
    found = {
        "original": trained("original", {}, epochs, model=lambda _: model),
        "shrunk": trained("shrunk", space.only(**only), arguments.alone, inherit=results.path),
        f"pruned by {ratio:.0%}": trained("pruned", {}, epochs, model=lambda _: uniform),
    }
    timed = latencies_ms([network for _, network, _ in found.values()], 3 * rounds)
    print("\n| Network | Validation | Test | Latency, ms | Speed | Its own training, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for (name, (row, _, seconds)), ms in zip(found.items(), timed, strict=True):
        scores = f"{row['accuracy']:.1%} | {row['test_accuracy']:.1%}"
        print(f"| {name} | {scores} | {ms:.2f} | {timed[0] / ms:.2f} | {seconds:.0f} |")
    print(f"\nIn all: {time.monotonic() - started:.0f} s, at most {memory.peak / 1e9:.1f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="train/ and test/, in a folder or an archive")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--shared", type=int, default=3, help="epochs of the super-net")
    parser.add_argument("--alone", type=int, default=3, help="epochs of the chosen network")
    parser.add_argument("--samples", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=5, help="of 20 timings each")
    parser.add_argument("--cost", default="latency_ms", choices=["latency_ms", "macs", "params"])
    parser.add_argument("--inline", action="store_true", help="search without Ray")
    parser.add_argument("--out", type=Path, help="keep the runs here, to go on from them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments, arguments.out or Path(folder))


if __name__ == "__main__":
    main()
