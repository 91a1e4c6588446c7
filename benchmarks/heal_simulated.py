"""Plants seeded faults in a SYNTHETIC 8-bit device, and counts how many `fix --run` cures and in how many calls.

python -m benchmarks.heal_simulated [--cases 100] [--seed 0] [--noise grid|added] [--faults 1] [MODEL]

The score does not rest on npufit's own verdict. A model is cured when the device without its noise agrees with
ONNX Runtime on another input, and worse when the noisy device is further off than it was with the original.
"""

import argparse
import time
from collections import Counter
from itertools import islice

import numpy as np

from npufit.api.fixing import FixOptions
from npufit.api.healing import heal
from npufit.graph import load
from npufit.numerics.measures import relative_error
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rules.target import Target
from tests.simulation import faults
from tests.simulation.device import StandIn
from tests.simulation.networks import BLOCKS, network

FAMILIES = ("attribute", "input", "padding", "fusion", "abort")
VISIBLE = 0.03  # a planted fault must move the outputs by this much
_REQUIRED = ("kernel_shape", "blocksize", "size", "group", "to")


def plantable(graph, family):
    found = []
    for op in graph.ops():
        node = op.node
        if family == "attribute":
            found += [faults.attribute_ignored(node.op, name) for name in node.attributes if name not in _REQUIRED]
        elif family == "input" and node.op not in ("MatMul", "Gather", "Where"):
            first = 2 if node.op in ("Conv", "ConvTranspose", "Gemm") else 1
            found += [faults.input_dropped(node.op, index) for index in range(first, min(len(op.inputs), 3))]
        elif family == "padding":
            found.append(faults.padding_wrong(node.op))
        elif family == "fusion":
            found += [faults.wrong_fusion(one.node.op, node.op) for one in op.producers]
        elif family == "abort":
            found += [faults.abort(node.op), *(faults.abort(node.op, name) for name in list(node.attributes)[:1])]
    return list({one.label: one for one in found if any(map(one.strikes, graph.ops()))}.values())


def error_on(planted, noise, graph, feeds, expected):
    outcome = StandIn(*planted, noise=noise)(graph, feeds)
    if outcome.status != "ok":
        return float("inf")
    return max(relative_error(expected[name], outcome.outputs[name]) for name in expected)


def is_visible(planted, graph):
    feeds = random_inputs(graph, seed=1)
    return error_on([planted], None, graph, feeds, run(graph, feeds)) > VISIBLE


def seeded_faults(options):
    for seed in range(options.seed, options.seed + options.cases):
        random = np.random.default_rng(seed)
        blocks = [BLOCKS[name] for name in random.choice(list(BLOCKS), options.blocks, replace=False)]
        graph, planted = load(options.model) if options.model else network(blocks, seed), []
        for family in (FAMILIES[(seed + turn) % len(FAMILIES)] for turn in range(options.faults)):
            planted += islice(
                (one for one in random.permutation(plantable(graph, family)) if is_visible(one, graph)), 1
            )
        yield seed, graph, planted


def every_fault():
    """Each fault that can be planted in any block, once."""
    seen = set()
    for name, block in BLOCKS.items():
        graph = network([block])
        for one in (one for family in FAMILIES for one in plantable(graph, family)):
            if one.label not in seen and is_visible(one, graph):
                seen.add(one.label)
                yield name, graph, [one]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="in place of the seeded networks")
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--noise", default="grid", choices=["grid", "added", "half"])
    parser.add_argument("--faults", type=int, default=1, help="in each device; 0 counts false alarms")
    parser.add_argument("--blocks", type=int, default=6)
    parser.add_argument("--every", action="store_true", help="each fault of each block, in place of seeded ones")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    totals, calls = Counter(), []
    for seed, graph, planted in every_fault() if options.every else seeded_faults(options):
        feeds = random_inputs(graph, seed=1)
        expected = run(graph, feeds)
        started, tell = time.process_time(), print if options.verbose else lambda _: None
        device = StandIn(*planted, noise=options.noise)
        fixed, result = heal(graph, Target(), FixOptions(max_calls=15, tell=tell), toolchain=device)
        seconds = time.process_time() - started
        before, after = (error_on(planted, options.noise, one, feeds, expected) for one in (graph, fixed))
        is_cured = error_on(planted, None, fixed, feeds, expected) < 1e-3
        verdicts = {"cured": is_cured, "confirmed": result.confirmed, "worse": after > 1.1 * before + 0.005}
        verdicts |= {"falsely confirmed": result.confirmed and not is_cured, "changed": bool(result.rewrites)}
        totals.update(name for name, holds in verdicts.items() if holds)
        calls.append(result.calls)
        label = ", ".join(one.label for one in planted)
        cures = ", ".join(dict.fromkeys("+".join(one.chain) for one in result.rewrites))
        mark = "ok  " if is_cured and result.confirmed and not verdicts["worse"] else "MISS"
        print(f"{mark} {seed} {label}: {result.calls} calls, {seconds:.1f} s, {before:.1%} to {after:.1%}, {cures}")
        for fault in result.faults if mark == "MISS" or options.verbose else ():
            print("      ", fault.status, fault.kind, fault.ops, fault.message, fault.tried if options.verbose else "")
    print(f"{len(calls)} cases: {dict(totals)}; calls: median {np.median(calls):g}, most {max(calls)}")


if __name__ == "__main__":
    main()
