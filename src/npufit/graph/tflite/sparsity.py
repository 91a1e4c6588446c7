"""Sparse weights, which TFLite stores as a tree with one level for each axis and each axis of a block."""

import math
from typing import Any

import numpy as np

from npufit.graph.node import Array, Shape

_DENSE = 0


def densify(values: Array, shape: Shape, sparsity: Any) -> Array:
    """Raises ValueError or IndexError when the parts do not fit."""
    levels = sparsity.dimMetadata or []
    traversal = [int(axis) for axis in _listed(sparsity.traversalOrder)]
    blocked = [int(axis) for axis in _listed(sparsity.blockMap)]
    if sorted(traversal) != list(range(len(shape) + len(blocked))) or len(levels) != len(traversal):
        raise ValueError("the levels are not the axes")
    paths: list[Array] = []  # for each level so far, the index of every branch
    count = 1
    for level in levels:
        if level.format == _DENSE:
            if not 0 < count * level.denseSize <= math.prod(shape):
                raise ValueError("a level is larger than the tensor")
            children, indices = np.full(count, level.denseSize), np.tile(np.arange(level.denseSize), count)
        else:
            children = np.diff(_listed(level.arraySegments.values))
            indices = _listed(level.arrayIndices.values)
            if children.size != count or children.sum() != indices.size or children.min(initial=0) < 0:
                raise ValueError("the segments do not cover the indices")
        paths = [*(np.repeat(path, children) for path in paths), indices]
        count = indices.size
    by_axis = dict(zip(traversal, paths))
    for inner, axis in enumerate(blocked, len(shape)):
        if not 0 <= axis < len(shape):
            raise ValueError("a block has no axis")
        by_axis[axis] = by_axis[axis] * levels[traversal.index(inner)].denseSize + by_axis[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(by_axis[axis] for axis in range(len(shape)))] = values[:count]
    return dense


def _listed(vector: Any) -> Array:
    return np.asarray(() if vector is None else vector, np.int64)
