"""One cluster from the real `ray up`, with no shared disk. The tests run in order on it."""

import itertools
import json

import pytest

from raynas import Results
from raynas.storage import journal

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

JOIN = (
    "ray start --address=10.77.0.2:6379 --node-ip-address={0.address} --num-cpus={1} "
    "--object-store-memory=300000000"
)

SUPERNET = """
import socket, time
from pathlib import Path
from torch import nn
from raynas import Random, Search
from trials import Data, Subnet, Supernet, digits
import shapes

def loss(outputs, targets):
    if outputs.requires_grad:
        Path.home().joinpath("trained here").touch()
    return nn.functional.cross_entropy(outputs, targets)

def host(outputs, targets):
    while socket.gethostname() == "worker" and Path.home().joinpath("hold").exists():
        Path.home().joinpath("held").touch()
        time.sleep(0.1)
    time.sleep(0.5)
    return ["head", "worker"].index(socket.gethostname())

def accuracy(outputs, targets):
    return (outputs.argmax(1) == targets).float().mean()

data = Data(digits().train, loss=loss, metrics={"accuracy": accuracy, "host": host})
search = Search(
    shapes.convnet(), Subnet(data, weights=Supernet(10)), strategy=Random(),
    maximize="accuracy", minimize="macs", samples=80,
)
"""

TRAINING = """
import time
from pathlib import Path
from torch import nn
from raynas import Search
from trials import Data, Subnet, Supernet, digits
import shapes

calls = []

def loss(outputs, targets):
    calls.append(1)
    while len(calls) > 35 and Path.home().joinpath("hold").exists():  # An epoch has 15 steps.
        Path.home().joinpath("held").touch()
        time.sleep(0.1)
    return nn.functional.cross_entropy(outputs, targets)

trial = Subnet(Data(digits().train, loss=loss), weights=Supernet(4, workers=WORKERS, seed=WORKERS))
search = Search(shapes.convnet(), trial, minimize="loss")
"""

POPULATION = """
import socket, time
from pathlib import Path
from ray import tune
from raynas import PBT, Search

class Sum:
    def __init__(self, config):
        self.x, self.count, self.hosts = config["x"], 0, []

    def step(self):
        from late import PAUSE
        time.sleep(PAUSE)
        while Path.home().joinpath(f"hold {len(self.hosts)}").exists():
            Path.home().joinpath(f"held {len(self.hosts)}").touch()
            time.sleep(0.1)
        self.count += 1
        self.hosts = sorted({*self.hosts, socket.gethostname()})
        return {"score": self.x * self.count, "count": self.count, "hosts": self.hosts}

    def state_dict(self):
        return self.count, self.hosts

    def load_state_dict(self, state):
        self.count, self.hosts = state

search = Search({"x": tune.uniform(0, 1)}, Sum, scheduler=PBT(4, 20), maximize="score", %s)
"""

QUICK = """
from ray import tune
from raynas import Search

search = Search({"x": tune.randint(0, 8)}, lambda c: {"score": c["x"]}, maximize="score")
if __name__ == "__main__":
    print("best:", search.run().best["x"])
"""


def put(host, **files):
    (host.home / "work").mkdir(exist_ok=True)
    for name, text in files.items():
        (host.home / "work" / f"{name}.py").write_text(text)


def execute(hosts, command):
    return hosts.launcher.start(f"cd project && ray exec cluster.yaml 'cd work && {command}'")


def finished(process):
    output = process.communicate(timeout=500)[0]
    assert process.returncode == 0, output
    return output


def recorded(run):
    return journal.read(run / "journal.jsonl")[0]


@pytest.fixture
def worker_joined(hosts, wait_for):
    """The autoscaler brings back a worker that an earlier test took away."""
    if not hosts.worker.is_on:
        hosts.worker.power_on()
    wait_for(lambda: hosts.worker.processes("raylet/raylet"))


def test_ray_submit_and_ray_job_submit(hosts):
    (hosts.launcher.home / "project/quick.py").write_text(QUICK)
    assert "best: 7" in hosts.launcher.run("cd project && ray submit cluster.yaml quick.py").stdout
    put(hosts.head, job=QUICK)
    submit = "ray job submit --submission-id mine --working-dir work -- raynas search job.py"
    hosts.head.run(submit)
    assert "1 on the front, of 8 evaluated" in hosts.head.run("ray job logs mine").stdout
    assert Results.load(hosts.head.home / "runs/job").best["x"] == 7


