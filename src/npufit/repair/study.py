"""Tries the forms of all faults in small, beside the originals as controls, and ranks those that cure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest

from npufit.device.cutter import Cutter
from npufit.device.fault import kind_of
from npufit.device.locate import wrong_windows
from npufit.device.piece import Piece
from npufit.numerics.noise import is_above
from npufit.numerics.reference import Feeds
from npufit.numerics.tolerances import CLEARLY_MORE, FAR_MORE
from npufit.reduction.secrets import secrets
from npufit.reduction.synthetic import with_synthetic
from npufit.repair.bench import Answer, Bench
from npufit.repair.faults import Fault, Proof, ops_at, passed_kinds
from npufit.repair.forms import Draft, Workshop

_MOST_BLIND_FORMS = 2
_FIRST_WAVE_OPERATORS = 200  # for each fault
_FAR_CHEAPER = 3
_FIRST_WAVE_FORMS = 3  # at least
_CRASHING_KIND = 100  # the risk of a form that keeps an operator just like one that crashes


@dataclass
class _Case:
    fault: Fault
    drafts: list[Draft]
    control: Piece | None  # a crash's would take the whole call down
    made_up: Piece | None  # the control with synthetic values, for the reproducer


class Study:
    def __init__(self, workshop: Workshop, bench: Bench) -> None:
        self._workshop, self._bench = workshop, bench
        self.feeds: Feeds = {}  # the sample that shows the faults
        self._cut: tuple[Feeds, Cutter] | None = None
        self._distrusted: set[str] = set()  # operator types that have failed in any way
        self._distrusted_then: dict[Fault, set[str]] = {}

    @property
    def _parts(self) -> Cutter:
        if self._cut is None or self._cut[0] is not self.feeds:
            self._cut = self.feeds, Cutter(self._workshop.graph, self.feeds, records_all=True)
        return self._cut[1]

    def run(self, faults: Sequence[Fault], spared: int) -> None:
        """Fill in each fault's forms, what was tried, and its proof."""
        graph = self._workshop.graph
        self._distrusted |= {op.type for one in faults if len(one.sites[0]) == 1 for op in ops_at(graph, one.sites[0])}
        if not faults or self._bench.device.left <= spared:
            return
        cases = [self._case(fault) for fault in faults if self._can_be_cut_out(fault)]
        drafts = {draft.piece: (case, draft) for case in cases for draft in case.drafts}
        in_turns = [draft.piece for turn in zip_longest(*(case.drafts for case in cases)) for draft in turn if draft]
        early = {draft for case in cases for draft in _first_wave(case.drafts)}
        waves = {piece: (self._risk(draft, cases), draft not in early) for piece, (_, draft) in drafts.items()}
        order = sorted({(0, False), *waves.values()})
        groups = [[piece for piece in in_turns if waves[piece] == wave] for wave in order]
        groups[0][:0] = [piece for case in cases for piece in (case.control, case.made_up) if piece]

        def is_wanted(piece: Piece) -> bool:
            if piece not in drafts:
                return True
            case, draft = drafts[piece]
            best = next((one for one in self._cures(case) if not self._is_on_cpu(one)), None)
            return best is None or (not self._bench.crashes and draft.price * _FAR_CHEAPER < best.price)

        self._bench.ask(groups, "forms of the culprits", spared=spared, is_wanted=is_wanted)
        for case in cases:
            self._conclude(case)

    def deepen(self, faults: Sequence[Fault], spared: int) -> None:
        """For faults that no form has cured: add neighbours where the control was right, or avoid more operators."""
        hidden = [one for one in faults if one.kind == "wrong-result" and not one.is_shown_in_small]
        again = [one for one in faults if self._distrusted - self._distrusted_then.get(one, self._distrusted)]
        again = [fault for fault in again if fault.is_shown_in_small]
        for fault in faults:
            fault.is_deepened = True
        if hidden and self._bench.device.left > spared + 1:
            around = {name for fault in hidden for site in fault.sites for name in site}
            session, precision = self._bench.device, self._bench.tester.precision
            calls = session.left - spared - 1
            windows = wrong_windows(session, self._parts, precision, around=around, most_calls=calls) or []
            for fault in hidden:
                own = {name for site in fault.sites for name in site}
                if sites := [window.site for window in windows if own & set(window.site)]:
                    outlines = [[op.type for op in ops_at(self._workshop.graph, site)] for site in sites]
                    fault.sites = [site for site, outline in zip(sites, outlines) if outline == outlines[0]]
                    fault.unflagged = []
        self.run([*hidden, *again], spared)

    def _can_be_cut_out(self, fault: Fault) -> bool:
        """A piece has fixed shapes, so it would clear an operator that falls back for having none."""
        ops = ops_at(self._workshop.graph, fault.sites[0])
        is_static = all(tensor.type.shape is not None for op in ops for tensor in (*op.inputs, *op.outputs))
        return (is_static or fault.kind != "fallback") and all(op.name in self._parts.numbers for op in ops)

    def _case(self, fault: Fault) -> _Case:
        self._distrusted_then[fault] = set(self._distrusted)
        drafts = self._workshop.drafts(fault, self._parts, self._distrusted)
        if fault.kind == "crash":
            return _Case(fault, drafts, None, None)
        control = self._parts.piece(self._parts.numbers[name] for name in fault.sites[0])
        made_up = with_synthetic(control, secrets(control))
        return _Case(fault, drafts, control, None if made_up is control else made_up)

    def _risk(self, draft: Draft, cases: Sequence[_Case]) -> int:
        """0 for a form without an operator that may crash, and the more the closer it comes to one that does."""
        sites = [case.fault.sites[0] for case in cases if case.fault.kind == "crash"]
        if not sites:
            return 0
        crashing = [kind_of(op) for site in sites for op in ops_at(self._workshop.graph, site)]
        if any(len(site) > 1 for site in sites):  # only trying tells which forms part the operators
            return 0 if draft.form.is_barrier else 1
        passed = passed_kinds(self._bench.device, {kind.type for kind in crashing})
        doubtful = [kind for kind in map(kind_of, draft.piece.graph.ops()) if kind not in passed]
        pairs = [(kind, other) for kind in doubtful for other in crashing if kind.type == other.type]
        return max(
            (_CRASHING_KIND if one == other else 1 + len(one.traits & other.traits) for one, other in pairs), default=0
        )

    def _is_on_cpu(self, draft: Draft) -> bool:
        answer = self._bench.answers[draft.piece]
        return bool(answer.on_cpu) if answer.outcome.placement else draft.form.is_on_cpu

    def _objection(self, case: _Case, draft: Draft) -> str | None:
        answer, control = self._bench.answers[draft.piece], self._answer(case.control)
        if answer.outcome.status != "ok":
            return f"{answer.outcome.status}: {answer.outcome.message}"
        if answer.wrong:
            return "its result is wrong"
        if case.fault.kind == "fallback" and self._is_on_cpu(draft):
            return f"its {', '.join(sorted(answer.on_cpu)) or 'operator'} runs on the CPU"
        if control and control.wrong:
            # More operators are allowed more noise, which can cover the very same fault.
            is_another = not draft.types & {op.type for op in ops_at(self._workshop.graph, case.fault.sites[0])}
            is_fine = CLEARLY_MORE * answer.error <= control.error or (is_another and answer.grade == "close")
        else:  # a crash leaves no original to compare with
            is_fine = answer.grade == "close" or control is None or not _is_far_above(answer.error, control.error)
        return None if is_fine and answer.grade != "ruined" else f"it is {answer.error:.1%} off"

    def _cures(self, case: _Case) -> list[Draft]:
        """The best first: on the NPU, then about as accurate as any, then cheap."""
        answers = self._bench.answers
        good = [draft for draft in case.drafts if draft.piece in answers and not self._objection(case, draft)]
        least = min((answers[draft.piece].error for draft in good if not self._is_on_cpu(draft)), default=0.0)
        return sorted(good, key=lambda one: (self._is_on_cpu(one), _is_far_above(answers[one.piece].error, least)))

    def _answer(self, piece: Piece | None) -> Answer | None:
        return self._bench.answers.get(piece) if piece else None

    def _conclude(self, case: _Case) -> None:
        fault, answers, cures = case.fault, self._bench.answers, self._cures(case)
        for draft in (draft for draft in case.drafts if draft.piece in answers):
            self._distrusted |= answers[draft.piece].on_cpu
            passed = "right, but on the CPU" if self._is_on_cpu(draft) else "right in small"
            fault.tried[draft.label] = self._objection(case, draft) or passed
        for piece in filter(None, (case.control, case.made_up)):
            if (answer := answers.get(piece)) and (answer.on_cpu if fault.kind == "fallback" else answer.wrong):
                fault.proof = Proof(piece, answer.outcome)
        control, least = self._answer(case.control), min((answers[one.piece].error for one in cures), default=1.0)
        stands_out = fault.kind == "wrong-result" and control is not None and _is_far_above(control.error, least)
        fault.is_shown_in_small = fault.kind == "crash" or fault.proof is not None or stands_out
        if not fault.is_shown_in_small:
            # Then only the whole model can tell the forms apart. The less of the original they keep, the better.
            own = {op.type for op in ops_at(self._workshop.graph, fault.sites[0])}
            is_last_resort = fault.is_deepened and fault.kind == "wrong-result"
            cures = sorted(cures, key=lambda one: bool(one.types & own))[: _MOST_BLIND_FORMS * is_last_resort]
        fault.forms = [replace(draft.form, is_on_cpu=self._is_on_cpu(draft)) for draft in cures]


def _first_wave(drafts: Sequence[Draft]) -> list[Draft]:
    """A compiler's time grows with the nodes. So first comes the cheapest of each make-up, as far as there is room."""
    cheapest = {(frozenset(one.types), one.form.anchor, one.form.rescales): one for one in reversed(drafts)}
    ranked = sorted(drafts, key=lambda one: (one.form.is_on_cpu, one not in cheapest.values(), not one.form.is_barrier))
    totals = accumulate(sum(1 for _ in one.piece.graph.ops()) for one in ranked)
    return [
        one
        for index, (one, total) in enumerate(zip(ranked, totals))
        if index < _FIRST_WAVE_FORMS or total <= _FIRST_WAVE_OPERATORS
    ]


def _is_far_above(error: float, other: float) -> bool:
    return is_above(error, other, "float16", FAR_MORE)
