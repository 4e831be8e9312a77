"""Networks with several inputs, lengths that vary, and outputs that are not one tensor."""

import json
import random
from collections import namedtuple
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from raynas import Grid, InputError, Random, Results, Search, Stage, space
from raynas.networks.export import export
from searchspaces import shrink, transformer
from trials import Data, Proxy, Subnet, Supernet, Train, texts
from trials.scoring import scorer

RNG = random.Random(0)
ROWS = [[RNG.randrange(7, 97) for _ in range(RNG.randint(2, 12))] for _ in range(240)]
LABELS = [place % 2 for place in range(len(ROWS))]
for row, label in zip(ROWS, LABELS, strict=True):
    row[RNG.randrange(len(row))] = 5 + label  # The token that gives the label away.
IDS = pad_sequence([torch.tensor(row) for row in ROWS], batch_first=True)
MASK, Y = (IDS > 0).long(), torch.tensor(LABELS)
RAGGED = {"input_ids": ROWS, "attention_mask": [[1] * len(row) for row in ROWS]}


class Bag(nn.Module):
    """Without a mask, it averages over any padding too."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(97, 16), nn.Linear(16, 2)

    def forward(self, input_ids, attention_mask=None):
        weights = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        x = (self.embed(input_ids) * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)
        return self.head(x)


def trained(data, model, epochs=1, **settings):
    settings = {"optimizer": "adamw", "lr": 0.05, "batch": 16} | settings
    trial = Train(data, epochs, model=lambda config: model(), **settings)
    results = Search({}, trial, minimize="loss", samples=1).run("run", inline=True)
    return results.best, results.model(results.best)


@torch.no_grad()
def loss_one_by_one(forward, rows=ROWS[200:], labels=Y[200:]):
    outputs = torch.cat([forward(torch.tensor([row])) for row in rows])
    return float(functional.cross_entropy(outputs, labels))


def as_dicts(part):
    pairs = zip(ROWS[part], LABELS[part], strict=True)
    return [
        {"text": "words", "idx": n, "attention_mask": [1] * len(x), "input_ids": x, "labels": y}
        for n, (x, y) in enumerate(pairs)
    ]


FORMS = {
    "ragged rows": lambda part: (ROWS[part], Y[part]),
    "ragged dict": lambda part: ({k: x[part] for k, x in RAGGED.items()}, LABELS[part]),
    "padded dict": lambda part: ({"attention_mask": MASK[part], "input_ids": IDS[part]}, Y[part]),
    "padded tuple": lambda part: ((IDS[part].numpy(), MASK[part].bool()), Y[part]),
    "pandas": lambda part: (
        {
            "input_ids": pd.Series(IDS[part].tolist()),
            "attention_mask": pd.Series(list(MASK[part].numpy())),
        },
        pd.Series(LABELS[part]),
    ),
    "TensorDataset": lambda part: TensorDataset(IDS[part], MASK[part], Y[part]),
    "Dataset of dicts": as_dicts,
    "Dataset of ragged pairs": lambda part: list(
        zip(map(torch.tensor, ROWS[part]), Y[part], strict=True)
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_a_score_is_that_of_each_example_alone_without_padding(form):
    data = Data(FORMS[form](slice(200)), FORMS[form](slice(200, None)))
    assert data.vocabulary == 97
    row, network = trained(data, Bag, epochs=8)
    assert row["loss"] == pytest.approx(loss_one_by_one(network), rel=1e-4)
    assert row["accuracy"] > 0.8


def test_inputs_that_came_padded_stay_so_for_a_network_that_needs_their_length():
    class Flat(nn.Linear):
        def forward(self, ids, mask):
            return super().forward(ids * mask / 97)

    row, network = trained(
        Data(((IDS, MASK), Y), ((IDS[:9], MASK[:9]), Y[:9])), lambda: Flat(12, 2)
    )
    expected = functional.cross_entropy(network(IDS[:9], MASK[:9]), Y[:9])
    assert row["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_training_batches_are_padded_by_like_length_and_hold_each_example_once():
    train = Data((RAGGED, LABELS)).for_network(Bag().eval()).train
    batches = train.training_batches(torch.randperm(len(train)), 12)
    assert sorted(torch.cat(batches).tolist()) == list(range(len(train)))
    masks = [x["attention_mask"] for x, _ in train.batches(batches, torch.device("cpu"))]
    assert 0.9 < sum(x.sum() for x in masks) / sum(x.numel() for x in masks) < 1


Pair = namedtuple("Pair", "features logits")


class Returning(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.body, self.head, self.pack = nn.Linear(12, 8), nn.Linear(8, 2), pack

    def forward(self, x):
        return self.pack(features := self.body(x), self.head(features))


@pytest.mark.parametrize(
    ("pack", "loss"),
    [
        (lambda features, scores: (features, scores, None), None),
        (lambda features, scores: {"hidden": features, "scores": scores}, nn.CrossEntropyLoss()),
        (Pair, lambda outputs, y: functional.cross_entropy(outputs.logits, y)),
        (
            lambda features, scores: (scores, -scores),
            lambda x, y: functional.cross_entropy(x[0], y),
        ),
    ],
)
@pytest.mark.slow
def test_the_scores_are_found_among_several_outputs(pack, loss):
    x = IDS / 97
    row, network = trained(Data((x, Y), (x[:30] + 1, Y[:30]), loss=loss), lambda: Returning(pack))
    expected = functional.cross_entropy(network.head(network.body(x[:30] + 1)), Y[:30])
    assert row["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_further_outputs_may_have_any_shape():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(97, 4), nn.LSTM(4, 2, 2, batch_first=True)

        def forward(self, ids):
            x, state = self.lstm(self.embed(ids))
            return {"logits": x[:, -1].squeeze(), "state": state, "attention": x @ x.mT}

    rows = [ROWS[0] * 9, *ROWS[200:]]  # The first is alone in its batch.
    data = Data((ROWS[:40], Y[:40]), (rows, Y[199:]))
    row, network = trained(data, Recurrent)
    loss = loss_one_by_one(lambda ids: network(ids)["logits"][None], rows, Y[199:])
    assert row["loss"] == pytest.approx(loss, rel=1e-4)


def test_scores_of_tokens_with_the_classes_first_are_refused():
    data = Data((ROWS, [[token % 2 for token in row] for row in ROWS]))
    with pytest.raises(InputError, match="with the classes on the last axis"):
        data.loss(torch.zeros(8, 2, 12), data.train.targets()[:8])


def test_an_augmentation_or_a_length_that_has_no_effect_is_reported(capsys):
    class Dropping(list):
        def __getitem__(self, at):
            return torch.tensor(ROWS[at]) * (torch.rand(len(ROWS[at])) > 0.2), LABELS[at]

    Data(FORMS["Dataset of ragged pairs"](slice(None)))
    assert "one draw" not in capsys.readouterr().err
    Data(Dropping(ROWS))
    assert "one draw" in capsys.readouterr().err
    with pytest.raises(InputError, match="length is for inputs whose lengths vary"):
        Data((IDS, Y), length=8)


def test_unclear_outputs_and_broadcasts_within_them_are_refused():
    data, outputs = Data((IDS / 97, Y)), (torch.zeros(4, 2), torch.ones(4, 2))
    with pytest.raises(InputError, match=r"0: \[batch, 2\], 1: \[batch, 2\].*as `logits`"):
        data.loss(outputs, Y[:4])
    data = Data((IDS / 97, Y / 3), loss=lambda outputs, y: (outputs["mean"] - y).square().mean())
    with pytest.raises(InputError, match="the loss broadcasts"):
        data.loss({"mean": torch.zeros(4, 1)}, Y[:4] / 3)


def test_a_label_for_each_token(tiny):
    labels = [[token % 2 for token in row] for row in ROWS]
    data = Data(
        *(
            ({k: x[at] for k, x in RAGGED.items()}, labels[at])
            for at in (slice(200), slice(200, 205))
        )
    )
    row, network = trained(data, lambda: tiny("bert", "Token"), lr=1e-3)
    scores = torch.cat([network(torch.tensor([ids])).logits[0] for ids in ROWS[200:205]])
    wanted = torch.tensor([label for each in labels[200:205] for label in each])
    assert row["loss"] == pytest.approx(functional.cross_entropy(scores, wanted).item(), rel=1e-4)
    assert row["accuracy"] == pytest.approx(float((scores.argmax(1) == wanted).float().mean()))


def test_mean_iou_is_scikit_learns_over_the_pixels_that_have_a_class():
    masks = torch.randint(4, (6, 5, 7), generator=torch.Generator().manual_seed(0))
    data = Data((torch.randn(6, 3, 5, 7), masks), 0.5, loss=nn.CrossEntropyLoss(ignore_index=3))
    scores = torch.randn(6, data.classes, 5, 7) + 2 * functional.one_hot(
        masks % 3, data.classes
    ).movedim(3, 1)
    counted = masks != 3
    expected = jaccard_score(
        masks[counted], scores.argmax(1)[counted], labels=[0, 1, 2], average="macro"
    )
    assert data.metrics["mean_iou"]({"out": scores, "aux": -scores}, masks) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (({"input_ids": ROWS, "words": ["a"] * 240}, Y), "the input words must hold numbers"),
        (({"input_ids": ROWS[:9]}, Y), "the input input_ids has 9 examples, and there are 240"),
        (([[1], [], [1, 2]], [0, 1, 0]), "the input is empty in example 1"),
        ([{"input_ids": [1, 2]}] * 3, "needs the key labels, and this has input_ids"),
        ([("a sentence", 0)] * 3, r"For sentences, use texts\(...\)"),
    ],
)
def test_bad_inputs_are_named(train, message):
    with pytest.raises(InputError, match=message):
        Data(train)


def split_data(**settings):
    form = FORMS["ragged dict"]
    return Data(form(slice(200)), form(slice(200, None)), **settings)


@pytest.mark.parametrize("race", [False, True])
@pytest.mark.slow
def test_a_space_passes_a_mask_through_its_stages(race, monkeypatch):
    data, uncached = split_data(), []
    whole = scorer.Scorer._network
    monkeypatch.setattr(scorer.Scorer, "_network", lambda *x: uncached.append(x) or whole(*x))
    trial = Subnet(data, weights=Supernet(12, optimizer="adamw", lr=0.02, batch=16), race=race)
    goal = {"maximize": "accuracy", "minimize": "macs"}
    search = Search(transformer(width=16, layers=1), trial, strategy=Grid(), **goal)
    results = search.run("run", inline=True)
    assert len(uncached) == len(results.front)  # Only to save them. All were scored by stages.
    assert results.best["accuracy"] > 0.8
    for row in results.front:
        assert row["loss"] == pytest.approx(loss_one_by_one(results.model(row)), rel=1e-4)


def test_costs_are_for_the_median_length_or_a_stated_one():
    @space
    def plain(choose):
        yield Stage("embed", nn.Embedding, 97, 8)
        yield Stage("mix", nn.Linear, 8, width := choose("width", [2, 4]))
        yield Stage("pool", Pool, width)

    class Pool(nn.Linear):
        def __init__(self, width):
            super().__init__(width, 2)

        def forward(self, x):
            return super().forward(x.amax(1))

    median = sorted(map(len, ROWS[200:]))[19]
    for length, expected in ((None, median), (64, 64)):
        data = Data((ROWS[:200], Y[:200]), (ROWS[200:], Y[200:]), length=length)
        search = Search(plain(), Proxy(data, "synflow"), minimize="macs", strategy=Grid())
        assert search.run(f"run{length}", inline=True).best["macs"] == expected * 16 + 4


def test_proxies_take_named_inputs():
    search = Search(
        transformer(width=16, layers=1),
        Proxy(split_data()),
        maximize="snip",
        first=["21"],
        samples=1,
    )
    assert search.run("run", inline=True).best["synflow"] > 0


CONFIG = """
from transformers import AutoModelForSequenceClassification
from raynas import Random, Search
from searchspaces import shrink
from trials import Subnet, texts

