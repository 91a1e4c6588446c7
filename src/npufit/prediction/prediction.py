"""Every node's verdict, and the partitions that follow from them."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import cast

from npufit.graph import Graph, Node
from npufit.graph.bodies import Inlined, inline_branches
from npufit.graph.cutting import is_overridable
from npufit.graph.op_types import RANDOM
from npufit.graph.operators import is_qdq_node
from npufit.prediction.judge import Judge
from npufit.prediction.partitions import partition, with_conversions
from npufit.prediction.verdict import Verdict, cut_off, placed
from npufit.rules.schema import Rule

_FOLDED = Verdict("folded")
_LARGEST_SHARED_CONSTANT = 8  # elements; equal constants above that stay two tensors


@dataclass
class Prediction:
    verdicts: dict[Node, Verdict]  # of operators and computed constants; Q/DQ nodes follow their operators
    groups: list[list[Node]]  # of operators
    partitions: list[list[Node]]  # the same, and those that loose Q and DQ nodes make
    offloaded: set[Node]  # those Q and DQ nodes
    model_rules: list[Rule]


def as_imported(graph: Graph, judge: Judge) -> Inlined:
    """The graph that the toolchain partitions: an If that the rules fold gives way to its branch."""
    return inline_branches(graph, lambda op: judge.without_bodies(op).placement == "folded")


def own_verdicts(graph: Graph, judge: Judge) -> Iterator[tuple[Node, Verdict]]:
    """What the rules say of each operator before any partition is formed. Worked out once for a graph and a target."""
    known = _known_verdicts(graph, judge)
    for node in graph.nodes:
        if node in known:
            yield node, known[node]
        elif is_judged(graph, node):
            yield node, known.setdefault(node, judge(graph.op(node)))


def reordered(graph: Graph, judge: Judge, nodes: list[Node]) -> Graph:
    """The same nodes in another order. Only patterns that must stand together care, so other verdicts carry over."""
    twin = graph.copy(nodes=nodes)
    sensitive = {op for one in judge.rules if one.rule.consecutive for op in one.ops}
    known = _known_verdicts(graph, judge).items()
    _known_verdicts(twin, judge).update(pair for pair in known if graph.op(pair[0]).type not in sensitive)
    return twin


def _known_verdicts(graph: Graph, judge: Judge) -> dict[Node, Verdict]:
    # The target is kept alive, and so its id unique.
    _, known = graph.until_patched.setdefault((own_verdicts, id(judge.target)), (judge.target, {}))
    return cast(dict[Node, Verdict], known)


def predict(graph: Graph, judge: Judge) -> Prediction:
    verdicts = dict(own_verdicts(graph, judge))
    settings = judge.target.partitioning_of(graph.format)
    verdicts |= {node: verdicts[node].sent_to_cpu(None) for node in _parts_of_refused(graph, verdicts)}
    if refusal := judge.by_id.get(settings.outer_tensor_rule):
        verdicts |= {node: verdicts[node].sent_to_cpu(refusal.rule) for node in cut_off(graph, verdicts)}
    partitions = partition(graph, placed(verdicts, "cpu"), settings, placed(verdicts, "folded"))
    for node, rule_id in partitions.demoted.items():
        verdicts[node] = verdicts[node].sent_to_cpu(judge.by_id[rule_id].rule if rule_id in judge.by_id else None)
    groups = partitions.groups
    counted, offloaded = with_conversions(graph, verdicts, groups) if settings.offloads_conversions else (groups, set())
    return Prediction(verdicts, groups, counted, offloaded, judge.model_rules(graph))


def _parts_of_refused(graph: Graph, verdicts: dict[Node, Verdict]) -> Iterator[Node]:
    """An operator of an imported file runs in one place, with its fused activation."""
    for operator in graph.shown_file.operators if graph.shown_file else ():
        parts = [node for node in map(graph.node, operator.nodes) if node and node in verdicts]
        if any(verdicts[node].placement == "cpu" for node in parts):
            yield from (node for node in parts if verdicts[node].placement != "cpu" and not graph.is_constant(node))


def is_judged(graph: Graph, node: Node) -> bool:
    return node.op != "Constant" and not is_qdq_node(graph, node)


def all_verdicts(graph: Graph, prediction: Prediction, *, merges_duplicates: bool) -> dict[Node, Verdict]:
    """The verdict that a report shows for each node, Q and DQ nodes included.

    With `merges_duplicates`, a refused operator that computes the same as another is folded, since the runtime drops
    it. The prediction itself keeps every copy, since a cure must take in all of them.
    """
    own, refused = dict(prediction.verdicts), placed(prediction.verdicts, "cpu")
    if merges_duplicates and len(refused) > 1:
        own |= dict.fromkeys(refused & _duplicates(graph), _FOLDED)
    verdicts = dict.fromkeys(graph.nodes, _FOLDED) | own
    for node, verdict in own.items():
        causes = [rule for rule in verdict.own if rule.placement == "cpu" and rule.fails]
        # Where an operator runs on the CPU in float, the CPU must execute its Q and DQ nodes too.
        if not all(rule.integer_kernel for rule in causes):
            for part in graph.op(node).nodes:
                if part is not node and not graph.is_constant(part):
                    verdicts[part] = Verdict("cpu", tuple(causes[:1]))
    return verdicts | dict.fromkeys(prediction.offloaded, _FOLDED)


def _duplicates(graph: Graph) -> set[Node]:
    """Of each set of nodes with the same operator, attributes and operands, all but the first to run."""
    same_as: dict[str, Hashable] = {}
    first: dict[Hashable, Node] = {}
    repeats = set()
    for node in _depth_first(graph):
        if graph.is_constant(node) or node.op in RANDOM or node.has_bodies:
            continue
        if node.op == "Identity":
            same_as[node.outputs[0]] = same_as.get(node.inputs[0], node.inputs[0])
            continue
        operands = tuple(same_as.get(name) or _identity(graph, name) for name in node.inputs)
        key = (node.op, node.domain, node.attribute_key, operands, tuple(map(bool, node.outputs)))
        kept = first.setdefault(key, node)
        if kept is not node:
            same_as.update((name, twin) for name, twin in zip(node.outputs, kept.outputs) if name)
            if graph.output_set.isdisjoint(node.outputs):
                repeats.add(node)
    return repeats


def _identity(graph: Graph, name: str) -> Hashable:
    known = graph.type(name)
    is_small = name in graph.constants and known.size is not None and known.size <= _LARGEST_SHARED_CONSTANT
    return (known, graph.value(name).tobytes()) if is_small and not is_overridable(graph, name) else name


def _depth_first(graph: Graph) -> list[Node]:
    """ONNX Runtime's order: back from the last results, taking the latest producer first."""
    ends = [node for node in graph.nodes if not any(graph.consumers(name) for name in node.outputs if name)]
    stack = [(node, False) for node in ends]
    seen: set[Node] = set()
    ordered = []
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            producers = {graph.producers[name] for name in node.reads if name in graph.producers} - seen
            stack += [(producer, False) for producer in sorted(producers, key=graph.positions.__getitem__)]
    return ordered
