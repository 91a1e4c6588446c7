"""The memory that a model's activations and weights need on the device."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from npufit.estimation.costs import Costs
from npufit.estimation.pricing import BYTES, Task, stored_weights
from npufit.estimation.workload import has_products, is_depthwise
from npufit.graph import Graph, Node, Op, Tensor
from npufit.rules.performance import Memory
from npufit.rules.schema import Placement

_BIAS_BYTES = 4


@dataclass(eq=False)
class Buffer:
    size: int
    first: int  # the steps between which it is live
    last: int
    users: list[Node] = field(default_factory=list)  # each reads or writes all of it
    is_streamed: bool = False  # a fused operator can take it as it is computed


def buffers(
    graph: Graph, ops: Sequence[Op], placements: Mapping[Node, Placement], tasks: Mapping[Node, Task], costs: Costs
) -> list[Buffer]:
    """What is stored between operators, which run in the file's order. A tensor of unknown shape counts as nothing.

    An operator that does no work shares its operand's buffer. A fused one runs in the step of its last operand.
    """
    held: dict[str, Buffer] = {}
    found: list[Buffer] = []

    def new(tensor: Tensor, node: Node, step: int) -> Buffer:
        found.append(Buffer((tensor.type.size or 0) * costs.bytes_each(tensor, placements[node]), step, step))
        return found[-1]

    step = 0
    for op in ops:
        node, task = op.node, tasks.get(op.node)
        operands = [held.get(root := one.root) or held.setdefault(root, new(one, node, -1)) for one in op.variables]
        if task and not task.work.steps and operands:
            held.update((one.name, operands[0]) for one in op.outputs)
            continue
        if task and not task.share and operands and (source := max(operands, key=lambda one: one.first)).is_streamed:
            first = last = source.first
        else:
            first = step = step + 1
            for size in _intermediates(op, task, costs) if task else ():
                found.append(Buffer(size, step, step + 1, [node, node]))
                step += 1
            last = step
        for one in operands:
            one.last = max(one.last, first)
            one.users.append(node)
        for tensor in op.outputs:
            held[tensor.name] = result = new(tensor, node, last)
            result.users.append(node)
            result.is_streamed = task is not None and task.engine != "cpu"
    for name in graph.outputs:
        if output := held.get(Tensor(graph, name).root):
            output.last = step + 1
    for name, values in costs.converted_io(graph).items():
        at = -1 if name in graph.inputs else step + 1
        found.append(Buffer(values * BYTES["float32"], at, at))
    return [one for one in found if one.last > one.first or len(one.users) < 2]


def _intermediates(op: Op, task: Task, costs: Costs) -> list[int]:
    """The sizes of what an operator stores on the way from its operands to its results, one after the other."""
    work = task.work
    if task.converted:
        sides = (sum(one.size for one in side if one.in_integers) for side in (op.variables, op.outputs))
        return [values * BYTES["float32"] for values in sides if values]
    if task.engine == "hybrid" and work.enlarged:
        return [work.enlarged] * 2
    if task.engine == "npu" and work.kernel == "pointwise" and work.inputs <= costs.chip.memory.streamed_channels:
        source = op.inputs[0].producer
        return [work.written * BYTES["int16"]] if source and is_depthwise(source) else []
    return []


def peak_bytes(stored: Sequence[Buffer]) -> int:
    changes = sorted(change for one in stored for change in ((one.first, one.size), (one.last + 1, -one.size)))
    return max(accumulate(size for _, size in changes), default=0)


def spilled(stored: Sequence[Buffer], capacity: int) -> list[Buffer]:
    """Those that go to external RAM: whenever the chip's own is too small, the largest that is live."""
    ending: list[tuple[int, int]] = []
    largest: list[tuple[int, int]] = []
    on_chip: dict[int, Buffer] = {}
    used, moved = 0, []
    for index, one in enumerate(sorted(stored, key=lambda one: one.first)):
        while ending and ending[0][0] < one.first:
            used -= ended.size if (ended := on_chip.pop(heapq.heappop(ending)[1], None)) else 0
        on_chip[index], used = one, used + one.size
        heapq.heappush(ending, (one.last, index))
        heapq.heappush(largest, (-one.size, index))
        while used > capacity:
            if evicted := on_chip.pop(heapq.heappop(largest)[1], None):
                used -= evicted.size
                moved.append(evicted)
    return moved


def divided(stored: Sequence[Buffer], memory: Memory) -> tuple[list[Buffer], list[Buffer]]:
    """The buffers that stay on the chip, and those that spill."""
    outside = [] if memory.internal_kib is None else spilled(stored, int(memory.internal_kib * 1024))
    moved = set(outside)
    return [one for one in stored if one not in moved], outside


def allocated_bytes(live: int, memory: Memory) -> int:
    """A compiler spreads buffers over banks so that they stream side by side, for as long as there is room."""
    wanted = live + max(0.0, live - memory.bank_kib * 1024) * (memory.slack - 1)
    return int(wanted if memory.internal_kib is None else max(live, min(wanted, memory.internal_kib * 1024)))


def weight_bytes(ops: Sequence[Op], placements: Mapping[Node, Placement], costs: Costs) -> int:
    """Each is stored in the precision that its operator computes in."""
    sizes = {}
    for op in ops:
        place = placements[op.node]
        for slot, tensor in enumerate(op.slots):
            if tensor is None or not tensor.is_constant or place == "folded":
                continue
            values, precision = tensor.type.size or 0, costs.precision(op, place)
            if slot == 1 and place == "npu" and is_depthwise(op):
                values = stored_weights(values, tensor.shape[0], costs.chip)
            if slot == 2 and has_products(op) and tensor.type.dims and len(tensor.type.dims) == 1:
                each = _BIAS_BYTES
            else:
                each = (
                    costs.bytes_each(tensor, place) if tensor.in_integers and "int" in precision else BYTES[precision]
                )
            sizes[tensor.root] = values * each
    return sum(sizes.values())
