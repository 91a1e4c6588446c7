"""The error along the network, as coordinates on a logarithmic axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from npufit.device.examination import Layer
from npufit.report.document import PlottedLayer

LEFT, RIGHT, TOP, BOTTOM = 70, 985, 12, 212
_MOST_DOTS = 300
_LOWEST, _HIGHEST = -8, 3  # powers of ten


@dataclass(frozen=True)
class Point:
    x: float
    local: float
    accumulated: float | None
    layer: Layer | PlottedLayer
    has_dot: bool


@dataclass(frozen=True)
class Plot:
    points: list[Point]
    ticks: list[tuple[float, str]]


def error_plot(layers: Sequence[Layer | PlottedLayer]) -> Plot | None:
    judged = [layer for layer in layers if not math.isnan(layer.local_error) and layer.status != "unchecked"]
    if not judged:
        return None
    errors = [error for one in judged for error in (one.local_error, one.accumulated_error) if 0 < error < math.inf]
    high = min(max(math.ceil(math.log10(max(errors, default=1))), _LOWEST + 2), _HIGHEST)
    low = max(min(math.floor(math.log10(min(errors, default=1))) - 1, high - 2), _LOWEST)

    def height(error: float) -> float:
        power = min(max(math.log10(error), low), high) if error > 0 else low
        return round(BOTTOM - (power - low) / (high - low) * (BOTTOM - TOP), 1)

    points = [
        Point(
            round(LEFT + (index + 0.5) / len(judged) * (RIGHT - LEFT), 1),
            height(layer.local_error),
            None if math.isnan(layer.accumulated_error) else height(layer.accumulated_error),
            layer,
            layer.status != "ok" or len(judged) <= _MOST_DOTS,
        )
        for index, layer in enumerate(judged)
    ]
    ticks = [(height(10.0**power), f"{10.0 ** (power + 2):g}%") for power in range(low + 1, high + 1)]
    return Plot(points, [(BOTTOM, f"\u2264{10.0 ** (low + 2):g}%"), *ticks])
