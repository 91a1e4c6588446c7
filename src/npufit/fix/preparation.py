"""The clean-ups that come before the search, chosen for the target."""

from npufit.check.judge import Judge
from npufit.check.prediction import own_verdicts
from npufit.fix.moves import past_opset_faults, to_native_codes
from npufit.fix.options import FixOptions
from npufit.graph import Graph, Op
from npufit.rewrites.cleanup import convert_opset, drop_no_ops, make_static, toward_opset, with_ir_version
from npufit.rewrites.registry import Declined

OLDEST_USEFUL_OPSET = 11  # the first whose Resize, Pad and Slice can say what the rewrites need
_LAST_WITH_AXES_ATTRIBUTE = 17
_NORM_PARTS = {
    "LayerNormalization",
    "InstanceNormalization",
    "LpNormalization",
    "ReduceMean",
    "ReduceL2",
    "Sqrt",
    "Pow",
}


def prepare(graph: Graph, judge: Judge, options: FixOptions) -> tuple[Graph, list[str]]:
    """The cleaned graph, and what was done in words."""
    graph, done = make_static(graph)
    release, opset = judge.target.release, graph.opset
    verdicts = (verdict for _, verdict in own_verdicts(graph, judge))
    if options.use or any(verdict.findings or verdict.placement == "unknown" for verdict in verdicts):
        graph, dropped = drop_no_ops(graph, options.keep)
        done += dropped
        opset = max(opset, OLDEST_USEFUL_OPSET)
    opset = min(opset, release.newest_opset or opset) if release else opset
    graph, moved = toward_opset(graph, opset)
    done += moved
    if release and release.newest_ir and (older := with_ir_version(graph, release.newest_ir)) is not graph:
        done.append(f"moved from IR version {graph.source.header.ir_version} to {older.source.header.ir_version}")
        graph = older
    for move in (past_opset_faults, to_native_codes):
        if made := move(graph, judge, options):
            graph, words = made
            done.append(words)
    return graph, done


def at_opset_of_norm_patterns(graph: Graph, on_cpu: list[Op]) -> Graph | None:
    """A second start to try, since an importer may know a spelt-out norm only while its axes are attributes."""
    if graph.opset <= _LAST_WITH_AXES_ATTRIBUTE or not any(op.type in _NORM_PARTS for op in on_cpu):
        return None
    try:
        return convert_opset(graph, _LAST_WITH_AXES_ATTRIBUTE)
    except Declined:
        return None
