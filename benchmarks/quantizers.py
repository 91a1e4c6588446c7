"""The signal-to-noise ratio that npufit, ONNX Runtime and AIMET keep at 8 bits, on samples that none of them has seen.

    python -m venv PEERS && PEERS/bin/pip install aimet-onnx
    python -m benchmarks.quantizers MODELS OUT --peers PEERS/bin/python

MODELS holds NAME.onnx with NAME_cal.npz and NAME_test.npz. A peer's result in OUT is used again, and ours never.
The figure is that of a model's worst output, in ONNX Runtime with its optimiser off. npufit's judge has no part in it.
"""

import json
import math
import statistics
import subprocess
from pathlib import Path

import click
import numpy as np
import onnxruntime

from benchmarks.peers import NPUFIT, measure

TARGETS = {"channel": "sm8650", "tensor": "stm32mp25", "symmetric": "tda4vm"}
CALIBRATORS = ("MinMax", "Percentile", "Entropy")
AIMET = {
    "channel": ("aimet", "aimet_adaround"),
    "tensor": ("aimet", "aimet_cle", "aimet_cle_adaround"),
    "symmetric": (),
}


def outputs(model: Path, samples_file: Path) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session, arrays = onnxruntime.InferenceSession(model, options), dict(np.load(samples_file))
    runs = [session.run(None, dict(zip(arrays, values))) for values in zip(*arrays.values())]
    return [np.array(values, np.float64) for values in zip(*runs)]


def worst_snr(expected: list[np.ndarray], got: list[np.ndarray]) -> float:
    ratios = [np.square(one).sum() / np.square(one - other).sum() for one, other in zip(expected, got, strict=True)]
    return float(10 * np.log10(np.min(ratios)))


def peer_snr(path: Path, expected: list[np.ndarray], test: Path) -> float | None:
    """None for a result that was not made, does not load or gives NaN."""
    saved = path.with_suffix(".json")
    if path.exists() and not saved.exists():
        try:
            snr = worst_snr(expected, outputs(path, test))
        except Exception as error:
            path.with_suffix(".failed").write_text(repr(error))
            snr = math.nan
        saved.write_text(json.dumps(snr if math.isfinite(snr) else None))
    return json.loads(saved.read_text()) if saved.exists() else None


def shown(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


@click.command(help=__doc__)
@click.argument("models", type=Path)
@click.argument("out", type=Path)
@click.option("--peers", help="The Python that has AIMET. Without it, only the peers' results in OUT are shown.")
@click.option("--only", multiple=True, help="A model's name.")
@click.option("--scheme", "schemes", multiple=True, type=click.Choice(list(TARGETS)), default=list(TARGETS))
@click.option("--adaround/--no-adaround", default=True, help="It takes minutes for each model.")
@click.option("--ours/--no-ours", default=True)
def main(models, out, peers, only, schemes, adaround, ours):
    out.mkdir(parents=True, exist_ok=True)
    gains = {(scheme, peer): [] for scheme in schemes for peer in ("ONNX Runtime", "AIMET")}
    print("| Model | Scheme | npufit | ONNX Runtime's best | AIMET's best | CPU s | MB |\n" + "|---" * 7 + "|")
    for model in sorted(path for path in models.glob("*.onnx") if not only or path.stem in only):
        name = model.stem
        calibration, test = (models / f"{name}_{part}.npz" for part in ("cal", "test"))
        jobs = [f"{scheme}.{method}" for scheme in schemes for method in (*CALIBRATORS, *AIMET[scheme])]
        jobs = [job for job in jobs if (adaround or "adaround" not in job) and not any(out.glob(f"{name}.{job}.*"))]
        if peers and jobs:
            script = Path(__file__).with_name("quantizer_peers.py")
            subprocess.run([peers, script, model, calibration, out, *jobs], capture_output=True, check=True)
        expected = outputs(model, test)
        for scheme in schemes:
            best = {}
            for peer, methods in (("ONNX Runtime", CALIBRATORS), ("AIMET", AIMET[scheme])):
                found = [peer_snr(out / f"{name}.{scheme}.{method}.onnx", expected, test) for method in methods]
                best[peer] = max((snr for snr in found if snr is not None), default=None)
            snr, cost, path = None, None, out / f"{name}.{scheme}.npufit.onnx"
            if ours:
                path.unlink(missing_ok=True)
                options = ["-t", TARGETS[scheme], "--precision", "int8", "--inputs", calibration, "-o", path]
                options += ["--min-snr", "0"]  # or a miss is followed by further runs that look for advice
                cost = measure([[*NPUFIT, "quantize", model, *options]], 1)
                snr = worst_snr(expected, outputs(path, test)) if cost else -math.inf
                for peer in (peer for peer in best if best[peer] is not None):
                    gains[scheme, peer].append(snr - best[peer])
            figures = " | ".join(map(shown, (snr, *best.values(), *(cost or (None, None)))))
            print(f"| {name} | {scheme} | {figures} |", flush=True)
    for (scheme, peer), found in gains.items():
        if found:
            median = statistics.median(found)
            print(f"{scheme}, over {peer}: median {median:+.1f} dB, least {min(found):+.1f}, of {len(found)} models")


if __name__ == "__main__":
    main()
