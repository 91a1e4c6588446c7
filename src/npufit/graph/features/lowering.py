"""Features that decide how a runtime folds, fuses and lowers an operator."""

import math
import string

import numpy as np

from npufit.graph.cutting import ancestors
from npufit.graph.features.elementwise import BROADCASTING
from npufit.graph.features.registry import op_feature, tensor_feature
from npufit.graph.node import Node
from npufit.graph.operators import Op, Tensor
from npufit.graph.parameters import WINDOWED
from npufit.graph.quantization import integer_form
from npufit.graph.shapes import schema_of
from npufit.graph.structure import Graph
from npufit.graph.work import MOVES

_CONSTANT_TOLERANCE = 1e-3  # exporters write sqrt(2) with as few as four digits
_LONGEST_LOOK_BACK = 16
_KEEPS_LAYOUT = (*BROADCASTING, "Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Concat")


@tensor_feature
def overridable(tensor: Tensor) -> bool:
    """Whether it is, or is computed from, a weight that the file also lists as an input, so that nothing folds it."""
    graph = tensor.graph
    if not tensor.is_constant or not graph.source.overridable_weights:
        return False
    if "overridable" not in graph.memo:
        graph.memo["overridable"] = frozenset(graph.source.overridable_weights)
    shapes = (node.inputs[0] for node in ancestors(graph, [tensor.name]) if node.op in ("Shape", "Size"))
    nodes = ancestors(graph, [tensor.name], stop_at=shapes)
    read = (name for node in nodes if node.op not in ("Shape", "Size") for name in node.reads)
    return not graph.memo["overridable"].isdisjoint((tensor.name, *read))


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


@op_feature()
def highest_rank(op: Op) -> int:
    """The highest rank among its data operands and results."""
    return max(tensor.rank for tensor in (*op.inputs, *op.outputs))


@tensor_feature
def moved_codes(tensor: Tensor) -> bool:
    """Whether it holds the codes of a Q node or a QOperator, as they are or after moves that know no scale."""
    graph, name = tensor.graph, tensor.name
    for _ in range(_LONGEST_LOOK_BACK):
        node = graph.producers.get(name)
        if node is None or node.op not in MOVES:
            return node is not None and (node.op == "QuantizeLinear" or integer_form(node) is not None)
        name = node.inputs[0]
    return False


@op_feature()
def float64_io(op: Op) -> bool:
    """Whether it reads a float64 model input or writes a float64 model output."""
    if not any(tensor.type.dtype == np.float64 for tensor in (*op.inputs, *op.outputs)):
        return False
    results = [*op.outputs, *(reader.output for reader in op.consumers if reader.type == "Identity")]
    ends = [*(one for one in op.inputs if one.is_graph_input), *(one for one in results if one.is_graph_output)]
    return any(tensor.type.dtype == np.float64 for tensor in ends)


@op_feature()
def beside_inner_float64(op: Op) -> bool:
    """Whether it shares a static float64 tensor with a standard operator of which `float64_io` does not hold."""

    def is_static_float64(tensor: Tensor) -> bool:
        return tensor.type.dtype == np.float64 and tensor.type.shape is not None

    before = (tensor.producer for tensor in filter(is_static_float64, op.inputs))
    after = (reader for tensor in filter(is_static_float64, op.outputs) for reader in tensor.consumers)
    return any(other and not other.node.domain and not float64_io(other) for other in (*before, *after))


@op_feature("Slice")
def open_slice(op: Op) -> bool:
    """Whether it is written as [0:] on every axis, with the largest int64 as the end: a no-op at any shape."""
    if not all(tensor.is_constant for tensor in op.parameter_inputs.values()):
        return False
    wanted = {"starts": 0, "ends": np.iinfo(np.int64).max, "steps": 1}
    return all(np.all(np.asarray(op.given.get(key, value), np.int64) == value) for key, value in wanted.items())


@op_feature("Cast", "Expand")
def keeps_type(op: Op) -> bool:
    """Whether its result has the shape and element type of its operand."""
    return op.inputs[0].dtype == op.output.dtype and (op.type == "Cast" or op.inputs[0].shape == op.output.shape)


@op_feature("Add", "Sub", "Mul", "Div")
def neutral_operand(op: Op) -> bool:
    """Whether it adds or subtracts a single constant 0, or multiplies or divides by a single constant 1."""
    candidates = op.inputs if op.type in ("Add", "Mul") else op.inputs[1:]
    neutral = 0 if op.type in ("Add", "Sub") else 1
    return len(op.variables) == 1 and any(
        tensor.is_constant
        and tensor.size == 1
        and tensor.rank <= op.variables[0].rank
        and tensor.value.item() == neutral
        for tensor in candidates
    )


@op_feature("Transpose")
def keeps_unit_axis(op: Op) -> bool:
    """Whether an axis of size 1 stays in its place, so that the same move works at a lower rank."""
    return any(axis == index and op.inputs[0].shape[axis] == 1 for index, axis in enumerate(op.attrs["perm"]))


@op_feature("Gather")
def splits_axis(op: Op) -> bool:
    """Whether constant indices take each element once, row by row or column by column, as a Reshape would."""
    indices, length = op.inputs[1], op.inputs[0].shape[op.attrs["axis"]]
    if not indices.is_constant or indices.size != length:
        return False
    return any(np.array_equal(indices.value.ravel(order), np.arange(length)) for order in ("C", "F"))


@op_feature("Einsum")
def plain_equation(op: Op) -> str:
    """The equation without spaces, and with its letters renamed a, b, c in order of appearance."""
    equation = op.attrs["equation"].replace(" ", "")
    letters = dict.fromkeys(filter(str.isalpha, equation))
    return str(equation.translate(dict(zip(map(ord, letters), string.ascii_letters))))


