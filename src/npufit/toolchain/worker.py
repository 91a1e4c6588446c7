"""A helper process that stays alive between calls, for a toolchain that is slow to load.

It greets with one JSON line, and then answers each JSON line of its standard input with one.
"""

import json
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any, Generic, TypeVar

import msgspec

from npufit.errors import ToolchainError, first_line
from npufit.toolchain.process import Capture, Finished, started, stop

_START_SECONDS = 120.0


class Reply(msgspec.Struct):
    """What every worker may say. An adapter adds its own fields."""

    version: str = ""  # in the greeting
    status: int = 0  # of a fork that died instead of answering
    error: str | None = None


R = TypeVar("R", bound=Reply)


class Worker(Generic[R]):
    def __init__(self, command: Sequence[str | Path], reply_type: type[R], tool: str, advice: str) -> None:
        """Starts `command`. Raises ToolchainError, with `tool` and `advice`, unless it greets without an error."""
        self._reply_type = reply_type
        resources = ExitStack()
        self.close = weakref.finalize(self, resources.close)
        self._log = resources.enter_context(closing(Capture()))
        self._process = resources.enter_context(started(command, stdin=PIPE, stdout=PIPE, stderr=self._log.stream))
        resources.enter_context(suppress(BrokenPipeError))  # from a request that a dead worker never read
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            resources.enter_context(pipe)
        greeting, finished = self._wait(_START_SECONDS)
        if greeting is None or greeting.error:
            self.close()
            failure = finished.failure(_START_SECONDS)
            cause = failure.message if failure else first_line(str(greeting and greeting.error))
            raise ToolchainError(f"{tool} does not start ({cause}). {advice}")
        self.version = greeting.version

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(
        self, request: dict[str, Any], time_limit: float, progress: Callable[[], int] = int
    ) -> tuple[R | None, Finished]:
        """The reply, or None when the worker died or hung; `Finished` then says which.

        The time limit starts again whenever `progress` has grown within it.
        """
        assert self._process.stdin
        with suppress(OSError):  # a dead worker shows itself by not answering
            self._process.stdin.write(json.dumps(request).encode() + b"\n")  # ASCII, whatever its locale
            self._process.stdin.flush()
        answer = self._wait(time_limit, progress)
        if not self.is_alive:
            self.close()
        return answer

    def _wait(self, time_limit: float, progress: Callable[[], int] = int) -> tuple[R | None, Finished]:
        replies, lines = self._process.stdout, list[bytes]()
        assert replies
        reader = threading.Thread(target=lambda: lines.append(replies.readline()), daemon=True)
        reader.start()
        try:
            done = -1
            while not lines and done < (done := progress()):
                reader.join(min(time_limit, threading.TIMEOUT_MAX))
        finally:
            is_late = not lines
            if is_late:  # also on Ctrl-C, since a late answer would be taken for the next call's
                stop(self._process)
                reader.join()
        if is_late:
            return None, Finished(None, self._log.take())
        if not lines[0].endswith(b"\n"):
            return None, Finished(self._process.wait() or 1, self._log.take())
        reply = msgspec.json.decode(lines[0], type=self._reply_type)
        return None if reply.status else reply, Finished(reply.status, self._log.take())
