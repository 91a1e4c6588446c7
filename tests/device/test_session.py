from contextlib import nullcontext

import numpy as np
import pytest

from npufit.api.request import Request
from npufit.device.answers import AnswerFolder
from npufit.device.piece import Piece
from npufit.device.session import OutOfCallsError, Session, control_model
from npufit.errors import ToolchainError
from npufit.numerics.samples import random_inputs
from npufit.rules.target import Target
from tests.simulation.device import StandIn
from tests.simulation.faults import Planted, abort
from tests.support import graph

FULL, SHORTEST = 600, 20  # time limits


def piece(op):
    model = graph(f"(float[1,4] x) => (y) {{ y = {op}(x) }}")
    return Piece(model, random_inputs(model))


ABS, SIN, COS = map(piece, ("Abs", "Sin", "Cos"))
SAMPLES = [random_inputs(ABS.graph, seed) for seed in range(3)]


class Timed(StandIn):
    """Hangs on Sin, and notes the time limit of each call."""

    def __init__(self):
        super().__init__(Planted("Sin", "hang"))
        self.limits = []

    def _call(self, *arguments):
        self.limits.append(self.time_limit)
        return super()._call(*arguments)


def remembering(device, folder, identity=""):
    return Session(device, answers=AnswerFolder(folder / "answers", identity))


def test_one_model_on_many_samples_is_one_call_of_the_limit():
    session = Session(StandIn(), limit=1)
    assert len(list(session.run(ABS.graph, SAMPLES, ""))) == 3
    assert (session.calls, session.extra_calls, session.left) == (1, 2, 0)
    with pytest.raises(OutOfCallsError):
        session.try_piece(ABS, "")


def test_nothing_is_asked_twice_and_a_resumed_run_counts_alike(tmp_path):
    for real_calls, resumed in ((3, 0), (0, 1)):
        session = remembering(device := StandIn(), tmp_path)
        for _ in range(2):
            for feeds, outcome in zip(SAMPLES, session.run(ABS.graph, SAMPLES, ""), strict=True):
                np.testing.assert_array_equal(outcome.outputs["y"], np.abs(feeds["x"]))
        assert (device.calls, session.calls, session.resumed_calls) == (real_calls, 1, resumed)


def test_a_run_that_was_interrupted_among_its_samples_goes_on_with_the_rest(tmp_path):
    next(remembering(StandIn(), tmp_path).run(ABS.graph, SAMPLES, ""))
    session = remembering(device := StandIn(), tmp_path)
    assert len(list(session.run(ABS.graph, SAMPLES, ""))) == 3
    assert (device.calls, session.calls, session.resumed_calls) == (2, 1, 0)


@pytest.mark.parametrize("change", ["identity", "version", "damage"])
def test_an_answer_that_may_not_hold_is_asked_again(tmp_path, change):
    earlier, later = StandIn(), StandIn()
    earlier.version, later.version = "1", "2" if change == "version" else "1"
    remembering(earlier, tmp_path).try_piece(ABS, "")
    if change == "damage":
        next(tmp_path.glob("answers/*.outputs.npz")).write_bytes(b"PK")
    remembering(later, tmp_path, "other" if change == "identity" else "").try_piece(ABS, "")
    assert later.calls == 1


def test_good_calls_shorten_the_time_limit_of_pieces_unless_one_was_given():
    for adapts, limit in ((True, SHORTEST), (False, FULL)):
        session = Session(device := Timed(), adapts_time_limit=adapts)
        session.try_piece(ABS, "")
        session.try_piece(SIN, "")
        assert device.limits == [FULL, limit] and device.time_limit == FULL


def test_other_models_get_the_full_limit_unless_they_ask_for_the_short_one():
    session = Session(device := Timed())
    session.run_one(ABS.graph, ABS.feeds, "")
    session.run_one(SIN.graph, SIN.feeds, "")
    session.run_one(COS.graph, COS.feeds, "", is_patient=False)
    session.run_one(COS.graph, COS.feeds, "")
    assert device.limits == [FULL, FULL, SHORTEST, FULL]


def test_a_time_out_under_a_short_limit_never_answers_a_patient_call(tmp_path):
    session = remembering(device := Timed(), tmp_path)
    session.try_piece(ABS, "")
    for is_patient in (False, False, True, True):
        session.try_piece(SIN, "", is_patient=is_patient)
    assert device.limits == [FULL, SHORTEST, FULL]


def test_a_resumed_run_knows_how_long_good_calls_took(tmp_path):
    remembering(Timed(), tmp_path).try_piece(ABS, "")
    session = remembering(device := Timed(), tmp_path)
    session.try_piece(ABS, "")
    session.try_piece(SIN, "")
    assert device.limits == [SHORTEST]


def test_a_toolchain_that_breaks_on_a_piece_has_crashed_only_if_it_worked_before():
    class Mute(StandIn):
        def _call(self, model, *arguments):
            if model.nodes[0].op == "Cos":
                raise ToolchainError("The runner wrote no outputs.")
            return super()._call(model, *arguments)

    session = Session(Mute())
    with pytest.raises(ToolchainError):
        session.try_piece(COS, "")
    session.try_piece(ABS, "")
    assert session.try_piece(COS, "").status == "crash"


@pytest.mark.parametrize(("failing", "is_alive"), [("Cos", True), ("*", False)])
def test_failures_are_kept_only_if_a_control_passes_after_them(tmp_path, failing, is_alive):
    session = remembering(device := StandIn(), tmp_path)
    session.try_piece(ABS, "")
    device.faults = [abort(failing)]
    session.try_piece(COS, "")
    with nullcontext() if is_alive else pytest.raises(ToolchainError, match="stopped working"):
        session.require_working_toolchain([control_model({"Cos"}, 13)])
    assert len(list(tmp_path.glob("answers/*.json"))) == 1 + is_alive


def test_a_request_keeps_answers_only_after_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setattr("npufit.toolchain.selection.open_toolchain", lambda *_: StandIn())

    def resumed_calls(*, is_interrupted=True, restart=False, **options):
        with (
            pytest.raises(KeyboardInterrupt) if is_interrupted else nullcontext(),
            Request(**{"runner": "board"} | options).session(Target(), answers=tmp_path / "a", restart=restart) as run,
        ):
            run.try_piece(ABS, "")
            if is_interrupted:
                raise KeyboardInterrupt
        return run.resumed_calls

    assert [resumed_calls(), resumed_calls(), resumed_calls(restart=True)] == [0, 1, 0]
    assert resumed_calls(runner="other") == resumed_calls(firmware="2") == 0
    assert resumed_calls(firmware="2", is_interrupted=False) == 1 and not list(tmp_path.iterdir())
