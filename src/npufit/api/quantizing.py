"""`npufit quantize`: cleans a float model up, makes it fit, quantises it, makes it fit again and measures the loss."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import Struct

from npufit.api.fixing import fix_graph
from npufit.api.report import WithModel
from npufit.api.request import File, NameList, Request, command, listed, silent
from npufit.device.session import Progress
from npufit.errors import InputError, first_line
from npufit.graph import Graph, Node, Op, save
from npufit.graph.checker import checked
from npufit.graph.runtime import RunError
from npufit.numerics.conversion import Conversion, converted, is_verified
from npufit.numerics.loss import Loss, measure_loss
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.prediction.result import CheckResult, Finding, rightness, set_answers
from npufit.quantization.parameters import real_tensors
from npufit.quantization.scheme import OPSET_WITH_CHANNEL_SCALES, QuantScheme
from npufit.quantizer.balancing import Balanced, balance_if_better
from npufit.quantizer.concats import wiping_nodes
from npufit.quantizer.methods import Calibration, Method, best_outcome
from npufit.quantizer.noise import LOST_OUTPUT, NoiseSource, noise_sources
from npufit.quantizer.preparation import prepare, refuse_unless_float
from npufit.quantizer.sampling import SampleSplit, split_samples
from npufit.quantizer.threads import one_blas_thread
from npufit.report.quantize import quantize_document
from npufit.rewrites.sample_values import MAX_SAMPLES
from npufit.rules.target import Target
from npufit.search.options import SearchOptions

_RANDOM_SAMPLES = 4
_FEW_SAMPLES = 8
_NOISY_DB = 20.0
_WORTH_A_FALLBACK_DB = 6.0
_SOURCES_SHOWN = 5
_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")


@dataclass(kw_only=True)
class QuantizeOptions(Request):
    output: File | None = None
    random_inputs: bool = False
    keep_float: NameList = ()
    fix: bool = True
    whole: bool = False
    progress: Progress = silent


class InFloat(Struct):
    node: str
    op: str
    reason: str


class Quantized(WithModel, Struct, kw_only=True, dict=True):
    command = "quantize"
    document = quantize_document

    activations: str
    weights: str
    per_channel: bool
    symmetric_activations: bool
    samples: int
    held_out: int  # how many of them fitted and chose nothing, and gave `loss`; 0 where they are too few
    method: Method
    random_data: bool
    operators: int  # those that are quantised
    in_float: list[InFloat]
    cleanups: list[str]
    rewrites: dict[str, int]  # how often each was applied, in float or after quantising
    loss: list[Loss]  # against the user's model
    noise_sources: list[NoiseSource]
    after: CheckResult
    notes: list[str]
    conversion: Conversion | None = None  # of a model that was not ONNX

    @property
    def ok(self) -> bool:
        return self.after.ok and self.after.right_because != "not-compared" and is_verified(self.conversion)


@command(QuantizeOptions)
def quantize(options: QuantizeOptions) -> Quantized:
    """Quantise a float model in the target's scheme. The keywords are the options of `npufit quantize`."""
    options.refuse_toolchain("quantize")
    if options.inputs and options.random_inputs:
        raise InputError("Give either --inputs or --random-inputs, not both.")
    if not options.inputs and not options.random_inputs:
        raise InputError(
            "Ranges from random data would ruin the model's accuracy. "
            "Give real samples with --inputs DATA, or --random-inputs just to try the placement."
        )
    target, graph = options.resolve(), options.graph
    refuse_unless_float(graph)  # before the samples, which such a model may not take
    options.check_outputs(output=options.output)
    samples = None if options.random_inputs else options.samples
    graph, conversion = converted(graph, samples or ())
    quantized, result = quantize_graph(
        graph,
        target,
        samples,
        listed(options.keep_float),
        fix=options.fix,
        whole=options.whole,
        progress=options.progress,
    )
    quantized, result.conversion = checked(quantized, graph), conversion
    if options.output is not None:
        save(quantized, Path(options.output))
    return result.attach(options, quantized, written=options.output)


