"""Near ties. Where TopK, ArgMax or a threshold chooses between nearly equal values, either choice is usable."""

from collections.abc import Mapping

import numpy as np

from npufit.graph import Array, Graph, Node, Tensor
from npufit.graph.runtime import RunError
from npufit.numerics.grids import in_real_numbers, stated_params
from npufit.numerics.measures import is_real
from npufit.numerics.parts import kind_of
from npufit.numerics.runs import Arguments, execute, jumps, run_to
from npufit.numerics.tolerances import NEAR_TIE, NEGLIGIBLE_PROBABILITY

_TRIALS = 8


def nearest_by_ties(graph: Graph, name: str, feeds: Mapping[str, Array], expected: Array, actual: Array) -> Array:
    """`expected`, with each value moved towards `actual` as far as breaking near ties in other ways moves it."""
    if name not in graph.producers or not feeds.keys() >= graph.inputs.keys():
        return expected
    run = run_to(graph, name, {key: np.asarray(feeds[key]) for key in graph.inputs})
    choices = {op.node for op in run.ops if jumps(op) and not op.node.captures}
    low = high = expected
    for trial in range(_TRIALS if choices else 0):

        def step(node: Node, arguments: Arguments, trial: int = trial) -> list[Array]:
            if node in choices:
                arguments = [_nudged(Tensor(graph, one), value, trial) for one, value in zip(node.inputs, arguments)]
            return execute(graph, node, arguments)

        try:
            other = in_real_numbers(np.asarray(run.replay(step)), stated_params(graph, name))
        except RunError:
            continue
        if other.shape == expected.shape:
            low, high = np.fmin(low, other), np.fmax(high, other)
    return np.asarray(np.where(low < high, np.clip(actual, low, high), expected), expected.dtype)


def _nudged(tensor: Tensor, value: Array | None, trial: int) -> Array | None:
    """Trials come in opposite pairs, so that every tie is broken both ways."""
    if value is None or not is_real(value) or tensor.is_constant or not value.size:
        return value
    sizes = np.nan_to_num(np.abs(value), posinf=0)
    is_probability = kind_of(tensor, float(sizes.max())) == "probability"
    reach = NEGLIGIBLE_PROBABILITY if is_probability else NEAR_TIE * np.maximum(sizes, np.median(sizes))
    nudges = np.random.default_rng([trial // 2, *tensor.name.encode()]).uniform(-1, 1, value.shape)
    return np.asarray(value + (-1) ** trial * nudges * reach, value.dtype)
