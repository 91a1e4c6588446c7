"""Faults that are planted in this process, so that a test costs no child processes."""

import subprocess
import sys

import onnx

from npufit.api.reducing import ReduceOptions, reduce_on
from npufit.device.piece import Piece
from npufit.graph import to_proto
from npufit.numerics import reference
from npufit.reduction.checks import UserCheck
from npufit.toolchain.interface import Outcome, Toolchain
from tests import support


class Planted(UserCheck):
    """`test(candidate)` gives a false value when healthy, and else True or the message to fail with."""

    name = "check"

    def __init__(self, test, *, sees_inputs=False, must_run=True):
        super().__init__()
        self.test, self.reads_inputs, self.must_run, self.seen = test, sees_inputs, must_run, []

    def _call(self, graph, feeds, scratch, dump_layers):
        candidate = Piece(graph, feeds)
        onnx.checker.check_model(to_proto(candidate.graph), full_check=True)
        assert candidate.expected is not None or not self.must_run, "every candidate must run"
        result = self.test(candidate)
        self.seen.append(candidate.digest)
        if not result:
            return Outcome("ok")
        return Outcome("crash", exit_status=1, log=result if isinstance(result, str) else "")


class Device(Toolchain):
    """Runs the reference, except that `spoil(graph)` may give an outcome or another graph to run."""

    name, platform, float_precision = "test", "emulator", "float32"

    def __init__(self, spoil):
        super().__init__()
        self.spoil = spoil

    def _call(self, graph, feeds, scratch, dump_layers):
        spoiled = self.spoil(graph) or graph
        return spoiled if isinstance(spoiled, Outcome) else Outcome("ok", outputs=reference.run(spoiled, feeds))


def script(folder, *arguments):
    return subprocess.run([sys.executable, folder / "repro.py", *arguments], capture_output=True, text=True)


def has(*names):
    return lambda candidate: all(candidate.graph.node(name) for name in names)


def has_type(op):
    return lambda candidate: any(node.op == op for node in candidate.graph.nodes)


def reduce(graph, toolchain, folder, *, samples=(), **keywords):
    """The command, for a graph and a toolchain that are at hand already."""
    options = ReduceOptions(output=folder, **keywords)
    options.graph, options.samples, options.data_files = graph, list(samples), list(graph.source.files)
    return reduce_on(toolchain, options)


def reduced(graph, test, folder, *, feeds=None, sees_inputs=False, must_run=True, **options):
    fault = Planted(test, sees_inputs=sees_inputs, must_run=must_run)
    return reduce(graph, fault, folder, samples=[feeds] if feeds else [], **{"shrink": False} | options)


def kept(result):
    return [node.name for node in result.operators]


def network(blocks=6):
    """Residual blocks conv0, relu0, add0, ... and then a pool."""
    lines = [
        f"[conv{at}] c{at} = Conv <pads=[1,1,1,1]> (t{at}, w{at}, b{at}) [relu{at}] r{at} = Relu(c{at}) "
        f"[add{at}] t{at + 1} = Add(t{at}, r{at})"
        for at in range(blocks)
    ]
    pool = f"[pool] y = AveragePool <kernel_shape=[3,3], strides=[2,2], ceil_mode=1> (t{blocks})"
    weights = {f"w{at}": (6, 6, 3, 3) for at in range(blocks)} | {f"b{at}": (6,) for at in range(blocks)}
    return support.model(f"(float[1,6,10,12] t0) => (float[1,6,5,6] y) {{ {' '.join(lines)} {pool} }}", **weights)
