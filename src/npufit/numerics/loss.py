"""What quantisation costs: how far a model's results are from the original's, over the user's samples."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec import Struct

from npufit.graph import Array, Graph
from npufit.graph.cutting import ancestors
from npufit.numerics.measures import is_real
from npufit.numerics.parts import parts_of
from npufit.numerics.precision import in_real_numbers, output_step, stated_params
from npufit.numerics.reference import Feeds, Reference
from npufit.numerics.runs import jumps
from npufit.numerics.usability import OutputTally, Usability


class PartLoss(Struct):
    part: str  # such as "the values from Sigmoid scores"
    snr_db: float | None


class Loss(Struct):
    output: str
    snr_db: float | None  # signal to error; None when there is no error
    cosine: float
    rmse: float
    largest_error: float
    peak: float  # the original's largest absolute value
    step: float | None  # of the output's quantisation
    top1_agreement: float | None  # for an output that is one vector a sample
    incomparable: int  # samples in which the shapes differ, or a value is finite on one side only
    usability: Usability  # of its worst part
    parts: list[PartLoss]  # of an output that mixes scales, such as boxes and scores; otherwise empty
    kept_db: float | None  # the ratio of its worst part, near ties excused; None without error, or for plain integers

    @property
    def is_lost(self) -> bool:
        """Ruined, or not compared."""
        return not self.usability.is_usable


class Tally:
    """Sums the errors over samples, so that none has to be kept."""

    def __init__(self) -> None:
        self.signal = self.other = self.product = self.noise = self.largest = self.peak = 0.0
        self.samples = self.values = self.vectors = self.agreeing = self.incomparable = 0

    def add(self, expected: Array, actual: Array) -> None:
        expected, actual = np.asarray(expected), np.asarray(actual)
        self.samples += 1
        if expected.shape != actual.shape:
            self.incomparable += 1
            return
        if expected.size > 1 and expected.size in expected.shape:
            self.vectors += 1
            self.agreeing += int(expected.argmax() == actual.argmax())
        finite = np.isfinite(expected) & np.isfinite(actual)
        self.incomparable += not np.array_equal(np.isfinite(expected), np.isfinite(actual))
        wanted, got = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
        error = wanted - got
        self.values += wanted.size
        self.signal += float(np.square(wanted).sum())
        self.other += float(np.square(got).sum())
        self.product += float((wanted * got).sum())
        self.noise += float(np.square(error).sum())
        self.largest = max(self.largest, float(np.abs(error).max(initial=0)))
        self.peak = max(self.peak, float(np.abs(wanted).max(initial=0)))

    @property
    def snr_db(self) -> float | None:
        return 10 * math.log10(max(self.signal, 1e-10 * self.noise) / self.noise) if self.noise else None


class _OutputLoss:
    """The tallies of one output: as a whole, by its parts, and for its grade."""

    def __init__(self, original: Graph, changed: Graph, name: str) -> None:
        self._graph, self._name, self._step = original, name, output_step(changed, name)
        self._quant = stated_params(original, name)
        self._whole, self._graded = Tally(), OutputTally(original, name)
        self._parts: dict[str, Tally] = defaultdict(Tally)
        self._is_real = False

    def add(self, feeds: Feeds, expected: Array, actual: Array) -> None:
        self._graded.add(feeds, expected, actual)
        expected, actual = in_real_numbers(expected, self._quant), in_real_numbers(actual, self._quant)
        self._whole.add(expected, actual)
        self._is_real = is_real(expected)
        for part in parts_of(self._graph, self._name, expected) if expected.shape == actual.shape else ():
            if part.mask is not None:
                self._parts[part.name].add(part.of(expected), part.of(actual))

    def loss(self) -> Loss:
        whole, usability = self._whole, self._graded.on_average()
        # A part that few samples have is a channel that happened to be quiet.
        usual = {name: one for name, one in self._parts.items() if one.signal and 2 * one.samples > whole.samples}
        parts = [PartLoss(name, one.snr_db) for name, one in usual.items()]
        ratios = [one.snr_db for one in (whole, *usual.values()) if one.snr_db is not None and one.signal]
        kept = min(ratios) if ratios and self._is_real else None
        if kept is not None and self._depends_on_choices():
            kept = max(kept, -20 * math.log10(usability.error)) if usability.error else None
        norms = math.sqrt(whole.signal * whole.other)
        cosine = whole.product / norms if norms else float(not whole.noise)
        top1 = whole.agreeing / whole.vectors if whole.vectors else None
        sizes = math.sqrt(whole.noise / (whole.values or 1)), whole.largest, whole.peak
        return Loss(
            self._name, whole.snr_db, cosine, *sizes, self._step, top1, whole.incomparable, usability, parts, kept
        )

    def _depends_on_choices(self) -> bool:
        """As behind a TopK, where two nearly equal scores that change places are no loss."""
        graph = self._graph
        return any(jumps(graph.op(node)) for node in ancestors(graph, [self._name]) if not graph.is_constant(node))


def measure_loss(original: Graph, changed: Graph, samples: Sequence[Feeds]) -> list[Loss]:
    """The loss of each numeric output. Raises RunError when ONNX Runtime cannot run one of the two."""
    return loss_of_outputs(original, changed, samples, map(Reference(changed), samples))


def loss_of_outputs(
    original: Graph, changed: Graph, samples: Sequence[Feeds], outputs: Iterable[Mapping[str, Array]]
) -> list[Loss]:
    """The same for the outputs that `changed` has given on the samples, as on a device."""
    dtypes = {name: changed.type(name).dtype for name in original.outputs}
    numeric = (name for name, dtype in dtypes.items() if dtype is not None and dtype.kind in "biuf")
    tallies = {name: _OutputLoss(original, changed, name) for name in numeric}
    run_original = Reference(original)
    for feeds, actual in zip(samples, outputs):
        expected = run_original(feeds)
        for name, tally in tallies.items():
            tally.add(feeds, np.asarray(expected[name]), np.asarray(actual[name]))
    return [tally.loss() for tally in tallies.values()]


def kept_db(losses: Sequence[Loss]) -> float:
    """Of the worst part of any output; infinite where there is no error."""
    return min((loss.kept_db for loss in losses if loss.kept_db is not None), default=math.inf)
