"""A family is a function that builds one operator, or a few, and the values that each of its options can take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from npufit.graph import Shape
from npufit.graph.op_types import RECURRENT

Build = Callable[..., str | list[str]]
B = TypeVar("B", bound=Build)


class Sizes(tuple[int, ...]):
    """An option that takes any whole number. The last is extreme: it is tried once, and never by chance."""


def usual(values: Sequence[Any]) -> Sequence[Any]:
    """The values of an option, without the extreme size."""
    return values[:-1] if isinstance(values, Sizes) else values


@dataclass(frozen=True)
class CaseFamily:
    name: str
    ops: tuple[str, ...]
    build: Build
    options: Mapping[str, Sequence[Any]]  # the first value of each makes the plainest case
    draws: int  # how many random combinations to try
    is_brief: bool = False  # its options are varied only once it has failed

    @property
    def is_quantizable(self) -> bool:
        """Static quantisers leave recurrent layers in float."""
        return RECURRENT.isdisjoint(self.ops)


FAMILIES: dict[str, CaseFamily] = {}
SIZES = {
    "batch": (1, 2),
    "channels": Sizes((4, 1, 3, 8, 17, 32, 520)),
    "height": Sizes((7, 4, 6, 12, 16, 300)),
    "width": Sizes((10, 5, 8, 13, 32, 1100)),
}
ANY_RANK = {"rank": (4, 1, 2, 3, 5), **SIZES}
WITH_CHANNELS = {"rank": (4, 3, 5), **SIZES}


def family(ops: str, *, draws: int, opset: Sequence[int] = (13,), **options: Sequence[Any]) -> Callable[[B], B]:
    """Registers a function for each operator in `ops`. It is called with a CaseBuilder, the operator and the options.

    The options rank, batch, channels, height and width reach it as one `shape`.
    """

    def register(build: B) -> B:
        for op in ops.split():
            name = f"{op} {build.__name__.replace('_', ' ')}" if op in FAMILIES else op
            FAMILIES[name] = CaseFamily(name, (op,), build, {**options, "opset": opset}, draws)
        return build

    return register


def with_shape(choices: Mapping[str, Any]) -> dict[str, Any]:
    """The choices with one `shape` in place of the rank and the sizes."""
    rest = dict(choices)
    if "width" in rest:
        rank = rest.pop("rank", 4)
        batch, channels, height, width = (rest.pop(name, 1) for name in SIZES)
        shapes: dict[int, Shape] = {
            1: (width * 3,),
            2: (batch * channels, width),
            3: (batch, channels, width),
            4: (batch, channels, height, width),
        }
        rest["shape"] = shapes.get(rank) or (batch, channels, *(2, 3)[6 - rank :], height, width)
    return rest
