import bz2
import csv
import os
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from raynas.tables import pickles


@pytest.fixture
def imported(cli):
    def imported(source):
        done = cli("table", "import", source, "-o", "out.csv")
        assert done.status == 0, done.err
        return list(csv.DictReader(Path("out.csv").read_text().splitlines()))

    return imported


@pytest.fixture
def topologies(tables):
    return tables / "nats-bench-samples/NATS-tss-v1_0-3ffb9-simple"


def test_nats_bench_gives_the_published_table(imported, tables, topologies):
    published = list(csv.DictReader((tables / "nasbench201.csv").read_text().splitlines()))
    rows = imported(topologies)
    assert [row["index"] for row in rows] == ["0", "11", "284"]
    for row in rows:
        wanted = {k: x for k, x in published[int(row["index"])].items() if "latency" not in k}
        assert wanted.items() <= row.items()
    sizes = imported(tables / "nats-bench-samples/NATS-sss-v1_0-50262-simple")
    counts = {"8:8:8:8:8": "11714", "8:8:8:16:32": "49202", "8:8:40:32:40": "144834"}
    assert {row["arch"]: row["params"] for row in sizes} == counts


@pytest.mark.parametrize("zipped", [True, False])
def test_one_file_of_all_architectures(imported, topologies, zipped):
    entry = pickles.load(topologies / "000011.pickle.pbz2")
    for result in entry["200"]["all_results"].values():
        result["latency"] = list(map(np.float64, result["latency"]))
    whole = {"meta_archs": [], "arch2infos": {11: entry}, "evaluated_indexes": {11}}
    Path("all.pickle.pbz2").write_bytes(bz2.compress(pickle.dumps(whole), 1))
    whole["arch2infos"] = {11: {"less": entry["12"], "full": entry["200"]}}
    torch.save(whole, "all.pth", _use_new_zipfile_serialization=zipped)
    assert imported("all.pth") == imported("all.pickle.pbz2") == imported(topologies)[1:2]


def test_uninas(imported, cli, monkeypatch):
    module = types.ModuleType("uninas")
    module.ValueSpace = type("ValueSpace", (), {"__module__": "uninas"})
    space = module.ValueSpace()
    space.values = [module.ValueSpace(), [0, 1]]
    entry = {
        "arch_str": "=a",
        "arch_tuple": (0, 1),
        "params": {"cifar10": 1.5},
        "latency": {"cifar10": -1},
        "acc1": {"cifar10": {"valid": -1, "test": np.float32(90.5)}},
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "uninas", module)
        torch.save({"value_space": space, "results": {3: entry}}, "mini.pt")
    names = {"index": "3", "arch": "'=a", "tuple": "(0, 1)"}
    assert imported("mini.pt") == [names | {"cifar10_test_acc1": "90.5", "cifar10_params": "1.5"}]
    assert "90.5" in cli("table", "get", "out.csv", "[0,1]").out


class Makes:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"results": Makes()}), "mkdir, which is not plain data"),
        (pickle.dumps({"results": {}})[:-3], "cannot be read"),
        (b"", "cannot be read"),
        (pickle.dumps([1, 2]), "not a file of NATS-Bench"),
        (pickle.dumps({"results": {}}), "holds no results"),
        (pickle.dumps({"meta_archs": ["a"], "arch2infos": None}), "Import its folder"),
    ],
)
def test_a_bad_file_runs_nothing_and_spoils_nothing(cli, content, message):
    Path("bad.pt").write_bytes(content), Path("out.csv").write_text("kept")
    done = cli("table", "import", "bad.pt", "-o", "out.csv")
    assert (done.status, message in done.err) == (2, True), done.err
    assert (Path("out.csv").read_text(), Path("made").exists()) == ("kept", False)


@pytest.mark.parametrize("private", ["folder", "folder/000011.pickle.pbz2"])
def test_the_table_is_no_more_open_than_its_source(imported, topologies, private):
    Path("folder").mkdir()
    name = "000011.pickle.pbz2"
    Path("folder", name).write_bytes((topologies / name).read_bytes())
    Path(private).chmod(0o700)
    imported("folder")
    assert Path("out.csv").stat().st_mode & 0o777 == 0o600
