"""The operators shortly after a result that make much of a small error in it, as a Log does near zero."""

from collections.abc import Collection, Iterable

from npufit.graph import Graph, Node, Op, Tensor, cut
from npufit.graph.cutting import ancestors
from npufit.graph.op_types import MOVES
from npufit.rewrites.hostile import COMPARISONS

_STEEP = frozenset({"Log", "Reciprocal", "Sqrt", "LpNormalization", "IsInf", "IsNaN"})
_JUMPING = COMPARISONS | {"Floor", "Ceil", "Round", "Sign", "Mod"}
_PASSING = MOVES | {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Relu", "Clip", "Cast", "Concat"),
    *("ReduceSum", "ReduceMean", "AveragePool", "GlobalAveragePool"),
}
_LARGE_GAIN = 1000
_FARTHEST, _MOST_LOOKED_AT = 5, 24


def with_readers(graph: Graph, piece: Graph) -> Graph:
    """Extends a piece by the readers that magnify its errors, as further outputs. Without any, the piece itself."""
    paths: list[tuple[Tensor, tuple[Node, ...]]] = [(Tensor(graph, name), ()) for name in piece.outputs]
    nodes: set[Node] = set()
    ends: dict[str, None] = {}
    for tensor, path in paths:
        for op in _plain_readers(tensor) if len(paths) <= _MOST_LOOKED_AT else ():
            if _magnifies(op, tensor):
                nodes.update((*path, op.node))
                ends[op.output.name] = None
            elif (
                op.type in _PASSING
                and len(path) + 1 < _FARTHEST
                and (len(op.variables) == 1 or op.type in ("Mul", "Concat"))
            ):
                paths.append((op.output, (*path, op.node)))
    if not ends:
        return piece
    nodes.update(node for node in piece.nodes if node in graph.positions and not graph.is_constant(node))
    return cut(graph, nodes, list(dict.fromkeys([*piece.outputs, *ends])))


def has_jumps(graph: Graph, name: str, results: Collection[str]) -> bool:
    """Whether one of the readers between the results and this tensor is not continuous."""
    return any(_jumps(graph.op(node)) for node in ancestors(graph, [name], results))


def _plain_readers(tensor: Tensor) -> Iterable[Op]:
    """The readers that work on real numbers of known shapes. A quantiser drowns a small error in its own."""
    for op in map(tensor.graph.op, tensor.graph.consumers(tensor.name)):
        is_known = all(one.type.shape is not None and one.type.dtype is not None for one in (*op.inputs, *op.outputs))
        is_plain = is_known and not op.form and all(one.is_constant for one in op.parameter_inputs.values())
        if is_plain and op.type in _STEEP | _JUMPING | _PASSING and tensor.is_float:
            yield op


def _magnifies(op: Op, tensor: Tensor) -> bool:
    if op.type == "Div" and op.inputs[1].name == tensor.name:
        return True
    other = op.inputs[-1] if op.inputs[0].name == tensor.name else op.inputs[0]
    if op.type in ("Mul", "Div", "Pow") and other.is_constant and other.size:
        sizes = abs(other.value)
        large = {"Mul": sizes.max() >= _LARGE_GAIN, "Div": sizes.min() <= 1 / _LARGE_GAIN, "Pow": other.value.min() < 1}
        return bool(large[op.type])
    return op.type in _STEEP or _jumps(op)


def _jumps(op: Op) -> bool:
    return op.type in _JUMPING or (op.type == "Cast" and not op.output.is_float)
