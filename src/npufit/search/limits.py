"""The limits on what a cure may cost. A chain beyond one is not offered for selection, however much it helps."""

from functools import partial

from npufit.graph import Op
from npufit.graph.work import operations
from npufit.prediction.verdict import Verdict
from npufit.rewrites.reasons import Declined, Reason
from npufit.search.chains import Chain
from npufit.search.options import SearchOptions

MOST_NODES_FOR_A_CHEAP_TAIL = 48
_MOST_NODES_TO_REACH_THE_CPU = 3
_MOST_STACKED_REWRITES = 4
_CHEAP_SHARE = 0.05
# Unless the user sets a cap, curing fallbacks may add this many times the model's compute, or this much.
_DEFAULT_GROWTH, _DEFAULT_ADDED_WORK = 4, 10**9

_needs_option = partial(Declined, reason=Reason.NEEDS_OPTION)
_not_worth_it = partial(Declined, reason=Reason.NOT_WORTH_IT)


def default_compute_cap(work: int) -> int:
    return max(_DEFAULT_GROWTH * work, _DEFAULT_ADDED_WORK)


def exceeded_limit(
    op: Op, verdict: Verdict, chain: Chain, options: SearchOptions, work: int, added_work: int
) -> Declined | None:
    """The limit that a chain exceeds. `work` is the model's compute, to which earlier cures added `added_work`."""
    change, cap = chain.change, options.max_added_compute
    is_forced = op.name in options.forced
    is_optional = not chain.cures_a_fault and not is_forced
    most = default_compute_cap(work) if cap is None else work * cap / 100
    if (is_optional or cap is not None) and change.work > 0 and added_work + change.work > most:
        return _needs_option(
            f"it adds {change.work / max(work, 1):.0%} to the compute; --max-added-compute sets the cap"
        )
    if is_forced:
        return None
    return _of_a_placement_cure(op, chain, work) if is_optional else _of_a_fault_cure(verdict, chain, options)


def _of_a_fault_cure(verdict: Verdict, chain: Chain, options: SearchOptions) -> Declined | None:
    """A silent fault is worth almost anything. A crash announces itself, and may have a better way out."""
    is_silent = any(rule.kind == "wrong-result" and rule.fails for rule in verdict.rules)
    if chain.change.off_npu > 0 and (not is_silent or chain.change.operators > _MOST_NODES_TO_REACH_THE_CPU):
        return _not_worth_it("it only moves the work to the CPU, as a deny list does for nothing")
    named = {*options.named, *(name for rule in verdict.findings for name in rule.rewrites)}
    has_way_out = not is_silent and any(rule.fails and rule.advice for rule in verdict.rules)
    stacked = len(chain.rewrite_ids)
    if has_way_out and stacked > _MOST_STACKED_REWRITES and chain.first.rewrite.id not in named:
        return _needs_option(f"it stacks {stacked} rewrites that no board has run; --use tries it all the same")
    return None


def _of_a_placement_cure(op: Op, chain: Chain, work: int) -> Declined | None:
    change = chain.change
    if change.losses > 0:
        return _not_worth_it(f"it would lose accuracy, in {', '.join(chain.obstacles[:1]) or 'a neighbour'}")
    is_cheap_tail = not op.consumers and operations(op) < _CHEAP_SHARE * work
    if is_cheap_tail and change.operators > MOST_NODES_FOR_A_CHEAP_TAIL:
        return _not_worth_it(f"it takes {change.operators:,} more nodes to spare the CPU one cheap last step")
    return None
