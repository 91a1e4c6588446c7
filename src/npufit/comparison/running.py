"""Compares a model with a toolchain that we can run ourselves, in as few calls as will do.

A healthy model and a plain fault take two calls: the model as it is, and the model with every tensor exposed.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from npufit.comparison.examination import (
    Examination,
    KnownPrecision,
    Progress,
    examine,
    reference_errors_as_input,
    silent,
)
from npufit.comparison.exposure import all_layers, exposing, layer_inputs, most_samples, results_within
from npufit.comparison.harness import examine_fairly, layout_mistakes
from npufit.comparison.result import CompareResult, Culprit
from npufit.comparison.search import Calls, Search
from npufit.comparison.summary import summarize, traced_metrics
from npufit.device.session import Session
from npufit.graph import Array, Graph
from npufit.numerics.noise import OutputJudge, Precision, coarsest, is_above
from npufit.numerics.parts import worst_part_error
from npufit.numerics.reference import Feeds
from npufit.numerics.tolerances import CLEARLY_MORE, FAR_MORE
from npufit.rules.target import Target
from npufit.toolchain.seam import Outcome

DEFAULT_BUDGET = 24
_BLIND_CALLS = 4


@dataclass
class _Sample:
    """What the model as it is gave on one sample."""

    index: int
    feeds: Feeds
    tensors: Mapping[str, Array]
    examine: Callable[[Feeds, Mapping[str, Array]], Examination]

    @cached_property
    def found(self) -> Examination:
        return self.examine(self.feeds, self.tensors)


def compare_run(
    graph: Graph,
    samples: Sequence[Feeds],
    session: Session,
    target: Target,
    *,
    budget: int = DEFAULT_BUDGET,
    outcomes: Iterable[Outcome] | None = None,
    progress: Progress = silent,
) -> CompareResult:
    """Runs at most `budget` models. A caller that has just run `graph` saves one by passing those `outcomes`."""
    device, toolchain, calls_before = Calls(session, budget), session.toolchain, session.calls + session.extra_calls
    precision = KnownPrecision(target.precision or toolchain.float_precision, target.usual_precision)
    inspection = _Inspection(graph, samples, device, precision, progress)
    failure = inspection.take(outcomes or session.run(graph, samples, "the model as it is", dump_layers=True))
    source = f"{toolchain.name} {toolchain.version}".strip()
    if failure:
        result = CompareResult(verdict="crash", source=source, target=target.name, sdk=target.sdk, failure=failure)
    else:
        found = inspection.findings()
        result = summarize(graph, found, inspection.judge.usability(), target, source)
        result.outputs, result.examined_samples = traced_metrics(graph, inspection.sample.found), inspection.examined
    result.platform, result.samples = toolchain.platform, len(samples)
    result.toolchain_calls = session.calls + session.extra_calls - calls_before
    return result


class _Inspection:
    """The model as it is on every sample, then builds of it with inner tensors exposed."""

    sample: _Sample  # the one that the search goes on with

    def __init__(
        self, graph: Graph, samples: Sequence[Feeds], device: Calls, precision: KnownPrecision, progress: Progress
    ) -> None:
        self.progress = progress
        self.graph, self.samples, self.device, self.precision = graph, samples, device, precision
        self.examined = 0  # samples whose layers were judged
        self._outputs: list[Mapping[str, Array]] = []
        self._is_dumped = False

    @cached_property
    def judge(self) -> OutputJudge:
        return OutputJudge(self.graph, allows_layout=True)

    @property
    def feeds(self) -> Feeds:
        return self.sample.feeds

    def take(self, outcomes: Iterable[Outcome]) -> str:
        """Judge the outputs, and any layers that the toolchain dumps. Returns its failure, if it has one."""
        for index, outcome in enumerate(outcomes):
            if outcome.status != "ok":
                return f"{outcome.status}{f' on sample {index + 1}' if index else ''}: {outcome.message}"
            with reference_errors_as_input():
                self.judge.add(self.samples[index], outcome.outputs)
            self._outputs.append(outcome.outputs)
            self.device.notes += [] if index else _placement_notes(outcome)
            if outcome.layers and (not self._is_dumped or self.sample.found.is_match):
                self.sample, self._is_dumped = self._sample(index, {**outcome.layers, **outcome.outputs}), True
                self.examined += 1
        return ""

    def findings(self) -> Examination:
        found = self.sample.found if self._is_dumped else self._look_inside()
        _blame_shapes(self.graph, found, is_dumped=self._is_dumped)
        if len(self.samples) > 1 and not found.is_match:
            found.notes.append(f"This is sample {self.sample.index + 1} of {len(self.samples)}.")
        found.notes += self.device.notes
        return found

    def _sample(self, index: int, shown: Mapping[str, Array]) -> _Sample:
        tensors = {name: shown[name] for name in shown if name in self.graph.producers}
        return _Sample(index, self.samples[index], tensors, self._examine)

    def _examine(self, feeds: Feeds, tensors: Mapping[str, Array]) -> Examination:
        return examine_fairly(self.graph, feeds, tensors, self.precision, self.progress)

    def _look_inside(self) -> Examination:
        graph, notes = self.graph, self.device.notes
        suspects = [self._sample(index, self._outputs[index]) for index in self.judge.furthest_samples()]
        self.sample = next((one for one in suspects if not one.found.is_match), suspects[0])
        names, plain = all_layers(graph), self.sample.found
        if not names or (plain.harness and plain.is_clean):
            self.examined = len(suspects)
            return plain if names else self._closer(plain, names)
        suspects.sort(key=lambda one: one is not self.sample)
        del suspects[most_samples(graph, names) :]
        exposed = self._exposed_on(suspects, names)
        plain = self.sample.found
        if exposed is None:
            if not self.device.is_spent:
                notes.append(
                    "The toolchain fails when all tensors are exposed, so layers were judged in larger groups."
                )
            self.examined = 1
            return self._hidden_faults(len(names), [])
        if exposed.culprits and plain.is_clean and _is_worse(graph, exposed, plain):
            nodes = ", ".join(culprit.node for culprit in exposed.culprits)
            notes.append(f"{nodes} went wrong only with all tensors exposed. The model as it is runs right.")
            return plain
        if not _is_worse(graph, plain, exposed):
            return self._closer(exposed, names)
        notes.append("Exposing the tensors changed the result, so the compiler fuses nodes differently then.")
        # Fusing can bring a float32 device down to float16, but hardly further.
        self.precision = KnownPrecision(self.precision.stated or coarsest("float16", _precision_of(exposed)))
        return _merge(exposed, self._hidden_faults(len(names), exposed.culprits))

    def _exposed_on(self, suspects: list[_Sample], names: list[str]) -> Examination | None:
        """Settles on the first sample on which a layer is wrong or exposing helps, or else on the first of all."""
        first, feeds = None, [one.feeds for one in suspects]
        results = self.device.try_samples(exposing(self.graph, names), feeds, "with its tensors exposed")
        for sample, tensors in zip(suspects, results):
            if (found := self._unless_muddled(sample.feeds, tensors)) is None:
                break
            self.examined += 1
            is_telling = bool(found.culprits) or _is_worse(self.graph, sample.found, found)
            if first is None or is_telling:
                self.sample, first = sample, found
            if is_telling:
                break
        return first

    def _exposed(self, names: list[str], task: str) -> Examination | None:
        tensors = self.device.try_run(exposing(self.graph, names), self.feeds, task)
        return self._unless_muddled(self.feeds, tensors) if tensors else None

    def _unless_muddled(self, feeds: Feeds, tensors: Mapping[str, Array]) -> Examination | None:
        """None when too many of the tensors have come back in a wrong shape."""
        found = self._examine(feeds, tensors)
        misfits = sum(layer.status == "misfit" for layer in found.layers)
        return found if misfits <= 0.25 * len(found.layers) + 1 else None

    def _closer(self, found: Examination, names: list[str]) -> Examination:
        """Within the culprits, also expose the tensors that were left out for their size."""
        suspects = {node for culprit in found.culprits for node in culprit.nodes}
        more = list(dict.fromkeys([*names, *results_within(self.graph, suspects)]))
        closer = self._exposed(more, "with the culprits' large tensors too") if len(more) > len(names) else None
        return closer if closer and len(closer.culprits) >= len(found.culprits) else found

    def _hidden_faults(self, exposed_count: int, known_culprits: list[Culprit]) -> Examination:
        graph, device = self.graph, self.device
        search = Search(graph, self.feeds, device, self.precision)
        found = examine(graph, self.feeds, self.sample.tensors, self.precision)
        sparse = self._sparse(found, exposed_count)
        if sparse is None:
            is_suspect = not found.is_clean or is_above(_output_error(graph, found), 0, "int8")
            blind_calls = _BLIND_CALLS if is_suspect else 0
            found = search.bisect(dict(self.sample.tensors), found, blind_calls)
        else:
            found = sparse
        known = {node for culprit in known_culprits for node in culprit.nodes}
        fresh = [culprit for culprit in found.culprits if known.isdisjoint(culprit.nodes)]
        groups = [search.fused_group(culprit, is_whole=sparse is not None) for culprit in fresh]
        found.culprits = list({group.node: group for group in groups}.values())
        if device.is_spent and found.culprits:
            device.notes.append(f"The search stopped at its limit of {device.budget} toolchain calls.")
        return found

    def _sparse(self, plain: Examination, exposed_count: int) -> Examination | None:
        """With only the heavy operators' inputs exposed; None unless what is wrong with `plain` stays wrong then."""
        graph, names = self.graph, layer_inputs(self.graph)
        is_suspect = not plain.is_clean or is_above(_output_error(graph, plain), 0, "float16")
        if not is_suspect or not 0 < len(names) < exposed_count:
            return None
        tensors = self.device.try_run(exposing(graph, names), self.feeds, "with fewer tensors exposed")
        if not tensors:
            return None
        sparse = examine(graph, self.feeds, tensors, self.precision)
        return sparse if not _is_worse(graph, plain, sparse) and (sparse.culprits or plain.is_clean) else None


