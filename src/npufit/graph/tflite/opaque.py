"""The one node that stands for an operator that ONNX cannot express: custom, Flex or not covered."""

import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from flatbuffers import flexbuffers
from onnx import TensorProto, helper

from npufit.graph.imported import OPAQUE_DOMAIN
from npufit.graph.node import Node, TensorType
from npufit.graph.tflite.reading import StoredOperator, StoredTensor
from npufit.graph.tflite.writing import FLOAT, Value, Writer

_DETECTION = "TFLite_Detection_PostProcess"


def type_of(tensor: StoredTensor) -> TensorType:
    """In real values. A complex tensor has a last axis of 2, and one of a type that ONNX lacks counts as bytes."""
    # Converters mark the batch as free, and it counts as 1.
    dims = tuple(
        None if free < 0 and axis else size for axis, (size, free) in enumerate(zip(tensor.shape, tensor.signature))
    )
    if tensor.type == "complex64":
        return TensorType(TensorProto.FLOAT, (*dims, 2))
    if tensor.dtype is None:
        return TensorType(TensorProto.STRING if tensor.type == "string" else TensorProto.UINT8, dims)
    return TensorType(helper.np_dtype_to_tensor_dtype(FLOAT if tensor.quant else tensor.dtype), dims)


def add_opaque(
    w: Writer, stored: StoredOperator, inputs: Sequence[Value | None], declared: dict[str, TensorType], *, resized: bool
) -> list[Value]:
    """Its operands and results have the file's layout. `resized` says that the file's stored sizes may not hold."""
    operands = [w.filed(x) if x else None for x in inputs]
    types = [type_of(tensor) for tensor in stored.outputs] or [TensorType(TensorProto.BOOL, ())]
    if resized:
        types = [known.without_sizes() for known in types]
    elif stored.type in _SIZED_BY_DATA:
        types = [_without_free_sizes(known, tensor) for known, tensor in zip(types, stored.outputs)]
    attributes: dict[str, Any] = {key: value for key, value in stored.options.items() if isinstance(value, int | float)}
    if stored.custom_options:
        attributes["custom_options"] = np.frombuffer(stored.custom_options, np.uint8)
    if stored.type == _DETECTION and len(types) == 4 and operands and operands[0] and operands[0].rank:
        types = _detections(stored.custom_options, operands[0].dims[0])
    names = [w.name_of(x) if x else "" for x in operands]
    name = w.own_name(stored.type)
    outputs = [w.fresh(f"{name}_out") for _ in types]
    declared.update(zip(outputs, types))
    w.graph.opsets[OPAQUE_DOMAIN] = 1
    w.add(Node.make(name, re.sub(r"\W", "_", stored.type), names, outputs, attributes, domain=OPAQUE_DOMAIN))
    return [w.value(output) for output in outputs[: len(stored.outputs)]]


_SIZED_BY_DATA = frozenset({"WHERE", "UNIQUE", "RANGE", "SEGMENT_SUM", "GATHER", "GATHER_ND", "SLICE", "STRIDED_SLICE"})


def _without_free_sizes(known: TensorType, tensor: StoredTensor) -> TensorType:
    """Here a free first axis is no batch."""
    return known._replace(dims=(None, *known.dims[1:])) if known.dims and tensor.signature[:1] == (-1,) else known


def _detections(options: bytes, batch: int | None) -> list[TensorType]:
    """Boxes, classes, scores and their number. Files often store no shapes for them, since the kernel sets those."""
    try:
        settings = flexbuffers.GetRoot(options).AsMap
        count = settings["max_detections"].AsInt * settings["max_classes_per_detection"].AsInt
    except (KeyError, TypeError, IndexError, ValueError, OverflowError, struct.error) as error:
        raise ValueError("its options cannot be read") from error
    if not 0 <= count < 2**31:
        raise ValueError(f"it gives {count} detections")
    shapes = ((batch, count, 4), (batch, count), (batch, count), (1,))
    return [TensorType(TensorProto.FLOAT, shape) for shape in shapes]
