"""`raynas shrink` with its defaults, beside INT8 alone and beside Torch-Pruning with INT8.

For each target speed-up, the network is taken that has the best validation accuracy among those
measured at least so fast; the test split chooses nothing. The pruned one is the widest that is as
fast as the target, and gets the same quantiser and the same distillation. All files are then timed
in turns with the original's FP32 file, on one thread of ONNX Runtime.
"""

import argparse
import contextlib
import csv
import dataclasses
import functools
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from uniform_pruning import accuracy, distilled, pruned, recalibrated

from raynas import Latency, Results
from raynas.config import MODULE
from raynas.latency import timing
from raynas.networks import export
from raynas.storage.comparison import comparison
from trials import Data, Train
from trials.training.channels_last import in_order

DATA = Path(os.environ.get("RAYNAS_TEST_DATA", "../shared/data")).resolve()
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = 2400  # That a finalist of DistilBERT is distilled on, once.


def sst2():
    train, valid, test = (DATA / f"text/sst2/{name}.tsv" for name in ("train", "dev", "test"))
    return [DISTILBERT, "--data", train, "--valid", valid, "--test", test]


def imagenette():
    if not Path("imagenette").exists():
        shutil.unpack_archive(DATA / "images/imagenette-224.zip", "imagenette")
    splits = ["--data", "imagenette/train", "--test", "imagenette/val"]
    return ["resnet18.a1_in1k", *splits, "--size", "128"]


def nips():
    """Of every ten photographs, two are to refit on, three to choose by and five to test on."""
    if not Path("nips").exists():
        shutil.unpack_archive(DATA / "images/nips2017-dev-224.zip", "nips-flat")
        rows = csv.DictReader(Path("nips-flat/labels.csv").read_text().splitlines())
        for number, row in enumerate(rows):
            split = (["train"] * 2 + ["val"] * 3 + ["test"] * 5)[number % 10]
            (folder := Path("nips", split, row["wnid"])).mkdir(parents=True, exist_ok=True)
            Path("nips-flat", row["file"]).rename(folder / row["file"])
    return ["google/vit-base-patch16-224", "--data", "nips"]


CASES = {"distilbert": (sst2, [3, 6]), "resnet": (imagenette, [5]), "vit": (nips, [3])}


def raynas(*arguments):
    subprocess.run([sys.executable, "-m", "raynas", *map(str, arguments)], check=True)


def run_command(case):
    """Once: the folder keeps its time and memory."""
    if not (record := Path(f"{case}.json")).exists():
        started = time.monotonic()
        raynas("shrink", *CASES[case][0](), "--out", case)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
        record.write_text(json.dumps([(time.monotonic() - started) / 60, peak]))
    print("\nThe command took {:.1f} min and {:.1f} GB".format(*json.loads(record.read_text())))


