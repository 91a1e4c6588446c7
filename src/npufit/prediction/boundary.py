"""Where to cut a model into a head that is predicted to run whole on the NPU and a tail for the CPU."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from npufit.errors import InputError, did_you_mean
from npufit.estimation import Costs
from npufit.graph import Graph, Node, Op, Patch, Tensor, cut
from npufit.graph.cutting import ancestors
from npufit.graph.imported import OPAQUE_DOMAIN
from npufit.graph.operators import is_qdq_node
from npufit.graph.work import operations
from npufit.prediction.cut_time import GrowingTail
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import Prediction, predict
from npufit.quantization.writer import round_like
from npufit.rules.schema import FAILING_KINDS
from npufit.rules.target import Target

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


def best_boundary(
    graph: Graph, judge: Judge | None = None, tolerated: Collection[Node] = (), avoided: Collection[Node] = ()
) -> Boundary | None:
    """The largest head, less a little compute where that is faster. None if no operator can be in it.

    The head may hold the `tolerated` fallbacks, and holds none of the `avoided` operators.
    """
    whole, tolerated = predict(graph, judge) if judge else None, set(tolerated)
    obstacles = _obstacles(graph, whole, tolerated) | dict.fromkeys(avoided, "it loses accuracy")
    integer_types = judge.target.family.boundary_codes if judge else None
    costs = Costs(judge.target if judge else Target())
    for _ in range(_MAX_RETREATS):
        head = _upstream_of(graph, obstacles)
        if len(head) < sum(1 for _ in graph.ops()):
            _give_back(graph, head, GrowingTail(whole, costs))
        if not head:
            return None
        boundary = _boundary(graph, _with_qdq_nodes(graph, head, integer_types), obstacles)
        # Being last changes some verdicts: an importer may fail on an output, or lose a fusion.
        further = _new_faults(graph, boundary, judge, whole, tolerated) if judge and whole else {}
        if not further:
            return boundary
        obstacles |= further
    return None


def _with_qdq_nodes(graph: Graph, operators: Collection[Node], integer_types: Collection[str] | None) -> set[Node]:
    """The head that holds `operators`. Quantised tensors leave it as integers, if `integer_types` allows."""
    running = [node for node in graph.nodes if not graph.is_constant(node)]
    head = set(operators)
    for node in reversed(running):
        if is_qdq_node(graph, node) and any(reader in head for reader in graph.consumers(node.outputs[0])):
            head.add(node)
    for node in running:
        if is_qdq_node(graph, node) and graph.producers.get(node.inputs[0]) in head:
            is_refused = integer_types is not None and str(graph.type(node.inputs[0]).dtype) not in integer_types
            if node.op == "QuantizeLinear" or is_refused or node.outputs[0] in graph.output_set:
                head.add(node)
    return head


def _boundary(graph: Graph, head: set[Node], obstacles: dict[Node, str]) -> Boundary:
    """`head` must hold all that its nodes depend on."""
    ordered = [node for node in graph.nodes if node in head]
    tail = [node for node in graph.nodes if node not in head and not graph.is_constant(node)]
    needed = {name for node in tail for name in node.reads} | graph.output_set
    tensors = [name for node in ordered for name in node.outputs if name in needed]
    work = {op.node: operations(op) for op in graph.ops()}
    share = sum(work.get(node, 0) for node in ordered) / (sum(work.values()) or 1)
    first = {
        node: reason
        for node, reason in obstacles.items()
        if all(producer.node not in obstacles for producer in graph.op(node).producers)
    }
    return Boundary(ordered, tail, tensors, share, first)


def _obstacles(graph: Graph, prediction: Prediction | None, tolerated: Collection[Node]) -> dict[Node, str]:
    """The operators that cannot be in the head, without those that wait for another such operator anyway."""
    has_static_inputs = all(known.shape is not None for known in graph.inputs.values())
    obstacles: dict[Node, str] = {}
    later: set[Node] = set()
    for op in graph.ops():
        verdict = prediction.verdicts[op.node] if prediction else None
        if any(producer.node in later for producer in op.producers):
            later.add(op.node)
            continue
        if op.node in tolerated:
            continue
        if verdict and verdict.fails:
            obstacles[op.node] = next(rule.id for rule in verdict.rules if rule.fails)
        elif verdict and verdict.placement in ("cpu", "unknown"):
            obstacles[op.node] = f"placement {verdict.placement}"
        elif op.node.domain == OPAQUE_DOMAIN:
            obstacles[op.node] = "ONNX cannot express it"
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


def _give_back(graph: Graph, head: set[Node], tail: GrowingTail) -> None:
    """Moves light operators to the tail where fewer bytes then cross, and the estimate is shorter for it."""
    budget = _MAX_SHARE_GIVEN_BACK * sum(map(operations, graph.ops()))
    tail.move([op for op in graph.ops() if op.node not in head])
    for op in reversed([op for op in graph.ops() if op.node in head]):
        for tensor in op.outputs:
            moved = _readers_within(tensor, head)
            cost = sum(map(operations, moved))
            if not moved or cost > budget or any(one.is_hub for op in moved for one in (op, *op.producers)):
                continue
            if tail.added_bytes(moved) < 0 and tail.added_ms(moved) < 0:
                tail.move(moved)
                head -= {one.node for one in moved}
                budget -= cost


def _readers_within(tensor: Tensor, head: set[Node]) -> list[Op]:
    """Everything in the head that waits for `tensor`, or nothing when that is too much to be worth weighing."""
    found = [op for op in tensor.consumers if op.node in head]
    for op in found:
        found += [reader for reader in op.consumers if reader.node in head and reader not in found]
        if len(found) > _MAX_OPS_A_STEP:
            return []
    return found


def _new_faults(
    graph: Graph, boundary: Boundary, judge: Judge, whole: Prediction, tolerated: Collection[Node]
) -> dict[Node, str]:
    head = cut(graph, boundary.head, boundary.tensors)
    head.memo.update(graph.memo)
    alone = predict(head, judge)
    unwanted = [] if tolerated else alone.groups[1:]
    faults = {node: "it would start a second partition" for group in unwanted for node in group}
    for op in (op for op in head.ops() if op.node not in tolerated):
        verdict, known = alone.verdicts[op.node], {rule.id for rule in whole.verdicts[op.node].rules}
        new = [rule.id for rule in verdict.rules if rule.kind in FAILING_KINDS and rule.id not in known]
        if new or verdict.placement in ("cpu", "unknown"):
            faults[op.node] = new[0] if new else f"placement {verdict.placement} at the end of the head"
    return faults


def boundary_at(graph: Graph, names: Sequence[str], integer_types: Collection[str] | None) -> tuple[Graph, Boundary]:
    """Cuts at the tensors or nodes that the user names. The boundary belongs to the graph that comes back with it."""
    tensors = list(dict.fromkeys(tensor for name in names for tensor in _tensors_called(graph, name)))
    graph = graph.copy()
    for tensor in tensors:
        _keep_quantized(graph, tensor)
    needed = {node for node in ancestors(graph, tensors) if not graph.is_constant(node)}
    operators = {node for node in needed if not is_qdq_node(graph, node)}
    if not operators:
        raise InputError(f"No operator comes before {tensors[0]!r}, so the head would be empty. Name a later tensor.")
    # Q and DQ nodes after a named tensor belong to the tail, unless the head's own operators read through them.
    head = set(needed)
    for node in sorted(_with_qdq_nodes(graph, operators, integer_types) - needed, key=graph.positions.__getitem__):
        if node.inputs[0] not in tensors and graph.producers.get(node.inputs[0]) in head:
            head.add(node)
    boundary = _boundary(graph, head, {})
    return graph, replace(boundary, tensors=list(dict.fromkeys([*tensors, *boundary.tensors])))


def _tensors_called(graph: Graph, name: str) -> list[str]:
    if name in graph.inputs or name in graph.constants:
        kind = "an input of the model" if name in graph.inputs else "a constant"
        raise InputError(f"--at {name!r} is {kind}. Name a tensor that an operator computes at run time.")
    if name in graph.producers:
        return [name]
    node = graph.node(name)
    if node and not graph.is_constant(node):
        return [tensor for tensor in node.outputs if tensor and graph.is_used(tensor)]
    parts = [part.strip() for part in name.split(",")]
    if len(parts) > 1 and all(parts):  # a list, as the vendors' options take it
        return [tensor for part in parts for tensor in _tensors_called(graph, part)]
    hint = did_you_mean(name, graph.producers.keys() - graph.constants)
    raise InputError(f"The model has no tensor or node called {name!r}. {hint}`npufit check -v` lists the nodes.")


def _keep_quantized(graph: Graph, tensor: str) -> None:
    """A cut between an operator and its Q would leave the operator in float, so the head gets a Q and a DQ of its own.

    The tail's Q then meets values that are rounded already, and gives the same integer values.
    """
    producer = graph.producers[tensor]
    results = () if is_qdq_node(graph, producer) else graph.op(producer).outputs
    quantize = next((result.qdq_node for result in results if result.name == tensor), None)
    if quantize is None or len(graph.consumers(tensor)) > 1:
        return
    raw = graph.fresh_name(f"{tensor}_raw")
    renamed = replace(producer, outputs=tuple(raw if name == tensor else name for name in producer.outputs))
    nodes = [renamed, *round_like(graph, quantize, raw, tensor)]
    graph.apply(Patch.at(graph.positions[producer], nodes, [producer]))
