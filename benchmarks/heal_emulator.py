"""Runs `fix --run` on Qualcomm's HTP emulator with the built-in defect rules switched off.

python -m benchmarks.heal_emulator [--runner] [--only NAME...] [MODEL[:INPUT=1x3x96x96]...]

Without models it takes known faults of the HTP, each buried in a larger network. --runner goes through a command,
with no target at all. --rules leaves the defect rules on.
"""

import argparse
import shlex
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from npufit.api.fixing import FixOptions
from npufit.api.healing import heal
from npufit.api.quantizing import quantize_graph
from npufit.cli.options import parse_shapes
from npufit.graph import load
from npufit.numerics.data.arrays import read_npz, write_npz
from npufit.numerics.samples import random_inputs
from npufit.rules.schema import Profile
from npufit.rules.target import Target, resolve
from npufit.toolchain.selection import open_toolchain
from tests.simulation.networks import network

_BACK = 'y = Resize<mode="linear">(a, "", "", whole)'
_NEAREST = (
    "c = Slice(x, origin, six, plane) "
    'a = Resize<coordinate_transformation_mode="{}", nearest_mode="{}">(c, "", "", odd) '
)
_CONSTANTS = {
    **{"halve": [1, 1, 0.5, 1], "origin": [0, 0], "six": [6, 6], "plane": [2, 3], "odd": [1, 8, 9, 4]},
    **{"uneven": [0, 0, 1, 2, 0, 0, 2, 1], "third": 3.0, "loud": 300.0},
}
BURIED = {
    "nearest-down": f'a = Resize(x, "", halve) {_BACK}',
    "nearest-floor": _NEAREST.format("half_pixel", "floor") + _BACK,
    "nearest-ceil": _NEAREST.format("align_corners", "ceil") + _BACK,
    "nearest-round": _NEAREST.format("asymmetric", "round_prefer_ceil") + _BACK,
    "ceil-pool": f"a = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x) {_BACK}",
    "gelu-like": "a = Div(x, third) c = Erf(a) d = Add(c, one) e = Mul(x, d) y = Mul(e, half)",
    "overflow": "a = Mul(x, loud) c = Mul(a, a) d = ReduceMean<axes=[1]>(c) e = Sqrt(d) y = Div(a, e)",
    "depthwise-crash": f"a = Conv<group=8, strides=[2,2], dilations=[2,2], pads=[2,2,2,2]>(x, wd) {_BACK}",
}


def buried():
    for name, block in BURIED.items():
        yield name, network([block], **_CONSTANTS), ()
    yield (
        "all-at-once",
        network([BURIED[name] for name in ("ceil-pool", "gelu-like", "nearest-down")], **_CONSTANTS),
        (),
    )
    # An edge Pad goes wrong only where it reads an input of the model.
    block = 'a = Pad<mode="edge">(side, uneven) c = Conv(a, w4to8) d = Resize<mode="linear">(c, "", "", whole) '
    weights = {"side": np.zeros((1, 4, 6, 8)), "w4to8": (8, 4, 1, 1)}
    yield "edge-pad", _with_input(network([f"{block} y = Add(x, d)"], **_CONSTANTS, **weights), "side_1"), ()
    graph = _with_input(network(["y = Gather<axis=2>(x, order)"]), "order_1")
    samples = [random_inputs(graph, seed) | {"order_1": np.arange(-6, 6)} for seed in range(4)]
    yield "quantised-gather", quantize_graph(graph, resolve("sm8650"), samples, fix=False)[0], samples


def _with_input(graph, name):
    weights = {key: weight for key, weight in graph.weights.items() if key != name}
    return graph.copy(inputs=graph.inputs | {name: graph.type(name)}, weights=weights)


def serve(model, inputs, outputs):
    """What --runner starts: the same emulator, behind a command that tells nothing but the outputs."""
    with closing(open_toolchain(resolve("sm8650"))) as toolchain:
        outcome = toolchain(load(model), read_npz(Path(inputs)))
    if outcome.status != "ok":
        sys.exit(outcome.message)
    write_npz(Path(outputs), outcome.outputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--runner", action="store_true")
    parser.add_argument("--rules", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(*options.serve)
    command = f"{shlex.quote(sys.executable)} -m benchmarks.heal_emulator --serve {{model}} {{inputs}} {{outputs}}"
    profiles = [] if options.rules else [Profile(disable=["qnn-defect-*"])]
    target = Target() if options.runner else resolve("sm8650", profiles=profiles)
    given = (text.split(":") for text in options.models)
    cases = ((Path(path).stem, load(path, parse_shapes(tuple(shapes))), ()) for path, *shapes in given)
    for name, graph, samples in cases if options.models else buried():
        if options.only and name not in options.only:
            continue
        started, tell = time.monotonic(), print if options.verbose else lambda _: None
        runner = command if options.runner else None
        _, result = heal(graph, target, FixOptions(max_calls=15, runner=runner, tell=tell), samples)
        errors = [max((one.error for one in side.outputs), default=np.inf) for side in (result.before, result.after)]
        cures = ", ".join(dict.fromkeys("+".join(one.chain) for one in result.rewrites))
        verdict, seconds = "confirmed" if result.confirmed else "NOT CONFIRMED", time.monotonic() - started
        print(f"{name}: {verdict}, {result.calls} calls, {seconds:.0f} s, {errors[0]:.2%} to {errors[1]:.2%}; {cures}")
        for fault in result.faults:
            tried = fault.tried if options.verbose else ""
            print("   ", fault.status, fault.kind, fault.ops, fault.nodes[:3], fault.message[:100], tried, flush=True)
    return None


if __name__ == "__main__":
    main()
