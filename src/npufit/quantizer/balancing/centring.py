"""Moves the mean of each channel out of a tensor, into the biases on either side of it."""

from collections.abc import Collection, Sequence

import numpy as np

from npufit.graph import Array, Graph, Node, Op
from npufit.numerics.reference import Feeds
from npufit.numerics.streaming import Stream
from npufit.quantizer.balancing.channels import ChannelLabels
from npufit.quantizer.balancing.editing import GraphEdit
from npufit.quantizer.balancing.layers import BIAS, RMS_NORMS, Linear, bias_of_matmul, gain_axis, linear

# f(x + c) = f(x) + c, where they pad nothing.
_AVERAGES = ("AveragePool", "GlobalAveragePool", "MaxPool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "ReduceMin")
_NO_CHANGE = np.zeros((), np.int32)
_WORTH_MOVING = 0.1  # the share of a tensor's power that must be in the means of its channels


class OffsetLabels(ChannelLabels):
    """Which channels can take an offset with no effect on the outputs."""

    def __init__(self, graph: Graph, held: Collection[Node] = ()) -> None:
        self._held = held
        self._readers: list[tuple[Linear, Array]] = []
        self._keys: list[tuple[Array, list[str]]] = []  # their labels, and the scores that move with them
        self.sources: list[tuple[Op, int, Array]] = []  # the operators with a bias, its axis, and its labels
        super().__init__(graph, held)

    def shifted(self, offsets: Array) -> Graph:
        edit = GraphEdit(self.graph)
        for layer, labels in self._readers:
            if (added := offsets[self.resolved(labels)]).any():
                layer.add_to_result(edit, -layer.response(edit, np.broadcast_to(added, labels.shape)))
        for op, _, labels in self.sources:
            if (added := np.broadcast_to(offsets[self.resolved(labels)], labels.shape)).any():
                position = BIAS if op.type != "Add" else int(op.inputs[1].is_constant)
                bias = edit.constant(op.node, position)
                edit.set_constant(op.node, position, added if bias is None else bias + added)
        scores = [name for labels, names in self._keys if offsets[self.resolved(labels)].any() for name in names]
        for name in (*self.changed(offsets != 0), *scores):
            edit.mark_changed(name)
        return edit.done()

    def computed(self, op: Op) -> list[Array] | None:
        if layer := linear(op):
            add = bias_of_matmul(op) if op.type == "MatMul" else None
            if layer.sees_only_its_operand and (op.type != "MatMul" or (add and add[0] not in self._held)):
                self._readers.append((layer, self.channels(op.inputs[0], layer.axis)))
            else:
                self.tie(self.of(op.inputs[0]))
            return [_NO_CHANGE] if op.type == "MatMul" else self._source(op, layer.axis)
        if (axis := gain_axis(op)) is not None and op.type not in RMS_NORMS:
            self.tie(self.of(op.inputs[0]))
            return self._source(op, axis)
        if op.type == "Add" and len(op.variables) == 1:
            x, bias = sorted(op.inputs, key=lambda one: one.is_constant)
            is_row = bias.shape[-1:] == (bias.size,) == op.output.shape[-1:] and not self.of(x).any()
            return self._source(op, op.output.rank - 1) if is_row else [self.of(x, op.output.rank)]
        if op.type in _AVERAGES and len(op.outputs) == 1 and not any(op.attrs.get("pads", ())):
            return None if op.attrs.get("ceil_mode") else [self.mixed(op)]
        if op.type == "MatMul" and len(op.variables) == 2 and min(one.rank for one in op.inputs) > 1:
            return self._attention(op)
        return None

    def _source(self, op: Op, axis: int) -> list[Array]:
        labels = self.fresh_channels(op.output, axis)
        self.sources.append((op, axis, labels.reshape(-1)))
        return [labels]

    def _attention(self, op: Op) -> list[Array] | None:
        """An offset of the values passes weights that sum to 1. One of the keys shifts whole rows of the scores."""
        left, right = (self.of(tensor, op.output.rank) for tensor in op.inputs)
        if _is_row_softmax(op.inputs[0].producer):
            return [self.even(right, [-2])]
        scores = [op]
        while (reader := scores[-1].only_consumer) and _keeps_rows_even(reader, scores[-1]):
            scores.append(reader)
        if not _is_row_softmax(reader) or any(one.node in self._held for one in (*scores, reader) if one):
            return None
        self.tie(left)
        self._keys.append((self.even(right, [-1]), [one.output.name for one in scores]))
        return [_NO_CHANGE]


def centre_channels(graph: Graph, held: Collection[str], samples: Sequence[Feeds]) -> tuple[Graph, int]:
    labels = OffsetLabels(graph, {node for node in graph.nodes if node.name in held})
    free = {op.output.name: (axis, labels.resolved(own)) for op, axis, own in labels.sources}
    free = {name: source for name, source in free.items() if source[1].any()}
    if not free:
        return graph, 0
    sums, counts = np.zeros(labels.count), np.zeros(labels.count)
    means, powers = dict.fromkeys(free, np.zeros(())), dict.fromkeys(free, 0.0)
    stream = Stream(graph, free)
    for feeds in samples:
        for name, values in stream(feeds):
            others = tuple(axis for axis in range(values.ndim) if axis != free[name][0])
            means[name] = means[name] + values.mean(others, dtype=np.float64) / len(samples)
            powers[name] += float(np.square(values).mean()) / len(samples)
    moved = [name for name in free if np.inf > np.square(means[name]).mean() > _WORTH_MOVING * powers[name]]
    for name in moved:
        own = np.broadcast_to(free[name][1], means[name].shape)
        np.add.at(sums, own, means[name])
        np.add.at(counts, own, 1)
    sums[0] = 0
    return (labels.shifted(-sums / np.maximum(counts, 1)), len(moved)) if moved else (graph, 0)


def _is_row_softmax(op: Op | None) -> bool:
    return op is not None and op.type == "Softmax" and op.attrs["axes"] == (op.output.rank - 1,)


def _keeps_rows_even(op: Op, before: Op) -> bool:
    """Whether an offset that is the same along each row of its operand is so in its result too."""
    others = [tensor for tensor in op.inputs if tensor.name != before.output.name]
    is_scale = len(others) == 1 and others[0].type.size == 1 and (op.type == "Mul" or others[0] is op.inputs[1])
    return op.type == "Add" or (op.type in ("Mul", "Div") and is_scale)
