"""Makes a reproducer plainer: a branch for an If, default attributes, small sizes and inputs that count up.

What cannot change without losing the fault is what the fault depends on.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from npufit.device.piece import INSIDE, Piece
from npufit.graph import Array, Graph, Node, Op, Weight
from npufit.graph.bodies import Inlined, inline_branches
from npufit.graph.cutting import ancestors
from npufit.graph.node import attribute_value
from npufit.graph.op_types import WINDOWED
from npufit.graph.operators import is_qdq_node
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
    attributes: Mapping[str, Any]  # their new values; None removes one
    new_kernel: Callable[[Array], Array] | None = None
    kept_inputs: int | None = None

    def apply(self, candidate: Piece) -> Piece | None:
        """None when that leaves no sound model, or takes an operator with it that the fault was seen to need."""
        graph, weights = candidate.graph, dict(candidate.graph.weights)
        old = graph.node(self.node.name)
        assert old
        if self.new_kernel and (kernel := graph.op(old).input(1)) and kernel.root in weights:
            weights[kernel.root] = Weight(self.new_kernel(graph.value(kernel.root)))
        node = replace(old.with_attributes(self.attributes), inputs=old.inputs[: self.kept_inputs])
        nodes = [node if other is old else other for other in graph.nodes]
        for other in reversed(ancestors(graph, set(old.inputs) - set(node.inputs))):
            is_read = any(name in reader.reads for name in other.outputs for reader in nodes)
            if not is_read and graph.output_set.isdisjoint(other.outputs):
                if not is_qdq_node(graph, other):
                    return None
                nodes.remove(other)
        return candidate.changed(nodes=nodes, weights=weights)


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
        if key == "kernel_shape" and isinstance(value, tuple):
            if set(value) != {1}:
                yield Simplification(condition, node, {key: (1,) * len(value)}, partial(_first_entry, len(value)))
        elif key == "group" and op.type == "Conv" and isinstance(value, int) and value != 1:
            yield Simplification("group>1", node, {key: 1}, partial(np.repeat, repeats=value, axis=1))
        elif not formal.required and not _is_default(key, value, formal):
            yield Simplification(condition, node, {key: None})
    if node.op in _WITH_BIAS and op.input(2):
        yield Simplification("a bias is given", node, {}, kept_inputs=2)


def _first_entry(rank: int, kernel: Array) -> Array:
    """The kernel with a window of one value. `rank` is the number of the window's axes."""
    return kernel[(slice(None),) * (kernel.ndim - rank) + (slice(1),) * rank].copy()


def _is_default(key: str, value: Any, formal: Any) -> bool:
    if key in _NEUTRAL_ENTRY and isinstance(value, tuple):
        return set(value) <= {_NEUTRAL_ENTRY[key]}
    return bool(formal.default_value.type) and attribute_value(formal.default_value) == value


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
            nodes[place.owner] = nodes[place.owner].with_attributes({place.attribute: value})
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
        for is_true in (is_then, not is_then):
            inlined = _with_branch(graph, node, is_true=is_true)
            result = candidate.changed(nodes=inlined.graph.nodes, weights=inlined.graph.weights)
            if result and inlined.count:
                yield f"the {'then' if is_true else 'else'}_branch of {node.name} in its place", result


def _with_branch(graph: Graph, holder: Node, *, is_true: bool) -> Inlined:
    flag = graph.copy().fresh_name(f"{holder.name}_condition")
    nodes = [replace(node, inputs=(flag,)) if node is holder else node for node in graph.nodes]
    decided = graph.copy(nodes=nodes, weights=graph.weights | {flag: Weight(np.array(is_true))})
    return inline_branches(decided, lambda op: op.node.inputs == (flag,))
