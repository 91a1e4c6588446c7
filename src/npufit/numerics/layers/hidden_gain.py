"""Finds a wrong gain in raw codes, where it passes for another scale.

It shows only at a later layer that is not linear or that adds something else, as an input that seems too small or too
large. The linear layers before that one are then all suspects. Two things tell them apart: what each made of its own
input, and at which one the values start to overfill or underfill the range that the device calibrated.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from npufit.graph import Array
from npufit.graph.runtime import RunError
from npufit.graph.work import MOVES
from npufit.numerics.diagnosis import Diagnosis
from npufit.numerics.measures import likeness, peak, rms, sample
from npufit.numerics.noise import Precision
from npufit.numerics.noise.assessment import assess
from npufit.numerics.noise.observation import Observation
from npufit.numerics.runs import TABLES, Run
from npufit.numerics.scales import FEWEST_FITTED, Scales

_LEAST_GAIN = 0.11  # estimated scales can be off by less in a healthy device
_GAINS = (0.25, 0.5, 2 / 3, 0.8, 0.9, 1.1, 1.2, 1.3, 1.5, 2, 4)
_PROBE = 0.1  # the change of gain that an input is tried with
_SIGNIFICANT = 5.0  # standard errors
_FEWEST_CHANNELS = 4
_MOST_SUSPECTS = 24
_FILL_SPREAD, _MOVED_FILL_SPREAD = 0.12, 0.04  # from a healthy layer's input to its output, as a logarithm


@dataclass(frozen=True)
class _Hint:
    """What a layer's result says of the scale of one of its inputs."""

    excess: float = 0.0  # the input's gain, less 1
    uncertainty: float = math.inf
    is_linear: bool = False  # so that a gain passes through unseen
    passes_on: float = 1.0  # the share of a gain that reaches the scale of the result

    def support(self, gain: float) -> float:
        """How much likelier `gain` is than none, as a logarithm."""
        return _support(self.excess, gain - 1, math.hypot(self.uncertainty, 0.04))


@dataclass(frozen=True)
class _Layer:
    node: str
    fill: float | None  # the logarithm of the share of its codes' range that it needs
    is_move: bool
    is_table: bool
    hints: dict[str, _Hint]
    drift: float  # the standard error of its estimated scale


@dataclass(frozen=True)
class HiddenGain:
    gain: float
    mended: Observation  # the layer that showed it, with the gain allowed for
    suspects: dict[str, float]  # tensor to the evidence that the gain arose there
    is_drift: bool  # no more than the error of the estimates

    @property
    def evidence(self) -> float:
        return max(self.suspects.values())


