"""Rules out the code around the device before the device is blamed.

Each usual mistake is made on purpose in the reference. One that reproduces the device's results is the explanation.
"""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from npufit.comparison.examination import Examination, KnownPrecision, Progress, examine, silent
from npufit.comparison.input_mistakes import mistaken_feeds
from npufit.comparison.result import Mistake
from npufit.graph import Array, Graph
from npufit.graph.runtime import RunError
from npufit.numerics.alignment import error_of
from npufit.numerics.layers import LayerVerdict
from npufit.numerics.reference import Feeds

_EXPLAINED = 0.3  # of the error may be left
_SUSPICIOUS = 0.1  # error at which even an output that passes is worth a look
_FEWEST_VALUES = 5  # among some twenty guesses, one fits fewer values by chance


def examine_fairly(
    graph: Graph, feeds: Feeds, tensors: Mapping[str, Array], precision: KnownPrecision, progress: Progress = silent
) -> Examination:
    """`examine`, with whatever the harness explains taken off the device's account."""
    found = examine(graph, feeds, tensors, precision, progress)
    harness = []
    if swapped := _swapped_outputs(found, tensors):
        pairs = ", ".join(f"{other!r} holds {name!r}" for name, other in swapped.items())
        harness.append(Mistake("swapped-outputs", f"The outputs are swapped: {pairs}. Check their order."))
        tensors = ChainMap({name: tensors[other] for name, other in swapped.items()}, tensors)  # type: ignore[arg-type]
        found = examine(graph, feeds, tensors, precision, progress)
    if guess := _explaining_mistake(graph, feeds, tensors, found):
        again = examine(graph, guess[1], tensors, precision, progress)
        if len(again.culprits) < len(found.culprits) or again.is_clean:
            harness.append(guess[0])
            found = again
    for culprit in [one for one in found.culprits if one.code == "layout" and one.tensor in graph.output_set]:
        if not culprit.located or len(found.layers) <= len(graph.outputs):
            harness.append(Mistake("layout", f"Output {culprit.tensor!r}: {culprit.diagnosis} Check how it is read."))
            found.culprits.remove(culprit)
            next(layer for layer in found.layers if layer.tensor == culprit.tensor).status = "ok"
    found.harness = harness
    return found


def layout_mistakes(found: Examination, *, harmless: bool) -> list[Mistake]:
    padded = [name for name, layout in found.rearranged.items() if layout == "padded"]
    reordered = [name for name in found.rearranged if name not in padded]
    # A single array whose shape does not say so may be the device's error, or be misread by the application.
    is_habit = len(reordered) > 1 or "permuted" in found.rearranged.values()
    kinds = (
        ("layout", reordered, "have their axes in another order, such as NHWC against NCHW", harmless and is_habit),
        ("padded-buffers", padded, "are padded buffers, larger than their tensors", harmless),
    )
    mistakes = []
    for code, names, what, is_harmless in kinds:
        if names:
            message = f"{len(names)} of the device's arrays {what}; the first is {names[0]!r}. npufit allowed for that."
            mistakes.append(Mistake(code, message, is_harmless))
    return mistakes


def _explaining_mistake(
    graph: Graph, feeds: Feeds, tensors: Mapping[str, Array], found: Examination
) -> tuple[Mistake, Feeds] | None:
    # A flat trace of an input does not say in which order it holds the axes.
    unsure = {name for name in feeds if name not in tensors or np.ndim(tensors[name]) == 1 < feeds[name].ndim}
    suspects = [
        verdict
        for verdict in found.evidence.values()
        if verdict.seen
        and (verdict.status == "wrong" or verdict.local_error > _SUSPICIOUS)
        and verdict.seen.actual.size >= _FEWEST_VALUES
        and verdict.seen.actual.min() < verdict.seen.actual.max()
        and not unsure.isdisjoint(verdict.run.inputs)
    ]
    if not suspects:
        return None
    suspect = max(suspects, key=lambda verdict: (verdict.status == "wrong", verdict.local_error))
    best, least = None, _EXPLAINED * min(suspect.local_error, 1.0)
    for mistake, wrong in mistaken_feeds(graph, feeds):
        inputs = {name: wrong.get(name, array) for name, array in suspect.run.inputs.items()}
        if any(inputs[name] is not array for name, array in suspect.run.inputs.items()):
            try:
                expected = replace(suspect.run, inputs=inputs).replay()
            except RunError:
                continue
            error = error_of(graph, suspect.run.tensor, expected, tensors[suspect.run.tensor])
            if error < least:
                best, least = (mistake, wrong), 0.8 * error
    return best


def _swapped_outputs(found: Examination, tensors: Mapping[str, Array]) -> dict[str, str]:
    """Each output that is wrong where it stands, to the one under whose name it came."""
    suspects = [
        verdict
        for name, verdict in found.evidence.items()
        if name in verdict.run.graph.output_set
        and (verdict.status == "misfit" or verdict.local_error > _SUSPICIOUS or verdict.layout)
    ]
    swapped = {}
    for verdict in suspects if len(suspects) > 1 else ():
        if (expected := _expected(verdict)) is not None:
            graph, name = verdict.run.graph, verdict.run.tensor
            errors = {one.run.tensor: error_of(graph, name, expected, tensors[one.run.tensor]) for one in suspects}
            best = min(errors, key=errors.__getitem__)
            if errors[best] < _EXPLAINED * min(errors[name], 1.5):
                swapped[name] = best
    return swapped if set(swapped) == set(swapped.values()) else {}


def _expected(verdict: LayerVerdict) -> Array | None:
    try:
        return verdict.seen.expected if verdict.seen else verdict.run.replay()
    except (RunError, KeyError):
        return None
