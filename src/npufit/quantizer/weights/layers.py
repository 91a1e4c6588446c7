"""A Conv, ConvTranspose, Gemm or MatMul as one matrix product for each group."""

import math
from dataclasses import dataclass

import numpy as np

from npufit.graph import Array, Op
from npufit.graph.op_types import PRODUCTS


@dataclass(frozen=True)
class WeightedLayer:
    """results[group, output, place] = matrix[group, output, column] @ operands[group, column, place]"""

    op: Op

    @staticmethod
    def fits(op: Op) -> bool:
        if op.type not in PRODUCTS or op.variables != [op.inputs[0]] or op.inputs[1].dtype != "float32":
            return False
        if not all(tensor.type.shape and tensor.size for tensor in (*op.inputs[:2], op.output)):
            return False
        return op.inputs[1].rank == 2 if op.type == "MatMul" else True

    @property
    def is_convolution(self) -> bool:
        return self.op.type in ("Conv", "ConvTranspose")

    @property
    def channel_axis(self) -> int:
        """Of its result."""
        return 1 if self.is_convolution else self.op.output.rank - 1

    @property
    def places(self) -> int:
        """How many values each output channel has."""
        return self.op.output.size // self.op.output.shape[self.channel_axis]

    @property
    def groups(self) -> int:
        return int(self.op.attrs["group"]) if self.is_convolution else 1

    @property
    def layout(self) -> tuple[str, int, int]:
        """Layers of one layout make the same matrix of the same weights."""
        return self.op.type, self.groups, self.op.attrs.get("transB", 0)

    @property
    def matrix(self) -> Array:
        weights = self.op.inputs[1].value
        if not self.is_convolution:
            return (weights if self.op.attrs.get("transB") else weights.T)[None]
        grouped = weights.reshape(self.groups, -1, *weights.shape[1:])
        grouped = grouped if self.op.type == "Conv" else grouped.swapaxes(1, 2)
        return grouped.reshape(*grouped.shape[:2], -1)

    def weights(self, matrix: Array) -> Array:
        """The inverse of `matrix`."""
        shape = self.op.inputs[1].shape
        if self.op.type == "ConvTranspose":
            matrix = matrix.reshape(*matrix.shape[:2], -1, *shape[2:]).swapaxes(1, 2)
        elif not self.is_convolution and not self.op.attrs.get("transB"):
            matrix = matrix[0].T
        return np.ascontiguousarray(matrix).reshape(shape)

    def operands(self, x: Array, places: Array) -> Array:
        """What the weights multiply at these places."""
        if not self.is_convolution:
            x = x.T if self.op.attrs.get("transA") else x
            return np.asarray(x.reshape(-1, x.shape[-1])[places].T[None] * np.float32(self.op.attrs.get("alpha", 1)))
        sources, is_inside = self._sources(places)
        taken = np.moveaxis(x, 1, 0).reshape(x.shape[1], -1).take(sources, 1)
        return np.asarray(taken if is_inside.all() else taken * is_inside).reshape(self.groups, -1, len(places))

    def results(self, y: Array, places: Array) -> Array:
        channels = np.moveaxis(y, self.channel_axis, 0).reshape(y.shape[self.channel_axis], -1)
        return channels.take(places, 1).reshape(self.groups, -1, len(places))

    def _sources(self, places: Array) -> tuple[Array, Array]:
        """For each tap of the kernel and each place, the index of the value under it, and whether there is one."""
        attrs, (batch, _, *sizes) = self.op.attrs, self.op.inputs[0].shape
        sources, *positions = np.unravel_index(places, (batch, *self.op.output.shape[2:]))
        taps = np.unravel_index(np.arange(math.prod(attrs["kernel_shape"])), attrs["kernel_shape"])
        is_inside = np.array(True)
        for axis, size in enumerate(sizes):
            offsets, stride = (
                taps[axis][:, None] * attrs["dilations"][axis] - attrs["pads"][axis],
                attrs["strides"][axis],
            )
            at, rest = (
                (positions[axis] * stride + offsets, 0)
                if self.op.type == "Conv"
                else divmod(positions[axis] - offsets, stride)
            )
            is_inside = is_inside & (at >= 0) & (at < size) & (rest == 0)
            sources = sources * size + at
        return sources * is_inside, is_inside
