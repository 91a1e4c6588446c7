"""Features of one tensor. Rules reach them through a prefix such as `in0.` or `any_tensor.`."""

import itertools
import math

import numpy as np

from npufit.graph.features.folding import neutral_operand
from npufit.graph.features.registry import tensor_feature
from npufit.graph.node import Shape, UnknownError
from npufit.graph.op_types import PRODUCTS
from npufit.graph.operators import Tensor, is_qdq_node
from npufit.graph.quantization import quant_of
from npufit.graph.work import stored_bytes


def _size_from_end(tensor: Tensor, position: int) -> int:
    return tensor.shape[-position] if tensor.rank >= position else 1


@tensor_feature
def rank(tensor: Tensor) -> int:
    """Number of axes."""
    return tensor.rank


@tensor_feature
def trimmed_rank(tensor: Tensor) -> int:
    """Number of axes after dropping leading 1s."""
    return len(list(itertools.dropwhile(lambda size: size == 1, tensor.shape)))


@tensor_feature
def long_axes(tensor: Tensor) -> int:
    """Number of axes longer than 1."""
    return sum(size > 1 for size in tensor.shape)


@tensor_feature
def shape(tensor: Tensor) -> Shape:
    """All dimensions."""
    return tensor.shape


@tensor_feature
def static(tensor: Tensor) -> bool:
    """Whether every dimension is known before the model runs."""
    return tensor.type.shape is not None


@tensor_feature
def elements(tensor: Tensor) -> int:
    """Number of values."""
    return tensor.size


@tensor_feature
def byte_size(tensor: Tensor) -> int:
    """Size in memory, as integers when it is quantised."""
    return stored_bytes(tensor) or tensor.size


@tensor_feature
def longest(tensor: Tensor) -> int:
    """The largest dimension."""
    return max(tensor.shape, default=1)


@tensor_feature
def batch(tensor: Tensor) -> int:
    """Size of the first axis; 1 below rank 2."""
    return tensor.shape[0] if tensor.rank > 1 else 1


@tensor_feature
def depth(tensor: Tensor) -> int:
    """Size of axis -3; 1 when there is none."""
    return _size_from_end(tensor, 3)


@tensor_feature
def height(tensor: Tensor) -> int:
    """Size of axis -2; 1 when there is none."""
    return _size_from_end(tensor, 2)


@tensor_feature
def width(tensor: Tensor) -> int:
    """Size of axis -1; 1 when there is none."""
    return _size_from_end(tensor, 1)


@tensor_feature
def channel_elements(tensor: Tensor) -> int:
    """Number of values in one channel of one sample: the product of the axes after the first two."""
    return math.prod(tensor.shape[2:])


@tensor_feature
def plane(tensor: Tensor) -> int:
    """Height times width."""
    return height(tensor) * width(tensor)


@tensor_feature
def dtype(tensor: Tensor) -> str:
    """Element type as NumPy names it; that of the real values when it is quantised."""
    return "container" if tensor.type.container else tensor.dtype.name


@tensor_feature
def constant(tensor: Tensor) -> bool:
    """Whether its value is known before the model runs, stored or computed."""
    return tensor.is_constant


@tensor_feature
def stored(tensor: Tensor) -> bool:
    """Whether it is a weight or a Constant node, so that it is constant even to a compiler that folds nothing."""
    producer = tensor.graph.producers.get(tensor.root)
    return tensor.is_constant and (producer is None or producer.op == "Constant")


@tensor_feature
def values(tensor: Tensor) -> tuple[float, ...] | None:
    """A constant's lowest and highest value; `min` and `max` then bound all of its values."""
    return (float(tensor.value.min()), float(tensor.value.max())) if tensor.is_constant and tensor.size else None


@tensor_feature
def value(tensor: Tensor) -> float | None:
    """The value of a constant whose elements are all the same."""
    bounds = values(tensor)
    return bounds[0] if bounds and bounds[0] == bounds[1] else None


@tensor_feature
def quantized(tensor: Tensor) -> bool:
    """Whether it is held as integers with a scale."""
    return tensor.in_integers


