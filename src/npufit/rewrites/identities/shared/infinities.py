"""Guards against the infinities and NaN that a model makes on purpose. Samples without any do not lift them."""

import math

from npufit.graph import Tensor
from npufit.rewrites.bounds import bounds_of, is_sum
from npufit.rewrites.registry import require

# These make infinities or NaN of ordinary inputs, which is often just what a Where is there to hide.
_MAY_OVERFLOW = frozenset(
    {"Div", "Reciprocal", "Log", "Sqrt", "Pow", "Exp", "Asin", "Acos", "Acosh", "Atanh", "Mod", "Tan", "Sinh", "Cosh"}
)
_MAX_LOOKED_AT = 24


def require_unmasked(*tensors: Tensor) -> None:
    """For forms that multiply by 0, or take a value from itself."""
    is_masked = any(bounds_of(tensor).has_mask for tensor in tensors)
    require(not is_masked, "its input may hold a mask's value, which is infinite in fp16")


def require_finite(*tensors: Tensor) -> None:
    """For forms that compute with a value which the operator is there to drop: infinity times 0 is NaN."""
    require_unmasked(*tensors)
    pending = list(tensors)
    for tensor in pending:
        op, reach = tensor.producer, bounds_of(tensor)
        if op and (reach.has_nan or reach.peak == math.inf) and not is_sum(op) and len(pending) < _MAX_LOOKED_AT:
            is_harmless = op.type in ("Div", "Pow") and bounds_of(op.inputs[1]).low >= 1
            require(
                is_harmless or op.type not in _MAY_OVERFLOW,
                f"the {op.type} before it may give values that are not finite",
            )
            pending += op.inputs
