"""The estimate for a whole model: its operators, and what only a view of all of them shows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from npufit.estimation.costs import ASSUMED_VALUES, Costs
from npufit.estimation.memory import allocated_bytes, buffers, divided, peak_bytes, weight_bytes
from npufit.estimation.pricing import Task
from npufit.estimation.result import Estimate, Overhead
from npufit.estimation.workload import PRODUCT_KERNELS, has_products
from npufit.graph import Graph, Node, Op, Tensor, UnknownError
from npufit.rules.performance import Memory
from npufit.rules.schema import Placement


def estimate(
    graph: Graph, placements: Mapping[Node, Placement], partitions: Sequence[Sequence[Node]], costs: Costs
) -> Estimate:
    """`placements` needs an entry for each of `graph.ops()`."""
    return itemize(graph, placements, partitions, costs)[0]


def itemize(
    graph: Graph, placements: Mapping[Node, Placement], partitions: Sequence[Sequence[Node]], costs: Costs
) -> tuple[Estimate, dict[Node, float | None]]:
    """The estimate, and the time of each operator. Those times and the overheads add up to the whole."""
    chip, memory, ops = costs.chip, costs.chip.memory, list(graph.ops())
    tasks: dict[Node, Task] = {}
    for op in ops:
        with suppress(UnknownError):
            tasks[op.node] = costs.task(op, placements[op.node])
    times = {node: costs.price(task) for node, task in tasks.items()}
    unsized = [op for op in ops if op.node not in tasks]
    times |= {op.node: costs.guess_ms(ASSUMED_VALUES, placements[op.node]) for op in unsized}

    stored = buffers(graph, ops, placements, tasks, costs)
    live, weights = peak_bytes(stored), weight_bytes(ops, placements, costs)
    inside, outside = divided(stored, memory)
    spill_ms = 0.0
    for one in outside:
        each = one.size / memory.external_gbps / 1e6
        for node in one.users:
            times[node] += each
        spill_ms += each * len(one.users)
    external = peak_bytes(outside)
    excess = _excess(live, weights, memory)

    overheads = [one for one in _overheads(graph, ops, placements, len(partitions), costs) if one.ms]
    total = sum(times.values()) + sum(one.ms for one in overheads)
    # Work of a kind that the fit never saw has a wider range than the rest.
    untested = spill_ms + sum(costs.price(task) for task in tasks.values() if not _is_tested(task, costs))
    wide = max(chip.spread, chip.untested_spread)
    low, high = (total - untested) / chip.spread + untested / wide, (total - untested) * chip.spread + untested * wide
    notes = [chip.note] if chip.note else []
    if unplaced := [op for op in ops if placements[op.node] == "unknown"]:
        high += wide * sum(costs.operator_ms(op, "cpu") + 2 * costs.boundary_ms(op.output) for op in unplaced)
        high += wide * len(unplaced) * costs.partition_ms
        notes.append(f"The range allows for the CPU running the operators of unknown placement ({len(unplaced):,}).")
    if chip.basis == "fitted" and untested > total / 2:
        notes.append("Most of this time is for a kind of work that the fit hardly saw, so the range is wide.")
    if costs.runs:
        notes.append(f"Times are scaled to your board, by the profile's timed models ({len(costs.runs)}).")
    if obstacle := _obstacle(graph, unsized):
        notes = [obstacle]
    elif unsized:
        largest = max((task.work.written or task.work.steps for task in tasks.values()), default=ASSUMED_VALUES)
        high += wide * sum(costs.guess_ms(largest, placements[op.node]) for op in unsized)
        notes.append(f"The range allows for the operators whose sizes depend on the data ({len(unsized):,}).")

    whole = Estimate(
        ms=None if obstacle else total,
        ms_range=None if obstacle else (low, high),
        basis="fitted" if costs.runs else chip.basis,
        activation_bytes=None if obstacle else allocated_bytes(peak_bytes(inside), memory) + external,
        weight_bytes=weights,
        fits=False if excess else None if obstacle or memory.external_kib is None else True,
        external_bytes=external,
        excess_bytes=excess,
        spill_ms=spill_ms,
        overheads=overheads,
        board=memory.board,
        notes=notes,
    )
    return whole, {**times, **dict.fromkeys(op.node for op in unsized if obstacle)}


def _is_tested(task: Task, costs: Costs) -> bool:
    if task.engine == "cpu":
        return costs.chip.tested_off_npu and task.work.kernel not in PRODUCT_KERNELS
    return task.precision == "int8" and task.work.launches == 1


def _obstacle(graph: Graph, unsized: Sequence[Op]) -> str:
    """Why no figure can be given, or nothing. A few light operators of unknown size only widen the range."""
    if not unsized:
        return ""
    if name := next((name for name, known in graph.inputs.items() if known.shape is None), None):
        return f"The shape of input {name!r} is not known. Pin it with --shape."
    if holder := next((op for op in unsized if op.node.has_bodies), None):
        return f"What the {holder.type} {holder.name!r} runs is decided at run time."
    if heavy := next(filter(has_products, unsized), None):
        return f"The size of the {heavy.type} {heavy.name!r} is known only at run time."
    return ""


def _excess(live: int, weights: int, memory: Memory) -> int:
    """The bytes that no memory can hold."""
    in_ram = live + (weights if memory.flash_kib is None else 0)
    ram = None if memory.external_kib is None else memory.external_kib + (memory.internal_kib or 0)
    needs = ((in_ram, ram), (weights, memory.flash_kib))
    return sum(max(0, need - int(kib * 1024)) for need, kib in needs if kib is not None)


def _overheads(
    graph: Graph, ops: Sequence[Op], placements: Mapping[Node, Placement], partitions: int, costs: Costs
) -> Iterator[Overhead]:
    on_cpu: dict[str, bool] = {}  # for each result, where it is computed; the model's inputs come from the CPU
    crossing: dict[str, Tensor] = {}
    for op in ops:
        place, operands = placements[op.node], [(one.root, one) for one in op.variables]
        is_cpu = on_cpu.get(operands[0][0], True) if place == "folded" and operands else place == "cpu"
        crossing.update((root, one) for root, one in operands if on_cpu.get(root, True) != is_cpu)
        on_cpu.update((one.name, is_cpu) for one in op.outputs)
    outputs = (Tensor(graph, name) for name in graph.outputs)
    crossing |= {one.root: one for one in outputs if not on_cpu.get(one.root, True)}
    yield from (Overhead("boundary", name, costs.boundary_ms(tensor)) for name, tensor in crossing.items())
    each = costs.chip.conversion_ns * costs.cpu_factor / 1e6
    yield from (Overhead("conversion", name, values * each) for name, values in costs.converted_io(graph).items())
    yield Overhead("partitions", None, partitions * costs.partition_ms)
