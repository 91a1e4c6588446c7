"""Every call goes through here: it is counted, saved for resuming, and never made twice without a reason."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from npufit.device.piece import Piece
from npufit.reduction.faults import Fault, Observation
from npufit.reduction.journal import Answer, Journal

# Once a check has contradicted itself, a candidate is healthy only after this many passes. A fault that shows every
# other time then slips through once in 128.
FLAKY_TRIES = 7
_HEALTHY_KEPT = 4
_WORDS = {"shows": "fault shows", "gone": "no fault", "other": "fails in another way"}


class FlakyError(Exception):
    """One candidate got two different answers, so all earlier answers are in doubt."""


class OutOfCallsError(Exception):
    """--max-calls is reached."""


@dataclass(frozen=True)
class Shown:
    candidate: Piece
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
        self.tries = tries  # before a candidate counts as healthy
        self.healthy: deque[Piece] = deque(maxlen=_HEALTHY_KEPT)  # the last candidates that passed
        self._journal, self._tell = journal, tell
        self._known: dict[str, Answer] = {}
        self._asked, self._shown = Counter[str](), Counter[str]()  # calls on each candidate, and those that failed

    @property
    def was_healthy(self) -> bool:
        """Whether the latest candidate passed, as opposed to failing in this way or another."""
        return self.latest is not None and self.latest.verdict == "gone"

    def is_known_healthy(self, candidate: Piece) -> bool:
        answer = self._known.get(self._key(candidate))
        return answer is not None and answer.verdict == "gone"

    def tally(self, candidate: Piece) -> tuple[int, int]:
        """How many calls on this very candidate showed the fault, and how many there were."""
        key = self._key(candidate)
        return self._shown[key], self._asked[key]

    def shows(self, candidate: Piece, label: str) -> bool:
        key = self._key(candidate)
        if key not in self._known:
            observation = self._settled(candidate, label)
            if observation.answer.verdict == "gone":
                self.healthy.append(candidate)
        elif self._known[key].verdict == "shows" and self.best and self._key(self.best.candidate) == key:
            observation = self.best.observation  # with the device's outputs
        else:
            observation = Observation(self._known[key])
        self.latest = self._known[key] = observation.answer
        if observation.answer.verdict == "shows":
            self.best = Shown(candidate, observation)
            self.first = self.first or replace(observation.answer, pattern="")
        return observation.answer.verdict == "shows"

    def shows_again(self, label: str = "the same again") -> bool:
        """One fresh call on the best candidate."""
        assert self.best
        observation = self.once(self.best.candidate, label)
        if observation.answer.verdict == "shows":
            self.best = Shown(self.best.candidate, observation)
        return observation.answer.verdict == "shows"

    def shows_on_retry(self, candidate: Piece, label: str) -> bool:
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
        if self.tries < FLAKY_TRIES:
            self._tell("The check is flaky: one model got two different answers. From now on each is asked repeatedly.")
        self.is_flaky, self.tries = True, max(self.tries, FLAKY_TRIES)
        self._known.clear()
        self.first = self.first and replace(self.first, pattern="")

    def once(self, candidate: Piece, label: str) -> Observation:
        """One call, whatever is known already."""
        key = self._key(candidate)
        observation = self.call(key, label, lambda: self.fault.observe(candidate, self.first))
        self.latest = observation.answer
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

    def _settled(self, candidate: Piece, label: str) -> Observation:
        for attempt in range(self.tries):
            observation = self.once(candidate, label)
            if observation.answer.verdict == "shows":
                self.is_flaky |= attempt > 0
                break
        return observation

    def _key(self, candidate: Piece) -> str:
        return candidate.digest if self.fault.sees_inputs else candidate.model_digest
