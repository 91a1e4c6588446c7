"""Quick looks at what quantising a float graph would lose: by the noise model, and by a trial on samples."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from npufit.device.examination import silent
from npufit.graph import Graph
from npufit.graph.features.paths import model_reader
from npufit.numerics.loss import Loss, measure_loss
from npufit.numerics.reference import Feeds
from npufit.quantization.parameters import keeps_parameters
from npufit.quantization.scheme import OPSET_WITH_CHANNEL_SCALES, QuantScheme
from npufit.quantizer.balancing.folding import FUSED, fold_biases, fuse
from npufit.quantizer.balancing.layers import linear
from npufit.quantizer.coverage import left_in_float
from npufit.quantizer.methods import Calibration
from npufit.quantizer.preparation import fold_into_weights
from npufit.quantizer.sampling import SampleSplit, spread
from npufit.quantizer.statistics import predicted_noise
from npufit.rewrites.cleanup import toward_opset

_FOR_A_TRIAL, _FOR_A_SIMULATION = 6, 12  # samples


def predicted_activation_noise(
    graph: Graph, scheme: QuantScheme, samples: Sequence[Feeds], kept: Collection[str]
) -> dict[str, float]:
    """By the user's node that it arises in."""
    calibration = _calibration(graph, scheme, samples, kept)
    ranges = calibration.ranges(scheme)
    noise: dict[str, float] = defaultdict(float)
    for op in graph.ops():
        if (name := op.output.name) in ranges and not keeps_parameters(op):
            noise[op.node.origin] += predicted_noise(calibration.statistics[name], scheme.covering(*ranges[name]))
    return noise


def trial_loss(
    original: Graph, graph: Graph, scheme: QuantScheme, samples: SampleSplit, kept: Collection[str]
) -> list[Loss]:
    """With ranges tuned on a few of the fitting samples, and on the choosing samples."""
    calibration = _calibration(graph, scheme, spread(samples.fit, _FOR_A_TRIAL), kept)
    return measure_loss(original, calibration.write(calibration.tuned_plan()), samples.choose)


def _calibration(graph: Graph, scheme: QuantScheme, samples: Sequence[Feeds], kept: Collection[str]) -> Calibration:
    return Calibration(graph, scheme, SampleSplit(samples, samples, samples), kept, silent)


def can_be_quantized(graph: Graph) -> bool:
    """Whether it is a float model with weights that a quantiser reaches."""
    in_float = left_in_float(graph, ())
    has_weights = any(op.node not in in_float and linear(op) for op in graph.ops())
    return has_weights and not model_reader("model.quantized")(graph)


def simulated_vendor_loss(
    graph: Graph, scheme: QuantScheme, fit: Sequence[Feeds], unseen: Sequence[Feeds]
) -> list[Loss]:
    """A stand-in for a toolchain's quantiser: it fuses what they fuse, clips outliers, and rounds to the nearest."""
    fused = toward_opset(graph, max(graph.opset, OPSET_WITH_CHANNEL_SCALES))[0].copy()
    fold_into_weights(fused, ())
    for op_type in FUSED:
        fused, _ = fuse(fused, (), op_type, None)
    calibration = _calibration(fold_biases(fused, ())[0], scheme, spread(fit, _FOR_A_SIMULATION), ())
    return measure_loss(graph, calibration.write(calibration.tuned_plan()), unseen)
