"""What the rules say of one operator, and of an If, Loop or Scan given the operators in its bodies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from npufit.graph import Graph, Node, Op
from npufit.graph.bodies import Body, live_bodies
from npufit.graph.operators import is_qdq_node
from npufit.rules.schema import Placement, Rule

_WORST_FIRST: tuple[Placement, ...] = ("cpu", "unknown", "hybrid", "gpu", "folded", "npu")
# It is only ever undecided, and so never a finding.
NOT_JUDGED = Rule(
    id="body-not-judged",
    kind="wrong-result",
    only_on_npu=True,
    message="A body is malformed or does not fit its tensors, so no rule was applied to its operators.",
    evidence="documented",
    source="npufit",
)


class RuleSite(NamedTuple):
    """A rule with a finding, and the node in a body that it is about. Without `op`, the operator itself."""

    rule: Rule
    op: Op | None = None
    path: str = ""  # such as then_branch/pool


@dataclass(frozen=True, slots=True)
class Verdict:
    placement: Placement
    own: tuple[Rule, ...] = ()  # all that speak of the operator itself, with or without a finding
    undecided: tuple[Rule, ...] = ()  # failing rules that need a shape or value known only at run time
    inner: tuple[RuleSite, ...] = ()  # findings in its bodies
    dormant: tuple[RuleSite, ...] = ()  # the defects that it would meet on the NPU, while it runs on the CPU

    @property
    def rules(self) -> tuple[Rule, ...]:
        return (*self.own, *(site.rule for site in self.inner)) if self.inner else self.own

    @property
    def findings(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.kind]

    @property
    def sites(self) -> list[RuleSite]:
        return [*(RuleSite(rule) for rule in self.own if rule.kind), *self.inner]

    @property
    def fails(self) -> bool:
        return any(rule.fails for rule in self.rules)

    @property
    def is_faulty(self) -> bool:
        """Whether a wrong result or a crash is predicted."""
        return any(rule.fails and rule.kind != "fallback" for rule in self.rules)

    def on_cpu(self) -> Verdict:
        """The same operator on the CPU, where the NPU's defects touch neither it nor its bodies."""
        causes = tuple(site for site in self.inner if site.rule.kind == "fallback" and site.rule.fails)
        spared = (site for site in self.sites if site.rule.only_on_npu or (site.op and site.rule.kind != "fallback"))
        return Verdict(
            "cpu",
            tuple(rule for rule in self.own if not rule.only_on_npu),
            tuple(rule for rule in self.undecided if not rule.only_on_npu),
            causes,
            (*self.dormant, *spared),
        )

    def sent_to_cpu(self, cause: Rule | None) -> Verdict:
        """An accepted operator that the partitioner refuses after all."""
        kept = (rule for rule in self.own if not rule.placement)
        return replace(self, own=(cause, *kept) if cause else tuple(kept)).on_cpu()


def worst(placements: Iterable[Placement | None], default: Placement) -> Placement:
    present = set(placements)
    return next((one for one in _WORST_FIRST if one in present), default)


def placement_of_parts(placements: Iterable[Placement]) -> Placement:
    """Of an If that stands for the nodes of its branch."""
    return worst((one for one in placements if one != "folded"), "folded")


def placed(verdicts: Mapping[Node, Verdict], placement: Placement) -> set[Node]:
    return {node for node, verdict in verdicts.items() if verdict.placement == placement}


def judge_body(body: Body, judge: Callable[[Op], Verdict]) -> Verdict:
    """All the operators of a body as one."""
    if (graph := body.graph) is None:
        return Verdict("unknown", undecided=(NOT_JUDGED,))
    ops = [graph.op(node) for node in body.nodes if node.op != "Constant" and not is_qdq_node(graph, node)]
    verdicts = list(map(judge, ops))

    def within(op: Op, site: RuleSite) -> RuleSite:
        return RuleSite(site.rule, site.op or op, "/".join(filter(None, (body.label, op.name, site.path))))

    return Verdict(
        placement_of_parts(verdict.placement for verdict in verdicts),
        undecided=tuple({rule.id: rule for verdict in verdicts for rule in verdict.undecided}.values()),
        inner=tuple(within(op, site) for op, verdict in zip(ops, verdicts) for site in verdict.sites),
        dormant=tuple(within(op, site) for op, verdict in zip(ops, verdicts) for site in verdict.dormant),
    )


def with_bodies(holder: Verdict, bodies: Sequence[Verdict]) -> Verdict:
    """The holder's own placement says what the toolchain does with its bodies.

    On the CPU they run there. On the NPU they are compiled with it, so that one refused operator sends all of them to
    the CPU. Where it is folded, the operators of its branch take its place, each with a placement of its own.
    """
    placement = placement_of_parts(body.placement for body in bodies)
    joined = replace(
        holder,
        placement=placement if holder.placement == "folded" else placement_of_parts((holder.placement, placement)),
        undecided=tuple({rule.id: rule for one in (holder, *bodies) for rule in one.undecided}.values()),
        inner=tuple(site for body in bodies for site in body.inner),
        dormant=tuple(site for one in (holder, *bodies) for site in one.dormant),
    )
    if holder.placement == "cpu":  # what the NPU would refuse in them is then beside the point
        return replace(joined.on_cpu(), inner=(), undecided=holder.undecided)
    return joined.on_cpu() if holder.placement == "npu" and placement == "cpu" else joined


def cut_off(graph: Graph, verdicts: Mapping[Node, Verdict]) -> Iterator[Node]:
    """The accepted holders whose bodies read an outer tensor that is neither a model input nor on the NPU by then."""
    if not any(node.captures for node in verdicts):
        return
    at_hand = set(graph.inputs)
    for node in graph.nodes:
        placement = verdicts[node].placement if node in verdicts else "npu"
        if placement == "cpu" or (graph.is_constant(node) and not is_qdq_node(graph, node)):
            continue
        if placement == "folded" and not node.captures and at_hand.isdisjoint(node.inputs):
            continue
        if placement != "folded" and not at_hand.issuperset(_outer_operands(graph, node)):
            yield node
        else:
            at_hand.update(node.reads, node.outputs)


def _outer_operands(graph: Graph, node: Node) -> set[str]:
    """What only feeds a constant is folded into the body."""
    bodies = live_bodies(graph, node) if node.captures else ()
    computing = (one for body in bodies for one in body.nodes if body.graph and not body.graph.is_constant(one))
    return {name for one in computing for name in one.reads}.intersection(node.captures).difference(node.inputs)
