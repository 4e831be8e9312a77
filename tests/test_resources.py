import pytest
from ray import tune

from raynas import InputError, Search
from raynas.resources import Resources, divide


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
