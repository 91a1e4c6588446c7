"""Rotates residual streams, which spreads their few large channels over all of them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from npufit.graph import Array, Graph, Tensor
from npufit.graph.work import operations
from npufit.quantizer.balancing.editing import GraphEdit, NewOp
from npufit.quantizer.balancing.layers import BIAS, GAIN, Linear, constant_position
from npufit.quantizer.balancing.streams import Gain, ResidualStream

_FLATTENING_ROUNDS = 200
_MOST_ADDED_WORK = 0.25  # of the model's; beyond it no estimate of the time is needed
_WORTH_A_ROTATION = 0.9  # of a stream's noise. A rotation also takes away the norms' gains, which scaling could use
_WORTH_A_PRODUCT = 0.02  # of the noise of all streams

NoiseByOrigin = Callable[[Graph], Mapping[str, float]]


def flat_rotation(width: int, seed: int = 0) -> Array:
    """An orthogonal matrix that keeps the vector of ones, and whose entries are all of nearly one size.

    One large channel then spreads evenly, where a random rotation would leave peaks three times as high.
    """
    shifts = np.random.default_rng(seed).permutation(width)  # or neighbouring channels would add up to a wave
    return np.asarray(_flat_row(width)[(shifts[:, None] - np.arange(width)) % width], np.float32)


@cache
def _flat_row(width: int) -> Array:
    """A circulant matrix is orthogonal if its spectrum has size 1 throughout, and keeps the ones if it starts at 1."""
    row = np.random.default_rng(0).standard_normal(width)
    for _ in range(_FLATTENING_ROUNDS):
        spectrum = np.exp(1j * np.angle(np.fft.rfft(np.clip(row, -(width**-0.5), width**-0.5))))
        spectrum[0] = 1
        row = np.fft.irfft(spectrum, width)
    return row


def added_products(graph: Graph, streams: Sequence[ResidualStream]) -> int:
    """The multiply-accumulates that rotating them adds."""
    widths = {name: stream.width for stream in streams for name in (*stream.entries, *stream.exits, *stream.ends)}
    return sum(Tensor(graph, name).size * width for name, width in widths.items())


def rotated(graph: Graph, streams: Sequence[ResidualStream]) -> Graph:
    """Each tensor x of the streams becomes x @ Q."""
    edit = GraphEdit(graph)
    # Each has its own matrix. A product from one to the next would else have a large diagonal, and coarse weights.
    matrices = [flat_rotation(stream.width, seed) for seed, stream in enumerate(streams)]
    entries = {
        (name, stream.axes[name]): matrix
        for stream, matrix in zip(streams, matrices)
        for name in stream.entries
        if name not in stream.exits
    }
    joined = set()
    for stream, matrix in zip(streams, matrices):
        for layer in stream.readers:
            _multiply_inputs(edit, layer, matrix.T)
        for gain in stream.gains:
            if gain.readers:
                _fold_gain(edit, gain, matrix)
                continue
            # Where a gain ends one stream and begins another, as in BERT, one product does for both.
            following = entries.get((gain.op.output.name, gain.axis))
            joined.update([] if following is None else [gain.op.output.name])
            _end_with_product(edit, gain, matrix, following)
    for stream, matrix in zip(streams, matrices):  # after all biases have taken in what comes before them
        for layer in stream.writers:
            layer.set_weights(edit, np.moveaxis(_times(np.moveaxis(layer.weights(edit), 1, -1), matrix), -1, 1))
            if (bias := edit.constant(layer.op.node, BIAS)) is not None:
                edit.set_constant(layer.op.node, BIAS, _times(bias, matrix))
        for (node, position), axis in stream.constants.items():
            values = np.moveaxis(np.asarray(edit.constant(node, position)), axis, -1)
            edit.set_constant(node, position, np.moveaxis(_times(values, matrix), -1, axis))
        for name in (*stream.axes, *stream.squares):
            edit.mark_changed(name)
        for name, axis in stream.axes.items():
            if name in stream.entries and name not in joined:
                edit.change_by(name, [_product(Tensor(graph, name), axis, matrix)], stream.exits.get(name, ()))
            elif name in stream.exits:
                edit.restore_by(name, [_product(Tensor(graph, name), axis, matrix.T)], stream.exits[name])
    return edit.done()


def paying_chains(graph: Graph, streams: Sequence[ResidualStream], noise: NoiseByOrigin) -> list[list[ResidualStream]]:
    """The runs of streams whose rotation lowers the predicted noise, the best for their price first.

    Streams that lead into one another go together, since leaving one out saves no product.
    """
    chains: list[list[ResidualStream]] = []
    for stream in streams:
        if not chains or set(chains[-1][-1].ends).isdisjoint(stream.entries):
            chains.append([])
        chains[-1].append(stream)
    allowance = _MOST_ADDED_WORK * sum(map(operations, graph.ops()))
    chains = [chain for chain in chains if added_products(graph, chain) <= allowance]
    if not chains:
        return []
    noises = noise(graph), noise(rotated(graph, [stream for chain in chains for stream in chain]))
    before, after = np.array(
        [[sum(one.get(name, 0.0) for name in _origins(graph, chain)) for chain in chains] for one in noises]
    )
    prices, gains = np.array([added_products(graph, chain) for chain in chains]), before - after
    pays = (after < _WORTH_A_ROTATION * before) & ((prices == 0) | (gains > _WORTH_A_PRODUCT * before.sum()))
    return [chains[index] for index in sorted(np.flatnonzero(pays), key=lambda index: prices[index] / gains[index])]


def _origins(graph: Graph, streams: Sequence[ResidualStream]) -> set[str]:
    """The user's nodes whose results change, or after which a product is put in."""
    names = [name for stream in streams for name in (*stream.axes, *stream.ends)]
    names += [name for stream in streams for gain in stream.gains for name in gain.between]
    nodes = (graph.producers.get(name) or graph.consumers(name)[0] for name in names)
    return {node.origin for node in nodes}


