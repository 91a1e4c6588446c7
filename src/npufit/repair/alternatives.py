"""Lists the equivalent alternatives to a faulty site, and builds the whole model with the chosen ones."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from npufit.device.cutter import Cutter
from npufit.device.fault import Site
from npufit.device.piece import Piece
from npufit.graph import Graph, Op
from npufit.graph.fingerprint import graph_key
from npufit.prediction.judge import Judge
from npufit.repair.faults import FaultGroup, RewriteChoice, SiteChange, ops_at
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Role, all_rewrites, rewrites_for
from npufit.rewrites.sample_values import SampleValues
from npufit.rewrites.verify import after_graph
from npufit.rules.schema import Profile, Rule
from npufit.rules.target import Target
from npufit.search.chains import Chain
from npufit.search.cures import CureFinder
from npufit.search.ledger import Ledger
from npufit.search.objective import fallback_overhead, nanoseconds, too_slow
from npufit.search.options import SearchOptions

_AVOIDED = "avoided-operator"


@dataclass(frozen=True, eq=False)
class Alternative:
    """A site after one choice of rewrite, cut out as a model of its own."""

    choice: RewriteChoice
    label: str
    piece: Piece
    cost: int  # the time of the whole site, so that costs can be compared as ratios
    types: frozenset[str]  # of the operators that the rewrites made
    is_defective: bool  # by our rules


class Rewriter:
    def __init__(
        self, graph: Graph, target: Target, options: SearchOptions, values: SampleValues | None, room: float | None
    ) -> None:
        """`room` is the compute that may be added, when the user has set a cap."""
        self.graph, self._target, self._options, self._values, self._room = graph, target, options, values, room
        self.slower: dict[str, str] = {}  # the fallbacks that the rules left on purpose, by node, with the reason
        self._finders: dict[frozenset[str], CureFinder] = {}  # by the types that they avoid, each on its own copy

    @property
    def keep(self) -> Sequence[str]:
        return self._options.keep

    def of(self, graph: Graph, added_work: int) -> "Rewriter":
        """The same for a graph that has been changed."""
        room = None if self._room is None else self._room - added_work
        other = Rewriter(graph, self._target, self._options, self._values, room)
        other.slower = self.slower
        return other

    def alternatives(self, group: FaultGroup, cutter: Cutter, distrusted: Collection[str]) -> list[Alternative]:
        """Each alternative to the group's first site that is equivalent on ONNX Runtime, the cheapest first."""
        found: dict[Hashable, Alternative] = {}
        for anchor, op in enumerate(ops_at(self.graph, group.sites[0])):
            for name in self._offered(op, group):
                for one in self._variants(group, RewriteChoice(anchor, name), cutter, op.type, distrusted):
                    if not one.is_defective and one.piece.graph.inputs:
                        found.setdefault(graph_key(one.piece.graph), one)

        def rank(one: Alternative) -> tuple[bool, bool, int]:
            # Rescaling can part a fusion as well, but only by chance.
            return one.choice.rewrite not in self._options.preferred, one.choice.role is Role.RESCALES, one.cost

        return sorted(found.values(), key=rank)

    def build(self, groups: Sequence[FaultGroup]) -> tuple[Graph, list[SiteChange]]:
        """The model with each group's first choice at all its sites, or the next where that one does not fit."""
        graph, changes, spent = self.graph.copy(), [], 0
        finder, avoided = None, None
        for group in groups:
            # Values that leave float16's range say nothing of other operators of the kind.
            for site in (*group.sites, *(() if group.choices[0].role is Role.RESCALES else group.unflagged)):
                for choice in group.choices if all(map(graph.node, site)) else ():
                    if finder is None or choice.avoided != avoided:
                        finder, avoided = self._finder(graph, choice.avoided), choice.avoided
                    if change := self._apply(finder, group, site, choice, spent):
                        changes.append(change)
                        spent += change.cure.chain.change.work
                        break
        return graph, changes

    def _offered(self, op: Op, group: FaultGroup) -> Iterator[str]:
        site = group.sites[0]
        for rewrite in rewrites_for(op.type):
            # A barrier at the edge of a site helps only if the fault needs a neighbour that could not be found.
            parted = op.producers if rewrite.role is Role.BARRIER_BEFORE else op.consumers
            is_at_edge = rewrite.role.is_barrier and not any(one.name in site for one in parted)
            if (not is_at_edge or (group.is_widened and len(site) == 1)) and not self._options.ruling_out(rewrite):
                yield rewrite.id

    def _variants(
        self, group: FaultGroup, choice: RewriteChoice, cutter: Cutter, own_type: str, distrusted: Collection[str]
    ) -> Iterator[Alternative]:
        """The rewrite as it is, then without the culprit's own type, then without any type that has failed."""
        found = self._cut_out(group, choice, cutter)
        for avoided in (frozenset({own_type}), frozenset({own_type, *distrusted})):
            if found and choice.role is Role.REPLACES and found.types & avoided and found.choice.avoided != avoided:
                yield found
                found = self._cut_out(group, replace(choice, avoided=avoided), cutter)
        if found:
            yield found

    def _cut_out(self, group: FaultGroup, choice: RewriteChoice, cutter: Cutter) -> Alternative | None:
        """Applies the choice at the first site, cuts the result out, and takes the change back."""
        if choice.avoided not in self._finders:
            self._finders[choice.avoided] = self._finder(self.graph.copy(), choice.avoided)
        finder, site = self._finders[choice.avoided], group.sites[0]
        if not (change := self._apply(finder, group, site, choice, 0)):
            return None
        ledger, cure = finder.ledger, change.cure
        try:
            ledger.undo_to(len(cure.chain.patches))  # its Identity nodes keep the names of the results
            names = {*site, *(op.name for op in cure.chain.first.covered)}
            before = cutter.piece(cutter.numbers[name] for name in names)
            if not ledger.graph.producers.keys() >= before.graph.output_set:
                return None
            after = after_graph(ledger.graph, before.graph)
            after = after.copy(inputs={name: before.graph.inputs[name] for name in after.inputs})
            made = [op for op in after.ops() if op.name in cure.added]
            rules = [rule for op in made for rule in ledger.judge(ledger.graph.op(op.node)).rules if rule.fails]
        except Declined:
            return None
        finally:
            ledger.undo_to(0)
        plain = self._finders[frozenset()].ledger
        return Alternative(
            replace(choice, is_on_cpu=any(rule.kind == "fallback" for rule in rules)),
            change.label,
            Piece(after, {name: before.feeds[name] for name in after.inputs}),
            cure.chain.least_ns + sum(plain.score(op.node).ns for op in ops_at(self.graph, site)),
            frozenset(op.type for op in made),
            # The toolchain's word outranks a predicted fallback, but it cannot clear a defect that boards have shown.
            is_defective=any(rule.kind != "fallback" and rule.id != _AVOIDED for rule in rules),
        )

    def _apply(
        self, finder: CureFinder, group: FaultGroup, site: Site, choice: RewriteChoice, spent: int
    ) -> SiteChange | None:
        """`spent` is the compute that earlier changes have added."""

        def veto(op: Op, chain: Chain) -> Declined | None:
            work = chain.change.work
            if self._room is not None and work > 0 and spent + work > self._room:
                why = "it adds more compute than --max-added-compute allows"
            elif group.kind == "fallback" and op.name in self.slower:
                why = self.slower[op.name]
            elif group.kind == "fallback" and not self._options.whole and (slower := _too_slow(chain, finder.ledger)):
                why = str(slower)
            else:
                return None
            group.tried[choice.rewrite] = why
            return Declined(why)

        (op,) = ops_at(finder.graph, (site[choice.anchor],))
        cure = finder.cure(op, veto, choice.rewrite)
        return SiteChange(group, site, choice, cure) if cure else None

    def _finder(self, graph: Graph, avoided: frozenset[str]) -> CureFinder:
        """A search on `graph` that takes the avoided types for faulty, and so goes on until a chain is free of them."""
        target = self._target
        if avoided:
            cures = [one.id for one in all_rewrites().values() if one.needs_evidence and avoided & set(one.ops)]
            ops = sorted(avoided)
            rule = Rule(id=_AVOIDED, evidence="measured", source="", message="-", kind="crash", ops=ops, rewrites=cures)
            target = replace(target, profiles=(*target.profiles, Profile(rule=[rule])))
        return CureFinder(Ledger(graph, Judge(target, self.graph)), self._options, self._values)


def _too_slow(chain: Chain, ledger: Ledger) -> Declined | None:
    """Holds a cure against the fallback that the toolchain showed, wherever the rules place the operator."""
    covered, costs = chain.first.covered, ledger.costs
    cure = sum(ledger.score(op.node).ns for op in covered) + chain.least_ns
    fallback = nanoseconds(sum(costs.operator_ms(op, "cpu") for op in covered)) + fallback_overhead(covered, costs)
    return too_slow(cure, fallback) if cure > fallback + ledger.margin else None
