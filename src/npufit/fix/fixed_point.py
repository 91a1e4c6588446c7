"""A form that is equal in float can be ruined by a device that rounds each of its new tensors to 8 or 16 bits."""

from collections.abc import Collection

import numpy as np

from npufit.graph import Array, Graph, Node
from npufit.graph.node import FLOAT16_MAX
from npufit.graph.runtime import RunError
from npufit.graph.work import MOVES
from npufit.numerics.measures import is_real, peak, relative_error
from npufit.numerics.runs import Arguments, execute, run_to
from npufit.numerics.samples import Pattern, random_inputs
from npufit.numerics.streaming import Stream
from npufit.rewrites.registry import require
from npufit.targets.schema import Precision

_BITS = {"int8": 8, "int16": 16}
# A form may be this far off, or this many times as far as the operators that it replaces, whichever is more.
TOLERATED_ERROR, TOLERATED_FACTOR = 0.06, 4
_FEWEST_RISKY_TENSORS = 3
_PATTERNS: tuple[Pattern, ...] = ("normal", "positive")


def require_sound_in(precision: Precision | None, before: Graph, after: Graph, fused: Collection[str]) -> None:
    """Raises Declined when simulated rounding spoils `after`. The results of `fused` nodes are never stored."""
    bits = _BITS.get(precision or "")
    stored = [op for op in after.ops() if op.type not in MOVES and op.type != "Concat" and op.name not in fused]
    if len(stored) < _FEWEST_RISKY_TENSORS or any(op.is_quantized for op in after.ops()):
        return
    if precision == "float16":
        require(not _overflows(after) or _overflows(before), "its new tensors would leave the range of float16")
    if bits is None:
        return
    # The kinder input decides: one kind may lie outside what the operator is meant for, such as a divisor near zero.
    errors = []
    for pattern in _PATTERNS:
        feeds = {name: _rounded(array, bits) for name, array in random_inputs(before, 0, pattern).items()}
        error = _error(after, feeds, bits, fused)
        if error <= TOLERATED_ERROR or error <= TOLERATED_FACTOR * _error(before, feeds, bits, ()):
            return
        errors.append(error)
    way_out = "; --precision int16 may allow it" if bits == 8 else ""
    require(False, f"its {len(stored)} new tensors, rounded to {bits} bits, leave it {min(errors):.0%} off{way_out}")


def _overflows(graph: Graph) -> bool:
    names = [tensor.name for op in graph.ops() for tensor in op.outputs if tensor.type.dtype == "float32"]
    tensors = Stream(graph, names)(random_inputs(graph, 0, "wide"))
    return any(peak(values) > FLOAT16_MAX for _, values in tensors)


def _error(graph: Graph, feeds: dict[str, Array], bits: int, fused: Collection[str]) -> float:
    def rounding(node: Node, arguments: Arguments) -> list[Array]:
        results = execute(graph, node, arguments)
        is_kept = node.op in MOVES or (node.name in fused and node.outputs[0] not in graph.output_set)
        return results if is_kept else [_rounded(result, bits) for result in results]

    runs = [run_to(graph, name, feeds) for name in graph.outputs if name not in graph.constants]
    try:
        return max((relative_error(run.replay(), run.replay(rounding)) for run in runs), default=0.0)
    except RunError:
        return float("inf")


def _rounded(values: Array, bits: int) -> Array:
    """On the symmetric grid that calibration would choose, unsigned where it can be."""
    if not is_real(values) or not values.size or not (reach := peak(values)):
        return values
    step = reach / (2 ** (bits - int(values.min() < 0)) - 1)
    return np.asarray(np.rint(values / step) * step, values.dtype)
