"""One model through the search, the quantiser and the search again, with fewer rewrites if those make it noisy."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from npufit.api.fixing import search_graph
from npufit.device.session import Progress
from npufit.errors import InputError
from npufit.graph import Graph, Node, Op, QuantParams
from npufit.numerics.loss import Loss, kept_db, measure_loss
from npufit.quantization.parameters import real_tensors
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.methods import Calibration, MeasuredPlan, Method, best_outcome
from npufit.quantizer.noise import activation_noise, noise_by_origin
from npufit.quantizer.sampling import SampleSplit
from npufit.quantizer.widening import Widened, narrow_where_needed, widen
from npufit.rules.target import Target
from npufit.search.advice import left_over
from npufit.search.options import SearchOptions
from npufit.search.result import LeftOver

USUAL_AIM_DB = 20.0
_WORTH_A_FALLBACK_DB = 6.0
SOURCES_SHOWN = 5
_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")


@dataclass(frozen=True)
class QuantizedForm:
    graph: Graph  # to be written
    quantized: Graph  # the same, or a simulation of what the toolchain makes of a float model
    real: Graph  # the float graph that was quantised
    method: Method
    widened: Widened | None
    noise: dict[str, float]  # predicted, by tensor
    in_float: dict[Node, str]
    rewrites: list[str]
    loss: list[Loss]  # on the choosing samples, until the best attempt is known
    has_late_rewrites: bool  # some came after quantising, and so chose ranges of their own
    harmful: list[str]  # nodes whose rewrites may be what makes it noisy
    left: list[LeftOver] = field(default_factory=list)

    @property
    def snr_db(self) -> float:
        return kept_db(self.loss)

    @property
    def ruined(self) -> int:
        return sum(loss.usability.grade == "ruined" for loss in self.loss)

    def reaches(self, min_snr: float) -> bool:
        """The ratio says nothing of indices, or of values that are not finite."""
        return self.snr_db >= min_snr and not self.ruined

    def is_much_better_than(self, other: "QuantizedForm") -> bool:
        if self.ruined != other.ruined:
            return self.ruined < other.ruined
        return self.snr_db > other.snr_db + _WORTH_A_FALLBACK_DB


@dataclass(frozen=True)
class Quantizer:
    """Quantises one model, with all the rewrites for its target or with fewer."""

    original: Graph
    prepared: Graph
    target: Target
    scheme: QuantScheme
    samples: SampleSplit
    keep_float: Collection[str]
    wiping: Collection[str]
    may_rewrite: bool
    tunes: bool
    progress: Progress
    whole: bool
    min_snr: float = USUAL_AIM_DB
    may_widen: bool = False
    pinned: Mapping[str, QuantParams] = field(default_factory=dict)

    def best(self) -> tuple[QuantizedForm, list[str]]:
        """The fully rewritten model, unless the rewrites are what makes it noisy. With a note in that case."""
        best = self._attempt(())
        if best.reaches(self.min_snr) or not best.rewrites:
            return best, []
        with suppress(InputError):  # without the rewrites, nothing may be left to quantise
            if best.harmful and (careful := self._attempt(best.harmful)).is_much_better_than(best):
                names = ", ".join(best.harmful[:SOURCES_SHOWN])
                harm = "lose an output" if best.ruined else f"leave {best.snr_db:.0f} dB of signal"
                return careful, [f"Rewriting {names} would {harm}, so that was not done."]
            if best.ruined:
                plain = replace(self, may_rewrite=False)._attempt(())
                if plain.is_much_better_than(best):
                    return plain, ["The rewrites for this target would lose an output, so none was applied."]
        return best, []

    def _attempt(self, held: Collection[str]) -> QuantizedForm:
        """Rewrites while the weights are exact, quantises, and rewrites for the rules about quantised models."""
        # These have an exact cure once their operand is quantised, which one in float would forestall.
        thresholds = [op.name for op in self.prepared.ops() if _is_threshold(op)]
        real, earlier, _ = self._fitted(self.prepared, [*held, *self.keep_float, *self.wiping, *thresholds])
        calibration = Calibration(real, self.scheme, self.samples, self.keep_float, self.progress)
        calibration.pinned = self.pinned
        outcome, widened = self._quantized(calibration)
        noise = activation_noise(real, outcome.plan, calibration.statistics) if self.tunes else {}
        in_float = {node: reason for node, reason in calibration.in_float.items() if real_tensors(real.op(node))}
        harmful = self._noisy_rewrites(real, noise)
        if widened and widened.form == "list":
            return QuantizedForm(
                real, outcome.graph, real, "min-max", widened, noise, {}, earlier, outcome.loss, False, harmful
            )
        graph, later, left = self._fitted(outcome.graph, [*held, *(node.name for node in in_float)])
        loss = measure_loss(self.original, graph, self.samples.choose) if later else outcome.loss
        if kept_db(loss) < kept_db(outcome.loss) - _WORTH_A_FALLBACK_DB:
            harmful += [op.name for op in outcome.graph.ops() if graph.node(op.name) is None]
        rewrites = earlier + later
        return QuantizedForm(
            graph, graph, real, outcome.method, widened, noise, in_float, rewrites, loss, bool(later), harmful, left
        )

    def _quantized(self, calibration: Calibration) -> tuple[MeasuredPlan, Widened | None]:
        if not self.tunes:
            graph = calibration.write(plan := calibration.plain_plan())
            return MeasuredPlan("min-max", plan, graph, measure_loss(self.original, graph, self.samples.choose)), None
        best = best_outcome(self.original, calibration)
        if self.scheme.bits == 16:
            return narrow_where_needed(self.original, calibration, best, self.target), None
        wider = widen(self.original, calibration, best, self.target, self.min_snr) if self.may_widen else None
        return wider or (best, None)

    def _noisy_rewrites(self, real: Graph, noise: Mapping[str, float]) -> list[str]:
        """The nodes whose replacements add so much noise that leaving them as they are may be worth a fallback."""
        shares = noise_by_origin(real, noise)
        rewritten = [op for op in self.prepared.ops() if real.node(op.name) is None]
        noisy = [op for op in rewritten if shares.get(op.node.origin, 0) > 1 / (4 * len(rewritten))]
        left = 1 - sum(shares[origin] for origin in {op.node.origin for op in noisy})
        return [op.name for op in noisy] if left < 10 ** (-_WORTH_A_FALLBACK_DB / 10) else []

    def _fitted(self, graph: Graph, held: Collection[str]) -> tuple[Graph, list[str], list[LeftOver]]:
        """What `fix` makes of the graph without touching the nodes that are `held`, what it took and what is slower."""
        if not self.may_rewrite:
            return graph, [], []
        options = SearchOptions(
            keep=[name for name in held if graph.node(name)], whole=self.whole, is_measured_later=True
        )
        self.progress("Rewriting for the target", 0, 1)
        found = search_graph(graph, self.target, options, self.samples.fit)
        slower = [one for one in left_over(found.selection) if one.cure_ms is not None]
        return found.graph, [cure.chain.first.rewrite.id for cure in found.selection.cures], slower


def _is_threshold(op: Op) -> bool:
    return op.type in _ORDERINGS and [tensor.type.dtype for tensor in op.variables] == ["float32"]
