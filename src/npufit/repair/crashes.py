"""Finds the operators that make a toolchain crash or hang, and those of their type that are likely to as well."""

import re
from collections.abc import Collection

from npufit.device.cutter import Cutter
from npufit.device.fault import Fault, Reproduction, kind_of, kind_of_failure
from npufit.device.minimize import needed_operators
from npufit.device.piece import Piece
from npufit.device.session import Session, control_model
from npufit.graph import Graph, Op
from npufit.graph.fingerprint import sizes_key
from npufit.numerics.reference import Feeds
from npufit.reduction.synthetic import with_synthetic
from npufit.repair.faults import ops_at, passed_kinds
from npufit.toolchain.interface import Outcome

_MOST_TOGETHER = 8  # a crash that needs more operators is about the model's size, which no rewrite of one cures


class _NoCulpritError(Exception):
    pass


class CrashSearch:
    """Answers the minimiser's questions, where any failure counts."""

    def __init__(self, graph: Graph, feeds: Feeds, session: Session, outcome: Outcome) -> None:
        """`outcome` is the whole model's failure."""
        self._cutter, self._session, self._outcome = Cutter(graph, feeds), session, outcome
        self._shown: dict[frozenset[int], Reproduction] = {}
        self._has_hung = outcome.status == "timeout"  # then parts get only as long as good calls suggest
        self._waits_in_full = False  # for a hang, once a slow operator was taken for one

    def run(self, suspects: Collection[str]) -> list[Fault]:
        """The fault, then those at like sites."""
        cutter, session = self._cutter, self._session
        if self._has_hung and not session.successes:
            self._require_working_toolchain()  # which also shows how long a good call takes
        ops = [op for op in cutter.graph.ops() if op.name in cutter.numbers]
        words = set(re.findall(r"[^\s'\"(),:;]+", self._outcome.message))
        likely = [op.name for op in ops if op.name in words] or [op.name for op in ops if op.type in words]
        numbers = [cutter.numbers[name] for name in likely or suspects if name in cutter.numbers]
        try:
            needed = sorted(needed_operators(cutter, self, numbers))
            if self._was_only_slow(needed):
                self._waits_in_full, self._shown = True, {}
                needed = sorted(needed_operators(cutter, self, numbers))
        except _NoCulpritError:
            return [Fault(kind_of_failure(self._outcome), (), self._outcome.message)]
        if not session.successes:
            self._require_working_toolchain(needed)
        shown = self._shown.get(frozenset(needed))
        outcome, site = shown.outcome if shown else self._outcome, tuple(cutter.operators[one].name for one in needed)
        found = Fault(kind_of_failure(outcome), site, outcome.message, reproduction=shown)
        like = self._like_sites(ops_at(cutter.graph, site), ops)
        return [found, *(Fault(found.kind, tuple(op.name for op in other), found.message) for other in like)]

    def shows(self, operators: Collection[int]) -> bool:
        return self._fails(operators, self._cutter.piece(operators), "")

    def shows_as_final(self, operators: Collection[int]) -> bool:
        made_up = with_synthetic(self._cutter.piece(operators)) if len(operators) <= _MOST_TOGETHER else None
        return made_up is not None and self._fails(operators, made_up, ", with synthetic values")

    def repeat_last_success(self) -> None:
        """Gives up on a crash of many operators. The minimiser calls this once it needs more than two."""
        if min(map(len, self._shown), default=len(self._cutter.operators)) > _MOST_TOGETHER:
            raise _NoCulpritError

    def is_irregular(self) -> bool:
        return False

    def _fails(self, operators: Collection[int], piece: Piece, detail: str, *, is_patient: bool = False) -> bool:
        task = f"looking for the crash in {len(operators):,} of {len(self._cutter.operators):,} operators{detail}"
        waits = is_patient or self._waits_in_full or not self._has_hung
        outcome = self._session.run_one(piece.graph, piece.feeds, task, is_patient=waits)
        self._has_hung |= outcome.status == "timeout"
        if outcome.status != "ok" and (piece.synthetic or is_patient or frozenset(operators) not in self._shown):
            self._shown[frozenset(operators)] = Reproduction(piece, outcome)
        return outcome.status != "ok"

    def _was_only_slow(self, culprits: Collection[int]) -> bool:
        """Whether culprits that ran into a shortened time limit pass with the full one."""
        shown = self._shown.get(frozenset(culprits))
        if shown is None or shown.outcome.status != "timeout":
            return False
        return not self._fails(culprits, shown.piece, ", with the full time limit", is_patient=True)

    def _require_working_toolchain(self, culprits: Collection[int] | None = None) -> None:
        """Runs a control of no type that the culprits have, or before they are known, that the model has."""
        operators = self._cutter.operators
        avoided = {node.op for number, node in enumerate(operators) if culprits is None or number in culprits}
        self._session.require_working_toolchain([control_model(avoided, self._cutter.graph.opset)])

    def _like_sites(self, culprits: list[Op], ops: list[Op]) -> list[list[Op]]:
        first, last = culprits[0], culprits[-1]
        if len(culprits) == 1:
            return [[op] for op in self._like_operators(first, ops)]
        if len(culprits) > 2 or first not in last.producers:
            return []
        pairs = ([before, op] for op in ops if op.type == last.type for before in op.producers)
        return [pair for pair in pairs if pair[0].type == first.type and pair != culprits]

    def _like_operators(self, culprit: Op, ops: list[Op]) -> list[Op]:
        """Those of the culprit's type that are likely to crash too. A search for each would take several calls."""
        kinds = {op: kind_of(op) for op in ops if op.type == culprit.type}
        own = kinds.pop(culprit, None) or kind_of(culprit)
        passed = passed_kinds(self._session, [culprit.type])
        if own in passed:
            return [op for op, kind in kinds.items() if kind == own and sizes_key(op) == sizes_key(culprit)]
        others = [op for op, kind in kinds.items() if kind != own]
        if others and not passed:
            plainest = min(others, key=lambda op: (len(kinds[op].traits & own.traits), len(kinds[op].traits)))
            if self.shows([self._cutter.numbers[plainest.name]]):
                return list(kinds)
            passed = {kinds[plainest]}
        telling = own.trait_names - {name for kind in passed for name in kind.trait_names}
        return [op for op, kind in kinds.items() if kind == own or (telling and telling <= kind.trait_names)]
