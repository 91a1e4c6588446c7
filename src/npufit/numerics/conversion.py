"""A model from another format as ONNX, with each operator held to that format's own reference.

Every operator is run on the tensors that the reference gave it. End to end, integer models drift apart by rounding.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from npufit.errors import InputError, first_line
from npufit.graph import Array, Graph
from npufit.graph.imported import OPAQUE_DOMAIN, Imported
from npufit.graph.runtime import RunError
from npufit.numerics.equivalence import Difference, difference, rounding
from npufit.numerics.layers.walk import ReferenceWalk
from npufit.numerics.measures import relative_error
from npufit.numerics.noise.assessment import assess
from npufit.numerics.noise.observation import Observation
from npufit.numerics.precision import in_real_numbers
from npufit.numerics.reference import Feeds
from npufit.numerics.runs import TABLES, Run
from npufit.numerics.samples import random_inputs
from npufit.numerics.tolerances import FINEST_PROBABILITY, NUMERICAL_ZERO, ONE_STEP

_MOST_SAMPLES = 2  # reference kernels are slow, and one sample already tries every weight
LayerAgreement = Literal["unchecked", "rounding", "noise"]


class OpaqueOperator(Struct):
    index: int
    op: str
    name: str
    reason: str


class Conversion(Struct, kw_only=True):
    """How a model that was not ONNX became ONNX. One that disagrees with its reference is refused."""

    format: str
    reference: str
    verified: bool = False
    not_verified_because: str = ""
    samples: int = 0
    random_data: bool = False
    tensors: int = 0  # results of operators that were compared
    within_noise: list[
        str
    ] = []  # of those, the ones beyond one step or float rounding, where the reference rounds more
    unchecked: list[str] = []  # results that were empty or NaN throughout
    opaque: list[OpaqueOperator] = []  # operators that ONNX cannot express, and that no runtime will run
    notes: list[str] = []  # what else the file does and the ONNX does not


def is_verified(conversion: Conversion | None) -> bool:
    return conversion is None or conversion.verified


class _Place(NamedTuple):
    """One of the file's tensors, and how to turn it to the layout of ours."""

    name: str
    axes: tuple[int, ...] | None


def converted(graph: Graph, samples: Sequence[Feeds] = ()) -> tuple[Graph, Conversion | None]:
    """The graph as ONNX. Raises InputError if an operator computes something else than in the user's file."""
    imported = graph.source.imported
    if imported is None:
        return graph, None
    opaque = [OpaqueOperator(one.position, one.type, one.name, one.why_opaque) for one in imported.operators]
    result = Conversion(format=imported.title, reference=imported.runtime, random_data=not samples)
    result.notes = list(graph.source.notes)
    result.opaque = [one for one in opaque if one.reason]
    found: dict[str, set[LayerAgreement]] = defaultdict(set)
    try:
        for feeds in _samples(graph, samples):
            for name, agreement in _compare(imported.for_writing() if imported.for_writing else graph, feeds):
                found[name].add(agreement)
            result.samples += 1
    except RunError as error:
        result.not_verified_because = first_line(error, 200)
        return graph.as_onnx(), result
    result.unchecked = [name for name, agreements in found.items() if agreements == {"unchecked"}]
    result.within_noise = [name for name, agreements in found.items() if "noise" in agreements]
    result.tensors = len(found) - len(result.unchecked)
    result.verified = bool(result.tensors) and not result.unchecked
    if not result.verified:
        what = f"{result.unchecked[0]!r} is NaN on these inputs" if found else "no operator can be compared"
        result.not_verified_because = what
    return graph.as_onnx(), result


def _samples(graph: Graph, given: Sequence[Feeds]) -> Sequence[Feeds]:
    try:
        return [given[at] for at in range(min(len(given), _MOST_SAMPLES))] or [random_inputs(graph)]
    except InputError as error:
        raise RunError(str(error)) from error


def _compare(graph: Graph, feeds: Feeds) -> Iterator[tuple[str, LayerAgreement]]:
    imported = graph.source.imported
    assert imported
    places = _places(graph, imported)
    theirs = _reference_tensors(graph, imported, feeds, places)
    walk = ReferenceWalk(graph, feeds)
    for value in walk:
        if value.name not in places:
            continue
        run, ours = walk.run_to(value), value.local
        for at, place in enumerate(places[value.name]):
            shown = theirs[place.name]
            if place.axes and shown.ndim == len(place.axes):
                shown = shown.transpose(np.argsort(place.axes))
            if ours is not None:
                yield place.name, _agreement(run, ours, shown, imported, place.name)
            if not at:  # a second one is the same data again, as after a TRANSPOSE that moves nothing
                value.replace_with(ours := np.array(shown, order="C"))


