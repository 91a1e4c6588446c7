"""Tells a wrong gain or bias in raw codes from the error of their estimated scale and zero point.

Either shows only at a later layer that is not linear or that adds something else, as an input that seems too small or
too large. The linear layers before that one are then all suspects. Two things tell them apart: what each made of its
own input, and at which one the values start to overfill or underfill the range that the device calibrated.
"""

import copy
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from npufit.graph.op_types import MOVES, WEIGHTED
from npufit.graph.runtime import RunError
from npufit.numerics.diagnosis import Diagnosis
from npufit.numerics.layers.rescaling import Change, Hint, best_changes, changed, channel_axis, hint, misfit
from npufit.numerics.measures import peak
from npufit.numerics.noise import Precision
from npufit.numerics.noise.assessment import assess
from npufit.numerics.noise.observation import Observation
from npufit.numerics.runs import TABLES, Run
from npufit.numerics.scales import FEWEST_FITTED, Scales

_LEAST_GAIN = 0.14  # estimated scales can be off by less in a healthy device
_LEAST_DRIFT = 0.015  # that is worth mending
_GAINS = (1, 0.9, 1.1, 0.8, 1.2, 1.3, 2 / 3, 1.5, 0.5, 2, 0.25, 4)
_ZERO_POINT_ERROR = 0.015  # of the largest value
_SIGNIFICANT = 5.0  # standard errors
_MOST_SUSPECTS, _MOST_INPUTS = 24, 16
_FILL_SPREAD, _MOVED_FILL_SPREAD = 0.12, 0.04  # from a healthy layer's input to its output, as a logarithm


@dataclass(frozen=True)
class _Layer:
    node: str
    fill: float | None  # the logarithm of the share of its codes' range that it needs
    keeps_range: bool
    is_table: bool
    hints: dict[str, Hint]  # by input
    drift: float  # the standard error of its estimated scale

    @property
    def leeway(self) -> float:
        """How far its scale can be off with no fault."""
        return min(0.75, max(_LEAST_GAIN, 4 * self.drift))


@dataclass(frozen=True)
class Mending:
    """A layer that is right once its inputs are read with another scale or zero point."""

    mended: Observation
    fault: Change | None = None  # of one input; None when the estimates were merely off
    suspects: dict[str, float] = field(default_factory=dict)  # tensor to the evidence that the fault arose there
    corrects_inputs: bool = False  # whether their other readers should go by the mended ones too

    @property
    def evidence(self) -> float:
        return max(self.suspects.values(), default=0.0)


