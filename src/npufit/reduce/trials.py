"""Every call goes through here: it is counted, saved for resuming, and never made twice without a reason."""

from collections import Counter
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
        self._asked, self._shown = Counter[str](), Counter[str]()  # calls on each candidate, and those that failed
        self._vouched: set[str] = set()

    @property
    def is_patient(self) -> bool:
        """Whether every candidate is asked about more than once anyway."""
        return self._tries > 1

    @property
    def is_distrusted(self) -> bool:
        return self._hits > 1

    @property
    def was_healthy(self) -> bool:
        """Whether the latest candidate passed, as opposed to failing in this way or another."""
        return self.latest is not None and self.latest.verdict == "gone"

    def has_answered(self, candidate: Candidate) -> bool:
        return self._key(candidate) in self._known

    def tally(self, candidate: Candidate) -> tuple[int, int]:
        """How many calls on this very candidate showed the fault, and how many there were."""
        key = self._key(candidate)
        return self._shown[key], self._asked[key]

    def shows(self, candidate: Candidate, label: str) -> bool:
        key = self._key(candidate)
        if key not in self._known:
            observation = self._settled(candidate, label)
        elif self._known[key].verdict == "shows" and self.best and self._key(self.best.candidate) == key:
            observation = self.best.observation  # with the device's outputs
        else:
            observation = Observation(self._known[key])
        self.latest = self._known[key] = observation.answer
        if observation.answer.verdict == "shows":
            self.best = Shown(candidate, observation)
            self.first = self.first or replace(observation.answer, pattern="")
        return observation.answer.verdict == "shows"

    def vouch_for_best(self) -> None:
        """An earlier call's numbers or placement singled out these operators, so they have failed twice already."""
        assert self.best
        self._vouched.add(self._key(self.best.candidate))

    def confirm_best(self) -> None:
        """No reproducer rests on a single answer. Raises FlakyError when the fault does not show again."""
        assert self.best
        key = self._key(self.best.candidate)
        # A search over many candidates finds the one that a flaky check failed by chance. Only fresh calls tell.
        if self.is_distrusted or (self._shown[key] < 2 and key not in self._vouched):
            self.repeat_best()

    def repeat_best(self) -> None:
        assert self.best
        if self._settled(self.best.candidate, "the same again").answer.verdict != "shows":
            raise FlakyError

    def repeat_denial(self, candidate: Candidate, label: str) -> None:
        """Ask again about a candidate that did not show the fault. Raises FlakyError when it does now."""
        if not self.is_patient and self.once(candidate, f"{label} again").answer.verdict == "shows":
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
        if not self.is_distrusted:
            self._tell("The check is flaky: one model got two different answers. From now on each is asked repeatedly.")
        self.is_flaky = True
        self._hits, self._tries = FLAKY_HITS, max(self._tries, FLAKY_TRIES)
        self._known.clear()
        self.first = self.first and replace(self.first, pattern="")

    def once(self, candidate: Candidate, label: str) -> Observation:
        """One call, whatever is known already."""
        key = self._key(candidate)
        observation = self.call(key, label, lambda: self.fault.observe(candidate, self.first))
        self._asked[key] += 1
        self._shown[key] += observation.answer.verdict == "shows"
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
