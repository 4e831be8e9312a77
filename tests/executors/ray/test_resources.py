import pytest
from ray import tune

from raynas import InputError, Search
from raynas.executors.ray.resources import Node, Resources, divide, on_nodes


def divided(machine, **asked):
    return divide(Search({"x": tune.choice([1])}, dict.copy, maximize="y", **asked), *machine)


@pytest.mark.parametrize(
    ("machine", "asked", "expected"),
    [
        ((8, 0), {}, (8, 1, 0)),
        ((8, 0), {"workers": 3}, (3, 2, 0)),
        ((2, 0), {"workers": 3}, (3, 0.666, 0)),
        ((8, 0), {"cpus": 0.5}, (16, 0.5, 0)),
        ((16, 2), {}, (2, 8, 1)),
        ((16, 2), {"gpus": 0}, (16, 1, 0)),
        ((16, 2), {"gpus": 0.4}, (4, 4, 0.4)),
        ((16, 2), {"workers": 5}, (5, 3, 0.333)),
        ((4, 2), {"cpus": 4}, (1, 4, 1)),
    ],
)
def test_defaults_use_the_whole_machine(machine, asked, expected):
    assert divided(machine, **asked) == Resources(*expected)


@pytest.mark.parametrize(
    ("machine", "asked", "message"),
    [
        ((2, 0), {"gpus": 1}, "gpus=1 is more than there is: 0 GPUs"),
        ((2, 0), {"cpus": 64}, "cpus=64 is more than there is: 2 CPUs"),
        ((8, 2), {"gpus": 0.6, "workers": 3}, "gpus=0.6 for each of 3 workers"),
        ((2, 0), {"workers": 1000}, "workers=1000 is too many for 2 CPUs"),
    ],
)
def test_resources_that_do_not_exist_are_refused(machine, asked, message):
    with pytest.raises(InputError, match=message):
        divided(machine, **asked)


HEAD, SMALL, LARGE = Node(4, 0), Node(4, 1), Node(48, 4)


@pytest.mark.parametrize(
    ("nodes", "asked", "workers", "expected"),
    [
        ([HEAD, SMALL, SMALL], {}, None, (2, 4, 1)),
        ([HEAD, SMALL, SMALL], {"gpus": 0}, None, (12, 1, 0)),
        ([Node(0, 0), SMALL, LARGE], {}, None, (5, 4, 1)),
        ([HEAD, HEAD], {"cpus": 3}, None, (2, 3, 0)),
        ([HEAD, HEAD, HEAD], {"cpus": 3}, None, (3, 3, 0)),
        ([HEAD, Node(16, 0)], {}, 1, (1, 16, 0)),
        ([HEAD, HEAD], {}, 3, (3, 2, 0)),
        ([Node(1, 0), Node(1, 0)], {}, 3, (3, 0.5, 0)),
    ],
)
def test_a_worker_fits_one_node(nodes, asked, workers, expected):
    search = Search({"x": tune.choice([1])}, dict.copy, maximize="y", **asked)
    assert on_nodes(search, workers, nodes) == Resources(*expected)


def test_what_only_two_nodes_together_have_is_refused():
    search = Search({"x": tune.choice([1])}, dict.copy, maximize="y", gpus=2)
    with pytest.raises(InputError, match="must fit one machine"):
        on_nodes(search, None, [SMALL, SMALL])
