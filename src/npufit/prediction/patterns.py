"""Finds the occurrence of a pattern that a given operator is part of, looking only at its neighbourhood."""

from collections.abc import Iterator
from itertools import pairwise

from npufit.graph import Op, Tensor
from npufit.graph.features import reader
from npufit.prediction.conditions import Clause
from npufit.rules.schema import Rule

COMMUTATIVE = frozenset({"Add", "Mul", "Sum", "Max", "Min", "And", "Or", "Equal"})
Bindings = dict[str, Op | str]  # a step's operator, or a label's tensor


class Pattern:
    def __init__(self, rule: Rule) -> None:
        self._steps = {step.name: step for step in rule.pattern}
        self._clauses = {step.name: Clause(step.when, reader, rule.id) for step in rule.pattern}
        self._next = {label: step.name for step in rule.pattern for label in step.inputs if label in self._steps}
        self._last = rule.pattern[-1].name
        self._is_consecutive = rule.consecutive

    def around(self, op: Op) -> list[Op] | None:
        """The operators of an occurrence that includes `op`, in the order of the steps."""
        for name, step in self._steps.items():
            if op.type in step.ops:
                for last in self._ends(op, name):
                    for bindings in self._match(self._last, last, {}):
                        members = {key: found for key in self._steps if isinstance(found := bindings[key], Op)}
                        if members[name].node is op.node and self._is_sealed(members):
                            return list(members.values())
        return None

    def _ends(self, op: Op, name: str) -> list[Op]:
        reached = [op]
        while name != self._last:
            name = self._next[name]
            reached = [after for one in reached for after in one.consumers if after.type in self._steps[name].ops]
        return reached

    def _match(self, name: str, op: Op, bindings: Bindings) -> Iterator[Bindings]:
        step, bound = self._steps[name], bindings.get(name)
        if bound is not None:
            if isinstance(bound, Op) and bound.node is op.node:
                yield bindings
        elif op.type in step.ops and op not in bindings.values() and self._clauses[name](op):
            is_swappable = op.type in COMMUTATIVE and len(op.inputs) == 2
            for operands in (op.inputs, op.inputs[::-1]) if is_swappable else (op.inputs,):
                if len(operands) >= len(step.inputs):
                    yield from self._match_operands(list(zip(step.inputs, operands)), bindings | {name: op})

    def _match_operands(self, pairs: list[tuple[str, Tensor]], bindings: Bindings) -> Iterator[Bindings]:
        if not pairs:
            yield bindings
            return
        (label, tensor), rest = pairs[0], pairs[1:]
        if label in self._steps:
            for extended in self._match(label, producer, bindings) if (producer := tensor.producer) else ():
                yield from self._match_operands(rest, extended)
        elif label == "_" or bindings.get(label, tensor.root) == tensor.root:
            yield from self._match_operands(rest, bindings | {label: tensor.root})

    def _is_sealed(self, members: dict[str, Op]) -> bool:
        """Whether no inner result leaks out, and the nodes stand together where the vendor needs that."""
        nodes = {op.node for op in members.values()}
        for name, op in members.items():
            is_private = name != self._last and not self._steps[name].shared
            if is_private and (op.output.is_graph_output or not nodes.issuperset(after.node for after in op.consumers)):
                return False
        if not self._is_consecutive:
            return True
        graph = members[self._last].graph
        ordered = sorted(nodes, key=graph.positions.__getitem__)
        return all(graph.next_operator(before) is after for before, after in pairwise(ordered))
