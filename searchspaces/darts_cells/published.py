"""The genotypes that papers have published, by name."""

from searchspaces.darts_cells.genotype import OPS, Cell, Genotype

_OPS = dict(zip(("mx", "av", "id", "s3", "s5", "d3", "d5", "s7", "c7"), OPS, strict=True))


def cell(edges: str, *concat: int) -> Cell:
    """From edges like `s3:1`, which is `sep_conv_3x3` of node 1."""
    pairs = [(_OPS[edge[:2]], int(edge[3])) for edge in edges.split()]
    return Cell(pairs, concat) if concat else Cell(pairs)


_CELLS = {
    "NASNet": (
        cell("s5:1 s3:0  s5:0 s3:0  av:1 id:0  av:0 av:0  s3:1 id:1", 2, 3, 4, 5, 6),
        cell("s5:1 s7:0  mx:1 s7:0  av:1 s5:0  id:3 av:2  s3:2 mx:1", 4, 5, 6),
    ),
    "AmoebaNet": (
        cell("av:0 mx:1  s3:0 s5:2  s3:0 av:3  s3:1 id:1  id:0 av:1", 4, 5, 6),
        cell("av:0 s3:1  mx:0 s7:2  s7:0 av:1  mx:0 mx:1  c7:0 s3:5", 3, 4, 6),
    ),
    "DARTS_V1": (
        cell("s3:1 s3:0  id:0 s3:1  id:0 s3:1  s3:0 id:2"),
        cell("mx:0 mx:1  id:2 mx:0  mx:0 id:2  id:2 av:0"),
    ),
    "DARTS_V2": (
        cell("s3:0 s3:1  s3:0 s3:1  s3:1 id:0  id:0 d3:2"),
        cell("mx:0 mx:1  id:2 mx:1  mx:0 id:2  id:2 mx:1"),
    ),
    "MDENAS": (
        cell("s5:1 s3:0  id:0 s5:1  s5:3 s3:1  d5:3 mx:4"),
        cell("mx:0 s5:1  id:0 id:1  s3:3 id:2  d3:3 s5:0"),
    ),
    "DDPNAS_V1": (
        cell("s5:0 mx:1  s3:2 mx:0  d5:0 s3:1  av:2 mx:4"),
        cell("s3:1 d5:0  d5:1 s5:0  s3:0 av:3  mx:1 s3:0"),
    ),
    "DDPNAS_V2": (
        cell("s5:0 id:1  d5:2 mx:0  s5:1 id:2  id:1 s3:3"),
        cell("mx:0 s3:1  s3:2 av:0  av:0 d3:1  s3:0 mx:4"),
    ),
    "DDPNAS_V3": (
        cell("s5:0 mx:1  id:0 av:2  d3:1 s5:0  mx:0 d5:4"),
        cell("d3:0 mx:1  s3:1 s3:2  av:0 av:2  mx:1 mx:3"),
    ),
    "DDPNAS_V3_constraint_4": (
        cell("s5:0 s3:1  s3:0 id:1  s3:0 d3:3  s5:0 av:4"),
        cell("s5:1 id:0  s5:1 d3:0  s5:1 mx:0  s5:1 av:3"),
    ),
    "dynamic_SNG_V3": (
        cell("s5:0 s5:1  mx:0 id:1  s3:2 s3:1  id:4 s5:3"),
        cell("s5:1 d3:0  id:2 av:0  av:1 d5:2  s3:3 d5:2"),
    ),
    "EA_BPE1": (
        cell("av:0 id:1  id:0 s3:1  s5:0 d5:1  s3:0 s5:2"),
        cell("mx:0 s3:1  s5:0 s5:2  s3:0 id:2  mx:1 id:2"),
    ),
    "EA_BPE2": (
        cell("id:0 av:1  mx:0 id:2  d3:1 av:2  s3:1 s3:2"),
        cell("av:0 d3:1  d5:0 s5:2  s3:0 s5:1  id:1 s3:4"),
    ),
    "RL_BPE1": (
        cell("id:0 d3:1  s3:1 av:2  s3:0 mx:3  s5:0 av:3"),
        cell("d3:0 s5:1  s5:0 mx:1  d3:2 s5:3  av:0 s3:4"),
    ),
    "RL_BPE2": (
        cell("id:0 av:1  s3:0 s3:1  s5:0 id:1  av:0 av:2"),
        cell("s5:0 id:1  av:1 s3:2  d5:1 s3:3  av:1 mx:4"),
    ),
    "DARTS_BPE1": (
        cell("s3:0 d3:1  s3:0 s3:1  s5:0 s5:2  s3:4 s5:3"),
        cell("d3:0 s5:1  s5:1 s5:0  s5:3 d5:2  d5:4 s5:3"),
    ),
    "DARTS_BPE2": (
        cell("s3:0 s3:1  s3:0 s3:2  s3:0 s5:3  s3:4 s3:0"),
        cell("d5:1 s5:0  av:0 s5:1  d5:3 s5:2  s3:2 s3:1"),
    ),
    "RS_BPE1": (
        cell("s5:0 d3:1  mx:0 s3:1  id:3 s5:0  s3:2 id:0"),
        cell("d5:1 mx:0  s3:1 mx:0  d3:0 mx:1  d3:2 s3:0"),
    ),
    "RS_BPE2": (
        cell("id:1 s3:0  av:2 id:0  s3:1 av:3  av:0 d3:2"),
        cell("id:1 d3:0  mx:1 d3:0  d5:3 mx:0  id:3 d3:2"),
    ),
}
GENOTYPES = {name: Genotype(*cells) for name, cells in _CELLS.items()}
