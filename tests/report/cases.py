"""Models for the tests of reports and of the API."""

import numpy as np
import onnx

from npufit.examples import build, find
from npufit.graph import save
from npufit.numerics.samples import random_inputs
from tests.simulation.device import tensors_of
from tests.simulation.networks import net
from tests.simulation.number_formats import eight_bit

GATE = ("-t", "tda4vh", "--sdk", "9.2")
GATE_RULE = "tidl-channel-gate-broadcast"


def example(name="tda4vh_gate"):
    return build(find(name)[1])


def saved(folder, name="tda4vh_gate"):
    onnx.save(example(name), folder / f"{name}.onnx")
    return folder / f"{name}.onnx"


def faulty_node(proto):
    """The gate's Mul."""
    return next(node for node in proto.graph.node if node.op_type == "Mul")


def traced(folder):
    """Arguments of `compare` for a device whose depthwise Conv gives zeros."""
    feeds = random_inputs(net())
    save(net(), folder / "net.onnx")
    np.savez(folder / "in.npz", **feeds)
    np.savez(folder / "traces.npz", **tensors_of(net(), feeds, eight_bit, depthwise=np.zeros_like))
    return [
        folder / "net.onnx",
        "--inputs",
        folder / "in.npz",
        "--traces",
        folder / "traces.npz",
        "-o",
        folder / "maps",
    ]
