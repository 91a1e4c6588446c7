"""The pattern in an error, read from the two tensors alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np

from npufit.graph import Array
from npufit.graph.node import FLOAT16_MAX
from npufit.numerics.diagnosis.heatmap import has_channels_last
from npufit.numerics.measures import is_real, peak, relative_error, rms
from npufit.numerics.noise.observation import Assessment

EXPLAINED = 0.3  # an explanation must leave at most this share of the error


@dataclass(frozen=True)
class Diagnosis:
    code: str  # docs/compare.md lists them
    words: str
    node: str | None = None  # when the evidence singles out one node of a fused group, or one before it
    suspects: tuple[str, ...] = ()  # nodes before the group that can be the cause


def describe(expected: Array, actual: Array, found: Assessment) -> Diagnosis:
    """The symptom, from the two tensors alone."""
    view = _View(expected, actual, found)
    with np.errstate(all="ignore"):
        for test in _TESTS:
            if symptom := test(view):
                return symptom
    share, error = float(view.wrong.mean()), relative_error(expected, actual)
    if 0 < share < 0.05:
        worst = np.unravel_index(np.abs(view.actual - view.expected).argmax(), view.expected.shape)
        return Diagnosis(
            "scattered", f"{view.wrong.sum():,} scattered values are wrong, the worst at {list(map(int, worst))}."
        )
    return Diagnosis("mismatch", f"The values are off by {error:.1%} overall, in no pattern that npufit knows.")


class _View:
    """Both tensors, where they differ, and which of their axes are rows, columns and channels."""

    def __init__(self, expected: Array, actual: Array, found: Assessment) -> None:
        self.found, self.is_real = found, is_real(expected)
        self.unclipped = np.atleast_1d(expected).astype(expected.dtype if self.is_real else np.float64)
        self.actual = np.atleast_1d(actual).astype(self.unclipped.dtype)
        self.lost_infinities = int(np.count_nonzero(np.isinf(self.unclipped) & np.isfinite(self.actual)))
        self.unclipped = np.where(np.isfinite(self.unclipped), self.unclipped, np.nan_to_num(self.actual))
        self.expected = np.clip(self.unclipped, *found.bounds)
        self.wrong = ~(np.abs(self.actual - self.expected) <= found.tolerance)
        shape = self.expected.shape
        is_last = has_channels_last(shape)
        axes = (1, 2) if is_last else range(max(len(shape) - 2, 0), len(shape))
        self.sides = {axis: noun for axis, noun in zip(reversed(axes), ("column", "row")) if shape[axis] > 1}
        self.channel_axis = 3 if is_last else 1 if len(shape) > 3 else None
        self.wrong_lines = {axis: self._wrong_lines(axis) for axis in range(len(shape)) if shape[axis] > 1}

    def explains(self, guess: Array, where: tuple[slice, ...] = ()) -> bool:
        before = rms((self.actual - self.expected)[where])
        rest = np.clip(guess, *self.found.bounds) - self.actual[where]
        is_noise = np.mean(np.abs(rest) > 0.5 * np.broadcast_to(self.found.tolerance, self.actual.shape)[where]) < 0.002
        return rms(rest) < before * (0.7 if is_noise else EXPLAINED)

    def across(self, values: Array, axis: int) -> Array:
        return np.asarray(values.mean(axis=tuple(other for other in range(values.ndim) if other != axis)))

    def noun(self, axis: int) -> str:
        return self.sides.get(axis) or ("channel" if axis == self.channel_axis else f"axis-{axis} slice")

    def _wrong_lines(self, axis: int) -> Array:
        """The indices along `axis` that hold the error. All of them when it is spread out."""
        tolerance = np.maximum(self.found.tolerance, 1e-30 if self.is_real else 0.5)
        energy = self.across(np.minimum(np.square((self.actual - self.expected) / tolerance), 100), axis)
        calm = float(energy.min())
        if energy.max() < 6 * calm or calm > 0.25:
            return np.arange(energy.size)
        return np.flatnonzero(energy > max(3 * min(np.median(energy), 4 * calm), 0.02 * energy.max()))


def _not_finite(view: _View) -> Diagnosis | None:
    broken = ~np.isfinite(view.actual)
    too_large = np.abs(view.unclipped) > FLOAT16_MAX
    if too_large.any() and view.wrong[too_large].mean() > 0.5 and view.wrong[~too_large].sum() <= broken.sum():
        words = f"fp16 overflow: the true values reach {peak(view.unclipped):.3g}, and float16 ends at 65504."
        return Diagnosis("overflow", words)
    if np.isnan(view.actual).any():
        return Diagnosis("nan", f"{broken.sum():,} of {broken.size:,} values are NaN.")
    if broken.any():
        return Diagnosis(
            "overflow", f"{broken.sum():,} of {broken.size:,} values are infinite, as in an fp16 overflow."
        )
    if view.lost_infinities and math.isinf(view.found.score):
        return Diagnosis("mismatch", f"{view.lost_infinities:,} values should be infinite, as in a mask, and are not.")
    return None


def _flat(view: _View) -> Diagnosis | None:
    if not view.actual.any():
        return Diagnosis("all-zeros", "The output is all zeros.")
    if view.actual.size > 1 and np.ptp(view.actual) == 0:
        value = float(view.actual.flat[0])
        is_at_end = value >= view.unclipped.max() - view.found.step or value <= view.unclipped.min() + view.found.step
        tail = ", saturated at the end of its range" if is_at_end else ""
        return Diagnosis("constant", f"The output is constant: every value is {value:.6g}{tail}, whatever the input.")
    return None


def _saturated(view: _View) -> Diagnosis | None:
    low, high = float(view.actual.min()), float(view.actual.max())
    held = np.clip(view.unclipped, low, high)
    at_ends = (view.actual == low) | (view.actual == high)
    lost = held != view.unclipped
    if lost.sum() < 2 or at_ends[lost].mean() < 0.8:
        return None
    if rms(view.actual - held) < 0.6 * rms(view.actual - view.unclipped):
        words = (
            f"The output is saturated: {lost.mean():.1%} of the values are clipped to {low:.4g}..{high:.4g}, "
            f"and should span {view.unclipped.min():.4g}..{view.unclipped.max():.4g}."
        )
        return Diagnosis("saturated", words)
    return None


def _shifted(view: _View) -> Diagnosis | None:
    axes, best = [axis for axis in view.sides if view.actual.shape[axis] > 2], None
    for moves in product((0, 1, -1, 2, -2), repeat=len(axes)):
        here, there = [slice(None)] * view.actual.ndim, [slice(None)] * view.actual.ndim
        for axis, move in zip(axes, moves):
            length = view.actual.shape[axis]
            here[axis], there[axis] = (
                slice(max(move, 0), length + min(move, 0)),
                slice(max(-move, 0), length - max(move, 0)),
            )
        guess = view.expected[tuple(there)]
        rest = rms(guess - view.actual[tuple(here)])
        if any(moves) and guess.size >= 4 and (best is None or rest < best[0]) and view.explains(guess, tuple(here)):
            best = rest, moves
    if best is None:
        return None
    ways = {"row": ("up", "down"), "column": ("left", "right")}
    parts = [
        f"{abs(move)} pixel{'s' if abs(move) > 1 else ''} {ways[view.sides[axis]][move > 0]}"
        for axis, move in zip(axes, best[1])
        if move
    ]
    return Diagnosis("shifted", f"The output is shifted by {' and '.join(parts)}.")


def _flat_or_copied_lines(view: _View) -> Diagnosis | None:
    """Whole rows, columns or channels that are zeroed or copied."""
    for axis, lines in _confined(view):
        if axis in view.sides and list(lines) == [0, view.actual.shape[axis] - 1]:
            continue  # that is the border
        part = view.actual.take(lines, axis)
        where = _name_lines(view.noun(axis), lines)
        if not part.any():
            return Diagnosis("region-zeroed", f"A region is zeroed: {where}.")
        if part.size > 1 and np.ptp(part) == 0:
            return Diagnosis("region-constant", f"A region is stuck at {part.flat[0]:.6g}: {where}.")
        first, last, length = int(lines[0]), int(lines[-1]), view.actual.shape[axis]
        for source in (first - 1, last + 1, first, 0, length - 1):
            if not 0 <= source < length or list(lines) == [source] or part.size == lines.size:
                continue
            if np.abs(part - view.actual.take([source], axis)).max() <= 1.01 * view.found.step + 1e-3 * peak(part):
                words = f"A region repeats one {view.noun(axis)}: {view.noun(axis)} {source} is repeated in {where}."
                return Diagnosis("region-repeated", words)
    return None


def _zeroed_box(view: _View) -> Diagnosis | None:
    if view.wrong.sum() < 4:
        return None
    box = tuple(slice(index.min(), index.max() + 1) for index in np.nonzero(view.wrong))
    if view.actual[box].any():
        return None
    spans = {axis: np.flatnonzero(view.across(view.wrong, axis)) for axis in view.wrong_lines}
    named = [
        _name_lines(view.noun(axis), lines) for axis, lines in spans.items() if lines.size < view.actual.shape[axis]
    ]
    return Diagnosis("region-zeroed", f"A region is zeroed: {', '.join(named)}.")


def _border(view: _View) -> Diagnosis | None:
    # A few stray values lie on the rim of a small picture by chance.
    if not view.sides or view.actual.ndim < 3 or 0 < view.wrong.sum() < 3 < view.wrong.size / 32:
        return None
    squares = np.square((view.actual - view.expected) / np.maximum(view.found.tolerance, 1e-30))
    for width in (1, 2, 3):
        inner = [slice(None)] * view.actual.ndim
        for axis in view.sides:
            inner[axis] = slice(width, -width)
        core = squares[tuple(inner)]
        if not core.size:
            break
        rim = (squares.sum(dtype=np.float64) - core.sum(dtype=np.float64)) / (squares.size - core.size)
        if core.mean() < min(0.1, 0.15 * rim) and view.wrong[tuple(inner)].mean() < 0.002:
            return Diagnosis("border", f"Only the border is wrong, {width} pixel{'s' if width > 1 else ''} deep.")
    return None


def _lines(view: _View) -> Diagnosis | None:
    for axis, lines in _confined(view):
        is_rest_right = np.delete(view.wrong, lines, axis).mean() < 0.02 * view.wrong.take(lines, axis).mean() + 1e-9
        if lines.size <= view.actual.shape[axis] / 2 and (is_rest_right or axis in view.sides):
            return Diagnosis("region-wrong", f"Only a region is wrong: {_name_lines(view.noun(axis), lines)}.")
    return None


def _gain_or_bias(view: _View) -> Diagnosis | None:
    if not view.is_real:
        return None
    low, high = view.actual.min(), view.actual.max()
    free = (view.actual > low) & (view.actual < high)
    free = free if free.sum() > 8 else np.ones(free.shape, bool)
    x, y = view.unclipped[free].astype(np.float64), view.actual[free].astype(np.float64)
    slope = float(np.mean((x - x.mean()) * y) / x.var()) if x.var() else 1.0
    fits = [
        (float(x @ y / (x @ x)) if x.any() else 1.0, 0.0),
        (1.0, float(np.mean(y - x))),
        (slope, float(y.mean() - slope * x.mean())),
    ]
    rests = [rms(y - gain * x - bias) * handicap for (gain, bias), handicap in zip(fits, (1, 1, 1.5))]
    gain, bias = fits[int(np.argmin(rests))]
    if abs(gain) < 0.02 or min(rests) >= 0.7 * rms(y - x):
        return None
    guess = np.clip(view.unclipped * gain + bias, low, high)
    is_only_clipped = rms(view.actual - np.clip(view.unclipped, low, high)) < 0.3 * rms(view.actual - view.unclipped)
    if is_only_clipped or not view.explains(guess):
        return None
    if not bias:
        return Diagnosis("gain", f"The gain is wrong: the output is {gain:.3g} times what it should be.")
    if abs(gain - 1) < 0.03:
        return Diagnosis("bias", f"The output has a bias: every value is off by {bias:+.3g}.")
    return Diagnosis("gain", f"Gain and bias are wrong: the output is {gain:.3g} times the truth {bias:+.3g}.")


def _rearranged(view: _View) -> Diagnosis | None:
    expected, axis = view.expected, view.channel_axis
    if expected.ndim > 2:
        as_last = np.moveaxis(expected, 1, -1).reshape(expected.shape)
        as_first = np.moveaxis(expected.reshape(np.moveaxis(expected, 1, -1).shape), -1, 1)
        if view.explains(as_last) or view.explains(as_first):
            return Diagnosis("layout", "The values are right but in another layout: NHWC against NCHW.")
    if expected.ndim > 1 and view.explains(expected.swapaxes(-1, -2).reshape(expected.shape)):
        return Diagnosis("layout", "The values are right but rows and columns are transposed.")
    if axis and view.explains(np.flip(expected, axis)):
        return Diagnosis("layout", "The values are right but the channels are in reverse order.")
    return None


def _per_channel(view: _View) -> Diagnosis | None:
    if view.channel_axis is None or view.actual[0].size < 16 * view.actual.shape[view.channel_axis]:
        return None
    others = tuple(axis for axis in range(view.actual.ndim) if axis != view.channel_axis)
    if view.explains(view.expected + (view.actual - view.expected).mean(others, keepdims=True)):
        return Diagnosis("bias", "Each channel has a bias of its own.")
    energies = np.square(view.expected).sum(others, keepdims=True)
    gains = (view.actual * view.expected).sum(others, keepdims=True) / energies
    if view.explains(view.expected * np.nan_to_num(gains)):
        return Diagnosis("gain", "Each channel has a wrong gain of its own.")
    return None


def _unrelated(view: _View) -> Diagnosis | None:
    # Channels keep their mean whatever the input, so only what varies within them counts.
    axes = tuple(view.sides) if view.actual.ndim > 2 and len(view.sides) == 2 else None
    first, second = (array - array.mean(axes, keepdims=True) for array in (view.expected, view.actual))
    likeness = float(np.mean(first * second, dtype=np.float64)) / (rms(first) * rms(second) or math.inf)
    if abs(likeness) < 0.5 and first.size >= 16 and view.wrong.mean() > 0.05:
        return Diagnosis("unrelated", "The output is unrelated to the reference, as if independent of the input.")
    return None


# The first that fits is the diagnosis.
_TESTS: tuple[Callable[[_View], Diagnosis | None], ...] = (
    _not_finite,
    _flat,
    _flat_or_copied_lines,
    _zeroed_box,
    _gain_or_bias,
    _saturated,
    _shifted,
    _border,
    _rearranged,
    _lines,
    _per_channel,
    _unrelated,
)


def _confined(view: _View) -> list[tuple[int, Array]]:
    """The axes along which only some lines are wrong, the tightest first."""
    shape = view.actual.shape
    confined = [(axis, lines) for axis, lines in view.wrong_lines.items() if 0 < lines.size < shape[axis]]
    return sorted(confined, key=lambda item: (item[0] not in view.sides, item[1].size / shape[item[0]]))


def _name_lines(noun: str, lines: Array) -> str:
    if lines.size == 1:
        return f"{noun} {lines[0]}"
    if lines.size <= 4 and lines[-1] - lines[0] >= lines.size:
        return f"{noun}s {', '.join(map(str, lines))}"
    is_dense = lines.size > 0.8 * (lines[-1] - lines[0] + 1)
    return (
        f"{noun}s {lines[0]} to {lines[-1]}" if is_dense else f"{lines.size} {noun}s between {lines[0]} and {lines[-1]}"
    )
