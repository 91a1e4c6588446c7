"""Runs a whole model on the toolchain, and says what is wrong with it and where."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from npufit.confirmation.result import ConfirmedNode, ConfirmedResult
from npufit.confirmation.running import ToolchainRun, add_faults, confirm_by_run
from npufit.device import exposure
from npufit.device.examination import Examination, KnownPrecision, examine
from npufit.device.fault import Fault
from npufit.device.locate import Locator, run_exposed
from npufit.device.session import Session
from npufit.device.windows import WindowSearch
from npufit.graph import Array, Graph
from npufit.numerics.noise import OutputVerdict
from npufit.numerics.parts import worst_part_error
from npufit.numerics.precision import coarsest, fits_half, is_above
from npufit.numerics.reference import Feeds
from npufit.numerics.tolerances import CLEARLY_MORE, RUINED_ERROR
from npufit.prediction.holders import entries_by_node
from npufit.prediction.result import Finding
from npufit.rules.schema import Precision
from npufit.rules.target import Target
from npufit.search.objective import Score
from npufit.toolchain.interface import Outcome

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
    faults: list[Fault] = field(default_factory=list)
    is_examined: bool = False  # layer by layer, since a fault can drown in the noise of the outputs
    has_untried_fusions: bool = False
    exposed_outputs: Mapping[str, Array] | None = None  # with every tensor exposed, if that build ran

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
    def has_unseen_layers(self) -> bool:
        """Whether the toolchain has run them neither exposed nor all cut out."""
        return self.has_untried_fusions and self.exposed_outputs is None

    @property
    def is_confirmed_right(self) -> bool:
        return self.is_examined and not self.has_unseen_layers and not self.is_wrong and not self.doubtful_outputs

    @property
    def score(self) -> Score:
        """The objective of `fix`, as measured. What rules know from boards counts too: an emulator cannot clear it."""
        if self.has_crashed:  # worse than any wrong result, and a change that leaves it crashing has proved nothing
            return Score(model_faults=2)
        result = self.result
        wrong = [node for node in result.nodes if _is_wrong(node.findings)]
        on_cpu = sum(node.placement == "cpu" and not node.wrapper for node in result.nodes)
        origins = {node.origin for one in wrong if (node := self.graph.node(one.name))}
        return Score(self.is_wrong, faults=len(origins), partitions=max(1, result.partitions), off_npu=on_cpu)

    def is_better_than(self, other: "Measurement") -> bool:
        """Fewer wrong layers are no gain if the outputs end up further from the reference."""
        return self.score < other.score and not (other.is_wrong and self.is_further_off_than(other))

    def is_further_off_than(self, other: "Measurement") -> bool:
        """A right output may be somewhat noisier than it was with a fault that hardly showed in it."""
        return any(
            is_above(new.error, old.error, "float16", CLEARLY_MORE if new.answer == "noise" else 1)
            for new, old in zip(self.verdicts, other.verdicts)
        )

    def note(self, faults: Sequence[Fault]) -> None:
        """Adds them, also as findings on their nodes."""
        self.faults += faults
        add_faults(self.result, self.graph, faults)


def _is_wrong(findings: Iterable[Finding]) -> bool:
    return any(finding.fails and finding.kind != "fallback" for finding in findings)


class ModelTester:
    def __init__(self, session: Session, target: Target, samples: Sequence[Feeds]) -> None:
        self.session, self._target, self._samples = session, target, samples
        self._given = KnownPrecision.of(target, session.toolchain)
        self.precision = self._given  # where none is stated, the first layers that are judged show it
        self._exposing_hangs = False  # then it is not tried again on a model whose outputs are right
        self._right_windows: set[Hashable] = set()  # their kinds, which a precaution need not run again after a cure

    def run(self, graph: Graph, task: str) -> Measurement:
        """One call, which shows a crash, the fallbacks and how far off the outputs are."""
        for _ in self.session.run(graph, self._samples, task, dump_layers=True):
            pass  # the rest read its saved answers
        run = self._confirm(graph)
        feeds = run.feeds
        measured = Measurement(graph, self.session.run_one(graph, feeds, task), run.result, feeds, run.verdicts)
        operators = {op.name for op in graph.ops()}
        for node, one in entries_by_node(graph, measured.result.nodes).items():
            if isinstance(one, ConfirmedNode) and one.confirmed == "cpu" and node.name in operators:
                measured.faults.append(Fault("fallback", (node.name,), one.reason or "It runs on the CPU."))
        return measured

    def examine(self, measured: Measurement) -> Measurement:
        """Looks for wrong layers. That takes one call, or two where exposing the tensors changes the outputs."""
        if measured.is_examined or measured.has_crashed or not measured.verdicts:
            return measured
        shows_layers = bool(measured.outcome.layers) or not exposure.all_layers(measured.graph)
        layers, timeouts = Examination(), self.session.timeouts
        if not shows_layers and not self._exposing_hangs:
            measured.is_examined = self._passes_a_spot_check(measured)
            if measured.is_examined or self.session.left <= 0:
                return measured
            self._exposing_hangs = self.session.timeouts > timeouts
        if shows_layers or not self._exposing_hangs or not all(one.answer == "noise" for one in measured.verdicts):
            locator = Locator(self.session, measured.graph, [measured.feeds], self._given, is_thorough=False)
            locator.take([measured.outcome])
            layers = locator.locate()
            measured.exposed_outputs = locator.exposed_outputs
            self._exposing_hangs = locator.exposed_outputs is None and self.session.timeouts > timeouts
            self._learn_precision(measured, layers)
        is_off = layers.shows_a_fault or any(one.answer in ("fault", "guessed") for one in measured.verdicts)
        found, is_complete = [culprit.fault for culprit in layers.culprits if culprit.located], True
        if not found and not shows_layers and (is_off or self._may_hide_a_fusion(measured)):
            # With right outputs the windows are only a precaution, which need not be complete.
            is_precaution = not is_off and self.session.left > _CALLS_OF_A_PRECAUTION
            search = WindowSearch(self.session, measured.graph, measured.feeds, self.precision)
            wrong = (
                search.wrong_kinds(_CALLS_OF_A_PRECAUTION, self._right_windows)
                if is_precaution
                else search.wrong_kinds()
            )
            found = [one.fault for one in wrong]
            is_complete = search.is_complete or is_precaution
            measured.has_untried_fusions = is_precaution and not found and not search.is_complete
        measured.is_examined = bool(found) or is_complete or is_off
        measured.note(found or _unlocated(measured, layers, is_off=is_off))
        return measured

    def look_closer(self, measured: Measurement) -> bool:
        """Whether a wrong fusion hides behind the wrong layers, which `examine` leaves until they are cured."""
        known = [set(one.site) for one in measured.faults if one.kind == "wrong-result"]
        if measured.outcome.layers or not any(known) or not self._may_hide_a_fusion(measured):
            return False
        found = WindowSearch(self.session, measured.graph, measured.feeds, self.precision).wrong_kinds()
        fresh = [one.fault for one in found if len(one.nodes) > 1 and not any(site <= set(one.nodes) for site in known)]
        measured.note(fresh)
        return bool(fresh)

    def _confirm(self, graph: Graph) -> ToolchainRun:
        shown: Precision | None = "int8" if self.precision.stated == "int8" else None
        return confirm_by_run(graph, self._target, self.session, self._samples, shown)

    def _learn_precision(self, measured: Measurement, layers: Examination) -> None:
        """Takes the precision from the layers, and judges again the outputs that were right only in 8 bits."""
        if self.precision.stated is None and layers.precision:
            # A cure may be computed in float16 where the model was not.
            self.precision = self.precision._replace(stated=coarsest("float16", layers.precision))
        if measured.is_in_doubt and (not layers.shows_a_fault or self.precision.stated == "int8"):
            self.precision = self.precision._replace(stated="int8")
            run = self._confirm(measured.graph)
            measured.result, measured.verdicts = run.result, run.verdicts

    def _passes_a_spot_check(self, measured: Measurement) -> bool:
        """Exposes only the small tensors of a large float model whose outputs are right, and judges the layers between.

        Exposing large tensors can slow a compiler down tenfold.
        """
        graph, feeds, outputs = measured.graph, measured.feeds, measured.outcome.outputs
        precision = self.precision.stated or ("float16" if all(map(fits_half, outputs.values())) else "int8")
        is_quiet = precision.startswith("float") and all(one.is_right for one in measured.verdicts)
        is_cheap = exposure.value_count(graph, exposure.all_layers(graph)) <= _CHEAP_TO_EXPOSE
        names = exposure.smallest_layers(graph, _SPOT_CHECKED)
        if not is_quiet or is_cheap or not names or any(op.is_quantized for op in graph.ops()):
            return False
        task = "with its smaller tensors exposed"
        tensors = next(run_exposed(self.session, graph, names, [feeds], task, is_patient=False), None)
        if tensors is None or is_above(_change(measured, tensors), 0, "float16"):
            return False
        return examine(graph, feeds, tensors, KnownPrecision(precision)).is_clean

    def _may_hide_a_fusion(self, measured: Measurement) -> bool:
        """Whether exposing every tensor fails, or changes the outputs at all."""
        if measured.exposed_outputs is None:
            return True
        change = _change(measured, measured.exposed_outputs)  # integers repeat exactly, unless fused in another way
        return is_above(change, 0, "float16") if self.precision.stated in ("float32", "float16") else change > 0


def _change(measured: Measurement, exposed: Mapping[str, Array]) -> float:
    """How far exposing tensors moves the outputs. One that is all noise, being near zero, says nothing."""
    names = [one.name for one in measured.verdicts if one.error < RUINED_ERROR or one.answer != "noise"]
    plain = measured.outcome.outputs
    return max((worst_part_error(measured.graph, name, exposed[name], plain[name]) for name in names), default=math.inf)


def _unlocated(measured: Measurement, layers: Examination, *, is_off: bool) -> list[Fault]:
    """The fault of a model whose outputs are wrong or ruined, although no layer could be blamed."""
    if is_off:
        causes = [*(one.message for one in layers.mistakes), *(one.diagnosis for one in layers.culprits)]
        return [Fault("wrong-result", (), next(iter(causes), "No layer is wrong, and yet the outputs are."))]
    if ruined := next((one for one in measured.verdicts if one.usability.grade == "ruined"), None):
        return [Fault("wrong-result", (), f"No layer is wrong, but {ruined.name!r} {ruined.usability.remark}.")]
    return []
