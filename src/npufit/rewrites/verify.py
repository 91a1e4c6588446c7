"""Holds a rewrite to its grade, by running the nodes before and after it on ONNX Runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npufit.errors import InputError, first_line
from npufit.graph import Array, Graph, Tensor, cut
from npufit.graph.cutting import ancestors
from npufit.graph.features.ranges import NATURAL_RANGES, origin_of
from npufit.graph.runtime import RunError
from npufit.graph.work import operations
from npufit.numerics.loss import grid_step
from npufit.numerics.reference import Feeds, Reference
from npufit.numerics.samples import Pattern, random_inputs
from npufit.rewrites.registry import Declined, Grade, require
from npufit.rewrites.wiring import Candidate

_PATTERNS: tuple[Pattern, ...] = ("normal", "positive", "wide", "negative")
_ONE_SAMPLE_FROM_OPERATIONS = 20_000_000
_MIN_COMPARED_VALUES = 256
# Rounding as a share of a value plus the tensor's typical size, by bytes per value.
_ROUNDING = {2: 8e-3, 4: 5e-5, 8: 1e-11}
_NOISE_SHARE = 0.1  # of the signal, as root mean squares: 20 dB
_APPROXIMATION = 0.1  # of the largest value; beyond this it is another function


@dataclass(frozen=True)
class Agreement:
    largest_error: float
    in_steps: bool  # the error counts quantisation steps rather than real units


def before_graph(candidate: Candidate) -> Graph:
    """The covered operators alone. Take it before the patch is applied."""
    graph = candidate.covered[0].graph
    inner = [tensor for op in candidate.covered for tensor in op.variables if tensor.producer in candidate.covered]
    between = ancestors(graph, [tensor.name for tensor in inner], [tensor.root for tensor in inner])
    return cut(graph, [*(node for node in candidate.nodes if not graph.is_constant(node)), *between], candidate.outputs)


def after_graph(graph: Graph, before: Graph) -> Graph:
    """What now computes the same outputs from the same inputs."""
    nodes = ancestors(graph, before.outputs, before.inputs)
    after = cut(
        graph,
        [node for node in nodes if not graph.is_constant(node) or node.outputs[0] in before.outputs],
        before.outputs,
    )
    require(after.inputs.keys() <= before.inputs.keys(), "it reads a tensor from outside the operators that it covers")
    return after


def verify(before: Graph, after: Graph, grade: Grade, samples: Sequence[Feeds] | None = None) -> Agreement:
    """Raises Declined when the two disagree, or cannot be compared. Without `samples`, seeded ones are used."""
    try:
        run_before, run_after = Reference(before), Reference(after)
        results = [(run_before(feeds), run_after(feeds)) for feeds in samples or _samples(before)]
    except (RunError, InputError) as error:
        raise Declined(f"it cannot be checked on ONNX Runtime ({first_line(error, 160)})") from error
    agreements = []
    for name in before.outputs:
        pairs = [(np.asarray(expected[name]), np.asarray(actual[name])) for expected, actual in results]
        require(all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs), f"it changes the shape of {name!r}")
        expected, actual = (np.concatenate([array.reshape(-1) for array in side]) for side in zip(*pairs))
        producer = before.producers[name]
        is_codes = producer.op.startswith(("Quantize", "QLinear", "QGemm"))
        if grade is Grade.NOISE:
            agreements.append(_noise(expected, actual, is_codes, _natural_step(after, name)))
        elif (step := grid_step(before, name)) and not grid_step(after, name):  # it is no longer rounded
            agreements.append(_within_a_step(expected, actual, step))
        else:
            agreements.append(_agreement(expected, actual, grade, is_codes))
    return max(agreements, key=lambda agreement: agreement.largest_error)


class TooNoisy(Declined):
    """A quantised result is off by more than a step, which narrower ranges may cure and sample data can judge."""


def _natural_step(graph: Graph, name: str) -> float | None:
    """Of a probability, which is not drowned just because it stays near zero."""
    producer = origin_of(Tensor(graph, name)).producer
    return grid_step(graph, name) if producer and producer.type in NATURAL_RANGES else None


def _noise(expected: Array, actual: Array, is_codes: bool, step: float | None) -> Agreement:
    finite = np.isfinite(expected)
    errors = np.abs(expected[finite].astype(np.float64) - actual[finite])
    if not errors.any():
        return Agreement(0.0, is_codes)
    noise, signal = float(np.sqrt(np.square(errors).mean())), float(expected[finite].std(dtype=np.float64))
    is_kept = noise <= max(_NOISE_SHARE * signal, 1.0 if is_codes else step or 0.0)
    share = f"{noise / signal:.0%} of" if signal else "more than"
    require(is_kept, f"it failed its check: on the sample data its error is {share} the signal")
    return Agreement(float(errors.max()), is_codes)


def _within_a_step(expected: Array, actual: Array, step: float) -> Agreement:
    steps = float(np.abs(expected - actual).max(initial=0)) / step
    require(steps <= 1.001, f"it failed its check: off by {steps:.3g} quantisation steps")
    return Agreement(steps, True)


def _agreement(expected: Array, actual: Array, grade: Grade, is_codes: bool) -> Agreement:
    if expected.dtype.kind == "f":
        defined = ~np.isnan(expected)
        require(defined.any() or not expected.size, "its result is undefined for every test input")
        expected, actual = expected[defined], actual[defined]
    differs = expected != actual
    if not differs.any():
        return Agreement(0.0, is_codes)
    reference = expected[differs].astype(np.float64)
    errors = np.abs(reference - actual[differs])
    largest = float(errors.max())
    if grade is Grade.EXACT or not np.isfinite(largest):
        is_kept = False
    elif expected.dtype.kind != "f":
        steps = 1 if grade is Grade.ROUNDING else _APPROXIMATION * 2 ** (8 * expected.dtype.itemsize)
        is_kept = is_codes and largest <= steps
    else:
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)][:: 1 + expected.size // 50_000])
        typical = float(np.quantile(sizes, 0.9)) if sizes.size else 0.0
        share = _ROUNDING[expected.dtype.itemsize] if grade is Grade.ROUNDING else _APPROXIMATION
        is_kept = bool((errors <= share * (np.abs(reference) + typical)).all())
    unit = " quantisation steps" if is_codes else ""
    if not is_kept:
        refusal = TooNoisy if is_codes else Declined
        raise refusal(f"it failed its check: off by {largest:.3g}{unit}, which is more than '{grade}' allows")
    return Agreement(largest, is_codes)


def _samples(graph: Graph) -> Iterator[Feeds]:
    """Several kinds of input, and more of them where the result is so small that one could agree by luck."""
    is_large = sum(map(operations, graph.ops())) >= _ONE_SAMPLE_FROM_OPERATIONS
    values = min(graph.type(name).size or _MIN_COMPARED_VALUES for name in graph.outputs)
    count = 2 if is_large else min(64, max(len(_PATTERNS), _MIN_COMPARED_VALUES // values))
    for seed in range(count):
        pattern = _PATTERNS[seed % len(_PATTERNS)]
        feeds = random_inputs(graph, seed, pattern)
        if pattern == "normal":
            # Codes spread over their whole range saturate a large sum, and two saturated results always agree.
            generator = np.random.default_rng(seed)
            for tensor in (tensor for op in graph.ops() for tensor in op.variables):
                codes = tensor.glue.inputs[0] if tensor.glue else tensor.name
                if tensor.quant and codes in feeds:
                    feeds[codes] = tensor.quant.quantize(generator.normal(0, 20 * tensor.quant.step, tensor.shape))
        yield feeds
