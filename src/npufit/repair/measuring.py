"""Runs a whole model on the toolchain, and says what is wrong with it and where."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from npufit.comparison.examination import KnownPrecision, examine
from npufit.comparison.exposure import all_layers, exposing, result_of
from npufit.comparison.result import CompareResult
from npufit.comparison.running import compare_run
from npufit.confirmation.findings import toolchain_label
from npufit.confirmation.merge import conclude
from npufit.confirmation.result import ConfirmedNode, ConfirmedResult
from npufit.confirmation.running import ToolchainRun, confirm_by_run
from npufit.device.parts import Parts
from npufit.graph import Graph
from npufit.numerics.grids import fits_half
from npufit.numerics.noise import OutputVerdict, Precision, coarsest, is_above
from npufit.numerics.parts import worst_part_error
from npufit.numerics.reference import Feeds
from npufit.numerics.tolerances import CLEARLY_MORE, RUINED_ERROR
from npufit.prediction.result import Finding, ToolchainFinding
from npufit.repair.bench import Bench
from npufit.repair.faults import Site, Symptom, ops_at
from npufit.repair.fusions import wrong_windows
from npufit.rules.target import Target
from npufit.toolchain.seam import Outcome

_CALLS_OF_A_BISECTION = 6
_CALLS_OF_A_PRECAUTION = 3
_CHEAP_TO_EXPOSE = 2**21  # elements
_SPOT_CHECKED = 2**19  # elements


@dataclass
class Measurement:
    graph: Graph
    outcome: Outcome
    result: ConfirmedResult
    feeds: Feeds  # the sample that went worst, which `outcome` is of and on which layers are judged
    verdicts: list[OutputVerdict]  # of each output, over all samples
    symptoms: list[Symptom] = field(default_factory=list)
    is_examined: bool = False  # layer by layer, since a fault can drown in the noise of the outputs
    has_untried_fusions: bool = False

    @property
    def has_crashed(self) -> bool:
        return self.outcome.status != "ok"

    @property
    def is_wrong(self) -> bool:
        return _is_wrong(self.result.findings) or any(_is_wrong(node.findings) for node in self.result.nodes)

    @property
    def is_in_doubt(self) -> bool:
        """Whether an output is right only if the device has 8 bits, which its layers can tell."""
        return any(one.answer == "guessed" for one in self.verdicts)

    @property
    def doubtful_outputs(self) -> list[OutputVerdict]:
        return [one for one in self.verdicts if one.answer != "noise" or one.usability.grade != "close"]

    @property
    def is_confirmed_right(self) -> bool:
        return self.is_examined and not self.is_wrong and not self.doubtful_outputs

    @property
    def rank(self) -> tuple[int, ...]:
        """Worst first. What our rules know from boards counts as well, since an emulator cannot clear it."""
        if self.has_crashed:  # a change that leaves it crashing has proved nothing
            return (True,)
        result = self.result
        wrong = [node for node in result.nodes if _is_wrong(node.findings)]
        on_cpu = sum(node.placement == "cpu" and not node.wrapper for node in result.nodes)
        origins = {node.origin for one in wrong if (node := self.graph.node(one.name))}
        return False, self.is_wrong, len(origins), max(1, result.partitions), on_cpu

    def is_better_than(self, other: "Measurement") -> bool:
        """Fewer wrong layers are no gain if the outputs end up further from the reference."""
        return self.rank < other.rank and not (other.is_wrong and self.is_further_off_than(other))

    def is_further_off_than(self, other: "Measurement") -> bool:
        """A right output may be somewhat noisier than it was with a fault that hardly showed in it."""
        return any(
            is_above(new.error, old.error, "float16", CLEARLY_MORE if new.answer == "noise" else 1)
            for new, old in zip(self.verdicts, other.verdicts)
        )

    def note(self, symptoms: Iterable[Symptom]) -> None:
        """Add them, also as findings on their nodes."""
        result, source = self.result, toolchain_label(self.result.toolchain)
        nodes = {node.name: one for node, one in zip(self.graph.nodes, result.nodes)}
        for symptom in symptoms:
            self.symptoms.append(symptom)
            finding = ToolchainFinding(f"toolchain-{symptom.kind}", symptom.kind, "measured", symptom.message, source)
            for name in symptom.site:
                nodes[name].findings.append(finding)
            if not symptom.site and not _is_wrong(result.findings):
                result.findings.append(finding)
        conclude(result)


def _is_wrong(findings: Iterable[Finding]) -> bool:
    return any(finding.fails and finding.kind != "fallback" for finding in findings)


class Meter:
    def __init__(self, target: Target, samples: Sequence[Feeds], bench: Bench) -> None:
        self._target, self._samples, self.bench, self._session = target, samples, bench, bench.device

    def run(self, graph: Graph, task: str) -> Measurement:
        """One call, which shows a crash, the fallbacks and how far off the outputs are."""
        for _ in self._session.run(graph, self._samples, task, dump_layers=True, is_patient=True):
            pass  # the rest read its saved answers
        run = self._confirm(graph, "int8" if self.bench.precision == "int8" else None)
        feeds = self._samples[run.sample]
        measured = Measurement(graph, self._session.run_one(graph, feeds, task), run.result, feeds, run.verdicts)
        operators = {op.name for op in graph.ops()}
        for node, one in zip(graph.nodes, measured.result.nodes):
            if isinstance(one, ConfirmedNode) and one.confirmed == "cpu" and node.name in operators:
                measured.symptoms.append(Symptom("fallback", (node.name,), one.reason or "It runs on the CPU."))
        return measured

    def examine(self, measured: Measurement) -> Measurement:
        """Look for wrong layers. That takes one call, or two where exposing the tensors changes the outputs."""
        if measured.is_examined or measured.has_crashed or not measured.verdicts:
            return measured
        graph, device = measured.graph, self._session
        is_seen = bool(measured.outcome.layers) or not all_layers(graph)
        if not is_seen:
            measured.is_examined = device.left > 0 and self._passes_a_spot_check(measured)
            if measured.is_examined or not device.left:
                return measured
        compared = self._compare(measured, 1)
        if self.bench.precision is None and compared.precision:
            # A form may be computed in float16 where the model was not.
            self.bench.precision = coarsest("float16", compared.precision)
        is_noise = not compared.shows_a_fault
        if measured.is_in_doubt and (is_noise or self.bench.precision == "int8"):  # the layers have settled it
            self.bench.precision, run = "int8", self._confirm(graph, "int8")
            measured.result, measured.verdicts = run.result, run.verdicts
        # A long run that has tensors to expose was wrong only without them, and its culprits are yet to be found.
        found: list[Symptom] | None = [one for one in _located(compared) if is_seen or _is_one_layer(graph, one.site)]
        is_off = not is_noise or any(one.answer in ("fault", "guessed") for one in measured.verdicts)
        if not found and not is_seen and (is_off or self._may_hide_a_fusion(measured)):
            spared = 0 if is_off else max(0, device.left - _CALLS_OF_A_PRECAUTION)
            found = wrong_windows(Parts(graph, measured.feeds, records_all=True), self.bench, spared=spared)
            if found is None and spared:  # every layer is right, and so are the outputs with all their fusions
                found, measured.has_untried_fusions = [], True
            if not found and is_off:
                if device.left > _CALLS_OF_A_BISECTION:
                    compared = self._compare(measured, _CALLS_OF_A_BISECTION)
                found = _located(compared)
        measured.is_examined = found is not None
        if not found and is_off:
            causes = [*(one.message for one in compared.harness), *(one.diagnosis for one in compared.culprits)]
            found = [Symptom("wrong-result", (), next(iter(causes), "No layer is wrong, and yet the outputs are."))]
        ruined = (one for one in measured.verdicts if one.usability.grade == "ruined")
        if not found and (output := next(ruined, None)):
            found = [Symptom("wrong-result", (), f"No layer is wrong, but {output.name!r} {output.usability.remark}.")]
        measured.note(found or ())
        return measured

    def look_closer(self, measured: Measurement) -> bool:
        """Whether a wrong fusion hides behind the wrong layers, which `examine` leaves until they are cured."""
        known = [set(one.site) for one in measured.symptoms if one.kind == "wrong-result"]
        if measured.outcome.layers or not any(known) or not self._may_hide_a_fusion(measured):
            return False
        found = wrong_windows(Parts(measured.graph, measured.feeds, records_all=True), self.bench) or []
        fresh = [one for one in found if len(one.site) > 1 and not any(site <= set(one.site) for site in known)]
        measured.note(fresh)
        return bool(fresh)

    def _confirm(self, graph: Graph, shown: Precision | None) -> ToolchainRun:
        return confirm_by_run(graph, self._target, self._session, self._samples, shown)

    def _passes_a_spot_check(self, measured: Measurement) -> bool:
        """Exposing large tensors can slow a compiler down tenfold. In float, the small ones between them will do."""
        graph, outputs = measured.graph, measured.outcome.outputs
        sizes = {name: graph.type(name).size or 0 for name in all_layers(graph)}
        precision = self.bench.precision or ("float16" if all(map(fits_half, outputs.values())) else "int8")
        is_quiet = precision.startswith("float") and all(one.is_right for one in measured.verdicts)
        is_quantized = any(op.is_quantized for op in graph.ops())
        if not is_quiet or is_quantized or sum(sizes.values()) <= _CHEAP_TO_EXPOSE:
            return False
        ranked = sorted(sizes, key=sizes.__getitem__)
        names = [
            name for name, total in zip(ranked, accumulate(map(sizes.__getitem__, ranked))) if total <= _SPOT_CHECKED
        ]
        outcome = self._session.run_one(
            exposing(graph, names), measured.feeds, "the same with its smaller tensors exposed"
        )
        if outcome.status != "ok" or is_above(_change(measured, outcome), 0, "float16"):
            return False
        return examine(graph, measured.feeds, outcome.outputs, KnownPrecision(precision)).is_clean

    def _compare(self, measured: Measurement, calls: int) -> CompareResult:
        graph, outcome = measured.graph, measured.outcome
        return compare_run(graph, [measured.feeds], self._session, self._target, budget=calls, outcomes=[outcome])

    def _may_hide_a_fusion(self, measured: Measurement) -> bool:
        graph = measured.graph
        exposed = self._session.run_one(exposing(graph, all_layers(graph)), measured.feeds, "with its tensors exposed")
        if exposed.status != "ok":
            return True
        change = _change(measured, exposed)  # codes repeat exactly, unless something is fused in another way
        return is_above(change, 0, "float16") if self.bench.precision in ("float32", "float16") else change > 0


def _change(measured: Measurement, exposed: Outcome) -> float:
    """How far exposing tensors moves the outputs. One that is all noise, being near zero, says nothing."""
    names = [one.name for one in measured.verdicts if one.error < RUINED_ERROR or one.answer != "noise"]
    plain = measured.outcome.outputs
    changes = (worst_part_error(measured.graph, name, exposed.outputs[name], plain[name]) for name in names)
    return max(changes, default=math.inf)


def _is_one_layer(graph: Graph, site: Site) -> bool:
    return not any(map(result_of, ops_at(graph, site)[:-1]))


def _located(compared: CompareResult) -> list[Symptom]:
    culprits = (culprit for culprit in compared.culprits if culprit.located)
    return [Symptom("wrong-result", tuple(one.nodes), one.diagnosis, one.error) for one in culprits]
