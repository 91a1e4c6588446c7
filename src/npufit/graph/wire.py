"""Reads and writes a model's large weights in place. Protobuf's own parser would copy each of them twice."""

from collections.abc import Iterable, Iterator, Sequence

import onnx

LARGE_WEIGHT_BYTES = 1 << 14
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5

Chunk = bytes | memoryview


def parse(data: memoryview) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """The model without the bytes of its large weights, and those bytes by name. Raises ValueError on a broken file."""
    model, large = onnx.ModelProto(), {}
    for number, whole, payload in _fields(data):
        if number != _GRAPH or len(payload) < LARGE_WEIGHT_BYTES:
            model.MergeFromString(bytes(whole))
            continue
        kept: list[Chunk] = []
        for inner_number, inner_whole, tensor in _fields(payload):
            if inner_number != _INITIALIZER or len(tensor) < LARGE_WEIGHT_BYTES:
                kept.append(inner_whole)
                continue
            raw, header = None, []
            for tensor_number, tensor_whole, content in _fields(tensor):
                if tensor_number == _RAW_DATA:
                    raw = content
                else:
                    header.append(tensor_whole)
            if raw is not None:
                large[onnx.TensorProto.FromString(b"".join(header)).name] = raw
            kept += _delimited(_INITIALIZER, header)
        model.graph.MergeFromString(b"".join(kept))
    return model, large


def serialize(model: onnx.ModelProto, large: Iterable[tuple[onnx.TensorProto, memoryview]]) -> list[Chunk]:
    """The pieces of a model file, with each (header, bytes) pair of `large` as one more initializer."""
    graph: list[Chunk] = [model.graph.SerializeToString()]
    for header, raw in large:
        graph += _delimited(_INITIALIZER, [header.SerializeToString(), *_delimited(_RAW_DATA, [raw])])
    pieces: list[Chunk] = []
    for number, whole, _ in _fields(memoryview(model.SerializeToString())):
        pieces += _delimited(_GRAPH, graph) if number == _GRAPH else [whole]
    return pieces


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, its bytes with the key, and its bytes without."""
    end, size = 0, len(data)
    while end < size:
        start = end
        key, content = _read_varint(data, start)
        kind = key & 7
        if kind == _DELIMITED:
            length, content = _read_varint(data, content)
            end = content + length
        elif kind == _VARINT:
            end = _read_varint(data, content)[1]
        elif kind in (_FIXED64, _FIXED32):
            end = content + (8 if kind == _FIXED64 else 4)
        else:
            raise ValueError("not a protobuf message")
        if end > size or key < 8:
            raise ValueError("a field runs past the end")
        yield key >> 3, data[start:end], data[content:end]


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[offset : offset + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, offset + shift // 7
    raise ValueError("a number runs past the end")


def _delimited(number: int, content: Sequence[Chunk]) -> list[Chunk]:
    prefix, length = bytearray([number << 3 | _DELIMITED]), sum(map(len, content))
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return [bytes([*prefix, length]), *content]
