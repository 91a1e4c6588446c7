"""Which operators stay in float. All others are quantised."""

from collections.abc import Collection

from npufit.graph import Graph, Node, Op, Tensor
from npufit.graph.op_types import MOVES
from npufit.prediction.boundary import DATA_DEPENDENT
from npufit.quantization.parameters import real_tensors

_FLOAT_ONLY = frozenset({"LSTM", "GRU", "RNN", "Range", "DynamicQuantizeLinear"})
_COUNTS = ("int32", "int64")


def left_in_float(graph: Graph, kept: Collection[Node]) -> dict[Node, str]:
    """The nodes that stay in float, each with the reason."""
    reasons: dict[Node, str] = {}
    after_selection: set[Node] = set()
    counting = _index_arithmetic(graph)
    for op in graph.ops():
        is_dynamic = any(tensor.type.shape is None for tensor in op.outputs)
        if op.type in DATA_DEPENDENT or is_dynamic or any(one.node in after_selection for one in op.producers):
            after_selection.add(op.node)
        if op.node in kept:
            reasons[op.node] = "you asked for it"
        elif op.node in after_selection:
            reasons[op.node] = "it is or follows an operator whose branch, shape or order depends on the data"
        elif op.type in _FLOAT_ONLY or op.node.domain:
            reasons[op.node] = "it has no quantised form"
        elif op.node in counting:
            reasons[op.node] = "it computes sizes or indices, which must stay exact"
    for op in [graph.op(node) for node in reasons if node in kept and _is_enclosed(graph.op(node), reasons)]:
        reason = "a node that you keep in float would otherwise be rounded on both sides, and so be quantised after all"
        reasons |= {node: reason for node in _neighbours(op) if node not in reasons}
    return reasons


def _is_enclosed(op: Op, in_float: Collection[Node]) -> bool:
    """Whether quantised neighbours would leave it between DQ and Q nodes, which is what a quantised operator is."""

    def is_rounded(tensor: Tensor) -> bool:
        return any(other and other.node not in in_float for other in (tensor.producer, *tensor.consumers))

    tensors = real_tensors(op)
    return bool(tensors) and all(map(is_rounded, tensors))


def _neighbours(op: Op) -> list[Node]:
    """The operators that would round its operands and results, also after those have been moved about."""
    found, tensors = {op.node: None}, real_tensors(op)
    for tensor in tensors:
        for other in filter(None, (tensor.producer, *tensor.consumers)):
            if other.node not in found:
                found[other.node] = None
                tensors += real_tensors(other) if other.type in MOVES else []
    return list(found)


def _index_arithmetic(graph: Graph) -> set[Node]:
    """Float operators that work on whole numbers alone, and whose results become whole numbers or settings again."""
    ops = list(graph.ops())
    from_integers: set[Node] = set()
    for op in ops:
        others = [tensor.producer for tensor in op.variables if tensor.type.dtype not in _COUNTS]
        if op.variables and all(producer and producer.node in from_integers for producer in others):
            from_integers.add(op.node)
    found: set[Node] = set()
    for op in reversed(ops):
        ends_as_count = op.type == "Cast" and op.output.type.dtype in _COUNTS
        is_setting = any(op in (one.producer for one in reader.parameter_inputs.values()) for reader in op.consumers)
        if op.node in from_integers and (ends_as_count or is_setting or any(one.node in found for one in op.consumers)):
            found.add(op.node)
    return found
