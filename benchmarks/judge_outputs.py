"""Spoils the outputs of two healthy SYNTHETIC devices, and counts how often `compare --outputs` lets that pass.

python -m benchmarks.judge_outputs MODEL[:INPUT=1x3x96x96]... [--seed 0]

A model's samples are NAME_test.npz beside it, or else seeded random ones. Nothing tells npufit the precision.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from npufit.api.comparing import compare_outputs
from npufit.cli.options import parse_shapes
from npufit.graph import load
from npufit.numerics.data.inputs import read_inputs
from npufit.numerics.samples import random_inputs
from npufit.rules.target import Target
from tests.simulation.device import StandIn

SAMPLES = 3
FAULTS = {
    "zeros": lambda values, other, random: np.zeros_like(values),
    "negated": lambda values, other, random: -values,
    "a third": lambda values, other, random: values / 3,
    "shuffled": lambda values, other, random: random.permutation(values.reshape(-1)).reshape(values.shape),
    "stale": lambda values, other, random: other,
    "one NaN": lambda values, other, random: np.where(np.arange(values.size).reshape(values.shape), values, np.nan),
}


def samples_of(graph, path, seed):
    stored = Path(path).with_name(f"{Path(path).stem}_test.npz")
    if stored.exists():
        return read_inputs(graph, [str(stored)])[seed : seed + SAMPLES]
    return [random_inputs(graph, seed + index) for index in range(SAMPLES)]


def compared(graph, samples, outputs):
    stacked = {name: np.stack([one[name] for one in outputs]) for name in graph.outputs}
    return compare_outputs(graph, samples, stacked, Target())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    options, counts = parser.parse_args(), Counter()
    random = np.random.default_rng(options.seed)
    for text in options.models:
        path, *shapes = text.split(":")
        graph = load(path, parse_shapes(tuple(shapes)))
        samples = samples_of(graph, path, options.seed)
        for noise in ("half", "grid"):
            outputs = [StandIn(noise=noise)(graph, feeds).outputs for feeds in samples]
            healthy = compared(graph, samples, outputs)
            counts[noise, "healthy", "with a culprit" if healthy.culprits else healthy.verdict] += 1
            if not healthy.ok:
                remarks = [one.remark for one in healthy.usability.values() if not one.is_usable]
                print(
                    Path(path).stem, noise, "healthy:", [one.code for one in healthy.culprits], remarks[:2], flush=True
                )
                continue
            reals = [name for name in graph.outputs if outputs[-1][name].dtype.kind == "f"]
            for kind, spoil in FAULTS.items() if reals else ():
                name = random.choice(reals)
                values = outputs[-1][name]
                spoiled = np.asarray(spoil(values, outputs[0][name], random), values.dtype)
                with np.errstate(all="ignore"):
                    change = np.linalg.norm(spoiled - values) / np.linalg.norm(values)
                if not change < 0.5 and values.any():  # or the fault has left it much as it was
                    result = compared(graph, samples, [*outputs[:-1], {**outputs[-1], name: spoiled}])
                    counts[noise, "spoiled", "passed" if result.ok else "caught"] += 1
                    if result.ok:
                        print(Path(path).stem, noise, kind, name, f"passed; it reaches {values.max():.3g}", flush=True)
    for key, count in sorted(counts.items()):
        print(*key, count)


if __name__ == "__main__":
    main()
