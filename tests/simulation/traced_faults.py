"""Plants a fault in one layer of the fixed-point device, and has `compare` read its traces."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npufit.api.comparing import compare_traces
from npufit.comparison.traces import open_traces
from npufit.rules.target import Target
from tests.simulation.faults import Planted, at_nodes
from tests.simulation.fixed_point import FixedPoint, Settings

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
# A fault that changes no stored value by more than this many steps is within the device's own rounding.
VISIBLE_STEPS = 4


@dataclass
class Trial:
    kind: str  # "clean" when nothing was planted
    planted: list[str]
    culprits: list
    harness: list

    @property
    def is_found(self):
        blamed = [culprit.node in self.planted for culprit in self.culprits]
        return blamed == ([True] if self.planted else []) and not self.harness

    @property
    def is_named(self):
        return self.is_found and (not self.planted or self.culprits[0].code in CODES[self.kind])


def trials(graph, seed, kinds=("clean", *FAULTS), **settings):
    random = np.random.default_rng(seed)
    device = FixedPoint(graph, Settings.drawn(random, **settings), [frame(graph, random) for _ in range(3)])
    for kind in kinds:
        feeds = frame(graph, random)
        planted, tensors = [], device.traces(feeds)
        if kind != "clean":
            planted, tensors = _plant(kind, device, feeds, tensors, np.random.default_rng([seed, FAULTS.index(kind)]))
        if tensors is None or (device.settings.raw and kind == "nan"):
            continue
        with tempfile.TemporaryDirectory() as folder:
            device.write(tensors, Path(folder))
            result = compare_traces(graph, [feeds], open_traces(graph, Path(folder)), Target())
        yield Trial(kind, planted, result.culprits, result.harness), device.settings


def _plant(kind, device, feeds, healthy, random):
    """In a random layer with a picture of at least 4x4, among those where the fault changes anything."""
    names = [name for name in device.layers if name in device.grids and healthy[name].ndim == 4]
    for name in random.permutation([name for name in names if min(healthy[name].shape[-2:]) >= 4]):
        if fault := _fault(kind, device, name, random):
            tensors = device.traces(feeds, fault)
            if not np.abs(tensors[name] - healthy[name]).max() <= VISIBLE_STEPS * device.grids[name][0]:
                return [node.name for node in device.layers[name]], tensors
    return [], None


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


def _fault(kind, device, name, random):
    """A fault of that kind in the layer that gives `name`, or None when it has no such attribute."""
    nodes = device.layers[name]
    if kind == "attribute":
        return _other_attribute(nodes[0])
    choice, place = random.integers(3), random.random()

    def spoil(values):
        wrong, height, width = values.copy(), *values.shape[-2:]
        row = 1 + int(place * (height - 2))
        if kind == "zeros":
            wrong[:] = 0
        elif kind == "constant":
            wrong[:] = values.max()
        elif kind == "saturated":
            wrong = np.clip(values, *np.array([-0.3, 0.3]) * np.abs(values).max())
        elif kind == "independent":
            wrong = device.traces(frame(device.graph, np.random.default_rng(int(place * 1e6))))[name]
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

    return at_nodes({nodes[-1].name: spoil})[0]


def _other_attribute(head):
    attributes = head.attributes
    pads = attributes.get("pads", ())
    if head.op in ("Conv", "MaxPool") and len(pads) == 4 and 0 < 2 * pads[0] < attributes["kernel_shape"][0]:
        attributes["pads"] = (0, 0, pads[0] + pads[2], pads[1] + pads[3])
    elif head.op == "Resize":
        attributes["mode"] = "nearest" if attributes.get("mode") == "linear" else "linear"
    elif head.op == "Softmax":
        attributes["axis"] = 1 if attributes.get("axis") != 1 else -1
    else:
        return None
    return Planted("*", attributes, lambda op: op.name == head.name)
