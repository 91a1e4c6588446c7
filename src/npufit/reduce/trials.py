"""Every call goes through here: it is counted, saved for resuming, and never made twice without a reason."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from npufit.reduce.candidate import Candidate
from npufit.reduce.faults import Fault, Observation
from npufit.reduce.journal import Answer, Journal

# Once a check has contradicted itself, a candidate must fail twice, and has this many tries to do so.
FLAKY_HITS, FLAKY_TRIES = 2, 7
_WORDS = {"shows": "fault shows", "gone": "no fault", "other": "fails in another way"}


class FlakyError(Exception):
    """One candidate got two different answers, so all earlier answers are in doubt."""


class OutOfCallsError(Exception):
    """--max-calls is reached."""


@dataclass(frozen=True)
class Shown:
    candidate: Candidate
    observation: Observation


class Trials:
    def __init__(self, fault: Fault, journal: Journal, tell: Callable[[str], None], tries: int = 1) -> None:
        self.fault = fault
        self.calls = 0
        self.call_limit: int | None = None
        self.first: Answer | None = None
        self.best: Shown | None = None  # the last candidate that showed the fault
        self.latest: Answer | None = None
        self.is_flaky = False
        self.has_passed = False
        self.other_failures = 0
        self._journal, self._tell = journal, tell
        self._hits, self._tries = 1, tries
        self._known: dict[str, Answer] = {}

    @property
    def is_patient(self) -> bool:
        """Whether every candidate is asked about more than once anyway."""
        return self._tries > 1

    def shows(self, candidate: Candidate, label: str) -> bool:
        key = self._key(candidate)
        if key in self._known:
            is_best = self.best is not None and self._key(self.best.candidate) == key
            observation = self.best.observation if self.best and is_best else Observation(self._known[key])
        else:
            observation = self._settled(candidate, label)
        self.latest = self._known[key] = observation.answer
        if observation.answer.verdict == "shows":
            self.best = Shown(candidate, observation)
            self.first = self.first or replace(observation.answer, pattern="")
        return observation.answer.verdict == "shows"

    def repeat_best(self) -> None:
        assert self.best
        if not self.is_patient and self.once(self.best.candidate, "the same again").answer.verdict != "shows":
            raise FlakyError

    def shows_on_retry(self, candidate: Candidate, label: str) -> bool:
        del self._known[self._key(candidate)]
        return self.shows(candidate, label)

    def pin_pattern(self) -> None:
        """From now on a wrong result is the same fault only if it is wrong in the way that the best candidate's is."""
        assert self.first and self.best
        self.first = replace(self.first, pattern=self.best.observation.answer.pattern)

    def forget_suspects(self) -> None:
        """They are operators' numbers, which change when a branch is opened."""
        self.first = self.first and replace(self.first, operators=())

    def distrust(self) -> None:
        self._tell("The check is flaky: one model got two different answers. From now on each is asked repeatedly.")
        self.is_flaky = True
        self._hits, self._tries = FLAKY_HITS, max(self._tries, FLAKY_TRIES)
        self._known.clear()
        self.first = self.first and replace(self.first, pattern="")

    def once(self, candidate: Candidate, label: str) -> Observation:
        """One call, whatever is known already."""
        observation = self.call(self._key(candidate), label, lambda: self.fault.observe(candidate, self.first))
        self.has_passed |= observation.answer.verdict != "shows"
        self.other_failures += observation.answer.verdict == "other"
        return observation

    def call(self, question: str, label: str, make: Callable[[], Observation]) -> Observation:
        if self.call_limit is not None and self.calls >= self.call_limit:
            raise OutOfCallsError
        self.calls += 1
        if answer := self._journal.replay(question):
            return Observation(answer)
        observation = make()
        self._journal.add(question, observation.answer)
        self._tell(f"Call {self.calls}: {label}: {_WORDS[observation.answer.verdict]}")
        return observation

    def _settled(self, candidate: Candidate, label: str) -> Observation:
        hits: list[Observation] = []
        misses: list[Observation] = []
        while len(hits) < self._hits and len(misses) <= self._tries - self._hits:
            observation = self.once(candidate, label)
            (hits if observation.answer.verdict == "shows" else misses).append(observation)
        self.is_flaky |= bool(hits and misses)
        return hits[-1] if len(hits) == self._hits else misses[-1]

    def _key(self, candidate: Candidate) -> str:
        return candidate.digest if self.fault.sees_inputs else candidate.model_digest
