"""Finds the operators whose results a toolchain gets wrong, in as few calls as will do.

One build with every tensor exposed lets each layer be judged on the device's own inputs, which settles a healthy model
and a plain fault. Exposing can undo the very fusion that is wrong, or break the build. The fault is then looked for in
short runs of neighbours, with fewer tensors exposed, and last by bisection, which needs only one output a model.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

from npufit.device import exposure
from npufit.device.examination import Culprit, Examination, KnownPrecision, examine, reference_errors_as_input, silent
from npufit.device.fault import Fault, Site
from npufit.device.io_mistakes import examine_fairly, layout_mistakes
from npufit.device.piece import Piece
from npufit.device.session import Progress, Session
from npufit.device.windows import WindowSearch, is_large
from npufit.errors import InputError, ToolchainError
from npufit.graph import Array, Graph, cut
from npufit.graph.cutting import ancestors
from npufit.numerics.noise import OutputJudge
from npufit.numerics.parts import worst_part_error
from npufit.numerics.precision import coarsest, is_above
from npufit.numerics.reference import Feeds
from npufit.numerics.tolerances import CLEARLY_MORE, FAR_MORE
from npufit.rules.schema import Precision
from npufit.toolchain.interface import Outcome

_BLIND_CALLS = 4  # of a bisection, on long runs that pass: their noise can cover a fault


def run_exposed(
    session: Session, graph: Graph, names: list[str], samples: Sequence[Feeds], task: str, *, is_patient: bool = True
) -> Iterator[Mapping[str, Array]]:
    """Yields the outputs and those tensors for each sample, in one call. With no `names`, the toolchain's own dumps.

    It stops at the first failure, since a toolchain that runs the user's model may still choke on this one.
    """
    if session.left > 0:
        with suppress(ToolchainError):
            outcomes = session.run(
                exposure.exposing(graph, names) if names else graph,
                samples,
                task,
                dump_layers=not names,
                is_patient=is_patient,
            )
            for outcome in (one for one in outcomes if one.status == "ok"):
                # Joining them reads every array, and a runner's outputs are read only as they are judged.
                yield {**outcome.layers, **outcome.outputs} if outcome.layers else outcome.outputs


def first_wrong_layer(
    session: Session, graph: Graph, samples: Sequence[Feeds], precision: KnownPrecision, task: str
) -> tuple[int, Fault] | None:
    """The first sample on which a layer is wrong, and its first wrong layer. It takes one call."""
    names = [] if session.toolchain.dumps_layers else exposure.all_layers(graph)
    for index, tensors in enumerate(run_exposed(session, graph, names, samples, task)):
        with suppress(InputError):  # ONNX Runtime cannot run it
            if culprits := examine(graph, samples[index], tensors, precision).culprits:
                return index, culprits[0].fault
    return None


@dataclass
class _SampleRun:
    """The tensors that one build gave on one sample."""

    index: int
    feeds: Feeds
    tensors: Mapping[str, Array]
    examine: Callable[[Feeds, Mapping[str, Array]], Examination]

    @cached_property
    def found(self) -> Examination:
        return self.examine(self.feeds, self.tensors)


class Locator:
    """Give it the outcomes of the model as it is with `take`, then call `locate`. It stops at the session's limit."""

    sample: _SampleRun  # the one that the search goes on with

    def __init__(
        self,
        session: Session,
        graph: Graph,
        samples: Sequence[Feeds],
        precision: KnownPrecision,
        progress: Progress = silent,
        *,
        is_thorough: bool = True,
    ) -> None:
        """A caller that cures what is found and then measures again can save calls without `is_thorough`.

        Hidden faults are then looked for only when the outputs are wrong and no exposed layer is, and a wrong run of
        neighbours stands for all of its kind.
        """
        self._session, self._graph, self._samples = session, graph, samples
        self._precision, self._progress, self._is_thorough = precision, progress, is_thorough
        self.examined = 0  # samples whose layers were judged
        self.exposed_outputs: Mapping[str, Array] | None = None  # with every tensor exposed, if that build ran
        self._outputs: list[Mapping[str, Array]] = []
        self._notes: list[str] = []
        self._is_dumped = False
        self._takes_many_outputs = False  # as far as the toolchain has shown
        self._known_nodes: set[str] = set()  # of the culprits that exposing has found

    @cached_property
    def judge(self) -> OutputJudge:
        return OutputJudge(self._graph, allows_layout=True)

    def take(self, outcomes: Iterable[Outcome]) -> str:
        """Judges the outputs, and any layers that the toolchain dumps. Returns its failure, if it has one."""
        for index, outcome in enumerate(outcomes):
            if outcome.status != "ok":
                return f"{outcome.status}{f' on sample {index + 1}' if index else ''}: {outcome.message}"
            with reference_errors_as_input():
                self.judge.add(self._samples[index], outcome.outputs)
            self._outputs.append(outcome.outputs)
            self._notes += [] if index else _placement_notes(outcome)
            if outcome.layers and (not self._is_dumped or self.sample.found.is_match):
                self.sample, self._is_dumped = self._plain_run(index, {**outcome.layers, **outcome.outputs}), True
                self.examined += 1
        return ""

    def locate(self) -> Examination:
        found = self.sample.found if self._is_dumped else self._look_inside()
        _blame_shapes(self._graph, found, is_dumped=self._is_dumped)
        if len(self._samples) > 1 and not found.is_match:
            found.notes.append(f"This is sample {self.sample.index + 1} of {len(self._samples)}.")
        found.notes += self._notes
        return found

    def _plain_run(self, index: int, shown: Mapping[str, Array]) -> _SampleRun:
        tensors = {name: shown[name] for name in shown if name in self._graph.producers}
        return _SampleRun(index, self._samples[index], tensors, self._examine)

    def _examine(self, feeds: Feeds, tensors: Mapping[str, Array]) -> Examination:
        return examine_fairly(self._graph, feeds, tensors, self._precision, self._progress)

    def _look_inside(self) -> Examination:
        """Exposes every tensor, and searches on if that fails or makes the outputs better."""
        graph, notes = self._graph, self._notes
        suspects = [self._plain_run(index, self._outputs[index]) for index in self.judge.furthest_samples()]
        self.sample = next((one for one in suspects if not one.found.is_match), suspects[0])
        names, plain = exposure.all_layers(graph), self.sample.found
        if not names or (plain.mistakes and plain.is_clean):
            self.examined = len(suspects)
            return plain if names else self._with_large_tensors(plain, names)
        if graph.source.imported and not plain.is_clean and not self._shows_as_onnx(graph.source.imported.title):
            self.examined = 1
            return plain
        suspects.sort(key=lambda one: one is not self.sample)
        exposed = self._exposed_on(suspects[: exposure.most_samples(graph, names)], names)
        plain = self.sample.found
        if exposed is None:
            if self._session.left > 0:
                notes.append(
                    "The toolchain fails when all tensors are exposed, so layers were judged in larger groups."
                )
            self.examined = 1
            return self._search_hidden(len(names))
        if exposed.culprits and plain.is_clean and _is_worse(graph, exposed, plain):
            nodes = ", ".join(culprit.node for culprit in exposed.culprits)
            notes.append(f"{nodes} went wrong only with all tensors exposed. The model as it is runs right.")
            return plain
        if not _is_worse(graph, plain, exposed) or (exposed.culprits and not self._is_thorough):
            return self._with_large_tensors(exposed, names)
        notes.append("Exposing the tensors changed the result, so the compiler fuses nodes differently then.")
        # Fusing can bring a float32 device down to float16, but hardly further.
        self._precision = KnownPrecision(self._precision.stated or coarsest("float16", _coarsest_passed(exposed)))
        self._known_nodes = {node for culprit in exposed.culprits for node in culprit.nodes}
        return _with_culprits(exposed, self._search_hidden(len(names)).culprits)

    def _shows_as_onnx(self, title: str) -> bool:
        """Only ONNX can be exposed or cut, so a fault of the toolchain's other importer cannot be searched for."""
        twin = next(self._exposed([], [self.sample], "the same model as ONNX", self._graph.as_onnx()), None)
        if twin and not _is_worse(self._graph, self.sample.found, twin.found):
            return True
        seen = "The same model as ONNX does better, and `npufit fix` writes it" if twin else "It gave no result as ONNX"
        self._notes.append(f"{seen}. Only --traces can show which layer of your {title} file is wrong.")
        return False

    def _exposed_on(self, suspects: list[_SampleRun], names: list[str]) -> Examination | None:
        """Settles on the first sample on which a layer is wrong or exposing helps, or else on the first of all."""
        chosen = None
        for sample, exposed in zip(suspects, self._exposed(names, suspects, "with its tensors exposed")):
            self.examined += 1
            is_telling = bool(exposed.found.culprits) or _is_worse(self._graph, sample.found, exposed.found)
            if chosen is None or is_telling:
                self.sample, chosen = sample, exposed.found
                self.exposed_outputs = {name: exposed.tensors[name] for name in self._graph.outputs}
            if is_telling:
                break
        return chosen

    def _exposed(
        self, names: list[str], samples: list[_SampleRun], task: str, graph: Graph | None = None
    ) -> Iterator[_SampleRun]:
        """Stops at a failure, and when too many of the tensors come back in a wrong shape."""
        # Exposing can make a compiler hang. Where the outputs are right, a repair does not wait that out.
        waits, feeds = self._is_thorough or not self.sample.found.is_clean, [one.feeds for one in samples]
        shown = run_exposed(self._session, graph or self._graph, names, feeds, task, is_patient=waits)
        for sample, tensors in zip(samples, shown):
            exposed = replace(sample, tensors=tensors)
            if sum(layer.status == "misfit" for layer in exposed.found.layers) > 0.25 * len(exposed.found.layers) + 1:
                return
            self._takes_many_outputs = True
            yield exposed

    def _with_large_tensors(self, found: Examination, names: list[str]) -> Examination:
        """Within the culprits, also exposes the tensors that were left out for their size."""
        suspects = {node for culprit in found.culprits for node in culprit.nodes}
        more = list(dict.fromkeys([*names, *exposure.results_within(self._graph, suspects)]))
        if len(more) == len(names):
            return found
        closer = next(self._exposed(more, [self.sample], "with the culprits' large tensors too"), None)
        return closer.found if closer and len(closer.found.culprits) >= len(found.culprits) else found

    def _search_hidden(self, exposed_count: int) -> Examination:
        """Looks for a fault that exposing every tensor hides or forbids. The first way that shows one is taken."""
        plain = self._examine(self.sample.feeds, self.sample.tensors)
        if plain.is_clean and not self._is_thorough:
            return plain
        ways = [partial(self._by_windows, plain), partial(self._by_fewer_tensors, plain, exposed_count)]
        if self._is_thorough and is_large(self._graph):
            ways.reverse()  # all its windows would take several large builds
        found = ways[0]() or ways[1]() or self._by_bisection(plain)
        if self._session.left <= 0 and found.culprits:
            self._notes.append(f"The search stopped at its limit of {self._session.limit} toolchain calls.")
        return found

    def _by_windows(self, plain: Examination) -> Examination | None:
        if plain.is_clean or not self._takes_many_outputs or not exposure.fits_in_memory(self._graph):
            return None
        culprits = self._wrong_windows(lambda window: True)
        return replace(plain, culprits=culprits) if culprits else None

    def _by_fewer_tensors(self, plain: Examination, exposed_count: int) -> Examination | None:
        """Exposes only the heavy operators' inputs. None unless what is wrong with `plain` stays wrong then."""
        graph, names = self._graph, exposure.layer_inputs(self._graph)
        if not _is_suspect(graph, plain, "float16") or not 0 < len(names) < exposed_count:
            return None
        found = next((one.found for one in self._exposed(names, [self.sample], "with fewer tensors exposed")), None)
        if found is None or _is_worse(graph, plain, found) or not (found.culprits or plain.is_clean):
            return None
        return self._narrowed(found, lambda culprit: len(culprit.nodes) > 1)

    def _by_bisection(self, found: Examination) -> Examination:
        """Halves each wrong run of layers by running the model up to its middle."""
        graph, known, tried = self._graph, dict(self.sample.tensors), set[str]()
        blind_calls = _BLIND_CALLS if _is_suspect(graph, found, "int8") else 0
        while self._session.left > 0:
            middle = _middle(graph, [culprit.nodes for culprit in found.culprits], tried)
            if not found.culprits and blind_calls:
                blind_calls -= 1
                noisiest = sorted(found.layers, key=lambda layer: -layer.local_error)
                middle = _middle(graph, [layer.nodes for layer in noisiest if len(layer.nodes) > 2], tried)
            if middle is None:
                break
            tried.add(middle)
            head = cut(graph, [node for node in ancestors(graph, [middle]) if not graph.is_constant(node)], [middle])
            task = f"the model up to {graph.producers[middle].name}"
            outcome = self._session.try_piece(Piece(head, self.sample.feeds), task, is_patient=True)
            if outcome.status == "ok":
                known[middle] = outcome.outputs[middle]
                found = self._examine(self.sample.feeds, known)
        for culprit in found.culprits:
            culprit.located &= _middle(graph, [culprit.nodes], tried) is None  # or the calls have run out
        # A cut may have gone through a fused group, and left only its last node as the culprit.
        return self._narrowed(found, lambda culprit: True)

    def _narrowed(self, found: Examination, is_vague: Callable[[Culprit], bool]) -> Examination:
        """Replaces each vague culprit by the wrong windows that end in it, if there are any."""
        fresh = [culprit for culprit in found.culprits if self._known_nodes.isdisjoint(culprit.nodes)]
        ends = {node for culprit in filter(is_vague, fresh) for node in culprit.nodes}
        windows = self._wrong_windows(lambda window: window[-1] in ends) if ends else []
        found.culprits = [one for one in fresh if not any(window.nodes[-1] in one.nodes for window in windows)]
        found.culprits += windows
        return found

    def _wrong_windows(self, is_chosen: Callable[[Site], bool]) -> list[Culprit]:
        if self._session.left <= 0:
            return []
        search = WindowSearch(
            self._session,
            self._graph,
            self.sample.feeds,
            self._precision,
            lambda window: is_chosen(window) and self._known_nodes.isdisjoint(window),
            is_packed=self._takes_many_outputs,
        )
        return search.wrong_sites() if self._is_thorough else search.wrong_kinds()


