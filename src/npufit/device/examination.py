"""Judges the tensors that a device has shown, and lists its layers and culprits. These are also JSON of `compare`."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType

from npufit.device.fault import Fault
from npufit.device.session import Progress
from npufit.errors import InputError, first_line
from npufit.graph import Array, Graph
from npufit.graph.op_types import WEIGHTED
from npufit.graph.runtime import RunError
from npufit.numerics.alignment import Layout
from npufit.numerics.diagnosis import Diagnosis, HeatMaps, heat_maps
from npufit.numerics.layers import LayerJudge, LayerStatus, LayerVerdict
from npufit.numerics.precision import coarsest
from npufit.numerics.runs import Run
from npufit.numerics.scales import Scales
from npufit.prediction.result import Finding
from npufit.rules.schema import Precision
from npufit.rules.target import Target
from npufit.toolchain.interface import Toolchain

MOST_PICTURED = 24
LONGEST_FUSION = 12  # operators; no compiler fuses more into one layer


def silent(task: str, done: int, total: int) -> None:
    pass


class KnownPrecision(NamedTuple):
    stated: Precision | None = None  # by the user, or by the toolchain
    usual: Precision | None = None  # the target's, which values on a grid can overrule

    @classmethod
    def of(cls, target: Target, toolchain: Toolchain) -> "KnownPrecision":
        return cls(target.precision or toolchain.float_precision, target.usual_precision)


class Culprit(Struct, kw_only=True):
    node: str
    op: str
    index: int | UnsetType = UNSET  # of the operator, in a file that numbers them
    diagnosis: str
    code: str
    nodes: list[str]  # the whole fused group, in graph order
    tensor: str
    error: float  # on the device's own inputs: the norm of the difference over that of the reference
    located: bool = True  # False when the fault is only known to lie somewhere in `nodes`
    second_reference: bool = False  # whether ONNX's own reference was asked, and agrees with ONNX Runtime
    same_as: str | None = None  # an earlier culprit of the same operator, with the same diagnosis
    known_defects: list[Finding] = []
    heat_maps: dict[str, str] = {}  # reference, device and difference to the file, once they are written
    pictures: HeatMaps | None = None

    @property
    def fault(self) -> Fault:
        return Fault("wrong-result", tuple(self.nodes), self.diagnosis, self.error, is_overflow=self.code == "overflow")


class Layer(Struct, kw_only=True):
    node: str
    op: str
    index: int | UnsetType = UNSET
    nodes: list[str]
    tensor: str
    status: LayerStatus
    precision: Precision
    local_error: float  # on the device's own inputs
    accumulated_error: float  # against the reference run end to end
    clipped: float = 0.0  # the share of its values that fell outside the device's range
    reason: str = ""

    @property
    def is_judged(self) -> bool:
        return self.status in ("ok", "wrong", "disputed", "unsure")


class Mistake(Struct, frozen=True):
    """Something that the code around the device gets wrong, and not the device."""

    code: str
    message: str
    harmless: bool = False  # it was allowed for, and the device's results stand as they are


@dataclass
class Examination:
    layers: list[Layer] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    evidence: dict[str, LayerVerdict] = field(default_factory=dict)  # of the first culprits and of the outputs
    rearranged: dict[str, Layout] = field(default_factory=dict)  # by tensor

    @property
    def has_judged(self) -> bool:
        return any(layer.is_judged for layer in self.layers)

    def blame_shape(self, layer: Layer) -> None:
        """Makes a culprit of a layer whose array has another shape than its tensor."""
        reason = layer.reason or f"it is {self.rearranged[layer.tensor]}"
        diagnosis = Diagnosis("wrong-shape", f"The output has the wrong shape: {reason}.")
        self.culprits.append(_culprit_of(self.evidence[layer.tensor].run, diagnosis, math.inf))
        layer.status = "wrong"

    @property
    def is_clean(self) -> bool:
        """Whether no layer is wrong or in doubt. `is_match` asks the same of the code around the device."""
        return not self.culprits and all(layer.status not in ("misfit", "unsure") for layer in self.layers)

    @property
    def is_match(self) -> bool:
        return self.is_clean and all(mistake.harmless for mistake in self.mistakes)

    @property
    def shows_a_fault(self) -> bool:
        """Of the device or of the code around it. An inner array that merely does not fit is none."""
        is_unsure = any(layer.status == "unsure" for layer in self.layers)
        return bool(self.culprits) or is_unsure or not all(mistake.harmless for mistake in self.mistakes)

    @property
    def precision(self) -> Precision | None:
        """The coarsest that more than a stray layer shows."""
        counts = Counter(layer.precision for layer in self.layers if layer.status in ("ok", "wrong", "unsure"))
        common = [precision for precision, count in counts.items() if count >= 0.1 * counts.total()]
        return coarsest(*common) if common else None


def examine(
    graph: Graph,
    feeds: Mapping[str, Array],
    tensors: Mapping[str, Array],
    precision: KnownPrecision,
    progress: Progress = silent,
) -> Examination:
    """Judges each of `tensors` on the device's own inputs. Raw integers may take a second pass, for their scales."""
    scales = Scales()
    judge = partial(LayerJudge, graph, feeds, tensors, precision.stated, scales, precision.usual)
    with reference_errors_as_input():
        found = _collect(graph, takewhile(lambda _: not scales.has_learned_enough, judge()), len(tensors), progress)
        if scales.settle():
            found = _collect(graph, judge(), len(tensors), progress)
    if scales.is_used and not scales.are_powers_of_two:
        found.notes.append(
            "Raw integers state no scale, so it was fitted, and a wrong gain can hide. Prefer float data."
        )
    return found


