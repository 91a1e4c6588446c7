"""A TFLite file as plain records, read with LiteRT's schema. Every index and length in it is checked here."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from npufit.errors import InputError
from npufit.graph.node import Array, Shape
from npufit.graph.quantization import QuantParams
from npufit.graph.tflite.sparsity import densify

MAX_TENSORS = 1_000_000
MAX_RANK = 16
_SCHEMA_VERSION = 3
# Many entries of a list can point to one table. A sound file spends at least a byte on each thing that is read.
_READS_PER_BYTE = 4
_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_DTYPES: dict[str, np.dtype[Any]] = {
    **{
        name: np.dtype(name)
        for name in _TYPES.values()
        if name in np.sctypeDict and np.dtype(name).isbuiltin == 1 and name not in _PACKED_BITS
    },
    **{name: np.dtype(name[:-1] + "8") for name in _PACKED_BITS},
}


class DamagedError(Exception):
    """The file contradicts itself or the schema."""


@dataclass(frozen=True, eq=False)
class StoredTensor:
    index: int
    name: str
    type: str  # the schema's name, in lower case
    shape: Shape
    signature: Shape  # the shape, with -1 for each size that may change
    quant: QuantParams | None
    array: Array | None  # of a constant. Types below 8 bits are widened to 8
    is_variable: bool
    is_readable: bool  # whether we know its type and its kind of quantisation

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return _DTYPES.get(self.type)


@dataclass(frozen=True, eq=False)
class StoredOperator:
    type: str  # a built-in operator's name, or a custom one's code
    is_custom: bool
    inputs: tuple[StoredTensor | None, ...]
    outputs: tuple[StoredTensor, ...]
    options: dict[str, Any]  # by the schema's names
    custom_options: bytes


@dataclass(frozen=True, eq=False)
class StoredSubgraph:
    tensors: list[StoredTensor]
    operators: list[StoredOperator]
    inputs: list[StoredTensor]
    outputs: list[StoredTensor]


class FlatModel:
    """Subgraphs are read when they are asked for. Constants are views of `content`."""

    def __init__(self, content: bytes, label: str) -> None:
        self.content, self.label = content, label
        self._allowance = _READS_PER_BYTE * len(content)
        self.has_old_biases = False  # which state their weight's axis, and which today's LiteRT refuses
        self._subgraphs: dict[int, StoredSubgraph] = {}
        with self._reading():
            self._root = root = schema.Model.GetRootAs(content, 0)
            if root.Version() != _SCHEMA_VERSION:
                raise DamagedError(f"its schema version is {root.Version()}, not {_SCHEMA_VERSION}")
            self._codes = [self._code(root.OperatorCodes(at)) for at in self._count(root.OperatorCodesLength())]
            self.operator_types = {name for name, _ in self._codes}
            self._buffer_count = len(self._count(root.BuffersLength()))
            signatures = (root.SignatureDefs(at) for at in self._count(root.SignatureDefsLength()))
            self.signatures = {self._text(one.SignatureKey()): int(one.SubgraphIndex()) for one in signatures}

    def damaged(self, cause: str) -> InputError:
        return InputError(f"{self.label} is a damaged TFLite model: {cause}. Convert or download it again.")

    def subgraph(self, index: int) -> StoredSubgraph:
        if index not in self._subgraphs:
            with self._reading():
                if not 0 <= index < self._root.SubgraphsLength():
                    raise DamagedError(f"it has no subgraph {index}")
                self._subgraphs[index] = self._subgraph(self._root.Subgraphs(index))
        return self._subgraphs[index]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            raise self.damaged(str(error)) from error
        except (struct.error, ValueError, TypeError, IndexError, OverflowError, AttributeError) as error:
            raise self.damaged("it is cut short, or points outside itself") from error

    def _spend(self, amount: int) -> None:
        self._allowance -= amount
        if self._allowance < 0:
            raise DamagedError("it lists more than it can hold")

    def _count(self, length: int) -> range:
        self._spend(length * 16)
        if length > MAX_TENSORS:
            raise InputError(f"{self.label} has more than {MAX_TENSORS:,} tensors or operators. Cut it into parts.")
        return range(length)

    def _vector(self, found: Any) -> Array:
        """The schema's readers give 0 for a vector that is left out."""
        if not isinstance(found, np.ndarray):
            return np.zeros(0, np.int64)
        self._spend(found.size)
        return found

    def _text(self, raw: bytes | None) -> str:
        self._spend(len(raw or b""))
        return (raw or b"").decode(errors="replace").replace("\0", "\N{REPLACEMENT CHARACTER}")

    def _code(self, code: Any) -> tuple[str, bool]:
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())  # old files have only the second
        if number == schema.BuiltinOperator.CUSTOM:
            return self._text(code.CustomCode()) or "CUSTOM", True
        return _OPERATORS.get(number, f"BUILTIN_{number}"), False

    def _subgraph(self, table: Any) -> StoredSubgraph:
        tensors = [self._tensor(at, table.Tensors(at)) for at in self._count(table.TensorsLength())]

        def listed(found: Any, *, optional: bool = False) -> list[Any]:
            indices = self._vector(found).tolist()
            if wrong := [index for index in indices if not -optional <= index < len(tensors)]:
                raise DamagedError(f"it has no tensor {wrong[0]}")
            return [None if index < 0 else tensors[index] for index in indices]

        operators = []
        for at in self._count(table.OperatorsLength()):
            operator = table.Operators(at)
            if (code := operator.OpcodeIndex()) >= len(self._codes):
                raise DamagedError(f"operator {at} has no type")
            inputs, outputs = listed(operator.InputsAsNumpy(), optional=True), listed(operator.OutputsAsNumpy())
            name, is_custom = self._codes[code]
            custom = self._custom_options(operator) if is_custom else b""
            options = self._options(operator)
            operators.append(StoredOperator(name, is_custom, tuple(inputs), tuple(outputs), options, custom))
        return StoredSubgraph(tensors, operators, listed(table.InputsAsNumpy()), listed(table.OutputsAsNumpy()))

    def _options(self, operator: Any) -> dict[str, Any]:
        if kind := operator.BuiltinOptionsType():
            options = schema.BuiltinOptionsCreator(kind, operator.BuiltinOptions())
        else:
            options = schema.BuiltinOptions2Creator(operator.BuiltinOptions2Type(), operator.BuiltinOptions2())
        found = vars(options) if options else {}
        self._spend(sum(len(value) for value in found.values() if hasattr(value, "__len__")))
        return found

    def _custom_options(self, operator: Any) -> bytes:
        if (offset := operator.LargeCustomOptionsOffset()) > 1:
            return self._vector(self._span(offset, operator.LargeCustomOptionsSize())).tobytes()
        return self._vector(operator.CustomOptionsAsNumpy()).tobytes()

    def _span(self, offset: int, size: int) -> Array:
        return np.frombuffer(self.content, np.uint8, size, offset)

    def _tensor(self, index: int, table: Any) -> StoredTensor:
        name, kind = self._text(table.Name()), _TYPES.get(table.Type(), "unknown")
        shape = tuple(self._vector(table.ShapeAsNumpy()).tolist())
        signature = tuple(self._vector(table.ShapeSignatureAsNumpy()).tolist())
        if len(shape) > MAX_RANK or min(shape, default=0) < -1:
            raise DamagedError(f"tensor {index} has no valid shape")
        if len(signature) != len(shape):
            signature = shape
        signature = tuple(-1 if free < 0 else size for size, free in zip(shape, signature))
        shape = tuple(map(abs, shape))  # some converters store the -1 in the shape too
        if table.ExternalBuffer():
            raise InputError(f"{self.label} keeps weights in another file. Convert it with its weights inside.")
        dtype, parameters = _DTYPES.get(kind), table.Quantization()
        is_readable = dtype is not None and not (parameters and parameters.DetailsType())
        quant = array = None
        if dtype is not None and parameters and dtype.kind in "iu":
            quant = self._quant(index, parameters, shape, dtype)
        if (raw := self._buffer(table.Buffer())) is not None:
            array = raw if dtype is None else self._array(index, raw, kind, shape, table.Sparsity())
        return StoredTensor(index, name, kind, shape, signature, quant, array, table.IsVariable(), is_readable)

    def _buffer(self, index: int) -> Array | None:
        if not index:
            return None
        if index >= self._buffer_count:
            raise DamagedError(f"it has no buffer {index}")
        buffer = self._root.Buffers(index)
        # A model above 2 GiB keeps its data after the flatbuffer. An offset of 1 is the converter's placeholder.
        data = self._span(offset, buffer.Size()) if (offset := buffer.Offset()) > 1 else buffer.DataAsNumpy()
        return data if isinstance(data, np.ndarray) and data.size else None

    def _array(self, index: int, raw: Array, kind: str, shape: Shape, sparsity: Any) -> Array:
        dtype, size = _DTYPES[kind], math.prod(shape)
        bits = _PACKED_BITS.get(kind, dtype.itemsize * 8)
        if not sparsity and raw.size < -(-size * bits // 8):
            raise DamagedError(f"the values of tensor {index} do not fill its shape")
        values = _unpacked(raw, bits, dtype) if bits < 8 else raw[: raw.size - raw.size % dtype.itemsize].view(dtype)
        if not sparsity:
            return values[:size].reshape(shape)
        self._spend(size // 256)
        if sparsity.DimMetadataLength() > 2 * MAX_RANK:
            raise DamagedError(f"tensor {index} has no valid shape")
        try:
            return densify(values, shape, schema.SparsityParametersT.InitFromObj(sparsity))
        except (ValueError, IndexError) as error:
            raise DamagedError(f"the sparse tensor {index} does not fit its shape") from error

    def _quant(self, index: int, table: Any, shape: Shape, dtype: np.dtype[Any]) -> QuantParams | None:
        scale, zero = self._vector(table.ScaleAsNumpy()), self._vector(table.ZeroPointAsNumpy())
        if not scale.size or (scale.size == 1 and scale[0] == 0):
            return None
        scale, stored = scale.astype(np.float32), zero.astype(dtype) if zero.size else np.zeros(1, dtype)
        if not 0 <= scale.min() <= scale.max() < math.inf or (zero.size and (stored != zero).any()):
            raise DamagedError(f"tensor {index} has no valid scale or zero point")
        if scale.size == 1:
            return QuantParams(scale.reshape(()), stored[:1].reshape(()))
        if (axis := table.QuantizedDimension()) and len(shape) == 1:
            axis, self.has_old_biases = 0, True
        if not 0 <= axis < len(shape) or shape[axis] != scale.size or stored.size not in (1, scale.size):
            raise DamagedError(f"the scales of tensor {index} do not fit its shape")
        return QuantParams(scale, np.resize(stored, scale.size) if stored.size == 1 else stored, axis)


def _unpacked(raw: Array, bits: int, dtype: np.dtype[Any]) -> Array:
    """The first value of a byte is in its lowest bits."""
    fields = [(raw << np.uint8(8 - bits - start)).view(dtype) >> (8 - bits) for start in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(-1)
