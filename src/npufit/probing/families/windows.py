"""Convolutions, pools and resampling."""

import math
from typing import Any

import numpy as np

from npufit.graph import Shape
from npufit.probing.case import CaseBuilder, require
from npufit.probing.families.registry import SIZES, WITH_CHANNELS, Sizes, family

Pair = int | tuple[int, int]
_PADS = ("none", "same", "one", "end", "start", "uneven", "rows", "SAME_UPPER", "SAME_LOWER", "VALID")
_WINDOW_SIZES = WITH_CHANNELS | {"height": Sizes((9, 6, 8, 12, 16, 300)), "width": Sizes((12, 7, 8, 13, 32, 1100))}


def _per_axis(value: Pair, count: int) -> list[int]:
    """One number for all spatial axes, or a pair for the last two."""
    return [value] * count if isinstance(value, int) else [1, *value][-count:]


def _window(rank: int, kernel: Pair = 3, stride: Pair = 1, dilation: Pair = 1, pads: str = "same") -> dict[str, Any]:
    count = rank - 2
    sizes, dilations = _per_axis(kernel, count), _per_axis(dilation, count)
    spans = [(size - 1) * step for size, step in zip(sizes, dilations)]
    require(dilation == 1 or all(size > 1 for size, step in zip(sizes, dilations) if step > 1))
    settings: dict[str, Any] = {"kernel_shape": sizes, "strides": _per_axis(stride, count)}
    settings["dilations"] = None if dilation == 1 else dilations
    if pads.isupper():
        require(dilation == 1)  # ONNX Runtime has no SAME with dilation
        return settings | {"auto_pad": pads}
    explicit = {
        "none": [0] * (2 * count),
        "same": [span // 2 for span in spans] + [span - span // 2 for span in spans],
        "one": [1] * (2 * count),
        "end": [0] * count + [1] * count,
        "start": [1] * count + [0] * count,
        "uneven": [0, 2, 0][-count:] + [0, 1, 2][-count:],
        "rows": [0, 1, 0][-count:] * 2,
        "wide": [span + 1 for span in spans] * 2,
    }
    return settings | {"pads": explicit[pads]}


@family(
    "Conv",
    draws=150,
    kernel=(3, 1, 2, 4, 5, 7, (1, 3), (3, 1), (5, 3), 9),
    stride=(1, 2, 3, 4, (2, 1), (1, 2)),
    dilation=(1, 2, 3, (2, 1), (1, 2)),
    pads=(*_PADS, "wide"),
    groups=("one", "depthwise", "two", "multiplier"),
    filters=Sizes((6, 1, 4, 16, 33, 520)),
    bias=(True, False),
    **_WINDOW_SIZES,
)
def conv(model: CaseBuilder, op: str, shape: Shape, **settings: Any) -> str:
    return convolve(model, model.input(shape), **settings)


def convolve(
    model: CaseBuilder, x: str, groups: str = "one", filters: int = 6, bias: bool = True, **window: Any
) -> str:
    shape = model.shape(x)
    group, filters = _groups(groups, shape[1], filters)
    settings = _window(len(shape), **window)
    weight = (filters, shape[1] // group, *settings["kernel_shape"])
    offsets = model.constant(model.values([filters], "distinct")) if bias else ""
    return model.op("Conv", x, model.weight(weight, math.prod(weight[1:])), offsets, group=group, **settings)


def _groups(groups: str, channels: int, filters: int) -> tuple[int, int]:
    require(groups != "two" or (channels % 2 == 0 and filters % 2 == 0))
    by_name = {"two": (2, filters), "depthwise": (channels, channels), "multiplier": (channels, 2 * channels)}
    return by_name.get(groups, (1, filters))


@family(
    "ConvTranspose",
    draws=50,
    kernel=(3, 2, 4, 1, 5, (1, 3)),
    stride=(2, 1, 3, 4, (2, 1), (1, 2)),
    dilation=(1, 2, (1, 2)),
    pads=_PADS[:8],
    groups=("one", "depthwise", "two"),
    output_padding=(0, 1, (1, 0)),
    bias=(True, False),
    **WITH_CHANNELS,
)
def conv_transpose(
    model: CaseBuilder, op: str, shape: Shape, groups: str, output_padding: Pair, bias: bool, **window: Any
) -> str:
    group, filters = _groups(groups, shape[1], 6)
    settings = _window(len(shape), **window)
    weight = model.weight((shape[1], filters // group, *settings["kernel_shape"]), shape[1] // group)
    offsets = model.constant(model.values([filters], "distinct")) if bias else ""
    extra = _per_axis(output_padding, len(shape) - 2) if output_padding else None
    require(not extra or all(pad < stride for pad, stride in zip(extra, settings["strides"])))
    return model.op(op, model.input(shape), weight, offsets, group=group, output_padding=extra, **settings)


_POOL: dict[str, Any] = {
    "kernel": (3, 2, 4, 5, (1, 3), (3, 2), 7),
    "stride": (2, 1, 3, (2, 1), (1, 2)),
    "pads": _PADS[:9],
    **_WINDOW_SIZES,
}


@family("LpPool", draws=6, opset=(13,), p=(None, 1, 3), **(_POOL | {"kernel": (3, 2), "pads": _PADS[:4]}))
@family(
    "AveragePool",
    draws=90,
    ceil_mode=(0, 1),
    count_include_pad=(0, 1),
    **_POOL,
)
@family("MaxPool", draws=70, ceil_mode=(0, 1), dilation=(1, 2, 3, (1, 2)), **_POOL)
def pool(model: CaseBuilder, op: str, shape: Shape, pads: str, **settings: Any) -> str:
    require(not (pads.isupper() and settings.get("ceil_mode")))
    window = _window(len(shape), settings.pop("kernel"), settings.pop("stride"), settings.pop("dilation", 1), pads)
    require(all(size >= length for size, length in zip(shape[2:], window["kernel_shape"])))
    values = model.values(shape)
    # Far from zero, so that a wrong count or a zero in the padding stands out of 8-bit noise.
    return model.op(op, model.fed(values if op == "LpPool" else values / 2 - 2.5), **window, **settings)


@family("AveragePool", draws=2, opset=(19,), dilation=(2, 1, (1, 2)), stride=(1, 2), width=(12,), height=(9,))
def dilated(model: CaseBuilder, op: str, shape: Shape, **window: Pair) -> str:
    return pool(model, op, shape, "none", kernel=3, **window)


@family("GlobalAveragePool GlobalMaxPool", draws=6, **(WITH_CHANNELS | {"channels": Sizes((16, 3, 8, 33, 520))}))
def global_pool(model: CaseBuilder, op: str, shape: Shape) -> str:
    levels = model.values((*shape[:2], *(1,) * (len(shape) - 2)), "distinct")
    return model.op(op, model.fed(model.values(shape) / 2 + levels))


_RATIOS = (
    (2, 2),
    (0.5, 0.5),
    (0.5, 1),
    (1, 0.5),
    (2, 1),
    (1, 2),
    (4, 4),
    (3, 3),
    (1.5, 1.5),
    (0.75, 0.6),
    (0.25, 0.25),
)


@family(
    "Resize",
    draws=150,
    opset=(13, 13, 13, 13, 11, 10, 18),
    mode=("nearest", "linear", "cubic", "linear"),
    ratios=(*_RATIOS, (1.5, 0.5), (8, 8)),
    coordinates=(None, "asymmetric", "align_corners", "pytorch_half_pixel"),
    rounding=(None, "floor", "ceil", "round_prefer_ceil"),
    given=("scales", "sizes"),
    extra=(None,) * 9 + ("exclude_outside", "cubic_coeff_a", "antialias", "channels"),
    **(
        WITH_CHANNELS
        | {"rank": (4, 4, 4, 3, 5), "height": Sizes((8, 4, 6, 7, 12, 300)), "width": Sizes((12, 5, 8, 32, 1100))}
    ),
)
def resize(
    model: CaseBuilder,
    op: str,
    shape: Shape,
    mode: str,
    ratios: tuple[float, float],
    coordinates: str | None,
    rounding: str | None,
    given: str,
    extra: str | None,
) -> str:
    scales = [1.0, 2.0 if extra == "channels" else 1.0, *[1.0, *ratios][2 - len(shape) :]]
    require(max(scales) != 1 or min(scales) != 1)
    settings: dict[str, Any] = {"coordinate_transformation_mode": coordinates}
    settings["nearest_mode"] = rounding  # exporters state it in every mode
    if extra in ("exclude_outside", "cubic_coeff_a", "antialias"):
        require(mode == "cubic" or (mode == "linear" and extra == "antialias"))
        settings[extra] = -0.25 if extra == "cubic_coeff_a" else 1
    if given == "sizes":
        require(model.graph.opset > 11)
        settings["sizes"] = [int(size * scale) for size, scale in zip(shape, scales)]
    else:
        settings |= {"scales": scales, "roi": [] if model.graph.opset == 11 else None}
    require(model.graph.opset > 10 or mode != "cubic")
    return model.op(op, model.input(shape, "distinct"), mode=mode, **settings)


@family(
    "GridSample",
    draws=8,
    opset=(16,),
    mode=("bilinear", "nearest"),
    padding_mode=("zeros", "border", "reflection"),
    align_corners=(0, 1),
    **(SIZES | {"height": (7, 4), "width": (10, 5)}),
)
def grid_sample(model: CaseBuilder, op: str, shape: Shape, **settings: Any) -> str:
    sides = np.array(shape[:1:-1])
    # Near a pixel's centre, so that rounding the grid does not change which one is nearest.
    pixels = model.random.integers(-2, sides + 2, (shape[0], 5, 6, 2)) + model.values((shape[0], 5, 6, 2), "unit") / 4
    grid = (2 * pixels / (sides - 1) if settings["align_corners"] else (2 * pixels + 1) / sides).astype(np.float32) - 1
    return model.op(op, model.input(shape, "distinct"), model.fed(grid), **settings)
