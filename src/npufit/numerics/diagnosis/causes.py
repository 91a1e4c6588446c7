"""What is wrong with a tensor, in plain words and as a short code that stays the same from release to release."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from npufit.graph import Array, Node, Op
from npufit.graph.op_types import WEIGHTED
from npufit.graph.runtime import RunError
from npufit.numerics.diagnosis.symptoms import EXPLAINED, Diagnosis, describe
from npufit.numerics.diagnosis.variants import Variant, variants
from npufit.numerics.grids import in_real_numbers, stated_params
from npufit.numerics.measures import is_real, rms
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.runs import Arguments, Run, Step, execute

MAX_SEARCHED_OPS = 16


def diagnose(seen: Observation, found: Assessment) -> Diagnosis:
    with np.errstate(all="ignore"):
        symptom = describe(seen.expected, seen.actual, found)
        if symptom.code in ("nan", "overflow", "all-zeros") or len(seen.run.ops) > MAX_SEARCHED_OPS:
            return symptom
        if symptom.code != "constant" and _ignores_input(seen, found):
            return Diagnosis("input-independent", "The output is independent of the input: any input would give it.")
        cause = _cause(seen, found, only_dead=symptom.code == "constant")
    if cause is None:
        return symptom
    op, variant = cause
    words, node = f"It matches {variant.words}.", None if variant.is_fusion else op.name
    if symptom.code in ("mismatch", "unrelated", "scattered"):
        return Diagnosis(variant.code, words, node)
    if symptom.code == "gain" and variant.code == "operand-ignored":
        return symptom  # in a flat tensor the two look alike, and the gain is the simpler
    code = symptom.code if symptom.code == "constant" else variant.code
    return Diagnosis(code, f"{symptom.words} {words}", node)


def _ignores_input(seen: Observation, found: Assessment) -> bool:
    blank = {name: np.zeros_like(value) if is_real(value) else value for name, value in seen.run.inputs.items()}
    return _rest(seen, found, replace(seen.run, inputs=blank), None) < 0.1


def _cause(seen: Observation, found: Assessment, *, only_dead: bool) -> tuple[Op, Variant] | None:
    best, least = None, EXPLAINED
    for op in seen.run.ops:
        for variant in _dead(seen.run, op) if only_dead else (*variants(op), *_dead(seen.run, op)):
            rest = _rest(seen, found, seen.run, _instead(op, variant.step))
            if rest < least:
                best, least = (op, variant), 0.8 * rest  # a later one must be clearly better
    return best


def _dead(run: Run, op: Op) -> Iterator[Variant]:
    def step(node: Node, given: Arguments) -> list[Array]:
        return [np.zeros_like(result) for result in execute(run.graph, node, given)]

    # Zeros out of a layer with weights would hide behind every operator before it.
    if op is not run.ops[-1] and not op.form and not any(reader.type in WEIGHTED for reader in op.consumers):
        yield Variant("all-zeros", f"the model with {op.type} {op.name} giving all zeros", step)


def _instead(op: Op, step: Step) -> Step:
    return lambda node, given: step(node, given) if node is op.node else execute(op.graph, node, given)


def _rest(seen: Observation, found: Assessment, run: Run, step: Step | None) -> float:
    """The share of the error that is left when the run is replayed another way."""
    try:
        guess = in_real_numbers(np.asarray(run.replay(step)), stated_params(run.graph, run.tensor))
    except (RunError, ValueError):
        return math.inf
    if guess.shape != seen.actual.shape:
        return math.inf
    actual = seen.actual.astype(np.float64)

    def beyond_noise(values: Array) -> float:
        return rms(np.maximum(np.abs(np.clip(values, *found.bounds) - actual) - 0.3 * found.tolerance, 0))

    return beyond_noise(guess) / (beyond_noise(seen.expected) or math.nan)
