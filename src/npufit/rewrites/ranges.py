"""The ranges of the run-time tensors that a rewrite adds to a quantised model, and so their parameters.

Without sample data a range is sound, so that nothing is ever clipped. With it, the range is narrowed to what the data
reaches, plus a margin.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from npufit.errors import InputError, first_line
from npufit.graph import Array, Node, Op, QuantParams, Tensor
from npufit.graph.features.ranges import NATURAL_RANGES, Range, origin_of
from npufit.graph.op_types import MOVES, PRODUCTS
from npufit.graph.operators import is_qdq_node
from npufit.graph.quantization import quant_of
from npufit.graph.runtime import RunError
from npufit.numerics.reference import Reference
from npufit.quantization.calibration import measured_ranges
from npufit.quantization.parameters import keeps_parameters
from npufit.quantization.scheme import QuantScheme
from npufit.rewrites.bounds import Bounds, linear_reach, result_bounds
from npufit.rewrites.builder import Builder
from npufit.rewrites.reasons import Declined, Reason
from npufit.rewrites.sample_values import SampleValues

# Rounding before one of these gives the same integer values as rounding after it.
COMMUTE_WITH_ROUNDING = MOVES | {"Relu", "Clip"}
_MARGIN = 1.25  # for the inputs that the samples do not show
_STAND_IN = (-1.0, 1.0)


class DraftActivations:
    """Chooses the parameters of a draft's run-time tensors. `propose` describes the arguments."""

    def __init__(self, builder: Builder, scheme: QuantScheme, samples: SampleValues | None, may_guess: bool) -> None:
        self._builder, self._scheme, self._samples, self._may_guess = builder, scheme, samples, may_guess
        self._quants: dict[str, QuantParams] = {}
        self.has_guessed = False

    def choose(self, nodes: Sequence[Node], finals: Mapping[str, Tensor]) -> dict[str, QuantParams]:
        """`finals` gives the tensor of the model that each result replaces, whose parameters it takes."""
        builder, draft, quants = self._builder, self._builder.draft, self._quants
        entering = {name: tensor for name, tensor in builder.sources.items() if not tensor.is_constant}
        quants |= {name: tensor.quant for name, tensor in entering.items() if tensor.quant}
        quants |= builder.pinned
        for name, final in finals.items():
            quant = final.quant or (_parameters_nearby(final) if final.is_float and final.aliases[1:] else None)
            if quant and name not in builder.in_float:
                quants[name] = quant
        for name, tensor in entering.items():
            if tensor.is_float and name not in quants:
                quants[name] = _parameters_nearby(tensor) or self._covering(name, None, f"{tensor.name!r}")
        # What is only moved into a result may as well take its parameters at once: one rounding instead of two.
        readers = Counter(name for node in nodes for name in set(node.inputs))  # the draft also holds unused nodes
        for node in reversed(nodes):
            if (node.op in COMMUTE_WITH_ROUNDING or node.op == "Concat") and len(node.outputs) == 1:
                for name in node.inputs if node.op == "Concat" else node.inputs[:1]:
                    if node.outputs[0] in quants and name in draft.producers and readers[name] == 1:
                        quants.setdefault(name, quants[node.outputs[0]])
        for op in map(draft.op, nodes):
            for tensor in op.outputs:
                if tensor.is_float and tensor.name not in quants and tensor.name not in builder.in_float:
                    quants[tensor.name] = self._of_result(op, tensor.name)
        return quants

    def _of_result(self, op: Op, name: str) -> QuantParams:
        operands = [self._quants[tensor.name] for tensor in op.inputs if tensor.name in self._quants]
        if operands and (keeps_parameters(op) or self._stays_within(op, operands)):
            return operands[0]
        if self._builder.quantizes_edges and op.type in NATURAL_RANGES:
            return self._local_scheme.covering(*NATURAL_RANGES[op.type])
        return self._covering(name, self._sound_range(op, name), f"the result of its {op.type}")

    def _stays_within(self, op: Op, operands: Sequence[QuantParams]) -> bool:
        """Whether its operands' parameters hold its result, and no others would be much finer."""
        if op.type in ("Concat", "Max", "Min"):
            low, high = operands[0].range
            values = (self._builder.value_of(tensor.name) for tensor in op.inputs)
            holds_constants = all(value is None or low <= value.min() <= value.max() <= high for value in values)
            return holds_constants and all(operands[0].same_as(quant) for quant in operands)
        # The mean of a whole plane is far narrower than its values, but only samples can tell by how much.
        is_wide_mean = op.type in ("GlobalAveragePool", "ReduceMean")
        return op.type in ("Relu", "AveragePool") or (is_wide_mean and not self._samples)

    def _covering(self, name: str, sound: Range | None, subject: str) -> QuantParams:
        reach = sound
        if self._samples:
            low, high = np.clip(np.multiply(self._measured[name], _MARGIN), *(sound or (-np.inf, np.inf)))
            # A tensor that the samples leave at zero says nothing of its range.
            reach = (float(low), float(high)) if low < high or sound is None else sound
        if reach is None:
            if not self._may_guess:
                raise Declined(f"no range is known for {subject}; --inputs gives one", Reason.NEEDS_INPUTS)
            self.has_guessed = True
        return self._local_scheme.covering(*(reach or _STAND_IN))

    @property
    def _local_scheme(self) -> QuantScheme:
        """The scheme in the integer type of the neighbours, which may not be the target's."""
        dtype = next((quant.dtype for quant in self._quants.values()), self._scheme.activations)
        return replace(self._scheme, activations=dtype)

    @cached_property
    def _measured(self) -> dict[str, Range]:
        """What each real tensor of the draft reaches on the user's samples."""
        assert self._samples
        draft, sources = self._builder.draft, self._builder.sources
        constants = {name: tensor.value for name, tensor in sources.items() if tensor.is_constant}
        variables = {name: tensor for name, tensor in sources.items() if name not in constants}
        samples = self._samples.values(self._builder.last.graph, (tensor.name for tensor in variables.values()))
        feeds = (
            {
                name: tensor.packed.dequantize(values[tensor.name]) if tensor.packed else values[tensor.name]
                for name, tensor in variables.items()
            }
            for values in samples
        )
        try:
            run = Reference(draft, [name for name in (*variables, *draft.producers) if Tensor(draft, name).is_float])
            return measured_ranges(pair for one in feeds for pair in run(one | constants).items())
        except (RunError, InputError) as error:
            raise Declined(f"it cannot be run on the sample data ({first_line(error, 160)})") from error

    def _sound_range(self, op: Op, name: str) -> Range | None:
        """A range, with zero, that no values of its operands can take the result out of."""
        weight = self._builder.value_of(op.inputs[1].name) if op.type in PRODUCTS else None
        found = result_bounds(op, name, self._bounds) if weight is None else Bounds.of(self._sums(op, weight))
        return (min(found.low, 0.0), max(found.high, 0.0)) if found.peak <= float(np.finfo(np.float32).max) else None

    def _sums(self, op: Op, weight: Array) -> Array:
        """The extremes of each output channel of a product with constant weights, each with its own bias."""
        data = self._bounds(op.inputs[0])
        if data.peak == np.inf:
            return np.array([-np.inf, np.inf])
        reach = linear_reach(op, weight, data.low, data.high) * op.attrs.get("alpha", 1)
        if len(op.inputs) < 3:
            return np.asarray(reach)
        bias, beta = self._builder.value_of(op.inputs[2].name), op.attrs.get("beta", 1)
        if bias is not None and bias.shape == reach.shape[1:]:
            return np.asarray(reach + beta * bias)
        ends = self._bounds(op.inputs[2])
        return np.asarray(np.add.outer(reach, [beta * ends.low, beta * ends.high]))

    def _bounds(self, tensor: Tensor) -> Bounds:
        if (value := self._builder.value_of(tensor.name)) is not None:
            return Bounds.of(value)
        if quant := self._quants.get(tensor.name):
            return Bounds(*quant.range, has_nan=False)
        return Bounds(0, 1, has_nan=False) if tensor.dtype.kind == "b" else Bounds()


def _parameters_nearby(tensor: Tensor) -> QuantParams | None:
    """Those that the model has for a float tensor already: its values came from them, or another reader rounds it."""
    graph = tensor.graph
    rounding = (
        node for node in graph.consumers(tensor.name) if node.op == "QuantizeLinear" and is_qdq_node(graph, node)
    )
    return origin_of(tensor).quant or next((quant_of(graph, node) for node in rounding), None)
