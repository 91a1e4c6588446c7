"""Tries candidates through the session. It remembers the answers, saves them for resuming, and notices flakiness."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection
from pathlib import Path

from msgspec.structs import replace

from npufit.device.piece import Piece
from npufit.device.session import Session
from npufit.reduction.checks import UserCheck
from npufit.reduction.matching import CheckAnswer, FaultMatcher, ReducedKind, TriedPiece
from npufit.reduction.messages import with_names_replaced
from npufit.toolchain.journal import FORMAT, RunState, StateFile

STATE_FILE = ".npufit-reduce-state.json"
# Once a check has contradicted itself, a candidate is healthy only after this many passes. A fault that shows every
# other time then slips through once in 128.
FLAKY_TRIES = 7
_HEALTHY_KEPT = 4
_WORDS = {"shows": "fault shows", "gone": "no fault", "other": "fails in another way"}
_NUMBERED_NAME = re.compile("\0([0-9]+)\0")


class FlakyError(Exception):
    """One candidate got two different answers, so all earlier answers are in doubt."""


class OnlySlowError(Exception):
    """What the search took for a hang ended within the full time limit. The search now waits for that limit."""


class _ReduceState(RunState):
    answers: list[tuple[str, CheckAnswer]]  # each after the hash of its question

    @property
    def progress(self) -> str:
        return f"{len(self.answers)} answered calls"


class SavedAnswers(StateFile[_ReduceState]):
    """The search is deterministic, so its answers are all there is to save: no model, value or name."""

    def __init__(
        self,
        path: Path | None,
        run: str,
        names: Collection[str],
        tell: Callable[[str], None],
        *,
        restart: bool = False,
        same_run: str | None = None,
    ) -> None:
        """`names` are the model's. In a saved message each is replaced by its number."""
        super().__init__(path, _ReduceState(FORMAT, run, []), tell, restart=restart, same_run=same_run)
        self.unused: dict[str, deque[CheckAnswer]] = defaultdict(deque)  # of the interrupted run, by question
        self._numbers = {name: f"\0{number}\0" for number, name in enumerate(sorted(names))}
        by_number = {number: name for name, number in self._numbers.items()}
        for question, answer in self.state.answers:
            message = _NUMBERED_NAME.sub(lambda found: by_number.get(found[0], found[0]), answer.message)
            self.unused[question].append(replace(answer, message=message))

    def add(self, question: str, answer: CheckAnswer) -> None:
        message = with_names_replaced(answer.message, self._numbers)
        self.state.answers.append((question, replace(answer, message=message)))
        self.save()


