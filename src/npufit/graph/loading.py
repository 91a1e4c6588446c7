"""The one loader: a file or a ModelProto becomes a checked Graph with pinned inputs."""

import copy
import heapq
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from npufit.errors import InputError, first_line
from npufit.graph.constants import require_room
from npufit.graph.node import Node, TensorType, Weight, all_nodes
from npufit.graph.shapes import ONNX_ERRORS
from npufit.graph.storage import Storage
from npufit.graph.structure import Graph, Source
from npufit.graph.versions import defined_since

ModelSource = str | os.PathLike[str] | onnx.ModelProto
OLDEST_OPSET = 7
MAX_NODES = 1_000_000
MAX_TENSOR_ELEMENTS = 2**32 - 1
_PLAIN_ATTRIBUTES = frozenset({1, 2, 3, 6, 7, 8})  # numbers, text and lists of them


def load(model: ModelSource, shapes: Mapping[str, Sequence[int]] | None = None, *, lazily: bool = False) -> Graph:
    """Read a model. `shapes` pins dynamic inputs; a symbolic batch that is left counts as 1.

    With `lazily` a large weight is read when it is first asked for, which fails if its file has changed by then.
    """
    if isinstance(model, onnx.ModelProto):
        storage, proto, label = Storage(None), model, "The model"
    else:
        storage, label = Storage(Path(model)), str(model)
        if content := storage.read_tflite(Path(model)):
            return _load_tflite(Path(model), content, shapes or {})
        proto = storage.read_model(Path(model))
    opsets = _opsets(proto, label)
    notes = []
    if proto.functions:
        proto = _inline_functions(proto)
        opsets = _opsets(proto, label)
        if not proto.functions:
            notes.append("The model's local functions were inlined, as the vendors' importers do.")
    body = proto.graph
    if body.sparse_initializer:
        raise InputError(f"{label} has sparse weights, which no target reads. Export it with dense weights.")
    if len(body.node) > MAX_NODES:
        raise InputError(f"{label} has more than {MAX_NODES:,} nodes. Cut it into smaller models.")

    weights = {tensor.name: storage.weight(tensor) for tensor in body.initializer}
    given = [value for value in body.input if value.name not in weights]
    inputs = _pin_inputs(given, shapes or {})
    dynamic = [value.name for value in given if TensorType.from_proto(value.type).shape is None]
    # The caller's own messages may change after the call.
    nodes, given_names = _read_nodes(onnx.GraphProto(node=body.node) if proto is model else body, storage)
    if not lazily:
        weights = {name: Weight(weight.content) for name, weight in weights.items()}
    storage.require_unchanged()
    outputs = [value.name for value in body.output]
    nodes = _in_running_order(nodes, {*inputs, *weights}, outputs)
    stated = {value.name: TensorType.from_proto(value.type) for value in (*body.value_info, *body.output)}
    with_shapes = frozenset(name for name, known in stated.items() if known.dims is not None)
    source = Source(
        header=_header(proto),
        files=tuple(storage.files),
        given_names=given_names,
        stored_shapes=with_shapes,
        listed_weights=tuple(value.name for value in body.input if value.name in weights),
        dynamic_inputs=tuple(name for name in dynamic if name not in (shapes or {})),
        pinned_inputs=tuple(name for name in dynamic if name in (shapes or {})),
        # An exporter that traced one size may have stored it for a dynamic model, so trust only the rank then.
        declared={name: known.without_sizes() for name, known in stated.items()} if dynamic else stated,
        notes=tuple(notes),
    )
    graph = Graph(nodes, inputs, outputs, weights, opsets, source)
    _require_sizes(graph)
    if not dynamic and (stale := _stale_shapes(graph, proto, stated)):
        note = f"The file stores a wrong shape for {stale[0]!r}, which can mislead an importer. `npufit fix` mends it."
        graph.source = replace(source, stored_shapes=with_shapes.difference(stale), notes=(*notes, note))
    return graph


def _load_tflite(path: Path, content: bytes, shapes: Mapping[str, Sequence[int]]) -> Graph:
    try:
        from npufit.graph.tflite import loading
    except (ImportError, OSError) as error:
        state = "not installed" if isinstance(error, ModuleNotFoundError) else f"broken ({first_line(error)})"
        raise InputError(
            f"{path} is a TFLite model, and LiteRT is {state}. Run `pip install 'npufit[tflite]'`."
        ) from error
    graph = loading.load(path, content, shapes)
    _require_sizes(graph)
    return graph


