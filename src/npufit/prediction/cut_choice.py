"""Whether a cut pays, and which: it must avoid a fault, save an output's accuracy, or save time."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain

from npufit.estimation import Costs
from npufit.estimation.result import too_close_ms
from npufit.graph import Graph, Node, Op, cut
from npufit.prediction.boundary import Boundary, best_boundary
from npufit.prediction.cut_time import CutTimes, GrowingTail, cut_times
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import Prediction
from npufit.prediction.verdict import Verdict
from npufit.quantization.calibration import moves_to_outputs


@dataclass(frozen=True)
class PayingCut:
    boundary: Boundary | None  # None when what must be avoided comes too early for any head
    times: CutTimes | None
    faults: list[str]  # the rules of those that it avoids
    losses: list[str]  # of accuracy, likewise
    is_default: bool  # `split` makes it unasked


def paying_cut(graph: Graph, judge: Judge, prediction: Prediction) -> PayingCut | None:
    """The fastest of the cuts that leave every fault and lost output to the CPU. None if the model is best uncut."""
    verdicts = prediction.verdicts
    faults = {node: _faults(verdict) for node, verdict in verdicts.items() if verdict.is_faulty}
    losses = {node: found for node, verdict in verdicts.items() if (found := _losses(graph.op(node), verdict))}
    fallbacks = [op for op in graph.ops() if verdicts[op.node].placement == "cpu"]
    harmful = [graph.op(node) for node in faults | losses]
    if not (harmful or fallbacks) or any(rule.fails and rule.placement == "cpu" for rule in prediction.model_rules):
        return None
    tolerated = _fallbacks_in_head(graph, GrowingTail(prediction, Costs(judge.target)), harmful, fallbacks)
    if tolerated is None:
        return None
    boundary = best_boundary(graph, judge, tolerated, losses)
    avoided, saved = (list(dict.fromkeys(chain(*one.values()))) for one in (faults, losses))
    if boundary is None or not boundary.tail:
        return PayingCut(None, None, avoided, saved, is_default=False) if faults else None
    times = cut_times(graph, cut(graph, boundary.head, boundary.tensors), cut(graph, boundary.tail), judge.target)
    added = times.added_ms
    if not harmful and added is not None and (added > 0 or (added == 0 and not _has_dynamic_result(fallbacks))):
        return None  # the head had to give up more than was priced
    return PayingCut(boundary, times, avoided, saved, is_default=not tolerated and not losses)


def _faults(verdict: Verdict) -> list[str]:
    return [rule.id for rule in verdict.rules if rule.fails and rule.kind != "fallback"]


def _losses(op: Op, verdict: Verdict) -> list[str]:
    """Of an operator that gives an output. The CPU mends only a float one, since Q and DQ nodes go with the tail."""
    rules = [rule.id for rule in verdict.rules if rule.kind == "accuracy" and rule.evidence != "inferred"]
    return rules if rules and verdict.placement != "cpu" and not op.is_quantized and moves_to_outputs(op) else []


def _fallbacks_in_head(graph: Graph, tail: GrowingTail, harmful: list[Op], fallbacks: list[Op]) -> list[Node] | None:
    """Starts the tail at each fallback in turn, from the last. Gives those that the best cut leaves in the head."""
    margin = too_close_ms(sum(map(tail.operator_ms, graph.ops())))
    tail.move(_downstream(harmful, ()))
    fallbacks = [op for op in fallbacks if op.node not in tail.nodes]
    added = {len(fallbacks): 0.0}  # by the number of fallbacks in the head
    for index, op in reversed(list(enumerate(fallbacks))):
        moved = _downstream([op], tail.nodes)
        added[index] = added[index + 1] + tail.added_ms(moved)
        tail.move(moved)
    best = min(added, key=lambda count: (added[count], count))
    pays = bool(harmful) or added[best] < -margin
    if added[0] <= added[best] + margin and (pays or _has_dynamic_result(fallbacks)):
        return []
    return [op.node for op in fallbacks[:best]] if pays else None


def _has_dynamic_result(ops: Iterable[Op]) -> bool:
    """A whole head with static shapes is then worth having, even where it saves no time."""
    return any(tensor.type.shape is None for op in ops for tensor in op.outputs)


def _downstream(ops: Iterable[Op], known: Collection[Node]) -> list[Op]:
    found = [op for op in ops if op.node not in known]
    seen = {op.node for op in found}
    for op in found:
        fresh = [reader for reader in op.consumers if reader.node not in known and reader.node not in seen]
        seen.update(reader.node for reader in fresh)
        found += fresh
    return found
