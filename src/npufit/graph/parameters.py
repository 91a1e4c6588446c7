"""An operator's settings in one form, whichever opset wrote them.

Defaults are filled in, axes are non-negative, lists are tuples, and settings that later opsets moved into inputs are
read from there. Beyond that:

    Conv, ConvTranspose, pools   kernel_shape, strides, dilations and pads are explicit; auto_pad is resolved away
    Reduce*, Squeeze             axes is explicit and sorted
    Softmax and its kin          axes: all the axes that one normalisation spans (several before opset 13)
    Slice                        axes, starts, ends and steps are clamped; ranges has a range for every axis
    Pad                          pads covers every axis; value is a float
    Resize (and Upsample)        scales and sizes both cover every axis; the coordinate and nearest modes are explicit
    Clip                         min and max are floats, infinite when absent
    Reshape, Expand              shape is the result's shape
    Split, Transpose             split and perm are explicit
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

from npufit.graph.node import Node, UnknownError, attribute_value
from npufit.graph.op_types import REDUCTIONS, SOFTMAXES, WINDOWED
from npufit.graph.shapes import schema_of

if TYPE_CHECKING:
    from npufit.graph.operators import Op

# Operators whose inputs after the first configure them.
_CONFIGURED_BY_INPUTS = {
    *REDUCTIONS,
    *("Clip", "CumSum", "Dropout", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile"),
    *("TopK", "Trilu", "Unsqueeze", "Upsample"),
}
_CANONICAL_NAMES = {"constant_value": "value", "K": "k"}


class Attributes(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise UnknownError(f"{key} is not known before the model runs")


@cache
def parameter_positions(op: str, opset: int) -> dict[int, str]:
    """The input positions that hold settings, with each setting's name."""
    schema = schema_of(op, "", opset)
    formals = schema.inputs[1:] if schema and op in _CONFIGURED_BY_INPUTS else ()
    return {index: _CANONICAL_NAMES.get(formal.name, formal.name) for index, formal in enumerate(formals, 1)}


def with_settings(
    op: str, opset: int, operands: Sequence[str], settings: Mapping[str, Any], as_input: Callable[[str, Any], str]
) -> tuple[list[str], dict[str, Any]]:
    """A node's inputs and attributes, with each setting where the opset wants it. None leaves one out.

    `as_input` stores a setting's value, and returns that tensor's name.
    """
    positions = {key: index for index, key in parameter_positions(op, opset).items()}
    inputs, attributes = list(operands), {}
    for key, value in settings.items():
        if value is not None and key in positions:
            inputs += [""] * (positions[key] + 1 - len(inputs))
            inputs[positions[key]] = as_input(key, value)
        elif value is not None:
            attributes[key] = value
    while inputs and not inputs[-1]:
        inputs.pop()
    return inputs, attributes


def input_parameters(node: Node, opset: int) -> dict[int, str]:
    return {} if node.domain else parameter_positions(node.op, opset)


def normalized(op: Op) -> Attributes:
    is_standard = op.form or not op.node.domain
    opset = op.given.get("opset", 13) if op.form else op.graph.opset
    attrs = Attributes(_defaults(op.type if op.form else op.node.op, opset) if is_standard else {})
    attrs.update(op.given)
    if op.form:
        attrs.pop("channels_last", None)
        attrs.pop("opset", None)
    if normalize := _NORMALIZERS.get(op.type):
        # What depends on an unknown shape stays absent, so that reading it raises instead of misleading.
        with suppress(UnknownError):
            normalize(op, attrs)
    elif isinstance(axis := attrs.get("axis"), int) and axis < 0:
        del attrs["axis"]
        with suppress(UnknownError):
            attrs["axis"] = axis + (op.output if op.type == "OneHot" else op.inputs[0]).rank
    return attrs


@cache
def _defaults(op: str, opset: int) -> dict[str, Any]:
    schema = schema_of(op, "", opset)
    attributes = schema.attributes.items() if schema else ()
    return {name: attribute_value(formal.default_value) for name, formal in attributes if formal.default_value.type}


