"""Names what is wrong with a tensor. It tries other readings of each operator: one that fits is what the device did."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from onnx import helper

from npufit.graph import Array, Node, Op, UnknownError
from npufit.graph.op_types import SOFTMAXES, WEIGHTED, WINDOWED
from npufit.numerics.diagnosis.symptoms import EXPLAINED, Diagnosis, describe
from npufit.numerics.measures import is_real, rms
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.runs import FOLDED, Arguments, Run, Step, execute

_MOST_SEARCHED_OPS = 16
_MODES = {
    "Resize": ("nearest", "linear", "cubic"),
    "Upsample": ("nearest", "linear"),
    "Pad": ("constant", "edge", "reflect"),
    "DepthToSpace": ("DCR", "CRD"),
    "GridSample": ("nearest", "linear", "bilinear"),
}
_COORDINATES = ("half_pixel", "asymmetric", "align_corners")
_NEAREST = ("floor", "round_prefer_floor", "round_prefer_ceil", "ceil")
_SWITCHES = ("count_include_pad", "align_corners", "transA", "transB", "linear_before_reset", "largest", "reverse")


@dataclass(frozen=True)
class Variant:
    """Another reading of an operator."""

    code: str
    words: str  # completes "It matches ..."
    step: Step  # stands in for the operator's node
    is_fusion: bool = False  # so the group is to blame, and not that node


def diagnose(seen: Observation, found: Assessment) -> Diagnosis:
    with np.errstate(all="ignore"):
        symptom = describe(seen.expected, seen.actual, found)
        if symptom.code in ("nan", "overflow", "all-zeros") or len(seen.run.ops) > _MOST_SEARCHED_OPS:
            return symptom
        if symptom.code != "constant" and _ignores_input(seen, found):
            return Diagnosis("input-independent", "The output is independent of the input: any input would give it.")
        cause = _cause(seen, found, only_zeroed=symptom.code == "constant")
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


def _cause(seen: Observation, found: Assessment, *, only_zeroed: bool) -> tuple[Op, Variant] | None:
    best, least = None, EXPLAINED
    for op in seen.run.ops:
        for variant in _zeroed(seen.run, op) if only_zeroed else (*_variants(op), *_zeroed(seen.run, op)):
            rest = _rest(seen, found, seen.run, _instead(op, variant.step))
            if rest < least:
                best, least = (op, variant), 0.8 * rest  # a later one must be clearly better
    return best


def _zeroed(run: Run, op: Op) -> Iterator[Variant]:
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
        guess = run.try_replay(seen.actual.shape, step)
    except ValueError:  # NumPy's, from a variant that does not fit the operands
        guess = None
    if guess is None:
        return math.inf
    actual = seen.actual.astype(np.float64)

    def beyond_noise(values: Array) -> float:
        return rms(np.maximum(np.abs(np.clip(values, *found.bounds) - actual) - 0.3 * found.tolerance, 0))

    return beyond_noise(guess) / (beyond_noise(seen.expected) or math.nan)


def _variants(op: Op) -> Iterator[Variant]:
    if op.form or not op.inputs:
        return
    try:
        for changes in _other_settings(op):
            shown = ", ".join(f"{key}={_shown(value)}" for key, value in changes.items() if key != "auto_pad")
            words = f"the same {op.type} with {shown}: the attribute in the model was ignored"
            yield Variant("attribute-ignored", words, _with_settings(op, changes))
        yield from _other_operands(op)
    except UnknownError:
        return


def _other_settings(op: Op) -> Iterator[dict[str, Any]]:
    attrs, node = op.attrs, op.node
    yield from ({"mode": mode} for mode in _MODES.get(node.op, ()) if mode != attrs.get("mode"))
    if node.op == "Resize" and op.graph.opset >= 11:
        roundings = _NEAREST if attrs["mode"] == "nearest" else (attrs["nearest_mode"],)
        settings = [
            {
                key: value
                for key, value in zip(("coordinate_transformation_mode", "nearest_mode"), pair)
                if value != attrs[key]
            }
            for pair in product(_COORDINATES, roundings)
        ]
        yield from sorted(filter(None, settings), key=lambda changes: (len(changes), "nearest_mode" not in changes))
    yield from ({key: 1 - attrs[key]} for key in _SWITCHES if key in attrs)
    if "axis" in attrs and op.type in (*SOFTMAXES, "LayerNormalization", "LpNormalization", "ArgMax", "ArgMin"):
        yield from ({"axis": axis} for axis in reversed(range(op.inputs[0].rank)) if axis != attrs["axis"])
    if op.type in WINDOWED:
        yield from _other_windows(op)
    yield from ({key: None} for key in node.attributes if key not in ("kernel_shape", "group", "auto_pad", "to"))


def _other_windows(op: Op) -> Iterator[dict[str, Any]]:
    attrs = op.attrs
    rank = len(attrs["kernel_shape"])
    begins, ends = attrs["pads"][:rank], attrs["pads"][rank:]
    totals = tuple(begin + end for begin, end in zip(begins, ends))
    explicit = {"auto_pad": None}
    if op.type == "AveragePool" and attrs["ceil_mode"]:
        sides = zip(op.inputs[0].shape[2:], op.output.shape[2:], attrs["strides"], attrs["kernel_shape"], begins)
        overhang = tuple((result - 1) * stride + size - source - begin for source, result, stride, size, begin in sides)
        yield {"ceil_mode": 0, "pads": begins + overhang, "count_include_pad": 1} | explicit
    for pads in dict.fromkeys((ends + begins, (0,) * rank + totals, totals + (0,) * rank)):
        if pads != attrs["pads"]:
            yield {"pads": pads} | explicit
    if max(attrs["dilations"]) > 1:
        slack = [(size - 1) * (dilation - 1) for size, dilation in zip(attrs["kernel_shape"], attrs["dilations"])]
        pads = tuple(max(0, pad - less // 2) for pad, less in zip(attrs["pads"], slack * 2))
        yield {"dilations": (1,) * rank, "pads": pads} | explicit


def _other_operands(op: Op) -> Iterator[Variant]:
    graph, kind = op.graph, op.type

    def exchanged(index: int, change: Any) -> Step:
        return lambda node, given: execute(graph, node, [*given[:index], change(given[index]), *given[index + 1 :]])

    if kind in ("Conv", "ConvTranspose", "Gemm") and op.input(2):
        yield Variant("operand-ignored", f"the same {kind} without its bias", exchanged(2, np.zeros_like))
    if kind == "Conv" and any(op.attrs["pads"]):
        for mode in ("edge", "reflect", "wrap"):
            words = f"the same Conv with {mode} padding in place of zeros: the padding in the model was ignored"
            yield Variant("attribute-ignored", words, _with_padding(op, mode))
    if kind in ("Sub", "Div", "Concat", "MatMul"):
        words = f"the same {kind} with its operands swapped"
        yield Variant("operands-swapped", words, lambda node, given: execute(graph, node, given[::-1]))
    if kind in ("Div", "Mul") and any(reader.type == "Erf" for reader in op.consumers):
        for index in (index for index, tensor in enumerate(op.inputs) if tensor.is_constant and tensor.size == 1):
            root = math.sqrt(2 if kind == "Div" else 0.5)
            words = (
                f"a Gelu: the constant {op.inputs[index].value.item():g} of {op.name} was ignored and {root:.4f} used"
            )
            yield Variant("attribute-ignored", words, exchanged(index, partial(np.full_like, fill_value=root)), True)
    if len(op.outputs) == 1 and (kind in FOLDED or op.inputs[0].type.size == op.output.type.size):
        shape = op.output.shape
        words = f"the model with {kind} {op.name} skipped"
        yield Variant("operator-skipped", words, lambda _, given: [np.reshape(np.asarray(given[0]), shape)])


def _with_settings(op: Op, changes: dict[str, Any]) -> Step:
    """Runs the node with other attributes. None stands for the default."""
    proto = op.node.to_proto()
    kept = [attribute for attribute in op.node.proto.attribute if attribute.name not in changes]
    del proto.attribute[:]
    proto.attribute.extend(kept + [helper.make_attribute(*item) for item in changes.items() if item[1] is not None])
    return lambda node, given: execute(op.graph, replace(node, proto=proto), given)


def _with_padding(op: Op, mode: Any) -> Step:
    pads = op.attrs["pads"]
    widths = [(0, 0), (0, 0), *zip(pads, pads[len(pads) // 2 :])]
    unpadded = _with_settings(op, {"pads": None, "auto_pad": None})

    def step(node: Node, given: Arguments) -> list[Array]:
        return unpadded(node, [np.pad(np.asarray(given[0]), widths, mode), *given[1:]])

    return step


def _shown(value: object) -> str:
    return "its default" if value is None else str(list(value) if isinstance(value, tuple) else value)
