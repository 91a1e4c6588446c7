"""Is an output usable? This asks only how far it is from the reference. Noise is no excuse here."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median_low
from typing import Literal

import numpy as np
from msgspec import Struct

from npufit.graph import Array, Graph, Node, Tensor
from npufit.numerics.measures import is_flat, is_ordinary, is_real, peak, relative_error, rms
from npufit.numerics.parts import Part, kind_of, parts_of
from npufit.numerics.precision import found_step, in_real_numbers, stated_params
from npufit.numerics.runs import Arguments, execute, jumps, run_to
from npufit.numerics.tolerances import CLOSE_ERROR, NEAR_TIE, NEGLIGIBLE_PROBABILITY, NEGLIGIBLE_STEPS, RUINED_ERROR

UsabilityGrade = Literal["close", "noisy", "uncompared", "ruined"]

ALL_NAN = "the reference is NaN everywhere"
OTHER_SIZE = "its size depends on the data, and differs from the reference's"
_TIE_TRIALS = 8


class Usability(Struct, frozen=True):
    grade: UsabilityGrade
    error: float = 0.0  # of its worst part on its worst sample
    remark: str = ""  # completes "The output ...", unless it is close
    sample: int = 0  # the worst, counted from 0

    @property
    def is_usable(self) -> bool | None:
        return None if self.grade == "uncompared" else self.grade != "ruined"


def grade_of(error: float) -> UsabilityGrade:
    return "close" if error <= CLOSE_ERROR else "noisy" if error < RUINED_ERROR else "ruined"


@dataclass(frozen=True)
class _Gap:
    """Between the reference and the result, in one part of one sample. Both sizes are root mean squares."""

    sample: int
    part: str
    signal: float
    noise: float  # 0 where it changes nothing for the user
    flat_value: float | None = None  # the result's, when it has only one and should have more
    plain_error: float = math.inf

    def error(self, typical: float = 0.0) -> float:
        """The noise over the signal or its `typical` size. A reference of zeros has no scale to be ruined on."""
        scale = max(self.signal, typical)
        return self.noise / scale if scale and self.noise else math.inf if math.isinf(self.noise) else 0.0


class OutputTally:
    """Grades one output of `graph` over any number of samples, and keeps none of their arrays."""

    def __init__(self, graph: Graph, name: str) -> None:
        self._graph, self._name, self._quant = graph, name, stated_params(graph, name)
        self._gaps: list[_Gap] = []
        self._skipped: dict[int, str] = {}
        self._samples = 0

    def skip(self, reason: str) -> None:
        """Count a sample on which the output could not be compared."""
        self._skipped[self._samples] = reason
        self._samples += 1

    def add(self, feeds: Mapping[str, Array], expected: Array, actual: Array | None) -> bool:
        """Counts a sample, and says whether it could be compared. None for `actual` stands for another shape."""
        expected = in_real_numbers(expected, self._quant)
        actual = None if actual is None or actual.shape != expected.shape else in_real_numbers(actual, self._quant)
        if actual is None and self._graph.type(self._name).shape is None:
            self.skip(OTHER_SIZE)
            return False
        if is_real(expected) and expected.size and np.isnan(expected).all():
            self.skip(ALL_NAN)
            return False
        if actual is None:
            self._gaps.append(_Gap(self._samples, "", 1.0, math.inf))
        elif not np.array_equal(expected, actual):
            parts = parts_of(self._graph, self._name, expected)
            gaps = [self._gap(part, expected, expected, actual) for part in parts]
            if any(gap.error() > CLOSE_ERROR for gap in gaps):
                nearest = _nearest_by_ties(self._graph, self._name, feeds, expected, actual)
                gaps = [self._gap(part, expected, nearest, actual) for part in parts]
            self._gaps += gaps
        self._samples += 1
        return True

    def errors(self) -> list[float]:
        """For each sample, the plain error of its worst part, with nothing excused."""
        errors = [0.0] * self._samples
        for gap in self._gaps:
            errors[gap.sample] = max(errors[gap.sample], gap.plain_error)
        return errors

    def on_worst_sample(self) -> Usability:
        """The grade for a device, which must be right on every sample."""
        errors = []
        for gaps in self._by_part().values():
            # A sample on which a part is unusually small, as in silence, is held to the part's usual size.
            typical = median_low(gap.signal for gap in gaps)
            errors += [(gap.error(typical), gap) for gap in gaps]
        error, gap = max(errors, key=lambda pair: pair[0], default=(0.0, None))
        alike = {one.sample for other, one in errors if grade_of(other) == grade_of(error)}
        where = "" if gap is None or self._samples == 1 else f" on sample {gap.sample + 1} of {self._samples}"
        more = f", and {grade_of(error)} on {len(alike) - 1} more" if len(alike) > 1 else ""
        return self._graded(error, gap, where + more, is_uncompared=bool(self._skipped))

    def on_average(self) -> Usability:
        """The grade for a quantised model, which is expected to lose a borderline sample now and then."""
        compared = self._samples - len(self._skipped)
        means = []
        for part, gaps in self._by_part().items():
            signal, noise = (math.hypot(*sizes) for sizes in zip(*((gap.signal, gap.noise) for gap in gaps)))
            flat_values = {gap.flat_value for gap in gaps}
            flat_value = flat_values.pop() if len(flat_values) == 1 and len(gaps) == compared else None
            # A part that is missing from some samples was exact there, or no part of its own.
            means.append(_Gap(0, part, signal * math.sqrt(compared / len(gaps)), noise, flat_value))
        worst = max(means, key=_Gap.error, default=None)
        return self._graded(worst.error() if worst else 0.0, worst, "", is_uncompared=len(self._skipped) > compared)

    def _graded(self, error: float, gap: _Gap | None, where: str, *, is_uncompared: bool) -> Usability:
        grade = grade_of(error)
        if is_uncompared and grade != "ruined":
            sample, reason = next(iter(self._skipped.items()))
            some = f" on {len(self._skipped)} of {self._samples} samples" if self._samples > 1 else ""
            return Usability("uncompared", error, f"was not compared{some}, since {reason}", sample)
        if gap is None or grade == "close":
            return Usability("close", error, sample=gap.sample if gap else 0)
        state = f"is {error:.0%} off" if math.isfinite(error) else "is not finite, or has another shape"
        if gap.flat_value is not None:
            state = f"is {gap.flat_value:g} everywhere" if gap.flat_value else "is all zeros"
        return Usability(grade, error, f"{state}{f' in {gap.part}' if gap.part else ''}{where}", gap.sample)

    def _by_part(self) -> dict[str, list[_Gap]]:
        by_part = defaultdict(list)
        for gap in self._gaps:
            by_part[gap.part].append(gap)
        return by_part

    def _gap(self, part: Part, expected: Array, nearest: Array, actual: Array) -> _Gap:
        wanted, got = part.of(expected).reshape(-1), part.of(actual).reshape(-1)
        flat_value = float(got[0]) if is_flat(got) and not is_flat(wanted) else None
        allowed, error = part.of(nearest).reshape(-1), relative_error(wanted, got)
        if not is_real(wanted):  # an index or a mask is right or wrong, and its commonest value is only the background
            foreground = float(1 - np.unique(wanted, return_counts=True)[1].max() / wanted.size)
            return _Gap(self._samples, part.name, foreground or 1, float(np.mean(allowed != got)), flat_value, error)
        allowed = allowed if flat_value is None else wanted  # no tie flattens a tensor
        compared = is_ordinary(wanted)
        if not compared.all():
            wanted, allowed, got = wanted[compared], allowed[compared], got[compared]
        with np.errstate(all="ignore"):
            difference = got - allowed
        noise = rms(difference) if np.isfinite(difference).all() else math.inf
        negligible = NEGLIGIBLE_STEPS * self._quant.step if self._quant else 0.0
        # Scores that share a coarse step with boxes are lost, even on a picture with nothing in it.
        is_probability = part.kind == "probability" and (got.max(initial=0) > 0 or not got.any())  # and not negated
        if is_probability and (flat_value is None or not _is_too_coarse_for_scores(actual)):
            negligible = max(negligible, NEGLIGIBLE_PROBABILITY)
        is_negligible = math.isfinite(noise) and peak(difference) <= negligible
        return _Gap(self._samples, part.name, rms(wanted), 0.0 if is_negligible else noise, flat_value, error)


def _is_too_coarse_for_scores(values: Array) -> bool:
    """Whether they lie on a coarse 8-bit grid. Large float16 values lie on a grid too, but span over 256 steps."""
    step = found_step(values)[0]
    return step >= NEGLIGIBLE_PROBABILITY and float(np.ptp(values)) < 256.5 * step


def _nearest_by_ties(graph: Graph, name: str, feeds: Mapping[str, Array], expected: Array, actual: Array) -> Array:
    """`expected`, with each value moved towards `actual` as far as breaking near ties in other ways moves it.

    Where TopK, ArgMax or a threshold chooses between nearly equal values, either choice is usable.
    """
    if name not in graph.producers or not feeds.keys() >= graph.inputs.keys():
        return expected
    run = run_to(graph, name, feeds)
    choices = {op.node for op in run.ops if jumps(op) and not op.node.captures}

    def step(trial: int, node: Node, arguments: Arguments) -> list[Array]:
        if node in choices:
            arguments = [_nudged(Tensor(graph, one), value, trial) for one, value in zip(node.inputs, arguments)]
        return execute(graph, node, arguments)

    low = high = expected
    for trial in range(_TIE_TRIALS if choices else 0):
        if (other := run.try_replay(expected.shape, partial(step, trial))) is not None:
            low, high = np.fmin(low, other), np.fmax(high, other)
    return np.asarray(np.where(low < high, np.clip(actual, low, high), expected), expected.dtype)


def _nudged(tensor: Tensor, value: Array | None, trial: int) -> Array | None:
    """`value` moved by up to a near tie. Trials come in opposite pairs, so that every tie is broken both ways."""
    if value is None or not is_real(value) or tensor.is_constant or not value.size:
        return value
    sizes = np.nan_to_num(np.abs(value), posinf=0)
    is_probability = kind_of(tensor, float(sizes.max())) == "probability"
    reach = NEGLIGIBLE_PROBABILITY if is_probability else NEAR_TIE * np.maximum(sizes, np.median(sizes))
    nudges = np.random.default_rng([trial // 2, *tensor.name.encode()]).uniform(-1, 1, value.shape)
    return np.asarray(value + (-1) ** trial * nudges * reach, value.dtype)
