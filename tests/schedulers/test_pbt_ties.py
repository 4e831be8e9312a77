import json
from pathlib import Path

from ray import tune

from raynas import PBT, Search


class Flat:
    def __init__(self, config):
        self.score = int(config["x"] == 0)

    def step(self):
        return {"score": self.score}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_no_member_copies_one_that_is_no_better():
    first = [{"x": x} for x in range(12)]
    search = Search(
        {"x": tune.randint(0, 99)}, Flat, scheduler=PBT(12, 2), maximize="score", first=first
    )
    search.run("a", inline=True)
    events = map(json.loads, Path("a/journal.jsonl").read_text().splitlines())
    copies = [copy for event in events if event["event"] == "exploit" for copy in event["copies"]]
    assert [copy["metrics"]["score"] for copy in copies] == [1, 1, 1]
