"""MobileNet v1 and v2 as Keras builds them, quantised, with weights of zeros. Only their shapes matter."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_V1 = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
# Expansion, channels, repeats and stride.
_V2 = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]


class Network:
    def __init__(self, per_channel):
        self.per_channel, self.nodes, self.weights = per_channel, [], []
        self.grid = [self.constant(np.float32(0.1)), self.constant(np.int8(0))]

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def quantized(self, op, *inputs, **attributes):
        codes = self.node("QuantizeLinear", self.node(op, *inputs, **attributes), *self.grid)
        return self.node("DequantizeLinear", codes, *self.grid)

    def weight(self, shape, dtype):
        each = shape[:1] if self.per_channel else ()
        parts = np.zeros(shape, dtype), np.full(each, 0.1 if dtype is np.int8 else 0.01, "f"), np.zeros(each, dtype)
        return self.node("DequantizeLinear", *map(self.constant, parts), axis=0)

    def conv(self, x, inputs, outputs, kernel=1, stride=1, group=1):
        weights = self.weight((outputs, inputs // group, kernel, kernel), np.int8), self.weight((outputs,), np.int32)
        return self.quantized("Conv", x, *weights, strides=[stride] * 2, pads=[kernel // 2] * 4, group=group)


def _by_eight(channels):
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 * (rounded < 0.9 * channels)


def mobilenet(version, width, size, classes, *, colours=3, per_channel=True):
    net = Network(per_channel)
    channels = int(32 * width) if version == 1 else _by_eight(32 * width)
    x = net.conv(net.node("DequantizeLinear", "x", *net.grid), colours, channels, 3, 2)
    for outputs, stride in _V1 if version == 1 else ():
        x = net.conv(net.conv(x, channels, channels, 3, stride, channels), channels, int(outputs * width))
        channels = int(outputs * width)
    for expansion, wanted, repeats, first_stride in _V2 if version == 2 else ():
        for stride in [first_stride] + [1] * (repeats - 1):
            inner, outputs = channels * expansion, _by_eight(int(wanted * width))
            y = net.conv(x, channels, inner) if expansion > 1 else x
            y = net.conv(net.conv(y, inner, inner, 3, stride, inner), inner, outputs)
            x, channels = net.quantized("Add", x, y) if (stride, outputs) == (1, channels) else y, outputs
    if version == 2:
        x, channels = net.conv(x, channels, last := _by_eight(1280 * max(1, width))), last
    x = net.quantized("Flatten", net.quantized("GlobalAveragePool", x))
    x = net.quantized("Gemm", x, net.weight((classes, channels), np.int8), net.weight((classes,), np.int32), transB=1)
    output = helper.make_tensor_value_info(net.quantized("Softmax", x), TensorProto.FLOAT, [1, classes])
    image = helper.make_tensor_value_info("x", TensorProto.INT8, [1, colours, size, size])
    graph = helper.make_graph(net.nodes, "mobilenet", [image], [output], net.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
