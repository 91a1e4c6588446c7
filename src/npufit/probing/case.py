"""One small model with its data, and the builder of the suite's own."""

import hashlib
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from npufit.device.piece import Piece
from npufit.device.timing import element_count
from npufit.graph import Array, Graph, Node, Op, Shape, TensorType, Weight
from npufit.graph.parameters import with_settings
from npufit.graph.shapes import schema_of
from npufit.learning import Example, Hypothesis
from npufit.numerics.reference import Feeds

MAX_ELEMENTS = 150_000
DataPattern = Literal["mixed", "positive", "negative", "unit", "distinct"]
_FLOAT_SETTINGS = frozenset({"min", "max", "value", "scales", "roi"})


@dataclass(frozen=True, eq=False, kw_only=True)
class Case(Piece):
    """Every name in its graph begins with `prefix_for(name)`, by which it is found again in an exported model."""

    name: str
    has_rare_data: bool = False  # such as negative indices, which no feature of a model can show
    family: str = ""
    choices: Mapping[str, Any] = field(default_factory=dict)  # the family's options that built it
    changes: tuple[tuple[str, str], ...] = ()  # those of them that are not plain, as its name spells them
    repeats: str = ""  # the case that it is a copy of, on another of the user's samples

    @cached_property
    def ops(self) -> list[Op]:
        return list(self.graph.ops())

    @cached_property
    def subject(self) -> str:
        return " > ".join(op.type for op in self.ops)

    @cached_property
    def example(self) -> Example:
        return Example(*self.ops)

    @cached_property
    def _members(self) -> list[Example]:
        """Each of its operators as an example of its own."""
        return [self.example] if len(self.ops) == 1 else [Example(op) for op in self.ops]

    def matches(self, hypothesis: Hypothesis) -> bool:
        """Whether it holds for the case as a whole or, if it is about one operator, for any of the case's."""
        return any(map(hypothesis.holds, self._members if len(hypothesis.links) == 1 else [self.example]))

    @cached_property
    def is_quantized(self) -> bool:
        return any(tensor.is_quantized for op in self.ops for tensor in (*op.inputs, *op.outputs))

    @cached_property
    def elements(self) -> int:
        return element_count(self.graph)


def prefix_for(name: str) -> str:
    """What every name in the graph of that case begins with."""
    return f"c{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:10]}_"


class ImpossibleError(Exception):
    """These options do not make a valid model, or make the same one as others."""


def require(condition: object) -> None:
    if not condition:
        raise ImpossibleError


class CaseBuilder:
    """Builds a case's graph and its data. Tensors are names, and the same case name always gives the same data."""

    def __init__(self, name: str, opset: int) -> None:
        self._prefix = prefix_for(name)
        self.random = np.random.default_rng(zlib.crc32(name.encode()))
        self.graph = Graph((), {}, (), {}, {"": opset})
        self.feeds: Feeds = {}
        self.has_rare_data = False

    def shape(self, tensor: str) -> Shape:
        shape = self.graph.type(tensor).shape
        if shape is None or not 0 < math.prod(shape) <= MAX_ELEMENTS or min(shape, default=1) < 1:
            raise ImpossibleError
        return shape

    def values(self, shape: Sequence[int], data: DataPattern = "mixed") -> Array:
        """Numbers that float16 holds exactly, and that differ enough to tell one position from another.

        Mixed data begins with a negative third, which shows padding with zeros, and ends with a ramp.
        """
        size = math.prod(shape)
        require(0 < size <= MAX_ELEMENTS and min(shape, default=1) > 0)
        flat = self.random.uniform(-3, 4, size)
        if data == "mixed" and size >= 12:
            third = size // 3
            flat[:third] = self.random.uniform(-4, -0.5, third)
            flat[-third:] = np.linspace(-2, 3, third) + 0.3 * flat[-third:]
        elif data in ("positive", "negative"):
            flat = self.random.uniform(0.5, 3, size) * (1 if data == "positive" else -1)
        elif data == "unit":
            flat = self.random.uniform(-0.9, 0.9, size)
        elif data == "distinct":
            flat = self.random.permutation(np.linspace(-3, 4, size))
        return flat.astype(np.float16).astype(np.float32).reshape(shape)

    def input(self, shape: Sequence[int], data: DataPattern = "mixed") -> str:
        return self.fed(self.values(shape, data))

    def fed(self, array: Array) -> str:
        name = self._name("x")
        self.graph.inputs[name] = self.graph.types[name] = TensorType.of_array(array)
        self.feeds[name] = array
        return name

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = self._name("k")
        self.graph.add_weight(name, Weight(np.asarray(value, dtype)))
        return name

    def operand(self, array: Array, is_constant: bool) -> str:
        return self.constant(array, array.dtype) if is_constant else self.fed(array)

    def weight(self, shape: Sequence[int], summed: int, *, is_constant: bool = True) -> str:
        """Scaled so that a sum of `summed` products stays about as large as the data."""
        return self.operand(self.values(shape, "unit") * (2 / math.sqrt(summed)), is_constant)

    def op(self, op_type: str, *operands: str, **settings: Any) -> str:
        return self.multi(op_type, 1, *operands, **settings)[0]

    def multi(self, op_type: str, count: int, *operands: str, **settings: Any) -> list[str]:
        """Each setting becomes an attribute or an input, as the opset wants. None leaves it out."""
        schema = schema_of(op_type, "", self.graph.opset)
        inputs, attributes = with_settings(op_type, self.graph.opset, operands, settings, self._setting)
        require(schema and schema.attributes.keys() >= attributes.keys())
        outputs = [self._name("y") for _ in range(count)]
        node = Node.make(self._name(op_type), op_type, inputs, outputs, attributes)
        self.graph.add(node, (len(self.graph.positions),))
        for name in outputs:
            self.shape(name)
        return outputs

    def _setting(self, key: str, value: Any) -> str:
        return self.constant(value, np.float32 if key in _FLOAT_SETTINGS else np.int64)

    def _name(self, stem: str) -> str:
        return self.graph.fresh_name(self._prefix + stem)
