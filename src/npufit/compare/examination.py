"""One pass over a device's tensors, boiled down to what a report and a search need."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from npufit.compare.result import Culprit, Layer, Mistake
from npufit.errors import InputError, first_line
from npufit.graph import Array, Graph
from npufit.graph.runtime import RunError
from npufit.numerics.alignment import Scales
from npufit.numerics.diagnosis import heat_maps
from npufit.numerics.layers import LayerJudge, LayerVerdict
from npufit.numerics.noise import Precision
from npufit.numerics.runs import WEIGHTED, Run

# Told what is going on, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]
MOST_PICTURED = 24
_MOST_FUSED = 12  # operators; no compiler fuses more into one layer


def silent(task: str, done: int, total: int) -> None:
    pass


@dataclass
class Examination:
    layers: list[Layer] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)
    harness: list[Mistake] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    evidence: dict[str, LayerVerdict] = field(default_factory=dict)  # of the first culprits and of the outputs
    rearranged: dict[str, str] = field(default_factory=dict)  # tensor to "permuted" or "padded"

    @property
    def is_clean(self) -> bool:
        return not self.culprits and all(layer.status != "misfit" for layer in self.layers)


def examine(
    graph: Graph,
    feeds: Mapping[str, Array],
    tensors: Mapping[str, Array],
    precision: Precision | None,
    progress: Progress = silent,
) -> Examination:
    scales = Scales()
    try:
        found = _collect(graph, LayerJudge(graph, feeds, tensors, precision, scales), len(tensors), progress)
        if scales.settle():
            found = _collect(graph, LayerJudge(graph, feeds, tensors, precision, scales), len(tensors), progress)
    except RunError as error:
        raise InputError(
            f"ONNX Runtime cannot run the model as the reference ({first_line(error)}). "
            "Check --shape, and give valid data with --inputs."
        ) from error
    if scales.fits and not scales.are_powers_of_two:
        found.notes.append("Raw codes state no scale, so it was fitted, and a wrong gain can hide. Prefer float data.")
    return found


def culprit_of(run: Run, code: str, words: str, error: float, node: str | None = None) -> Culprit:
    weighted = sum(op.type in WEIGHTED for op in run.ops)
    is_located = node is not None or (weighted <= 1 and len(run.ops) <= _MOST_FUSED)
    # Where nothing points to one node, name the one at which the error was seen.
    lead = next((op for op in run.ops if op.name == node), run.lead if is_located else run.ops[-1])
    nodes = [op.name for op in run.ops]
    if node is not None and node not in nodes and (earlier := run.graph.node(node)):
        lead, nodes, is_located = run.graph.op(earlier), [node, *nodes], False
    return Culprit(
        node=lead.name,
        op=lead.type,
        diagnosis=words,
        code=code,
        nodes=nodes,
        tensor=run.tensor,
        error=error,
        located=is_located,
    )


def in_graph_order(graph: Graph, culprits: Iterable[Culprit]) -> list[Culprit]:
    return sorted(culprits, key=lambda culprit: graph.positions[graph.node(culprit.node) or graph.nodes[-1]])


def _collect(graph: Graph, verdicts: Iterable[LayerVerdict], total: int, progress: Progress) -> Examination:
    found, first_broken = Examination(), None
    for verdict in _counted(verdicts, total, progress):
        run = verdict.run
        found.layers.append(_layer(verdict))
        if first_broken is None and _is_broken(verdict):
            first_broken = verdict
        if verdict.layout:
            found.rearranged[run.tensor] = verdict.layout
        is_pictured = verdict.diagnosis is not None and len(found.culprits) < MOST_PICTURED
        if is_pictured or run.tensor in graph.output_set or verdict.status == "misfit":
            found.evidence[run.tensor] = verdict
        if verdict.diagnosis and verdict.seen:
            diagnosis = verdict.diagnosis
            culprit = culprit_of(run, diagnosis.code, diagnosis.words, verdict.local_error, diagnosis.node)
            culprit.second_reference = verdict.is_confirmed
            culprit.pictures = heat_maps(verdict.seen.expected, verdict.seen.actual) if is_pictured else None
            found.culprits.append(culprit)
    ends = (verdict for name, verdict in found.evidence.items() if name in graph.output_set)
    if first_broken and not found.culprits and any(map(_is_broken, ends)):
        # No layer miscomputes, yet a result that is NaN cannot be called a match.
        words = "NaN or infinite values start here: its input is only rounded, but enough to leave it without a result."
        found.culprits.append(culprit_of(first_broken.run, "nan", words, math.inf))
        next(layer for layer in found.layers if layer.tensor == first_broken.run.tensor).status = "wrong"
    found.layers.sort(key=lambda layer: graph.positions[graph.producers[layer.tensor]])
    found.culprits = in_graph_order(graph, found.culprits)
    return found


def _is_broken(verdict: LayerVerdict) -> bool:
    """Whether the device has NaN or infinity where the reference, run end to end, has a number."""
    seen, plain = verdict.seen, verdict.plain
    return (
        seen is not None
        and plain is not None
        and plain.shape == seen.actual.shape
        and math.isinf(verdict.accumulated_error)
    )


def _counted(verdicts: Iterable[LayerVerdict], total: int, progress: Progress) -> Iterator[LayerVerdict]:
    for done, verdict in enumerate(verdicts, 1):
        progress("Judging layers", done, total)
        yield verdict


def _layer(verdict: LayerVerdict) -> Layer:
    run = verdict.run
    lead = run.lead if len(run.ops) <= _MOST_FUSED else run.ops[-1]
    return Layer(
        node=lead.name,
        op=lead.type,
        nodes=[op.name for op in run.ops],
        tensor=run.tensor,
        status=verdict.status,
        precision=verdict.precision,
        local_error=verdict.local_error if verdict.status != "unchecked" else math.nan,
        accumulated_error=verdict.accumulated_error,
        clipped=verdict.assessment.clipped if verdict.assessment else 0.0,
        reason=verdict.reason,
    )
