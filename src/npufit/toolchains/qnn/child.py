"""The parent's end of the worker: one request at a time, under a time limit."""

import os
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from npufit.errors import ToolchainError, first_line
from npufit.toolchains.process import MAX_LOG_BYTES, Finished, start, stop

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
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (lives as long as the process)
        # -P keeps the script's own folder off the import path.
        command = [sys.executable, "-P", str(_SCRIPT)]
        self._process = start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self.close = weakref.finalize(self, _release, self._process, self._log)
        greeting, finished = self._wait(_START_SECONDS)
        if greeting is None or greeting.error:
            self.close()
            failure = finished.failure(_START_SECONDS)
            cause = failure.message if failure else first_line(greeting.error or "" if greeting else "it ended")
            raise ToolchainError(f"The QNN provider does not start ({cause}). Reinstall it: pip install 'npufit[qnn]'.")
        self.version = greeting.version

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: dict[str, Any], time_limit: float) -> tuple[Reply | None, Finished]:
        """The reply, or None when the worker died or hung; `Finished` then says which."""
        assert self._process.stdin
        self._log.seek(0)  # the worker shares this position
        self._log.truncate()
        with suppress(OSError):  # a dead worker shows itself by not answering
            self._process.stdin.write(msgspec.json.encode(request | {"time_limit": time_limit}) + b"\n")
            self._process.stdin.flush()
        answer = self._wait(time_limit)
        if not hasattr(os, "fork"):  # the worker then serves a single request
            self.close()
        return answer

    def _wait(self, time_limit: float) -> tuple[Reply | None, Finished]:
        replies, lines = self._process.stdout, list[bytes]()
        assert replies
        reader = threading.Thread(target=lambda: lines.append(replies.readline()), daemon=True)
        reader.start()
        try:
            reader.join(min(time_limit, threading.TIMEOUT_MAX))
        finally:
            is_late = reader.is_alive()
            if is_late:  # also on Ctrl-C, since a late answer would be taken for the next call's
                stop(self._process)
                reader.join()
        if is_late:
            return None, Finished(None, self._read_log())
        if not lines[0].endswith(b"\n"):
            return None, Finished(self._process.wait() or 1, self._read_log())
        reply = msgspec.json.decode(lines[0], type=Reply)
        return None if reply.status else reply, Finished(reply.status, self._read_log())

    def _read_log(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - MAX_LOG_BYTES))
        return self._log.read().decode(errors="replace")


def _release(process: "subprocess.Popen[bytes]", log: Any) -> None:
    if process.poll() is None:
        stop(process)
    for stream in filter(None, (process.stdin, process.stdout, log)):
        with suppress(OSError):
            stream.close()
