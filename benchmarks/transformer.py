"""DistilBERT under `shrink`, on SST-2: analysis, the largest member, scoring and latency.

The plain loop builds each candidate, and runs it on batches in the file's order that are padded to
their longest sentence. It gets the best of three batch sizes, and takes turns with the search.
"""

import argparse
import os
import random
import resource
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from raynas import NSGA2, Latency, Search
from raynas.latency import profiling, timing
from raynas.latency.predictor import Predictor
from searchspaces import shrink
from trials import Subnet, texts
from trials.data.text_files import read_examples
from trials.scoring.scorer import Scorer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SST2 = Path(os.environ.get("RAYNAS_TEST_DATA", "../shared/data"), "text", "sst2")


def padded_batches(size):
    tokenizer, examples = AutoTokenizer.from_pretrained(NAME), read_examples(SST2 / "dev.tsv")
    sentences = [example.texts[0] for example in examples]
    parts = (sentences[at : at + size] for at in range(0, len(sentences), size))
    batches = [tokenizer(part, padding=True, return_tensors="pt") for part in parts]
    names = "input_ids", "attention_mask"
    labels = torch.tensor([int(example.label) for example in examples])
    return [{name: batch[name] for name in names} for batch in batches], labels


@torch.no_grad()
def logits_of(network, batches, names):
    def completed(batch):
        return {name: batch.get(name, torch.zeros_like(batch["input_ids"])) for name in names}

    return torch.cat([network(**completed(batch)).logits for batch in batches])


def timed(work):
    started = time.process_time()
    return work(), time.process_time() - started


def scoring(space, data, names, arguments):
    def plain(arch, batches, labels):
        logits = logits_of(space.build(arch).eval(), batches, names)
        return float((logits.argmax(1) == labels).double().mean())

    small = dict.fromkeys(space.largest, 0.25)
    sizes = {size: padded_batches(size) for size in (8, 16, 64)}
    best = min(sizes, key=lambda size: timed(lambda: plain(small, *sizes[size]))[1])
    score, own, compared = Scorer.__call__, [], []

    def in_turns(scorer, candidate):
        result, seconds = timed(lambda: score(scorer, candidate))
        own.append(seconds)
        if len(own) % arguments.every == 0:
            accuracy, other = timed(lambda: plain(candidate.config, *sizes[best]))
            compared.append((space.cost(candidate.config)["macs"], other))
            assert abs(accuracy - result.metrics["accuracy"]) < 1e-9, candidate
        return result

    Scorer.__call__ = in_turns
    trial, goal = Subnet(data, weights=space.weights), {"maximize": "accuracy", "minimize": "macs"}
    search = Search(space, trial, strategy=NSGA2(10), samples=arguments.samples, **goal)
    with tempfile.TemporaryDirectory() as folder:
        rows = search.run(Path(folder, "run"), inline=True).rows
    per_mac = sum(seconds for _, seconds in compared) / sum(macs for macs, _ in compared)
    loop = per_mac * sum(row["macs"] for row in rows)
    print(
        f"Scoring {len(rows)} candidates takes {sum(own):.0f} s, and {loop:.0f} s in a plain loop "
        f"with batches of {best}, scaled by MACs from {len(compared)} of them with equal scores: "
        f"{loop / sum(own):.2f} times"
    )


def latency(space, arguments):
    with tempfile.TemporaryDirectory() as folder:
        predictor = Predictor("latency_ms", Latency(), space, Path(folder))
        predictor.prepare()
    spec, rng, ratios = predictor.instances.spec, random.Random(1), {}
    watch = timing.Stopwatch(profiling.reference_model(predictor.instances, Latency()), Latency())
    for config in (space.largest, *(space.sample(rng).config for _ in range(arguments.files - 1))):
        file = timing.exported(space.build(config).eval(), spec, Latency())
        ratios[predictor(config)] = watch.ratio(file, 1.5)
    errors = [abs(predicted / (x * watch.reference_ms) - 1) for predicted, x in ratios.items()]
    times = [x * watch.reference_ms for x in ratios.values()]
    print(
        f"{len(errors)} exported files take {min(times):.1f} to {max(times):.1f} ms at "
        f"{spec.length} tokens. Predictions are off by {statistics.median(errors):.1%} at the "
        f"median, and {max(errors):.1%} at worst"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["largest", "scoring", "latency"])
    parser.add_argument("--samples", type=int, default=30)
    parser.add_argument("--every", type=int, default=6, help="candidates for one in the plain loop")
    parser.add_argument("--files", type=int, default=8)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model = AutoModelForSequenceClassification.from_pretrained(NAME, use_kernels=False)
    data = texts(SST2 / "train.tsv", SST2 / "dev.tsv", tokenizer=NAME)
    started = time.perf_counter()
    space = shrink(model, data=data, precisions=["fp32"], widths=(0.25, 0.5, 0.75))
    choices, seconds = len(space.choices), time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"shrink finds {choices} choices in {seconds:.1f} s. The process peaks at {peak:.1f} GB")
    names = [spec.name for spec in data.inputs]
    if "largest" in arguments.parts:
        (batches, labels), largest = padded_batches(16), space.build(space.largest).eval()
        found, wanted = logits_of(largest, batches, names), logits_of(model, batches, batches[0])
        accuracy, gap = (found.argmax(1) == labels).double().mean(), (found - wanted).abs().max()
        print(f"The largest member has {accuracy:.2%}, and the model's logits within {gap:.1e}")
    if "scoring" in arguments.parts:
        scoring(space, data, names, arguments)
    if "latency" in arguments.parts:
        latency(space, arguments)


if __name__ == "__main__":
    main()
