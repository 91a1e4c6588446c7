"""Runs `compare --run` on Qualcomm's emulator for each model, and prints every culprit.

python -m benchmarks.compare_emulator MODEL[:INPUT=1x3x96x96]...
"""

import sys
from contextlib import closing
from pathlib import Path

from npufit.api.comparing import compare_run
from npufit.cli.options import parse_shapes
from npufit.device.session import Session
from npufit.errors import NpufitError
from npufit.graph import load
from npufit.numerics.samples import random_inputs
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain


def main():
    target = resolve("sm8650")
    for text in sys.argv[1:]:
        path, *shapes = text.split(":")
        label = "/".join(Path(path).parts[-2:])
        try:
            graph = load(path, parse_shapes(tuple(shapes)))
            with closing(open_toolchain(target)) as toolchain:
                result = compare_run(graph, [random_inputs(graph)], Session(toolchain, limit=24), target)
        except NpufitError as error:
            print(f"{label}: {error}", flush=True)
            continue
        counts = f"{len(result.layers)} layers, {result.toolchain_calls} calls"
        print(f"{label}: {result.verdict} in {result.precision}, {counts} {result.failure}")
        for culprit in result.culprits:
            rules = [defect.rule for defect in culprit.known_defects]
            print(f"    {culprit.node} ({culprit.op}) {culprit.error:.1%} {culprit.diagnosis} {rules}")
        for line in (*(mistake.message for mistake in result.harness), *result.notes):
            print(f"    note: {line}")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
