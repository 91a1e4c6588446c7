"""What `compare` adds to the layers' verdicts: metrics, usability, known defects and quantisation loss."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from npufit.device.examination import Culprit, Examination, Layer
from npufit.graph import Array, Graph
from npufit.graph.runtime import RunError
from npufit.numerics.alignment import align
from npufit.numerics.metrics import Metrics, metrics
from npufit.numerics.precision import stated_params
from npufit.numerics.reference import output_reference
from npufit.numerics.usability import OutputTally, Usability
from npufit.prediction.findings import Explainer
from npufit.prediction.judge import Judge
from npufit.prediction.result import Finding
from npufit.rules.schema import Family
from npufit.rules.target import Target

_NOTABLE_LOSS = 0.02
_RANKED = 5


class Unmatched(Struct, frozen=True):
    name: str
    reason: str


class Output(Struct):
    name: str
    metrics: Metrics


class QuantizationLoss(Struct):
    """Error that a healthy device has too."""

    output_error: float
    layers: list[Layer]  # those that lose most, the worst first
    advice: str


@dataclass
class ComparedData:
    """What one source of device results has shown."""

    found: Examination
    usability: Mapping[str, Usability] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    samples: int = 1
    examined_samples: int = 1
    unmatched: list[Unmatched] = field(default_factory=list)
    family: Family | None = None  # of the vendor whose format the files have


def output_metrics(
    graph: Graph, references: Sequence[Mapping[str, Array]], samples: Sequence[Mapping[str, Array]]
) -> list[Output]:
    outputs = []
    for name in samples[0]:
        quant = stated_params(graph, name)
        aligned = (align(sample[name], reference[name], quant) for reference, sample in zip(references, samples))
        pairs = [(one.expected, one.values) for one in aligned if one and one.expected.size]
        pairs = [pair for pair in pairs if pair[0].shape == pairs[0][0].shape]
        if pairs:
            outputs.append(Output(name, metrics(*(np.stack(side) for side in zip(*pairs)))))
    return outputs


def traced_metrics(graph: Graph, found: Examination) -> list[Output]:
    """The metrics of the outputs among the examined tensors."""
    references, actuals = {}, {}
    for name, verdict in found.evidence.items():
        if name in graph.output_set and verdict.seen and verdict.plain is not None:
            references[name], actuals[name] = verdict.plain, verdict.seen.actual
    return output_metrics(graph, [references], [actuals])


def traced_usability(
    graph: Graph, feeds: Mapping[str, Array], traces: Mapping[str, Array], found: Examination
) -> dict[str, Usability]:
    """Grades the outputs that layers compute, from the examined tensors."""
    usability, own = {}, _by_own_runtime(graph, feeds)
    for name in (name for name in graph.outputs if name in graph.producers):
        tally, verdict = OutputTally(graph, name), found.evidence.get(name)
        if name in own and name in traces:
            aligned = align(traces[name], own[name], stated_params(graph, name))
            tally.add(feeds, own[name], aligned.values if aligned else None)
        elif verdict and verdict.seen and verdict.plain is not None:
            tally.add(feeds, verdict.plain, verdict.seen.actual)
        elif verdict:
            tally.skip(verdict.reason or "the inputs that the device ran on are not known")
        elif name not in graph.constants:
            tally.skip("it has no trace, and so the nodes after the last trace were not judged")
        usability[name] = tally.on_worst_sample()
    return usability


def _by_own_runtime(graph: Graph, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
    """The outputs of an imported file, as far as its own runtime can give them."""
    if graph.source.imported and feeds.keys() >= graph.inputs.keys():
        with suppress(RunError):
            return output_reference(graph)(feeds)
    return {}


def beside_disputes(found: Examination, usability: Usability) -> Usability:
    """Grades a ruined output as uncompared if ONNX's own reference contradicts ONNX Runtime at some layer."""
    disputed = next((layer for layer in found.layers if layer.status == "disputed"), None)
    if disputed is None or found.culprits or usability.grade != "ruined":
        return usability
    remark = f"{usability.remark}, but has no sure reference after {disputed.node}"
    return Usability("uncompared", usability.error, remark, usability.sample)


