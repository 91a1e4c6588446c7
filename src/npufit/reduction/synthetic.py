"""Made-up values in the place of the user's secrets. They keep a tensor's sign and rough size, and no more."""

import math
import zlib
from collections.abc import Collection, Iterable
from typing import Literal

import numpy as np

from npufit.device.piece import Piece
from npufit.graph import Array, Graph
from npufit.reduction.secrets import StoredValues, secrets, with_values

# In the order in which they are tried. "extreme" is for a fault that needs an overflow, a zero or a NaN. "zeros" is
# for integers that are invalid when drawn at random, such as coordinates.
ValueStyle = Literal["typical", "extreme", "zeros"]
STYLES: tuple[ValueStyle, ...] = ("typical", "extreme", "zeros")
_EXTREME_SHARE = 0.25
_KEPT_BITS = 3  # of an extreme value, which is then known to within a quarter


def with_synthetic(
    candidate: Piece, tensors: Iterable[StoredValues] | None = None, style: ValueStyle = "typical"
) -> Piece | None:
    """The candidate with made-up values in `tensors`, or else in all its secrets. Scales must be given all or none.

    None when no such values exist, or they leave no sound model.
    """
    values = {}
    for stored in secrets(candidate) if tensors is None else tensors:
        if stored.constraint == "links":
            return None
        if style != "zeros" or (_is_integer(stored.array) and stored.role != "scale"):
            made_up = _like(stored, style)
            values[stored.name] = _like(stored, "typical") if np.array_equal(made_up, stored.array) else made_up
    return with_values(candidate, values | _bias_scales(candidate.graph, values))


def _like(stored: StoredValues, style: ValueStyle) -> Array:
    array, generator = stored.array, np.random.default_rng(zlib.crc32(stored.name.encode()))
    if array.dtype.kind == "O":
        return np.array([f"text{index}" for index in range(array.size)], object).reshape(array.shape)
    if array.dtype.kind == "b":
        return np.asarray(generator.random(array.shape) < 0.5)
    if stored.constraint == "distinct":  # a sparse tensor's coordinates may be given as flat indices
        return np.arange(len(np.atleast_1d(array)), dtype=array.dtype)
    if style == "zeros":
        return np.zeros_like(array)
    real = array.real.astype(np.float64)
    with np.errstate(all="ignore"):
        if stored.role == "scale":
            values = _zero_points(array, style) if _is_integer(array) else _scales(real, style)
        elif stored.role == "weight" and real.min() == real.max():
            values = np.full(array.shape, _rounded(real.max(), style))
        elif _is_integer(array):
            values = _integers(real, generator, is_quantized=array.itemsize == 1)
        else:
            values = _reals(real, generator)
        if style == "extreme" and stored.role != "scale":
            values = _with_extremes(np.asarray(values, np.float64), real, generator)
        return _fitted(np.asarray(values, np.float64), array.dtype)


def _reals(real: Array, generator: np.random.Generator) -> Array:
    """Random values of the same order of magnitude, so that later layers stay in range."""
    finite = real[np.isfinite(real)] if np.isfinite(real).any() else np.zeros(1)
    # No narrower than this, or the centre would give away the values of a tensor that hardly varies.
    spread = _rounded(max(finite.std(), abs(finite.mean()) / 4), "typical") or 1.0
    values = spread * (np.round(finite.mean() / spread) + generator.standard_normal(real.shape))
    # A variance, or what a Sqrt or a Log reads, must keep its sign.
    return np.asarray(np.abs(values) if finite.min() >= 0 else -np.abs(values) if finite.max() <= 0 else values)


def _integers(real: Array, generator: np.random.Generator, *, is_quantized: bool) -> Array:
    """Random integers between powers of two.

    They span the range of quantised values, and stay within that of indices, which must remain valid.
    """

    def bound(size: float) -> float:
        return 0.0 if size < 1 else 2.0 ** (math.frexp(size)[1] - (not is_quantized)) - is_quantized

    low = 1.0 if real.min() > 0 else -bound(-real.min())  # a divisor or a length is never 0
    high = -1.0 if real.max() < 0 else bound(real.max())
    return np.asarray(np.floor(generator.uniform(low, high + 1, real.shape)))


