"""Runs many small models side by side in one call, and finds the one that brings a build down."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from npufit.device.piece import Piece
from npufit.device.session import Session
from npufit.device.timing import element_count
from npufit.graph.packing import Pack
from npufit.toolchain.interface import Outcome

PieceT = TypeVar("PieceT", bound=Piece)

# Of one call:
MAX_PIECES = 192
MAX_NODES = 1000
MAX_ELEMENTS = 2**25
_PARTS_AFTER_A_HANG = 8  # where time counts, and not calls: a half that hangs again costs many good calls
_CALLS_BEFORE_GROWING = 8  # good ones, at least, before packs that were made smaller get another chance


def run_packed(
    session: Session,
    groups: Sequence[Sequence[PieceT]],
    task: str,
    *,
    most_calls: float = math.inf,
    is_wanted: Callable[[PieceT], bool] = lambda piece: True,
) -> Iterator[tuple[PieceT, Outcome]]:
    """Yields each piece with its own outcome, in its own names, until `most_calls` or the session's are spent.

    A piece has a failure only if it failed alone. Groups never share a call. Calls are made as the answers are taken.
    """
    packer, last_call = Packer(session), session.calls + min(most_calls, session.left)
    for group in groups:
        pending = dict.fromkeys(group)
        while session.calls < last_call and (pack := packer.next_pack(filter(is_wanted, pending))):
            for answers in packer.run(pack, task, is_wanted):
                for piece, outcome in answers.items():
                    del pending[piece]
                    yield piece, outcome
                if session.calls >= last_call:
                    return


def next_pack(pieces: Iterable[PieceT], most_pieces: int = MAX_PIECES, most_nodes: float = MAX_NODES) -> list[PieceT]:
    """The first piece, and those after it that can share its call."""
    pack: list[PieceT] = []
    nodes = elements = 0
    for piece in pieces:
        if pack and piece.graph.opset != pack[0].graph.opset:
            continue
        more_nodes, more_elements = nodes + len(piece.graph.nodes), elements + element_count(piece.graph)
        if not pack or (more_nodes <= most_nodes and more_elements <= MAX_ELEMENTS):
            pack.append(piece)
            nodes, elements = more_nodes, more_elements
            if len(pack) == most_pieces:
                break
    return pack


class Packer:
    """Runs packs, and learns how large they may be."""

    def __init__(self, session: Session, most_pieces: int = MAX_PIECES, most_nodes: float = MAX_NODES) -> None:
        self._session, self._most_pieces, self._most_nodes = session, most_pieces, most_nodes
        self.size = most_pieces  # of the next pack, at most
        self._largest_passed = 0
        self._grows_at = 0  # the number of good calls after which larger packs get another chance

    def next_pack(self, pieces: Iterable[PieceT]) -> list[PieceT]:
        return next_pack(pieces, self.size, self._most_nodes)

    def limit_size(self, most_pieces: int) -> None:
        """Keeps all later packs within that size."""
        self.size = self._most_pieces = most_pieces

    def run(
        self, pack: Sequence[PieceT], task: str, is_wanted: Callable[[PieceT], bool] = lambda piece: True
    ) -> Iterator[dict[PieceT, Outcome]]:
        """Yields what each call shows, until the pack has passed or one piece has failed alone.

        The pieces that are left without an outcome then belong in another pack.
        """
        part = blamed = list(pack)
        failing_size, message, named, most = 0, "", [], len(pack)
        while blamed:
            outcome, packed = self._call(part, task)
            if outcome.status == "ok":
                yield {piece: _share(packed, index, outcome) for index, piece in enumerate(part)}
                rest = [piece for piece in blamed if piece not in part]
                blamed = list(filter(is_wanted, rest))  # they need no call of their own to show that they fail
                if len(blamed) < len(rest):  # the culprit may be among those that are no longer wanted
                    return
            elif len(part) == 1:
                yield {part[0]: outcome}
                return
            else:
                yield {}
                blamed, failing_size, message = part, len(part), outcome.message
                named = [part[index] for index in packed.named_in(message)]
                if outcome.status == "timeout" and self._session.times.is_strict:
                    most = max(_PARTS_AFTER_A_HANG // 2, math.ceil(len(part) / _PARTS_AFTER_A_HANG))
            part = [piece for piece in named if piece in blamed][:1] or self._first_to_try(blamed, message)[:most]
        if 2 * failing_size > self._largest_passed:  # or it was their company, and not their number
            self._shrink(failing_size)

    def _call(self, pieces: Sequence[Piece], task: str) -> tuple[Outcome, Pack]:
        session, packed = self._session, Pack([piece.graph for piece in pieces], renames=len(pieces) > 1)
        whole = Piece(packed.graph, packed.joined([piece.feeds for piece in pieces]))
        outcome = session.try_piece(whole, f"{task}, {len(pieces)} side by side")
        if outcome.status == "ok":
            self._largest_passed = max(self._largest_passed, len(pieces))
        if outcome.status == "ok" and session.successes >= self._grows_at and self.size < self._most_pieces:
            self.size, self._grows_at = min(2 * self.size, self._most_pieces), 2 * session.successes
        return outcome, packed

    def _first_to_try(self, blamed: list[PieceT], message: str) -> list[PieceT]:
        """The pieces without an operator that the message names or that has never passed, or else half of them."""
        words, passed = set(re.findall(r"[A-Za-z0-9]+", message)), self._session.passed_types
        types = {piece: {node.op for node in piece.graph.nodes} for piece in blamed}
        if all(own & words for own in types.values()) and not words & passed:
            return blamed[:1]  # then any of them is likely to fail
        untried = set().union(*types.values()) - passed
        for suspected in (words & untried, untried, words):
            innocent = [piece for piece in blamed if not types[piece] & suspected]
            if 0 < len(innocent) < len(blamed):
                return innocent
        return sorted(blamed, key=lambda piece: len(types[piece] & untried))[: max(1, len(blamed) // 2)]

    def _shrink(self, failing_size: int) -> None:
        """Makes packs smaller after pieces failed only together, as under a limit on a model's inputs or memory."""
        smaller = max(failing_size, self.size // 2) * 2 // 3
        self.size = max(1, min(self.size, smaller))
        self._grows_at = 2 * self._session.successes + _CALLS_BEFORE_GROWING


def _share(packed: Pack, index: int, outcome: Outcome) -> Outcome:
    placement = None if outcome.placement is None else packed.share(index, outcome.placement)
    outputs, reasons = packed.share(index, outcome.outputs), packed.share(index, outcome.reasons)
    return Outcome("ok", outputs=outputs, placement=placement, reasons=reasons)
