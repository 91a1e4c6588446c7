"""Every kind of normalisation, whether one operator or spelt out, in each of the other forms."""

import math
from dataclasses import dataclass

import numpy as np

from npufit.graph import Op, Shape, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import FLOAT16_TINY, plus_epsilon, uniform_value
from npufit.rewrites.identities.shared.moments import NORM_PARTS, spelt_out_norm
from npufit.rewrites.identities.shared.permuting import Lines, plane
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, require, rewrite

_RMS = ("RMSNormalization", "SimplifiedLayerNormalization")
_NORMS = ("LayerNormalization", "InstanceNormalization", "GroupNormalization", *_RMS)
_SKIPS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_NEGLIGIBLE = 1e-30
_MAX_SQUARES = 16
_ANY_FORM = (*_NORMS, *NORM_PARTS)


@dataclass(frozen=True)
class _Norm:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, with the statistics taken over `axes` of `x`."""

    x: Tensor
    axes: tuple[int, ...]
    epsilon: float
    is_centred: bool
    shape: Shape  # of the result, to which the scale and bias broadcast
    scale: Tensor | None
    bias: Tensor | None

    def finished(self, g: Builder, plain: Tensor) -> Tensor:
        return g.affine(g.reshape(plain, self.shape), self.scale, self.bias)


@rewrite(*_ANY_FORM, "LpNormalization", grade=Grade.ROUNDING)
def norm_to_usual_chain(op: Op, g: Builder) -> Tensor:
    """Any normalisation = ReduceMean, Sub, Pow, ReduceMean, Add, Sqrt, Div over the last axis, which vendors fuse"""
    norm = _norm(op, g)
    lines, x = _along_last_axis(g, norm)
    return norm.finished(g, lines.restored(g.slice(_usual_chain(g, x, norm.epsilon), -1, 0, lines.length)))


@rewrite(*_ANY_FORM, "LpNormalization", grade=Grade.ROUNDING)
def norm_to_layer_norm(op: Op, g: Builder) -> Tensor:
    """Any normalisation = LayerNormalization over the last axis; an RMS norm of x is half of that of [x, -x]"""
    norm = _norm(op, g)
    is_plain = op.type == "LayerNormalization" and len(norm.axes) == 1 and len(op.variables) == 1
    require(not is_plain, "it has that form already")
    lines, x = _along_last_axis(g, norm)
    length, weights = x.shape[-1], [one for one in (norm.scale, norm.bias) if one]
    is_trailing = norm.x.shape == norm.shape and norm.axes[0] + len(norm.axes) == norm.x.rank
    line = norm.shape[norm.axes[0] :]
    are_lines = all(one.is_constant and one.size == length and one.shape[-len(line) :] == line for one in weights)
    is_inside = is_trailing and are_lines and norm.is_centred
    scale = g.reshape(norm.scale, (length,)) if is_inside and norm.scale else np.ones(length)
    bias = g.reshape(norm.bias, (length,)) if is_inside and norm.bias else np.zeros(length)
    result = g.op("LayerNormalization", x, scale, bias, axis=-1, epsilon=norm.epsilon)
    result = lines.restored(g.slice(result, x.rank - 1, 0, lines.length))
    return result if is_inside else norm.finished(g, result)


@rewrite(*_NORMS, "ReduceMean", "Sqrt", grade=Grade.ROUNDING)
def norm_to_instance_norm(op: Op, g: Builder) -> Tensor:
    """Any centred normalisation = InstanceNormalization of a 4-D view, with the scale and bias after it"""
    norm = _norm(op, g)
    require(norm.is_centred, "it does not subtract the mean")
    is_plain = op.type == "InstanceNormalization" and len(op.variables) == 1
    require(not (is_plain and norm.x.rank == 4 and norm.x.shape[0] == 1), "it has that form already")
    lines = Lines(g, norm.x, norm.axes)
    ones = np.ones(lines.count)
    plain = g.op("InstanceNormalization", lines.as_planes(), ones, 0 * ones, epsilon=norm.epsilon)
    return norm.finished(g, lines.restored(plain))


@rewrite(*_ANY_FORM, grade=Grade.ROUNDING)
def norm_to_products(op: Op, g: Builder) -> Tensor:
    """Any normalisation = d * Reciprocal(Sqrt(mean(d * d) + epsilon)), with d = x - mean(x), in x's own layout"""
    norm = _norm(op, g)
    centred = _centred(g, norm)
    variance = g.op("ReduceMean", g.mul(centred, centred), axes=norm.axes, keepdims=1)
    return norm.finished(g, g.mul(centred, g.op("Reciprocal", g.op("Sqrt", plus_epsilon(g, variance, norm.epsilon)))))


