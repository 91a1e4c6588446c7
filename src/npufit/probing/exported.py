"""Combinations of settings that exporters write all the time, and that a random draw seldom meets."""

from collections.abc import Iterator
from itertools import product
from typing import Any

_WINDOWS = ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2))  # kernel and stride


def exported_forms() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each is a family's name, and what differs from its plain case."""
    for (kernel, stride), groups in product(_WINDOWS, ("one", "depthwise")):
        yield "Conv", {"kernel": kernel, "stride": stride, "groups": groups, "pads": "same"}
    yield from (("Conv", {"kernel": kernel, "stride": stride}) for kernel, stride in ((1, 2), (2, 2), (4, 4)))
    yield "Conv", {"dilation": 2, "pads": "same"}
    yield "Conv", {"rank": 3, "stride": 2, "pads": "same"}
    for family in ("MaxPool", "AveragePool"):
        yield from ((family, {"kernel": kernel, "stride": 1, "pads": "same"}) for kernel in (3, 5))
    for family, operands in product(("Add", "Sub", "Mul", "Div"), ("second constant", "first constant")):
        yield family, {"operands": operands, "broadcast": "channel"}
        yield family, {"operands": operands, "broadcast": "row", "rank": 3}
    yield from ((family, {"broadcast": "column", "rank": 3}) for family in ("Sub", "Mul", "Div"))
    yield from (("MatMul", {"constant": "neither", "stacks": (stack, stack)}) for stack in ((3,), (1, 3)))
    yield from (("LayerNormalization", {"epsilon": 1e-6, "rank": rank}) for rank in (3, 4))
    yield "Resize", {"coordinates": "asymmetric", "rounding": "floor"}
    for coordinates in (None, "pytorch_half_pixel", "align_corners"):
        yield "Resize", {"mode": "linear", "coordinates": coordinates, "rounding": "floor", "given": "sizes"}
    yield "Gather", {"picks": (), "rank": 3}
    yield "Gather", {"table": True, "indices": "run-time", "axis": 0, "rank": 2, "picks": (1, 4)}
