"""The gaps that default quantisers leave in a QDQ model, and ONNX Runtime's own operators as standard ones."""

from collections.abc import Sequence

from npufit.graph import Op, Tensor
from npufit.graph.features.paths import model_reader
from npufit.graph.features.precision import float_constant
from npufit.graph.features.ranges import (
    NATURAL_RANGES,
    WIPED_OUT_BELOW_STEPS,
    WIPES_OUT,
    narrowest_input_steps,
    origin_of,
    would_wipe_out,
)
from npufit.graph.op_types import CONTROL_FLOW, MOVES, QDQ, RECURRENT
from npufit.graph.quantization import PLAIN_OPS_OF_INTEGER_FORMS
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.activation_names import Activation
from npufit.rewrites.identities.shared.permuting import flipped
from npufit.rewrites.ranges import COMMUTE_WITH_ROUNDING
from npufit.rewrites.registry import Grade, found, require, rewrite

_TAKE_CONSTANTS = (
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Mul", "Div", "Sum", "Mean", "Pow", "PRelu"),
    *("Concat", "Max", "Min", "Where", "InstanceNormalization", "LayerNormalization"),
)
# A rounding error before one of these turns into another index, size or decision.
_DECIDE = frozenset({"Cast", "Floor", "Ceil", "Round", "Equal", "Mod", "Range"})
_FLOAT_ONLY = RECURRENT | CONTROL_FLOW | QDQ
_MAX_NEIGHBOURS = 8


@rewrite(*_TAKE_CONSTANTS, grade=Grade.ROUNDING)
def quantize_constants(op: Op, g: Builder) -> Sequence[Tensor]:
    """op(x, c) = op(x, DQ(Q(c))), for a float constant of an operator that is quantised otherwise"""
    require(op.is_quantized and float_constant(op), "it is not a quantised operator with a float constant")
    return g.same(op)


@rewrite("Gemm", "MatMul", grade=Grade.ROUNDING)
def weights_without_blocks(op: Op, g: Builder) -> Sequence[Tensor]:
    """Weights with a scale for each block = their real values, which a quantised operator rounds to 8 bits anew"""
    weights = op.inputs[1]
    require(weights.is_constant and weights.quant and weights.quant.block_size, "its weights are not in blocks")
    return g.same(op, {weights: g.constant(weights.value)})


@rewrite("IsNaN", grade=Grade.ROUNDING)
def drop_nan_guard(op: Op, g: Builder) -> Tensor:
    """Where(IsNaN(x), c, y) = y for a quantised x, since no integer stands for NaN"""
    require(op.inputs[0].is_quantized, "its operand is not quantised")
    choice = found(op.only_consumer, "it guards no single Where")
    require(choice.type == "Where" and choice.inputs[2].shape == choice.output.shape, "it guards no single Where")
    g.absorb(op, choice)
    return choice.inputs[2]


@rewrite(grade=Grade.ROUNDING)
def share_neighbour_grids(op: Op, g: Builder) -> Sequence[Tensor]:
    """Q(Reshape(op(x))) = Q(Reshape(DQ(Q(op(x))))), and likewise before it, since a move or a clamp keeps the scale"""
    require(not op.is_quantized and op.type not in _FLOAT_ONLY, "it has no Q or DQ missing")
    chain = [op]
    while not chain[-1].output.is_quantized:
        following = found(chain[-1].only_consumer, "no QuantizeLinear follows it")
        is_plain = following.type in COMMUTE_WITH_ROUNDING and len(following.variables) == len(following.outputs) == 1
        require(is_plain and len(chain) < _MAX_NEIGHBOURS, "no QuantizeLinear follows it")
        chain.append(following)
    require(len(op.outputs) == 1, "it has several results")
    operands = {tensor: _since_dequantized(tensor, g) for tensor in op.variables if tensor.is_float}
    return _repeat(chain, g, operands)


@rewrite(grade=Grade.NOISE)
def quantize_operator(op: Op, g: Builder) -> Sequence[Tensor]:
    """op(x) = DQ(Q(op(DQ(Q(x))))), for a float operator in a quantised model, with ranges from the sample data"""
    require(model_reader("model.quantized")(op.graph), "the model is not quantised")
    require(not op.is_quantized and op.type not in _FLOAT_ONLY, "it has no Q or DQ missing")
    real = [tensor for tensor in (*op.variables, *op.outputs) if tensor.is_float]
    require(real and all(tensor.dtype == "float32" and tensor.size for tensor in real), "it has no float32 tensor")
    settings = (tensor.producer for reader in op.consumers for tensor in reader.parameter_inputs.values())
    is_deciding = op in settings or any(one.type in _DECIDE for one in op.consumers)
    require(not (is_deciding and op.output.is_float), "its result decides an index or a size")
    require(not would_wipe_out(op), WIPES_OUT)
    g.quantizes_edges = True
    return g.same(op)


