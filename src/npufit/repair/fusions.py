"""Finds operators that go wrong only together. Exposing the tensors between them would undo the very fusion."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator

from npufit.device.parts import Parts
from npufit.graph import Op
from npufit.graph.op_types import WEIGHTED
from npufit.reduction.device import diagnosis_of
from npufit.reduction.locate import LARGEST_FUSION
from npufit.repair.bench import MAX_ELEMENTS, Bench
from npufit.repair.faults import Site, Symptom, kind_of, sizes_of


def wrong_windows(
    parts: Parts, bench: Bench, *, around: Collection[str] = (), spared: float = 0
) -> list[Symptom] | None:
    """The smallest runs of neighbours that are wrong by themselves, or None when some could not be tried.

    With `around`, only runs that hold one of those operators.
    """
    ops = [op for op in parts.graph.ops() if op.name in parts.numbers]
    # Sizes seldom decide a fusion, so in a large model the smallest run of each kind stands for the others.
    sizes = {op.name: op.output.type.size or 0 for op in ops}
    is_large = sum(sizes.values()) * LARGEST_FUSION > MAX_ELEMENTS
    outlines = {op.name: _outline(op, with_sizes=not is_large) for op in ops}
    alike: dict[Hashable, dict[Site, None]] = defaultdict(dict)
    for window in (window for op in ops for window in _windows(op)):
        site = tuple(sorted((op.name for op in window), key=parts.numbers.__getitem__))
        if not around or any(name in around for name in site):
            alike[tuple(outlines[name] for name in site)][site] = None
    groups = [sorted(sites, key=lambda site: sum(sizes[name] for name in site)) for sites in alike.values()]
    groups.sort(key=lambda sites: len(sites[0]))
    pieces = [parts.candidate(parts.numbers[name] for name in sites[0]) for sites in groups]
    bench.ask([pieces], "runs of neighbours", spared=spared)
    found: list[Symptom] = []
    for sites, piece in zip(groups, pieces):
        if (answer := bench.answers.get(piece)) and answer.wrong:
            message = diagnosis_of(answer.wrong).words
            fresh = [site for site in sites if not any(set(one.site) <= set(site) for one in found)]
            found += [Symptom("wrong-result", site, message, answer.error) for site in fresh]
    return found if found or all(piece in bench.answers for piece in pieces) else None


def _outline(op: Op, *, with_sizes: bool) -> Hashable:
    """A fusion may depend on a constant, as a Gelu does on its square root of two."""
    numbers = tuple(one.value.tobytes() for one in op.inputs if one.is_constant and one.type.size == 1)
    return kind_of(op), numbers, with_sizes and op.type not in WEIGHTED and sizes_of(op)


def _windows(end: Op) -> Iterator[list[Op]]:
    """`end` with ever more of the operators that work for it alone. No fusion reaches through a layer with weights."""

    def is_private(op: Op, window: list[Op]) -> bool:
        is_read_outside = any(one.is_graph_output for one in op.outputs) or not set(op.consumers) <= set(window)
        return op not in window and not is_read_outside

    window = [end]
    yield window
    yield from ([end, op] for op in end.producers)
    while len(window) < LARGEST_FUSION:
        open_ends = (op for op in window if op.type not in WEIGHTED or op == end)
        earlier = next((one for op in open_ends for one in op.producers if is_private(one, window)), None)
        if earlier is None:
            return
        window = [*window, earlier]
        yield window
