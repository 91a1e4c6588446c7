"""`npufit reduce` beside `polygraphy debug reduce`: whole processes, the same models and the same check command.

    python benchmarks/reduce_peer.py MODELS_FOLDER --polygraphy PATH_TO_THE_PROGRAM

Install the peer in an environment of its own: pip install polygraphy onnx onnxruntime onnx-graphsurgeon
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import onnx

from npufit.graph import load, save

MODELS = {"fastestdet": {}, "ultraface_rfb320": {}}
# Counts the call, and fails while the model holds all the marked nodes.
CHECK = 'echo >> calls; model="$1"; shift; for mark in "$@"; do grep -q "$mark" "$model" || exit 0; done; exit 1\n'


def faults(graph):
    ops = list(graph.ops())
    counts = Counter(op.type for op in ops)
    convs = [op for op in ops if op.type == "Conv"]
    middle = convs[len(convs) // 2]
    return {
        "rare": [min(ops, key=lambda op: counts[op.type])],
        "one Conv": [middle],
        "near pair": [middle, middle.consumers[0]],
        "far pair": [convs[len(convs) // 5], convs[4 * len(convs) // 5]],
    }


def write_marked(graph, ops, path):
    marks = {op.name: f"PLANTED{index}" for index, op in enumerate(ops)}
    save(graph.copy(nodes=[replace(node, name=marks.get(node.name, node.name)) for node in graph.nodes]), path)
    return list(marks.values())


def measure(command, folder, result):
    """Calls, nodes left, CPU seconds with the check's own, and peak memory."""
    (folder / "calls").write_text("")
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    child = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status or not (folder / result).exists():
        return "failed"
    calls, nodes = len((folder / "calls").read_text()), len(onnx.load(folder / result).graph.node)
    return f"{calls} / {nodes} / {usage.ru_utime + usage.ru_stime:.1f} / {usage.ru_maxrss // 1024}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--polygraphy", type=Path, required=True)
    arguments = parser.parse_args()
    print("Calls / nodes left / CPU s / peak MB\n\n| Model | Fault | npufit | Polygraphy |\n|---|---|---|---|")
    for name, shapes in MODELS.items():
        graph = load(arguments.models / f"{name}.onnx", shapes)
        for kind, ops in faults(graph).items():
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                (folder / "check.sh").write_text(CHECK)
                marks = write_marked(graph, ops, folder / "in.onnx")
                ours = [sys.executable, "-m", "npufit", "reduce", "in.onnx", "--no-shrink", "-o", "ours"]
                ours += ["--check", " ".join(["sh check.sh {model}", *marks])]
                peer = [arguments.polygraphy.absolute(), "debug", "reduce", "in.onnx", "-o", "peer.onnx"]
                peer += ["--check", "sh", "check.sh", "polygraphy_debug.onnx", *marks]
                cells = measure(ours, folder, "ours/model.onnx"), measure(peer, folder, "peer.onnx")
            print(f"| {name} | {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
