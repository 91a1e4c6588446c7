"""The scale and zero point of every activation and of every constant that is used like one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from npufit.graph import Array, Graph, Node, Op, QuantParams
from npufit.graph.features.ranges import WIPED_OUT_BELOW_STEPS, Range
from npufit.graph.op_types import AFFINE_NORMS, MOVES, PRODUCTS
from npufit.quantization.coverage import moves_to_outputs, real_tensors
from npufit.rewrites.style import Style
from npufit.rewrites.weight_grids import operand_grid


@dataclass
class Plan:
    operators: set[Node] = field(default_factory=set)  # those that are quantised
    activations: dict[str, QuantParams] = field(default_factory=dict)
    constants: dict[tuple[Node, str], QuantParams] = field(default_factory=dict)  # by reader and name


def wiping_concats(
    graph: Graph, in_float: Collection[Node], ranges: Mapping[str, Range], style: Style
) -> dict[Node, str]:
    """The Concats before an output in which one grid for all inputs would wipe one out, and the moves after them."""
    reasons: dict[Node, str] = {}
    for op in graph.ops():
        if op.type == "Concat" and op.output.name in ranges:
            step = style.covering(*ranges[op.output.name]).step
            spans = {one.name: ranges[one.name][1] - ranges[one.name][0] for one in op.variables if one.name in ranges}
            wiped = [name for name, span in spans.items() if 0 < span < WIPED_OUT_BELOW_STEPS * step]
            if wiped and (ending := moves_to_outputs(op, in_float)):
                reason = f"one grid for all inputs of {op.name!r} would wipe out {wiped[0]!r}"
                reasons |= {one.node: reason for one in ending}
    return reasons


def plan(graph: Graph, in_float: Collection[Node], ranges: Mapping[str, Range], style: Style) -> Plan:
    result = Plan()
    for op in graph.ops():
        tensors = real_tensors(op)
        if op.node in in_float or not tensors:
            continue
        result.operators.add(op.node)
        kept = result.activations.get(op.inputs[0].name) if op.inputs else None
        for tensor in tensors:
            if tensor.name not in result.activations:
                is_result = tensor.name in op.node.outputs
                grid = kept if kept and is_result and _keeps_grid(op) else style.covering(*ranges[tensor.name])
                result.activations[tensor.name] = grid
                kept = grid if op.inputs and tensor is op.inputs[0] else kept
        for index, tensor in enumerate(op.inputs):
            if (
                tensor.is_constant
                and tensor.type.dtype == "float32"
                and (op.type not in PRODUCTS | AFFINE_NORMS or not index)
            ):
                value = _effective(op, tensor.value, result.activations)
                grid = result.constants[op.node, tensor.name] = operand_grid(value, [], style)
                if op.type in MOVES:  # a table that is looked up
                    result.activations[op.output.name] = grid
    return result


def _keeps_grid(op: Op) -> bool:
    """Integer kernels that only copy or interpolate codes need one grid on both sides."""
    if op.type == "Pad":
        return bool(op.attrs.get("value") == 0)
    return op.type in MOVES or (op.type == "Resize" and op.attrs["mode"] != "cubic")


def _effective(op: Op, value: Array, grids: Mapping[str, QuantParams]) -> Array:
    """Without the extremes, such as an infinite mask, at which the result saturates anyway."""
    if op.output.name in grids and op.variables:
        low, high = grids[op.output.name].range
        if op.type in ("Where", "Concat", "Max", "Min"):
            return np.clip(value, low, high)
        if op.type == "Add":
            other = grids[op.variables[0].name].range
            return np.clip(value, low - other[1], high - other[0])
    return value
