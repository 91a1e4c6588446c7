"""Tells a wrong gain or bias in raw integers from the error of their estimated scale and zero point.

Either shows only at a later layer that is not linear or that adds something else, as an input that seems too small or
too large. The linear layers before that one are then all suspects. Two things tell them apart: what each made of its
own input, and at which one the values start to overfill or underfill the range that the device calibrated.

Without this step the error of the estimates adds up along a model, until a healthy layer is blamed for it.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from npufit.graph import Array
from npufit.graph.op_types import MOVES, WEIGHTED
from npufit.graph.runtime import RunError
from npufit.numerics.diagnosis import Diagnosis
from npufit.numerics.measures import peak, rms, sample
from npufit.numerics.noise.assessment import assess
from npufit.numerics.noise.observation import Observation
from npufit.numerics.runs import TABLES, Run
from npufit.numerics.scales import FEWEST_FITTED, Scales
from npufit.rules.schema import Precision

_LEAST_GAIN = 0.14  # estimated scales can be off by less in a healthy device
_LEAST_DRIFT = 0.015  # that is worth correcting
_GAINS = (1, 0.9, 1.1, 0.8, 1.2, 1.3, 2 / 3, 1.5, 0.5, 2, 0.25, 4)
_ZERO_POINT_ERROR = 0.015  # of the largest value
_SIGNIFICANT = 5.0  # standard errors
_MOST_SUSPECTS, _MOST_INPUTS = 24, 16
_FILL_SPREAD, _MOVED_FILL_SPREAD = 0.12, 0.04  # from a healthy layer's input to its output, as a logarithm
_PROBE = 0.1  # the change of gain that an input is tried with
_NUDGE = 0.02  # the same for a derivative
_FEWEST_CHANNELS = 4


class InputChange(NamedTuple):
    """Another scale and zero point for one input of a layer."""

    gain: float = 1.0
    bias: float = 0.0  # as a share of its largest value


@dataclass(frozen=True)
class GainEstimate:
    """What a layer's result says of the scale of one of its inputs."""

    excess: float = 0.0  # the input's gain, less 1
    uncertainty: float = math.inf  # its standard error
    is_linear: bool = False  # so that a gain passes through unseen
    passes_on: float = 1.0  # the share of a gain that reaches the scale of the result


@dataclass(frozen=True)
class _FittedLayer:
    node: str
    fill: float | None  # the logarithm of the share of its integers' range that it needs
    keeps_range: bool
    is_table: bool
    estimates: dict[str, GainEstimate]  # by input
    drift: float  # the standard error of its estimated scale

    @property
    def tolerance(self) -> float:
        """How far its scale can be off with no fault."""
        return min(0.75, max(_LEAST_GAIN, 4 * self.drift))


@dataclass(frozen=True)
class Correction:
    """A layer that is right once its inputs are read with another scale or zero point."""

    corrected: Observation
    fault: InputChange | None = None  # of one input; None when the estimates were merely off
    suspects: dict[str, float] = field(default_factory=dict)  # tensor to the evidence that the fault arose there
    corrects_inputs: bool = False  # whether their other readers should go by the corrected ones too

    @property
    def evidence(self) -> float:
        return max(self.suspects.values(), default=0.0)


