"""The parent's end of the worker: one request at a time, under a time limit."""

import json
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any

import msgspec

from npufit.errors import ToolchainError, first_line
from npufit.toolchain.capture import Capture
from npufit.toolchain.process import Finished, started, stop

_SCRIPT = Path(__file__).with_name("worker.py")
_START_SECONDS = 120.0


class Group(msgspec.Struct):
    on_npu: bool
    nodes: list[tuple[str, str]]  # name and operator, after ONNX Runtime's own changes


class Reply(msgspec.Struct):
    version: str = ""
    status: int = 0  # of a fork that died instead of answering
    error: str | None = None
    groups: list[Group] | None = None  # None when the model did not load


class Child:
    def __init__(self) -> None:
        resources = ExitStack()
        self.close = weakref.finalize(self, resources.close)
        self._log = resources.enter_context(closing(Capture()))
        command = [sys.executable, "-P", str(_SCRIPT)]  # -P keeps the script's own folder off the import path
        self._process = resources.enter_context(started(command, stdin=PIPE, stdout=PIPE, stderr=self._log.stream))
        resources.enter_context(suppress(BrokenPipeError))  # from a request that a dead worker never read
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            resources.enter_context(pipe)
        greeting, finished = self._wait(_START_SECONDS)
        if greeting is None or greeting.error:
            self.close()
            failure = finished.failure(_START_SECONDS)
            cause = failure.message if failure else first_line(str(greeting and greeting.error))
            raise ToolchainError(f"The QNN provider does not start ({cause}). Reinstall it: pip install 'npufit[qnn]'.")
        self.version = greeting.version

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(
        self, request: dict[str, Any], time_limit: float, progress: Callable[[], int] = int
    ) -> tuple[Reply | None, Finished]:
        """The reply, or None when the worker died or hung; `Finished` then says which.

        The time limit starts again whenever `progress` has grown within it.
        """
        assert self._process.stdin
        with suppress(OSError):  # a dead worker shows itself by not answering
            self._process.stdin.write(json.dumps(request).encode() + b"\n")  # ASCII, whatever its locale
            self._process.stdin.flush()
        answer = self._wait(time_limit, progress)
        if not self.is_alive or not hasattr(os, "fork"):  # without forks, a worker serves a single request
            self.close()
        return answer

    def _wait(self, time_limit: float, progress: Callable[[], int] = int) -> tuple[Reply | None, Finished]:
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
        reply = msgspec.json.decode(lines[0], type=Reply)
        return None if reply.status else reply, Finished(reply.status, self._log.take())
