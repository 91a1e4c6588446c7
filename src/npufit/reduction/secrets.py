"""Finds every value that a model holds, wherever ONNX can keep one, and tells the user's secrets from structure.

It goes by an allow-list: only a value that is known to be structure may stay in a reproducer.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from npufit.device.piece import INSIDE, Piece
from npufit.graph import Array, Node, Weight
from npufit.graph.node import bodies
from npufit.graph.op_types import QDQ, REDUCTIONS
from npufit.graph.quantization import integer_form
from npufit.graph.runtime import operator_names

ValueRole = Literal["weight", "data", "scale", "setting", "number"]
SECRET_ROLES = ("weight", "data", "scale")
# What made-up values must be like. None can take the place of a tree's links: wrong ones hang ONNX Runtime.
Constraint = Literal["none", "distinct", "links"]
_LONGEST_SHAPE = 16  # the pads of eight axes; arithmetic on a longer tensor is no shape arithmetic
_PLAIN_TYPES: dict[int, type] = {
    **dict.fromkeys((AttributeProto.FLOAT, AttributeProto.FLOATS), np.float32),
    **dict.fromkeys((AttributeProto.INT, AttributeProto.INTS), np.int64),
    **dict.fromkeys((AttributeProto.STRING, AttributeProto.STRINGS), object),
}
_LABELS = re.compile(r"(cats|class(es|labels)|keys|pool)_.*|.*_vocabulary")
_LINKED_OPS = ("TreeEnsemble", "SVMClassifier", "TfIdfVectorizer")

# What a tensor is read as. Of several uses the first in this order counts.
Use = Literal["setting", "setting's source", "scale"]
_USES: tuple[Use, ...] = ("setting", "setting's source", "scale")
_CONTRIB = "com.microsoft"  # ONNX Runtime's own operators

# The operands that hold a shape, an axis, a count, a position or a switch.
_SETTING_OPERANDS = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "If"), (0,)),
    **dict.fromkeys((*REDUCTIONS, "AffineGrid", "CenterCropPad", "CumProd", "CumSum", "Expand", "OneHot"), (1,)),
    **dict.fromkeys(("Reshape", "SequenceAt", "SequenceErase", "Split", "SplitToSequence", "Squeeze"), (1,)),
    **dict.fromkeys(("TopK", "Trilu", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("Dropout", "MaxUnpool", "NonMaxSuppression", "SequenceInsert"), (2,)),
    **dict.fromkeys(("Col2Im", "DFT", "Tile"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    **dict.fromkeys(("Loop", "MelWeightMatrix"), (0, 1)),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
# Exporters compute settings with these.
_SHAPE_ARITHMETIC = frozenset(
    """Add Cast Ceil Concat Div Floor Gather Identity Max Min Mod Mul Neg Reshape Slice Squeeze Sub Transpose Unsqueeze
    Where""".split()  # noqa: SIM905
)
# The attributes that hold a shape, an axis, a count, a type or a mode, in ONNX's operators and ONNX Runtime's.
_SETTING_ATTRIBUTES = frozenset(
    """K N accuracy_level activation activations aggregate_function align_corners allowzero antialias approximate
    auto_pad axes axis batch_axis batch_dims bits block_size blocksize case_change_action cast_to ceil_mode
    center_point_box channels_last coordinate_transformation_mode count_include_pad detect_negative detect_positive
    dilations direction directions do_rotary dtype embed_mode end ends equation exclude_outside exclusive fmod
    gather_axis group hidden_size input_forget inputdimensions interleaved inverse is_case_sensitive is_causal k
    keep_aspect_ratio_policy keepdims kernel_shape kernel_type kv_num_heads largest layout linear_before_reset
    main_context map_form max_gram_length max_skip_count min_gram_length mode multi_class n_supports n_targets
    nearest_mode new_axis noop_with_empty_axes norm num_groups num_heads num_outputs num_scan_inputs offset_group
    onesided opset output_datatype output_dtype output_height output_padding output_shape output_width padding_mode
    pads periodic perm pixel_format pooled_shape post_transform precision q_num_heads qk_matmul_output_mode
    qkv_hidden_sizes quantize_axis reduction reverse rotary_embedding_dim round_mode sample_size sampling_ratio saturate
    scales scan_input_axes scan_input_directions scan_output_axes scan_output_directions select_last_index shape size
    softmax_precision sorted spatial split start starts stash_type storage_order strides targets time_axis to
    training_mode transA transB transBatchA transBatchB unidirectional upper""".split()  # noqa: SIM905
)

_POWERS_OF_TWO = 2.0 ** np.arange(-149, 128)
_WHOLE = np.concatenate([np.arange(1.0, 10), 2.0 ** np.arange(1, 64), 2.0 ** np.arange(1, 64) - 1, [127.5]])
_GELU = (0.044715, math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi), 1.702)
_NAMED = (*_GELU, 0.75, 1.5, math.pi / 2, math.pi, 2 * math.pi, math.e, math.log(2), math.log(10))
_LIMITS = (0, math.inf, float(np.finfo(np.float16).max), float(np.finfo(np.float32).max))
_ONE_DIGIT = np.outer(np.arange(1, 10), 10.0 ** np.arange(-12, 13)).ravel()
_ROOTS = np.sqrt([2, 3, 8, 32, 128, 512])
_TEXTBOOK = np.concatenate([_POWERS_OF_TWO, _WHOLE, 1 / _WHOLE, _ROOTS, 1 / _ROOTS, _ONE_DIGIT, _NAMED, _LIMITS])


@dataclass(frozen=True)
class StoredValues:
    """A tensor or an attribute whose values are in the bundle."""

    name: str  # a tensor's; or a node's first output, INSIDE, and the way to the values within that node
    role: ValueRole
    array: Array
    constraint: Constraint = "none"

    @property
    def label(self) -> str:
        return self.name.replace(INSIDE, ".")


class _Slot(NamedTuple):
    name: str
    holder: onnx.TensorProto | AttributeProto
    use: Use | None = None
    constraint: Constraint = "none"

    @property
    def array(self) -> Array:
        if isinstance(self.holder, AttributeProto):
            return np.array(helper.get_attribute_value(self.holder), _PLAIN_TYPES[self.holder.type])
        return Weight(self.holder).array


def originals(candidate: Piece) -> list[StoredValues]:
    """The tensors that still hold the user's values: the inputs, then the constants from the smallest up.

    Attributes that are structure are left out.
    """
    graph, read_as = candidate.graph, _uses(candidate.graph.nodes)

    def stored(name: str, array: Array, use: Use | None, constraint: Constraint = "none") -> list[StoredValues]:
        if name in candidate.synthetic or not array.size:
            return []
        return [StoredValues(name, _role(array, use, is_input=name in candidate.feeds), array, constraint)]

    inputs = [one for name, array in candidate.feeds.items() for one in stored(name, array, read_as.get(name))]
    constants = []
    for name in filter(graph.is_used, graph.weights):
        constants += stored(name, graph.weights[name].array, read_as.get(name))
    for node in graph.nodes:
        for slot in _slots_of(node, read_as):
            constants += stored(slot.name, slot.array, slot.use, slot.constraint)
    return inputs + sorted(constants, key=lambda one: one.array.size)


def secrets(candidate: Piece) -> list[StoredValues]:
    return [stored for stored in originals(candidate) if stored.role in SECRET_ROLES]


def with_values(candidate: Piece, values: Mapping[str, Array]) -> Piece | None:
    """The candidate with these made-up values, by the names of `StoredValues`. None if that is no sound model."""
    if not values:
        return candidate
    graph = candidate.graph
    return candidate.changed(
        {name: values.get(name, array) for name, array in candidate.feeds.items()},
        made_up=frozenset(values),
        weights={name: Weight(values[name]) if name in values else weight for name, weight in graph.weights.items()},
        nodes=[_holding(node, values) for node in graph.nodes],
    )


def _role(array: Array, use: Use | None, *, is_input: bool) -> ValueRole:
    if use == "setting" or (use == "setting's source" and not is_input and array.size <= _LONGEST_SHAPE):
        return "setting"
    # Fusions depend on the numbers of a formula. In data, such as a token, only all zeros or all ones tell nothing.
    if is_textbook(array) and (not is_input or array.flat[0] in (0, 1)):
        return "number"
    return "scale" if use == "scale" else "data" if is_input else "weight"


def _slots_of(node: Node, read_as: Mapping[str, Use]) -> Iterator[_Slot]:
    """The values in a node of the graph itself. Those of a Constant go by its output's name, like a weight."""
    output = next(filter(None, node.outputs))
    for slot in _slots(node, read_as):
        yield slot._replace(name=f"{output}{INSIDE}{slot.name}" if slot.name else output)


