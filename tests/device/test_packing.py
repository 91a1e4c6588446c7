import numpy as np
import pytest

from npufit.device.packing import Packer, run_packed
from npufit.device.piece import Piece
from npufit.device.session import Session
from npufit.graph.packing import Pack
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.toolchain.interface import Outcome
from tests.simulation.device import StandIn
from tests.simulation.faults import Planted, fallback
from tests.support import graph

BRANCHING = """(float[2] x, bool c) => (float[2] y) {
    y = If(c) <then_branch = a () => (float[2] t) { t = Add(x, w) },
               else_branch = b () => (float[2] e) { e = Neg(x) }> }"""


def test_pieces_with_the_same_names_keep_their_own_results():
    pieces = [graph(BRANCHING, w=[1.0, 2.0]), graph("(float[2] x) => (y) { y = Mul(x, w) }", w=[3.0, 4.0])] * 2
    feeds = [random_inputs(piece, seed) for seed, piece in enumerate(pieces)]
    pack = Pack(pieces)
    outputs = run(pack.graph, pack.joined(feeds))
    for index, piece in enumerate(pieces):
        np.testing.assert_array_equal(pack.share(index, outputs)["y"], run(piece, feeds[index])["y"])


def pieces_of(*ops, opset=13):
    """Each has another width, counted from 1."""
    models = (graph(f"(float[1,{at + 1}] x) => (y) {{ [it] y = {op}(x) }}", opset) for at, op in enumerate(ops))
    return [Piece(model, random_inputs(model)) for model in models]


def crash_at(width):
    return Planted("Abs", "crash", lambda op: op.output.size == width)


def failed(session, pieces, **options):
    outcomes = dict(run_packed(session, [pieces], "", **options))
    assert len(outcomes) == len(pieces)
    return [at + 1 for at, piece in enumerate(pieces) if outcomes[piece].status != "ok"]


def test_one_call_gives_each_piece_its_outcome_in_its_own_names():
    session, pieces = Session(StandIn(fallback("Neg"), places=True)), pieces_of("Abs", "Neg")
    outcomes = dict(run_packed(session, [pieces], ""))
    assert session.calls == 1 and [one.placement for one in outcomes.values()] == [{"it": "npu"}, {"it": "cpu"}]
    for piece, outcome in outcomes.items():
        np.testing.assert_array_equal(outcome.outputs["y"], piece.expected["y"])


def test_groups_and_opsets_never_share_a_call():
    session, groups = Session(StandIn()), [pieces_of("Abs") + pieces_of("Abs", opset=11), pieces_of("Abs")]
    assert len(list(run_packed(session, groups, ""))) == session.calls == 3


def test_the_rest_is_blamed_without_a_call_when_one_half_passes():
    session = Session(StandIn(crash_at(16)))
    assert failed(session, pieces_of(*["Abs"] * 16)) == [16]
    assert session.calls == 6  # all, then 8, 4, 2 and 1 that pass, then the culprit alone


@pytest.mark.parametrize("widths", [[1], [2, 3], [1, 5, 8], list(range(1, 9))])
def test_just_the_culprits_fail(widths):
    assert failed(Session(StandIn(*map(crash_at, widths))), pieces_of(*["Abs"] * 8)) == widths


@pytest.mark.parametrize("message", ["no kernel for Cos", "cannot build {node}"])
def test_the_message_leads_straight_to_the_culprit(message):
    class Telling(StandIn):
        def _call(self, model, *arguments):
            names = [node.name for node in model.nodes if node.op == "Cos"]
            return Outcome("crash", message.format(node=names[0])) if names else super()._call(model, *arguments)

    session = Session(Telling())
    assert failed(session, pieces_of(*["Abs"] * 10, "Cos", *["Neg"] * 10)) == [11]
    assert session.calls == 3


def test_pieces_that_fail_only_together_all_pass_in_smaller_packs():
    assert failed(Session(StandIn(most_inputs=5)), pieces_of(*["Abs"] * 40)) == []
    packer = Packer(Session(StandIn(most_inputs=5)), most_pieces=8)
    list(packer.run(pieces_of(*["Abs"] * 8), ""))
    assert packer.size == 5


def test_no_call_is_spent_beyond_the_limit_or_on_what_is_no_longer_wanted():
    pieces = pieces_of(*["Abs"] * 16)
    for session, most_calls in ((Session(StandIn(crash_at(16))), 2), (Session(StandIn(crash_at(16)), limit=2), 9)):
        assert len(list(run_packed(session, [pieces], "", most_calls=most_calls))) == 8 and session.calls == 2
    session, answered = Session(StandIn(crash_at(16))), []
    for piece, _ in run_packed(session, [pieces], "", is_wanted=lambda _: not answered):
        answered.append(piece)
    assert session.calls == 2
