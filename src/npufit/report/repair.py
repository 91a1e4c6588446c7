"""The document of `fix --run`: what the toolchain confirmed, each fault with its cure, and what stays open."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from npufit.confirmation.findings import toolchain_label
from npufit.confirmation.result import ConfirmedResult
from npufit.report.document import (
    DETAIL,
    Content,
    Document,
    Field,
    NodeList,
    Section,
    Text,
    Verbatim,
    at_most,
    only_in,
    wrote,
)
from npufit.report.findings import finding_section, grouped_findings, whole_answer
from npufit.report.fix import advice, before_and_after, changes, cured_findings
from npufit.report.words import count, some

if TYPE_CHECKING:
    from npufit.api.healing import Healed
    from npufit.prediction.result import CheckResult
    from npufit.repair.result import FaultReport

_MAX_FAULTS, _MAX_TRIED, _MAX_NODES = 12, 4, 6
_LABEL_WIDTH = 12
_KINDS = {"wrong-result": "wrong result", "crash": "crash", "fallback": "fallback"}


def heal_document(result: Healed) -> Document:
    sections = [
        *_faults(result.faults),
        *_other_findings(result.after),
        *changes(result),
        advice(result),
        Section([Field("Learned", some(result.learned))] if result.learned else [], is_joined=True),
        wrote(result.written),
        *cured_findings(result),
    ]
    return Document(Section(list(_answer(result)), label_width=8), sections, maps=before_and_after(result))


def _answer(result: Healed) -> Iterator[Content]:
    assert isinstance(result.after, ConfirmedResult)
    resumed = f", {result.resumed_calls} of them before the interruption" if result.resumed_calls else ""
    yield Text(
        f"Measured with {toolchain_label(result.after.toolchain)}: {count(result.calls, 'call')}{resumed}", "faint"
    )
    yield Field("Before", _state(result.before))
    yield Field("After", _state(result.after), "good" if result.ok else "bad")
    if result.confirmed_right:
        yield Text(_confirmation(result.after.samples), "good")
    for doubt in result.unconfirmed:
        yield Field("Not confirmed", doubt, "warn")


def _faults(faults: list[FaultReport]) -> Iterator[Section]:
    """Those that remain come first. Fallbacks for which there was nothing to try come last, by their message."""
    untried = [one for one in faults if one.kind == "fallback" and not one.tried and not one.reproducer]
    tried = sorted(
        (one for one in faults if one not in untried),
        key=lambda fault: (fault.status == "cured", fault.kind == "fallback"),
    )
    more = Text(f"and {count(len(tried) - _MAX_FAULTS, 'more fault')}; --verbose shows all", "faint")
    yield from at_most(_MAX_FAULTS, list(map(_fault, tried)), Section([more], is_joined=True))
    for message in dict.fromkeys(fault.message for fault in untried):
        names = [name for fault in untried if fault.message == message for name in fault.nodes]
        title = f"Remains: fallback of {count(len(names), 'operator')}, with no alternative to try"
        parts: list[Content] = [NodeList("at", names, most=_MAX_NODES), Field("seen", message)]
        yield Section(parts, title, "bad", "fallback", _LABEL_WIDTH)


def _other_findings(after: CheckResult) -> Iterator[Section]:
    """Without -v, only those that no fault tells of."""
    for group in grouped_findings(after):
        section, finding = finding_section(group, rewrites_tried=True), group.first
        is_told = finding.origin == "toolchain" or (finding.kind == "fallback" and _is_placed(after))
        yield replace(section, shown_in=DETAIL) if is_told or finding.kind == "slow" else section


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
    findings = (group.first for group in grouped_findings(checked))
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


def _fault(fault: FaultReport) -> Section:
    is_cured = fault.status == "cured"
    parts: list[Content] = [NodeList("at", fault.nodes, most=_MAX_NODES)] if fault.nodes else []
    parts.append(Field("seen", fault.message))
    if fault.cure:
        parts.append(Field("cure", " + ".join(fault.cure)))
    tried = [Field("tried", f"{label}: {outcome}") for label, outcome in fault.tried.items()]
    if fault.ops and not tried:
        tried = [Field("tried", "no alternative was run")]
    more = Field("", f"and {count(len(tried) - _MAX_TRIED, 'more alternative')}; --verbose shows all", "faint")
    parts += only_in(DETAIL, tried) if is_cured else at_most(_MAX_TRIED, tried, more)
    if fault.reproducer:
        parts.append(Verbatim(fault.reproducer, label="reproducer"))
    elif fault.reproducer_has_your_values:
        withheld = "none, since only your own weights or data show it; `npufit reduce --keep-values` writes one"
        parts.append(Field("reproducer", withheld))
    elif not is_cured:
        parts.append(Field("reproducer", "none yet; `npufit reduce` searches for one"))
    what = _KINDS[fault.kind] + (f" in {' > '.join(fault.ops)}" if fault.ops else ", not located")
    if is_cured:
        return Section(parts, f"Cured: {what}", "good", "cured", _LABEL_WIDTH)
    return Section(parts, f"Remains: {what}", "bad", fault.kind, _LABEL_WIDTH)
