"""A device that npufit has never heard of: ONNX Runtime with noise and a seeded fault. It also runs as a runner."""

import json
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from npufit.graph import Node, load
from npufit.numerics.data.arrays import read_npz
from npufit.numerics.runs import arguments_of, execute
from npufit.toolchain.seam import Outcome, Toolchain


@dataclass
class Fault:
    """`effect` is "crash", "hang", "cpu", "zeros", "skip" (the operator does nothing), or attributes to exchange."""

    op: str
    effect: object
    when: object = field(default=lambda op: True)

    def strikes(self, op):
        return self.op in (op.type, "*") and bool(self.when(op))


class StandIn(Toolchain):
    name, platform = "stand-in", "runner"

    def __init__(self, *faults, noise=None, places=False, most_inputs=None, most_on_npu=None):
        super().__init__()
        self.faults, self.noise, self.places = faults, noise, places
        self.most_inputs, self.most_on_npu = most_inputs, most_on_npu

    def _call(self, graph, feeds, scratch, dump_layers):
        effects = {op.node: fault.effect for op in graph.ops() for fault in self.faults if fault.strikes(op)}
        if "crash" in effects.values() or len(graph.inputs) > (self.most_inputs or np.inf):
            return Outcome("crash", "signal 6")
        if "hang" in effects.values():
            return Outcome("timeout", "no answer")
        values = {name: self._rounded(array) for name, array in feeds.items()}
        for node in graph.nodes:
            if not graph.is_constant(node):
                results = self._compute(graph, node, arguments_of(graph, node, values), effects.get(node))
                values.update(zip(filter(None, node.outputs), results))
        on_cpu = {op.node for op in list(graph.ops())[self.most_on_npu :]} if self.most_on_npu else set()
        placement = {
            node.name: "cpu" if effects.get(node) == "cpu" or node in on_cpu else "npu" for node in graph.nodes
        }
        outputs = {name: values[name] for name in graph.outputs}
        return Outcome("ok", outputs=outputs, placement=placement if self.places else None)

    def _compute(self, graph, node, arguments, effect):
        if self.noise == "power of two" and node.op in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            arguments = [arguments[0], self._rounded(arguments[1]), *arguments[2:]]
        results = execute(graph, node, arguments)
        if isinstance(effect, dict):
            attributes = {key: value for key, value in (node.attributes | effect).items() if value is not None}
            other = execute(graph, Node.make(node.name, node.op, node.inputs, node.outputs, attributes), arguments)
            results = [np.resize(one, right.shape) for one, right in zip(other, results)]
        elif effect in ("zeros", "skip"):
            results = [
                np.resize(arguments[0] if effect == "skip" else 0, one.shape).astype(one.dtype) for one in results
            ]
        # The last two kinds of noise come on top of a model's own quantisation.
        is_coded = node.op.endswith("uantizeLinear") or graph.op(node).is_quantized
        is_exact = is_coded and self.noise in ("int8", "float16")
        return results if is_exact else [self._rounded(result) for result in results]

    def _rounded(self, array):
        if array.dtype != np.float32 or self.noise is None:
            return array
        if self.noise == "float16":
            return array.astype(np.float16).astype(np.float32)
        step = np.float32(np.abs(array[np.isfinite(array)]).max(initial=0) / 127 or 1)
        if self.noise == "gaussian":
            return np.asarray(array + step * np.random.default_rng(array.size).standard_normal(array.shape, np.float32))
        if self.noise == "power of two":
            step = np.exp2(np.ceil(np.log2(step)))
        return np.asarray(np.rint(array / step) * step)


def main(model, inputs, outputs, placement=None):
    """Ignores the slope of LeakyRelu, hangs on Sin, aborts on Cos, leaves Abs to the CPU, and answers by position."""
    faults = Fault("LeakyRelu", {"alpha": None}), Fault("Sin", "hang"), Fault("Cos", "crash"), Fault("Abs", "cpu")
    outcome = StandIn(*faults, noise="int8", places=True)(load(model), read_npz(Path(inputs)))
    if outcome.status == "timeout":
        time.sleep(600)
    if outcome.status != "ok":
        sys.exit("fatal: no kernel")
    np.savez(outputs, *outcome.outputs.values())
    if placement:
        Path(placement).write_text(json.dumps(outcome.placement))


if __name__ == "__main__":
    main(*sys.argv[1:])