@op_feature("LSTM", "GRU", "RNN")
def activations(op: Op) -> str | None:
    """The gate functions that the node names, joined by commas and spelled as in the file."""
    return ",".join(op.given.get("activations", ())) or None


@op_feature("LSTM", "GRU", "RNN")
def stops_early(op: Op) -> bool:
    """Whether a constant sequence_lens is shorter than the input."""
    lengths = op.input(4)
    steps = op.inputs[0].shape[1 if op.attrs.get("layout") else 0]
    return lengths is not None and lengths.is_constant and bool(np.any(lengths.value < steps))


def _other_operand(op: Op | None, tensor: Tensor) -> Tensor | None:
    return next((one for one in op.inputs if one.root != tensor.root), None) if op else None


def _is_about(tensor: Tensor | None, number: float) -> bool:
    return tensor is not None and tensor.is_constant and np.allclose(tensor.value, number, rtol=_CONSTANT_TOLERANCE)


@op_feature("Erf")
def spells_gelu(op: Op) -> bool:
    """Whether the nodes around it compute x * (Erf(x / sqrt(2)) + 1) * 0.5, in any order of the factors."""
    scaling, addition = op.inputs[0].producer, op.only_consumer
    product = addition.only_consumer if addition else None
    if scaling is None or addition is None or product is None or not scaling.variables:
        return False
    x, half = scaling.variables[0], _other_operand(product, addition.output)
    if half is not None and half.root == x.root:
        half = _other_operand(product.only_consumer, product.output)
    elif half is not None and not half.is_constant:
        half = _other_operand(half.producer, x)
    return (
        _is_about(_other_operand(scaling, x), math.sqrt(2 if scaling.type == "Div" else 0.5))
        and _is_about(_other_operand(addition, op.output), 1)
        and _is_about(half, 0.5)
    )


@op_feature("Pad")
def follows_window(op: Op) -> bool:
    """Whether it reads a convolution or pool through element-wise operators alone, and so may run channels-last."""
    before = op.inputs[0].producer
    for _ in range(_LONGEST_LOOK_BACK):
        if before is None or before.type not in _KEEPS_LAYOUT or not before.variables:
            break
        before = before.variables[0].producer
    return before is not None and before.type in (*WINDOWED, "BatchNormalization", "InstanceNormalization", "Resize")


def _spans(op: Op) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(op.attrs["kernel_shape"], op.attrs["dilations"])]


@op_feature(*WINDOWED)
def absorbs_pad(op: Op) -> bool:
    """Whether it is a Conv or AveragePool behind a zero Pad of the plane, which an optimiser merges into its pads."""
    source = op.inputs[0]
    pad = source.producer if op.type in ("Conv", "AveragePool") and not source.is_quantized else None
    if pad is None or pad.type != "Pad" or pad.only_consumer is None or pad.attrs["mode"] != "constant":
        return False
    if op.type == "AveragePool" and any(op.attrs["pads"]) and not op.attrs["count_include_pad"]:
        return False
    pads, rank = pad.attrs["pads"], source.rank
    return pad.attrs["value"] == 0 and min(pads) >= 0 and not any(pads[:2] + pads[rank : rank + 2])


@op_feature(*WINDOWED)
def merged_pads(op: Op) -> tuple[int, ...]:
    """Its pads, with those of a Pad that it absorbs."""
    pad, rank = op.inputs[0].producer, op.inputs[0].rank
    if pad is None or not absorbs_pad(op):
        return tuple(op.attrs["pads"])
    absorbed = pad.attrs["pads"][2:rank] + pad.attrs["pads"][rank + 2 :]
    return tuple(own + more for own, more in zip(op.attrs["pads"], absorbed))


@op_feature(*WINDOWED)
def start_pad(op: Op) -> int:
    """The largest of its merged pads at the beginning of an axis."""
    return int(max(merged_pads(op)[: len(op.attrs["kernel_shape"])]))


@op_feature(*WINDOWED)
def symmetric_pads(op: Op) -> bool:
    """Whether each axis is padded alike at both ends."""
    pads, count = op.attrs["pads"], len(op.attrs["kernel_shape"])
    return bool(pads[:count] == pads[count:])


@op_feature(*WINDOWED)
def first_row_is_padding(op: Op) -> bool:
    """Whether the first window along the outermost spatial axis holds nothing but padding."""
    return merged_pads(op)[0] >= _spans(op)[0]


@op_feature("MaxPool", "AveragePool", "LpPool")
def drops_last_window(op: Op) -> bool:
    """Whether ceil_mode would begin a last window past the input, which ONNX leaves out."""
    pads, count = op.attrs["pads"], len(op.attrs["kernel_shape"])
    axes = zip(op.inputs[0].shape[2:], pads, pads[count:], _spans(op), op.attrs["strides"])
    return bool(op.attrs["ceil_mode"]) and any(
        math.ceil((size + before + after - span) / stride) * stride >= size + before
        for size, before, after, span, stride in axes
    )


@op_feature("Pad")
def height_pad(op: Op) -> int:
    """The larger of the two pads on axis -2."""
    pads, rank = op.attrs["pads"], op.inputs[0].rank
    return int(max(pads[rank - 2], pads[-2])) if rank > 1 else 0


@op_feature("Pad")
def last_axis_pad(op: Op) -> int:
    """The larger of the two pads on the last axis."""
    pads = op.attrs["pads"]
    return int(max(pads[op.inputs[0].rank - 1], pads[-1]))
