"""What a real compiler makes of whole models, as they are and after npufit's work.

    python -m benchmarks.compilers MODELS -t sm8650 --step given --step fix --step int16 --step run

MODELS holds NAME.onnx with NAME_cal.npz and NAME_test.npz. The steps:

\b
  given   the model as it is
  fix     after `fix --whole`, from rules alone
  int16   after `quantize --precision int16 --whole`; int8 is the like
  run     after `fix --run --whole`

The dB are those of the worst output on the first test sample, against the user's model in ONNX Runtime: first of the
model that was built, on the CPU, and then on the device. Right is above 20 dB there, or within 3 dB of the CPU.
"""

import math
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import click
import numpy as np

import npufit
from benchmarks.quantizers import outputs, worst_snr
from npufit.graph import load
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain

STEPS = ("given", "fix", "int16", "int8", "run")
RIGHT_DB, NEAR_THE_CPU_DB = 20, 3


def prepared(step: str, model: Path, target: str, path: Path, timeout: float) -> Path:
    samples = model.with_name(f"{model.stem}_cal.npz")
    if step == "given":
        return model
    if step == "fix":
        npufit.fix(model, target, output=path, whole=True)
    elif step == "run":
        npufit.fix(model, target, output=path, whole=True, run=True, inputs=samples, timeout=timeout)
    else:
        npufit.quantize(model, target, output=path, whole=True, precision=step, inputs=samples)
    return path


def predicted_outcome(path: Path, target: str) -> str:
    result = npufit.check(path, target)
    findings = [*result.findings, *(finding for node in result.nodes for finding in node.findings)]
    if any(finding.kind == "crash" and finding.fails for finding in findings):
        return "fails"
    return {True: "whole", False: "falls back", None: "unknown"}[result.whole]


def measured(model: Path, path: Path, toolchain, sample: Path) -> tuple[str, bool, str]:
    """The outcome, whether the results are right, and the details."""
    graph = load(path)
    outcome = toolchain(graph, {name: values[0] for name, values in np.load(sample).items()})
    if outcome.status != "ok":
        return "fails", False, f"{outcome.status}: {outcome.message:.90}"
    placement = outcome.placement or {}
    on_cpu = Counter(op.type for op in graph.ops() if placement.get(op.node.name) == "cpu")
    expected = outputs(model, sample)
    got = [np.reshape(outcome.outputs[name], one.shape) for name, one in zip(graph.outputs, expected)]
    with np.errstate(all="ignore"):
        cpu = math.inf if path == model else worst_snr(expected, outputs(path, sample))
        device = worst_snr(expected, got)
    is_whole = not on_cpu and (outcome.partitions or 1) == 1
    detail = f"{cpu:.0f} dB, {device:.0f} dB" + "".join(f"; {count} {op}" for op, count in on_cpu.most_common(6))
    return "whole" if is_whole else "falls back", device > min(RIGHT_DB, cpu - NEAR_THE_CPU_DB), detail


@click.command(help=__doc__)
@click.argument("models", type=Path)
@click.option("-t", "--target", required=True)
@click.option("--step", "steps", multiple=True, type=click.Choice(STEPS), required=True)
@click.option("--only", multiple=True, help="A model's name.")
@click.option("--out", type=Path, help="Keep the written models in this folder.")
@click.option("--timeout", default=600.0, help="Seconds for one call.")
def main(models, target, steps, only, out, timeout):
    totals = {step: Counter() for step in steps}
    print("| Model | Step | Predicted | Outcome | Right | Details | s |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch, closing(open_toolchain(resolve(target), None, timeout)) as toolchain:
        (out := out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for model in sorted(path for path in models.glob("*.onnx") if not only or path.stem in only):
            sample, arrays = Path(scratch, "sample.npz"), np.load(model.with_name(f"{model.stem}_test.npz"))
            np.savez(sample, **{name: values[:1] for name, values in arrays.items()})
            for step in steps:
                start = time.monotonic()
                try:
                    path = prepared(step, model, target, out / f"{model.stem}.{step}.onnx", timeout)
                    predicted = predicted_outcome(path, target)
                    outcome, is_right, detail = measured(model, path, toolchain, sample)
                except Exception as error:
                    predicted, outcome, is_right, detail = "-", "npufit fails", False, f"{error!r:.90}"
                totals[step].update(
                    {
                        "models": 1,
                        "predicted rightly": int(predicted == outcome),
                        "built": int(outcome in ("whole", "falls back")),
                        "whole and right": int(outcome == "whole" and is_right),
                    }
                )
                row = (model.stem, step, predicted, outcome, "yes" if is_right else "no", detail)
                print(f"| {' | '.join(row)} | {time.monotonic() - start:.0f} |", flush=True)
    for step, total in totals.items():
        print(f"{step}: " + ", ".join(f"{count} {what}" for what, count in total.items()))


if __name__ == "__main__":
    main()
