"""Finds operators that go wrong only together, by running windows: short runs of neighbours, cut out of the model.

Exposing the tensors between such operators would undo the very fusion. A window exposes only its end.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from npufit.device.cutter import Cutter
from npufit.device.examination import LONGEST_FUSION, Culprit, KnownPrecision, examine
from npufit.device.fault import Site, kind_of
from npufit.device.packing import MAX_ELEMENTS, MAX_PIECES, run_packed
from npufit.device.piece import Piece
from npufit.device.session import Session
from npufit.errors import InputError
from npufit.graph import Graph, Op
from npufit.graph.fingerprint import sizes_key
from npufit.graph.op_types import WEIGHTED
from npufit.toolchain.seam import Outcome

_MOST_PACKS = 7  # for one question


def is_large(graph: Graph) -> bool:
    """Whether its windows may hold more values than one call should."""
    return sum(op.output.type.size or 0 for op in graph.ops()) * LONGEST_FUSION > MAX_ELEMENTS


class WindowSearch:
    """Each window is fed the reference's values, and is judged by itself."""

    def __init__(self, session: Session, parts: Cutter, precision: KnownPrecision, *, is_packed: bool = True) -> None:
        """Without `is_packed` each window takes a call, for a toolchain that fails on a model with many outputs."""
        self._session, self._parts, self._precision, self._is_packed = session, parts, precision, is_packed
        self._ops = {op.name: op for op in parts.graph.ops() if op.name in parts.numbers}
        # Sizes seldom decide a fusion, so in a large model they do not set windows apart.
        with_sizes = not is_large(parts.graph)
        self._outlines = {name: _outline(op, with_sizes=with_sizes) for name, op in self._ops.items()}
        self._alike: dict[Hashable, list[Site]] = {}  # by kind, the smallest first
        self._verdicts: dict[Site, Culprit | None] = {}
        self.is_complete = True  # False once the calls did not last for all the windows of a question

    def windows(self) -> list[Site]:
        found = (self._site(op.name for op in window) for end in self._ops.values() for window in _windows(end))
        return list(dict.fromkeys(found))

    def wrong(self, windows: Iterable[Site], most_calls: float = math.inf) -> Iterator[Culprit]:
        """Runs the smallest window of each kind, and yields the wrong ones, the shortest first."""
        for window in sorted(windows, key=lambda site: sum(self._ops[name].output.type.size or 0 for name in site)):
            self._alike.setdefault(self._kind(window), []).append(window)
        return self._run([sites[0] for sites in self._alike.values()], most_calls)

    def with_alike(self, culprits: Iterable[Culprit]) -> list[Culprit]:
        """Adds the other windows of each culprit's kind, without running them. They have no tensor and no pictures."""
        found = list(culprits)
        for culprit in list(found):
            site = tuple(culprit.nodes)
            for other in self._alike[self._kind(site)][1:]:
                node = dict(zip(site, other)).get(culprit.node, other[-1])
                found.append(replace(culprit, node=node, nodes=list(other), tensor="", pictures=None))
        return _without_larger(found)

    def confirmed(self, culprits: Iterable[Culprit]) -> list[Culprit]:
        """The smallest parts of those windows that a run shows to be wrong. It takes no call if nothing is untried."""
        sites = [tuple(culprit.nodes) for culprit in culprits]
        passed = {self._kind(site) for site, culprit in self._verdicts.items() if culprit is None}
        smaller = (part for site in sites for part in islice(self._connected_parts(site), MAX_PIECES))
        untried = dict.fromkeys([*sites, *(part for part in smaller if self._kind(part) not in passed)])
        known = list(filter(None, self._verdicts.values()))
        return _without_larger([*known, *self._run([site for site in untried if site not in self._verdicts])])

    def _run(self, windows: Sequence[Site], most_calls: float = math.inf) -> Iterator[Culprit]:
        """A window that holds a shorter wrong one is neither run nor judged, where that is known in time."""
        numbers, wrong = self._parts.numbers, list[set[str]]()
        sites = {self._parts.piece(map(numbers.__getitem__, site)): site for site in sorted(windows, key=len)}

        def is_wanted(piece: Piece) -> bool:
            return not any(known.issubset(sites[piece]) for known in wrong)

        groups = [list(sites)] if self._is_packed else [[piece] for piece in sites]
        most_calls = min(most_calls, _MOST_PACKS if self._is_packed else LONGEST_FUSION)
        answers = run_packed(self._session, groups, "runs of neighbours", most_calls=most_calls, is_wanted=is_wanted)
        for piece, outcome in answers:
            if is_wanted(piece):
                culprit = self._verdicts[sites[piece]] = self._judge(piece, outcome, sites[piece])
                if culprit:
                    wrong.append(set(culprit.nodes))
                    yield culprit
        self.is_complete &= all(site in self._verdicts for piece, site in sites.items() if is_wanted(piece))

    def _judge(self, piece: Piece, outcome: Outcome, site: Site) -> Culprit | None:
        """None also for a window that the toolchain or ONNX Runtime cannot run."""
        if outcome.status != "ok":
            return None
        try:
            found = examine(piece.graph, piece.feeds, outcome.outputs, self._precision)
        except InputError:
            return None
        for layer in found.layers:
            if layer.status == "misfit":
                found.blame_shape(layer)
        return replace(found.culprits[0], nodes=list(site), located=True) if found.culprits else None

    def _connected_parts(self, site: Site) -> Iterator[Site]:
        """Those that end in the same operator, the shortest first."""
        found = [site[-1:]]
        for part in found:
            yield part
            earlier = {op.name for name in part for op in self._ops[name].producers}
            grown = (self._site([*part, name]) for name in site if name in earlier and name not in part)
            found += [one for one in grown if one not in found]

    def _site(self, names: Iterable[str]) -> Site:
        return tuple(sorted(names, key=self._parts.numbers.__getitem__))

    def _kind(self, site: Site) -> Hashable:
        return tuple(self._outlines[name] for name in site)


def _without_larger(culprits: list[Culprit]) -> list[Culprit]:
    """Leaves out each one that holds all the operators of another."""
    sites = [set(culprit.nodes) for culprit in culprits]
    return [culprit for culprit, own in zip(culprits, sites) if not any(other < own for other in sites)]


def _outline(op: Op, *, with_sizes: bool) -> Hashable:
    """Equal for operators that a compiler would fuse alike. That may depend on a constant, as a Gelu's does."""
    numbers = tuple(one.value.tobytes() for one in op.inputs if one.is_constant and one.type.size == 1)
    return kind_of(op), numbers, with_sizes and op.type not in WEIGHTED and sizes_key(op)


def _windows(end: Op) -> Iterator[list[Op]]:
    """`end` with ever more of the operators that work for it alone. No fusion reaches through a layer with weights."""

    def is_private(op: Op, window: list[Op]) -> bool:
        is_read_outside = any(one.is_graph_output for one in op.outputs) or not set(op.consumers) <= set(window)
        return op not in window and not is_read_outside

    window = [end]
    yield window
    yield from ([end, op] for op in end.producers)
    while len(window) < LONGEST_FUSION:
        open_ends = (op for op in window if op.type not in WEIGHTED or op == end)
        earlier = next((one for op in open_ends for one in op.producers if is_private(one, window)), None)
        if earlier is None:
            return
        window = [*window, earlier]
        yield window
