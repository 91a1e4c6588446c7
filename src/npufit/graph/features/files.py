"""Features in the terms of the user's file. They differ from the others only where that file is not ONNX."""

from typing import cast

from npufit.graph.features.layout import WITH_AXES, WITH_AXIS, axes_from_end
from npufit.graph.features.registry import model_feature, op_feature, tensor_feature
from npufit.graph.imported import OPAQUE_DOMAIN, FileTensor
from npufit.graph.node import Shape
from npufit.graph.operators import Op, Tensor
from npufit.graph.structure import Graph


@op_feature()
def file_op(op: Op) -> str:
    """The operator of the user's file that it computes, or is a part of: CONV_2D in TFLite, also for its fused Relu."""
    operator = op.graph.shown_file and op.graph.shown_file.operator_of.get(op.name)
    return operator.type if operator else op.node.op


@op_feature()
def opaque(op: Op) -> str | None:
    """For an operator of an imported file that ONNX cannot express: whether it is custom or built-in there."""
    return None if op.node.domain != OPAQUE_DOMAIN else "built-in" if op.node.op.isupper() else "custom"


@op_feature(*WITH_AXES, *WITH_AXIS, "Pad")
def file_axes(op: Op) -> tuple[int, ...]:
    """The axes that it works on, from 0 and as the user's file orders them: 3 is the channel of a TFLite image."""
    order = _order(op.inputs[0])
    return tuple(sorted(order.index(axis + len(order)) for axis in axes_from_end(op)))


@model_feature
def unpacked_weights(graph: Graph) -> int:
    """Number of operators in an imported file that only unpack a stored constant, as from float16."""
    return sum(not one.nodes for one in graph.shown_file.operators) if graph.shown_file else 0


@tensor_feature
def file_shape(tensor: Tensor) -> Shape:
    """All dimensions, in the order that the user's file has them."""
    return tuple(tensor.shape[axis] for axis in _order(tensor))


def file_tensor(tensor: Tensor) -> FileTensor | None:
    """The tensor of an imported file that holds the same data, in whatever layout and type."""
    graph = tensor.graph
    if graph.shown_file is None:
        return None
    if tensor.name in graph.shown_file.tensor_at:
        return graph.shown_file.tensor_at[tensor.name]
    if "file tensors" not in graph.memo:
        held = graph.shown_file.tensors.values()
        graph.memo["file tensors"] = {Tensor(graph, one.ours).root: one for one in reversed(list(held))}
    return cast(FileTensor | None, graph.memo["file tensors"].get(tensor.root))


def _order(tensor: Tensor) -> tuple[int, ...]:
    """Our axes, in the file's order."""
    graph, order = tensor.graph, tuple(range(tensor.rank))
    if graph.shown_file is None or tensor.is_constant:
        return order
    if (held := file_tensor(tensor)) is None:  # it lies within an operator, as before a fused activation
        reader = next(iter(tensor.consumers), None)
        return _order(reader.output) if reader and reader.output.shape == tensor.shape else order
    if graph.type(held.ours).dims is None or len(graph.type(held.ours).dims or ()) != tensor.rank:
        return order
    stated = tuple(Tensor(graph, held.ours).shape[axis] for axis in held.axes or order)
    channels_first = (0, *order[2:], 1) if order[2:] else order
    is_moved = _layout_changes(tensor) != _layout_changes(Tensor(graph, held.ours))
    guess = (order if held.axes else channels_first) if is_moved else held.axes or order
    return next(
        (one for one in (guess, order, channels_first) if tuple(tensor.shape[at] for at in one) == stated), order
    )


def _layout_changes(tensor: Tensor) -> int:
    graph, name, root, count = tensor.graph, tensor.name, tensor.root, 0
    while name != root:
        count += graph.producers[name].op in ("Transpose", "Reshape")
        name = graph.producers[name].inputs[0]
    return count