def _fold_gain(edit: GraphEdit, gain: Gain, matrix: Array) -> None:
    factors, offsets = _take_out(edit, gain)
    if gain.op.type == "Mul":
        edit.replace(gain.op.node, gain.op.variables[0].name)
    if gain.bias:
        offsets = offsets + gain.bias.inputs[constant_position(gain.bias)].value.reshape(-1)
        edit.replace(gain.bias.node, gain.op.output.name)
    for layer in gain.readers:
        if offsets.any():
            layer.add_to_result(edit, layer.response(edit, offsets))
        _multiply_inputs(edit, layer, matrix.T * factors)
    for name in gain.between:
        edit.mark_changed(name)


def _end_with_product(edit: GraphEdit, gain: Gain, matrix: Array, following: Array | None) -> None:
    factors, offsets = _take_out(edit, gain)
    result, product = gain.op.output, matrix.T * factors
    if following is not None:
        product, offsets = product @ following, offsets @ following
    ops = [_product(result, gain.axis, product)]
    if gain.op.type == "Mul":
        edit.replace(gain.op.node, gain.op.variables[0].name, ops)
    else:
        edit.put_after(gain.op.node, [*ops, NewOp("Add", [offsets])] if offsets.any() else ops)


def _take_out(edit: GraphEdit, gain: Gain) -> tuple[Array, Array]:
    """The factors and offsets of a gain. A norm is left without them."""
    op = gain.op
    factors = op.inputs[constant_position(op) if op.type == "Mul" else GAIN].value.reshape(-1)
    offsets = op.inputs[BIAS].value if len(op.inputs) > BIAS else np.zeros_like(factors)
    if op.type != "Mul":
        edit.set_constant(op.node, GAIN, np.ones_like(factors))
        edit.multiply(op.node, BIAS, np.zeros(()))
    return factors, offsets


def _multiply_inputs(edit: GraphEdit, layer: Linear, matrix: Array) -> None:
    """Makes the layer compute of x what it computed of x @ matrix."""
    layer.set_weights(edit, np.moveaxis(_times(np.moveaxis(layer.weights(edit), 2, -1), matrix.T), -1, 2))


def _times(rows: Array, matrix: Array) -> Array:
    return np.asarray(rows.reshape(-1, len(matrix)) @ matrix).reshape(rows.shape)


def _product(tensor: Tensor, axis: int, matrix: Array) -> NewOp:
    if axis == tensor.rank - 1:
        return NewOp("MatMul", [matrix])
    ones = (1,) * (tensor.rank - 2)
    return NewOp("Conv", [matrix.T.reshape(*matrix.shape, *ones)], {"kernel_shape": ones})
