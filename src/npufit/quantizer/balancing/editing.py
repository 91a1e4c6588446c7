"""Collects the changes of one rewrite that reaches across a whole graph, and makes them at once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from npufit.graph import Array, Graph, Node, Patch, Weight
from npufit.graph.parameters import parameter_positions
from npufit.graph.structure import Position


@dataclass(frozen=True)
class NewOp:
    """An operator to put in. It reads the result of the one before it, and then these operands."""

    type: str
    operands: Sequence[Array | str] = ()  # constants, or tensors by their present names
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def clip(cls, graph: Graph, low: float, high: float | None = None) -> "NewOp":
        bounds = {"min": low} if high is None else {"min": low, "max": high}
        if parameter_positions("Clip", graph.opset):
            return cls("Clip", [np.array(bound) for bound in bounds.values()])
        return cls("Clip", (), bounds)


class GraphEdit:
    """Nodes keep their names. A tensor whose values change gets a new one, so that no trace is matched with it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph.copy()
        self._constants: dict[Node, dict[int, Array]] = {}
        self._before: dict[Node, dict[int, Sequence[NewOp]]] = {}
        self._after: dict[Node, list[NewOp]] = {}
        self._replaced: dict[Node, tuple[str, Sequence[NewOp]]] = {}
        self._renamed: dict[str, str] = {}
        self._entering: dict[str, Sequence[NewOp]] = {}
        self._leaving: dict[str, Sequence[NewOp]] = {}
        self._unaware: dict[str, Collection[Node]] = {}
        self._weights: dict[str, Weight] = {}

    def constant(self, node: Node, position: int) -> Array | None:
        """A constant operand with the changes so far, or None if the node omits it."""
        if position in self._constants.get(node, ()):
            return self._constants[node][position]
        return self._graph.value(node.inputs[position]) if any(node.inputs[position : position + 1]) else None

    def set_constant(self, node: Node, position: int, value: Array) -> None:
        self._constants.setdefault(node, {})[position] = np.asarray(value, np.float32, order="C")

    def multiply(self, node: Node, position: int, factor: Array) -> None:
        if (value := self.constant(node, position)) is not None and (factor != 1).any():
            self.set_constant(node, position, value * factor.astype(np.float32))

    def put_before(self, node: Node, position: int, ops: Sequence[NewOp]) -> None:
        self._before.setdefault(node, {})[position] = ops

    def put_after(self, node: Node, ops: Sequence[NewOp]) -> None:
        self._after.setdefault(node, []).extend(ops)

    def replace(self, node: Node, operand: str, ops: Sequence[NewOp] = ()) -> None:
        """The node becomes `ops` of one of its operands. With none it goes, and its result must be no output."""
        self._replaced[node] = operand, ops

    def mark_changed(self, tensor: str) -> None:
        if tensor not in self._renamed:
            self._renamed[tensor] = self._graph.fresh_name(f"{tensor}_balanced")

    def change_by(self, tensor: str, ops: Sequence[NewOp], unaware: Collection[Node]) -> None:
        """The tensor is made as before, and `ops` change it for all readers but those `unaware`."""
        self.mark_changed(tensor)
        self._entering[tensor], self._unaware[tensor] = ops, unaware

    def restore_by(self, tensor: str, ops: Sequence[NewOp], unaware: Collection[Node]) -> None:
        """The tensor is made changed, and `ops` give the old one back for the outputs and the readers `unaware`."""
        self.mark_changed(tensor)
        self._leaving[tensor], self._unaware[tensor] = ops, unaware

    def done(self) -> Graph:
        graph, removed = self._graph, []
        added: dict[Node, Position] = {}
        waiting = {name: ops for name, ops in self._entering.items() if name in graph.inputs}
        for node in graph.nodes:
            nodes: list[Node] = []
            for name in [name for name in dict.fromkeys(node.inputs) if name in waiting]:
                nodes += self._chain(node, name, waiting.pop(name), self._renamed[name])
            nodes += self._rewritten(node)
            if nodes != [node]:
                removed.append(node)
                added |= {one: (*graph.positions[node], index) for index, one in enumerate(nodes)}
        graph.apply(Patch(tuple(removed), added, self._weights))
        return graph

    def _rewritten(self, node: Node) -> list[Node]:
        made = [name if name in self._entering else self._renamed.get(name, name) for name in node.outputs]
        after = self._after.get(node, [])
        if node in self._replaced:
            operand, ops = self._replaced[node]
            nodes = self._chain(node, self._read(node, operand), [*ops, *after], made[0])
            if nodes:
                nodes[-1] = replace(nodes[-1], name=node.name)
            else:
                self._renamed[node.outputs[0]] = self._read(node, operand)
        else:
            nodes, inputs = [], [self._read(node, name) for name in node.inputs]
            for position, value in self._constants.get(node, {}).items():
                inputs += [""] * (position + 1 - len(inputs))
                inputs[position] = self._stored(inputs[position] or f"{node.name}_bias", value)
            for position, ops in self._before.get(node, {}).items():
                nodes += self._chain(node, inputs[position], ops)
                inputs[position] = nodes[-1].outputs[0]
            outputs = (self._graph.fresh_name(f"{node.name}_out") if after else made[0], *made[1:])
            is_same = (tuple(inputs), outputs) == (node.inputs, node.outputs)
            nodes.append(node if is_same else replace(node, inputs=tuple(inputs), outputs=outputs))
            nodes += self._chain(node, outputs[0], after, made[0])
        for name in node.outputs:
            if name in self._entering:
                nodes += self._chain(node, name, self._entering[name], self._renamed[name])
            elif name in self._leaving:
                nodes += self._chain(node, self._renamed[name], self._leaving[name], name)
        return nodes

    def _read(self, node: Node, name: str) -> str:
        return name if node in self._unaware.get(name, ()) else self._renamed.get(name, name)

    def _chain(self, near: Node, operand: str, ops: Sequence[NewOp], result: str | None = None) -> list[Node]:
        nodes = []
        for index, op in enumerate(ops, 1):
            name = self._graph.fresh_name(f"{near.name}_{op.type}")
            others = [self._read(near, one) if isinstance(one, str) else self._stored(name, one) for one in op.operands]
            output = result if result and index == len(ops) else self._graph.fresh_name(f"{name}_out")
            nodes.append(Node.make(name, op.type, [operand, *others], [output], op.attributes, origin=near.origin))
            operand = output
        return nodes

    def _stored(self, stem: str, value: Array) -> str:
        name = self._graph.fresh_name(f"{stem}_balanced")
        self._weights[name] = Weight(np.asarray(value, np.float32, order="C"))
        return name