class GainWatch:
    """Sees each layer whose scale is an estimate, in graph order."""

    def __init__(self, scales: Scales) -> None:
        self._scales = scales
        self._layers: dict[str, _Layer] = {}  # by the tensor that each gives
        self._spoiled: set[str] = set()  # tensors whose scale is known to be off

    def note(self, seen: Observation) -> None:
        run = seen.run
        hints = {name: _hint(seen, name) for name in sorted(run.fitted)}
        is_table = any(op.type in TABLES for op in run.ops)
        is_move = all(op.type in MOVES or op.type == "MaxPool" for op in run.ops) and len(run.inputs) == 1
        # A layer that is not linear would have shown an input that is much further off.
        inherited = [
            hint.passes_on * min(self._layers[name].drift, abs(hint.excess) + hint.uncertainty)
            for name, hint in hints.items()
        ]
        drift = min(1.0, math.hypot(_own_drift(seen), *inherited))
        self._layers[run.tensor] = _Layer(run.lead.name, _fill(seen), is_move, is_table, hints, drift)

    def distrust(self, tensor: str) -> None:
        """Its layer could not be judged, so its scale may be anything."""
        if tensor in self._layers:
            self._layers[tensor] = replace(self._layers[tensor], drift=1.0)

    def is_linear_in(self, run: Run, name: str) -> bool:
        return run.tensor in self._layers and self._layers[run.tensor].hints.get(name, _Hint()).is_linear

    def follows_a_gain(self, run: Run) -> bool:
        return bool(self._spoiled) and any(not self._spoiled.isdisjoint(self._suspects(name, 1)) for name in run.fitted)

    def find(self, seen: Observation, precision: Precision, *, is_wrong: bool) -> HiddenGain | None:
        """A gain of one input that makes a wrong layer right, or that a layer within its noise shows beyond doubt."""
        layer = self._layers.get(seen.run.tensor)
        if layer is None or seen.expected.dtype != np.float32:
            return None
        names = [name for name, hint in layer.hints.items() if not hint.is_linear]
        if not is_wrong:
            # A table's own error looks like a gain.
            names = [name for name in names if not layer.is_table and _is_telling(layer.hints[name])]
        found = [one for name in names if (one := self._try(seen, name, precision))]
        closest = min((_misfit(one.mended) for one in found), default=0.0)
        # In a sum, a gain of one input looks like the opposite gain of the other.
        rivals = [one for one in found if _misfit(one.mended) <= 1.3 * closest]
        return max(rivals, key=lambda one: (one.is_drift, one.evidence), default=None)

    def blame(self, found: HiddenGain) -> Diagnosis:
        likeliest = max(found.suspects, key=found.suspects.__getitem__)
        self._spoiled.add(likeliest)
        self._spoiled.add(next(iter(found.suspects)))
        words = (
            f"The gain is wrong: {found.mended.run.lead.name} reads {found.gain:.2f} times what it should. "
            "Raw codes state no scale, so the fault may also lie in another linear layer before that one."
        )
        others = tuple(self._layers[name].node for name in found.suspects)
        return Diagnosis("gain", words, self._layers[likeliest].node, others)

    def _try(self, seen: Observation, name: str, precision: Precision) -> HiddenGain | None:
        try:
            gain = min(_GAINS, key=lambda gain: _misfit(_scaled(seen, name, gain)))
            gain = min(gain * np.linspace(0.86, 1.14, 15), key=lambda gain: _misfit(_scaled(seen, name, gain)))
            guess = _scaled(seen, name, gain)
        except RunError:
            return None
        codes = np.rint(seen.actual / seen.fitted_step).astype(np.int32)
        refitted = copy.deepcopy(self._scales).decode(codes, guess.expected, peak(guess.expected))
        guess = replace(guess, actual=refitted.values, fitted_step=refitted.step, is_downstream=True)
        suspects = self._suspects(name, gain)
        if not suspects or _misfit(guess) > 0.7 * _misfit(seen) or assess(guess, precision).is_wrong:
            return None
        is_drift = abs(math.log(gain)) < max(_LEAST_GAIN, 4 * self._layers[name].drift)
        found = HiddenGain(float(gain), guess, suspects, is_drift)
        # With one channel or one added number, a bias of this layer's own would look the same.
        is_only_bias = _misfit(guess, but_for_bias=True) > 0.7 * _misfit(seen, but_for_bias=True)
        return None if is_only_bias and found.evidence < 0 and not is_drift else found

    def _suspects(self, name: str, gain: float) -> dict[str, float]:
        """The tensors from which a gain can have come to `name` unseen, each with the evidence for it."""
        suspects: dict[str, float] = {}
        pending = [(name, 0.0)]
        for tensor, evidence in pending:
            layer = self._layers.get(tensor)
            if layer is None or tensor in suspects or len(suspects) >= _MOST_SUSPECTS:
                continue
            suspects[tensor] = evidence + self._fill_support(layer, gain)
            for source, hint in layer.hints.items():
                if (support := hint.support(gain)) > -2:
                    # A layer that is not linear weakens a gain that it lets pass.
                    pending.append((source, evidence + support - (0.0 if hint.is_linear else 0.5)))
        return suspects

    def _fill_support(self, layer: _Layer, gain: float) -> float:
        if layer.fill is None:
            return -1.0
        # A table's range hardly follows that of its input.
        sources = [] if layer.is_table else [self._layers[name] for name in layer.hints if name in self._layers]
        before = [source.fill for source in sources if source.fill is not None]
        change = layer.fill - (float(np.mean(before)) if before else 0.0)
        return _support(change, math.log(gain), _MOVED_FILL_SPREAD if layer.is_move and before else _FILL_SPREAD)


def _support(measured: float, predicted: float, spread: float) -> float:
    """The logarithm of how much likelier `measured` is around `predicted` than around 0, within limits."""
    return float(np.clip((measured**2 - (measured - predicted) ** 2) / (2 * spread**2), -4, 4))


def _is_telling(hint: _Hint) -> bool:
    return abs(hint.excess) > max(_LEAST_GAIN, _SIGNIFICANT * hint.uncertainty)


