"""Rules out the usual mistakes in feeding a device and in reading its outputs, before the device is blamed.

Each is made on purpose in the reference. One that reproduces the device's results is the explanation.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from npufit.device.examination import Examination, KnownPrecision, Mistake, examine, silent
from npufit.device.session import Progress
from npufit.graph import Array, Graph
from npufit.graph.runtime import RunError
from npufit.numerics.alignment import align, error_of
from npufit.numerics.data.preparation import channel_axis
from npufit.numerics.layers import LayerVerdict
from npufit.numerics.measures import is_real, peak, relative_error, rms
from npufit.numerics.precision import in_real_numbers, stated_params
from npufit.numerics.reference import Feeds

_EXPLAINED = 0.3  # of the error may be left
_SUSPICIOUS = 0.1  # error at which even an output that passes is worth a look
_FEWEST_VALUES = 5  # among some twenty guesses, one fits fewer values by chance
_MOST_INPUTS = 8  # for which each one and each pair is tried
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_RESCALINGS = {
    "times 255": (255, 0),
    "divided by 255": (1 / 255, 0),
    "times 128": (128, 0),
    "divided by 128": (1 / 128, 0),
    "mapped from 0..1 to -1..1": (2, -1),
    "mapped from -1..1 to 0..1": (0.5, 0.5),
    "mapped from 0..255 to -1..1": (1 / 127.5, -1),
    "mapped from -1..1 to 0..255": (127.5, 127.5),
    "less 128": (1, -128),
    "plus 128": (1, 128),
}
ANOTHER_INPUT = Mistake(
    "another-input",
    "The device's data comes from another input than the one given. Give the frame that it ran last: "
    "each frame's traces overwrite those before.",
)


class InputCheck(NamedTuple):
    as_seen: Array | None  # the input as the device saw it, where that can be told
    mistake: Mistake | None  # how that differs from the given one


def examine_fairly(
    graph: Graph, feeds: Feeds, tensors: Mapping[str, Array], precision: KnownPrecision, progress: Progress = silent
) -> Examination:
    """Like `examine`, but what a mistake in the inputs or outputs explains is listed as that, and draws no culprit."""
    found = examine(graph, feeds, tensors, precision, progress)
    mistakes = []
    if swapped := _swapped_outputs(found, tensors):
        pairs = ", ".join(f"{other!r} holds {name!r}" for name, other in swapped.items())
        mistakes.append(Mistake("swapped-outputs", f"The outputs are swapped: {pairs}. Check their order."))
        tensors = ChainMap({name: tensors[other] for name, other in swapped.items()}, tensors)  # type: ignore[arg-type]
        found = examine(graph, feeds, tensors, precision, progress)
    if guess := _explaining_mistake(graph, feeds, tensors, found):
        again = examine(graph, guess[1], tensors, precision, progress)
        if len(again.culprits) < len(found.culprits) or again.is_clean:
            mistakes.append(guess[0])
            found = again
    for culprit in [one for one in found.culprits if one.code == "layout" and one.tensor in graph.output_set]:
        if not culprit.located or len(found.layers) <= len(graph.outputs):
            mistakes.append(Mistake("layout", f"Output {culprit.tensor!r}: {culprit.diagnosis} Check how it is read."))
            found.culprits.remove(culprit)
            next(layer for layer in found.layers if layer.tensor == culprit.tensor).status = "ok"
    found.mistakes = mistakes
    return found


def layout_mistakes(found: Examination, *, harmless: bool) -> list[Mistake]:
    """Reports the arrays that came padded, or with their axes in another order."""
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
    for mistake, wrong in _mistaken_feeds(graph, feeds):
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


def check_input(graph: Graph, name: str, feeds: Feeds, traced: Array) -> InputCheck:
    """Compares the trace of an input with the values that the user has given for it."""
    grid = stated_params(graph, name)
    if traced.dtype == feeds[name].dtype and np.array_equal(traced, feeds[name], equal_nan=is_real(traced)):
        return InputCheck(feeds[name], None)

    def read_as(given: Array) -> Array | None:
        """The trace, if it is `given` but for rounding and a few clipped values."""
        expected = in_real_numbers(given, grid)
        aligned = align(traced, expected, grid)
        if aligned is None or not expected.size:
            return None if aligned is None else given
        held = np.clip(expected, aligned.values.min(), aligned.values.max())
        slack = 1.5 * max(peak(expected) / 127, grid.step if grid else 0) if is_real(expected) else 0
        is_same = rms(aligned.values.astype(np.float64) - held) <= slack and relative_error(expected, held) < 0.25
        return _as_fed(graph, name, aligned.values, given) if is_same else None

    if (own := read_as(feeds[name])) is not None:
        return InputCheck(own, None)
    for mistake, wrong in _mistaken_feeds(graph, feeds):
        if wrong[name] is not feeds[name] and (own := read_as(wrong[name])) is not None:
            return InputCheck(own, mistake)
    given = in_real_numbers(feeds[name], grid)
    aligned = align(traced, given, grid)
    if aligned is None or aligned.fitted_step:
        return InputCheck(None, ANOTHER_INPUT)
    own = _as_fed(graph, name, aligned.values, feeds[name])
    return InputCheck(own, _rescaling(name, given, aligned.values) or ANOTHER_INPUT)


def _mistaken_feeds(graph: Graph, feeds: Feeds) -> Iterator[tuple[Mistake, Feeds]]:
    """Each mistake made on all inputs, as an application would, and then on each alone."""
    groups = [list(feeds), *([name] for name in feeds if 1 < len(feeds) <= _MOST_INPUTS)]
    for names in groups:
        changed: dict[tuple[str, str], Feeds] = {}
        for name in names:
            for code, words, array in _misreadings(graph, name, feeds[name]):
                # A flat input would explain any flat output.
                if np.ptp(array) and not np.array_equal(array, feeds[name]):
                    with np.errstate(over="ignore"):
                        changed.setdefault((code, words), {})[name] = np.ascontiguousarray(array, feeds[name].dtype)
        for (code, words), arrays in changed.items():
            yield Mistake(code, f"The device got input {', '.join(map(repr, arrays))} {words}."), feeds | arrays
    for first, second in combinations(list(feeds)[:_MOST_INPUTS], 2):
        if (feeds[first].shape, feeds[first].dtype) == (feeds[second].shape, feeds[second].dtype):
            mistake = Mistake("swapped-inputs", f"The device got the inputs {first!r} and {second!r} swapped.")
            yield mistake, feeds | {first: feeds[second], second: feeds[first]}


def _misreadings(graph: Graph, name: str, given: Array) -> Iterator[tuple[str, str, Array]]:
    if given.dtype.kind not in "iuf" or given.size < 2:
        return
    axis = channel_axis(given.shape)
    has_colours = axis is not None and given.shape[axis] == 3
    if has_colours:
        yield "bgr", "with red and blue swapped: BGR against RGB", np.flip(given, axis)
    if given.ndim > 2:
        yield from (("layout", words, array) for words, array in _other_layouts(given, axis))
    if given.dtype in ("int8", "uint8"):
        yield "input-type", "with the wrong sign: int8 against uint8", (given.view(np.uint8) ^ 128).view(given.dtype)
    if not is_real(given) or not float(np.abs(given).max()) < 1e6:
        return
    given = given.astype(np.float32)
    for words, (gain, bias) in _RESCALINGS.items():
        yield "input-scale", f"at another scale: {words}", given * gain + bias
    if has_colours and axis is not None:
        mean, std = (np.reshape(row, (3,) + (1,) * (given.ndim - 1 - axis)) for row in (_IMAGENET_MEAN, _IMAGENET_STD))
        yield "input-scale", "at another scale: with ImageNet's mean and std applied", (given - mean) / std
        yield "input-scale", "at another scale: without ImageNet's mean and std", given * std + mean
        yield "input-scale", "at another scale: as pixels, without ImageNet's mean and std", (given * std + mean) * 255
    whole = given.astype(np.int64)
    yield "input-type", "as another type: cut to whole numbers", whole
    yield "input-type", "as another type: int8 where uint8 was meant", whole.astype(np.int8)
    yield "input-type", "as another type: uint8 where signed values were meant", whole.astype(np.uint8)


def _other_layouts(given: Array, axis: int | None) -> Iterator[tuple[str, Array]]:
    words = "in another layout: NHWC against NCHW"
    for end, source, place in (("last", 1, -1), ("first", -1, 1)):
        moved = np.moveaxis(given, source, place)
        yield f"{words}, with channels {end}", moved.reshape(given.shape)
        if (source == 1) == (axis == 1):
            yield f"{words}, transposed once too often", np.moveaxis(given.reshape(moved.shape), place, source)
    if axis == 1 and given.shape[1] == 3:
        yield "as BGR and NHWC, against RGB and NCHW", np.moveaxis(given, 1, -1)[..., ::-1].reshape(given.shape)


def _as_fed(graph: Graph, name: str, values: Array, like: Array) -> Array:
    grid = stated_params(graph, name)
    return grid.quantize(values) if grid and not is_real(like) else values.astype(like.dtype)


def _rescaling(name: str, given: Array, own: Array) -> Mistake | None:
    """Whether each channel is the given one with a gain and a bias."""
    axis = channel_axis(given.shape)
    rows = [array.reshape(1, -1) if axis is None else np.moveaxis(array, axis, 0) for array in (given, own)]
    fits = []
    for pair in zip(*rows):
        x, y = (channel.reshape(-1).astype(np.float64) for channel in pair)
        if x.size < 8 or not x.std() or not y.std() or not np.corrcoef(x, y)[0, 1] > 0.98:
            return None
        fits.append("{:.4g} x {:+.4g}".format(*np.polyfit(x, y, 1)))
    return Mistake("input-scale", f"The device got input {name!r} at another scale: {', '.join(dict.fromkeys(fits))}.")
