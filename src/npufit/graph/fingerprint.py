"""Keys by which operators and graphs count as the same.

A *key* leaves names out, and holds within one process. A *digest* takes names in, and is stored on disk.
"""

import hashlib
from collections.abc import Hashable
from weakref import WeakKeyDictionary

import numpy as np
import onnx

from npufit.graph.node import Array, Weight
from npufit.graph.operators import Op
from npufit.graph.structure import Graph

_LARGEST_SETTING = 8  # elements; a larger constant counts as a weight
_weight_digests: WeakKeyDictionary[Weight, bytes] = WeakKeyDictionary()


def operator_key(op: Op) -> Hashable:
    """Equal for operators that differ only in the values of their weights and quantisation parameters."""
    graph = op.graph

    def operand(name: str) -> Hashable:
        known, is_constant = graph.type(name), name in graph.constants
        is_setting = is_constant and (known.size or 0) <= _LARGEST_SETTING
        return known, graph.value(name).tobytes() if is_setting else is_constant

    integer_types = tuple(tensor.quant and tensor.quant.dtype for tensor in (*op.inputs, *op.outputs))
    return op.node.op, op.node.attribute_key, tuple(map(operand, op.node.inputs + op.node.captures)), integer_types


def operands_key(op: Op) -> Hashable:
    """Equal for operators whose operands agree in type, in rank and in being constant, at any size."""
    return tuple((tensor.is_constant, tensor.type.element, len(tensor.type.dims or ())) for tensor in op.inputs)


def sizes_key(op: Op) -> Hashable:
    """Equal for operators whose operands and results have the same shapes."""
    return tuple(tensor.type.dims for tensor in (*op.inputs, *op.outputs))


def graph_key(graph: Graph) -> Hashable:
    """Equal for two graphs only if they compute the same, with their inputs and outputs taken by position."""
    numbers = {name: index for index, name in enumerate((*graph.inputs, *graph.producers))}

    def tensor(name: str) -> Hashable:
        return array_digest(graph.value(name)) if name in graph.weights else numbers.get(name)

    nodes = tuple(
        (node.op, node.domain, node.attribute_key, *map(tensor, node.inputs + node.captures + node.outputs))
        for node in graph.nodes
    )
    return tuple(graph.inputs.values()), nodes, tuple(map(tensor, graph.outputs))


# An interrupted run finds its saved answers by these digests, so their values must stay the same across releases.


def graph_digest(graph: Graph) -> str:
    """A hash of the nodes, names, weights and opsets."""
    digest = hashlib.sha256()
    for node in graph.nodes:
        digest.update(repr((node.name, node.op, node.inputs, node.outputs)).encode() + node.attribute_key)
    for name in sorted(filter(graph.is_used, graph.weights)):
        digest.update(name.encode() + _weight_digest(graph.weights[name]))
    digest.update(repr((graph.inputs, graph.outputs, graph.opsets)).encode())
    return digest.hexdigest()


def array_digest(array: Array) -> bytes:
    """A hash of the type, shape and values."""
    digest = hashlib.sha256(repr((array.dtype, array.shape)).encode())
    if array.dtype.kind == "O":  # text
        digest.update(repr(array.tolist()).encode())
    else:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()


def _weight_digest(weight: Weight) -> bytes:
    if weight not in _weight_digests:
        content = weight.content
        _weight_digests[weight] = (
            hashlib.sha256(content.SerializeToString()).digest()
            if isinstance(content, onnx.TensorProto)
            else array_digest(content)
        )
    return _weight_digests[weight]