def _opsets(proto: onnx.ModelProto, label: str) -> dict[str, int]:
    if not proto.graph.output:
        raise InputError(f"{label} is not an ONNX model, or has no outputs. Export it again.")
    opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in proto.opset_import}
    if opsets.get("", 0) < OLDEST_OPSET:
        found = f"uses opset {opsets['']}" if "" in opsets else "declares no standard opset"
        raise InputError(f"{label} {found}, and npufit reads opset {OLDEST_OPSET} and later. Export it again.")
    if opsets[""] > (newest := onnx.defs.onnx_opset_version()):
        raise InputError(f"{label} uses opset {opsets['']}, and ONNX here knows up to {newest}. Export at a lower one.")
    names = [value.name for value in (*proto.graph.input, *proto.graph.output)]
    if not _is_text(*opsets, *names, *(tensor.name for tensor in proto.graph.initializer)):
        raise InputError(f"{label} has a name that is not UTF-8 text, so it is damaged. Export it again.")
    return opsets


def _is_text(*names: str | bytes) -> bool:
    """Whether all are valid UTF-8. Protobuf hands other strings over as bytes."""
    return bytes not in map(type, names)


def _inline_functions(proto: onnx.ModelProto) -> onnx.ModelProto:
    import onnx.inliner

    proto = copy.deepcopy(proto)  # it may be the caller's
    versions = {entry.domain: entry.version for entry in proto.opset_import}
    # The inliner passes over a function of another opset, even if its operators are the same in both.
    for function in proto.functions:
        for entry in function.opset_import:
            own, wanted = entry.version, versions.get(entry.domain, entry.version)
            ops = {node.op_type for node in all_nodes(function.node)}
            if all(defined_since(op, entry.domain, own) == defined_since(op, entry.domain, wanted) for op in ops):
                entry.version = wanted
    try:
        return onnx.inliner.inline_local_functions(proto)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"The model's functions are not valid ({first_line(error)}). Export it again.") from error


def _header(proto: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto(graph=onnx.GraphProto(**_light_fields(proto.graph)), **_light_fields(proto))


def _light_fields(proto: onnx.ModelProto | onnx.GraphProto) -> dict[str, Any]:
    heavy = {"graph", "opset_import", "node", "initializer", "value_info", "training_info"}
    # A description in a local code page does not keep a model from running.
    return {
        field.name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for field, value in proto.ListFields()
        if field.name not in heavy
    }


def _read_nodes(body: onnx.GraphProto, storage: Storage) -> tuple[list[Node], dict[str, str]]:
    reserved = {proto.name for proto in body.node}
    nodes, given_names, taken = [], {}, set()
    for index, proto in enumerate(body.node):
        outputs = tuple(proto.output)
        names = (proto.name, proto.op_type, proto.domain, *outputs, *proto.input, *(a.name for a in proto.attribute))
        if not any(outputs) or not _is_text(*names):
            raise InputError(f"Node {index} ({proto.op_type!r}) has no output or a broken name. Export it again.")
        name = given = proto.name or next(filter(None, outputs))
        while name in taken or (name != proto.name and name in reserved):
            name = f"{name}_{index}"
        if name != given:
            given_names[name] = given
        taken.add(name)
        if not all(attribute.type in _PLAIN_ATTRIBUTES for attribute in proto.attribute):
            storage.embed_attribute_data(proto)
        nodes.append(Node.from_proto(proto, name, name))
    return nodes, given_names


def _in_running_order(nodes: list[Node], available: set[str], outputs: list[str]) -> list[Node]:
    """Sorts the nodes, keeping the file's order wherever it is valid, since some vendors partition by it."""
    produced = set(available)
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in produced:
                raise InputError(f"Tensor {name!r} is written twice, last by node {node.name!r}. Export it again.")
            produced.add(name)
    if lost := [name for name in outputs if name not in produced]:
        raise InputError(f"No node produces the output {lost[0]!r}. Export the model again.")
    waiting: dict[str, list[int]] = defaultdict(list)
    missing = []
    for index, node in enumerate(nodes):
        needed = set(node.reads) - available
        if dangling := needed - produced:
            raise InputError(f"Node {node.name!r} reads {min(dangling)!r}, which nothing produces. Export it again.")
        missing.append(len(needed))
        for name in needed:
            waiting[name].append(index)
    ready, ordered = [index for index, count in enumerate(missing) if not count], []
    while ready:
        node = nodes[heapq.heappop(ready)]
        ordered.append(node)
        for index in (index for name in node.outputs for index in waiting.get(name, ())):
            missing[index] -= 1
            if not missing[index]:
                heapq.heappush(ready, index)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, missing) if count)
        raise InputError(f"The graph has a cycle at or before node {stuck.name!r}. Export the model again.")
    return ordered