def _places(graph: Graph, imported: Imported) -> dict[str, list[_Place]]:
    """By our tensor that holds the same integers or floats. What only opaque nodes touch is left out."""
    places = defaultdict(list)
    for name, held in imported.tensors.items():
        is_real = held.quant is not None and graph.type(held.ours).dtype != held.quant.dtype
        places[graph.producers[held.ours].inputs[0] if is_real else held.ours].append(_Place(name, held.axes))
    for name in graph.outputs:
        if _Place(name, None) not in places[name]:
            places[name].append(_Place(name, None))
    return {
        ours: held
        for ours, held in places.items()
        if ours in graph.producers
        and any(node.domain != OPAQUE_DOMAIN for node in (graph.producers[ours], *graph.consumers(ours)))
    }


def _reference_tensors(
    graph: Graph, imported: Imported, feeds: Feeds, places: Mapping[str, list[_Place]]
) -> Mapping[str, Array]:
    """If the reference lacks an opaque operator too, those after it are tried on made-up results of it."""
    names = list(dict.fromkeys(place.name for held in places.values() for place in held))
    opaque = {}
    for name, held in imported.tensors.items():
        node = graph.producers.get(held.ours)
        while node and held.quant and node.op.endswith("Linear") and node.inputs[0] in graph.producers:
            node = graph.producers[node.inputs[0]]
        if node and node.domain == OPAQUE_DOMAIN and not held.axes and name in names:
            opaque[name] = held
    try:
        try:
            return imported.run(feeds, names) if names else {}
        except RunError:
            if not opaque or any(graph.type(held.ours).shape is None for held in opaque.values()):
                raise
        random, made_up = np.random.default_rng(0), {}
        for name, held in opaque.items():
            values = random.random(graph.type(held.ours).shape or ())
            low, high = held.quant.range if held.quant else (0, 1)
            values = np.asarray(low + (high - low) * values)
            made_up[name] = held.quant.quantize(values) if held.quant else values.astype(graph.type(held.ours).dtype)
        return imported.run(feeds | made_up, names)
    except RunError as error:
        raise RunError(f"{imported.runtime} cannot run the file ({first_line(error, 150)})") from error


def _agreement(run: Run, ours: Array, theirs: Array, imported: Imported, name: str) -> LayerAgreement:
    if run.quant and ours.dtype.kind != "f":
        apart = difference(theirs, ours, slack=ONE_STEP)
    else:
        is_probability = any(op.type in ("Softmax", "Sigmoid") for op in run.ops)
        apart = difference(theirs, ours, rounding(ours.dtype), FINEST_PROBABILITY * is_probability)
    if not apart.beyond:
        return "rounding" if apart.compared or not apart.values else "unchecked"
    seen = Observation(run, in_real_numbers(ours, run.quant), in_real_numbers(theirs, run.quant))
    is_alike = ours.shape == theirs.shape and ours.dtype == theirs.dtype
    if is_alike and run.nodes and _is_noise(seen, apart):
        return "noise"
    operator = imported.operator_called(name)
    what = f"operator {operator.position} ({operator.type}, {name!r})" if operator else repr(name)
    how = f"by {relative_error(seen.actual, seen.expected):.2%}" if is_alike else "in shape or type"
    raise InputError(
        f"As ONNX, {what} differs {how} from what {imported.runtime} computes, so nothing was written. "
        "Report this as a bug; `npufit check` still reads the file."
    )


def _is_noise(seen: Observation, apart: Difference) -> bool:
    """Whether the reference's own arithmetic explains it. Sums of 8-bit products are exact, and have no such excuse."""
    run = seen.run
    operands = [tensor for op in run.ops for tensor in op.inputs]
    if run.quant is None:  # with integer weights, the reference rounds float operands to 8 bits on the fly
        return not assess(seen, "int8" if any(one.is_quantized for one in operands) else "float32").is_wrong
    steps = [tensor.quant.step for tensor in operands if tensor.quant]
    if apart.largest * run.quant.step < NUMERICAL_ZERO * min(steps, default=0):
        return True  # the scale of a tensor that was always zero in calibration overflows the reference's multiplier
    is_narrow = run.quant.dtype.itemsize == 1
    if is_narrow and TABLES.isdisjoint(op.type for op in run.ops):
        return False
    return not assess(seen, "int8" if is_narrow else "int16").is_wrong
