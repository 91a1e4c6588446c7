"""Finds the operators around one that together compute a known function of a single tensor.

Exporters spell one formula in many orders, so nothing here matches shapes of graphs. The caller gives a way to
evaluate one operator on values of its own kind, such as sample points or polynomials, and looks at what comes out.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from npufit.graph import Node, Op, Tensor, UnknownError
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import require

V = TypeVar("V")
# Gives an operator's value from the values known so far, by tensor root. If it does not fit: None, or Declined.
Evaluator = Callable[[Op, Mapping[str, V]], V | None]
_MAX_SOURCES = 28
_MAX_MEMBERS = 48


@dataclass(frozen=True)
class Region(Generic[V]):
    source: Tensor
    members: list[Op]  # in running order; only the last one's result is read from outside
    values: Mapping[str, V]  # of the source and of each member's result, by tensor root

    @property
    def value(self) -> V:
        return self.values[self.members[-1].output.root]

    def require_original(self) -> None:
        """Declines if a rewrite made these operators. Fusing them again would only lead the search in a circle."""
        origins = {one.node.origin for one in self.members}
        require(len(origins) > 1 or any(one.name in origins for one in self.members), "a rewrite has spelt it out")


def sources(op: Op, types: Container[str]) -> list[Tensor]:
    """The tensors that `op` is computed from through operators of these types, farthest first."""
    found = {tensor.root: tensor for tensor in op.variables}
    queue = list(found.values())
    for tensor in queue:
        producer = tensor.producer
        for earlier in producer.variables if producer and producer.type in types else ():
            if earlier.root not in found and len(found) < _MAX_SOURCES:
                found[earlier.root] = earlier
                queue.append(earlier)
    return queue[::-1]


def regions(
    op: Op, source: Tensor, start: V, step: Evaluator[V], is_wanted: Callable[[V], object]
) -> Iterator[Region[V]]:
    """The regions that hold `op`, read nothing but `source` and constants, and have a wanted value. Largest first."""
    values = {source.root: start}
    reached: dict[Node, Op] = {}
    waiting = Tensor(source.graph, source.root).consumers[:_MAX_MEMBERS]
    for one in waiting:
        is_ready = len(one.outputs) == 1 and all(tensor.root in values for tensor in one.variables)
        if is_ready and one.node not in reached and len(reached) < _MAX_MEMBERS:
            try:
                value = step(one, values)
            except (Declined, UnknownError):
                continue
            if value is not None:
                values[one.output.root], reached[one.node] = value, one
                waiting += one.consumers[:_MAX_MEMBERS]
    ordered = list(reached.values())
    for index in reversed(range(len(ordered)) if op.node in reached else ()):
        if is_wanted(values[ordered[index].output.root]):
            members = _needed_for_last(ordered[: index + 1])
            if any(one.node is op.node for one in members) and _is_sealed(members):
                yield Region(source, members, values)


def _needed_for_last(ops: list[Op]) -> list[Op]:
    wanted, members = {ops[-1].output.root}, []
    for one in reversed(ops):
        if one.output.root in wanted:
            members.append(one)
            wanted.update(tensor.root for tensor in one.variables)
    return members[::-1]


def _is_sealed(members: list[Op]) -> bool:
    nodes = {one.node for one in members}
    return all(
        not one.output.is_graph_output and nodes.issuperset(after.node for after in one.consumers)
        for one in members[:-1]
    )
