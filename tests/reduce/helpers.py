"""Faults that are planted in this process, so that a test costs no child processes."""

import subprocess
import sys

import onnx

from npufit.graph import to_proto
from npufit.numerics import reference
from npufit.reduction.faults import Fault, Observation, setup_of
from npufit.reduction.journal import Answer
from npufit.reduction.workflow import Options, reduce
from npufit.toolchain.seam import Outcome, Toolchain
from tests import support


class Planted(Fault):
    """`test(candidate)` gives a false value when healthy, and else True or the message to fail with."""

    identity, advice = "planted", ""

    def __init__(self, test, *, sees_inputs=False, must_run=True):
        super().__init__()
        self.test, self.sees_inputs, self.must_run, self.seen = test, sees_inputs, must_run, []

    def observe(self, candidate, first):
        onnx.checker.check_model(to_proto(candidate.graph), full_check=True)
        assert candidate.expected is not None or not self.must_run, "every candidate must run"
        result = self.test(candidate)
        self.seen.append(candidate.digest)
        if not result:
            return Observation(Answer("gone"))
        return Observation(
            self._failure("check", "exit status 1", result if isinstance(result, str) else "", candidate, first)
        )

    def setup(self, target):
        return setup_of(target, "check")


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


def reduced(graph, test, folder, *, feeds=None, sees_inputs=False, must_run=True, **options):
    fault = Planted(test, sees_inputs=sees_inputs, must_run=must_run)
    return reduce(
        graph, fault, folder, samples=[feeds] if feeds else [], options=Options(**{"shrink": False} | options)
    )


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
