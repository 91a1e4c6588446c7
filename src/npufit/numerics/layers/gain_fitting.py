"""How a layer's result would look if the estimated scales and zero points of its inputs were off."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from npufit.graph import Array
from npufit.graph.runtime import RunError
from npufit.numerics.measures import peak, rms, sample
from npufit.numerics.noise.observation import Observation
from npufit.numerics.scales import FEWEST_FITTED

_PROBE = 0.1  # the change of gain that an input is tried with
_NUDGE = 0.02  # the same for a derivative
_FEWEST_CHANNELS = 4


class InputChange(NamedTuple):
    """Of one input."""

    gain: float = 1.0
    bias: float = 0.0  # as a share of its largest value


@dataclass(frozen=True)
class GainEstimate:
    """What a layer's result says of the scale of one of its inputs."""

    excess: float = 0.0  # the input's gain, less 1
    uncertainty: float = math.inf  # its standard error
    is_linear: bool = False  # so that a gain passes through unseen
    passes_on: float = 1.0  # the share of a gain that reaches the scale of the result


def changed(seen: Observation, changes: Mapping[str, InputChange]) -> Observation:
    """Raises RunError when the layer cannot be run on such inputs."""
    inputs = dict(seen.run.inputs)
    for name, (gain, bias) in changes.items():
        inputs[name] = np.asarray(inputs[name] * gain + (bias and bias * peak(inputs[name])), inputs[name].dtype)
    run = replace(seen.run, inputs=inputs)
    expected = run.replay()
    if expected.shape != seen.expected.shape or not np.isfinite(expected).all():
        raise RunError("the result has another shape, or none")
    return replace(seen, run=run, expected=expected)


def residual(seen: Observation, *, but_for_bias: bool) -> float:
    """The share of the result that no scale of the reference accounts for."""
    kept = _fitted_positions(seen)
    expected, actual = (sample(array)[kept].astype(np.float64) for array in (seen.expected, seen.actual))
    if but_for_bias:
        expected, actual = expected - expected.mean(), actual - actual.mean()
    energy = float(expected @ expected)
    rest = actual - expected * (float(expected @ actual) / energy if 0 < energy < math.inf else 0.0)
    return rms(rest) / (rms(seen.actual) or 1.0)


def best_changes(
    seen: Observation, start: Mapping[str, InputChange], limits: Mapping[str, float], *, with_biases: bool
) -> dict[str, InputChange]:
    """Gauss-Newton from `start`. No gain or bias of an input moves further than its limit, and none without need."""
    names, kept = list(start), _fitted_positions(seen)
    origin = np.array([start[name] for name in names])  # a row for each input: gain, bias
    reach = np.array([[limits[name], limits[name] / 2] for name in names])
    unknowns = [(row, column) for row in range(len(names)) for column in range(1 + with_biases)]

    def result(point: Array) -> Array:
        changes = {name: InputChange(*map(float, row)) for name, row in zip(names, point)}
        return np.asarray(sample(changed(seen, changes).expected)[kept], np.float64)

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


def estimate_gain(seen: Observation, name: str, *, but_for_bias: bool) -> GainEstimate:
    """Fits the result as a mix of the reference and of how that changes with the input's gain.

    The rounding of weights moves a whole channel at once, so the uncertainty comes from leaving out each in turn.
    """
    try:
        probed = changed(seen, {name: InputChange(1 + _PROBE)}).expected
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


def channel_axis(seen: Observation) -> int:
    return 1 if seen.actual.ndim > 3 or (seen.actual.ndim == 3 and seen.run.lead.type == "Conv") else -1


def _unclipped(actual: Array) -> Array:
    return np.asarray((actual < actual.max()) & ((actual > actual.min()) | (actual == 0)))


def _fitted_positions(seen: Observation) -> Array:
    """Of a sample: those that the device has not clipped, if they are enough."""
    kept = _unclipped(sample(seen.actual))
    return kept if kept.sum() >= FEWEST_FITTED else np.ones_like(kept)


def _by_channel(seen: Observation, arrays: tuple[Array, ...], *, but_for_bias: bool) -> Iterator[Array]:
    """A row for each channel, with zeros where the device has clipped."""
    kept = _unclipped(seen.actual)
    for array in arrays:
        centre = array[kept].mean() if but_for_bias and kept.any() else 0
        rows = np.moveaxis(np.atleast_1d((array - centre) * kept), channel_axis(seen), 0)
        yield rows.reshape(len(rows), -1)


def _excess(sums: Array) -> Array:
    """Solves the normal equations of `actual = a * (plain + excess * slope)`, for each column."""
    plain_plain, plain_slope, slope_slope, plain_actual, slope_actual = sums
    return np.asarray(
        (plain_plain * slope_actual - plain_slope * plain_actual)
        / (slope_slope * plain_actual - plain_slope * slope_actual)
    )
