"""What `npufit reduce` hands over when its check fails at random, and when a real fault comes and goes.

    python -m benchmarks.reduce_flaky [--runs N] [--runs-with-fault N]

The check runs in this process, and its false alarms have the fault's own message. The first call, on the whole
model, always fails, which is the worst case.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from npufit.errors import NpufitError
from npufit.graph import load
from npufit.reduction.checks import UserCheck
from npufit.toolchain.interface import Outcome
from tests.reduce.helpers import reduce

NO_SHRINK = {"shrink": False}
# Title, operators, options, the chance that a call fails, and the chance that it is interrupted.
WITHOUT_FAULT = [
    ("Default options", 12, {}, 0.5, 0),
    ("`--no-shrink`", 12, NO_SHRINK, 0.5, 0),
    ("One operator", 1, NO_SHRINK, 0.5, 0),
    ("`--max-calls 4`", 12, {"max_calls": 4}, 0.5, 0),
    ("`--repeat 3 --anonymize`", 4, NO_SHRINK | {"repeat": 3, "anonymize": True}, 0.5, 0),
    ("Interrupted and resumed", 4, NO_SHRINK, 0.5, 0.1),
    *(("`--no-shrink`", 4, NO_SHRINK, chance, 0) for chance in (0.05, 0.3, 0.7, 0.95)),
]
# The chance of a miss, and that of a false alarm.
WITH_FAULT = [(0.1, 0), (0.3, 0), (0.5, 0), (0, 0.05), (0, 0.2)]
OUTCOMES = ("Exact", "Too large", "Refused", "Without the fault", "With a false condition")


class Flaky(UserCheck):
    name, reads_inputs = "check", False

    def __init__(self, generator, false_alarm, interruption=0, node="", miss=0):
        super().__init__()
        self.generator, self.false_alarm, self.interruption = generator, false_alarm, interruption
        self.node, self.miss, self.has_failed = node, miss, False

    def _call(self, graph, feeds, scratch, dump_layers):
        if self.generator.random() < self.interruption:
            raise InterruptedError
        chance = 1 - self.miss if graph.node(self.node) else self.false_alarm
        fails, self.has_failed = not self.has_failed or self.generator.random() < chance, True
        return Outcome("crash" if fails else "ok")


def chain(size):
    """Each operator has an attribute that the fault could seem to depend on."""
    types = ("LeakyRelu <alpha=0.5>", "Elu <alpha=0.5>", "Softmax <axis=0>", "HardSigmoid <beta=0.25>")
    nodes = " ".join(f"[n{at}] t{at + 1} = {types[at % len(types)]} (t{at})" for at in range(size))
    header = f'<ir_version: 8, opset_import: ["" : 13]> chain (float[4] t0) => (float[4] t{size})'
    return load(onnx.parser.parse_model(f"{header} {{ {nodes} }}"))


def outcome(graph, fault, options):
    with tempfile.TemporaryDirectory() as folder:
        while True:
            try:
                result = reduce(graph, fault, Path(folder), **options)
                break
            except InterruptedError:
                continue
            except NpufitError:
                return "Refused"
    kept = [node.name for node in result.operators]
    if fault.node not in kept:
        return "Without the fault"
    return "With a false condition" if result.depends_on else "Exact" if len(kept) == 1 else "Too large"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--runs-with-fault", type=int, default=200)
    arguments = parser.parse_args()
    print("| No fault | Operators | Calls that fail | Reproducers |\n|---|---|---|---|")
    for row, (title, size, options, chance, interruption) in enumerate(WITHOUT_FAULT):
        faults = (Flaky(random.Random(f"{row} {run}"), chance, interruption) for run in range(arguments.runs))
        graph = chain(size)
        false = sum(outcome(graph, fault, options) != "Refused" for fault in faults)
        print(f"| {title} | {size} | {chance:.0%} | {false} of {arguments.runs:,} |", flush=True)
    print(f"\n| Misses | False alarms | {' | '.join(OUTCOMES)} |\n{'|---' * (2 + len(OUTCOMES))}|")
    graph = chain(40)
    for miss, false_alarm in WITH_FAULT:
        counts = Counter()
        for generator in map(random.Random, range(arguments.runs_with_fault)):
            fault = Flaky(generator, false_alarm, node=generator.choice(graph.nodes).name, miss=miss)
            counts[outcome(graph, fault, {})] += 1
        print(f"| {miss:.0%} | {false_alarm:.0%} | {' | '.join(str(counts[one]) for one in OUTCOMES)} |", flush=True)


if __name__ == "__main__":
    main()
