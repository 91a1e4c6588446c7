"""`compare --run` goes on after an interruption, from answers in the user's cache."""

import os
import time

import numpy as np
import pytest

import npufit
from npufit.graph import to_proto
from npufit.toolchain import selection
from npufit.toolchain.interface import Outcome
from tests.simulation.device import StandIn
from tests.simulation.faults import at_nodes
from tests.simulation.networks import net


class Device(StandIn):
    """Its fused swish is wrong, which takes three calls to find."""

    def __init__(self, interrupted_at=None, fails_at=None):
        super().__init__(
            *at_nodes({"swish": lambda values: np.roll(values, 1, -1)}, ["gate", "swish"]), noise="float16"
        )
        self.interrupted_at, self.fails_at = interrupted_at, fails_at

    def _call(self, *arguments):
        if self.calls == self.interrupted_at:
            raise KeyboardInterrupt
        return Outcome("crash", "no route to the board") if self.calls == self.fails_at else super()._call(*arguments)


@pytest.fixture
def compare(monkeypatch):
    def run(device, runner="board", **options):
        monkeypatch.setattr(selection, "open_toolchain", lambda *_: device)
        result = npufit.compare(to_proto(net()), runner=runner, **options)
        assert ([culprit.nodes for culprit in result.culprits], result.toolchain_calls) == ([["gate", "swish"]], 3)
        return result

    return run


@pytest.fixture
def interrupted(compare, user_cache):
    """The folder of a run that had made two calls."""
    with pytest.raises(KeyboardInterrupt):
        compare(Device(interrupted_at=3))
    (folder,) = (user_cache / "npufit/answers").iterdir()
    return folder


def test_an_interrupted_run_resumes_and_a_finished_one_does_not(compare, interrupted):
    assert os.name == "nt" or interrupted.stat().st_mode & 0o077 == 0
    for resumed in (2, 0):
        device, lines = Device(), []
        result = compare(device, tell=lines.append)
        assert device.calls == 3 - resumed
        assert sum("(answered before the interruption; --restart asks again)" in line for line in lines) == resumed
        assert any("interrupted run" in note for note in result.notes) == bool(resumed)
        assert not interrupted.exists()


def test_restart_asks_again(compare, interrupted):
    compare(device := Device(), restart=True)
    assert device.calls == 3


def test_another_runner_neither_uses_the_answers_nor_deletes_them(compare, interrupted):
    compare(device := Device(), runner="another board")
    assert (device.calls, interrupted.exists()) == (3, True)


@pytest.mark.parametrize("runner", ["board", "another board"])
def test_answers_of_over_a_day_are_deleted_by_any_run(compare, interrupted, runner):
    (interrupted.parent / "notes").mkdir()
    for path in (next(interrupted.iterdir()), interrupted.parent / "notes"):
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    compare(device := Device(), runner=runner)
    assert (device.calls, [path.name for path in interrupted.parent.iterdir()]) == (3, ["notes"])


def test_a_failure_before_the_interruption_is_asked_again(compare):
    with pytest.raises(KeyboardInterrupt):
        compare(Device(fails_at=2, interrupted_at=3))
    compare(device := Device())
    assert device.calls == 2


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(compare, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    compare(Device())