def _with_extremes(values: Array, real: Array, generator: np.random.Generator) -> Array:
    finite = real[np.isfinite(real)]
    sizes = np.abs(finite[finite != 0])
    ends = [finite.max(), finite.min(), finite[finite != 0][sizes.argmin()]] if sizes.size else []
    special = [one for one in (0.0, np.inf, -np.inf) if one in real] + [np.nan] * bool(np.isnan(real).any())
    extremes = list(dict.fromkeys([*(_rounded(end, "extreme") for end in ends), *special]))
    places = generator.permutation(values.size)[: max(len(extremes), int(values.size * _EXTREME_SHARE))]
    values.flat[places] = np.resize(extremes, len(places))
    return values


def _scales(real: Array, style: ValueStyle) -> Array:
    """Made-up scales. Equal ones stay equal, and channels still differ."""
    factors = np.random.default_rng(real.size).uniform(0.5, 1.5, real.shape) if real.min() != real.max() else 1.0
    return np.broadcast_to(_rounded(float(np.median(real)), style) * factors, real.shape)


def _zero_points(array: Array, style: ValueStyle) -> Array:
    middle = (sum(_limits(array.dtype)) + 1) // 2
    return np.full(
        array.shape, middle if style == "typical" else _rounded(float(np.median(array.astype(float))), style)
    )


def _bias_scales(graph: Graph, values: dict[str, Array]) -> dict[str, Array]:
    """Each bias's scale as the product of the operands' scales, which toolchains assume whatever the model says."""
    products = {}
    for op in graph.ops() if values else ():
        qdq_nodes = [tensor.qdq_node for tensor in op.inputs if tensor and tensor.qdq_node]
        names = [node.inputs[1] for node in qdq_nodes]
        if op.type in ("Conv", "ConvTranspose", "Gemm") and len(names) == 3 and _is_free(graph, names, values):
            data, weights, bias = (values[name] if name in values else graph.value(name) for name in names)
            if data.size == 1 and weights.size in (1, bias.size):
                products[names[2]] = np.resize(data * weights, bias.shape).astype(bias.dtype)
    return products


def _is_free(graph: Graph, scales: list[str], replaced: Collection[str]) -> bool:
    """Whether the last of these scales has to follow the others, and can."""
    is_stored = all(name in graph.weights or graph.producers[name].op == "Constant" for name in scales)
    return is_stored and scales[-1] not in scales[:-1] and any(name in replaced for name in scales)


def _rounded(value: float, style: ValueStyle) -> float:
    """The nearest power of two; or for "extreme" the next number of few bits away from 0."""
    if not value or not math.isfinite(value):
        return float(value)
    if style == "typical":
        return math.copysign(2.0 ** min(round(math.log2(abs(value))), 1023), value)
    fraction, exponent = math.frexp(abs(value))
    return math.copysign(float(np.ldexp(math.ceil(fraction * 2**_KEPT_BITS), exponent - _KEPT_BITS)), value)


def _fitted(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """The values in this type, without overflow."""
    if "int" in dtype.name:
        low, high = _limits(dtype)
        return np.asarray(np.clip(values, low, np.nextafter(high + 1.0, 0))).astype(dtype)
    while (overflows := np.isfinite(values) & (values != 0) & ~np.isfinite(values.astype(dtype))).any():
        values = np.where(overflows, np.trunc(values / 2), values)
    return values.astype(dtype)


def _limits(dtype: np.dtype[np.generic]) -> tuple[int, int]:
    """The range of an integer type. np.iinfo knows no 4-bit types."""
    count = 1 << int(dtype.name.partition("int")[2])
    return (0, count - 1) if dtype.name.startswith("u") else (-count // 2, count // 2 - 1)


def _is_integer(array: Array) -> bool:
    return "int" in array.dtype.name
