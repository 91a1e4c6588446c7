"""Turns a rewrite's draft into a patch: names, provenance, and Q/DQ nodes when what it replaces is quantised."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from npufit.graph import Array, Graph, Node, Op, Patch, QuantParams, Tensor, UnknownError, Weight
from npufit.graph.cutting import ancestors
from npufit.graph.op_types import AFFINE_NORMS, PRODUCTS
from npufit.rewrites import weight_grids
from npufit.rewrites.builder import Builder
from npufit.rewrites.ranges import GridChooser, grid_nearby
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, Rewrite, require
from npufit.rewrites.style import Style
from npufit.rewrites.weight_grids import has_channel_scales
from npufit.rules.schema import RewriteParameters

_MAX_STEM = 80
_PLAIN = Style()


@dataclass(frozen=True)
class Candidate:
    rewrite: Rewrite
    covered: tuple[Op, ...]  # in running order; the patch gives the last one's results another producer
    patch: Patch
    needs_data: bool = False  # it rounds a tensor for the first time, or a range is a guess: only samples can judge it
    released: tuple[Node, ...] = ()  # the DQ nodes of results that are no longer quantised

    @property
    def outputs(self) -> list[str]:
        """The tensors that must not change: the results, as codes where they are quantised."""
        if self.released:
            return [node.outputs[0] for node in self.released]
        last = self.covered[-1]
        used = (tensor for tensor in last.outputs if last.graph.is_used(tensor.name))
        return [tensor.qdq_node.outputs[0] if tensor.qdq_node else tensor.name for tensor in used]

    @property
    def nodes(self) -> list[Node]:
        """The covered operators with their Q and DQ nodes."""
        return list(dict.fromkeys([*(node for op in self.covered for node in op.nodes), *self.released]))


def propose(rewrite: Rewrite, op: Op, style: Style = _PLAIN, parameters: RewriteParameters | None = None) -> Candidate:
    """What `rewrite` makes of `op`. Raises Declined, with the reason. The graph is left as it is."""
    builder = Builder(op, parameters)
    try:
        returned = rewrite.identity(op, builder)
        covered = tuple(sorted(builder.covered, key=lambda one: op.graph.positions[one.node]))
        results = [returned] if isinstance(returned, Tensor) else list(returned)
        wiring = _Wiring(builder, covered, op, style)
        patch = wiring.patch(results)
        needs_data = wiring.chooser.has_guessed or rewrite.grade is Grade.NOISE
        return Candidate(rewrite, covered, patch, needs_data, tuple(wiring.released))
    except UnknownError as error:
        raise Declined(str(error)) from error


def bypass(graph: Graph, node: Node) -> Patch | None:
    """Let the readers of a node that changes nothing read its input. None when its name has to stay."""
    source, result = node.inputs[0], node.outputs[0]
    readers = graph.consumers(result)
    if any(map(graph.is_used, node.outputs[1:])) or any(result in reader.captures for reader in readers):
        return None
    if result not in graph.output_set:
        rewired = {reader.reading({result: source}): graph.positions[reader] for reader in readers}
        return Patch((node, *readers), rewired)
    producer, others = graph.producers.get(source), [one for one in graph.consumers(source) if one is not node]
    if producer is None or source in graph.output_set or any(source in reader.captures for reader in others):
        return None
    renamed = replace(producer, outputs=tuple(result if name == source else name for name in producer.outputs))
    rewired = {reader.reading({source: result}): graph.positions[reader] for reader in others}
    return Patch((node, producer, *others), {renamed: graph.positions[producer], **rewired})


def _grid_after(result: Tensor) -> QuantParams | None:
    """The grid that some of a float result's readers round it to."""
    return grid_nearby(result) if len(result.aliases) > 1 else None


