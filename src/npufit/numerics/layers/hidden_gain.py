"""A wrong gain in raw codes passes for another scale, and shows only at a later layer that is not linear."""

import copy
import math
from dataclasses import replace

import numpy as np

from npufit.graph.runtime import RunError
from npufit.numerics.alignment import Scales, align
from npufit.numerics.measures import likeness, sample
from npufit.numerics.noise import Precision
from npufit.numerics.noise.assessment import assess
from npufit.numerics.noise.observation import Observation

_GAINS = (0.25, 0.5, 2 / 3, 0.8, 0.9, 1.1, 1.2, 1.3, 1.5, 2, 4)


def hidden_gain(seen: Observation, precision: Precision, scales: Scales) -> tuple[str, float, Observation] | None:
    """The input and its gain that make a wrong layer right, and the layer as it then looks."""
    run = seen.run

    def scaled(name: str, gain: float) -> Observation:
        other = replace(run, inputs={**run.inputs, name: run.inputs[name] * np.float32(gain)})
        return replace(seen, run=other, expected=other.replay())

    def misfit(guess: Observation) -> float:
        """Blind to the scale of the result, which was fitted too."""
        return math.sqrt(max(0.0, 1 - likeness(sample(guess.expected), sample(seen.actual)) ** 2))

    for name in sorted(run.fitted) if seen.fitted_step and seen.expected.dtype == np.float32 else ():
        try:
            gain = min(_GAINS, key=lambda gain: misfit(scaled(name, gain)))
            gain = min(gain * np.linspace(0.86, 1.14, 8), key=lambda gain: misfit(scaled(name, gain)))
            guess = scaled(name, gain)
        except RunError:
            continue
        codes = np.rint(seen.actual / seen.fitted_step).astype(np.int32)
        refitted = align(codes, guess.expected, None, copy.deepcopy(scales))
        if refitted and misfit(guess) < 0.7 * misfit(seen):
            guess = replace(guess, actual=refitted.values, fitted_step=refitted.fitted_step)
            if not assess(guess, precision).is_wrong:
                return name, float(gain), guess
    return None
