"""Gets a model's bytes off the disk: the file itself, and external data from inside its folder only."""

import copy
import math
import os
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from npufit.errors import InputError
from npufit.files import StableFile
from npufit.graph import wire
from npufit.graph.node import ELEMENTS, Array, TensorType, Weight, bodies, initializers
from npufit.plugins import vendors

_MAX_PROTOBUF_BYTES = 2**31
TFLITE_IDENTIFIER = b"TFL3"
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # one for each protocol
# (offset, signature, what it is and what to do)
_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model. Run `git lfs pull`"),
    (4, TFLITE_IDENTIFIER, "a TFLite model, where an ONNX one is needed"),
    (4, b"ORTM", "in ONNX Runtime's own .ort format. Give the .onnx file that it was made from"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint. Export the model to ONNX first"),
    (0, _PICKLES, "a pickle, such as a PyTorch checkpoint. Export it with torch.onnx.export first"),
    (0, b"\x93NUMPY", "a NumPy array, not a model. Sample data goes after --inputs"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model. Convert it to ONNX first"),
    (0, b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (0, b"<", "a web page, not a model. Download the raw file"),
)


class _StoredWeight(Weight):
    """A weight that stays in its file until its values are asked for."""

    def __init__(self, header: onnx.TensorProto, file: StableFile, span: wire.ByteRange) -> None:
        self.type, self._file, self._span = TensorType(header.data_type, tuple(header.dims)), file, span

    @cached_property
    def content(self) -> Array:  # type: ignore[override]
        array = read_span(self._file, self._span)
        array.flags.writeable = False
        return array.view(helper.tensor_dtype_to_np_dtype(self.type.element)).reshape(self.type.shape)


class Storage:
    """The files of one model. No weight that it gives depends on what happens later to a file or a ModelProto."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.files: dict[Path, StableFile] = {}
        self._embedded: dict[str, tuple[StableFile, wire.ByteRange]] = {}

    def _file(self, path: Path) -> StableFile:
        if path.absolute() not in self.files:  # a pipe can be read only once
            self.files[path.absolute()] = StableFile(path, _MAX_PROTOBUF_BYTES)
        return self.files[path.absolute()]

    def read_tflite(self, path: Path) -> bytes | None:
        """The whole file, if it has TFLite's identifier."""
        with self._file(path).opened() as stream:
            if stream.read(8)[4:] != TFLITE_IDENTIFIER:
                return None
            return _read(stream, range(self._file(path).size))

    def read_model(self, path: Path) -> onnx.ModelProto:
        file = self._file(path)
        if not file.size:
            raise InputError(f"{path} is empty. Export or download the model again.")
        with file.opened() as stream:
            start = stream.read(64)
            for offset, signature, what in _OTHER_FORMATS:
                if start.startswith(signature, offset):
                    raise InputError(f"{path} is {what}.")
            try:
                model, spans = wire.parse(partial(_read, stream), file.size)
            except (ValueError, DecodeError) as error:
                raise InputError(f"{path} is {_why_no_model(start)}.") from error
        self._embedded = {name: (file, span) for name, span in spans.items()}
        return model

    def weight(self, tensor: onnx.TensorProto) -> Weight:
        _require_header(tensor)
        is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
        place = self._external(tensor) if is_external else self._embedded.get(tensor.name)
        if place is None:
            _require_content(tensor)
            return Weight(tensor) if self.path else _copied(tensor)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if not _is_plain(dtype):
            return Weight(_filled(tensor, *place))
        if (size := len(place[1])) != math.prod(tensor.dims) * dtype.itemsize:
            raise InputError(f"Weight {tensor.name!r} has {size} bytes, which do not fit its shape. Export it again.")
        return _StoredWeight(tensor, *place)

    def require_unchanged(self) -> None:
        """Refuse a model that was exported again between the reading of two of its files."""
        for file in self.files.values():
            file.require_unchanged()

    def embed_attribute_data(self, node: onnx.NodeProto) -> None:
        """Pull in external tensors of attributes and bodies, so that no path outlives the loader's check."""
        for tensor in _tensors_in(node):
            _require_header(tensor)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(_filled(tensor, *self._external(tensor)))
            _require_content(tensor)

    def _external(self, tensor: onnx.TensorProto) -> tuple[StableFile, wire.ByteRange]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        stated = entries.get("location", "")
        location = os.fsdecode(stated.encode() if isinstance(stated, str) else stated)  # UTF-8 in any locale
        if self.path is None:
            raise InputError(f"Weight {tensor.name!r} is in the file {location!r}. Pass the model's path instead.")
        folder = self.path.absolute().parent.resolve()
        file = Path(os.path.realpath(folder / location.replace("\0", "?")))
        if Path(location).is_absolute() or not file.is_relative_to(folder):
            raise InputError(f"External data {location!r} is outside the model's folder. Copy it next to the model.")
        if not os.path.isfile(file):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
            raise InputError(f"External data {location!r} is missing. Copy it next to the model.")
        if file.stat().st_nlink > 1:
            raise InputError(f"External data {location!r} is a hard link, which may lead anywhere. Use a plain copy.")
        data = self.files[file] = self.files.get(file) or StableFile(file, _MAX_PROTOBUF_BYTES)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        offset, length = str(entries.get("offset", 0))[:20], str(entries.get("length", 0))[:20]
        if offset.isdecimal() and length.isdecimal():
            size = int(length) or (
                math.prod(tensor.dims) * dtype.itemsize if _is_plain(dtype) else data.size - int(offset)
            )
            if int(offset) + size <= data.size:
                return data, range(int(offset), int(offset) + size)
        raise InputError(f"External data {location!r} is too short for weight {tensor.name!r}. Copy it again.")


def _require_header(tensor: onnx.TensorProto) -> None:
    if not tensor.data_type or tensor.data_type not in ELEMENTS or min(tensor.dims, default=0) < 0:
        raise InputError(f"Weight {tensor.name!r} has no valid type or shape. Export the model again.")


def _require_content(tensor: onnx.TensorProto) -> None:
    dtype, size = helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(tensor.dims)
    if not _is_plain(dtype):
        return
    if tensor.HasField("raw_data"):
        fits = len(tensor.raw_data) == size * dtype.itemsize
    else:
        fits = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))) == size
    if not fits:
        raise InputError(f"The values of weight {tensor.name!r} do not fit its shape. Export the model again.")


