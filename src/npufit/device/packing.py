"""Runs many small models side by side in one call, and splits a pack that brings the build down."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from npufit.device.piece import Piece
from npufit.device.session import Session, element_count
from npufit.graph.packing import Pack
from npufit.toolchain.seam import Outcome

P = TypeVar("P", bound=Piece)

# Of one call:
MAX_PIECES = 192
MAX_NODES = 1000
MAX_ELEMENTS = 2**25


def run_packed(
    session: Session,
    groups: Sequence[Sequence[P]],
    task: str,
    *,
    most_calls: float = float("inf"),
    is_wanted: Callable[[P], bool] = lambda piece: True,
) -> Iterator[tuple[P, Outcome]]:
    """Yields each piece with its own outcome, in its own names, until `most_calls` or the session's are spent.

    A piece has a failure only if it failed alone. Groups never share a call. Calls are made as the answers are taken.
    """
    queue, last_call = [list(group) for group in groups], session.calls + min(most_calls, session.left)
    while queue and session.calls < last_call:
        wanted = list(filter(is_wanted, queue.pop(0)))
        if not (batch := next_pack(wanted)):
            continue
        queue.insert(0, [piece for piece in wanted if piece not in batch])
        pack = Pack([piece.graph for piece in batch])
        packed = Piece(pack.graph, pack.joined([piece.feeds for piece in batch]))
        outcome = session.try_piece(packed, f"{task}, {len(batch)} side by side")
        if outcome.status == "ok":
            yield from ((piece, _share(pack, index, outcome)) for index, piece in enumerate(batch))
        elif len(batch) == 1:
            yield batch[0], outcome
        else:
            queue[:0] = _split(batch, pack, outcome.message, session.passed_types)


def next_pack(pieces: Iterable[P], most_pieces: int = MAX_PIECES) -> list[P]:
    """The first piece, and those after it that can share its call."""
    pack: list[P] = []
    nodes = elements = 0
    for piece in pieces:
        more_nodes, more_elements = nodes + len(piece.graph.nodes), elements + element_count(piece.graph)
        fits = more_nodes <= MAX_NODES and more_elements <= MAX_ELEMENTS
        if not pack or (fits and piece.graph.opset == pack[0].graph.opset):
            pack.append(piece)
            nodes, elements = more_nodes, more_elements
            if len(pack) == most_pieces:
                break
    return pack


def _share(pack: Pack, index: int, packed: Outcome) -> Outcome:
    placement = None if packed.placement is None else pack.share(index, packed.placement)
    outputs, reasons = pack.share(index, packed.outputs), pack.share(index, packed.reasons)
    return Outcome("ok", outputs=outputs, placement=placement, reasons=reasons)


def _split(batch: list[P], pack: Pack, message: str, passed_types: set[str]) -> list[list[P]]:
    """The pieces that are likely to pass, then the others. Plain halving is the last resort."""
    words = set(re.findall(r"[A-Za-z0-9]+", message))
    types = {piece: {op.type for op in piece.graph.ops()} for piece in batch}
    for suspects in (
        [batch[index] for index in pack.named_in(message)],
        [piece for piece in batch if types[piece] & words - passed_types],
        [piece for piece in batch if types[piece] - passed_types],
        [piece for piece in batch if types[piece] & words],
    ):
        if 0 < len(suspects) < len(batch):
            return [[piece for piece in batch if piece not in suspects], suspects]
    ranked = sorted(batch, key=lambda piece: len(types[piece] - passed_types))
    return [ranked[: len(batch) // 2], ranked[len(batch) // 2 :]]
