"""The last check: the whole model before and after, on ONNX Runtime, on every sample."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from npufit.errors import InputError, first_line
from npufit.graph import Graph
from npufit.graph.runtime import RunError
from npufit.numerics.equivalence import Difference, output_difference
from npufit.numerics.loss import measure_loss
from npufit.numerics.reference import Feeds, Reference, is_random
from npufit.numerics.samples import random_inputs
from npufit.numerics.usability import OutputTally
from npufit.search.result import Equivalence

_MAX_KEPT_BYTES = 2**26  # of the original's results; later ones are computed again for each comparison
UNCHANGED = Equivalence("identical", "No node changed.", 0.0)
_LOCAL = "Each rewrite passed its own check."


@dataclass(frozen=True)
class ComparedOutputs:
    equivalence: Equivalence
    differing: tuple[str, ...] = ()  # outputs
    is_close: bool = False  # they differ, but by no more than a good 8-bit model does


class _OriginalError(Exception):
    """The original does not run."""


class EquivalenceCheck:
    """Compares other graphs with the original, a sample at a time."""

    def __init__(self, original: Graph, samples: Sequence[Feeds]) -> None:
        self._original, self._given, self.has_samples = original, samples, bool(samples)
        count = "your sample data" + f" (all {len(samples):,} samples)" * (len(samples) > 1)
        self._data = count if samples else "seeded random data"
        self._kept: list[Feeds] = []
        self._kept_bytes = 0

    @cached_property
    def samples(self) -> Sequence[Feeds]:
        """The user's, or else a seeded one. Raises InputError when none can be made up."""
        return self._given or [random_inputs(self._original)]

    def __call__(self, changed: Graph) -> Equivalence:
        return self.in_detail(changed).equivalence

    def in_detail(self, changed: Graph) -> ComparedOutputs:
        graph = self._original
        totals = dict.fromkeys(graph.outputs, Difference())
        tallies = {name: OutputTally(graph, name) for name in graph.outputs}
        is_gradable, run = True, None
        try:
            for feeds, expected in self._expected():
                actual = (run := run or Reference(changed))(feeds)
                for name in totals:
                    totals[name] += (found := output_difference(graph, name, expected[name], actual[name]))
                    is_gradable &= found.largest < math.inf and not (found.beyond and isinstance(actual[name], list))
                    if found.beyond and is_gradable:
                        tallies[name].add(feeds, expected[name], actual[name])
        except _OriginalError as error:
            detail = f"The whole model could not be compared: {error}. {_LOCAL}"
            return ComparedOutputs(Equivalence("local-only", detail, compared=0.0))
        except RunError as error:
            detail = f"ONNX Runtime cannot run the result: {first_line(error)}."
            return ComparedOutputs(Equivalence("differs", detail, math.inf), graph.outputs)
        differing = tuple(name for name, total in totals.items() if total.beyond)
        is_close = is_gradable and all(tallies[name].on_worst_sample().grade == "close" for name in differing)
        return ComparedOutputs(self._described(totals), differing, is_close)

    def noise(self, changed: Graph) -> Equivalence:
        loss = measure_loss(self._original, changed, self._given)
        largest = max((one.largest_error for one in loss), default=0.0)
        detail = f"Not bit for bit: new quantisation adds noise of up to {largest:.3g} to the outputs, on {self._data}."
        return Equivalence("noise", detail, largest, loss)

    def _expected(self) -> Iterator[tuple[Feeds, Feeds]]:
        if is_random(self._original):
            raise _OriginalError("it has random operators")
        run = None
        try:
            yield from zip(self.samples, self._kept)
            for index in range(len(self._kept), len(self.samples)):
                expected = (run := run or Reference(self._original))(feeds := self.samples[index])
                self._kept_bytes += sum(getattr(value, "nbytes", _MAX_KEPT_BYTES) for value in expected.values())
                if self._kept_bytes <= _MAX_KEPT_BYTES:
                    self._kept.append(expected)
                yield feeds, expected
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
            way_out = "" if self.has_samples else " --inputs gives data that it can be compared on."
            detail = f"Not compared: {cause}. {others}{_LOCAL}{way_out}"
            return Equivalence("local-only", detail, compared=share)
        if share < 1:
            values = f"{whole.compared:,} of {whole.values:,} output values" + " up to rounding" * bool(worst.largest)
            detail = f"ONNX Runtime gives the same {values}, on {self._data}. The original's others are NaN."
        elif worst.largest:
            detail = f"ONNX Runtime gives the same outputs up to rounding, on {self._data}: {amount}."
        else:
            detail = f"ONNX Runtime gives the very same outputs, on {self._data}."
        return Equivalence("rounding" if worst.largest else "identical", detail, worst.largest, compared=share)
