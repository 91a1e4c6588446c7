"""Finds operators that go wrong only together, by running windows: short runs of neighbours, cut out of the model.

Exposing the tensors between such operators would undo the very fusion. A window exposes only its end.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from msgspec.structs import replace

from npufit.device.cutter import Cutter
from npufit.device.examination import LONGEST_FUSION, Culprit, KnownPrecision, examine
from npufit.device.exposure import fits_in_memory
from npufit.device.fault import Site, kind_of
from npufit.device.packing import MAX_ELEMENTS, MAX_PIECES, run_packed
from npufit.device.piece import Piece
from npufit.device.session import Session
from npufit.errors import InputError
from npufit.graph import Array, Graph, Op
from npufit.graph.fingerprint import sizes_key
from npufit.graph.op_types import WEIGHTED
from npufit.numerics.reference import Feeds

_MOST_PACKS = 7  # for one question


def is_large(graph: Graph) -> bool:
    """Whether its windows may hold more values than one call should."""
    return sum(op.output.type.size or 0 for op in graph.ops()) * LONGEST_FUSION > MAX_ELEMENTS


class WindowSearch:
    """Each window is fed the reference's values, and is judged by itself."""

    def __init__(
        self,
        session: Session,
        graph: Graph,
        feeds: Feeds,
        precision: KnownPrecision,
        is_chosen: Callable[[Site], bool] = lambda _: True,
        *,
        is_packed: bool = True,
    ) -> None:
        """Without `is_packed` each window takes a call, for a toolchain that fails on a model with many outputs."""
        cutter = Cutter(graph, feeds, records_all=fits_in_memory(graph))
        self._session, self._cutter, self._precision, self._is_packed = session, cutter, precision, is_packed
        self._ops = {op.name: op for op in cutter.graph.ops() if op.name in cutter.numbers}
        # Sizes seldom decide a fusion, so in a large model they do not set windows apart.
        with_sizes = not is_large(cutter.graph)
        self._outlines = {name: _outline(op, with_sizes=with_sizes) for name, op in self._ops.items()}
        sites = (self._site(op.name for op in window) for end in self._ops.values() for window in _windows(end))
        self._windows = list(filter(is_chosen, dict.fromkeys(sites)))
        self._judged: set[Site] = set()
        self._wrong: list[Culprit] = []
        self._right: list[Site] = []
        self.is_complete = True  # False once a window has failed to run, or the calls did not last for it

    def wrong_kinds(self, most_calls: float = math.inf, right_kinds: set[Hashable] | None = None) -> list[Culprit]:
        """Runs one window of each kind, and blames all of its kind. The others have no tensor and no pictures.

        `right_kinds` are left out, and those that turn out right are added to them.
        """
        alike, known = self._by_kind(), set() if right_kinds is None else right_kinds
        self._run([site for site in alike if self._kind(site) not in known], most_calls)
        known.update(map(self._kind, self._right))
        found = list(self._wrong)
        for culprit in self._wrong:
            for other in alike[tuple(culprit.nodes)]:
                node = dict(zip(culprit.nodes, other)).get(culprit.node, other[-1])
                found.append(replace(culprit, node=node, nodes=list(other), tensor="", pictures=None))
        return _without_larger(found)

    def wrong_sites(self) -> list[Culprit]:
        """The smallest groups that were run and were wrong, the shortest first.

        One window of each kind goes first. The others fill the packs, and get packs of their own only while nothing is
        found. One more call takes what is still untried of the wrong windows' kinds and parts.
        """
        alike, windows = self._by_kind(), self._windows
        others = sorted((site for sites in alike.values() for site in sites), key=len)
        self._run([*alike, *others], is_needed=lambda site: site in alike or not self._wrong)
        sites = [tuple(culprit.nodes) for culprit in _without_larger(self._wrong)]
        kinds = set(map(self._kind, sites))
        closer = [one for one in windows if self._kind(one) in kinds or any(set(one) < set(site) for site in sites)]
        closer += [part for site in sites for part in islice(self._connected_parts(site), MAX_PIECES)]
        self._run(sorted(dict.fromkeys(closer), key=len))
        return sorted(_without_larger(self._wrong), key=lambda culprit: len(culprit.nodes))

    def _by_kind(self) -> dict[Site, list[Site]]:
        """The window of each kind with the fewest values, to the others of that kind. The shortest come first."""
        alike: dict[Hashable, list[Site]] = {}
        for window in sorted(self._windows, key=lambda site: sum(self._ops[at].output.type.size or 0 for at in site)):
            alike.setdefault(self._kind(window), []).append(window)
        return {first: others for first, *others in sorted(alike.values(), key=lambda sites: len(sites[0]))}

    def _run(
        self, windows: Sequence[Site], most_calls: float = math.inf, is_needed: Callable[[Site], bool] = lambda _: True
    ) -> None:
        """Runs and judges them in that order. A window that holds one known to be wrong is neither run nor judged."""
        cutter = self._cutter
        sites = {cutter.piece(map(cutter.numbers.__getitem__, one)): one for one in windows if self._is_open(one)}

        def is_wanted(piece: Piece) -> bool:
            return is_needed(sites[piece]) and self._is_open(sites[piece])

        groups = [list(sites)] if self._is_packed else [[piece] for piece in sites]
        most_calls = min(most_calls, _MOST_PACKS if self._is_packed else LONGEST_FUSION)
        answers = run_packed(self._session, groups, "runs of neighbours", most_calls=most_calls, is_wanted=is_wanted)
        for piece, outcome in answers:
            if self._is_open(site := sites[piece]):
                self._judged.add(site)
                if outcome.status != "ok":
                    self.is_complete = False
                elif culprit := self._judge(piece, outcome.outputs, site):
                    self._wrong.append(culprit)
                else:
                    self._right.append(site)
        self.is_complete &= not any(map(is_wanted, sites))

    def _is_open(self, site: Site) -> bool:
        return site not in self._judged and not any(set(culprit.nodes) <= set(site) for culprit in self._wrong)

    def _judge(self, piece: Piece, outputs: Mapping[str, Array], site: Site) -> Culprit | None:
        """None also for a window that ONNX Runtime cannot run."""
        try:
            found = examine(piece.graph, piece.feeds, outputs, self._precision)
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
        return tuple(sorted(names, key=self._cutter.numbers.__getitem__))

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
