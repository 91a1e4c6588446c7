"""Probes SYNTHETIC devices with one planted fault each, then tests the profile on cases that the probe never ran.

python -m benchmarks.probe_faults [WORD ...]
python -m benchmarks.probe_faults drawn [FIRST_SEED [COUNT]]
python -m benchmarks.probe_faults healthy [int8 | float16 | 'power of two' | gaussian ...]

`drawn` makes each fault of one to three conditions at random. Many of those cannot be said in a rule's features.
"""

import random
import sys
import time
from collections import Counter
from dataclasses import replace

from npufit.api.probing import ProbeOptions, probe_toolchain
from npufit.device.session import Session
from npufit.prediction.judge import Judge
from npufit.probing.families import FAMILIES, Sizes
from npufit.probing.suite import CaseSelection, Suite
from npufit.probing.verdicts import classify
from npufit.rules.describe import show_limit, show_pattern
from npufit.rules.schema import Profile, Scheme
from npufit.rules.target import Target
from tests.simulation.device import StandIn
from tests.simulation.faults import Planted

HELD_OUT = 60
# A name, the fault, and the other operators to probe beside it.
FAULTS = [
    ("Conv ignores dilations", Planted("Conv", {"dilations": None}, lambda op: "dilations" in op.given), []),
    ("Conv aborts with stride 3", Planted("Conv", "crash", lambda op: 3 in op.attrs["strides"]), []),
    ("depthwise 5x5 Conv is zeros", Planted("Conv", "zeros", lambda op: op.inputs[1].shape[1:] == (1, 5, 5)), []),
    ("Conv above 64 channels is zeros", Planted("Conv", "zeros", lambda op: op.inputs[0].shape[1] > 64), []),
    ("AveragePool counts padding", Planted("AveragePool", {"count_include_pad": 1}), []),
    ("MaxPool hangs with ceil_mode", Planted("MaxPool", "hang", lambda op: op.attrs["ceil_mode"]), []),
    ("LeakyRelu ignores alpha", Planted("LeakyRelu", {"alpha": None}), []),
    ("HardSigmoid ignores beta", Planted("HardSigmoid", {"beta": None}), []),
    ("Softmax ignores axis", Planted("Softmax", {"axis": -1}), []),
    ("Gemm ignores alpha", Planted("Gemm", {"alpha": None}), []),
    ("Pad ignores mode", Planted("Pad", {"mode": "constant"}), []),
    ("DepthToSpace ignores mode", Planted("DepthToSpace", {"mode": None}), []),
    ("Resize ignores its coordinates", Planted("Resize", {"coordinate_transformation_mode": None}), []),
    ("BatchNormalization ignores epsilon", Planted("BatchNormalization", {"epsilon": None}), []),
    ("MatMul of two inputs is zeros", Planted("MatMul", "zeros", lambda op: len(op.variables) == 2), []),
    ("Concat of three is zeros", Planted("Concat", "zeros", lambda op: len(op.inputs) > 2), []),
    ("Mul drops a channel gate", Planted("Mul", "skip", lambda op: op.inputs[0].size > op.inputs[1].size > 1), []),
    ("Sub(constant, x) falls back", Planted("Sub", "cpu", lambda op: op.inputs[0].is_constant), []),
    ("TopK aborts", Planted("TopK", "crash"), ["Relu", "Tanh"]),
    (
        "Relu after Add is dropped",
        Planted("Relu", "skip", lambda op: [one.type for one in op.producers] == ["Add"]),
        ["Add"],
    ),
]


ANY_OPERATOR = {
    "quantised": lambda op: op.is_quantized,
    "float": lambda op: not op.is_quantized,
    "a batch": lambda op: shape(op)[0] > 1,
    "rank 4": lambda op: len(shape(op)) == 4,
    "rank below 4": lambda op: len(shape(op)) < 4,
    "wider than 12": lambda op: shape(op)[-1] > 12,
    "odd width": lambda op: shape(op)[-1] % 2,
    "size a multiple of 3": lambda op: op.output.size % 3 == 0,
    "widest last": lambda op: shape(op)[-1] == max(shape(op)),
}
WINDOW = {
    "strided": lambda op: max(op.attrs["strides"]) > 1,
    "padded": lambda op: any(op.attrs["pads"]),
    "even kernel": lambda op: op.attrs["kernel_shape"][-1] % 2 == 0,
    "kernel above 3": lambda op: max(op.attrs["kernel_shape"]) > 3,
    "stride reaches kernel": lambda op: op.attrs["strides"][-1] >= op.attrs["kernel_shape"][-1],
    "pad reaches stride": lambda op: op.attrs["pads"][-1] >= op.attrs["strides"][-1],
}
AXIS = {
    "last axis": lambda op: op.attrs["axis"] % op.inputs[0].rank == op.inputs[0].rank - 1,
    "long axis": lambda op: op.inputs[0].shape[op.attrs["axis"]] > 8,
}
PAIR = {
    "broadcast": lambda op: op.inputs[0].shape != op.inputs[1].shape,
    "a constant": lambda op: len(op.variables) == 1,
}
CONDITIONS = {
    "Conv": WINDOW | {"grouped": lambda op: op.attrs["group"] > 1},
    **dict.fromkeys(("ConvTranspose", "MaxPool", "AveragePool"), WINDOW),
    **dict.fromkeys(("Concat", "Split", "Gather", "ArgMax"), AXIS),
    **dict.fromkeys(("Sub", "Div", "MatMul"), PAIR),
    "Resize": {
        "linear": lambda op: op.attrs["mode"] == "linear",
        "grows": lambda op: op.output.size > op.inputs[0].size,
    },
    "Pad": {"mirrors": lambda op: op.attrs["mode"] == "reflect", "pads the end": lambda op: op.attrs["pads"][-1] > 0},
}