def _precision_of(found: Examination) -> Precision:
    return coarsest("float32", *(layer.precision for layer in found.layers if layer.status == "ok"))


def _merge(exposed: Examination, hidden: Examination) -> Examination:
    exposed.culprits += hidden.culprits
    for culprit in hidden.culprits:
        for layer in exposed.layers:
            if layer.tensor == culprit.tensor:
                layer.status, layer.local_error = "wrong", culprit.error
                layer.node, layer.op, layer.nodes = culprit.node, culprit.op, culprit.nodes
    return exposed


def _output_error(graph: Graph, found: Examination) -> float:
    return max(_output_errors(graph, found).values(), default=0.0)


def _output_errors(graph: Graph, found: Examination) -> dict[str, float]:
    """Of each output's worst part, end to end."""
    errors = {}
    for name, verdict in found.evidence.items():
        if name in graph.output_set and verdict.status == "misfit":
            errors[name] = math.inf
        elif name in graph.output_set and verdict.seen and verdict.plain is not None:
            errors[name] = worst_part_error(graph, name, verdict.plain, verdict.seen.actual)
    return errors


def _is_worse(graph: Graph, first: Examination, second: Examination) -> bool:
    """Whether one build's outputs are further from the reference than the other's noise makes likely."""
    others = _output_errors(graph, second)
    level = _precision_of(second)
    times = CLEARLY_MORE if first.culprits and second.is_clean else FAR_MORE
    errors = _output_errors(graph, first).items()
    return any(is_above(error, others.get(name, math.inf), level, times) for name, error in errors)


def _blame_shapes(graph: Graph, found: Examination, *, is_dumped: bool) -> None:
    """A toolchain answers in the model's own shapes. One other shape is a fault, and many are the runner's habit."""
    odd = [layer for layer in found.layers if layer.status == "misfit" or layer.tensor in found.rearranged]
    if is_dumped or len(found.rearranged) >= min(2, len(found.layers)):
        found.harness += layout_mistakes(found, harmless=is_dumped)
        odd = [layer for layer in odd if layer.status == "misfit"]
    known = (layer for layer in odd if layer.tensor in found.evidence)
    # The later ones follow from the first.
    if first := next((layer for layer in known if not is_dumped or layer.tensor in graph.output_set), None):
        found.blame_shape(first)


def _placement_notes(outcome: Outcome) -> list[str]:
    on_cpu = [name for name, place in (outcome.placement or {}).items() if place == "cpu"]
    if not on_cpu:
        return []
    return [
        f"The toolchain leaves {len(on_cpu)} of the nodes to the CPU, {on_cpu[0]} first. They say nothing of the NPU."
    ]