class GainTracker:
    """Sees each layer whose scale is an estimate, in graph order."""

    def __init__(self, scales: Scales) -> None:
        self._scales = scales
        self._layers: dict[str, _FittedLayer] = {}  # by the tensor that each gives
        self._misscaled: set[str] = set()  # tensors whose scale is known to be off

    def note(self, seen: Observation) -> None:
        run = seen.run
        names = sorted(run.fitted)[:_MOST_INPUTS] if seen.expected.dtype == np.float32 else []
        estimates = {name: _estimate_gain(seen, name, but_for_bias=self._scales.has_zero_points) for name in names}
        self._layers[run.tensor] = _FittedLayer(
            node=run.lead.name,
            fill=self._fill(seen),
            keeps_range=_keeps_range(seen),
            is_table=any(op.type in TABLES for op in run.ops),
            estimates=estimates,
            drift=self._drift(seen, estimates),
        )

    def distrust(self, tensor: str) -> None:
        """Notes that the tensor's scale may be anything, since its layer could not be judged."""
        self._layers[tensor] = replace(self._layers[tensor], drift=1.0)

    def depends_on_scale(self, run: Run, name: str) -> bool:
        """Whether the shape of the result changes with the estimates for this input."""
        return (
            self._scales.has_zero_points or not self._layers[run.tensor].estimates.get(name, GainEstimate()).is_linear
        )

    def follows_a_fault(self, run: Run) -> bool:
        return bool(self._misscaled) and any(
            not self._misscaled.isdisjoint(self._suspects(name, 1)) for name in run.fitted
        )

    def correct(self, seen: Observation, precision: Precision, *, is_wrong: bool) -> Correction | None:
        """Fits the scales of a layer's inputs anew, and says whether they had only drifted or hold a fault.

        It is tried on a wrong layer, and on one within its noise that shows beyond doubt that a scale is off.
        """
        layer = self._layers.get(seen.run.tensor)
        if layer is None:
            return None
        names = [name for name in layer.estimates if self.depends_on_scale(seen.run, name)]
        estimates = [layer.estimates[name] for name in names]
        shown = max(
            (abs(one.excess) for one in estimates if abs(one.excess) > _SIGNIFICANT * one.uncertainty), default=0
        )
        if not names or not (is_wrong or shown > _LEAST_DRIFT):
            return None
        # A table's own error looks like a gain.
        may_be_fault = is_wrong or (shown > _LEAST_GAIN and not layer.is_table)
        with suppress(RunError):
            tolerances = {name: self._layers[name].tolerance for name in names}
            drifted = self._refitted(seen, self._best_changes(seen, dict.fromkeys(names, InputChange()), tolerances))
            if may_be_fault and (fault := self._likeliest_fault(names, seen, drifted, precision)):
                return fault
            is_closer = is_wrong or self._residual(drifted) < 0.8 * self._residual(seen)
            if is_closer and not assess(drifted, precision).is_wrong:
                return Correction(drifted, corrects_inputs=is_wrong or not layer.is_table)
        return None

    def blame(self, found: Correction, fault: InputChange) -> Diagnosis:
        """Names the likeliest of the suspects, and remembers that its scale is off."""
        read, likeliest = next(iter(found.suspects)), max(found.suspects, key=found.suspects.__getitem__)
        self._misscaled |= {read, likeliest}
        reader = found.corrected.run.lead.name
        code, words = "gain", f"The gain is wrong: {reader} reads {fault.gain:.2f} times what it should."
        if abs(fault.gain - 1) < 2 * abs(fault.bias):
            code, words = "bias", f"There is a bias: what {reader} reads is off by {fault.bias:+.0%} of its peak."
        words += " Raw integers state no scale, so the fault may also lie in another linear layer before that one."
        return Diagnosis(
            code, words, self._layers[likeliest].node, tuple(self._layers[at].node for at in found.suspects)
        )

    def _likeliest_fault(
        self, names: list[str], seen: Observation, drifted: Observation, precision: Precision
    ) -> Correction | None:
        faults = [fault for name in names if (fault := self._fault_in(name, seen, drifted, precision))]
        closest = min((self._residual(fault.corrected) for fault in faults), default=0.0)
        # In a sum, a gain of one input looks like the opposite gain of the other.
        rivals = [fault for fault in faults if self._residual(fault.corrected) <= 1.3 * closest]
        return max(rivals, key=lambda fault: fault.evidence, default=None)

    def _fault_in(self, name: str, seen: Observation, drifted: Observation, precision: Precision) -> Correction | None:
        start = min(_GAINS, key=lambda gain: round(self._residual(_changed(seen, {name: InputChange(gain)})), 4))
        fault = self._best_changes(seen, {name: InputChange(start)}, {name: 0.4 * start})[name]
        tolerance = self._layers[name].tolerance
        if abs(math.log(fault.gain)) < tolerance and abs(fault.bias) < tolerance / 2:
            return None
        # The device clips what the fault has made too large.
        corrected = replace(self._refitted(seen, {name: fault}), is_downstream=True)
        left = self._residual(corrected)
        if (
            left > min(0.7 * self._residual(seen), 1.3 * self._residual(drifted))
            or assess(corrected, precision).is_wrong
        ):
            return None
        found = Correction(corrected, fault, self._suspects(name, fault.gain))
        # With one channel or one added number, a bias of this layer's own would look the same.
        is_only_bias = _residual(corrected, but_for_bias=True) > 0.7 * _residual(seen, but_for_bias=True)
        return None if is_only_bias and found.evidence < 0 else found

    def _best_changes(
        self, seen: Observation, start: Mapping[str, InputChange], limits: Mapping[str, float]
    ) -> dict[str, InputChange]:
        """Fits each input's gain and bias by Gauss-Newton. None moves beyond its limit, or without need."""
        names, kept, with_biases = list(start), _fitted_positions(seen), self._scales.has_zero_points
        origin = np.array([start[name] for name in names])  # a row for each input: gain, bias
        reach = np.array([[limits[name], limits[name] / 2] for name in names])
        unknowns = [(row, column) for row in range(len(names)) for column in range(1 + with_biases)]

        def result(point: Array) -> Array:
            changes = {name: InputChange(*map(float, row)) for name, row in zip(names, point)}
            return np.asarray(sample(_changed(seen, changes).expected)[kept], np.float64)

        point, actual = origin.copy(), sample(seen.actual)[kept].astype(np.float64)
        for _ in range(3):
            here, slopes = result(point), []
            for unknown in unknowns:
                nudged = point.copy()
                nudged[unknown] += _NUDGE
                slopes.append((result(nudged) - here) / _NUDGE)
            # The result's own scale and zero point are estimates too.
            own = [here, np.ones_like(here)] if with_biases else [here]
            columns = np.stack([*slopes, *own], axis=1)
            damping = np.diag([1e-5 * float(here @ here)] * len(slopes) + [0.0] * len(own))
            solution = np.linalg.lstsq(columns.T @ columns + damping, columns.T @ actual)[0]
            if not solution[len(slopes)] > 0:
                break
            for unknown, move in zip(unknowns, solution / solution[len(slopes)]):
                point[unknown] += move
            point = np.clip(point, origin - reach, origin + reach)
        return {name: InputChange(*map(float, row)) for name, row in zip(names, point)}

    def _residual(self, seen: Observation) -> float:
        return _residual(seen, but_for_bias=self._scales.has_zero_points)

    def _refitted(self, seen: Observation, changes: dict[str, InputChange]) -> Observation:
        guess, integers = _changed(seen, changes), np.rint(seen.actual / seen.fitted_step).astype(np.int32)
        values, step, _ = copy.deepcopy(self._scales).decode(integers, guess.expected, peak(guess.expected))
        return replace(guess, actual=values, fitted_step=step)

    def _drift(self, seen: Observation, estimates: dict[str, GainEstimate]) -> float:
        """The standard error of the layer's estimated scale, with what it inherits from its inputs."""
        if seen.actual.size < FEWEST_FITTED:
            errors = [max(0.02, self._residual(seen))]
        else:
            errors = [self._residual(seen) / math.sqrt(min(seen.actual.shape[_channel_axis(seen)], 64))]
        for name, one in estimates.items():
            # A layer that is not linear would have shown an input that is much further off.
            errors.append(one.passes_on * min(self._layers[name].drift, abs(one.excess) + one.uncertainty))
            source = seen.run.inputs[name]
            if self._scales.has_zero_points and source.size > seen.actual.size and seen.run.lead.type not in WEIGHTED:
                # A mean keeps the error of a zero point whole, in a range that is much smaller.
                errors.append(_ZERO_POINT_ERROR * peak(source) / (peak(seen.expected) or math.inf))
        return min(1.0, math.hypot(*errors))

    def _fill(self, seen: Observation) -> float | None:
        low, high = float(seen.expected.min()), float(seen.expected.max())
        needed = max(high, 0) - min(low, 0) if self._scales.has_zero_points or low >= 0 else 2 * max(high, -low)
        if seen.expected.size < FEWEST_FITTED or not 0 < needed < math.inf:
            return None
        integers = 2**8 if peak(seen.actual) < 300 * seen.fitted_step else 2**16
        return math.log(needed / seen.fitted_step / integers)

    def _suspects(self, name: str, gain: float) -> dict[str, float]:
        """The tensors from which a gain can have come to `name` unseen, each with the evidence for it."""
        suspects: dict[str, float] = {}
        pending = [(name, 0.0)]
        for tensor, evidence in pending:
            if tensor in suspects or len(suspects) >= _MOST_SUSPECTS:
                continue
            layer = self._layers[tensor]
            suspects[tensor] = evidence + self._fill_support(layer, gain)
            for source, one in layer.estimates.items():
                support = _support(one.excess, gain - 1, math.hypot(one.uncertainty, 0.04))
                if support > -2:
                    # A layer that is not linear weakens a gain that it lets pass.
                    pending.append((source, evidence + support - (0.0 if one.is_linear else 0.5)))
        return suspects

    def _fill_support(self, layer: _FittedLayer, gain: float) -> float:
        if layer.fill is None:
            return -1.0
        # A table's range hardly follows that of its input.
        sources = [] if layer.is_table else [self._layers[name] for name in layer.estimates]
        before = [source.fill for source in sources if source.fill is not None]
        change = layer.fill - (float(np.mean(before)) if before else 0.0)
        return _support(change, math.log(gain), _MOVED_FILL_SPREAD if layer.keeps_range and before else _FILL_SPREAD)


