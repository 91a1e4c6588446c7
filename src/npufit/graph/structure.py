"""A graph that can be patched and unpatched in time proportional to the patch, which is what a search needs."""

from __future__ import annotations

import copy
from bisect import bisect_left, bisect_right, insort
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from npufit.errors import InputError, did_you_mean
from npufit.graph import constants, shapes
from npufit.graph.imported import ONNX, Imported
from npufit.graph.node import UNKNOWN_TYPE, Array, Node, TensorType, Weight
from npufit.graph.operators import Op, is_qdq_node
from npufit.graph.planned import PlannedTypes

Position = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Patch:
    """Nodes to take out and nodes to put in. Tensors that are still read must keep a producer of the same name."""

    removed: tuple[Node, ...] = ()
    added: Mapping[Node, Position] = field(default_factory=dict)
    weights: Mapping[str, Weight] = field(default_factory=dict)

    @classmethod
    def at(
        cls,
        position: Position,
        added: Sequence[Node],
        removed: Sequence[Node],
        weights: Mapping[str, Weight] | None = None,
    ) -> Patch:
        """Put `added`, in order, in the place of the removed node that stands at `position`."""
        return cls(tuple(removed), {node: (*position, index) for index, node in enumerate(added)}, weights or {})


@dataclass(frozen=True)
class Source:
    """What the user's file holds besides the computation."""

    header: onnx.ModelProto  # the model without its nodes, weights and stored shapes
    files: tuple[Path, ...] = ()  # the model file, then its external data
    given_names: Mapping[str, str] = field(default_factory=dict)  # of nodes renamed because their name was taken
    stored_shapes: frozenset[str] | None = None  # tensors whose shape the file states; None for all
    listed_weights: tuple[str, ...] = ()  # weights that the file also lists as inputs
    dynamic_inputs: tuple[str, ...] = ()  # inputs with a dimension that neither the file nor the user fixes
    pinned_inputs: tuple[str, ...] = ()  # inputs that are static only thanks to --shape
    declared: Mapping[str, TensorType] = field(default_factory=dict)  # the last resort of shape inference
    notes: tuple[str, ...] = ()
    is_verbatim: bool = False  # saving must not tidy it
    disputed: frozenset[str] = frozenset()  # tensors that ONNX and ONNX Runtime size differently; saving states no size
    imported: Imported | None = None  # of a file that is not ONNX
    planned: PlannedTypes | None = None  # only while a float model is searched ahead of its quantisation
    exposed: frozenset[str] = frozenset()  # outputs that are only there to be looked at, and that a device may drop

    @cached_property
    def overridable_weights(self) -> frozenset[str]:
        """From IR 4 on, a weight that is also listed as an input is only that input's default."""
        return frozenset(self.listed_weights if self.header.ir_version >= 4 else ())


