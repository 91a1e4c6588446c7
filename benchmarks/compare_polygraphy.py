"""CPU seconds and peak memory of an all-layer comparison, by npufit and by Polygraphy. ONNX Runtime plays the device.

python -m benchmarks.compare_polygraphy PATH/TO/polygraphy MODEL[:INPUT=1x64]...
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

DEVICE = """
import os, shutil, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
results = session.run(None, dict(np.load(sys.argv[2])))
np.savez(sys.argv[3], **{output.name: array for output, array in zip(session.get_outputs(), results)})
os.replace(shutil.copy(sys.argv[3], "draft"), "traces.npz") if len(results) > 50 else None
"""
LOADER = "import numpy as np\ndef load_data():\n    yield dict(np.load('inputs.npz'))\n"
# In a child, since a process inherits the peak memory of the one that starts it.
INPUTS = """
import sys
from npufit.cli.options import parse_shapes
from npufit.graph import load
from npufit.numerics.archives import write_npz
from npufit.numerics.samples import random_inputs
write_npz("inputs.npz", random_inputs(load(sys.argv[1], parse_shapes(tuple(sys.argv[2:]))), pattern="positive"))
"""


def measure(label, command, folder):
    """Children included."""
    with (folder / "log").open("w") as log:
        child = subprocess.Popen(
            command, cwd=folder, stdout=log, stderr=log, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        )
        _, status, usage = os.wait4(child.pid, 0)
    seconds, status = usage.ru_utime + usage.ru_stime, os.waitstatus_to_exitcode(status)
    print(f"  {label:28} {seconds:6.1f} s {usage.ru_maxrss / 1024:6.0f} MB  exit {status}", flush=True)
    if status and label.startswith("npufit"):
        print((folder / "log").read_text()[-2000:])


def main():
    polygraphy, *models = sys.argv[1:]
    for text in models:
        path, *shapes = text.split(":")
        path = str(Path(path).resolve())
        print(Path(path).name)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "device.py").write_text(DEVICE)
            (folder / "loader.py").write_text(LOADER)
            subprocess.run([sys.executable, "-c", INPUTS, path, *shapes], cwd=folder, check=True)
            ours = [sys.executable, "-m", "npufit", "compare", path, "--inputs", "inputs.npz", "-o", "maps"]
            ours += [f"--shape={shape}" for shape in shapes]
            runner = f"{shlex.quote(sys.executable)} device.py {{model}} {{inputs}} {{outputs}}"
            measure("npufit --runner", [*ours, "--runner", runner], folder)
            measure("npufit --traces", [*ours, "--traces", "traces.npz"], folder)
            theirs = [
                polygraphy,
                "run",
                path,
                "--onnxrt",
                "--onnx-outputs",
                "mark",
                "all",
                "--data-loader-script",
                "loader.py",
            ]
            measure("polygraphy --save-outputs", [*theirs, "--save-outputs", "saved.json"], folder)
            measure("polygraphy --load-outputs", [*theirs, "--load-outputs", "saved.json"], folder)


if __name__ == "__main__":
    main()
