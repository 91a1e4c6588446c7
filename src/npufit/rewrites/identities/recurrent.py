"""GRU, LSTM and RNN: unrolled, or running forwards with the steps on the first axis.

Unrolling projects the input once for all steps, so that each step is as small as can be.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.graph.op_types import RECURRENT
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.activation_names import Activation, recurrent_activations
from npufit.rewrites.identities.shared.axes import pieces
from npufit.rewrites.identities.shared.permuting import permute_into
from npufit.rewrites.registry import Grade, found, require, rewrite

MAX_STEPS = 512
_CellState = Tensor | None  # None stands for zeros, which cost no nodes
_WIDEST_MERGED = 64  # beyond this, the zeros in the merged weights cost more than the nodes that they save
_KEPT_SETTINGS = ("clip", "input_forget", "linear_before_reset")


@rewrite(*sorted(RECURRENT), grade=Grade.ROUNDING)
def unroll_to_gemm(op: Op, g: Builder) -> list[Tensor]:
    """A recurrent layer = Gemm, activations, Mul and Add for each step; a GRU blends as n + z * (h - n)"""
    return _unroll(op, _Layout(g, op, is_planar=False))


@rewrite(*sorted(RECURRENT), grade=Grade.ROUNDING)
def unroll_to_conv(op: Op, g: Builder) -> list[Tensor]:
    """A recurrent layer = 1x1 Conv, activations, Mul and Add for each step, on 4-D tensors and with no Sub"""
    return _unroll(op, _Layout(g, op, is_planar=True))


class _Layout:
    """Features lie on axis 1, of [batch, features] or [1, features, 1, batch]. So do the steps of a sequence."""

    def __init__(self, g: Builder, op: Op, *, is_planar: bool) -> None:
        self.g, self.is_planar = g, is_planar
        self.is_batch_first = bool(op.attrs.get("layout"))
        self.steps, self.batch = op.inputs[0].shape[1::-1] if self.is_batch_first else op.inputs[0].shape[:2]

    def dense(self, x: Tensor, weight: Array, bias: Array | None = None) -> Tensor:
        if self.is_planar:
            return self.g.conv(x, weight[:, :, None, None], bias)
        # Without a bias, an optimiser would take the Add after it in as a bias that is known only at run time.
        return self.g.op("Gemm", x, weight, np.zeros(len(weight)) if bias is None else bias, transB=1)

    def per_feature(self, values: Array) -> Array:
        return values.reshape((1, -1, 1, 1) if self.is_planar else (1, -1))

    def packed(self, x: Tensor) -> Tensor:
        """From [steps, batch, features], or [batch, steps, features] where the layer has its batch first."""
        steps, batch = (2, 1) if self.is_batch_first else (1, 2)
        stacked = self.g.reshape(x, (1, *x.shape))
        if self.is_planar:
            return permute_into(self.g, stacked, (0, steps, 3, batch), (1, -1, 1, self.batch))
        return permute_into(self.g, stacked, (0, batch, steps, 3), (self.batch, -1))

    def unpacked(self, parts: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        """The reverse, for a list of steps."""
        joined, count = self.g.concat(parts, 1), len(parts)
        if self.is_planar:
            stacked, steps, batch, features = self.g.reshape(joined, (1, count, -1, self.batch)), 1, 3, 2
        else:
            stacked, steps, batch, features = self.g.reshape(joined, (1, self.batch, count, -1)), 2, 1, 3
        order = (batch, steps) if self.is_batch_first else (steps, batch)
        return permute_into(self.g, stacked, (0, *order, features), shape)

    def projected(self, x: Tensor, weight: Array, bias: Array) -> list[Tensor]:
        """x @ weight + bias in one operator, cut into steps."""
        g, shape = self.g, (*x.shape[:2], len(weight))
        if self.is_planar:
            planes = self.dense(g.transpose(g.reshape(x, (1, *x.shape)), (0, 3, 1, 2)), weight, bias)
            steps, batch = (3, 2) if self.is_batch_first else (2, 3)
            sequence = permute_into(g, planes, (0, steps, 1, batch), (1, -1, 1, self.batch))
        else:
            sequence = self.packed(g.reshape(self.dense(g.reshape(x, (-1, x.shape[2])), weight, bias), shape))
        return pieces(g, sequence, 1, self.steps)


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Weights hold their gates in ONNX's order: z r h, or i o f c."""

    op: Op
    layout: _Layout
    weight: Array
    recurrence: Array
    input_bias: Array
    state_bias: Array
    peepholes: Array | None
    activations: list[Activation]

    def inputs(self) -> list[tuple[Tensor, ...]]:
        """What the input adds to the gates, for each step."""
        x, size = self.op.inputs[0], self.recurrence.shape[1]
        bias = self.input_bias + self.state_bias
        if self.op.type != "GRU":
            return list(zip(self.layout.projected(x, self.weight, bias)))
        gates = self.layout.projected(x, self._gate_rows(self.weight), self._gate_rows(bias))
        candidate_bias = self.input_bias if self.op.attrs.get("linear_before_reset") else bias
        return list(zip(gates, self.layout.projected(x, self.weight[2 * size :], candidate_bias[2 * size :])))

    def step(self, inputs: tuple[Tensor, ...], states: list[_CellState]) -> list[Tensor]:
        if self.op.type == "LSTM":
            return self._lstm(inputs[0], *states)
        if self.op.type == "GRU":
            return [self._gru(inputs[0], inputs[1], states[0])]
        return [self._activate(0, self._with_state(inputs[0], states[0], self.recurrence))]

    def _lstm(self, x: Tensor, hidden: _CellState, cell: _CellState) -> list[Tensor]:
        g = self.layout.g

        def gate(index: int, seen: _CellState) -> Tensor:
            if self.peepholes is None or seen is None:
                return self._activate(0, sums[index])
            peephole = self.layout.per_feature(np.split(self.peepholes, 3)[index])
            return self._activate(0, g.add(sums[index], g.mul(seen, peephole)))

        sums = pieces(g, self._with_state(x, hidden, self.recurrence), 1, 4)
        admit = gate(0, cell)
        new_cell = g.mul(admit, self._activate(1, sums[3]))
        if cell:
            keep = g.minus(1, admit) if self.op.attrs.get("input_forget") else gate(2, cell)
            new_cell = g.add(g.mul(keep, cell), new_cell)
        return [g.mul(gate(1, new_cell), self.activations[2].apply(g, new_cell)), new_cell]

    def _gru(self, gate_input: Tensor, candidate: Tensor, hidden: _CellState) -> Tensor:
        g, size = self.layout.g, self.recurrence.shape[1]
        gates = self._activate(0, self._with_state(gate_input, hidden, self._gate_recurrence))
        keep, reset, *rest = pieces(g, gates, 1, gates.shape[1] // size)
        recurrence, bias = self.recurrence[2 * size :], self.state_bias[2 * size :]
        if self.op.attrs.get("linear_before_reset"):
            recalled = self.layout.dense(hidden, recurrence, bias) if hidden else self.layout.per_feature(bias)
            candidate = g.add(candidate, g.mul(reset, recalled))
        elif hidden:
            candidate = self._with_state(candidate, g.mul(reset, hidden), recurrence)
        candidate = self._activate(1, candidate)
        if hidden and not self.layout.is_planar:
            change = g.minus(hidden, candidate) if hidden.is_constant else g.op("Sub", hidden, candidate)
            return g.add(candidate, g.mul(keep, change))
        admitted = g.mul(rest[0] if rest else g.minus(1, keep), candidate)
        return g.add(admitted, g.mul(keep, hidden)) if hidden else admitted

    @cached_property
    def _gate_recurrence(self) -> Array:
        return self._gate_rows(self.recurrence)

    def _gate_rows(self, rows: Array) -> Array:
        """A GRU's z and r. Since 1 - Sigmoid(s) = Sigmoid(-s), a third gate gives 1 - z without a subtraction."""
        keep, reset, _ = np.split(rows, 3)
        has_third = self.layout.is_planar and self.activations[0].name == "Sigmoid"
        return np.concatenate([keep, reset, -keep] if has_third else [keep, reset])

    def _with_state(self, x: Tensor, state: _CellState, recurrence: Array) -> Tensor:
        return self.layout.g.add(x, self.layout.dense(state, recurrence)) if state else x

    def _activate(self, index: int, x: Tensor) -> Tensor:
        g, limit = self.layout.g, self.op.attrs.get("clip")
        return self.activations[index].apply(g, g.op("Clip", x, min=-limit, max=limit) if limit else x)


def _unroll(op: Op, layout: _Layout) -> list[Tensor]:
    require(op.inputs[0].size, "the tensor is empty")
    require(layout.steps <= MAX_STEPS, f"it has {layout.steps:,} steps, and more than {MAX_STEPS} make a huge graph")
    g, cells, masks = layout.g, list(_cells(op, layout)), _masks(op, layout)
    slots = (5, 6) if op.type == "LSTM" else (5,)
    starts = [_initial_states(op.input(slot), layout, len(cells)) for slot in slots]
    sequences, finals = [], []
    for direction, cell in enumerate(cells):
        states = [start[direction] for start in starts]
        inputs, outputs, latest = cell.inputs(), {}, []
        is_backward = direction == 1 or op.attrs["direction"] == "reverse"
        for step in reversed(range(layout.steps)) if is_backward else range(layout.steps):
            latest = cell.step(inputs[step], states)
            if masks:
                latest = [g.mul(state, masks[step]) for state in latest]
            outputs[step] = latest[0]
            if masks:  # past the end of its sequence, a state stays as it was
                idle = g.minus(1, masks[step])
                latest = [g.add(new, g.mul(old, idle)) if old else new for new, old in zip(latest, states)]
            states = list(latest)
        sequences.append([outputs[step] for step in range(layout.steps)])
        # ONNX Runtime ends an empty sequence with zeros.
        finals.append([g.mul(state, masks[0]) for state in latest] if masks else latest)
    results = [[part for step in zip(*sequences) for part in step], *map(list, zip(*finals))]
    named = [parts for parts, name in zip(results, op.node.outputs) if name]
    return [layout.unpacked(parts, tensor.shape) for parts, tensor in zip(named, op.outputs)]


def _cells(op: Op, layout: _Layout) -> Iterator[_Cell]:
    constants = [op.input(slot) for slot in (1, 2, 3, 7)]
    require(all(one is None or one.is_constant for one in constants), "its weights are computed at run time")
    weight, recurrence = op.inputs[1].value, op.inputs[2].value
    bias, peepholes = (one.value if one else None for one in constants[2:])
    for index, activations in enumerate(recurrent_activations(op, len(weight))):
        biases = np.zeros((2, weight.shape[1]), weight.dtype) if bias is None else bias[index].reshape(2, -1)
        own_peepholes = None if peepholes is None else peepholes[index]
        yield _Cell(op, layout, weight[index], recurrence[index], biases[0], biases[1], own_peepholes, activations)


def _initial_states(given: Tensor | None, layout: _Layout, directions: int) -> list[_CellState]:
    if given is None or (given.is_constant and not given.value.any()):
        return [None] * directions
    return list(pieces(layout.g, layout.packed(given), 1, directions))


def _masks(op: Op, layout: _Layout) -> list[Tensor]:
    """For each step, 1 for the sequences that are still running and 0 for the rest. Empty when all run to the end."""
    g, lengths = layout.g, op.input(4)
    if lengths is None or (lengths.is_constant and (lengths.value == layout.steps).all()):
        return []
    real = g.cast(lengths, op.inputs[0].dtype)
    column = g.reshape(real, (1, 1, 1, -1) if layout.is_planar else (-1, 1))
    left = g.add(column, layout.per_feature(-np.arange(layout.steps, dtype=float)))
    return pieces(g, g.op("Clip", left, min=0, max=1), 1, layout.steps)


@rewrite(*sorted(RECURRENT), grade=Grade.ROUNDING)
def recurrent_forwards(op: Op, g: Builder) -> list[Tensor]:
    """A backward layer = a forward one on the reversed sequence; both ways = one forward layer, twice as wide"""
    return _forwards(op, g, lambda layer: list(layer.outputs))


@rewrite(*sorted(RECURRENT), grade=Grade.ROUNDING)
def unroll_both_ways_at_once(op: Op, g: Builder) -> list[Tensor]:
    """A narrow two-way layer = one forward layer, twice as wide, unrolled to Convs; that takes half the nodes"""
    require(op.attrs["direction"] == "bidirectional", "it runs one way")
    return _forwards(op, g, lambda layer: unroll_to_conv(layer, g))


@rewrite(*sorted(RECURRENT), grade=Grade.EXACT)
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
