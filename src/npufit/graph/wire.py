"""Reads around a model's large weights, and writes them from where they are. Protobuf would copy each of them twice."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx

LARGE_WEIGHT_BYTES = 1 << 14
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT = 10

Chunk = bytes | memoryview
ByteRange = range  # of offsets in a file
ByteReader = Callable[[ByteRange], bytes]


def parse(read: ByteReader, size: int) -> tuple[onnx.ModelProto, dict[str, ByteRange]]:
    """The model without the bytes of its large weights, and where those are. Raises ValueError on a broken file."""
    model, large = onnx.ModelProto(), {}
    for number, whole, payload in _fields(read, range(size)):
        if number != _GRAPH or len(payload) < LARGE_WEIGHT_BYTES:
            model.MergeFromString(read(whole))
            continue
        kept: list[Chunk] = []
        taken = payload.start
        for inner_number, inner_whole, tensor in _fields(read, payload):
            if inner_number != _INITIALIZER or len(tensor) < LARGE_WEIGHT_BYTES:
                continue
            kept.append(read(range(taken, inner_whole.start)))
            taken, raw, header = inner_whole.stop, None, []
            for tensor_number, tensor_whole, content in _fields(read, tensor):
                if tensor_number == _RAW_DATA:
                    raw = content
                else:
                    header.append(read(tensor_whole))
            if raw is not None:
                large[onnx.TensorProto.FromString(b"".join(header)).name] = raw
            kept += _delimited(_INITIALIZER, header)
        model.graph.MergeFromString(b"".join([*kept, read(range(taken, payload.stop))]))
    return model, large


def serialize(model: onnx.ModelProto, large: Iterable[tuple[onnx.TensorProto, memoryview]]) -> list[Chunk]:
    """The pieces of a model file, with each (header, bytes) pair of `large` as one more initializer."""
    graph: list[Chunk] = [model.graph.SerializeToString()]
    for header, raw in large:
        graph += _delimited(_INITIALIZER, [header.SerializeToString(), *_delimited(_RAW_DATA, [raw])])
    pieces: list[Chunk] = []
    light = model.SerializeToString()
    for number, whole, _ in _fields(lambda span: light[span.start : span.stop], range(len(light))):
        pieces += _delimited(_GRAPH, graph) if number == _GRAPH else [light[whole.start : whole.stop]]
    return pieces


def _fields(read: ByteReader, message: ByteRange) -> Iterator[tuple[int, ByteRange, ByteRange]]:
    """Each field's number, its place with the key, and its place without."""
    end = message.start
    while end < message.stop:
        start = end
        head = read(range(start, min(start + 2 * _LONGEST_VARINT, message.stop)))
        key, content = _read_varint(head, 0)
        kind = key & 7
        if kind == _DELIMITED:
            length, content = _read_varint(head, content)
        elif kind == _VARINT:
            length = _read_varint(head, content)[1] - content
        elif kind in (_FIXED64, _FIXED32):
            length = 8 if kind == _FIXED64 else 4
        else:
            raise ValueError("not a protobuf message")
        end = start + content + length
        if end > message.stop or key < 8:
            raise ValueError("a field runs past the end")
        yield key >> 3, range(start, end), range(start + content, end)


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[offset : offset + _LONGEST_VARINT]:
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
