"""Seeded inputs for a graph, for when the user brings none."""

from typing import Literal

import numpy as np

from npufit.errors import InputError
from npufit.graph import Array, Graph, Tensor, UnknownError
from npufit.graph.op_types import RELABELS
from npufit.numerics.precision import stated_params
from npufit.numerics.reference import MAX_RUN_ELEMENTS, Feeds

Pattern = Literal["normal", "positive", "negative", "wide", "ramp"]
_EMBEDDING_TABLES = {0: 2, 1: 4, 8: 3}  # the operands that word, segment and position ids look up


def random_inputs(graph: Graph, seed: int = 0, pattern: Pattern = "normal") -> Feeds:
    generator = np.random.default_rng(seed)
    return {name: _sample(graph, name, generator, pattern) for name in graph.inputs}


def _sample(graph: Graph, name: str, generator: np.random.Generator, pattern: Pattern) -> Array:
    shape, dtype = graph.type(name).shape, graph.type(name).dtype
    if dtype is None or dtype.kind not in "biuf":
        raise InputError(f"npufit cannot make up values for input {name!r}. Give sample data with --inputs.")
    if shape is None:
        raise InputError(f"Input {name!r} has a dynamic shape. Pin it, for example with --shape '{name}=1x3x224x224'.")
    if (graph.type(name).size or 0) > MAX_RUN_ELEMENTS:
        raise InputError(f"Input {name!r} has over {MAX_RUN_ELEMENTS:,} elements, too many to run. Shrink it.")
    if dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.5)
    if dtype.kind in "iu":
        low, high = _integer_range(graph, name, dtype)
        return np.asarray(generator.integers(low, high, shape, dtype, endpoint=True))
    # An input that is quantised at once spans the range that the model was calibrated for.
    if (quant := stated_params(graph, name)) and np.isfinite(quant.range).all():
        return np.asarray(generator.uniform(*quant.range, shape), dtype)
    if pattern == "ramp":
        return np.linspace(-2, 3, int(np.prod(shape))).reshape(shape).astype(dtype)
    values: Array = generator.standard_normal(shape, np.float32)
    if pattern in ("positive", "negative"):
        values = (np.abs(values) + 0.05) * (1 if pattern == "positive" else -1)
    return np.asarray(values * 8 if pattern == "wide" else values, dtype)


def _integer_range(graph: Graph, name: str, dtype: np.dtype[np.integer]) -> tuple[int, int]:
    """The least and the greatest value to draw. Indices span their table, narrow types all they hold, others little."""
    sizes, tensors = [], [Tensor(graph, name)]
    for tensor in tensors:
        for op in tensor.consumers:
            if op.type in RELABELS or op.type == "Cast":
                tensors.append(op.output)
            elif op.type in ("GRU", "LSTM", "RNN"):  # its only integer operand holds the sequences' lengths
                sizes.append(1 + ((op.inputs[0].type.dims or (0, 0))[op.attrs.get("layout", 0)] or 0))
            elif op.type == "EmbedLayerNormalization":
                lookups = ((op.input(ids), op.input(table)) for ids, table in _EMBEDDING_TABLES.items())
                sizes += [table.shape[0] for ids, table in lookups if ids and table and ids.root == tensor.root]
            elif op.type in ("Gather", "GatherElements") and op.inputs[1].root == tensor.root:
                try:
                    sizes.append(op.inputs[0].shape[op.attrs["axis"]])
                except UnknownError:
                    sizes.append(1)
    limits = np.iinfo(dtype)
    if sizes:
        return 0, max(0, min(*sizes, int(limits.max) + 1) - 1)
    if dtype.itemsize <= 2:
        return int(limits.min), int(limits.max)
    # An attention mask, a length or a divisor: 1 is valid for all of them, and 0 for a mask alone.
    is_single = graph.type(name).size == 1
    return (1, 1) if is_single else (0, 1) if "mask" in name.lower() else (1, 7)