def _is_fixed(op: Op, key: str) -> bool:
    """Whether a setting is known before the model runs."""
    return key not in op.parameter_inputs or op.parameter_inputs[key].is_constant


def _take(op: Op, attrs: Attributes, key: str, default: Any = None) -> Any:
    """Remove a setting in order to store its normal form. Raises when it is computed at run time."""
    if not _is_fixed(op, key):
        raise UnknownError(f"{key} is computed at run time")
    return attrs.pop(key, default)


def window_spans(attrs: Mapping[str, Any]) -> list[int]:
    """How many positions a window covers along each axis, the gaps of a dilation included."""
    return [(size - 1) * dilation + 1 for size, dilation in zip(attrs["kernel_shape"], attrs["dilations"])]


def _window(op: Op, attrs: Attributes) -> None:
    auto_pad, stated_pads = attrs.pop("auto_pad", "NOTSET"), attrs.pop("pads", None)
    output_shape = attrs.pop("output_shape", None)
    if "Conv" in op.type:
        attrs.setdefault("group", 1)
    else:
        attrs.setdefault("ceil_mode", 0)
    if "kernel_shape" not in attrs:
        attrs["kernel_shape"] = op.inputs[1].shape[2:]
    kernel = attrs["kernel_shape"]
    strides = attrs.setdefault("strides", (1,) * len(kernel))
    attrs.setdefault("dilations", (1,) * len(kernel))
    extras = attrs.setdefault("output_padding", (0,) * len(kernel)) if op.type == "ConvTranspose" else None
    if not auto_pad.startswith("SAME") and output_shape is None:
        attrs["pads"] = stated_pads if stated_pads and auto_pad != "VALID" else (0,) * (2 * len(kernel))
        return
    sides = list(zip(op.inputs[0].shape[2:], op.output.shape[2:], strides, window_spans(attrs)))
    if len(sides) < len(kernel):
        raise UnknownError("ONNX infers too few axes for an output_shape that is smaller than the input")
    if extras is None:
        totals = [max(0, (result - 1) * stride + span - source) for source, result, stride, span in sides]
    else:
        totals = [
            (source - 1) * stride + span + extra - result
            for (source, result, stride, span), extra in zip(sides, extras)
        ]
        attrs["output_padding"] = tuple(extra - min(total, 0) for extra, total in zip(extras, totals))
        totals = [max(total, 0) for total in totals]
    begins = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    attrs["pads"] = (*begins, *(total - begin for total, begin in zip(totals, begins)))


def _reduction(op: Op, attrs: Attributes) -> None:
    axes, rank = _take(op, attrs, "axes"), op.inputs[0].rank
    everything = () if attrs.get("noop_with_empty_axes") else range(rank)
    attrs["axes"] = tuple(sorted({axis % rank for axis in axes or everything}))


def _softmax(op: Op, attrs: Attributes) -> None:
    axis = attrs.pop("axis")
    rank = op.inputs[0].rank
    flattens = (op.given.get("opset", 13) if op.form else op.graph.opset) < 13
    attrs["axis"] = axis % rank
    attrs["axes"] = tuple(range(axis % rank, rank)) if flattens else (axis % rank,)


def _slice(op: Op, attrs: Attributes) -> None:
    stated = {key: attrs.pop(key, None) for key in ("starts", "ends", "axes", "steps")}
    if _is_fixed(op, "steps"):
        count = len(stated["starts"] or stated["axes"] or (0,))
        attrs["steps"] = stated["steps"] or (1,) * count
    if _is_fixed(op, "axes"):
        axes = stated["axes"] or range(len(stated["starts"] or ()) or op.parameter_inputs["starts"].size)
        attrs["axes"] = tuple(axis % op.inputs[0].rank for axis in axes)
    if stated["starts"] is None or stated["ends"] is None:
        return
    ranges = [range(size) for size in op.inputs[0].shape]
    for axis, start, end, step in zip(attrs["axes"], stated["starts"], stated["ends"], attrs["steps"]):
        if step < 0 and end in (2**31 - 1, 2**63 - 1):
            raise UnknownError("ONNX takes nothing here, and ONNX Runtime everything")
        # Unlike Python, ONNX clamps a backward start to the first element.
        ranges[axis] = ranges[axis][max(start, -len(ranges[axis])) : end : step]
    attrs["ranges"] = tuple(ranges)
    attrs["starts"] = tuple(ranges[axis].start for axis in attrs["axes"])
    attrs["ends"] = tuple(ranges[axis].stop if ranges[axis].stop >= 0 else -(2**31) for axis in attrs["axes"])