class _Wiring:
    def __init__(self, builder: Builder, covered: Sequence[Op], anchor: Op, style: Style) -> None:
        self.builder, self.graph, self.last = builder, anchor.graph, covered[-1]
        self.origin = anchor.node.origin
        self.style, self.chooser = style, GridChooser(builder, style)
        self.per_channel = style.per_channel and self.graph.opset >= 13
        entering = (tensor for tensor in builder.sources.values() if not tensor.is_constant and tensor.is_float)
        leaving = [tensor for tensor in self.last.outputs if self.graph.is_used(tensor.name) and tensor.is_float]
        edges = [*entering, *leaving]
        has_codes = any(tensor.is_quantized for op in covered for tensor in (*op.variables, *leaving))
        self.is_quantized = builder.quantizes_edges or (has_codes and all(tensor.is_quantized for tensor in edges))
        require(not self.is_quantized or all(one.dtype == "float32" for one in edges), "its scales are not float32")
        self.released: list[Node] = []
        self.known = [tensor.quant for op in covered for tensor in op.inputs if tensor.is_constant and tensor.quant]
        self.nodes: list[Node] = []
        self.weights: dict[str, Weight] = {}
        self.names: dict[str, str] = {}  # the draft's tensors, by the name under which readers find them
        self.grids: dict[str, QuantParams] = {}
        self._shared: dict[object, str] = {}
        self._grid_names: dict[QuantParams, tuple[str, str]] = {}

    def patch(self, results: list[Tensor]) -> Patch:
        draft, finals = self.builder.draft, {}
        for result, replaced in zip(results, self.last.outputs, strict=True):
            if self.graph.is_used(replaced.name):
                same = (result.type.dims, result.dtype) == (replaced.type.dims, replaced.dtype)
                require(same, f"it would change the shape or type of {replaced.name!r}")
                name = self.builder.leaf(result)
                finals[name if name in draft.producers and name not in finals else self._copy(name)] = replaced
        steps = ancestors(draft, finals)
        if self.is_quantized:
            nearby = {name: tensor.quant or _grid_after(tensor) for name, tensor in finals.items() if tensor.is_float}
            fixed = {name: grid for name, grid in nearby.items() if grid and name not in self.builder.in_float}
            self.grids = self.chooser.choose(steps, fixed)
        removed = [self.last.node]
        for name in self.builder.in_float & finals.keys():
            removed += self._release(finals[name])
            finals[name] = Tensor(self.graph, removed[-1].outputs[0])
        for step in steps:
            self._emit(draft.op(step), finals)
        return Patch.at(self.graph.positions[self.last.node], self.nodes, removed, self.weights)

    def _release(self, result: Tensor) -> list[Node]:
        """The Q and the DQ after a result that is to stay in float."""
        nodes = [self.graph.producers[name] for name in result.aliases[1:]]
        is_pair = [node.op for node in nodes] == (["QuantizeLinear"] if result.qdq_node else []) + ["DequantizeLinear"]
        require(is_pair and nodes[-1].inputs[0] not in self.graph.output_set, "its result is needed as integer codes")
        require(self.graph.consumers(nodes[-1].inputs[0]) == nodes[-1:], "its result is needed as integer codes")
        self.released.append(nodes[-1])
        return nodes

    def _copy(self, name: str) -> str:
        draft = self.builder.draft
        copy = draft.fresh_name("t")
        draft.add(Node.make(copy, "Identity", [name], [copy]), (len(draft.positions),))
        return copy

    def _emit(self, op: Op, finals: dict[str, Tensor]) -> None:
        name = self._fresh(op.type)
        grids = self._constant_grids(op) if self.is_quantized else {}
        inputs = tuple(self._read(one, grids.get(one)) if one else "" for one in op.node.inputs)
        ending = {one: finals[one] for one in op.node.outputs if one in finals}
        rounded = {one for one, final in ending.items() if one in self.grids and not final.is_quantized}
        kept = {one: final.name for one, final in ending.items() if not final.packed and one not in rounded}
        outputs = tuple(kept.get(one) or self.graph.fresh_name(f"{name}_out") for one in op.node.outputs)
        self.nodes.append(replace(op.node, name=name, inputs=inputs, outputs=outputs, origin=self.origin))
        for drafted, real in zip(op.node.outputs, outputs):
            self.names[drafted] = real
            final = finals.get(drafted)
            if final and final.packed:
                self._wrap("QuantizeLinear", real, final.packed, final.name)
            if final and drafted in rounded:
                self.names[drafted] = self._round(real, self.grids[drafted], final.name)
            elif drafted in self.grids and self.builder.draft.consumers(drafted):
                self.names[drafted] = self._round(real, self.grids[drafted])

    def _round(self, tensor: str, grid: QuantParams, output: str | None = None) -> str:
        return self._wrap("DequantizeLinear", self._wrap("QuantizeLinear", tensor, grid), grid, output)

    def _read(self, drafted: str, grid: QuantParams | None) -> str:
        source, value = self.builder.sources.get(drafted), None
        if source is None or (grid and grid is not source.quant):
            value = self.builder.value_of(drafted)
        if value is not None:
            return self._constant(value, grid)
        if source and drafted not in self.names:
            if source.packed:
                self.names[drafted] = self._wrap("DequantizeLinear", source.name, source.packed)
            elif drafted in self.grids and not source.is_quantized:
                self.names[drafted] = self._round(source.name, self.grids[drafted])
            else:
                self.names[drafted] = source.name
        return self.names[drafted]

    def _constant_grids(self, op: Op) -> dict[str, QuantParams]:
        """The grid of each real-valued constant operand. One that is quantised already keeps its own."""
        data = next((self.grids[one.name] for one in (*op.inputs, *op.outputs) if one.name in self.grids), None)
        grids: dict[str, QuantParams] = {}
        for index, tensor in enumerate(op.inputs):
            source = self.builder.sources.get(tensor.name)
            if data is None or not tensor.is_float or not (source or tensor).is_constant:
                continue
            if op.output.name in self.builder.in_float or (op.type == "BatchNormalization" and index > 2):
                continue  # the mean and the variance span too many orders of magnitude for any grid
            is_weighted = op.type in PRODUCTS | AFFINE_NORMS and op.inputs[0].name in self.grids
            if is_weighted and index == 2 and op.inputs[1].name in grids:
                wanted = weight_grids.bias_grid(data, grids[op.inputs[1].name])
                own = source.quant if source else None
                grids[tensor.name] = own if own and np.allclose(own.scale, wanted.scale, 1e-6, 0) else wanted
            elif (own := source.quant if source else self.builder.pinned.get(tensor.name)) and (
                own.dtype.itemsize <= 2 and (own.axis is None or is_weighted)
            ):
                grids[tensor.name] = own
            elif is_weighted and index == 1:
                axis = (
                    0 if op.type == "Conv" or op.attrs.get("transB") else 1 if op.type != "MatMul" else tensor.rank - 1
                )
                has_channels = self.per_channel or any(grid.axis is not None for grid in self.known)
                axis_used = axis if has_channels and self.graph.opset >= 13 and has_channel_scales(op) else None
                grid = weight_grids.weight_grid((source or tensor).value, axis_used, self.known)
                is_unsigned = data.dtype.kind == "u" and (self.style.weights.kind == "u" or op.type in AFFINE_NORMS)
                grids[tensor.name] = weight_grids.as_unsigned(grid) if is_unsigned and grid not in self.known else grid
            else:
                neighbours = [self.grids[op.output.name]] if op.type == "Concat" else []
                grids[tensor.name] = weight_grids.operand_grid(
                    (source or tensor).value, neighbours + self.known, self.style, data.dtype
                )
        return grids

    def _constant(self, value: Array, grid: QuantParams | None) -> str:
        if grid is not None:
            return self._wrap("DequantizeLinear", self._constant(grid.quantize(value), None), grid)
        key = (value.dtype, value.shape, value.tobytes() if value.size < 64 else id(value))
        if key not in self._shared:
            self._shared[key] = self._fresh("const")
            self.weights[self._shared[key]] = Weight(value)
        return self._shared[key]

    def _wrap(self, op_type: str, tensor: str, grid: QuantParams, output: str | None = None) -> str:
        require(grid.axis is None or self.graph.opset >= 13, "per-channel scales need opset 13")
        if grid not in self._grid_names:
            self._grid_names[grid] = self._constant(grid.scale, None), self._constant(grid.zero_point, None)
        name = self._fresh("Q" if op_type == "QuantizeLinear" else "DQ")
        output = output or self.graph.fresh_name(f"{name}_out")
        axis = {} if grid.axis is None else {"axis": grid.axis}
        # Before opset 21 only ONNX Runtime's own form takes 16-bit codes.
        domain = "com.microsoft" if grid.dtype.itemsize == 2 and self.graph.opset < 21 else ""
        require(not domain or domain in self.graph.opsets, "16-bit codes need opset 21")
        inputs = [tensor, *self._grid_names[grid]]
        self.nodes.append(Node.make(name, op_type, inputs, [output], axis, domain=domain, origin=self.origin))
        return output

    def _fresh(self, role: str) -> str:
        return self.graph.fresh_name(f"{self.origin[-_MAX_STEM:]}_{role}")