class Graph:
    """The top-level graph of a model, with the type of every tensor and the value of every constant."""

    def __init__(
        self,
        nodes: Iterable[Node],
        inputs: Mapping[str, TensorType],
        outputs: Sequence[str],
        weights: Mapping[str, Weight],
        opsets: Mapping[str, int],
        source: Source | None = None,
    ) -> None:
        """`nodes` must be in an order in which they can run."""
        self.inputs = dict(inputs)
        self.outputs = tuple(outputs)
        self.output_set = frozenset(outputs)
        self.weights = dict(weights)
        self.opsets = dict(opsets)
        self.source = source or Source(onnx.ModelProto())
        self.types: dict[str, TensorType] = {name: weight.type for name, weight in weights.items()} | self.inputs
        self.constants: set[str] = set(weights)
        self.values: dict[str, Array] = {}  # computed constants, filled on demand
        self.producers: dict[str, Node] = {}
        self.positions: dict[Node, Position] = {}
        self.memo: dict[str, Any] = {}  # facts about the whole model, kept across patches
        self.until_patched: dict[Hashable, Any] = {}  # facts that the next patch makes stale
        self.revision = 0
        self.shown_file: Imported | None = None  # only in the view that `as_in_file` gives
        self._consumers: dict[str, dict[Node, None]] = {}
        self._named: dict[str, Node] = {}
        self._serials: dict[str, int] = {}
        self._ops: dict[Node, Op] = {}
        self._order: list[Node] = []  # sorted by position
        self._snapshot: list[Node] | None = None  # of that list, so that a caller may patch while it walks `nodes`
        for index, node in enumerate(nodes):
            self.add(node, (index,))

    @property
    def opset(self) -> int:
        return self.opsets[""]

    @property
    def format(self) -> str:
        """That in which the vendor's tools get the model."""
        return self.shown_file.format if self.shown_file else ONNX

    @property
    def nodes(self) -> list[Node]:
        if self._snapshot is None:
            self._snapshot = self._order.copy()
        return self._snapshot

    def node(self, name: str) -> Node | None:
        return self._named.get(name)

    def require_nodes(self, names: Iterable[str]) -> None:
        """Refuses an option that names a node which is not there."""
        for name in names:
            if name not in self._named:
                hint = did_you_mean(name, self._named)
                raise InputError(f"The model has no node {name!r}. {hint}`npufit check --verbose` lists them.")

    def consumers(self, tensor: str) -> list[Node]:
        readers = self._consumers.get(tensor, ())
        return sorted(readers, key=self.positions.__getitem__) if len(readers) > 1 else list(readers)

    def reader_count(self, tensor: str) -> int:
        return len(self._consumers.get(tensor, ()))

    def is_used(self, tensor: str) -> bool:
        return bool(self._consumers.get(tensor)) or tensor in self.output_set

    def type(self, tensor: str) -> TensorType:
        return self.types.get(tensor, UNKNOWN_TYPE)

    def value(self, tensor: str) -> Array:
        """The value of one of `constants`."""
        weight = self.weights.get(tensor)
        return weight.array if weight else constants.evaluate(self, tensor)

    def is_constant(self, node: Node) -> bool:
        return not self.constants.isdisjoint(node.outputs)

    def op(self, node: Node) -> Op:
        op = self._ops.get(node)
        if op is None:
            op = self._ops[node] = Op(self, node)
        return op

    def ops(self) -> Iterator[Op]:
        """The operators that compute something at run time: no constants and no Q/DQ nodes."""
        return (self.op(node) for node in self.nodes if self._computes(node))

    def next_operator(self, node: Node) -> Node | None:
        """The node that follows in the file, constants and Q/DQ nodes aside."""
        start = bisect_right(self._order, self.positions[node], key=self.positions.__getitem__)
        following = (self._order[index] for index in range(start, len(self._order)))
        return next(filter(self._computes, following), None)

    def fresh_name(self, stem: str) -> str:
        """A name that no node and no tensor has, and that this graph has not handed out before."""
        while True:
            serial = self._serials[stem] = self._serials.get(stem, 0) + 1
            name = stem if serial == 1 else f"{stem}_{serial}"
            if name not in self._named and name not in self.types and (serial == 1 or name not in self._serials):
                self._serials.setdefault(name, 1)
                return name

    def add(self, node: Node, position: Position) -> None:
        self.positions[node] = position
        self._named[node.name] = node
        insort(self._order, node, key=self.positions.__getitem__)
        self._note_change()
        for name in node.reads:
            self._consumers.setdefault(name, {})[node] = None
        for name in node.outputs:
            if name:
                self.producers[name] = node
        shapes.infer(self, node)
        if constants.is_foldable(self, node):
            self.constants.update(filter(None, node.outputs))
            shapes.complete_from_values(self, node)

    def add_weight(self, name: str, weight: Weight) -> None:
        self.weights[name] = weight
        self.types[name] = weight.type
        self.constants.add(name)

    def apply(self, patch: Patch) -> Patch:
        """Apply a patch and drop the nodes and weights that it leaves unused. Returns the patch that undoes it.

        Raises InputError, with the graph as it was, when a new node is not valid.
        """
        taken = {node: self.remove(node) for node in patch.removed}
        for name, weight in patch.weights.items():
            self.add_weight(name, weight)
        try:
            for node, position in sorted(patch.added.items(), key=lambda item: item[1]):
                self.add(node, position)
        except InputError:
            self._take_back(patch, taken)
            raise
        dropped: dict[str, Weight] = {}
        suspects = [name for node in taken for name in node.reads]
        suspects += [name for node in patch.added for name in node.outputs] + list(patch.weights)
        while suspects:
            name = suspects.pop()
            producer = self.producers.get(name)
            if producer is not None and not any(map(self.is_used, producer.outputs)):
                taken[producer] = self.remove(producer)
                suspects.extend(producer.reads)
            elif name in self.weights and not self.is_used(name):
                dropped[name] = self.weights.pop(name)
                self.constants.discard(name)
        for node in (*taken, *patch.added):
            self._forget_views_around(node)
        return Patch(
            tuple(node for node in patch.added if node in self.positions),
            {node: position for node, position in taken.items() if node not in patch.added},
            {name: weight for name, weight in dropped.items() if name not in patch.weights},
        )

    def copy(self, **changes: Any) -> Graph:
        """An independent graph, with any of the constructor's arguments exchanged. It is ONNX, whatever was loaded."""
        parts: dict[str, Any] = {
            "nodes": self.nodes,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "weights": self.weights,
            "opsets": self.opsets,
            "source": self.source,
        }
        twin = Graph(**(parts | changes))
        if twin.source.imported:
            twin.source = replace(twin.source, imported=None)
        if not changes and not self.shown_file:
            twin.until_patched.update(self.until_patched)
        return twin

    def as_onnx(self) -> Graph:
        """The model as it would be saved, in which the layout nodes of an import are operators like any other."""
        if (imported := self.source.imported) is None:
            return self
        return (imported.for_writing() if imported.for_writing else self).copy()

    def as_in_file(self) -> Graph:
        """The model as a vendor's tools see the user's file. This view shares the nodes, and must not be patched.

        Operators look through the layout nodes of an import, as they do through Q and DQ nodes.
        """
        if self.source.imported is None or self.shown_file:
            return self
        view = copy.copy(self)
        view.shown_file, view.memo, view.until_patched, view._ops = self.source.imported, {}, {}, {}
        return view

    def _take_back(self, patch: Patch, taken: Mapping[Node, Position]) -> None:
        """Undo a patch that was applied in part."""
        for node in [node for node in patch.added if node in self.positions]:
            self.remove(node)
        for node, position in sorted(taken.items(), key=lambda item: item[1]):
            self.add(node, position)
        for name in [name for name in patch.weights if not self.is_used(name)]:
            del self.weights[name]
            self.constants.discard(name)

    def _computes(self, node: Node) -> bool:
        return not self.is_constant(node) and not is_qdq_node(self, node)

    def _note_change(self) -> None:
        self._snapshot = None
        self.revision += 1
        self.until_patched.clear()

    def remove(self, node: Node) -> Position:
        """Takes out one node and nothing else. `apply` is the way to change a finished graph."""
        del self._named[node.name]
        first = bisect_left(self._order, self.positions[node], key=self.positions.__getitem__)
        del self._order[self._order.index(node, first)]
        self._note_change()
        self._ops.pop(node, None)
        for name in node.reads:
            self._consumers[name].pop(node, None)
        for name in filter(None, node.outputs):
            del self.producers[name]
            self.constants.discard(name)
            self.values.pop(name, None)
        return self.positions.pop(node)

    def _forget_views_around(self, node: Node) -> None:
        """Drops the cached Ops of a node's neighbours. An Op holds the Q and DQ nodes next to it, so it goes stale."""
        near = [self.producers.get(name) for name in node.inputs]
        near += [reader for name in node.outputs for reader in self._consumers.get(name, ())]
        for neighbour in filter(None, near):
            self._ops.pop(neighbour, None)
