"""Features of number formats: what is quantised, and what it weighs."""

import numpy as np

from npufit.graph.features.registry import op_feature, tensor_feature
from npufit.graph.node import FLOAT16_MAX
from npufit.graph.op_types import MOVES
from npufit.graph.operators import Op, Tensor
from npufit.graph.quantization import integer_form

_LONGEST_LOOK_BACK = 16
_CLAMPS = ("Relu", "Clip")


def _is_quantized_after_clamp(op: Op) -> bool:
    clamp = op.only_consumer
    lacks_only_its_q = all(tensor.is_quantized for tensor in op.variables) and not op.output.is_quantized
    return lacks_only_its_q and clamp is not None and clamp.type in _CLAMPS and clamp.output.is_quantized


@op_feature()
def quantized_with_activation(op: Op) -> bool:
    """Whether it is half of a pair, an operator and a Relu or Clip, that is quantised only before and after both."""
    before = op.inputs[0].producer if op.type in _CLAMPS else None
    return _is_quantized_after_clamp(op) or (before is not None and _is_quantized_after_clamp(before))


@op_feature()
def float_constant(op: Op) -> bool:
    """Whether a constant operand is left in float. The bias of a Conv or Gemm does not count."""
    operands = op.inputs[:2] if op.type in ("Conv", "ConvTranspose", "Gemm") else op.inputs
    return any(tensor.is_constant and not tensor.in_integers and tensor.is_float for tensor in operands)


@op_feature()
def live_elements(op: Op) -> int:
    """Number of values in its run-time operands and results together."""
    return sum({tensor.root: tensor.size for tensor in (*op.variables, *op.outputs)}.values())


@tensor_feature
def exceeds_float16(tensor: Tensor) -> bool:
    """Whether it is a float constant with a finite value that float16 cannot hold."""
    if not tensor.is_constant or tensor.in_integers or not tensor.is_float or not tensor.size:
        return False
    values = tensor.value
    if values.min() >= -FLOAT16_MAX and values.max() <= FLOAT16_MAX:
        return False
    return bool(np.any(np.isfinite(values) & (np.abs(values) > FLOAT16_MAX)))


@tensor_feature
def moved_codes(tensor: Tensor) -> bool:
    """Whether it holds the integer values of a Q node or a QOperator, as they are or after moves that know no scale."""
    graph, name = tensor.graph, tensor.name
    for _ in range(_LONGEST_LOOK_BACK):
        node = graph.producers.get(name)
        if node is None or node.op not in MOVES:
            return node is not None and (node.op == "QuantizeLinear" or integer_form(node) is not None)
        name = node.inputs[0]
    return False


@op_feature()
def float64_io(op: Op) -> bool:
    """Whether it reads a float64 model input or writes a float64 model output."""
    if not any(tensor.type.dtype == np.float64 for tensor in (*op.inputs, *op.outputs)):
        return False
    results = [*op.outputs, *(reader.output for reader in op.consumers if reader.type == "Identity")]
    ends = [*(one for one in op.inputs if one.is_graph_input), *(one for one in results if one.is_graph_output)]
    return any(tensor.type.dtype == np.float64 for tensor in ends)


@op_feature()
def beside_inner_float64(op: Op) -> bool:
    """Whether it shares a static float64 tensor with a standard operator of which `float64_io` does not hold."""

    def is_static_float64(tensor: Tensor) -> bool:
        return tensor.type.dtype == np.float64 and tensor.type.shape is not None

    before = (tensor.producer for tensor in filter(is_static_float64, op.inputs))
    after = (reader for tensor in filter(is_static_float64, op.outputs) for reader in tensor.consumers)
    return any(other and not other.node.domain and not float64_io(other) for other in (*before, *after))
