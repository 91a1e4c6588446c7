"""The errors that reach the user as one line: the cause, then what to do."""


class NpufitError(Exception):
    exit_status = 2


class InputError(NpufitError):
    """A file or an option that cannot be used."""


class ToolchainError(NpufitError):
    """A toolchain that is missing or broken. One that crashes on a model is a result instead."""

    exit_status = 3


def first_line(error: BaseException | str, limit: int = 300) -> str:
    """Another library's message, cut down to fit in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:limit].rstrip(". ") if lines else type(error).__name__
