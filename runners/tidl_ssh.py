#!/usr/bin/env python3
"""An npufit runner for a TI board over ssh. Start it with the interpreter that has TI's ONNX Runtime.

    npufit compare model.onnx -t tda4vm --runner 'TI_PYTHON tidl_ssh.py root@BOARD {model} {inputs} {outputs}'

It compiles and calibrates on this PC, which needs SOC, TIDL_TOOLS_PATH and LD_LIBRARY_PATH as for TI's examples, and
runs the artifacts on the board. Add `--placement {placement}` to report where each node runs. Copy it and change what
your board needs. It has met only stand-ins for ssh and TI's ONNX Runtime.
"""

import argparse
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

NOT_SET_UP = 3
# Compiles on the PC and runs on the board: only the provider and its options differ.
SESSION = """
import json, sys
import numpy as np
import onnxruntime

provider, options = sys.argv[1], json.loads(sys.argv[2])
settings = onnxruntime.SessionOptions()
settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
if provider in onnxruntime.get_available_providers():
    providers = [provider, "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession("model.onnx", settings, providers=providers, provider_options=[options, {}])
if provider not in onnxruntime.get_available_providers() or provider not in session.get_providers():
    print("This ONNX Runtime has no working " + provider, file=sys.stderr)
    sys.exit(3)
session.disable_fallback()  # the CPU's perfect results must not pass for the NPU's
np.savez("outputs.npz", *session.run(None, dict(np.load("inputs.npz"))))
"""


def compile_model(folder, bits):
    (folder / "artifacts").mkdir()
    options = {
        "tidl_tools_path": os.environ.get("TIDL_TOOLS_PATH", ""),
        "artifacts_folder": str(folder / "artifacts"),
        "tensor_bits": bits,
        "accuracy_level": 0,
        "advanced_options:calibration_frames": 1,
        "advanced_options:calibration_iterations": 1,
        "advanced_options:add_data_convert_ops": 3,
    }
    command = [sys.executable, "-c", SESSION, "TIDLCompilationProvider", json.dumps(options)]
    compiled = subprocess.run(command, cwd=folder)
    # 10.0 crashes on its way out, after everything is written.
    if compiled.returncode >= 0 or not (folder / "outputs.npz").exists():
        compiled.check_returncode()


def placement(artifacts):
    """allowedNode.txt lists each subgraph's node indices after their count, and graphvizInfo.txt names them."""
    numbers = [int(word) for word in (artifacts / "allowedNode.txt").read_text().split()][1:]
    offloaded = set()
    while numbers:
        offloaded.update(numbers[1 : 1 + numbers[0]])
        del numbers[: 1 + numbers[0]]
    rows = [line.split() for line in (artifacts / "tempDir/graphvizInfo.txt").read_text().splitlines()]
    named = (row for row in rows if row[3:4] == ["outputAdjNodes"])
    return {row[1]: "npu" if int(row[0]) in offloaded else "cpu" for row in named}


def run_on_board(board, folder):
    """One connection: the files go in as a tar archive, and outputs.npz comes back. Nothing stays on the board."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in ("model.onnx", "inputs.npz", "artifacts"):
            tar.add(folder / name, name, filter=lambda entry: None if "tempDir" in entry.name else entry)
    options = json.dumps({"artifacts_folder": "artifacts", "tidl_tools_path": ""})
    script = (
        'folder=$(mktemp -d) && trap \'rm -rf "$folder"\' EXIT && cd "$folder" && tar xf - && TIDL_RT_ONNX_VARDIM=1 '
        f"python3 -c {shlex.quote(SESSION)} TIDLExecutionProvider {shlex.quote(options)} >&2 && cat outputs.npz"
    )
    command = ["ssh", "-o", "BatchMode=yes", "--", board, script]
    return subprocess.run(command, input=archive.getvalue(), stdout=subprocess.PIPE, check=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("board", help="user@host, or a name from ~/.ssh/config")
    for name in ("model", "inputs", "outputs", "--placement"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--bits", type=int, choices=(8, 16), default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(arguments.model, folder / "model.onnx")
        shutil.copy(arguments.inputs, folder / "inputs.npz")
        compile_model(folder, arguments.bits)
        if arguments.placement and (folder / "artifacts/tempDir/graphvizInfo.txt").exists():
            arguments.placement.write_text(json.dumps(placement(folder / "artifacts")))
        arguments.outputs.write_bytes(run_on_board(arguments.board, folder))


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        # ssh ends with 255 when it cannot connect. That is not the model's fault, so leave npufit no outputs to read.
        is_unreachable = error.cmd[0] == "ssh" and error.returncode == 255
        sys.exit(0 if is_unreachable or error.returncode == NOT_SET_UP else 1)
