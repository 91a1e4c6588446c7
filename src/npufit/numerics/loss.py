"""What quantisation costs: how far a model's results are from the original's, over the user's samples."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from npufit.graph import Array, Graph
from npufit.numerics.precision import output_step
from npufit.numerics.reference import Feeds, Reference
from npufit.numerics.usability import OutputTally, Usability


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

    @property
    def is_lost(self) -> bool:
        """Ruined, or not compared."""
        return not self.usability.is_usable


class Tally:
    """Sums the errors over samples, so that none has to be kept."""

    def __init__(self) -> None:
        self.signal = self.other = self.product = self.noise = self.largest = self.peak = 0.0
        self.values = self.vectors = self.agreeing = self.incomparable = 0

    def add(self, expected: Array, actual: Array) -> None:
        expected, actual = np.asarray(expected), np.asarray(actual)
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

    def loss(self, output: str, step: float | None, usability: Usability) -> Loss:
        norms = math.sqrt(self.signal * self.other)
        cosine = self.product / norms if norms else float(not self.noise)
        top1 = self.agreeing / self.vectors if self.vectors else None
        sizes = math.sqrt(self.noise / (self.values or 1)), self.largest, self.peak
        return Loss(output, self.snr_db, cosine, *sizes, step, top1, self.incomparable, usability)


def measure_loss(original: Graph, changed: Graph, samples: Sequence[Feeds]) -> list[Loss]:
    """The loss of each numeric output. Raises RunError when ONNX Runtime cannot run one of the two."""
    dtypes = {name: changed.type(name).dtype for name in original.outputs}
    tallies = {name: Tally() for name, dtype in dtypes.items() if dtype is not None and dtype.kind in "biuf"}
    graded = {name: OutputTally(original, name) for name in tallies}
    run_original, run_changed = Reference(original), Reference(changed)
    for feeds in samples:
        expected, actual = run_original(feeds), run_changed(feeds)
        for name, tally in tallies.items():
            tally.add(expected[name], actual[name])
            graded[name].add(feeds, expected[name], np.asarray(actual[name]))
    return [tally.loss(name, output_step(changed, name), graded[name].on_average()) for name, tally in tallies.items()]
