"""Where in a quantised model the signal is lost."""

from msgspec import Struct

from npufit.graph import Array, Graph
from npufit.numerics.loss import Tally
from npufit.numerics.reference import Feeds
from npufit.numerics.streaming import Stream

LOST_OUTPUT = "quantize-lost-output"  # the rule id of the finding for a ruined output

_GOOD_DB = 25.0  # about what 8 bits leave of a tensor with outliers; a fall to here is nobody's fault
_SMALLEST_FALL_DB = 6.0
_SATURATING = frozenset({"Relu", "Clip", "Sigmoid", "Tanh", "Softmax"})


class NoiseSource(Struct):
    """An operator across which the signal-to-noise ratio falls, on the first sample."""

    node: str
    op: str
    snr_db_before: float | None  # of its noisiest operand; None when all are exact
    snr_db_after: float


def noise_sources(original: Graph, quantized: Graph, sample: Feeds) -> list[NoiseSource]:
    """The operators that lose most, worst first. Tensors are matched by name, so a rewritten one counts as a whole."""
    measured = _ratios(original, quantized, sample)
    ratios: dict[str, float] = {}
    falls: list[tuple[float, NoiseSource]] = []
    for op in original.ops():
        before = min((ratios[name] for name in op.node.reads if name in ratios), default=None)
        for name in filter(None, op.node.outputs):
            # A result that is clipped to what a Relu or a Sigmoid can tell apart has lost nothing.
            is_clipped = any(reader.type in _SATURATING for reader in op.consumers)
            after = before if is_clipped else measured.get(name, before)
            if after is not None:
                ratios[name] = after
                fall = min(_GOOD_DB, _GOOD_DB if before is None else before) - after
                if fall >= _SMALLEST_FALL_DB:
                    falls.append((fall, NoiseSource(op.name, op.type, before, after)))
    return [source for _, source in sorted(falls, key=lambda pair: -pair[0])]


def _ratios(original: Graph, quantized: Graph, sample: Feeds) -> dict[str, float | None]:
    """Signal to noise, of each tensor that both graphs compute."""
    shared = (name for name in original.producers if name in quantized.producers and name not in original.constants)
    names = [name for name in shared if original.type(name).dtype == "float32" and name not in quantized.constants]
    # Both run in much the same order, so few tensors wait for their twin.
    actual, waiting, ratios = Stream(quantized, names)(sample), dict[str, Array](), {}
    for name, expected in Stream(original, names)(sample):
        while name not in waiting:
            waiting.update([next(actual)])
        tally = Tally()
        tally.add(expected, waiting.pop(name))
        ratios[name] = tally.snr_db
    return ratios
