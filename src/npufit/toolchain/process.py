"""Runs an outside program: no shell, a time limit, and no process left behind."""

import os
import queue
import re
import shlex
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from npufit.errors import InputError, ToolchainError, first_line
from npufit.toolchain.interface import Outcome
from npufit.toolchain.text import lines_of, telling_line

_GRACE_SECONDS = 2  # for a program that was asked to end, such as `docker run`, to end what it started elsewhere
# No handler of ours runs on SIGKILL. This one waits for our end of its pipe to close, then ends the process group $0.
_WATCHDOG = f'read line; kill -s TERM -- "-$0" && sleep {_GRACE_SECONDS} && kill -s KILL -- "-$0"'

# The pieces of a command in which a backslash or a quote matters. The first two are Windows paths.
COMMAND_PIECE = re.compile(
    r"""
      "(?P<quoted>(?:[^"]*[\s=])?(?:[A-Za-z]:\\|\\\\[\w.?]|\.\.?\\)[^"]*)"(?!\S)  # with a drive, a server or a dot
    | (?<![^\s"'])(?P<bare>[^\s"']*(?:\\[\w.{]|\b[A-Za-z]:\\)[^\s"]*)  # with a backslash that no shell needs
    | '[^']*' | "(?:\\.|[^"\\])*" | \\.?
    """,
    re.VERBOSE | re.DOTALL,
)
KEPT_BYTES = 8 << 20  # of the start, and as much of the end
_READ_BYTES = 1 << 16


@dataclass(frozen=True)
class Finished:
    status: int | None  # None when the time ran out; negative for a signal
    log: str  # standard output and error together

    def ending(self, time_limit: float) -> str:
        if self.status is None:
            return f"no answer within {time_limit:g} s"
        return f"exit status {self.status}" if self.status >= 0 else f"signal {-self.status}"

    def failure(self, time_limit: float) -> Outcome | None:
        if self.status == 0:
            return None
        ending = self.ending(time_limit)
        if self.status is None:
            return Outcome("timeout", ending, log=self.log)
        lines = lines_of(self.log)
        message = f"{first_line(telling_line(lines) or lines[-1])} ({ending})" if lines else ending
        if self.status < 0:
            return Outcome("crash", message, signal=-self.status, log=self.log)
        return Outcome("crash", message, exit_status=self.status, log=self.log)


class Capture:
    """Collects what a program prints, in bounded memory and with no file. `stream` is the end to hand to a child."""

    def __init__(self) -> None:
        source, sink = os.pipe()
        self.stream = os.fdopen(sink, "wb", buffering=0)
        # The pipe need never end, as a daemon that the program started may hold it. So `take` sends a marker through.
        self._marker = os.urandom(16)
        self._texts: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._collect, args=(source,), daemon=True).start()

    def take(self) -> str:
        """What was printed since the last call. Of a very long text, the start and the end."""
        self.stream.write(self._marker)
        return self._texts.get()

    def close(self) -> None:
        self.stream.close()

    def _collect(self, source: int) -> None:
        kept, dropped = bytearray(), 0
        with open(source, "rb", buffering=0) as pipe:
            while chunk := pipe.read(_READ_BYTES):
                kept += chunk
                if (end := kept.find(self._marker, -len(chunk) - len(self._marker))) >= 0:
                    self._texts.put(_shortened(kept[:end], dropped))
                    kept, dropped = kept[end + len(self._marker) :], 0
                elif len(kept) > 3 * KEPT_BYTES:
                    dropped += len(kept) - 2 * KEPT_BYTES
                    del kept[KEPT_BYTES:-KEPT_BYTES]


def _shortened(kept: bytearray, dropped: int) -> str:
    if dropped := dropped + max(0, len(kept) - 2 * KEPT_BYTES):
        kept[KEPT_BYTES:-KEPT_BYTES] = b"\n[... %d bytes left out ...]\n" % dropped
    return kept.decode(errors="replace")


def run_process(
    arguments: Sequence[str | Path],
    time_limit: float,
    *,
    folder: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> Finished:
    settings: dict[str, Any] = {"cwd": folder, "env": os.environ | dict(env or {}), "stdin": subprocess.DEVNULL}
    with closing(Capture()) as log:
        status = None
        settings |= {"stdout": log.stream, "stderr": log.stream}
        with started(arguments, **settings) as child, suppress(subprocess.TimeoutExpired):
            status = child.wait(time_limit)
        return Finished(status, log.take())


@contextmanager
def started(arguments: Sequence[str | Path], **settings: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """A child in a session of its own. However the block is left, the child ends, and so does all that it started."""
    child = watchdog = None
    try:
        with interruptions_held():  # Ctrl-C inside Popen would leave a child whose id we never learn
            child = _start(arguments, **settings)
            if os.name == "posix":
                command = ["/bin/sh", "-c", _WATCHDOG, str(child.pid)]
                watchdog = _start(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        yield child
    finally:
        with interruptions_held():
            if child:
                stop(child)
            if watchdog:
                watchdog.kill()
                watchdog.communicate()


def _start(arguments: Sequence[str | Path], **settings: Any) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(arguments, start_new_session=True, **settings)
    except OSError as error:
        raise ToolchainError(f"Cannot start {str(arguments[0])!r}: {error.strerror}. Check the command.") from error


def stop(child: "subprocess.Popen[bytes]") -> None:
    """Ask the child and its family to end, then make them. A daemon that has detached itself, as adb's does, stays."""
    family = _family(child)
    for member in family:
        with suppress(psutil.Error):
            member.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    for member in (*family, *_family(child)) if family else ():
        with suppress(psutil.Error):
            member.kill()
    child.wait()


def _family(child: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    """Its descendants, and the orphans of its session. Killing its group would miss what `timeout` starts."""
    members: list[psutil.Process] = []
    if child.poll() is None:
        with suppress(psutil.Error):
            members.append(psutil.Process(child.pid))
            members += members[0].children(recursive=True)
    for pid in psutil.pids() if os.name == "posix" else ():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == child.pid:
                members.append(psutil.Process(pid))
    return list(dict.fromkeys(members))


@contextmanager
def interruptions_held() -> Iterator[None]:
    """Ctrl-C and other signals take effect only once the block has ended."""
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


def split_command(text: str, option: str) -> list[str]:
    """The words of a command as a POSIX shell parts them, except that a Windows path stays as it was typed.

    `option` names the text's origin in an error.
    """

    def protected(piece: re.Match[str]) -> str:
        if path := piece["quoted"] or piece["bare"]:
            return shlex.quote(path)
        is_separator = os.name == "nt" and piece[0] in ("\\", "\\ ")  # Windows escapes no blank
        return piece[0].replace("\\", "\\\\") if is_separator else piece[0]

    try:
        return shlex.split(COMMAND_PIECE.sub(protected, text))
    except ValueError as error:
        raise InputError(f"{option} cannot be split into words: {first_line(error)}. Check its quotes.") from error


class CommandTemplate:
    """A user's command with {placeholders}. It is split into words once, so a path can never become shell syntax."""

    def __init__(self, text: str, option: str, required: Sequence[str]) -> None:
        self.words = split_command(text, option)
        if missing := [name for name in required if not self.uses(name)]:
            raise InputError(f"{option} has no {{{missing[0]}}}. Put it where the command takes that file.")

    def uses(self, name: str) -> bool:
        return any(f"{{{name}}}" in word for word in self.words)

    def filled(self, **paths: Path) -> list[str]:
        return [re.sub(r"\{(\w+)\}", lambda found: str(paths.get(found[1], found[0])), word) for word in self.words]
