"""What needs no hosts: the cluster files, addresses, and the code that is sent."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from raynas import InputError
from raynas.executors.ray import address, versions
from raynas.tracking import sources

ROOT = Path(__file__).parent.parent.parent


@pytest.mark.parametrize("name", ["cluster.yaml", "examples/own_machines.yaml"])
def test_a_cluster_file_is_valid_and_brings_its_own_commands(name):
    given = yaml.safe_load((ROOT / name).read_text())
    config = prepare_config(given)
    validate_config(config)
    commands = [line for key in config if key.endswith("_commands") for line in config[key]]
    assert not any("0.0.0.0" in line or "dev0" in line for line in commands)  # Ray's defaults.
    assert "RAY_enable_autoscaler_v2=0 ray start --head" in config["head_start_ray_commands"][-1]
    mounts = [ROOT / path for path in config["file_mounts"].values()]
    assert all(path.exists() and not (path / ".venv").exists() for path in mounts)
    assert {"raynas", "searchspaces", "trials", "README.md"} <= {path.name for path in mounts}
    with pytest.raises(Exception, match="max_wrokers"):
        validate_config(config | {"max_wrokers": 1})


def test_the_cloud_gets_a_ray_that_raynas_accepts():
    floor = (ROOT / "pyproject.toml").read_text().split("train]>=")[1].split(",")[0]
    assert f"ray=={floor}." in (ROOT / "cluster.yaml").read_text()
    assert tuple(map(int, ray.__version__.split(".")[:2])) >= tuple(map(int, floor.split(".")))


@pytest.fixture
def ports(monkeypatch):
    """An address that answers, and one that does not."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{port}", f"127.0.0.1:{closed.getsockname()[1]}"
    server.stop(None)


def test_a_running_cluster_is_found_and_a_dead_one_passed_over(ports, monkeypatch, capsys):
    alive, dead = ports
    monkeypatch.setattr(address, "read_ray_address", lambda: alive)
    assert [address.found(x) for x in (None, "auto", "local")] == [alive, alive, None]
    monkeypatch.setattr(address, "read_ray_address", lambda: dead)
    assert address.found(None) is None
    assert "does not answer" in capsys.readouterr().err
    with pytest.raises(InputError, match="no Ray is running"):
        address.found("auto")
    monkeypatch.setenv("RAY_ADDRESS", "http://localhost:8265")
    assert address.found(None) is None
    monkeypatch.setenv("RAY_ADDRESS", alive)
    assert address.found(None) == alive
    with pytest.raises(InputError, match=f"cannot reach Ray at {dead}: Connection refused"):
        address.found(dead)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("localhost", "it has no port"),
        ("localhost:99999", "it has no port"),
        ("ray://localhost:10001", "ray job submit"),
        ("http://localhost:8265", "ray job submit"),
    ],
)
def test_other_kinds_of_address_are_explained(given, message):
    with pytest.raises(InputError, match=message):
        address.found(given)


def test_modules_are_sent_and_other_folders_are_not(write, monkeypatch):
    for name in ("mine.py", "package/__init__.py", "loose/used.py", "venv/other.py", "data.csv"):
        write("VALUE = 1", name)
    monkeypatch.syspath_prepend(here := str(Path.cwd()))
    __import__("loose.used")
    libraries = [entry for entry in sys.path if "site-packages" in entry]
    found = sources.gather([here, *libraries])
    assert {entry: set(files) for entry, files in found.items()} == {
        here: {"mine.py", "package/__init__.py", "loose/used.py"}
    }
    assert sources.placed(found, [here]) == [here]
    write("VALUE = 0", "mine.py")
    assert Path(*sources.placed(found, [here]), "mine.py").read_text() == "VALUE = 1"
    assert not any("raynas/" in name for name in sources.gather([str(ROOT)]).get(str(ROOT), ()))
    monkeypatch.setattr(sources, "MOST_BYTES", 10)
    with pytest.raises(InputError, match="folder of its own"):
        sources.gather([here])


def test_another_source_under_the_same_version_is_a_difference():
    version, source = versions.reader()()
    assert versions.difference((version, source)) is None
    assert "source differs" in versions.difference((version, "0"))
    assert versions.difference(None) == "no raynas"
