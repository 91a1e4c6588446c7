"""What a graph computes by the ONNX specification: ONNX Runtime on the CPU, with its optimiser off."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from npufit.errors import InputError
from npufit.graph import Array, Graph, Node
from npufit.graph.node import bodies
from npufit.graph.op_types import RANDOM
from npufit.graph.runtime import CpuSession
from npufit.graph.saving import without_large_weights

Feeds = dict[str, Array]
MAX_RUN_ELEMENTS = 2**30
_THREADED_FROM_NODES = 50


class Reference:
    """Runs a graph for its outputs, or for any other of its tensors. Raises RunError when ONNX Runtime cannot."""

    def __init__(self, graph: Graph, outputs: Sequence[str] | None = None) -> None:
        for name in (*graph.inputs, *graph.producers):
            if (graph.type(name).size or 0) > MAX_RUN_ELEMENTS:
                raise InputError(f"Tensor {name!r} has over {MAX_RUN_ELEMENTS:,} elements, too many to run. Shrink it.")
        self.outputs = list(dict.fromkeys(graph.outputs if outputs is None else outputs))
        self._inputs = list(graph.inputs)
        # Large weights are fed like inputs, which ONNX Runtime reads in place instead of copying.
        model, self._weights = without_large_weights(graph, store_shapes=False)
        body = model.graph
        body.input.extend(helper.make_value_info(name, graph.types[name].to_proto()) for name in self._weights)
        del body.output[:]
        body.output.extend(onnx.ValueInfoProto(name=name) for name in self.outputs)
        self._session = CpuSession(model, threads=0 if len(body.node) >= _THREADED_FROM_NODES else 1)

    def __call__(self, feeds: Mapping[str, Array]) -> Feeds:
        given = {name: np.asarray(feeds[name]) for name in self._inputs}
        return dict(zip(self.outputs, self._session.run(self.outputs, given | self._weights)))


def run(graph: Graph, feeds: Mapping[str, Array], outputs: Sequence[str] | None = None) -> Feeds:
    return Reference(graph, outputs)(feeds)


def output_reference(graph: Graph) -> Callable[[Mapping[str, Array]], Feeds]:
    """What the user's file gives. For an imported one, that is what its format's own runtime gives."""
    file = graph.source.imported
    if file is None:
        return Reference(graph)
    return lambda feeds: file.run({name: feeds[name] for name in graph.inputs}, graph.outputs)


def runtime_name(graph: Graph) -> str:
    return graph.source.imported.runtime if graph.source.imported else "ONNX Runtime"


def is_random(graph: Graph, nodes: Sequence[Node] | None = None) -> bool:
    """Whether two runs of the graph, or of those nodes, can differ on the same inputs."""
    nodes = graph.nodes if nodes is None else nodes

    def draws(op: str, proto: onnx.NodeProto) -> bool:
        return op in RANDOM or any(draws(inner.op_type, inner) for body in bodies(proto) for inner in body.node)

    training = (node for node in nodes if node.op == "Dropout" and any(node.inputs[2:]))
    return any(draws(node.op, node.proto) for node in nodes) or any(
        graph.op(node).attrs.get("training_mode", True) for node in training
    )
