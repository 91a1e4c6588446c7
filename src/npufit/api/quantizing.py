"""`npufit quantize`: cleans a float model up, makes it fit, quantises it, makes it fit again and measures the loss."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from msgspec import Struct, structs

from npufit.api.quantize_attempts import SOURCES_SHOWN, USUAL_AIM_DB, QuantizedForm, Quantizer
from npufit.api.quantized_run import OnDevice, require_toolchain, run_quantized
from npufit.api.report import WithModel
from npufit.api.request import File, NameList, Request, as_data, command, listed, require_at_least, silent
from npufit.device.session import Progress
from npufit.errors import InputError, first_line
from npufit.graph import Graph, save
from npufit.graph.checker import checked
from npufit.graph.runtime import RunError
from npufit.graph.saving import given_bytes, saved_bytes
from npufit.numerics.conversion import Conversion, converted, is_verified
from npufit.numerics.data.inputs import open_inputs
from npufit.numerics.loss import Loss, measure_loss
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.prediction.result import CheckResult, Finding, rightness, set_answers
from npufit.quantization.scheme import OPSET_WITH_CHANNEL_SCALES, QuantScheme
from npufit.quantizer.advice import Shortfall, TriedStep, try_steps
from npufit.quantizer.balancing import LOSES_MORE, Balanced, balance_if_better
from npufit.quantizer.concats import wiping_nodes
from npufit.quantizer.methods import Method, badness, plain_badness
from npufit.quantizer.noise import LOST_OUTPUT, NoiseSource, noise_along, noise_by_origin
from npufit.quantizer.preparation import prepare, refuse_unless_float
from npufit.quantizer.requantizing import IntegerEdges, dequantized, is_for_requantizing
from npufit.quantizer.sampling import SampleSplit, split_samples
from npufit.quantizer.threads import one_blas_thread
from npufit.quantizer.widening import Widened
from npufit.report.quantize import quantize_document
from npufit.report.words import count, some
from npufit.rewrites.sample_values import MAX_SAMPLES
from npufit.rules.target import Target
from npufit.search.result import LeftOver

_RANDOM_SAMPLES = 4
_FEW_SAMPLES = 6  # of those that fit


@dataclass(kw_only=True)
class QuantizeOptions(Request):
    output: File | None = None
    random_inputs: bool = False
    keep_float: NameList = ()
    fix: bool = True
    whole: bool = False
    min_snr: float = USUAL_AIM_DB
    max_calls: int | None = None
    reproducers: File | None = None
    restart: bool = False
    html: File | None = None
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
    min_snr: float | None  # the aim; None with random data, which says nothing of accuracy
    snr_db: float | None  # of the worst part of any output; None without any error
    reaches_aim: bool
    widened: Widened | None
    requantized: bool  # the user's model was quantised per channel
    noise: list[NoiseSource]  # in running order
    noise_sources: list[NoiseSource]  # the largest of those, where the aim is missed
    tried: list[TriedStep] = []  # what might help, where the aim is missed
    before: CheckResult
    after: CheckResult
    left: list[LeftOver]  # the operators whose cure is slower than their fallback
    notes: list[str]
    conversion: Conversion | None = None  # of a model that was not ONNX
    file_bytes_before: int | None = None
    file_bytes_after: int | None = None
    device: OnDevice | None = None  # with a toolchain, whose answer `after` is then

    @property
    def ok(self) -> bool:
        is_compared = self.after.right_because != "not-compared"
        is_kept = self.reaches_aim and (self.device is None or self.device.reaches_aim is not False)
        return is_kept and self.after.ok and is_compared and is_verified(self.conversion)


@command(QuantizeOptions)
def quantize(options: QuantizeOptions) -> Quantized:
    """Quantise a float model in the target's scheme. The keywords are the options of `npufit quantize`."""
    options.refuse_without_toolchain(
        max_calls=options.max_calls, reproducers=options.reproducers, restart=options.restart
    )
    require_at_least(1, max_calls=options.max_calls)
    if options.inputs and options.random_inputs:
        raise InputError("Give either --inputs or --random-inputs, not both.")
    if not options.inputs and not options.random_inputs:
        raise InputError(
            "Ranges from random data would ruin the model's accuracy. "
            "Give real samples with --inputs DATA, or --random-inputs just to try the placement."
        )
    target, graph = options.resolve(required=options.runner is None), options.graph
    if not math.isfinite(options.min_snr) or options.min_snr < 0:
        raise InputError(f"--min-snr is {options.min_snr}. Give a number of decibels of at least 0, such as 20.")
    if not is_for_requantizing(graph, target):
        refuse_unless_float(graph)  # before the samples, which such a model may not take
    options.check_outputs(output=options.output, html=options.html)
    samples = None if options.random_inputs else open_inputs(graph, as_data(options.inputs))
    graph, conversion = converted(graph, samples or ())
    if options.is_run:
        require_toolchain(target, options)
    quantized, result = quantize_graph(
        graph,
        target,
        samples,
        listed(options.keep_float),
        fix=options.fix,
        whole=options.whole,
        min_snr=options.min_snr,
        progress=options.progress,
    )
    if options.is_run:
        quantized = run_quantized(graph, quantized, result, target, options, samples)
    quantized, result.conversion = checked(quantized, graph), conversion
    if conversion:
        result.before = check(options.graph, replace(target, precision=None))
    result.file_bytes_before, output = given_bytes(options.graph), options.output
    result.file_bytes_after = saved_bytes(quantized) if output is None else save(quantized, Path(output))
    return result.attach(options, quantized, written=options.output).with_page(options.html)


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
    min_snr: float = USUAL_AIM_DB,
    advise: bool = True,
    progress: Progress = silent,
) -> tuple[Graph, Quantized]:
    """The quantised graph, and what was done. With None for `samples`, the ranges come from random data.

    Without `tune`, or from random data, they are plain minima and maxima: quick, and enough to tell the placement.
    With `advise`, a model that misses `min_snr` is quantised again with each step that might help.
    """
    before = check(graph, replace(target, precision=None))
    edges = IntegerEdges.of(graph) if is_for_requantizing(graph, target) else None
    if edges is None:
        refuse_unless_float(graph)
    graph.require_nodes(keep_float)
    if target.precision not in (None, "int8", "int16"):
        raise InputError(f"--precision {target.precision} needs no quantisation. Give int8 or int16.")
    if target.precision == "int16" and (remedy := target.family.quantized_models.instead_of_int16):
        raise InputError(f"{target.family.title} imports no model with 16-bit integers. {remedy}")
    given, target = target, replace(target, precision=target.precision or "int8")
    scheme = QuantScheme.of(target.scheme, 16 if target.precision == "int16" else 8)
    data = [random_inputs(graph, seed) for seed in range(_RANDOM_SAMPLES)] if samples is None else samples
    if not data:
        raise InputError("The sample data holds no sample. Give some with --inputs.")
    original, data = (edges.opened(graph), edges.real_samples(data)) if edges else (graph, data)
    split = SampleSplit(data, data, data) if samples is None else split_samples(data)
    tunes, mixing = tune and samples is not None, target.mixed_widths
    # A toolchain that is given a float model and a list quantises all of it.
    can_widen = mixing is not None and edges is None and not (keep_float and mixing.form == "list")

    try:
        model = dequantized(original, split.fit) if edges else graph
        refuse_unless_float(model)
        prepared, cleanups = prepare(model, target, keep_float)
        balanced = Balanced(prepared)
        if tunes:
            balanced = balance_if_better(prepared, target, scheme, split, keep_float, progress)
        pinned, may_widen = edges.pinned(scheme) if edges else {}, can_widen and given.precision is None

        def best_of(real: Graph) -> tuple[QuantizedForm, list[str]]:
            wiping = wiping_nodes(real, scheme, split.fit)
            attempts = Quantizer(original, real, target, scheme, split, keep_float, wiping, fix, tunes, progress, whole)
            return replace(attempts, min_snr=min_snr, may_widen=may_widen, pinned=pinned).best()

        best, notes = best_of(balanced.graph)
        # Min/max is a candidate for the balanced graph already. For the unbalanced one, a quick look comes first.
        if balanced.steps and plain_badness(original, prepared, scheme, split, keep_float) < badness(best.loss):
            other = best_of(prepared)
            if badness(other[0].loss) < badness(best.loss):
                (best, notes), balanced = other, Balanced(prepared, dropped=[LOSES_MORE])
        written = edges.closed(best.graph) if edges else best.graph
        if edges or split.report is not split.choose:
            measured = edges.opened(written) if edges else best.quantized
            best = replace(best, loss=measure_loss(original, measured, split.report))
        noise = noise_along(best.real, best.quantized, best.noise, split.report[0]) if best.noise else []
    except RunError as error:
        cause = first_line(error)
        raise InputError(f"ONNX Runtime cannot run this model on the data ({cause}). Check both.") from error
    reaches_aim = samples is None or best.reaches(min_snr)
    result = Quantized(
        activations=scheme.activations.name,
        weights=scheme.weights.name,
        per_channel=scheme.per_channel and best.graph.opset >= OPSET_WITH_CHANNEL_SCALES,
        symmetric_activations=scheme.symmetric,
        samples=len(data),
        held_out=split.held_out,
        method=best.method,
        random_data=samples is None,
        operators=sum(op.is_quantized for op in best.quantized.ops()),
        in_float=[InFloat(node.name, node.op, reason) for node, reason in best.in_float.items()],
        cleanups=cleanups + balanced.steps,
        rewrites=dict(Counter(best.rewrites).most_common()),
        loss=best.loss,
        min_snr=None if samples is None else min_snr,
        snr_db=best.snr_db if math.isfinite(best.snr_db) else None,
        reaches_aim=reaches_aim,
        widened=best.widened,
        requantized=edges is not None,
        noise=noise,
        noise_sources=[] if reaches_aim else sorted(noise, key=lambda one: -one.share)[:SOURCES_SHOWN],
        before=before,
        after=_checked_with_loss(written, best.loss, target),
        left=best.left,
        notes=[
            *_data_notes(None if samples is None else split, best),
            *notes,
            *balanced.dropped,
            *_width_notes(best, scheme),
        ],
    )

    def attempt(step: TriedStep) -> TriedStep:
        progress("Trying what would help", 0, 1)
        other = replace(given, precision=None) if step.step == "allow-16-bits" else given
        again = partial(quantize_graph, fix=fix, whole=whole, min_snr=min_snr, advise=False)
        return _with_figures(step, again(graph, other, samples, [*keep_float, *step.nodes])[1])

    if advise and tunes and not reaches_aim:
        shares = noise_by_origin(best.real, best.noise)
        shortfall = Shortfall(best.snr_db, best.ruined, min_snr, shares, can_widen and given.precision == "int8")
        result.tried = try_steps(graph, shortfall, keep_float, attempt)
    return written, result


