"""An operator, or a few that feed one another, as the feature values that a rule could be learned from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from npufit.graph import Op, UnknownError
from npufit.graph.features import OP_FEATURES, AnyOf, FeatureValue, reader
from npufit.graph.node import attribute_value
from npufit.graph.runtime import NEWEST_RUNNABLE_OPSET
from npufit.graph.shapes import schema_of
from npufit.prediction.conditions import COMMUTATIVE

Key = tuple[int, str]  # a step, and a feature of it

# What a condition costs. Of two rules that explain the same, the cheaper is likelier to hold for other models.
SETTING, FORM, DETAIL, SIZE = 1.0, 1.5, 2.5, 4.0
SHAPES = ("in0.shape", "out0.shape")  # they explain nothing, and only say what was measured
_GENERAL = {
    "quantized": SETTING,
    **dict.fromkeys(("variables", "inputs", "in0.constant", "in1.constant", "in0.rank", "in0.dtype"), FORM),
    **dict.fromkeys(("in0.static", "out0.static", "given.clip"), FORM),
    **dict.fromkeys(("in0.code_type", "out0.dtype", "outputs", "repeats", "highest_rank"), FORM + 0.2),
    **dict.fromkeys(("in1.rank", "in2.constant", "out0.rank", "in1.per_channel", "const.value", "in0.batch"), DETAIL),
    **dict.fromkeys(("model.opset", "empty_inputs", "quantized_with_activation", "const.values"), DETAIL + 0.3),
    **dict.fromkeys(("in0.depth", "in0.height", "in0.width", "out0.depth", "producer.op", "only_consumer.op"), SIZE),
    **dict.fromkeys(("in0.plane", "in0.elements", "in0.longest", "out0.height", "out0.width"), SIZE + 1),
    **dict.fromkeys(SHAPES, SIZE + 1),
}
# Settings and features that grow with the tensors.
_SIZES = frozenset(
    {
        *("attr.sizes", "attr.shape", "attr.ends", "attr.split", "attr.hidden_size", "attr.ranges", "outer_elements"),
        *("input_channels", "output_channels", "small_operand_elements", "narrowest_input_steps"),
        *("prime_input_channels", "strides_divide_input", "pad_exceeds_width"),
    }
)
# Settings that another feature states in a way that holds at every rank.
_RESTATED = frozenset({"attr.axis", "attr.axes", "attr.scales"})
_NEUTRAL = {
    **dict.fromkeys(("strides", "dilations", "steps", "scales", "group"), 1),
    **dict.fromkeys(("pads", "output_padding", "ceil_mode", "value", "antialias"), 0),
    "min": -float("inf"),
    "max": float("inf"),
}
_MARKED = ("depthwise", "overhangs", "drops_last_window", "first_row_is_padding", "stops_early", "in0.constant")
_ALWAYS_TELLING = ("quantized", "axes_from_end", "broadcast_operands", "spells_gelu", "ratios")
_TWO_SIDED = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "MatMul", "Gemm", "Gather", "PRelu"})


class Link(NamedTuple):
    """One step of an example: its operator, and what it reads in the words of a pattern."""

    op: str
    inputs: tuple[str, ...] = ()
    shared: bool = False


class Example:
    """The feature values of some operators. It keeps no reference to the graph, which may change afterwards.

    Several operators must all lead to the last of them. Otherwise only those that do are kept.
    """

    def __init__(self, *ops: Op) -> None:
        members = _leading_to_last(ops)
        self.links = _links(members)
        self.values: dict[Key, FeatureValue] = {}  # a feature that cannot be known is left out
        self.traits: set[Key] = set()  # what sets it apart from a plain use of its operators
        self.omitted = {
            (step, f"attr.{name}") for step, op in enumerate(members) for name in op.attrs if name not in op.given
        }
        for step, op in enumerate(members):
            for feature in _features(op, is_alone=len(members) == 1):
                with suppress(UnknownError):
                    value = reader(feature)(op)
                    if not isinstance(value, AnyOf):
                        self.values[step, feature] = value
                        if _is_trait(op, feature, value):
                            self.traits.add((step, feature))


def step_name(op_type: str, step: int) -> str:
    return f"{op_type.lower()}{step + 1}"


def cost_of(feature: str) -> float:
    if feature in _SIZES:
        return SIZE
    if feature.startswith("attr."):
        return FORM if feature in _RESTATED else SETTING
    return _GENERAL.get(feature, 1.2 if feature in (*_MARKED, *_ALWAYS_TELLING) else FORM + 0.3)


def is_neutral(op_type: str, feature: str, value: FeatureValue) -> bool:
    """Whether a setting has the value that it has when left out."""
    name = feature.removeprefix("attr.")
    neutral = _NEUTRAL.get(name, _default(op_type, name))
    return feature != name and all(item == neutral for item in (value if isinstance(value, tuple) else (value,)))


@cache
def _default(op_type: str, name: str) -> object:
    schema = schema_of(op_type, "", NEWEST_RUNNABLE_OPSET)
    formal = schema.attributes.get(name) if schema else None
    return attribute_value(formal.default_value) if formal and formal.default_value.type else None


def _features(op: Op, *, is_alone: bool) -> Iterator[str]:
    yield from (f"attr.{name}" for name in op.attrs if name != "ranges")
    yield from (name for name, feature in OP_FEATURES.items() if op.type in feature.ops)
    left_out = set() if is_alone else {"producer.op", "only_consumer.op"}
    if any(tensor.is_constant and tensor.is_float for tensor in op.inputs):
        left_out.add("const.values")  # the extremes of weights tell any two examples apart, and mean nothing
    yield from (name for name in _GENERAL if name not in left_out)


def _is_trait(op: Op, feature: str, value: FeatureValue) -> bool:
    if feature in _SIZES or feature in _RESTATED or feature == "attr.starts" or value is None:
        return False
    if feature.startswith("attr."):
        is_idle = feature == "attr.nearest_mode" and op.attrs.get("mode") != "nearest"
        is_mode = feature.endswith("mode") and isinstance(value, str)
        return not is_idle and (is_mode or not is_neutral(op.type, feature, value))
    if feature == "small_operand_axes":
        return bool(reader("broadcast_operands")(op))
    if feature == "variables":
        return op.type in _TWO_SIDED
    if feature == "inputs":
        return op.type in ("Concat", "Sum", "Mean", "Max", "Min")
    if feature == "in1.constant":
        return op.type.startswith(("Gather", "Scatter"))
    if feature.endswith(".static"):
        return value is False
    if feature == "in0.dtype":
        return not str(value).startswith("float")
    if feature == "in0.rank":
        return isinstance(value, int) and value > 4
    return feature in _ALWAYS_TELLING or (feature in _MARKED and value is True)


def _leading_to_last(ops: Sequence[Op]) -> list[Op]:
    ordered = sorted(ops, key=lambda op: op.graph.positions[op.node])
    kept = [ordered.pop()]
    for op in reversed(ordered):
        if any(tensor.producer == op for later in kept for tensor in later.inputs):
            kept.append(op)
    return kept[::-1]


def _links(members: list[Op]) -> tuple[Link, ...]:
    if len(members) == 1:
        return (Link(members[0].type),)
    names = {tensor.root: step_name(op.type, step) for step, op in enumerate(members) for tensor in op.outputs}
    reads = Counter(tensor.root for op in members for tensor in op.variables if tensor.root not in names)
    repeated = [root for root, times in reads.items() if times > 1]
    names |= {root: f"x{index or ''}" for index, root in enumerate(repeated)}
    links = []
    for op in members:
        inputs = [names.get(tensor.root, "_") for tensor in op.inputs]
        if op.type in COMMUTATIVE and len(inputs) == 2:
            inputs.sort(reverse=True)  # "_" sorts before every name
        while inputs and inputs[-1] == "_":
            inputs.pop()
        leaks = op.output.is_graph_output or any(after not in members for after in op.consumers)
        links.append(Link(op.type, tuple(inputs), leaks and op is not members[-1]))
    return tuple(links)
