#!/usr/bin/env python3
"""An npufit runner for an STM32MP25 or MP23 board over ssh.

    npufit compare model.onnx -t stm32mp25 --runner 'python3 stm32mp2_ssh.py root@BOARD {model} {inputs} {outputs}'

It compiles the model with `stedgeai` on this PC, and runs the .nb file with `stai_mpu` on the board. Copy it with
board.py and change what your board needs. It has met only stand-ins for ssh, stedgeai and stai_mpu.
"""

import errno
import subprocess

import board

# A .nb file keeps no tensor names, so everything goes by position. npufit writes the inputs in the model's order.
ON_BOARD = """
import sys
try:
    import numpy as np
    from stai_mpu import stai_mpu_network
except ImportError as error:
    print("The board lacks a module: %s" % error, file=sys.stderr)
    sys.exit(3)

def quantization(info):
    kind = str(info.get_qtype())
    if "staticAffine" in kind:
        return info.get_scale(), info.get_zero_point()
    return (2.0 ** -info.get_fixed_point_pos(), 0) if "dynamicFixedPoint" in kind else None

network = stai_mpu_network(model_path="model.nb", use_hw_acceleration=True)
inputs = np.load("inputs.npz")
if network.get_num_inputs() != len(inputs.files):
    sys.exit("error: the .nb file takes %d inputs for the model's %d" % (network.get_num_inputs(), len(inputs.files)))
for index, (name, info) in enumerate(zip(inputs.files, network.get_input_infos())):
    array, dtype = inputs[name], np.dtype(info.get_dtype())
    if array.dtype.kind == "f" and dtype.kind in "iu" and quantization(info):
        scale, zero = quantization(info)
        array = np.clip(np.rint(array / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    network.set_input(index, np.ascontiguousarray(array, dtype).reshape(info.get_shape()))
network.run()
outputs = []
for index, info in enumerate(network.get_output_infos()):
    array = np.asarray(network.get_output(index))
    if array.dtype.kind in "iu" and quantization(info):
        scale, zero = quantization(info)
        array = (array.astype(np.float32) - zero) * np.float32(scale)
    outputs.append(array)
np.savez("outputs.npz", *outputs)
"""


def run(arguments, scratch):
    folders = ["--output", scratch / "output", "--workspace", scratch / "workspace"]
    generate = [arguments.stedgeai, "generate", "-m", arguments.model, "--target", "stm32mp25", *folders]
    subprocess.run(generate, check=True)
    binary = next(scratch.rglob("*.nb"), None)
    if binary is None:
        raise FileNotFoundError(errno.ENOENT, "not written", "the .nb file, though stedgeai ended well")
    files = {"model.nb": binary, "inputs.npz": arguments.inputs}
    return board.run_on_board(arguments.board, files, ["python3", "-c", ON_BOARD])


if __name__ == "__main__":
    parser = board.argument_parser(__doc__)
    parser.add_argument("--stedgeai", default="stedgeai", help="ST Edge AI Core 2.0 or 2.2")
    board.serve(run, parser.parse_args())
