"""From a float graph to a quantised one: by plain minima and maxima, or tuned to the outputs, whichever loses less."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

from npufit.device.session import Progress
from npufit.errors import InputError
from npufit.graph import Graph, Node, QuantParams
from npufit.graph.features.ranges import Range
from npufit.numerics.loss import Loss, measure_loss
from npufit.numerics.reference import Feeds
from npufit.quantization.calibration import measure_reach
from npufit.quantization.parameters import QuantPlan, plan_parameters, real_tensors
from npufit.quantization.scheme import QuantScheme
from npufit.quantization.writer import drop_idle_clamps, write_qdq
from npufit.quantizer.concats import wiping_concats
from npufit.quantizer.coverage import left_in_float
from npufit.quantizer.ranges import choose_ranges, with_headroom
from npufit.quantizer.sampling import SampleSplit, evenly, spread, subset
from npufit.quantizer.statistics import TensorStatistics, gather
from npufit.quantizer.weights import fit_weights

Method = Literal["min-max", "tuned"]
_MOST_WEIGHED, _MOST_UNUSUAL = 48, 16  # samples that get a backward pass


class Calibration:
    """A float graph with its ranges and statistics, from which any number of plans can be made."""

    def __init__(
        self, graph: Graph, scheme: QuantScheme, samples: SampleSplit, keep_float: Collection[str], progress: Progress
    ) -> None:
        self.graph, self.scheme, self.samples, self.progress = graph, scheme, samples, progress
        in_float = left_in_float(graph, {op.node for op in graph.ops() if op.name in keep_float})
        names = {tensor.name for op in graph.ops() if op.node not in in_float for tensor in real_tensors(op)}
        if not names:
            causes = [f"{node.op} {node.name!r} stays in float, since {reason}" for node, reason in in_float.items()]
            why = causes[-1] if causes else "it has no float32 tensor"
            raise InputError(f"Nothing in this model can be quantised: {why}. Export it without branches, in float32.")
        self.reach = measure_reach(graph, sorted(names), self._told("Measuring the ranges"), scheme.bits, in_float)
        in_float = wiping_concats(graph, in_float, self.reach.ranges, scheme) | in_float
        self.in_float: dict[Node, str] = in_float  # each with the reason
        self.pinned: Mapping[str, QuantParams] = {}  # inputs and outputs whose parameters are given

    def _told(self, task: str) -> Iterator[Feeds]:
        for index, feeds in enumerate(self.samples.fit):
            self.progress(task, index, len(self.samples.fit))
            yield feeds

    @cached_property
    def statistics(self) -> dict[str, TensorStatistics]:
        """Reads an even share of many samples, and those that stand out, whose values must not seem free to clip."""
        fit = self.samples.fit
        weighed = subset(fit, sorted({*evenly(len(fit), _MOST_WEIGHED), *self.reach.unusual[:_MOST_UNUSUAL]}))
        return gather(self.graph, weighed, self.reach.ranges, done=partial(self.progress, "Weighing the tensors"))

    def ranges(self, scheme: QuantScheme) -> dict[str, Range]:
        """Those that add the least noise to the outputs, with activations of this scheme's width."""
        ranges = choose_ranges(self.graph, self.reach, self.statistics, scheme, self.in_float)
        return with_headroom(self.graph, ranges) if scheme.bits > 8 else ranges

    def plain_plan(self, *, spares_a_bit: bool = False) -> QuantPlan:
        """Needs no backward pass."""
        ranges = with_headroom(self.graph, self.reach.ranges) if spares_a_bit else self.reach.ranges
        return plan_parameters(self.graph, ranges, self.scheme, self.in_float, self.pinned)

    def tuned_plan(self, scheme: QuantScheme | None = None) -> QuantPlan:
        scheme = scheme or self.scheme
        return plan_parameters(self.graph, self.ranges(scheme), scheme, self.in_float, self.pinned)

    def with_fitted_weights(self, plan: QuantPlan) -> QuantPlan:
        """The last step of tuning, and the slowest. The weights are fitted to the plan's activations."""
        done = partial(self.progress, "Fitting the weights")
        return fit_weights(self.graph, plan, self.samples, self.statistics, done)

    def write(self, plan: QuantPlan) -> Graph:
        quantized = write_qdq(self.graph, plan)
        drop_idle_clamps(quantized)
        return quantized


@dataclass(frozen=True)
class MeasuredPlan:
    method: Method
    plan: QuantPlan
    graph: Graph
    loss: list[Loss]  # on the choosing samples


def best_outcome(original: Graph, calibration: Calibration) -> MeasuredPlan:
    """The plan that loses least against `original` on the choosing samples."""

    def outcome(method: Method, plan: QuantPlan) -> MeasuredPlan:
        graph = calibration.write(plan)
        return MeasuredPlan(method, plan, graph, measure_loss(original, graph, calibration.samples.choose))

    plain = outcome("min-max", calibration.plain_plan(spares_a_bit=calibration.scheme.bits > 8))
    tuned = outcome("tuned", calibration.with_fitted_weights(calibration.tuned_plan()))
    return min(plain, tuned, key=lambda one: badness(one.loss))


def badness(losses: Sequence[Loss]) -> tuple[int, float]:
    """Orders results: by the outputs that are lost, and then by the sum of the noise-to-signal ratios.

    An output counts by its worst part. Indices count by the judge's error, since their size means nothing.
    """
    ratios = [
        (loss.usability.error or 0) ** 2 if loss.kept_db is None else 10 ** (-loss.kept_db / 10) for loss in losses
    ]
    return sum(loss.usability.grade == "ruined" for loss in losses), sum(ratios)


def plain_badness(
    original: Graph, graph: Graph, scheme: QuantScheme, samples: SampleSplit, keep_float: Collection[str]
) -> tuple[int, float]:
    """Of min/max with no rewrites for the target, on the choosing samples. Infinite where that quantises nothing."""
    try:
        quantized = quantize_plainly(graph, scheme, spread(samples.fit, _MOST_WEIGHED), keep_float)
    except InputError:
        return len(graph.outputs), math.inf
    return badness(measure_loss(original, quantized, samples.choose))


def quantize_plainly(
    graph: Graph, scheme: QuantScheme, samples: Sequence[Feeds], keep_float: Collection[str] = ()
) -> Graph:
    """By minima and maxima alone: quick, and enough to tell the placement."""
    calibration = Calibration(graph, scheme, SampleSplit(samples, samples, samples), keep_float, lambda *_: None)
    return calibration.write(calibration.plain_plan())