def _require_sizes(graph: Graph) -> None:
    for name, known in graph.types.items():
        if (known.size or 0) > MAX_TENSOR_ELEMENTS and name not in graph.weights:
            raise InputError(f"Tensor {name!r} has the shape {list(known.dims or ())}, too large to hold. Check it.")
    require_room(graph, [node for node in graph.nodes if graph.is_constant(node)])


def _stale_shapes(graph: Graph, proto: onnx.ModelProto, stated: Mapping[str, TensorType]) -> list[str]:
    """The tensors whose stored type is not what their node gives. On an output that is refused: callers rely on it."""
    stale = [name for name, known in stated.items() if known.contradicts(graph.type(name))]
    outputs = [name for name in stale if name in graph.output_set]
    # We follow ONNX Runtime's kernels where ONNX's inference differs, and a file may hold either's answer.
    try:
        if outputs:
            onnx.shape_inference.infer_shapes(proto, strict_mode=True)
    except ONNX_ERRORS as error:
        name = outputs[0]
        raise InputError(
            f"Output {name!r} is declared as {_described(stated[name])}, but the graph gives "
            f"{_described(graph.type(name))}. Export the model again, or correct the declaration."
        ) from error
    return stale


def _described(known: TensorType) -> str:
    return f"{known.dtype}[{','.join('?' if dim is None else str(dim) for dim in known.dims or ())}]"


def _pin_inputs(given: list[onnx.ValueInfoProto], shapes: Mapping[str, Sequence[int]]) -> dict[str, TensorType]:
    """Gives dynamic inputs their sizes: from --shape, from a symbol that they share, or a batch of 1."""
    inputs = {value.name: TensorType.from_proto(value.type) for value in given}
    for name, known in inputs.items():
        if not known.container and not known.element:
            raise InputError(f"Input {name!r} has no valid type. Export the model again.")
    for name, shape in shapes.items():
        _require_fit(name, shape, inputs)
        inputs[name] = inputs[name]._replace(dims=tuple(shape))
    symbols = {value.name: [str(dim.dim_param) for dim in value.type.tensor_type.shape.dim] for value in given}
    bound = _symbol_sizes(symbols, shapes)
    for name, known in inputs.items():
        if known.dims and None in known.dims:
            sizes = [bound.get(symbol) if dim is None else dim for dim, symbol in zip(known.dims, symbols[name])]
            inputs[name] = known._replace(dims=(1 if sizes[0] is None else sizes[0], *sizes[1:]))
    return inputs


def _require_fit(name: str, shape: Sequence[int], inputs: Mapping[str, TensorType]) -> None:
    if name not in inputs:
        known_names = ", ".join(map(repr, inputs))
        raise InputError(f"--shape names {name!r}, but the model's inputs are {known_names}. Give one --shape each.")
    dims = inputs[name].dims
    if dims is not None and (len(dims) != len(shape) or any(a not in (None, 0, b) for a, b in zip(dims, shape))):
        stated = "x".join("?" if dim is None else str(dim) for dim in dims)
        raise InputError(f"--shape {name!r} does not fit the model's {stated}. Only a ? can be chosen.")


def _symbol_sizes(symbols: Mapping[str, list[str]], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    batches = {names[0]: 1 for name, names in symbols.items() if names and name not in shapes}
    pinned = {symbol: size for name, shape in shapes.items() for symbol, size in zip(symbols[name], shape)}
    # "?" and the like are placeholders, not one size that several axes share.
    sizes = (batches | pinned).items()
    return {symbol: size for symbol, size in sizes if any(map(str.isalpha, symbol)) and symbol != "None"}
