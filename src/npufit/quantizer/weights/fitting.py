"""Goes through the layers in order. Each is fitted to the operands that the quantised layers before it really give."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from npufit.graph import Array, Graph, Patch, QuantParams, Weight
from npufit.graph.runtime import RunError
from npufit.numerics.reference import Feeds
from npufit.numerics.streaming import Stream
from npufit.quantization.parameters import QuantPlan, bias_parameters, holds_exactly
from npufit.quantization.writer import write_qdq
from npufit.quantizer.sampling import SampleSplit, spread
from npufit.quantizer.statistics import TensorStatistics
from npufit.quantizer.weights.layers import WeightedLayer
from npufit.quantizer.weights.lockstep import Lockstep, most_held
from npufit.quantizer.weights.rounding import Correlations
from npufit.quantizer.weights.scales import levels_of, search_scales

_WEIGHT, _BIAS = 1, 2
_MOST_HELD = 2**25  # values, of all samples together, in each of the two models
_FEWEST_SAMPLES, _MOST_SAMPLES = 6, 96
_OUTLYING = 10  # times the median of the squared errors
_MOST_OPERANDS = 2**24  # values that one layer is fitted to
_PLACES_A_COLUMN, _FEWEST_PLACES = 16, 4096


def fit_weights(
    graph: Graph,
    plan: QuantPlan,
    samples: SampleSplit,
    statistics: Mapping[str, TensorStatistics],
    done: Callable[[int, int], None],
) -> QuantPlan:
    """The plan with rounded weights and corrected biases. `done` is told how many of how many layers are fitted."""
    plan = replace(plan, constants={node: dict(one) for node, one in plan.constants.items()}, values={})
    readers = _readers(graph, plan)
    count = min(max(_MOST_HELD // max(most_held(graph), 1), _FEWEST_SAMPLES), _MOST_SAMPLES)
    choose = () if samples.choose is samples.fit else spread(samples.choose, count // 5)
    fit = spread(samples.fit, count - len(choose))
    for layers in readers:
        if len(layers) > 1:
            _round_shared(graph, layers, plan, fit)
    single = [layers[0] for layers in readers if len(layers) == 1]
    fitter = _Fitter(graph, plan, fit, choose, statistics)
    # A sequence cannot be handed from one piece of a graph to the next. The layers after one keep the nearest values.
    with suppress(RunError), np.errstate(all="ignore"):
        for index, layer in enumerate(single):
            done(index, len(single))
            fitter.fit(layer)
    return plan


def _readers(graph: Graph, plan: QuantPlan) -> list[list[WeightedLayer]]:
    """The layers whose weights lose something to rounding. Those that share their integers are listed together."""
    readers: dict[Hashable, list[WeightedLayer]] = defaultdict(list)
    for op in graph.ops():
        if (quant := plan.constants.get(op.node, {}).get(_WEIGHT)) and WeightedLayer.fits(op):
            readers[op.inputs[_WEIGHT].name, WeightedLayer(op).layout, quant.dtype, quant.scale.tobytes()].append(
                WeightedLayer(op)
            )

    def is_inexact(layer: WeightedLayer) -> bool:
        quant, weights = plan.constants[layer.op.node][_WEIGHT], layer.op.inputs[_WEIGHT].value
        return bool(np.isfinite(weights).all()) and not holds_exactly(quant, weights)

    return [layers for layers in readers.values() if is_inexact(layers[0])]


def _places(layer: WeightedLayer, runs: int, random: np.random.Generator) -> Array:
    """Those to read in one of so many runs of the layer."""
    columns = layer.op.inputs[_WEIGHT].size // layer.op.output.shape[layer.channel_axis]
    wanted = min(max(_PLACES_A_COLUMN * columns, _FEWEST_PLACES), _MOST_OPERANDS // (columns * layer.groups))
    return np.sort(random.choice(layer.places, min(layer.places, math.ceil(max(wanted, 1) / runs)), replace=False))


def _round_shared(graph: Graph, layers: Sequence[WeightedLayer], plan: QuantPlan, samples: Sequence[Feeds]) -> None:
    """One rounding for all the layers, from what they read in the float model, so that one copy is stored."""
    by_operand = {layer.op.inputs[0].name: layer for layer in layers}
    stream, random, runs = Stream(graph, by_operand), np.random.default_rng(0), len(by_operand) * len(samples)
    read = ((by_operand[name], x) for feeds in samples for name, x in stream(feeds))
    operands = np.concatenate([layer.operands(x, _places(layer, runs, random)) for layer, x in read], 2)
    matrix = layers[0].matrix
    levels = levels_of(plan.constants[layers[0].op.node][_WEIGHT], matrix)
    with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
        weights = layers[0].weights(Correlations(operands, 0).rounded(matrix, levels) * levels.steps[..., None])
        if np.isfinite(weights).all():
            plan.values.update({layer.op.node: {_WEIGHT: weights} for layer in layers})


@dataclass
class _Observed:
    """One layer at some places of some samples."""

    operands: Array  # in the quantised model
    errors: Array  # what the float weights make of them falls short of the float model's results by this
    weights: Array  # of the places

    @property
    def sizes(self) -> Array:
        """The squared error at each place."""
        return np.asarray(np.einsum("gop,gop->p", self.errors, self.errors))

    def weigh(self, centre: Array, shift: Array) -> None:
        for values, mean in ((self.operands, centre), (self.errors, shift)):
            values -= mean
            values *= np.sqrt(self.weights)


class _Fitter:
    def __init__(
        self,
        graph: Graph,
        plan: QuantPlan,
        fit: Sequence[Feeds],
        choose: Sequence[Feeds],
        statistics: Mapping[str, TensorStatistics],
    ) -> None:
        self._plan, self._statistics, self._quantized = plan, statistics, write_qdq(graph, plan)
        self._fitting, samples = len(fit), [*fit, *choose]
        self._exact, self._rounded = Lockstep(graph, samples), Lockstep(self._quantized, samples)
        self._random = np.random.default_rng(0)

    def fit(self, layer: WeightedLayer) -> None:
        """Enters the layer's weights and bias in the plan, unless its operands are not finite."""
        op, matrix = layer.op, layer.matrix
        node = self._quantized.node(op.name)
        data = self._quantized.op(node).inputs[0].quant if node else None
        if data is None:
            return
        bias = self._bias(layer)
        seen, other = self._observe(layer, bias)
        centre = shift = np.zeros((1, 1, 1), np.float32)
        if bias is not None:  # it takes up the means, so the weights need not
            centre = (seen.operands @ seen.weights)[..., None] / seen.weights.sum()
            shift = _certain_mean(seen.errors * (seen.weights / seen.weights.mean()), self._fitting)
        for one in filter(None, (seen, other)):
            one.weigh(centre, shift)
        correlations = Correlations(seen.operands, data.step**2 / 12)
        if not np.isfinite(correlations.powers).all() or not np.isfinite(seen.errors).all():
            return
        change = correlations.refit(seen.errors, other.operands, other.errors) if other else None
        wanted = matrix if change is None else matrix + change

        quant = self._plan.constants[op.node][_WEIGHT]
        # The scale of the bias follows from that of the weights, and the bias must fit its int32 with room to spare.
        peaks = np.zeros(matrix.shape[:2]) if bias is None else np.abs(bias)
        finest = np.clip(peaks.reshape(-1) / (data.step * 2**30), quant.scale / 64, quant.scale)
        quant = search_scales(quant, wanted, correlations.powers, self._importance(layer), finest)
        levels = levels_of(quant, matrix)
        rounded = correlations.rounded(wanted, levels) * levels.steps[..., None]

        quants, values = {_WEIGHT: quant}, {_WEIGHT: layer.weights(rounded)}
        if bias is not None:
            corrected = bias + (shift + (matrix - rounded) @ centre)[..., 0]
            values[_BIAS] = corrected.reshape(op.inputs[_BIAS].shape if len(op.inputs) > _BIAS else -1)
        if bias is not None or len(op.inputs) > _BIAS:
            quants[_BIAS] = bias_parameters(data, quant)
        self._enter(layer, quants, values)

    def _bias(self, layer: WeightedLayer) -> Array | None:
        """The one to correct, by group and output. A Conv may be given one; for the others, toolchains do care."""
        op, shape = layer.op, (layer.groups, layer.op.output.shape[layer.channel_axis] // layer.groups)
        if len(op.inputs) <= _BIAS:
            return np.zeros(shape, np.float32) if op.type == "Conv" else None
        bias = op.inputs[_BIAS]
        is_plain = bias.size == math.prod(shape) and bias.shape[-1:] == (bias.size,) and op.attrs.get("beta", 1) == 1
        return bias.value.reshape(shape) if is_plain else None

    def _observe(self, layer: WeightedLayer, bias: Array | None) -> tuple[_Observed, _Observed | None]:
        """On the fitting samples, and on the choosing ones if there are any."""
        pairs = list(zip(self._rounded.operand(layer.op.name), self._exact.result(layer.op.name)))

        weights = self._place_weights(layer)

        def observed(runs: Sequence[tuple[Array, Array]]) -> _Observed:
            places = [_places(layer, self._fitting, self._random) for _ in runs]
            operands = np.concatenate([layer.operands(x, at) for (x, _), at in zip(runs, places)], 2)
            errors = np.concatenate([layer.results(y, at) for (_, y), at in zip(runs, places)], 2)
            errors -= layer.matrix @ operands + (0 if bias is None else bias[..., None])
            if bias is None and len(layer.op.inputs) > _BIAS:
                errors[:] = 0  # a bias of another form hides them
            return _Observed(operands, errors, weights[np.concatenate(places)])

        fitting, choosing = pairs[: self._fitting], pairs[self._fitting :]
        seen, other = observed(fitting), observed(choosing) if choosing else None
        # Where the ranges have clipped a huge value that hardly matters, the error must not decide for all places.
        sizes = seen.sizes
        if (sizes > 0).any():
            largest_usual = _OUTLYING * np.median(sizes[sizes > 0])
            for one in filter(None, (seen, other)):
                one.weights /= np.maximum(one.sizes / largest_usual, 1)
        return seen, other

    def _place_weights(self, layer: WeightedLayer) -> Array:
        """The root of each place's sensitivity, which is measured on few samples and would overfit as it is."""
        found = self._statistics.get(layer.op.output.name)
        if found is None or found.of_places is None or not found.of_places.any():
            return np.ones(layer.places, np.float32)
        roots = np.sqrt(found.of_places)
        return np.asarray(0.9 * roots / roots.mean() + 0.1)

    def _importance(self, layer: WeightedLayer) -> Array:
        """Of each output channel."""
        found = self._statistics.get(layer.op.output.name)
        if found is None or found.axis != layer.channel_axis or not found.sensitivity.any():
            return np.ones(layer.op.output.shape[layer.channel_axis])
        return np.asarray(found.sensitivity / found.sensitivity.mean() + 0.01)  # other samples may wake a dead channel

    def _enter(self, layer: WeightedLayer, quants: dict[int, QuantParams], values: dict[int, Array]) -> None:
        self._plan.constants[layer.op.node] |= quants
        self._plan.values[layer.op.node] = values
        graph, node = self._quantized, self._quantized.node(layer.op.name)
        assert node
        inputs, weights = [*node.inputs, ""][: max(len(node.inputs), max(values) + 1)], {}
        for position, value in values.items():
            inputs[position] = graph.fresh_name(f"{node.name}_fitted")
            stored = quants[position].dequantize(quants[position].quantize(value))
            weights[inputs[position]] = Weight(stored)
        graph.apply(Patch((node,), {replace(node, inputs=tuple(inputs)): graph.positions[node]}, weights))


def _certain_mean(errors: Array, samples: int) -> Array:
    """Each output's mean error, less the share of it that is likely chance, to judge by how the samples differ."""
    means = errors.reshape(*errors.shape[:2], samples, -1).mean(3)
    mean = means.mean(2, keepdims=True)
    chance = means.var(2).sum() / (samples - 1) if samples > 1 else errors.var(2).sum() / errors.shape[2]
    is_known = errors.shape[2] > 1 and mean.any()
    return np.asarray(mean * (max(0, 1 - chance / np.square(mean).sum()) if is_known else 0), np.float32)
