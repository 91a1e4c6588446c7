"""A SYNTHETIC fixed-point device that writes traces in TIDL's format. It is our own model of such a device, not TI's.

It folds BatchNormalization into Conv, fuses activations, rounds weights and activations, calibrates on other frames
than the one it runs, saturates, and looks activations up in a table. It shares no code with npufit's noise model.
"""

import math
from dataclasses import dataclass

import numpy as np

from npufit.graph.constants import run_node

FAULTS = (
    *("zeros", "constant", "saturated", "independent", "region", "repeat", "row", "border", "shift"),
    *("gain", "bias", "nan", "attribute"),
)
# The diagnosis codes that name each fault rightly.
CODES = {
    "zeros": {"all-zeros"},
    "constant": {"constant"},
    "saturated": {"saturated"},
    "independent": {"input-independent", "unrelated"},
    "region": {"region-zeroed"},
    "repeat": {"region-repeated"},
    "row": {"region-zeroed", "region-repeated", "region-wrong", "border"},
    "border": {"border"},
    "shift": {"shifted"},
    "gain": {"gain"},
    "bias": {"bias"},
    "nan": {"nan"},
    "attribute": {"attribute-ignored"},
}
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


def frame(graph, random):
    """Inputs that are smooth with sharp edges, as pictures are. White noise would make a shift too easy to see."""
    feeds = {}
    for name, known in graph.inputs.items():
        values = random.random(known.shape) * 0.25
        for cell in (4, 16) if len(known.shape) == 4 else ():
            coarse = random.random([math.ceil(size / cell) if size > 4 else size for size in known.shape])
            for axis, size in enumerate(known.shape):
                coarse = coarse.take(np.arange(size) // cell if size > 4 else range(size), axis)
            values += coarse * 0.375
        feeds[name] = (values * 2 - 1).astype(known.dtype)
    return feeds


class Device:
    def __init__(self, graph, settings, calibration):
        self.graph, self.settings = graph, settings
        self.layers = self._fuse()  # the name of each layer's result to its nodes
        self.grids = {}
        self.weight_codes = 127 if settings.bits == 8 else 4095  # also the length of a table
        seen = [self.run(feeds) for feeds in calibration]
        for name in seen[0]:
            values = np.concatenate([tensors[name].reshape(-1) for tensors in seen])
            if values.dtype == np.float32 and values.size:
                self.grids[name] = self._calibrated(values)

    def run(self, feeds, fault=None):
        """All the tensors that it stores. `fault` is a layer's result and a function that spoils it."""
        tensors = {name: self._stored(name, value) for name, value in feeds.items()}
        for name, nodes in self.layers.items():
            values = self.compute(nodes, tensors)
            if fault and fault[0] == name:
                values[name] = fault[1](values[name], tensors).astype(np.float32)
            tensors.update({key: self._stored(key, values[key]) for key in nodes[-1].outputs if key})
        return tensors

    def compute(self, nodes, tensors):
        graph, values = self.graph, {}
        for node in nodes:
            given = [
                None
                if not name
                else graph.value(name)
                if name in graph.constants
                else values.get(name, tensors.get(name))
                for name in node.inputs
            ]
            if node.op == "BatchNormalization" and node is not nodes[0]:
                values[node.outputs[0]] = given[0]
                continue
            if node.op == "Conv" and len(nodes) > 1 and nodes[1].op == "BatchNormalization":
                gain, bias, mean, variance = map(graph.value, nodes[1].inputs[1:])
                gain = gain / np.sqrt(variance + nodes[1].attributes.get("epsilon", 1e-5))
                weight = given[1] * gain.reshape(-1, *[1] * (given[1].ndim - 1))
                given = [given[0], weight, ((given[2] if len(given) > 2 else 0) - mean) * gain + bias]
                node = type(node).make(node.name, "Conv", ["x", "w", "b"], node.outputs, node.attributes)
                given[1] = self._weights(given[1])
            elif node.op in ("Conv", "ConvTranspose", "Gemm", "MatMul") and node.inputs[1] in graph.constants:
                given[1] = self._weights(given[1])
            elif node.op in _LOOKED_UP and self.grids:
                entry = np.float32(np.abs(given[0]).max() / self.weight_codes or 1)
                given[0] = np.rint(given[0] / entry) * entry
            values.update(zip(filter(None, node.outputs), run_node(node, given, graph.opsets)))
        return values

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
            is_fused = node.op in ("Relu", "Clip") and head.op in ("Conv", "Gemm", "Add", "BatchNormalization")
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


def spoiler(kind, device, name, random):
    """A function that plants `kind` in the layer that gives `name`, or None when it has no such attribute."""
    nodes = device.layers[name]
    if kind == "attribute":
        return _other_attribute(device, nodes, name)
    choice, place = random.integers(3), random.random()

    def spoil(values, tensors):
        wrong, height, width = values.copy(), *values.shape[-2:]
        row = 1 + int(place * (height - 2))
        if kind == "zeros":
            wrong[:] = 0
        elif kind == "constant":
            wrong[:] = values.max()
        elif kind == "saturated":
            wrong = np.clip(values, *np.array([-0.3, 0.3]) * np.abs(values).max())
        elif kind == "independent":
            wrong = device.run(frame(device.graph, np.random.default_rng(int(place * 1e6))))[name]
        elif kind == "region":
            wrong[..., height // 2 :, width // 2 if choice else 0 :] = 0
        elif kind == "repeat" and choice:
            wrong[..., height // 2 :, :] = values[..., height // 2 - 1 : height // 2, :]
        elif kind == "repeat":
            wrong[..., width // 2 :] = values[..., width // 2 - 1 : width // 2]
        elif kind == "row":
            wrong[..., row, :] = (0, values[..., row - 1, :], values[..., row, ::-1])[choice]
        elif kind == "border":
            wrong *= 2 / 3 if choice else 0
            wrong[..., 1:-1, 1:-1] = values[..., 1:-1, 1:-1]
        elif kind == "shift":
            wrong = np.roll(values, 1, -1 if choice else -2)
        elif kind == "gain":
            wrong *= 1.2 if choice else 0.8
        elif kind == "bias":
            wrong += 0.1 * np.abs(values).max()
        elif kind == "nan":
            wrong[..., row, :] = np.nan
        return wrong

    return spoil


def _other_attribute(device, nodes, name):
    head, attributes = nodes[0], nodes[0].attributes
    pads = attributes.get("pads", ())
    if head.op in ("Conv", "MaxPool") and len(pads) == 4 and 0 < 2 * pads[0] < attributes["kernel_shape"][0]:
        attributes["pads"] = (0, 0, pads[0] + pads[2], pads[1] + pads[3])
    elif head.op == "Resize":
        attributes["mode"] = "nearest" if attributes.get("mode") == "linear" else "linear"
    elif head.op == "Softmax":
        attributes["axis"] = 1 if attributes.get("axis") != 1 else -1
    else:
        return None
    other = type(head).make(head.name, head.op, head.inputs, head.outputs, attributes)
    return lambda values, tensors: device.compute([other, *nodes[1:]], tensors)[name]
