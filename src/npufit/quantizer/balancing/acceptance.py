"""Whether a rewritten graph may stand in for the original: it computes the same, and the target runs it as well."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from npufit.errors import InputError, first_line
from npufit.graph import Graph, Node
from npufit.graph.runtime import RunError
from npufit.numerics.equivalence import output_difference
from npufit.numerics.reference import Feeds, Reference
from npufit.numerics.samples import random_inputs
from npufit.prediction.check import check
from npufit.prediction.result import all_findings
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.methods import quantize_plainly
from npufit.quantizer.sampling import spread
from npufit.rules.target import Target

_SELECTIONS = ("TopK", "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Hardmax")
_MOST_COMPARED = 4
# A model that gains in accuracy may become this much slower: by the larger of a share and some milliseconds.
_SLOWER_SHARE, _SLOWER_MS = 0.05, 0.1


def after_selections(graph: Graph) -> set[Node]:
    """The operators that pick by order, and all after them. Rounding may change what they pick."""
    found: set[Node] = set()
    for op in graph.ops():
        is_selection = op.type in _SELECTIONS and op.inputs[0].type.dtype == "float32"
        if is_selection or any(one.node in found for one in op.producers):
            found.add(op.node)
    return found


class FloatCheck:
    """Compares the outputs, and what selections read, on some of the samples and on seeded random data."""

    def __init__(self, original: Graph, samples: Sequence[Feeds]) -> None:
        self._original, self._samples = original, samples
        late = after_selections(original)
        names = [*original.outputs, *(name for node in original.nodes if node in late for name in node.reads)]
        made = (name for name in dict.fromkeys(names) if name in original.producers and name not in original.constants)
        self._names = [name for name in made if original.producers[name] not in late]

    @cached_property
    def _cases(self) -> list[tuple[str, Feeds, Feeds]]:
        run = Reference(self._original, self._names)
        cases = [("the samples", feeds, run(feeds)) for feeds in spread(self._samples, _MOST_COMPARED)]
        with suppress(InputError, RunError):  # some models take no made-up data
            cases.append(("random data", feeds := random_inputs(self._original), run(feeds)))
        return cases

    def objection(self, changed: Graph) -> str | None:
        cases = self._cases if self._names else []
        try:
            run = Reference(changed, self._names)
            for data, feeds, expected in cases:
                for name, actual in run(feeds).items():
                    if (found := output_difference(self._original, name, expected[name], actual)).beyond:
                        return f"on {data} it moves {name!r} by {found.largest:.3g}, which is more than rounding"
        except RunError as error:
            return f"ONNX Runtime cannot run the result ({first_line(error)})"
        return None


@dataclass(frozen=True)
class _Standing:
    failures: Counter[str]  # by rule
    curable: frozenset[str]
    unplaced: int
    ms: float | None
    fits: bool | None


class TargetCheck:
    """With a `scheme` the graphs are judged as they will be once quantised, and else as they are."""

    def __init__(
        self, original: Graph, target: Target, scheme: QuantScheme | None, sample: Feeds, kept: Collection[str]
    ) -> None:
        self._original, self._target, self._scheme, self._sample, self._kept = original, target, scheme, sample, kept

    @cached_property
    def _before(self) -> _Standing:
        return self._standing(self._original)

    def objection(self, changed: Graph) -> str | None:
        before, after = self._before, self._standing(changed)
        # The search follows a quantiser's rewrites, and cures one more MatMul as it does all others.
        tolerated = before.curable if self._scheme else frozenset()
        if new := sorted((after.failures - before.failures).keys() - tolerated):
            return f"it would bring the finding {new[0]}"
        if after.unplaced > before.unplaced:
            return "no rule says whether the target runs the result"
        if before.fits and after.fits is False:
            return "the result would not fit in memory"
        if before.ms and after.ms and after.ms > before.ms + max(_SLOWER_SHARE * before.ms, _SLOWER_MS):
            return f"the model would take about {after.ms / before.ms - 1:.0%} longer"
        return None

    def _standing(self, graph: Graph) -> _Standing:
        if self._scheme:
            graph = quantize_plainly(graph, self._scheme, [self._sample], self._kept)
        result = check(graph, self._target)
        # No search follows for a float model, and the one before may have worked around what is only suspected.
        failing = [one for one in all_findings(result) if (one.fails if self._scheme else one.kind != "slow")]
        unplaced = sum(node.placement == "unknown" for node in result.nodes) if self._target.family_name else 0
        curable = frozenset(finding.rule for finding in failing if finding.rewrites)
        return _Standing(
            Counter(one.rule for one in failing), curable, unplaced, result.estimate.ms, result.estimate.fits
        )
