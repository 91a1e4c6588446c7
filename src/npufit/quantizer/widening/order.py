"""The order in which to widen: at each step, what removes the most predicted noise for its estimated time."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npufit.graph import Node, Op
from npufit.graph.op_types import WEIGHTED
from npufit.quantization.parameters import real_tensors


@dataclass(eq=False)
class TensorGroup:
    """Tensors that have one width. They lose their noise once all their writers and readers are wide."""

    names: list[str]
    nodes: frozenset[Node]
    noise: float = 0.0  # at 8 bits
    conversion_ms: float = 0.0  # while only some of its nodes are wide


class WideningStep(NamedTuple):
    nodes: frozenset[Node]  # that it adds
    noise: float  # that it removes
    ms: float  # that it adds; negative where it saves conversions


def tensor_groups(ops: Sequence[Op], tied: Callable[[Op], Iterable[str]]) -> list[TensorGroup]:
    """`tied` gives the tensors of an operator that must have the same width."""
    groups: dict[str, list[str]] = {}
    users: dict[str, list[Node]] = defaultdict(list)
    for op in ops:
        for tensor in real_tensors(op):
            groups.setdefault(tensor.name, [tensor.name])
            users[tensor.name].append(op.node)
        largest, *others = sorted((groups[name] for name in tied(op) if name in groups), key=len)[::-1] or [[]]
        for other in others:
            if groups[other[0]] is not largest:
                largest += other
                groups.update(dict.fromkeys(other, largest))
    distinct = (names for name, names in groups.items() if names[0] == name)
    return [TensorGroup(names, frozenset(node for name in names for node in users[name])) for names in distinct]


def widening_order(
    groups: Sequence[TensorGroup], added_ms: Mapping[Node, float], own_noise: Mapping[Node, float], usable: set[Node]
) -> Iterator[WideningStep]:
    """Steps that together widen every group whose nodes are `usable`. `own_noise` is that of a node's weights."""
    around: dict[Node, list[TensorGroup]] = defaultdict(list)
    for group in groups:
        for node in group.nodes:
            around[node].append(group)
    narrow = {group: set(group.nodes) for group in groups}

    def step_for(group: TensorGroup) -> WideningStep:
        nodes = frozenset(narrow[group])
        noise, ms = math.fsum(own_noise.get(node, 0.0) for node in nodes), math.fsum(map(added_ms.__getitem__, nodes))
        for other in sorted({one for node in nodes for one in around[node]}, key=index.__getitem__):
            was_mixed, is_done = len(narrow[other]) < len(other.nodes), narrow[other] <= nodes
            noise += other.noise * is_done
            ms += other.conversion_ms * ((not is_done) - was_mixed)
        # The price of a conversion is the least certain, so no saving on one pays for wider products.
        products = math.fsum(added_ms[node] for node in nodes if node.op in WEIGHTED)
        return WideningStep(nodes, noise, max(ms, products) if products else ms)

    def offer(group: TensorGroup) -> None:
        if narrow[group] and group.nodes <= usable:
            step = offers[group] = step_for(group)
            heapq.heappush(heap, (_price(step), index[group]))

    index = {group: at for at, group in enumerate(groups)}
    offers: dict[TensorGroup, WideningStep] = {}
    heap: list[tuple[float, int]] = []
    for group in groups:
        offer(group)
    while heap:
        price, at = heapq.heappop(heap)
        step = offers[groups[at]]
        if narrow[groups[at]] and price == _price(step):
            yield step
            touched = {group for node in step.nodes for group in around[node]}
            for group in touched:
                narrow[group] -= step.nodes
            for group in {other for one in touched for node in narrow[one] for other in around[node]}:
                offer(group)


def _price(step: WideningStep) -> float:
    return 0.0 if step.ms <= 0 else step.ms / step.noise if step.noise else math.inf