class Comparison:
    def __init__(self, case):
        self.case, self.results = case, Results.load(case)
        self.plan = self.results.networks.plan
        self.model, self.family = vars(sys.modules[MODULE])["model"].eval(), self.plan.space.network
        self.data = self.plan.trial.data.for_family(self.family)
        self.spec, self.example = self.family.input_spec, in_order(self.data.valid.example(2))
        self.members = comparison(self.results.history).members
        self.original = timing.exported(self.model, self.spec, Latency())

    def speed_up(self, file, seconds=6):
        watch = timing.Stopwatch(self.original, Latency())
        return 1 / watch.ratio(timing.of_file(file, self.spec, Latency()), seconds)

    def report(self, name, file, accuracies):
        drops = [100 * (self.results.original["test_accuracy"] - x) for x in accuracies]
        each = f" ({', '.join(f'{x:.1f}' for x in drops)})" if len(drops) > 1 else ""
        scores = f"{statistics.mean(accuracies):.1%} | {statistics.mean(drops):.1f}{each}"
        print(
            f"| {name} | {self.speed_up(file):.1f} | {scores} | {len(file) / 1e6:.1f} |", flush=True
        )

    def file_of(self, results, row):
        network = results.networks.find(row)
        return network.int8_file or timing.file_of(network.module, self.spec, Latency())

    def chosen(self, target, is_trained):
        rows = [member.entry.row for member in self.members if member.gain >= target]
        alike = [row for row in rows if (row in self.results.final) == is_trained]
        return max(alike or rows, key=lambda row: row["accuracy"])

    def ours(self, target, finish, seeds):
        """The same network is trained again for each seed that the command has not run."""
        row = self.chosen(target, bool(finish))
        accuracies = [row["test_accuracy"]] if not finish or row in self.results.final else []
        file = self.file_of(self.results, row)
        for seed in range(len(accuracies), seeds if finish else 0):
            only = self.plan.search.space.only(**{k: [row[k]] for k in self.plan.space.largest})
            search = type(self.plan.search)(only, finish, maximize="accuracy", seed=seed)
            (folder := Path(f"{self.case}-{target}-{seed}")).mkdir(exist_ok=True)
            shutil.copy(Path(self.case, "refit.safetensors"), folder)
            accuracies.append(search.run(folder, inline=True).best["test_accuracy"])
        self.report(f"raynas{', distilled' if finish else ''}", file, accuracies)

    def quantised(self, network):
        quantiser = dataclasses.replace(self.family.calibration.quantiser, fp32_layers=())
        signature = export.signature_of(network, self.example, self.spec)
        file = quantiser.file(signature)
        return file, export.one_by_one(file, signature)

    def theirs(self, target, finish, seeds):
        steps = 12 if hasattr(self.model, "config") else 40  # A transformer has twelve heads.

        @functools.cache
        def is_fast(step):
            file, _ = self.quantised(pruned(self.model, self.example, step / steps))
            return self.speed_up(file, 2) >= 0.97 * target

        share = self.members[0].entry.row["macs"] / self.chosen(target, bool(finish))["macs"]
        step = round(steps * (1 - share ** (-1 if steps == 12 else -0.5)))
        while step < steps - 1 and not is_fast(step):
            step += 1
        while step > 1 and is_fast(step - 1):
            step -= 1
        network, accuracies = pruned(self.model, self.example, step / steps), []
        network = recalibrated(network, self.data)
        for seed in range(seeds if finish else 1):
            trained = network
            if finish:
                data, recipe = finish.data.for_family(self.family), finish.settled(self.family)
                trained = distilled(network, self.model, data, recipe, seed)
            file, forward = self.quantised(trained)
            accuracies.append(accuracy(forward, self.data.test))
        name = f"Torch-Pruning by {step / steps:.0%}{', distilled' if finish else ''}, INT8"
        self.report(name, file, accuracies)

    def few_sentences(self):
        data = self.data
        few = Data(data.train.sample(SENTENCES, like=data.valid), data.valid, data.test)
        return Train(few, epochs=1, distill=True, batch=32, warmup=0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("folder", type=Path, help="the runs are kept here, to go on from them")
    parser.add_argument("--seeds", type=int, default=3, help="of each training")
    parser.add_argument(
        "--distill", type=float, metavar="SPEED_UP", help="to compare with training"
    )
    parser.add_argument("--only", choices=["command", "raynas", "pruning"])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(arguments.folder):
        run_command(arguments.case)
        if arguments.only == "command":
            return
        torch.manual_seed(0)
        compared = Comparison(arguments.case)
        finish = arguments.distill and (compared.plan.search.finish or compared.few_sentences())
        print(f"The original has {compared.results.original['test_accuracy']:.1%}")
        print("| Network | Speed-up | Test accuracy | Drop, points | MB |\n|---|--:|--:|--:|--:|")
        row = next(m.entry.row for m in compared.members if m.kind == "original, int8")
        compared.report(
            "INT8 alone", compared.file_of(compared.results, row), [row["test_accuracy"]]
        )
        for target in [arguments.distill] if arguments.distill else CASES[arguments.case][1]:
            if arguments.only != "pruning":
                compared.ours(target, finish, arguments.seeds)
            if arguments.only != "raynas":
                compared.theirs(target, finish, arguments.seeds)


if __name__ == "__main__":
    main()
