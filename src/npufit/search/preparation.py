"""The clean-ups that come before the search, chosen for the target. Each way to clean up is a start for a search."""

from dataclasses import dataclass, replace

from npufit.graph import Graph, Op
from npufit.graph.checker import settle_shapes
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import own_verdicts
from npufit.rewrites.cleanup import convert_opset, drop_no_ops, make_static, toward_opset
from npufit.rewrites.cleanup.folding import with_pinned_inputs
from npufit.rewrites.cleanup.opsets import OLDEST_USEFUL_OPSET, within_ir_version
from npufit.rewrites.reasons import Declined
from npufit.search.moves import past_opset_faults, to_native_codes
from npufit.search.options import SearchOptions

_LAST_WITH_AXES_ATTRIBUTE = 17
_NORMS = ("LayerNormalization", "InstanceNormalization", "LpNormalization")
_NORM_PARTS = frozenset({*_NORMS, "ReduceMean", "ReduceL2", "Sqrt", "Pow"})


@dataclass(frozen=True)
class Start:
    graph: Graph
    cleanups: tuple[str, ...] = ()  # what was done, in words

    def then(self, graph: Graph, cleanups: list[str]) -> "Start":
        return Start(graph, (*self.cleanups, *cleanups))


def prepare(graph: Graph, judge: Judge, options: SearchOptions) -> tuple[Start, Start]:
    """A modest start that keeps the opset and the code types, and one that suits them to the target."""
    modest = Start(graph).then(*make_static(graph))
    modest = modest.then(*settle_shapes(modest.graph, options.keep))
    release, opset = judge.target.release, graph.opset
    verdicts = (verdict for _, verdict in own_verdicts(modest.graph, judge))
    if options.use or any(verdict.findings or verdict.placement == "unknown" for verdict in verdicts):
        modest = modest.then(*drop_no_ops(modest.graph, options.keep))
        opset = max(opset, OLDEST_USEFUL_OPSET)
    suited = modest.then(*toward_opset(modest.graph, opset, release))
    is_same_opset = suited.graph.opset == modest.graph.opset
    modest = suited if is_same_opset else modest.then(*within_ir_version(modest.graph, release))
    for move in (past_opset_faults, to_native_codes):
        if moved := move(suited.graph, judge, options):
            suited = suited.then(*moved)
    return modest, suited


def at_opset_of_norm_patterns(start: Start, on_cpu: list[Op]) -> Start | None:
    """Another start to try, since an importer may know a spelt-out norm only while its axes are attributes."""
    opset = _LAST_WITH_AXES_ATTRIBUTE
    if start.graph.opset <= opset or not any(op.type in _NORM_PARTS for op in on_cpu):
        return None
    try:
        older = convert_opset(start.graph, opset)
    except Declined:
        return None
    return start.then(older, [f"moved on to opset {opset}, at which the importer recognises a layer norm"])


def untouched(graph: Graph) -> Start:
    """The last resort. Stored shapes alone can add partitions, by letting the NPU take lone operators."""
    source, pinned = with_pinned_inputs(graph)
    why = "left the constants and the stored shapes alone, since tidying them does harm"
    return Start(graph.copy(source=replace(source, is_verbatim=True)), (*pinned, why))
