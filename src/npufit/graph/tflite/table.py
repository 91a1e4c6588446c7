"""What the function for one operator gets and gives, and the table of those functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from npufit.graph.quantization import QuantParams
from npufit.graph.tflite.reading import StoredOperator
from npufit.graph.tflite.writing import Value, Writer


class UncoveredError(Exception):
    """A valid operator in a form that has no conversion. It becomes an opaque node."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UncoveredError(otherwise)


class LayoutNeed(Enum):
    """The order in which an operator takes its operands."""

    FILED = auto()  # the file's
    CHANNELS_FIRST = auto()
    ANY = auto()  # and the result follows them


@dataclass(frozen=True)
class Call:
    """One operator, with the values of its operands."""

    stored: StoredOperator
    inputs: Sequence[Value | None]
    leads_to_channels_first: bool = False  # an operator further on will want the result so
    is_output: bool = False
    dense_depth: int | None = None  # set if only dense layers with stored weights of so many columns read the result
    merges_transposes: bool = False

    @property
    def type(self) -> str:
        return self.stored.type

    @property
    def quant(self) -> QuantParams | None:
        """Of the first result."""
        return self.stored.outputs[0].quant

    def __getitem__(self, slot: int) -> Value:
        if (value := self.optional(slot)) is None:
            raise ValueError(f"it lacks operand {slot}")
        return value

    def optional(self, slot: int) -> Value | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def all(self) -> list[Value]:
        return [self[slot] for slot in range(len(self.inputs))]

    def option(self, name: str, default: Any = 0) -> Any:
        return self.stored.options.get(name, default)


Convert = Callable[[Call, Writer], Value | Sequence[Value]]


class Entry(NamedTuple):
    convert: Convert
    layout: LayoutNeed
    takes_complex: bool  # as real values with a last axis of 2


TABLE: dict[str, Entry] = {}


def converts(
    *types: str, layout: LayoutNeed = LayoutNeed.FILED, takes_complex: bool = False
) -> Callable[[Convert], Convert]:
    """Enters a function. The caller rounds each result to the file's integers."""

    def enter(convert: Convert) -> Convert:
        TABLE.update(dict.fromkeys(types, Entry(convert, layout, takes_complex)))
        return convert

    return enter
