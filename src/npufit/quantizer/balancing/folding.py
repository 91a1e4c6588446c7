"""Leaves fewer tensors to round: constants go into weights, and what an exporter spelt out becomes one operator."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from npufit.graph import Array, Graph, Node, Op, Patch
from npufit.quantizer.balancing.layers import aligned, constant_position, is_plain
from npufit.quantizer.balancing.scaling import ScaleLabels
from npufit.quantizer.preparation import candidates
from npufit.rewrites.candidate import Candidate
from npufit.rewrites.cleanup import toward_opset
from npufit.rules.schema import Release

# The operators to make, each with the opset that brought it and the operators of which its long forms have one.
FUSED: dict[str, tuple[int, tuple[str, ...]]] = {
    "Gelu": (20, ("Erf", "Pow", "Tanh")),
    "HardSwish": (14, ("Clip", "HardSigmoid")),
    "HardSigmoid": (6, ("Clip",)),
    "Mish": (18, ("Softplus",)),
    "LayerNormalization": (17, ("Sqrt", "Reciprocal")),
}
_MOST_ROUNDS = 4


def fuse(graph: Graph, held: Collection[str], op_type: str, release: Release | None) -> tuple[Graph, int]:
    """Makes one operator of each spelt-out `op_type`, at a later opset if it needs one and the SDK reads that."""
    opset, parts = FUSED[op_type]
    if not any(op.type in parts and _may_be_spelt_out(op) for op in graph.ops()):
        return graph, 0
    fused, count = (toward_opset(graph, opset, release)[0] if graph.opset < opset else graph).copy(), 0
    rewrite = "norm-to-layer-norm" if op_type == "LayerNormalization" else "fuse-activation"
    for candidate in candidates(fused, rewrite, parts, held) if fused.opset >= opset else ():
        made = [node.op for node in candidate.patch.added]
        if op_type in made and "Concat" not in made:  # an RMS norm would take twice the width
            fused.apply(candidate.patch)
            count += 1
    return fused if count else graph, count


def fold_biases(graph: Graph, held: Collection[str]) -> tuple[Graph, int]:
    """Makes a Gemm of each MatMul with its Add, and folds offsets into the Conv after them."""
    graph, count = graph.copy(), 0
    for rewrite, types in (
        ("affine-into-dense", ("Add",)),
        ("affine-into-consumer", ("Add", "Sub", "BatchNormalization")),
    ):
        for candidate in candidates(graph, rewrite, types, held):
            graph.apply(_under_layers_name(candidate))
            count += 1
    return graph, count


def fold_factors(graph: Graph, held: Collection[str]) -> tuple[Graph, int]:
    """Folds constant Muls and Divs, such as attention's scale, into the weights before them or else after them."""
    fixed = {node for node in graph.nodes if node.name in held}
    cut = {
        op.node: op
        for op in graph.ops()
        if _is_factor(op) and fixed.isdisjoint(one.node for one in (op, *op.consumers))
    }
    for _ in range(_MOST_ROUNDS):  # one that has to stay ties its two sides again, which may fix the labels of others
        if not cut:
            break
        labels = ScaleLabels(graph, fixed, cut)
        factors = _Factors(labels)
        folded = {node: op for node, op in cut.items() if factors.take_in(op)}
        if len(folded) == len(cut):
            edit = labels.scaled(np.nan_to_num(factors.values, nan=1.0))
            for op in cut.values():
                edit.replace(op.node, op.variables[0].name)
            return edit.done(), len(cut)
        cut = folded
    return graph, 0


class _Factors:
    """The factor of each label, or NaN while it is open."""

    def __init__(self, labels: ScaleLabels) -> None:
        self._labels = labels
        self.values = np.where(np.arange(labels.count) < 2, 1.0, np.nan)
        self._is_positive = np.zeros(labels.count, bool)
        for some in map(labels.resolved, labels.positive):
            self._is_positive[some] = self._is_positive[some ^ 1] = True

    def take_in(self, op: Op) -> bool:
        """Sets factors with which the operator changes nothing, if there are any."""
        x, constant = op.variables[0], op.inputs[constant_position(op)].value.astype(np.float64)
        factor, one = constant if op.type == "Mul" else 1 / constant, np.ones(())
        before, after = self._labels[x], self._labels[op.output]
        if self._set((before, factor), (after, one)):
            return True
        # A factor after a product of two tensors ends an activation, which toolchains look for as a whole.
        ends_activation = x.producer and x.producer.type == "Mul" and len(x.producer.variables) == 2
        return not ends_activation and self._set((before, one), (after, 1 / factor))

    def _set(self, *wishes: tuple[Array, Array]) -> bool:
        labels, factors = np.concatenate([np.reshape(np.broadcast_arrays(*wish), (2, -1)) for wish in wishes], 1)
        labels = labels.astype(int)
        labels, factors = np.append(labels, labels ^ 1), np.append(factors, 1 / factors)
        before = self.values[labels]
        self.values[labels] = np.where(np.isnan(before), factors, before)
        if np.allclose(self.values[labels], factors, 1e-9, 0) and not self._is_positive[labels[factors < 0]].any():
            return True
        self.values[labels] = before
        return False


def _is_factor(op: Op) -> bool:
    if op.type not in ("Mul", "Div") or len(op.variables) != 1 or not is_plain(op) or op.output.is_graph_output:
        return False
    x, constant = op.variables[0], op.inputs[constant_position(op)]
    is_row = sum(size > 1 for size in aligned(constant, op.output.rank)) <= 1 and x.shape == op.output.shape
    is_private = len(x.consumers) == 1 and (op.type == "Mul" or op.inputs[1].is_constant)
    return is_row and is_private and bool((np.isfinite(constant.value) & (np.abs(constant.value) > 1e-20)).all())


def _may_be_spelt_out(op: Op) -> bool:
    """False for the Relu6 after a Conv, which is most Clips."""
    source = op.inputs[0].producer
    return op.type != "Clip" or (source is not None and source.type in ("Add", "Mul", "Div"))


def _under_layers_name(candidate: Candidate) -> Patch:
    """The candidate's patch, in which the layer keeps its name."""
    layer = next(op.node for op in candidate.covered if op.type in ("MatMul", "Gemm", "Conv"))

    def named(node: Node) -> Node:
        return replace(node, name=layer.name, origin=layer.origin) if node.op in ("Gemm", "Conv") else node

    added = {named(node): position for node, position in candidate.patch.added.items()}
    return Patch(tuple(op.node for op in candidate.covered), added, candidate.patch.weights)
