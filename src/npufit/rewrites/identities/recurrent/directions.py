"""Recurrent layers in their plainest form: running forwards, with the steps on the first axis."""

from collections.abc import Callable

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.recurrent.unrolling import unroll_to_conv
from npufit.rewrites.identities.shared.activation_names import recurrent_activations
from npufit.rewrites.identities.shared.permuting import permute_into
from npufit.rewrites.registry import Grade, found, require, rewrite

_WIDEST_MERGED = 64  # beyond this, the zeros in the merged weights cost more than the nodes that they save
_KEPT_SETTINGS = ("clip", "input_forget", "linear_before_reset")


@rewrite("GRU", "LSTM", "RNN", grade=Grade.ROUNDING)
def recurrent_forwards(op: Op, g: Builder) -> list[Tensor]:
    """A backward layer = a forward one on the reversed sequence; both ways = one forward layer, twice as wide"""
    return _forwards(op, g, lambda layer: list(layer.outputs))


@rewrite("GRU", "LSTM", "RNN", grade=Grade.ROUNDING)
def unroll_both_ways_at_once(op: Op, g: Builder) -> list[Tensor]:
    """A narrow two-way layer = one forward layer, twice as wide, unrolled to Convs; that takes half the nodes"""
    require(op.attrs["direction"] == "bidirectional", "it runs one way")
    return _forwards(op, g, lambda layer: unroll_to_conv(layer, g))


@rewrite("GRU", "LSTM", "RNN", grade=Grade.EXACT)
def recurrent_steps_first(op: Op, g: Builder) -> list[Tensor]:
    """A layer with layout 1, which has its batch first = one with layout 0, between Transposes"""
    require(op.attrs.get("layout"), "it has its steps first already")
    swap = (1, 0, 2)
    operands = [g.transpose(x, swap) if x and slot in (0, 5, 6) else x for slot, x in enumerate(op.slots)]
    settings = op.given | {"layout": None}
    y, *finals = g.multi(op.type, len(op.node.outputs), *operands, **settings)
    results = [g.transpose(y, (2, 0, 1, 3)), *(g.transpose(final, swap) for final in finals)]
    return [result for result, name in zip(results, op.node.outputs) if name]


def _forwards(op: Op, g: Builder, results_of: Callable[[Op], list[Tensor]]) -> list[Tensor]:
    require(op.attrs["direction"] != "forward", "it runs forwards already")
    require(not op.input(4), "its sequences have their own lengths")
    require(not op.attrs.get("layout"), "it has its batch first")
    require(not op.attrs.get("activation_alpha") and not op.attrs.get("activation_beta"), "its activations are tuned")
    x, (count, _, size) = op.inputs[0], op.inputs[2].shape
    first, *others = recurrent_activations(op, count)
    require(all(other == first for other in others), "its directions have different activations")
    require(count == 1 or size <= _WIDEST_MERGED, f"it is wider than {_WIDEST_MERGED}")
    steps, batch = x.shape[:2]

    def backwards(sequence: Tensor) -> Tensor:
        rows = g.op("Gather", g.reshape(sequence, (1, steps, 1, -1)), np.arange(steps)[::-1].copy(), axis=1)
        return g.reshape(rows, sequence.shape)

    def vector(slot: int) -> Array | None:
        given = op.input(slot)
        return None if given is None else given.value.reshape(count, -1, size).swapaxes(0, 1).reshape(1, -1)

    def state(slot: int) -> Tensor | None:
        given = op.input(slot)
        return given and permute_into(g, given, (1, 0, 2), (1, batch, -1))

    sequence = _beside(g, [x, backwards(x)][-count:])
    weights = [_block_diagonal(op.inputs[slot].value, size) for slot in (1, 2)]
    settings = {key: op.given.get(key) for key in _KEPT_SETTINGS}
    names = [one.name for one in first] if "activations" in op.given else None
    operands = [sequence, *weights, vector(3), None, state(5), state(6), vector(7)]
    made = g.multi(op.type, len(op.node.outputs), *operands, hidden_size=count * size, activations=names, **settings)
    y, *finals = results_of(found(made[0].producer, "its input is constant"))
    halves = permute_into(g, g.reshape(y, (steps, batch, count, size)), (2, 0, 1, 3), (1, count, steps, -1))
    parts = [g.reshape(g.slice(halves, 1, index, index + 1), (steps, -1)) for index in range(count)]
    results = [
        g.reshape(_beside(g, [*parts[:-1], backwards(parts[-1])]), (steps, count, batch, size)),
        *(permute_into(g, g.reshape(final, (batch, count, size)), (1, 0, 2), (count, batch, size)) for final in finals),
    ]
    return [result for result, name in zip(results, op.node.outputs) if name]


def _beside(g: Builder, parts: list[Tensor]) -> Tensor:
    """Joined along the last axis, by way of the channels, which every importer can join."""
    *rows, width = parts[0].shape
    stacked = g.concat([g.reshape(part, (1, 1, -1, width)) for part in parts], 1)
    return permute_into(g, stacked, (0, 2, 1, 3), (*rows, len(parts) * width))


def _block_diagonal(weight: Array, size: int) -> Array:
    """[directions, gates * size, inputs] as one direction, in which each gate holds the units of all."""
    count, _, inputs = weight.shape
    merged = np.einsum("dgui,de->gduei", weight.reshape(count, -1, size, inputs), np.eye(count, dtype=weight.dtype))
    return np.asarray(merged.reshape(1, -1, count * inputs))
