"""Finds the nodes that a runtime drops because another one computes the same."""

from collections.abc import Hashable
from dataclasses import replace

from npufit.graph import Graph, Node
from npufit.graph.defaults import is_overridable
from npufit.graph.node import bodies
from npufit.graph.op_types import RANDOM
from npufit.prediction.prediction import Prediction
from npufit.prediction.verdict import Verdict, placed

_LARGEST_SHARED_CONSTANT = 8  # elements; equal constants above that stay two tensors


def fold_duplicates(graph: Graph, prediction: Prediction) -> Prediction:
    """Only one copy of a refused operator runs. This is for reports: a cure must still take in every copy."""
    refused = placed(prediction.verdicts, "cpu")
    if len(refused) < 2:
        return prediction
    folded = dict.fromkeys(refused & _duplicates(graph), Verdict("folded"))
    return replace(prediction, verdicts=prediction.verdicts | folded)


def _duplicates(graph: Graph) -> set[Node]:
    """Of each set of nodes with the same operator, attributes and operands, all but the first to run."""
    same_as: dict[str, Hashable] = {}
    first: dict[Hashable, Node] = {}
    repeats = set()
    for node in _depth_first(graph):
        if graph.is_constant(node) or node.op in RANDOM or any(bodies(node.proto)):
            continue
        if node.op == "Identity":
            same_as[node.outputs[0]] = same_as.get(node.inputs[0], node.inputs[0])
            continue
        operands = tuple(same_as.get(name) or _identity(graph, name) for name in node.inputs)
        key = (node.op, node.domain, node.attribute_key, operands, tuple(map(bool, node.outputs)))
        kept = first.setdefault(key, node)
        if kept is not node:
            same_as.update((name, twin) for name, twin in zip(node.outputs, kept.outputs) if name)
            if graph.output_set.isdisjoint(node.outputs):
                repeats.add(node)
    return repeats


def _identity(graph: Graph, name: str) -> Hashable:
    known = graph.type(name)
    is_small = name in graph.constants and known.size is not None and known.size <= _LARGEST_SHARED_CONSTANT
    return (known, graph.value(name).tobytes()) if is_small and not is_overridable(graph, name) else name


def _depth_first(graph: Graph) -> list[Node]:
    """ONNX Runtime's order: back from the last results, taking the latest producer first."""
    ends = [node for node in graph.nodes if not any(graph.consumers(name) for name in node.outputs if name)]
    stack = [(node, False) for node in ends]
    seen: set[Node] = set()
    ordered = []
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            producers = {graph.producers[name] for name in node.reads if name in graph.producers} - seen
            stack += [(producer, False) for producer in sorted(producers, key=graph.positions.__getitem__)]
    return ordered
