"""Findings that rest on the toolchain's own output."""

import math
from collections import Counter

from npufit.check.result import Finding
from npufit.toolchains.account import Account, Accuracy, Doubt, Message, Placed

_PLATFORMS = {"board": "on a board", "emulator": "on an emulator", "compiler": "compiler only", "runner": ""}
# Healthy int8 networks reach cos 0.997 on a board, and one fed noise as its state 0.84. Reported faults: 0.61, -0.86.
_WRONG_BELOW_COS, _SUSPECT_BELOW_COS, _SUSPECT_ABOVE_L2R, _WRONG_ABOVE_L2R = 0.7, 0.95, 0.3, 1.0


def witness(account: Account) -> str:
    """Who confirmed it, and on what."""
    if account.platform == "runner":
        return "the runner, on whatever stands behind it"
    return f"{' '.join(filter(None, (account.tool, account.version)))}, {_PLATFORMS[account.platform]}"


def fallback(account: Account, placed: Placed) -> Finding:
    seen = {"reason": placed.reason} if placed.reason else {}
    message = "The toolchain runs it on the CPU."
    if placed.basis == "likely":
        message = "The toolchain runs such an operator on the CPU without naming it, and this node fits best."
    rule = "toolchain-fallback" if placed.basis == "stated" else "toolchain-fallback-likely"
    return Finding(rule, "fallback", "measured", message, witness(account), seen=seen)


def unnamed_fallback(account: Account, doubts: list[Doubt]) -> list[Finding]:
    parts = []
    for doubt in (doubt for doubt in doubts if doubt.placement == "cpu"):
        among = ", ".join(doubt.candidates[:10]) + (" ..." if len(doubt.candidates) > 10 else "")
        parts.append(f"{doubt.count} {doubt.op or 'more'}" + (f" (among {among})" if among and doubt.op else ""))
    if not parts:
        return []
    message = f"The toolchain runs operators on the CPU that its output does not tie to a node: {'; '.join(parts)}."
    advice = "Give --log the whole output folder, whose other files name the nodes."
    return [Finding("toolchain-fallback-unnamed", "fallback", "measured", message, witness(account), advice=advice)]


def fallback_without_model(account: Account) -> list[Finding]:
    ops = Counter(step.op or "other" for step in account.steps if step.placement == "cpu" and not step.conversion)
    listed = sum(step.placement == "cpu" for step in account.steps)
    if account.counts.get("cpu", 0) > listed:
        ops["other"] += account.counts["cpu"] - listed
    if not ops:
        return []
    message = f"The toolchain runs these on the CPU: {', '.join(f'{number} {op}' for op, number in ops.most_common())}."
    advice = "Give the model as well, to see them by node name and with the rule behind each."
    return [Finding("toolchain-fallback", "fallback", "measured", message, witness(account), advice=advice)]


def conversions(account: Account) -> list[Finding]:
    """Conversions on the CPU where no operator is: they serve a float input or output."""
    on_cpu = [step for step in account.steps if step.placement == "cpu"]
    if not on_cpu or not all(step.conversion for step in on_cpu):
        return []
    message = f"The CPU converts between float and int8 in {', '.join(step.label for step in on_cpu[:8])}."
    advice = "Keep inputs and outputs in int8, which is the default without --input-data-type and --output-data-type."
    return [Finding("toolchain-conversions", "slow", "measured", message, witness(account), advice=advice)]


def from_message(message: Message, suspects: list[str] | None = None) -> Finding:
    assert message.kind
    seen = {"log": message.text}
    if message.subjects and not message.nodes:
        seen["names"] = ", ".join(message.subjects[:4]) + (" ..." if len(message.subjects) > 4 else "")
    if suspects:
        seen["suspects"] = ", ".join(suspects[:10]) + (" ..." if len(suspects) > 10 else "")
    return Finding(
        message.id, message.kind, message.evidence, message.meaning, message.source, seen=seen, advice=message.advice
    )


def from_accuracy(account: Account) -> list[Finding]:
    return [finding for output in account.accuracy if (finding := _judged(account, output))]


def _judged(account: Account, output: Accuracy) -> Finding | None:
    cos, l2r = output.metrics.get("cos", 1.0), output.metrics.get("l2r", 0.0)
    is_exact = output.metrics.get("rmse") == 0
    is_off = cos < _SUSPECT_BELOW_COS or l2r > _SUSPECT_ABOVE_L2R or math.isnan(cos + l2r)
    if is_exact or not (is_off or output.constant is not None):
        return None
    is_wrong = (
        cos < _WRONG_BELOW_COS or l2r > _WRONG_ABOVE_L2R or math.isnan(l2r) or (is_off and output.constant is not None)
    )
    message = f"Output {output.output} is further from the reference than quantisation usually takes it."
    if output.constant is not None:
        message = f"Output {output.output} is {output.constant:g} everywhere, whatever the input."
    return Finding(
        "toolchain-wrong-output" if is_wrong else "toolchain-odd-output",
        "wrong-result",
        "measured" if is_wrong else "inferred",
        message,
        witness(account),
        seen={name: f"{output.metrics[name]:.4g}" for name in ("cos", "l2r", "rmse") if name in output.metrics},
        advice="`npufit compare MODEL --outputs network_val_io.npz` looks for the node.",
    )


def split(account: Account) -> Finding:
    message = f"The toolchain splits the model into {account.partitions} subgraphs, with the CPU between them."
    return Finding("toolchain-split", "fallback", "measured", message, witness(account))
