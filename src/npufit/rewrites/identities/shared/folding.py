"""A banded matrix along the height or width of an image, by Convs at stride 1 and zero Pads.

An unpadded Conv whose taps are a whole stretch apart, with one tap for each result, puts the stretches of an axis on
the channels. After a Pad, its mirror image puts them back. So no plane is reshaped, transposed, cut or joined.
"""

import math
from itertools import combinations_with_replacement

import numpy as np

from npufit.graph import Array, Tensor
from npufit.graph.work import ORDINARY_GROUPS
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import require_unmasked
from npufit.rewrites.identities.shared.axis_maps import fractions
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import require

_KERNELS = (3, 5, 7)  # the lengths that the oldest importers take
_BLOCKS = (*range(7, 0, -1), *range(8, 17))  # best first: long ones take fewer groups, but beyond 7 a second stage
_MOST_STAGES = 8


def map_axis_by_folding(g: Builder, x: Tensor, axis: int, matrix: Array) -> Tensor:
    """Folds the axis into short windows, turns each into a block of results by its own weights, and unfolds those."""
    require(x.rank == 4 and axis >= 2, "it does not work on the planes of a rank-4 tensor")
    require_unmasked(x)
    (wanted, length), channels = matrix.shape, x.shape[1]
    block, hop, lead, window = _tiling(matrix)
    outer = _factors(max(math.ceil(wanted / block), math.ceil((lead + length - window) / hop) + 1))
    count, inner = math.prod(outer), _factors(block)
    most_groups = count * math.prod(inner[:-1])  # of one channel
    slabs = min(math.ceil(channels / max(ORDINARY_GROUPS // most_groups, 1)), g.parameters.max_parts)
    sizes = [len(slab) for slab in np.array_split(range(channels), slabs)]
    rows, columns = np.nonzero(matrix)
    taps = np.zeros((count, math.prod(inner), window), x.dtype)
    taps[rows // block, rows % block, columns + lead - rows // block * hop] = matrix[rows, columns]
    quant = (x.quant or g.pinned.get(x.name)) if matrix.min() >= 0 else None

    def conv(x: Tensor, kernels: Array, dilation: int) -> Tensor:
        """`kernels` [count, results, operands, taps] go to the groups in turn, over and over."""
        groups = x.shape[1] // kernels.shape[2]
        weight = np.tile(np.concatenate(kernels).astype(x.dtype), (groups // len(kernels), 1, 1))
        dilations = (dilation, 1) if axis == 2 else (1, dilation)
        weights = fractions(g, np.expand_dims(weight, 5 - axis))
        return g.with_quant(g.conv(x, weights, group=groups, dilations=dilations), quant)

    def pad(x: Tensor, before: int, after: int) -> Tensor:
        require(after >= 0, "its result is too short")
        pads = np.zeros(8, np.int64)
        pads[[axis, axis + 4]] = before, after
        return g.with_quant(g.op("Pad", x, pads=pads.tolist(), mode="constant"), quant) if pads.any() else x

    def mapped(x: Tensor) -> Tensor:
        x = pad(x, lead, (count - 1) * hop + window - lead - length)
        for index, parts in enumerate(outer, 1):
            x = conv(x, np.eye(parts)[None, :, None], hop * math.prod(outer[index:]))
        x = conv(x, taps[:, :, None], 1)
        for factors, kept in ((inner, block if outer else wanted), (outer, wanted)):
            for index, parts in reversed(list(enumerate(factors))):
                size = x.shape[axis]
                padded = pad(x, (parts - 1) * size, (parts - 1) * size if index else kept - size)
                x = conv(padded, np.eye(parts)[None, None, ::-1], size)
        return x

    # Many channels go a slab at a time, which keeps the groups ordinary. Equal slabs share their weights.
    slices = g.multi("Split", slabs, x, axis=1, split=sizes) if slabs > 1 else [x]
    return g.concat([mapped(g.with_quant(one, quant)) for one in slices], 1)


def _tiling(matrix: Array) -> tuple[int, int, int, int]:
    """(block, hop, lead, window): block number i of the results reads `window` values from i * hop - lead on."""
    rows, columns = np.nonzero(matrix)
    for block in (one for one in _BLOCKS if one <= len(matrix) and rows.size):
        hop = max(1, round(block * matrix.shape[1] / len(matrix)))
        offsets = columns - rows // block * hop
        lead = max(0, -int(offsets.min()))
        if windows := [size for size in _KERNELS if size > offsets.max() + lead]:
            return block, hop, lead, windows[0]
    raise Declined(f"its weights do not fall into evenly spaced windows of {_KERNELS[-1]} values")


def _factors(count: int) -> tuple[int, ...]:
    """The kernel lengths, shortest first, whose product is the least that reaches `count`."""
    choices = (one for stages in range(_MOST_STAGES) for one in combinations_with_replacement(_KERNELS, stages))
    return min((one for one in choices if math.prod(one) >= count), key=math.prod)
