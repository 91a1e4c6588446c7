"""A grid for each new tensor of a quantised rewrite: sound, so that nothing is clipped, and exact where one exists."""

from collections.abc import Mapping

import numpy as np

from npufit.graph import Array, Node, Op, Quant
from npufit.graph.constants import run_node
from npufit.graph.work import MOVES
from npufit.rewrites.builder import Builder
from npufit.rewrites.registry import Declined

# Their results lie within the range of their operand.
_AVERAGES = frozenset({"AveragePool", "GlobalAveragePool", "ReduceMean", "Resize", "Pad", "Relu"})
_UNARY = frozenset(
    {
        *("Abs", "Neg", "Clip", "LeakyRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf"),
        *("Exp", "Softplus", "Softsign", "Gelu", "Mish", "Sin", "Cos", "Floor", "Ceil", "Round", "Sign", "Sqrt"),
    }
)
# Their extremes are at the corners of their operands' ranges.
_BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
_SAMPLED_POINTS = 1021


def choose_grids(builder: Builder, nodes: list[Node], results: Mapping[str, Quant]) -> dict[str, Quant]:
    """`results` gives the grids that the surrounding model has already fixed."""
    draft = builder.draft
    fixed = {name: tensor.quant for name, tensor in builder.sources.items() if tensor.quant and not tensor.is_constant}
    fixed |= {**builder.pinned, **results}
    # What is only moved into a result may as well be rounded to its grid at once: one rounding instead of two.
    for node in reversed(nodes):
        if (node.op in MOVES or node.op == "Concat") and (grid := fixed.get(node.outputs[0])):
            for name in node.inputs if node.op == "Concat" else node.inputs[:1]:
                if name in draft.producers and len(draft.consumers(name)) == 1:
                    fixed.setdefault(name, grid)
    grids = dict(fixed)
    for op in map(draft.op, nodes):
        for tensor in op.outputs:
            if tensor.is_float and tensor.name not in grids:
                grids[tensor.name] = _grid_of(builder, op, grids)
    return grids


def _grid_of(builder: Builder, op: Op, grids: Mapping[str, Quant]) -> Quant:
    operands = [grids[tensor.name] for tensor in op.inputs if tensor.name in grids]
    if not operands:
        raise Declined(f"no range is known for the result of its {op.type}")
    first = operands[0]
    is_joined = op.type in ("Concat", "Max", "Min") and all(first.same_as(grid) for grid in operands)
    if op.type in MOVES or op.type in _AVERAGES or (is_joined and _holds_constants(builder, op, first)):
        return first
    low, high = _range_of(builder, op, grids)
    if not np.isfinite([low, high]).all():
        raise Declined(f"the result of its {op.type} has no finite range")
    return Quant.covering(low, high, first.dtype)


def _holds_constants(builder: Builder, op: Op, grid: Quant) -> bool:
    values = (builder.value_of(tensor.name) for tensor in op.inputs)
    return all(value is None or grid.range[0] <= value.min() <= value.max() <= grid.range[1] for value in values)


def _range_of(builder: Builder, op: Op, grids: Mapping[str, Quant]) -> tuple[float, float]:
    def bounds(index: int) -> Array:
        name = op.inputs[index].name
        value = builder.value_of(name)
        if value is None and name not in grids:
            raise Declined(f"no range is known for an operand of its {op.type}")
        return np.array(grids[name].range if value is None else (value.min(), value.max()), np.float64)

    if op.type == "Softmax":
        reach = np.array([0.0, 1.0])
    elif op.type == "Concat":
        reach = np.concatenate([bounds(index) for index in range(len(op.inputs))])
    elif op.type in _BINARY and len(op.inputs) == 2:
        reach = _BINARY[op.type].outer(bounds(0), bounds(1))
    elif op.type in _UNARY:
        low, high = bounds(0)
        points = np.append(np.linspace(low, high, _SAMPLED_POINTS), 0).astype(op.inputs[0].dtype)
        settings = [builder.value_of(name) if name else None for name in op.node.inputs[1:]]
        reach = run_node(op.node, [points, *settings], builder.draft.opsets)[0]
        reach = reach[~np.isnan(reach)]
    elif op.type == "ReduceSum":
        reach = bounds(0) * (op.inputs[0].size // op.output.size)
    elif op.type in ("Conv", "MatMul", "Gemm") and (weight := builder.value_of(op.inputs[1].name)) is not None:
        reach = _linear_reach(op, weight, *bounds(0))
        if len(op.inputs) > 2:
            bias = builder.value_of(op.inputs[2].name)
            reach = (
                reach + bias.reshape(-1)
                if bias is not None and bias.size == reach.shape[1]
                else np.add.outer(reach, bounds(2))
            )
    else:
        raise Declined(f"no range is known for the result of its {op.type}")
    return float(reach.min()), float(reach.max())


def _linear_reach(op: Op, weight: Array, low: float, high: float) -> Array:
    """The lowest and highest sum of each output channel. Padding is covered, since every grid holds zero."""
    channels_first = op.type == "Conv" or op.attrs.get("transB")
    rows = weight.reshape(len(weight), -1) if channels_first else weight.reshape(-1, weight.shape[-1]).T
    positive, negative = np.maximum(rows, 0).sum(1), np.minimum(rows, 0).sum(1)
    return np.stack([positive * low + negative * high, positive * high + negative * low])
