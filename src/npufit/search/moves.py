"""Changes to the whole model that keep every value, and are made only where they leave fewer operators failing."""

import numpy as np

from npufit.graph import Graph
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import own_verdicts
from npufit.rewrites.cleanup import convert_opset, with_integer_types
from npufit.rewrites.reasons import Declined
from npufit.rules.schema import Limit, Rule
from npufit.search.options import SearchOptions


def past_opset_faults(graph: Graph, judge: Judge, options: SearchOptions) -> tuple[Graph, list[str]] | None:
    """Some faults strike only up to an opset."""
    tests = (rule.when.get("model.opset") for rule in _failing_rules(graph, judge))
    opset = max((int(test.max) + 1 for test in tests if isinstance(test, Limit) and test.max), default=0)
    release = judge.target.release
    if opset <= graph.opset or (release and opset > (release.newest_opset or opset)):
        return None
    try:
        moved = convert_opset(graph, opset)
    except Declined:
        return None
    return (moved, [f"moved on to opset {opset}, past a fault of older ones"]) if _helps(graph, moved, judge) else None


def to_native_codes(graph: Graph, judge: Judge, options: SearchOptions) -> tuple[Graph, list[str]] | None:
    """A chip may take more operators on uint8 codes than on int8 ones, or the other way round."""
    is_about_codes = any(key.endswith(".code_type") for rule in _failing_rules(graph, judge) for key in rule.when)
    kept = (graph.op(node) for node in map(graph.node, options.keep) if node)
    if not is_about_codes or any(op.is_quantized for op in kept):
        return None
    scheme = judge.target.scheme
    try:
        moved = with_integer_types(graph, np.dtype(scheme.activations), np.dtype(scheme.weights))
    except Declined:
        return None
    words = f"moved the activations to {scheme.activations} codes, which changes no value"
    return (moved, [words]) if _helps(graph, moved, judge) else None


def _failing_rules(graph: Graph, judge: Judge) -> list[Rule]:
    return [rule for _, verdict in own_verdicts(graph, judge) for rule in verdict.rules if rule.fails]


def _helps(before: Graph, after: Graph, judge: Judge) -> bool:
    return _harm(after, judge) < _harm(before, judge)


def _harm(graph: Graph, judge: Judge) -> tuple[int, int]:
    kinds = [rule.kind for rule in _failing_rules(graph, judge)]
    return len(kinds) - kinds.count("fallback"), kinds.count("fallback")
