"""Rotates residual streams, which spreads their few large channels over all of them."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from npufit.graph import Array, Graph, Tensor
from npufit.quantizer.balancing.editing import GraphEdit, NewOp
from npufit.quantizer.balancing.layers import BIAS, GAIN, Linear, constant_position
from npufit.quantizer.balancing.streams import Gain, ResidualStream

_FLATTENING_ROUNDS = 200


@cache
def flat_rotation(width: int) -> Array:
    """An orthogonal matrix that keeps the vector of ones, and whose entries are all of nearly one size.

    A circulant matrix is orthogonal if its spectrum has size 1 throughout, and keeps the ones if that starts with 1.
    One large channel then spreads evenly, where a random rotation would leave peaks three times as high.
    """
    generator = np.random.default_rng(0)
    row = generator.standard_normal(width)
    for _ in range(_FLATTENING_ROUNDS):
        spectrum = np.exp(1j * np.angle(np.fft.rfft(np.clip(row, -(width**-0.5), width**-0.5))))
        spectrum[0] = 1
        row = np.fft.irfft(spectrum, width)
    # Shuffled, so that neighbouring channels do not add up to a smooth wave.
    return np.asarray(row[(generator.permutation(width)[:, None] - np.arange(width)) % width], np.float32)


def added_products(graph: Graph, stream: ResidualStream) -> int:
    """The multiply-accumulates that rotating it adds."""
    names = [*stream.entries, *(name for name in stream.exits if name not in stream.entries)]
    names += [gain.op.output.name for gain in stream.gains if not gain.readers]
    return sum(Tensor(graph, name).size for name in names) * stream.width


def rotated(graph: Graph, streams: Sequence[ResidualStream]) -> Graph:
    """Each tensor x of the streams becomes x @ Q."""
    edit = GraphEdit(graph)
    # Where a gain ends one stream and begins another, as in BERT, one product does for both.
    ends = {gain.op.output.name for stream in streams for gain in stream.gains if not gain.readers}
    joined = {name: one for one in streams for name in one.entries if name in ends and name not in one.exits}
    for stream in streams:
        matrix = flat_rotation(stream.width)
        for layer in stream.readers:
            _multiply_inputs(edit, layer, matrix.T)
        for gain in stream.gains:
            if gain.readers:
                _fold_gain(edit, gain, matrix)
            else:
                goes_on = (
                    gain.op.output.name in joined and joined[gain.op.output.name].axes[gain.op.output.name] == gain.axis
                )
                joined.pop("" if goes_on else gain.op.output.name, None)
                _end_with_product(edit, gain, matrix, goes_on=goes_on)
    for stream in streams:  # after all biases have taken in what comes before them
        matrix = flat_rotation(stream.width)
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


def _end_with_product(edit: GraphEdit, gain: Gain, matrix: Array, *, goes_on: bool) -> None:
    factors, offsets = _take_out(edit, gain)
    result, product = gain.op.output, matrix.T * factors
    if goes_on:
        product, offsets = product @ matrix, offsets @ matrix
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
