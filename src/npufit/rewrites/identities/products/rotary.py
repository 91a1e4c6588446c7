"""RotaryEmbedding, ONNX's and ONNX Runtime's. It turns each pair (a, b) of a head's features by its token's angle."""

import numpy as np

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.arithmetic import negated
from npufit.rewrites.identities.shared.axes import AlongAxis, take
from npufit.rewrites.identities.shared.axis_maps import take_by_matmul
from npufit.rewrites.registry import Grade, require, rewrite


@rewrite("RotaryEmbedding", grade=Grade.ROUNDING)
def rotary_to_slices(op: Op, g: Builder) -> Tensor:
    """RotaryEmbedding([a, b]) = [a, b] * [cos, cos] + [b, a] * [-sin, sin], where Slices and a Concat give [b, a]"""
    return _rotated(op, g, take)


@rewrite("RotaryEmbedding", grade=Grade.ROUNDING)
def rotary_to_matmul(op: Op, g: Builder) -> Tensor:
    """RotaryEmbedding([a, b]) = [a, b] * [cos, cos] + [b, a] * [-sin, sin], where a MatMul gives [b, a]"""
    return _rotated(op, g, take_by_matmul)


def _rotated(op: Op, g: Builder, pick: AlongAxis) -> Tensor:
    x, (cos, sin) = op.inputs[0], _angles(op, g)
    pairs = cos.shape[-1]
    turned = op.attrs.get("rotary_embedding_dim") or 2 * pairs
    require(turned == 2 * pairs, "its tables do not have one column for each pair")
    if x.rank == 3:  # [batch, tokens, heads * features]
        heads = g.reshape(x, (*x.shape[:2], op.attrs.get("num_heads") or x.shape[2] // turned, -1))
        per_token = (*cos.shape[:2], 1, turned)
    else:  # [batch, heads, tokens, features]
        heads, per_token = x, (cos.shape[0], 1, cos.shape[1], turned)
    features = np.arange(turned)
    if op.attrs.get("interleaved"):
        pair, is_second, partner = features // 2, features % 2, features ^ 1
    else:
        pair, is_second, partner = features % pairs, features // pairs, np.roll(features, pairs)
    signed_sin = g.concat([negated(g, sin), sin], 2)
    own_share = g.reshape(pick(g, cos, 2, pair), per_token)
    partner_share = g.reshape(pick(g, signed_sin, 2, pair + pairs * is_second), per_token)
    front = g.slice(heads, 3, 0, turned)
    result = g.add(g.mul(front, own_share), g.mul(pick(g, front, 3, partner), partner_share))
    rest = [g.slice(heads, 3, turned, heads.shape[3])] if turned < heads.shape[3] else []
    return g.reshape(g.concat([result, *rest], 3), x.shape)


def _angles(op: Op, g: Builder) -> list[Tensor]:
    """The cosines and the sines, as [batch or 1, tokens, pairs]."""
    if op.node.domain:
        require(op.attrs.get("scale", 1) == 1 and not op.attrs.get("is_packed_batching"), "it is scaled or packed")
        x, positions, *tables = op.inputs
        if positions.rank < 2:  # only that of the first token
            positions = g.add(g.reshape(positions, (1, 1)), np.arange(x.shape[-2]))
    elif given := op.input(3):
        positions, tables = given, list(op.inputs[1:3])
    else:
        return list(op.inputs[1:3])
    return [g.op("Gather", table, positions) for table in tables]
