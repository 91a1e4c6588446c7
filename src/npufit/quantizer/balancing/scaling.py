"""Which channels can be scaled by a positive factor with no effect on the outputs, and the graph with such factors."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from npufit.graph import Array, Graph, Node, Op, Tensor
from npufit.quantizer.balancing.channels import ChannelLabels
from npufit.quantizer.balancing.editing import GraphEdit, NewOp
from npufit.quantizer.balancing.layers import (
    BIAS,
    GAIN,
    Linear,
    aligned,
    along,
    constant_position,
    gain_axis,
    linear,
)

# f(s * x) = s * f(x), for any s and for positive s.
_LINEAR = ("Neg", "AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum", "Resize", "Pad")
_HOMOGENEOUS = (
    *("Relu", "LeakyRelu", "PRelu", "Abs", "Clip", "Max", "Min"),
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2"),
)
_ELEMENTWISE = ("Neg", "Relu", "LeakyRelu", "PRelu", "Abs")
_GATES = ("Sigmoid", "HardSigmoid")
_NO_CHANGE = np.zeros((), np.int32)


@dataclass(frozen=True, eq=False)
class ExtraOp:
    """A place where labels can have a factor only at the price of one more operator.

    gate     x * Sigmoid(x) = x' * Sigmoid(x' / s) / s for x' = s * x, and likewise HardSwish
    clip     Clip(x, 0, 6) = Min(Clip(x', 0, 6 * max(s)), 6 * s) / s
    operand  a Mul before a Concat or a residual Add, on an operand whose producer cannot give that reader its own scale
    """

    kind: Literal["gate", "clip", "operand"]
    op: Op
    position: int
    labels: Array
    undoes: bool = True  # the Mul takes the factor off, rather than putting it on

    @property
    def size(self) -> int:
        return self.op.inputs[self.position].size


@dataclass(frozen=True)
class _Constant:
    """A constant operand that is multiplied by the factors of `times`, and divided by those of `over`."""

    node: Node
    position: int
    times: Array
    over: Array


class ScaleLabels(ChannelLabels):
    """`cut` are constant Muls and Divs that are to go, so their two sides are not tied. `may_add` allows `extras`."""

    def __init__(
        self, graph: Graph, held: Collection[Node] = (), cut: Collection[Node] = (), *, may_add: bool = False
    ) -> None:
        self._cut, self._may_add = cut, may_add
        self._constants: list[_Constant] = []
        self._gated: set[str] = set()
        self.layers: list[tuple[Linear, Array, Array]] = []  # with the labels of their inputs and outputs
        self.gains: list[tuple[Op, int]] = []  # normalisations and Muls with a constant for each channel, and the axis
        self.extras: list[ExtraOp] = []
        self.positive: list[Array] = []  # labels that pass an operator which a negative factor would not
        super().__init__(graph, held)

    def scaled(self, factors: Array, as_they_are: Collection[ExtraOp] = ()) -> GraphEdit:
        """The edit that gives each label its factor. The Clips `as_they_are` keep their bounds in the new units."""
        edit = GraphEdit(self.graph)

        def of(labels: Array) -> Array:
            return np.asarray(factors[self.resolved(labels)])

        for layer, inputs, outputs in self.layers:
            over, times = (np.broadcast_to(of(one), one.shape).astype(np.float32) for one in (inputs, outputs))
            if (over != 1).any() or (times != 1).any():
                ratios = times.reshape(layer.groups, -1, 1, 1) / over.reshape(layer.groups, 1, -1, 1)
                layer.set_weights(edit, layer.weights(edit) * ratios)
                edit.multiply(layer.op.node, BIAS, times)
        for one in self._constants:
            edit.multiply(one.node, one.position, of(one.times) / of(one.over))
        for extra in self.extras:
            if (of(extra.labels) != 1).any() and extra not in as_they_are:
                _add(edit, extra, of(extra.labels))
        for name in self.changed(factors != 1):
            edit.mark_changed(name)
        return edit

    def computed(self, op: Op) -> list[Array] | None:
        if op.node in self._cut:
            return [self.fresh(())]
        if layer := linear(op):
            outputs = self.fresh_channels(op.output, layer.axis)
            self.layers.append((layer, self.channels(op.inputs[0], layer.axis), outputs.reshape(-1)))
            return [outputs]
        if (axis := gain_axis(op)) is not None:
            self.tie(self.of(op.inputs[0]))
            outputs = self.fresh_channels(op.output, axis)
            self._constants += [_Constant(op.node, at, outputs.reshape(-1), _NO_CHANGE) for at in (GAIN, BIAS)]
            self.gains.append((op, axis))
            return [outputs]
        if op.type in _HOMOGENEOUS:
            self.positive += [self.of(tensor) for tensor in op.variables]
        if op.type in ("Add", "Sub", "Sum", "Mean", "Max", "Min"):
            return [self._summed(op)]
        if op.type in ("Mul", "Div"):
            return self._product(op)
        if op.type == "MatMul" and len(op.variables) == 2 and min(one.rank for one in op.inputs) > 1:
            return [self._matrix_product(op)]
        return self._of_one_operand(op) if op.variables == list(op.inputs[:1]) and len(op.outputs) == 1 else None

    def joined_operand(self, op: Op, position: int) -> Array:
        tensor = op.inputs[position]
        if tensor.is_constant:
            sizes = np.max([self.of(one).shape for one in op.variables], 0)
            labels = self.fresh([1 if axis == op.attrs["axis"] else size for axis, size in enumerate(sizes.tolist())])
            self._constants.append(_Constant(op.node, position, labels, _NO_CHANGE))
            return labels
        if self._may_add and not self.of(tensor).any():
            labels = self.fresh((1,) * tensor.rank)
            self.extras.append(ExtraOp("operand", op, position, labels, undoes=False))
            return labels
        return self.of(tensor)

    def _of_one_operand(self, op: Op) -> list[Array] | None:
        x = op.inputs[0]
        if op.type in _ELEMENTWISE or (op.type == "Clip" and {op.attrs["min"], op.attrs["max"]} <= {0, np.inf}):
            return [self.of(x)]
        is_relu6 = op.type == "Clip" and op.attrs["min"] == 0 < op.attrs["max"]
        if self._may_add and (is_relu6 or op.type == "HardSwish" or _is_gate(op)):
            self.extras.append(ExtraOp("clip" if is_relu6 else "gate", op, 0, self.of(x)))
            return [_NO_CHANGE if op.type in _GATES else self.of(x)]
        fills = op.attrs.get("value") if op.type == "Pad" else op.attrs.get("extrapolation_value", 0)
        is_mixing = op.type in (*_LINEAR, *_HOMOGENEOUS) and op.type != "Clip" and fills == 0
        return [self.mixed(op)] if is_mixing and "roi" not in op.given else None

    def _summed(self, op: Op) -> Array:
        rank, operands = op.output.rank, []
        for position, tensor in enumerate(op.inputs):
            if self._may_add and op.type == "Add" and len(op.variables) == 2 and _is_residual_of_norm(tensor):
                self.extras.append(ExtraOp("operand", op, position, self.of(tensor)))
                operands.append(_NO_CHANGE.reshape((1,) * rank))
            elif not tensor.is_constant:
                operands.append(self.of(tensor, rank))
        labels = operands[0]
        for other in operands[1:]:
            self.tie(labels, other)
        for position, tensor in enumerate(op.inputs):
            if tensor.is_constant:  # it keeps its shape, which decides where a target runs it
                labels = self.even(labels, np.flatnonzero(np.array(aligned(tensor, rank)) == 1).tolist())
                own = labels.reshape(labels.shape[rank - tensor.rank :])
                self._constants.append(_Constant(op.node, position, own, _NO_CHANGE))
        return labels

    def _product(self, op: Op) -> list[Array] | None:
        rank = op.output.rank
        if len(op.variables) == 2:
            kept, other = op.inputs
            if op.type == "Mul" and self._preference(other) > self._preference(kept):
                kept, other = other, kept
            self.tie(self.of(other))
            if other.producer and other.producer.type in _GATES:
                self._gated.add(op.output.name)
            return [self.of(kept, rank)]
        position, x = constant_position(op), op.variables[0]
        if op.type == "Div" and position == 0:
            return None
        constant = op.inputs[position]
        axes = [axis for axis, size in enumerate(aligned(constant, rank)) if size > 1]
        if op.type == "Div" or len(axes) != 1 or x.shape != op.output.shape:
            return [self.of(x, rank)]
        inputs, outputs = self.channels(x, axes[0]), self.fresh([constant.size])
        self._constants.append(
            _Constant(op.node, position, *(one.reshape(constant.shape) for one in (outputs, inputs)))
        )
        self.gains.append((op, axes[0]))
        return [along(outputs, axes[0], rank)]

    def _preference(self, tensor: Tensor) -> tuple[bool, bool, int]:
        """Only one side of a product keeps its labels: the linear one, or else the larger."""
        return bool(self.of(tensor).any()), tensor.name not in self._gated, tensor.size

    def _matrix_product(self, op: Op) -> Array:
        """Weights times values keeps the labels of the values. Queries and keys get opposite ones."""
        left, right = (self.of(tensor, op.output.rank) for tensor in op.inputs)
        if op.only_consumer and op.only_consumer.node in self._cut and left.any():
            self.tie(right)
            return self.even(left, [-2, -1])
        if not left.any():
            return self.even(right, [-2])
        self.tie(self.even(left, [-2]), self.even(right, [-1]).swapaxes(-1, -2) ^ 1)
        return _NO_CHANGE


def _is_gate(op: Op) -> bool:
    """Whether it is the Sigmoid of an x * Sigmoid(x)."""
    product = op.only_consumer if op.type in _GATES else None
    return bool(product and product.type == "Mul" and op.inputs[0].name in product.node.inputs)


def _is_residual_of_norm(tensor: Tensor) -> bool:
    """Whether weights read it too, and a gain made it, as after each sublayer of BERT."""
    source = tensor.producer
    if source and source.type == "Add" and len(source.variables) == 1:
        source = source.variables[0].producer
    has_gain = source and (gain_axis(source) is not None or (source.type == "Mul" and len(source.variables) == 1))
    return bool(has_gain and any(map(linear, tensor.consumers)))


def _add(edit: GraphEdit, extra: ExtraOp, factors: Array) -> None:
    node, operand = extra.op.node, extra.op.inputs[extra.position].name
    mul = NewOp("Mul", [1 / factors if extra.undoes else factors.reshape(())])
    if extra.kind == "clip":
        bounds = extra.op.attrs["max"] * factors
        edit.replace(node, operand, [NewOp.clip(extra.op.graph, 0.0, float(bounds.max())), NewOp("Min", [bounds])])
    elif extra.op.type == "HardSwish":
        edit.replace(node, operand, [mul, NewOp("HardSigmoid", [], {"alpha": 1 / 6}), NewOp("Mul", [operand])])
    else:
        edit.put_before(node, extra.position, [mul])
