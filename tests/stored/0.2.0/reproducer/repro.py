"""Shows the fault of model.onnx. Needs NumPy and the vendor's tools.

    python repro.py                     build and run the model with the vendor's tools
    python repro.py --outputs FILE.npz  judge outputs that were made elsewhere
    python repro.py 'CMD {model} ...'   use your own command; it may also take {inputs}, {expected} and {outputs}

Exit status: 1 while the fault is there, 0 when it is gone, 2 when the test could not be made.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
MODEL = str(HERE / "model.onnx")
FACTS = json.loads('{"fault": "check", "outputs": [{"name": "b", "tolerance": 0.025, "scale": 0, "zero_point": 0}], "options": {}, "bits": 8, "quantized": false, "time_limit": 600.0}')


def give_up(reason):
    print(reason, file=sys.stderr)
    sys.exit(2)


def judge_placement(on_cpu):
    if FACTS["fault"] == "fallback":
        print("FAULT: on the CPU:" if on_cpu else "No fault: nothing runs on the CPU.", *on_cpu)
        sys.exit(1 if on_cpu else 0)


def run_on_device(feeds, scratch):
    import onnxruntime as ort

    if "TIDLExecutionProvider" not in ort.get_available_providers():
        give_up("This ONNX Runtime is not TI's build.")
    artifacts = HERE / "artifacts"
    settings = {"tidl_tools_path": os.environ.get("TIDL_TOOLS_PATH", ""), "artifacts_folder": str(artifacts)}
    settings.update(tensor_bits=FACTS["bits"], debug_level=1)
    settings.update({"advanced_options:calibration_frames": 1, "advanced_options:calibration_iterations": 1})
    if FACTS["quantized"]:
        settings["advanced_options:prequantized_model"] = 1
    settings.update({key: value for key, value in FACTS["options"].items() if key != "flow"})
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL

    def run(provider):
        providers = [provider, "CPUExecutionProvider"]
        session = ort.InferenceSession(MODEL, options, providers=providers, provider_options=[settings, {}])
        if provider not in session.get_providers():  # the CPU's perfect results must not pass for the NPU's
            give_up("%s did not start." % provider)
        session.disable_fallback()
        return session.run(None, feeds)

    if "TIDL_TOOLS_PATH" in os.environ and not list(artifacts.glob("*_net.bin")):
        artifacts.mkdir(exist_ok=True)
        run("TIDLCompilationProvider")  # the artifacts appear after the last calibration frame
    if FACTS["fault"] == "fallback":
        give_up("The compiler's log above says which nodes it refuses.")
    return run("TIDLExecutionProvider")


def run_command(command, scratch):
    files = {name: HERE / (name + ".npz") for name in ("inputs", "expected")}
    files.update(model=MODEL, outputs=scratch / "outputs.npz", placement=scratch / "placement.json")
    words = shlex.split(command)
    for name, path in files.items():
        words = [word.replace("{" + name + "}", str(path)) for word in words]
    try:
        status = subprocess.run(words, timeout=FACTS["time_limit"]).returncode
    except subprocess.TimeoutExpired:
        sys.exit("FAULT: no answer within %g s" % FACTS["time_limit"])
    except OSError as error:
        give_up("Cannot start the command: %s" % error)
    if status:
        sys.exit("FAULT: the command ended with status %d" % status)
    if files["placement"].exists():
        places = json.loads(files["placement"].read_text("utf-8-sig"))
        judge_placement([name for name, place in places.items() if place.strip().lower() == "cpu"])
    if FACTS["fault"] not in ("wrong-result", "fallback"):
        print("No fault: the command ended well.")
        sys.exit(0)
    if FACTS["fault"] == "fallback" or not files["outputs"].exists():
        give_up("The command must write {outputs}, and for a fallback also {placement}.")
    return read_outputs(files["outputs"])


def read_outputs(path):
    """By name, by the keys of `stedgeai validate`, or else by position."""
    try:
        arrays = dict(np.load(path))
    except Exception as error:  # an uncaught one would end with 1, which stands for the fault
        give_up("%s is no readable .npz: %s" % (path, error))
    names = [output["name"] for output in FACTS["outputs"]]
    for keys in (names, ["c_outputs_%d" % (index + 1) for index in range(len(names))], list(arrays)):
        if len(keys) == len(names) and all(key in arrays for key in keys):
            return [arrays[key] for key in keys]
    give_up("%s does not hold the model's %d outputs." % (path, len(names)))


def is_wrong(output, expected, actual):
    actual = np.asarray(actual)
    if output["scale"] and actual.dtype.kind in "iu":
        actual = (actual.astype(np.float64) - output["zero_point"]) * output["scale"]
    if actual.size != expected.size:
        print("%a: expected the shape %s, got %s" % (output["name"], expected.shape, actual.shape))
        return True
    expected, actual = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
    with np.errstate(invalid="ignore"):
        close = (np.abs(actual - expected) <= output["tolerance"]) | (actual == expected) | np.isnan(expected)
    wrong = np.flatnonzero(~close)
    print("%a: %d of %d values are off by more than %.3g" % (output["name"], len(wrong), close.size, output["tolerance"]))
    for index in wrong[:8]:
        print("  flat index %d: expected %.6g, got %.6g" % (index, expected[index], actual[index]))
    return len(wrong) > 0


def main(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        if len(arguments) == 2 and arguments[0] == "--outputs":
            results = read_outputs(arguments[1])
        elif len(arguments) == 1 and "{model}" in arguments[0]:
            results = run_command(arguments[0], Path(scratch))
        elif arguments:
            give_up(__doc__)
        else:
            try:
                results = run_on_device(dict(np.load(HERE / "inputs.npz")), Path(scratch))
            except ImportError as error:
                give_up("The vendor's tools are not installed: %s" % error)
    expected = np.load(HERE / "expected.npz")
    known = [(output, result) for output, result in zip(FACTS["outputs"], results) if output["name"] in expected]
    wrong = [is_wrong(output, expected[output["name"]], result) for output, result in known]
    print("FAULT: the results are wrong." if any(wrong) else "No fault: the results are right.")
    sys.exit(1 if any(wrong) else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
