"""Attention and RotaryEmbedding: the fused operators spelt out, and spelt-out blocks in the usual layout."""

import math

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.graph.node import FLOAT16_MAX
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.products.matmul import MAX_MATRICES, matrices
from npufit.rewrites.identities.shared.arithmetic import uniform_value
from npufit.rewrites.identities.shared.axes import AlongAxis, take
from npufit.rewrites.identities.shared.axis_maps import take_by_matmul
from npufit.rewrites.identities.shared.permuting import flipped, is_flip
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, require, rewrite

_MASKED_SCORE = -10000.0  # ONNX Runtime's default for its own operators


@rewrite("Attention", "MultiHeadAttention", grade=Grade.ROUNDING)
def attention_to_primitives(op: Op, g: Builder) -> list[Tensor]:
    """Attention(Q, K, V) = Softmax(Q @ Transpose(K) * scale + mask) @ V, for each head"""
    results = _runtime_attention(op, g) if op.node.domain else _standard_attention(op, g)
    places = [index for index, name in enumerate(op.node.outputs) if name]
    require(max(places) < len(results), "it gives its scores or its cache too")
    return [results[index] for index in places]


@rewrite("MatMul", "Softmax", grade=Grade.ROUNDING)
def attention_by_heads(op: Op, g: Builder) -> Tensor:
    """Softmax(Q @ K * scale) @ V on stacks = the same on matrices, head by head, which needs one head's memory"""
    scores, gain, softmax, mix = _block(op, g)
    require(mix.inputs[0].producer is softmax, "the probabilities are not the first operand")
    operands = [*scores.inputs, mix.inputs[1]]
    require(len({x.shape[:-2] for x in operands}) == 1, "its heads are broadcast")
    require(1 < math.prod(operands[0].shape[:-2]) <= MAX_MATRICES, f"it has one head, or more than {MAX_MATRICES}")
    heads = []
    for query, key, value in zip(*(matrices(g, x) for x in operands)):
        head = g.op("MatMul", g.op("Softmax", g.affine(g.op("MatMul", query, key), gain), axis=1), value)
        heads.append(g.reshape(head, (1, 1, *head.shape)))
    return g.reshape(g.concat(heads, 1), mix.output.shape)


@rewrite("MatMul", "Softmax", "Transpose", grade=Grade.ROUNDING)
def attention_to_usual_layout(op: Op, g: Builder) -> Tensor:
    """V @ Transpose(Softmax(Q @ K * scale)), as Ultralytics writes it = DeiT's layout, with tokens as rows"""
    scores, gain, softmax, mix = _block(op, g)
    flip = mix.inputs[1].producer
    require(flip and flip.type == "Transpose" and flip.inputs[0].producer is softmax, "it has the usual layout already")
    swapped: dict[str, Tensor] = {}

    def by_tokens(x: Tensor) -> Tensor:
        """x transposed. A part of a fused projection is cut from that projection's transpose instead."""
        split = x.producer
        if split is None or split.type != "Split" or split.attrs["axis"] != x.rank - 2:
            return flipped(g, x)
        g.absorb(split)
        if split.name not in swapped:
            swapped[split.name] = flipped(g, split.inputs[0])
        index = [part.root for part in split.outputs].index(x.root)
        start = sum(split.attrs["split"][:index])
        return g.slice(swapped[split.name], x.rank - 1, start, start + x.shape[-2])

    query, turn = scores.inputs[0], scores.inputs[0].producer
    if turn and is_flip(turn):
        g.absorb(turn)
        query = by_tokens(turn.inputs[0])
    logits = g.op("MatMul", g.affine(query, gain), flipped(g, by_tokens(scores.inputs[1])))
    return flipped(g, g.op("MatMul", g.op("Softmax", logits, axis=logits.rank - 1), by_tokens(mix.inputs[0])))


def _block(op: Op, g: Builder) -> tuple[Op, float, Op, Op]:
    """The first MatMul, the factor after it, the Softmax and the second MatMul around `op`. Absorbs them all."""
    near = [op, *op.producers, *op.consumers]
    near += [
        far for one in near[1:] if one.type in ("Mul", "Div", "Transpose") for far in (*one.producers, *one.consumers)
    ]
    for softmax in (one for one in near if one.type == "Softmax"):
        rank, before, after = softmax.output.rank, softmax.inputs[0].producer, softmax.only_consumer
        members, gain = [softmax], 1.0
        if before and before.type in ("Mul", "Div") and len(before.variables) == 1:
            factor = uniform_value(next(x for x in before.inputs if x.is_constant))
            if factor and (before.type == "Mul" or before.inputs[1].is_constant):
                members.append(before)
                gain, before = factor if before.type == "Mul" else 1 / factor, before.variables[0].producer
        if after and is_flip(after):
            members.append(after)
            after = after.only_consumer
        if before and after and before.type == after.type == "MatMul" and softmax.attrs["axes"] == (rank - 1,):
            members.append(before)
            is_sealed = all(one.only_consumer for one in members) and before.output.shape == softmax.output.shape
            are_matrices = min(x.rank for x in (*before.inputs, *after.inputs)) >= 2
            is_apart = after.inputs[0].root != after.inputs[1].root
            if is_sealed and are_matrices and is_apart and op in (*members, after):
                g.absorb(*members, after)
                return before, gain, softmax, after
    raise Declined("it is not part of a MatMul, Softmax, MatMul block")


