import dataclasses
from pathlib import Path

import pytest
from ray import tune

from raynas import PBT, InputError, Search, SearchError
from raynas.storage.shared import is_shared
from raynas.tracking.reads import project_path


def shared(name):
    """A file that all trials share, as its path is absolute."""
    return Path(project_path(str(Path(name).absolute())))


class Sum:
    def __init__(self, config):
        self.x, self.total, self.count = config["x"], 0, 0

    def step(self):
        if self.count == 3 and shared("stop").exists():
            shared("stop").unlink()
            raise KeyboardInterrupt
        self.total, self.count = self.total + self.x, self.count + 1
        return {"score": self.total}

    def state_dict(self):
        return self.total, self.count

    def load_state_dict(self, state):
        self.total, self.count = state


PLAIN = Search({"x": tune.uniform(0, 1)}, Sum, scheduler=PBT(4, 8), maximize="score")


@pytest.mark.parametrize("kind", ["path", "uri"])
def test_unfinished_trials_are_in_storage_and_the_front_comes_home(kind):
    shared = Path("shared disk")
    storage = shared if kind == "path" else shared.absolute().as_uri()
    search = dataclasses.replace(PLAIN, storage=storage)
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        search.run("a", inline=True)
    assert 3 <= len(list(shared.glob("a/*.pt"))) <= 4
    assert not Path("a/checkpoints").exists()
    assert "shared" not in Path("a/journal.jsonl").read_text()
    with pytest.raises(InputError, match="Give it again"):
        PLAIN.run("a", inline=True)
    with pytest.raises(SearchError, match=r"cannot read a/trial.* in `storage`"):
        dataclasses.replace(PLAIN, storage="mistyped").run("a", inline=True)

    results, plain = search.run("a", inline=True), PLAIN.run("b", inline=True)
    assert sorted(r["score"] for r in results.rows) == sorted(r["score"] for r in plain.rows)
    assert not list(shared.glob("a/*"))
    assert results.checkpoint(results.best).parent == Path("a/checkpoints").absolute()


@pytest.mark.parametrize("storage", ["file/below", "nonsense://place", 3])
def test_storage_that_cannot_be_written_is_refused(storage):
    Path("file").touch()
    with pytest.raises(InputError, match="storage: "):
        dataclasses.replace(PLAIN, storage=storage).run("a", inline=True)


def test_the_finalists_storage_is_tried_before_the_search():
    search = dataclasses.replace(PLAIN, trial=dict.copy, scheduler=None, finish=Sum, storage="x://")
    with pytest.raises(InputError, match="storage: "):
        search.run("a", inline=True)


def test_a_journal_can_name_no_file_but_a_checkpoint():
    assert is_shared("a/trial1-step2-0f.pt")
    others = ["../trial1-step2-0f.pt", "a/../trial1-step2-0f.pt", "a/notes.txt", "trial1-step2.pt"]
    assert not any(map(is_shared, others))
