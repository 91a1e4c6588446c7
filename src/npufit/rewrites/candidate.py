"""Turns a rewrite's draft into a patch: names, provenance, and Q/DQ nodes when what it replaces is quantised."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from npufit.graph import Node, Op, Patch, QuantParams, Tensor, UnknownError
from npufit.graph.cutting import ancestors
from npufit.graph.op_types import QDQ
from npufit.quantization.parameters import constant_parameters
from npufit.quantization.scheme import OPSET_WITH_CHANNEL_SCALES, QuantScheme
from npufit.quantization.writer import QdqWriter
from npufit.rewrites.builder import Builder
from npufit.rewrites.ranges import DraftActivations
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, Rewrite, require
from npufit.rewrites.sample_values import SampleValues
from npufit.rules.schema import RewriteParameters

_MAX_STEM = 80
_INT8 = QuantScheme()


@dataclass(frozen=True)
class Candidate:
    rewrite: Rewrite
    covered: tuple[Op, ...]  # in running order; the patch gives the last one's results another producer
    patch: Patch
    needs_data: bool = False  # it rounds a tensor for the first time, or a range is a guess: only samples can judge it
    released: tuple[Node, ...] = ()  # the DQ nodes of results that are no longer quantised

    @property
    def outputs(self) -> list[str]:
        """The tensors that must not change: the results, as integer values where they are quantised."""
        if self.released:
            return [node.outputs[0] for node in self.released]
        last = self.covered[-1]
        used = (tensor for tensor in last.outputs if last.graph.is_used(tensor.name))
        return [tensor.qdq_node.outputs[0] if tensor.qdq_node else tensor.name for tensor in used]

    @property
    def nodes(self) -> list[Node]:
        """The covered operators with their Q and DQ nodes."""
        return list(dict.fromkeys([*(node for op in self.covered for node in op.nodes), *self.released]))


def propose(
    rewrite: Rewrite,
    op: Op,
    scheme: QuantScheme = _INT8,
    samples: SampleValues | None = None,
    parameters: RewriteParameters | None = None,
    *,
    may_guess: bool = False,
    within: Container[Node] | None = None,
) -> Candidate:
    """What `rewrite` makes of `op`. Raises Declined, with the reason. The graph is left as it is.

    `samples` narrow the ranges of new quantised tensors. With `may_guess`, a range that is not known gets a stand-in
    and the candidate is marked, so that a search learns what data would allow. It takes in only operators `within`.
    """
    builder = Builder(op, parameters, within)
    try:
        returned = rewrite.identity(op, builder)
        covered = tuple(sorted(builder.covered, key=lambda one: op.graph.positions[one.node]))
        activations = DraftActivations(builder, scheme, samples, may_guess)
        writer = _PatchWriter(builder, covered, op.node.origin, scheme)
        patch = writer.patch([returned] if isinstance(returned, Tensor) else returned, activations)
        needs_data = activations.has_guessed or rewrite.grade is Grade.NOISE
        return Candidate(rewrite, covered, patch, needs_data, tuple(writer.released))
    except UnknownError as error:
        raise Declined(str(error)) from error


class _PatchWriter:
    def __init__(self, builder: Builder, covered: Sequence[Op], origin: str, scheme: QuantScheme) -> None:
        self.builder, self.covered, self.origin, self.scheme = builder, covered, origin, scheme
        self.graph, self.last, self.stem = covered[-1].graph, covered[-1], origin[-_MAX_STEM:]
        self.writer = QdqWriter(self.graph, origin)
        self.released: list[Node] = []
        self.known = [tensor.quant for op in covered for tensor in op.inputs if tensor.is_constant and tensor.quant]
        self.names: dict[str, str] = {}  # the draft's tensors, by the name under which readers find them
        self.quants: dict[str, QuantParams] = {}  # of the draft's tensors; empty when it stays in float

    def patch(self, results: Sequence[Tensor], activations: DraftActivations) -> Patch:
        builder, draft = self.builder, self.builder.draft
        is_quantized = self._is_quantized()
        finals: dict[str, Tensor] = {}  # the draft's results, each with the tensor that it replaces
        for result, replaced in zip(results, self.last.outputs, strict=True):
            if self.graph.is_used(replaced.name):
                same = (result.type.dims, result.dtype) == (replaced.type.dims, replaced.dtype)
                require(same, f"it would change the shape or type of {replaced.name!r}")
                name = builder.leaf(result)
                finals[name if name in draft.producers and name not in finals else self._copy(name)] = replaced
        steps = ancestors(draft, finals)
        if is_quantized:
            own = {name: tensor.quant for name, tensor in builder.sources.items() if tensor.quant}
            self.quants = own | activations.choose(steps, finals)
        removed = [self.last.node]
        for name in builder.in_float & finals.keys():
            removed += self._release(finals[name])
            finals[name] = Tensor(self.graph, removed[-1].outputs[0])
        for step in steps:
            self._write(draft.op(step), finals)
        for node in (node for node in self.writer.nodes if node.op in QDQ):
            has_channels = "axis" in node.attributes
            require(not has_channels or draft.opset >= OPSET_WITH_CHANNEL_SCALES, "per-channel scales need opset 13")
            require(node.domain in draft.opsets, "16-bit integers need opset 21")
        return Patch.at(self.graph.positions[self.last.node], self.writer.nodes, removed, self.writer.weights)

    def _is_quantized(self) -> bool:
        """Whether the new operators get Q and DQ nodes: all that enters and leaves is quantised, or is to be."""
        entering = (tensor for tensor in self.builder.sources.values() if not tensor.is_constant and tensor.is_float)
        leaving = [tensor for tensor in self.last.outputs if self.graph.is_used(tensor.name) and tensor.is_float]
        edges = [*entering, *leaving]
        has_integers = any(tensor.is_quantized for op in self.covered for tensor in (*op.variables, *leaving))
        is_quantized = self.builder.quantizes_edges or (has_integers and all(tensor.is_quantized for tensor in edges))
        require(not is_quantized or all(tensor.dtype == "float32" for tensor in edges), "its scales are not float32")
        return is_quantized

    def _release(self, result: Tensor) -> list[Node]:
        """The Q and the DQ after a result that is to stay in float."""
        nodes = [self.graph.producers[name] for name in result.aliases[1:]]
        is_pair = [node.op for node in nodes] == (["QuantizeLinear"] if result.qdq_node else []) + ["DequantizeLinear"]
        integers = nodes[-1].inputs[0] if is_pair else ""
        is_private = is_pair and integers not in self.graph.output_set and self.graph.consumers(integers) == nodes[-1:]
        require(is_private, "its result is needed as integer values")
        self.released.append(nodes[-1])
        return nodes

    def _copy(self, name: str) -> str:
        draft = self.builder.draft
        copy = draft.fresh_name("t")
        draft.add(Node.make(copy, "Identity", [name], [copy]), (len(draft.positions),))
        return copy

    def _write(self, op: Op, finals: dict[str, Tensor]) -> None:
        """Writes one operator of the draft, with the Q and DQ nodes that it needs."""
        writer, name = self.writer, self.graph.fresh_name(f"{self.stem}_{op.type}")
        quants = self._constant_parameters(op)
        inputs = tuple(self._read(one, quants.get(at)) if one else "" for at, one in enumerate(op.node.inputs))
        ending = {one: finals[one] for one in op.node.outputs if one in finals}
        rounded = {one for one, final in ending.items() if one in self.quants and not final.is_quantized}
        kept = {one: final.name for one, final in ending.items() if not final.packed and one not in rounded}
        outputs = tuple(kept.get(one) or self.graph.fresh_name(f"{name}_out") for one in op.node.outputs)
        writer.nodes.append(replace(op.node, name=name, inputs=inputs, outputs=outputs, origin=self.origin))
        for drafted, real in zip(op.node.outputs, outputs):
            self.names[drafted] = real
            final = finals.get(drafted)
            if final and final.packed:
                writer.quantize(real, final.packed, self.stem, final.name)
            if final and drafted in rounded:
                self.names[drafted] = writer.round(real, self.quants[drafted], self.stem, final.name)
            elif drafted in self.quants and self.builder.draft.consumers(drafted):
                self.names[drafted] = writer.round(real, self.quants[drafted], self.stem)

    def _constant_parameters(self, op: Op) -> dict[int, QuantParams]:
        if not self.quants or op.output.name in self.builder.in_float:
            return {}
        holders = {tensor.name: self.builder.sources.get(tensor.name, tensor) for tensor in op.inputs}
        constants = {name: tensor for name, tensor in holders.items() if tensor.is_constant}
        return constant_parameters(op, constants, self.quants, self.scheme, self.known)

    def _read(self, drafted: str, quant: QuantParams | None) -> str:
        """The name under which an operator reads a tensor of the draft. `quant` is for a constant."""
        source = self.builder.sources.get(drafted)
        is_new = source is None or (quant is not None and quant is not source.quant)
        if is_new and (value := self.builder.value_of(drafted)) is not None:
            return self.writer.constant(value, quant, self.stem)
        if source and drafted not in self.names:
            if source.packed:
                self.names[drafted] = self.writer.dequantize(source.name, source.packed, self.stem)
            elif drafted in self.quants and not source.is_quantized:
                self.names[drafted] = self.writer.round(source.name, self.quants[drafted], self.stem)
            else:
                self.names[drafted] = source.name
        return self.names[drafted]
