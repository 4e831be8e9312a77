"""Where a test needs figures, a clock that counts operations stands in for the real one."""

import csv
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from ray import tune
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from raynas import InputError, Latency, Results, Search, Stage, space
from raynas.latency import profiling, timing
from raynas.latency.predictor import Predictor
from raynas.latency.stage_instances import StageInstances
from raynas.networks.export import export
from raynas.report.follower import Follower
from raynas.report.view import view
from raynas.storage.directory import RunDirectory
from raynas.trained import front_latency
from searchspaces import macro, nasbench201

CALL_MS, MS_PER_MAC = 0.25, 1e-4
CONFIG = """
from torch import nn
from raynas import Grid, Latency, Search, Stage, space
from trials import Subnet, Supernet, Train, digits

def dense(w_in, w_out):
    return nn.Sequential(nn.Linear(w_in, w_out), nn.ReLU())

@space
def mlp(choose, shape, classes):
    width = choose("width", [8, 16, 32, 64])
    yield Stage("flat", nn.Flatten)
    yield Stage("hidden", dense, 64, width)
    yield Stage("head", nn.Linear, width, classes)

search = Search(
    space=mlp(),
    trial=Subnet(digits(), weights=Supernet(epochs=1), calibrate=0),
    strategy=Grid(),
    costs={"latency_ms": Latency(runtime="torch")},
    maximize="params",
)
"""


def true_ms(width):
    return CALL_MS + MS_PER_MAC * (64 + 10) * width


@pytest.fixture
def counted(monkeypatch, brief):
    """A call takes CALL_MS and MS_PER_MAC for each multiply-add. It gives the files timed."""
    files, known = [], {}

    def warm_ms(watch, call):
        if call not in known:
            with FlopCounterMode(display=False) as counter:
                call()
            known[call] = CALL_MS + MS_PER_MAC * counter.get_total_flops() / 2
        return known[call]

    def real(network, spec, latency, *_):
        files.append(network)
        return timing.quick_network(network, spec, latency), None

    monkeypatch.setattr(timing.Stopwatch, "_warm_ms", warm_ms)
    monkeypatch.setattr(timing, "real", real)
    monkeypatch.setattr(profiling, "RIDGE", 1e-6)  # This clock has no noise to guard against.
    return files


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(profiling, "NETWORK_SECONDS", 0.001)
    monkeypatch.setattr(front_latency, "RETIMING_SECONDS", 0.001)
    monkeypatch.setattr(profiling, "STAGE_SECONDS", 0.001)
    monkeypatch.setattr(front_latency, "FILE_SECONDS", 0.001)
    monkeypatch.setattr("raynas.cli.profile.FILE_SECONDS", 0.001)


def config(latency='runtime="torch"', more=""):
    return CONFIG.replace('runtime="torch"', latency).replace(
        "    maximize", f"{more}\n    maximize"
    )


