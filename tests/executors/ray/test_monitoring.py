"""What other tools see of a search, and what it says while it waits for nodes."""

import json
import time
from pathlib import Path

import pytest
from ray import tune
from ray.tune.logger import LoggerCallback
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.context import RequestContext
from tensorboard.plugins.hparams import backend_context

from raynas import ASHA, Grid, InputError, Search, SearchError
from raynas.executors.ray import cluster
from raynas.executors.ray.resources import Node, Resources

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]
ROOT = Path(__file__).parents[3]
SPACE = {"x": tune.choice([0, 1, 2, 3]), "kind": tune.choice(["a"])}


def logger():
    class Logger(LoggerCallback):
        def setup(self, **_):
            self.ends, self.scores = {}, {}

        def log_trial_result(self, iteration, trial, result):
            self.scores[trial.config["x"]] = result.get("score"), result.get("size")

        def log_trial_end(self, trial, failed=False):
            self.ends[trial.config["x"]] = failed

    return Logger()


def search(trial, **more):
    goal = {"maximize": "score", "minimize": "size", "costs": {"size": lambda c: c["x"] ** 2}}
    return Search(SPACE, trial, strategy=Grid(), workers=1, gpus=0, **goal, **more)


def columns(folder):
    """The hyper-parameters that TensorBoard's own page would list."""
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(folder))
    context = backend_context.Context(type("Context", (), {"data_provider": provider}))
    asked = RequestContext(), ""
    known = context.hparams_metadata(*asked), context.hparams_from_data_provider(*asked, None)
    return {
        info.name for info in context.experiment_from_metadata(*asked, True, *known).hparam_infos
    }


def test_short_trials_in_tensorboard_tunes_files_a_callback_and_the_page(capsys):
    project = Path.cwd()

    def trial(config):
        time.sleep(1.5)
        Path(project, f"seen{config['x']}").write_text(Path("run/activity.json").read_text())
        return {"score": config["x"] + 0 / (3 - config["x"])}

    search(trial, callbacks=[seen := logger()]).run("run")
    assert "raynas watch run, or tensorboard --logdir run/tune" in capsys.readouterr().err
    assert seen.scores == {0: (0, 0), 1: (1, 1), 2: (2, 4)}
    assert seen.ends == {0: False, 1: False, 2: False, 3: True}

    board = EventAccumulator("run/tune/search").Reload()
    assert [(e.step, e.value) for e in board.Scalars("metrics/score")] == [(1, 0), (2, 1), (3, 2)]
    # Scaled, the points are (1, 0), (0.5, 0.25) and (0, 1), and the reference is (1.1, 1.1).
    areas = [0.1 * 1.1, 0.11 + 0.5 * 0.85, 0.535 + 0.5 * 0.1, 0.585]
    assert [e.value for e in board.Scalars("hypervolume")] == pytest.approx(areas)
    assert columns("run/tune") == {"x", "kind"}

    (table,) = tune.ExperimentAnalysis(str(Path("run/tune").absolute())).trial_dataframes.values()
    assert table[["config/x", "score"]].dropna().values.tolist() == [[0, 0], [1, 1], [2, 2]]

    during = json.loads(Path("seen2").read_text())
    assert during["phase"] == "Searching"
    assert [(w["name"], w["doing"]) for w in during["workers"]] == [("worker 1", "x=2,kind=a")]
    assert json.loads(Path("run/activity.json").read_text())["phase"] is None


def test_stepwise_trials_in_a_callback_tensorboard_and_storage():
    stored = Path("shared/run").absolute()

    class Count:
        def __init__(self, config):
            self.x = config["x"]

        def step(self):
            return {"score": self.x, "stored": len(list(stored.iterdir()))}

        def state_dict(self):
            return 0

        def load_state_dict(self, state):
            pass

    seen = logger()
    rows = search(Count, scheduler=ASHA(2), callbacks=[seen], storage="shared").run("run").rows
    assert seen.scores == {x: (x, x * x) for x in range(4)}
    assert [row["stored"] for row in rows] == [1] * 4
    assert columns("run/tune") == {"x", "kind"}


def test_a_bad_callback_is_named_and_loses_nothing():
    class Broken(tune.Callback):
        def on_trial_result(self, **_):
            raise OSError("no server")

    with pytest.raises(InputError, match="a list of Tune callbacks"):
        search(dict.copy, callbacks=[Broken])
    with pytest.raises(SearchError, match="callback failed in on_trial_result: OSError: no server"):
        search(lambda config: {"score": 1}, callbacks=[Broken()]).run("run")
    assert '"result"' in Path("run/journal.jsonl").read_text()


def test_the_autoscalers_file_says_what_to_ask_for(monkeypatch, capsys):
    monkeypatch.setattr(cluster, "autoscalers_file", lambda: ROOT / "cluster.yaml")
    cloud = cluster.Cluster(private=False, joined=True)
    assert cloud.nodes() == [Node(2, 1), *[Node(4, 1)] * 4]
    assert cloud.autoscale(Resources(4, cpus=4, gpus=1), 3, 1, started=False) == 3
    assert "Waiting for the autoscaler: there is room for 0 of 3 workers" in capsys.readouterr().err
    monkeypatch.setattr(cluster, "START_SECONDS", -1)
    cloud.autoscale(Resources(1, cpus=1, gpus=1), 1, 1, started=False)
    assert "whether other jobs hold" in capsys.readouterr().err
    assert cluster.Cluster(private=True, joined=False).nodes() == [Node(2, 1)]
