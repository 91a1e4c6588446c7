"""Builds small TFLite files with the schema's object API."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6 = 1, 2, 3


@dataclass
class File:
    """f = File(); x = f.input([1, 8, 8, 3]); y = f.op("RELU", x); f.save(path, y)

    Tensors are their indices. An operand may also be an array, a list of int32, or None.
    """

    tensors: list[Any] = field(default_factory=list)
    operators: list[Any] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    model: Any = field(default_factory=lambda: schema.ModelT(version=3, operatorCodes=[], buffers=[schema.BufferT()]))
    bodies: list[Any] = field(default_factory=list)

    def tensor(self, shape=(), dtype="float32", scale=None, zero=0, axis=0, name=None, **fields) -> int:
        index = len(self.tensors)
        name = f"t{index}" if name is None else name
        kind = getattr(schema.TensorType, str(dtype).upper())
        self.tensors.append(schema.TensorT(shape=list(shape), type=kind, name=name, **fields))
        if scale is not None:
            scales = np.atleast_1d(np.float32(scale))
            zeros = np.full(scales.shape, zero, np.int64)
            self.tensors[index].quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=zeros, quantizedDimension=axis
            )
        return index

    def input(self, shape, dtype="float32", **fields) -> int:
        self.inputs.append(self.tensor(shape, dtype, **fields))
        return self.inputs[-1]

    def constant(self, values, shape=None, dtype=None, **fields) -> int:
        array = values if isinstance(values, np.ndarray | np.generic) else np.array(values, np.int32)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        shape = array.shape if shape is None else shape
        return self.tensor(shape, dtype or array.dtype, buffer=len(self.model.buffers) - 1, **fields)

    def op(self, kind: str, *operands, out=None, options: str | None = None, custom: bytes = b"", **settings):
        """`options` is the table's name without "Options". `out` is one tensor or several; by default a new one of
        the type and scale of the first operand that is a tensor. A `kind` that is not built in is a custom code."""
        inputs = [-1 if one is None else one if type(one) is int else self.constant(one) for one in operands]
        if out is None:
            like = self.tensors[next(one for one in operands if type(one) is int)]
            out = self.tensor()
            self.tensors[out].type, self.tensors[out].quantization = like.type, like.quantization
        number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number)
        code.version = 2 if kind == "BROADCAST_TO" else 1  # the oldest that LiteRT has
        code.customCode = kind if number == schema.BuiltinOperator.CUSTOM else None
        self.model.operatorCodes.append(code)
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, [out] if type(out) is int else list(out))
        if options:
            table, union = getattr(schema, f"{options}OptionsT")(**settings), f"{options}Options"
            if hasattr(schema.BuiltinOptions, union):
                operator.builtinOptionsType, operator.builtinOptions = getattr(schema.BuiltinOptions, union), table
            else:
                operator.builtinOptions2Type, operator.builtinOptions2 = getattr(schema.BuiltinOptions2, union), table
        operator.customOptions = list(custom) or None
        self.operators.append(operator)
        return out

    def conv(self, x: int, weight, bias=None, *, out=None, stride=1, padding=SAME, activation=0) -> int:
        """`weight` is OHWI."""
        if bias is None:
            shape = self.tensors[weight].shape if type(weight) is int else weight.shape
            is_float = self.tensors[x].type == schema.TensorType.FLOAT32
            bias = np.zeros(shape[0], np.float32 if is_float else np.int32)
        settings = {"strideH": stride, "strideW": stride, "padding": padding, "fusedActivationFunction": activation}
        return self.op("CONV_2D", x, weight, bias, out=out, options="Conv2D", **settings)

    def subgraph(self, *outputs: int) -> Any:
        return schema.SubGraphT(self.tensors, self.inputs, list(outputs), self.operators)

    def content(self, *outputs: int) -> bytes:
        self.model.subgraphs = [self.subgraph(*outputs), *self.bodies]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, path: Path, *outputs: int) -> Path:
        path.write_bytes(self.content(*outputs))
        return path


def small_network(path: Path, *, integer: bool = False) -> Path:
    """image[1,8,8,3] > CONV_2D with RELU6 (conv) > MAX_POOL_2D (pool) > RESHAPE (flat) > FULLY_CONNECTED (scores)"""
    f, random = File(), np.random.default_rng(0)

    def held(scale: float, zero: int) -> dict[str, Any]:
        return {"dtype": "int8", "scale": scale, "zero": zero} if integer else {}

    def weight(*shape: int) -> int:
        values = random.integers(-127, 128, shape, np.int8)
        return f.constant(values, scale=1 / 400) if integer else f.constant(np.float32(values / 400))

    x = f.input([1, 8, 8, 3], name="image", **held(1 / 64, 0))
    out = f.tensor([1, 8, 8, 4], name="conv", **held(6 / 255, -128))
    x = f.conv(x, weight(4, 3, 3, 3), out=out, activation=RELU6)
    out = f.tensor([1, 4, 4, 4], name="pool", **held(6 / 255, -128))
    x = f.op("MAX_POOL_2D", x, out=out, options="Pool2D", strideH=2, strideW=2, filterHeight=2, filterWidth=2)
    x = f.op("RESHAPE", x, [1, 64], out=f.tensor([1, 64], name="flat", **held(6 / 255, -128)))
    out = f.tensor([1, 5], name="scores", **held(1 / 16, 0))
    return f.save(path, f.op("FULLY_CONNECTED", x, weight(5, 64), None, out=out, options="FullyConnected"))
