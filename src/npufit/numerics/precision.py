"""How finely a tensor is stored: by the model's quantisation parameters, or as the device's values show it."""

import numpy as np

from npufit.graph import Array, Graph, QuantParams
from npufit.graph.node import FLOAT16_MAX
from npufit.graph.op_types import MOVES
from npufit.graph.operators import is_qdq_node
from npufit.graph.quantization import quant_of
from npufit.numerics.measures import SAMPLE_SIZE, sample
from npufit.numerics.tolerances import CLEARLY_MORE, ROUNDING
from npufit.rules.schema import Precision

ENOUGH_LEVELS = 8  # different values, to show a grid
_MOST_STEPS = 70_000  # a little more than 16 bits span
_FLOAT32_EXPONENT, _LEAST_NORMAL_FLOAT16 = np.uint32(0x7F800000), np.float32(2**-14)
FINEST_FIRST: tuple[Precision, ...] = ("float32", "float16", "int16", "int8")


def stated_params(graph: Graph, name: str) -> QuantParams | None:
    """The quantisation parameters of the integers that `name` holds, was made from, or is turned into at once."""
    producer, readers = graph.producers.get(name), graph.consumers(name)
    quant = None
    if producer and is_qdq_node(graph, producer):
        quant = quant_of(graph, producer)
    elif producer and graph.op(producer).form:
        quant = graph.op(producer).output.packed
    elif readers and all(is_qdq_node(graph, reader) for reader in readers) and name not in graph.output_set:
        quant = quant_of(graph, readers[0])
    elif producer and producer.op in MOVES and graph.type(name).dtype in ("int8", "uint8"):
        while (earlier := graph.producers.get(producer.inputs[0])) and earlier.op in MOVES:
            producer = earlier
        quant = stated_params(graph, producer.inputs[0])
        quant = quant if quant and quant.axis is None else None
    return quant if quant and quant.dtype.kind in "iu" and not quant.block_size and quant.step > 0 else None


def output_step(graph: Graph, name: str) -> float | None:
    """The step of a float tensor that comes straight from a DQ node."""
    last = graph.producers.get(name)
    return quant_of(graph, last).step if last and last.op == "DequantizeLinear" and is_qdq_node(graph, last) else None


def as_float16(values: Array) -> Array:
    """The nearest values that float16 holds, in their own type. Those beyond its range are undefined.

    NumPy's cast is many times slower, above all on tiny values.
    """
    if values.dtype != np.float32:
        return values.astype(np.float16).astype(values.dtype)
    # Adding a number whose last bit is float16's step makes the sum round there.
    powers = np.asarray(values.view(np.uint32) & _FLOAT32_EXPONENT).view(np.float32)
    large = np.maximum(powers, _LEAST_NORMAL_FLOAT16) * np.float32(1.5 * 2**13)
    return np.asarray(np.copysign(values + large - large, values))


def found_step(values: Array) -> tuple[float, int]:
    """The step of the even grid that holds all the values, or 0; and how many levels show it."""
    levels = np.unique(sample(values))
    if levels.size < 24 and values.size > SAMPLE_SIZE:
        levels = np.unique(values)
    levels = levels[np.isfinite(levels)].astype(np.float64)
    if levels.size < 2:
        return 0.0, levels.size
    gaps = np.sort(np.diff(levels))
    blur = 2.5e-7 * float(np.abs(levels).max())  # float32 holds a level no better than this
    if gaps[-1] <= blur:
        return 0.0, 1
    gaps = gaps[gaps > blur]
    # With few levels, no two need be neighbours.
    for parts in range(1, 2 if levels.size > 64 else 33):
        step = gaps[0] / parts
        if levels[-1] - levels[0] > step * (_MOST_STEPS if parts == 1 else 256):
            break
        near = gaps[gaps < 16.5 * gaps[0]]
        step = near.sum() / np.rint(near / step).sum()
        counts = gaps / step
        if np.abs(counts - np.rint(counts)).max() < 0.01 + min(0.1, 4 * blur / step):
            return float(step), levels.size
    return 0.0, levels.size


def fits_half(values: Array) -> bool:
    """Whether every value is a float16."""
    some = sample(values)
    some = some[np.abs(some) < FLOAT16_MAX]
    return bool(some.any()) and np.array_equal(some.astype(np.float16), some)


def in_real_numbers(values: Array, quant: QuantParams | None) -> Array:
    """Integers dequantised, if they have parameters, and float16 widened. Anything else stays as it is."""
    array = np.asarray(values)
    if quant and array.dtype.kind in "iu":
        array = quant.dequantize(array)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=FINEST_FIRST.index)


def coarser_than(precision: Precision) -> tuple[Precision, ...]:
    return FINEST_FIRST[FINEST_FIRST.index(precision) + 1 :]


def likeliest(usual: Precision | None) -> Precision:
    """The precision behind floats that lie on no grid: the target's, or float16, since 8 bits would have left one."""
    return usual or "float16"


def is_above(error: float, other: float, precision: Precision, times: float = CLEARLY_MORE) -> bool:
    """Whether one error is clearly larger than another, or with `times=FAR_MORE` of another order."""
    return error > times * other + ROUNDING[precision].negligible
