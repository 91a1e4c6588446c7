"""Cures one operator: takes the best chain of rewrites that passes its check, and leaves it applied."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from npufit.fix.chains import Chain, Lessons, Place, Reasons
from npufit.fix.fixed_point import require_sound_in
from npufit.fix.growing import Grower
from npufit.fix.ledger import Entry, Ledger
from npufit.fix.options import FixOptions
from npufit.fix.signature import structure
from npufit.graph import Graph, Node, Op
from npufit.graph.features.ranges import WIPES_OUT, would_wipe_out
from npufit.graph.work import RELABELS
from npufit.rewrites.registry import Declined, Grade, Rewrite, all_rewrites, require, rewrites_for
from npufit.rewrites.style import Style
from npufit.rewrites.verify import Agreement, TooNoisy, after_graph, before_graph, verify
from npufit.rewrites.wiring import bypass

NEEDS_INPUTS = "the cure adds quantisation noise, so it needs sample data from --inputs"


@dataclass(frozen=True)
class Cure:
    node: Node
    root: str  # the node of the graph at the search's start that `node` is, or was made for
    chain: Chain
    cured: tuple[str, ...]  # the rules that spoke against the node
    added: tuple[str, ...]  # node names
    before: Graph
    after: Graph
    agreement: Agreement


@dataclass(frozen=True)
class _Checked:
    entries: list[Entry]
    before: Graph
    after: Graph
    agreement: Agreement


# In nodes tried. After so much effort in vain, only small cures are still looked for, except for faults.
_EFFORT_FOR_ONE, _WASTE_ALLOWED, _EFFORT_WHEN_TIRED = 30_000, 60_000, 600

Veto = Callable[[Op, Chain], str | None]


class Search:
    def __init__(self, ledger: Ledger, options: FixOptions, style: Style, lessons: Lessons) -> None:
        self.ledger, self.graph = ledger, ledger.graph
        self.options, self.style, self.lessons = options, style, lessons
        self._grower = Grower(ledger, options, style, lessons)
        self.reasons: dict[Node, Reasons] = {}  # of the operators that were not cured
        self.roots: dict[str, str] = {}  # for each new node, by name
        self._failed_among: dict[Node, set[Node]] = {}  # it is tried again only when a neighbour has changed

    def is_troubled(self, node: Node) -> bool:
        cost = self.ledger.cost(node)
        # Nothing is plainer than a Reshape, so a doubt about one cannot be rewritten away.
        is_suspected = (cost.doubts and node.op not in RELABELS) or (cost.dangers and self.options.suspicions)
        return bool(cost.faults or cost.off_npu or cost.losses or is_suspected)

    def cure(self, op: Op, veto: Veto, forced: str | None = None) -> Cure | None:
        """`veto` may turn a chain down for what it does to the model as a whole."""
        has_failed = not forced and op.node in self._failed_among
        if has_failed and self._failed_among[op.node] == set(self.ledger.around([op.node])):
            return None
        start = self.ledger.effort
        is_patient = self.lessons.wasted_effort < _WASTE_ALLOWED or self.ledger.cost(op.node).faults
        self._grower.effort_limit = start + (_EFFORT_FOR_ONE if is_patient else _EFFORT_WHEN_TIRED)
        cure = self._first_that_passes(op, veto, forced)
        if cure is None and self.ledger.effort > start:
            self.lessons.wasted_effort += self.ledger.effort - start
            self._failed_among[op.node] = set(self.ledger.around([op.node]))
        return cure

    def _first_that_passes(self, op: Op, veto: Veto, forced: str | None) -> Cure | None:
        reasons = self.reasons[op.node] = {}
        chains = self._forced(op, forced, reasons) if forced else self._grower.helpful(op, Place(), reasons)
        noisy: dict[Rewrite, None] = {}
        for found in itertools.chain(chains, self._calibrated(op, noisy, reasons)):
            for chain in self._with_careful_retry(op, found):
                if objection := veto(op, chain):
                    reasons[chain.first.rewrite.id] = objection
                    break
                try:
                    return self._accept(op, chain)
                except Declined as reason:
                    reasons[chain.first.rewrite.id] = str(reason)
                    if isinstance(reason, TooNoisy):
                        noisy[chain.first.rewrite] = None
        return None

    def _accept(self, op: Op, chain: Chain) -> Cure:
        """Raises Declined when the chain fails its check."""
        cured = tuple(rule.id for rule in self.ledger.verdict(op.node).findings)
        checked = self._apply_checked(chain)
        added = [node.name for entry in checked.entries for node in entry.undo.removed]
        self._bypass_identities(added)
        del self.reasons[op.node]
        root = self.roots.get(op.name, op.name)
        self.roots.update(dict.fromkeys(added, root))
        remaining = tuple(filter(self.graph.node, added))
        return Cure(op.node, root, chain, cured, remaining, checked.before, checked.after, checked.agreement)

    def _forced(self, op: Op, name: str, reasons: Reasons) -> Iterator[Chain]:
        rewrite = all_rewrites()[name]
        try:
            require(rewrite in rewrites_for(op.type), f"it is for {', '.join(rewrite.ops)}, not for {op.type}")
            yield self._grower.grow(rewrite, op, Place())
        except Declined as reason:
            reasons[name] = str(reason)

    def _calibrated(self, op: Op, noisy: Iterable[Rewrite], reasons: Reasons) -> Iterator[Chain]:
        """The last resort: chains that would help, but that stay within no quantisation step without sample data."""
        for rewrite in list(noisy):
            if self.style.calibration is None:
                reasons[rewrite.id] = NEEDS_INPUTS
                continue
            try:
                chain = self._grower.grow(rewrite, op, Place(is_calibrated=True))
                require(self._grower.is_gain(chain, Place()) or op.name in self.options.forced, "it does no good here")
                yield replace(chain, is_calibrated=True)
            except Declined as reason:
                reasons[rewrite.id] = str(reason)

    def _with_careful_retry(self, op: Op, chain: Chain) -> Iterator[Chain]:
        """When a chain fails its check, one bad link may be to blame: search it again, checking every link."""
        yield chain
        if len(chain.rewrites) > 1 and chain.grade is not Grade.NOISE:
            careful = Place(check_link=lambda link: self._apply_checked(link).entries)
            with suppress(Declined):
                # No later link can make up for the first one.
                head = replace(chain, patches=chain.patches[:1], rewrites=chain.rewrites[:1])
                self.ledger.revert(self._apply_checked(head).entries)
                retried = self._grower.grow(chain.first.rewrite, op, careful)
                if self._grower.is_gain(retried, careful):
                    yield retried

    def _apply_checked(self, chain: Chain) -> _Checked:
        # The error of a whole tensor does not show that its small part is gone.
        require(not chain.needs_data or not any(map(would_wipe_out, chain.first.covered)), WIPES_OUT)
        if chain.needs_data and not chain.is_calibrated:
            raise TooNoisy("it adds quantisation noise")
        before = before_graph(chain.first)
        calibration = self.style.calibration if chain.is_calibrated else None
        samples = calibration.values(self.graph, before.inputs) if calibration else None
        entries = list(map(self.ledger.apply, chain.patches))
        checks = self.lessons.checks
        try:
            after = after_graph(self.graph, before)
            key: Hashable = (*chain.first.nodes, *chain.rewrites, chain.is_calibrated)
            # Repeated blocks without trained weights of their own are the very same check.
            twin = key if samples or key in checks else (structure(before), structure(after), *chain.rewrites)
            if twin not in checks:
                agreement = verify(before, after, chain.grade, samples)
                if chain.grade is not Grade.EXACT and chain.first.rewrite.id not in self.options.named:
                    require_sound_in(self.ledger.judge.target.precision, before, after, self._fused(after))
                checks[twin] = agreement
        except Declined:
            self.ledger.revert(entries)
            raise
        return _Checked(entries, before, after, checks.setdefault(key, checks[twin]))

    def _fused(self, part: Graph) -> set[str]:
        """Its nodes that the vendor merges with their neighbours."""
        nodes = (op.node for op in part.ops())
        return {node.name for node in nodes if any(r.pattern and r.placement for r in self.ledger.verdict(node).rules)}

    def _bypass_identities(self, names: list[str]) -> None:
        for name in names:
            node = self.graph.node(name)
            if node and node.op == "Identity" and (patch := bypass(self.graph, node)):
                self.ledger.apply(patch)