@rewrite(*_ANY_FORM, grade=Grade.ROUNDING, needs_evidence=True)
def norm_within_range(op: Op, g: Builder) -> Tensor:
    """Any normalisation = the same of x divided by its largest size, so that no square leaves fp16's range"""
    norm = _norm(op, g, even_our_own=True)
    centred = _centred(g, norm)
    # No smaller than the root of epsilon, so that epsilon's share is at most 1 and is not lost as a subnormal.
    floor = max(math.sqrt(norm.epsilon), FLOAT16_TINY)
    peak = g.op("Max", g.op("ReduceMax", g.op("Abs", centred), axes=norm.axes, keepdims=1), floor)
    unit, guard = g.op("Div", centred, peak), g.op("Div", math.sqrt(norm.epsilon), peak)
    variance = g.op("ReduceMean", g.mul(unit, unit), axes=norm.axes, keepdims=1)
    return norm.finished(g, g.op("Div", unit, g.op("Sqrt", g.add(variance, g.mul(guard, guard)))))


@rewrite("Sqrt", grade=Grade.ROUNDING)
def magnitude_to_norm(op: Op, g: Builder) -> Tensor:
    """Sqrt(a * a + b * b + c) = v . (v / |v|) for v = [a, b, Sqrt(c)], where a fused layer norm gives v / |v|"""
    shape = (1, 1, *plane(op.output.size))
    sides = [g.reshape(side, shape) for side in _squared_terms(g, op.inputs[0])]
    require(any(not side.is_constant for side in sides) and len(sides) > 1, "it is not the root of a sum of squares")
    vector = g.concat(sides, 1)
    lines = Lines(g, g.concat([vector, g.negated(vector)], 1), [1])
    direction = g.slice(lines.restored(_usual_chain(g, lines.along_width(), _NEGLIGIBLE)), 1, 0, len(sides))
    total = g.conv(g.mul(vector, direction), np.full((1, len(sides), 1, 1), len(sides) ** -0.5))
    return g.reshape(total, op.output.shape)


@rewrite(*_SKIPS, grade=Grade.ROUNDING)
def unfuse_skip_norm(op: Op, g: Builder) -> list[Tensor]:
    """SkipLayerNormalization(x, skip) = the normalisation of x + skip + bias"""
    is_centred = op.type == "SkipLayerNormalization"
    used = [index for index, name in enumerate(op.node.outputs) if name and op.graph.is_used(name)]
    require(not {1, 2} & set(used), "its statistics are read too")
    total = g.affine(g.add(op.inputs[0], op.inputs[1]), offset=op.input(4 if is_centred else 3))
    result = _fused_tail(op, g, total, op.inputs[2], op.input(3) if is_centred else None, is_centred=is_centred)
    return [total if index == 3 else result for index, name in enumerate(op.node.outputs) if name]


@rewrite("EmbedLayerNormalization", grade=Grade.ROUNDING)
def unfuse_embed_norm(op: Op, g: Builder) -> list[Tensor]:
    """EmbedLayerNormalization = the normalisation of the sum of the Gathered word, position and segment rows"""
    words, segments, word_rows, position_rows, segment_rows, scale, bias, mask, positions = map(op.input, range(9))
    if not (words and word_rows and position_rows and scale):
        raise Declined("it lacks an operand")
    batch, length = words.shape
    total = g.add(g.op("Gather", word_rows, words), g.op("Gather", position_rows, positions or np.arange(length)))
    if segments and segment_rows:
        total = g.add(total, g.op("Gather", segment_rows, segments))
    if mask:
        unmasked = g.op("ReduceSum", g.cast(g.op("Equal", mask, 1), mask.dtype), axes=[1], keepdims=0)
    else:
        unmasked = g.constant(np.zeros(batch, np.int32))
    results = _fused_tail(op, g, total, scale, bias, is_centred=True), unmasked, total
    return [result for result, name in zip(results, op.node.outputs) if name]


def _fused_tail(op: Op, g: Builder, x: Tensor, scale: Tensor, bias: Tensor | None, *, is_centred: bool) -> Tensor:
    """The normalisation over the last axis in which ONNX Runtime's fused operators end."""
    epsilon = op.attrs.get("epsilon", 1e-12)
    if is_centred and g.opset >= 17:
        return g.op("LayerNormalization", x, scale, bias, axis=-1, epsilon=epsilon)
    return g.affine(_usual_chain(g, x, epsilon, is_centred=is_centred), scale, bias)


