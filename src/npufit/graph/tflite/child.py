"""The process that runs LiteRT. It is started by its path, so that it loads nothing else of npufit."""

import os
import pickle
import sys
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def _part(content: bytes, fed: list[int], wanted: list[int], kept: list[int]) -> bytes:
    """The model with only these operators."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    main = model.subgraphs[0]
    main.operators, main.inputs, main.outputs = [main.operators[at] for at in kept], fed, wanted
    model.signatureDefs = None
    # LiteRT refuses a model that merely lists an operator that it lacks.
    operators = [operator for subgraph in model.subgraphs for operator in subgraph.operators or ()]
    codes = sorted({operator.opcodeIndex for operator in operators})
    for operator in operators:
        operator.opcodeIndex = codes.index(operator.opcodeIndex)
    model.operatorCodes = [model.operatorCodes[code] for code in codes]
    for tensor in main.tensors:
        if tensor.quantization and tensor.shape is not None and len(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 0
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data, buffer.offset, buffer.size = np.frombuffer(content, np.uint8, buffer.size, buffer.offset), 0, 0
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def run(
    content: bytes, feeds: dict[int, Any], wanted: list[int], kept: list[int] | None, is_reference: bool
) -> list[Any]:
    kernels = OpResolverType.BUILTIN_REF if is_reference else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(
        model_content=content if kept is None else _part(content, list(feeds), wanted, kept),
        num_threads=1,
        experimental_op_resolver_type=kernels,
        experimental_preserve_all_tensors=True,
    )
    for details in interpreter.get_input_details():
        if (shape := feeds[details["index"]].shape) != tuple(details["shape"]):
            interpreter.resize_tensor_input(details["index"], shape)
    interpreter.allocate_tensors()
    for index, array in feeds.items():
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    arrays = [np.asarray(interpreter.get_tensor(index)) for index in wanted]
    return [np.stack([one.real, one.imag], axis=-1) if one.dtype.kind == "c" else one for one in arrays]


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # whatever LiteRT prints stays out of the answer
        try:
            result: list[Any] | str = run(*pickle.load(sys.stdin.buffer))
        except Exception as error:  # its errors share no base class
            result = str(error) or type(error).__name__
        pickle.dump(result, answer)


if __name__ == "__main__":
    main()