@contextmanager
def reference_errors_as_input() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise InputError(
            f"ONNX Runtime cannot run the model as the reference ({first_line(error)}). "
            "Check --shape, and give valid data with --inputs."
        ) from error


def _culprit_of(run: Run, diagnosis: Diagnosis, error: float) -> Culprit:
    graph, nodes = run.graph, [op.name for op in run.ops]
    is_one_layer = sum(op.type in WEIGHTED for op in run.ops) <= 1 and len(run.ops) <= LONGEST_FUSION
    if named := graph.node(diagnosis.node or ""):
        lead, is_located = graph.op(named), not diagnosis.suspects
    else:
        # Where nothing points to one node, name the one at which the error was seen.
        lead, is_located = run.lead if is_one_layer else run.ops[-1], is_one_layer
    earlier = sorted(filter(None, map(graph.node, set(diagnosis.suspects))), key=graph.positions.__getitem__)
    return Culprit(
        node=lead.name,
        op=lead.type,
        diagnosis=diagnosis.words,
        code=diagnosis.code,
        nodes=[node.name for node in earlier] + nodes,
        tensor=run.tensor,
        error=error,
        located=is_located,
    )


def in_graph_order(graph: Graph, culprits: Iterable[Culprit]) -> list[Culprit]:
    return sorted(culprits, key=lambda culprit: graph.positions[graph.node(culprit.node) or graph.nodes[-1]])


def _collect(graph: Graph, verdicts: Iterable[LayerVerdict], total: int, progress: Progress) -> Examination:
    found, first_broken = Examination(), None
    for done, verdict in enumerate(verdicts, 1):
        progress("Judging layers", done, total)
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
            culprit = _culprit_of(run, verdict.diagnosis, verdict.part_error)
            culprit.second_reference = verdict.is_confirmed
            culprit.pictures = heat_maps(verdict.seen.expected, verdict.seen.actual) if is_pictured else None
            found.culprits.append(culprit)
    ends = (verdict for name, verdict in found.evidence.items() if name in graph.output_set)
    if first_broken and not found.culprits and any(map(_is_broken, ends)):
        # No layer miscomputes, yet a result that is NaN cannot be called a match.
        words = "NaN or infinite values start here: its input is only rounded, but enough to leave it without a result."
        found.culprits.append(_culprit_of(first_broken.run, Diagnosis("nan", words), math.inf))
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


def _layer(verdict: LayerVerdict) -> Layer:
    run = verdict.run
    lead = run.lead if len(run.ops) <= LONGEST_FUSION else run.ops[-1]
    return Layer(
        node=lead.name,
        op=lead.type,
        nodes=[op.name for op in run.ops],
        tensor=run.tensor,
        status=verdict.status,
        precision=verdict.precision,
        local_error=verdict.part_error if verdict.status != "unchecked" else math.nan,
        accumulated_error=verdict.accumulated_error,
        clipped=verdict.assessment.clipped if verdict.assessment else 0.0,
        reason=verdict.reason,
    )
