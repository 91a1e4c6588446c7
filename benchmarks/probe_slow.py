"""Probes a SYNTHETIC slow toolchain on a simulated clock, and tests the profile on disk against fresh cases.

python -m benchmarks.probe_slow [MINUTES ...]

A call takes 5 s and 20 ms a node, and the first 30 s more. Three forms hang, three crash, two operators crash only in
one model together, and a model with more than 100 inputs is refused.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from npufit.api.probing import ProbeOptions, probe_toolchain
from npufit.prediction.judge import Judge
from npufit.probing.priority import stages
from npufit.probing.suite import CaseSelection, Suite
from npufit.rules.catalog import read_profile
from npufit.rules.schema import Scheme
from npufit.rules.target import Target
from tests.simulation.faults import Planted
from tests.simulation.slow import SlowStandIn

FAULTS = (
    Planted("MaxPool", "hang", lambda op: op.attrs["ceil_mode"]),
    Planted("Resize", "hang", lambda op: op.attrs["mode"] == "cubic"),
    Planted("TopK", "hang"),
    Planted("Conv", "crash", lambda op: 3 in op.attrs["strides"]),
    Planted("Pad", "crash", lambda op: op.attrs["mode"] == "edge"),
    Planted("Einsum", "crash"),
    Planted("Gemm", "crash", lambda op: any(node.op == "Softmax" for node in op.graph.nodes[::7])),
    Planted("Slice", "cpu", lambda op: any(step != 1 for step in op.attrs["steps"])),
    Planted("Sub", "cpu", lambda op: op.inputs[0].is_constant),
    *(Planted(op, "cpu") for op in ("Exp", "Erf", "ArgMax", "LRN")),
    Planted("AveragePool", {"count_include_pad": 1}),
    Planted("LeakyRelu", {"alpha": None}),
)
KINDS = {"hang": "crash", "crash": "crash", "cpu": "fallback"}


def score(path: Path, cases: list) -> str:
    judge, counts = Judge(Target(profiles=(read_profile(path),)), cases[0].graph), Counter()
    for case in cases:
        verdict, effects = judge(case.ops[0]), [one.effect for one in FAULTS if one.strikes(case.ops[0])]
        said = {rule.kind for rule in verdict.rules if rule.fails}
        if kinds := {KINDS[effect] for effect in effects if isinstance(effect, str)}:
            counts["faulty, flagged" if kinds & said else f"faulty, {verdict.placement}"] += 1
        elif not effects:
            counts["healthy, flagged" if said else f"healthy, {verdict.placement}"] += 1
    return "; ".join(f"{name}: {count}" for name, count in sorted(counts.items()))


def main(minutes: list[float]) -> None:
    suite = Suite(CaseSelection(forms=["float"], seed=1), Scheme())
    drawn = [
        case for family in suite.families if len(family.ops) == 1 for case in suite.drawn(family, 1 + family.draws // 4)
    ]
    usual = [case for stage in stages(drawn, is_quantized_first=False)[:3] for case in stage]
    device, due, tasks = SlowStandIn(*FAULTS, start=30, places=True, most_inputs=100), sorted(minutes), [""]
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.toml")

        def report() -> None:
            hangs = f"{sum(device.waits):.0f} s in {len(device.waits)} hangs"
            print(f"{device.now / 60:.1f} min, {device.calls} calls, {hangs}: {tasks[-1]}")
            if path.exists():
                print(f"  usual cases: {score(path, usual)}\n  all cases: {score(path, drawn)}", flush=True)

        def progress(task: str, done: int, total: int) -> None:
            tasks.append(f"{task}, {done} of {total}")
            if due[:-1] and device.now >= 60 * due[0]:
                due.pop(0)
                report()

        options = ProbeOptions(output=path, minutes=due[-1], progress=progress)
        probe_toolchain(device.session(), Target(), options)
        report()
    print(f"{time.process_time() - started:.0f} CPU seconds")


if __name__ == "__main__":
    main([float(one) for one in sys.argv[1:]] or [2, 5, 20])
