"""A grid for each new tensor of a quantised rewrite.

Without sample data a range is sound, so that nothing is ever clipped. With it, the range is narrowed to what the data
reaches, plus a margin.
"""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from npufit.errors import InputError, first_line
from npufit.graph import Array, Node, Op, QuantParams, Tensor
from npufit.graph.constants import run_node
from npufit.graph.features.ranges import NATURAL_RANGES, Range, origin_of
from npufit.graph.op_types import MOVES
from npufit.graph.operators import is_qdq_node
from npufit.graph.quantization import quant_of
from npufit.graph.runtime import RunError
from npufit.numerics.reference import Reference
from npufit.rewrites.bounds import linear_reach
from npufit.rewrites.builder import Builder
from npufit.rewrites.reasons import Declined
from npufit.rewrites.style import Style

# Rounding before one of these gives the same codes as rounding after it.
COMMUTE_WITH_ROUNDING = MOVES | {"Relu", "Clip"}
# Their results lie within the range of their operand.
_AVERAGES = frozenset({"AveragePool", "GlobalAveragePool", "ReduceMean", "Resize", "Pad", "Relu"})
_UNARY = frozenset(
    {
        *("Abs", "Neg", "Clip", "LeakyRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf"),
        *("Exp", "Softplus", "Softsign", "Gelu", "Mish", "Sin", "Cos", "Floor", "Ceil", "Round", "Sign", "Sqrt"),
        *("Asinh", "Atan"),
    }
)
# Their extremes are at the corners of their operands' ranges.
_BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
_SAMPLED_POINTS = 1021
_MARGIN = 1.25  # for the inputs that the samples do not show
_STAND_IN = (-1.0, 1.0)