def _slots(node: Node, read_as: Mapping[str, Use]) -> Iterator[_Slot]:
    is_literal = node.op == "Constant" and not node.domain
    use = read_as.get(node.outputs[0]) if is_literal else None
    for attribute in node.proto.attribute:
        name = "" if is_literal else attribute.name
        constraint = _constraint(node, attribute)
        if attribute.type in _PLAIN_TYPES and not _is_setting(node, attribute):
            yield _Slot(name, attribute, use, constraint)
        if attribute.HasField("t"):
            yield _Slot(name, attribute.t, use, constraint)
        if attribute.HasField("sparse_tensor"):
            yield from _sparse_slots(name, attribute.sparse_tensor)
        if attribute.HasField("g"):
            yield from _body_slots(name, attribute.g)
        for index, tensor in enumerate(attribute.tensors):
            yield _Slot(f"{name}.{index}", tensor)
        for index, sparse in enumerate(attribute.sparse_tensors):
            yield from _sparse_slots(f"{name}.{index}", sparse)
        for index, body in enumerate(attribute.graphs):
            yield from _body_slots(f"{name}.{index}", body)


def _sparse_slots(name: str, sparse: onnx.SparseTensorProto) -> Iterator[_Slot]:
    yield _Slot(name, sparse.values)
    yield _Slot(f"{name}.indices".lstrip("."), sparse.indices, constraint="distinct")


