"""The two ways in which toolchains mix widths, each as the plan that a set of wide operators gives."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

from npufit.estimation import Costs
from npufit.graph import Graph, Node, Op, Tensor
from npufit.graph.features.ranges import Range
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import own_verdicts
from npufit.prediction.verdict import Verdict
from npufit.quantization.mixing import mixed_plan
from npufit.quantization.parameters import QuantPlan, bias_parameters, keeps_parameters, plan_parameters, real_tensors
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.coverage import left_in_float
from npufit.quantizer.methods import Calibration
from npufit.quantizer.noise import activation_noise, weight_noise
from npufit.quantizer.statistics import TensorStatistics
from npufit.quantizer.widening.order import TensorGroup, tensor_groups
from npufit.rules.schema import MixedWidths, Precision, Scalar
from npufit.rules.target import Target

_WEIGHT, _BIAS = 1, 2
_CLAMPS = ("Relu", "Clip")
_SEPARATORS = frozenset(", \t\n")


class ConvertingForm:
    """Each operator has one width, and reads a tensor of the other through a conversion."""

    def __init__(self, calibration: Calibration, target: Target) -> None:
        self._calibration, self._target = calibration, target
        self._narrow, self._wide = (calibration.tuned_plan(QuantScheme.of(target.scheme, bits)) for bits in (8, 16))
        self.ops = [op for op in calibration.graph.ops() if op.node not in calibration.in_float]
        self.own_noise: dict[Node, float] = {}  # weights stay at 8 bits

    @cached_property
    def groups(self) -> list[TensorGroup]:
        graph, costs = self._calibration.graph, Costs(self._target)
        noise = activation_noise(graph, self._narrow, self._calibration.statistics)
        groups = tensor_groups(self.ops, _kept_tensors)
        for group in groups:
            group.noise = sum(noise.get(name, 0.0) for name in group.names)
            group.conversion_ms = costs.conversion_ms(Tensor(graph, group.names[0]))
        return groups

    def usable(self) -> set[Node]:
        """The operators that 16 bits do no harm."""
        narrow = _verdicts(self._calibration.write(self._narrow), self._target, "int8")
        wide = _verdicts(self._calibration.write(self._wide), self._target, "int16")
        return {op.node for op in self.ops if not _is_worse(wide.get(op.name), narrow.get(op.name))}

    def trial(self, wide: Collection[Node]) -> QuantPlan:
        """Quick: all layers take the weights that were fitted once, to 16 bits throughout."""
        plan, fitted = self._with_nearest_weights(wide), self._fitted_to_wide
        for node, values in fitted.values.items():
            plan.values[node], plan.constants[node] = values, dict(fitted.constants[node])
            if _BIAS in plan.constants[node]:
                plan.constants[node][_BIAS] = bias_parameters(plan.operand(node, 0), plan.constants[node][_WEIGHT])
        return plan

    def fitted(self, wide: Collection[Node]) -> QuantPlan:
        """Slow: the weights are fitted to these very widths."""
        return self._calibration.with_fitted_weights(self._with_nearest_weights(wide))

    @cached_property
    def _fitted_to_wide(self) -> QuantPlan:
        return self._calibration.with_fitted_weights(self._wide)

    def _with_nearest_weights(self, wide: Collection[Node]) -> QuantPlan:
        return mixed_plan(self.ops, self._narrow, self._wide, wide)


class ListedForm:
    """The toolchain quantises a float model itself, and is given the tensors to hold in 16 bits.

    Its plans only simulate that: plain minima and maxima, symmetric steps, and weights rounded to nearest with a Conv's
    bias corrected. A layer with a wide tensor has 16-bit weights, which count as exact.
    """

    def __init__(self, calibration: Calibration, target: Target, mixing: MixedWidths) -> None:
        self._calibration, self._target, self._mixing = calibration, target, mixing
        graph, statistics = calibration.graph, calibration.statistics
        self._verdicts = _verdicts(graph, target, "int8")
        on_cpu = {op.node for op in graph.ops() if self._verdicts[op.name].placement == "cpu"}
        in_float = on_cpu | left_in_float(graph, ()).keys()
        self.ops = [op for op in graph.ops() if op.node not in in_float]
        ranges = {tensor.name: self._range(tensor) for op in self.ops for tensor in real_tensors(op)}
        schemes = (replace(QuantScheme.of(target.scheme, bits), symmetric=False) for bits in (8, 16))
        self._narrow, self._wide = (plan_parameters(graph, ranges, scheme, in_float) for scheme in schemes)
        for op in self.ops:
            _correct_bias(op, self._narrow, statistics)
        self.own_noise = {op.node: weight_noise(op, self._narrow, statistics) for op in self.ops}
        self.groups = tensor_groups(self.ops, self._tied_tensors)
        noise = activation_noise(graph, self._narrow, statistics)
        for group in self.groups:
            group.noise = sum(noise.get(name, 0.0) for name in group.names) if self._listed(group) else 0.0

    def usable(self) -> set[Node]:
        wide = _verdicts(self._calibration.graph, self._target, "int16")
        return {op.node for op in self.ops if not _is_worse(wide[op.name], self._verdicts[op.name])}

    def trial(self, wide: Collection[Node]) -> QuantPlan:
        groups = self._widened(wide)
        activations = {name: self._wide.activations[name] for group in groups for name in group.names}
        exact = {node for group in groups for node in group.nodes}
        constants = {node: chosen for node, chosen in self._narrow.constants.items() if node not in exact}
        return QuantPlan(self._narrow.activations | activations, constants, self._narrow.values)

    def options(self, wide: Collection[Node]) -> dict[str, Scalar]:
        """With which the toolchain computes what `trial` simulates."""
        names = [name for group in self._widened(wide) for name in self._listed(group)]
        return {**self._target.scheme.options, self._mixing.option: ",".join(names)}

    def _widened(self, wide: Collection[Node]) -> list[TensorGroup]:
        return [group for group in self.groups if all(node in wide for node in group.nodes) and self._listed(group)]

    def _listed(self, group: TensorGroup) -> list[str]:
        """The toolchain passes the width on through a group, and merges a layer with the clamp after it."""
        graph = self._calibration.graph
        writers = [(name, graph.op(graph.producers[name])) for name in group.names if name in graph.producers]
        nameable = [(name, op) for name, op in writers if _SEPARATORS.isdisjoint(name)]
        layers = [name for name, op in nameable if not keeps_parameters(op) and not _is_clamped(op)]
        return layers or [name for name, _ in nameable]

    def _tied_tensors(self, op: Op) -> list[str]:
        is_fused = any(rule.pattern and rule.placement for rule in self._verdicts[op.name].rules)
        is_bias = op.type == "Add" and [one.type for one in op.producers] == ["MatMul"] and len(op.variables) == 1
        if op.type in self._mixing.changed_by and not is_fused and not is_bias:
            return [tensor.name for tensor in op.variables]
        return [tensor.name for tensor in real_tensors(op)]

    def _range(self, tensor: Tensor) -> Range:
        if tensor.producer and _is_clamped(tensor.producer):
            tensor = tensor.consumers[0].output
        found = self._calibration.statistics.get(tensor.name)
        low, high = (float(found.lows.min(initial=0)), float(found.highs.max(initial=0))) if found else (0.0, 0.0)
        return (0.0, high) if low == 0 else (min(low, -high), max(high, -low))


def _correct_bias(op: Op, plan: QuantPlan, statistics: Mapping[str, TensorStatistics]) -> None:
    """Takes the mean error of a Conv's rounded weights off its bias."""
    quant = plan.constants[op.node].get(_WEIGHT) if op.type == "Conv" and len(op.variables) == 1 else None
    found = statistics.get(op.inputs[0].name) if quant else None
    if quant and found and found.axis == 1:
        weights, groups = op.inputs[_WEIGHT].value, op.attrs["group"]
        errors = (quant.dequantize(quant.quantize(weights)) - weights).reshape(*weights.shape[:2], -1).sum(2)
        shifts = errors.reshape(groups, -1, weights.shape[1]) @ found.means.reshape(groups, -1, 1)
        bias = op.inputs[_BIAS].value if op.inputs[_BIAS:] else 0
        plan.values[op.node] = {_BIAS: (bias - shifts.reshape(-1)).astype("float32")}
        plan.constants[op.node][_BIAS] = bias_parameters(plan.operand(op.node, 0), quant)


def _kept_tensors(op: Op) -> list[str]:
    is_kept = keeps_parameters(op) or op.type in _CLAMPS
    return [tensor.name for tensor in (op.inputs[0], *op.outputs)] if is_kept else []


def _is_clamped(op: Op) -> bool:
    return op.only_consumer is not None and op.only_consumer.type in _CLAMPS


def incurable(graph: Graph, target: Target) -> set[str]:
    """The operators of a 16-bit graph that fail by a rule which knows no rewrite."""
    verdicts = _verdicts(graph, target, "int16").items()
    return {name for name, verdict in verdicts if any(rule.fails and not rule.rewrites for rule in verdict.rules)}


def _verdicts(graph: Graph, target: Target, precision: Precision) -> dict[str, Verdict]:
    judge = Judge(replace(target, precision=precision), graph)
    return {node.name: verdict for node, verdict in own_verdicts(graph, judge)}


def _is_worse(wide: Verdict | None, narrow: Verdict | None) -> bool:
    """None stands for a clamp that was dropped."""
    failing = [{rule.id for rule in verdict.rules if rule.fails} if verdict else set() for verdict in (wide, narrow)]
    return not failing[0] <= failing[1]
