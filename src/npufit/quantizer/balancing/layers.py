"""The operators whose constants can take in a change of their channels: products with weights, and normalisations."""

from dataclasses import dataclass

import numpy as np

from npufit.graph import Array, Node, Op, Tensor
from npufit.graph.op_types import PRODUCTS
from npufit.quantizer.balancing.editing import GraphEdit, NewOp

GAIN, WEIGHT, BIAS = 1, 1, 2  # positions among a node's inputs
RMS_NORMS = ("RMSNormalization", "SimplifiedLayerNormalization")
LAYER_NORMS = ("LayerNormalization", *RMS_NORMS)
_CHANNEL_NORMS = ("InstanceNormalization", "BatchNormalization", "GroupNormalization")


@dataclass(frozen=True)
class Linear:
    """A Conv, ConvTranspose, Gemm or MatMul with constant weights. Operand and result have channels on `axis`."""

    op: Op
    axis: int
    groups: int

    @property
    def outputs(self) -> int:
        return self.op.output.shape[self.axis]

    @property
    def sees_only_its_operand(self) -> bool:
        """Whether every weight meets a value of the operand at every place, so that a bias can undo an offset."""
        return self.op.type != "ConvTranspose" and not any(self.op.attrs.get("pads", ()))

    def blocks(self, weight: Array) -> Array:
        """The weights as [groups, outputs, inputs, taps]."""
        if self._has_outputs_first:
            return weight.reshape(self.groups, len(weight) // self.groups, weight.shape[1], -1)
        return weight.reshape(self.groups, len(weight) // self.groups, weight.shape[1], -1).swapaxes(1, 2)

    def stored(self, blocks: Array) -> Array:
        """The inverse of `blocks`."""
        return (blocks if self._has_outputs_first else blocks.swapaxes(1, 2)).reshape(self.op.inputs[WEIGHT].shape)

    def weights(self, edit: GraphEdit) -> Array:
        return self.blocks(np.asarray(edit.constant(self.op.node, WEIGHT)))

    def set_weights(self, edit: GraphEdit, blocks: Array) -> None:
        edit.set_constant(self.op.node, WEIGHT, self.stored(blocks))

    def add_to_result(self, edit: GraphEdit, offsets: Array) -> None:
        """Adds to the bias. A MatMul has it in the Add after it, whose operand then lacks it."""
        place = (self.op.node, BIAS) if self.op.type != "MatMul" else bias_of_matmul(self.op)
        if place is None:
            edit.put_after(self.op.node, [NewOp("Add", [offsets])])
            return
        if self.op.type == "MatMul":
            edit.mark_changed(self.op.output.name)
        bias = edit.constant(*place)
        edit.set_constant(*place, offsets if bias is None else bias + offsets)

    def response(self, edit: GraphEdit, offsets: Array) -> Array:
        """What an offset of each input channel adds to each output channel."""
        summed = self.weights(edit).sum(3, dtype=np.float64)
        return np.asarray(summed @ offsets.reshape(self.groups, -1, 1)).reshape(-1)

    @property
    def _has_outputs_first(self) -> bool:
        return self.op.type == "Conv" or bool(self.op.attrs.get("transB"))


def linear(op: Op) -> Linear | None:
    if op.type not in PRODUCTS or not is_plain(op) or op.variables != [op.inputs[0]]:
        return None
    if "Conv" in op.type:
        return Linear(op, 1, op.attrs["group"])
    if op.type == "Gemm":
        has_row = all(bias.shape[-1:] == (bias.size,) == op.output.shape[1:] for bias in op.inputs[BIAS:])
        is_usual = has_row and (op.attrs["alpha"], op.attrs["beta"], op.attrs["transA"]) == (1, 1, 0)
        return Linear(op, 1, 1) if is_usual else None
    return Linear(op, op.output.rank - 1, 1) if op.inputs[WEIGHT].rank == 2 else None


def shares_weights(op: Op) -> bool:
    """Whether others read its weights too, as in an unrolled GRU. Changing them would store a copy for each."""
    weights = op.input(WEIGHT) if op.type in PRODUCTS else None
    return bool(weights and weights.is_constant and op.graph.reader_count(weights.name) > 1)


def bias_of_matmul(op: Op) -> tuple[Node, int] | None:
    """The Add that alone reads a MatMul's result, with the position of its row of constants."""
    add = op.only_consumer
    if add and add.type == "Add" and len(add.variables) == 1 and is_plain(add):
        position = constant_position(add)
        if add.inputs[position].shape[-1:] == (add.inputs[position].size,) == op.output.shape[-1:]:
            return add.node, position
    return None


def gain_axis(op: Op) -> int | None:
    """The axis along which a normalisation has a constant gain for each channel."""
    if op.type not in (*LAYER_NORMS, *_CHANNEL_NORMS) or not is_plain(op) or len(op.outputs) > 1:
        return None
    axis = op.output.rank - 1 if op.type in LAYER_NORMS else 1
    has_rows = all(one.shape == op.output.shape[axis : axis + 1] for one in op.inputs[GAIN:])
    return axis if has_rows and op.variables == [op.inputs[0]] else None


def is_plain(op: Op) -> bool:
    """Whether it makes float32 tensors, with settings and shapes that are known and nothing empty."""
    is_sized = all(tensor.type.size for tensor in (*op.inputs, *op.outputs))
    is_set = all(tensor.is_constant for tensor in op.parameter_inputs.values())
    return is_sized and is_set and not op.node.domain and all(one.type.dtype == "float32" for one in op.outputs)


def constant_position(op: Op) -> int:
    """Of an operator with two operands, one of them constant."""
    return int(op.inputs[1].is_constant)


def aligned(tensor: Tensor, rank: int) -> tuple[int, ...]:
    """Its shape as broadcasting sees it."""
    return (1,) * (rank - tensor.rank) + tensor.shape


def along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape([-1 if one == axis else 1 for one in range(rank)])
