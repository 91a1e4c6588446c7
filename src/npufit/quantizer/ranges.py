"""The ranges that add the least noise to the outputs. Tensors that share parameters are chosen together."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from npufit.graph import Array, Graph, Node, Op
from npufit.graph.features.ranges import NATURAL_RANGES, Range
from npufit.quantization.calibration import Reach, finite_range, hull
from npufit.quantization.parameters import keeps_parameters, real_tensors
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.statistics import TensorStatistics

_FACTORS = 2.0 ** -np.concatenate([np.arange(-1.5, 2, 1 / 8), np.arange(2, 6, 1 / 4), np.arange(6, 12, 1 / 2)])


@dataclass(eq=False)
class _Group:
    """Tensors with the same parameters."""

    names: list[str]
    reach: Range
    limits: Range
    required: Range = (0.0, 0.0)  # what must not be clipped
    # The values that are rounded to these parameters, each with the share of its gradient that goes through them.
    rounded: list[tuple[str, float]] = field(default_factory=list)


def choose_ranges(
    graph: Graph,
    reach: Reach,
    statistics: Mapping[str, TensorStatistics],
    scheme: QuantScheme,
    in_float: Collection[Node] = (),
) -> dict[str, Range]:
    chooser = _Chooser(reach, statistics, scheme)
    ops = [op for op in graph.ops() if op.node not in in_float]
    for op in ops:
        chooser.add(op)
    for op in ops:
        if op.type == "Concat" and op.output.name in chooser.groups:
            chooser.share_where_it_pays(op)
    best = {group: chooser.best(group)[1] for group in dict.fromkeys(chooser.groups.values())}
    return reach.ranges | {name: best[group] for name, group in chooser.groups.items()}


def with_headroom(graph: Graph, ranges: Mapping[str, Range]) -> dict[str, Range]:
    """Twice the ranges that have no fixed bounds. Of 16 bits, one is well spent on values beyond the samples'."""
    bounded = {op.output.name for op in graph.ops() if op.type in NATURAL_RANGES or op.type == "Clip"}
    bounded |= {op.inputs[0].name for op in graph.ops() if op.type == "Clip"}
    return {name: (low, high) if name in bounded else (2 * low, 2 * high) for name, (low, high) in ranges.items()}


class _Chooser:
    def __init__(self, reach: Reach, statistics: Mapping[str, TensorStatistics], scheme: QuantScheme) -> None:
        self._ranges, self._limits, self._required = reach.ranges, reach.limits, reach.required
        self._statistics, self._scheme = statistics, scheme
        self._best: dict[_Group, tuple[float, Range]] = {}
        self.groups: dict[str, _Group] = {}

    def add(self, op: Op) -> None:
        for tensor in real_tensors(op):
            name = tensor.name
            if name in self.groups:
                continue
            reach, limits, is_result = self._ranges[name], self._limits[name], name in op.node.outputs
            first = self.groups.get(op.inputs[0].name) if is_result and op.inputs else None
            is_idle_clamp = op.type in ("Relu", "Clip") and self._ranges.get(op.inputs[0].name) == reach
            if first and (keeps_parameters(op) or is_idle_clamp):
                group = first
                group.names.append(name)
                group.rounded += [(name, 1.0)] if op.type == "Resize" and op.attrs["mode"] != "nearest" else []
            elif is_result and op.type == "Concat":
                group = _Group(
                    [name], reach, limits, rounded=[(one.name, 1 / len(one.consumers)) for one in op.variables]
                )
                constants = [finite_range(one.value) for one in op.inputs if one.is_constant]
                group.required = hull([(0.0, 0.0), *(tuple(np.clip(one, *reach)) for one in constants)])
            else:
                group = _Group([name], reach, limits, rounded=[(name, 1.0)])
            self.groups[name] = group
            group.required = hull([group.required, self._required.get(name, group.required)])

    def share_where_it_pays(self, concat: Op) -> None:
        """An input with the Concat's own parameters is rounded once instead of twice."""
        for tensor in concat.variables:
            ours, its = self.groups[concat.output.name], self.groups[tensor.name]
            if ours is its:
                continue
            names = [*its.names, *ours.names]
            rounded = [*its.rounded, *(one for one in ours.rounded if self.groups[one[0]] is not its)]
            reach, limits = hull([ours.reach, its.reach]), hull([ours.limits, its.limits])
            both = _Group(names, reach, limits, hull([ours.required, its.required]), rounded)
            if self.best(both)[0] < self.best(ours)[0] + self.best(its)[0]:
                self.groups.update(dict.fromkeys(names, both))

    def best(self, group: _Group) -> tuple[float, Range]:
        """The least noise, and the range that gives it."""
        if group not in self._best:
            lows = np.unique(
                np.minimum(np.maximum(min(group.reach[0], 0) * _FACTORS, group.limits[0]), group.required[0])
            )[:, None]
            highs = np.unique(
                np.maximum(np.minimum(max(group.reach[1], 0) * _FACTORS, group.limits[1]), group.required[1])
            )[None, ::-1]
            grids = _grids(lows, highs, self._scheme)
            noise = np.zeros((lows.size, highs.size))
            for name, share in group.rounded:
                noise += share * self._statistics[name].histogram.noise(*grids)
            low, high = np.unravel_index(noise.argmin(), noise.shape)  # of equals, the widest
            self._best[group] = float(noise[low, high]), (float(lows[low, 0]), float(highs[0, high]))
        return self._best[group]


def _grids(lows: Array, highs: Array, scheme: QuantScheme) -> tuple[Array, Array, Array]:
    """The step, and the lowest and highest value held, as `scheme.covering` gives them for each range."""
    levels = 2**scheme.bits - 1
    if scheme.symmetric and scheme.activations.kind == "i":
        peaks = np.maximum(-lows, highs)
        return peaks / (levels // 2), -peaks, peaks
    steps = np.maximum(highs - lows, 1e-30) / levels
    lows = np.rint(lows / steps) * steps
    return steps, lows, lows + levels * steps