def rewrite(source, target, change):
    with open(source, newline="") as file:
        rows = [change(row) for row in csv.DictReader(file)]
    with open(target, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(filter(None, rows))


@pytest.fixture
def table(cli, write, counted):
    assert cli("profile", write(CONFIG), "-o", "table.csv").out == "table.csv\n"
    counted.clear()
    return Path("table.csv")


def halve(row):
    return row | {"latency_ms": float(row["latency_ms"]) / 2}


def test_a_search_profiles_once_and_times_its_front(cli, write, counted):
    done = cli("search", write(CONFIG), "--inline")
    assert done.err.index("Profiling") < done.err.index("Stopped after")
    results = Results.load("runs/config")
    for row in results.rows:
        assert row["latency_ms"] == pytest.approx(true_ms(row["width"]), rel=0.01)
    assert [row["width"] for row in results.rows if "measured_latency_ms" in row] == [64]
    assert results.best["measured_latency_ms"] == pytest.approx(true_ms(64), rel=1e-3)
    assert done.out.split()[1:4] == ["params", "latency_ms", "measured_latency_ms"]
    for name, tensor in results.model(results.best).state_dict().items():
        assert torch.equal(counted[-1].state_dict()[name], tensor)

    counted.clear()
    again = cli("search", "config.py", "--inline")
    assert (again.out, counted, "Profiling" in again.err) == (done.out, [], False)


def test_other_settings_get_a_new_table_and_new_measurements(cli, write, counted):
    cli("search", write(CONFIG), "--inline")
    cli("search", write(config('runtime="torch", batch=3')), "--inline")
    best = Results.load("runs/config").best
    assert best["measured_latency_ms"] == pytest.approx(true_ms(3 * 64), rel=1e-3)
    assert best["latency_ms"] == pytest.approx(true_ms(3 * 64), rel=0.01)


def test_a_limit_met_on_paper_is_checked_on_the_device(cli, write, table):
    rewrite(table, "half.csv", halve)
    more = '    at_most={"latency_ms": 0.4}, finish=Train(digits(), epochs=1), finalists=1,'
    done = cli("search", write(config('runtime="torch", table="half.csv"', more)), "--inline")
    results = Results.load("runs/config")
    assert [row["status"] for row in results.rows] == ["ok", "ok", "infeasible", "infeasible"]
    assert [(row["width"], "measured_latency_ms" in row) for row in results.front] == [(16, True)]
    assert [(row["width"], "measured_latency_ms" in row) for row in results.final] == [(16, True)]
    assert "2 left the front" in done.out
    assert "take 2 times the predicted latency_ms" in done.err
    shown = view(RunDirectory("runs/config"), Follower(results.path / "journal.jsonl").read())
    assert (shown["counts"]["infeasible"], len(shown["front"])) == (2, 1)

    refused = cli("export", "runs/config", "--arch", "width=64", "-o", "net.pt")
    predicted = results.rows[-1]["latency_ms"]
    assert (refused.status, Path("net.pt").exists()) == (1, False)
    assert f"{true_ms(64):.4g} measured and {predicted:.4g} predicted" in refused.err
    written = cli("export", "runs/config", "--arch", "width=16", "-o", "net.pt")
    assert f"{true_ms(16):.4g} measured" in written.out


def test_export_times_a_network_that_the_search_did_not(cli, write, table):
    rewrite(table, "half.csv", halve)
    more = '    at_most={"latency_ms": 0.4}, samples=1,'
    cli("search", write(config('runtime="torch", table="half.csv"', more)), "--inline")
    refused = cli("export", "runs/config", "--arch", "width=32", "-o", "net.pt")
    assert (refused.status, f"{true_ms(32):.4g} measured" in refused.err) == (1, True)


def test_with_every_member_over_the_limit_the_search_says_so(cli, write, table, counted):
    rewrite(table, "low.csv", lambda row: row | {"latency_ms": float(row["latency_ms"]) / 10})
    more = '    at_most={"latency_ms": 0.1},'
    done = cli("search", write(config('runtime="torch", table="low.csv"', more)), "--inline")
    assert done.status == 1
    assert f"width=8, has measured_latency_ms {true_ms(8):.4g} (predicted: 0.03" in done.err
    assert len(counted) == 2  # Not every network is exported that is plainly too slow.


def test_a_member_that_joins_the_front_still_has_its_weights(cli, write, table):
    rewrite(table, "half.csv", halve)
    text = config('runtime="torch", table="half.csv"', '    at_most={"latency_ms": 0.4},')
    cli("search", write(text.replace("calibrate=0", "calibrate=0, finetune=1")), "--inline")
    results = Results.load("runs/config")
    assert results.model(results.best).head.in_features == 16


def test_a_table_of_another_device_is_not_checked_here(cli, write, table, counted):
    rewrite(table, "pi.csv", lambda row: halve(row) | {"device": "Pi 5", "threads": 4})
    latency = 'runtime="torch", threads=4, table="pi.csv"'
    done = cli("search", write(config(latency, '    at_most={"latency_ms": 0.4},')), "--inline")
    best = Results.load("runs/config").best
    assert (best["width"], "measured_latency_ms" in best, counted) == (64, False, [])
    assert "on Pi 5" in done.out
    assert "raynas profile FILE.pt2 --threads 4" in done.out
    assert "raynas profile a.pt2 --threads 4" in cli("export", "runs/config", "-o", "a.pt2").out


@pytest.mark.parametrize("narrowed", [False, True])
def test_the_original_is_timed_beside_the_front(cli, write, counted, narrowed):
    model = "nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))"
    start = f"from searchspaces import shrink\nwhole = shrink({model}, shape=(1, 8, 8))\n"
    shrunk = "whole.only(**dict.fromkeys(whole.largest, [0.25, 0.5]))" if narrowed else "whole"
    text = config(more='    at_most={"latency_ms": 0.4},').replace("mlp(),", f"{shrunk},")
    done = cli("search", write(text.replace("search = ", start + "search = ")), "--inline")
    note = done.out.splitlines()[-1]
    assert note == (
        f"The original's measured_latency_ms is {true_ms(32):.4g}, and the front's files are "
        f"{true_ms(32) / true_ms(16):.1f} times as fast."
    )
    assert ("The original:" in done.out, "left the front" in done.out) == (not narrowed, False)
    shown = view(RunDirectory("runs/config"), Follower(Path("runs/config/journal.jsonl")).read())
    assert note in shown["latency_notes"]
    timed = [point["metrics"]["measured_latency_ms"] for point in shown["original"]]
    assert timed == [pytest.approx(true_ms(32))] * (not narrowed)


def test_check_estimates_and_writes_nothing(cli, write, counted):
    done = cli("check", write(CONFIG))
    assert (done.status, "a rough estimate" in done.out) == (0, True)
    assert (Path("runs").exists(), counted) == (False, [])
    assert cli("profile", "config.py").out == "runs/config/latency.csv\n"
    assert "runs/config/latency.csv" in cli("check", "config.py").out
    assert "Profiling" not in cli("search", "config.py", "--inline").err


@pytest.mark.slow
def test_onnx_runtime_from_config_to_timed_file(cli, write, brief):
    assert cli("search", write(config("")), "--inline").status == 0
    best = Results.load("runs/config").best
    assert best["latency_ms"] > 0 < best["measured_latency_ms"]
    assert "measured and" in cli("export", "runs/config", "-o", "net.onnx").out
    timed = cli("profile", "net.onnx", "--batch", 3, "--threads", 2)
    assert float(timed.out.split()[1]) > 0
    assert "onnxruntime, 2 threads, batch 3, input 3x1x8x8" in timed.out


def test_a_torch_file_is_timed(cli, brief):
    export(nn.Linear(5, 2), torch.zeros(7, 5), Path("net.pt2"), {})
    assert "torch, 1 thread, batch 1, input 1x5" in cli("profile", "net.pt2").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["text.onnx"], "onnxruntime cannot run text.onnx"),
        (["none.onnx"], "there is no file"),
        (["text.onnx", "--threads", 0], "threads: 0 is not"),
        (["text.onnx", "--device", "cuda:99"], "this machine has no cuda:99"),
        (["config.py", "--threads", 2], "Latency(threads=2)"),
        (["config.py", "-o", "config.py"], "not the name of a .csv file"),
        (["config.py", "--metric", "latency"], "Did you mean 'latency_ms'"),
    ],
)
def test_bad_profile_requests(cli, write, arguments, message):
    write(CONFIG), write("not a network", "text.onnx")
    done = cli("profile", *arguments)
    assert (done.status, message in done.err) == (2, True), done.err


