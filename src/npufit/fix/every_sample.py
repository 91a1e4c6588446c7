"""Holds the cures, and the operators that come onto the NPU with them, to the tensors of every sample."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from npufit.check.judge import Judge
from npufit.check.prediction import predict
from npufit.errors import InputError
from npufit.fix.planning import Plan
from npufit.fix.precision import Device, Move, Placed, is_fused
from npufit.fix.search import Cure
from npufit.graph import Array, Graph, Node, cut
from npufit.graph.runtime import RunError
from npufit.numerics.equivalence import RANGE_MARGIN
from npufit.numerics.reference import Feeds, run
from npufit.numerics.streaming import Stream
from npufit.numerics.usability import OutputTally
from npufit.rewrites.bounds import Bounds
from npufit.rewrites.readers import with_readers
from npufit.rewrites.registry import Declined, require
from npufit.rewrites.verify import Undefined, Verifier


@dataclass(frozen=True)
class _Watch:
    name: str  # of the node that answers for it
    subject: str  # for the reason
    inputs: tuple[str, ...]
    check: Callable[[Feeds], None]  # raises Declined
    matters: Callable[[Feeds, Feeds], bool] = lambda feeds, sample: True  # asked once the check has failed
    is_needed: bool = False  # nothing else speaks for it, should the samples not run


def unsound_cures(uncured: Graph, cures: Sequence[Cure], samples: Iterable[Feeds]) -> dict[str, str]:
    """Those that a sample takes out of their range, or out of the device's precision, each with the reason."""
    watches = [_watch(cure, cure.limits, partial(_require_inside, cure.limits)) for cure in cures if cure.limits]
    watches += [_watch(cure, cure.move.before.graph.inputs, cure.move.check) for cure in cures if cure.move]
    return _failures(_with_made_tensors(uncured, cures, watches), watches, samples)


def wrong_cures(uncured: Graph, cures: Sequence[Cure], samples: Iterable[Feeds]) -> dict[str, str]:
    """Those that miss their grade on the tensors that they really meet, each with the reason."""

    def check(verifier: Verifier, feeds: Feeds) -> None:
        with suppress(Undefined):
            verifier.on([feeds])

    verifiers = ((cure, Verifier(cure.before, cure.after, cure.chain.grade)) for cure in cures)
    watches = [_watch(cure, cure.before.inputs, partial(check, verifier)) for cure, verifier in verifiers]
    return _failures(_with_made_tensors(uncured, cures, watches), watches, samples)


def ruined_by_moving(original: Graph, plan: Plan, judge: Judge, samples: Iterable[Feeds]) -> dict[str, str]:
    """The operators that leave the CPU without a cure of their own, and lose their result on the NPU."""
    graph, now, earlier = plan.graph, plan.prediction, predict(original, judge).verdicts
    device = Device(original, judge, earlier.items())
    was_on_cpu = {node.name for node, verdict in earlier.items() if verdict.placement == "cpu"}
    made, watches = {name for cure in plan.cures for name in cure.added}, []
    for op in graph.ops():
        verdict = now.verdicts[op.node]
        has_moved = was_on_cpu & {op.name, op.node.origin} and verdict.placement not in ("cpu", "folded")
        if has_moved and op.name not in made and not is_fused(verdict) and not op.node.captures:
            after = Placed.of(with_readers(graph, cut(graph, [op.node])), now.verdicts.__getitem__)
            stayed = frozenset(node for node in after.on_npu if not was_on_cpu & {node.name, node.origin})
            if move := device.move(replace(after, on_npu=stayed), after, is_rewrite=False):
                subject = f"{op.node.op} {op.name!r} would leave the CPU as well, and"
                matters = partial(_shows_in_outputs, graph, op.node, move)
                watches.append(_Watch(op.name, subject, tuple(after.graph.inputs), move.check, matters))
    return _failures(graph, watches, samples)


def _shows_in_outputs(graph: Graph, node: Node, move: Move, feeds: Feeds, sample: Feeds) -> bool:
    """Whether the model is as far off, when it goes on in float from what the device makes of this one node."""
    rest = cut(graph, (one for one in graph.nodes if one is not node and not graph.is_constant(one)), graph.outputs)
    names = [name for name in graph.outputs if name in rest.producers]
    known, expected = sample | move.results(feeds), run(graph, sample)
    actual = known | (run(rest, known, names) if names else {})
    for name, wanted in expected.items():
        if name in actual and isinstance(wanted, np.ndarray) and wanted.dtype.kind in "biuf":
            tally = OutputTally(graph, name)
            tally.add(sample, wanted, actual[name] if actual[name].shape == wanted.shape else None)
            if tally.on_worst_sample().error > move.tolerated:
                return True
    return False


def _watch(cure: Cure, inputs: Iterable[str], check: Callable[[Feeds], None]) -> _Watch:
    return _Watch(cure.root, f"{cure.chain.first.rewrite.id}:", tuple(inputs), check, is_needed=bool(cure.limits))


def _require_inside(limits: Mapping[str, Bounds], feeds: Feeds) -> None:
    for name, limit in limits.items():
        seen = Bounds.of(feeds[name])
        require(
            limit.holds(seen.widened(RANGE_MARGIN)), f"it needs {name!r} well inside {limit}, and that holds {seen}"
        )


def _with_made_tensors(uncured: Graph, cures: Sequence[Cure], watches: Sequence[_Watch]) -> Graph:
    """The graph, also computing the tensors that one cure made and a later one reads."""
    known = {*uncured.inputs, *uncured.producers, *uncured.weights}
    if all(known.issuperset(watch.inputs) for watch in watches):
        return uncured
    nodes: list[Node] = list(uncured.nodes)
    weights = dict(uncured.weights)
    for cure in cures:
        weights |= {name: weight for name, weight in cure.after.weights.items() if name not in known}
        known.update(cure.after.weights)
        for node in cure.after.nodes:
            if not known.issuperset(filter(None, node.outputs)):
                outputs = (f"{name}/again" if name in known else name for name in node.outputs)
                nodes.append(replace(node, outputs=tuple(outputs)))
                known.update(node.outputs)
    return uncured.copy(nodes=nodes, weights=weights)


def _failures(graph: Graph, watches: Sequence[_Watch], samples: Iterable[Feeds]) -> dict[str, str]:
    failures: dict[str, str] = {}
    if not watches:
        return failures
    try:
        stream = Stream(graph, {name for watch in watches for name in watch.inputs})
        for number, sample in enumerate(samples, 1):
            for watch, feeds in _fed([watch for watch in watches if watch.name not in failures], stream(sample)):
                try:
                    watch.check(feeds)
                except Declined as reason:
                    if watch.matters(feeds, sample):
                        failures.setdefault(watch.name, f"{watch.subject} {reason} (sample {number})")
    except (RunError, InputError):
        return failures | {watch.name: "the samples do not all run up to it" for watch in watches if watch.is_needed}
    return failures


def _fed(watches: Sequence[_Watch], tensors: Iterable[tuple[str, Array]]) -> Iterator[tuple[_Watch, Feeds]]:
    """Each as soon as its inputs have come. A tensor is held no longer than that."""
    readers: dict[str, list[int]] = {}
    for index, watch in enumerate(watches):
        for name in watch.inputs:
            readers.setdefault(name, []).append(index)
    gathered: dict[int, Feeds] = {}
    for name, values in tensors:
        for index in readers.get(name, ()):
            gathered.setdefault(index, {})[name] = values
            if len(gathered[index]) == len(watches[index].inputs):
                yield watches[index], gathered.pop(index)
