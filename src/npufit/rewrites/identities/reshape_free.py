"""A Reshape without any Reshape, for a toolchain that fails on that operator itself."""

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.registry import Grade, require, rewrite

_MAX_INDICES = 1 << 20


@rewrite("Reshape", grade=Grade.EXACT, needs_evidence=True)
def reshape_to_gather(op: Op, g: Builder) -> Tensor:
    """Reshape = Gather from the flattened tensor, with indices that count up in the new shape"""
    x, shape = op.inputs[0], op.output.shape
    require(0 < x.size <= _MAX_INDICES, f"it needs between 1 and {_MAX_INDICES:,} values")
    row = g.op("Squeeze", g.op("Flatten", x, axis=0), axes=[0])
    return g.op("Gather", row, np.arange(x.size).reshape(shape), axis=0)
