"""Infers a precision that nobody has stated. Noise shows in layers of all kinds, and a fault in few."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from npufit.graph import Node
from npufit.graph.op_types import WEIGHTED
from npufit.numerics.layers.verdict import LayerVerdict
from npufit.numerics.noise import coarsest
from npufit.numerics.noise.precision import coarser_than, likeliest
from npufit.numerics.runs import MAY_BE_EXACT, Run
from npufit.numerics.tolerances import FEWEST_WITNESSES
from npufit.rules.schema import Precision

_MOST_HELD_BACK = 12


class UndecidedLayer(NamedTuple):
    """A layer whose error only a coarser precision than the known one explains."""

    as_noise: LayerVerdict
    as_fault: LayerVerdict


class PrecisionInference:
    def __init__(self, usual: Precision | None) -> None:
        """`usual` is the target's precision. Only a grid in the values can show a coarser one."""
        self.level: Precision = "float32"
        self._usual, self._undecided = usual, list[UndecidedLayer]()
        self._layers = self._weighted = self._quiet = 0
        self._shown: Counter[Precision] = Counter()

    @property
    def open_levels(self) -> list[Precision]:
        """The coarser precisions that the device may yet turn out to have. 16-bit integers show by their grid alone."""
        excluded = ("int16", *(coarser_than(self._usual) if self._usual else ()))
        return [level for level in coarser_than(self.level) if level not in excluded]

    def count(self, run: Run) -> None:
        self._layers += 1
        self._weighted += run.lead.type in WEIGHTED

    def count_quiet(self, run: Run) -> None:
        """A layer that is within the noise of the known precision speaks against a coarser one."""
        self._quiet += run.lead.type not in MAY_BE_EXACT

    def note_precision(self, evident: Precision) -> None:
        """Small tensors cannot show their precision, so they go by what the others have shown."""
        self._shown[evident] += 1
        if self._shown[evident] >= (1 if evident == "int8" else 2):
            self.level = coarsest(self.level, evident)

    def hold_back(self, layer: UndecidedLayer) -> None:
        self._undecided.append(layer)

    def decide(self, *, is_final: bool = False) -> tuple[list[LayerVerdict], list[LayerVerdict]]:
        """The layers that were held back and are now decided: those that are no fault, and those that are."""
        agreed = (level for level in reversed(self.open_levels) if self._agree_on(level, is_final=is_final))
        self.level = next(agreed, self.level)
        waiting, too_coarse = self._undecided, coarser_than(self.level)
        cleared = [layer.as_noise for layer in waiting if layer.as_noise.precision not in too_coarse]
        self._undecided = waiting = [layer for layer in waiting if layer.as_noise.precision in too_coarse]
        if not is_final and len(waiting) <= _MOST_HELD_BACK:
            return cleared, []
        self._undecided = []
        if len(waiting) > self._quiet:  # all that there is shows such noise, but it is too little to tell
            return [*cleared, *(replace(layer.as_fault, status="unsure") for layer in waiting)], []
        return cleared, [layer.as_fault for layer in waiting]

    def _agree_on(self, level: Precision, *, is_final: bool) -> bool:
        verdicts = (layer.as_noise for layer in self._undecided)
        runs = [verdict.run for verdict in verdicts if level not in coarser_than(verdict.precision)]
        if level in coarser_than(likeliest(self._usual)):  # a guess, which most layers must bear out
            has_heard_enough = is_final or len(runs) >= _MOST_HELD_BACK
            return has_heard_enough and len(runs) > self._quiet and _count_apart(runs) >= FEWEST_WITNESSES
        votes = [run.lead.type for run in runs]
        weighted = sum(kind in WEIGHTED for kind in votes)
        is_varied = len(votes) >= FEWEST_WITNESSES and len(set(votes)) >= 2
        is_most_weighted = weighted >= (1 if is_final else FEWEST_WITNESSES) and 2 * weighted >= self._weighted
        is_large_share = is_final and bool(votes) and 3 * len(votes) >= self._layers
        return is_varied or is_most_weighted or is_large_share or len(votes) >= _MOST_HELD_BACK


def _count_apart(runs: list[Run]) -> int:
    """How many share no node with one before them. One fault spoils all the runs that hold it."""
    count, taken = 0, set[Node]()
    for run in runs:
        count += taken.isdisjoint(run.nodes)
        taken.update(run.nodes)
    return count
