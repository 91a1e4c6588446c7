"""The result of `compare` as text."""

import math
from collections.abc import Sequence

from npufit.comparison.result import CompareResult, Culprit, Layer
from npufit.report.findings import print_notes
from npufit.report.terminal import count, percent, say, some, table

_SHOWN, _SHOWN_OUTPUTS = 10, 4
_PLATFORMS = {"emulator": "on an emulator, not a board", "board": "on a board", "runner": "", "compiler": ""}


def print_compare(result: CompareResult, *, verbose: bool = False) -> None:
    _print_headline(result)
    for mistake in result.harness:
        say()
        say(mistake.message, "plain" if mistake.harmless else "warn", label="Harness: ")
    causes = causes_of(result)
    for first, *repeats in causes if verbose else causes[:_SHOWN]:
        _print_culprit(first, repeats, verbose=verbose)
    if len(causes) > _SHOWN and not verbose:
        say(f"And {count(len(causes) - _SHOWN, 'more cause')}; -v shows all.", "faint")
    if loss := result.quantization_loss:
        say()
        cause = "That is quantisation loss, not a miscompile" if loss.layers else "Quantisation can explain as much"
        say(f"The output is {percent(loss.output_error)} off. {cause}.", "strong")
        if loss.layers:
            say("These layers lose most:", indent=2)
            _print_layers(loss.layers)
        say(loss.advice, indent=2, wrap=False)
    if result.outputs and (verbose or result.source == "outputs"):
        _print_metrics(result)
    if verbose and result.layers:
        say()
        _print_layers(result.layers)
    if result.unmatched:
        say()
        say(f"{count(len(result.unmatched), 'trace')} could not be matched:", "warn")
        for trace in result.unmatched if verbose else result.unmatched[:_SHOWN]:
            say(f"{trace.name}: {trace.reason}", indent=2)
        if len(result.unmatched) > _SHOWN and not verbose:
            say("-v shows all.", "faint", 2)
    print_notes(result.notes)


def causes_of(result: CompareResult) -> list[list[Culprit]]:
    """The culprits, with those that fail in the same way together."""
    causes: dict[str, list[Culprit]] = {}
    for culprit in result.culprits:
        causes.setdefault(culprit.same_as or culprit.node, []).append(culprit)
    return list(causes.values())


def _print_headline(result: CompareResult) -> None:
    judged = result.judged
    subject = count(judged, "output" if result.source == "outputs" else "layer")
    remarks = [f"Output {name!r} {one.remark}." for name, one in result.usability.items() if one.remark]
    within = f"{subject} within the noise of {result.precision}{_sample_words(result)}."
    unsure = [layer for layer in result.layers if layer.status == "unsure"]
    if result.verdict == "crash":
        say(f"The toolchain gave no result ({result.failure}). `npufit reduce` finds the nodes that cause it.", "bad")
    elif result.culprits:
        causes = len(causes_of(result))
        alike = f", with {count(causes, 'cause')}" if causes < len(result.culprits) else ""
        say(f"Mismatch: {count(len(result.culprits), 'culprit')} among {subject}{alike}.", "bad")
    elif not all(mistake.harmless for mistake in result.harness):
        say("Mismatch, but the harness explains everything. No layer is to blame.", "warn")
    elif result.verdict == "mismatch" and any(one.grade == "ruined" for one in result.usability.values()):
        say("Mismatch: an output is too far off to be used.", "bad")
        asked = "Whether a layer is at fault depends on the device's precision. State it with --precision."
        say(asked if unsure else f"No culprit was found: {within}")
    elif unsure:
        error = _share(max(layer.local_error for layer in unsure))
        say(f"Mismatch: up to {error} off, which is more than floating point explains.", "bad")
        say("8-bit noise could. State what the device computes in with --precision, as in --precision int8.")
    elif result.verdict == "incomplete":
        say("No match, since an output was not compared.", "bad")
        say(f"What was compared is right: {within}")
    else:
        left = f" {len(result.layers) - judged:,} more could not be judged." if len(result.layers) > judged else ""
        say(f"Match: {within}{left}", "warn" if left or remarks else "good")
    for remark in remarks[:_SHOWN_OUTPUTS]:
        say(remark, "warn" if result.ok else "plain")
    if len(remarks) > _SHOWN_OUTPUTS:
        say(f"And {count(len(remarks) - _SHOWN_OUTPUTS, 'more output')}; --json lists all.", "faint")
    if result.platform:
        where = f"{result.source} {_PLATFORMS.get(result.platform, '')}".strip()
        say(f"Run with {where}; {count(result.toolchain_calls, 'toolchain call')}.", "faint")


def _sample_words(result: CompareResult) -> str:
    if result.examined_samples < result.samples:
        return f", on the {result.examined_samples} of {result.samples} samples that were furthest off"
    return f", on all {result.samples} samples" if result.samples > 1 else ""


def _print_culprit(culprit: Culprit, repeats: Sequence[Culprit], *, verbose: bool) -> None:
    say()
    say(f"{'' if culprit.located else 'At or before '}{culprit.node} ({culprit.op})", "strong")
    say(culprit.diagnosis, indent=2)
    if repeats:
        names = [one.node for one in repeats]
        say(some(names, len(names) if verbose else 4), indent=2, label=f"Likewise {len(names):,} more: ")
    if len(culprit.nodes) > 1:
        say(some(culprit.nodes, 8), indent=2, label="Judged as one: " if culprit.located else "Somewhere in: ")
    witnesses = "ONNX Runtime and ONNX's own reference agree" if culprit.second_reference else "by ONNX Runtime alone"
    if math.isfinite(culprit.error):
        say(f"{_share(culprit.error)} on the device's own inputs ({witnesses})", indent=2, label="Error: ")
    for defect in culprit.known_defects:
        say(f"{defect.rule} ({defect.evidence}). {defect.message}", indent=2, label="Known defect: ")
        say(
            f"See `npufit explain {defect.rule}`." + (" `npufit fix` has a rewrite." if defect.rewrites else ""),
            indent=4,
        )
    if culprit.heat_maps and culprit.pictures:
        say(f"Heat maps of its worst channel, {list(culprit.pictures.channel)}:", indent=2)
        for path in culprit.heat_maps.values():
            say(path, "faint", 4, wrap=False)


def _print_layers(layers: Sequence[Layer]) -> None:
    rows = [
        (
            layer.status,
            _share(layer.local_error),
            _share(layer.accumulated_error),
            _share(layer.clipped),
            layer.op,
            layer.node,
        )
        for layer in layers
    ]
    table(("status", "own error", "accumulated", "clipped", "op", "node"), rows)


def _print_metrics(result: CompareResult) -> None:
    names = ("acc", "rmse", "mae", "l2r", "mean", "std", "snr", "nse", "cos")
    rows = []
    for output in result.outputs:
        values = {name: getattr(output.metrics, name) for name in names}
        digits = {name: 9 if name in ("rmse", "mae", "l2r") else 6 for name in names}
        cells = [f"{values[name]:.{digits[name]}f}" for name in names[1:]]
        rows.append(("n.a." if values["acc"] is None else f"{values['acc']:.2%}", *cells, output.name))
    say()
    say("Metrics:", "strong")
    for columns in (slice(4), slice(4, len(names))):  # in two halves, to fit 80 columns
        table((*names[columns], "output"), [(*row[columns], row[-1]) for row in rows])


def _share(error: float) -> str:
    return "?" if math.isnan(error) else "infinite" if math.isinf(error) else percent(error)
