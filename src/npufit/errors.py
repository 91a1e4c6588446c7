"""The errors that reach the user as one line: the cause, then what to do."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class NpufitError(Exception):
    exit_status = 2


class InputError(NpufitError):
    """A file or an option that cannot be used."""


class ToolchainError(NpufitError):
    """A toolchain that is missing or broken. One that crashes on a model is a result instead."""

    exit_status = 3


class SetupError(ToolchainError):
    """A fault of the toolchain's setup that no model can cause, so that it never counts as a crash of one."""


def first_line(error: BaseException | str, limit: int = 300) -> str:
    """Another library's message, cut down to fit in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:limit].rstrip(". ") if lines else type(error).__name__


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence and a space, or nothing when no known name is close."""
    return "".join(f"Did you mean {close!r}? " for close in get_close_matches(name, known, 1))


@contextmanager
def system_errors_as_ours() -> Iterator[None]:
    """For what can happen anywhere, such as a full disk under a scratch folder."""
    try:
        yield
    except BrokenPipeError:  # the reader has left, as `head` does, and there is nobody to tell
        raise
    except MemoryError as error:
        raise InputError(
            "This model needs more memory than there is. Use smaller shapes or a larger machine."
        ) from error
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        raise InputError(f"{cause}. Check the paths, and the free space there and in TMPDIR.") from error