def _norm(op: Op, g: Builder, *, even_our_own: bool = False) -> _Norm:
    if op.type == "LpNormalization":
        x, axis = op.inputs[0], op.attrs["axis"]
        require(op.attrs["p"] == 2 and x.size and x.rank, "it does not divide by a root of squares")
        return _Norm(x, (axis,), _NEGLIGIBLE, False, x.shape, g.constant(x.shape[axis] ** -0.5, x.dtype), None)
    if op.type not in _NORMS:
        region, found = spelt_out_norm(op)
        if found.is_centred and not even_our_own:  # an RMS norm is also spelt out when the opset is lowered
            region.require_original()
        g.absorb(*region.members)
        x, axes = region.source, found.axes
        if found.scale.size == found.bias.size == 1:
            x, axes = _before_merging(g, x, axes)
        scale = None if (found.scale == 1).all() else g.constant(found.scale, x.dtype)
        bias = g.constant(found.bias, x.dtype) if found.bias.any() else None
        return _Norm(x, axes, found.epsilon, found.is_centred, x.shape, scale, bias)
    require(len(op.outputs) == 1, "it gives its statistics too")
    x, epsilon, weights = op.inputs[0], op.attrs.get("epsilon", 1e-5), [op.input(1), op.input(2)]
    require(x.size and (x.rank > 2 or op.type != "InstanceNormalization"), "the tensor is empty, or has no plane")
    if op.type in ("LayerNormalization", *_RMS):
        axes = tuple(range(op.attrs.get("axis", x.rank - 1), x.rank))
        return _Norm(x, axes, epsilon, op.type not in _RMS, x.shape, *weights)
    channels, groups = x.shape[1], op.attrs.get("num_groups")
    # Before opset 21 a group norm has one scale a group.
    columns = [one and g.expand(g.reshape(one, (-1, 1)), (one.size, channels // one.size)) for one in weights]
    scale, bias = (one and g.reshape(one, (channels, *(1,) * (x.rank - 2))) for one in columns)
    view = g.reshape(x, (1, x.shape[0], groups, -1)) if groups else x
    return _Norm(view, (3,) if groups else tuple(range(2, x.rank)), epsilon, True, x.shape, scale, bias)


def _before_merging(g: Builder, x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
    """The tensor and axes before a Reshape that merges all rows, as Keras writes it. Absorbs it and its inverse."""
    merging, parting = x.producer, g.last.only_consumer
    if not (merging and parting and merging.type == parting.type == "Reshape"):
        return x, axes
    source = merging.inputs[0]
    long_axes = [axis for axis in range(x.rank) if x.shape[axis] > 1]
    is_last_axis = [axis for axis in long_axes if axis in axes] == long_axes[-1:] and x.size > 1
    if not is_last_axis or source.shape[-1:] != (x.shape[long_axes[-1]],) or parting.output.shape != source.shape:
        return x, axes
    g.absorb(merging, parting)
    return source, (source.rank - 1,)


def _squared_terms(g: Builder, total: Tensor) -> list[Tensor]:
    """The tensors whose squares add up to `total`. Absorbs the operators that square and add them."""
    terms, sides = [total], []
    for term in terms:
        op, value = term.producer, uniform_value(term)
        if value is not None and value >= 0:
            sides.append(g.constant(np.full(total.shape, math.sqrt(value)), total.dtype))
            continue
        if op is None or not op.only_consumer or term.shape != total.shape or len(terms) > _MAX_SQUARES:
            raise Declined("it is not the root of a sum of squares")
        g.absorb(op)
        if op.type == "Add":
            terms += op.inputs
            continue
        is_square = op.type == "Pow" and uniform_value(op.inputs[1]) == 2 and op.inputs[0].shape == total.shape
        require(is_square or (op.type == "Mul" and len({x.root for x in op.inputs}) == 1), "it adds more than squares")
        sides.append(op.inputs[0])
    return sides


def _along_last_axis(g: Builder, norm: _Norm) -> tuple[Lines, Tensor]:
    """The lines on the last axis. Those of an RMS norm are followed by their negatives, which makes each mean zero."""
    lines = Lines(g, norm.x, norm.axes)
    x = norm.x if norm.axes == (norm.x.rank - 1,) and norm.x.rank <= 4 else lines.along_width()
    return lines, x if norm.is_centred else g.concat([x, g.negated(x)], x.rank - 1)


def _centred(g: Builder, norm: _Norm) -> Tensor:
    return g.minus(norm.x, g.op("ReduceMean", norm.x, axes=norm.axes, keepdims=1)) if norm.is_centred else norm.x


def _usual_chain(g: Builder, x: Tensor, epsilon: float, *, is_centred: bool = True) -> Tensor:
    """Normalises over the last axis, in the operators that vendors fuse."""
    x = g.op("Sub", x, g.op("ReduceMean", x, axes=[x.rank - 1], keepdims=1)) if is_centred else x
    variance = g.op("ReduceMean", g.op("Pow", x, 2), axes=[x.rank - 1], keepdims=1)
    return g.op("Div", x, g.op("Sqrt", plus_epsilon(g, variance, epsilon)))


@rewrite("LpNormalization", grade=Grade.ROUNDING)
def lp_norm_to_primitives(op: Op, g: Builder) -> Tensor:
    """LpNormalization(x) = x / sum(|x|) or x / Sqrt(sum(x * x)); a line of zeros stays zero"""
    x, axes = op.inputs[0], [op.attrs["axis"]]
    # Dividing by the peak first keeps squares inside fp16's range, and leaves a sum of at least 1 unless all is zero.
    peak = g.op("ReduceMax", g.op("Abs", x), axes=axes, keepdims=1)
    is_empty = g.op("Relu", g.add(g.op("Floor", g.negated(peak)), 1))
    unit = g.op("Div", x, g.add(peak, is_empty))
    terms = g.op("Abs", unit) if op.attrs["p"] == 1 else g.mul(unit, unit)
    total = g.add(g.op("ReduceSum", terms, axes=axes, keepdims=1), is_empty)
    return g.op("Div", unit, total if op.attrs["p"] == 1 else g.op("Sqrt", total))


@rewrite("LpNormalization", grade=Grade.ROUNDING)
def lp_norm_to_reduction(op: Op, g: Builder) -> Tensor:
    """LpNormalization(x) = x / n, with n = ReduceL1(x) or ReduceL2(x), or 1 where that is 0"""
    x = op.inputs[0]
    size = g.op(f"ReduceL{op.attrs['p']}", x, axes=[op.attrs["axis"]], keepdims=1)
    return g.op("Div", x, g.op("Where", g.op("Greater", size, 0), size, 1))


@rewrite("MeanVarianceNormalization", grade=Grade.ROUNDING)
def mean_variance_norm_to_primitives(op: Op, g: Builder) -> Tensor:
    """MeanVarianceNormalization(x) = d / (Sqrt(mean(d * d)) + 1e-9), with d = x - mean(x)"""
    x, axes = op.inputs[0], op.attrs["axes"]
    centred = g.minus(x, g.op("ReduceMean", x, axes=axes, keepdims=1))
    deviation = g.op("Sqrt", g.op("ReduceMean", g.mul(centred, centred), axes=axes, keepdims=1))
    return g.op("Div", centred, plus_epsilon(g, deviation, 1e-9))


@rewrite("LRN", grade=Grade.ROUNDING)
def lrn_to_conv(op: Op, g: Builder) -> Tensor:
    """LRN(x) = x * Pow(a banded 1x1 Conv of x * x, -beta)"""
    x, size = op.inputs[0], op.attrs["size"]
    channels = np.arange(x.shape[1])
    distance = channels[None, :] - channels[:, None]
    band = (distance >= -((size - 1) // 2)) & (distance <= size // 2)
    shrunk = g.mul(x, math.sqrt(abs(op.attrs["alpha"]) / size))  # before the square, for the sake of fp16
    weight = band.reshape(*band.shape, *(1,) * (x.rank - 2)) * math.copysign(1, op.attrs["alpha"])
    divisor = g.conv(g.mul(shrunk, shrunk), weight, np.full(len(band), op.attrs["bias"]))
    return g.mul(x, g.op("Pow", divisor, -op.attrs["beta"]))


@rewrite("LRN", grade=Grade.ROUNDING)
def lrn_to_pool(op: Op, g: Builder) -> Tensor:
    """LRN(x) = x / Pow(bias + alpha * an AveragePool of x * x along the channels, beta)"""
    x, size = op.inputs[0], op.attrs["size"]
    squares = g.reshape(g.mul(x, x), (1, *x.shape[:2], -1))
    padded = g.op("Pad", squares, pads=(0, 0, (size - 1) // 2, 0, 0, 0, size // 2, 0))
    mean = g.reshape(g.op("AveragePool", padded, kernel_shape=(size, 1)), x.shape)
    return g.op("Div", x, g.op("Pow", g.affine(mean, op.attrs["alpha"], op.attrs["bias"]), op.attrs["beta"]))
