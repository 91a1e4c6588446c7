"""Tells from its own text that a log is partial. Each vendor's reader knows its stages and counts its tables."""

import re
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from npufit.toolchain.account import Account, Gap, GapKind
from npufit.toolchain.text import log_pattern

# A line that stands for others. Progress is shown with longer rows of dots.
_DOTS, _MARKS = r"(?:\.\.\.\.?|\. \. \.|\u2026|\u22ee)", r"[][()<>|.\u2026 -]{1,8}"
_ELISION = log_pattern(
    rf"(?m)^(?:[][()<>| ]{{0,3}}{_DOTS}[][()<>| ]{{0,3}}"
    rf"|{_MARKS}[\w, ]{{0,30}}\b(?:snip(?:ped)?|truncated|omitted|left out)\b[\w, ]{{0,30}}{_MARKS})$"
)


class Stage(NamedTuple):
    """Once a tool has printed `opening`, it prints `closing` too, unless it fails."""

    opening: str
    closing: str

    def is_open(self, text: str) -> bool:
        last = deque(re.finditer(self.opening, text, re.IGNORECASE), maxlen=1)
        return bool(last) and not log_pattern(self.closing).search(text, last[0].end())


def mark_gap(account: Account, text: str, stages: Iterable[Stage], *, lacks_rows: bool, stops: bool = False) -> None:
    """Set `account.gap` for one file's tidy text. `stops`: its reader can tell that it ends early."""
    kind: GapKind | None = None
    if (stops or any(stage.is_open(text) for stage in stages)) and not account.shows_crash:
        kind = "end"
    elif lacks_rows:
        kind = "rows"
    elif _ELISION.search(text):
        kind = "middle"
    account.gap = Gap(kind, account.files[0]) if kind else None


def require_substance(account: Account, *, has_substance: bool) -> None:
    """Files that each look whole can still leave out what a build, a run or a failure would show."""
    if not (has_substance or account.gap or account.shows_crash):
        account.gap = Gap("excerpt", account.files[0] if len(account.files) == 1 else "")
