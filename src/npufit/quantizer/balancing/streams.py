"""Finds the residual streams of a transformer: the tensors that can be rotated along their channels together.

An orthogonal matrix keeps the length of a vector. If it also keeps the vector of ones, it keeps the mean, and so it
commutes with a LayerNorm or RMSNorm that has no gain, in one operator or spelt out.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from npufit.graph import Graph, Node, Op, Tensor, UnknownError
from npufit.graph.op_types import RELABELS
from npufit.quantizer.balancing.channels import mixed_axes
from npufit.quantizer.balancing.layers import (
    LAYER_NORMS,
    Linear,
    aligned,
    constant_position,
    gain_axis,
    is_plain,
    linear,
)

_SUMS = ("ReduceMean", "ReduceSum")
_LENGTHS = ("ReduceL2", "ReduceSumSquare")
_SPATIAL = ("AveragePool", "GlobalAveragePool", "Resize", "Pad")
_ACTIVATIONS = ("Relu", "LeakyRelu", "Clip", "Gelu", "HardSwish", "Tanh", "Mul")
_NARROWEST = 8
_WIDEST = 4096


@dataclass(frozen=True)
class Gain:
    """A norm or a Mul that gives each channel of a stream its own factor, and so ends the stream."""

    op: Op
    axis: int
    bias: Op | None  # an Add after it that goes into the readers' biases
    readers: list[Linear]  # none if they cannot take the gain in
    between: list[str]  # the tensors on the way to them


@dataclass
class ResidualStream:
    width: int
    axes: dict[str, int] = field(default_factory=dict)  # of the channels, for each of its tensors
    norms: set[Op] = field(default_factory=set)
    writers: list[Linear] = field(default_factory=list)
    readers: list[Linear] = field(default_factory=list)
    constants: dict[tuple[Node, int], int] = field(
        default_factory=dict
    )  # by reader and position, the axis from the end
    gains: list[Gain] = field(default_factory=list)
    squares: list[str] = field(default_factory=list)  # they change, but their sum does not
    # These take a product with the matrix: tensors whose producer cannot rotate, and those with readers that cannot.
    entries: list[str] = field(default_factory=list)
    exits: dict[str, list[Node]] = field(default_factory=dict)
    is_sound: bool = True

    @property
    def ends(self) -> list[str]:
        """The results of the gains that no weights take in. Each takes a product too."""
        return [gain.op.output.name for gain in self.gains if not gain.readers]


def residual_streams(graph: Graph, held: Collection[Node]) -> list[ResidualStream]:
    streams: list[ResidualStream] = []
    taken: set[str] = set()
    for op in graph.ops():
        axis = _normalised_axis(op) if op.node not in held and is_plain(op) and op.variables else None
        x = op.variables[0] if op.variables else None
        if axis is not None and x and x.name not in taken and _NARROWEST <= x.shape[axis] <= _WIDEST:
            stream = _Flood(graph, held, x, axis).stream
            streams += [stream] if stream.is_sound and taken.isdisjoint(stream.axes) else []
            taken.update(stream.axes)
    return streams


class _Flood:
    """Spreads from one tensor through all operators that a rotation passes, in both directions."""

    def __init__(self, graph: Graph, held: Collection[Node], seed: Tensor, axis: int) -> None:
        self._graph, self._held = graph, held
        stream = self.stream = ResidualStream(seed.shape[axis], {seed.name: axis})
        self._queue, self._passed = [seed.name], set[Op]()
        for name in self._queue:
            tensor = Tensor(graph, name)
            if not self._takes_producer(tensor, stream.axes[name]):
                stream.entries.append(name)
            readers = graph.consumers(name)
            unaware = [node for node in readers if not self._takes_reader(graph.op(node), tensor, stream.axes[name])]
            if unaware or name in graph.output_set:
                stream.exits[name] = unaware
        stream.is_sound &= self._passed.isdisjoint(Tensor(graph, name).producer for name in stream.entries)
        for name in (*stream.entries, *stream.exits):
            stream.is_sound &= has_product(Tensor(graph, name), stream.axes[name])

    def _is_free(self, op: Op) -> bool:
        return op.node not in self._held and is_plain(op) and not op.node.captures

    def _takes_producer(self, tensor: Tensor, axis: int) -> bool:
        op = tensor.producer
        if op is None or not self._is_free(op):
            return False
        if (layer := linear(op)) and (layer.axis, layer.groups) == (axis, 1):
            self.stream.writers.append(layer)
            return True
        if op.type == "Gather" and op.inputs[0].is_constant and op.attrs["axis"] < op.inputs[0].rank - 1:
            if axis == tensor.rank - 1:
                self.stream.constants[op.node, 0] = -1
            return axis == tensor.rank - 1
        if op in self._passed:
            return True
        if axis == tensor.rank - 1 and _only_moves_an_activation(op):
            return False  # a MatMul here is the form that most targets run
        operands = ((x, one) for x in op.variables if x.is_float for one in range(x.rank))
        return any(axis_after(op, *pair) == axis and self._pass(op, *pair) for pair in operands)

    def _takes_reader(self, op: Op, tensor: Tensor, axis: int) -> bool:
        if not self._is_free(op) or tensor.name not in (one.name for one in op.variables):
            return False
        if (layer := linear(op)) and (layer.axis, layer.groups) == (axis, 1):
            self.stream.readers.append(layer)
            return True
        if _normalised_axis(op) == axis:
            self.stream.norms.add(op)
            if op.type not in LAYER_NORMS:
                self.stream.squares += [op.output.name] if op.type not in _LENGTHS else []
                return all(map(self._is_free, op.consumers)) or op.type in _LENGTHS
        if op.type in _SUMS and op.attrs["axes"] == (axis,):
            return True
        if op in self._passed or (axis_after(op, tensor, axis) is not None and self._pass(op, tensor, axis)):
            return True
        if not _is_gain(op, axis):
            return False
        gain = self._gain(op, axis)
        self.stream.gains.append(gain)
        self.stream.is_sound &= bool(gain.readers) or has_product(op.output, axis)
        return True

    def _pass(self, op: Op, x: Tensor, axis: int) -> bool:
        """Takes in all operands and results of an operator that the rotation of `x` passes."""
        self._passed.add(op)
        for result in op.outputs:
            self._join(result, axis_after(op, x, axis) or 0)
        from_end = axis - x.rank
        for position, tensor in enumerate(op.inputs):
            is_joined = op.type in ("Add", "Sub", "Concat") and aligned(tensor, op.output.rank)[from_end] > 1
            if tensor.is_constant and is_joined:
                self.stream.constants[op.node, position] = from_end
            elif is_joined or tensor.name == x.name:
                self._join(tensor, tensor.rank + from_end)
        if op.type in LAYER_NORMS and len(op.inputs) > 2:
            self.stream.constants[op.node, 2] = -1
        return True

    def _join(self, tensor: Tensor, axis: int) -> None:
        if tensor.name not in self.stream.axes:
            self._queue.append(tensor.name)
        self.stream.is_sound &= self.stream.axes.setdefault(tensor.name, axis) == axis

    def _gain(self, op: Op, axis: int) -> Gain:
        after = op.only_consumer
        bias = after if after and after.type == "Add" and self._is_free(after) and _is_row(after, axis) else None
        has_offset = bias is not None or (len(op.inputs) > 2 and op.inputs[2].value.any())
        readers: list[Linear] = []
        between = [((bias or op).output, axis)]
        for tensor, at in between:
            for reader in map(self._graph.op, self._graph.consumers(tensor.name)):
                layer = linear(reader) if self._is_free(reader) else None
                is_move = self._is_free(reader) and reader.type in (
                    *RELABELS,
                    "Transpose",
                    "Slice",
                    "Gather",
                    "ReduceMean",
                )
                if layer and (layer.axis, layer.groups) == (at, 1) and (layer.sees_only_its_operand or not has_offset):
                    readers.append(layer)
                elif is_move and (moved := axis_after(reader, tensor, at)) is not None:
                    between.append((reader.output, moved))
                else:
                    return Gain(op, axis, None, [], [])
        if any(tensor.is_graph_output for tensor, _ in between):
            return Gain(op, axis, None, [], [])
        return Gain(op, axis, bias, readers, [op.output.name, *(tensor.name for tensor, _ in between)])


def has_product(tensor: Tensor, axis: int) -> bool:
    """Whether one MatMul or Conv can multiply it by a matrix along this axis."""
    return axis == tensor.rank - 1 or axis == 1


def axis_after(op: Op, x: Tensor, axis: int) -> int | None:
    """Where that axis of its operand `x` is in its results, if a rotation along it passes the operator."""
    from_end, rank = axis - x.rank, op.output.rank
    if op.type in ("Add", "Sub", "Mul", "Div"):
        other = op.inputs[1] if op.inputs[0].name == x.name else op.inputs[0]
        is_factor = aligned(other, rank)[from_end] == 1 and (op.type == "Mul" or other is op.inputs[1])
        return rank + from_end if x.shape[axis] > 1 and (op.type in ("Add", "Sub") or is_factor) else None
    if op.type == "Concat":
        return axis if op.attrs["axis"] != axis else None
    if op.inputs[0].name != x.name:
        return None
    if op.type in RELABELS - {"Dropout"}:
        wanted = math.prod(x.shape[:axis]), x.shape[axis]
        shape = op.output.shape
        return next((one for one in range(rank) if (math.prod(shape[:one]), shape[one]) == wanted), None)
    try:
        return _axis_after_unary(op, x, axis)
    except UnknownError:
        return None


def _axis_after_unary(op: Op, x: Tensor, axis: int) -> int | None:
    is_untouched = False
    match op.type:
        case "Transpose":
            return int(op.attrs["perm"].index(axis))
        case "Gather" if op.attrs["axis"] != axis:
            return axis if axis < op.attrs["axis"] else axis + op.output.rank - x.rank
        case "ReduceMean" | "ReduceSum" if axis not in op.attrs["axes"]:
            return axis if op.attrs["keepdims"] else axis - sum(one < axis for one in op.attrs["axes"])
        case "Expand" if x.shape[axis] > 1:
            return axis + op.output.rank - x.rank
        case "Slice":
            is_untouched = op.attrs["ranges"][axis] == range(x.shape[axis])
        case "Split":
            is_untouched = op.attrs["axis"] != axis
        case _ if op.type in _SPATIAL:
            is_untouched = axis not in mixed_axes(op) and "roi" not in op.given
        case _ if op.type in LAYER_NORMS and _normalised_axis(op) == axis:
            gains = op.inputs[1].value
            is_untouched = bool((gains == gains[0]).all())
    return axis if is_untouched else None


def _normalised_axis(op: Op) -> int | None:
    """The axis along which it takes the length of its operand: as a norm, a reduction, or a square that is summed."""
    if op.type in LAYER_NORMS:
        axis = gain_axis(op)
        return axis if axis is not None and op.attrs.get("axis", axis) == axis else None
    sums = [op] if op.type in _LENGTHS else []
    exponent = op.inputs[1] if op.type == "Pow" else None
    is_power = exponent and exponent.is_constant and exponent.size == 1 and exponent.value.item() == 2
    is_square = is_power or (op.type == "Mul" and op.inputs[0].name == op.inputs[1].name)
    if is_square and op.output.shape == op.inputs[0].shape and not op.output.is_graph_output:
        sums = op.consumers if all(one.type in _SUMS for one in op.consumers) else []
    axes = {one.attrs.get("axes", ()) for one in sums}
    return int(min(axes)[0]) if [len(one) for one in axes] == [1] else None


def _only_moves_an_activation(op: Op) -> bool:
    """Whether it only rearranges or multiplies a model's input, or the result of an activation."""
    source: Op | None = op
    while source and len(source.variables) == 1 and source.type in (*RELABELS, "Transpose", "Mul"):
        source = source.variables[0].producer
    return source is None or (source is not op and source.type in _ACTIVATIONS)


def _is_gain(op: Op, axis: int) -> bool:
    return _normalised_axis(op) == axis if op.type in LAYER_NORMS else op.type == "Mul" and _is_row(op, axis)


def _is_row(op: Op, axis: int) -> bool:
    """Whether its other operand is a constant with one value for each channel."""
    if len(op.variables) != 1 or op.variables[0].shape != op.output.shape:
        return False
    constant = op.inputs[constant_position(op)]
    return aligned(constant, op.output.rank)[axis] == constant.size == op.output.shape[axis]
