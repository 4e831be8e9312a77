import pytest
import torch

from raynas import InputError, Search
from raynas.spaces.tensors import load_slices
from searchspaces import darts, darts_widths, network
from searchspaces.darts_cells import layers
from searchspaces.darts_cells.genotype import OPS, read
from searchspaces.darts_cells.published import GENOTYPES
from trials import Data, Train
from trials.supernet.shared_weights import initial_weights
from trials.training.network import NetworkTraining
from trials.training.recipe import Recipe

V2 = str(GENOTYPES["DARTS_V2"])
NESTED = """genotype = Genotype(
    normal=[[("sep_conv_3x3", 0), ("sep_conv_3x3", 1)], [("sep_conv_3x3", 0), ("sep_conv_3x3", 1)],
        [("sep_conv_3x3", 1), ("skip_connect", 0)], [("skip_connect", 0), ("dil_conv_3x3", 2)]],
    normal_concat=range(2, 6),
    reduce=[[("max_pool_3x3", 0), ("max_pool_3x3", 1)], [("skip_connect", 2), ("max_pool_3x3", 1)],
        [("max_pool_3x3", 0), ("skip_connect", 2)], [("skip_connect", 2), ("max_pool_3x3", 1)]],
    reduce_concat=range(2, 6))"""
SMALL = darts(shape=(3, 8, 8), classes=2, width=4, cells=3)
DATA = Data((torch.randn(24, 3, 8, 8), torch.arange(24) % 2), 0.25)


@pytest.mark.parametrize(
    "text",
    [
        NESTED,
        V2,
        f"04/12 10:15:03 AM genotype = {V2}",
        V2.replace("'", "\u2019").replace("_", " "),
        V2.replace(", 0)", ", np.int64(0))"),
        V2.replace("(", "[").replace(")", "]").replace("=", ": "),
    ],
)
def test_a_genotype_as_it_is_pasted(text):
    assert SMALL.format(text) == V2


def test_published_genotypes_are_in_the_space_or_built_by_network():
    assert len(GENOTYPES) == 18
    for name, genotype in GENOTYPES.items():
        assert read(str(genotype)) == genotype
        if name in ("NASNet", "AmoebaNet"):
            with pytest.raises(InputError, match=r"10 edges, not 8. network\(text\) builds"):
                SMALL.parse(str(genotype))
        else:
            assert SMALL.format(str(genotype)) == str(genotype)
    assert network(str(GENOTYPES["NASNet"])).state_dict().keys() == (
        network("NASNet").state_dict().keys()
    )
    wider = darts(width=4, cells=3, ops=OPS)
    assert (
        wider.build(V2.replace("dil_conv_3x3", "conv_7x1_1x7"))(torch.zeros(2, 3, 9, 9)).ndim == 2
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dil_conv_3x3", "conv_9", r"normal, edge 7 \(into node 5\): conv_9 is not one of max_"),
        ("dil_conv_3x3", "sep_conv_7x7", r"edge 7 .*sep_conv_7x7 is not one of .*network\(text\)"),
        (
            "3x3', 2)",
            "3x3', 5)",
            r"edge 7 \(into node 5\): its input 5 is not one of 0, 1, 2, 3, 4",
        ),
        ("3x3', 2)", "3x3', 0)", "normal, node 5: it reads 0 twice"),
        (", ('dil_conv_3x3', 2)", "", "normal has 7 edges"),
        ("[2, 3, 4, 5])", "range(2, 7))", "reduce_concat: .* is not a list of nodes from 2, 3"),
        ("reduce=", "other=", "has no `reduce`"),
        ("'dil_conv_3x3'", "__import__('os').getcwd()", "edge 7 .*__import__ is not one of"),
    ],
)
def test_a_bad_genotype_names_its_edge(old, new, message):
    with pytest.raises(InputError, match=message):
        SMALL.parse(V2.replace(old, new))


def test_a_narrow_cell_takes_the_leading_channels_of_each_node_before_it():
    """So a wide network whose further channels are zero computes the same."""
    space = darts_widths(shape=(3, 8, 8), cells=3).only(**{f"width{i}": [4, 8] for i in range(3)})
    weights, x = initial_weights(space.family), torch.randn(2, 3, 8, 8)
    for name, tensor in weights.items():
        if name.startswith("cell") and name.endswith("weight") and tensor.ndim == 1:
            tensor[4:] = 0
    for tensor in (weights[name] for name in weights if name.startswith("cell")):
        if tensor.ndim == 4 and len(tensor) == 8:
            tensor[4:] = 0
    narrow, wide = space.build([0, 0, 0]).eval(), space.build([1, 1, 1]).eval()
    load_slices(narrow, weights), load_slices(wide, weights)
    assert torch.allclose(narrow(x), wide(x), atol=1e-6)


@pytest.mark.parametrize("side", [7, 8])
def test_the_auxiliary_head_pools_as_published(side):
    x = torch.randn(2, 3, side, side)
    assert torch.equal(layers.Quarters()(x), torch.nn.AvgPool2d(5, side - 5)(x))


def test_drop_path_drops_whole_samples_and_never_an_identity():
    x = (None, torch.ones(4000, 2, 3, 3))
    pool, skip = (layers.Edge(op, 0, True, 2, 1, False) for op in ("max_pool_3x3", "skip_connect"))
    pool.drop_path = skip.drop_path = 0.2
    kept = pool(x)[-1].flatten(1)
    assert kept.unique(dim=0).tolist() == [[0] * 18, [1.25] * 18]
    assert kept.mean() == pytest.approx(1, abs=0.05)
    assert torch.equal(skip(x)[-1], x[1])
    assert torch.equal(pool.eval()(x)[-1], x[1])


def trained(epochs, state=None, **settings):
    torch.manual_seed(0)
    training = NetworkTraining(SMALL.build(V2), Recipe(4, **settings), DATA, torch.device("cpu"))
    if state:
        training.load(state)
    for epoch in epochs:
        training.epoch(DATA.train, torch.arange(18).split(9), epoch, epoch)
    return training


def test_the_auxiliary_head_trains_the_network_resumes_and_is_no_part_of_it():
    settings = {"auxiliary": 0.4, "drop_path": 0.2}
    whole = trained([0, 1, 2], **settings)
    resumed = trained([2], trained([0, 1], **settings).state(whole=True), **settings)
    torch.testing.assert_close(resumed.state(whole=True), whole.state(whole=True))
    assert whole.state(whole=False).keys() == SMALL.build(V2).state_dict().keys()
    assert whole.training_copy.cell0_0to2_sep_conv_3x3.drop_path == pytest.approx(0.1)
    for name in settings:
        without = trained([0, 1, 2], **settings | {name: 0}).network
        assert not torch.allclose(without.stem.first[0].weight, whole.network.stem.first[0].weight)


@pytest.mark.parametrize("setting", ["auxiliary", "drop_path"])
def test_a_network_without_them_says_so(setting):
    trial = Train(DATA, 1, model=lambda config: network("ResNet-44"), **{setting: 0.2})
    with pytest.raises(RuntimeError, match=f"{setting}: no layer of this network"):
        Search({}, trial, maximize="accuracy").run("run", inline=True).best  # noqa: B018
