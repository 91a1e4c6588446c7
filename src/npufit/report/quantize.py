"""The result of `quantize` as text: the scheme, the loss, and what the target is predicted to do with the model."""

from collections import defaultdict

from npufit.quantization.result import LOST_OUTPUT, QuantizeResult
from npufit.report.findings import (
    grouped_findings,
    print_groups,
    print_notes,
    print_prediction,
)
from npufit.report.loss import print_loss
from npufit.report.terminal import count, say, say_written, some


def print_quantize(result: QuantizeResult, written: str, *, verbose: bool = False) -> None:
    activations = f"{'symmetric ' if result.symmetric_activations else ''}{result.activations} activations"
    weights = f"{result.weights} weights per {'channel' if result.per_channel else 'tensor'}"
    say(f"{count(result.operators, 'operator')}, with {activations} and {weights}.", label="Quantised: ")
    _print_changes(result, verbose)
    say()
    data = count(result.samples, "random sample" if result.random_data else "sample")
    say(f"Loss against the original on ONNX Runtime, over the {data} that gave the ranges:")
    print_loss(result.loss)
    if result.noise_sources:
        places = [f"{one.node} ({one.op}, down to {one.snr_db_after:.0f} dB)" for one in result.noise_sources]
        say(
            f"{', '.join(places)}, on the first sample. "
            "--keep-float NODE spares them, or --precision int16 on a chip that has it.",
            label="Most is lost at: ",
        )
    say()
    print_prediction(result.after)
    groups = grouped_findings(result.after)
    print_groups((group for group in groups if verbose or group.findings[0].kind != "slow"), verbose=verbose)
    if any(group.findings[0].fails and group.findings[0].rule != LOST_OUTPUT for group in groups):
        say()
        say("On the new model, `npufit fix` tells why each of these is left, and `npufit split` cuts off a CPU tail.")
    print_notes(result.after.notes)
    if result.notes:
        say()
    for note in result.notes:
        say(note, "warn")
    say_written(written)


def _print_changes(result: QuantizeResult, verbose: bool) -> None:
    if result.cleanups:
        say("; ".join(result.cleanups) + ".", label="Clean-ups: ")
    if result.rewrites:
        say(", ".join(f"{name} ({times})" for name, times in result.rewrites.items()) + ".", label="Rewrites:  ")
    by_reason: dict[str, list[str]] = defaultdict(list)
    for entry in result.in_float:
        by_reason[entry.reason].append(f"{entry.node} ({entry.op})")
    for reason, names in by_reason.items():
        say(f"{some(names, len(names) if verbose else 4)}: {reason}.", label="In float:  ")
