"""A device that npufit has never heard of: ONNX Runtime, node by node, with a number format and planted faults."""

import json
import shlex
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from npufit.graph import load
from npufit.numerics.data.arrays import read_npz
from npufit.numerics.runs import arguments_of
from npufit.numerics.samples import random_inputs
from npufit.toolchain.interface import Outcome, Toolchain
from tests.simulation.faults import Planted, at_nodes
from tests.simulation.number_formats import exact, number_format

_ROOT = str(Path(__file__).parents[2])
_START = f"import sys; sys.path.insert(0, {_ROOT!r}); from tests.simulation.device import main; main(*sys.argv[1:])"
RUNNER = shlex.join([sys.executable, "-c", _START]) + " {model} {inputs} {outputs} {placement}"


class StandIn(Toolchain):
    name, platform = "stand-in", "runner"

    def __init__(
        self, *faults, noise=None, places=False, prepare=exact, most_inputs=None, most_outputs=None, most_on_npu=None
    ):
        """`noise` is a number format, its name, or a function that rounds. `prepare` changes the input `x`."""
        super().__init__()
        self.faults, self.numbers, self.places, self.prepare = faults, number_format(noise), places, prepare
        self.most_inputs, self.most_outputs, self.most_on_npu = (
            limit or sys.maxsize for limit in (most_inputs, most_outputs, most_on_npu)
        )

    def tensors(self, graph, feeds):
        """Every tensor, the inputs included."""
        numbers, faults = self.numbers, self._faults_in(graph)
        values = {name: numbers.input(name, np.asarray(array)) for name, array in feeds.items()}
        for node in (node for node in graph.nodes if not graph.is_constant(node)):
            arguments, run = (
                numbers.operands(graph, node, arguments_of(graph, node, values)),
                partial(numbers.run, graph),
            )
            spoiling = (fault for fault in faults.get(node, ()) if fault.changes_values)
            results = (
                fault.spoil(graph, node, arguments, run) if (fault := next(spoiling, None)) else run(node, arguments)
            )
            for name, result in zip(filter(None, node.outputs), results):
                values[name] = numbers.result(graph, node, name, result)
        return values

    def _faults_in(self, graph):
        return {op.node: found for op in graph.ops() if (found := [one for one in self.faults if one.strikes(op)])}

    def _call(self, graph, feeds, scratch, dump_layers):
        effects = {node: [fault.effect for fault in found] for node, found in self._faults_in(graph).items()}
        is_too_wide = len(graph.inputs) > self.most_inputs or len(graph.outputs) > self.most_outputs
        if is_too_wide or any("crash" in found for found in effects.values()):
            return Outcome("crash", "Aborted (signal 6)", 6)
        if any("hang" in found for found in effects.values()):
            return Outcome("timeout", "no answer")
        values = self.tensors(graph, {name: self.prepare(one) if name == "x" else one for name, one in feeds.items()})
        outputs = {name: graph.value(name) if name in graph.constants else values[name] for name in graph.outputs}
        on_cpu = {op.node for op in list(graph.ops())[self.most_on_npu :]}
        on_cpu.update(node for node, found in effects.items() if "cpu" in found)
        placement = {node.name: "cpu" if node in on_cpu else "npu" for node in graph.nodes}
        return Outcome("ok", outputs=outputs, placement=placement if self.places else None)


def tensors_of(graph, feeds=None, noise=exact, **faults):
    """Every computed tensor. Each keyword names a node, and gives a function that spoils its result."""
    values = StandIn(*at_nodes(faults), noise=noise).tensors(graph, random_inputs(graph) if feeds is None else feeds)
    return {name: value for name, value in values.items() if name in graph.producers}


def main(model, inputs, outputs, placement=None):
    """Ignores the slope of LeakyRelu, hangs on Sin, aborts on Cos, leaves Abs to the CPU, and answers by position."""
    effects = {"LeakyRelu": {"alpha": None}, "Sin": "hang", "Cos": "crash", "Abs": "cpu"}
    device = StandIn(*(Planted(op, effect) for op, effect in effects.items()), noise="int8", places=True)
    outcome = device(load(model), read_npz(Path(inputs)))
    if outcome.status == "timeout":
        time.sleep(600)
    if outcome.status != "ok":
        sys.exit("fatal: no kernel")
    np.savez(outputs, *outcome.outputs.values())
    if placement:
        Path(placement).write_text(json.dumps(outcome.placement))