def test_a_super_net_search_gains_a_node_loses_the_worker_host_and_has_every_result(
    hosts, wait_for
):
    head, worker, run = hosts.head, hosts.worker, hosts.head.home / "work/runs/config"
    put(head, config=SUPERNET, shapes=(head.home / "raynas/examples/digits.py").read_text())
    search = execute(hosts, "raynas search config.py")

    def seen(host):
        assert search.poll() is None, search.stdout.read()
        return sum(result.metrics.get("host") == host for result in recorded(run).results)

    wait_for(lambda: seen(1) >= 4)
    assert [(host.home / "trained here").exists() for host in (head, worker)] == [False, True]
    (worker.home / "hold").touch()
    wait_for((worker.home / "held").exists)
    head.run(JOIN.format(head, 1))  # A further node, on the head's host.
    wait_for(lambda: seen(0) >= 2)
    doing = json.loads((run / "activity.json").read_text())["workers"]
    assert {entry["node"] for entry in doing} == {head.address, worker.address}
    actors = head.run("ray list actors --detail --format json --filter state=ALIVE").stdout
    names = {(a["class_name"], a["repr_name"]) for a in json.loads(actors[actors.index("[") :])}
    assert ("RaynasWorker", "config worker 1") in names
    before = Results.load(run).rows
    worker.power_off()

    output = finished(search)
    results = Results.load(run)
    assert results.rows[: len(before)] == before
    assert [row["status"] for row in results.rows] == ["ok"] * 80
    assert len({row["arch"] for row in results.rows}) == 80
    assert results.best["accuracy"] > 0.5
    assert results.best["arch"] in output
    assert "Ray's dashboard: http://" in output
    assert not (worker.home / "work").exists()
    head.run("cd work && raynas export runs/config -o best.pt2")


@pytest.mark.long
def test_pbt_copies_across_hosts_and_outlives_one(hosts, wait_for):
    head, worker, run = hosts.head, hosts.worker, hosts.head.home / "work/runs/pbt"
    put(head, pbt=POPULATION % "", late="PAUSE = 0.1")
    put(worker, late="raise RuntimeError('an older copy')")
    worker.power_on()
    holds = [[host.home / f"hold {seen}" for host in (head, worker)] for seen in (0, 2)]
    for path in itertools.chain(*holds):
        path.touch()
    search = execute(hosts, "raynas search pbt.py")

    def held(name):
        assert search.poll() is None, search.stdout.read()
        return [(host.home / name).exists() for host in (head, worker)]

    # No first step ends until the autoscaler has brought the worker back, and it has a member.
    wait_for(lambda: all(held("held 0")))
    for path in holds[0]:
        path.unlink()
    wait_for(lambda: any(held("held 2")))  # A member has a checkpoint that knows both hosts.
    worker.power_off()
    for path in holds[1]:
        path.unlink()
    finished(search)
    rows = Results.load(run).rows
    assert [(row["status"], row["step"], row["count"]) for row in rows] == [("ok", 20, 20)] * 4


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.long
@pytest.mark.usefixtures("worker_joined")
def test_a_super_nets_training_outlives_a_host(hosts, wait_for, workers):
    head, worker = hosts.head, hosts.worker
    put(head, **{f"team{workers}": TRAINING.replace("WORKERS", str(workers))})
    (worker.home / "hold").touch()
    (worker.home / "held").unlink(missing_ok=True)
    training = execute(hosts, f"raynas train team{workers}.py")
    wait_for(lambda: (worker.home / "held").exists() or training.poll() is not None)
    worker.power_off()
    (worker.home / "hold").unlink()
    worker.power_on()
    output = finished(training)
    assert "It goes on after epoch 2" in output
    assert "Waiting for the autoscaler" in output
    assert (head.home / f"work/runs/team{workers}/supernet.safetensors").exists()


@pytest.mark.usefixtures("worker_joined")
def test_storage_that_a_node_does_not_reach_is_named(hosts):
    put(hosts.head, alone=POPULATION % "storage='~/only here', cpus=2")
    put(hosts.head, cards=POPULATION % "gpus=1", late="PAUSE = 0")
    hosts.head.run("cd work && raynas check cards.py")  # It is not the head that needs a GPU.
    refused = hosts.head.run("cd work && raynas search alone.py", status=1).stdout
    assert "the node 10.77.0.3 does not reach `storage`" in refused


@pytest.mark.parametrize(
    ("host", "address", "message"),
    [
        ("launcher", "10.77.0.9:6379", "cannot reach Ray at 10.77.0.9:6379"),
        ("head", "10.77.0.2:22", "another program listens there"),
        ("launcher", "10.77.0.2:6379", "must run on a node of the cluster"),
    ],
)
def test_an_address_that_will_not_do_is_named(hosts, host, address, message):
    put(host := getattr(hosts, host), wrong=QUICK)
    refused = host.run(f"cd work && raynas search wrong.py --address {address}", status=2).stdout
    assert (message in refused, "Traceback" in refused) == (True, False), refused


@pytest.mark.usefixtures("worker_joined")
def test_other_versions_are_named(hosts):
    head = hosts.head
    put(head, other=QUICK, sitecustomize="import ray; ray.__version__ = '2.60.0'")
    refused = head.run("cd work && PYTHONPATH=. raynas search other.py", status=2).stdout
    assert all(word in refused for word in ("Version mismatch", "2.60.0")), refused

    about = hosts.worker.home / "old/raynas-0.0.1.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Name: raynas\nVersion: 0.0.1\n")
    hosts.worker.run("PYTHONPATH=~/old " + JOIN.format(hosts.worker, 1))
    refused = head.run("cd work && raynas search other.py", status=2).stdout
    assert "the node 10.77.0.3 has raynas 0.0.1, and this one has" in refused