class GainWatch:
    """Sees each layer whose scale is an estimate, in graph order."""

    def __init__(self, scales: Scales) -> None:
        self._scales = scales
        self._layers: dict[str, _Layer] = {}  # by the tensor that each gives
        self._spoiled: set[str] = set()  # tensors whose scale is known to be off

    def note(self, seen: Observation) -> None:
        run = seen.run
        names = sorted(run.fitted)[:_MOST_INPUTS] if seen.expected.dtype == np.float32 else []
        hints = {name: hint(seen, name, but_for_bias=self._scales.has_zero_points) for name in names}
        self._layers[run.tensor] = _Layer(
            node=run.lead.name,
            fill=self._fill(seen),
            keeps_range=_keeps_range(seen),
            is_table=any(op.type in TABLES for op in run.ops),
            hints=hints,
            drift=self._drift(seen, hints),
        )

    def distrust(self, tensor: str) -> None:
        """Its layer could not be judged, so its scale may be anything."""
        self._layers[tensor] = replace(self._layers[tensor], drift=1.0)

    def depends_on_scale(self, run: Run, name: str) -> bool:
        """Whether the shape of the result changes with the estimates for this input."""
        return self._scales.has_zero_points or not self._layers[run.tensor].hints.get(name, Hint()).is_linear

    def follows_a_fault(self, run: Run) -> bool:
        return bool(self._spoiled) and any(not self._spoiled.isdisjoint(self._suspects(name, 1)) for name in run.fitted)

    def mend(self, seen: Observation, precision: Precision, *, is_wrong: bool) -> Mending | None:
        """For a wrong layer, and for one within its noise that shows beyond doubt that an input's scale is off."""
        layer = self._layers.get(seen.run.tensor)
        if layer is None:
            return None
        names = [name for name in layer.hints if self.depends_on_scale(seen.run, name)]
        hints = [layer.hints[name] for name in names]
        shown = max((abs(one.excess) for one in hints if abs(one.excess) > _SIGNIFICANT * one.uncertainty), default=0)
        if not names or not (is_wrong or shown > _LEAST_DRIFT):
            return None
        # A table's own error looks like a gain.
        may_be_fault = is_wrong or (shown > _LEAST_GAIN and not layer.is_table)
        with suppress(RunError):
            leeways = {name: self._layers[name].leeway for name in names}
            drifted = self._refitted(seen, self._best(seen, dict.fromkeys(names, Change()), leeways))
            if may_be_fault and (fault := self._likeliest_fault(names, seen, drifted, precision)):
                return fault
            is_closer = is_wrong or self._misfit(drifted) < 0.8 * self._misfit(seen)
            if is_closer and not assess(drifted, precision).is_wrong:
                return Mending(drifted, corrects_inputs=is_wrong or not layer.is_table)
        return None

    def blame(self, found: Mending, fault: Change) -> Diagnosis:
        read, likeliest = next(iter(found.suspects)), max(found.suspects, key=found.suspects.__getitem__)
        self._spoiled |= {read, likeliest}
        reader = found.mended.run.lead.name
        code, words = "gain", f"The gain is wrong: {reader} reads {fault.gain:.2f} times what it should."
        if abs(fault.gain - 1) < 2 * abs(fault.bias):
            code, words = "bias", f"There is a bias: what {reader} reads is off by {fault.bias:+.0%} of its peak."
        words += " Raw codes state no scale, so the fault may also lie in another linear layer before that one."
        return Diagnosis(
            code, words, self._layers[likeliest].node, tuple(self._layers[at].node for at in found.suspects)
        )

    def _likeliest_fault(
        self, names: list[str], seen: Observation, drifted: Observation, precision: Precision
    ) -> Mending | None:
        faults = [fault for name in names if (fault := self._fault_in(name, seen, drifted, precision))]
        closest = min((self._misfit(fault.mended) for fault in faults), default=0.0)
        # In a sum, a gain of one input looks like the opposite gain of the other.
        rivals = [fault for fault in faults if self._misfit(fault.mended) <= 1.3 * closest]
        return max(rivals, key=lambda fault: fault.evidence, default=None)

    def _fault_in(self, name: str, seen: Observation, drifted: Observation, precision: Precision) -> Mending | None:
        start = min(_GAINS, key=lambda gain: round(self._misfit(changed(seen, {name: Change(gain)})), 4))
        fault = self._best(seen, {name: Change(start)}, {name: 0.4 * start})[name]
        leeway = self._layers[name].leeway
        if abs(math.log(fault.gain)) < leeway and abs(fault.bias) < leeway / 2:
            return None
        # The device clips what the fault has made too large.
        mended = replace(self._refitted(seen, {name: fault}), is_downstream=True)
        left = self._misfit(mended)
        if left > min(0.7 * self._misfit(seen), 1.3 * self._misfit(drifted)) or assess(mended, precision).is_wrong:
            return None
        found = Mending(mended, fault, self._suspects(name, fault.gain))
        # With one channel or one added number, a bias of this layer's own would look the same.
        is_only_bias = misfit(mended, but_for_bias=True) > 0.7 * misfit(seen, but_for_bias=True)
        return None if is_only_bias and found.evidence < 0 else found

    def _best(self, seen: Observation, start: dict[str, Change], limits: dict[str, float]) -> dict[str, Change]:
        return best_changes(seen, start, limits, with_biases=self._scales.has_zero_points)

    def _misfit(self, seen: Observation) -> float:
        return misfit(seen, but_for_bias=self._scales.has_zero_points)

    def _refitted(self, seen: Observation, changes: dict[str, Change]) -> Observation:
        guess, codes = changed(seen, changes), np.rint(seen.actual / seen.fitted_step).astype(np.int32)
        decoded = copy.deepcopy(self._scales).decode(codes, guess.expected, peak(guess.expected))
        return replace(guess, actual=decoded.values, fitted_step=decoded.step)

    def _drift(self, seen: Observation, hints: dict[str, Hint]) -> float:
        if seen.actual.size < FEWEST_FITTED:
            errors = [max(0.02, self._misfit(seen))]
        else:
            errors = [self._misfit(seen) / math.sqrt(min(seen.actual.shape[channel_axis(seen)], 64))]
        for name, one in hints.items():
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
        codes = 2**8 if peak(seen.actual) < 300 * seen.fitted_step else 2**16
        return math.log(needed / seen.fitted_step / codes)

    def _suspects(self, name: str, gain: float) -> dict[str, float]:
        """The tensors from which a gain can have come to `name` unseen, each with the evidence for it."""
        suspects: dict[str, float] = {}
        pending = [(name, 0.0)]
        for tensor, evidence in pending:
            if tensor in suspects or len(suspects) >= _MOST_SUSPECTS:
                continue
            layer = self._layers[tensor]
            suspects[tensor] = evidence + self._fill_support(layer, gain)
            for source, one in layer.hints.items():
                support = _support(one.excess, gain - 1, math.hypot(one.uncertainty, 0.04))
                if support > -2:
                    # A layer that is not linear weakens a gain that it lets pass.
                    pending.append((source, evidence + support - (0.0 if one.is_linear else 0.5)))
        return suspects

    def _fill_support(self, layer: _Layer, gain: float) -> float:
        if layer.fill is None:
            return -1.0
        # A table's range hardly follows that of its input.
        sources = [] if layer.is_table else [self._layers[name] for name in layer.hints]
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
