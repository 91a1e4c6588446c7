"""Features of what a runtime can settle before the model runs: constants, shapes, branches and idle operators."""

from typing import cast

import numpy as np

from npufit.graph.bodies import HOLDER, is_decided
from npufit.graph.cutting import is_overridable
from npufit.graph.features.registry import op_feature, tensor_feature
from npufit.graph.node import Node, bodies, defined_in
from npufit.graph.operators import Op, Tensor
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


@op_feature()
def inside(op: Op) -> str | None:
    """The operator whose body holds it: If, Loop or Scan. An If that is `decided` does not count."""
    return cast(str | None, op.graph.memo.get(HOLDER))


@op_feature("If")
def decided(op: Op) -> bool:
    """Whether folding constants settles its branch before the model runs."""
    return is_decided(op.graph, op.node)


@op_feature("If")
def branches_share_names(op: Op) -> bool:
    """Whether both branches make a tensor of the same name."""
    first, second = (set(defined_in(body, nested=False)) for body in bodies(op.node.proto))
    return not first.isdisjoint(second)


@op_feature("MaxPool", "AveragePool", "Resize", "Div", "Transpose")
def no_op(op: Op) -> bool:
    """Whether its result is always its first operand."""
    if op.inputs[0].shape != op.output.shape:
        return False
    if op.type == "Div":
        return op.inputs[1].is_constant and bool(np.all(op.inputs[1].value == 1))
    if op.type == "Transpose":
        return list(op.attrs["perm"]) == sorted(op.attrs["perm"])
    if op.type == "Resize":
        return set(op.attrs["scales"]) == {1} and op.attrs["coordinate_transformation_mode"] != "tf_crop_and_resize"
    return {*op.attrs["kernel_shape"], *op.attrs["strides"]} == {1}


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
