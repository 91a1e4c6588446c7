"""Puts a board's times in the place of the estimate, and works out what a profile can learn from them."""

from dataclasses import replace

from msgspec import structs

from npufit.confirmation.result import ConfirmedNode, ConfirmedResult
from npufit.errors import InputError
from npufit.estimation import Costs, itemize
from npufit.graph import Graph
from npufit.prediction.holders import entries_by_node
from npufit.prediction.result import NodeResult
from npufit.rules.performance import TimedRun
from npufit.rules.target import Target
from npufit.toolchain.build import BuildReport

_LEAST_SHARE = 0.05  # of the time; a smaller part says too little of its engine
_LARGEST_FACTOR = 100.0
_SHARED_OUT = "Where the log gives no time for a node, the measured rest is shared out in proportion to the estimate."


def board_ms(build: BuildReport) -> float | None:
    """The time of one inference, unless it is a host's or an emulator's."""
    return build.milliseconds if build.platform == "board" and (build.milliseconds or 0) > 0 else None


def _counted_ms(result: ConfirmedResult, counter_ghz: float | None) -> float | None:
    """From a board's cycles for each layer, where those layers are the whole model."""
    build = result.toolchain
    is_whole = result.partitions == 1 and not build.gap and all(node.placement != "cpu" for node in result.nodes)
    cycles = sum(step.cycles or 0 for step in build.steps)
    return cycles / counter_ghz / 1e6 if counter_ghz and cycles and is_whole and build.platform == "board" else None


def use_measured_times(result: ConfirmedResult, counter_ghz: float | None) -> None:
    total, estimate = board_ms(result.toolchain), result.estimate
    if total is None:
        if (total := _counted_ms(result, counter_ghz)) is None:
            return
        estimate = structs.replace(estimate, overheads=[])
        result.notes.insert(0, f"The time is the layers' cycles at {counter_ghz:g} GHz, without the call around them.")
    guessed = any(step.estimated for step in result.toolchain.steps)
    nodes = [node for node in result.nodes if isinstance(node, ConfirmedNode)]
    timed = [node for node in nodes if node.milliseconds is not None and not guessed]
    if sum(node.milliseconds or 0 for node in timed) > total * (1 + _LEAST_SHARE):  # they are of another run
        timed = []
    for node in timed:
        node.ms = node.milliseconds
    known = set(map(id, timed))
    rest = [node for node in nodes if id(node) not in known]

    counted = [node for node in rest if node.cycles]
    each_cycle = sum(map(_ms, counted)) / (sum(node.cycles or 0 for node in counted) or 1)
    for node in counted:
        node.ms = (node.cycles or 0) * each_cycle
    expected = sum(map(_ms, rest)) + sum(one.ms for one in estimate.overheads)
    factor = max(0.0, total - sum(map(_ms, timed))) / (expected or 1)
    for node in rest:
        node.ms = None if estimate.ms is None and node.placement != "folded" else _ms(node) * factor
    overheads = [] if estimate.ms is None else estimate.overheads
    result.estimate = structs.replace(
        estimate,
        ms=total,
        ms_range=(total, total),
        basis="measured",
        spill_ms=estimate.spill_ms * factor,
        overheads=[structs.replace(one, ms=one.ms * factor) for one in overheads],
        notes=[_SHARED_OUT] if any(map(_ms, rest)) else [],
    )


def timed_run(graph: Graph, target: Target, result: ConfirmedResult, model: str) -> TimedRun:
    """The board's times over the estimate, for the CPU's operators and for the rest."""
    build, total = result.toolchain, board_ms(result.toolchain)
    if total is None:
        raise InputError("--learn needs a time that was measured on a board, and there is none. Give a board's log.")
    if not target.name:
        raise InputError("--learn needs to know the chip, and the log does not name it. Add -t.")
    unscaled = tuple(structs.replace(one, timing=[]) for one in target.profiles)
    costs = Costs(replace(target, precision=result.precision, profiles=unscaled))
    graph, entries = graph.as_in_file(), entries_by_node(graph, result.nodes)
    placements = {node: entries[node].placement if node in entries else "folded" for node in graph.nodes}
    estimate, times = itemize(graph, placements, [[]] * result.partitions, costs)
    if not estimate.ms:
        raise InputError(f"--learn has no estimate to set the board's time against. {' '.join(estimate.notes[:1])}")

    on_cpu = sum(ms or 0 for node, ms in times.items() if placements[node] == "cpu")
    on_cpu += sum(one.ms for one in estimate.overheads if one.cause == "conversion")
    steps = [step for step in build.steps if step.placement == "cpu" and not step.estimated]
    measured = sum(step.milliseconds or 0 for step in steps)
    if build.gap or not 0 < measured < total or any(step.milliseconds is None for step in steps):
        measured = total * on_cpu / estimate.ms

    def factor(real: float, expected: float) -> float | None:
        if expected < _LEAST_SHARE * (estimate.ms or 0):
            return None
        if not 1 / _LARGEST_FACTOR < real / expected < _LARGEST_FACTOR:
            raise InputError(
                f"The board took {real:.3g} ms where {expected:.3g} ms are estimated, which no clock explains. "
                "Check that the log is of this model and chip, and of a run without traces."
            )
        return float(f"{real / expected:.3g}")

    npu_factor, cpu_factor = factor(total - measured, estimate.ms - on_cpu), factor(measured, on_cpu)
    model = f"{model}, {estimate.weight_bytes:,} bytes of weights"  # many models go by one file name
    return TimedRun(device=target.name, model=model, npu_factor=npu_factor, cpu_factor=cpu_factor)


def _ms(node: NodeResult) -> float:
    return node.ms if isinstance(node.ms, float) else 0.0