def _body_slots(name: str, body: onnx.GraphProto) -> Iterator[_Slot]:
    """The values in a body. They go by position, since two bodies may use one name for different things."""
    nodes = _nodes_of(body)
    read_as = _uses(nodes)
    for index, tensor in enumerate(body.initializer):
        yield _Slot(f"{name}.initializer{index}", tensor, read_as.get(tensor.name))
    for index, sparse in enumerate(body.sparse_initializer):
        yield from _sparse_slots(f"{name}.sparse{index}", sparse)
    for index, node in enumerate(nodes):
        for slot in _slots(node, read_as):
            yield slot._replace(name=f"{name}.node{index}.{slot.name}".rstrip("."))


def _constraint(node: Node, attribute: AttributeProto) -> Constraint:
    if _LABELS.fullmatch(attribute.name):
        return "distinct"
    is_real = attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS)
    is_real |= attribute.t.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)
    return "links" if node.op.startswith(_LINKED_OPS) and not is_real else "none"


def _holding(node: Node, values: Mapping[str, Array]) -> Node:
    if not any(slot.name in values for slot in _slots_of(node, {})):
        return node
    node = replace(node, proto=node.to_proto())
    for name, holder, *_ in list(_slots_of(node, {})):
        if name not in values:
            continue
        if isinstance(holder, AttributeProto):
            holder.CopyFrom(helper.make_attribute(holder.name, values[name].tolist(), attr_type=holder.type))
        else:
            holder.CopyFrom(numpy_helper.from_array(values[name], holder.name))
    return node


def _uses(nodes: Iterable[Node]) -> dict[str, Use]:
    """What `nodes`, which are in running order, read tensors as. A plain operand is left out."""
    found: dict[str, Use] = {}
    for node in reversed(list(nodes)):
        read = [(name, _use(node, index, found)) for index, name in enumerate(node.inputs)]
        for body in bodies(node.proto):
            own = {*(tensor.name for tensor in body.initializer), *(value.name for value in body.input)}
            own.update(name for inner in body.node for name in inner.output)
            read += [(name, use) for name, use in _uses(_nodes_of(body)).items() if name not in own]
        for name, use in read:
            if name and use:
                found[name] = min(use, found.get(name, use), key=_USES.index)
    return found


def _nodes_of(body: onnx.GraphProto) -> list[Node]:
    """The nodes of a body, which share their messages with it."""
    return [Node.from_proto(one, one.name, one.name) for one in body.node]


def _use(node: Node, index: int, later: Mapping[str, Use]) -> Use | None:
    if node.domain not in ("", _CONTRIB):
        return None
    if node.op in QDQ:
        return "scale" if index else None
    if node.op in ("ConvInteger", "MatMulInteger"):
        return "scale" if index > 1 else None
    if form := integer_form(node):
        return None if index in (*form.operands, form.bias) else "scale"
    if node.domain:
        return None
    if index in _SETTING_OPERANDS.get(node.op, ()):
        return "setting"
    if node.op in _SHAPE_ARITHMETIC and later.get(node.outputs[0]) in ("setting", "setting's source"):
        return "setting's source"
    return None


def _is_setting(node: Node, attribute: onnx.AttributeProto) -> bool:
    """Whether the operator's definition makes this attribute structure. A custom operator has none that we know."""
    if node.domain == _CONTRIB:
        return attribute.name in _SETTING_ATTRIBUTES and node.op in operator_names(_CONTRIB)
    default = _attributes_by_operator().get((node.domain, node.op), {}).get(attribute.name)
    return default is not None and (attribute.name in _SETTING_ATTRIBUTES or attribute.f == default != 0)


@cache
def _attributes_by_operator() -> dict[tuple[str, str], dict[str, float]]:
    """Those of any version, each with its default if that is a float, and else 0."""
    found: dict[tuple[str, str], dict[str, float]] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        defaults = {name: formal.default_value.f for name, formal in schema.attributes.items()}
        found.setdefault((schema.domain, schema.name), {}).update(defaults)
    return found


def is_textbook(array: Array) -> bool:
    """Whether every entry is one number that formulas are written with, such as 0.5, 6, 1e-5, 255 or the root of 2."""
    if not (array == array.flat[0]).all():
        return False
    if array.dtype.kind == "O":
        return not array.flat[0]
    if array.dtype.kind == "c":
        return False
    size = abs(float(array.flat[0]))
    if "float" not in array.dtype.name:
        return size in _TEXTBOOK
    with np.errstate(over="ignore"):
        stored = _TEXTBOOK.astype(array.dtype).astype(np.float64)
    return bool(np.isclose(size, stored, rtol=2 * float(np.finfo(np.float32).eps), atol=0).any())
