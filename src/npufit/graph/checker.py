"""Holds every model that is handed to the user to ONNX's checker."""

from dataclasses import replace

import onnx
from onnx import helper

from npufit.errors import InputError, first_line
from npufit.graph.disputes import settle_shapes
from npufit.graph.node import TensorType, all_nodes, bodies
from npufit.graph.saving import without_large_weights
from npufit.graph.shapes import LARGEST_SETTING, schema_of
from npufit.graph.structure import Graph
from npufit.graph.validation import contradicts


def checked(made: Graph, original: Graph) -> Graph:
    """`made`, such that it passes the checker's full check when saved. Raises InputError when it cannot.

    A fault that the user's model has too, such as an operator that only a vendor defines, refuses nothing.
    """
    # The checker stops at such an operator, or else writes a warning into our standard output.
    undefined = _undefined(made)
    if (undefined and undefined <= _undefined(original)) or not _complaint(_outline(made)):
        return made
    made, _ = settle_shapes(made)
    made = made.copy(source=replace(made.source, disputed=_disputed(made)))
    complaint = _complaint(model := _outline(made))
    if not complaint or _complaint(_as_given(original)):
        return made
    for value in (*model.graph.input, *model.graph.output):
        if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape"):
            raise InputError(
                f"The rank of {value.name!r} is not known, and ONNX needs it at the edge of a model. "
                "Store its shape in the file, or cut elsewhere."
            )
    if _complaint(_outline(original, store_shapes=False)):
        raise InputError(f"At these input shapes the model is not valid ({complaint}). Give others with --shape.")
    raise InputError(f"The new model fails ONNX's checker ({complaint}), so it was not written. Report this as a bug.")


def _undefined(graph: Graph) -> set[str]:
    """The operators in the standard domain that ONNX does not define."""
    ops = {node.op for node in graph.nodes if not node.domain}
    inner = (one for node in graph.nodes for body in bodies(node.proto) for one in all_nodes(body.node))
    ops.update(one.op_type for one in inner if not one.domain)
    return {op for op in ops if not schema_of(op, "", graph.opset)}


def _complaint(model: onnx.ModelProto) -> str | None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return first_line(error)
    return None


def _outline(graph: Graph, *, store_shapes: bool = True) -> onnx.ModelProto:
    """The model as it is saved, with its large weights as inputs, so that none is copied or read."""
    omitted = {name for name, weight in graph.weights.items() if (weight.type.size or 0) > LARGEST_SETTING}
    model, large = without_large_weights(graph, store_shapes=store_shapes, omitted=omitted)
    unlisted = sorted({*omitted, *large} - {value.name for value in model.graph.input})
    model.graph.input.extend(helper.make_value_info(name, graph.types[name].to_proto()) for name in unlisted)
    return model


def _as_given(graph: Graph) -> onnx.ModelProto:
    """The user's model without the sizes that npufit pinned or worked out."""
    model = _outline(graph, store_shapes=False)
    header = graph.source.header.graph
    stated = {value.name: value for value in (*header.input, *header.output)}
    for value in (*model.graph.input, *model.graph.output):
        value.CopyFrom(stated.get(value.name, value))
    return model


def _disputed(graph: Graph) -> frozenset[str]:
    """The tensors to which ONNX's inference gives another size than ONNX Runtime's kernels, which we follow."""
    model = _outline(graph, store_shapes=False)
    del model.graph.output[:]
    try:
        inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return frozenset()
    return frozenset(one.name for one in inferred if contradicts(TensorType.from_proto(one.type), graph.type(one.name)))
