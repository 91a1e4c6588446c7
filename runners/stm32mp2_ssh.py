#!/usr/bin/env python3
"""An npufit runner for an STM32MP25 or MP23 board over ssh.

    npufit compare model.onnx -t stm32mp25 --runner 'python3 stm32mp2_ssh.py root@BOARD {model} {inputs} {outputs}'

It compiles the model with `stedgeai` on this PC, and runs the .nb file with `stai_mpu` on the board. Copy it and
change what your board needs. It has met only stand-ins for ssh, stedgeai and stai_mpu.
"""

import argparse
import io
import shlex
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

# A .nb file keeps no tensor names, so everything goes by position. npufit writes the inputs in the model's order.
ON_BOARD = """
import numpy as np
from stai_mpu import stai_mpu_network

def grid(info):
    kind = str(info.get_qtype())
    if "staticAffine" in kind:
        return info.get_scale(), info.get_zero_point()
    return (2.0 ** -info.get_fixed_point_pos(), 0) if "dynamicFixedPoint" in kind else None

network = stai_mpu_network(model_path="model.nb", use_hw_acceleration=True)
inputs = np.load("inputs.npz")
for index, (name, info) in enumerate(zip(inputs.files, network.get_input_infos())):
    array, dtype = inputs[name], np.dtype(info.get_dtype())
    if array.dtype.kind == "f" and dtype.kind in "iu" and grid(info):
        scale, zero = grid(info)
        array = np.clip(np.rint(array / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    network.set_input(index, np.ascontiguousarray(array, dtype).reshape(info.get_shape()))
network.run()
outputs = []
for index, info in enumerate(network.get_output_infos()):
    array = np.asarray(network.get_output(index))
    if array.dtype.kind in "iu" and grid(info):
        scale, zero = grid(info)
        array = (array.astype(np.float32) - zero) * np.float32(scale)
    outputs.append(array)
np.savez("outputs.npz", *outputs)
"""


def run_on_board(board, files):
    """One connection: the files go in as a tar archive, and outputs.npz comes back. Nothing stays on the board."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for name, path in files.items():
            tar.add(path, name)
    script = (
        'folder=$(mktemp -d) && trap \'rm -rf "$folder"\' EXIT && cd "$folder" && tar xf - && '
        f"python3 -c {shlex.quote(ON_BOARD)} >&2 && cat outputs.npz"
    )
    command = ["ssh", "-o", "BatchMode=yes", "--", board, script]
    return subprocess.run(command, input=archive.getvalue(), stdout=subprocess.PIPE, check=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("board", help="user@host, or a name from ~/.ssh/config")
    for name in ("model", "inputs", "outputs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--stedgeai", default="stedgeai", help="ST Edge AI Core 2.0 or 2.2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        folders = ["--output", f"{folder}/output", "--workspace", f"{folder}/workspace"]
        generate = [arguments.stedgeai, "generate", "-m", arguments.model, "--target", "stm32mp25", *folders]
        subprocess.run(generate, check=True)
        binary = next(Path(folder).rglob("*.nb"), None)
        if binary is None:
            sys.exit("error: stedgeai wrote no .nb file")
        outputs = run_on_board(arguments.board, {"model.nb": binary, "inputs.npz": arguments.inputs})
    arguments.outputs.write_bytes(outputs)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        # ssh ends with 255 when it cannot connect. That is not the model's fault, so leave npufit no outputs to read.
        sys.exit(0 if error.cmd[0] == "ssh" and error.returncode == 255 else 1)
    except FileNotFoundError as error:
        print(f"Cannot find {error.filename}", file=sys.stderr)