def _own_drift(seen: Observation) -> float:
    if seen.actual.size < FEWEST_FITTED:
        return max(0.02, _misfit(seen))
    return _misfit(seen) / math.sqrt(min(seen.actual.shape[_channel_axis(seen)], 64))


def _fill(seen: Observation) -> float | None:
    needed = peak(seen.expected) / seen.fitted_step
    if seen.expected.size < FEWEST_FITTED or not needed:
        return None
    codes = 2**8 if peak(seen.actual) < 300 * seen.fitted_step else 2**16
    return math.log(needed / (codes if seen.expected.min() >= 0 else codes / 2))


def _scaled(seen: Observation, name: str, gain: float) -> Observation:
    run = replace(seen.run, inputs={**seen.run.inputs, name: seen.run.inputs[name] * np.float32(gain)})
    return replace(seen, run=run, expected=run.replay())


def _unclipped(actual: Array) -> Array:
    return np.asarray((actual < actual.max()) & ((actual > actual.min()) | (actual == 0)))


def _misfit(seen: Observation, *, but_for_bias: bool = False) -> float:
    """The share of the result that no scale of the reference accounts for."""
    expected, actual = sample(seen.expected).astype(np.float64), sample(seen.actual).astype(np.float64)
    kept = _unclipped(actual)
    if kept.sum() >= FEWEST_FITTED:
        expected, actual = expected[kept], actual[kept]
    cosine = float(expected @ actual) / (expected.size * rms(expected) * rms(actual) or math.inf)
    if but_for_bias:
        return math.sqrt(max(0.0, 1 - likeness(expected, actual) ** 2)) * float(actual.std()) / (rms(actual) or 1)
    return math.sqrt(max(0.0, 1 - cosine**2))


def _hint(seen: Observation, name: str) -> _Hint:
    """Fits the result as a mix of the reference and of how that changes with the input's gain.

    The rounding of weights moves a whole channel at once, so the uncertainty comes from leaving out each in turn.
    """
    try:
        probed = _scaled(seen, name, 1 + _PROBE).expected
    except RunError:
        return _Hint()
    if probed.shape != seen.expected.shape or probed.dtype != np.float32:
        return _Hint()
    before, after = sample(seen.expected).astype(np.float64), sample(probed).astype(np.float64)
    if not 0 < before @ before < math.inf or not np.isfinite(after).all():
        return _Hint(passes_on=0.0)
    growth = float(before @ after / (before @ before))
    passes_on, reshaped = abs(growth - 1) / _PROBE, rms(after - growth * before) / seen.fitted_step
    if reshaped < 0.4:  # of a step: a device that truncates does as much
        return _Hint(is_linear=reshaped < 0.05 and passes_on > 0.5, passes_on=passes_on)
    with np.errstate(all="ignore"):
        plain, slope, actual = _by_channel(seen, (seen.expected, (probed - seen.expected) / _PROBE, seen.actual))
        pairs = ((plain, plain), (plain, slope), (slope, slope), (plain, actual), (slope, actual))
        sums = np.array([np.einsum("ij,ij->i", *pair, dtype=np.float64) for pair in pairs])
        total = sums.sum(axis=1, keepdims=True)
        excess, others = float(_excess(total)[0]), _excess(total - sums)
        uncertainty = float(others.std() * math.sqrt(others.size - 1))
    if others.size < _FEWEST_CHANNELS or not math.isfinite(excess + uncertainty):
        return _Hint(passes_on=passes_on)
    return _Hint(excess, uncertainty, passes_on=passes_on)


def _channel_axis(seen: Observation) -> int:
    return 1 if seen.actual.ndim > 3 or (seen.actual.ndim == 3 and seen.run.lead.type == "Conv") else -1


def _by_channel(seen: Observation, arrays: tuple[Array, ...]) -> Iterator[Array]:
    """A row for each channel, with zeros where the device has clipped."""
    kept = _unclipped(seen.actual)
    for array in arrays:
        rows = np.moveaxis(np.atleast_1d(array * kept), _channel_axis(seen), 0)
        yield rows.reshape(len(rows), -1)


def _excess(sums: Array) -> Array:
    """Solves the normal equations of `actual = a * (plain + excess * slope)`, for each column."""
    plain_plain, plain_slope, slope_slope, plain_actual, slope_actual = sums
    return np.asarray(
        (plain_plain * slope_actual - plain_slope * plain_actual)
        / (slope_slope * plain_actual - plain_slope * slope_actual)
    )
