"""Finds the operators that make a toolchain crash or hang, and those of their type that are likely to as well."""

from collections.abc import Collection, Iterator, Sequence

from npufit.device.cutter import Cutter
from npufit.device.fault import Fault, Reproduction, kind_of, kind_of_failure
from npufit.device.minimize import ConnectedMinimizer, prior
from npufit.device.piece import Piece
from npufit.device.session import Session
from npufit.graph import Graph, Op
from npufit.graph.fingerprint import sizes_key
from npufit.numerics.reference import Feeds
from npufit.reduction.synthetic import with_synthetic
from npufit.repair.cleanups import Cleanup, plainer_controls
from npufit.repair.faults import ops_at, passed_kinds
from npufit.repair.hints import is_same_failure, named_operators, named_types
from npufit.toolchain.interface import Outcome

_MOST_TOGETHER = 24  # a crash that needs more operators is about the model's size, which no rewrite of one cures


class CrashSearch:
    """Answers the minimiser's questions. Only the whole model's own failure counts: cutting can bring about others."""

    def __init__(self, graph: Graph, feeds: Feeds, session: Session, outcome: Outcome) -> None:
        """`outcome` is the whole model's failure."""
        self._cutter, self._session, self._outcome = Cutter(graph, feeds), session, outcome
        self._shown: dict[frozenset[int], Reproduction] = {}
        self._has_hung = outcome.status == "timeout"  # then parts get only as long as good calls suggest
        self._waits_in_full = False  # for a hang, once a slow operator was taken for one
        self._takes_any_failure = self._saw_other_failures = False
        self.cleanup: Cleanup = ()  # without which not even a plain operator builds

    def run(self, suspects: Collection[str]) -> list[Fault]:
        """The fault, then those at like sites."""
        cutter, session = self._cutter, self._session
        if self._has_hung and not session.successes:
            self._require_working_toolchain()  # which also shows how long a good call takes
        ops = [op for op in cutter.graph.ops() if op.name in cutter.numbers]
        named, types = named_operators(cutter.graph, self._outcome), named_types(cutter.graph, self._outcome)
        likely = [op.name for op in ops if op.type in types and (op.name in suspects or not suspects)]
        hints = [
            [cutter.numbers[name] for name in one if name in cutter.numbers] for one in (named, likely or suspects)
        ]
        needed = self._search(*hints)
        if self._was_only_slow(needed):
            self._waits_in_full, self._shown = True, {}
            needed = self._search(*hints)
        if len(needed) > _MOST_TOGETHER and self._saw_other_failures:  # its message may change with the model
            self._takes_any_failure = True
            needed = self._search(*hints)
        if not session.successes:
            self._require_working_toolchain(needed)
        if self.cleanup or len(needed) > _MOST_TOGETHER:
            return [Fault(kind_of_failure(self._outcome), (), self._outcome.message)]
        shown = self._shown.get(frozenset(needed))
        outcome, site = shown.outcome if shown else self._outcome, tuple(cutter.operators[one].name for one in needed)
        found = Fault(kind_of_failure(outcome), site, outcome.message, reproduction=shown)
        like = self._like_sites(ops_at(cutter.graph, site), ops)
        return [found, *(Fault(found.kind, tuple(op.name for op in other), found.message) for other in like)]

    def _search(self, named: Sequence[int], suspects: Sequence[int]) -> list[int]:
        chances = prior(self._cutter, suspects)
        needed = ConnectedMinimizer(chances, self._cutter.neighbours(), self).run(set(chances), named)
        if len(needed) <= _MOST_TOGETHER and not self.shows_as_final(needed):  # for the reproducer
            self.shows(needed)
        return sorted(needed)

    def shows(self, operators: Collection[int]) -> bool:
        return self._fails(operators, self._cutter.piece(operators), "")

    def shows_as_final(self, operators: Collection[int]) -> bool:
        made_up = with_synthetic(self._cutter.piece(operators)) if len(operators) <= _MOST_TOGETHER else None
        return made_up is not None and self._fails(operators, made_up, ", with synthetic values")

    def repeat_last_success(self) -> None:
        pass

    def is_irregular(self) -> bool:
        return self._saw_other_failures

    def _fails(self, operators: Collection[int], piece: Piece, detail: str, *, is_patient: bool = False) -> bool:
        task = f"looking for the crash in {len(operators):,} of {len(self._cutter.operators):,} operators{detail}"
        waits = is_patient or self._waits_in_full or not self._has_hung
        outcome = self._session.try_piece(piece, task, is_patient=waits)
        self._has_hung |= outcome.status == "timeout"
        if outcome.status == "ok":
            return False
        if not (self._takes_any_failure or is_same_failure(self._cutter.graph, outcome, self._outcome)):
            self._saw_other_failures = True
            return False
        if piece.synthetic or is_patient or frozenset(operators) not in self._shown:
            self._shown[frozenset(operators)] = Reproduction(piece, outcome)
        return True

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
        name = operators[min(culprits)].name if culprits else ""
        controls = plainer_controls(self._cutter.graph, avoided, name)
        tried = list(controls)[: 1 if self._has_hung else None]  # each might take the full time limit
        self.cleanup = controls[self._session.require_working_toolchain(tried)]

    def _like_sites(self, culprits: list[Op], ops: list[Op]) -> list[list[Op]]:
        if len(culprits) == 1:
            return [[op] for op in self._like_operators(culprits[0], ops)]
        sites, taken = [], set(culprits)
        for op in ops:
            if (site := next(_same_patterns(culprits, {culprits[-1]: op}), None)) and not taken.issuperset(site):
                sites.append(site)
                taken.update(site)
        return sites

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


def _same_patterns(pattern: list[Op], matched: dict[Op, Op]) -> Iterator[list[Op]]:
    """The groups of operators with the types and the edges of `pattern`, of which some are `matched` already."""
    own, other = next(reversed(matched.items()))
    is_joined = all(matched[one] in other.producers for one in own.producers if one in matched)
    is_joined &= all(matched[one] in other.consumers for one in own.consumers if one in matched)
    if own.type != other.type or not is_joined or len(set(matched.values())) < len(matched):
        return
    if len(matched) == len(pattern):
        yield [matched[one] for one in pattern]
        return
    for known, twin in matched.items():
        for ours, theirs in ((known.producers, twin.producers), (known.consumers, twin.consumers)):
            if following := next((one for one in ours if one in pattern and one not in matched), None):
                for candidate in theirs:
                    yield from _same_patterns(pattern, matched | {following: candidate})
                return
