"""Judges the outputs of a small model as a whole, for commands that run many such models."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from npufit.graph import Array, Graph
from npufit.numerics.alignment import align
from npufit.numerics.grids import in_real_numbers, stated_grid
from npufit.numerics.noise.assessment import assess, precision_for
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.noise.precision import Precision
from npufit.numerics.reference import is_random
from npufit.numerics.reference import run as run_reference
from npufit.numerics.runs import run_to


@dataclass(frozen=True)
class OutputVerdict:
    name: str
    is_wrong: bool
    score: float  # the error as a multiple of the most that noise explains; wrong above 1
    error: float  # the norm of the difference over the norm of `expected`
    expected: Array  # as the reference gives it
    precision: Precision
    seen: Observation | None = None  # for `diagnosis.diagnose`; None when the shapes differ
    assessment: Assessment | None = None


def judge_outputs(
    graph: Graph, feeds: Mapping[str, Array], actual: Mapping[str, Array], precision: Precision | None = None
) -> dict[str, OutputVerdict]:
    """Judge each output of a small graph, by name. Raises RunError when the reference cannot run it.

    With no `precision`, values that are all float16 are held to that, and others to 8 bits.
    """
    verdicts, draws = {}, is_random(graph)
    for name, reference in run_reference(graph, feeds).items():
        if name not in graph.producers or name in graph.constants or draws or isinstance(reference, list):
            verdicts[name] = OutputVerdict(name, False, 0.0, 0.0, reference, precision or "float32")
            continue
        grid = stated_grid(graph, name)
        expected = in_real_numbers(np.asarray(reference), grid)
        aligned = align(actual[name], expected, grid)
        if aligned is None or aligned.layout:
            verdicts[name] = OutputVerdict(name, True, math.inf, math.inf, reference, precision or "float32")
            continue
        run = run_to(graph, name, {key: np.asarray(feeds[key]) for key in graph.inputs})
        seen = Observation(run, expected, aligned.values, aligned.fitted_step)
        chosen = precision_for(seen, precision)
        if precision is None and chosen == "float32":
            chosen = "int8"
        found = assess(seen, chosen)
        verdicts[name] = OutputVerdict(name, found.is_wrong, found.score, seen.error, reference, chosen, seen, found)
    return verdicts