@rewrite("Concat", grade=Grade.ROUNDING)
def concat_in_float(op: Op, g: Builder) -> Sequence[Tensor]:
    """DQ(Q(Concat(boxes, scores))) = Concat(boxes, scores) at a model's output, so that each keeps its own scale"""
    steps = narrowest_input_steps(op)
    is_wiping = op.is_quantized and steps is not None and steps < WIPED_OUT_BELOW_STEPS
    require(is_wiping, "it wipes out none of its inputs")
    chain = [op]
    while chain[-1].consumers:
        following = found(chain[-1].only_consumer, "more than one operator reads it")
        require(following.type in MOVES and len(following.variables) == 1, "it does not lead straight to an output")
        chain.append(following)
    operands = {tensor: _with_own_scale(tensor, g) for tensor in op.variables}
    made = set(g.draft.producers)
    results = _repeat(chain, g, operands)
    g.in_float |= g.draft.producers.keys() - made
    return results


def _repeat(chain: Sequence[Op], g: Builder, operands: dict[Tensor, Tensor]) -> list[Tensor]:
    """Absorbs and copies operators that each read the one before."""
    g.absorb(*chain)
    results = g.same(chain[0], operands)
    for op in chain[1:]:
        results = g.same(op, {op.inputs[0]: results[0]})
    return results


def _since_dequantized(tensor: Tensor, g: Builder) -> Tensor:
    """Copies the moves and Relus that a float operand has gone through since its DequantizeLinear."""
    chain: list[Op] = []
    source = tensor
    while not source.is_quantized:
        producer = found(source.producer, "no DequantizeLinear comes before it")
        keeps_scale = producer.type in MOVES | {"Relu"} and len(producer.variables) == len(producer.outputs) == 1
        require(keeps_scale and len(chain) < _MAX_NEIGHBOURS, "no DequantizeLinear comes before it")
        chain.insert(0, producer)
        source = producer.inputs[0]
    return _repeat(chain, g, {})[0] if chain else tensor


def _with_own_scale(tensor: Tensor, g: Builder) -> Tensor:
    """Computes scores again, to give them a scale of their own. Some quantisers give a Concat's inputs its scale."""
    first = origin_of(tensor).producer
    if not first or first.type not in NATURAL_RANGES or not first.is_quantized or not tensor.quant:
        return tensor
    if tensor.quant.step * WIPED_OUT_BELOW_STEPS < 1:
        return tensor
    chain = [found(tensor.producer, "no operator computes its scores")]
    while chain[0] is not first:
        chain.insert(0, found(chain[0].inputs[0].producer, "no operator computes its scores"))
    require(all(len(op.outputs) == 1 for op in chain), "its scores are wiped out before they reach it")
    return _repeat(chain, g, {})[0]


@rewrite("FusedConv", grade=Grade.ROUNDING)
def unfuse_conv(op: Op, g: Builder) -> Tensor:
    """FusedConv(x, W, B, Z) = activation(Conv(x, W, B) + Z)"""
    window = {key: op.attrs[key] for key in ("strides", "dilations", "pads", "group")}
    result = g.affine(g.conv(op.inputs[0], op.inputs[1], op.input(2), **window), offset=op.input(3))
    if not op.attrs.get("activation"):
        return result
    values = iter(op.attrs.get("activation_params", ()))
    return Activation.named(op.attrs["activation"], alpha=values, beta=values, min=values, max=values).apply(g, result)


@rewrite("FusedGemm", grade=Grade.ROUNDING)
def unfuse_gemm(op: Op, g: Builder) -> Tensor:
    """FusedGemm(A, B, C) = activation(Gemm(A, B, C))"""
    product = g.op("Gemm", *op.inputs, **{key: op.attrs.get(key) for key in ("alpha", "beta", "transA", "transB")})
    if not op.attrs.get("activation"):
        return product
    prefix = "activation_"
    values = {key.removeprefix(prefix): iter([value]) for key, value in op.attrs.items() if key.startswith(prefix)}
    return Activation.named(op.attrs["activation"], **values).apply(g, product)


@rewrite("FusedMatMul", "TransposeMatMul", grade=Grade.ROUNDING)
def unfuse_matmul(op: Op, g: Builder) -> Tensor:
    """FusedMatMul(A, B) = alpha * MatMul(A, B), after the Transposes that it names"""
    operands = []
    for letter, x in zip("AB", op.inputs):
        if op.attrs.get(f"transBatch{letter}"):
            x = g.transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1))
        operands.append(flipped(g, x) if op.attrs.get(f"trans{letter}") and x.rank > 1 else x)
    return g.affine(g.op("MatMul", *operands), op.attrs.get("alpha"))


@rewrite(*PLAIN_OPS_OF_INTEGER_FORMS, grade=Grade.ROUNDING)
def qoperator_to_qdq(op: Op, g: Builder) -> Tensor:
    """QLinearConv and its kin = DequantizeLinear, the plain operator, QuantizeLinear"""
    require(op.form, "it is not in QOperator form")
    require(op.type != "Softmax" or op.attrs["axes"] == (op.output.rank - 1,), "it spans other axes than the last")
    return g.like(op, *op.inputs)