@tensor_feature
def code_type(tensor: Tensor) -> str | None:
    """Type of its integer values, such as int8 or uint8."""
    return None if (dtype := tensor.code_type) is None else dtype.name


@tensor_feature
def per_channel(tensor: Tensor) -> bool:
    """Whether it has more than one scale."""
    if (plan := tensor.graph.source.planned) and tensor.is_constant and tensor.in_integers:
        return plan.per_channel and any(node.op in PRODUCTS for node in tensor.graph.consumers(tensor.name))
    return tensor.quant is not None and tensor.quant.axis is not None


@tensor_feature
def block_size(tensor: Tensor) -> int | None:
    """How many values along one axis share a scale, when it is quantised in blocks."""
    return (tensor.quant.block_size or None) if tensor.quant else None


@tensor_feature
def largest_block_factor(tensor: Tensor) -> int | None:
    """The largest of its blocks' scales, when those are themselves stored as integers with a scale for each channel."""
    scales = tensor.graph.producers.get(tensor.qdq_node.inputs[1]) if tensor.qdq_node and block_size(tensor) else None
    return int(tensor.graph.value(scales.inputs[0]).max()) if scales and scales.op == "DequantizeLinear" else None


@tensor_feature
def zero_point(tensor: Tensor) -> int | None:
    """Its zero point, when it has a single one."""
    return int(tensor.quant.zero_point) if tensor.quant and tensor.quant.axis is None else None


@tensor_feature
def step(tensor: Tensor) -> float | None:
    """Its scale, when it has a single one."""
    if tensor.in_integers and not tensor.is_quantized:
        raise UnknownError("its range is not chosen yet")
    return tensor.quant.step if tensor.quant and tensor.quant.axis is None else None


@tensor_feature
def step_ratio(tensor: Tensor) -> float | None:
    """Its scale over the one before, when codes of its type were only rounded again, or had 0 added."""
    graph, own = tensor.graph, tensor.quant
    rounding = graph.producers.get(tensor.qdq_node.inputs[0]) if tensor.qdq_node else None
    if own is None or rounding is None or rounding.op != "QuantizeLinear":
        return None
    writer = graph.producers.get(rounding.inputs[0])
    if writer is None or writer.op not in ("Add", "DequantizeLinear"):
        return None
    if writer.op == "Add":
        before = graph.op(writer).variables[0].quant if neutral_operand(graph.op(writer)) else None
    else:
        before = quant_of(graph, writer) if is_qdq_node(graph, writer) else None
    if before is None or before.dtype != own.dtype or (before.axis, own.axis) != (None, None):
        return None
    return own.step / before.step


@tensor_feature
def can_be_negative(tensor: Tensor) -> bool:
    """False only when it is quantised and its range holds nothing below zero."""
    if tensor.in_integers and not tensor.is_quantized:
        raise UnknownError("its range is not chosen yet")
    return tensor.quant is None or tensor.quant.range[0] < 0


@tensor_feature
def graph_input(tensor: Tensor) -> bool:
    """Whether it is an input of the model, Q and DQ aside."""
    return tensor.is_graph_input


@tensor_feature
def graph_output(tensor: Tensor) -> bool:
    """Whether it is an output of the model, Q and DQ aside."""
    return tensor.is_graph_output


@tensor_feature
def dynamic_in_file(tensor: Tensor) -> bool:
    """Whether it is a model input with a symbolic dimension in the file, the batch included."""
    return tensor.root in tensor.graph.source.dynamic_inputs


@tensor_feature
def readers(tensor: Tensor) -> int:
    """Number of operators that read it."""
    return len(tensor.consumers)


@tensor_feature
def name_length(tensor: Tensor) -> int:
    """Characters in its name."""
    return len(tensor.name)


@tensor_feature
def empty(tensor: Tensor) -> bool:
    """Whether one of its dimensions is known to be 0."""
    return 0 in (tensor.type.dims or ())


@tensor_feature
def counts_up(tensor: Tensor) -> bool:
    """Whether it is a constant run of consecutive numbers, such as 3, 4, 5."""
    return tensor.is_constant and bool(np.all(np.diff(tensor.value.reshape(-1)) == 1))
