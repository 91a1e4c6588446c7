"""Which of a runner's arrays is which output, and what is kept of all that a program prints."""

import os
import sys
import tracemalloc

import pytest

from npufit.errors import ToolchainError
from npufit.toolchain import process
from npufit.toolchain.process import run_process
from npufit.toolchain.runner import match_outputs
from npufit.toolchain.worker import Reply, Worker
from tests.support import graph

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX tools")
TWO = graph('(float[2] x) => ("head/a", output_1) { inner = Abs(x) "head/a" = Relu(inner) output_1 = Neg(inner) }')
PLAIN = graph("(float[2] x) => (a, b) { inner = Abs(x) a = Relu(inner) b = Neg(inner) }")


@pytest.mark.parametrize(
    ("subject", "keys", "matched"),
    [
        (TWO, ["debug", "output_1", "head/a"], ["head/a", "output_1"]),
        (TWO, ["output_1", "head_a"], ["head_a", "output_1"]),
        (TWO, ["output_1", "arr_0"], ["arr_0", "output_1"]),
        (PLAIN, ["second", "first"], ["second", "first"]),
        (PLAIN, ["out10", "out9"], ["out9", "out10"]),
    ],
)
def test_outputs_go_by_name_or_else_by_position(subject, keys, matched):
    assert list(match_outputs(subject, {key: key for key in keys}).values()) == matched


@pytest.mark.parametrize(
    ("subject", "keys"),
    [
        (PLAIN, ["a", "debug"]),
        (PLAIN, ["a"]),
        (PLAIN, ["x", "other"]),
        (PLAIN, ["other", "inner"]),
        (TWO, ["output_1", "output_2"]),
    ],
)
def test_an_array_of_another_name_never_stands_in(subject, keys):
    with pytest.raises(ToolchainError, match=r"no output|none is called"):
        match_outputs(subject, dict.fromkeys(keys))


def test_a_long_log_keeps_its_start_and_its_end_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(process, "KEPT_BYTES", 1000)
    tracemalloc.start()
    log = run_process([sys.executable, "-S", "-c", "print('first' + 'x' * 20_000_000, end='last')"], 60).log
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert log == f"first{'x' * 995}\n[... 19998009 bytes left out ...]\n{'x' * 996}last"
    assert peak < 2_000_000


@posix_only
def test_a_program_that_prints_without_end_runs_out_of_time():
    finished = run_process(["yes"], 0.3)
    assert finished.status is None
    assert len(finished.log) < 2 * process.KEPT_BYTES + 100


def test_a_worker_that_prints_without_end_runs_out_of_time(tmp_path, monkeypatch):
    script = tmp_path / "worker.py"
    script.write_text("import sys\nprint('{}', flush=True)\ninput()\nwhile True: sys.stderr.write('x' * 9999)", "utf-8")
    monkeypatch.setattr(process, "KEPT_BYTES", 1000)
    reply, finished = Worker([sys.executable, script], Reply, "It", "").ask({"folder": "\udcc3"}, 1)
    assert (reply, finished.status, "left out" in finished.log, len(finished.log) < 2100) == (None, None, True, True)


@posix_only
def test_a_daemon_that_holds_the_pipe_does_not_hold_us():
    script = "import subprocess; print(subprocess.Popen(['sleep', '30'], start_new_session=True).pid)"
    daemon = int(run_process([sys.executable, "-S", "-c", script], 20).log)
    os.kill(daemon, 0)  # raises if we waited for it to end
    os.kill(daemon, 15)
