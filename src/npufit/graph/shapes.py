"""Types and shapes, node by node, so that constants computed on the way feed the nodes that follow."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from npufit.errors import InputError, first_line
from npufit.graph.node import UNKNOWN_TYPE, Array, Node, TensorType
from npufit.graph.op_types import QDQ
from npufit.graph.quantization import integer_form
from npufit.graph.runtime import operator_names

if TYPE_CHECKING:
    from npufit.graph.structure import Graph

LARGEST_SETTING = 4096  # elements; no shape depends on the values of a larger constant
ONNX_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)
_MAX_REMEMBERED = 20_000
# These take sizes from operands that need not be int64.
_SIZED_BY_VALUES = frozenset({"Resize", "Upsample", "Range", "OneHot", "Slice", "Pad", "STFT", "DFT", "CenterCropPad"})
_NEVER_SIZED_BY_VALUES = frozenset({"Add", "Sub", "Mul", "Div", "Gather", "Concat", "Cast", "Equal", "Where", "Shape"})
# Models hold these at earlier opsets too, where they mean the same but ONNX infers nothing.
_INFERRED_SINCE = {"GreaterOrEqual": 16, "LessOrEqual": 16, "LayerNormalization": 17}
_CONTRIB_SHAPED_LIKE = {"FusedConv": ("Conv", 3), "FusedGemm": ("Gemm", 3)}
_remembered: dict[tuple[Any, ...], list[TensorType]] = {}


class InvalidNodeError(InputError):
    """A node that does not fit its operands."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. Check the input shapes, or export the model again.")
        self.problem = problem


@cache
def schema_of(op: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op, opset, domain) if onnx.defs.has(op, opset, domain) else None


def infer(graph: Graph, node: Node) -> None:
    """Record the types of a node's outputs. Raises InputError when its operands contradict each other."""
    is_literal = node.op == "Constant" and not node.domain
    if is_literal and len(node.proto.attribute) == 1 and node.proto.attribute[0].name == "value":
        tensor = node.proto.attribute[0].t
        graph.types[node.outputs[0]] = TensorType(tensor.data_type, tuple(tensor.dims))
        return
    operands = tuple([graph.type(name) if name else None for name in (*node.inputs, *node.captures)])
    values = _size_operands(graph, node)
    opset = graph.opsets.get(node.domain, 1)
    sizes = tuple([(index, value.tobytes()) for index, value in values.items()])
    key = (node.op, node.domain, opset, node.attribute_key, operands, sizes, tuple(map(bool, node.outputs)))
    types = _remembered.get(key)
    if types is None:
        types = _infer_types(graph, node, values)
        if len(_remembered) > _MAX_REMEMBERED:
            _remembered.clear()
        if len(key[3]) < LARGEST_SETTING:
            _remembered[key] = types
    for name, inferred in zip(node.outputs, types):
        if inferred.dims is None and not inferred.container and (declared := graph.source.declared.get(name)):
            inferred = declared._replace(element=inferred.element or declared.element)
        if name:
            graph.types[name] = inferred


def complete_from_values(graph: Graph, node: Node) -> None:
    """Computes each constant result whose size depends on data, such as a NonZero's, to learn its shape."""
    for name in node.outputs:
        if name and graph.types[name].shape is None:
            graph.types[name] = TensorType.of_array(graph.value(name))


def _size_operands(graph: Graph, node: Node) -> dict[int, Array]:
    if node.op in _NEVER_SIZED_BY_VALUES:
        return {}
    values = {}
    for index, name in enumerate(node.inputs):
        if name in graph.constants:
            known = graph.types[name]
            is_size = known.element == onnx.TensorProto.INT64 or node.op in _SIZED_BY_VALUES
            if is_size and len(known.dims or ()) <= 1 and (known.size or 0) <= LARGEST_SETTING:
                # ONNX Runtime, unlike ONNX's inference, lets a Range take lists of one number.
                is_scalar = node.op == "Range" and known.size == 1
                values[index] = graph.value(name).reshape(()) if is_scalar else graph.value(name)
                if (node.op, index) == ("Pad", 3):  # the axes may be int32, which ONNX's inference cannot read
                    values[index] = values[index].astype(np.int64)
    return values