def shape(op):
    return op.inputs[0].shape or (1,)


def drawn_fault(seed):
    generator = random.Random(seed)
    op = generator.choice(list(CONDITIONS))
    known = CONDITIONS[op] | ANY_OPERATOR
    names = [generator.choice(list(CONDITIONS[op])), *generator.sample(list(known), generator.randint(0, 2))]
    effect = generator.choice(["zeros", "zeros", "cpu", "crash"])
    fault = Planted(op, effect, lambda one: all(known[name](one) for name in names))
    return f"{op} {effect} when {' and '.join(dict.fromkeys(names))}", fault, []


def held_out(ops, wanted):
    """Other draws, at sizes that the suite does not have."""
    suite = Suite(CaseSelection(ops, seed=99), Scheme())
    for family in (family for family in suite.families if wanted in family.ops):
        sizes = {name: Sizes((6, 11, 14, 20, 24, 0)) for name, one in family.options.items() if isinstance(one, Sizes)}
        if "channels" in sizes:
            sizes["channels"] = Sizes((6, 12, 20, 48, 96, 0))
        other = replace(family, options={**family.options, **sizes})
        yield from suite.drawn(other, HELD_OUT if family is FAMILIES.get(wanted) else 4)


def score(name, fault, others, noise):
    """Counts the held-out cases by whether they are faulty, and by the strongest evidence that flags them."""
    device, started = StandIn(fault, noise=noise, places=fault.effect == "cpu"), time.process_time()
    result = probe_toolchain(Session(device), Target(), ProbeOptions(op=[fault.op, *others]))
    seconds, rules = time.process_time() - started, [one.rule for one in result.rules]
    exact, counts = StandIn(fault, places=True), Counter(calls=result.toolchain_calls)
    for case in held_out([fault.op, *others], fault.op):
        outcome = exact(case.graph, case.feeds)
        status = classify(case, outcome, None).status if outcome.status == "ok" else "crash"
        judge = Judge(Target(profiles=(Profile(rule=rules),)), case.graph)
        flags = [rule.evidence for op in case.ops for rule in judge(op).findings]
        if status != "unclear":
            counts["healthy" if status == "right" else "faulty", max(flags, default=None)] += 1
    print(f"{name} ({noise}): {len(result.cases)} cases, {seconds:.0f} CPU s, {summary(counts)}")
    for rule in [rule for rule in rules if rule.fails][:4]:
        print("   ", rule.kind, *rule.ops, *show_pattern(rule), show_limit(rule), flush=True)
    return counts


def summary(counts):
    parts = [f"{counts['calls']} calls"]
    for truth in ("faulty", "healthy"):
        measured, inferred = counts[truth, "measured"], counts[truth, "inferred"]
        total = measured + inferred + counts[truth, None]
        parts.append(f"of {total} {truth} cases, {measured} flagged as measured and {inferred} as inferred")
    return "; ".join(parts)


def healthy(noises):
    for noise in noises or ("int8", "float16"):
        started = time.process_time()
        result = probe_toolchain(Session(StandIn(noise=noise)), Target(), ProbeOptions())
        print(f"{noise}: {result.totals} in {result.toolchain_calls} calls, {time.process_time() - started:.0f} CPU s")
        for case in (case for case in result.cases if case.status != "right"):
            print("   ", case.status, case.name, case.detail, flush=True)


def main(words):
    if words[:1] == ["healthy"]:
        return healthy(words[1:])
    if words[:1] == ["drawn"]:
        first, count = int(words[1]) if words[1:] else 0, int(words[2]) if words[2:] else 30
        chosen = [(seed, drawn_fault(seed)) for seed in range(first, first + count)]
    else:
        chosen = [(at, row) for at, row in enumerate(FAULTS) if not words or any(word in row[0] for word in words)]
    total = sum((score(*row, ("int8", "float16")[at % 2]) for at, row in chosen), Counter())
    return print(f"In all: {summary(total)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
