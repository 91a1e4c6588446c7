"""Holds the cures, and the operators that come onto the NPU with them, to the tensors of every sample."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from npufit.errors import InputError
from npufit.graph import Array, Graph, Node, cut
from npufit.graph.cutting import ancestors
from npufit.graph.op_types import MOVES
from npufit.graph.runtime import RunError
from npufit.numerics.reference import Feeds, Reference
from npufit.numerics.streaming import Stream
from npufit.numerics.tolerances import RANGE_MARGIN
from npufit.numerics.usability import OutputTally
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import predict
from npufit.rewrites.bounds import Bounds
from npufit.rewrites.readers import with_readers
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import require
from npufit.rewrites.verify import Undefined, Verifier
from npufit.search.planning import Plan
from npufit.search.precision import Device, Imprecise, Move, Noisy, Placed, is_fused
from npufit.search.search import Cure


@dataclass(frozen=True)
class _Watch:
    name: str  # of the node that answers for it
    subject: str  # for the reason
    inputs: tuple[str, ...]
    check: Callable[[Feeds, Feeds], None]  # of its inputs and the sample that they come from; raises Declined
    is_needed: bool = False  # nothing else speaks for it, should the samples not run


@dataclass
class _Effect:
    """Checks a move. An error of the `excusable` kind counts only if the model's outputs are as far off for it."""

    graph: Graph
    move: Move
    results: Sequence[str]
    excusable: type[Imprecise]

    def __call__(self, feeds: Feeds, sample: Feeds) -> None:
        try:
            self.move.check(feeds)
        except self.excusable:
            if not self.graph.producers.keys() >= {*self.results} or self._shows(feeds, sample):
                raise

    def _shows(self, feeds: Feeds, sample: Feeds) -> bool:
        run_whole, run_rest = self._sessions
        known = sample | self.move.results(feeds)
        actual = known | (run_rest(known) if run_rest else {})
        for name, wanted in run_whole(sample).items():
            if name in actual and isinstance(wanted, np.ndarray) and wanted.dtype.kind in "biuf":
                tally = OutputTally(self.graph, name)
                tally.add(sample, wanted, actual[name] if actual[name].shape == wanted.shape else None)
                if tally.on_worst_sample().error > self.move.tolerated_in_outputs:
                    return True
        return False

    @cached_property
    def _sessions(self) -> tuple[Reference, Reference | None]:
        """The model, and the model going on in float from the results."""
        graph = self.graph
        nodes = [node for node in ancestors(graph, graph.outputs, self.results) if not graph.is_constant(node)]
        nodes = [node for node in nodes if set(node.outputs).isdisjoint(self.results)]
        outputs = [name for name in graph.outputs if graph.producers.get(name) in nodes]
        return Reference(graph), Reference(cut(graph, nodes, outputs)) if outputs else None


def unsound_cures(uncured: Graph, cures: Sequence[Cure], samples: Iterable[Feeds]) -> dict[str, str]:
    """Those that a sample takes out of their range, or out of the device's precision, each with the reason."""
    watches = [_watch(cure, cure.limits, partial(_require_inside, cure.limits)) for cure in cures if cure.limits]
    for cure in cures:
        if cure.move:
            effect = _Effect(uncured, cure.move, cure.before.outputs, Noisy)
            watches.append(_watch(cure, cure.move.before.graph.inputs, effect))
    return _failures(_with_made_tensors(uncured, cures, watches), watches, samples)


def wrong_cures(uncured: Graph, cures: Sequence[Cure], samples: Iterable[Feeds]) -> dict[str, str]:
    """Those that miss their grade on the tensors that they really meet, each with the reason."""

    def check(verifier: Verifier, feeds: Feeds, _: Feeds) -> None:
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
        # A copy of what the NPU has computed is as right as that, which is checked by itself.
        sources = (now.verdicts[one.producer.node].placement if one.producer else "cpu" for one in op.variables)
        if op.type in MOVES and "cpu" not in sources:
            continue
        if has_moved and op.name not in made and not is_fused(verdict) and not op.node.captures:
            after = Placed.of(with_readers(graph, cut(graph, [op.node])), now.verdicts.__getitem__)
            stayed = frozenset(node for node in after.on_npu if not was_on_cpu & {node.name, node.origin})
            if move := device.move(replace(after, on_npu=stayed), after, is_rewrite=False):
                subject = f"{op.node.op} {op.name!r} would leave the CPU as well, and"
                effect = _Effect(graph, move, [name for name in op.node.outputs if graph.is_used(name)], Imprecise)
                watches.append(_Watch(op.name, subject, tuple(after.graph.inputs), effect))
    return _failures(graph, watches, samples)


def _watch(cure: Cure, inputs: Iterable[str], check: Callable[[Feeds, Feeds], None]) -> _Watch:
    return _Watch(cure.root, f"{cure.chain.first.rewrite.id}:", tuple(inputs), check, is_needed=bool(cure.limits))


def _require_inside(limits: Mapping[str, Bounds], feeds: Feeds, _: Feeds) -> None:
    for name, limit in limits.items():
        seen = Bounds.of(feeds[name])
        is_inside = limit.holds(seen.widened(RANGE_MARGIN))
        require(is_inside, f"it needs {name!r} well inside {limit}, and that holds {seen}")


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
                    watch.check(feeds, sample)
                except Declined as reason:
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