def _infer_types(graph: Graph, node: Node, values: dict[int, Array]) -> list[TensorType]:
    _require_operands(node)
    if node.domain and (plain := _as_plain(graph, node)):
        return plain
    unknown = [UNKNOWN_TYPE] * len(node.outputs)
    types = {name: graph.type(name) for name in node.reads}
    schema = schema_of(node.op, node.domain, graph.opsets.get(node.domain, 1))
    if node.op in _INFERRED_SINCE and not node.domain:
        schema = schema_of(node.op, "", max(graph.opset, _INFERRED_SINCE[node.op]))
    if not all(known.element or known.container for known in types.values()):
        if schema:
            _require_form(node, schema)
        return unknown
    # ONNX defines some operators, such as MeanVarianceNormalization, by a function body alone.
    if schema is None or not schema.has_type_and_shape_inference_function:
        return _infer_without_schema(graph, node) if node.domain in ("", "com.microsoft") else unknown
    data = {node.inputs[index]: value for index, value in values.items()}
    try:
        inferred = _ask_onnx(schema, node, types, data, graph.opsets)
        return _as_it_runs(graph, node, inferred, values)
    except ONNX_ERRORS as error:
        if node.has_bodies and not isinstance(error, onnx.checker.ValidationError):
            return unknown  # a branch that is never taken need not fit the shapes at hand
        shown = ", ".join(str(list(known.dims)) for known in types.values() if known.dims is not None)
        raise InvalidNodeError(
            f"Node {node.name!r} ({node.op}) is not valid with inputs {shown or 'as given'}: {first_line(error)}"
        ) from error


def _require_form(node: Node, schema: onnx.defs.OpSchema) -> None:
    """Refuses a node that lacks an attribute or an input. ONNX cannot be asked behind an unknown operator."""
    required = {name for name, formal in schema.attributes.items() if formal.required}
    lacking = required - {attribute.name for attribute in node.proto.attribute}
    if lacking or len(node.inputs) < schema.min_input:
        what = min(lacking, default="an input")
        raise InputError(f"Node {node.name!r} ({node.op}) lacks {what}. Export the model again.")


def _require_operands(node: Node) -> None:
    """Refuses one of ONNX Runtime's own operators that lacks an input which we read. ONNX has no schema for them."""
    needed: tuple[int, ...] = (0, 1) if node.op in QDQ else ()
    if form := integer_form(node):
        needed = tuple(index + offset for index in form.operands or (2,) for offset in (0, 1))
        needed += () if node.op == "QGemm" else (form.output_scale,)
    is_namesake = node.domain == "com.microsoft" and not needed and onnx.defs.has(node.op)
    if is_namesake and node.op not in operator_names(node.domain):
        raise InputError(f"Node {node.name!r} has a domain in which there is no {node.op}. Export the model again.")
    if not all(any(node.inputs[index : index + 1]) for index in needed):
        raise InputError(f"Node {node.name!r} ({node.op}) lacks an input that it needs. Export the model again.")


def _ask_onnx(
    schema: onnx.defs.OpSchema, node: Node, types: dict[str, TensorType], data: dict[str, Array], opsets: dict[str, int]
) -> list[TensorType]:
    inferred = onnx.shape_inference.infer_node_outputs(
        schema,
        node.to_proto(),
        {name: known.to_proto() for name, known in types.items()},
        {name: numpy_helper.from_array(value) for name, value in data.items()},
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
    )
    return [TensorType.from_proto(inferred[name]) if name in inferred else UNKNOWN_TYPE for name in node.outputs]