def _checked_with_loss(graph: Graph, losses: Sequence[Loss], target: Target) -> CheckResult:
    """The prediction for the target. No device gets an output right that the quantised model itself has lost."""
    result = check(graph, target)
    for loss in losses:
        if loss.usability.grade == "ruined":
            message = f"Quantised, the output {loss.output!r} {loss.usability.remark}."
            source = "ONNX Runtime, on the samples"
            result.findings.append(Finding(LOST_OUTPUT, "wrong-result", "measured", message, source))
    usable = {loss.output for loss in losses if not loss.is_lost}
    if usable != graph.output_set:
        set_answers(result, right="fault" if rightness(result) == "fault" else "not-compared")
    return result


def _with_figures(step: TriedStep, result: Quantized) -> TriedStep:
    return structs.replace(
        step,
        snr_db=result.snr_db,
        lost_outputs=sum(loss.usability.grade == "ruined" for loss in result.loss),
        reaches_aim=result.reaches_aim,
        mac_share=result.widened.mac_share if result.widened else 0.0,
        is_simulated=result.widened is not None and result.widened.form == "list",
        on_cpu=sum(node.placement == "cpu" and not node.wrapper for node in result.after.nodes),
        partitions=result.after.partitions,
    )


def _width_notes(attempt: QuantizedForm, scheme: QuantScheme) -> Iterator[str]:
    narrow = [op.name for op in attempt.graph.ops() if (one := op.output.quant) and one.dtype.itemsize == 1]
    if narrow and scheme.bits == 16:
        yield f"Left at 8 bits, since the target fails on them in 16: {some(narrow)}."


def _data_notes(samples: SampleSplit | None, attempt: QuantizedForm) -> Iterator[str]:
    if samples is None:
        yield "The ranges come from random data. Use this model to try the placement, and do not ship it."
        return
    if samples.repeats:
        yield f"Left out {count(samples.repeats, 'sample')} that only repeated an earlier one."
    if not samples.held_out:
        yield "No sample could be set aside, so the real loss is greater than this. Give some dozens or more."
    elif len(samples.fit) < _FEW_SAMPLES:
        yield "So few samples leave ranges too narrow, and real inputs will be clipped. Give some dozens or more."
    if attempt.has_late_rewrites and len(samples.fit) > MAX_SAMPLES:
        yield f"Rewrites after quantising read {MAX_SAMPLES} of the samples for their ranges."
