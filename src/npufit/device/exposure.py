"""Which inner tensors to ask a device for. Each one that becomes an output can change what the compiler fuses."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import accumulate

from npufit.graph import Graph, Op, Tensor
from npufit.graph.op_types import RECURRENT, WEIGHTED
from npufit.numerics.runs import ARITHMETIC, FOLDED

LARGE, MOST_EXPOSED = 2**21, 2**28  # values: in one tensor, and in one build
_LAYER_STARTS = WEIGHTED | RECURRENT | {"MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "Concat", "Split"}


def exposing(graph: Graph, names: list[str]) -> Graph:
    """The model with those tensors as further outputs."""
    source = replace(graph.source, exposed=frozenset(names) - graph.output_set)
    return graph.copy(outputs=list(dict.fromkeys([*graph.outputs, *names])), source=source)


def result_of(op: Op) -> list[str]:
    """The names under which an operator's results can be exposed without breaking up its Q/DQ group."""
    graph = op.graph
    is_mid_group = any(tensor.is_quantized for tensor in op.inputs) and _is_quantized_next(op)
    tensors = [
        tensor for tensor in op.outputs if graph.is_used(tensor.name) and (tensor.is_quantized or not is_mid_group)
    ]
    return [name for tensor in tensors if (name := _exposable(graph, tensor))]


def all_layers(graph: Graph) -> list[str]:
    """The result of every operator, as far as a toolchain can be expected to bear it."""
    return _within_budget(graph, [op for op in graph.ops() if not _is_large_before_activation(op)])


def layer_inputs(graph: Graph) -> list[str]:
    """Only what the heavy operators read, which leaves the chains of small ones after them free to fuse."""
    ends = [op for op in graph.ops() if op.type != "Pad" and any(one.type in _LAYER_STARTS for one in op.consumers)]
    return _within_budget(graph, ends)


def smallest_layers(graph: Graph, most_values: int) -> list[str]:
    """The smallest of all layers, as many as hold that many values together."""
    names = sorted(all_layers(graph), key=lambda name: value_count(graph, [name]))
    totals = accumulate(value_count(graph, [name]) for name in names)
    return [name for name, total in zip(names, totals) if total <= most_values]


def value_count(graph: Graph, names: Iterable[str]) -> int:
    return sum(graph.type(name).size or 0 for name in names)


def fits_in_memory(graph: Graph) -> bool:
    """Whether the values of all its tensors can be kept."""
    return value_count(graph, graph.producers) <= MOST_EXPOSED


def results_within(graph: Graph, nodes: Collection[str]) -> list[str]:
    return _within_budget(graph, [op for op in graph.ops() if op.name in nodes])


def most_samples(graph: Graph, names: list[str]) -> int:
    """How many samples a build may run with those tensors exposed, since their values wait on disk."""
    return max(1, MOST_EXPOSED // max(1, value_count(graph, names)))


def _is_large_before_activation(op: Op) -> bool:
    """Keeping such a tensor apart from its activation can cost a compiler minutes and gigabytes."""
    reader = op.only_consumer
    return (op.output.type.size or 0) > LARGE and reader is not None and reader.type in FOLDED


def _within_budget(graph: Graph, ops: list[Op]) -> list[str]:
    """Their results. Past the budget, large ones are left out evenly along the model."""
    sizes = {name: graph.type(name).size or 0 for op in ops for name in result_of(op) if name not in graph.output_set}
    total = sum(sizes.values())
    if total <= MOST_EXPOSED:
        return list(sizes)
    names, credit = [], 0.0
    for name, size in sizes.items():
        credit += size * MOST_EXPOSED / total
        if credit >= size:
            names.append(name)
            credit -= size
    return names


def _is_quantized_next(op: Op) -> bool:
    reader = op.only_consumer
    return reader is not None and reader.type in FOLDED | ARITHMETIC and reader.output.is_quantized


def _exposable(graph: Graph, tensor: Tensor) -> str | None:
    outputs = [alias for alias in tensor.aliases if alias in graph.output_set]
    name = outputs[0] if outputs else tensor.qdq_node.outputs[0] if tensor.qdq_node else tensor.name
    known = graph.type(name)
    return name if known.dtype is not None and known.dtype.kind in "biuf" and known.size != 0 else None
