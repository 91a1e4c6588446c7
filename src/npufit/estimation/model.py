"""The estimate for a whole model: its operators, and what only a view of all of them shows."""

from collections.abc import Mapping, Sequence

from npufit.estimation.costs import Costs
from npufit.estimation.memory import live_bytes, weight_bytes
from npufit.estimation.result import Estimate, Overhead
from npufit.graph import Graph, Node
from npufit.rules.schema import Placement


def estimate(
    graph: Graph, placements: Mapping[Node, Placement], partitions: Sequence[Sequence[Node]], costs: Costs
) -> Estimate:
    """`placements` needs an entry for each of `graph.ops()`."""
    return itemize(graph, placements, partitions, costs)[0]


def itemize(
    graph: Graph, placements: Mapping[Node, Placement], partitions: Sequence[Sequence[Node]], costs: Costs
) -> tuple[Estimate, dict[Node, float | None]]:
    """The estimate, and the time of each operator."""
    chip, memory, ops = costs.chip, costs.chip.memory, list(graph.ops())
    times = {op.node: costs.known_ms(op, placements[op.node]) for op in ops}
    live, weights = live_bytes(ops, placements, costs), weight_bytes(ops, placements, costs)
    peak = max(live, default=0)
    internal = peak if memory.internal_kib is None else int(memory.internal_kib * 1024)
    spill_ms = 0.0
    for op, held in zip(ops, live):
        if held > internal and (ms := times[op.node]):
            moved = sum(one.size * costs.bytes_each(one, placements[op.node]) for one in (*op.variables, *op.outputs))
            extra = min(moved, held - internal) / memory.external_gbps / 1e6
            times[op.node], spill_ms = ms + extra, spill_ms + extra

    crossing = {
        tensor.root: costs.boundary_ms(tensor)
        for op in ops
        for tensor in op.variables
        if (source := tensor.producer) and (placements[source.node] == "cpu") != (placements[op.node] == "cpu")
    }
    overheads = [Overhead("boundary", name, ms) for name, ms in crossing.items() if ms]
    overheads.append(Overhead("partitions", None, len(partitions) * costs.partition_ms))
    is_known = None not in times.values()
    total = sum(ms or 0.0 for ms in times.values()) + sum(one.ms for one in overheads)

    external = max(0, peak - internal)
    in_ram = external + (weights if memory.flash_kib is None else 0)
    excess = 0 if memory.external_kib is None else max(0, in_ram - int(memory.external_kib * 1024))
    excess += 0 if memory.flash_kib is None else max(0, weights - int(memory.flash_kib * 1024))
    whole = Estimate(
        ms=total if is_known else None,
        ms_range=(total / chip.spread, total * chip.spread) if is_known else None,
        basis=chip.basis,
        activation_bytes=peak if is_known else None,
        weight_bytes=weights,
        fits=False if excess else True if is_known and memory.external_kib is not None else None,
        external_bytes=external,
        excess_bytes=excess,
        spill_ms=spill_ms,
        overheads=overheads,
        board=memory.board,
        notes=[chip.note] if chip.note else [],
    )
    return whole, times