data = texts("train.csv", "valid.csv", tokenizer="model")
model = AutoModelForSequenceClassification.from_pretrained("model", use_kernels=False)
space = shrink(model, data=data, precisions=["fp32"])
trial = Subnet(data, weights=space.weights)
search = Search(space, trial, strategy=Random(), minimize=["loss", "macs"], samples=4)
"""
NAMES = {"id2label": {0: "YES", 1: "NO"}, "label2id": {"YES": 0, "NO": 1}}


def sentences(tokenizer, part):
    return [tokenizer.decode(row) for row in ROWS[part]], [("yes", "no")[y] for y in LABELS[part]]


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
@pytest.mark.slow
def test_a_shrunk_model_is_exported_as_a_replacement(kind, tiny, tokenizer, cli, write):
    (model := tiny(kind, **NAMES)).save_pretrained("model")
    tokenizer.save_pretrained("model")
    for name, part in (("train", slice(200)), ("valid", slice(200, None))):
        lines = map(",".join, zip(*sentences(tokenizer, part), strict=True))
        Path(f"{name}.csv").write_text("\n".join(["text,label", *lines]))
    assert cli("search", write(CONFIG), "--inline").status == 0
    results = Results.load("runs/config")
    batch = tokenizer(sentences(tokenizer, slice(200, None))[0], padding=True, return_tensors="pt")
    # The model numbers the labels against the alphabet.
    expected = model(**batch, labels=Y[200:]).loss.item()
    assert results.original["loss"] == pytest.approx(expected, rel=1e-4)

    row = results.front[-1]
    own = results.own_model(row)
    assert (type(own), own(**batch, labels=Y[200:]).loss.item()) == (
        type(model),
        pytest.approx(row["loss"], rel=1e-4),
    )
    assert cli("stats", "runs/config").status == 0
    Path("train.csv").unlink()  # From here on, the network comes from its stored graph.
    done = cli("export", "runs/config", "--arch", row["arch"], "-o", "small.onnx")
    assert "attention_mask as int64 of shape (N, length)" in done.out, done.err
    session = onnxruntime.InferenceSession("small.onnx")
    inputs = [(x.name, x.type, x.shape) for x in session.get_inputs()]
    names = ["input_ids", "attention_mask", "token_type_ids"]
    assert inputs == [(name, "tensor(int64)", ["batch", "length"]) for name in names]
    for given in (batch, tokenizer(["good " * 60], return_tensors="pt")):
        (logits,) = session.run(["logits"], {name: x.numpy() for name, x in given.items()})
        assert np.allclose(logits, own(**given).logits.detach(), atol=1e-4)
    notes = session.get_modelmeta().custom_metadata_map
    assert json.loads(notes["classes"]) == ["YES", "NO"]
    assert json.loads(notes["preprocessing"])["max_length"] == 128
    assert cli("profile", "small.onnx").status == 0


def test_a_model_that_is_trained_gets_its_own_labels_and_others_are_not_guessed(tiny, tokenizer):
    train, valid = sentences(tokenizer, slice(200)), sentences(tokenizer, slice(200, None))
    row, network = trained(
        texts(train, valid, tokenizer=tokenizer), lambda: tiny("bert", **NAMES), lr=1e-4
    )
    batch = tokenizer(valid[0], padding=True, return_tensors="pt")
    assert row["loss"] == pytest.approx(network(**batch, labels=Y[200:]).loss.item(), rel=1e-4)
    data = texts((train[0], ["up", "down"] * 100), tokenizer=tokenizer)
    shrunk = shrink(tiny("bert", **NAMES), data=data)
    with pytest.raises(InputError, match="the labels down, up, and the model YES, NO"):
        Search(shrunk, Subnet(data, weights=shrunk.weights), minimize="loss").run(
            "other", inline=True
        )


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0, 2], [0, 2]),
        (["LABEL_2", "LABEL_1"], [2, 1]),
        ([3, 1, 2], [2, 0, 1]),
        (["bad", "good", "fair"], None),
    ],
)
def test_labels_for_a_model_whose_classes_have_no_names(labels, expected, tiny, tokenizer):
    some = sentences(tokenizer, slice(len(labels)))[0], labels
    data = texts(some, some, tokenizer=tokenizer)
    model = tiny("distilbert", num_labels=3)
    if expected:
        assert data.for_network(model).valid.targets().tolist() == expected
        return
    shrunk = shrink(model, data=data)
    with pytest.raises(InputError, match="and the model 0, 1, 2"):
        Search(shrunk, Subnet(data, weights=shrunk.weights), minimize="loss").run(
            "run", inline=True
        )


@pytest.mark.slow
def test_a_shrunk_transformer_is_fine_tuned_and_finished(tiny):
    data = split_data()
    search = Search(
        shrink(tiny("distilbert"), data=data, widths=[0.5], precisions=["fp32"]),
        Subnet(data, weights=Supernet(1, batch=50)),
        strategy=Random(),
        minimize=["loss", "macs"],
        samples=2,
        finish=Train(data, 1, inherit=True, optimizer="adamw"),
        finalists=1,
    )
    results = search.run("run", inline=True)
    network = results.model(results.final[0])
    loss = loss_one_by_one(lambda ids: network(ids, torch.ones_like(ids)).logits)
    assert results.final[0]["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.slow
def test_an_input_that_the_model_does_not_read_may_be_given_or_not(tiny, tokenizer):
    """BERT's tokenizer gives token types, which DistilBERT has no use for."""
    model, data = tiny("distilbert"), texts(sentences(tokenizer, slice(50)), tokenizer=tokenizer)
    shrunk = shrink(model, data=data)
    network, spec = shrunk.build(shrunk.largest).eval(), shrunk.family.inputs
    assert list(shrunk.largest)[:2] == ["layer_0_attention", "layer_0_ffn"]
    export(network, spec.made_up(3), Path("net.onnx"), {}, spec=spec)
    session = onnxruntime.InferenceSession("net.onnx")
    batch = tokenizer(["good w1"], return_tensors="pt")
    assert [x.name for x in session.get_inputs()] == ["input_ids", "attention_mask"]
    expected = model(**batch).logits.detach()
    for names in (list(batch), ["input_ids", "attention_mask"]):
        assert torch.allclose(network(**{k: batch[k] for k in names}).logits, expected, atol=1e-4)
        (logits,) = session.run(None, {k: batch[k].numpy() for k in names})
        assert np.allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
@pytest.mark.slow
def test_torch_files_take_the_inputs_by_name_at_any_length(suffix, tiny):
    data, model = split_data(), tiny("distilbert")
    data = data.for_network(model)
    export(model, data.valid.example(3), Path(f"net{suffix}"), {}, spec=data.inputs)
    loaded = torch.jit.load("net.pt") if suffix == ".pt" else torch.export.load("net.pt2").module()
    inputs = {"attention_mask": MASK[:5].repeat(1, 2), "input_ids": IDS[:5].repeat(1, 2)}
    assert torch.allclose(loaded(**inputs)["logits"], model(**inputs).logits, atol=1e-4)
