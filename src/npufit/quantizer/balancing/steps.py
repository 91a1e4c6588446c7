"""Takes the rewrites in turn, and keeps each one that pays, that the target runs and that computes the same."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from npufit.device.examination import silent
from npufit.device.session import Progress
from npufit.graph import Graph
from npufit.numerics.reference import Feeds, is_random
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.balancing.acceptance import FloatCheck, TargetCheck, after_selections
from npufit.quantizer.balancing.centring import centre_channels
from npufit.quantizer.balancing.factors import ChannelFactors
from npufit.quantizer.balancing.folding import FUSED, fold_biases, fold_factors, fuse
from npufit.quantizer.balancing.layers import shares_weights
from npufit.quantizer.balancing.masks import bound_masks
from npufit.quantizer.balancing.rotation import paying_chains, rotated
from npufit.quantizer.balancing.streams import residual_streams
from npufit.quantizer.balancing.trial import predicted_activation_noise, trial_loss
from npufit.quantizer.coverage import left_in_float
from npufit.quantizer.methods import badness
from npufit.quantizer.preparation import fold_into_weights
from npufit.quantizer.sampling import SampleSplit, spread
from npufit.rules.target import Target

LOSES_MORE = "Balancing the channels was left out: on the samples it loses more."

_MOST_WEIGHED = 16  # samples that get a backward pass
_MOST_AVERAGED = 8
_MOST_PREDICTING = 3
_CLEARLY_WORSE = 1.25  # of the noise in a trial, which has few samples and no fitted weights


@dataclass
class Balanced:
    graph: Graph
    steps: list[str] = field(default_factory=list)  # what was done, in words
    dropped: list[str] = field(default_factory=list)  # what was not, and why


@dataclass(frozen=True)
class _Offer:
    graph: Graph
    done: str
    exact: Graph | None = None  # where `graph` leaves a Clip's bounds to the quantiser: the form that spells them out
    has_new_operators: bool = True


def balance(
    graph: Graph,
    target: Target,
    scheme: QuantScheme,
    samples: Sequence[Feeds],
    kept: Collection[str] = (),
    *,
    for_vendor: bool = False,
    progress: Progress = silent,
) -> Balanced:
    """A float graph that computes the same and quantises better. Raises RunError when `graph` does not run.

    With `for_vendor` the result is handed on in float, to a toolchain that fuses operators and chooses ranges itself.
    """
    if is_random(graph):
        return Balanced(graph)
    steps = _Steps(graph, target, scheme, samples, kept, for_vendor)
    same = FloatCheck(graph, samples)
    runs = TargetCheck(graph, target, None if for_vendor else scheme, samples[0], kept)
    result, exact = _taken(graph, steps, runs, None, progress)
    if result.steps and same.objection(exact):  # rare, so only then is each step compared by itself
        steps.rounds_nothing = True  # for a model that magnifies float32's own rounding
        result, _ = _taken(graph, steps, runs, same, progress)
    return result


def balance_if_better(
    graph: Graph, target: Target, scheme: QuantScheme, samples: SampleSplit, kept: Collection[str], progress: Progress
) -> Balanced:
    """The choosing samples have the last word."""
    result = balance(graph, target, scheme, samples.fit, kept, progress=progress)
    if result.steps:
        before, after = (badness(trial_loss(graph, one, scheme, samples, kept)) for one in (graph, result.graph))
        if after > (before[0], _CLEARLY_WORSE * before[1]):
            return Balanced(graph, dropped=[LOSES_MORE])
    return result


def _taken(
    graph: Graph, steps: "_Steps", runs: TargetCheck, same: FloatCheck | None, progress: Progress
) -> tuple[Balanced, Graph]:
    result, exact = Balanced(graph), graph
    for index, (title, offers) in enumerate(steps.in_order):
        progress("Balancing the channels", index, len(steps.in_order))
        objection = None
        for offer in offers(result.graph):
            objection = runs.objection(offer.graph) if offer.has_new_operators else None
            objection = objection or (same.objection(offer.exact or offer.graph) if same else None)
            if not objection:
                result.graph, exact = offer.graph, offer.exact or offer.graph
                result.steps.append(offer.done)
                break
        if objection:
            result.dropped.append(f"{title} was left out: {objection}.")
    return result, exact


class _Steps:
    """Each step offers forms of a graph, the best first."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        scheme: QuantScheme,
        samples: Sequence[Feeds],
        kept: Collection[str],
        for_vendor: bool,
    ) -> None:
        self._target, self._scheme, self._samples, self._for_vendor = target, scheme, samples, for_vendor
        self._held = {*kept, *(node.name for node in (*left_in_float(graph, ()), *after_selections(graph)))}
        self._held |= {op.name for op in graph.ops() if shares_weights(op)}
        self._kept = kept
        self.rounds_nothing = False  # the factors are to be powers of two
        own = [] if for_vendor else FUSED
        self.in_order: list[tuple[str, Callable[[Graph], Iterator[_Offer]]]] = [
            *([("Folding BatchNormalization", self._batch_norms)] if for_vendor else []),
            ("Bounding the attention masks", self._masks),
            *((f"Making one {op_type} of its steps", partial(self._fused, op_type)) for op_type in own),
            ("Folding constant factors into weights", self._factors),
            ("Rotating the residual stream", self._rotation),
            ("Centring the channels", self._centring),
            *([] if for_vendor else [("Folding constant offsets into biases", self._biases)]),
            ("Scaling the channels", self._scales),
        ]

    def _batch_norms(self, graph: Graph) -> Iterator[_Offer]:
        if count := fold_into_weights(folded := graph.copy(), self._held):
            yield _Offer(folded, f"folded {count:,} BatchNormalization, Mul and Add nodes into the weights before them")

    def _masks(self, graph: Graph) -> Iterator[_Offer]:
        bounded, count, limit = bound_masks(graph, self._held, self._samples)
        if count:
            yield _Offer(bounded, f"bounded {count:,} attention masks, which is exact for scores within ±{limit:.0f}")

    def _fused(self, op_type: str, graph: Graph) -> Iterator[_Offer]:
        fused, count = fuse(graph, self._held, op_type, self._target.release)
        if count:
            moved = f", at opset {fused.opset}" if fused.opset != graph.opset else ""
            yield _Offer(fused, f"made {count:,} {op_type} nodes of the steps that spelt them out{moved}")

    def _factors(self, graph: Graph) -> Iterator[_Offer]:
        folded, count = fold_factors(graph, self._held)
        if count:
            yield _Offer(folded, f"folded {count:,} constant Muls and Divs into weights")

    def _biases(self, graph: Graph) -> Iterator[_Offer]:
        folded, count = fold_biases(graph, self._held)
        if count:
            yield _Offer(folded, f"made {count:,} constant Adds the bias of a Gemm or Conv")

    def _rotation(self, graph: Graph) -> Iterator[_Offer]:
        streams = residual_streams(graph, {node for node in graph.nodes if node.name in self._held})
        chains = paying_chains(graph, streams, self._noise_once_centred)
        while streams := [stream for chain in chains for stream in chain]:
            done = f"rotated {len(streams):,} residual stream" + "s" * (len(streams) > 1)
            yield _Offer(rotated(graph, streams), done)
            chains = chains[: len(chains) * 2 // 3]

    def _noise_once_centred(self, graph: Graph) -> dict[str, float]:
        """A norm's gain often hides the mean of a large channel. Without the gain, centring does that."""
        some = spread(self._samples, _MOST_PREDICTING)
        return predicted_activation_noise(centre_channels(graph, self._held, some)[0], self._scheme, some, self._kept)

    def _centring(self, graph: Graph) -> Iterator[_Offer]:
        centred, count = centre_channels(graph, self._held, spread(self._samples, _MOST_AVERAGED))
        if count:
            done = f"moved the channels' means of {count:,} tensors into biases"
            yield _Offer(centred, done, has_new_operators=False)

    def _scales(self, graph: Graph) -> Iterator[_Offer]:
        weighed, keeps_clips = spread(self._samples, _MOST_WEIGHED), not self._for_vendor
        fitted = ChannelFactors(graph, self._held, self._scheme, weighed, clips_are_ranges=keeps_clips)
        labels = fitted.labels
        for factors, clips in fitted.choices(powers_of_two=self.rounds_nothing):
            scaled = labels.scaled(factors, clips).done()
            added = len(scaled.nodes) - len(graph.nodes)
            done = f"scaled the channels of {len(labels.changed(factors != 1)):,} tensors"
            done += f", with {added:,} more operators" if added > 0 else ""
            yield _Offer(scaled, done, labels.scaled(factors).done() if clips else None, added > 0)