class GridChooser:
    def __init__(self, builder: Builder, style: Style) -> None:
        self.builder, self.style = builder, style
        self.grids: dict[str, QuantParams] = {}
        self.has_guessed = False

    def choose(self, nodes: list[Node], results: Mapping[str, QuantParams]) -> dict[str, QuantParams]:
        """`results` gives the grids that the surrounding model has already fixed."""
        builder, draft, grids = self.builder, self.builder.draft, self.grids
        entering = {name: tensor for name, tensor in builder.sources.items() if not tensor.is_constant}
        grids |= {name: tensor.quant for name, tensor in entering.items() if tensor.quant}
        grids |= {**builder.pinned, **results}
        for name, tensor in entering.items():
            if tensor.is_float and name not in grids:
                grids[name] = grid_nearby(tensor) or self._covering(name, None, f"{tensor.name!r}")
        # What is only moved into a result may as well be rounded to its grid at once: one rounding instead of two.
        readers = Counter(name for node in nodes for name in set(node.inputs))  # the draft also holds unused nodes
        for node in reversed(nodes):
            if (node.op in COMMUTE_WITH_ROUNDING or node.op == "Concat") and len(node.outputs) == 1:
                for name in node.inputs if node.op == "Concat" else node.inputs[:1]:
                    if node.outputs[0] in grids and name in draft.producers and readers[name] == 1:
                        grids.setdefault(name, grids[node.outputs[0]])
        for op in map(draft.op, nodes):
            for tensor in op.outputs:
                if tensor.is_float and tensor.name not in grids and tensor.name not in builder.in_float:
                    grids[tensor.name] = self._grid_of(op, tensor.name)
        return grids

    def _grid_of(self, op: Op, name: str) -> QuantParams:
        operands = [self.grids[tensor.name] for tensor in op.inputs if tensor.name in self.grids]
        if operands:
            first = operands[0]
            is_joined = op.type in ("Concat", "Max", "Min") and all(first.same_as(grid) for grid in operands)
            is_averaged = op.type in _AVERAGES and op.attrs.get("mode") != "cubic" and not op.attrs.get("value")
            is_narrowed = self.style.calibration and op.type in ("GlobalAveragePool", "ReduceMean")
            if (
                op.type in MOVES
                or (is_averaged and not is_narrowed)
                or (is_joined and self._holds_constants(op, first))
            ):
                return first
        if self.builder.quantizes_edges and op.type in NATURAL_RANGES:
            return self.style.covering(*NATURAL_RANGES[op.type], self._code_type)
        return self._covering(name, self._sound_range(op), f"the result of its {op.type}")

    def _covering(self, name: str, sound: Range | None, subject: str) -> QuantParams:
        reach = sound
        if self.style.calibration:
            low, high = np.clip(np.multiply(self._measured[name], _MARGIN), *(sound or (-np.inf, np.inf)))
            # A tensor that the samples leave at zero says nothing of its range.
            reach = (float(low), float(high)) if low < high or sound is None else sound
        if reach is None:
            if not self.style.may_guess:
                raise Declined(f"no range is known for {subject}; --inputs gives one")
            self.has_guessed = True
        return self.style.covering(*(reach or _STAND_IN), self._code_type)

    @property
    def _code_type(self) -> np.dtype[np.generic]:
        return next((grid.dtype for grid in self.grids.values()), self.style.activations)

    @cached_property
    def _measured(self) -> dict[str, Range]:
        """What each real tensor of the draft reaches on the user's samples."""
        assert self.style.calibration
        draft, sources = self.builder.draft, self.builder.sources
        constants = {name: tensor.value for name, tensor in sources.items() if tensor.is_constant}
        variables = {name: tensor for name, tensor in sources.items() if name not in constants}
        names = [name for name in (*variables, *draft.producers) if Tensor(draft, name).is_float]
        reach = dict.fromkeys(names, (0.0, 0.0))
        samples = self.style.calibration.values(self.builder.covered[0].graph, (one.name for one in variables.values()))
        try:
            run = Reference(draft, names)
            for values in samples:
                feeds = {
                    name: tensor.packed.dequantize(values[tensor.name]) if tensor.packed else values[tensor.name]
                    for name, tensor in variables.items()
                }
                for name, array in run(feeds | constants).items():
                    finite = array[np.isfinite(array)]
                    reach[name] = float(finite.min(initial=reach[name][0])), float(finite.max(initial=reach[name][1]))
        except (RunError, InputError) as error:
            raise Declined(f"it cannot be run on the sample data ({first_line(error, 160)})") from error
        return reach

    def _holds_constants(self, op: Op, grid: QuantParams) -> bool:
        values = (self.builder.value_of(tensor.name) for tensor in op.inputs)
        return all(value is None or grid.range[0] <= value.min() <= value.max() <= grid.range[1] for value in values)

    def _sound_range(self, op: Op) -> Range | None:
        with np.errstate(all="ignore"):
            reach = self._reach(op)
        is_known = reach is not None and reach.size and (np.abs(reach) <= np.finfo(np.float32).max).all()
        return (min(float(reach.min()), 0.0), max(float(reach.max()), 0.0)) if reach is not None and is_known else None

    def _bounds(self, tensor: Tensor) -> Array:
        value = self.builder.value_of(tensor.name)
        if value is not None:
            return np.array([value.min(), value.max()] if value.size else [0, 0], np.float64)
        if tensor.name in self.grids:
            return np.array(self.grids[tensor.name].range)
        return np.array([0.0, 1.0] if tensor.dtype.kind == "b" else [-np.inf, np.inf])

    def _reach(self, op: Op) -> Array | None:
        """Values among which the result's extremes are."""
        bounds = [self._bounds(tensor) for tensor in op.inputs]
        if op.type in ("Softmax", "Hardmax"):
            return np.array([0.0, 1.0])
        if op.type in MOVES or op.type in ("Cast", "GlobalAveragePool", "ReduceMean"):
            return bounds[0]
        if op.type in ("Concat", "Where"):
            return np.concatenate(bounds[op.type == "Where" :])
        if op.type == "Pad":
            return np.append(bounds[0], op.attrs["value"])
        if op.type in _BINARY and len(bounds) == 2:
            return np.asarray(_BINARY[op.type].outer(*bounds))
        if op.type == "Div":
            return np.divide.outer(*bounds) if bounds[1].prod() > 0 else None
        if op.type == "PRelu":
            return np.append(bounds[0], bounds[0][0] * bounds[1])
        if op.type in _UNARY:
            low, high = bounds[0]
            points = np.append(np.linspace(low, high, _SAMPLED_POINTS), 0).astype(op.inputs[0].dtype)
            settings = [self.builder.value_of(name) if name else None for name in op.node.inputs[1:]]
            results = run_node(op.node, [points, *settings], self.builder.draft.opsets)[0]
            return np.asarray(results[~np.isnan(results)])
        if op.type == "ReduceSum":
            return bounds[0] * (op.inputs[0].size // op.output.size)
        if op.type in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
            return self._product_reach(op, bounds)
        return None

    def _product_reach(self, op: Op, bounds: list[Array]) -> Array | None:
        weight = self.builder.value_of(op.inputs[1].name)
        if weight is None:
            return np.multiply.outer(*bounds) * op.inputs[0].shape[-1] if op.type == "MatMul" else None
        reach: Array = linear_reach(op, weight, *bounds[0]) * op.attrs.get("alpha", 1)
        if len(bounds) < 3:
            return reach
        bias, beta = self.builder.value_of(op.inputs[2].name), op.attrs.get("beta", 1)
        if bias is not None and bias.shape == reach.shape[1:]:
            return np.asarray(reach + beta * bias)
        return np.asarray(np.add.outer(reach, beta * bounds[2]))


def grid_nearby(tensor: Tensor) -> QuantParams | None:
    """A grid that the model already has for a float tensor: its values came from one, or another reader rounds them."""
    graph = tensor.graph
    rounding = (
        node for node in graph.consumers(tensor.name) if node.op == "QuantizeLinear" and is_qdq_node(graph, node)
    )
    return origin_of(tensor).quant or next((quant_of(graph, node) for node in rounding), None)