def _pad(op: Op, attrs: Attributes) -> None:
    with suppress(UnknownError):
        attrs["value"] = _take(op, attrs, "value", 0.0)
    stated, rank = _take(op, attrs, "pads"), op.inputs[0].rank
    axes = _take(op, attrs, "axes") or range(rank)
    pads = [0] * (2 * rank)
    for index, axis in enumerate(axes):
        pads[axis % rank], pads[axis % rank + rank] = stated[index], stated[index + len(axes)]
    attrs["pads"] = tuple(pads)


def _resize(op: Op, attrs: Attributes) -> None:
    attrs["mode"] = {"bilinear": "linear"}.get(attrs["mode"], attrs["mode"])
    is_old = op.graph.opset < 11
    if is_old:
        attrs.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor", exclude_outside=0)
    attrs.setdefault("antialias", 0)
    attrs.setdefault("keep_aspect_ratio_policy", "stretch")
    stated, axes = _take(op, attrs, "scales"), attrs.pop("axes", None)
    sizes = _take(op, attrs, "sizes")
    rank = op.inputs[0].rank
    axes = [axis % rank for axis in axes or range(rank)]
    if not stated:
        stated = [size / op.inputs[0].shape[axis] for axis, size in zip(axes, sizes)]
        if attrs["keep_aspect_ratio_policy"] != "stretch":
            stated = [(min if attrs["keep_aspect_ratio_policy"] == "not_larger" else max)(stated)] * len(axes)
    by_axis = dict(zip(axes, stated))
    scales = attrs["scales"] = tuple(float(by_axis.get(axis, 1.0)) for axis in range(rank))
    if is_old and min(scales) < 1 and attrs["mode"] == "nearest":
        # Opset 10 rounds up on a shrinking axis and down on a growing one.
        del attrs["nearest_mode"]
        if max(scales) <= 1:
            attrs["nearest_mode"] = "ceil"
    attrs["sizes"] = op.output.shape


def _clip(op: Op, attrs: Attributes) -> None:
    for key, open_end in (("min", -math.inf), ("max", math.inf)):
        attrs.pop(key, None)
        if _is_fixed(op, key):
            bound = op.given.get(key, open_end)
            attrs[key] = bound if abs(bound) < 3.4e38 else math.copysign(math.inf, bound)


def _result_shape(op: Op, attrs: Attributes) -> None:
    attrs.pop("shape", None)
    attrs["shape"] = op.output.shape


def _split(op: Op, attrs: Attributes) -> None:
    attrs.pop("num_outputs", None)
    axis = attrs["axis"] = attrs.pop("axis") % op.inputs[0].rank
    attrs["split"] = tuple(tensor.shape[axis] for tensor in op.outputs)


def _squeeze(op: Op, attrs: Attributes) -> None:
    axes = _take(op, attrs, "axes") or [axis for axis, size in enumerate(op.inputs[0].shape) if size == 1]
    attrs["axes"] = tuple(sorted(axis % op.inputs[0].rank for axis in axes))


def _unsqueeze(op: Op, attrs: Attributes) -> None:
    attrs["axes"] = tuple(sorted(axis % op.output.rank for axis in _take(op, attrs, "axes", ())))


def _transpose(op: Op, attrs: Attributes) -> None:
    if "perm" not in attrs:
        attrs["perm"] = tuple(reversed(range(op.inputs[0].rank)))


_NORMALIZERS: dict[str, Callable[[Op, Attributes], None]] = {
    **dict.fromkeys(WINDOWED, _window),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(SOFTMAXES, _softmax),
    "Clip": _clip,
    "Expand": _result_shape,
    "Pad": _pad,
    "Reshape": _result_shape,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
