"""Features of the model as a whole. Rules reach them through `model.`."""

from npufit.graph.features.registry import model_feature
from npufit.graph.op_types import QDQ
from npufit.graph.operators import is_qdq_node
from npufit.graph.runtime import ir_version_for
from npufit.graph.structure import Graph


@model_feature
def format(graph: Graph) -> str:
    """The format of the file that the vendor's tools get: onnx or tflite."""
    return graph.format


@model_feature
def opset(graph: Graph) -> int:
    """Version of the standard operator set."""
    return graph.opset


@model_feature
def ir_version(graph: Graph) -> int:
    """Version of the ONNX file format."""
    return graph.source.header.ir_version or ir_version_for(graph.opset)


@model_feature
def quantized(graph: Graph) -> bool:
    """Whether any run-time tensor is quantised."""
    if graph.source.planned:
        return True
    nodes = (node for node in graph.nodes if not graph.is_constant(node))
    return any(
        (node.op in QDQ and is_qdq_node(graph, node)) or node.op.startswith("QLinear") or node.op == "QGemm"
        for node in nodes
    )


@model_feature
def shapes_stored(graph: Graph) -> bool:
    """Whether the file states the shape of its inner tensors, as shape inference leaves it."""
    inner = (name for node in graph.nodes if not graph.is_constant(node) for name in node.outputs if name)
    known = [name for name in inner if name not in graph.output_set and graph.types[name].dims is not None]
    stored = graph.source.stored_shapes
    return stored is None or not known or not stored.isdisjoint(known)


@model_feature
def dynamic_inputs(graph: Graph) -> tuple[str, ...] | None:
    """The inputs whose shape is still not known after --shape, with a symbolic batch counted as 1."""
    return tuple(name for name, known in graph.inputs.items() if known.shape is None) or None


@model_feature
def listed_weights(graph: Graph) -> int:
    """Number of weights that the file also lists as inputs, which a runtime may then treat as variable."""
    return len(graph.source.listed_weights)


@model_feature
def selects_boxes(graph: Graph) -> bool:
    """Whether it has a TopK or a NonMaxSuppression, as the head of a detector does."""
    return any(node.op in ("TopK", "NonMaxSuppression") for node in graph.nodes)


@model_feature
def input_count(graph: Graph) -> int:
    """Number of inputs, weights aside."""
    return len(graph.inputs)


@model_feature
def output_count(graph: Graph) -> int:
    """Number of outputs."""
    return len(graph.outputs)


@model_feature
def operator_count(graph: Graph) -> int:
    """Number of operators that compute something at run time."""
    return sum(1 for _ in graph.ops())