def _standard_attention(op: Op, g: Builder) -> list[Tensor]:
    require(op.input(6) is None, "its keys have lengths of their own")
    require(max(op.attrs.get(f"{side}_window_size", -1) for side in ("left", "right")) < 0, "it has a sliding window")
    query, key, value = op.inputs[:3]
    if query.rank == 3:
        query = _to_heads(g, query, op.attrs["q_num_heads"])
        key, value = (_to_heads(g, x, op.attrs["kv_num_heads"]) for x in (key, value))
    past_key, past_value = op.input(4), op.input(5)
    if past_key and past_value:
        key, value = g.concat([past_key, key], 2), g.concat([past_value, value], 2)
    scores = _scores(g, query, _repeated(g, key, query.shape[1]), op.attrs.get("scale"))
    if cap := op.attrs.get("softcap"):
        scores = g.mul(g.op("Tanh", g.mul(scores, 1 / cap)), cap)
    bias = op.input(3)
    if bias:
        require(bias.shape[-1] == key.shape[2], "its mask is shorter than its keys")
        bias = bias if bias.is_float else g.op("Where", bias, g.constant(0, query.dtype), -np.inf)
    if op.attrs["is_causal"]:
        causal = g.constant(_causal(scores, past_key.shape[2] if past_key else 0), query.dtype)
        bias = g.add(bias, causal) if bias else causal
    weights = _masked_softmax(g, scores, bias) if bias else g.op("Softmax", scores, axis=3)
    mixed = g.op("MatMul", weights, _repeated(g, value, query.shape[1]))
    return [_from_heads(g, mixed) if op.inputs[0].rank == 3 else mixed, key, value]


def _masked_softmax(g: Builder, scores: Tensor, bias: Tensor) -> Tensor:
    """A row that is masked all through gives zeros, where a plain Softmax gives NaN."""
    is_open = g.op("Greater", g.op("ReduceMax", bias, axes=[bias.rank - 1], keepdims=1), -np.inf)
    if is_open.is_constant and is_open.value.all():
        return g.op("Softmax", g.add(scores, bias), axis=3)
    weights = g.op("Softmax", g.add(scores, g.op("Where", is_open, bias, 0)), axis=3)
    return g.mul(weights, g.cast(is_open, scores.dtype))


def _runtime_attention(op: Op, g: Builder) -> list[Tensor]:
    is_projecting = op.type == "Attention"
    mask, bias = op.input(3 if is_projecting else 4), op.input(5)
    require(not op.input(4 if is_projecting else 6) and not op.attrs.get("do_rotary"), "it has a cache, or rotates")
    parts = _projections(op, g) if is_projecting else _biased(op, g)
    query, key, value = (_to_heads(g, x, op.attrs["num_heads"]) for x in parts)
    scores = g.affine(_scores(g, query, key, op.attrs.get("scale")), offset=bias)
    masked = op.attrs.get("mask_filter_value", _MASKED_SCORE)
    if mask:
        batch, keys = key.shape[0], key.shape[2]
        require(mask.shape in ((batch,), (batch, keys)), "its mask is neither lengths nor one flag a key")
        kept = g.cast(g.reshape(mask, (batch, 1, 1, -1)), query.dtype)
        kept = g.add(kept, -np.arange(keys, dtype=float)) if mask.rank == 1 else kept
        kept = g.op("Clip", kept, min=0, max=1)
        if masked < -FLOAT16_MAX:
            # In fp16, 0 times such a value is not 0. It swallows the score that it is added to, so take that out.
            scores, masked = g.mul(scores, kept), -FLOAT16_MAX / 2
        scores = g.add(scores, g.mul(g.minus(1, kept), masked))
    if op.attrs.get("unidirectional"):
        scores = g.add(scores, _causal(scores, 0))
    return [_from_heads(g, g.op("MatMul", g.op("Softmax", scores, axis=3), value))]


def _projections(op: Op, g: Builder) -> list[Tensor]:
    x, weight, bias = op.inputs[0], op.inputs[1], op.input(2)
    ends = np.cumsum(op.attrs.get("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3).tolist()
    return [
        g.affine(g.op("MatMul", x, g.slice(weight, 1, start, end)), offset=bias and g.slice(bias, 0, start, end))
        for start, end in zip([0, *ends], ends)
    ]


def _biased(op: Op, g: Builder) -> list[Tensor]:
    parts, bias = [x for x in op.slots[:3] if x and x.rank == 3], op.input(3)
    require(len(parts) == 3, "its query, key and value are packed together")
    ends = np.cumsum([x.shape[2] for x in parts]).tolist()
    return [g.affine(x, offset=bias and g.slice(bias, 0, end - x.shape[2], end)) for x, end in zip(parts, ends)]


def _scores(g: Builder, query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    # The scale goes first, so that the products stay inside fp16's range.
    return g.op("MatMul", g.affine(query, scale or 1 / math.sqrt(query.shape[3])), flipped(g, key))


def _causal(scores: Tensor, offset: int) -> Array:
    return np.triu(np.full(scores.shape[2:], -np.inf), offset + 1)


def _to_heads(g: Builder, x: Tensor, heads: int) -> Tensor:
    return g.transpose(g.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))


def _from_heads(g: Builder, x: Tensor) -> Tensor:
    return g.reshape(g.transpose(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], -1))


def _repeated(g: Builder, x: Tensor, heads: int) -> Tensor:
    """Keys or values that several heads share, once for each."""
    batch, groups = x.shape[:2]
    grouped = g.reshape(x, (batch, groups, 1, -1))
    copies = g.expand(grouped, (batch, groups, heads // groups, grouped.shape[3]))
    return g.reshape(copies, (batch, heads, *x.shape[2:]))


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
    signed_sin = g.concat([g.negated(sin), sin], 2)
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
