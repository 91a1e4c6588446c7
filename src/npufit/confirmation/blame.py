"""The nodes that a vendor's message is likely about."""

from collections.abc import Mapping

from npufit.graph import Graph
from npufit.graph.features import reader
from npufit.numerics.data.names import TensorNames
from npufit.prediction.conditions import Clause
from npufit.prediction.result import NodeResult
from npufit.toolchain.account import Message

_MOST_ADDED_WORDS = 4


def blame(graph: Graph, message: Message, results: Mapping[str, NodeResult], names: TensorNames) -> list[str]:
    """Sets `message.nodes` where the message or our rules single them out. Otherwise returns who it could be."""
    named = (node for subject in message.subjects for node in _named(graph, names, subject))
    message.nodes = list(dict.fromkeys(named))
    if message.nodes:
        return []
    fits = Clause(message.when, reader, message.id)
    ops = [op for op in graph.ops() if op.type in message.ops or not message.ops]
    ops = [op for op in ops if message.kind != "wrong-result" or results[op.name].placement != "cpu"]
    suspects = [op.name for op in ops if fits(op) is not False]
    foreseen = [name for name in suspects if any(one.kind == message.kind for one in results[name].findings)]
    if not message.ops:
        return foreseen if message.kind == "crash" else []
    if foreseen or message.when or len(suspects) == 1:
        message.nodes = foreseen or suspects
        return []
    return suspects


def _named(graph: Graph, names: TensorNames, subject: str) -> list[str]:
    """A subject is a node, a tensor or an operator type. Importers add words to the names of what they derive."""
    if graph.node(subject):
        return [subject]
    stem = subject
    for _ in range(_MOST_ADDED_WORDS):
        if (tensor := names.find(stem)) and tensor in graph.producers:
            return [graph.producers[tensor].name]
        stem = stem.rpartition("_")[0] or stem
    return [node.name for node in graph.nodes if node.op == subject] if subject.isalpha() else []
