"""Infers a precision that nobody has stated. Noise shows in layers of all kinds, and a fault in few."""

from collections import Counter
from typing import NamedTuple

from npufit.numerics.layers.verdict import LayerVerdict
from npufit.numerics.noise import Precision, coarsest
from npufit.numerics.noise.precision import coarser_than
from npufit.numerics.runs import WEIGHTED, Run

_MOST_HELD_BACK = 12


class Undecided(NamedTuple):
    """A layer whose error only a coarser precision than the known one explains."""

    as_noise: LayerVerdict
    as_fault: LayerVerdict


class PrecisionVote:
    def __init__(self) -> None:
        self.level: Precision = "float32"
        self.undecided: list[Undecided] = []
        self._layers = self._weighted = 0
        self._shown: Counter[Precision] = Counter()

    def count(self, run: Run) -> None:
        self._layers += 1
        self._weighted += run.lead.type in WEIGHTED

    def witness(self, evident: Precision) -> None:
        """Small tensors cannot show their precision, so they go by what the others have shown."""
        self._shown[evident] += 1
        if self._shown[evident] >= (1 if evident == "int8" else 2):
            self.level = coarsest(self.level, evident)

    def release(self, *, is_final: bool = False) -> list[LayerVerdict]:
        """The undecided layers that have turned out to be noise."""
        agreed = (level for level in reversed(coarser_than(self.level)) if self._agree_on(level, is_final=is_final))
        self.level = next(agreed, self.level)
        waiting, too_coarse = self.undecided, coarser_than(self.level)
        self.undecided = [layer for layer in waiting if layer.as_noise.precision in too_coarse]
        return [layer.as_noise for layer in waiting if layer.as_noise.precision not in too_coarse]

    def _agree_on(self, level: Precision, *, is_final: bool) -> bool:
        verdicts = (layer.as_noise for layer in self.undecided)
        votes = [verdict.run.lead.type for verdict in verdicts if level not in coarser_than(verdict.precision)]
        weighted = sum(kind in WEIGHTED for kind in votes)
        is_varied = len(votes) >= 3 and len(set(votes)) >= 2
        is_most_weighted = weighted >= (1 if is_final else 3) and 2 * weighted >= self._weighted
        is_large_share = is_final and bool(votes) and 3 * len(votes) >= self._layers
        return is_varied or is_most_weighted or is_large_share or len(votes) >= _MOST_HELD_BACK
