"""Which samples fit the model, which choose between methods, and which only measure the result."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npufit.numerics.data.spool import Lazy
from npufit.numerics.reference import Feeds
from npufit.quantization.calibration import finite_range

_FEWEST_TO_REPORT, _FEWEST_TO_CHOOSE = 4, 8  # with fewer, none can be spared for that
_MOST_CHOOSING, _MOST_REPORTING = 16, 128
_RUNS = 4
_LOUDER = 1.5


def subset(samples: Sequence[Feeds], indices: Sequence[int]) -> Sequence[Feeds]:
    """Some of the samples, which stay where they are."""
    return Lazy(indices, samples.__getitem__)


@dataclass(frozen=True)
class SampleSplit:
    """Where samples are too few, `choose` or `report` is `fit` itself."""

    fit: Sequence[Feeds]
    choose: Sequence[Feeds]
    report: Sequence[Feeds]
    repeats: int = 0  # samples that were left out, being equal to an earlier one

    @property
    def held_out(self) -> int:
        """How many samples measure the result, having fitted and chosen nothing."""
        return 0 if self.report is self.fit else len(self.report)


def split_samples(samples: Sequence[Feeds]) -> SampleSplit:
    """Sets aside a sixth to report and an eighth to choose, in a few runs that are spread over the samples.

    Spread, since samples may be sorted by class. In runs, since the frames of a recording resemble their neighbours.
    A sample whose input reaches far beyond all others always fits, or the model would clip its like.
    """
    firsts: dict[bytes, int] = {}
    peaks: dict[int, list[float]] = {}
    for index, feeds in enumerate(samples):
        if firsts.setdefault(_digest(feeds), index) == index:
            real = [values for values in map(np.asarray, feeds.values()) if values.dtype.kind == "f"]
            peaks[index] = [max(map(abs, finite_range(values))) for values in real]
    count, loud = len(peaks), _loud_ones(peaks)
    left = [index for index in peaks if index not in loud]
    report = _take(left, min(max(count // 6, 1), _MOST_REPORTING)) if count >= _FEWEST_TO_REPORT else []
    choose = _take(left, min(count // 8, _MOST_CHOOSING)) if count >= _FEWEST_TO_CHOOSE else []
    fit = subset(samples, sorted([*left, *loud]))
    return SampleSplit(fit, subset(samples, choose) or fit, subset(samples, report) or fit, len(samples) - count)


def spread(samples: Sequence[Feeds], most: int) -> Sequence[Feeds]:
    """At most so many of the samples, evenly from the first to the last."""
    return samples if len(samples) <= most else subset(samples, evenly(len(samples), most))


def evenly(count: int, most: int) -> list[int]:
    return [round(at) for at in np.linspace(0, count - 1, min(count, most))]


def _loud_ones(peaks: dict[int, list[float]]) -> set[int]:
    """At most a quarter of the samples, for which `peaks` has the largest size of each input."""
    if len(peaks) < _FEWEST_TO_REPORT:
        return set()
    indices, table = np.array(list(peaks)), np.array(list(peaks.values()))
    is_loud = (table > _LOUDER * np.sort(table, 0)[-2]).any(1)
    return set(indices[is_loud][: len(peaks) // 4].tolist())


def _take(indices: list[int], count: int) -> list[int]:
    """Removes `count` of the indices, from the middles of equal stretches, and returns them."""
    runs, taken = min(_RUNS, (count + 1) // 2), list[int]()
    for run in reversed(range(runs)):
        length = (count + run) // runs
        start = (len(indices) + len(taken)) * (2 * run + 1) // (2 * runs) - length // 2
        taken = indices[start : start + length] + taken
        del indices[start : start + length]
    return taken


def _digest(feeds: Feeds) -> bytes:
    digest = hashlib.sha256()
    for values in map(np.asarray, feeds.values()):
        digest.update(repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes())
    return digest.digest()
