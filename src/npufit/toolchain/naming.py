"""A model under names that are safe to paste into C source or a configuration file, as some vendors' tools do."""

from collections import defaultdict

import onnx

from npufit.graph import Graph, to_proto
from npufit.graph.node import all_bodies
from npufit.graph.rename import rename_in_place


def with_plain_names(graph: Graph) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The model with tensors called t0, t1, ..., and each tensor's new name by its own."""
    model = to_proto(graph)
    plain: dict[str, str] = defaultdict(lambda: f"t{len(plain)}")
    rename_in_place(model.graph, plain.__getitem__)
    for number, body in enumerate((model.graph, *all_bodies(*model.graph.node))):
        body.name = f"g{number}"
        for index, node in enumerate(body.node):
            node.name = f"g{number}n{index}"
    return model, dict(plain)
