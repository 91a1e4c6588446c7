"""Gives a model's dynamic inputs their sizes: from --shape, from a symbol that they share, or a batch of 1."""

from collections.abc import Mapping, Sequence

import onnx

from npufit.errors import InputError
from npufit.graph.node import TensorType


def pin_inputs(given: list[onnx.ValueInfoProto], shapes: Mapping[str, Sequence[int]]) -> dict[str, TensorType]:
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
