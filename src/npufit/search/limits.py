"""What rules a chain out however much it helps, and the reasons for cures that the selection drops."""

from functools import partial

from npufit.graph import Op
from npufit.prediction.verdict import Verdict
from npufit.rewrites.reasons import Declined, Reason
from npufit.search.chains import Chain
from npufit.search.options import SearchOptions

_MOST_NODES_TO_REACH_THE_CPU = 3
_MOST_STACKED_REWRITES = 4

_needs_option = partial(Declined, reason=Reason.NEEDS_OPTION)
_not_worth_it = partial(Declined, reason=Reason.NOT_WORTH_IT)
ADDS_A_PARTITION = _not_worth_it("curing it would add a partition, since the operators around it stay on the CPU")
BEYOND_THE_LAST_PARTITION = _not_worth_it("it would stay on the CPU, since the toolchain's partitions are used up")
MAKES_IT_WORSE = _not_worth_it("the model as a whole would get worse")
NEEDS_MORE_MEMORY = _not_worth_it("its cure needs more memory than the chip has at hand")
GAINS_TOO_LITTLE = _not_worth_it("the model as a whole would hardly get faster")


def exceeded_limit(
    op: Op, verdict: Verdict, chain: Chain, options: SearchOptions, work: int, added_work: int
) -> Declined | None:
    """The limit that a chain exceeds. `work` is the model's compute, to which earlier cures added `added_work`."""
    change, cap = chain.change, options.max_added_compute
    if cap is not None and change.work > 0 and added_work + change.work > work * cap / 100:
        return _needs_option(
            f"it adds {change.work / max(work, 1):.0%} to the compute; --max-added-compute sets the cap"
        )
    if op.name in options.forced:
        return None
    if chain.cures_a_fault:
        return _of_a_fault_cure(verdict, chain, options)
    if change.losses > 0:
        return _not_worth_it(f"it would lose accuracy, in {', '.join(chain.obstacles[:1]) or 'a neighbour'}")
    return None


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
