"""Where in a quantised model the signal is lost: as the noise model predicts it, and as one sample shows it."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from npufit.graph import Array, Graph, Op
from npufit.graph.op_types import PRODUCTS
from npufit.graph.work import operations
from npufit.numerics.loss import Tally
from npufit.numerics.reference import Feeds
from npufit.numerics.streaming import Stream
from npufit.quantization.parameters import QuantPlan, keeps_parameters, real_tensors
from npufit.quantizer.statistics import TensorStatistics, predicted_noise

LOST_OUTPUT = "quantize-lost-output"  # the rule id of the finding for a ruined output

_SATURATING = frozenset({"Relu", "Clip", "Sigmoid", "Tanh", "Softmax"})


class NoiseSource(Struct):
    """An operator, with what the rounding of its results and of the model inputs that it reads costs the outputs."""

    node: str
    op: str
    snr_db_before: float | None  # of its noisiest operand, on one sample; None when all are exact
    snr_db_after: float | None  # of its result, likewise
    noise: float  # predicted, as a share of the outputs' power
    share: float  # of all such noise


def activation_noise(graph: Graph, plan: QuantPlan, statistics: Mapping[str, TensorStatistics]) -> dict[str, float]:
    """The outputs' predicted noise from each tensor that is rounded afresh, at the coarsest that it is read in."""
    coarsest = dict(plan.activations)
    for node, converted in plan.conversions.items():
        for position, quant in converted.items():
            coarsest[node.inputs[position]] = max(coarsest[node.inputs[position]], quant, key=lambda one: one.step)
    noise = {name: predicted_noise(statistics[name], quant) for name, quant in coarsest.items() if name in statistics}
    for op in graph.ops():
        is_copy = keeps_parameters(op) and (op.type != "Resize" or op.attrs["mode"] == "nearest")
        if op.variables and (is_copy or op.type in ("Relu", "Clip", "Concat")):
            for name in noise.keys() & op.node.outputs:
                if all(coarsest[name].same_as(coarsest.get(one.name)) for one in op.variables if one.is_float):
                    del noise[name]
    return noise


def weight_noise(op: Op, plan: QuantPlan, statistics: Mapping[str, TensorStatistics]) -> float:
    """The outputs' predicted noise from rounding a product's weights to nearest, as if its inputs were independent."""
    quant = plan.constants.get(op.node, {}).get(1) if op.type in PRODUCTS else None
    if quant is None or not {op.inputs[0].name, op.output.name} <= statistics.keys():
        return 0.0
    weights, summed = op.inputs[1].value, operations(op) / (op.output.type.size or 1)
    error = float(np.square(quant.dequantize(quant.quantize(weights)) - weights).mean())
    power = float(statistics[op.inputs[0].name].mean_squares.mean())
    return error * summed * power * float(statistics[op.output.name].sensitivity.sum())


def noise_by_origin(graph: Graph, noise: Mapping[str, float]) -> dict[str, float]:
    """For each node of the user's model, the share of the noise that it or what replaced it adds. Largest first."""
    shares: dict[str, float] = defaultdict(float)
    total = sum(noise.values()) or 1
    for op, own in _by_operator(graph, noise).items():
        shares[op.node.origin] += own / total
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))


def noise_along(real: Graph, quantized: Graph, noise: Mapping[str, float], sample: Feeds) -> list[NoiseSource]:
    """The operators that add noise, in running order. `real` is the float graph that was quantised."""
    measured, own, total = _ratios(real, quantized, sample), _by_operator(real, noise), sum(noise.values())
    ratios: dict[str, float] = {}
    found: list[NoiseSource] = []
    for op in real.ops():
        before = min((ratios[name] for name in op.node.reads if name in ratios), default=None)
        # A result that is clipped to what a Relu or a Sigmoid can tell apart has lost nothing.
        is_clipped = any(reader.type in _SATURATING for reader in op.consumers)
        after = before if is_clipped else measured.get(op.output.name, before)
        if after is not None:
            ratios.update(dict.fromkeys(op.node.outputs, after))
        if 0 < own.get(op, 0) < math.inf:
            found.append(NoiseSource(op.name, op.type, before, after, own[op], own[op] / total))
    return found


def _by_operator(graph: Graph, noise: Mapping[str, float]) -> dict[Op, float]:
    """A tensor counts for the first operator that has it: its writer, or for an input its first reader."""
    left = dict(noise)
    return {op: sum(left.pop(tensor.name, 0.0) for tensor in real_tensors(op)) for op in graph.ops()}


def _ratios(original: Graph, quantized: Graph, sample: Feeds) -> dict[str, float | None]:
    """Signal to noise, of each tensor that both graphs compute."""
    shared = (name for name in original.producers if name in quantized.producers and name not in original.constants)
    names = [name for name in shared if original.type(name).dtype == "float32" and name not in quantized.constants]
    # Both run in much the same order, so few tensors wait for their twin.
    actual, waiting, ratios = Stream(quantized, names)(sample), dict[str, Array](), {}
    for name, expected in Stream(original, names)(sample):
        while name not in waiting:
            waiting.update([next(actual)])
        tally = Tally()
        tally.add(expected, waiting.pop(name))
        ratios[name] = tally.snr_db
    return ratios
