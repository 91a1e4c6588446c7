"""Where to cut a model into a head that is predicted to run whole on the NPU and a tail for the CPU."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from npufit.graph import Graph, Node, Op, Tensor, cut
from npufit.graph.operators import is_qdq_node
from npufit.graph.work import operations, stored_bytes
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import Prediction, predict
from npufit.rules.schema import FAILING_KINDS

# The data decides their control flow or the size or order of their results. Without a target they start the tail.
DATA_DEPENDENT = frozenset({"NonMaxSuppression", "NonZero", "TopK", "Unique", "Compress", "If", "Loop", "Scan"})
_MAX_SHARE_GIVEN_BACK = 0.01
_MAX_OPS_A_STEP = 64
_MAX_RETREATS = 32


@dataclass(frozen=True)
class Boundary:
    head: list[Node]  # run-time nodes in running order, Q and DQ included
    tail: list[Node]
    tensors: list[str]  # the head's outputs: what the tail reads, and the model's outputs that are ready by then
    share: float  # of the model's compute that is in the head
    obstacles: dict[Node, str]  # the first operators that cannot join the head, each with the reason


def best_boundary(graph: Graph, judge: Judge | None = None) -> Boundary | None:
    """The largest head, less a little compute where that lets fewer bytes cross. None if no operator can be in it."""
    whole = predict(graph, judge) if judge else None
    obstacles = _obstacles(graph, whole)
    code_types = judge.target.family.boundary_codes if judge else None
    for _ in range(_MAX_RETREATS):
        head = _upstream_of(graph, obstacles)
        if len(head) < sum(1 for _ in graph.ops()):
            _give_back(graph, head)
        if not head:
            return None
        boundary = boundary_around(graph, head, code_types, obstacles)
        # Being last changes some verdicts: an importer may fail on an output, or lose a fusion.
        further = _new_faults(graph, boundary, judge, whole) if judge and whole else {}
        if not further:
            return boundary
        obstacles |= further
    return None


def boundary_around(
    graph: Graph,
    operators: Collection[Node],
    code_types: Collection[str] | None = None,
    obstacles: dict[Node, str] | None = None,
) -> Boundary:
    """`operators` must hold all that they depend on. Quantised tensors cross as codes, if `code_types` allows."""
    running = [node for node in graph.nodes if not graph.is_constant(node)]
    head = set(operators)
    for node in reversed(running):
        if is_qdq_node(graph, node) and any(reader in head for reader in graph.consumers(node.outputs[0])):
            head.add(node)
    for node in running:
        if is_qdq_node(graph, node) and graph.producers.get(node.inputs[0]) in head:
            is_refused = code_types is not None and str(graph.type(node.inputs[0]).dtype) not in code_types
            if node.op == "QuantizeLinear" or is_refused or node.outputs[0] in graph.output_set:
                head.add(node)
    tail = [node for node in running if node not in head]
    needed = {name for node in tail for name in node.reads} | graph.output_set
    tensors = [name for node in running if node in head for name in node.outputs if name in needed]
    work = {op.node: operations(op) for op in graph.ops()}
    share = sum(work[node] for node in operators) / (sum(work.values()) or 1)
    first = {
        node: reason
        for node, reason in (obstacles or {}).items()
        if all(producer.node not in (obstacles or {}) for producer in graph.op(node).producers)
    }
    return Boundary([node for node in running if node in head], tail, tensors, share, first)


def _obstacles(graph: Graph, prediction: Prediction | None) -> dict[Node, str]:
    """The operators that cannot be in the head, without those that wait for another such operator anyway."""
    has_static_inputs = all(known.shape is not None for known in graph.inputs.values())
    obstacles: dict[Node, str] = {}
    later: set[Node] = set()
    for op in graph.ops():
        verdict = prediction.verdicts[op.node] if prediction else None
        if any(producer.node in later for producer in op.producers):
            later.add(op.node)
            continue
        if verdict and verdict.fails:
            obstacles[op.node] = next(rule.id for rule in verdict.rules if rule.fails)
        elif verdict and verdict.placement in ("cpu", "unknown"):
            obstacles[op.node] = f"placement {verdict.placement}"
        elif not verdict and op.type in DATA_DEPENDENT:
            obstacles[op.node] = "it depends on the data"
        elif any(tensor.type.container or (has_static_inputs and tensor.type.shape is None) for tensor in op.outputs):
            obstacles[op.node] = "the shape of its result is known only at run time"
        if op.node in obstacles:
            later.add(op.node)
    return obstacles


def _upstream_of(graph: Graph, obstacles: Collection[Node]) -> set[Node]:
    """The operators that wait for no obstacle, and whose results something needs."""
    head: set[Node] = set()
    for op in graph.ops():
        if op.node not in obstacles and all(producer.node in head for producer in op.producers):
            head.add(op.node)
    for op in reversed(list(graph.ops())):
        if not op.consumers and not any(tensor.is_graph_output for tensor in op.outputs):
            head.discard(op.node)
    return head


def _give_back(graph: Graph, head: set[Node]) -> None:
    """Move light operators to the tail while that saves more bytes at the boundary than it costs operations."""
    budget = _MAX_SHARE_GIVEN_BACK * sum(map(operations, graph.ops()))
    for op in reversed([op for op in graph.ops() if op.node in head]):
        for tensor in op.outputs:
            moved = _readers_within(tensor, head)
            cost = sum(map(operations, moved))
            if not moved or cost > budget:
                continue
            nodes = {one.node for one in moved}
            touched = {*moved, *(producer for one in moved for producer in one.producers)}
            if any(one.is_hub for one in touched):
                continue
            if _crossing_bytes(touched, head, ()) - _crossing_bytes(touched, head, nodes) > cost:
                head -= nodes
                budget -= cost


def _readers_within(tensor: Tensor, head: set[Node]) -> list[Op]:
    """Everything in the head that waits for `tensor`, or nothing when that is too much to be worth weighing."""
    found = [op for op in tensor.consumers if op.node in head]
    for op in found:
        found += [reader for reader in op.consumers if reader.node in head and reader not in found]
        if len(found) > _MAX_OPS_A_STEP:
            return []
    return found


def _crossing_bytes(ops: Iterable[Op], head: set[Node], moved: Collection[Node]) -> int:
    def leaves(tensor: Tensor) -> bool:
        return tensor.is_graph_output or any(op.node not in head or op.node in moved for op in tensor.consumers)

    results = (tensor for op in ops if op.node not in moved for tensor in op.outputs)
    return sum(stored_bytes(tensor) or 0 for tensor in results if leaves(tensor))


def _new_faults(graph: Graph, boundary: Boundary, judge: Judge, whole: Prediction) -> dict[Node, str]:
    head = cut(graph, boundary.head, boundary.tensors)
    head.memo.update(graph.memo)
    alone = predict(head, judge)
    faults = {node: "it would start a second partition" for group in alone.groups[1:] for node in group}
    for op in head.ops():
        verdict, known = alone.verdicts[op.node], {rule.id for rule in whole.verdicts[op.node].rules}
        new = [rule.id for rule in verdict.rules if rule.kind in FAILING_KINDS and rule.id not in known]
        if new or verdict.placement in ("cpu", "unknown"):
            faults[op.node] = new[0] if new else f"placement {verdict.placement} at the end of the head"
    return faults
