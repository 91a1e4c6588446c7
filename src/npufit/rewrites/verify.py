"""Holds a rewrite to its grade, by running the nodes before and after it on ONNX Runtime."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npufit.errors import InputError, first_line
from npufit.graph import Array, Graph, Tensor, cut
from npufit.graph.cutting import ancestors
from npufit.graph.features.ranges import NATURAL_RANGES, origin_of
from npufit.graph.runtime import RunError
from npufit.graph.work import operations
from npufit.numerics.equivalence import Difference, difference, rounding, step_of, typical_size
from npufit.numerics.measures import is_real, peak, sample
from npufit.numerics.precision import output_step
from npufit.numerics.reference import Feeds, Reference
from npufit.numerics.samples import Pattern, random_inputs
from npufit.numerics.tolerances import (
    APPROXIMATION,
    CLOSE_ERROR,
    FINEST_PROBABILITY,
    LONG_SUM,
    NUDGE,
    ONE_STEP,
    TAIL_SHARE,
)
from npufit.rewrites.bounds import Bounds, is_sum
from npufit.rewrites.candidate import Candidate
from npufit.rewrites.hostile import MODEST_TERM, HostileInputs, ValueKind, is_composite, only_copies, promised_bounds
from npufit.rewrites.readers import has_jumps
from npufit.rewrites.reasons import Declined, Reason
from npufit.rewrites.registry import Grade, require

_PATTERNS: tuple[Pattern, ...] = ("normal", "positive", "wide", "negative")
_LARGE_FROM_OPERATIONS = 20_000_000
_MIN_COMPARED_VALUES, _MOST_REPEATS = 256, 16
_NUDGES = 4
_CHANCE_TIES = 0.01  # of its values, rounding may carry this share across a reader's jump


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
    """Raises Declined when the two disagree, or cannot be compared. Without `samples`, they must for every input."""
    verifier = Verifier(before, after, grade)
    if samples:
        return verifier.on(samples)
    agreement = verifier.on_ordinary_values()
    verifier.on_hostile_values()
    return agreement


class Verifier:
    """Each method raises Declined when `after` misses its grade, or cannot be compared with `before`.

    Both graphs may go on through readers of the results: `results` then tells the outputs that the grade is about.
    """

    def __init__(self, before: Graph, after: Graph, grade: Grade, results: Sequence[str] | None = None) -> None:
        self.before, self.after, self.grade = before, after, grade
        self._results = before.outputs if results is None else results

    def on(self, samples: Iterable[Feeds]) -> Agreement:
        trials = list(samples)
        return self._agreement_in([self._run(feeds) for feeds in trials], trials)

    def on_ordinary_values(self) -> Agreement:
        return self._agreement_in(self._ordinary_runs)

    def on_hostile_values(self, reaching: Mapping[str, Bounds] | None = None) -> None:
        """`reaching` narrows what the inputs can hold. An approximation says itself where it is not close."""
        if self.grade is Grade.APPROXIMATE or (only_copies(self.before) and only_copies(self.after)):
            return
        bounds = promised_bounds(self.before, self._results)
        hostile = HostileInputs(
            self.before, {name: one & (reaching or {}).get(name, one) for name, one in bounds.items()}
        )
        repeats = min(_MOST_REPEATS, max(1, _MIN_COMPARED_VALUES // _fewest_results(self.before)))
        for number, kind in enumerate(hostile.kinds(is_brief=_is_large(self.before))):
            seeds = range(number * repeats, (number + 1) * repeats)
            trials = [hostile.feeds(kind.draw, self._ordinary[seed % len(self._ordinary)], seed) for seed in seeds]
            trials, runs = self._valid_runs(trials)
            for name in self.before.outputs if runs else ():
                self._hold_to_grade(name, kind, trials, runs)

    @cached_property
    def _ordinary(self) -> list[Feeds]:
        try:
            return list(_samples(self.before))
        except InputError as error:
            raise _not_runnable(error) from error

    @cached_property
    def _ordinary_runs(self) -> list[tuple[Feeds, Feeds]]:
        return [self._run(feeds) for feeds in self._ordinary]

    @cached_property
    def _ordinary_sizes(self) -> dict[str, float]:
        """Of each real output, for inputs of about 1."""
        runs = [run for seed, (run, _) in enumerate(self._ordinary_runs) if _PATTERNS[seed % len(_PATTERNS)] != "wide"]
        reals = (name for name in self.before.outputs if is_real(runs[0][name]))
        return {name: typical_size(np.concatenate([sample(run[name]) for run in runs])) for name in reals}

    @cached_property
    def _roundings(self) -> float:
        terms = (operations(op) / (op.output.type.size or 1) for op in self.before.ops() if is_sum(op))
        return math.sqrt(max([LONG_SUM, *terms]) / LONG_SUM)

    @cached_property
    def _is_composite(self) -> bool:
        return is_composite(self.before)

    @cached_property
    def _sessions(self) -> tuple[Reference, Reference]:
        return Reference(self.before), Reference(self.after)

    def _run(self, feeds: Feeds) -> tuple[Feeds, Feeds]:
        try:
            return self._sessions[0](feeds), self._sessions[1](feeds)
        except (RunError, InputError) as error:
            raise _not_runnable(error) from error

    def _valid_runs(self, trials: list[Feeds]) -> tuple[list[Feeds], list[tuple[Feeds, Feeds]]]:
        """Without those that the original refuses, such as an index that a sum takes out of its table."""
        valid, runs = [], []
        for feeds in trials:
            try:
                expected = self._sessions[0](feeds)
            except RunError:
                continue
            try:
                runs.append((expected, self._sessions[1](feeds)))
            except RunError as error:
                words = f"it refuses inputs that the original takes ({first_line(error, 120)})"
                raise Declined(words, Reason.OUT_OF_RANGE) from error
            valid.append(feeds)
        return valid, runs

    def _agreement_in(self, runs: list[tuple[Feeds, Feeds]], samples: Sequence[Feeds] = ()) -> Agreement:
        agreements = (self._agreement(name, *_concatenated(runs, name), samples) for name in self._results)
        return max(agreements, key=lambda agreement: agreement.largest_error)

    def _agreement(self, name: str, expected: Array, actual: Array, samples: Sequence[Feeds]) -> Agreement:
        is_quantized = expected.dtype.kind != "f" and bool(step_of(self.before, name))
        if self.grade is Grade.NOISE:
            return _noise_agreement(expected, actual, is_quantized, _natural_step(self.after, name))
        found, step = self._difference(name, expected, actual), self._lost_step(name)
        if found.beyond and samples and expected.dtype.kind == "f":  # real data may well cancel
            slack = self._share(expected) * typical_size(expected) + self._sensitivity(name, samples, expected)
            found = self._difference(name, expected, actual, slack)
        if found.values and not found.compared:
            raise Declined("its result is undefined for every test input", Reason.UNDEFINED)
        if found.beyond:
            amount = f"{found.largest / (step or 1):.3g}" + " quantisation steps" * bool(is_quantized or step)
            words = f"it failed its check: off by {amount}, which is more than '{self.grade}' allows"
            raise Declined(words, Reason.TOO_NOISY if is_quantized else Reason.FAILED_CHECK)
        return Agreement(found.largest / (step or 1), is_quantized or bool(step))

    def _hold_to_grade(self, name: str, kind: ValueKind, trials: list[Feeds], runs: list[tuple[Feeds, Feeds]]) -> None:
        expected, actual = _concatenated(runs, name)
        is_own, is_float = name in self._results, expected.dtype.kind == "f"
        if is_float:
            expected, actual = _saturated(expected), _saturated(actual)
        if not is_own and has_jumps(self.before, name, self._results):
            found = self._difference(name, expected, actual)
            is_kept = not kind.is_plain or found.beyond <= _CHANCE_TIES * found.compared
        elif (is_own and kind.is_plain) or not is_float or self.grade is Grade.EXACT:
            is_kept = not (found := self._difference(name, expected, actual)).beyond
        else:
            size = self._ordinary_sizes[name] if is_own else min(self._ordinary_sizes[name] or 1.0, 1.0)
            size *= TAIL_SHARE if kind.is_fine and is_own else 1
            floor = self._share(expected) * size
            if self._is_composite:  # its gates multiply its largest terms
                terms = max((peak(one) for feeds in trials for one in feeds.values() if is_real(one)), default=0)
                floor += self._share(expected) * typical_size(expected) + FINEST_PROBABILITY * min(terms, MODEST_TERM)
            if (found := self._difference(name, expected, actual, floor)).beyond:
                sensitivity = self._sensitivity(name, trials, expected)
                found = self._difference(
                    name, expected, actual, floor + (sensitivity.max() if kind.is_even else sensitivity)
                )
            is_kept = not found.beyond
        if not is_kept:
            words = f"it failed its check on {kind.words}: off by {found.largest:.3g}"
            if not is_float and step_of(self.before, name):
                raise Declined(f"{words} quantisation steps", Reason.TOO_NOISY)
            where = "" if is_own else f" after the {self.before.producers[name].op} that reads it"
            raise Declined(words + where, Reason.OUT_OF_RANGE)

    def _difference(self, name: str, expected: Array, actual: Array, slack: Array | float | None = None) -> Difference:
        """`slack` takes the place of the share of the typical size."""
        if step := self._lost_step(name):
            return difference(expected, actual, slack=ONE_STEP * step)
        if self.grade is Grade.EXACT:
            return difference(expected, actual)
        if expected.dtype.kind != "f":
            steps = APPROXIMATION * 2 ** (8 * expected.dtype.itemsize) if self.grade is Grade.APPROXIMATE else 1
            return difference(expected, actual, slack=steps * step_of(self.before, name))
        if slack is None:
            return difference(expected, actual, self._share(expected))
        return difference(expected, actual, self._share(expected), slack, typical=0.0)

    def _share(self, expected: Array) -> float:
        return APPROXIMATION if self.grade is Grade.APPROXIMATE else rounding(expected.dtype) * self._roundings

    def _lost_step(self, name: str) -> float:
        """Of a result that is no longer quantised."""
        return 0.0 if output_step(self.after, name) else output_step(self.before, name) or 0.0

    def _sensitivity(self, name: str, trials: Sequence[Feeds], expected: Array) -> Array:
        """How far each value of the original moves when its inputs are rounded a little differently."""
        random, sensitivity = np.random.default_rng(0), np.zeros(expected.shape, np.float32)
        for _ in range(_NUDGES):
            nudged = [{key: self._nudged(value, random) for key, value in feeds.items()} for feeds in trials]
            try:
                moved = np.concatenate([np.ravel(self._sessions[0](feeds)[name]) for feeds in nudged])
            except RunError:
                continue
            with np.errstate(all="ignore"):
                moved = _saturated(moved)
                distance = np.where(moved == expected, 0, np.abs(moved - expected))
                sensitivity = np.maximum(sensitivity, _NUDGES * np.nan_to_num(distance, nan=np.inf, posinf=np.inf))
        return sensitivity

    def _nudged(self, values: Array, random: np.random.Generator) -> Array:
        """Towards zero, so that the largest value stays finite."""
        if values.dtype.kind != "f":
            return values
        # A gate is only exact to the last bits of 1, however small its input, and later steps may magnify that.
        sizes = values + np.sign(values) * self._is_composite
        shift = NUDGE * rounding(values.dtype) * random.random(values.shape) * np.nan_to_num(sizes, posinf=0, neginf=0)
        return np.asarray(values - shift, values.dtype)


def _saturated(values: Array) -> Array:
    """An infinity counts as the same as the very largest numbers: a Clip or a MaxPool gives one for the other."""
    largest = np.finfo(values.dtype).max / 4
    return values.clip(-largest, largest)


def _not_runnable(error: Exception) -> Declined:
    return Declined(f"it cannot be checked on ONNX Runtime ({first_line(error, 160)})", Reason.UNCHECKED)


def _concatenated(runs: list[tuple[Feeds, Feeds]], name: str) -> tuple[Array, Array]:
    pairs = [(np.asarray(expected[name]), np.asarray(actual[name])) for expected, actual in runs]
    require(all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs), f"it changes the shape of {name!r}")
    expected, actual = (np.concatenate([array.reshape(-1) for array in side]) for side in zip(*pairs))
    return expected, actual


def _natural_step(graph: Graph, name: str) -> float | None:
    """Of a probability, which is not drowned just because it stays near zero."""
    producer = origin_of(Tensor(graph, name)).producer
    return output_step(graph, name) if producer and producer.type in NATURAL_RANGES else None


def _noise_agreement(expected: Array, actual: Array, is_quantized: bool, step: float | None) -> Agreement:
    finite = np.isfinite(expected)
    errors = np.abs(expected[finite].astype(np.float64) - actual[finite])
    if not errors.any():
        return Agreement(0.0, is_quantized)
    noise, signal = float(np.sqrt(np.square(errors).mean())), float(expected[finite].std(dtype=np.float64))
    is_kept = noise <= max(CLOSE_ERROR * signal, 1.0 if is_quantized else step or 0.0)
    share = f"{noise / signal:.0%} of" if signal else "more than"
    require(is_kept, f"it failed its check: on the sample data its error is {share} the signal", Reason.FAILED_CHECK)
    return Agreement(float(errors.max()), is_quantized)


def _is_large(graph: Graph) -> bool:
    return sum(map(operations, graph.ops())) >= _LARGE_FROM_OPERATIONS


def _fewest_results(graph: Graph) -> int:
    return min(graph.type(name).size or _MIN_COMPARED_VALUES for name in graph.outputs)


def _samples(graph: Graph) -> Iterator[Feeds]:
    """Several kinds of input, and more of them where the result is so small that one could agree by luck."""
    count = 2 if _is_large(graph) else min(64, max(len(_PATTERNS), _MIN_COMPARED_VALUES // _fewest_results(graph)))
    for seed in range(count):
        pattern = _PATTERNS[seed % len(_PATTERNS)]
        feeds = random_inputs(graph, seed, pattern)
        if pattern == "normal":
            # Integer values spread over their whole range saturate a large sum, and two saturated results always agree.
            generator = np.random.default_rng(seed)
            for tensor in (tensor for op in graph.ops() for tensor in op.variables):
                integers = tensor.qdq_node.inputs[0] if tensor.qdq_node else tensor.name
                if tensor.quant and integers in feeds:
                    feeds[integers] = tensor.quant.quantize(generator.normal(0, 20 * tensor.quant.step, tensor.shape))
        yield feeds
