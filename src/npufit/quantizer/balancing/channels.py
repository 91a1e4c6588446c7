"""Finds the values of a graph that must change alike, if its outputs are to stay the same.

Each tensor gets labels: integers that broadcast to its shape. All values with one label get one factor, or one offset.
Label 0 stands for no change, and `label ^ 1` for the opposite change, as between attention's queries and keys.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import numpy as np

from npufit.graph import Array, Graph, Node, Op, Tensor, UnknownError
from npufit.graph.op_types import RELABELS
from npufit.quantizer.balancing.layers import along, is_plain

_FIXED = np.zeros((), np.int32)


class ChannelLabels:
    """Walks the graph once. A subclass says in `computed` what the operators that do more than move values allow."""

    def __init__(self, graph: Graph, held: Collection[Node] = ()) -> None:
        self.graph = graph
        self.count = 2  # of the labels
        self._labels: dict[str, Array] = {}
        self._pairs: list[Array] = []
        for op in graph.ops():
            results = None
            if op.node not in held and is_plain(op):
                with suppress(UnknownError):
                    results = self.computed(op) or self._moved(op)
            self._labels.update(zip((tensor.name for tensor in op.outputs), results or ()))
            self._fix(op.node.reads if results is None else ())
        self._fix(graph.outputs)
        self._classes = _classes(self.count, self._pairs)
        self._pairs.clear()

    def __getitem__(self, tensor: Tensor) -> Array:
        return self.resolved(self.of(tensor))

    def resolved(self, labels: Array) -> Array:
        """Labels that the walk handed out, with all that must be alike under one number."""
        return compact(self._classes[labels])

    def changed(self, changes: Array) -> list[str]:
        """The tensors with a label whose entry in `changes` is true."""
        return [name for name, labels in self._labels.items() if changes[self._classes[labels]].any()]

    def computed(self, op: Op) -> list[Array] | None:
        """The labels of the results. None leaves the operator to the rules for moves, or else fixes all around it."""
        raise NotImplementedError

    def joined_operand(self, op: Op, position: int) -> Array:
        """The labels with which an operand enters a Concat."""
        return self.of(op.inputs[position])

    def of(self, tensor: Tensor, rank: int | None = None) -> Array:
        labels = self._labels.get(tensor.name, _FIXED)
        return labels.reshape((1,) * ((tensor.rank if rank is None else rank) - labels.ndim) + labels.shape)

    def fresh(self, shape: Sequence[int]) -> Array:
        first, self.count = self.count, self.count + 2 * math.prod(shape)
        return np.arange(first, self.count, 2, dtype=np.int32).reshape(shape)

    def fresh_channels(self, tensor: Tensor, axis: int) -> Array:
        return along(self.fresh([tensor.shape[axis]]), axis, tensor.rank)

    def tie(self, first: Array, second: Array = _FIXED) -> Array:
        """Makes two sets of labels alike, and returns labels for either."""
        self._pairs.append(np.reshape(np.broadcast_arrays(first, second), (2, -1)))
        return first

    def even(self, labels: Array, axes: Iterable[int]) -> Array:
        """Makes the labels alike along these axes."""
        cut = {axis % labels.ndim for axis in axes}
        first = labels[(*(slice(1 if axis in cut else None) for axis in range(labels.ndim)), ...)]
        return labels if first.shape == labels.shape else self.tie(first, labels)

    def channels(self, tensor: Tensor, axis: int) -> Array:
        """One label for each position along the axis, after making them alike along all others."""
        labels = self.even(self.of(tensor), (one for one in range(tensor.rank) if one != axis))
        return np.broadcast_to(labels.reshape(-1), tensor.shape[axis])

    def mixed(self, op: Op) -> Array:
        """The labels after a pool, Resize, Pad or reduction, which mixes values along some axes."""
        x = op.inputs[0]
        if op.type.startswith("Reduce"):
            labels = self.even(self.of(x), op.attrs["axes"])
            return labels if op.attrs["keepdims"] else labels.squeeze(op.attrs["axes"])
        return self.even(self.of(x), mixed_axes(op))

    def _fix(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._labels:
                self.tie(self._labels[name])

    def _moved(self, op: Op) -> list[Array] | None:
        if op.type == "Concat":
            axis = op.attrs["axis"]
            parts = [self.joined_operand(op, position) for position in range(len(op.inputs))]
            shape = np.max([part.shape for part in parts], 0).tolist()
            shapes = ((*shape[:axis], one.shape[axis], *shape[axis + 1 :]) for one in op.inputs)
            return [compact(np.concatenate(list(map(np.broadcast_to, parts, shapes)), axis))]
        if not op.inputs or op.inputs[0].is_constant:
            return None
        x, labels = op.inputs[0], self.of(op.inputs[0])
        match op.type:
            case "Transpose":
                return [labels.transpose(op.attrs["perm"])]
            case "Expand":
                return [labels]
            case "Slice":
                for axis in np.flatnonzero(np.array(labels.shape) > 1):
                    labels = labels.take(op.attrs["ranges"][axis], axis)
                return [labels]
            case "Split":
                axis, sizes = op.attrs["axis"], op.attrs["split"]
                return (
                    np.split(labels, np.cumsum(sizes)[:-1], axis) if labels.shape[axis] > 1 else [labels] * len(sizes)
                )
            case "Gather":
                axis, places = op.attrs["axis"], op.inputs[1]
                if places.is_constant and labels.shape[axis] > 1:
                    return [np.asarray(labels.take(places.value, axis))]
                return [np.asarray(self.even(labels, [axis]).take(np.zeros((1,) * places.rank, int), axis))]
            case "DepthToSpace":
                block, rows = op.attrs["blocksize"] ** 2, self.channels(x, 1)
                rows = rows.reshape(-1, block) if op.attrs.get("mode") == "CRD" else rows.reshape(block, -1).T
                return [along(self.even(rows, [1]), 1, 4)]
        if op.type in RELABELS - {"Dropout"}:
            full = np.broadcast_to(labels, x.shape)
            return [labels.reshape(()) if labels.size == 1 else compact(full.reshape(op.output.shape))]
        return None


def mixed_axes(op: Op) -> list[int]:
    """The axes along which a pool, Resize or Pad does not pass each value on in its place."""
    rank = op.output.rank
    if op.type == "Resize":
        return [axis for axis in range(rank) if op.attrs["scales"][axis] != 1]
    if op.type == "Pad":
        return [axis for axis in range(rank) if any(op.attrs["pads"][axis::rank])]
    return list(range(2, rank))


def compact(labels: Array) -> Array:
    """The same labels, with a size of 1 on each axis along which they do not vary."""
    for axis in reversed(range(labels.ndim)):
        first = labels.take([0], axis)
        labels = first if labels.shape[axis] > 1 and (labels == first).all() else labels
    return np.asarray(labels)


def _classes(count: int, pairs: Sequence[Array]) -> Array:
    """For each label, the least one that is tied to it."""
    ties = np.concatenate([np.array([[0], [1]]), *pairs], 1)
    left, right = np.concatenate([ties, ties ^ 1], 1)
    least = np.arange(count)
    while (differ := least[left] != least[right]).any():
        left, right = left[differ], right[differ]
        np.minimum.at(least, np.maximum(least[left], least[right]), np.minimum(least[left], least[right]))
        while (least != (shorter := least[least])).any():
            least = shorter
    return np.where(least == least[np.arange(count) ^ 1], 0, least)  # only no change is its own opposite