class Tester:
    def __init__(self, session: Session, matcher: FaultMatcher, saved: SavedAnswers, tries: int = 1) -> None:
        self.session, self.matcher = session, matcher
        self.tries = tries  # before a candidate counts as healthy
        self.reads_inputs = not isinstance(session.toolchain, UserCheck) or session.toolchain.reads_inputs
        self.latest = CheckAnswer("gone")
        self.healthy: deque[Piece] = deque(maxlen=_HEALTHY_KEPT)  # the last candidates that passed
        self.verdicts = Counter[str]()  # of all calls on single candidates
        self.is_flaky = False
        self._saved = saved
        self._best: TriedPiece | None = None
        self._known: dict[str, CheckAnswer] = {}
        self._calls: dict[str, list[bool]] = defaultdict(list)  # on each candidate, with whether they showed the fault
        self._waits_in_full = False  # for a hang, once a slow model was taken for one
        self._best_was_cut_short = False

    @property
    def best(self) -> TriedPiece:
        """The last candidate that showed the fault."""
        assert self._best
        return self._best

    @property
    def first(self) -> CheckAnswer:
        """The first answer that showed the fault."""
        assert self.matcher.first
        return self.matcher.first

    @property
    def kind(self) -> ReducedKind:
        return self.first.kind

    @property
    def was_healthy(self) -> bool:
        """Whether the latest candidate passed, as opposed to failing in this way or another."""
        return self.latest.verdict == "gone"

    @property
    def _is_patient(self) -> bool:
        """Whether the search waits for the full time limit. That for a hang would do so at most of its steps."""
        return self._waits_in_full or self.matcher.first is None or self.kind != "hang"

    def is_known_healthy(self, candidate: Piece) -> bool:
        answer = self._known.get(self._key(candidate))
        return answer is not None and answer.verdict == "gone"

    def tally(self, candidate: Piece) -> tuple[int, int]:
        """How many calls on this very candidate showed the fault, and how many there were."""
        calls = self._calls[self._key(candidate)]
        return sum(calls), len(calls)

    def shows(self, candidate: Piece, label: str, *, asks_anew: bool = False) -> bool:
        """Whether the candidate shows the fault, and then it is the best. What is known already costs no call."""
        key = self._key(candidate)
        if asks_anew or key not in self._known:
            tried = self._try_until_shown(candidate, label)
        elif self._known[key].shows and self._key(self.best.piece) == key:
            tried = TriedPiece(candidate, self.best.answer, self.best.outputs, self.best.verdicts)
        else:
            tried = TriedPiece(candidate, self._known[key])
        self.latest = self._known[key] = tried.answer
        if tried.answer.shows:
            self._best = tried
            self.matcher.first = self.matcher.first or replace(tried.answer, pattern="")
            self._best_was_cut_short = not self._is_patient and tried.answer.ending != self.first.ending
        return tried.answer.shows

    def shows_again(self, label: str = "the same again") -> bool:
        """Makes one fresh call on the best candidate. A hang that was not waited out is first confirmed by another."""
        was_cut_short, self._best_was_cut_short = self._best_was_cut_short, False
        if was_cut_short and not self._try_best("the same, with the full time limit"):
            self._waits_in_full = True
            self._known.clear()
            raise OnlySlowError
        return self._try_best(label)

    def pin_pattern(self) -> None:
        """From now on a wrong result is the same fault only if it is wrong in the way that the best candidate's is."""
        self.matcher.first = replace(self.first, pattern=self.best.answer.pattern)

    def distrust(self) -> None:
        """Forgets all answers, and from now on asks about each candidate repeatedly."""
        if self.tries < FLAKY_TRIES:
            self.session.tell(
                "The check is flaky: one model got two different answers. From now on each is asked repeatedly."
            )
        self.is_flaky, self.tries = True, max(self.tries, FLAKY_TRIES)
        self._known.clear()
        self.matcher.first = replace(self.first, pattern="")

    def try_once(self, candidate: Piece, label: str, *, is_patient: bool = True) -> TriedPiece:
        """Makes one call, whatever is known already."""
        key = self._key(candidate)
        if answer := self._replay(key, label):
            tried = TriedPiece(candidate, answer)
        else:
            feeds = None if self.matcher.kind == "fallback" else candidate.feeds  # the build alone shows a fallback
            outcome = self.session.run_one(candidate.graph, feeds, label, is_patient=is_patient)
            tried = self.matcher.judge(candidate, outcome)
            self._save(key, tried.answer)
        self.latest = tried.answer
        self.verdicts[tried.answer.verdict] += 1
        self._calls[key].append(tried.answer.shows)
        return tried

    def ask(self, question: str, label: str, find_out: Callable[[], CheckAnswer]) -> CheckAnswer:
        """The saved answer to a question that is not about one candidate, or else that of `find_out`."""
        if answer := self._replay(question, label):
            return answer
        calls_before = self.session.calls
        answer = replace(find_out(), calls=self.session.calls - calls_before)
        self._save(question, answer)
        return answer

    def _replay(self, question: str, label: str) -> CheckAnswer | None:
        if not (answers := self._saved.unused.get(question)):
            return None
        for _ in range(answers[0].calls):
            self.session.count_call(label, is_resumed=True)
        return answers.popleft()

    def _save(self, question: str, answer: CheckAnswer) -> None:
        self._saved.add(question, answer)
        self.session.tell(f"  {_WORDS[answer.verdict]}")

    def _try_best(self, label: str) -> bool:
        tried = self.try_once(self.best.piece, label)
        if tried.answer.shows:
            self._best = tried
        return tried.answer.shows

    def _try_until_shown(self, candidate: Piece, label: str) -> TriedPiece:
        for attempt in range(self.tries):
            tried = self.try_once(candidate, label, is_patient=self._is_patient)
            if tried.answer.shows:
                self.is_flaky |= attempt > 0
                break
        if tried.answer.verdict == "gone":
            self.healthy.append(candidate)
        return tried

    def _key(self, candidate: Piece) -> str:
        return candidate.digest if self.reads_inputs else candidate.model_digest