def test_bad_arguments():
    with pytest.raises(InputError, match="Did you mean 'onnxruntime'"):
        Latency(runtime="onnx-runtime")
    with pytest.raises(InputError, match="Latency\\(\\)"):
        Search(macro(), lambda c: c, minimize="latency_ms", costs={"latency_ms": Latency})
    search = Search({"x": tune.choice([1, 2])}, lambda c: c, minimize="ms", costs={"ms": Latency()})
    with pytest.raises(InputError, match="space of networks"):
        search.run(inline=True)


def dense(w_in, w_out):
    return nn.Linear(w_in, w_out)


@space
def two(choose, shape=(4,)):
    yield Stage("a", dense, shape[0], width := choose("width", [8, 16]))
    yield Stage("b", nn.Linear, width, 2, bias=False)


BY_HAND = """stage,input,latency_ms,device
"dense(4, 8)",1x4,1.5,Pi 5
"dense(4, 16)",1x4,2.5,Pi 5
"Linear(8, 2, bias=False)",1x8,0.125,Pi 5
"Linear(16, 2, bias=False)",1x16,0.25,Pi 5
network,1x4,0.5,Pi 5
"""


def predictions(text, space=None, **settings):
    Path("hand.csv").write_bytes(text.encode())
    predictor = Predictor("ms", Latency(table="hand.csv", **settings), space or two(), Path())
    return [predictor({"width": width}) for width in (8, 16)]


@pytest.mark.parametrize(
    "text",
    [
        BY_HAND,
        "\ufeffMy timings\r\n\r\n"
        + BY_HAND.replace("\n", "\r\n")
        + ",,,\r\nMeasured in May,,,\r\n",
        BY_HAND.replace(", ", "#").replace(",", ";").replace(".", ",").replace("#", ","),
        BY_HAND.upper().replace("LATENCY_MS", "Latency (ms)").replace("1X", "1 \u00d7 "),
        BY_HAND.replace(",Pi 5", ",", 4),
    ],
    ids=["clean", "title", "semicolons", "typed", "device once"],
)
def test_a_table_made_by_hand(text):
    assert predictions(text) == [2.125, 3.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BY_HAND.replace("4, 16", "4, 32"), r"lacks dense\(4, 16\) on the input 1x4\. Add"),
        (BY_HAND.replace("1x16", "1x32"), "on the input 1x16. It has the first on 1x32 only"),
        (BY_HAND.replace("1x4", "1x5"), "is for inputs of 1x5, .* search's 1x4"),
        (BY_HAND.replace("2.5", "fast"), "line 3: latency_ms is 'fast'"),
        (BY_HAND.replace("2.5", "-2.5"), "line 3: latency_ms is -2.5"),
        (BY_HAND.replace("2.5", ""), "line 3: latency_ms is empty"),
        (BY_HAND.replace("latency_ms", "latency_us"), "has no column latency_ms"),
        (BY_HAND.replace("Pi 5", "Pi 4", 1), "mixes timings: .* Pi 4, Pi 5"),
        (BY_HAND.replace("Pi 5", ""), "does not say where"),
        (BY_HAND + '"dense(4,8)",1x4,9,Pi 5', "line 7: .* another time"),
        (BY_HAND.replace("ce\n", "ce,threads\n").replace("5\n", "5,4\n"), "threads=4"),
        (BY_HAND.replace("ce\n", "ce,runtime\n").replace("5\n", "5,PyTorch\n"), "runtime='torch'"),
    ],
)
def test_a_bad_table_names_its_fault(text, message):
    with pytest.raises(InputError, match=message):
        predictions(text)


