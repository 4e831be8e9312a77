"""A network's operations as a TensorBoard graph."""

import re
from collections import Counter
from pathlib import Path

from tensorboardX import FileWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.graph_pb2 import GraphDef

from raynas.errors import InputError
from raynas.statistics.records import Statistics, unique


def write(found: Statistics, folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a TensorBoard graph goes into a folder")
    inputs = [{"name": name, "class": "Input", "outputs": [x]} for name, x in found.inputs.items()]
    rows: list[dict] = [*inputs, *found.operations]
    taken: Counter[str] = Counter()
    # TensorBoard folds nodes by the slashes in their names, and reads a colon as an output's index.
    paths = (re.sub(r"[^\w/]", "_", row["name"].replace(".", "/")).strip("/") for row in rows)
    names = {row["name"]: unique(p or "_", taken) for row, p in zip(rows, paths, strict=True)}
    graph = GraphDef()
    graph.versions.producer = 22
    for row in rows:
        reads = [names[name] for name in row.get("reads", ())]
        node = graph.node.add(name=names[row["name"]], op=row["class"], input=reads)
        for shape in row["outputs"]:
            drawn = node.attr["_output_shapes"].list.shape.add(unknown_rank=shape is None)
            for size in shape or ():
                drawn.dim.add(size=size)
        for key in ("macs", "receptive_field", "stride", "uncounted"):
            if row.get(key):
                node.attr[key].s = str(row[key]).encode()
    folder.mkdir(parents=True, exist_ok=True)
    writer = FileWriter(str(folder.resolve()))  # A relative `s3:...` would be taken for a URI.
    writer.add_event(Event(graph_def=graph.SerializeToString()))
    writer.close()
