"""Plants faults in a SYNTHETIC fixed-point device and counts how often `compare` blames that layer and no other.

python -m benchmarks.compare_simulated MODEL[:INPUT=1x3x96x96]... [--rounds 2] [--raw]
"""

import argparse
from collections import Counter
from pathlib import Path

from npufit.cli.options import parse_shapes
from npufit.graph import load
from tests.simulation.traced_faults import FAULTS, trials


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
