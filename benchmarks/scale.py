"""Shows whether time and memory grow linearly with a model's nodes, and that weights above 2 GiB stay on the disk.

    python -m benchmarks.scale                                   every graph and command, at 5,000 and 50,000 nodes
    python -m benchmarks.scale -g rewritten -c fix -n 1000 -n 4000
    python -m benchmarks.scale --big                             needs 5 GB of free disk

Figures are CPU seconds and peak megabytes of whole processes. Linux and macOS only.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

SHAPE = [1, 8, 4, 4]
TI, ST = ["-t", "tda4vh", "--sdk", "9.2"], ["-t", "stm32n6"]
# Each graph repeats one block, which reads `last` (or the input x) and writes `next`. # is the block's number.
BLOCKS = {
    "chain": (TI, "c# = Conv(last, kernel) next = Relu(c#)"),
    "fan-out": (TI, "c# = Conv(x, kernel) next = Add(last, c#)"),
    "fallbacks": (TI, "c# = Conv(last, kernel) next = Round(c#)"),
    "rewritten": (TI, "c# = Conv(last, kernel) n# = Neg(c#) next = Relu(n#)"),
    "rewritten-fan-out": (TI, "n# = Neg(x) c# = Conv(n#, kernel) next = Add(last, c#)"),
    "qdq": (ST, "r# = Sigmoid(last) q# = QuantizeLinear(r#, scale, zero) next = DequantizeLinear(q#, scale, zero)"),
    "rewritten-qdq": (
        ST,
        "r# = Neg(last) q# = QuantizeLinear(r#, scale, zero) next = DequantizeLinear(q#, scale, zero)",
    ),
}
COMMANDS = ("check", "fix", "split", "compare")
_BIG_WIDTH, _BIG_LAYERS = 8192, 9  # 2.25 GiB of float32


def write_graph(kind: str, nodes: int, folder: Path) -> None:
    """The model, its input, and every tensor as the reference computes it, which stands in for a device's traces."""
    import numpy as np
    import onnx

    from npufit.graph import load
    from npufit.numerics.data.arrays import write_npz
    from npufit.numerics.reference import run
    from npufit.numerics.samples import random_inputs

    block = BLOCKS[kind][1]
    count = nodes // block.count("=")
    start = "q = QuantizeLinear(x, scale, zero) t0 = DequantizeLinear(q, scale, zero)" if "qdq" in kind else ""
    lines = [start or "t0 = Relu(x)"]
    lines += [block.replace("#", str(i)).replace("last", f"t{i}").replace("next", f"t{i + 1}") for i in range(count)]
    signature = f"(float{SHAPE} x) => (float{SHAPE} t{count})"
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["" : 13]> g {signature} {{ {" ".join(lines)} }}')
    kernel = np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1) * (-1 if kind == "rewritten" else 1)
    weights = {"kernel": kernel, "scale": np.float32(1 / 32), "zero": np.int8(0)}
    used = {name: array for name, array in weights.items() if name in block}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in used.items())
    onnx.save(model, folder / "model.onnx")
    graph = load(model)
    feeds = random_inputs(graph)
    write_npz(folder / "inputs.npz", feeds)
    write_npz(folder / "traces.npz", run(graph, feeds, [op.output.name for op in graph.ops()]))


def write_big(folder: Path) -> None:
    import numpy as np
    import onnx

    lines = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(_BIG_LAYERS))
    signature = f"(float[1,{_BIG_WIDTH}] t0) => (float[1,{_BIG_WIDTH}] y)"
    body = f"{lines} y = Neg(t{_BIG_LAYERS})"
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["" : 13]> g {signature} {{ {body} }}')
    weight = np.random.default_rng(0).standard_normal((_BIG_WIDTH, _BIG_WIDTH), np.float32) / _BIG_WIDTH**0.5
    with (folder / "weights.bin").open("wb") as stream:
        for layer in range(_BIG_LAYERS):
            tensor = model.graph.initializer.add(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=weight.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", "weights.bin"), ("offset", stream.tell()), ("length", weight.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            stream.write(weight.data)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def apart(function, *arguments) -> None:
    """In a process of its own, since a child's peak memory starts from its parent's."""
    process = multiprocessing.Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise click.ClickException("The model could not be built.")


def measure(folder: Path, *arguments: str) -> str:
    command = [sys.executable, "-m", "npufit", *arguments]
    child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return f"{usage.ru_utime + usage.ru_stime:7.1f} s {peak:6.0f} MB  exit {child.returncode}"


@click.command(help=__doc__)
@click.option("-g", "graphs", type=click.Choice(list(BLOCKS)), multiple=True, default=list(BLOCKS))
@click.option("-c", "commands", type=click.Choice(COMMANDS), multiple=True, default=COMMANDS)
@click.option("-n", "sizes", type=int, multiple=True, default=(5_000, 50_000))
@click.option("--big", is_flag=True)
def main(graphs: tuple[str, ...], commands: tuple[str, ...], sizes: tuple[int, ...], big: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if big:
            apart(write_big, folder)
            print("check          ", measure(folder, "check", "model.onnx", *TI))
            print("fix            ", measure(folder, "fix", "model.onnx", *TI, "-o", "fixed.onnx"))
            print("check the fixed", measure(folder, "check", "fixed.onnx", *TI))
            print({file.name: file.stat().st_size for file in sorted(folder.iterdir())})
            return
        for kind in graphs:
            target = BLOCKS[kind][0]
            options = {
                "check": target,
                "fix": [*target, "-o", "fixed.onnx"],
                "split": [*target, "--at", "t100", "-o", "parts"],
                "compare": ["--traces", "traces.npz", "--inputs", "inputs.npz"],
            }
            for nodes in sizes:
                apart(write_graph, kind, nodes, folder)
                for command in commands:
                    figures = measure(folder, command, "model.onnx", *options[command])
                    print(f"{kind:18}{nodes:7,} nodes  {command:8}{figures}", flush=True)


if __name__ == "__main__":
    main()
