"""Runs an outside program: no shell, a time limit, and no process left behind."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npufit.errors import InputError, ToolchainError, first_line
from npufit.toolchains.seam import Outcome

MAX_LOG_BYTES = 64 << 20
_ERROR_LINE = re.compile(r"error|fatal|abort|assert|fail|not implemented|not supported", re.IGNORECASE)


@dataclass(frozen=True)
class Finished:
    status: int | None  # None when the time ran out; negative for a signal
    log: str  # standard output and error together

    def failure(self, time_limit: float) -> Outcome | None:
        if self.status == 0:
            return None
        if self.status is None:
            return Outcome("timeout", f"no answer within {time_limit:g} s", log=self.log)
        lines = [line for line in self.log.splitlines() if line.strip()]
        telling = [line for line in lines if _ERROR_LINE.search(line)] or lines
        ending = f"exit status {self.status}" if self.status > 0 else f"signal {-self.status}"
        message = f"{first_line(telling[-1])} ({ending})" if telling else ending
        return Outcome("crash", message, -self.status if self.status < 0 else None, log=self.log)


def run_process(
    arguments: Sequence[str | Path],
    time_limit: float,
    *,
    folder: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> Finished:
    # A file rather than a pipe: a grandchild that keeps a pipe open would block us past the limit.
    with tempfile.TemporaryFile() as log:
        child = start(arguments, folder=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            status: int | None = child.wait(time_limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            stop(child)
        log.seek(max(0, log.seek(0, os.SEEK_END) - MAX_LOG_BYTES))
        return Finished(status, log.read().decode(errors="replace"))


def start(
    arguments: Sequence[str | Path], *, folder: Path | None = None, env: Mapping[str, str] | None = None, **streams: Any
) -> "subprocess.Popen[bytes]":
    """A child in a process group of its own, so that `stop` also ends what it starts."""
    child = None
    try:
        with _interruptions_held():
            child = subprocess.Popen(
                arguments, cwd=folder, env=os.environ | dict(env or {}), start_new_session=True, **streams
            )
    except OSError as error:
        raise ToolchainError(f"Cannot start {str(arguments[0])!r}: {error.strerror}. Check the command.") from error
    except BaseException:
        if child:
            stop(child)
        raise
    return child


@contextmanager
def _interruptions_held() -> Iterator[None]:
    """Ctrl-C inside Popen would leave a child running whose id we never learn."""
    if threading.current_thread() is not threading.main_thread():  # no other thread is ever interrupted
        yield
        return
    held: list[int] = []
    handled = [one for one in signal.Signals if callable(signal.getsignal(one))]
    handlers = {one: signal.signal(one, lambda number, _: held.append(number)) for one in handled}
    try:
        yield
    finally:
        for one, handler in handlers.items():
            signal.signal(one, handler)
        for number in held:
            signal.raise_signal(number)


def stop(child: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        if os.name == "posix":
            os.killpg(child.pid, signal.SIGKILL)
        child.kill()
    child.wait()


class CommandTemplate:
    """A user's command with {placeholders}. It is split into words once, so a path can never become shell syntax."""

    def __init__(self, text: str, option: str, required: Sequence[str]) -> None:
        try:
            self.words = shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
        except ValueError as error:
            raise InputError(f"{option} cannot be split into words: {first_line(error)}. Check its quotes.") from error
        if missing := [name for name in required if not self.uses(name)]:
            raise InputError(f"{option} has no {{{missing[0]}}}. Put it where the command takes that file.")

    def uses(self, name: str) -> bool:
        return any(f"{{{name}}}" in word for word in self.words)

    def filled(self, **paths: Path) -> list[str]:
        return [re.sub(r"\{(\w+)\}", lambda found: str(paths.get(found[1], found[0])), word) for word in self.words]
