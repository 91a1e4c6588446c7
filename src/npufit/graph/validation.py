"""Checks a model's sizes and stored shapes, and the options that name its nodes or pin its inputs."""

from collections.abc import Iterable, Mapping, Sequence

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


def pin_inputs(given: list[onnx.ValueInfoProto], shapes: Mapping[str, Sequence[int]]) -> dict[str, TensorType]:
    """Gives dynamic inputs their sizes: from --shape, from a symbol that they share, or a batch of 1."""
    inputs = {value.name: TensorType.from_proto(value.type) for value in given}
    for name, known in inputs.items():
        if not known.container and not known.element:
            raise InputError(f"Input {name!r} has no valid type. Export the model again.")
    for name, shape in shapes.items():
        _require_fit(name, shape, inputs)
        inputs[name] = inputs[name]._replace(dims=tuple(shape))
    symbols = {value.name: [str(dim.dim_param) for dim in value.type.tensor_type.shape.dim] for value in given}
    bound = _symbol_sizes(symbols, shapes)
    for name, known in inputs.items():
        if known.dims and None in known.dims:
            sizes = [bound.get(symbol) if dim is None else dim for dim, symbol in zip(known.dims, symbols[name])]
            inputs[name] = known._replace(dims=(1 if sizes[0] is None else sizes[0], *sizes[1:]))
    return inputs


def _require_fit(name: str, shape: Sequence[int], inputs: Mapping[str, TensorType]) -> None:
    if name not in inputs:
        known_names = ", ".join(map(repr, inputs))
        raise InputError(f"--shape names {name!r}, but the model's inputs are {known_names}. Give one --shape each.")
    dims = inputs[name].dims
    if dims is not None and (len(dims) != len(shape) or any(a not in (None, 0, b) for a, b in zip(dims, shape))):
        stated = "x".join("?" if dim is None else str(dim) for dim in dims)
        raise InputError(f"--shape {name!r} does not fit the model's {stated}. Only a ? can be chosen.")


def _symbol_sizes(symbols: Mapping[str, list[str]], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    batches = {names[0]: 1 for name, names in symbols.items() if names and name not in shapes}
    pinned = {symbol: size for name, shape in shapes.items() for symbol, size in zip(symbols[name], shape)}
    # "?" and the like are placeholders, not one size that several axes share.
    sizes = (batches | pinned).items()
    return {symbol: size for symbol, size in sizes if any(map(str.isalpha, symbol)) and symbol != "None"}
