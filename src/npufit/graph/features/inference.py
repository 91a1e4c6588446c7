"""Features of what a runtime can work out from the file before it runs: constants and shapes."""

import numpy as np

from npufit.graph.defaults import is_overridable
from npufit.graph.features.registry import tensor_feature
from npufit.graph.node import Node
from npufit.graph.operators import Tensor
from npufit.graph.shapes import schema_of
from npufit.graph.structure import Graph


@tensor_feature
def overridable(tensor: Tensor) -> bool:
    """Whether it is, or is computed from, a weight that the file also lists as an input, so that nothing folds it."""
    return is_overridable(tensor.graph, tensor.name)


def _shaping_inputs(graph: Graph, node: Node) -> tuple[str, ...]:
    """The inputs that inference needs to know the shape of the result."""
    if node.op in ("ScatterND", "ScatterElements"):
        return node.inputs[:1]
    result = graph.type(node.outputs[0])
    if node.op == "Range" or (node.op in ("Gather", "Squeeze") and result.dims == () and result.dtype == np.int64):
        return ()  # a list or one size out of a shape, whatever it is made from
    is_reshaped = node.op == "Reshape" and node.inputs[1] in graph.constants
    if is_reshaped and (result.shape is None or np.all(graph.value(node.inputs[1]) > 0)):
        return node.inputs[1:]
    return node.reads


def _uninferred_tensors(graph: Graph) -> set[str]:
    stored = {name for name, known in graph.source.declared.items() if known.shape is not None}
    lost: set[str] = set()
    for node in graph.nodes:
        schema = None if node.domain else schema_of(node.op, "", graph.opset)
        is_opaque = schema is not None and not schema.has_type_and_shape_inference_function
        if is_opaque or not lost.isdisjoint(_shaping_inputs(graph, node)):
            lost.update(name for name in node.outputs if name not in stored and name not in graph.output_set)
    return lost


@tensor_feature
def uninferred(tensor: Tensor) -> bool:
    """Whether the file does not store its shape and ONNX's own inference loses it, as behind an old GreaterOrEqual."""
    graph = tensor.graph
    if graph.source.stored_shapes is None:
        return False
    if "uninferred" not in graph.memo:
        graph.memo["uninferred"] = _uninferred_tensors(graph)
    return tensor.name in graph.memo["uninferred"]
