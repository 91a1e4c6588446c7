"""The part of `fix --inputs` for a toolchain that quantises the float model itself: balances it, where that gains."""

from collections.abc import Sequence

from npufit.api.fixing import Fixed, FixOptions
from npufit.api.request import listed
from npufit.graph import Graph
from npufit.graph.runtime import RunError
from npufit.graph.work import operations
from npufit.numerics.loss import Loss
from npufit.prediction.check import check
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.balancing import balance
from npufit.quantizer.balancing.trial import can_be_quantized, simulated_vendor_loss
from npufit.quantizer.sampling import split_samples, spread
from npufit.quantizer.threads import one_blas_thread
from npufit.rules.target import Target
from npufit.search.equivalence import EquivalenceCheck
from npufit.search.result import Balancing

_WORTH_A_CHANGE_DB = 2.0
_GOOD_ENOUGH_DB = 40.0
_EXACT_DB = 140.0  # what float32 itself keeps
_MOST_MEASURED = 16


@one_blas_thread()
def balanced_for_vendor(original: Graph, fixed: Graph, result: Fixed, target: Target, options: FixOptions) -> Graph:
    """`fixed` as it is, or balanced. Brings `result` up to date."""
    if not can_be_quantized(fixed):
        return fixed
    split, scheme, kept = split_samples(options.samples), QuantScheme.of(target.scheme), listed(options.keep)
    if not split.held_out:
        result.balancing = Balancing("too-few-samples")
        return fixed
    unseen = [*(() if split.choose is split.fit else split.choose), *spread(split.report, _MOST_MEASURED)]
    try:
        before = after = _worst(simulated_vendor_loss(fixed, scheme, split.fit, unseen))
        if before >= _GOOD_ENOUGH_DB:
            return fixed
        found = balance(fixed, target, scheme, split.fit, kept, for_vendor=True)
        if found.steps:
            after = _worst(simulated_vendor_loss(found.graph, scheme, split.fit, unseen))
    except RunError:  # `result.equivalence` says already that the model does not run on the samples
        return fixed
    result.balancing = summary = Balancing(
        "small-gain", [], found.dropped, before, after, len(unseen), target.scheme.options
    )
    if after < before + _WORTH_A_CHANGE_DB:
        return fixed
    work, limit = sum(map(operations, found.graph.ops())), options.max_added_compute
    if limit is not None and work > max(result.operations_after, result.operations_before * (1 + limit / 100)):
        summary.outcome = "too-much-compute"
        return fixed
    equivalence = EquivalenceCheck(original, options.samples)(found.graph)
    if equivalence.status == "differs":
        summary.outcome = "not-equivalent"
        return fixed
    summary.outcome, summary.steps = "applied", found.steps
    result.after, result.equivalence, result.operations_after = check(found.graph, target), equivalence, work
    return found.graph


def _worst(losses: Sequence[Loss]) -> float:
    return min((loss.snr_db for loss in losses if loss.snr_db is not None), default=_EXACT_DB)
