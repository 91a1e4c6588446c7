"""Plants faults in a SYNTHETIC fixed-point device and counts how often `compare` blames that layer and no other.

python -m benchmarks.compare_simulated MODEL[:INPUT=1x3x96x96]... [--rounds 2] [--raw]
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.compare_device import CODES, FAULTS, Device, Settings, frame, spoiler
from npufit.cli.options import parse_shapes
from npufit.comparison import compare_traces, open_traces
from npufit.graph import load
from npufit.rules.target import Target

# A fault that changes no stored value by more than this many steps is within the device's own rounding.
VISIBLE_STEPS = 4


@dataclass
class Trial:
    kind: str  # "clean" when nothing was planted
    planted: list[str]
    culprits: list
    harness: list

    @property
    def is_found(self):
        blamed = [culprit.node in self.planted for culprit in self.culprits]
        return blamed == ([True] if self.planted else []) and not self.harness

    @property
    def is_named(self):
        return self.is_found and (not self.planted or self.culprits[0].code in CODES[self.kind])


def trials(graph, seed, kinds=("clean", *FAULTS), **settings):
    random = np.random.default_rng(seed)
    device = Device(graph, Settings.drawn(random, **settings), [frame(graph, random) for _ in range(3)])
    for kind in kinds:
        feeds = frame(graph, random)
        planted, tensors = [], device.run(feeds)
        if kind != "clean":
            planted, tensors = _plant(kind, device, feeds, tensors, np.random.default_rng([seed, FAULTS.index(kind)]))
        if tensors is None or (device.settings.raw and kind == "nan"):
            continue
        with tempfile.TemporaryDirectory() as folder:
            device.write(tensors, Path(folder))
            result = compare_traces(graph, [feeds], open_traces(graph, Path(folder)), Target())
        yield Trial(kind, planted, result.culprits, result.harness), device.settings


def _plant(kind, device, feeds, healthy, random):
    """In a random layer with a picture of at least 4x4, among those where the fault changes anything."""
    names = [name for name in device.layers if name in device.grids and healthy[name].ndim == 4]
    for name in random.permutation([name for name in names if min(healthy[name].shape[-2:]) >= 4]):
        if spoil := spoiler(kind, device, name, random):
            tensors = device.run(feeds, (name, spoil))
            if not np.abs(tensors[name] - healthy[name]).max() <= VISIBLE_STEPS * device.grids[name][0]:
                return [node.name for node in device.layers[name]], tensors
    return [], None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=2, help="devices for each model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", default=["clean", "clean", "clean", *FAULTS])
    parser.add_argument("--raw", action="store_true", help="write .y files in place of floats")
    parser.add_argument("--bits", type=int, choices=(8, 16), default=8)
    parser.add_argument("--asymmetric", action="store_true", help="give each tensor a zero point")
    options = parser.parse_args()
    fixed = {"raw": options.raw, "bits": options.bits, "asymmetric": options.asymmetric}
    runs, found, named, others = Counter(), Counter(), Counter(), Counter()
    for index, text in enumerate(options.models):
        path, *shapes = text.split(":")
        graph = load(path, parse_shapes(tuple(shapes)))
        for turn in range(options.rounds):
            seed = options.seed + 100 * index + turn
            for trial, settings in trials(graph, seed, options.kinds, **fixed):
                for key in {trial.kind, "all faults" if trial.planted else "clean"}:
                    runs[key] += 1
                    found[key] += trial.is_found
                    named[key] += trial.is_named
                    others[key] += any(culprit.node not in trial.planted for culprit in trial.culprits)
                if not trial.is_named:
                    blamed = [(one.node, one.op, one.diagnosis) for one in trial.culprits[:3]] + trial.harness
                    outcome = "misnamed" if trial.is_found else "MISSED"
                    print(outcome, Path(path).stem, seed, trial.kind, trial.planted, blamed, settings, flush=True)
    print(f"\n{'synthetic':12} runs  exact  named  other layer blamed")
    for kind in (kind for kind in (*FAULTS, "all faults", "clean") if runs[kind]):
        print(f"{kind:12} {runs[kind]:4} {found[kind]:6} {named[kind]:6} {others[kind]:6}")


if __name__ == "__main__":
    main()
