"""Version numbers as the vendors spell them: 9.2, 09_02_06_00, v2.2.0-20266."""

import re
from functools import cache

from npufit.errors import InputError

Version = tuple[int, ...]
_SPELLING = re.compile(r"v?(\d{1,4}(?:[._]\d{1,6}){0,4})(?:[-+ ][\w. -]*)?", re.IGNORECASE | re.ASCII)


@cache
def parse_version(text: str) -> Version:
    match = _SPELLING.fullmatch(text.strip())
    if not match:
        raise InputError(f"{text!r} is not a version. Write it like 9.2, 09_02_06_00 or 2.2.0-20266.")
    return tuple(int(part) for part in re.split(r"[._]", match[1]))


def compare(version: Version, bound: Version) -> int:
    """-1, 0 or 1. A bound takes in every version that begins with it, so 9.2.7 equals the bound 9.2."""
    head = (*version, 0, 0, 0, 0, 0)[: len(bound)]
    return (head > bound) - (head < bound)
