"""The estimated time of a model whose tail is left to the CPU."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from npufit.estimation import Costs, estimate
from npufit.estimation.result import too_close_ms
from npufit.graph import Graph, Node, Op, Tensor
from npufit.graph.work import stored_bytes
from npufit.prediction.check import estimate_of
from npufit.prediction.prediction import Prediction
from npufit.rules.schema import Placement
from npufit.rules.target import Target


class CutTimes(NamedTuple):
    """In ms. None where shapes are not known."""

    head: float | None
    tail: float | None  # with the tensors that cross to it
    uncut: float | None

    @property
    def together(self) -> float | None:
        return None if self.head is None or self.tail is None else self.head + self.tail

    @property
    def added_ms(self) -> float | None:
        """What the cut costs, or below zero saves. It is 0 where the two times are too close to call."""
        if self.together is None or self.uncut is None:
            return None
        added = self.together - self.uncut
        return added if abs(added) > too_close_ms(min(self.together, self.uncut)) else 0.0


def cut_times(graph: Graph, head: Graph, tail: Graph, target: Target) -> CutTimes:
    costs = Costs(target)
    on_cpu = estimate(tail, dict.fromkeys(tail.nodes, "cpu"), [], costs).ms
    crossing = sum(costs.boundary_ms(Tensor(head, name)) for name in head.outputs if tail.consumers(name))
    tail_ms = None if on_cpu is None else on_cpu + crossing
    return CutTimes(estimate_of(head, target).ms, tail_ms, estimate_of(graph, target).ms)


class GrowingTail:
    """Prices moving operators to the tail, in time proportional to their number. Unknown shapes count as small."""

    def __init__(self, prediction: Prediction | None, costs: Costs) -> None:
        """Without a prediction, every operator starts on the NPU."""
        self._costs, self._verdicts = costs, prediction.verdicts if prediction else {}
        groups = prediction.groups if prediction else []
        self._group_of = {node: index for index, group in enumerate(groups) for node in group}
        self._group_sizes = Counter(self._group_of.values())
        self.nodes: set[Node] = set()

    def move(self, ops: Collection[Op]) -> None:
        self._group_sizes -= self._groups(ops)
        self.nodes.update(op.node for op in ops)

    def operator_ms(self, op: Op) -> float:
        return self._costs.operator_ms(op, self._placement(op))

    def added_ms(self, ops: Collection[Op]) -> float:
        """How much longer the model takes once these operators join the tail."""
        computing = sum(self._costs.operator_ms(op, "cpu") - self.operator_ms(op) for op in ops)
        before, after = (sum(map(self._costs.boundary_ms, side)) for side in self._crossing(ops))
        emptied = sum(count == self._group_sizes[group] for group, count in self._groups(ops).items())
        return computing + after - before - emptied * self._costs.partition_ms

    def added_bytes(self, ops: Collection[Op]) -> int:
        """How many more bytes then cross between the NPU and the CPU."""
        before, after = (sum(stored_bytes(tensor) or 0 for tensor in side) for side in self._crossing(ops))
        return after - before

    def _placement(self, op: Op) -> Placement:
        if op.node in self.nodes:
            return "cpu"
        return self._verdicts[op.node].placement if op.node in self._verdicts else "npu"

    def _groups(self, ops: Iterable[Op]) -> Counter[int]:
        return Counter(self._group_of[op.node] for op in ops if op.node in self._group_of)

    def _crossing(self, ops: Collection[Op]) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors at these operators that cross now, and those that would. The CPU reads the model's outputs."""
        touched = dict.fromkeys([*ops, *(producer for op in ops for producer in op.producers)])

        def crossing(moved: Collection[Node]) -> list[Tensor]:
            def is_on_cpu(op: Op) -> bool:
                return op.node in moved or self._placement(op) == "cpu"

            return [
                tensor
                for op in touched
                for tensor in op.outputs
                if (tensor.is_graph_output and not is_on_cpu(op))
                or any(is_on_cpu(reader) != is_on_cpu(op) for reader in tensor.consumers)
            ]

        return crossing(()), crossing({op.node for op in ops})
