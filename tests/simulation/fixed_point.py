"""A calibrated number format for the simulated device, and its traces in TIDL's file format. It is not TI's arithmetic.

It folds BatchNormalization into Conv, fuses activations, rounds weights and activations, calibrates on other frames
than the one it runs, saturates, and looks activations up in a table.
"""

import math
from dataclasses import dataclass

import numpy as np

from npufit.graph import Node
from tests.simulation.device import StandIn
from tests.simulation.number_formats import ACTIVATIONS_TO_FUSE, WEIGHTED, NumberFormat

_LOOKED_UP = ("Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Erf", "Exp")


@dataclass(frozen=True)
class Settings:
    power_of_two: bool = True
    per_channel: bool = False
    truncates: bool = False
    percentile: float = 100.0  # of the magnitudes that calibration makes room for
    name_fields: int = 6
    raw: bool = False  # .y files in place of floats
    subgraphs: int = 1
    bits: int = 8
    asymmetric: bool = False  # with a zero point for each tensor

    @classmethod
    def drawn(cls, random, **fixed):
        return cls(
            power_of_two=bool(random.integers(2)) and not fixed.get("asymmetric"),
            per_channel=bool(random.integers(2)),
            truncates=random.random() < 0.2,
            percentile=float(random.choice([100, 100, 99.99])),
            name_fields=int(random.choice([3, 4, 6])),
            subgraphs=int(random.integers(1, 4)),
            **fixed,
        )


class FixedPoint(NumberFormat):
    def __init__(self, graph, settings, calibration):
        self.graph, self.settings = graph, settings
        self.layers = self._fuse()  # the name of each layer's result to its nodes
        self.grids = {}
        self.weight_codes = 127 if settings.bits == 8 else 4095  # also the length of a table
        self._folded = {
            nodes[0]: nodes[1] for nodes in self.layers.values() if nodes[1:] and nodes[1].op == "BatchNormalization"
        }
        seen = [self.traces(feeds) for feeds in calibration]
        for name in seen[0]:
            values = np.concatenate([tensors[name].reshape(-1) for tensors in seen])
            if values.dtype == np.float32 and values.size:
                self.grids[name] = self._calibrated(values)

    def traces(self, feeds, *faults):
        """The tensors that the device stores: its inputs, and the results of its layers."""
        tensors = StandIn(*faults, noise=self).tensors(self.graph, feeds)
        results = (name for nodes in self.layers.values() for name in nodes[-1].outputs if name)
        return {name: tensors[name] for name in (*feeds, *results)}

    def input(self, name, values):
        return self._stored(name, values)

    def result(self, graph, node, name, values):
        return self._stored(name, values)

    def operands(self, graph, node, arguments):
        first, *rest = arguments
        if norm := self._folded.get(node):
            gain, bias, mean, variance = map(graph.value, norm.inputs[1:])
            gain = gain / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
            weight = rest[0] * gain.reshape(-1, *[1] * (rest[0].ndim - 1))
            return [first, self._weights(weight), ((rest[1] if rest[1:] else 0) - mean) * gain + bias]
        if node.op in WEIGHTED and node.inputs[1] in graph.constants:
            return [first, self._weights(rest[0]), *rest[1:]]
        if node.op in _LOOKED_UP and self.grids:
            entry = np.float32(np.abs(first).max() / self.weight_codes or 1)
            return [np.rint(first / entry) * entry, *rest]
        return arguments

    def run(self, graph, node, arguments):
        if node in self._folded.values():
            return arguments[:1]
        if len(arguments) > len(node.inputs) and node.op == "Conv":  # folding has given it a bias
            node = Node.make(node.name, "Conv", ["x", "w", "b"], node.outputs, node.attributes)
        return super().run(graph, node, arguments)

    def write(self, tensors, folder):
        names = [name for name in tensors if name in self.grids]
        for subgraph, part in enumerate(np.array_split(np.array(names, object), self.settings.subgraphs)):
            rows = []
            for data_id, name in enumerate(part):
                values, (step, lowest, _) = tensors[name], self.grids[name]
                *outer, height, width = (1,) * (6 - values.ndim) + values.shape
                fields = {
                    3: f"{math.prod(outer):05d}",
                    4: f"{math.prod(outer[:3]):05d}_{outer[3]:05d}",
                    6: "{:04d}_{:04d}_{:05d}_{:05d}".format(*outer),
                }[self.settings.name_fields]
                stem = f"tidl_trace_subgraph_{subgraph}_{data_id:04d}_{fields}_{width:05d}x{height:05d}"
                if self.settings.raw:
                    codes = np.rint(values / step).astype(np.int32) - (lowest if self.settings.asymmetric else 0)
                    codes.astype(f"<u{self.settings.bits // 8}").tofile(folder / f"{stem}.y")
                else:
                    values.tofile(folder / f"{stem}_float.bin")
                suffix = "_netFormat" if name in self.graph.inputs or name in self.graph.output_set else ""
                rows.append(f"{data_id} {data_id} {name}{suffix} \n")
            (folder / f"subgraph_{subgraph}_tidl_net.bin.layer_info.txt").write_text("".join(rows))

    def _fuse(self):
        graph, layers = self.graph, {}
        for node in (node for node in graph.nodes if not graph.is_constant(node)):
            source = node.inputs[0]
            head = layers.get(source, [node])[0]
            is_private = len(graph.consumers(source)) == 1 and source not in graph.output_set
            is_folded = node.op == "BatchNormalization" and layers.get(source) == [head] and head.op == "Conv"
            is_fused = node.op in ACTIVATIONS_TO_FUSE and head.op in ("Conv", "Gemm", "Add", "BatchNormalization")
            layers[node.outputs[0]] = [*(layers.pop(source) if is_private and (is_folded or is_fused) else []), node]
        return layers

    def _calibrated(self, values):
        """The step, and the lowest and the highest multiple of it."""
        count, share = 2**self.settings.bits, self.settings.percentile
        if self.settings.asymmetric:
            low, high = min(np.percentile(values, 100 - share), 0), max(np.percentile(values, share), 0)
            step = self._step(high - low, count - 1)
            return step, round(low / step), round(low / step) + count - 1
        codes = (0, count - 1) if values.min() >= 0 else (-count // 2, count // 2 - 1)
        return self._step(np.percentile(np.abs(values), share) or 1.0, codes[1]), *codes

    def _step(self, reach, codes):
        step = np.maximum(reach, 1e-12) / codes
        return np.float32(2.0 ** np.ceil(np.log2(step)) if self.settings.power_of_two else step)

    def _weights(self, weight):
        if not self.grids:
            return weight.astype(np.float32)
        axes = tuple(range(1, weight.ndim)) if self.settings.per_channel else None
        step = self._step(np.abs(weight).max(axes, keepdims=True), self.weight_codes)
        return (np.rint(weight / step) * step).astype(np.float32)

    def _stored(self, name, values):
        if name not in self.grids:
            return values
        step, low, high = self.grids[name]
        codes = np.floor(values / step + 1e-3) if self.settings.truncates else np.rint(values / step)
        return np.asarray(np.clip(codes, low, high) * step, np.float32)
