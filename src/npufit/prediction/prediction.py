"""Every node's verdict, and the partitions that follow from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from npufit.graph import Graph, Node
from npufit.graph.bodies import Inlined, inline_branches
from npufit.graph.operators import is_qdq_node
from npufit.prediction.bodies import cut_off
from npufit.prediction.conversions import with_conversions
from npufit.prediction.judge import Judge
from npufit.prediction.partitions import partition
from npufit.prediction.verdict import Verdict, placed
from npufit.rules.schema import Rule

_FOLDED = Verdict("folded")


@dataclass
class Prediction:
    verdicts: dict[Node, Verdict]  # of operators and computed constants; Q/DQ wrappers follow their operators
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
    settings = judge.target.partitioning
    if refusal := judge.by_id.get(settings.outer_tensor_rule):
        verdicts |= {node: verdicts[node].sent_to_cpu(refusal.rule) for node in cut_off(graph, verdicts)}
    partitions = partition(graph, placed(verdicts, "cpu"), settings, placed(verdicts, "folded"))
    for node, rule_id in partitions.demoted.items():
        verdicts[node] = verdicts[node].sent_to_cpu(judge.by_id[rule_id].rule if rule_id in judge.by_id else None)
    groups = partitions.groups
    counted, offloaded = with_conversions(graph, verdicts, groups) if settings.offloads_conversions else (groups, set())
    return Prediction(verdicts, groups, counted, offloaded, judge.model_rules(graph))


def is_judged(graph: Graph, node: Node) -> bool:
    return node.op != "Constant" and not is_qdq_node(graph, node)


def wrapper_verdicts(graph: Graph, prediction: Prediction) -> dict[Node, Verdict]:
    """The run-time Q and DQ nodes that the CPU must execute because their operator runs there in float."""
    wrappers = {}
    for node, verdict in prediction.verdicts.items():
        causes = [rule for rule in verdict.own if rule.placement == "cpu" and rule.fails]
        if causes and not all(rule.integer_kernel for rule in causes):
            for wrapper in graph.op(node).nodes:
                if wrapper is not node and not graph.is_constant(wrapper):
                    wrappers[wrapper] = Verdict("cpu", tuple(causes[:1]))
    return wrappers


def all_verdicts(graph: Graph, prediction: Prediction) -> dict[Node, Verdict]:
    verdicts = prediction.verdicts | wrapper_verdicts(graph, prediction)
    return {node: verdicts.get(node, _FOLDED) for node in graph.nodes}
