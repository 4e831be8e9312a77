import os
import runpy
import shutil
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parent.parent.parent
_HOSTS = runpy.run_path(str(Path(__file__).with_name("hosts.py")))
SMALL = "--object-store-memory=300000000"


@pytest.fixture(scope="session")
def wait_for():
    return _HOSTS["wait_for"]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """The example's cluster, once `ray up` has returned. The head has no CPU for workers."""
    if os.geteuid() or not (shutil.which("rsync") and Path("/usr/sbin/sshd").exists()):
        pytest.fail("these tests need root, iproute2, openssh-server and rsync")
    config = yaml.safe_load((ROOT / "examples/own_machines.yaml").read_text())
    config["setup_commands"] = []  # The hosts have this environment, and no network to make one.
    config["head_start_ray_commands"][-1] += f" --num-cpus=0 --node-ip-address=10.77.0.2 {SMALL}"
    config["worker_start_ray_commands"][-1] += f" --num-cpus=2 --node-ip-address=10.77.0.3 {SMALL}"
    with _HOSTS["Hosts"](tmp_path_factory.mktemp("hosts")) as hosts:
        project = hosts.launcher.home / "project"
        project.mkdir()
        (project / "cluster.yaml").write_text(yaml.safe_dump(config))
        for part in config["file_mounts"].values():
            copy = shutil.copytree if (ROOT / part).is_dir() else shutil.copy
            copy(ROOT / part, project / part)
        hosts.launcher.run("cd project && ray up -y --no-config-cache cluster.yaml")
        yield hosts
