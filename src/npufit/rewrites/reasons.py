"""Why a rewrite is not applied. Code reads the `Reason`, and users read the words."""

from enum import Enum, auto


class Reason(Enum):
    NOT_APPLICABLE = auto()  # a guard of the identity does not hold
    NEEDS_INPUTS = auto()  # sample data would allow it


class Declined(Exception):  # a result, and no error
    def __init__(self, words: str, reason: Reason = Reason.NOT_APPLICABLE) -> None:
        super().__init__(words)
        self.reason = reason
