"""The result of `fix --run` as text: what the toolchain confirmed, each fault with its cure, and what stays open."""

import math

from npufit.confirmation.findings import witness
from npufit.confirmation.result import ConfirmedResult
from npufit.prediction.result import CheckResult
from npufit.repair.result import FaultReport, HealResult
from npufit.report.findings import grouped_findings, print_group, whole_answer
from npufit.report.fix import print_advice, print_changes
from npufit.report.terminal import count, say, say_written, some

_MAX_FAULTS, _MAX_FORMS = 12, 4
_KINDS = {"wrong-result": "wrong result", "crash": "crash", "fallback": "fallback"}


def print_heal(result: HealResult, written: str, *, verbose: bool = False) -> None:
    assert isinstance(result.after, ConfirmedResult)
    resumed = f", {result.resumed_calls} of them before the interruption" if result.resumed_calls else ""
    say(f"Measured with {witness(result.after.toolchain)}: {count(result.calls, 'call')}{resumed}", "faint")
    say(_state(result.before), label="Before: ")
    say(_state(result.after), "good" if result.ok else "bad", label="After:  ")
    if result.confirmed_right:
        say(_confirmation(result.after.samples), "good")
    for doubt in result.unconfirmed:
        say(doubt, "warn", label="Not confirmed: ")
    untried = [one for one in result.faults if one.kind == "fallback" and not one.tried and not one.reproducer]
    faults = sorted(
        (one for one in result.faults if one not in untried),
        key=lambda fault: (fault.status == "cured", fault.kind == "fallback"),
    )
    for fault in faults[: None if verbose else _MAX_FAULTS]:
        say()
        _print_fault(fault, verbose)
    if len(faults) > _MAX_FAULTS and not verbose:
        say(f"and {count(len(faults) - _MAX_FAULTS, 'more fault')}; --verbose shows all", "faint")
    for message in dict.fromkeys(fault.message for fault in untried):
        names = [name for fault in untried if fault.message == message for name in fault.nodes]
        say()
        say(f"Remains: fallback of {count(len(names), 'operator')}, with no form to try", "bad")
        say(some(names, len(names) if verbose else 6), indent=2, label="at:         ")
        say(message, indent=2, label="seen:       ")
    for group in grouped_findings(result.after):
        finding = group.findings[0]
        is_told = finding.origin == "toolchain" or (finding.kind == "fallback" and _is_placed(result.after))
        if verbose or (finding.kind != "slow" and not is_told):
            say()
            print_group(group, verbose=verbose, rewrites_tried=True)
    say()
    print_changes(result, verbose)
    print_advice(result)
    if result.learned:
        say(some(result.learned), label="Learned: ")
    say_written(written)


def _confirmation(samples: int) -> str:
    if samples == 1:
        return "Confirmed on this input: the outputs and the layers behind them match ONNX Runtime within noise."
    return (
        f"Confirmed on all {samples} samples: the outputs match ONNX Runtime within noise. "
        "So do the layers behind them, on the sample that was furthest off."
    )


def _is_placed(checked: CheckResult) -> bool:
    return any(getattr(node, "confirmed", None) for node in checked.nodes)


def _state(checked: CheckResult) -> str:
    assert isinstance(checked, ConfirmedResult)
    if not checked.toolchain.built:
        return "The toolchain fails on it."
    findings = (group.findings[0] for group in grouped_findings(checked))
    origins = [one.origin for one in findings if one.fails and one.kind != "fallback"]
    words = ["Its outputs are within noise." if checked.outputs else "It builds."]
    if remarked := next((one for one in checked.outputs if one.remark), None):
        noise = ", within the noise of its precision" if remarked.within_noise else ""
        words = [f"Output {remarked.name!r} {remarked.remark}{noise}."]
    if errors := [one.error for one in checked.outputs if not one.within_noise and one.usable is not None]:
        words = [f"An output is {f'{max(errors):.1%} off' if max(errors) < math.inf else 'not finite, or misshapen'}."]
    if origins:
        is_seen = "toolchain" in origins
        seen = "Not right." if errors or False in (one.usable for one in checked.outputs) else "Yet a layer is wrong."
        words.append(seen if is_seen else "Predicted to go wrong, though this run did not show it.")
    if _is_placed(checked) or checked.target:
        words.append(whole_answer(checked)[0] + ("" if _is_placed(checked) else " That is only predicted."))
    return " ".join(words)


def _print_fault(fault: FaultReport, verbose: bool) -> None:
    place = f" in {' > '.join(fault.ops)}" if fault.ops else ", not located"
    is_cured = fault.status == "cured"
    say(f"{'Cured' if is_cured else 'Remains'}: {_KINDS[fault.kind]}{place}", "good" if is_cured else "bad")
    if fault.nodes:
        say(some(fault.nodes, len(fault.nodes) if verbose else 6), indent=2, label="at:         ")
    say(fault.message, indent=2, label="seen:       ")
    if fault.cure:
        say(" + ".join(fault.cure), indent=2, label="cure:       ")
    tried = [f"{form}: {outcome}" for form, outcome in fault.tried.items()]
    if verbose or not is_cured:
        for line in tried[: None if verbose else _MAX_FORMS] or ["no equivalent form was run"][: len(fault.ops)]:
            say(line, indent=2, label="tried:      ")
        if len(tried) > _MAX_FORMS and not verbose:
            say(f"and {count(len(tried) - _MAX_FORMS, 'more form')}; --verbose shows all", "faint", 14)
    if fault.reproducer:
        say(fault.reproducer, indent=2, label="reproducer: ", wrap=False)
    elif fault.reproducer_has_your_values:
        withheld = "none, since only your own weights or data show it; `npufit reduce --keep-values` writes one"
        say(withheld, indent=2, label="reproducer: ")
    elif not is_cured:
        say("none yet; `npufit reduce` searches for one", indent=2, label="reproducer: ")
