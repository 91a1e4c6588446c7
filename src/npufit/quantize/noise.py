"""Where in a quantised model the signal is lost."""

from npufit.graph import Graph
from npufit.numerics.loss import Tally
from npufit.numerics.reference import Feeds, run
from npufit.quantize.result import NoiseSource

_GOOD_DB = 25.0  # about what 8 bits leave of a tensor with outliers; a fall to here is nobody's fault
_SMALLEST_FALL_DB = 6.0
_SATURATING = frozenset({"Relu", "Clip", "Sigmoid", "Tanh", "Softmax"})


def noise_sources(original: Graph, quantized: Graph, sample: Feeds) -> list[NoiseSource]:
    """Worst first. Tensors are matched by name, so an operator that was rewritten is judged as a whole."""
    shared = [name for name in original.producers if name in quantized.producers and name not in original.constants]
    names = [name for name in shared if original.type(name).dtype == "float32"]
    if not names:
        return []
    expected, actual = run(original, sample, names), run(quantized, sample, names)
    ratios: dict[str, float] = {}
    falls: list[tuple[float, NoiseSource]] = []
    for op in original.ops():
        before = min((ratios[name] for name in op.node.reads if name in ratios), default=None)
        for name in filter(None, op.node.outputs):
            # A result that is clipped to what a Relu or a Sigmoid can tell apart has lost nothing.
            is_clipped = any(reader.type in _SATURATING for reader in op.consumers)
            after = _snr_db(expected, actual, name) if name in expected and not is_clipped else before
            if after is not None:
                ratios[name] = after
                fall = min(_GOOD_DB, _GOOD_DB if before is None else before) - after
                if fall >= _SMALLEST_FALL_DB:
                    falls.append((fall, NoiseSource(op.name, op.type, before, after)))
    return [source for _, source in sorted(falls, key=lambda pair: -pair[0])]


def _snr_db(expected: Feeds, actual: Feeds, name: str) -> float | None:
    tally = Tally()
    tally.add(expected[name], actual[name])
    return tally.snr_db
