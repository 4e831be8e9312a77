"""What a strategy is told of trials that a scheduler may stop early."""

from ray import tune

from raynas import ASHA, Search, Strategy

QUALITIES = [5, 1, 2, 9, 3, 4]


def train(config):
    for step in range(1, 10):
        yield {"score": config["quality"] * step}


def test_it_is_told_step_and_pruned_live_and_from_the_journal():
    told = []

    class Recorder(Strategy):
        def start(self):
            self.left = list(QUALITIES)

        def ask(self):
            return {"quality": self.left.pop(0)} if self.left else None

        def tell(self, candidate, outcome):
            told.append((candidate.config["quality"], outcome.step, outcome.pruned, outcome.losses))

    space = {"quality": tune.choice(QUALITIES)}
    search = Search(space, train, strategy=Recorder(), scheduler=ASHA(9), maximize="score")
    rows = search.run("run", inline=True).rows
    live = told.copy()
    assert len(live) == len(rows) == len(QUALITIES)
    assert (9, 9, False, (-81,)) in live
    assert (1, 1, True, (-1,)) in live
    for quality, step, pruned, losses in live:
        assert pruned == (step < 9)
        assert losses == (-quality * step,)

    told.clear()
    search.run("run", inline=True)
    assert told == live
