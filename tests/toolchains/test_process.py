"""Outside programs: what their failure is called, and that none of them outlives its call."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from npufit.toolchain.process import Finished, run_process

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and sessions")
# Starts a sleeper in the way given, and leaves its id in the file `pid`.
PARENT = """
import os, pathlib, subprocess, time
sleeper = subprocess.Popen(["sleep", "60"], {how})
pathlib.Path("draft").write_text(str(sleeper.pid))
os.rename("draft", "pid")
{then}
"""


def parent(how="", then="time.sleep(60)"):
    return [sys.executable, "-S", "-c", PARENT.format(how=how, then=then)]


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def has_ended(folder):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int((folder / "pid").read_text())).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (
            "\x1b[31merror: Resize needs even rows\x1b[0m\r\nFAILED\r\nmake: *** [all] Error 1\r\n",
            "error: Resize needs",
        ),
        ("error: no such layer\nusing the default settings\n", "error: no such layer"),
        ("Traceback (most recent call last):\n  raise KeyError(name) from error\nKeyError: 3\n", "KeyError: 3"),
        ("warning: all is lost\n", "warning: all is lost"),
        ("", "exit status 2"),
    ],
)
def test_a_failure_is_called_by_the_line_that_says_why(log, message):
    assert Finished(2, log).failure(1).message.startswith(message)


@posix_only
@pytest.mark.parametrize("how", ["", "process_group=0"])
def test_what_a_program_leaves_running_ends_with_it(tmp_path, how):
    assert run_process(parent(how, then=""), 60, folder=tmp_path).status == 0
    assert soon(lambda: has_ended(tmp_path))


@posix_only
@pytest.mark.parametrize("how", ["", "process_group=0", "start_new_session=True"])
def test_ctrl_c_ends_a_grandchild_wherever_it_went(tmp_path, ctrl_c, how):
    with pytest.raises(KeyboardInterrupt):
        run_process(parent(how, then=f"os.kill(os.getppid(), {ctrl_c:d}); time.sleep(60)"), 60, folder=tmp_path)
    assert soon(lambda: has_ended(tmp_path))


@posix_only
def test_a_program_that_runs_out_of_time_may_clean_up():
    finished = run_process(["sh", "-c", "trap 'echo tidied; exit' TERM; sleep 60 & wait"], 0.5)
    assert (finished.status, "tidied" in finished.log) == (None, True)


@posix_only
def test_nothing_outlives_us_when_we_are_killed(tmp_path):
    script = f"from npufit.toolchain.process import run_process; run_process({parent()!r}, 60)"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as ours:
        assert soon((tmp_path / "pid").exists)
        ours.kill()
    assert soon(lambda: has_ended(tmp_path))


@posix_only
def test_ctrl_c_while_a_child_starts(monkeypatch, ctrl_c):
    children, real = [], subprocess.Popen

    def interrupted(*arguments, **options):
        children.append(real(*arguments, **options))
        signal.raise_signal(ctrl_c)
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_process(["sleep", "5"], 5)
    assert children[0].returncode == -signal.SIGTERM


@pytest.fixture
def ctrl_c():
    """A signal that acts like it, since a background job ignores SIGINT itself."""
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    yield signal.SIGUSR1
    signal.signal(signal.SIGUSR1, earlier)
