"""Brings the huge constants of an attention mask down to a size that 8 bits can hold beside the scores."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npufit.graph import Array, Graph, Node, Op, Tensor
from npufit.graph.op_types import COPIES
from npufit.numerics.reference import Feeds
from npufit.numerics.streaming import Stream
from npufit.numerics.tolerances import SENTINEL_FROM
from npufit.quantizer.balancing.editing import GraphEdit, NewOp
from npufit.quantizer.balancing.layers import is_plain

_VANISHES = 20.0  # a score this far below its row's largest has a share of 2e-9, which float32 cannot add to 1
_HEADROOM = 2.0  # other inputs may give scores this many times as large as the samples do
_CARRIERS = (*COPIES, "Cast", "Concat", "Trilu")
_LONGEST_WAY = 1024


@dataclass(frozen=True)
class _Mask:
    node: Node
    position: int  # of the constant
    tensors: list[str]  # those that hold its huge values
    softmaxes: list[Op]
    sums: list[Op]  # the Adds that put it on the scores
    huge: float


def bound_masks(graph: Graph, held: Collection[str], samples: Sequence[Feeds]) -> tuple[Graph, int, float]:
    """Also returns the number of constants, and the size of scores up to which the result is the same."""
    masks = [mask for op in graph.ops() for mask in _masks(op, held)]
    if not masks:
        return graph, 0, 0.0
    sizes = _score_sizes(graph, masks, samples)
    edit, count, limit = (
        GraphEdit(graph),
        0,
        _HEADROOM * max(1.0, *(size for size in sizes.values() if size < np.inf), 0),
    )
    depth = 2 * limit + _VANISHES
    floored: set[Node] = set()
    for mask in masks:
        # Where a whole row is masked, a sum either keeps the scores or rounds them all away. So must the new one.
        swallows = bool(mask.sums) and np.float32(mask.huge) + np.float32(limit) == np.float32(mask.huge) > -np.inf
        is_clear = swallows or not mask.sums or mask.huge >= -SENTINEL_FROM or mask.huge == -np.inf
        is_floored = swallows and _may_mask_a_row(graph, mask)
        if max(sizes[one] for one in mask.softmaxes) == np.inf or 2 * depth > -mask.huge:
            continue
        if not is_clear and _may_mask_a_row(graph, mask):
            continue
        value = graph.value(mask.node.inputs[mask.position])
        edit.set_constant(mask.node, mask.position, np.where(_is_huge(value), -depth, value))
        for name in mask.tensors:
            edit.mark_changed(name)
        floored.update(one.node for one in mask.softmaxes if is_floored)
        count += 1
    for node in floored:
        edit.put_before(node, 0, [NewOp.clip(graph, limit - depth)])  # free: the range of its operand does it
    return (edit.done(), count, limit) if count else (graph, 0, 0.0)


def _masks(op: Op, held: Collection[str]) -> Iterator[_Mask]:
    """Its huge constants, if they reach nothing but the scores of Softmaxes."""
    for position, tensor in enumerate(op.inputs) if op.type in ("Add", "Where", "Mul") and is_plain(op) else ():
        if not tensor.is_constant or tensor.dtype != "float32" or not _is_huge(tensor.value).any():
            continue
        sizes = np.unique(tensor.value[_is_huge(tensor.value)])
        way, softmaxes = [op], []
        for one in way:
            softmaxes += [reader for reader in one.consumers if reader.type == "Softmax"]
            way += [reader for reader in one.consumers if reader.type != "Softmax" and reader not in way]
            if not _carries(one, op) or one.name in held or len(way) > _LONGEST_WAY:
                break
        else:
            if softmaxes and len(sizes) == 1 and not any(one.name in held for one in softmaxes):
                tensors = [result.name for one in way for result in one.outputs]
                sums = [one for one in way if one.type == "Add"]
                yield _Mask(op.node, position, tensors, softmaxes, sums, float(sizes[0]))


def _carries(op: Op, first: Op) -> bool:
    is_inner = is_plain(op) and not any(result.is_graph_output for result in op.outputs)
    return is_inner and (op is first or op.type in (*_CARRIERS, "Add", "Where"))


def _score_sizes(graph: Graph, masks: Sequence[_Mask], samples: Sequence[Feeds]) -> dict[Op, float]:
    """The largest score of each Softmax, masked ones included. Infinite where a Mul's mask is not just 0 and 1."""
    watched: dict[str, list[Op]] = {}
    weights: dict[str, list[Op]] = {}
    for mask in masks:
        first = graph.op(mask.node)
        for tensor in (*(one.inputs[0] for one in mask.softmaxes), *(x for one in mask.sums for x in one.variables)):
            watched.setdefault(tensor.name, []).extend(mask.softmaxes)
        if first.type == "Mul":
            weights.setdefault(first.variables[0].name, []).extend(mask.softmaxes)
    sizes = {one: 0.0 for mask in masks for one in mask.softmaxes}
    stream = Stream(graph, {*watched, *weights})
    for feeds in samples:
        for name, values in stream(feeds):
            size = float(np.abs(values).max(initial=0, where=values > -SENTINEL_FROM / 2))
            for softmax in watched.get(name, ()):
                sizes[softmax] = max(sizes[softmax], size)
            for softmax in weights.get(name, ()) if name in weights and ((values != 0) & (values != 1)).any() else ():
                sizes[softmax] = np.inf
    return sizes


def _may_mask_a_row(graph: Graph, mask: _Mask) -> bool:
    """False for a constant, such as a causal mask, added right before the Softmax that leaves each row a score."""
    op, constant = graph.op(mask.node), Tensor(graph, mask.node.inputs[mask.position])
    if op.type != "Add" or op.consumers != mask.softmaxes:
        return True
    masked = _is_huge(constant.value).reshape((1,) * (op.output.rank - constant.rank) + constant.shape)
    return any(masked.all(one.attrs["axes"]).any() for one in mask.softmaxes)


def _is_huge(values: Array) -> Array:
    return values <= -SENTINEL_FROM
