"""A private Ray whose processes are slow to start, or never do."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.slow

CONFIG = """
from ray import tune
from raynas import Search
search = Search({"x": tune.randint(0, 2)}, lambda config: {"y": 1}, maximize="y", workers=1)
"""
SLOW_AGENTS = """
import sys, time
if any(word.endswith(("agent.py", "agent/main.py")) for word in sys.orig_argv[:4]):
    time.sleep(25)
"""


def search(**variables):
    here = str(Path.cwd())
    command = [sys.executable, "-m", "raynas", "search", "config.py"]
    variables = os.environ | variables | {"STARTED_IN": here}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    environments = (p.info["environ"] or {} for p in psutil.process_iter(["environ"]))
    assert not any(environment.get("STARTED_IN") == here for environment in environments)
    assert "Traceback" not in done.stderr
    return done


def test_a_ray_that_is_too_late_twice_gives_advice_and_leaves_no_process(write):
    write(CONFIG)
    done = search(RAY_gcs_server_port_wait_time_s="0")
    assert (done.returncode, "Trying again" in done.stderr) == (1, True)
    assert done.stderr.splitlines()[-1].startswith("raynas: error: Ray did not start")
    assert "--inline" in done.stderr


@pytest.mark.long
def test_agents_that_are_later_than_ray_allows_do_not_stop_a_search(write):
    write(CONFIG), write(SLOW_AGENTS, "site/sitecustomize.py")
    paths = [str(Path("site").absolute()), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = search(PYTHONPATH=os.pathsep.join(paths))
    assert (done.returncode, "Stopped after 2 evaluations" in done.stderr) == (0, True)
