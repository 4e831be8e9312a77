"""Input past a limit is refused in a process that has too little memory and time to work on it."""

import subprocess
import sys

import pytest
from ray import tune

from raynas import Search

pytestmark = pytest.mark.slow

CAPPED = """
import resource, struct, zlib
import psutil
from pathlib import Path
from ray import tune
from torch import nn
from raynas import InputError, Search, Stage, space, stats
from raynas.tables.reading import read_table
from searchspaces import macro
from trials import image_folder

@space
def network(choose, choices=1, options=2, stages=1):
    for i in range(choices):
        choose(f"c{i}", range(options))
    for i in range(stages):
        yield Stage(f"s{i}", nn.Identity)

def run(space, **more):
    Search(space, lambda config: {"loss": 0}, minimize="loss", **more).run("run", inline=True)

def nested(depth, leaf):
    for _ in range(depth):
        leaf = {"a": leaf}
    return leaf

def table(text="", size=None):
    with open("table.csv", "w") as file:
        file.write(text)
        file.truncate(size)
    read_table(Path("table.csv"), ["arch"])

def images(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    header = chunk(b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0))
    png = b"\\x89PNG\\r\\n\\x1a\\n" + header + chunk(b"IDAT")
    for name in "ab":
        Path("images", name).mkdir(parents=True, exist_ok=True)
        Path("images", name, "0.png").write_bytes(png)
    image_folder("images", size=32)

loop = {"x": tune.uniform(0, 1)}
loop["again"] = loop
run({"x": tune.choice([1])})  # It imports all that a search needs.
me = psutil.Process()
resource.setrlimit(resource.RLIMIT_AS, [me.memory_info().vms + 2**29] * 2)
resource.setrlimit(resource.RLIMIT_CPU, [int(sum(me.cpu_times()[:2])) + 30] * 2)
for case in CASES:
    try:
        print("accepted", eval(case))
    except InputError as error:
        print(error)
"""
CASES = {
    "run({f'x{i}': tune.uniform(0, 1) for i in range(20_000)})": "at most 1,000 choices",
    "run(network(choices=10**9))": "at most 1,000 choices",
    "run(network(options=10**9))": "takes at most 1,000",
    "run(network(stages=10**9))": "over 10,000 stages",
    "run({'x': tune.choice(range(10**6))})": "at most 100,000 options",
    "run(nested(10_000, tune.uniform(0, 1)))": "nested over 32 deep",
    "run(loop)": "or holds itself",
    "run({'a': tune.uniform(0, 1)}, first=[nested(10_000, 0)])": "nested over 32 deep",
    "macro().parse('0' * 10**7)": "at most 100,000 characters",
    "table(size=2**33)": "past the limit of 512 MiB",
    "table('arch' + ',' * 10**5 + '\\n0' * 10**5)": "past the limit of 20,000,000 cells",
    "table('arch,x' + '\\n0,0' * 11_000_000)": "past the limit of 20,000,000 cells",
    "images(9000)": "80 megapixels",
    "images(10**6)": "80 megapixels",
    "image_folder('images', size=10**5)": "from 1 to 2048",
    "stats('resnet18', (3, 10**5, 10**5))": "over 67,108,864 elements",
}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the caps")
def test_each_limit_under_half_a_gigabyte_and_all_in_thirty_seconds_of_cpu():
    script = f"CASES = {list(CASES)}{CAPPED}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for message, line in zip(CASES.values(), done.stdout.splitlines(), strict=True):
        assert message in line


def test_a_search_at_the_limits_of_choices_and_nesting():
    space = {f"x{i}": tune.choice(["a", "b", "c"]) for i in range(999)}
    deep = tune.uniform(0, 1)
    for _ in range(31):
        deep = {"a": deep}

    def trial(config):
        return {"loss": list(config.values()).count("a")}

    search = Search(space | {"a": deep}, trial, minimize="loss", samples=14)
    assert [row["status"] for row in search.run("run", inline=True).rows] == ["ok"] * 14