def _as_it_runs(graph: Graph, node: Node, types: list[TensorType], values: dict[int, Array]) -> list[TensorType]:
    """Correct the few cases in which ONNX's inference and ONNX Runtime's kernels disagree."""
    source = graph.type(node.inputs[0]).shape if node.inputs else None
    result = types[0].shape
    if node.op == "NonZero" and source == ():  # the kernel treats a scalar as a list of one
        return [types[0]._replace(dims=(1, None))]
    if source is None or result is None:
        return types
    dims = list(result)
    if node.op == "Reshape" and math.prod(source) != math.prod(result):
        raise ValueError(f"{math.prod(source)} elements cannot take the shape {dims}")
    if node.op == "Conv" and (weight := graph.type(node.inputs[1]).shape):
        if source[1] != weight[1] * node.attributes.get("group", 1):
            raise ValueError("the input and the weights differ in their number of channels")
    elif node.op.endswith("Pool") and (attributes := node.attributes).get("ceil_mode"):
        # A window that would start in the end padding does not exist.
        spatial = len(source) - 2
        strides, pads = attributes.get("strides", (1,) * spatial), attributes.get("pads", (0,) * spatial)
        if attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID"):
            for axis in range(spatial):
                dims[axis + 2] -= (dims[axis + 2] - 1) * strides[axis] >= source[axis + 2] + pads[axis]
    elif node.op == "Resize":
        # The kernel multiplies in float32, where 10 * 0.7 is 7 and not 6.99.
        scales = values.get(1 if graph.opset < 11 else 2)
        if scales is not None and scales.size:
            for axis, scale in zip(node.attributes.get("axes", range(len(source))), scales):
                dims[axis] = int(np.float32(source[axis]) * scale)
    if any(dim < 0 for dim in dims):
        raise ValueError(f"its output would have the shape {dims}")
    return types if tuple(dims) == result else [known._replace(dims=tuple(dims)) for known in types]


def _as_plain(graph: Graph, node: Node) -> list[TensorType] | None:
    """The types of an ONNX Runtime contrib operator that is shaped like a standard one."""
    element = graph.type(node.inputs[0]).element if node.inputs else 0
    if form := integer_form(node):
        op, operands = form.plain_op, [node.inputs[index] for index in form.operands]
        has_scale = any(node.inputs[form.output_scale : form.output_scale + 1])
        element = graph.type(operands[0]).element if has_scale else onnx.TensorProto.FLOAT
    elif node.op in _CONTRIB_SHAPED_LIKE:
        op, count = _CONTRIB_SHAPED_LIKE[node.op]
        operands = list(filter(None, node.inputs[:count]))
    elif node.op == "DynamicQuantizeLSTM":
        return _like_lstm(graph, node)
    elif node.op in QDQ:
        typed_like = node.inputs[1:2] if node.op == "DequantizeLinear" else node.inputs[2:3]
        element = graph.type(typed_like[0]).element if any(typed_like) else onnx.TensorProto.UINT8
        return [TensorType(element, graph.type(node.inputs[0]).dims)]
    else:
        return None
    schema = onnx.defs.get_schema(op, 13)
    attributes = [attribute for attribute in node.proto.attribute if attribute.name in schema.attributes]
    plain = replace(node, op=op, domain="", inputs=tuple(operands), proto=onnx.NodeProto(attribute=attributes))
    as_float = {name: graph.type(name)._replace(element=onnx.TensorProto.FLOAT) for name in operands}
    try:
        inferred = _as_it_runs(graph, plain, _ask_onnx(schema, plain, as_float, {}, {"": 13}), {})
    except ONNX_ERRORS:
        return [TensorType(element)]
    return [known._replace(element=element) for known in inferred]


def _like_lstm(graph: Graph, node: Node) -> list[TensorType]:
    source, attributes = graph.type(node.inputs[0]), node.attributes
    steps, batch, _ = source.dims if source.dims and len(source.dims) == 3 else (None, None, None)
    state = (2 if attributes.get("direction") == "bidirectional" else 1, batch, attributes.get("hidden_size"))
    return [TensorType(source.element, dims) for dims in ((steps, *state), state, state)][: len(node.outputs)]


def _infer_without_schema(graph: Graph, node: Node) -> list[TensorType]:
    """Ask onnx-shape-inference, which knows the contrib operators. It is slow to import, so it comes last."""
    import onnx_ir
    import onnx_shape_inference

    inputs = [helper.make_value_info(name, graph.type(name).to_proto()) for name in dict.fromkeys(node.reads)]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
    imports = [helper.make_opsetid(*opset) for opset in graph.opsets.items()]
    model = helper.make_model(helper.make_graph([node.to_proto()], "node", inputs, outputs), opset_imports=imports)
    try:
        inferred = onnx_shape_inference.infer_symbolic_shapes(onnx_ir.from_proto(model), warn_on_missing=False)
    except (ValueError, IndexError, TypeError):
        return [UNKNOWN_TYPE] * len(node.outputs)
    found = {
        value.name: TensorType(
            int(value.dtype or 0),
            None if value.shape is None else tuple(dim if isinstance(dim, int) else None for dim in value.shape),
        )
        for value in inferred.graph.outputs
    }
    return [found.get(name, UNKNOWN_TYPE) for name in node.outputs]
