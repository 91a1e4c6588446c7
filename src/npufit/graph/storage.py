"""Gets a model's bytes off the disk: the file itself, and external data from inside its folder only."""

import errno
import math
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from npufit.errors import InputError
from npufit.files import read_bytes
from npufit.graph import wire
from npufit.graph.node import ELEMENTS, Weight, bodies

_MAX_PROTOBUF_BYTES = 2**31
# (offset, signature, what it is and what to do)
_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model. Run `git lfs pull`"),
    (4, b"TFL3", "a TFLite model. Convert it to ONNX first, for example with tf2onnx"),
    (4, b"ORTM", "in ONNX Runtime's own .ort format. Give the .onnx file that it was made from"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint. Export the model to ONNX first"),
    (0, b"\x80\x02", "a pickle, such as a PyTorch checkpoint. Export it with torch.onnx.export first"),
    (0, b"\x80\x04", "a pickle, such as a PyTorch checkpoint. Export it with torch.onnx.export first"),
    (0, b"\x80\x03", "a pickle, such as a PyTorch checkpoint. Export it with torch.onnx.export first"),
    (0, b"\x80\x05", "a pickle, such as a PyTorch checkpoint. Export it with torch.onnx.export first"),
    (0, b"\x93NUMPY", "a NumPy array, not a model. Sample data goes after --inputs"),
    (0, b"VPMN", "a compiled .nb network. Give the ONNX model that it was built from"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model. Convert it to ONNX first"),
    (0, b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (0, b"<", "a web page, not a model. Download the raw file"),
)


class Storage:
    """The files of one model."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.files: dict[Path, memoryview] = {}
        self._embedded: dict[str, memoryview] = {}

    def read_model(self, path: Path) -> onnx.ModelProto:
        data = self._map(path)
        if not data:
            raise InputError(f"{path} is empty. Export or download the model again.")
        for offset, signature, what in _OTHER_FORMATS:
            if data[offset : offset + len(signature)] == signature:
                raise InputError(f"{path} is {what}.")
        try:
            model, self._embedded = wire.parse(data)
        except (ValueError, DecodeError) as error:
            raise InputError(f"{path} is cut short or is not an ONNX model. Export or download it again.") from error
        return model

    def weight(self, tensor: onnx.TensorProto) -> Weight:
        _require_header(tensor)
        is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
        raw = self._external(tensor) if is_external else self._embedded.get(tensor.name)
        if raw is None:
            _require_content(tensor)
            return Weight(tensor)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if not _is_plain(dtype):
            return Weight(_filled(tensor, raw))
        if len(raw) != math.prod(tensor.dims) * dtype.itemsize:
            raise InputError(
                f"Weight {tensor.name!r} has {len(raw)} bytes, which do not fit its shape. Export it again."
            )
        return Weight(np.frombuffer(raw, dtype).reshape(tuple(tensor.dims)))

    def embed_attribute_data(self, node: onnx.NodeProto) -> None:
        """Pull in external tensors of attributes and bodies, so that no path outlives the loader's check."""
        for tensor in _tensors_in(node):
            _require_header(tensor)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(_filled(tensor, self._external(tensor)))
            _require_content(tensor)

    def _external(self, tensor: onnx.TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = os.fsdecode(entries.get("location", ""))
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
        data = self.files[file] if file in self.files else self._map(file)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        offset, length = str(entries.get("offset", 0))[:20], str(entries.get("length", 0))[:20]
        if offset.isdecimal() and length.isdecimal():
            size = int(length) or (
                math.prod(tensor.dims) * dtype.itemsize if _is_plain(dtype) else len(data) - int(offset)
            )
            if int(offset) + size <= len(data):
                return data[int(offset) : int(offset) + size]
        raise InputError(f"External data {location!r} is too short for weight {tensor.name!r}. Copy it again.")

    def _map(self, path: Path) -> memoryview:
        try:
            if not path.is_file() or not path.stat().st_size:
                content: bytes | mmap.mmap = read_bytes(path, _MAX_PROTOBUF_BYTES)
            else:
                with path.open("rb") as stream:
                    content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError from error
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        self.files[path] = memoryview(content)
        return self.files[path]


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


def _filled(tensor: onnx.TensorProto, raw: memoryview) -> onnx.TensorProto:
    return onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(raw))


def _tensors_in(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    for attribute in node.attribute:
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        yield from attribute.tensors
    for body in bodies(node):
        yield from body.initializer
        for sparse in body.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        for inner in body.node:
            yield from _tensors_in(inner)
