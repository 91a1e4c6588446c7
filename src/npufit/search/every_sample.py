"""Holds the cures, and the operators that come onto the NPU with them, to the tensors of every sample."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Generic, TypeVar

import numpy as np

from npufit.errors import InputError
from npufit.graph import Array, Graph, Node, Op, cut
from npufit.graph.cutting import ancestors
from npufit.graph.op_types import MOVES
from npufit.graph.runtime import RunError
from npufit.numerics.reference import Feeds, Reference
from npufit.numerics.streaming import Stream
from npufit.numerics.tolerances import RANGE_MARGIN
from npufit.numerics.usability import OutputTally
from npufit.prediction.prediction import predict
from npufit.rewrites.bounds import Bounds
from npufit.rewrites.readers import with_readers
from npufit.rewrites.reasons import Declined, Ignoring, Reason
from npufit.rewrites.registry import require
from npufit.rewrites.verify import Verifier
from npufit.search.cures import Cure
from npufit.search.precision import DevicePrecision, PlacedGraph, PrecisionCheck, is_fused
from npufit.search.selection import CureSelection

K = TypeVar("K", Cure, Op)


@dataclass(frozen=True)
class _SampleCheck(Generic[K]):
    subject: K  # the cure or the operator that answers for it
    inputs: Collection[str]
    run: Callable[[Feeds, Feeds], None]  # on its inputs and the sample that they come from; raises Declined
    is_needed: bool = False  # nothing else speaks for the subject, should the samples not run


@dataclass
class _PrecisionInOutputs:
    """Runs a precision check. An `excusable` error counts only if the model's outputs are as far off for it."""

    graph: Graph
    check: PrecisionCheck
    results: Sequence[str]
    excusable: Collection[Reason]

    def __call__(self, feeds: Feeds, sample: Feeds) -> None:
        try:
            self.check.on_sample(feeds)
        except Declined as declined:
            is_excusable = declined.reason in self.excusable and self.graph.producers.keys() >= {*self.results}
            if not is_excusable or self._shows(feeds, sample):
                raise

    def _shows(self, feeds: Feeds, sample: Feeds) -> bool:
        run_whole, run_rest = self._sessions
        known = sample | self.check.results(feeds)
        actual = known | (run_rest(known) if run_rest else {})
        for name, wanted in run_whole(sample).items():
            if name in actual and isinstance(wanted, np.ndarray) and wanted.dtype.kind in "biuf":
                tally = OutputTally(self.graph, name)
                tally.add(sample, wanted, actual[name])
                if tally.on_worst_sample().error > self.check.tolerated_in_outputs:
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


def unsound_cures(uncured: Graph, cures: Sequence[Cure], samples: Iterable[Feeds]) -> dict[Cure, Declined]:
    """The cures that a sample takes out of their range, or out of the device's precision."""
    checks = []
    for cure in cures:
        if limits := cure.check.limits:
            checks.append(_SampleCheck(cure, limits, partial(_require_inside, limits), is_needed=True))
        if precision := cure.check.precision:
            run = _PrecisionInOutputs(uncured, precision, cure.check.before.outputs, [Reason.SLIGHTLY_IMPRECISE])
            checks.append(_SampleCheck(cure, precision.before.graph.inputs, run))
    return _failures(_with_made_tensors(uncured, cures, checks), checks, samples)


def wrong_cures(uncured: Graph, cures: Sequence[Cure], samples: Iterable[Feeds]) -> dict[Cure, Declined]:
    """The cures that miss their grade on the tensors that they really meet."""

    def run(verifier: Verifier, feeds: Feeds, _: Feeds) -> None:
        with Ignoring(Reason.UNDEFINED):
            verifier.on([feeds])

    checks = []
    for cure in cures:
        verifier = Verifier(cure.check.before, cure.check.after, cure.chain.grade)
        checks.append(_SampleCheck(cure, cure.check.before.inputs, partial(run, verifier), bool(cure.check.limits)))
    return _failures(_with_made_tensors(uncured, cures, checks), checks, samples)


