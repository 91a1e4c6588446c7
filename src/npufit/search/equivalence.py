"""The last check: the whole model before and after, on ONNX Runtime, on every sample. It names the cures that fail."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from npufit.errors import InputError, first_line
from npufit.graph import Graph
from npufit.graph.cutting import ancestors
from npufit.graph.runtime import RunError
from npufit.numerics.equivalence import Difference, output_difference
from npufit.numerics.loss import measure_loss
from npufit.numerics.reference import Feeds, Reference, is_random
from npufit.numerics.samples import random_inputs
from npufit.numerics.usability import OutputTally
from npufit.rewrites.reasons import Declined, Reason
from npufit.rewrites.registry import Grade
from npufit.search.cures import NEEDS_INPUTS, Cure
from npufit.search.every_sample import unsound_cures, wrong_cures
from npufit.search.result import Equivalence

UNCHANGED = Equivalence("identical", "No node changed.", 0.0)
_LOCAL = "Each rewrite passed its own check."
_AMPLIFIED = "Each rewrite keeps its grade on that data; the layers after it magnify the difference."
_STEPS_ADD_UP = "If an earlier `fix` wrote your model, the quantisation steps that it moved come on top."
_DROWNS = Declined("its quantisation noise drowned an output of the model", Reason.FAILED_CHECK)
_CHANGES_OUTPUTS = Declined("the whole model's outputs changed with it", Reason.FAILED_CHECK)


@dataclass(frozen=True)
class _ComparedOutputs:
    equivalence: Equivalence
    differing: tuple[str, ...] = ()  # outputs
    is_close: bool = False  # they differ, but by no more than a good 8-bit model does
    is_flat: bool = False  # they agree, but one holds a single value throughout, as a wrong model's might too


class _Spread:
    """Whether an output takes more than one value, over all the samples."""

    def __init__(self) -> None:
        self._count, self._values = 0, set[float]()

    def add(self, values: Any) -> None:
        if isinstance(values, np.ndarray) and values.size and values.dtype.kind in "biuf":
            self._count += values.size
            self._values.update((values.min().item(), values.max().item()))

    @property
    def only_value(self) -> float | None:
        """A lone value says nothing about the spread, unless it is 0."""
        is_flat = len(self._values) == 1 and (self._count > 1 or self._values == {0})
        return next(iter(self._values)) if is_flat else None


class _OriginalError(Exception):
    """The original does not run."""


class EquivalenceCheck:
    """Compares other graphs with the original, a sample at a time."""

    def __init__(self, original: Graph, samples: Sequence[Feeds]) -> None:
        self._original, self._given, self.has_samples = original, samples, bool(samples)
        count = "your sample data" + f" (all {len(samples):,} samples)" * (len(samples) > 1)
        self._data = count if samples else "seeded random data"
        self._way_out = "" if samples else " --inputs gives data that it can be compared on."

    @cached_property
    def samples(self) -> Sequence[Feeds]:
        """The user's, or else a seeded one. Raises InputError when none can be made up."""
        return self._given or [random_inputs(self._original)]

    def __call__(self, changed: Graph) -> Equivalence:
        return self._in_detail(changed).equivalence

    def judge_cures(
        self, uncured: Graph, cured: Graph, cures: Sequence[Cure], optional: Collection[Cure]
    ) -> tuple[Equivalence, dict[Cure, Declined]]:
        """How `cured` compares with the original, and the cures to ban. If none is, the clean-ups are to blame.

        Without sample data, new noise is a fair price only for a cure that is not `optional`.
        """
        compared = self._in_detail(cured)
        equivalence = compared.equivalence
        if self.has_samples and (unsound := unsound_cures(uncured, cures, self.samples)):
            return equivalence, unsound
        if compared.is_flat and (wrong := wrong_cures(uncured, cures, self.samples)):
            return equivalence, wrong
        differs = equivalence.status == "differs"
        was_run = equivalence.status != "local-only" or compared.is_flat
        is_measurable = was_run and equivalence.largest_difference != math.inf
        # A step here and there is within each grade, but it is new noise once it shows in the outputs.
        noisy = [cure for cure in cures if cure.adds_noise or (differs and cure.may_move_a_step)]
        if noisy and not self.has_samples:
            if dropped := [cure for cure in noisy if cure in optional]:
                known_to_move = [cure for cure in dropped if cure.check.agreement.largest_error]
                return equivalence, dict.fromkeys(known_to_move or dropped, NEEDS_INPUTS)
        elif noisy and is_measurable:
            equivalence = self._noise(cured)
            noisy.sort(key=lambda cure: cure.check.agreement.largest_error)
            worse_half = noisy[len(noisy) // 2 :] if any(loss.is_lost for loss in equivalence.loss) else []
            return equivalence, dict.fromkeys(worse_half, _DROWNS)
        if equivalence.status == "rounding" and any(cure.may_move_a_step for cure in cures):
            # Each run may move an output by a step, and none knows of the others.
            return replace(equivalence, detail=f"{equivalence.detail} {_STEPS_ADD_UP}"), {}
        if not differs or not cures:
            return equivalence, {}
        if (of_cleanups := self(uncured)).status == "differs":
            return of_cleanups, {}
        if failures := wrong_cures(uncured, cures, self.samples):
            return equivalence, failures
        upstream = {node.name for node in ancestors(uncured, compared.differing)}
        inexact = [cure for cure in cures if cure.chain.grade is not Grade.EXACT and cure.root in upstream]
        if inexact and compared.is_close:
            return replace(equivalence, status="amplified", detail=f"{equivalence.detail} {_AMPLIFIED}"), {}
        blamed = [cure for cure in inexact if cure in optional] or inexact or cures
        return equivalence, dict.fromkeys(blamed, _CHANGES_OUTPUTS)

    def _in_detail(self, changed: Graph) -> _ComparedOutputs:
        graph = self._original
        totals = dict.fromkeys(graph.outputs, Difference())
        tallies = {name: OutputTally(graph, name) for name in graph.outputs}
        spreads = {name: _Spread() for name in graph.outputs}
        is_gradable, run = True, None
        try:
            for feeds, expected in self._expected():
                actual = (run := run or Reference(changed))(feeds)
                for name in totals:
                    totals[name] += (found := output_difference(graph, name, expected[name], actual[name]))
                    spreads[name].add(expected[name])
                    is_gradable &= found.largest < math.inf and not (found.beyond and isinstance(actual[name], list))
                    if found.beyond and is_gradable:
                        tallies[name].add(feeds, expected[name], actual[name])
        except _OriginalError as error:
            detail = f"The whole model could not be compared: {error}. {_LOCAL}"
            return _ComparedOutputs(Equivalence("local-only", detail, compared=0.0))
        except RunError as error:
            detail = f"ONNX Runtime cannot run the result: {first_line(error)}."
            return _ComparedOutputs(Equivalence("differs", detail, math.inf), graph.outputs)
        differing = tuple(name for name, total in totals.items() if total.beyond)
        is_close = is_gradable and all(tallies[name].on_worst_sample().grade == "close" for name in differing)
        equivalence = self._described(totals)
        for name, spread in spreads.items() if equivalence.status in ("identical", "rounding") else ():
            if name not in graph.constants and spread.only_value is not None:
                cause = f"on {self._data} the original's {name!r} is {spread.only_value:g} throughout"
                detail = f"Cannot tell from the outputs: they agree, but {cause}. {_LOCAL}{self._way_out}"
                return _ComparedOutputs(replace(equivalence, status="local-only", detail=detail), is_flat=True)
        return _ComparedOutputs(equivalence, differing, is_close)

    def _noise(self, changed: Graph) -> Equivalence:
        loss = measure_loss(self._original, changed, self._given)
        largest = max((one.largest_error for one in loss), default=0.0)
        detail = f"Not bit for bit: new quantisation adds noise of up to {largest:.3g} to the outputs, on {self._data}."
        return Equivalence("noise", detail, largest, loss)

    def _expected(self) -> Iterator[tuple[Feeds, Feeds]]:
        if is_random(self._original):
            raise _OriginalError("it has random operators")
        try:
            run = Reference(self._original)
            for feeds in self.samples:
                yield feeds, run(feeds)
        except InputError as error:
            raise _OriginalError(first_line(error).rstrip(".")) from error
        except RunError as error:
            cause = f"ONNX Runtime does not run the original on {self._data} ({first_line(error, 160)})"
            raise _OriginalError(cause) from error

    def _described(self, totals: dict[str, Difference]) -> Equivalence:
        whole = sum(totals.values(), Difference())
        share = whole.compared / whole.values if whole.values else 0.0
        name, worst = max(totals.items(), key=lambda pair: (bool(pair[1].beyond), pair[1].relative))
        amount = f"up to {worst.largest:.3g} in {name!r}, whose largest value is {worst.peak:.3g}"
        if worst.beyond:
            detail = f"On {self._data} the outputs differ by {amount}."
            return Equivalence("differs", detail, worst.largest, compared=share)
        if missed := [repr(name) for name, total in totals.items() if not total.compared]:
            cause = f"on {self._data} the original's {', '.join(missed[:3])} is empty or NaN throughout"
            others = "The other outputs agree. " if whole.compared else ""
            detail = f"Not compared: {cause}. {others}{_LOCAL}{self._way_out}"
            return Equivalence("local-only", detail, compared=share)
        if share < 1:
            values = f"{whole.compared:,} of {whole.values:,} output values" + " up to rounding" * bool(worst.largest)
            detail = f"ONNX Runtime gives the same {values}, on {self._data}. The original's others are NaN."
        elif worst.largest:
            detail = f"ONNX Runtime gives the same outputs up to rounding, on {self._data}: {amount}."
        else:
            detail = f"ONNX Runtime gives the very same outputs, on {self._data}."
        return Equivalence("rounding" if worst.largest else "identical", detail, worst.largest, compared=share)
