"""Which operators stay in float. All others are quantised, whether ONNX Runtime has a rule for them or not."""

from collections.abc import Collection

from npufit.graph import Graph, Node, Op, Tensor
from npufit.graph.op_types import MOVES
from npufit.prediction.boundary import DATA_DEPENDENT

_LONGEST_ENDING = 256
_FLOAT_ONLY = frozenset({"LSTM", "GRU", "RNN", "Range", "DynamicQuantizeLinear"})


def left_in_float(graph: Graph, kept: Collection[Node]) -> dict[Node, str]:
    """Each with the reason."""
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
    return reasons


def real_tensors(op: Op) -> list[Tensor]:
    """The run-time operands and the results that can be quantised."""
    results = (tensor for tensor in op.outputs if op.graph.is_used(tensor.name))
    return [tensor for tensor in (*op.variables, *results) if tensor.type.dtype == "float32"]


def moves_to_outputs(op: Op, in_float: Collection[Node] = ()) -> list[Op] | None:
    """`op` and the operators after it, if those only rearrange its result on the way to outputs or to float."""
    found = [op]
    for one in found:
        readers = [reader for reader in one.consumers if reader.node not in in_float]
        if any(reader.type not in MOVES and reader.type != "Concat" for reader in readers):
            return None
        found += [reader for reader in readers if reader not in found]
        if len(found) > _LONGEST_ENDING:
            return None
    return found


def _index_arithmetic(graph: Graph) -> set[Node]:
    """Float operators that work on whole numbers alone, and whose results become whole numbers or settings again."""
    ops = list(graph.ops())
    from_integers: set[Node] = set()
    for op in ops:
        if op.variables and all(_is_count(tensor, from_integers) for tensor in op.variables):
            from_integers.add(op.node)
    found: set[Node] = set()
    for op in reversed(ops):
        ends_as_count = op.type == "Cast" and op.output.type.dtype in ("int32", "int64")
        is_setting = any(op in (one.producer for one in reader.parameter_inputs.values()) for reader in op.consumers)
        if op.node in from_integers and (ends_as_count or is_setting or any(one.node in found for one in op.consumers)):
            found.add(op.node)
    return found


def _is_count(tensor: Tensor, from_integers: set[Node]) -> bool:
    producer = tensor.producer
    return tensor.type.dtype in ("int32", "int64") or (producer is not None and producer.node in from_integers)