def marking_repeats(culprits: list[Culprit]) -> list[Culprit]:
    """Fills in `same_as`."""
    firsts: dict[tuple[str, str], Culprit] = {}
    for culprit in culprits:
        first = firsts.setdefault((culprit.op, culprit.code), culprit)
        culprit.same_as = None if first is culprit else first.node
    return culprits


def name_file_operators(graph: Graph, entries: Iterable[Culprit | Layer]) -> None:
    """Puts the operators of an imported file in the place of our nodes. One that only moves our layout has none."""
    operator_of = graph.source.imported.operator_of if graph.source.imported else {}
    for entry in entries if operator_of else ():
        if operators := list(dict.fromkeys(operator_of[name] for name in entry.nodes if name in operator_of)):
            lead = operator_of.get(entry.node, operators[-1])
            entry.node, entry.op, entry.index = lead.name, lead.type, lead.position
            entry.nodes = [one.name for one in operators]


def link_defects(graph: Graph, culprits: list[Culprit], target: Target) -> None:
    """Fills in `known_defects`. In a long run, the one operator with such a defect becomes the culprit's node."""
    judge = Judge(target, graph)
    explainer = Explainer(graph, judge)
    for culprit in culprits:
        ops = [graph.op(node) for name in culprit.nodes if (node := graph.node(name))]
        # A culprit has shown that it is wrong, so a defect counts even where the node was predicted on the CPU.
        sites = {op: [*(verdict := judge(op)).sites, *verdict.dormant] for op in ops}
        known = [(op, one) for op in ops for one in explainer.findings(sites[op], op) if one.kind == "wrong-result"]
        findings: dict[str, Finding] = {}
        for _, finding in known:
            findings.setdefault(finding.rule, finding)
        culprit.known_defects = list(findings.values())
        suspects = {op for op, finding in known if finding.fails}
        if len(suspects) == 1 and (op := suspects.pop()).name != culprit.node and not culprit.located:
            culprit.node, culprit.op = op.name, op.type


def quantization_loss(graph: Graph, found: Examination, part_error: float, family: Family) -> QuantizationLoss | None:
    """None unless a healthy 8-bit device is notably off. `part_error` is that of the outputs' worst part."""
    measured = [layer for layer in found.layers if layer.status == "ok" and math.isfinite(layer.accumulated_error)]
    ends = [layer for layer in measured if layer.tensor in graph.output_set] or measured[-1:]
    error = max([part_error, *(layer.accumulated_error for layer in ends)])
    coarse = [layer for layer in measured if layer.precision == "int8" and layer.local_error]
    if not found.is_match or not _NOTABLE_LOSS <= error < math.inf or not coarse:
        return None
    if len(found.layers) <= len(graph.outputs):
        return QuantizationLoss(
            error, [], "A fault that is no larger would hide in it. Layer traces or --run can tell."
        )
    worst = sorted(coarse, key=lambda layer: -layer.local_error)[:_RANKED]
    advice = family.finer_precision or "Keep them in 16 bits or in float. With -t, npufit names the vendor's option."
    return QuantizationLoss(error, worst, advice.replace("{tensors}", ", ".join(layer.tensor for layer in worst)))


def layer_notes(found: Examination, target: Target) -> Iterable[str]:
    for layer in found.layers:
        if layer.status == "disputed":
            yield (
                f"At {layer.node} ({layer.op}) the device differs from ONNX Runtime but agrees with ONNX's own "
                "reference, so it is not blamed. The application may still see other values than on the PC."
            )
    for reason, count in Counter(layer.reason for layer in found.layers if layer.status == "unchecked").items():
        first = next(layer.node for layer in found.layers if layer.reason == reason)
        yield f"Not judged: {first}{f' and {count - 1} more' if count > 1 else ''}, since {reason}."
    if target.precision and len(found.culprits) > max(3, len(found.layers) / 4):
        yield f"So many layers are off that the device may not compute in {target.precision}. Try without --precision."