@one_blas_thread()
def quantize_graph(
    graph: Graph,
    target: Target,
    samples: Sequence[Feeds] | None,
    keep_float: Collection[str] = (),
    *,
    fix: bool = True,
    whole: bool = False,
    tune: bool = True,
    progress: Progress = silent,
) -> tuple[Graph, Quantized]:
    """The quantised graph, and what was done. With None for `samples`, the ranges come from random data.

    Without `tune`, or from random data, they are plain minima and maxima: quick, and enough to tell the placement.
    """
    refuse_unless_float(graph)
    graph.require_nodes(keep_float)
    if target.precision not in (None, "int8", "int16"):
        raise InputError(f"--precision {target.precision} needs no quantisation. Give int8 or int16.")
    if target.precision == "int16" and (remedy := target.family.quantized_models.instead_of_int16):
        raise InputError(f"{target.family.title} imports no model with 16-bit integers. {remedy}")
    target = replace(target, precision=target.precision or "int8")
    scheme = QuantScheme.of(target.scheme, 16 if target.precision == "int16" else 8)
    data = [random_inputs(graph, seed) for seed in range(_RANDOM_SAMPLES)] if samples is None else samples
    if not data:
        raise InputError("The sample data holds no sample. Give some with --inputs.")
    prepared, cleanups = prepare(graph, target, keep_float)
    split = SampleSplit(data, data, data) if samples is None else split_samples(data)
    tunes = tune and samples is not None

    try:
        balanced = Balanced(prepared)
        if tunes:
            balanced = balance_if_better(prepared, target, scheme, split, keep_float, progress)
        prepared, cleanups = balanced.graph, cleanups + balanced.steps
        wiping = wiping_nodes(prepared, scheme, split.fit)
        best, notes = _Attempts(
            graph, prepared, target, scheme, split, keep_float, wiping, fix, tunes, progress, whole
        ).best()
        if split.report is not split.choose:
            best = replace(best, loss=measure_loss(graph, best.graph, split.report))
        sources = noise_sources(prepared, best.graph, split.report[0]) if best.is_noisy else []
    except RunError as error:
        cause = first_line(error)
        raise InputError(f"ONNX Runtime cannot run this model on the data ({cause}). Check both.") from error
    return best.graph, Quantized(
        activations=scheme.activations.name,
        weights=scheme.weights.name,
        per_channel=scheme.per_channel and best.graph.opset >= OPSET_WITH_CHANNEL_SCALES,
        symmetric_activations=scheme.symmetric,
        samples=len(data),
        held_out=split.held_out,
        method=best.method,
        random_data=samples is None,
        operators=sum(op.is_quantized for op in best.graph.ops()),
        in_float=[InFloat(node.name, node.op, reason) for node, reason in best.in_float.items()],
        cleanups=cleanups,
        rewrites=dict(Counter(best.rewrites).most_common()),
        loss=best.loss,
        noise_sources=sources[:_SOURCES_SHOWN],
        after=_checked_with_loss(best, target),
        notes=[*_data_notes(samples, best), *notes, *balanced.dropped],
    )


@dataclass(frozen=True)
class _Attempt:
    graph: Graph
    method: Method
    in_float: dict[Node, str]
    rewrites: list[str]
    loss: list[Loss]  # on the choosing samples, until the best attempt is known
    has_late_rewrites: bool  # some came after quantising, and so chose ranges of their own

    @property
    def snr_db(self) -> float:
        """Of the worst output."""
        return min((loss.snr_db for loss in self.loss if loss.snr_db is not None), default=math.inf)

    @property
    def ruined(self) -> int:
        return sum(loss.usability.grade == "ruined" for loss in self.loss)

    @property
    def is_noisy(self) -> bool:
        """The ratio alone misses a part that is lost beside a larger one."""
        return self.snr_db < _NOISY_DB or self.ruined > 0

    def is_much_better_than(self, other: "_Attempt") -> bool:
        if self.ruined != other.ruined:
            return self.ruined < other.ruined
        return self.snr_db > other.snr_db + _WORTH_A_FALLBACK_DB


