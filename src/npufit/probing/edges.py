"""Moves a case away from the edges of its model.

A toolchain may merge a change of layout at an input or output into its own conversion, which runs on the CPU, and yet
run the same operator on the NPU within a model. Nearly all such operators of real models stand within.
"""

from msgspec.structs import replace

from npufit.device.piece import Piece
from npufit.graph import Graph, Node
from npufit.graph.op_types import RELABELS
from npufit.probing.case import Case
from npufit.probing.result import CaseVerdict
from npufit.toolchain.interface import Outcome

_LAYOUTS = RELABELS | {"Transpose"}


def may_be_due_to_an_edge(case: Case, verdict: CaseVerdict) -> bool:
    on_cpu = {op.type for op, placement in zip(case.ops, verdict.placements) if placement == "cpu"}
    is_float = all(array.dtype.kind == "f" for array in case.feeds.values())
    return verdict.status == "fallback" and on_cpu <= _LAYOUTS and is_float


def within_a_model(case: Case) -> Piece:
    """The case with a Relu before each input and after each output."""
    graph = case.graph
    ends = [name for name in graph.outputs if (dtype := graph.type(name).dtype) is not None and dtype.kind == "f"]
    before = [Node.make(f"{name}_before", "Relu", [f"{name}_outer"], [name]) for name in graph.inputs]
    after = [Node.make(f"{name}_after", "Relu", [name], [f"{name}_outer"]) for name in ends]
    inputs = {f"{name}_outer": known for name, known in graph.inputs.items()}
    outputs = [f"{name}_outer" if name in ends else name for name in graph.outputs]
    whole = Graph([*before, *graph.nodes, *after], inputs, outputs, graph.weights, graph.opsets)
    return Piece(whole, {f"{name}_outer": array for name, array in case.feeds.items()})


def placed_within(case: Case, verdict: CaseVerdict, outcome: Outcome) -> CaseVerdict:
    """`outcome` is that of `within_a_model`, whose numbers are not judged."""
    placements = tuple((outcome.placement or {}).get(op.name, "unknown") for op in case.ops)
    if {"cpu", "unknown"}.intersection(placements) or set(placements) == {"folded"}:
        return verdict
    detail = "It runs on the CPU at the edge of a model, but not within one."
    return replace(verdict, status="unclear", detail=detail, placements=placements, shows_8_bits=None)
