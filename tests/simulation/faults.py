"""The faults that can be planted in the simulated device."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from npufit.graph import Node


@dataclass(frozen=True)
class Planted:
    """A fault of the operators of type `op`, or of any with "*", for which `when` holds.

    `effect` is "crash", "hang", "cpu", "zeros", "skip" (the operator does nothing), attributes to exchange, or a
    function `(graph, node, arguments, run)` that gives the wrong results.
    """

    op: str
    effect: object
    when: Callable = field(default=lambda op: True)
    label: str = ""

    def strikes(self, op):
        return self.op in (op.type, "*") and bool(self.when(op))

    @property
    def changes_values(self):
        return self.effect not in ("crash", "hang", "cpu")

    def spoil(self, graph, node, arguments, run):
        if callable(self.effect):
            return self.effect(graph, node, arguments, run)
        right = run(node, arguments)
        if isinstance(self.effect, dict):
            wrong = run(with_attributes(node, self.effect), arguments)
        else:
            wrong = [arguments[0] if self.effect == "skip" else 0] * len(right)
        return [np.resize(one, like.shape).astype(like.dtype) for one, like in zip(wrong, right)]


def with_attributes(node, changes):
    """A copy of the node. None takes an attribute away."""
    attributes = {key: value for key, value in (node.attributes | changes).items() if value is not None}
    return Node.make(node.name, node.op, node.inputs, node.outputs, attributes)


def at_nodes(functions, fused=()):
    """A fault for each node's name, whose function spoils the right result.

    With `fused`, they strike only when all those nodes are there and none but the last is exposed.
    """

    def strikes(op, name):
        prefix = re.match(r"(p[0-9]+_)?", op.name)[0]  # of a piece that is packed beside others
        nodes = [op.graph.node(prefix + one) for one in fused]
        is_fused = all(nodes) and not any(node.outputs[0] in op.graph.output_set for node in nodes[:-1])
        return op.name == prefix + name and is_fused

    def planted(name, function):
        def spoil(graph, node, arguments, run):
            return [np.asarray(function(result), result.dtype) for result in run(node, arguments)]

        return Planted("*", spoil, lambda op: strikes(op, name))

    return [planted(name, function) for name, function in functions.items()]


def attribute_ignored(op, name):
    def spoil(graph, node, arguments, run):
        right, *rest = run(node, arguments)
        try:
            wrong = run(with_attributes(node, {name: None}), arguments)[0]
        except Exception:  # ONNX Runtime rejects what a device would compute blindly
            wrong = np.zeros_like(right)
        if wrong.ndim != right.ndim or wrong.size == right.size:
            return [np.resize(wrong, right.shape), *rest]
        fitted = np.zeros_like(right)
        common = tuple(slice(min(pair)) for pair in zip(wrong.shape, right.shape))
        fitted[common] = wrong[common]
        return [fitted, *rest]

    return Planted(op, spoil, lambda one: name in one.node.attributes, f"attribute {op}.{name}")


def input_dropped(op, index):
    def spoil(graph, node, arguments, run):
        neutral = np.ones_like if op in ("Mul", "Div", "Pow") or (index == 1 and "Norm" in op) else np.zeros_like
        return run(node, [neutral(one) if at == index else one for at, one in enumerate(arguments)])

    return Planted(op, spoil, lambda one: any(one.node.inputs[index : index + 1]), f"input {op}[{index}]")


def padding_wrong(op):
    """All of the padding goes to the end."""

    def spoil(graph, node, arguments, run):
        if op == "Pad":
            begins, ends = np.split(arguments[1], 2)
            return run(node, [arguments[0], np.concatenate([0 * begins, begins + ends]), *arguments[2:]])
        (right, *rest), begins = run(node, arguments), node.attributes["pads"]
        return [np.roll(right, [-min(pad, 1) for pad in begins[: right.ndim - 2]], range(2, right.ndim)), *rest]

    return Planted(op, spoil, lambda one: op == "Pad" or any(one.node.attributes.get("pads", ())), f"padding {op}")


def wrong_fusion(first, second):
    """The second operator is lost, or loses a part of its result, unless the tensor between them is needed."""

    def joint(graph, node):
        private = (name for name in node.inputs if name not in graph.output_set and len(graph.consumers(name)) == 1)
        return next((name for name in private if name in graph.producers and graph.producers[name].op == first), None)

    def spoil(graph, node, arguments, run):
        (right, *rest), given = run(node, arguments), arguments[node.inputs.index(joint(graph, node))]
        return [given if given.shape == right.shape and given.dtype == right.dtype else right[..., ::-1], *rest]

    return Planted(second, spoil, lambda one: joint(one.graph, one.node), f"fusion {first}>{second}")


def abort(op, attribute=None):
    label = f"abort {op}.{attribute}" if attribute else f"abort {op}"
    return Planted(op, "crash", lambda one: attribute is None or attribute in one.node.attributes, label)


def fallback(op):
    return Planted(op, "cpu", label=f"fallback {op}")
