"""What `npufit reduce --no-shrink` hands over when its check is flaky.

    python benchmarks/reduce_flaky.py [--runs N]

The fault is one operator of a chain of 150, picked at random. The check either misses it now and then, or fails
healthy models with the very same message. The first call, on the whole model, always shows the fault.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from npufit.errors import NpufitError
from npufit.graph import load
from npufit.reduce.faults import Fault, Observation, setup_of
from npufit.reduce.journal import Answer
from npufit.reduce.workflow import Options, reduce

TYPES = ["Relu", "Tanh", "Abs"] * 47 + ["Neg", "Sin", "Cos", "Erf", "Elu", "Selu", "Sigmoid", "Softsign", "Floor"]
# The chance of a miss, and that of a false alarm.
CHECKS = [(0.1, 0), (0.3, 0), (0.5, 0), (0, 0.05), (0, 0.2), (0.5, 0.5)]
OUTCOMES = ("Exact", "Exact, called flaky", "Too large", "Refused", "Without the fault")


class Flaky(Fault):
    identity, advice, sees_inputs = "flaky", "", False

    def __init__(self, name, miss, false_alarm, generator):
        super().__init__()
        self.name, self.miss, self.false_alarm, self.generator = name, miss, false_alarm, generator

    def observe(self, candidate, first):
        chance = 1 - self.miss if candidate.graph.node(self.name) else self.false_alarm
        return Observation(Answer("shows" if first is None or self.generator.random() < chance else "gone"))

    def setup(self, target):
        return setup_of(target, "check")


def chain():
    nodes = " ".join(f"[n{at}] t{at + 1} = {op}(t{at})" for at, op in enumerate(TYPES))
    header = f'<ir_version: 8, opset_import: ["" : 13]> chain (float[4] t0) => (float[4] t{len(TYPES)})'
    return load(onnx.parser.parse_model(f"{header} {{ {nodes} }}"))


def outcome(graph, fault):
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = reduce(graph, fault, Path(folder), options=Options(shrink=False))
        except NpufitError:
            return "Refused"
    kept = [node.name for node in result.operators]
    if kept == [fault.name]:
        return "Exact, called flaky" if result.flaky else "Exact"
    return "Too large" if fault.name in kept else "Without the fault"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs, graph = parser.parse_args().runs, chain()
    print(f"| Misses | False alarms | {' | '.join(OUTCOMES)} |\n{'|---' * (2 + len(OUTCOMES))}|")
    for miss, false_alarm in CHECKS:
        counts = Counter()
        for generator in map(random.Random, range(runs)):
            counts[outcome(graph, Flaky(generator.choice(graph.nodes).name, miss, false_alarm, generator))] += 1
        print(f"| {miss:.0%} | {false_alarm:.0%} | {' | '.join(str(counts[one]) for one in OUTCOMES)} |", flush=True)


if __name__ == "__main__":
    main()