def _is_plain(dtype: np.dtype[np.generic]) -> bool:
    """Whether NumPy lays this type out as ONNX does. Packed 4-bit types and strings differ."""
    return dtype.isbuiltin == 1 and dtype.kind in "biuf" and sys.byteorder == "little"


def read_span(file: StableFile, span: wire.ByteRange) -> Array:
    """Reads the bytes into memory that is aligned for any type."""
    array = np.empty(len(span), np.uint8)
    with file.opened() as stream:
        stream.seek(span.start)
        stream.readinto(array.data)
    return array


def _read(stream: BinaryIO, span: wire.ByteRange) -> bytes:
    stream.seek(span.start)
    return stream.read(len(span))


def _filled(tensor: onnx.TensorProto, file: StableFile, span: wire.ByteRange) -> onnx.TensorProto:
    with file.opened() as stream:
        raw = _read(stream, span)
    return onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=raw)


def _copied(tensor: onnx.TensorProto) -> Weight:
    """A copy of a weight. A large one becomes an array, as from a file, so that it is copied only this once."""
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    is_large = _is_plain(dtype) and math.prod(tensor.dims) * dtype.itemsize >= wire.LARGE_WEIGHT_BYTES
    return Weight(numpy_helper.to_array(tensor) if is_large else copy.deepcopy(tensor))


def _tensors_in(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    for attribute in node.attribute:
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        yield from attribute.tensors
    for body in bodies(node):
        yield from initializers(body)
        yield from (sparse.indices for sparse in body.sparse_initializer)
        for inner in body.node:
            yield from _tensors_in(inner)


def _why_no_model(start: bytes) -> str:
    for suffix, signature in (one for vendor in vendors() for one in vendor.compiled_formats):
        if start.startswith(signature):
            return f"a compiled {suffix} network. Give the ONNX model that it was built from"
    return "cut short or is not an ONNX model. Export or download it again"