@dataclass(frozen=True)
class _Attempts:
    """Quantises one model, with all the rewrites for its target or with fewer."""

    original: Graph
    prepared: Graph
    target: Target
    scheme: QuantScheme
    samples: SampleSplit
    keep_float: Collection[str]
    wiping: Collection[str]
    may_rewrite: bool
    tunes: bool
    progress: Progress
    whole: bool

    def best(self) -> tuple[_Attempt, list[str]]:
        """The fully rewritten model, unless the rewrites are what makes it noisy. With a note in that case."""
        best = self._attempt(())
        if not best.is_noisy or not best.rewrites:
            return best, []
        sources = noise_sources(self.prepared, best.graph, self.samples.choose[0])
        suspects = [source.node for source in sources if best.graph.node(source.node) is None]
        if suspects and (careful := self._attempt(suspects)).is_much_better_than(best):
            names = ", ".join(dict.fromkeys(suspects[:_SOURCES_SHOWN]))
            harm = "lose an output" if best.ruined else f"leave {best.snr_db:.0f} dB of signal"
            return careful, [f"Rewriting {names} would {harm}, so that was not done."]
        if best.ruined:
            plain = replace(self, may_rewrite=False)._attempt(())
            if plain.is_much_better_than(best):
                return plain, ["The rewrites for this target would lose an output, so none was applied."]
        return best, []

    def _attempt(self, held: Collection[str]) -> _Attempt:
        """Rewrites while the weights are exact, quantises, and rewrites for the rules about quantised models."""
        # These have an exact cure once their operand is quantised, which one in float would forestall.
        thresholds = [op.name for op in self.prepared.ops() if _is_threshold(op)]
        real, earlier = self._fitted(self.prepared, [*held, *self.keep_float, *self.wiping, *thresholds])
        calibration = Calibration(real, self.scheme, self.samples, self.keep_float, self.progress)
        method, quantized = self._quantized(calibration)
        in_float = {node: reason for node, reason in calibration.in_float.items() if real_tensors(real.op(node))}
        quantized, later = self._fitted(quantized, [*held, *(node.name for node in in_float)])
        loss = measure_loss(self.original, quantized, self.samples.choose)
        return _Attempt(quantized, method, in_float, earlier + later, loss, bool(later))

    def _quantized(self, calibration: Calibration) -> tuple[Method, Graph]:
        if not self.tunes:
            return "min-max", calibration.write(calibration.plain_plan())
        best = best_outcome(self.original, calibration)
        return best.method, best.graph

    def _fitted(self, graph: Graph, held: Collection[str]) -> tuple[Graph, list[str]]:
        """What `fix` makes of the graph without touching the nodes that are `held`, and the rewrites that it took."""
        if not self.may_rewrite:
            return graph, []
        options = SearchOptions(
            keep=[name for name in held if graph.node(name)], whole=self.whole, is_measured_later=True
        )
        self.progress("Rewriting for the target", 0, 1)
        fixed, result = fix_graph(graph, self.target, options, self.samples.fit)
        return fixed, [applied.rewrite for applied in result.rewrites]


def _checked_with_loss(attempt: _Attempt, target: Target) -> CheckResult:
    """The prediction for the target. No device gets an output right that the quantised model itself has lost."""
    result = check(attempt.graph, target)
    for loss in attempt.loss:
        if loss.usability.grade == "ruined":
            message = f"Quantised, the output {loss.output!r} {loss.usability.remark}."
            advice = "Give more samples, or spare the nodes that lose most with --keep-float."
            source = "ONNX Runtime, on the samples"
            result.findings.append(Finding(LOST_OUTPUT, "wrong-result", "measured", message, source, advice=advice))
    usable = {loss.output for loss in attempt.loss if not loss.is_lost}
    if usable != attempt.graph.output_set:
        set_answers(result, right="fault" if rightness(result) == "fault" else "not-compared")
    return result


def _is_threshold(op: Op) -> bool:
    return op.type in _ORDERINGS and [tensor.type.dtype for tensor in op.variables] == ["float32"]


def _data_notes(samples: Sequence[Feeds] | None, attempt: _Attempt) -> list[str]:
    if samples is None:
        return ["The ranges come from random data. Use this model to try the placement, and do not ship it."]
    if len(samples) < _FEW_SAMPLES:
        return ["So few samples leave ranges too narrow, and real inputs will be clipped. Give some dozens or more."]
    if attempt.has_late_rewrites and len(samples) > MAX_SAMPLES:
        return [f"Rewrites after quantising read {MAX_SAMPLES} of the samples for their ranges."]
    return []
