"""Finds the operators that make a toolchain crash or hang, and those of their type that are likely to as well."""

import re
from collections.abc import Collection

from npufit.device.cutter import Cutter
from npufit.device.fault import Kind, kind_of
from npufit.device.minimize import needed_operators
from npufit.device.piece import Piece
from npufit.device.session import Session, control_model
from npufit.graph import Graph, Op
from npufit.numerics.reference import Feeds
from npufit.reduction.synthetic import with_synthetic
from npufit.repair.faults import Proof, Symptom, ops_at, passed_kinds, sizes_of
from npufit.toolchain.seam import Outcome

_MOST_TOGETHER = 8  # a crash that needs more operators is about the model's size, which no form of one cures


class _NoCulpritError(Exception):
    pass


class CrashSearch:
    """The questions of reduce's search, where any failure counts."""

    def __init__(self, graph: Graph, feeds: Feeds, device: Session, outcome: Outcome) -> None:
        self._parts, self._device, self._outcome = Cutter(graph, feeds), device, outcome
        self._proofs: dict[frozenset[int], Proof] = {}

    def run(self, suspects: Collection[str]) -> list[Symptom]:
        parts = self._parts
        ops = [op for op in parts.graph.ops() if op.name in parts.numbers]
        words = set(re.findall(r"[^\s'\"(),:;]+", self._outcome.message))
        likely = [op.name for op in ops if op.name in words] or [op.name for op in ops if op.type in words]
        numbers = [parts.numbers[name] for name in likely or suspects if name in parts.numbers]
        try:
            needed = sorted(needed_operators(parts, self, numbers))
        except _NoCulpritError:
            return [Symptom("crash", (), self._outcome.message)]
        if not self._device.successes:
            self._device.require_working_toolchain(
                [control_model({parts.operators[number].op for number in needed}, parts.graph.opset)]
            )
        proof = self._proofs.get(frozenset(needed))
        message = (proof.outcome if proof else self._outcome).message
        found = Symptom("crash", tuple(parts.operators[number].name for number in needed), message, proof=proof)
        like = self._like_sites(ops_at(parts.graph, found.site), ops)
        return [found, *(Symptom("crash", tuple(op.name for op in site), message) for site in like)]

    def shows(self, operators: Collection[int]) -> bool:
        return self._fails(operators, self._parts.piece(operators), "")

    def shows_as_final(self, operators: Collection[int]) -> bool:
        real = self._parts.piece(operators)
        made_up = with_synthetic(real) if len(operators) <= _MOST_TOGETHER else None
        return made_up is not None and self._fails(operators, made_up, ", with synthetic values")

    def repeat_last_success(self) -> None:
        """The search asks for this once it needs more than two operators."""
        if min(map(len, self._proofs), default=len(self._parts.operators)) > _MOST_TOGETHER:
            raise _NoCulpritError

    def is_irregular(self) -> bool:
        return False

    def _fails(self, operators: Collection[int], piece: Piece, detail: str) -> bool:
        task = f"looking for the crash in {len(operators):,} of {len(self._parts.operators):,} operators{detail}"
        outcome = self._device.run_one(piece.graph, piece.feeds, task)
        if outcome.status != "ok" and (piece.synthetic or frozenset(operators) not in self._proofs):
            self._proofs[frozenset(operators)] = Proof(piece, outcome)
        return outcome.status != "ok"

    def _like_sites(self, culprits: list[Op], ops: list[Op]) -> list[list[Op]]:
        first, last = culprits[0], culprits[-1]
        if len(culprits) == 1:
            return [[op] for op in self._kin(first, ops)]
        if len(culprits) > 2 or first not in last.producers:
            return []
        pairs = ([before, op] for op in ops if op.type == last.type for before in op.producers)
        return [pair for pair in pairs if pair[0].type == first.type and pair != culprits]

    def _kin(self, culprit: Op, ops: list[Op]) -> list[Op]:
        """Finding each of them by a search of its own would take several calls."""
        kinds = {op: kind_of(op) for op in ops if op.type == culprit.type}
        own = kinds.pop(culprit, None) or kind_of(culprit)
        if own in self._passed(culprit.type):
            return [op for op, kind in kinds.items() if kind == own and sizes_of(op) == sizes_of(culprit)]
        others = [op for op, kind in kinds.items() if kind != own]
        if others and not self._passed(culprit.type):
            plainest = min(others, key=lambda op: (len(kinds[op].traits & own.traits), len(kinds[op].traits)))
            if self.shows([self._parts.numbers[plainest.name]]):
                return list(kinds)
        passed = self._passed(culprit.type)
        telling = own.trait_names - {name for kind in passed for name in kind.trait_names}
        return [op for op, kind in kinds.items() if kind == own or (telling and telling <= kind.trait_names)]

    def _passed(self, op_type: str) -> list[Kind]:
        return list(passed_kinds(self._device, [op_type]))
