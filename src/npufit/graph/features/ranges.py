"""Features of the range that a quantised tensor covers, and of where its values come from and go."""

from npufit.graph.features.registry import op_feature, tensor_feature
from npufit.graph.op_types import MOVES
from npufit.graph.operators import Op, Tensor

Range = tuple[float, float]

# With fewer steps than this, a score is left with three bits or less.
WIPED_OUT_BELOW_STEPS = 8
WIPES_OUT = "one scale for all that a Concat joins could wipe out an input"
NATURAL_RANGES: dict[str, Range] = {
    "Sigmoid": (0.0, 1.0),
    "HardSigmoid": (0.0, 1.0),
    "Softmax": (0.0, 1.0),
    "Tanh": (-1.0, 1.0),
}
_MAX_MOVES = 16
_SMALLEST_STRIDE = 8
_PASSES_ON = MOVES | {"Concat", "Cast"}
_RANKS = ("TopK", "NonMaxSuppression", "ArgMax")
_MOST_TENSORS = 64


def origin_of(tensor: Tensor) -> Tensor:
    """The tensor that holds the same values before they were reshaped, transposed or sliced."""
    for _ in range(_MAX_MOVES):
        producer = tensor.producer
        if producer is None or producer.type not in MOVES:
            break
        tensor = producer.inputs[0]
    return tensor


def held_range(tensor: Tensor) -> Range | None:
    """The range of its quantisation parameters, narrowed when the operator that computes it is bounded."""
    if tensor.quant is None:
        return None
    (low, high), producer = tensor.quant.range, origin_of(tensor).producer
    natural = NATURAL_RANGES.get(producer.type, (low, high)) if producer else (low, high)
    return max(low, natural[0]), min(high, natural[1])


@op_feature("Concat")
def narrowest_input_steps(op: Op) -> float | None:
    """How many steps its narrowest quantised input spans, at the result's scale or else of 8 bits over all inputs."""
    held = [held_range(tensor) for tensor in op.variables]
    ranges = [reach for reach in held if reach]
    if len(ranges) < max(2, len(held)):
        return None
    whole = max(high for _, high in ranges) - min(low for low, _ in ranges)
    step = op.output.quant.step if op.output.quant else whole / 255
    return round(min(high - low for low, high in ranges) / step, 2) if step > 0 else None


@op_feature("Concat")
def joins_scores(op: Op) -> bool:
    """Whether one of its inputs is a probability."""
    sources = (origin_of(tensor).producer for tensor in op.variables)
    return any(source and source.type in ("Sigmoid", "Softmax") for source in sources)


@op_feature("Concat")
def joins_scores_and_pixels(op: Op) -> bool:
    """Whether one input is a probability and another was multiplied up by a constant, as a detector's boxes are."""
    sources = (origin_of(tensor).producer for tensor in op.variables)
    gains = [tensor for one in sources if one and one.type == "Mul" for tensor in one.inputs if tensor.is_constant]
    return joins_scores(op) and any(gain.value.max(initial=0) >= _SMALLEST_STRIDE for gain in gains)


def would_wipe_out(op: Op) -> bool:
    """Whether quantising it could round a Concat's narrowest input to a few steps.

    That goes for the Concat itself and for what moves its result, which may have been left in float for this reason.
    """
    joins = [origin_of(tensor).producer for tensor in op.variables if not tensor.is_quantized]
    for join in filter(None, [op, *joins]):
        if join.type == "Concat" and len(join.variables) > 1 and not join.output.is_quantized:
            steps = narrowest_input_steps(join)
            if steps is None or steps < WIPED_OUT_BELOW_STEPS:
                return True
    return False


@tensor_feature
def delivered(tensor: Tensor) -> bool:
    """Whether its values, only moved about, are an output of the model or are ranked, as by a TopK."""
    reached = [tensor]
    for one in reached:
        readers = one.consumers
        if one.is_graph_output or any(reader.type in _RANKS for reader in readers):
            return True
        if len(reached) < _MOST_TENSORS:
            reached += [result for reader in readers if reader.type in _PASSES_ON for result in reader.outputs]
    return False
