"""A SYNTHETIC device with 8-bit noise and planted faults. It stands in for an NPU that nobody has written rules for."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from npufit.graph import Node
from npufit.graph.constants import run_node
from npufit.toolchain.seam import Outcome, Toolchain

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FUSED = ("Relu", "Clip")


@dataclass(frozen=True)
class Planted:
    """`spoil(graph, node, arguments, run)` gives a node's wrong results. Without it the node aborts or falls back."""

    family: str
    subject: str
    applies: Callable
    spoil: Callable | None = None


def _with(node, attributes, inputs=None):
    return Node.make(node.name, node.op, node.inputs if inputs is None else inputs, node.outputs, attributes)


def attribute_ignored(op, name):
    def spoil(graph, node, arguments, run):
        (right, *rest), kept = run(node, arguments), {k: v for k, v in node.attributes.items() if k != name}
        try:
            wrong = run(_with(node, kept), arguments)[0]
        except Exception:  # ONNX Runtime rejects what a device would compute blindly
            wrong = np.zeros_like(right)
        if wrong.ndim != right.ndim or wrong.size == right.size:
            return [np.resize(wrong, right.shape), *rest]
        fitted = np.zeros_like(right)
        common = tuple(slice(min(pair)) for pair in zip(wrong.shape, right.shape))
        fitted[common] = wrong[common]
        return [fitted, *rest]

    return Planted("attribute", f"{op}.{name}", lambda graph, node: node.op == op and name in node.attributes, spoil)


def input_dropped(op, index):
    def spoil(graph, node, arguments, run):
        neutral = np.ones_like if op in ("Mul", "Div", "Pow") or (index == 1 and "Norm" in op) else np.zeros_like
        return run(node, [neutral(one) if at == index else one for at, one in enumerate(arguments)])

    def applies(graph, node):
        return node.op == op and any(node.inputs[index : index + 1])

    return Planted("input", f"{op}[{index}]", applies, spoil)


def padding_wrong(op):
    """All of the padding goes to the end."""

    def spoil(graph, node, arguments, run):
        if op == "Pad":
            begins, ends = np.split(arguments[1], 2)
            return run(node, [arguments[0], np.concatenate([0 * begins, begins + ends]), *arguments[2:]])
        (right, *rest), begins = run(node, arguments), node.attributes["pads"]
        return [np.roll(right, [-min(pad, 1) for pad in begins[: right.ndim - 2]], range(2, right.ndim)), *rest]

    def applies(graph, node):
        return node.op == op and (op == "Pad" or any(node.attributes.get("pads", ())))

    return Planted("padding", op, applies, spoil)


def wrong_fusion(first, second):
    """The second operator is lost, or loses a part of its result, unless the tensor between them is needed."""

    def joint(graph, node):
        private = (name for name in node.inputs if name not in graph.output_set and len(graph.consumers(name)) == 1)
        return next((name for name in private if name in graph.producers and graph.producers[name].op == first), None)

    def spoil(graph, node, arguments, run):
        (right, *rest), given = run(node, arguments), arguments[node.inputs.index(joint(graph, node))]
        return [given if given.shape == right.shape and given.dtype == right.dtype else right[..., ::-1], *rest]

    return Planted("fusion", f"{first}>{second}", lambda graph, node: node.op == second and joint(graph, node), spoil)


def abort(op, attribute=None):
    def applies(graph, node):
        return node.op == op and (attribute is None or attribute in node.attributes)

    return Planted("abort", f"{op}.{attribute}" if attribute else op, applies)


def fallback(op):
    return Planted("fallback", op, lambda graph, node: node.op == op)


class StandIn(Toolchain):
    name, platform = "stand-in", "runner"

    def __init__(self, *planted, noise="grid", places=False):
        """`noise` is "grid" for 8-bit codes, "added" for random noise of that size, "half" for float16, or None."""
        super().__init__()
        self.planted, self.noise, self.places = planted, noise, places

    def _call(self, graph, feeds, scratch, dump_layers):
        nodes = [node for node in graph.nodes if not graph.is_constant(node)]
        hits = {node: [one for one in self.planted if one.applies(graph, node)] for node in nodes}
        if any(one.family == "abort" for found in hits.values() for one in found):
            return Outcome("crash", "Aborted (signal 6)", 6)
        random = np.random.default_rng(0)
        values = {name: self._stored(np.asarray(array), random) for name, array in feeds.items()}

        def run(node, arguments):
            return run_node(node, arguments, graph.opsets)

        for node in nodes:
            names = (*node.inputs, *node.captures)
            arguments = [graph.value(name) if name in graph.constants else values.get(name) for name in names]
            if node.op in _WEIGHTED and node.inputs[1] in graph.constants:
                arguments[1] = self._stored(arguments[1], random)
            spoil = next((one.spoil for one in hits[node] if one.spoil), None)
            results = spoil(graph, node, arguments, run) if spoil else run(node, arguments)
            for name, result in zip(filter(None, node.outputs), results):
                is_fused = [one.op in _FUSED for one in graph.consumers(name)] == [
                    True
                ] and name not in graph.output_set
                values[name] = result if is_fused else self._stored(result, random)
        outputs = {name: graph.value(name) if name in graph.constants else values[name] for name in graph.outputs}
        on_cpu = {node for node in nodes if any(one.family == "fallback" for one in hits[node])}
        placement = {node.name: "cpu" if node in on_cpu else "npu" for node in nodes}
        return Outcome("ok", outputs=outputs, placement=placement if self.places else None)

    def _stored(self, values, random):
        if self.noise is None or values.dtype != np.float32 or not values.size:
            return values
        if self.noise == "half":
            with np.errstate(over="ignore"):
                return values.astype(np.float16).astype(np.float32)
        step = np.abs(values[np.isfinite(values)]).max(initial=0) / 127 or 1.0
        if self.noise == "added":
            noisy = values + step * random.uniform(-0.5, 0.5, values.shape)
            return np.asarray(np.clip(noisy, values.min(), values.max()), np.float32)
        return np.asarray(np.rint(values / step) * step, np.float32)
