"""Keeps a probe within the user's minutes, spaces the updates of its profile, and says how long it has to go."""

import math
from collections.abc import Callable

from npufit.device.session import Progress, Session
from npufit.device.timing import OutOfTimeError

_TIMES_AN_UPDATE = 5  # the time between two updates of the profile, so that they slow a fast toolchain only a little
_SECONDS_BETWEEN_UPDATES = 2.0
_SECONDS_TO_STOP = 3.0  # for a call to be ended, and the result to be shown
_MOST_RESERVED = 0.25  # of the budget, before an update has been timed
_USUAL_CALLS, _USUAL_PACKS = 4, 2  # until the run itself shows how many cases a call settles
_CALLS_A_FAULT = 5  # to find its border, and to confirm it


class Pace:
    def __init__(
        self, session: Session, minutes: float | None, started: float, pack_size: int, progress: Progress
    ) -> None:
        """`started` is by the session's clock."""
        self._session, self._progress, self._pack_size = session, progress, pack_size
        budget = math.inf if minutes is None else 60 * minutes
        self._end, self._reserve = started + budget, min(_SECONDS_TO_STOP, _MOST_RESERVED * budget)
        session.deadline = self._end - self._reserve
        self._next_update = -math.inf
        self._first_call, self._left_at_first = math.inf, 0
        self._left = self._faults = self._calls_so_far = 0

    def progress(self, task: str, done: int, total: int) -> None:
        """Raises OutOfTimeError, so that the work between calls ends in time too."""
        now = self._session.clock()
        if now >= self._session.deadline:
            raise OutOfTimeError
        needed, allowed = self._seconds_needed(now), self._end - now
        if needed is not None:
            task += f", about {_spelled(needed)} left" if needed < allowed else f", {_spelled(allowed)} left"
        self._progress(task, done, total)

    def note(self, cases_left: int, faulty_subjects: int) -> None:
        """How far the first cases have come."""
        if self._first_call == math.inf:
            self._first_call, self._left_at_first = self._session.clock(), cases_left
        if self._left:
            self._calls_so_far = self._session.calls
        self._left, self._faults = cases_left, faulty_subjects

    def update_if_due(self, update: Callable[[], object]) -> None:
        session = self._session
        if (started := session.clock()) < self._next_update:
            return
        update()
        seconds = session.clock() - started
        self._next_update = started + max(_SECONDS_BETWEEN_UPDATES, (1 + _TIMES_AN_UPDATE) * seconds)
        # The last update has more cases than this one, and some that were not learned from before.
        session.deadline = min(session.deadline, self._end - self._reserve - 2 * seconds)

    def _seconds_needed(self, now: float) -> float | None:
        calls, done = self._session.calls, self._left_at_first - self._left
        if calls < 2 or now <= self._first_call:
            return None
        first = self._left * (self._calls_so_far + _USUAL_CALLS) / (done + _USUAL_PACKS * self._pack_size)
        later = max(_CALLS_A_FAULT * self._faults - (calls - self._calls_so_far), self._faults)
        return (first + later) * (now - self._first_call) / calls


def _spelled(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} min" if minutes < 120 else f"{minutes / 60:.0f} h"
