"""Lists the equivalent forms of a site, each cut out as a small model, and builds the whole model with chosen ones."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from npufit.device.cutter import Cutter
from npufit.device.piece import Piece
from npufit.graph import Graph, Op
from npufit.graph.work import operations
from npufit.prediction.judge import Judge
from npufit.repair.faults import Fault, Form, Site, ops_at
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, all_rewrites, rewrites_for
from npufit.rewrites.sample_values import SampleValues
from npufit.rewrites.verify import after_graph
from npufit.rules.schema import Profile, Rule
from npufit.rules.target import Target
from npufit.search.chains import Chain
from npufit.search.cures import Cure, CureFinder
from npufit.search.ledger import Ledger
from npufit.search.limits import MOST_NODES_FOR_A_CHEAP_TAIL, default_compute_cap
from npufit.search.options import SearchOptions

_AVOIDED = "avoided-operator"


@dataclass(frozen=True, eq=False)
class Draft:
    form: Form
    label: str
    piece: Piece
    price: int
    made: list[Op]  # the form's own operators, in the piece
    is_defective: bool  # by our rules

    @property
    def types(self) -> set[str]:
        return {op.type for op in self.made}


@dataclass(frozen=True)
class Change:
    fault: Fault
    site: Site
    form: Form
    cure: Cure

    @property
    def label(self) -> str:
        chain = " + ".join(self.cure.chain.rewrite_ids)
        return f"{chain} at {self.site[self.form.anchor]}" if len(self.site) > 1 else chain


class Workshop:
    def __init__(
        self, graph: Graph, target: Target, options: SearchOptions, values: SampleValues | None, room: float | None
    ) -> None:
        """`room` is the compute that may be added, when the user has set a cap."""
        self.graph, self._target, self._options, self._values, self._room = graph, target, options, values, room
        self._allowance = default_compute_cap(sum(map(operations, graph.ops())))
        self._scratches: dict[frozenset[str], tuple[Ledger, CureFinder]] = {}

    def drafts(self, fault: Fault, parts: Cutter, distrusted: Collection[str]) -> list[Draft]:
        """Each form of the fault's first site that is equivalent on ONNX Runtime, the cheapest first."""
        found: dict[object, Draft] = {}
        for anchor, op in enumerate(ops_at(self.graph, fault.sites[0])):
            for name in self._offered(op, fault, anchor):
                for draft in self._variants(fault, Form(anchor, name), parts, op.type, distrusted):
                    if not draft.is_defective and draft.piece.graph.inputs:
                        found.setdefault(_structure(draft.piece.graph), draft)
        # Rescaling can part a fusion as well, but only by chance.
        preferred = self._options.preferred
        return sorted(found.values(), key=lambda one: (one.form.rewrite not in preferred, one.form.rescales, one.price))

    def build(self, faults: Sequence[Fault]) -> tuple[Graph, list[Change]]:
        """The model with each fault's first form at all its sites, or the next where that one does not fit."""
        graph, changes, spent = self.graph.copy(), [], 0
        search, avoided = None, None
        for fault in faults:
            # Values that leave float16's range say nothing of other operators of the kind.
            for site in (*fault.sites, *(() if fault.forms[0].rescales else fault.unflagged)):
                for form in fault.forms if all(map(graph.node, site)) else ():
                    if search is None or form.avoided != avoided:
                        search, avoided = self._search(Ledger(graph, self._judge(form.avoided))), form.avoided
                    if cure := self._cure(search, fault, site, form, spent):
                        changes.append(Change(fault, site, form, cure))
                        spent += cure.chain.change.work
                        break
        return graph, changes

    def _offered(self, op: Op, fault: Fault, anchor: int) -> Iterator[str]:
        options, last = self._options, len(fault.sites[0]) - 1
        for rewrite in rewrites_for(op.type):
            # A barrier at the edge of a site helps only if the fault needs a neighbour that could not be found.
            is_before = anchor == 0 and rewrite.id.startswith("barrier-before")
            is_after = anchor == last and rewrite.id.startswith("barrier-after")
            if (is_before or is_after) and (last or not fault.is_deepened):
                continue
            is_allowed = (
                rewrite.grade is not Grade.APPROXIMATE or options.approximate or rewrite.id in options.preferred
            )
            if is_allowed and rewrite.id not in options.forbid:
                yield rewrite.id

    def _variants(
        self, fault: Fault, form: Form, parts: Cutter, own_type: str, distrusted: Collection[str]
    ) -> Iterator[Draft]:
        """The form as it is, then without the culprit's own type, then without any type that has failed."""
        draft = self._draft(fault, form, parts)
        for avoided in (frozenset({own_type}), frozenset({own_type, *distrusted})):
            if draft is None or form.is_barrier or form.rescales:
                break
            if draft.types & avoided and draft.form.avoided != avoided:
                yield draft
                draft = self._draft(fault, replace(form, avoided=avoided), parts)
        if draft:
            yield draft

    def _draft(self, fault: Fault, form: Form, parts: Cutter) -> Draft | None:
        if form.avoided not in self._scratches:
            ledger = Ledger(self.graph.copy(), self._judge(form.avoided))
            self._scratches[form.avoided] = ledger, self._search(ledger)
        (ledger, search), site = self._scratches[form.avoided], fault.sites[0]
        if not (cure := self._cure(search, fault, site, form, 0)):
            return None
        try:
            ledger.undo_to(len(cure.chain.patches))  # its Identity nodes keep the names of the results
            names = {*site, *(op.name for op in cure.chain.first.covered)}
            before = parts.piece(parts.numbers[name] for name in names)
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
        # The toolchain's word outranks a predicted fallback, but it cannot clear a defect that boards have shown.
        is_defective = any(rule.kind != "fallback" and rule.id != _AVOIDED for rule in rules)
        piece = Piece(after, {name: before.feeds[name] for name in after.inputs})
        form = replace(form, is_on_cpu=any(rule.kind == "fallback" for rule in rules))
        return Draft(form, Change(fault, site, form, cure).label, piece, self._price(fault, cure), made, is_defective)

    def _price(self, fault: Fault, cure: Cure) -> int:
        """Of the site once it is cured, so that prices can be compared as ratios."""
        ledger, _ = self._scratches[frozenset()]
        return cure.chain.change.cost + sum(ledger.score(op.node).cost for op in ops_at(self.graph, fault.sites[0]))

    def _cure(self, search: CureFinder, fault: Fault, site: Site, form: Form, spent: int) -> Cure | None:
        def veto(op: Op, chain: Chain) -> Declined | None:
            work, is_optional = chain.change.work, fault.kind == "fallback"
            if self._room is not None and work > 0 and spent + work > self._room:
                fault.tried[form.rewrite] = "it adds more compute than --max-added-compute allows"
                return Declined("too dear")
            is_huge_tail = chain.change.operators > MOST_NODES_FOR_A_CHEAP_TAIL and not op.consumers
            if is_optional and (is_huge_tail or (self._room is None and spent + work > self._allowance)):
                fault.tried[form.rewrite] = "it costs too much to spare the CPU one step"
                return Declined("too dear")
            return None

        (op,) = ops_at(search.graph, (site[form.anchor],))
        return search.cure(op, veto, form.rewrite)

    def _search(self, ledger: Ledger) -> CureFinder:
        return CureFinder(ledger, self._options, self._values)

    def _judge(self, avoided: frozenset[str]) -> Judge:
        """Calling a type faulty makes the search go on until a form is free of it."""
        if not avoided:
            return Judge(self._target, self.graph)
        cures = [one.id for one in all_rewrites().values() if one.needs_evidence and avoided & set(one.ops)]
        ops = sorted(avoided)
        rule = Rule(id=_AVOIDED, evidence="measured", source="", message="-", kind="crash", ops=ops, rewrites=cures)
        return Judge(replace(self._target, profiles=(*self._target.profiles, Profile(rule=[rule]))), self.graph)


def _structure(graph: Graph) -> object:
    """The same for two forms that differ only in their names."""
    numbers = {name: index for index, name in enumerate(graph.producers)}

    def operand(name: str) -> object:
        if name not in graph.weights:
            return numbers.get(name, name)
        return graph.type(name), graph.value(name).reshape(-1)[:16].tobytes()

    return tuple((node.op, node.attribute_key, *map(operand, node.reads)) for node in graph.nodes)
