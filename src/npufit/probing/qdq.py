"""Puts a small float case between Q and DQ nodes, as a static quantiser would on the case's own data."""

from dataclasses import replace

import numpy as np

from npufit.graph import Array, Graph, Node, Op, QuantParams, Weight
from npufit.graph.op_types import MOVES, PRODUCTS
from npufit.numerics.reference import Feeds
from npufit.rewrites.weight_grids import bias_grid

_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization", "InstanceNormalization", "LayerNormalization")
_PER_AXIS_FROM_OPSET = 13


def quantized(graph: Graph, values: Feeds, code_type: str, *, per_channel: bool) -> tuple[Graph, Feeds]:
    """`values` holds every run-time tensor. The inputs come back on their grids, so that no rounding is a tie."""
    wrapper = _Wrapper(graph, values, np.dtype(code_type), per_channel and graph.opset >= _PER_AXIS_FROM_OPSET)
    for name in graph.inputs:
        wrapper.activation(name)
    for op in graph.ops():
        wrapper.operator(op)
    outputs = [wrapper.renames.get(name, name) for name in graph.outputs]
    feeds = {name: values[name] for name in graph.inputs}
    feeds |= {
        name: grid.dequantize(grid.quantize(feeds[name])) for name, grid in wrapper.grids.items() if name in feeds
    }
    return Graph(wrapper.nodes, graph.inputs, outputs, wrapper.weights, graph.opsets), feeds


class _Wrapper:
    def __init__(self, graph: Graph, values: Feeds, dtype: np.dtype[np.integer], per_channel: bool) -> None:
        self._values, self._dtype, self._per_channel = values, dtype, per_channel
        self.nodes: list[Node] = []
        self.weights = dict(graph.weights)
        self.grids: dict[str, QuantParams] = {}
        self.renames: dict[str, str] = {}

    def activation(self, name: str, inherited: QuantParams | None = None) -> None:
        if self._values[name].dtype.kind == "f":
            self._dequantize(name, inherited or self._covering(self._values[name]), is_constant=False)

    def operator(self, op: Op) -> None:
        for slot, tensor in enumerate(op.slots):
            # The running statistics of BatchNormalization stay in float.
            if tensor and tensor.is_constant and tensor.is_float and (slot < 3 or op.type != "BatchNormalization"):
                grid = self._constant_grid(op, slot, tensor.value)
                self.weights[f"{tensor.name}_q"] = Weight(grid.quantize(tensor.value))
                self._dequantize(tensor.name, grid, is_constant=True)
        self.nodes.append(replace(op.node, inputs=tuple(self.renames.get(name, name) for name in op.node.inputs)))
        keeps_grid = op.type in MOVES or op.type == "TopK" or (op.type == "Resize" and op.attrs["mode"] != "cubic")
        for tensor in op.outputs:
            self.activation(tensor.name, self.grids.get(op.inputs[0].name) if keeps_grid else None)

    def _constant_grid(self, op: Op, slot: int, value: Array) -> QuantParams:
        if slot == 2 and op.type in _WITH_BIAS:
            data, weight = (self.grids[tensor.name] for tensor in op.inputs[:2])
            return bias_grid(data, weight)
        if slot != 1 or op.type not in PRODUCTS:
            return self._covering(value)
        axis = 0 if op.type == "Conv" and self._per_channel and len(value) > 1 else None
        peak = np.abs(value).max() if axis is None else np.abs(value).reshape(len(value), -1).max(axis=1)
        scale = np.asarray(np.maximum(peak, 1e-2) / 127, np.float32)
        return QuantParams(scale, np.zeros(scale.shape, np.int8), axis)

    def _covering(self, value: Array) -> QuantParams:
        return QuantParams.covering(float(value.min()), float(value.max()), self._dtype)

    def _dequantize(self, name: str, grid: QuantParams, *, is_constant: bool) -> None:
        scale, zero, codes, real = (f"{name}_{suffix}" for suffix in ("scale", "zero", "q", "dq"))
        self.weights |= {scale: Weight(grid.scale), zero: Weight(grid.zero_point)}
        if not is_constant:
            self.nodes.append(Node.make(f"{name}_Q", "QuantizeLinear", [name, scale, zero], [codes]))
        attributes = {} if grid.axis is None else {"axis": grid.axis}
        self.nodes.append(Node.make(f"{name}_DQ", "DequantizeLinear", [codes, scale, zero], [real], attributes))
        self.grids[name], self.renames[name] = grid, real
