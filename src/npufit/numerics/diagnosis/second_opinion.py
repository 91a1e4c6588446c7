"""ONNX's own reference implementation, asked before a device is blamed: ONNX Runtime can be the odd one out."""

import warnings
from typing import Literal

import numpy as np

from npufit.graph import Array, Node, Op
from npufit.graph.op_types import SOFTMAXES, WEIGHTED
from npufit.graph.work import operations
from npufit.numerics.measures import relative_error
from npufit.numerics.noise.observation import Observation
from npufit.numerics.runs import Arguments, Run, execute, node_model
from npufit.numerics.tolerances import SECOND_OPINION_LEAVES

# It is written in Python, and some of its operators loop over single values.
_MOST_WORK = 200_000_000
_MOST_LOOPED_WORK = 100_000
_LOOPED = frozenset({"MaxPool", "AveragePool", "LpPool", "ConvTranspose", "GridSample", "RoiAlign", "Resize", "LRN"})
_MOST_OPS = 16


def second_opinion(seen: Observation) -> Literal["device", "reference", "neither"]:
    """Whose result it agrees with: the device's or ONNX Runtime's. Neither, too, when it cannot be asked."""
    second = _second_result(seen.run, seen.expected.shape)
    if second is None:
        return "neither"
    if relative_error(seen.expected, second) < 0.1 * seen.error:
        return "reference"
    return "device" if relative_error(second, seen.actual) < SECOND_OPINION_LEAVES * seen.error else "neither"


def _second_result(run: Run, shape: tuple[int, ...]) -> Array | None:
    """The run's result, or None when it is too large or holds nothing that the second reference can compute."""
    from onnx.reference import ReferenceEvaluator

    graph = run.graph
    asked = {op.node for op in run.ops if _can_ask(op)} if len(run.ops) <= _MOST_OPS else set()
    if run.lead.node not in asked:
        return None

    def step(node: Node, given: Arguments) -> list[Array]:
        if node not in asked:
            return execute(graph, node, given)
        feeds = {name: value for name, value in zip(node.inputs, given) if value is not None}
        results = ReferenceEvaluator(node_model(graph, node, feeds)).run(None, feeds)
        return [np.asarray(result, graph.type(name).dtype) for name, result in zip(filter(None, node.outputs), results)]

    try:
        with warnings.catch_warnings(action="ignore"):
            return run.try_replay(shape, step)
    except Exception:  # its operators raise whatever NumPy does
        return None


def _can_ask(op: Op) -> bool:
    # It reads these by their newest definition, whatever the opset.
    is_outdated = op.graph.opset < (13 if op.type in SOFTMAXES else 11 if op.type == "Resize" else 0)
    limit = _MOST_LOOPED_WORK if op.type in _LOOPED else _MOST_WORK if op.type in WEIGHTED else _MOST_WORK // 10
    return not op.node.domain and not op.node.captures and not is_outdated and operations(op) <= limit
