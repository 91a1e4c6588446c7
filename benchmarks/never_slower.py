"""Checks that no model is estimated slower after `fix` or `quantize`, and lists each exception with its cause.

    python -m benchmarks.never_slower MODELS_FOLDER... [--only PATTERN] [--predict]

`quantize` takes random data, and is held against the same model quantised without rewrites and against the float one.
With --predict nothing is verified, which is several times quicker and takes a few cures that would fail their check.
"""

import argparse
import gc
import re
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from npufit.api.fixing import search_graph
from npufit.api.quantizing import quantize_graph
from npufit.api.ranking import _quantized
from npufit.confirmation.accuracy import list_models
from npufit.errors import InputError
from npufit.estimation import Costs
from npufit.graph import load
from npufit.prediction.check import check
from npufit.prediction.result import all_findings
from npufit.rules.target import resolve
from npufit.search.objective import margin, nanoseconds
from npufit.search.options import SearchOptions

FIXED = [
    *("tda4vm", "tda4vl", "tda4vh", "am62a", "am67a", "tda4vh@9.2", "tda4vm@8.0"),
    *("stm32n6", "stm32mp25", "stm32mp23", "stm32mp25-vsinpu", "sm8650", "rk3588"),
]
QUANTIZED = ["stm32n6", "stm32mp25", "sm8650", "tda4vh", "rk3588"]
_ROUNDING = 1.001


def defects(result):
    """The findings that outrank time."""
    return Counter(
        one.rule for one in all_findings(result) if one.kind not in ("slow", "fallback") and one.evidence != "inferred"
    )


def outcome(before, after, target):
    old, new, costs = before.estimate.ms, after.estimate.ms, Costs(target)
    if old is None or new is None:
        return "no estimate"
    if new <= old * _ROUNDING:
        return "faster" if new * _ROUNDING < old else "the same"
    if defects(before) - defects(after):
        return "slower for a fault or for accuracy"
    old_ns = nanoseconds(old + costs.partition_ms * (not before.partitions))
    return "too close to call" if nanoseconds(new) <= old_ns + margin(old_ns, costs) else "SLOWER"


def comparisons(graph, command, target, only_predicts):
    """Each with its label and the checks before and after."""
    if command == "fix":
        fixed = search_graph(graph, target, SearchOptions(only_predicts=only_predicts)).graph
        yield "fix", check(graph, target), check(fixed, target)
        return
    plain = quantize_graph(graph, target, None, fix=False)[1]
    if only_predicts:
        after = check(_quantized(graph, target), replace(target, precision="int8"))
    else:
        after = quantize_graph(graph, target, None)[1].after
    yield "quantize, against no rewrites", plain.after, after
    yield "quantize, against float", plain.before, after


def main(folders, pattern, only_predicts):
    counts, runs = Counter(), [*(("fix", one) for one in FIXED), *(("quantize", one) for one in QUANTIZED)]
    for folder in folders:
        for file, shapes in list_models(folder).items():
            for command, name in (run for run in runs if re.search(pattern, " ".join([file, *run]))):
                target, started = resolve(*name.split("@")), time.process_time()
                try:
                    found = list(comparisons(load(folder / file, shapes), command, target, only_predicts))
                except InputError:
                    counts[command, "refused"] += 1
                    continue
                for label, before, after in found:
                    counts[label, kind := outcome(before, after, target)] += 1
                    times = " -> ".join(f"{one.estimate.ms or 0:.3g} ms in {one.partitions}" for one in (before, after))
                    seconds = time.process_time() - started
                    print(f"{file} {name}, {label}: {kind}, {times} ({seconds:.1f} s)", flush=True)
    print(*(f"{label}, {kind}: {count}" for (label, kind), count in sorted(counts.items())), sep="\n")
    return any(kind == "SLOWER" for _, kind in counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--only", default="", help="a pattern for 'MODEL COMMAND TARGET'")
    parser.add_argument("--predict", action="store_true")
    arguments = parser.parse_args()
    gc.set_threshold(200_000, 20, 100)  # as the command line does
    sys.exit(main(arguments.folders, arguments.only, arguments.predict))
