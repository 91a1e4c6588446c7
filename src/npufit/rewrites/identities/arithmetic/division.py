"""Division and Log for a chip that has activation tables and multipliers, but no Div, Reciprocal, Pow or Log.

For large u, Asinh(u) approaches log(2u), so 2K * Exp(-Asinh(K * b)) is close to 1 / b. One step of Newton's method
then squares its error, and in 8 bits also takes out most of what rounding did to the logarithm.
"""

import math

import numpy as np

from npufit.graph import Op, Tensor
from npufit.graph.op_types import MOVES
from npufit.rewrites.builder import Builder
from npufit.rewrites.registry import Grade, require, rewrite

_SMALLEST_ARGUMENT = 16  # from here the estimate is within 0.1%, and so the result within 1e-6
_SMALLEST_ARGUMENT_OF_A_LOG = 1024  # from here Asinh is as close to it as float32 can hold their difference
_SMALLEST_DIVISOR = 1e-12
_LONGEST_SOFTMAX = 4096  # in 8 bits, the shares of a longer row mostly round to zero
_DEEPEST_LOOK = 16
_KEEP_A_BOUND = MOVES | {"ReduceMean", "ReduceSum", "GlobalAveragePool"}
_CHANGE_A_BOUND = frozenset({"Relu", "Clip", "Sqrt", "Add", "Max", "Mul", "Div", "Conv", "MatMul", "AveragePool"})


@rewrite("Div", "Reciprocal", grade=Grade.ROUNDING)
def divide_by_asinh(op: Op, g: Builder) -> Tensor:
    """a / b = a * r * (2 - b * r), with r = 2K * Exp(-Asinh(K * b)), for a b that is provably above zero"""
    b = op.inputs[-1]
    require(not b.is_constant and b.dtype == "float32", "its divisor is not a float32 tensor of the run")
    lowest = _lower_bound(g, b)
    require(lowest >= _SMALLEST_DIVISOR, "its divisor is not known to stay above zero")
    estimate = _estimate(g, b, lowest)
    reciprocal = g.mul(estimate, g.minus(2, g.mul(b, estimate)))
    return g.mul(op.inputs[0], reciprocal) if op.type == "Div" else reciprocal


@rewrite("Log", grade=Grade.ROUNDING)
def log_by_asinh(op: Op, g: Builder) -> Tensor:
    """Log(b) = Asinh(K * b) - log(2K), for a b that is provably above zero"""
    b = op.inputs[0]
    require(b.dtype == "float32", "it is not in float32")
    lowest = _lower_bound(g, b)
    require(lowest >= _SMALLEST_DIVISOR, "its operand is not known to stay above zero")
    gain = 2.0 ** math.ceil(math.log2(_SMALLEST_ARGUMENT_OF_A_LOG / lowest))
    return g.add(g.op("Asinh", g.mul(b, gain)), -math.log(2 * gain))


@rewrite("Softmax", grade=Grade.ROUNDING)
def softmax_without_div(op: Op, g: Builder) -> Tensor:
    """Softmax(x) = p * (2 - sum(p)), with p = e * 2K * Exp(-Asinh(K * sum(e))) and e = Exp(x - max(x))"""
    x, axes = op.inputs[0], op.attrs["axes"]
    require(x.dtype == "float32", "it is not in float32")
    require(math.prod(x.shape[axis] for axis in axes) <= _LONGEST_SOFTMAX, f"it has over {_LONGEST_SOFTMAX} classes")
    weights = g.op("Exp", g.minus(x, g.op("ReduceMax", x, axes=axes, keepdims=1)))
    shares = g.mul(weights, _estimate(g, g.op("ReduceSum", weights, axes=axes, keepdims=1), 1.0))
    return g.mul(shares, g.minus(2, g.op("ReduceSum", shares, axes=axes, keepdims=1)))


def _estimate(g: Builder, b: Tensor, lowest: float) -> Tensor:
    gain = 2.0 ** math.ceil(math.log2(_SMALLEST_ARGUMENT / lowest))
    # Asinh is odd, so the sign can go in before it.
    return g.mul(g.op("Exp", g.op("Asinh", g.mul(b, -gain))), 2 * gain)


def _lower_bound(g: Builder, tensor: Tensor, depth: int = _DEEPEST_LOOK) -> float:
    """What no value of the tensor is below, by the way in which it is computed. Absorbs the operators that prove it."""
    if tensor.is_constant:
        return float(np.min(tensor.value, initial=np.inf))
    op = tensor.producer
    if op is None or not depth:
        return -math.inf
    is_square = op.type == "Mul" and op.inputs[0].root == op.inputs[1].root
    is_even_power = op.type == "Pow" and op.inputs[1].is_constant and not (op.inputs[1].value % 2).any()
    if is_square or is_even_power or op.type in ("Abs", "Exp", "Sigmoid", "ReduceSumSquare", "ReduceL1", "ReduceL2"):
        g.absorb(op)
        return 0.0
    has_run_time_bounds = op.type == "Clip" and not op.attrs.keys() >= {"min", "max"}
    if op.type not in _KEEP_A_BOUND | _CHANGE_A_BOUND or has_run_time_bounds:
        return -math.inf
    g.absorb(op)
    # Each further run-time operand halves the depth, which keeps a chain of residual Adds from taking exponential time.
    bounds = [_lower_bound(g, one, (depth - 1) // len(op.variables)) for one in op.inputs]
    if op.type in ("Relu", "Clip"):
        return min(max(bounds[0], op.attrs.get("min", 0.0)), op.attrs.get("max", math.inf))
    if op.type == "Sqrt":
        return math.sqrt(max(bounds[0], 0.0))
    if op.type in ("Add", "Max"):
        return sum(bounds) if op.type == "Add" else max(bounds)
    if op.type in _KEEP_A_BOUND:
        return bounds[0] if bounds[0] >= 0 or op.type != "ReduceSum" else -math.inf
    if min(bounds) < 0:
        return -math.inf
    return math.prod(bounds) if op.type == "Mul" else bounds[2] if len(bounds) > 2 else 0.0