def macs_ms(space, config):
    return CALL_MS + MS_PER_MAC * space.cost(config)["macs"]


def test_stages_that_pass_tuples_or_do_nothing(counted, brief):
    cells = nasbench201(shape=(3, 4, 4), width=2, cells=1)
    pieces = StageInstances(cells.family, 1)
    effort = profiling.Effort(300, 8, 300, is_rough=True)
    table = profiling.profile(pieces, Latency("torch"), effort)
    assert not table.is_sample
    assert {entry.latency_ms for entry in table.entries if "'none', 1" in entry.stage} == {0}
    for config in (cells.sample(random.Random(seed)).config for seed in range(20)):
        assert table.predict(pieces.of(config)) == pytest.approx(macs_ms(cells, config), rel=0.05)
    for piece in pieces.of(cells.parse("|none~0|+|skip_connect~0|none~1|+" + EDGES))[:7]:
        alone = profiling._Alone(piece)
        if alone.computed:
            outputs = timing.quick(alone, alone.inputs, Latency())()
            for ours, theirs in zip(outputs, alone(*alone.inputs), strict=True):
                assert np.allclose(ours, theirs.detach(), atol=1e-5)


EDGES = "|nor_conv_3x3~0|avg_pool_3x3~1|skip_connect~2|"


def test_a_space_too_large_to_time_is_sampled(counted, monkeypatch):
    @space
    def wide(choose, shape=(32,)):
        w_in = 32
        for i in range(6):
            w_out = choose(f"w{i}", list(range(16, 256, 32)))
            yield Stage(f"s{i}", lambda: nn.Linear(w_in, w_out))  # noqa: B023
            w_in = w_out

    ticks = iter(range(10**6))
    monkeypatch.setattr("raynas.latency.saved_timings.monotonic", lambda: next(ticks))
    pieces = StageInstances(wide().family, 1)
    table = profiling.profile(pieces, Latency("torch"), profiling.Effort(30, 8, 300, True))
    assert (table.is_sample, len(table.entries)) == (True, 31)
    table.write(Path("sample.csv"))
    predictor = Predictor("ms", Latency("torch", table="sample.csv"), large := wide(), Path())
    for config in (large.sample(random.Random(seed)).config for seed in range(20)):
        assert predictor(config) == pytest.approx(macs_ms(large, config), rel=0.05)


def test_a_slow_spell_of_the_machine_changes_no_time(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(timing.time, "thread_time", lambda: now[0])

    def taking(ms):
        def call():
            now[0] += ms / 1e3 * (3 if now[0] < 4 else 1)

        return call

    watch, wanted = timing.Stopwatch(taking(2), Latency()), [1 + x / 10 for x in range(45)]
    ratios = [watch.ratio(taking(ms), 0.1) for ms in wanted]
    assert [ratio * watch.reference_ms for ratio in ratios] == pytest.approx(wanted)
    watch.warn_if_busy()
    assert "took 3.0 times as long" in capsys.readouterr().err


def test_exported_weights_hold_no_denormals():
    network = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)).eval()
    network[0].weight.data[:, 0] = torch.tensor([1e-41, 1e-30]).view(2, 1, 1)
    network[1].weight.data[1] = 1e-10  # Folded into the kernel, it makes another.
    for name in ("net.onnx", "net.pt"):
        export(network, torch.randn(7, 2, 3, 3), Path(name), {})
    tensors = [onnx.numpy_helper.to_array(t) for t in onnx.load("net.onnx").graph.initializer]
    tensors += [tensor.numpy() for tensor in torch.jit.load("net.pt").state_dict().values()]
    assert not any(((abs(x) > 0) & (abs(x) < 1.17e-38)).any() for x in tensors)
    assert network[0].weight[0, 0] > 0
