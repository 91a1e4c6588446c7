"""The last check: the whole model before and after, on ONNX Runtime."""

from collections.abc import Sequence

from npufit.errors import InputError, first_line
from npufit.fix.result import Equivalence
from npufit.fix.search import Cure
from npufit.graph import Graph
from npufit.graph.runtime import RunError
from npufit.numerics.loss import measure_loss
from npufit.numerics.measures import Difference, difference
from npufit.numerics.reference import Feeds, Reference, is_random
from npufit.numerics.samples import random_inputs
from npufit.rewrites.registry import Declined
from npufit.rewrites.verify import verify

MAX_SAMPLES = 8
_ACCUMULATED_ROUNDINGS = 10  # a whole network may gather this many times one layer's rounding


class Comparison:
    """Holds the original's results, and compares other graphs with them."""

    def __init__(self, original: Graph, samples: Sequence[Feeds]) -> None:
        self._original = original
        self._data = "your sample data" if samples else "seeded random data"
        self._samples = list(samples[:MAX_SAMPLES])
        self._all_samples, self.has_samples = samples, bool(samples)
        self._expected: list[Feeds] = []
        self._obstacle = "the model has random operators" if is_random(original) else ""

    def __call__(self, changed: Graph) -> Equivalence:
        self._run_original()
        if self._obstacle:
            detail = f"The whole model could not be compared: {self._obstacle}. Each rewrite passed its own check."
            return Equivalence("local-only", detail)
        try:
            reference = Reference(changed)
            found = [
                (name, difference(expected[name], actual[name]))
                for expected, actual in zip(self._expected, map(reference, self._samples))
                for name in expected
            ]
        except RunError as error:
            return Equivalence("differs", f"ONNX Runtime cannot run the result: {first_line(error)}.", float("inf"))
        beyond = [(name, gap) for name, gap in found if gap.largest > self._allowance(name, gap)]
        name, worst = max(beyond or found, key=lambda pair: pair[1].relative)
        if not worst.largest:
            return Equivalence("identical", f"ONNX Runtime gives the very same outputs, on {self._data}.", 0.0)
        amount = f"up to {worst.largest:.3g} in {name!r}, whose largest value is {worst.peak:.3g}"
        if beyond:
            return Equivalence("differs", f"On {self._data} the outputs differ by {amount}.", worst.largest)
        detail = f"ONNX Runtime gives the same outputs up to rounding, on {self._data}: {amount}."
        return Equivalence("rounding", detail, worst.largest)

    def starting_from(self, other: Graph) -> "Comparison":
        """With another original, on the same data."""
        return Comparison(other, self._all_samples)

    def noise(self, changed: Graph) -> Equivalence:
        loss = measure_loss(self._original, changed, self._all_samples)
        largest = max((one.largest_error for one in loss), default=0.0)
        detail = f"Not bit for bit: new quantisation adds noise of up to {largest:.3g} to the outputs, on {self._data}."
        return Equivalence("noise", detail, largest, loss)

    def wrong_cures(self, cleaned: Graph, changed: Graph, cures: Sequence[Cure]) -> dict[str, str]:
        """Check each cure again on the tensors that it really meets. Returns those that fail, with the reason."""
        recorded: Feeds = {}
        for graph in (changed, cleaned):
            known = (name for cure in cures for name in cure.before.inputs)
            if names := [name for name in known if name in graph.producers or name in graph.inputs]:
                try:
                    recorded |= Reference(graph, names)(self._samples[0])
                except RunError:
                    return {cure.root: "the model did not run with it" for cure in cures}
        failures = {}
        for cure in cures:
            try:
                if recorded.keys() >= cure.before.inputs.keys():
                    verify(cure.before, cure.after, cure.chain.grade, [recorded])
            except Declined as reason:
                if "undefined" not in str(reason):
                    failures[cure.root] = f"{cure.chain.first.rewrite.id} on the model's own data: {reason}"
        return failures

    def _run_original(self) -> None:
        if self._expected or self._obstacle:
            return
        try:
            self._samples = self._samples or [random_inputs(self._original)]
            self._expected = list(map(Reference(self._original), self._samples))
        except InputError as error:
            self._obstacle = first_line(error)
        except RunError as error:
            self._obstacle = f"ONNX Runtime does not run the original on {self._data} ({first_line(error, 160)})"

    def _allowance(self, name: str, gap: Difference) -> float:
        graph = self._original
        producer = graph.producers.get(name)
        if producer and producer.op == "DequantizeLinear" and producer.inputs[1] in graph.constants:
            return float(graph.value(producer.inputs[1]).max()) * 1.001
        if producer and (producer.op == "QuantizeLinear" or graph.op(producer).form):
            return 1.0
        return _ACCUMULATED_ROUNDINGS * gap.rounding
