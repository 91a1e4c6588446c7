#!/usr/bin/env python3
"""An npufit runner for a TI board over ssh. Start it with the interpreter that has TI's ONNX Runtime.

    npufit compare model.onnx -t tda4vm --runner 'TI_PYTHON tidl_ssh.py root@BOARD {model} {inputs} {outputs}'

It compiles and calibrates on this PC, which needs SOC, TIDL_TOOLS_PATH and LD_LIBRARY_PATH as for TI's examples, and
runs the artifacts on the board. Add `--placement {placement}` to report where each node runs. Copy it with board.py
and change what your board needs. It has met only stand-ins for ssh and TI's ONNX Runtime.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import board

# Compiles on the PC and runs on the board: only the provider and its options differ.
SESSION = """
import json, sys
try:
    import numpy as np
    import onnxruntime
except ImportError as error:
    print("This Python lacks a module: %s" % error, file=sys.stderr)
    sys.exit(3)

provider, options = sys.argv[1], json.loads(sys.argv[2])
settings = onnxruntime.SessionOptions()
if options.pop("optimization") == "none":
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
if provider in onnxruntime.get_available_providers():
    providers = [provider, "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession("model.onnx", settings, providers=providers, provider_options=[options, {}])
# A session that compiles lists the execution provider too.
if provider not in onnxruntime.get_available_providers() or "TIDLExecutionProvider" not in session.get_providers():
    print("This ONNX Runtime has no working " + provider, file=sys.stderr)
    sys.exit(3)
session.disable_fallback()  # the CPU's perfect results must not pass for the NPU's
np.savez("outputs.npz", *session.run(None, dict(np.load("inputs.npz"))))
"""


def compile_model(folder, bits, optimization):
    (folder / "artifacts").mkdir()
    tools = Path(os.environ.get("TIDL_TOOLS_PATH", "")).absolute()
    options = {
        "tidl_tools_path": str(tools),
        "artifacts_folder": "artifacts",
        "optimization": optimization,
        "tensor_bits": bits,
        "accuracy_level": 0,
        "advanced_options:calibration_frames": 1,
        "advanced_options:calibration_iterations": 1,
        "advanced_options:add_data_convert_ops": 3,
    }
    if b"DequantizeLinear" in (folder / "model.onnx").read_bytes():
        options["advanced_options:prequantized_model"] = 1
    command = [sys.executable, "-u", "-c", SESSION, "TIDLCompilationProvider", json.dumps(options)]
    compiled = subprocess.run(command, cwd=folder)
    if compiled.returncode not in (0, board.NOT_SET_UP):
        (tools / "tidl_model_import_onnx.so").stat()  # without it the provider crashes on any model
    # 10.0 crashes on its way out, after everything is written.
    if compiled.returncode >= 0 or not (folder / "outputs.npz").exists():
        compiled.check_returncode()


def placement(artifacts):
    """allowedNode.txt lists each subgraph's node indices after their count, and graphvizInfo.txt names them."""
    numbers = [int(word) for word in (artifacts / "allowedNode.txt").read_text("utf-8").split()][1:]
    offloaded = set()
    while numbers:
        offloaded.update(numbers[1 : 1 + numbers[0]])
        del numbers[: 1 + numbers[0]]
    rows = [
        line.split() for line in (artifacts / "tempDir/graphvizInfo.txt").read_text("utf-8", "replace").splitlines()
    ]
    named = (row for row in rows if row[3:4] == ["outputAdjNodes"])
    return {row[1]: "npu" if int(row[0]) in offloaded else "cpu" for row in named}


def run(arguments, scratch):
    if Path(arguments.model).suffix != ".onnx":
        print("This runner takes only ONNX. `npufit fix` writes the model so.", file=sys.stderr)
        sys.exit(0)  # without outputs, which says that the model is not at fault
    shutil.copy(arguments.model, scratch / "model.onnx")
    shutil.copy(arguments.inputs, scratch / "inputs.npz")
    compile_model(scratch, arguments.bits, arguments.optimization)
    artifacts = scratch / "artifacts"
    (artifacts / "allowedNode.txt").stat()  # without it the board would run all of the model on its CPU, and end well
    if arguments.placement and (artifacts / "tempDir/graphvizInfo.txt").exists():
        arguments.placement.write_text(json.dumps(placement(artifacts)), "utf-8")
    shutil.rmtree(artifacts / "tempDir", ignore_errors=True)  # large, and of no use on the board
    files = {name: scratch / name for name in ("model.onnx", "inputs.npz", "artifacts")}
    options = json.dumps(
        {"artifacts_folder": "artifacts", "tidl_tools_path": "", "optimization": arguments.optimization}
    )
    command = ["env", "TIDL_RT_ONNX_VARDIM=1", "python3", "-u", "-c", SESSION, "TIDLExecutionProvider", options]
    return board.run_on_board(arguments.board, files, command)


if __name__ == "__main__":
    parser = board.argument_parser(__doc__)
    parser.add_argument("--placement", type=Path)
    parser.add_argument("--bits", type=int, choices=(8, 16), default=8)
    parser.add_argument("--optimization", choices=("all", "none"), default="all", help="ONNX Runtime's, on both sides")
    board.serve(run, parser.parse_args())
