"""Why a rewrite is not applied. Code reads the `Reason`, and users read the words."""

from enum import IntEnum, auto


class Reason(IntEnum):
    """In the order in which users are told: what they can change, then what nearly worked, then the rest."""

    NEEDS_INPUTS = auto()  # sample data would allow it
    NEEDS_OPTION = auto()  # an option rules it out, or would allow it
    SLOWER = auto()  # it is estimated to take clearly longer than what it cures
    OUT_OF_RANGE = auto()  # it is right for ordinary values, but not for all that can reach it
    IMPRECISE = auto()  # it is equal on ONNX Runtime, but not in the device's precision
    SLIGHTLY_IMPRECISE = auto()  # the same in fixed point, by so little that the model's outputs may not show it
    TOO_NOISY = auto()  # a quantised result is off by more than a step, which narrower ranges may cure
    FAILED_CHECK = auto()  # it misses its grade
    UNDEFINED = auto()  # the original gives NaN throughout, so nothing was compared
    UNCHECKED = auto()  # ONNX Runtime cannot run it
    BUG = auto()  # npufit's own
    NO_BETTER = auto()  # its new operators have findings of their own
    NOT_WORTH_IT = auto()  # it works, but costs more than it gains
    NOT_APPLICABLE = auto()  # a guard of the identity does not hold


class Declined(Exception):  # a result, and no error
    def __init__(
        self, words: str, reason: Reason = Reason.NOT_APPLICABLE, ms: tuple[float, float] | None = None
    ) -> None:
        super().__init__(words)
        self.reason = reason
        self.ms = ms  # of a slower cure, and of its fallback

    def copy(self, addition: str = "") -> "Declined":
        """The same with more words, and without the traceback, whose frames would keep tensors alive."""
        return Declined(f"{self}{addition}", self.reason, self.ms)


class Ignoring:
    """Like `contextlib.suppress`, for a `Declined` with one of these reasons."""

    def __init__(self, *reasons: Reason) -> None:
        self._reasons = reasons

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return isinstance(error, Declined) and error.reason in self._reasons
