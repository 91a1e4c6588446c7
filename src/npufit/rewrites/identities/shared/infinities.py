"""Whether a tensor may hold an infinity. Random samples hold none, so the engine's check cannot tell."""

from collections.abc import Sequence

import numpy as np

from npufit.graph import Tensor
from npufit.graph.node import FLOAT16_MAX
from npufit.rewrites.identities.shared.arithmetic import uniform_value
from npufit.rewrites.registry import Declined, require

# These make infinities or NaN of ordinary inputs, which is often just what a Where or a Clip is there to hide.
_MAY_OVERFLOW = frozenset(
    {"Div", "Reciprocal", "Log", "Sqrt", "Pow", "Exp", "Asin", "Acos", "Acosh", "Atanh", "Mod", "Tan", "Sinh", "Cosh"}
)
_WEIGHTED_SUMS = frozenset({"Conv", "Gemm", "MatMul"})  # no working model sends an infinity through one
_SATURATING = frozenset({"Softmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "Exp"})
_MAX_LOOKED_AT = 24


def require_finite(tensors: Sequence[Tensor]) -> None:
    """For forms that compute with a value which the operator is there to drop: infinity times 0 is NaN."""
    if reason := why_unbounded(tensors):
        raise Declined(reason)


def why_unbounded(tensors: Sequence[Tensor]) -> str | None:
    """What shortly before these tensors may make a value huge, infinite or NaN."""
    for tensor in _shortly_before(tensors, _WEIGHTED_SUMS):
        if holds_huge_constant(tensor):
            return "it involves a constant that is infinite in fp16"
        if (op := tensor.producer) and op.type in _MAY_OVERFLOW:
            is_harmless = op.type in ("Div", "Pow") and (uniform_value(op.inputs[1]) or 0) >= 1
            if not is_harmless:
                return f"the {op.type} before it may give values that are not finite"
    return None


def require_unmasked(x: Tensor) -> None:
    """For forms that would turn an infinity into NaN. Models make them on purpose, as the -inf of a mask."""
    earlier = () if x.is_quantized else _shortly_before([x], _WEIGHTED_SUMS | _SATURATING)
    require(not any(map(holds_huge_constant, earlier)), "its input may hold a mask's value, which is infinite in fp16")


def holds_huge_constant(tensor: Tensor) -> bool:
    """Whether it is a constant beyond fp16's range, or is padded with one."""
    if tensor.is_constant:
        values = tensor.value if tensor.is_float else np.zeros(0)
        return not max(values.max(initial=0), -values.min(initial=0)) <= FLOAT16_MAX
    op = tensor.producer
    return op is not None and op.type == "Pad" and abs(op.attrs.get("value", 0)) > FLOAT16_MAX


def _shortly_before(tensors: Sequence[Tensor], stops: frozenset[str]) -> list[Tensor]:
    """The tensors, and the nearest of those that they are computed from, back to operators of the types `stops`."""
    found = list(tensors)
    for tensor in found:
        if (op := tensor.producer) and op.type not in stops and len(found) < _MAX_LOOKED_AT:
            found += op.inputs
    return found
