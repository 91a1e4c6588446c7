"""Makes a reproducer plainer: a branch for an If, default attributes, small sizes and inputs that count up.

What cannot change without losing the fault is what the fault depends on.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper

from npufit.device.piece import INSIDE, Piece
from npufit.graph import Graph, Node, Op, Weight
from npufit.graph.cutting import ancestors
from npufit.graph.node import attribute_value, captured_names
from npufit.graph.op_types import WINDOWED
from npufit.graph.operators import is_qdq_node
from npufit.graph.rename import by_table, renamed_node
from npufit.graph.runtime import RunError
from npufit.graph.shapes import schema_of
from npufit.numerics import reference
from npufit.reduction.secrets import secrets, with_values
from npufit.reduction.tester import Tester

# Lists whose default, one entry an axis, is not in the schema.
_NEUTRAL_ENTRY = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm")
_LARGEST_PLAIN_VALUE = 9

MAX_PARTNERS = 48
_LEAST_SIDE = 4  # of a wrong result's picture: in fewer values no pattern can be told from another
_STEPS = (*range(1, 8), *(size << shift for shift in range(2, 30) for size in (2, 3)))  # 1 to 8, 12, 16, 24, 32, ...
_MOST_BETWEEN_STEPS = 4096
_SIZE_ATTRIBUTES = ("group", "hidden_size", "split")
_SIZE_OPERANDS = ("shape", "sizes", "split", "ends", "k")


@dataclass(frozen=True)
class Simplification:
    condition: str  # what it takes away
    node: Node
    apply: Callable[[Piece], Piece | None]


@dataclass(frozen=True)
class Dependence:
    """Something that the fault was seen to need, in a sentence around a name that may yet be replaced."""

    before: str
    name: str
    witness: Piece  # lacks it, and did not show the fault
    after: str = "."

    def in_words(self, new_names: Mapping[str, str]) -> str:
        return f"{self.before} {new_names.get(self.name, self.name)}{self.after}"


def simplify_attributes(tester: Tester, start: Piece) -> list[Dependence]:
    """Takes attributes back to their defaults in `tester.best`. Returns those that the fault was seen to need."""
    secret = {stored.name for stored in secrets(start)}
    steps = [step for op in start.graph.ops() for step in _simplifications(op, secret)]
    plainest = start
    for step in steps:
        plainest = step.apply(plainest) or plainest
    if plainest is start or tester.shows(plainest, "default attributes"):
        return []
    current, findings = start, []
    for step in steps:
        if (candidate := step.apply(current)) is None:
            continue
        if tester.shows(candidate, f"{step.node.name}, to see if it matters that {step.condition}"):
            current = candidate
        elif tester.was_healthy:
            findings.append(Dependence(f"Only when {step.condition} on {step.node.op}", step.node.name, candidate))
    return findings


def with_plain_values(candidate: Piece) -> Piece | None:
    """Inputs that count up, so that a reader sees at a glance which value went where."""
    if any(tensor.is_quantized for op in candidate.graph.ops() for tensor in op.inputs):
        return None
    ramps = {
        name: (np.arange(array.size) % _LARGEST_PLAIN_VALUE + 1).reshape(array.shape).astype(array.dtype)
        for name, array in candidate.feeds.items()
        if array.dtype.kind == "f"
    }
    return with_values(candidate, ramps)


def _with_attributes(node: Node, changes: Mapping[str, Any]) -> Node:
    """The node with these attributes. None removes one."""
    proto = node.to_proto()
    kept = [attribute for attribute in node.proto.attribute if attribute.name not in changes]
    del proto.attribute[:]
    proto.attribute.extend(kept)
    proto.attribute.extend(helper.make_attribute(key, value) for key, value in changes.items() if value is not None)
    return replace(node, proto=proto)


def _simplifications(op: Op, secret: Collection[str]) -> Iterator[Simplification]:
    node = op.node
    schema = schema_of(node.op, node.domain, op.graph.opsets.get(node.domain, 1))
    for key, value in node.attributes.items():
        formal = schema.attributes.get(key) if schema else None
        if formal is None or not isinstance(value, int | float | str | tuple):
            continue
        condition = f"{key}={list(value) if isinstance(value, tuple) else value}"
        if f"{next(filter(None, node.outputs))}{INSIDE}{key}" in secret:  # it may yet be replaced
            condition = f"{key} is given"
        if key == "kernel_shape":
            if set(value) != {1}:  # type: ignore[arg-type]
                yield Simplification(condition, node, partial(_with_unit_kernel, node.name))
        elif key == "group" and op.type == "Conv" and value != 1:
            yield Simplification("group>1", node, partial(_with_one_group, node.name))
        elif not formal.required and not _is_default(key, value, formal):
            yield Simplification(condition, node, partial(_without_attribute, node.name, key))
    if node.op in _WITH_BIAS and op.input(2):
        yield Simplification("a bias is given", node, partial(_without_bias, node.name))


def _is_default(key: str, value: Any, formal: Any) -> bool:
    if key in _NEUTRAL_ENTRY and isinstance(value, tuple):
        return set(value) <= {_NEUTRAL_ENTRY[key]}
    return bool(formal.default_value.type) and attribute_value(formal.default_value) == value


def _without_attribute(name: str, key: str, candidate: Piece) -> Piece | None:
    return _exchanged(candidate, _with_attributes(_op(candidate, name).node, {key: None}))


def _without_bias(name: str, candidate: Piece) -> Piece | None:
    node = _op(candidate, name).node
    return _exchanged(candidate, replace(node, inputs=node.inputs[:2]))


def _with_unit_kernel(name: str, candidate: Piece) -> Piece | None:
    op = _op(candidate, name)
    rank = len(op.node.attributes["kernel_shape"])
    node = _with_attributes(op.node, {"kernel_shape": (1,) * rank})
    return _exchanged(candidate, node, _kernel(op, lambda kernel: kernel[(..., *[slice(1)] * rank)].copy()))


def _with_one_group(name: str, candidate: Piece) -> Piece | None:
    op = _op(candidate, name)
    groups = op.node.attributes["group"]
    node = _with_attributes(op.node, {"group": 1})
    return _exchanged(candidate, node, _kernel(op, lambda kernel: np.repeat(kernel, groups, axis=1)))


def _kernel(op: Op, change: Callable[[Any], Any]) -> dict[str, Weight]:
    tensor = op.input(1)
    if tensor is None or tensor.root not in op.graph.weights:
        return {}
    return {tensor.root: Weight(change(op.graph.value(tensor.root)))}


def _op(candidate: Piece, name: str) -> Op:
    node = candidate.graph.node(name)
    assert node
    return candidate.graph.op(node)


def _exchanged(candidate: Piece, node: Node, weights: Mapping[str, Weight] | None = None) -> Piece | None:
    graph = candidate.graph
    old = graph.node(node.name)
    assert old
    nodes = [node if other is old else other for other in graph.nodes]
    unread = set(ancestors(graph, set(old.inputs) - set(node.inputs)))
    for other in sorted(unread, key=graph.positions.__getitem__, reverse=True):
        is_read = any(name in reader.reads for name in other.outputs for reader in nodes)
        if not is_read and graph.output_set.isdisjoint(other.outputs):
            if not is_qdq_node(graph, other):
                return None  # an operator that the fault was seen to need
            nodes.remove(other)
    return candidate.changed(nodes=nodes, weights={**graph.weights, **(weights or {})})


@dataclass(frozen=True)
class SizePlace:
    """Where a size is written: an axis of a tensor, an entry of a constant such as a shape, or an attribute."""

    kind: Literal["axis", "entry", "attribute"]
    owner: str
    index: int
    attribute: str = ""


def shrink_sizes(tester: Tester, start: Piece) -> list[Dependence]:
    """Makes the tensors of `tester.best` smaller. Returns the sizes that the fault was seen to need.

    Which sizes must change together is found by trying on ONNX Runtime, which costs no call.
    """
    smallest, done = start, set[SizePlace]()
    while dimension := _next_dimension(smallest, done):
        resized = (_resized(smallest, dimension, size) for size in _smaller_sizes(tester, smallest, dimension))
        smallest = next(filter(None, resized), smallest)
    if smallest is start or tester.shows(smallest, "the smallest sizes"):
        return []
    current, done, findings = start, set(), []
    while dimension := _next_dimension(current, done):
        current, finding = _shrink_one(tester, current, dimension)
        findings += [finding] if finding else []
    return findings


def _shrink_one(tester: Tester, start: Piece, dimension: list[SizePlace]) -> tuple[Piece, Dependence | None]:
    """Tries the smallest size first, since most sizes do not matter, and then goes by halves."""
    axis = f"axis {dimension[0].index} of {dimension[0].owner}"
    best, shown, lost = start, _sizes(start)[dimension[0]], 0
    untried, is_exact, witness = _smaller_sizes(tester, start, dimension), False, None
    while untried:
        size = untried.pop(len(untried) // 2 if lost else 0)
        if (candidate := _resized(start, dimension, size)) is not None:
            if tester.shows(candidate, f"{axis} cut to {size}"):
                best, shown = candidate, size
            else:
                lost, witness = size, candidate if tester.was_healthy else None
            untried = [other for other in untried if lost < other < shown]
        if not untried and lost and not is_exact:  # between two steps lies the limit that the vendor will ask for
            untried, is_exact = list(range(lost + 1, min(shown, lost + 1 + _MOST_BETWEEN_STEPS))), True
    before, after = f"Shows when axis {dimension[0].index} of", f" is {shown}, and not when it is {lost}."
    return best, Dependence(before, dimension[0].owner, witness, after) if witness else None


def _next_dimension(candidate: Piece, done: set[SizePlace]) -> list[SizePlace] | None:
    """A set of places that hold one size, which is then added to `done`."""
    for place, size in _sizes(candidate).items():
        if place.kind == "axis" and size > 1 and place not in done:
            done.add(place)
            if dimension := _partners(candidate, place):
                done.update(dimension)
                return dimension
    return None


def _smaller_sizes(tester: Tester, candidate: Piece, dimension: list[SizePlace]) -> list[int]:
    place = dimension[0]
    is_side = place.owner in candidate.feeds and place.index >= candidate.feeds[place.owner].ndim - 2
    least = _LEAST_SIDE if is_side and tester.kind == "wrong-result" else 1
    return [step for step in _STEPS if least <= step < _sizes(candidate)[place]]


def _partners(candidate: Piece, place: SizePlace) -> list[SizePlace] | None:
    """The fewest places that must change with this one. A multiple counts too, as with a flattened H x W."""
    sizes = _sizes(candidate)
    size = sizes[place]
    equal = [other for other in sizes if sizes[other] == size and other != place][:MAX_PARTNERS]
    multiples = equal + [other for other in sizes if sizes[other] > size and not sizes[other] % size][:MAX_PARTNERS]
    guesses = [[], equal, multiples, *([other] for other in multiples)]
    guesses += [[one for one in group if one != other] for group in (equal, multiples) for other in group]
    # Not 1 where it can be helped, since broadcasting would let a place pass without its partners.
    for trial in dict.fromkeys((max(size // 2, min(2, size - 1)), size - 1)):
        for guess in dict.fromkeys(map(tuple, guesses)):
            if _resized(candidate, [place, *guess], trial):
                partners = list(guess)
                for other in guess:
                    fewer = [one for one in partners if one != other]
                    partners = fewer if _resized(candidate, [place, *fewer], trial) else partners
                return [place, *partners]
    return None


def _sizes(candidate: Piece) -> dict[SizePlace, int]:
    graph = candidate.graph
    sizes = {
        SizePlace("axis", name, at): size
        for name, array in candidate.feeds.items()
        for at, size in enumerate(array.shape)
    }
    settings, kernels = _special_weights(graph)
    for name, weight in graph.weights.items():
        if name not in settings and graph.is_used(name):
            shape = (weight.type.shape or ())[: 2 if name in kernels else None]
            sizes |= {SizePlace("axis", name, at): size for at, size in enumerate(shape)}
    for name, holds_sizes in settings.items():
        if holds_sizes and name in graph.weights:
            sizes |= {SizePlace("entry", name, at): int(size) for at, size in enumerate(graph.value(name).flat)}
    for node in graph.nodes:
        for attribute in node.proto.attribute:
            if attribute.name in _SIZE_ATTRIBUTES:
                for at, size in enumerate(attribute.ints or [attribute.i]):
                    sizes[SizePlace("attribute", node.name, at, attribute.name)] = size
    return sizes


def _special_weights(graph: Graph) -> tuple[dict[str, bool], set[str]]:
    """The settings, each with whether it holds sizes; and the kernels, whose window is no size to shrink."""
    settings, kernels = dict[str, bool](), set[str]()
    for op in graph.ops():
        settings |= {tensor.name: key in _SIZE_OPERANDS for key, tensor in op.parameter_inputs.items()}
        if op.type in WINDOWED and (kernel := op.input(1)):
            kernels.add(kernel.root)
    return settings, kernels


def _resized(candidate: Piece, dimension: Sequence[SizePlace], size: int) -> Piece | None:
    graph, old = candidate.graph, _sizes(candidate)
    feeds, weights = dict(candidate.feeds), dict(graph.weights)
    nodes = {node.name: node for node in graph.nodes}
    for place in dimension:
        new = old[place] // old[dimension[0]] * size
        if place.kind == "attribute":
            value = nodes[place.owner].attributes[place.attribute]
            value = (*value[: place.index], new, *value[place.index + 1 :]) if isinstance(value, tuple) else new
            nodes[place.owner] = _with_attributes(nodes[place.owner], {place.attribute: value})
        elif place.kind == "entry":
            entries = weights[place.owner].array.copy()
            entries.flat[place.index] = new
            weights[place.owner] = Weight(entries)
        elif place.owner in feeds:
            feeds[place.owner] = np.take(feeds[place.owner], range(new), place.index)
        else:
            weights[place.owner] = Weight(np.take(weights[place.owner].array, range(new), place.index))
    return candidate.changed(feeds, weights=weights, nodes=list(nodes.values()))


def with_branches(candidate: Piece) -> Iterator[tuple[str, Piece]]:
    """For each If, the candidate with the branch that is taken and then with the other, where that one runs too."""
    graph = candidate.graph
    for node in graph.nodes:
        if node.op != "If" or node.domain:
            continue
        try:
            is_then = bool(reference.run(graph, candidate.feeds, node.inputs)[node.inputs[0]].all())
        except RunError:
            continue
        for key in ("then_branch", "else_branch") if is_then else ("else_branch", "then_branch"):
            nodes, weights = _inlined(graph.copy(), node, node.attributes[key])
            at = graph.nodes.index(node)
            nodes = [*graph.nodes[:at], *nodes, *graph.nodes[at + 1 :]]
            if result := candidate.changed(nodes=nodes, weights=graph.weights | weights):
                yield f"the {key} of {node.name} in its place", result


def _inlined(graph: Graph, holder: Node, body: onnx.GraphProto) -> tuple[list[Node], dict[str, Weight]]:
    local = [*(tensor.name for tensor in body.initializer), *(name for inner in body.node for name in inner.output)]
    names = {name: graph.fresh_name(name) for name in local if name}
    nodes = []
    for inner in body.node:
        name = graph.fresh_name(inner.name or f"{inner.output[0]}_node")
        inputs, outputs = tuple(inner.input), tuple(inner.output)
        node = Node(name, inner.op_type, inputs, outputs, inner.domain, inner, name, captured_names(inner))
        nodes.append(renamed_node(node, by_table(names)))
    for result, output in zip(body.output, holder.outputs):
        source = names.get(result.name, result.name)
        nodes.append(Node.make(graph.fresh_name(f"{holder.name}_result"), "Identity", [source], [output]))
    return nodes, {names[tensor.name]: Weight(tensor) for tensor in body.initializer}
