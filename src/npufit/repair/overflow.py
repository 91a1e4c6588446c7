"""Values that float16 cannot hold spoil every form of an operator alike, and so say nothing of any one."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from npufit.device.piece import Piece
from npufit.graph import Array, Graph
from npufit.graph.node import FLOAT16_MAX
from npufit.graph.op_types import WEIGHTED
from npufit.graph.runtime import RunError
from npufit.numerics import reference
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs

_FACTORS = (2**-2, 2**-4, 2**-7, 2**-10, 2**-14)


def made_up_sample(graph: Graph) -> tuple[Feeds, float]:
    """Random inputs, and the factor by which they were made smaller so that float16 holds what the layers pass on."""
    feeds = random_inputs(graph)
    passed_on = [op.inputs[0].name for op in graph.ops() if op.type in WEIGHTED and op.inputs[0].producer]
    factor = 1.0 if any(op.is_quantized for op in graph.ops()) else quieting_factor(graph, feeds, passed_on)
    return scaled(feeds, factor), factor


def quieting_factor(graph: Graph, feeds: Feeds, inner: Collection[str] = ()) -> float:
    """The largest at which float16 holds the inputs, the outputs and those tensors. 1 also where none does."""
    names = list(dict.fromkeys((*graph.outputs, *inner)))
    with suppress(RunError):
        for factor in (1.0, *_FACTORS):
            given = scaled(feeds, factor)
            if not any(map(_overflows, (*given.values(), *reference.run(graph, given, names).values()))):
                return factor
    return 1.0


def leaves_range(piece: Piece) -> bool:
    """Whether its inputs or its true outputs are too large, which no other form of it can change."""
    return any(map(_overflows, (*piece.feeds.values(), *(piece.expected or {}).values())))


def scaled(feeds: Feeds, factor: float) -> Feeds:
    return {name: np.asarray(one * factor, one.dtype) if _is_float(one) else one for name, one in feeds.items()}


def _is_float(values: Array) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind == "f"


def _overflows(values: Array) -> bool:
    return _is_float(values) and bool((np.abs(values) > FLOAT16_MAX).any())
