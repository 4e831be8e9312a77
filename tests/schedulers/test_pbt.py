import dataclasses
import json
import math
from pathlib import Path

import pytest
import torch
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from raynas import PBT, InputError, Random, Search
from raynas.tracking.reads import project_path, unwatched

pytestmark = pytest.mark.slow


def shared(name):
    """A file that all trials share, as its path is absolute."""
    return Path(project_path(str(Path(name).absolute())))


class Climb:
    """Its score is the sum of the momenta that its optimiser really had."""

    def __init__(self, config):
        self.optimizer = torch.optim.SGD([torch.zeros(1)], momentum=config["momentum"])
        self.config, self.total, self.count = config, 0.0, 0

    def step(self):
        with unwatched():  # Or a change to this file would count as a change to the trial.
            if shared("fuse").exists():
                shared("fuse").write_text(str(left := int(shared("fuse").read_text()) - 1))
                if left == 0:
                    raise KeyboardInterrupt
        real = self.optimizer.param_groups[0]["momentum"]
        assert real == self.config["momentum"]
        self.total, self.count = self.total + real, self.count + 1
        doomed = self.config.get("doomed") and self.count == 2
        return {"score": math.nan if doomed else self.total, "cost": real, "count": self.count}

    def state_dict(self):
        return {"optimizer": self.optimizer.state_dict(), "sums": (self.total, self.count)}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["optimizer"])
        self.total, self.count = state["sums"]

    def configure(self, config):
        self.optimizer.param_groups[0]["momentum"] = config["momentum"]


SPACE = {"momentum": tune.uniform(0.5, 0.99)}
SEARCH = Search(SPACE, Climb, scheduler=PBT(4, 30), maximize="score")


def run(out="a", **changes):
    return dataclasses.replace(SEARCH, **changes).run(out, inline=True)


def copies(out="a"):
    events = map(json.loads, Path(out, "journal.jsonl").read_text().splitlines())
    return [copy for event in events if event["event"] == "exploit" for copy in event["copies"]]


def timeless(results):
    return sorted(sorted((k, v) for k, v in row.items() if k != "seconds") for row in results.rows)


def test_an_exploit_at_every_step_stays_in_range_and_is_what_the_schedule_says():
    results = run(scheduler=PBT(12, 30))
    assert isinstance(SEARCH.scheduler, PopulationBasedTraining)
    assert [(row["status"], row["step"], row["count"]) for row in results.rows] == [
        ("ok", 30, 30)
    ] * 12
    assert len(copies()) >= 30
    assert max(copy["choices"]["momentum"] for copy in copies()) == 0.99
    assert min(copy["choices"]["momentum"] for copy in copies()) >= 0.5
    for row in results.rows:
        schedule = results.schedule(row)
        ends = [change["step"] for change in schedule[1:]] + [30]
        spans = zip(schedule, ends, strict=True)
        assert sum(c["momentum"] * (end - c["step"]) for c, end in spans) == pytest.approx(
            row["score"]
        )
        assert schedule[-1]["momentum"] == row["momentum"]
    assert len(list(Path("a/checkpoints").iterdir())) == len(results.front)


def test_lower_can_be_better():
    results = run(maximize=(), minimize="score")
    assert results.best["score"] == min(row["score"] for row in results.rows) < 0.6 * 30


@pytest.mark.parametrize("every", [1, 3])
def test_it_goes_on_from_any_step_to_the_very_same_end(every):
    scheduler = PBT(4, 7, every)
    whole = timeless(run("whole", scheduler=scheduler))
    for fuse in range(2, 29):
        Path("fuse").write_text(str(fuse))
        with pytest.raises(KeyboardInterrupt):
            run(f"cut{fuse}", scheduler=scheduler)
        assert timeless(run(f"cut{fuse}", scheduler=scheduler)) == whole
        assert Path("fuse").read_text() == str(fuse - 29)  # No step was taken twice.


def test_members_of_the_front_are_never_replaced():
    run(minimize="cost", scheduler=PBT(4, 10))
    assert not copies()  # More momentum is more score at more cost, so all are on it.
    run("b", maximize=["score", "cost"], scheduler=PBT(4, 10))
    assert copies("b")


@pytest.mark.parametrize("place", [0, 3])
def test_a_member_that_fails_holds_no_barrier_up(place):
    first = [{"momentum": 0.6 + 0.01 * i, "doomed": i == place} for i in range(4)]
    space = SPACE | {"doomed": tune.choice([False, True])}
    rows = run(space=space, first=first, scheduler=PBT(4, 8, 2, mutate="momentum")).rows
    assert [(row["status"], row["step"]) for row in rows] == [("failed", 2)] + [("ok", 8)] * 3
    assert [copy["step"] for copy in copies()] == [2, 4, 6]


def test_every_kind_of_choice_keeps_its_values_and_known_limits():
    space = SPACE | {
        "nested": {"count": tune.randint(1, 4), "size": tune.choice([8, 32, 16])},
        "name": tune.choice(["a", "b"]),
        "kept": tune.uniform(0, 1),
    }
    scheduler = PBT(4, 60, mutate=["momentum", "nested", "name"])
    costs = {"price": lambda config: config["nested"]["size"]}
    results = run(space=space, scheduler=scheduler, costs=costs, at_most={"price": 16})
    seen = {key: {copy["choices"][key] for copy in copies()} for key in copies()[0]["choices"]}
    assert (seen["nested/count"], seen["nested/size"]) == ({1, 2, 3}, {8, 16})
    assert seen["name"] == {"a", "b"}
    assert len({change["kept"] for change in results.schedule(results.best)}) == 1


def test_a_population_larger_than_the_space_is_filled():
    assert len(run(space={"momentum": tune.choice([0.5, 0.9])}, scheduler=PBT(5, 3)).rows) == 5


def test_until_leaves_every_member_where_it_is():
    rows = run(until={"score": 5}).rows
    assert (len(rows), rows[0]["score"] >= 5) == (4, True)
    assert [row["status"] for row in rows] == ["ok", *["unfinished"] * 3]
    assert all(row["step"] < 10 for row in rows)


def test_show_prints_the_winners_schedule(cli):
    results = run()
    lines = cli("show", "a").out.splitlines()
    table = lines[lines.index("The best was trained with, from each step on:") + 1 :]
    assert table[0].split() == ["step", "trial", "momentum"]
    assert [int(line.split()[0]) for line in table[2:]] == [
        change["step"] for change in results.schedule(results.best)
    ]


def generator(config):
    yield {"score": 1}


def forgetful(config):
    while True:
        tune.report({"score": config["momentum"]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy": Random()}, "leave `strategy` out"),
        ({"trial": generator}, "Write it as a class"),
        ({"trial": forgetful}, "saved none by step 1"),
        ({"scheduler": PBT(4, 3, mutate=["momentun"])}, "Did you mean 'momentum'"),
        ({"space": {"momentum": tune.sample_from(lambda _: 0.5)}}, "nothing to mutate"),
    ],
)
def test_what_it_cannot_do_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        run(**changes)


def test_another_population_is_refused():
    run(scheduler=PBT(2, 2))
    with pytest.raises(InputError, match=r"changed \(PBT\)"):
        run(scheduler=PBT(3, 2))
