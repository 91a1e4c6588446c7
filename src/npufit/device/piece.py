"""A model with its inputs: the thing that one call asks about."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from npufit.errors import InputError
from npufit.graph import Array, Graph, TensorType, to_proto
from npufit.graph.fingerprint import array_digest, graph_digest
from npufit.graph.runtime import RunError
from npufit.numerics import reference
from npufit.numerics.reference import Feeds

INSIDE = "\x1f"  # between a node's output and the way to values within that node, in `Piece.synthetic`


@dataclass(frozen=True, eq=False)
class Piece:
    graph: Graph
    feeds: Feeds
    synthetic: frozenset[str] = frozenset()  # the tensors whose values are made up; all others are the user's
    old_names: Mapping[str, str] = field(default_factory=dict)  # the user's name for each one that was replaced

    @cached_property
    def expected(self) -> Feeds | None:
        """ONNX Runtime's outputs, or None when it cannot run this model."""
        try:
            return reference.run(self.graph, self.feeds)
        except RunError:
            return None

    @cached_property
    def model_digest(self) -> str:
        return graph_digest(self.graph)

    @cached_property
    def digest(self) -> str:
        values = b"".join(array_digest(array) for array in self.feeds.values())
        return hashlib.sha256(self.model_digest.encode() + values).hexdigest()

    def changed(
        self, feeds: Feeds | None = None, *, made_up: frozenset[str] = frozenset(), **parts: Any
    ) -> "Piece | None":
        """This piece with other inputs or other parts of its graph. None when that is no sound model."""
        feeds = self.feeds if feeds is None else feeds
        inputs = {name: TensorType.of_array(array) for name, array in feeds.items()}
        try:
            graph = self.graph.copy(inputs=inputs, **parts)
            if unread := [name for name in feeds if not graph.is_used(name)]:
                return self.changed({k: v for k, v in feeds.items() if k not in unread}, made_up=made_up, **parts)
            if not made_up and not _onnx_agrees(graph) and _onnx_agrees(self.graph):
                return None
            result = Piece(graph, feeds, self.synthetic | made_up, self.old_names)
            return result if _is_as_sound(result, self) else None
        except InputError:
            return None


def is_plain_array(value: object) -> bool:
    """Whether an .npz can hold it: no sequence, no map and no text."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def plain_arrays(values: Mapping[str, Array]) -> dict[str, Array]:
    return {name: value for name, value in values.items() if is_plain_array(value)}


def _is_as_sound(new: Piece, old: Piece) -> bool:
    """A change may not bring in a failure to run, an empty result or a NaN, which are faults of their own."""
    if old.expected is None:
        return True
    if new.expected is None:
        return False
    for (name, after), before in zip(new.expected.items(), old.expected.values()):
        if not is_plain_array(after):
            continue
        is_static = new.graph.type(name).shape is not None
        if is_static and (new.graph.type(name).shape != after.shape or (before.size and not after.size)):
            return False
        if np.isfinite(before).all() and not np.isfinite(after).all():
            return False
    return True


def _onnx_agrees(graph: Graph) -> bool:
    """ONNX's shape rules and ONNX Runtime part ways at odd corners, such as a pooling window that starts outside."""
    try:
        onnx.shape_inference.infer_shapes(to_proto(graph), strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True