def ruined_by_moving(original: Graph, selection: CureSelection, samples: Iterable[Feeds]) -> dict[Op, Declined]:
    """The operators that leave the CPU without a cure of their own, and lose their result on the NPU."""
    graph, now, earlier = selection.graph, selection.prediction.verdicts, predict(original, selection.judge).verdicts
    device = DevicePrecision(original, selection.judge, earlier.items())
    was_on_cpu = {node.name for node, verdict in earlier.items() if verdict.placement == "cpu"}
    made, checks = {name for cure in selection.cures for name in cure.added}, []
    for op in graph.ops():
        verdict = now[op.node]
        has_moved = was_on_cpu & {op.name, op.node.origin} and verdict.placement not in ("cpu", "folded")
        # A copy of what the NPU has computed is as right as that, which is checked by itself.
        sources = (now[one.producer.node].placement if one.producer else "cpu" for one in op.variables)
        if op.type in MOVES and "cpu" not in sources:
            continue
        if has_moved and op.name not in made and not is_fused(verdict) and not op.node.captures:
            after = PlacedGraph.of(with_readers(graph, cut(graph, [op.node])), now.__getitem__)
            stayed = frozenset(node for node in after.on_npu if not was_on_cpu & {node.name, node.origin})
            if precision := device.check_of(replace(after, on_npu=stayed), after, is_rewrite=False):
                results = [name for name in op.node.outputs if graph.is_used(name)]
                run = _PrecisionInOutputs(graph, precision, results, [Reason.IMPRECISE, Reason.SLIGHTLY_IMPRECISE])
                checks.append(_SampleCheck(op, after.graph.inputs, run))
    return {
        op: Declined(f"{op.node.op} {op.name!r} would leave the CPU as well, and {failure}", failure.reason)
        for op, failure in _failures(graph, checks, samples).items()
    }


def _require_inside(limits: Mapping[str, Bounds], feeds: Feeds, _: Feeds) -> None:
    for name, limit in limits.items():
        seen = Bounds.of(feeds[name])
        is_inside = limit.holds(seen.widened(RANGE_MARGIN))
        require(is_inside, f"it needs {name!r} well inside {limit}, and that holds {seen}", Reason.OUT_OF_RANGE)


def _with_made_tensors(uncured: Graph, cures: Sequence[Cure], checks: Sequence[_SampleCheck[Cure]]) -> Graph:
    """The graph, also computing the tensors that one cure made and a later one reads."""
    known = {*uncured.inputs, *uncured.producers, *uncured.weights}
    if all(known.issuperset(check.inputs) for check in checks):
        return uncured
    nodes: list[Node] = list(uncured.nodes)
    weights = dict(uncured.weights)
    for cure in cures:
        weights |= {name: weight for name, weight in cure.check.after.weights.items() if name not in known}
        known.update(cure.check.after.weights)
        for node in cure.check.after.nodes:
            if not known.issuperset(filter(None, node.outputs)):
                outputs = (f"{name}/again" if name in known else name for name in node.outputs)
                nodes.append(replace(node, outputs=tuple(outputs)))
                known.update(node.outputs)
    return uncured.copy(nodes=nodes, weights=weights)


def _failures(graph: Graph, checks: Sequence[_SampleCheck[K]], samples: Iterable[Feeds]) -> dict[K, Declined]:
    failures: dict[K, Declined] = {}
    if not checks:
        return failures
    try:
        stream = Stream(graph, {name for check in checks for name in check.inputs})
        for number, sample in enumerate(samples, 1):
            for check, feeds in _fed([check for check in checks if check.subject not in failures], stream(sample)):
                try:
                    check.run(feeds, sample)
                except Declined as declined:
                    failures.setdefault(check.subject, declined.copy(f" (sample {number})"))
    except (RunError, InputError):
        unchecked = Declined("the samples do not all run up to it", Reason.UNCHECKED)
        return failures | {check.subject: unchecked for check in checks if check.is_needed}
    return failures


def _fed(
    checks: Sequence[_SampleCheck[K]], tensors: Iterable[tuple[str, Array]]
) -> Iterator[tuple[_SampleCheck[K], Feeds]]:
    """Gives each check its inputs as soon as they have come. A tensor is held no longer than that."""
    readers: dict[str, list[int]] = {}
    for index, check in enumerate(checks):
        for name in check.inputs:
            readers.setdefault(name, []).append(index)
    gathered: dict[int, Feeds] = {}
    for name, values in tensors:
        for index in readers.get(name, ()):
            gathered.setdefault(index, {})[name] = values
            if len(gathered[index]) == len(checks[index].inputs):
                yield checks[index], gathered.pop(index)
