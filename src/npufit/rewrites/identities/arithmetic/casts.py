"""Chains of Cast. Importers often take one only at an input or output of the graph."""

import numpy as np

from npufit.graph import Op, Tensor
from npufit.graph.op_types import RELABELS
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import cast
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, require, rewrite

_MOVES = (RELABELS - {"Dropout"}) | {"Transpose", "Slice", "Expand", "Tile"}
_LONGEST_RUN = 8


@rewrite("Cast", "CastLike", grade=Grade.EXACT)
def merge_casts(op: Op, g: Builder) -> Tensor:
    """Cast(Cast(x)) = Cast(x) when the first loses nothing, and a Cast to x's own type = x"""
    x = op.inputs[0]
    while (earlier := x.producer) and earlier.type == "Cast" and _is_lossless(earlier) and not x.is_quantized:
        g.absorb(earlier)
        x = earlier.inputs[0]
    last = op
    while (later := last.only_consumer) and later.type == "Cast" and _is_lossless(last):
        if last.output.is_quantized:
            break
        g.absorb(last := later)
    require(len(g.covered) > 1 or op.type == "CastLike" or x.dtype == op.output.dtype, "no other Cast is next to it")
    return x if x.dtype == last.output.dtype else _cast_like(g, x, last)


@rewrite("Cast", grade=Grade.EXACT)
def cast_at_input(op: Op, g: Builder) -> Tensor:
    """Cast(Reshape(x)) = Reshape(Cast(x)), back to the graph's input"""
    x = op.inputs[0]
    moves: list[Op] = []
    while (earlier := x.producer) and earlier.type in _MOVES and len(moves) < _LONGEST_RUN and not x.is_quantized:
        moves.append(earlier)
        x = earlier.inputs[0]
    require(moves and x.is_graph_input, "more than reshaping lies between it and an input, or nothing does")
    g.absorb(*moves)
    x = _cast_like(g, x, op)
    for move in reversed(moves):
        x = g.like(move, x)
    return x


@rewrite("Cast", grade=Grade.EXACT)
def cast_at_output(op: Op, g: Builder) -> Tensor:
    """Reshape(Cast(x)) = Cast(Reshape(x)), up to the graph's output"""
    x, last = op.inputs[0], op
    while (later := last.only_consumer) and later.type in _MOVES and not last.output.is_quantized:
        if later.inputs[0].root != last.output.root:
            raise Declined("its result is a setting of the next operator")
        g.absorb(last := later)
        x = g.like(later, x)
    require(last is not op and last.output.is_graph_output, "more than reshaping follows it, or nothing does")
    return _cast_like(g, x, op)


@rewrite("Cast", grade=Grade.EXACT)
def cast_through_int32(op: Op, g: Builder) -> Tensor:
    """Cast(x) = Cast(Cast(x, int32)) from an integer of 8 or 16 bits to a real"""
    x = op.inputs[0]
    require(x.dtype.kind in "iu" and x.dtype.itemsize <= 2, "its operand is not an integer of 8 or 16 bits")
    require(op.output.is_float, "its result is not real")
    return cast(g, cast(g, x, np.dtype(np.int32)), op.output.dtype)


def _cast_like(g: Builder, x: Tensor, op: Op) -> Tensor:
    require(op.output.dtype.kind in "biuf", "its type is not a plain number")
    return cast(g, x, op.output.dtype)


def _is_lossless(op: Op) -> bool:
    source, result = op.inputs[0].dtype, op.output.dtype
    if source.kind not in "biuf" or result.kind not in "biuf":
        return False
    # NumPy calls 64-bit integers to float64 safe, which they are not.
    return bool(np.can_cast(source, result)) and not (source.kind in "iu" and source.itemsize == 8 and source != result)