def _support(measured: float, predicted: float, spread: float) -> float:
    """The logarithm of how much likelier `measured` is around `predicted` than around 0, within limits."""
    return float(np.clip((measured**2 - (measured - predicted) ** 2) / (2 * spread**2), -4, 4))


def _keeps_range(seen: Observation) -> bool:
    run = seen.run
    is_whole = [array.size <= seen.expected.size or run.lead.type == "MaxPool" for array in run.inputs.values()]
    return is_whole == [True] and all(op.type in MOVES or op.type == "MaxPool" for op in run.ops)


def _changed(seen: Observation, changes: Mapping[str, InputChange]) -> Observation:
    """The observation with those changes to its inputs. Raises RunError when the layer then has no result."""
    inputs = dict(seen.run.inputs)
    for name, (gain, bias) in changes.items():
        inputs[name] = np.asarray(inputs[name] * gain + (bias and bias * peak(inputs[name])), inputs[name].dtype)
    run = replace(seen.run, inputs=inputs)
    expected = run.replay()
    if expected.shape != seen.expected.shape or not np.isfinite(expected).all():
        raise RunError("the result has another shape, or none")
    return replace(seen, run=run, expected=expected)


def _residual(seen: Observation, *, but_for_bias: bool) -> float:
    """The share of the result that no scale of the reference accounts for."""
    kept = _fitted_positions(seen)
    expected, actual = (sample(array)[kept].astype(np.float64) for array in (seen.expected, seen.actual))
    if but_for_bias:
        expected, actual = expected - expected.mean(), actual - actual.mean()
    energy = float(expected @ expected)
    rest = actual - expected * (float(expected @ actual) / energy if 0 < energy < math.inf else 0.0)
    return rms(rest) / (rms(seen.actual) or 1.0)


