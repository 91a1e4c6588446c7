"""The first calls of a reduction: does the whole model show the fault, and on which sample?"""

from collections.abc import Callable, Sequence
from itertools import groupby

from npufit.device.parts import Parts
from npufit.device.piece import Piece
from npufit.errors import InputError
from npufit.graph import Graph, TensorType
from npufit.numerics.reference import Feeds
from npufit.reduction.device import DeviceFault
from npufit.reduction.faults import CheckCommand, Observation
from npufit.reduction.journal import Answer
from npufit.reduction.locate import Locator
from npufit.reduction.operators import OperatorSearch
from npufit.reduction.trials import FLAKY_TRIES, Trials
from npufit.reduction.trust import NothingToResumeError
from npufit.rules.target import Target


class _NoFaultError(NothingToResumeError, InputError):
    """The whole model does not show the fault."""


class Sighting:
    def __init__(self, graph: Graph, parts: Parts, samples: Sequence[Feeds], trials: Trials, target: Target) -> None:
        """`parts` are those of `graph` with the first of `samples`, or with made-up inputs if there are none."""
        self._graph, self._trials, self._target = graph, trials, target
        fault = trials.fault
        is_blind = not fault.sees_inputs or (isinstance(fault, DeviceFault) and fault.kind == "fallback")
        self._samples = samples[:1] if is_blind else samples
        self.parts, self.sample = parts, 0
        self._surveyed = Answer("gone")

    def run(self) -> OperatorSearch:
        """The search that starts from a model which has shown the fault. Raises InputError when there is none."""
        trials = self._trials
        if len(self._samples) > 1:
            self._surveyed = self._first_that_shows(self._survey)
        search, whole = OperatorSearch(self.parts, trials, self._target), self.parts.whole()
        if trials.shows(whole, "the whole model"):
            return search
        if not trials.fault.is_manual and trials.tries == 1 and trials.shows_on_retry(whole, "the whole model again"):
            trials.distrust()
            return search
        assert trials.latest
        doubt = next((one for one in (trials.latest, self._surveyed) if one.verdict == "other"), None)
        if (not doubt or doubt.is_undecided) and (masked := self._masked_layer()):
            return masked
        if not doubt and (self._surveyed.verdict == "shows" or self._fails_on_file()):
            if any(trials.shows_on_retry(whole, "the whole model again") for _ in range(FLAKY_TRIES - 2)):
                trials.distrust()
                return search
            raise self._not_repeated()
        raise self._not_seen(doubt)

    def _first_that_shows(self, ask: Callable[[Sequence[Piece]], Answer]) -> Answer:
        """Ask about the samples, as many at once as one build takes, and go over to the first that shows the fault."""
        found, start = Answer("gone"), 0
        for batch in self._batches():
            answer = ask(batch)
            if answer.verdict == "shows":
                if start + answer.sample != self.sample:
                    self.sample = start + answer.sample
                    self.parts = Parts(self._graph, self._samples[self.sample])
                    self._trials.fault.prepare(self.parts)
                return answer
            found, start = answer if found.verdict == "gone" else found, start + len(batch)
        return found

    def _batches(self) -> list[list[Piece]]:
        if len(self._samples) < 2:
            return [[self.parts.whole()]]
        graph, batches = self.parts.graph, list[list[Piece]]()
        samples = ({name: sample[name] for name in graph.inputs} for sample in self._samples)
        for types, alike in groupby(samples, lambda feeds: {name: TensorType.of_array(feeds[name]) for name in feeds}):
            pinned = graph if types == graph.inputs else graph.copy(inputs=types)
            wholes = [Piece(pinned, feeds) for feeds in alike]
            batches += [wholes] if self._trials.fault.runs_many_samples else [[whole] for whole in wholes]
        return batches

    def _survey(self, wholes: Sequence[Piece]) -> Answer:
        trials = self._trials
        label = f"the whole model on {len(wholes)} samples" if len(wholes) > 1 else "the whole model on the next sample"
        for _ in range(trials.tries):
            seen = trials.call(
                f"samples from {wholes[0].digest}", label, lambda: Observation(trials.fault.survey(wholes))
            )
            if seen.answer.verdict == "shows":
                break
        return seen.answer

    def _masked_layer(self) -> OperatorSearch | None:
        """A wrong layer can drown in the noise of a deep model's outputs, and still be plain to see by itself."""
        fault = self._trials.fault
        if not isinstance(fault, DeviceFault) or fault.kind not in (None, "wrong-result") or self.parts.run_error:
            return None
        layer = self._first_that_shows(Locator(self.parts, self._trials, fault).wrong_layer).operators
        search = OperatorSearch(self.parts, self._trials, self._target)
        return search if layer and search.shows(layer) else None

    def _fails_on_file(self) -> bool:
        fault, files = self._trials.fault, self._graph.source.files
        if not isinstance(fault, CheckCommand) or not files:
            return False
        self._trials.calls += 1
        return fault.fails_on_file(files[0], self.parts.whole())

    def _not_repeated(self) -> InputError:
        if self._surveyed.verdict == "shows":
            return _NoFaultError(
                f"Sample {self.sample + 1} failed once, and not again by itself. "
                f"If the fault comes and goes, add --repeat {2 * FLAKY_TRIES}."
            )
        return _NoFaultError(
            "The check fails on your file, but not on the same graph with pinned shapes and without metadata. "
            "So one of those is the fault; `npufit check` may name it."
        )

    def _not_seen(self, doubt: Answer | None) -> InputError:
        if doubt and doubt.is_undecided:
            return _NoFaultError(f"The results are shown neither to be at fault nor to be right. {doubt.message}")
        if doubt:
            seen = doubt.message or doubt.ending or doubt.kind
            return _NoFaultError(f"The model fails, but not in the way asked for: {seen}. Check --match and --fault.")
        where = f" on any of the {len(self._samples)} samples" * (len(self._samples) > 1)
        return _NoFaultError(
            f"The model does not show the fault{where}, so there is nothing to reduce. {self._trials.fault.advice} "
            "If the fault comes and goes, add --repeat 5."
        )
