"""Makes tensors smaller. Which sizes must change together is found by trying on ONNX Runtime, which costs no call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from npufit.device.piece import Piece
from npufit.graph import Graph, Weight
from npufit.graph.op_types import WINDOWED
from npufit.reduction.settings import Dependence, with_attributes
from npufit.reduction.trials import Trials

MAX_PARTNERS = 48
_LEAST_SIDE = 4  # of a wrong result's picture: in fewer values no pattern can be told from another
_STEPS = (*range(1, 8), *(size << shift for shift in range(2, 30) for size in (2, 3)))  # 1 to 8, 12, 16, 24, 32, ...
_MOST_BETWEEN_STEPS = 4096
_SIZE_ATTRIBUTES = ("group", "hidden_size", "split")
_SIZE_OPERANDS = ("shape", "sizes", "split", "ends", "k")


@dataclass(frozen=True)
class Place:
    """Where a size is written: an axis of a tensor, an entry of a constant such as a shape, or an attribute."""

    kind: Literal["axis", "entry", "attribute"]
    owner: str
    index: int
    attribute: str = ""


def shrink(trials: Trials, start: Piece) -> list[Dependence]:
    """Returns what the fault was seen to depend on. The smallest candidate is left in `trials.best`."""
    smallest, done = start, set[Place]()
    while dimension := _next_dimension(smallest, done):
        resized = (_resized(smallest, dimension, size) for size in _smaller_sizes(trials, smallest, dimension))
        smallest = next(filter(None, resized), smallest)
    if smallest is start or trials.shows(smallest, "the smallest sizes"):
        return []
    current, done, findings = start, set(), []
    while dimension := _next_dimension(current, done):
        current, finding = _shrink_one(trials, current, dimension)
        findings += [finding] if finding else []
    return findings


def _shrink_one(trials: Trials, start: Piece, dimension: list[Place]) -> tuple[Piece, Dependence | None]:
    """The smallest size first, since most sizes do not matter; then by halves."""
    axis = f"axis {dimension[0].index} of {dimension[0].owner}"
    best, shown, lost = start, _sizes(start)[dimension[0]], 0
    untried, is_exact, witness = _smaller_sizes(trials, start, dimension), False, None
    while untried:
        size = untried.pop(len(untried) // 2 if lost else 0)
        if (candidate := _resized(start, dimension, size)) is not None:
            if trials.shows(candidate, f"{axis} cut to {size}"):
                best, shown = candidate, size
            else:
                lost, witness = size, candidate if trials.was_healthy else None
            untried = [other for other in untried if lost < other < shown]
        if not untried and lost and not is_exact:  # between two steps lies the limit that the vendor will ask for
            untried, is_exact = list(range(lost + 1, min(shown, lost + 1 + _MOST_BETWEEN_STEPS))), True
    before, after = f"Shows when axis {dimension[0].index} of", f" is {shown}, and not when it is {lost}."
    return best, Dependence(before, dimension[0].owner, witness, after) if witness else None


def _next_dimension(candidate: Piece, done: set[Place]) -> list[Place] | None:
    """A set of places that hold one size, which is then added to `done`."""
    for place, size in _sizes(candidate).items():
        if place.kind == "axis" and size > 1 and place not in done:
            done.add(place)
            if dimension := _partners(candidate, place):
                done.update(dimension)
                return dimension
    return None


def _smaller_sizes(trials: Trials, candidate: Piece, dimension: list[Place]) -> list[int]:
    place = dimension[0]
    is_side = place.owner in candidate.feeds and place.index >= candidate.feeds[place.owner].ndim - 2
    least = _LEAST_SIDE if is_side and trials.first and trials.first.kind == "wrong-result" else 1
    return [step for step in _STEPS if least <= step < _sizes(candidate)[place]]


def _partners(candidate: Piece, place: Place) -> list[Place] | None:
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


def _sizes(candidate: Piece) -> dict[Place, int]:
    graph = candidate.graph
    sizes = {
        Place("axis", name, at): size for name, array in candidate.feeds.items() for at, size in enumerate(array.shape)
    }
    settings, kernels = _special_weights(graph)
    for name, weight in graph.weights.items():
        if name not in settings and graph.is_used(name):
            shape = (weight.type.shape or ())[: 2 if name in kernels else None]
            sizes |= {Place("axis", name, at): size for at, size in enumerate(shape)}
    for name, holds_sizes in settings.items():
        if holds_sizes and name in graph.weights:
            sizes |= {Place("entry", name, at): int(size) for at, size in enumerate(graph.value(name).flat)}
    for node in graph.nodes:
        for attribute in node.proto.attribute:
            if attribute.name in _SIZE_ATTRIBUTES:
                for at, size in enumerate(attribute.ints or [attribute.i]):
                    sizes[Place("attribute", node.name, at, attribute.name)] = size
    return sizes


def _special_weights(graph: Graph) -> tuple[dict[str, bool], set[str]]:
    """The settings, each with whether it holds sizes; and the kernels, whose window is no size to shrink."""
    settings, kernels = dict[str, bool](), set[str]()
    for op in graph.ops():
        settings |= {tensor.name: key in _SIZE_OPERANDS for key, tensor in op.parameter_inputs.items()}
        if op.type in WINDOWED and (kernel := op.input(1)):
            kernels.add(kernel.root)
    return settings, kernels


def _resized(candidate: Piece, dimension: Sequence[Place], size: int) -> Piece | None:
    graph, old = candidate.graph, _sizes(candidate)
    feeds, weights = dict(candidate.feeds), dict(graph.weights)
    nodes = {node.name: node for node in graph.nodes}
    for place in dimension:
        new = old[place] // old[dimension[0]] * size
        if place.kind == "attribute":
            value = nodes[place.owner].attributes[place.attribute]
            value = (*value[: place.index], new, *value[place.index + 1 :]) if isinstance(value, tuple) else new
            nodes[place.owner] = with_attributes(nodes[place.owner], {place.attribute: value})
        elif place.kind == "entry":
            entries = weights[place.owner].array.copy()
            entries.flat[place.index] = new
            weights[place.owner] = Weight(entries)
        elif place.owner in feeds:
            feeds[place.owner] = np.take(feeds[place.owner], range(new), place.index)
        else:
            weights[place.owner] = Weight(np.take(weights[place.owner].array, range(new), place.index))
    return candidate.changed(feeds, weights=weights, nodes=list(nodes.values()))
