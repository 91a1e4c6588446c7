"""A Graph back to ONNX, with every known shape stored, as the vendors' importers need."""

import itertools
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from npufit.errors import InputError
from npufit.files import atomic_write, check_destination
from npufit.graph import wire
from npufit.graph.node import Array
from npufit.graph.runtime import ir_version_for
from npufit.graph.storage import Storage
from npufit.graph.structure import Graph

MAX_SINGLE_FILE_BYTES = 2**31 - 2**24  # protobuf reads no message above 2 GiB
_PAGE = 4096
WRITER = "npufit"  # the metadata key by which a command knows the models that it wrote


def to_proto(graph: Graph) -> onnx.ModelProto:
    model, large = without_large_weights(graph)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in large.items())
    return model


def save(graph: Graph, path: Path, *, edit: Callable[[onnx.ModelProto], None] | None = None) -> int:
    """Write one file, or above 2 GiB a model and a new data file beside it. Returns the number of bytes."""
    check_destination(path, graph.source.files)
    model, large = without_large_weights(graph)
    if edit:
        edit(model)
    tensors = [
        (
            onnx.TensorProto(name=name, data_type=graph.types[name].element, dims=array.shape),
            np.ascontiguousarray(array).data.cast("B"),
        )
        for name, array in large.items()
    ]
    if model.ByteSize() + sum(len(raw) for _, raw in tensors) <= MAX_SINGLE_FILE_BYTES:
        with atomic_write(path) as stream:
            parts = wire.serialize(model, tensors)
            stream.writelines(parts)
        return sum(map(len, parts))
    names = (path.with_name(f"{path.name}{f'.{serial}' if serial else ''}.data") for serial in itertools.count())
    data_path = next(name for name in names if not name.exists())
    with atomic_write(path) as stream, atomic_write(data_path) as data:
        for header, raw in tensors:
            data.write(bytes(-data.tell() % _PAGE))
            header.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", data_path.name), ("offset", data.tell()), ("length", len(raw))):
                header.external_data.add(key=key, value=str(value))
            data.write(raw)
            model.graph.initializer.append(header)
        stream.write(model.SerializeToString())
        stream.flush()
        return model.ByteSize() + data.tell()


def saved_bytes(graph: Graph) -> int:
    """What `save` would write, but for some bytes of framing."""
    model, large = without_large_weights(graph)
    return model.ByteSize() + sum(array.nbytes for array in large.values())


def given_bytes(graph: Graph) -> int:
    """The size of the files that it was read from, or would have."""
    return sum(file.stat().st_size for file in graph.source.files if file.is_file()) or saved_bytes(graph)


def without_large_weights(
    graph: Graph, *, store_shapes: bool = True, omitted: Collection[str] = ()
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model, and apart from it the weights that are too large to copy lightly. Those `omitted` are in neither."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.source.header)
    model.ir_version = max(model.ir_version, ir_version_for(graph.opset))
    model.opset_import.extend(helper.make_opsetid(*opset) for opset in graph.opsets.items())
    body = model.graph
    body.name = body.name or "model"
    stated = {value.name: value for value in (*graph.source.header.graph.input, *graph.source.header.graph.output)}
    del body.input[:], body.output[:]
    body.input.extend(_value_info(graph, name, stated.get(name)) for name in graph.inputs)
    body.output.extend(_value_info(graph, name, stated.get(name)) for name in graph.outputs)
    body.node.extend(node.to_proto() for node in graph.nodes)
    # ONNX infers the wrong shape for NonZero of a scalar, so a model that tells it of the scalar does not load.
    has_scalar_nonzero = any(node.op == "NonZero" and graph.type(node.inputs[0]).dims == () for node in graph.nodes)
    if store_shapes and not has_scalar_nonzero:
        inner = (name for node in graph.nodes for name in node.outputs if name and name not in graph.output_set)
        body.value_info.extend(_value_info(graph, name, None) for name in inner if graph.types[name].element)
        if graph.source.is_verbatim:
            undo_tidying(graph, model)
    large = {}
    for name, weight in graph.weights.items():
        if name in omitted or not graph.is_used(name):
            continue
        if isinstance(weight.content, onnx.TensorProto):
            body.initializer.append(weight.content)
            body.initializer[-1].name = name
        elif weight.content.nbytes >= wire.LARGE_WEIGHT_BYTES and weight.content.dtype.isbuiltin == 1:
            large[name] = weight.content
        else:
            body.initializer.append(numpy_helper.from_array(weight.content, name))
    return model, large


def undo_tidying(graph: Graph, model: onnx.ModelProto) -> None:
    """List the weights as inputs, and store the shapes, just as the user's file does. Compilers answer otherwise."""
    body, source = model.graph, graph.source
    overridable = (name for name in source.listed_weights if name in source.overridable_weights)
    listed = (name for name in overridable if name in graph.weights and graph.is_used(name))
    body.input.extend(helper.make_value_info(name, graph.types[name].to_proto()) for name in listed)
    if source.stored_shapes is not None:
        stated = source.stored_shapes & source.declared.keys()
        stored = [info.name for info in body.value_info if info.name in stated]
        del body.value_info[:]
        body.value_info.extend(helper.make_value_info(name, source.declared[name].to_proto()) for name in stored)


def _value_info(graph: Graph, name: str, stated: onnx.ValueInfoProto | None) -> onnx.ValueInfoProto:
    """A tensor's type. What inference leaves open keeps the user's own wording, such as a symbolic dimension."""
    known, info = graph.type(name), onnx.ValueInfoProto(name=name)
    if stated is not None:
        info.CopyFrom(stated)
    if name in graph.source.disputed:
        known = known.without_sizes()
    dims = info.type.tensor_type.shape.dim
    if dims and known.dims is not None and len(dims) == len(known.dims):
        for dim, size in zip(dims, known.dims):
            if size is not None:
                dim.dim_value = size
    elif known.dims is not None or (not info.HasField("type") and (known.element or known.container)):
        info.type.CopyFrom(known.to_proto())
    return info


def mark(model: onnx.ModelProto, key: str, value: str) -> None:
    entry = next((entry for entry in model.metadata_props if entry.key == key), None)
    (entry or model.metadata_props.add(key=key)).value = value


def is_marked(path: Path, key: str = WRITER) -> bool:
    try:
        return path.is_file() and any(entry.key == key for entry in Storage(path).read_model(path).metadata_props)
    except InputError:
        return False
