"""Which tensors are known before the model runs, and their values, computed only when asked for."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import helper

from npufit.errors import InputError, first_line
from npufit.graph.node import Array, Node, TensorType
from npufit.graph.op_types import QDQ, RANDOM
from npufit.graph.quantization import quant_of
from npufit.graph.runtime import CpuSession, NoKernelError, RunError, ir_version_for

if TYPE_CHECKING:
    from npufit.graph.structure import Graph

MAX_COMPUTED_ELEMENTS = 2**28
MAX_COMPUTED_IN_ALL = 2**30
_COPIES_OF_A_WEIGHT = 8  # dequantised, cast, transposed and so on
_SIGNS_OF_NO_KERNEL = ("NOT_IMPLEMENTED", "Numpy type", "Numpy_type")
_READS_ONLY_SHAPE = frozenset({"Shape", "Size"})
_LITERAL_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def is_foldable(graph: Graph, node: Node) -> bool:
    if node.op in _READS_ONLY_SHAPE and not node.domain:
        return graph.type(node.inputs[0]).shape is not None
    if not graph.constants.issuperset(node.reads):
        return False
    if node.op in RANDOM or node.op == "Dropout" or (node.domain and node.op not in QDQ):
        return False
    return not node.has_bodies and all(graph.type(name).element for name in node.outputs if name)


def evaluate(graph: Graph, tensor: str) -> Array:
    if tensor not in graph.values:
        steps = _steps_to(graph, tensor)
        require_room(graph, steps)
        for node in steps:
            graph.values.update(zip(filter(None, node.outputs), _compute(graph, node)))
    return graph.values[tensor]


def require_room(graph: Graph, nodes: Iterable[Node]) -> None:
    """Refuse, before any is computed, constant nodes that would blow a small file up to fill the memory."""
    total, allowed = 0, MAX_COMPUTED_IN_ALL
    for node in nodes:
        size = _largest_result(graph, node)
        total += size
        if total > allowed == MAX_COMPUTED_IN_ALL:
            allowed += 1 + _COPIES_OF_A_WEIGHT * sum(weight.type.size or 0 for weight in graph.weights.values())
        is_huge = size > MAX_COMPUTED_ELEMENTS and all(size > (graph.type(name).size or 0) for name in node.reads)
        if is_huge or total > allowed:
            what = f"a constant of {size:,}" if is_huge else f"constants that add up to {total:,}"
            raise InputError(f"Node {node.name!r} builds {what} elements, too large to hold. Check their sizes.")


def _largest_result(graph: Graph, node: Node) -> int:
    if node.op == "NonZero":  # at worst an index on every axis for every element
        source = graph.type(node.inputs[0])
        return (source.size or 0) * len(source.dims or ())
    return 0 if node.op in ("Identity", "Constant") else sum([graph.type(name).size or 0 for name in node.outputs])


def _steps_to(graph: Graph, tensor: str) -> list[Node]:
    """The nodes that are still to be computed, in an order in which they can run."""
    steps: dict[Node, None] = {}
    pending = [graph.producers[tensor]]  # a stack instead of recursion: exporters write very long chains of constants
    while pending:
        node = pending[-1]
        needed = () if node.op in _READS_ONLY_SHAPE else node.reads
        sources = [graph.producers[name] for name in needed if name not in graph.weights and name not in graph.values]
        if missing := [source for source in sources if source not in steps]:
            pending.extend(missing)
        else:
            steps[pending.pop()] = None
    return list(steps)


def _compute(graph: Graph, node: Node) -> list[Array]:
    if node.op == "Identity":
        return [graph.value(node.inputs[0])]
    if node.op in _READS_ONLY_SHAPE:
        dims, attributes = np.array(graph.type(node.inputs[0]).shape, np.int64), node.attributes
        return [dims[attributes.get("start") : attributes.get("end")] if node.op == "Shape" else np.array(dims.prod())]
    if node.op == "Constant":
        ((form, value),) = node.attributes.items()
        if form == "value" or form in _LITERAL_TYPES:
            return [np.asarray(value, _LITERAL_TYPES.get(form))]
    if node.op == "DequantizeLinear":
        quant = quant_of(graph, node)
        if not quant.block_size:
            return [quant.dequantize(graph.value(node.inputs[0]))]
    arguments = [graph.value(name) if name else None for name in node.inputs]
    try:
        return run_node(node, arguments, graph.opsets)
    except RunError as error:
        cause = first_line(error)
        if isinstance(error, NoKernelError) or any(sign in cause for sign in _SIGNS_OF_NO_KERNEL):
            with suppress(Exception):  # its errors share no base class, and ONNX Runtime's cause is the clearer one
                return _run_without_kernel(graph, node, arguments)
        raise InputError(
            f"Constant node {node.name!r} cannot be computed ({cause}). Export the model again."
        ) from error


def _run_without_kernel(graph: Graph, node: Node, arguments: list[Array | None]) -> list[Array]:
    """ONNX's own evaluator, for valid nodes that ONNX Runtime lacks, such as most in bfloat16."""
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(node.to_proto(), opsets=graph.opsets)
    outputs = list(filter(None, node.outputs))
    results = evaluator.run(outputs, {name: array for name, array in zip(node.inputs, arguments) if name})
    return [np.asarray(result, graph.type(name).dtype) for name, result in zip(outputs, results)]


def run_node(node: Node, arguments: list[Array | None], opsets: dict[str, int]) -> list[Array]:
    """One node on ONNX Runtime. Nodes that differ only in their operands' shapes and values share a session."""
    feeds = {f"in{index}": array for index, array in enumerate(arguments) if array is not None}
    elements = tuple(0 if array is None else TensorType.of_array(array).element for array in arguments)
    outputs = tuple(f"out{index}" if name else "" for index, name in enumerate(node.outputs))
    template = onnx.NodeProto(op_type=node.op, domain=node.domain, attribute=node.proto.attribute, output=outputs)
    session = _node_session(template.SerializeToString(), elements, tuple(opsets.items()))
    return [np.asarray(result) for result in session.run(list(filter(None, outputs)), feeds)]


@lru_cache(maxsize=512)
def _node_session(template: bytes, elements: tuple[int, ...], opsets: tuple[tuple[str, int], ...]) -> CpuSession:
    node = onnx.NodeProto.FromString(template)
    node.input.extend(f"in{index}" if element else "" for index, element in enumerate(elements))
    inputs = [helper.make_tensor_value_info(name, element, None) for name, element in zip(node.input, elements) if name]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output if name])
    imports = [helper.make_opsetid(*opset) for opset in opsets]
    return CpuSession(onnx.ModelProto(graph=graph, opset_import=imports, ir_version=ir_version_for(dict(opsets)[""])))
