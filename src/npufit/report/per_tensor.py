"""What per-channel weights cost on a chip that takes one scale a tensor, and the command that mends it."""

import shlex

from msgspec import UNSET

from npufit.prediction.result import CheckResult
from npufit.report.document import Section, Text, Verbatim
from npufit.text import duration


def per_tensor_section(result: CheckResult, model: str) -> Section:
    """`model` is the file that was checked, or empty."""
    other, now = result.per_tensor_estimate, result.estimate.ms
    if other is UNSET or not now or not other.ms:
        return Section([])
    title = f"Per-channel weights make it {now / other.ms:.1f} times as slow."
    times = f"Estimated: {duration(now)} as it is, {duration(other.ms)} with one scale a tensor."
    target = ["-t", result.target or "TARGET", *(["--sdk", result.sdk] if result.sdk else [])]
    command = ["npufit", "quantize", model or "MODEL", *target, "--inputs", "samples.npz", "-o", "per_tensor.onnx"]
    way = Text(f"{times} This quantises it again on your samples, and measures the loss:")
    return Section([way, Verbatim(shlex.join(command))], title, "warn")
