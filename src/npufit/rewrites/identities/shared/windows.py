"""The geometry of a sliding window, which convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.axes import pad
from npufit.rewrites.registry import require


@dataclass(frozen=True)
class Window:
    """The windows along one axis of the tensor."""

    axis: int
    length: int  # of the input
    count: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    first: int = 0  # where the first window starts, so minus the padding in front

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def last(self) -> int:
        """Where the last window starts."""
        return self.first + (self.count - 1) * self.stride

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input. Negative when it stops short."""
        return self.last + self.span - self.length

    @property
    def taps(self) -> Array:
        """The positions [window, tap] that are read, those in the padding included."""
        return self.first + np.add.outer(np.arange(self.count) * self.stride, np.arange(self.kernel) * self.dilation)

    @property
    def inside(self) -> Array:
        return (self.taps >= 0) & (self.taps < self.length)

    def padded(self, g: Builder, x: Tensor) -> Tensor:
        """`x` joined with the zeros that these windows read on either side."""
        return pad(g, x, self.axis, -self.first, max(self.overhang, 0))


def windows_of(op: Op) -> list[Window]:
    """The windows of a Conv or a pool along each axis, with `ceil_mode` and `auto_pad` resolved."""
    require(len(op.outputs) == 1, "it also gives the indices of its maxima")
    require(op.output.size, "its result is empty")
    attrs = op.attrs
    sides = zip(
        op.inputs[0].shape[2:], op.output.shape[2:], attrs["kernel_shape"], attrs["strides"], attrs["dilations"]
    )
    return [Window(2 + at, *side, first=-attrs["pads"][at]) for at, side in enumerate(sides)]


def placed(
    g: Builder, x: Tensor, windows: Sequence[Window], *, same_pads: bool = False
) -> tuple[Tensor, dict[str, Any]]:
    """The input, cropped where it is too long, and the attributes that give exactly these windows."""
    begins, ends = [], []
    for window in windows:
        is_too_long = window.overhang <= -window.stride
        x = g.slice(x, window.axis, max(window.first, 0), window.length + (window.overhang if is_too_long else 0))
        begin, end = max(-window.first, 0), max(window.overhang, 0)
        # Importers prefer the same padding on both sides, where that adds no window.
        is_free = not is_too_long and end < begin < window.overhang + window.stride
        begins.append(begin)
        ends.append(begin if same_pads and is_free else end)
    settings = {"kernel_shape": [one.kernel for one in windows], "strides": [one.stride for one in windows]}
    dilations = [one.dilation if one.kernel > 1 else 1 for one in windows]
    return x, settings | {"pads": begins + ends} | ({"dilations": dilations} if max(dilations) > 1 else {})


def slide(g: Builder, op: Op, x: Tensor, windows: Sequence[Window], weight: Array | None = None) -> Tensor:
    """`op` over other windows. For an AveragePool, see `require_plain_average` first."""
    x, settings = placed(g, x, windows, same_pads=True)
    if op.type == "Conv":
        weights = op.inputs[1] if weight is None else weight
        return g.conv(x, weights, op.input(2), group=op.attrs["group"], **settings)
    require(np.less(settings["pads"], settings["kernel_shape"] * 2).all(), "it would pad further than its window")
    return g.op(op.type, x, **settings, count_include_pad=counts_padding(op) or None)


def counts_padding(op: Op) -> bool:
    return bool(op.attrs.get("count_include_pad") and any(op.attrs["pads"]))


def require_plain_average(op: Op) -> None:
    """Declines an average that counts its padding but not what `ceil_mode` adds, which plain pads cannot express."""
    ends = op.attrs["pads"][op.output.rank - 2 :]
    overhangs = any(window.overhang > end for window, end in zip(windows_of(op), ends))
    require(not (counts_padding(op) and overhangs), "it counts its padding but not its overhang")
