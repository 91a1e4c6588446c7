"""The clean-ups that come before the search, chosen for the target. None changes a value beyond rounding."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx

from npufit.estimation import Costs
from npufit.graph import Graph, Op
from npufit.graph.fingerprint import operator_key
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import own_verdicts
from npufit.rewrites.candidate import propose
from npufit.rewrites.cleanup import convert_opset, drop_no_ops, make_static, toward_opset, with_integer_types
from npufit.rewrites.cleanup.float_types import in_float32
from npufit.rewrites.cleanup.folding import with_pinned_inputs
from npufit.rewrites.cleanup.opsets import OLDEST_USEFUL_OPSET, within_ir_version
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import require, rewrites_for
from npufit.rules.schema import Limit, Rule
from npufit.search.objective import Score, operator_score
from npufit.search.options import SearchOptions


@dataclass(frozen=True)
class NormalForm:
    graph: Graph
    cleanups: tuple[str, ...] = ()  # what was done, in words

    def then(self, graph: Graph, cleanups: list[str]) -> "NormalForm":
        return NormalForm(graph, (*self.cleanups, *cleanups))


def normal_forms(graph: Graph, judge: Judge, options: SearchOptions) -> Iterator[NormalForm]:
    """The graph with the opset and the integer types that suit the target. Then, should that do harm, with its own."""
    tidied = NormalForm(graph).then(*make_static(graph, options.keep))
    release, opset = judge.target.release, graph.opset
    verdicts = (verdict for _, verdict in own_verdicts(tidied.graph, judge))
    if options.use or any(verdict.findings or verdict.placement == "unknown" for verdict in verdicts):
        tidied = tidied.then(*drop_no_ops(tidied.graph, options.keep))
        opset = max(opset, OLDEST_USEFUL_OPSET)
    suited = tidied.then(*toward_opset(tidied.graph, opset, release))
    for step in (_out_of_float16, _past_opset_faults, _to_opset_of_fusions, _to_native_integers):
        with suppress(Declined):
            suited = suited.then(*step(suited.graph, judge, options))
    yield suited
    if suited.graph.nodes != tidied.graph.nodes or suited.graph.opset != tidied.graph.opset:
        own, done = within_ir_version(tidied.graph, release)
        yield tidied.then(own, [*done, "kept the opset and the integer types, since moving them does harm"])


def untouched(graph: Graph) -> NormalForm:
    """The last resort. Stored shapes alone can add partitions, by letting the NPU take lone operators."""
    source, pinned = with_pinned_inputs(graph)
    why = "left the constants and the stored shapes alone, since tidying them does harm"
    return NormalForm(graph.copy(source=replace(source, is_verbatim=True)), (*pinned, why))


def _out_of_float16(graph: Graph, judge: Judge, options: SearchOptions) -> tuple[Graph, list[str]]:
    """Widens the model to float32, since an importer may read no float16 weights."""
    rules = (rule for _, verdict in own_verdicts(graph, judge) for rule in verdict.findings)
    require(any(rule.when.get("any_const.dtype") == "float16" for rule in rules), "float16 does no harm")
    moved, done = drop_no_ops(in_float32(graph), options.keep)
    return moved, ["moved from float16 to float32", *done]


def _past_opset_faults(graph: Graph, judge: Judge, _: SearchOptions) -> tuple[Graph, list[str]]:
    """Raises the opset, since some faults strike only up to one."""
    tests = (rule.when.get("model.opset") for rule in _failing_rules(graph, judge))
    opset = max((int(test.max) + 1 for test in tests if isinstance(test, Limit) and test.max), default=0)
    newest = judge.target.release and judge.target.release.newest_opset
    require(graph.opset < opset <= (newest or opset), "no later opset is known to help")
    moved = convert_opset(graph, opset)
    require(_predicted(moved, judge) < _predicted(graph, judge), "it does no good")
    return moved, [f"moved on to opset {opset}, past a fault of older ones"]


def _to_opset_of_fusions(graph: Graph, judge: Judge, _: SearchOptions) -> tuple[Graph, list[str]]:
    """Lowers the opset, since an importer may know a pattern only while its settings are attributes."""
    for rule in judge.target.rules:
        if rule.placement == "npu" and (opset := _newest_opset_of(rule, graph.opset)) < graph.opset:
            failing = {operator_key(op): op for op in _failing_ops(graph, judge)}.values()
            require(failing, "there is nothing to cure")
            moved = convert_opset(graph, opset)
            before, after = _predicted(graph, judge), _predicted(moved, judge)
            if after < before or (after == before and any(_can_become(op, rule) for op in failing)):
                return moved, [f"moved on to opset {opset}, at which the importer recognises a pattern ({rule.id})"]
    raise Declined("no pattern needs an older opset")


def _newest_opset_of(rule: Rule, opset: int) -> int:
    """The newest up to `opset` at which the settings that a pattern must not get as inputs are attributes."""
    for step in rule.pattern:
        for path, test in step.when.items():
            kind, *names = path.split(".")
            if kind == "param" and isinstance(test, Limit) and test.present is False:
                for op_type in filter(onnx.defs.has, step.ops):
                    older = range(opset, OLDEST_USEFUL_OPSET - 1, -1)
                    schemas = (
                        (one, onnx.defs.get_schema(op_type, one)) for one in older if onnx.defs.has(op_type, one)
                    )
                    opset = next((one for one, schema in schemas if names[0] in schema.attributes), opset)
    return opset


def _can_become(op: Op, rule: Rule) -> bool:
    """Whether one of an operator's rewrites makes all the types of operator in a rule's pattern."""
    for rewrite in rewrites_for(op.type):
        with suppress(Declined, ArithmeticError, LookupError, TypeError, ValueError):  # the search reports those
            made = {node.op for node in propose(rewrite, op).patch.added}
            if all(made.intersection(step.ops) for step in rule.pattern):
                return True
    return False


def _to_native_integers(graph: Graph, judge: Judge, options: SearchOptions) -> tuple[Graph, list[str]]:
    """Moves the activations between int8 and uint8, since a chip may take more operators on one of the two."""
    is_about_types = any(key.endswith(".code_type") for rule in _failing_rules(graph, judge) for key in rule.when)
    kept = (graph.op(node) for node in map(graph.node, options.keep) if node)
    require(is_about_types and not any(op.is_quantized for op in kept), "the types are to stay")
    scheme = judge.target.scheme
    moved = with_integer_types(graph, np.dtype(scheme.activations), np.dtype(scheme.weights))
    require(_predicted(moved, judge) < _predicted(graph, judge), "it does no good")
    return moved, [f"moved the activations to {scheme.activations}, which changes no value"]


def _failing_ops(graph: Graph, judge: Judge) -> list[Op]:
    return [graph.op(node) for node, verdict in own_verdicts(graph, judge) if verdict.fails]


def _failing_rules(graph: Graph, judge: Judge) -> list[Rule]:
    return [rule for _, verdict in own_verdicts(graph, judge) for rule in verdict.rules if rule.fails]


def _predicted(graph: Graph, judge: Judge) -> tuple[int, ...]:
    """The operators' part of the score. The partitions are not settled before the search."""
    costs = Costs(judge.target)
    scores = (
        operator_score(graph.op(node), verdict, costs, is_priced=False) for node, verdict in own_verdicts(graph, judge)
    )
    return Score.total(scores).predicted
