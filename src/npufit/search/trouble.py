"""What is wrong with one operator, which rewrites may be tried on it, and which of their chains is the better."""

from npufit.graph import Node, Op
from npufit.graph.op_types import MOVES
from npufit.rewrites.registry import Grade, Rewrite, rewrites_for
from npufit.search.chains import Chain, Place, Reasons
from npufit.search.ledger import Cost, Ledger
from npufit.search.options import SearchOptions

_ONLY_COPY = MOVES | {"Concat", "Pad", "Resize"}


def obstacle_label(ledger: Ledger, node: Node) -> str:
    """A troubled operator in a few words, such as `Log (tidl-unsupported-operator)`."""
    findings = ledger.verdict(node).findings
    return f"{node.op} ({findings[0].id})" if findings else node.op


class Trouble:
    def __init__(self, op: Op, place: Place, ledger: Ledger, options: SearchOptions) -> None:
        self.op, self.place = op, place
        self._ledger, self._options = ledger, options
        self._findings, self._cost = ledger.verdict(op.node).findings, ledger.cost(op.node)
        self.label = obstacle_label(ledger, op.node)
        self.known_cures = [name for rule in self._findings for name in rule.rewrites]
        self.is_only_suspected = not (
            self._cost.faults or self._cost.dangers or self._cost.off_npu or self._cost.losses
        )
        # Troubles of one kind tend to be all curable or all hopeless.
        self.kind = (op.type, op.is_quantized, len(place.used), place.is_calibrated, *(r.id for r in self._findings))

    def offered(self, reasons: Reasons) -> list[Rewrite]:
        """The rewrites to try. Those that an option rules out go into `reasons`."""
        options, preferred = self._options, self._options.preferred
        measured = [rule for rule in self._findings if rule.evidence == "measured"]
        has_evidence = not self.place.used and any(rule.kind in ("wrong-result", "crash") for rule in measured)
        # Another form of the same computation would lose the same accuracy, and merely escape the rule.
        is_only_loss = self._cost.losses and not any(self._cost._replace(losses=0).harm)
        is_wiped_out = any(rule.fails and "narrowest_input_steps" in rule.when for rule in self._findings)
        needs_known_cure = is_wiped_out or (is_only_loss and (self.known_cures or not measured))
        offered = []
        for rewrite in rewrites_for(self.op.type):
            is_named = rewrite.id in self.known_cures or rewrite.id in preferred
            needs_a_name = needs_known_cure or (rewrite.needs_evidence and not has_evidence)
            if rewrite.id in self.place.used or (needs_a_name and not is_named):
                continue
            if rewrite.id in options.forbid:
                reasons[rewrite.id] = "--forbid rules it out"
            elif rewrite.grade is Grade.APPROXIMATE and not options.approximate and rewrite.id not in preferred:
                reasons[rewrite.id] = "it is approximate; --approximate allows it"
            else:
                offered.append(rewrite)
        return offered

    def left_by(self, chain: Chain) -> Cost:
        return self._cost.plus(chain.change)

    def is_ended_by(self, chain: Chain) -> bool:
        """A form that the user or a rule names may leave a suspected fallback."""
        left = self.left_by(chain)
        is_named = chain.first.rewrite.id in (*self.known_cures, *self._options.preferred)
        if is_named and not self.is_only_suspected:
            left = left._replace(doubts=0)
        # Curing its neighbours too can outweigh in the sum what the chain itself leaves wrong.
        return max(left.harm) <= 0 and not (chain.leftover.faults or chain.leftover.off_npu)

    def rank(self, chain: Chain) -> tuple[int, ...]:
        """Lower is better."""
        name = chain.first.rewrite.id
        # One step of difference can grow into many through later layers, so codes stay exact where they can.
        # Data that is only moved stays exact too: a device would round it in the Conv or MatMul that stood in.
        should_stay_exact = self.op.is_quantized or self.op.type in _ONLY_COPY
        noise = chain.grade.rank if should_stay_exact else max(chain.grade.rank, Grade.ROUNDING.rank)
        # Curing one node of a spelt-out norm by itself would spoil the fusion that cures them all.
        troubled = sum(any(self._ledger.cost(one.node).harm) for one in chain.first.covered)
        is_unasked, is_unknown = name not in self._options.preferred, name not in self.known_cures
        return chain.needs_data, is_unasked, is_unknown, noise, -troubled, chain.change.price
