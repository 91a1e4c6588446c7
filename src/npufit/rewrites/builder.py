"""Drafts the replacement for an operator, in real numbers and in the normal form of `Op.attrs`, at any opset."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import AttributeProto, helper

from npufit.errors import InputError
from npufit.graph import Array, Graph, Node, Op, QuantParams, Tensor, TensorType, Weight
from npufit.graph.constants import run_node
from npufit.graph.parameters import parameter_positions, with_settings
from npufit.graph.runtime import RunError
from npufit.graph.shapes import schema_of
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import require
from npufit.rules.schema import RewriteParameters

# A plain number or array becomes a constant of the same type as the tensors next to it.
Operand = Tensor | Array | float | None
MAX_NEW_NODES = 8192
# In one tensor, unless the operators that are replaced hold a quarter as many.
MAX_NEW_ELEMENTS, MAX_NEW_WEIGHTS = 2**26, 2**23
NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_TYPED_LIKE_DATA = frozenset({"min", "max", "value"})
_FLOAT_PARAMETERS = frozenset({"scales", "roi", "ratio"})


class Builder:
    """Builds the operators that replace `op`.

    Every method returns a Tensor whose shape is known at once. Operators on constants alone are computed.
    """

    def __init__(
        self, op: Op, parameters: RewriteParameters | None = None, within: Container[Node] | None = None
    ) -> None:
        """It declines to take in an operator that is not `within`, before any work is spent on that."""
        self._within = within
        self.parameters = parameters or RewriteParameters()  # the limits that the target's rules pass
        self.covered = [op]
        self.draft = Graph((), {}, (), {}, op.graph.opsets)
        self.sources: dict[str, Tensor] = {}  # the draft's leaves, as tensors of the real graph
        self.pinned: dict[str, QuantParams] = {}
        self.quantizes_edges = False  # float operands and results get Q and DQ nodes too
        self.in_float: set[str] = set()  # new tensors that get none; a result among them loses those that it had
        self._leaves: dict[tuple[str, QuantParams | None], str] = {}

    @property
    def opset(self) -> int:
        return self.draft.opset

    @property
    def last(self) -> Op:
        """The covered operator whose results the rewrite stands for."""
        return max(self.covered, key=lambda op: op.graph.positions[op.node])

    def absorb(self, *ops: Op) -> None:
        """Take neighbours into the rewrite. What it returns then stands for the results of the last of them all."""
        require(self._within is None or all(op.node in self._within for op in ops), "it reaches too far")
        known = set(self.covered)
        self.covered += [op for op in ops if op not in known]

    def with_quant(self, tensor: Tensor, quant: QuantParams | None) -> Tensor:
        """Fix a new tensor's scale and zero point, where the rewrite knows better than the engine's ranges."""
        if quant is not None and tensor.graph is self.draft:
            self.pinned[tensor.name] = quant
        return tensor

    def constant(self, value: Array | float | Sequence[float], dtype: Any = None) -> Tensor:
        self._require_room(np.asarray(value).size, MAX_NEW_WEIGHTS)
        name = self.draft.fresh_name("c")
        self.draft.add_weight(name, Weight(np.asarray(value, dtype)))
        return Tensor(self.draft, name)

    def op(self, op_type: str, *operands: Operand, **settings: Any) -> Tensor:
        return self.multi(op_type, 1, *operands, **settings)[0]

    def multi(self, op_type: str, count: int, *operands: Operand, **settings: Any) -> list[Tensor]:
        """An operator with `count` results. Each setting becomes an attribute or an input, as the opset wants."""
        schema = schema_of(op_type, "", self.opset)
        if schema is None or schema.deprecated:
            raise Declined(f"it needs {op_type}, which opset {self.opset} does not have")
        require(len(self.draft.positions) < MAX_NEW_NODES, f"it would take more than {MAX_NEW_NODES:,} nodes")
        dtypes = [operand.dtype for operand in operands if isinstance(operand, Tensor)]
        dtype = next((one for one in dtypes if one.kind != "b"), np.dtype(np.float32))
        names = [self._name(operand, dtype) for operand in operands]
        inputs, attributes = with_settings(op_type, self.opset, names, settings, partial(self._parameter, dtype=dtype))
        for key, value in attributes.items():
            require(key in schema.attributes, f"{op_type} has no {key} at opset {self.opset}")
            attributes[key] = _as_attribute(value, schema.attributes[key].type)
        outputs = [self.draft.fresh_name("t") for _ in range(count)]
        return self._add(Node.make(outputs[0], op_type, inputs, outputs, attributes))

    def like(self, op: Op, *operands: Operand, **changes: Any) -> Tensor:
        """The same operator on other operands, with some settings changed. None drops a setting."""
        if op.type == "Resize":
            unchanged = {key: value for key, value in op.attrs.items() if key not in ("sizes", "roi")}
            return self.resize(*operands, **(unchanged | ({"scales": None} if "sizes" in changes else {}) | changes))
        schema = schema_of(op.type, "", self.opset)
        known = {*(schema.attributes if schema else ()), *parameter_positions(op.type, self.opset).values()}
        require(all(one.is_constant for one in op.parameter_inputs.values()), "its settings are computed at run time")
        open_ends = [("min", -np.inf), ("max", np.inf)]
        kept = {key: value for key, value in op.attrs.items() if key in known and (key, value) not in open_ends}
        return self.op(op.type, *operands, **(kept | changes))

    def same(self, op: Op, exchanged: Mapping[Tensor, Tensor] | None = None) -> list[Tensor]:
        """The operator just as it is, with some of its operands exchanged."""
        operands = [(exchanged or {}).get(tensor, tensor) if tensor else None for tensor in op.slots]
        if op.form:
            return [self.like(op, *operands)]
        require(not op.node.domain and not op.node.captures, f"{op.node.op} is not a plain operator")
        names = [self.leaf(tensor) if tensor else "" for tensor in operands]
        settings = op.node.inputs[len(names) :]
        require(op.graph.constants.issuperset(filter(None, settings)), "its settings are computed at run time")
        names += [self.constant(op.graph.value(name)).name if name else "" for name in settings]
        outputs = tuple(self.draft.fresh_name("t") for _ in op.outputs)
        return self._add(replace(op.node, name=outputs[0], inputs=tuple(names), outputs=outputs))

    def add(self, a: Operand, b: Operand) -> Tensor:
        return self.op("Add", a, b)

    def mul(self, a: Operand, b: Operand) -> Tensor:
        return self.op("Mul", a, b)

    def negated(self, x: Tensor) -> Tensor:
        """x * -1. Forms are built of Mul and Add where they can be, since far more toolchains take those than Neg."""
        require(x.dtype.kind in "fi", "unsigned integers have no -1")
        return self.mul(x, -1)

    def minus(self, a: Operand, b: Tensor) -> Tensor:
        """a - b by Mul and Add, which every target takes."""
        return self.add(a, self.negated(b)) if isinstance(a, Tensor) else self.add(self.negated(b), a)

    def affine(self, x: Tensor, gain: Operand = None, offset: Operand = None) -> Tensor:
        """x * gain + offset, leaving out a gain of 1 and an offset of 0."""
        if gain is not None and not _is_filled_with(gain, 1):
            x = self.mul(x, gain)
        if offset is not None and not _is_filled_with(offset, 0):
            x = self.add(x, offset)
        return x

    def cast(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        return x if x.dtype == dtype else self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def expand(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """An Expand, or a Reshape if it would repeat nothing."""
        return self.reshape(x, shape) if x.size == math.prod(shape) else self.op("Expand", x, shape=shape)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """A Reshape. Several in a row collapse into one, and none is made when nothing changes."""
        earlier = self.draft.producers.get(x.name) if x.graph is self.draft else None
        if earlier and earlier.op == "Reshape" and x.name not in self.pinned:
            x = Tensor(self.draft, earlier.inputs[0])
        require(x.size, "the tensor is empty")
        known = -int(np.prod(shape))
        sizes = tuple(x.size // known if size == -1 else int(size) for size in shape)
        if sizes == x.shape:
            return x
        if x.is_constant and math.prod(sizes) == x.size:
            return self.constant(x.value.reshape(sizes))  # a view, where ONNX Runtime would copy the weights
        return self.op("Reshape", x, shape=sizes)

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        """A Transpose, or a Reshape if it would only move axes of size 1."""
        moved = [axis for axis in perm if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, [x.shape[axis] for axis in perm])
        return self.op("Transpose", x, perm=perm)

    def slice(self, x: Tensor, axis: int, start: int, end: int) -> Tensor:
        if (start, end) == (0, x.shape[axis]):
            return x
        return self.op("Slice", x, starts=[start], ends=[end], axes=[axis % x.rank])

    def concat(self, parts: Sequence[Tensor], axis: int, fan_in: int | None = None) -> Tensor:
        """Joins in a tree of Concats with at most `fan_in` inputs each, or else the parameter `max_parts`."""
        fan_in = fan_in or self.parameters.max_parts
        while len(parts) > 1:
            groups = [parts[start : start + fan_in] for start in range(0, len(parts), fan_in)]
            parts = [self.op("Concat", *some, axis=axis % some[0].rank) if some[1:] else some[0] for some in groups]
        return parts[0]

    def conv(self, x: Tensor, weight: Tensor | Array, bias: Tensor | Array | None = None, **settings: Any) -> Tensor:
        """A Conv with every attribute written out, which older importers expect."""
        ones = (1,) * (x.rank - 2)
        explicit = {"kernel_shape": weight.shape[2:], "strides": ones, "dilations": ones, "pads": (0, 0) * len(ones)}
        return self.op("Conv", x, weight, bias, **(explicit | {"group": 1} | settings))

    def resize(self, x: Operand, **settings: Any) -> Tensor:
        """A Resize by `scales` or `sizes`. Before opset 13 the unused inputs must be present and empty."""
        if 11 <= self.opset < 13:
            settings = {"roi": (), "scales": ()} | {key: value for key, value in settings.items() if value is not None}
        for key, default in (("antialias", 0), ("keep_aspect_ratio_policy", "stretch")):
            if settings.get(key) == default:
                del settings[key]
        return self.op("Resize", x, **settings)

    def leaf(self, tensor: Tensor) -> str:
        """The draft's name for a tensor."""
        if tensor.graph is self.draft:
            return tensor.name
        key = (tensor.name, tensor.packed)  # a QOperator node may read the same integers at two scales
        if key not in self._leaves:
            name = self._leaves[key] = self.draft.fresh_name("x")
            self.sources[name] = tensor
            known = TensorType(helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.type.dims)
            self.draft.inputs[name] = self.draft.types[name] = known
        return self._leaves[key]

    def value_of(self, name: str) -> Array | None:
        if name in self.sources:
            return self.sources[name].value if self.sources[name].is_constant else None
        return self.draft.value(name) if name in self.draft.weights else None

    def _require_room(self, elements: int, limit: int) -> None:
        if elements > limit:
            sizes = (tensor.type.size or 0 for op in self.covered for tensor in (*op.inputs, *op.outputs))
            require(elements <= 4 * max(sizes, default=0), f"it would need a tensor of more than {limit:,} elements")

    def _is_constant(self, name: str) -> bool:
        return self.sources[name].is_constant if name in self.sources else name in self.draft.weights

    def _name(self, operand: Operand, dtype: np.dtype[Any]) -> str:
        if operand is None:
            return ""
        if isinstance(operand, Tensor):
            return self.leaf(operand)
        is_index = isinstance(operand, np.ndarray) and operand.dtype.kind in "iub"
        return self.constant(operand, None if is_index else dtype).name

    def _parameter(self, key: str, value: Any, dtype: np.dtype[Any]) -> str:
        return self.leaf(value if isinstance(value, Tensor) else self.constant(parameter_array(key, value, dtype)))

    def _add(self, node: Node) -> list[Tensor]:
        try:
            if all(map(self._is_constant, node.reads)):
                values = run_node(
                    node, [self.value_of(name) if name else None for name in node.inputs], self.draft.opsets
                )
                return [self.constant(value) for value in values]
            self.draft.add(node, (len(self.draft.positions),))
        except (InputError, RunError) as error:
            raise Declined(f"the {node.op} that it needs is not valid for these operands") from error
        results = [Tensor(self.draft, name) for name in node.outputs]
        for tensor in results:
            self._require_room(tensor.type.size or 0, MAX_NEW_ELEMENTS)
        return results


def parameter_array(key: str, value: Any, data_type: np.dtype[Any]) -> Array:
    """A setting as the tensor that later opsets take it as."""
    wanted = data_type if key in _TYPED_LIKE_DATA else np.float32 if key in _FLOAT_PARAMETERS else np.int64
    return np.asarray([value] if key == "k" else value, wanted)


def _is_filled_with(operand: Tensor | Array | float, value: float) -> bool:
    if isinstance(operand, Tensor):
        return operand.is_constant and operand.size > 0 and _is_filled_with(operand.value, value)
    return bool(np.all(operand == value))


def _as_attribute(value: Any, kind: Any) -> Any:
    kind = int(kind)
    if kind in (AttributeProto.INTS, AttributeProto.FLOATS):
        return [int(item) if kind == AttributeProto.INTS else float(item) for item in value]
    return int(value) if kind == AttributeProto.INT else float(value) if kind == AttributeProto.FLOAT else value
