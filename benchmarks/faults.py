"""Searches on two hosts that each lose a worker, a node and the driver, at seeded random moments.

Seeds take turns among a plain function, ASHA and PBT. It needs what `make test-cluster` needs.
"""

import argparse
import contextlib
import json
import random
import runpy
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil

from raynas import Results

HOSTS = runpy.run_path(str(Path(__file__).parent.parent / "tests/cluster/hosts.py"))
wait_for = HOSTS["wait_for"]
START = "ray start --node-ip-address={} --num-cpus=2 --object-store-memory=300000000"
CONFIG = """
import time
from ray import tune
from raynas import ASHA, PBT, Search

def function(config):
    time.sleep(0.4)
    return {"score": config["x"], "count": 0}

class Steps:
    def __init__(self, config):
        self.x, self.count = config["x"], 0

    def step(self):
        time.sleep(0.3)
        self.count += 1
        return {"score": self.x * self.count, "count": self.count}

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state

search = Search({"x": tune.uniform(0, 1)}, %s, maximize="score", seed=%d)
"""
KINDS = [  # With the rows that each must end with.
    ("function, samples=120", 120),
    ("Steps, scheduler=ASHA(6, grace=2), samples=35", 35),
    ("Steps, scheduler=PBT(5, 24, every=3)", 5),
]
EVENTS = 100  # Each kind has more results or steps than this.


def measurements(run):
    journal = run / "journal.jsonl"
    lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
    return [line for line in lines if json.loads(line)["event"] in ("result", "step")]


def join(hosts):
    hosts.worker.run(START.format(hosts.worker.address) + f" --address={hosts.head.address}:6379")


def one_run(hosts, seed):
    rng, (kind, count), head = random.Random(seed), KINDS[seed % len(KINDS)], hosts.head
    (head.home / f"seed{seed}.py").write_text(CONFIG % (kind, seed))
    run, command = head.home / f"runs/seed{seed}", f"exec raynas search seed{seed}.py"
    driver, earlier = head.start(command), []
    faults = rng.sample(["worker", "node", "driver"], 3)
    for fault, moment in zip(faults, sorted(rng.sample(range(1, EVENTS - 25), 3)), strict=True):
        moment = max(moment, len(earlier[-1]) + 1 if earlier else 0)
        wait_for(lambda moment=moment: len(measurements(run)) >= moment)
        time.sleep(rng.random())
        assert driver.poll() is None, driver.stdout.read()
        if fault == "worker":
            workers = wait_for(
                lambda: [p for h in (head, hosts.worker) for p in h.processes(".train")]
            )
            with contextlib.suppress(psutil.NoSuchProcess):
                rng.choice(workers).kill()
        elif fault == "node":
            hosts.worker.power_off()
            hosts.worker.power_on()
            join(hosts)
        else:
            psutil.Process(driver.pid).children()[0].kill()
            driver.communicate()
            driver = head.start(command)
        earlier.append(measurements(run))
    output = driver.communicate(timeout=300)[0]
    assert driver.returncode == 0, output
    lines, rows = measurements(run), Results.load(run).rows
    names = [
        event.get("trial") or event["choices"]["x"]
        for event in map(json.loads, lines)
        if event["event"] == "result"
    ]
    defects = {
        "lost": sum(len(set(before) - set(lines)) for before in earlier)
        + max(count - len(rows), 0),
        "twice": len(names) - len(set(names)),
        "failed": sum(row["status"] == "failed" for row in rows),
        "with a wrong state": sum(row.get("count") != row.get("step", 0) for row in rows),
    }
    found = ", ".join(f"{number} {name}" for name, number in defects.items())
    print(f"seed {seed:2}, {kind}; killed {', '.join(faults)}: {found}", flush=True)
    return not any(defects.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(parser.parse_args().seeds)
    with tempfile.TemporaryDirectory() as folder, HOSTS["Hosts"](Path(folder)) as hosts:
        hosts.head.run("ray get-auth-token --generate")
        shutil.copytree(hosts.head.home / ".ray", hosts.worker.home / ".ray")
        hosts.head.run(START.format(hosts.head.address) + " --head --include-dashboard=false")
        join(hosts)
        whole = sum(one_run(hosts, seed) for seed in seeds)
    print(f"{whole} of {len(seeds)} runs are whole")
    sys.exit(whole != len(seeds))


if __name__ == "__main__":
    main()