def _estimate_gain(seen: Observation, name: str, *, but_for_bias: bool) -> GainEstimate:
    """Fits the result as a mix of the reference and of how that changes with the input's gain.

    The rounding of weights moves a whole channel at once, so the uncertainty comes from leaving out each in turn.
    """
    try:
        probed = _changed(seen, {name: InputChange(1 + _PROBE)}).expected
    except RunError:
        return GainEstimate()
    before, after = sample(seen.expected).astype(np.float64), sample(probed).astype(np.float64)
    if but_for_bias:
        before, after = before - before.mean(), after - after.mean()
    if not 0 < before @ before < math.inf:
        return GainEstimate(passes_on=0.0)
    growth = float(before @ after / (before @ before))
    passes_on, reshaped = abs(growth - 1) / _PROBE, rms(after - growth * before) / seen.fitted_step
    if reshaped < 0.4:  # of a step: a device that truncates does as much
        return GainEstimate(is_linear=reshaped < 0.05 and passes_on > 0.5, passes_on=passes_on)
    with np.errstate(all="ignore"):
        arrays = (seen.expected, (probed - seen.expected) / _PROBE, seen.actual)
        plain, slope, actual = _by_channel(seen, arrays, but_for_bias=but_for_bias)
        pairs = ((plain, plain), (plain, slope), (slope, slope), (plain, actual), (slope, actual))
        sums = np.array([np.einsum("ij,ij->i", *pair, dtype=np.float64) for pair in pairs])
        total = sums.sum(axis=1, keepdims=True)
        excess, others = float(_excess(total)[0]), _excess(total - sums)
        uncertainty = float(others.std() * math.sqrt(others.size - 1))
    if others.size < _FEWEST_CHANNELS or not math.isfinite(excess + uncertainty):
        return GainEstimate(passes_on=passes_on)
    return GainEstimate(excess, uncertainty, passes_on=passes_on)


def _channel_axis(seen: Observation) -> int:
    return 1 if seen.actual.ndim > 3 or (seen.actual.ndim == 3 and seen.run.lead.type == "Conv") else -1


def _unclipped(actual: Array) -> Array:
    return np.asarray((actual < actual.max()) & ((actual > actual.min()) | (actual == 0)))


def _fitted_positions(seen: Observation) -> Array:
    """The positions in a sample that the device has not clipped, if they are enough."""
    kept = _unclipped(sample(seen.actual))
    return kept if kept.sum() >= FEWEST_FITTED else np.ones_like(kept)


def _by_channel(seen: Observation, arrays: tuple[Array, ...], *, but_for_bias: bool) -> Iterator[Array]:
    """A row for each channel, with zeros where the device has clipped."""
    kept = _unclipped(seen.actual)
    for array in arrays:
        centre = array[kept].mean() if but_for_bias and kept.any() else 0
        rows = np.moveaxis(np.atleast_1d((array - centre) * kept), _channel_axis(seen), 0)
        yield rows.reshape(len(rows), -1)


def _excess(sums: Array) -> Array:
    """Solves the normal equations of `actual = a * (plain + excess * slope)`, for each column."""
    plain_plain, plain_slope, slope_slope, plain_actual, slope_actual = sums
    return np.asarray(
        (plain_plain * slope_actual - plain_slope * plain_actual)
        / (slope_slope * plain_actual - plain_slope * slope_actual)
    )
