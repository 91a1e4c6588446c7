"""What is asked of a model besides its wiring: sizes that can be held, shapes that agree, nodes that options name."""

from collections.abc import Iterable, Mapping

import onnx

from npufit.errors import InputError, did_you_mean
from npufit.graph.constants import require_room
from npufit.graph.node import TensorType
from npufit.graph.structure import Graph

MAX_TENSOR_ELEMENTS = 2**32 - 1


def require_sizes(graph: Graph) -> None:
    for name, known in graph.types.items():
        if (known.size or 0) > MAX_TENSOR_ELEMENTS and name not in graph.weights:
            raise InputError(f"Tensor {name!r} has the shape {list(known.dims or ())}, too large to hold. Check it.")
    require_room(graph, [node for node in graph.nodes if graph.is_constant(node)])


def require_nodes(graph: Graph, names: Iterable[str]) -> None:
    for name in names:
        if graph.node(name) is None:
            hint = did_you_mean(name, [node.name for node in graph.nodes])
            raise InputError(f"The model has no node {name!r}. {hint}`npufit check --verbose` lists them.")


def stale_shapes(graph: Graph, proto: onnx.ModelProto, stated: Mapping[str, TensorType]) -> list[str]:
    """The tensors whose stored type is not what their node gives. On an output that is refused: callers rely on it."""
    stale = [name for name, known in stated.items() if contradicts(known, graph.type(name))]
    outputs = [name for name in stale if name in graph.output_set]
    # We follow ONNX Runtime's kernels where ONNX's inference differs, and a file may hold either's answer.
    if outputs and not _is_valid_to_onnx(proto):
        name = outputs[0]
        raise InputError(
            f"Output {name!r} is declared as {_described(stated[name])}, but the graph gives "
            f"{_described(graph.type(name))}. Export the model again, or correct the declaration."
        )
    return stale


def contradicts(stated: TensorType, inferred: TensorType) -> bool:
    if stated.element and inferred.element and stated.element != inferred.element:
        return True
    # Tools write no dimensions, or a 0, for what they do not know.
    if stated.dims == inferred.dims or not stated.dims or inferred.dims is None:
        return False
    pairs = zip(stated.dims, inferred.dims)
    return len(stated.dims) != len(inferred.dims) or any(ours and its and ours != its for its, ours in pairs)


def _is_valid_to_onnx(proto: onnx.ModelProto) -> bool:
    try:
        onnx.shape_inference.infer_shapes(proto, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return False
    return True


def _described(known: TensorType) -> str:
    return f"{known.dtype}[{','.join('?' if dim is None else str(dim) for dim in known.dims or ())}]"
