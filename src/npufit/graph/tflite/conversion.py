"""Walks a file's operators and builds the graph, with the record of where each operator and tensor went."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from npufit.errors import InputError, first_line
from npufit.graph.constants import MAX_COMPUTED_ELEMENTS
from npufit.graph.imported import OPAQUE_DOMAIN, FileOperator, FileTensor
from npufit.graph.node import Node, Shape, TensorType, UnknownError
from npufit.graph.quantization import QuantParams
from npufit.graph.shapes import InvalidNodeError
from npufit.graph.structure import Graph, Source
from npufit.graph.tflite import layout, operators
from npufit.graph.tflite.opaque import add_opaque, type_of
from npufit.graph.tflite.operators.activations import FUSED
from npufit.graph.tflite.reading import FlatModel, StoredOperator, StoredSubgraph, StoredTensor
from npufit.graph.tflite.table import TABLE, Call, LayoutNeed, UncoveredError, require
from npufit.graph.tflite.writing import Value, Writer, constant

__all__ = ["Converter", "operators", "unique_names"]

# Every SDK since TIDL 9.1 reads 17. Only Gelu needs more.
OPSET, OPSET_WITH_GELU = 17, 20
_COMPOSITE = "STABLEHLO_COMPOSITE"
_DYNAMIC_RANGE = (
    "CONV_2D",
    "FULLY_CONNECTED",
    "EMBEDDING_LOOKUP",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "UNIDIRECTIONAL_SEQUENCE_RNN",
)
_DEEPEST_COMPOSITE = 4
_MAX_INLINED = 200_000
# Operands that do not fit their operator show as these, in the arithmetic on their shapes.
_MISFITS = (ValueError, IndexError, KeyError, ZeroDivisionError, OverflowError, InvalidNodeError)


def unique_names(subgraph: StoredSubgraph) -> dict[StoredTensor, str]:
    """A tensor whose name is empty or taken gets its index added. Inputs and outputs choose first."""
    stated, names, taken = {tensor.name for tensor in subgraph.tensors}, {}, set()
    for tensor in dict.fromkeys((*subgraph.inputs, *subgraph.outputs, *subgraph.tensors)):
        name = tensor.name
        while not name or name in taken or (name != tensor.name and name in stated):
            name = f"{name or 'tensor'}_{tensor.index}"
        names[tensor] = name
        taken.add(name)
    return names


class Converter:
    """With `for_writing`, the file's own TRANSPOSEs merge with ours, and operators that do nothing leave no node."""

    def __init__(self, model: FlatModel, shapes: Mapping[str, Shape], *, for_writing: bool) -> None:
        self._model, self._main, self._for_writing = model, model.subgraph(0), for_writing
        self.names = unique_names(self._main)
        self.operators: list[FileOperator] = []
        self._declared: dict[str, TensorType] = {}
        self._values: dict[StoredTensor, Value] = {}
        self._inlined = 0
        self._is_resized = any(shapes[self.names[tensor]] != tensor.shape for tensor in self._main.inputs)
        self._readers: dict[StoredTensor, list[StoredOperator]] = defaultdict(list)
        self._wanted_first: set[StoredTensor] = set()
        self._outputs = frozenset(self._main.outputs)
        self._stored = {tensor for tensor in self._main.tensors if tensor.array is not None}
        self._look_ahead()
        inputs = {
            self.names[tensor]: self._input_type(tensor, shapes[self.names[tensor]]) for tensor in self._main.inputs
        }
        opset = OPSET_WITH_GELU if "GELU" in model.operator_types else OPSET
        self.graph = Graph((), inputs, (), {}, {"": opset}, Source(onnx.ModelProto(), declared=self._declared))
        self.writer = Writer(self.graph, self.names.values())
        for tensor in self._main.inputs:
            self.writer.begin(name := self.names[tensor])
            x = self.writer.value(name)
            quant = tensor.quant if _is_activation_type(tensor) else None
            self._values[tensor] = self.writer.dequantized(replace(x, integers=name, quant=quant)) if quant else x
        for position, stored in enumerate(self._main.operators):
            self._add_operator(position, stored)
        self._renamed: dict[str, str] = {}
        self._add_outputs()
        self.tensors = self._prune()

    def _input_type(self, tensor: StoredTensor, shape: Shape) -> TensorType:
        known = type_of(replace(tensor, shape=shape, signature=shape, quant=None))
        if tensor.type == "complex64" or (tensor.dtype is None and tensor.type != "string"):
            raise InputError(f"Input {tensor.name!r} has the type {tensor.type}, which no target takes. Convert it so.")
        return known

    def _look_ahead(self) -> None:
        """Finds each tensor's readers, and the tensors that an operator further on wants with the channels first."""
        for stored in self._main.operators:
            if stored.type in ("DEQUANTIZE", "DENSIFY") and self._stored.issuperset(stored.inputs):
                self._stored.update(stored.outputs)
        for stored in reversed(self._main.operators):
            entry = None if stored.is_custom else TABLE.get(stored.type)
            kind = entry.layout if entry else LayoutNeed.FILED
            passes_on = kind is LayoutNeed.ANY and not self._wanted_first.isdisjoint(stored.outputs)
            absorbs = self._for_writing and stored.type == "TRANSPOSE"
            for tensor in filter(None, stored.inputs):
                self._readers[tensor].append(stored)
                if kind is LayoutNeed.CHANNELS_FIRST or absorbs or (passes_on and stored.type != "SHAPE"):
                    self._wanted_first.add(tensor)

    def _add_operator(self, position: int, stored: StoredOperator) -> None:
        w = self.writer
        w.begin(self.names[stored.outputs[0]] if stored.outputs else w.fresh(f"{stored.type}_{position}"))
        why_opaque = ""
        try:
            if any(tensor in self._values or tensor.array is not None for tensor in stored.outputs):
                raise ValueError("its result is written twice")
            # A custom operator may list memory of its own among its operands.
            given = [None if stored.is_custom and self._is_scratch(one) else one for one in stored.inputs]
            inputs = [self._operand(tensor, self._values) for tensor in given]
            try:
                results = self._convert(stored, inputs, 0)
            except (UncoveredError, UnknownError) as error:
                w.take_back()
                results, why_opaque = (
                    add_opaque(w, stored, inputs, self._declared, resized=self._is_resized),
                    str(error),
                )
            if not w.own and not self._for_writing and results and results[0].array is None:
                results[0] = w.move("Identity", results[0])
            made = {name for node in w.added for name in node.outputs}
            for tensor, result in zip(stored.outputs, results):
                self._values[tensor] = self._named(tensor, result, made)
        except _MISFITS as error:
            cause = error.problem if isinstance(error, InvalidNodeError) else first_line(error)
            what = f"operator {position} ({stored.type}) does not fit its operands ({cause})"
            if self._is_resized:
                raise InputError(f"At these input shapes {what}. Give others with --shape.") from error
            raise self._model.damaged(what) from error
        activation = "" if "LSTM" in stored.type else FUSED.get(stored.options.get("fusedActivationFunction", 0), "")
        self.operators.append(FileOperator(position, stored.type, w.stem, tuple(w.own), activation, why_opaque))

    def _is_scratch(self, tensor: StoredTensor | None) -> bool:
        return tensor is not None and tensor.array is None and tensor not in self._values

    def _operand(self, tensor: StoredTensor | None, values: dict[StoredTensor, Value]) -> Value | None:
        if tensor is None or tensor in values:
            return values[tensor] if tensor else None
        name = self.names.get(tensor, tensor.name)
        if tensor.array is not None:
            array, quant = tensor.array, tensor.quant
            if tensor.type == "complex64":
                array = np.stack([array.real, array.imag], axis=-1)
            # An int64 bias gets its scale from its operator, and converters leave idle scales on shapes.
            values[tensor] = constant(array, array.dtype, name, quant if array.dtype.itemsize < 4 else None)
        elif tensor.is_variable or 0 in tensor.shape:  # a state starts at zero
            if math.prod(tensor.shape) > MAX_COMPUTED_ELEMENTS:
                raise ValueError(f"its state {name!r} is too large")
            known = type_of(tensor)
            values[tensor] = constant(np.broadcast_to(np.zeros((), known.dtype), tensor.shape), known.dtype, name)
        else:
            raise ValueError(f"nothing has written {name!r} by then")
        return values[tensor]

    def _convert(self, stored: StoredOperator, inputs: Sequence[Value | None], depth: int) -> list[Value]:
        require(
            not stored.is_custom, "it is a TensorFlow operator" if stored.type.startswith("Flex") else "it is custom"
        )
        if stored.type == _COMPOSITE:
            return self._inline(stored, inputs, depth)
        require(stored.type in TABLE, "npufit has no conversion for it")
        entry = TABLE[stored.type]
        for tensor in filter(None, (*stored.inputs, *stored.outputs)):
            require(tensor.is_readable, f"ONNX lacks the type or the quantisation of {tensor.name!r}")
            require(entry.takes_complex or not tensor.type.startswith("complex"), "it computes on complex numbers")
        result = stored.outputs[0]
        is_output = result in self._outputs
        depths = {self._dense_depth(reader, result) for reader in self._readers.get(result, ())}
        dense_depth = depths.pop() if len(depths) == 1 and not is_output else None
        if stored.type in _DYNAMIC_RANGE and result.type == "float32":
            inputs = [
                _as_signed(x) if x and one and one.type == "uint8" else x for x, one in zip(inputs, stored.inputs)
            ]
        call = Call(stored, inputs, result in self._wanted_first, is_output, dense_depth, self._for_writing)
        try:
            converted = entry.convert(call, self.writer)
        except InvalidNodeError as error:
            require(not isinstance(error.__cause__, onnx.checker.ValidationError), "ONNX lacks it for these types")
            raise
        results = [converted] if isinstance(converted, Value) else list(converted)
        for tensor, value in zip(stored.outputs, results, strict=True):
            if value.array is None and value.dtype != type_of(replace(tensor, quant=_quant(tensor, value))).dtype:
                raise UncoveredError(f"it gives {tensor.type} from such operands")
        return results

    def _dense_depth(self, stored: StoredOperator, x: StoredTensor) -> int | None:
        """The columns of a FULLY_CONNECTED whose weights can take those of `x` in another order."""
        if stored.is_custom or stored.type != "FULLY_CONNECTED" or x in stored.inputs[1:]:
            return None
        weight = stored.inputs[1]
        if not weight or weight not in self._stored or stored.options.get("weightsFormat"):
            return None
        is_readable = all(one.is_readable for one in stored.inputs if one)
        return weight.shape[-1] if is_readable and not (weight.quant and weight.quant.axis) else None

    def _inline(self, stored: StoredOperator, inputs: Sequence[Value | None], depth: int) -> list[Value]:
        """A composite is the subgraph that it names."""
        body = self._model.subgraph(stored.options.get("decompositionSubgraphIndex", -1))
        self._inlined += len(body.operators) + 1
        if depth >= _DEEPEST_COMPOSITE or self._inlined > min(_MAX_INLINED, len(self._model.content)):
            raise ValueError("its composites are nested without end")
        values = {tensor: value for tensor, value in zip(body.inputs, inputs, strict=True) if value}
        for inner in body.operators:
            results = self._convert(inner, [self._operand(tensor, values) for tensor in inner.inputs], depth + 1)
            for tensor, result in zip(inner.outputs, results):
                values[tensor] = self.writer.rounded(result, _quant(tensor, result))
        return [values[tensor] for tensor, _ in zip(body.outputs, stored.outputs, strict=True)]

    def _named(self, tensor: StoredTensor, x: Value, made: set[str]) -> Value:
        """`x` in the file's integers and, unless it is an output or not new, under the file's name."""
        if x.array is not None:
            return x
        name = "" if tensor in self._outputs else self.names[tensor]
        rounded = self.writer.rounded(x, _quant(tensor, x), name)
        if rounded is x and name and x.name in made:
            made.remove(x.name)
            if x.name in self._declared:
                self._declared[name] = self._declared[x.name]
            self.writer.rename(x.name, name)
            return replace(x, name=name)
        return rounded

    def _add_outputs(self) -> None:
        w, graph = self.writer, self.graph
        ends = []
        for tensor in self._main.outputs:
            w.begin(self.names[tensor])
            try:
                x = self._operand(tensor, self._values)
            except ValueError as error:
                raise self._model.damaged(f"nothing writes its output {tensor.name!r}") from error
            assert x
            x = w.filed(x)
            if x.array is not None and tensor.quant:
                x = constant(x.array, x.array.dtype)
            ends.append(x.integers if x.quant and tensor.quant else w.name_of(x))
        outputs: dict[str, None] = {}
        for tensor, end in zip(self._main.outputs, ends):
            name, end = self.names[tensor], self._renamed.get(end, end)
            name = w.fresh(name) if name in outputs else name
            if end in graph.producers and end not in outputs:
                if end in self._declared:
                    self._declared[name] = self._declared[end]
                w.rename(end, name)
                self._renamed[end] = name
            elif end != name:
                w.add(Node.make(copy := w.fresh(f"{name}_copy"), "Identity", [end], [name]))
                w.layout_nodes.add(copy)
            outputs[name] = None
        graph.outputs, graph.output_set = tuple(outputs), frozenset(outputs)

    def _prune(self) -> dict[str, FileTensor]:
        """Removes what nothing reads, and finds the file's tensors in what is left."""
        graph = self.graph
        own = set() if self._for_writing else {name for operator in self.operators for name in operator.nodes}
        for node in reversed(graph.nodes):
            if node.name not in own and node.domain != OPAQUE_DOMAIN and not any(map(graph.is_used, node.outputs)):
                graph.remove(node)
                self.writer.layout_nodes.discard(node.name)
        for name in [name for name in graph.weights if not graph.is_used(name)]:
            del graph.weights[name]
            graph.constants.discard(name)
        for name in graph.types.keys() - {*graph.producers, *graph.weights, *graph.inputs}:
            del graph.types[name]
        self.operators = [one._replace(nodes=tuple(filter(graph.node, one.nodes))) for one in self.operators]
        tensors = {}
        for tensor, x in self._values.items():
            name, integers = (self._renamed.get(one, one) for one in (x.name, x.integers))
            if name not in graph.types and integers:
                readers = (node.outputs[0] for node in graph.consumers(integers) if node.op == "DequantizeLinear")
                name = next(readers, integers)
            if x.array is None and x.columns is None and name in graph.types and name not in graph.constants:
                axes = None if x.order == layout.as_filed(x.rank) else layout.inverse(x.order)
                tensors[self.names[tensor]] = FileTensor(tensor.index, name, axes, x.quant)
        return tensors


def _as_signed(x: Value) -> Value:
    """Old converters declare the signed weights of a dynamic-range operator as uint8."""
    if x.array is None or x.quant is None or x.quant.zero_point.any():
        return x
    return x.holding(x.array.view(np.int8), replace(x.quant, zero_point=x.quant.zero_point.astype(np.int8)))


def _is_activation_type(tensor: StoredTensor) -> bool:
    return tensor.type in ("int8", "uint8", "int16") and tensor.quant is not None and tensor.quant.axis is None


def _quant(tensor: StoredTensor, x: Value) -> QuantParams | None:
    """The integers that a result is rounded to."""
    return tensor.quant if _is_activation_type(tensor) and x.dtype.kind == "f" else None
