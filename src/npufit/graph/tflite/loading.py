"""A TFLite file as a Graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import onnx

from npufit.errors import InputError
from npufit.graph.imported import Imported
from npufit.graph.node import Shape
from npufit.graph.structure import Graph
from npufit.graph.tflite import interpreter
from npufit.graph.tflite.conversion import Converter, unique_names
from npufit.graph.tflite.reading import FlatModel, StoredTensor


def load(path: Path, content: bytes, shapes: Mapping[str, Sequence[int]]) -> Graph:
    model = FlatModel(content, str(path))
    main = model.subgraph(0)
    if not main.outputs:
        raise model.damaged("it has no outputs")
    if len(set(main.inputs)) < len(main.inputs):
        raise model.damaged("it lists an input twice")
    names = unique_names(main)
    inputs = {names[tensor]: tensor for tensor in main.inputs}
    for name in shapes.keys() - inputs.keys():
        known = ", ".join(map(repr, inputs))
        raise InputError(f"--shape names {name!r}, but the model's inputs are {known}. Give one --shape each.")
    pinned = {name: _input_shape(name, tensor, shapes.get(name)) for name, tensor in inputs.items()}
    return _converted(path, model, pinned, onnx.ModelProto(), for_writing=False)


def _input_shape(name: str, tensor: StoredTensor, given: Sequence[int] | None) -> Shape:
    stated = "x".join("?" if size < 0 else str(size) for size in tensor.signature)
    if given is None:
        # Converters store a 1 for a free size. Any other is a size that the model's maker chose.
        if any(free < 0 and size == 1 for free, size in zip(tensor.signature[1:], tensor.shape[1:])):
            raise InputError(f"Input {name!r} has the shape {stated}. Give its sizes with --shape.")
        return tensor.shape
    if len(given) != len(tensor.shape) or any(size not in (-1, new) for size, new in zip(tensor.signature, given)):
        raise InputError(f"--shape {name!r} does not fit the model's {stated}. Only a ? can be chosen.")
    return tuple(given)


def _converted(
    path: Path, model: FlatModel, shapes: Mapping[str, Shape], header: onnx.ModelProto, *, for_writing: bool
) -> Graph:
    conversion = Converter(model, shapes, for_writing=for_writing)
    main, graph = model.subgraph(0), conversion.graph
    indices = {name: tensor.index for tensor, name in conversion.names.items()}
    indices.update((name, tensor.index) for name, tensor in zip(graph.outputs, main.outputs))
    imported = Imported(
        format="tflite",
        title="TFLite",
        file=path.absolute(),
        operators=conversion.operators,
        tensors=conversion.tensors,
        layout_nodes=frozenset(conversion.writer.layout_nodes),
        runtime="LiteRT",
        run=partial(interpreter.run, model, indices),
        for_writing=None if for_writing else cache(partial(_converted, path, model, shapes, header, for_writing=True)),
    )
    resized = tuple(name for name, tensor in zip(graph.inputs, main.inputs) if shapes[name] != tensor.shape)
    notes = () if for_writing else _notes(model)  # they are of the file, and not of what is made of it
    graph.source = replace(
        graph.source,
        header=header,
        files=(path.absolute(),),
        notes=notes,
        imported=imported,
        pinned_inputs=resized,
    )
    return graph


def _notes(model: FlatModel) -> tuple[str, ...]:
    notes = []
    if others := [key for key, index in model.signatures.items() if index]:
        notes.append(f"Only the file's first subgraph is read, and not its signature {', '.join(map(repr, others))}.")
    if any(tensor.is_variable for tensor in model.subgraph(0).tensors):
        notes.append("The file keeps a state from one run to the next. As ONNX every run starts from a state of zero.")
    if any(one.options.get("cellClip") for one in model.subgraph(0).operators):
        notes.append("The file clips the cell of an LSTM, and ONNX does not. That shows only if a cell gets so large.")
    return tuple(notes)
