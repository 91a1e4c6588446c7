"""The parts of a tensor that have a scale of their own, such as a detector's scores beside its boxes."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np

from npufit.graph import Array, Graph, Op, Tensor, UnknownError
from npufit.graph.op_types import MOVES, RELABELS
from npufit.numerics.measures import MASK_VALUE, is_ordinary, is_real, peak, relative_error
from npufit.numerics.tolerances import FEWEST_IN_PART, NUMERICAL_ZERO, PART_SCALE_GAP

# In the first two, a value near zero means "no", however far off it is as a share of itself.
PartKind = Literal["probability", "rectified", "plain"]

_PROBABILITIES = frozenset({"Sigmoid", "HardSigmoid", "Softmax"})
_RECTIFIERS = frozenset({"Relu", "Clip", "LeakyRelu", "PRelu", "HardSwish", "Gelu", "Mish", "Swish", "Softplus"})
_KEEPS_KIND = MOVES | {"Cast", "Resize", "TopK", "Pad", "ReduceMean", "AveragePool", "GlobalAveragePool"}
_LONGEST_LOOK_BACK = 16  # operators


@dataclass(frozen=True)
class Part:
    name: str  # for a message; empty for the whole tensor
    kind: PartKind
    mask: Array | None = None  # where it lies; None for the whole tensor

    def of(self, values: Array) -> Array:
        return values if self.mask is None else values[self.mask]


WHOLE = Part("", "plain")


def parts_of(graph: Graph, name: str, expected: Array) -> list[Part]:
    """Parts that together are the tensor, whose values should be `expected`. Most tensors have one.

    They are what a Concat joined, where that differs in kind or in scale. Where the graph does not tell, they are the
    rows, columns or channels that are far smaller than the others.
    """
    tensor = Tensor(graph, name)
    if not is_real(expected) or expected.size < 2:
        return [Part("", kind_of(tensor, peak(expected)) if is_real(expected) else "plain")]
    sizes = np.abs(expected)
    if not sizes.max() < -MASK_VALUE:
        sizes = np.where(is_ordinary(expected), sizes, 0)
    joined = _joined_parts(tensor, sizes)
    return joined if len(joined) > 1 else _parts_by_scale(sizes, joined[0].kind)


def worst_part_error(graph: Graph, name: str, expected: Array, actual: Array) -> float:
    """The largest relative error of any part."""
    if expected.shape != actual.shape:
        return math.inf
    return max(relative_error(part.of(expected), part.of(actual)) for part in parts_of(graph, name, expected))


def _joined_parts(tensor: Tensor, sizes: Array) -> list[Part]:
    sources: list[Tensor] = []
    try:
        labels = _label_sources(tensor, sources, _LONGEST_LOOK_BACK)
    except UnknownError:
        labels = None
    if labels is None or len(sources) < 2 or labels.shape != sizes.shape:
        return [Part("", kind_of(tensor, float(sizes.max())))]
    peaks = np.zeros(len(sources), sizes.dtype)
    np.maximum.at(peaks, labels.reshape(-1), sizes.reshape(-1))
    has_scale = np.bincount(labels.reshape(-1), minlength=len(sources)) >= FEWEST_IN_PART
    alike = defaultdict(list)
    for index, (source, rank) in enumerate(zip(sources, _scale_ranks(np.where(has_scale, peaks, 0), 0))):
        alike[kind_of(source, peaks[index]), rank].append(index)
    if len(alike) == 1:
        return [Part("", next(iter(alike))[0])]
    return [
        Part(f"the values from {_source_name(sources[indices[0]])}", kind, np.isin(labels, indices))
        for (kind, _), indices in alike.items()
    ]


def _label_sources(tensor: Tensor, sources: list[Tensor], depth: int) -> Array:
    """For each value of `tensor`, the index in `sources` of the tensor that it was copied from."""
    op = tensor.producer if depth else None
    if op and op.type == "Concat" and not op.is_hub:
        return np.concatenate([_label_sources(one, sources, depth - 2) for one in op.inputs], op.attrs["axis"])
    if op and op.type == "Transpose":
        return _label_sources(op.inputs[0], sources, depth - 2).transpose(op.attrs["perm"])
    if op and (op.type in RELABELS or op.type == "Cast"):
        return _label_sources(op.inputs[0], sources, depth - 2).reshape(tensor.shape)
    sources.append(tensor)
    return np.broadcast_to(np.int32(len(sources) - 1), tensor.shape)


def _source_name(tensor: Tensor) -> str:
    for _ in range(_LONGEST_LOOK_BACK):
        if tensor.producer is None or tensor.producer.type not in RELABELS:
            break
        tensor = tensor.producer.inputs[0]
    return f"{tensor.producer.type} {tensor.producer.name}" if tensor.producer else repr(tensor.root)


def kind_of(tensor: Tensor, largest: float) -> PartKind:
    """What its values are, by the operators that computed them and by the `largest` of them."""
    kind = _likely_kind(tensor, _LONGEST_LOOK_BACK, {})
    return "plain" if kind == "probability" and largest > 1 else kind


def _likely_kind(tensor: Tensor, depth: int, joined: dict[Op, set[PartKind]]) -> PartKind:
    """`joined` holds the kinds that meet in each Mul and Concat, so that none is walked twice."""
    op = tensor.producer if depth > 0 else None
    if op is None or (op.type == "TopK" and tensor.type.dtype == np.int64):
        return "plain"
    if op.type in _KEEPS_KIND:
        return _likely_kind(op.inputs[0], depth - 1, joined)
    if op.type in ("Mul", "Concat") and not op.is_hub:
        kinds = joined[op] = joined.get(op) or {_likely_kind(one, depth - 1, joined) for one in op.inputs}
        if len(kinds) == 1:
            return next(iter(kinds))
        if op.type == "Concat" and "probability" in kinds:  # the scores may have been cut out of it again
            return "probability"
        if op.type == "Mul" and "probability" in kinds and len(op.variables) == 2:  # a gate, as in SiLU
            return "rectified"
    activation = op.node.attributes.get("activation", op.type)  # of a FusedConv or FusedGemm
    return "probability" if activation in _PROBABILITIES else "rectified" if activation in _RECTIFIERS else "plain"


def _parts_by_scale(sizes: Array, kind: PartKind) -> list[Part]:
    """Splits along the first axis whose slices fall into groups of far different scale."""
    for axis, length in enumerate(sizes.shape):
        if kind == "plain" and 1 < length <= sizes.size // FEWEST_IN_PART:
            peaks = sizes.max(axis=tuple(other for other in range(sizes.ndim) if other != axis), keepdims=True)
            ranks = _scale_ranks(peaks.reshape(-1), NUMERICAL_ZERO)
            if ranks.any():
                spread = np.broadcast_to(ranks.reshape(peaks.shape), sizes.shape)
                return [Part(_slices_name(axis, ranks == rank), kind, spread == rank) for rank in np.unique(ranks)]
    return [Part("", kind)]


def _scale_ranks(peaks: Array, zero: float) -> Array:
    """0 for the largest, and one more after each wide gap. Peaks up to `zero` times the largest have no scale: 0."""
    order = np.argsort(-peaks)
    order = order[peaks[order] > zero * peaks.max()]
    ranks = np.zeros(peaks.size, np.int32)
    ranks[order[1:]] = np.cumsum(peaks[order[:-1]] / PART_SCALE_GAP > peaks[order[1:]])
    return ranks


def _slices_name(axis: int, chosen: Array) -> str:
    at = np.flatnonzero(chosen)
    if at.size == 1:
        return f"index {at[0]} of axis {axis}"
    span = f"indices {at[0]} to {at[-1]}" if at[-1] - at[0] < at.size else f"{at.size} indices from {at[0]} on"
    return f"{span} of axis {axis}"
