"""Runs many small pieces side by side in one call, and judges each by itself."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from npufit.device.piece import Piece
from npufit.graph.packing import Pack
from npufit.numerics.noise import OutputVerdict, judge_outputs
from npufit.numerics.usability import Grade, grade_of
from npufit.repair.measuring import ModelTester
from npufit.toolchain.seam import Outcome

# Of one call:
_MAX_PIECES = 192
_MAX_NODES = 1000
MAX_ELEMENTS = 2**25
_MOST_CALLS = 7  # for one question


@dataclass(frozen=True)
class Answer:
    outcome: Outcome
    error: float = 0.0  # of the worst output
    wrong: OutputVerdict | None = None
    on_cpu: frozenset[str] = frozenset()  # operator types
    grade: Grade = "close"  # of the worst output


class Bench:
    def __init__(self, tester: ModelTester) -> None:
        self.device, self.tester = tester.session, tester
        self.answers: dict[Piece, Answer] = {}
        self.crashes = 0  # since the latest question

    def ask(
        self,
        groups: Sequence[Sequence[Piece]],
        task: str,
        *,
        spared: float = 0,
        is_wanted: Callable[[Piece], bool] = lambda piece: True,
    ) -> None:
        """Fill in `answers`, as far as calls can be had beyond the `spared` ones. Groups never share a call."""
        queue, last_call, self.crashes = [list(group) for group in groups], self.device.calls + _MOST_CALLS, 0
        while queue and self.device.left > spared and self.device.calls < last_call:
            wanted = list(filter(is_wanted, queue.pop(0)))
            if not (batch := list(_fitting(wanted))):
                continue
            queue.insert(0, wanted[len(batch) :])
            pack = Pack([piece.graph for piece in batch])
            feeds = pack.joined([piece.feeds for piece in batch])
            outcome = self.device.run_one(pack.graph, feeds, f"{task}, {len(batch)} side by side")
            self.crashes += outcome.status != "ok"
            if outcome.status == "ok":
                self.answers |= {piece: self._judged(piece, pack, at, outcome) for at, piece in enumerate(batch)}
            elif len(batch) == 1:
                self.answers[batch[0]] = Answer(outcome)
            else:
                queue[:0] = self._split(batch, pack, outcome.message)

    def _judged(self, piece: Piece, pack: Pack, index: int, packed: Outcome) -> Answer:
        placement = pack.share(index, packed.placement or {})
        outputs, reasons = pack.share(index, packed.outputs), pack.share(index, packed.reasons)
        outcome = Outcome("ok", outputs=outputs, placement=placement, reasons=reasons)
        ops = piece.graph.ops()
        on_cpu = frozenset(op.type for op in ops if "cpu" in map(placement.get, (op.name, op.node.outputs[0])))
        if not self.device.runs_models or piece.expected is None:
            return Answer(outcome, on_cpu=on_cpu)
        verdicts = judge_outputs(piece.graph, piece.feeds, outputs, *self.tester.precision).values()
        wrong = max((one for one in verdicts if one.is_wrong), key=lambda one: one.score, default=None)
        grade = grade_of(max(one.usability.error for one in verdicts))
        return Answer(outcome, max(one.error for one in verdicts), wrong, on_cpu, grade)

    def _split(self, batch: list[Piece], pack: Pack, message: str) -> list[list[Piece]]:
        """The pieces that are likely to pass, then the others. Plain halving is the last resort."""
        passed, words = self.device.passed_types, set(re.findall(r"[A-Za-z0-9]+", message))
        types = {piece: {op.type for op in piece.graph.ops()} for piece in batch}
        for suspects in (
            [batch[index] for index in pack.named_in(message)],
            [piece for piece in batch if types[piece] & words - passed],
            [piece for piece in batch if types[piece] - passed],
            [piece for piece in batch if types[piece] & words],
        ):
            if 0 < len(suspects) < len(batch):
                return [[piece for piece in batch if piece not in suspects], suspects]
        ranked = sorted(batch, key=lambda piece: len(types[piece] - passed))
        return [ranked[: len(batch) // 2], ranked[len(batch) // 2 :]]


def _fitting(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """As many from the front as one call should hold, and at least one."""
    nodes = elements = 0
    for index, piece in enumerate(pieces[:_MAX_PIECES]):
        graph = piece.graph
        nodes += len(graph.nodes)
        elements += sum(graph.type(name).size or 0 for name in (*graph.inputs, *graph.weights, *graph.producers))
        if index and (nodes > _MAX_NODES or elements > MAX_ELEMENTS):
            return
        yield piece
