"""Judges a device's outputs end to end, and answers twice: is something at fault, and is the output usable?"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from npufit.graph import Array, Graph
from npufit.graph.imported import OPAQUE_DOMAIN
from npufit.numerics.alignment import Aligned, align
from npufit.numerics.noise.assessment import assess, precision_for
from npufit.numerics.noise.observation import Assessment, Observation
from npufit.numerics.parts import worst_part_error
from npufit.numerics.precision import coarsest, likeliest, stated_params
from npufit.numerics.reference import Feeds, is_random, output_reference
from npufit.numerics.runs import nodes_to, run_to
from npufit.numerics.tolerances import DEEP_FROM_OPERATORS, MOST_JUDGED_SAMPLES, SURE_FROM_SCORE
from npufit.numerics.usability import OutputTally, Usability
from npufit.rules.schema import Precision

# slight: marginally beyond the noise, in a deep model.
# guessed: beyond the noise of the likely precision. Only 8 bits explain it, and nothing shows that the device has them.
Answer = Literal["noise", "uncompared", "slight", "guessed", "fault"]
_WORST_LAST: tuple[Answer, ...] = ("noise", "uncompared", "slight", "guessed", "fault")


@dataclass(frozen=True)
class OutputVerdict:
    name: str
    answer: Answer
    usability: Usability
    score: float  # the error as a multiple of the most that noise explains
    error: float  # the norm of the difference over the norm of `expected`, in the worst part
    expected: Array  # as the reference gives it
    precision: Precision
    seen: Observation | None = None  # for `diagnosis.diagnose`; None when the shapes differ
    assessment: Assessment | None = None
    sample: int = 0  # that the answer is about, counted from 0

    @property
    def is_wrong(self) -> bool:
        """Whether it is beyond the noise of every precision that the device may have."""
        return self.answer in ("fault", "slight")

    @property
    def is_marginal(self) -> bool:
        """Whether it is close, and so little beyond the noise that a deep model or thousands of tests get there."""
        return self.is_wrong and self.score <= SURE_FROM_SCORE and self.usability.grade == "close"

    @property
    def is_right(self) -> bool:
        """Whether it is both within noise and usable."""
        return self.answer == "noise" and bool(self.usability.is_usable)


@dataclass(frozen=True)
class _Sample:
    feeds: Mapping[str, Array]
    reference: Feeds
    aligned: dict[str, Aligned | None]  # of the outputs that can be compared; None for another shape


class OutputJudge:
    """Takes a device's outputs sample by sample. Raises RunError when the reference cannot run the model."""

    def __init__(self, graph: Graph, *, allows_layout: bool = False) -> None:
        """`allows_layout` reads an array with padding or another order of axes as the tensor, and not as a fault."""
        self._graph, self._allows_layout, self.reference = graph, allows_layout, output_reference(graph)
        self._tallies = {name: OutputTally(graph, name) for name in graph.outputs}
        self._is_random = is_random(graph)
        self._samples: list[_Sample] = []

    def add(self, feeds: Mapping[str, Array], actual: Mapping[str, Array]) -> Feeds:
        """Takes the device's outputs for one sample, and returns the reference's."""
        sample = _Sample(feeds, self.reference(feeds), {})
        for name, tally in self._tallies.items():
            if obstacle := self._obstacle(name, sample.reference[name], actual):
                tally.skip(obstacle)
                continue
            reference, raw = sample.reference[name], np.asarray(actual[name])
            is_resized = self._graph.type(name).shape is None and raw.size != reference.size
            aligned = None if is_resized else align(raw, reference, stated_params(self._graph, name))
            aligned = None if aligned and aligned.layout and not self._allows_layout else aligned
            if tally.add(feeds, reference, aligned.values if aligned else None):
                sample.aligned[name] = aligned
        self._samples.append(sample)
        return sample.reference

    def usability(self) -> dict[str, Usability]:
        return {name: tally.on_worst_sample() for name, tally in self._tallies.items()}

    def furthest_samples(self) -> list[int]:
        """The samples that are worth the test for a fault, by their error, the largest first."""
        errors = [max(each) for each in zip(*(tally.errors() for tally in self._tallies.values()))]
        return sorted(range(len(errors)), key=lambda index: -errors[index])[:MOST_JUDGED_SAMPLES]

    def verdicts(self, precision: Precision | None, usual: Precision | None = None) -> dict[str, OutputVerdict]:
        """For each output, that of its worst sample. `usual` is the target's precision, for when none is stated."""
        verdicts, furthest = {}, self.furthest_samples()
        for name, usability in self.usability().items():
            found = []
            for index in furthest:
                found.append(self._verdict(name, index, usability, precision, usual))
                if found[-1].answer == "fault":
                    break
            verdicts[name] = worst_of(found)
        return verdicts

    def _obstacle(self, name: str, reference: Array, actual: Mapping[str, Array]) -> str:
        if name not in actual:
            return "the device's results lack it"
        if not isinstance(reference, np.ndarray | np.generic) or reference.dtype.kind not in "biuf":
            return "it is no tensor of numbers"
        is_drawn = self._is_random and is_random(self._graph, nodes_to(self._graph, name))
        return "it depends on random numbers" if is_drawn else ""

    def _verdict(
        self, name: str, index: int, usability: Usability, precision: Precision | None, usual: Precision | None
    ) -> OutputVerdict:
        sample, likely = self._samples[index], precision or likeliest(usual)
        verdict = OutputVerdict(name, "noise", usability, 0.0, 0.0, sample.reference[name], likely, sample=index)
        if name not in sample.aligned:
            return replace(verdict, answer="uncompared")
        if (aligned := sample.aligned[name]) is None:
            return replace(verdict, answer="fault", score=math.inf, error=math.inf)
        # An input or a weight has no layer behind it, and the noise of an opaque operator cannot be tried out.
        if name not in self._graph.producers or any(one.domain == OPAQUE_DOMAIN for one in nodes_to(self._graph, name)):
            answer: Answer = "noise" if usability.grade == "close" else "fault"
            return replace(verdict, answer=answer, error=aligned.error)
        seen = Observation(
            run_to(self._graph, name, sample.feeds), aligned.expected, aligned.values, aligned.fitted_step
        )
        chosen = precision_for(seen, precision)
        is_open = precision is None and chosen == "float32"
        chosen = coarsest(chosen, likely) if is_open else chosen
        found = assess(seen, chosen)
        error = worst_part_error(self._graph, name, seen.expected, seen.actual)
        verdict = replace(verdict, score=found.score, error=error, precision=chosen, seen=seen, assessment=found)
        if not found.is_wrong:
            return verdict
        if is_open and usual is None and not assess(seen, "int8").is_wrong:
            return replace(verdict, answer="guessed")
        fault = replace(verdict, answer="fault")
        is_deep = len(seen.run.ops) >= DEEP_FROM_OPERATORS
        return replace(verdict, answer="slight") if is_deep and fault.is_marginal else fault


def worst_of(verdicts: Iterable[OutputVerdict]) -> OutputVerdict:
    return max(verdicts, key=lambda one: (_WORST_LAST.index(one.answer), one.score if one.is_wrong else one.error))


def sample_limit_notes(samples: int) -> list[str]:
    note = f"All {samples} samples were compared. The {MOST_JUDGED_SAMPLES} furthest off were also tested for a fault."
    return [note] if samples > MOST_JUDGED_SAMPLES else []


def judge_outputs(
    graph: Graph,
    feeds: Mapping[str, Array],
    actual: Mapping[str, Array],
    precision: Precision | None = None,
    usual: Precision | None = None,
) -> dict[str, OutputVerdict]:
    """The verdict on each output, for a single sample."""
    judge = OutputJudge(graph)
    judge.add(feeds, actual)
    return judge.verdicts(precision, usual)
