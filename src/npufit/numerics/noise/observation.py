"""What a run should give beside what a device gave, and how the two were found to compare."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npufit.graph import Array
from npufit.numerics.measures import is_real, peak, relative_error
from npufit.numerics.parts import Part, parts_of
from npufit.numerics.precision import ENOUGH_LEVELS, fits_half, found_step
from npufit.numerics.runs import Run
from npufit.rules.schema import Precision


@dataclass(frozen=True)
class Assessment:
    score: float  # the error as a multiple of the most that noise explains
    tolerance: Array | float = 0.0  # for each value
    step: float = 0.0  # between the values that the device can hold
    clipped: float = 0.0  # the share of values beyond the range that the device has room for
    bounds: tuple[float, float] = (-math.inf, math.inf)  # that range

    @property
    def is_wrong(self) -> bool:
        return self.score > 1


@dataclass(frozen=True)
class Observation:
    """What a run should give and what the device gave, in the same shape and as real numbers."""

    run: Run
    expected: Array
    actual: Array
    fitted_step: float = 0.0
    is_downstream: bool = False  # of a fault, which may drive values out of the device's range
    clips_elsewhere: bool = False  # so this input goes beyond what the device was calibrated on

    @cached_property
    def error(self) -> float:
        return relative_error(self.expected, self.actual)

    @cached_property
    def parts(self) -> list[Part]:
        return parts_of(self.run.graph, self.run.tensor, self.expected)

    @cached_property
    def found_grid(self) -> tuple[float, int]:
        """The step between the device's values, or 0; and how many different values show it."""
        return (self.fitted_step, 256) if self.fitted_step else found_step(self.actual)

    @cached_property
    def evident_precision(self) -> Precision:
        """The precision that the model or the values themselves prove."""
        if quant := self.run.quant:
            return "int8" if quant.dtype.itemsize == 1 else "int16"
        if any(tensor.is_quantized for op in self.run.ops for tensor in op.variables):
            return "int8"
        if not is_real(self.actual) or not self.actual.size:
            return "float32"
        step, levels = self.found_grid
        is_half = self.run.graph.type(self.run.tensor).dtype == np.float16 or (
            levels >= ENOUGH_LEVELS and fits_half(self.actual)
        )
        # float16 values of one magnitude lie on an even grid too, but on a finer one than 8 bits can make.
        if is_half and not self.fitted_step and peak(self.actual) > 300 * step:
            return "float16"
        if step and levels >= ENOUGH_LEVELS and (self.fitted_step or not found_step(self.expected)[0]):
            return "int8" if np.ptp(self.actual[np.isfinite(self.actual)]) < 256.5 * step else "int16"
        return "float16" if is_half else "float32"
