"""From epochs back to the user's nodes. The epoch table gives only the operator that the compiler lowered a node to."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from npufit.graph import Graph, Op, UnknownError
from npufit.rules.schema import Placement
from npufit.toolchain.build import Basis, BuildStep, Doubt, Located, Placed, first_of_length

_POOLS = ("globalaveragepool", "averagepool", "reducemean")
# The operators that an epoch's operator has been seen to come from, besides itself.
_SOURCES = {
    "conv": ("matmul", "gemm", "convtranspose"),
    "gemm": ("matmul",),
    "globalaveragepool": _POOLS,
    "averagepool": _POOLS,
    "globalmaxpool": ("maxpool", "reducemax"),
    "maxpool": ("globalmaxpool", "reducemax"),
    "depthtospace": ("resize", "convtranspose", "conv"),
    "spacetodepth": ("conv",),
    "concat": ("convtranspose",),
    "split": ("matmul",),
    "transpose": ("pad",),  # one before and one after a Pad of the channels
    "mul": ("batchnormalization", "div"),
    "add": ("batchnormalization", "gemm", "sum"),
    "reciprocal": ("div",),
}
# The importer takes these apart into operators that we cannot foresee.
_COMPOSITE = frozenset({
    *("layernormalization", "instancenormalization", "groupnormalization", "gelu", "mish", "logsoftmax", "lstm", "gru"),
    *("rnn", "einsum", "reducel1", "reducel2", "reducesumsquare", "mean", "where"),
})  # fmt: skip
# One node can give several epochs of these, and the compiler adds the last three by itself.
_UNCOUNTABLE = frozenset({"conv", "transpose", "concat", "split"})
_LONGEST_HEAD = 19  # of a name that ST has shortened: the characters before its `..`
_LARGEST_SCALE = 1e38  # that float32 holds
_SPELLINGS = {"conv2d": "conv", "dense": "gemm"}


def spelled(name: str) -> str:
    """ST replaces or drops the punctuation of a name."""
    return re.sub(r"[^0-9A-Za-z]", "", name)


def count_known(graph: Graph, layers: Sequence[tuple[str, str]]) -> int:
    """How many layers are named after a tensor or node of the graph. ST may add a suffix, and shortens the middle.

    A layer of a TFLite file has the index of its operator in its name instead, as nl_12_nl has.
    """
    if file := graph.shown_file:
        operators = {(str(one.position), one.type) for one in file.operators}
        return sum(any((word, kind) in operators for word in name.split("_")) for name, kind in layers)
    names = {spelled(name) for name in (*graph.types, *(node.name for node in graph.nodes))}
    starts = {name[:length] for name in names for length in range(1, _LONGEST_HEAD + 1)}

    def is_known(layer: str) -> bool:
        head, shortened, _ = layer.partition("..")
        words = head.split("_")
        stems = (spelled("".join(words[:length])) for length in range(len(words), 0, -1))
        return spelled(head) in starts if shortened else any(stem in names for stem in stems)

    return sum(is_known(name) for name, _ in layers)


def count_scales(graph: Graph, scales: set[float]) -> int:
    tensors = (tensor for op in graph.ops() for tensor in (*op.inputs, *op.outputs))
    known = {float(scale) for tensor in tensors if tensor.quant for scale in tensor.quant.scale.flat}
    return sum(float(np.float32(min(scale, _LARGEST_SCALE))) in known for scale in scales)


def locate(graph: Graph, steps: list[BuildStep], predicted: Mapping[str, Placement], *, is_complete: bool) -> Located:
    finder = _Finder(graph, predicted, is_complete)
    _mark_float_islands(steps)
    sources: dict[tuple[str, str], list[BuildStep]] = defaultdict(list)
    for index, step in enumerate(steps):
        if step.placement in ("cpu", "hybrid") and not finder.is_conversion(step):
            sources[("name", step.name) if step.name else ("step", str(index))].append(step)
    unnamed: dict[tuple[str, Placement], list[list[BuildStep]]] = defaultdict(list)
    for epochs in sources.values():
        if not finder.by_name(epochs) and not finder.by_scales(epochs):
            unnamed[_kind(epochs[0]), epochs[0].placement].append(epochs)
    for (kind, placement), alike in unnamed.items():
        finder.by_count(kind, placement, alike)
    _share_out_conversions(steps)
    return finder.finish()


class _Finder:
    def __init__(self, graph: Graph, predicted: Mapping[str, Placement], is_complete: bool) -> None:
        self.graph, self.predicted, self.is_complete = graph, predicted, is_complete
        self.located = Located()
        self.by_type: dict[str, list[Op]] = defaultdict(list)
        self.by_tensor: dict[str, Op] = {}
        self.by_scale: dict[tuple[str, float], list[Op]] = defaultdict(list)
        self.runners_up: set[str] = set()  # they fit an epoch too, but another node fits better
        for op in graph.ops():
            self.by_type[op.type.lower()].append(op)
            self.by_tensor |= {spelled(result.name): op for result in op.outputs}
            for quant in filter(None, (tensor.quant for tensor in (*op.variables, *op.outputs))):
                self.by_scale[op.type.lower(), quant.step].append(op)
        for operator in graph.shown_file.operators if graph.shown_file else ():  # _Q.json has these as CONV_2D_12
            if node := graph.node(operator.nodes[0]) if operator.nodes else None:
                self.by_tensor[spelled(f"{operator.type}_{operator.position}")] = graph.op(node)

    def is_conversion(self, step: BuildStep) -> bool:
        step.conversion = step.conversion and not (step.op == "Cast" and step.name and self.by_type["cast"])
        return step.conversion

    def by_name(self, epochs: list[BuildStep]) -> bool:
        """One of the compiler's nodes may stand for several of the user's, which it has fused."""
        ops = [self.by_tensor[name] for name in map(spelled, epochs[0].tensors) if name in self.by_tensor]
        for op in ops:
            self._place(op, epochs, "stated")
        return bool(ops)

    def by_scales(self, epochs: list[BuildStep]) -> bool:
        """Without a _Q.json, the scales of the tensors around an epoch still tell its node from others of its kind."""
        kind, scales = _kind(epochs[0]), {float(np.float32(scale)) for step in epochs for scale in step.scales}
        types = _types(kind, is_lowered=not epochs[0].name)
        ops = (op for scale in scales for name in types for op in self.by_scale.get((name, scale), ()))
        best = Counter(op for op in ops if _can_give(op, kind)).most_common(2)
        if not best or (len(best) > 1 and best[0][1] == best[1][1]):
            return False
        self._place(best[0][0], epochs, "stated")
        return True

    def by_count(self, kind: str, placement: Placement, alike: list[list[BuildStep]]) -> None:
        """Choose as many nodes as there are epochs: by operator, then by number format, then by our prediction."""
        has_names = bool(alike[0][0].name)
        families = self._families(kind, is_lowered=not has_names)
        taken = {name for name, one in self.located.nodes.items() if has_names and one.placement == placement}
        families = [[op for op in family if op.name not in taken] for family in families]
        everyone = sorted((op for family in families for op in family), key=lambda op: self.graph.positions[op.node])
        floats = [op for op in everyone if not _is_all_integer(op)] if all(one[0].in_float for one in alike) else []
        foreseen = [op for op in everyone if self.predicted.get(op.name) == placement]
        chosen = first_of_length(len(alike), everyone, floats, foreseen, *families)
        if chosen is None and len(everyone) == 1:
            chosen = everyone
        if chosen is None and (kind == "conv" or any(op.type.lower() in (*_COMPOSITE, "pad") for op in foreseen)):
            chosen = foreseen if foreseen and len(alike) % len(foreseen) == 0 else None
        if chosen is None and kind == "split":  # a product of two stacks splits one operand or both
            products = [op for op in everyone if op.type == "MatMul"]
            fitting = [op for op in everyone if op in products or op in foreseen]
            chosen = fitting if 0 <= len(alike) - len(fitting) <= len(products) else None
        self.runners_up.update(op.name for op in everyone)
        if chosen is None:
            names = [op.name for op in (floats if len(floats) >= len(alike) else everyone)]
            self.located.doubts.append(Doubt(placement, alike[0][0].op, len(alike), names))
            return
        is_sure = chosen is everyone and (has_names or len(chosen) == 1 or kind not in _UNCOUNTABLE)
        for index, epochs in enumerate(alike):
            self._place(chosen[index * len(chosen) // len(alike)], epochs, "stated" if is_sure else "likely")

    def finish(self) -> Located:
        """What no software or hybrid epoch can have come from is on the NPU."""
        located = self.located
        if not self.is_complete or any(one.placement == "cpu" and not one.candidates for one in located.doubts):
            return located
        worst_last = sorted(located.doubts, key=lambda one: one.placement == "cpu")
        doubted = {name: one.placement for one in worst_last for name in one.candidates}
        for op in self.graph.ops():
            if op.name not in doubted:
                located.nodes.setdefault(op.name, Placed("npu", "likely" if op.name in self.runners_up else "stated"))
            elif doubted[op.name] == "hybrid" and self.predicted.get(op.name) == "cpu":
                located.nodes.setdefault(op.name, Placed("hybrid", "likely"))
        return located

    def _families(self, kind: str, *, is_lowered: bool) -> list[list[Op]]:
        families = [self.by_type[name] for name in _types(kind, is_lowered=is_lowered)]
        return [[op for op in family if _can_give(op, kind)] for family in families if family]

    def _place(self, op: Op, epochs: list[BuildStep], basis: Basis) -> None:
        for step in epochs:
            step.nodes.append(op.name)
        worst = next((step for step in epochs if step.placement == "cpu"), epochs[0])
        earlier = self.located.nodes.get(op.name)
        if earlier is None or (earlier.placement, worst.placement) == ("hybrid", "cpu"):
            lowered = "" if worst.op.lower() == op.type.lower() else f"as {worst.op}"
            reason = " ".join(filter(None, (lowered, "in float" if worst.in_float else "")))
            self.located.nodes[op.name] = Placed(worst.placement, basis, reason)


def _kind(step: BuildStep) -> str:
    kind = (step.name.partition("_")[0] or step.op).lower()
    return _SPELLINGS.get(kind, kind)


def _can_give(op: Op, kind: str) -> bool:
    try:
        if op.type == "Conv" and kind in ("spacetodepth", "depthtospace"):
            return bool(max(op.attrs["dilations"]) > 1 or (kind == "spacetodepth" and max(op.attrs["strides"]) > 2))
        if op.type == "Pad" and kind == "transpose":
            return op.inputs[0].shape[1:2] != op.output.shape[1:2]
        if op.type == "Resize" and kind != "resize":
            return bool(op.attrs["mode"] == "nearest")
        return op.type != "MatMul" or kind != "split" or len(op.variables) == 2
    except UnknownError:
        return True


def _is_all_integer(op: Op) -> bool:
    return op.is_quantized and all(tensor.is_quantized for tensor in op.inputs)


def _types(kind: str, *, is_lowered: bool) -> list[str]:
    """The operators that a node of the compiler can stand for, or with `is_lowered` an operator in its epoch table."""
    sources = _SOURCES.get(kind, ()) if is_lowered or kind in (*_POOLS, "gemm", "maxpool", "transpose") else ()
    return list(dict.fromkeys((kind, *sources, *sorted(_COMPOSITE))))


def _mark_float_islands(steps: list[BuildStep]) -> None:
    """Up to 2.2 only the conversion before a software epoch shows that it works in float."""
    for before, step in pairwise(steps):
        follows_float = before.op.lower() == "dequantizelinear" or (before.in_float and before.placement == "cpu")
        step.in_float = step.in_float or (step.placement == "cpu" and not step.conversion and follows_float)


def _share_out_conversions(steps: list[BuildStep]) -> None:
    """A dequantisation is paid for by the epoch after it, and a quantisation by the one before."""
    for ordered, is_mine in ((steps[::-1], True), (steps, False)):
        for neighbour, step in pairwise(ordered):
            if step.conversion and (step.op.lower() == "dequantizelinear") == is_mine and neighbour.placement == "cpu":
                step.nodes = neighbour.nodes[:1]
