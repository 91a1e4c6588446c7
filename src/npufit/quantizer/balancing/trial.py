"""Quick looks at what quantising a float graph would lose: by the noise model, and by a trial on samples."""

from collections.abc import Collection, Sequence

from npufit.device.examination import silent
from npufit.graph import Graph
from npufit.numerics.loss import Loss, measure_loss
from npufit.numerics.reference import Feeds
from npufit.quantization.parameters import keeps_parameters
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.methods import Calibration
from npufit.quantizer.sampling import SampleSplit, spread
from npufit.quantizer.statistics import predicted_noise

_FOR_A_PREDICTION, _FOR_A_TRIAL = 2, 6  # samples


def predicted_activation_noise(
    graph: Graph, scheme: QuantScheme, samples: Sequence[Feeds], kept: Collection[str]
) -> float:
    calibration = _calibration(graph, scheme, spread(samples, _FOR_A_PREDICTION), kept)
    ranges = calibration.ranges(scheme)
    names = [op.output.name for op in graph.ops() if op.output.name in ranges and not keeps_parameters(op)]
    return sum(predicted_noise(calibration.statistics[name], scheme.covering(*ranges[name])) for name in names)


def trial_loss(
    original: Graph, graph: Graph, scheme: QuantScheme, samples: SampleSplit, kept: Collection[str]
) -> list[Loss]:
    """With ranges tuned on a few of the fitting samples, and on the choosing samples."""
    calibration = _calibration(graph, scheme, spread(samples.fit, _FOR_A_TRIAL), kept)
    return measure_loss(original, calibration.write(calibration.tuned_plan()), samples.choose)


def _calibration(graph: Graph, scheme: QuantScheme, samples: Sequence[Feeds], kept: Collection[str]) -> Calibration:
    return Calibration(graph, scheme, SampleSplit(samples, samples, samples), kept, silent)
