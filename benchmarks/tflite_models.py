"""Checks and converts every TFLite file in some folders, and holds each conversion to LiteRT.

    python -m benchmarks.tflite_models FOLDER... [-t TARGET] [--time]

With --time it also runs `npufit check` on the file and on its ONNX form, and gives the CPU seconds of each.
The status is 1 unless every file is verified.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx

import npufit
from npufit.errors import InputError
from npufit.graph import Graph, load, save, to_proto
from npufit.numerics.conversion import converted


def check_seconds(model: Path, target: str) -> float:
    """The least of three runs."""
    times = []
    for _ in range(3):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, "-m", "npufit", "check", model, "-t", target], capture_output=True, check=False)
        times.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return min(times)


def timed(file: Path, onnx_form: Graph, target: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        save(onnx_form, written := Path(folder, "model.onnx"))
        return f"; check {check_seconds(file, target):.2f} s, as ONNX {check_seconds(written, target):.2f} s"


def measure(file: Path, target: str, with_time: bool) -> tuple[str, str]:
    try:
        npufit.check(file, target)
    except InputError as error:
        return "refused", str(error)
    try:
        onnx_form, done = converted(load(file))
        onnx.checker.check_model(to_proto(onnx_form), full_check=True)
    except InputError as error:
        return "disagrees", str(error)
    assert done
    facts = f"{done.tensors} tensors, {len(done.within_noise)} within noise"
    facts += f", {sum(node.op == 'Transpose' for node in onnx_form.nodes)} Transposes"
    if done.opaque:
        facts += "; opaque: " + ", ".join(f"{n} {op}" for op, n in Counter(one.op for one in done.opaque).items())
    if not done.verified:
        return "unverified", f"{facts}; {done.not_verified_because}"
    return "in part" if done.opaque else "agrees", facts + (timed(file, onnx_form, target) if with_time else "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("-t", "--target", default="stm32n6")
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()
    outcomes = Counter()
    for folder in options.folders:
        for file in [folder] if folder.is_file() else sorted(folder.rglob("*.tflite")):
            outcome, facts = measure(file, options.target, options.time)
            outcomes[outcome] += 1
            print(f"{outcome:<10} {file.relative_to(folder.parent)}: {facts}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int(not set(outcomes) <= {"agrees", "in part"})


if __name__ == "__main__":
    sys.exit(main())
