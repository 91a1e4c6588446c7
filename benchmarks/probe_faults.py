"""Probes stand-in devices with one seeded fault each, then tests the profile on cases that the probe never ran.

python -m benchmarks.probe_faults [WORD ...]
python -m benchmarks.probe_faults healthy [int8 | float16 | 'power of two' | gaussian ...]
"""

import sys
import time

import numpy as np

from npufit.check.judge import Judge
from npufit.probe.families import FAMILIES, Sizes
from npufit.probe.suite import Selection, Suite
from npufit.probe.verdicts import classify
from npufit.probe.workflow import Options, probe
from npufit.targets.describe import show_limit, show_pattern
from npufit.targets.schema import Profile, Scheme
from npufit.targets.target import Target
from tests.probe.standin import Fault, StandIn

HELD_OUT = 60
# A name, the fault, and the other operators to probe beside it.
FAULTS = [
    ("Conv ignores dilations", Fault("Conv", {"dilations": None}, lambda op: "dilations" in op.given), []),
    ("Conv aborts with stride 3", Fault("Conv", "crash", lambda op: 3 in op.attrs["strides"]), []),
    ("depthwise 5x5 Conv is zeros", Fault("Conv", "zeros", lambda op: op.inputs[1].shape[1:] == (1, 5, 5)), []),
    ("Conv above 64 channels is zeros", Fault("Conv", "zeros", lambda op: op.inputs[0].shape[1] > 64), []),
    ("AveragePool counts padding", Fault("AveragePool", {"count_include_pad": 1}), []),
    ("MaxPool hangs with ceil_mode", Fault("MaxPool", "hang", lambda op: op.attrs["ceil_mode"]), []),
    ("LeakyRelu ignores alpha", Fault("LeakyRelu", {"alpha": None}), []),
    ("HardSigmoid ignores beta", Fault("HardSigmoid", {"beta": None}), []),
    ("Softmax ignores axis", Fault("Softmax", {"axis": -1}), []),
    ("Gemm ignores alpha", Fault("Gemm", {"alpha": None}), []),
    ("Pad ignores mode", Fault("Pad", {"mode": "constant"}), []),
    ("DepthToSpace ignores mode", Fault("DepthToSpace", {"mode": None}), []),
    ("Resize ignores its coordinates", Fault("Resize", {"coordinate_transformation_mode": None}), []),
    ("BatchNormalization ignores epsilon", Fault("BatchNormalization", {"epsilon": None}), []),
    ("MatMul of two inputs is zeros", Fault("MatMul", "zeros", lambda op: len(op.variables) == 2), []),
    ("Concat of three is zeros", Fault("Concat", "zeros", lambda op: len(op.inputs) > 2), []),
    ("Mul drops a channel gate", Fault("Mul", "skip", lambda op: op.inputs[0].size > op.inputs[1].size > 1), []),
    ("Sub(constant, x) falls back", Fault("Sub", "cpu", lambda op: op.inputs[0].is_constant), []),
    ("TopK aborts", Fault("TopK", "crash"), ["Relu", "Tanh"]),
    (
        "Relu after Add is dropped",
        Fault("Relu", "skip", lambda op: [one.type for one in op.producers] == ["Add"]),
        ["Add"],
    ),
]


def held_out(ops, wanted):
    """Other draws, at sizes that the suite does not have."""
    suite = Suite(Selection(ops, seed=99), Scheme())
    for family in (family for family in suite.families if wanted in family.ops):
        sizes = {name: Sizes((6, 11, 14, 20, 24, 0)) for name, one in family.options.items() if isinstance(one, Sizes)}
        if "channels" in sizes:
            sizes["channels"] = Sizes((6, 12, 20, 48, 96, 0))
        other = type(family)(family.name, family.ops, family.build, {**family.options, **sizes}, 0)
        yield from suite.drawn(other, HELD_OUT if family is FAMILIES.get(wanted) else 4)


def score(name, fault, others, noise):
    device, started = StandIn(fault, noise=noise, places=fault.effect == "cpu"), time.process_time()
    result = probe(device, Target(), None, Options(Selection([fault.op, *others])))
    seconds, rules = time.process_time() - started, [one.rule for one in result.rules]
    exact, counts = StandIn(fault, places=True), np.zeros((2, 2), int)
    for case in held_out([fault.op, *others], fault.op):
        outcome = exact(case.graph, case.feeds)
        status = classify(case, outcome, None).status if outcome.status == "ok" else "crash"
        judge = Judge(Target(profiles=(Profile(rule=rules),)), case.graph)
        if status != "unclear":
            counts[int(status != "right"), int(any(judge(op).fails for op in case.ops))] += 1
    print(
        f"{name} ({noise}): {len(result.cases)} cases, {result.toolchain_calls} calls, {seconds:.0f} CPU s; "
        f"flags {counts[1, 1]} of {counts[1].sum()} faulty and {counts[0, 1]} of {counts[0].sum()} healthy"
    )
    for rule in (rule for rule in rules if rule.kind):
        print("   ", rule.kind, rule.evidence, *rule.ops, *show_pattern(rule), show_limit(rule), flush=True)
    return counts


def healthy(noises):
    for noise in noises or ("int8", "float16"):
        started = time.process_time()
        result = probe(StandIn(noise=noise), Target(), None, Options())
        print(f"{noise}: {result.totals} in {result.toolchain_calls} calls, {time.process_time() - started:.0f} CPU s")
        for case in (case for case in result.cases if case.status != "right"):
            print("   ", case.status, case.name, case.detail, flush=True)


def main(words):
    if words[:1] == ["healthy"]:
        return healthy(words[1:])
    chosen = [row for row in FAULTS if not words or any(word in row[0] for word in words)]
    total = sum(score(*row, ("int8", "float16")[FAULTS.index(row) % 2]) for row in chosen)
    return print(
        f"Flagged {total[1, 1]} of {total[1].sum()} faulty and {total[0, 1]} of {total[0].sum()} healthy cases."
    )


if __name__ == "__main__":
    main(sys.argv[1:])
