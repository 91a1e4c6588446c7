"""Times npufit beside the tools that users would pick instead, in turn, as whole processes.

    python -m venv PEERS && PEERS/bin/pip install onnxruntime onnxslim polygraphy sympy colored
    python benchmarks/peers.py PEERS/bin model.onnx 'other.onnx;input=1x20' vit

A model may be followed by input shapes. `vit` builds a 350 MB transformer with random weights. Linux and macOS only.
`--target` may be repeated. Run `python -m compileall src` first, as pip does for the peers.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import onnx

from npufit.graph import load
from npufit.numerics.samples import random_inputs

NPUFIT = (sys.executable, "-m", "npufit")
# The reference itself stands in for a device, so that both tools pay for two runs and for comparing every layer.
CPU_RUNNER = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
numpy.savez(sys.argv[3], *onnxruntime.InferenceSession(sys.argv[1], options).run(None, dict(numpy.load(sys.argv[2]))))
"""


def measure(commands: list[list[str]], repeats: int) -> tuple[float, float] | None:
    """The least CPU seconds, and the peak megabytes, of commands that run one after another. None when one fails."""
    best, peak = float("inf"), 0.0
    for _ in range(repeats):
        seconds = 0.0
        for command in commands:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            child = subprocess.Popen(command, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}, **quiet)
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
            # These two exit with 1 when they have found something, as they do on a model with random operators.
            may_find = command[: len(NPUFIT)] == [*NPUFIT] or "--load-outputs" in command
            if child.returncode not in ((0, 1) if may_find else (0,)):
                return None
            seconds += usage.ru_utime + usage.ru_stime
            peak = max(peak, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
        best = min(best, seconds)
    return best, peak


def jobs(peers: Path, model: str, shapes: list[str], scratch: Path) -> dict[str, tuple[list, list]]:
    ours = [model, *(f"--shape={shape}" for shape in shapes)]
    sizes = [shape.rpartition("=")[::2] for shape in shapes]
    # onnxslim's own random integers are no valid token types, so it gets our samples.
    in_child(f"write_samples({model!r}, {sizes!r}, {str(scratch)!r})")
    for_slim = [f"{name}:{scratch / f'{index}.npy'}" for index, (name, _) in enumerate(sizes)]
    for_slim = for_slim and ["--model-check-inputs", *for_slim]
    for_poly = ["--input-shapes", *(f"{name}:[{size.replace('x', ',')}]" for name, size in sizes)] if sizes else []
    polygraphy = [str(peers / "polygraphy"), "run", model, "--onnxrt", "--onnx-outputs", "mark", "all", *for_poly]
    saved, output = str(scratch / "layers.json"), str(scratch / "out.onnx")
    runner = f"{sys.executable} {scratch / 'runner.py'} {{model}} {{inputs}} {{outputs}}"
    return {
        "check": (
            [[*NPUFIT, "check", *ours]],
            [[str(peers / "python"), "-m", "onnxruntime.tools.check_onnx_model_mobile_usability", model]],
        ),
        "fix": (
            [[*NPUFIT, "fix", *ours, "-o", output]],
            [[str(peers / "onnxslim"), model, str(scratch / "slim.onnx"), "--model-check", *for_slim]],
        ),
        "compare": (
            [[*NPUFIT, "compare", *ours, "--runner", runner]],
            [[*polygraphy, "--save-outputs", saved], [*polygraphy, "--load-outputs", saved]],
        ),
    }


def in_child(call: str) -> None:
    """Linux counts this process's own peak memory into that of every later child, so it must stay small."""
    subprocess.run([sys.executable, "-c", f"import peers; peers.{call}"], cwd=Path(__file__).parent, check=True)


def write_samples(model: str, sizes: list[tuple[str, str]], folder: str) -> None:
    samples = random_inputs(load(model, {name: [*map(int, size.split("x"))] for name, size in sizes}))
    for index, (name, _) in enumerate(sizes):
        np.save(Path(folder, f"{index}.npy"), samples[name])


def write_transformer(path: str, blocks: int = 12, tokens: int = 197, width: int = 768, heads: int = 12) -> None:
    random, lines = np.random.default_rng(0), []
    weights = {"apart": np.array([1, tokens, heads, -1]), "joined": np.array([1, tokens, width])}
    weights |= {name: np.float32(value) for name, value in (("root", 2**0.5), ("one", 1), ("half", 0.5), ("eight", 8))}

    def node(op: str, *inputs: str | tuple[int, ...]) -> str:
        names = []
        for one in inputs:
            names.append(one if isinstance(one, str) else f"w{len(weights)}")
            if not isinstance(one, str):
                weights[names[-1]] = random.standard_normal(one, np.float32) / np.float32(one[0] ** 0.5)
        lines.append(f"t{len(lines)} = {op}({', '.join(names)})")
        return f"t{len(lines) - 1}"

    def dense(x: str, rows: int, columns: int) -> str:
        return node("Add", node("MatMul", x, (rows, columns)), (columns,))

    x = "x"
    for _ in range(blocks):
        normal = node("LayerNormalization", x, (width,), (width,))
        query, key, value = (
            node(f"Transpose<perm={perm}>", node("Reshape", dense(normal, width, width), "apart"))
            for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        mixed = node("MatMul", node("Softmax", node("Div", node("MatMul", query, key), "eight")), value)
        x = node("Add", x, dense(node("Reshape", node("Transpose<perm=[0,2,1,3]>", mixed), "joined"), width, width))
        wide = dense(node("LayerNormalization", x, (width,), (width,)), width, 4 * width)
        gelu = node("Mul", node("Mul", wide, node("Add", node("Erf", node("Div", wide, "root")), "one")), "half")
        x = node("Add", x, dense(gelu, 4 * width, width))
    kind = f"float[1,{tokens},{width}]"
    text = f'<ir_version: 8, opset_import: ["" : 17]> vit ({kind} x) => ({kind} {x}) {{ {" ".join(lines)} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    onnx.save(model, path)


@click.command(help=__doc__)
@click.argument("peers", type=click.Path(exists=True, path_type=Path))
@click.argument("models", nargs=-1, required=True)
@click.option("--target", "targets", multiple=True, default=["-t tda4vh --sdk 10.1"], show_default=True)
@click.option("--only", multiple=True, type=click.Choice(["check", "fix", "compare"]))
@click.option("--repeats", default=2, show_default=True)
def main(peers: Path, models: tuple[str, ...], targets: tuple[str, ...], only: tuple[str, ...], repeats: int) -> None:
    print("| Model | Job | Target | npufit: CPU s / MB | Peer: CPU s / MB | Time | Memory |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "runner.py").write_text(CPU_RUNNER)
        for entry in models:
            model, *shapes = entry.split(";")
            model = str(Path(model).absolute()) if model != "vit" else model
            if model == "vit":
                model = str(scratch / "vit.onnx")
                in_child(f"write_transformer({model!r})")
            for job, (commands, of_peer) in jobs(peers, model, shapes, scratch).items():
                if only and job not in only:
                    continue
                theirs = measure(of_peer, repeats)
                for target in ("",) if job == "compare" else targets:
                    ours = measure([[*command, *target.split()] for command in commands], repeats)
                    cells = [f"{one[0]:.1f} / {one[1]:,.0f}" if one else "fails" for one in (ours, theirs)]
                    ratios = [f"{a / b:.2f}x" for a, b in zip(ours, theirs)] if ours and theirs else ["", ""]
                    print("|", " | ".join([Path(model).stem, job, target, *cells, *ratios]), "|", flush=True)


if __name__ == "__main__":
    main()
