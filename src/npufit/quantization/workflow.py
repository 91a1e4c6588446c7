"""`quantize` from start to end: clean up, make it fit, calibrate, quantise, make it fit again, measure."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from npufit.errors import InputError, first_line
from npufit.graph import Graph, Node, Op
from npufit.graph.runtime import RunError
from npufit.graph.validation import require_nodes
from npufit.numerics.loss import Loss, measure_loss
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.prediction.answers import conclude, rightness
from npufit.prediction.result import CheckResult, Finding
from npufit.prediction.summary import check
from npufit.quantization.balancing import balance, feeds_only_weights
from npufit.quantization.calibration import calibrate
from npufit.quantization.coverage import left_in_float, moves_to_outputs, real_tensors
from npufit.quantization.grids import plan, wiping_concats
from npufit.quantization.noise import noise_sources
from npufit.quantization.preparation import prepare, refuse_unless_float
from npufit.quantization.quantizer import apply_plan
from npufit.quantization.result import LOST_OUTPUT, InFloat, QuantizeResult
from npufit.rewrites.calibration import MAX_SAMPLES
from npufit.rewrites.style import Style
from npufit.rules.target import Target

# Makes a graph fit a target, leaving the named nodes alone, and names the rewrites that it took: this is `fix`.
Fit = Callable[[Graph, Target, Sequence[Feeds], Sequence[str]], tuple[Graph, list[str]]]

_RANDOM_SAMPLES = 4
_FEW_SAMPLES = 8
_NOISY_DB = 20.0
_WORTH_A_FALLBACK_DB = 6.0
_SOURCES_SHOWN = 5
_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")


@dataclass(frozen=True)
class _Attempt:
    graph: Graph
    in_float: dict[Node, str]
    rewrites: list[str]
    loss: list[Loss]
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
    original: Graph
    prepared: Graph
    target: Target
    style: Style
    samples: Sequence[Feeds]
    keep_float: Collection[str]
    wiping: Collection[str]
    fit: Fit | None

    def best(self) -> tuple[_Attempt, list[str]]:
        """The fully rewritten model, unless the rewrites are what makes it noisy. With a note in that case."""
        best = self._attempt(())
        if not best.is_noisy or not best.rewrites:
            return best, []
        sources = noise_sources(self.prepared, best.graph, self.samples[0])
        suspects = [source.node for source in sources if best.graph.node(source.node) is None]
        if suspects and (careful := self._attempt(suspects)).is_much_better_than(best):
            names = ", ".join(dict.fromkeys(suspects[:_SOURCES_SHOWN]))
            harm = "lose an output" if best.ruined else f"leave {best.snr_db:.0f} dB of signal"
            return careful, [f"Rewriting {names} would {harm}, so that was not done."]
        if best.ruined:
            plain = replace(self, fit=None)._attempt(())
            if plain.is_much_better_than(best):
                return plain, ["The rewrites for this target would lose an output, so none was applied."]
        return best, []

    def _attempt(self, held: Collection[str]) -> _Attempt:
        """Rewriting comes first, while weights are exact. Some rules speak only of quantised models, so it recurs."""
        # These have an exact cure once their operand is on a grid, which one in float would forestall.
        thresholds = [op.name for op in self.prepared.ops() if _is_threshold(op)]
        real, earlier = self._fitted(self.prepared, [*held, *self.keep_float, *self.wiping, *thresholds])
        quantized, in_float = _quantized(real, self.style, self.samples, self.keep_float)
        quantized, later = self._fitted(quantized, [*held, *(node.name for node in in_float)])
        loss = measure_loss(self.original, quantized, self.samples)
        return _Attempt(quantized, in_float, earlier + later, loss, bool(later))

    def _fitted(self, graph: Graph, held: Collection[str]) -> tuple[Graph, list[str]]:
        if self.fit is None:
            return graph, []
        return self.fit(graph, self.target, self.samples, [name for name in held if graph.node(name)])


def quantize(
    graph: Graph,
    target: Target,
    samples: Sequence[Feeds] | None,
    keep_float: Collection[str] = (),
    fit: Fit | None = None,
) -> tuple[Graph, QuantizeResult]:
    """With None for `samples` the ranges come from random data, which serves only to try the placement."""
    refuse_unless_float(graph)
    require_nodes(graph, keep_float)
    if target.precision not in (None, "int8", "int16"):
        raise InputError(f"--precision {target.precision} needs no quantisation. Give int8 or int16.")
    if target.precision == "int16" and (remedy := target.family.quantized_models.instead_of_int16):
        raise InputError(f"{target.family.title} imports no model with 16-bit codes. {remedy}")
    target = replace(target, precision=target.precision or "int8")
    style = Style.of(target.scheme, 16 if target.precision == "int16" else 8)
    data = [random_inputs(graph, seed) for seed in range(_RANDOM_SAMPLES)] if samples is None else samples
    if not data:
        raise InputError("The sample data holds no sample. Give some with --inputs.")
    prepared, cleanups = prepare(graph, target, keep_float)

    try:
        wiping, raised = _guard_concats(prepared, style, data)
        cleanups += [f"scaled up {raised:,} narrow inputs of Concats, and their weights down"] if raised else []
        best, notes = _Attempts(graph, prepared, target, style, data, keep_float, wiping, fit).best()
        sources = noise_sources(prepared, best.graph, data[0]) if best.is_noisy else []
    except RunError as error:
        raise InputError(
            f"ONNX Runtime cannot run this model on the data ({first_line(error)}). Check both."
        ) from error
    return best.graph, QuantizeResult(
        activations=style.activations.name,
        weights=style.weights.name,
        per_channel=style.per_channel and best.graph.opset >= 13,
        symmetric_activations=style.symmetric,
        samples=len(data),
        random_data=samples is None,
        operators=sum(op.is_quantized for op in best.graph.ops()),
        in_float=[InFloat(node.name, node.op, reason) for node, reason in best.in_float.items()],
        cleanups=cleanups,
        rewrites=dict(Counter(best.rewrites).most_common()),
        loss=best.loss,
        noise_sources=sources[:_SOURCES_SHOWN],
        after=_checked_with_loss(best, target),
        notes=[*_data_notes(samples, best), *notes],
    )


def _checked_with_loss(attempt: _Attempt, target: Target) -> CheckResult:
    """The prediction for the target. No device gets an output right that the quantised model itself has lost."""
    result = check(attempt.graph, target)
    for loss in attempt.loss:
        if loss.usability.grade == "ruined":
            message = f"Quantised, the output {loss.output!r} {loss.usability.remark}."
            advice = "Give more samples, or spare the nodes that lose most with --keep-float."
            source = "ONNX Runtime, on the samples that gave the ranges"
            result.findings.append(Finding(LOST_OUTPUT, "wrong-result", "measured", message, source, advice=advice))
    usable = {loss.output for loss in attempt.loss if not loss.is_lost}
    if usable != attempt.graph.output_set:
        conclude(result, right="fault" if rightness(result) == "fault" else "not-compared")
    return result


def _is_threshold(op: Op) -> bool:
    return op.type in _ORDERINGS and [tensor.type.dtype for tensor in op.variables] == ["float32"]


def _quantized(
    graph: Graph, style: Style, samples: Sequence[Feeds], keep_float: Collection[str]
) -> tuple[Graph, dict[Node, str]]:
    in_float = left_in_float(graph, {op.node for op in graph.ops() if op.name in keep_float})
    names = dict.fromkeys(tensor.name for op in graph.ops() if op.node not in in_float for tensor in real_tensors(op))
    if not names:
        causes = [f"{node.op} {node.name!r} stays in float, since {reason}" for node, reason in in_float.items()]
        cause = causes[-1] if causes else "it has no float32 tensor"
        raise InputError(f"Nothing in this model can be quantised: {cause}. Export it without branches, in float32.")
    ranges = calibrate(graph, names, samples, 8 * style.activations.itemsize)
    in_float = wiping_concats(graph, in_float, ranges, style) | in_float
    quantized = apply_plan(graph, plan(graph, in_float, ranges, style), style)
    return quantized, {node: reason for node, reason in in_float.items() if real_tensors(graph.op(node))}


def _guard_concats(graph: Graph, style: Style, samples: Sequence[Feeds]) -> tuple[list[str], int]:
    """Balances the inner Concats of `graph` and counts the inputs raised. Also names the Concats that stay in float.

    Rewritten as something else, those would wipe out an input unnoticed.
    """
    in_float = left_in_float(graph, ())
    concats = [op for op in graph.ops() if op.type == "Concat" and op.node not in in_float]
    inner = [op for op in concats if feeds_only_weights(op)]
    endings = [op for op in concats if moves_to_outputs(op, in_float)]
    names = {tensor.name for op in (*inner, *endings) for tensor in real_tensors(op)}
    ranges = calibrate(graph, names, samples, 8 * style.activations.itemsize) if names else {}
    wiping = [node.name for node in wiping_concats(graph, in_float, ranges, style)]
    return wiping, balance(graph, [op.name for op in inner], ranges)


def _data_notes(samples: Sequence[Feeds] | None, attempt: _Attempt) -> list[str]:
    if samples is None:
        return ["The ranges come from random data. Use this model to try the placement, and do not ship it."]
    if len(samples) < _FEW_SAMPLES:
        return ["So few samples leave ranges too narrow, and real inputs will be clipped. Give some dozens or more."]
    if attempt.has_late_rewrites and len(samples) > MAX_SAMPLES:
        return [f"Rewrites after quantising read {MAX_SAMPLES} of the samples for their ranges. The loss covers all."]
    return []