def _middle(graph: Graph, runs: list[list[str]], tried: set[str]) -> str | None:
    """The tensor at which to halve the first of those runs of operators that can still be halved."""
    for run in runs:
        ops = [graph.op(node) for node in map(graph.node, run[:-1]) if node]
        if names := [name for op in ops for name in exposure.result_of(op)[:1] if name not in tried]:
            return names[len(names) // 2]
    return None


def _coarsest_passed(found: Examination) -> Precision:
    return coarsest("float32", *(layer.precision for layer in found.layers if layer.status == "ok"))


def _with_culprits(exposed: Examination, hidden: list[Culprit]) -> Examination:
    """Adds culprits that the exposed layers did not show, and marks the layer in which each ends as wrong."""
    exposed.culprits += hidden
    for culprit in hidden:
        for layer in exposed.layers:
            if layer.tensor == culprit.tensor:
                layer.status, layer.local_error = "wrong", culprit.error
                layer.node, layer.op, layer.nodes = culprit.node, culprit.op, culprit.nodes
    return exposed


def _output_errors(graph: Graph, found: Examination) -> dict[str, float]:
    """Of each output's worst part, end to end."""
    errors = {}
    for name, verdict in found.evidence.items():
        if name in graph.output_set and verdict.status == "misfit":
            errors[name] = math.inf
        elif name in graph.output_set and verdict.seen and verdict.plain is not None:
            errors[name] = worst_part_error(graph, name, verdict.plain, verdict.seen.actual)
    return errors


def _is_suspect(graph: Graph, plain: Examination, level: Precision) -> bool:
    """Whether the outputs are wrong, or further off than the rounding of that precision."""
    return not plain.is_clean or is_above(max(_output_errors(graph, plain).values(), default=0.0), 0, level)


def _is_worse(graph: Graph, first: Examination, second: Examination) -> bool:
    """Whether one build's outputs are further from the reference than the other's noise makes likely."""
    others, level = _output_errors(graph, second), _coarsest_passed(second)
    times = CLEARLY_MORE if first.culprits and second.is_clean else FAR_MORE
    errors = _output_errors(graph, first).items()
    return any(is_above(error, others.get(name, math.inf), level, times) for name, error in errors)


def _blame_shapes(graph: Graph, found: Examination, *, is_dumped: bool) -> None:
    """Makes a culprit of the first array of another shape. Many such arrays are the runner's habit, and a mistake."""
    odd = [layer for layer in found.layers if layer.status == "misfit" or layer.tensor in found.rearranged]
    if is_dumped or len(found.rearranged) >= min(2, len(found.layers)):
        found.mistakes += layout_mistakes(found, harmless=is_dumped)
        odd = [layer for layer in odd if layer.status == "misfit"]
    known = (layer for layer in odd if layer.tensor in found.evidence)
    if first := next((layer for layer in known if not is_dumped or layer.tensor in graph.output_set), None):
        found.blame_shape(first)


def _placement_notes(outcome: Outcome) -> list[str]:
    on_cpu = [name for name, place in (outcome.placement or {}).items() if place == "cpu"]
    if not on_cpu:
        return []
    return [
        f"The toolchain leaves {len(on_cpu)} of the nodes to the CPU, {on_cpu[0]} first. They say nothing of the NPU."
    ]
