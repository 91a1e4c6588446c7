"""The documents of `fix` and `fix --run`: before and after, what changed at what cost, and why anything was left."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from npufit.confirmation.findings import toolchain_label
from npufit.confirmation.result import ConfirmedResult
from npufit.numerics.loss import Loss
from npufit.report.balancing import balancing_section
from npufit.report.conversion import conversion_section
from npufit.report.cost import before_and_after
from npufit.report.document import (
    DETAIL,
    PAGE,
    Content,
    Document,
    Field,
    GraphMap,
    NodeList,
    Section,
    Table,
    Text,
    Verbatim,
    at_most,
    fields,
    notes,
    only_in,
    wrote,
)
from npufit.report.findings import (
    finding_facts,
    finding_section,
    finding_sections,
    grouped_findings,
    right_answer,
    target_label,
    whole_answer,
)
from npufit.report.per_tensor import per_tensor_section
from npufit.report.words import count, percent, size, some
from npufit.search.result import AppliedRewrite, TensorRange, ToPaste

if TYPE_CHECKING:
    from npufit.api.fixing import Fixed
    from npufit.api.healing import Healed
    from npufit.prediction.result import CheckResult
    from npufit.repair.result import FaultReport

_MAX_LIMITS = 2
_MAX_FAULTS, _MAX_TRIED, _MAX_NODES = 12, 4, 6
_LABEL_WIDTH = 12


def fix_document(result: Fixed) -> Document:
    answer: list[Content] = [
        Text(f"Predicted for {target_label(result.after)}", "faint"),
        *fields("Before", [whole_answer(result.before)[0], right_answer(result.before)[0]]),
        Field("After", *whole_answer(result.after)),
        Field("", *right_answer(result.after)),
        *_keep_original(result),
    ]
    sections = [
        *_updates(result.before),
        conversion_section(result.conversion),
        before_and_after(result, result.equivalence.loss, result.equivalence.status),
        *_changes(result),
        balancing_section(result.balancing),
        *finding_sections(result.after, is_detail=lambda finding: finding.kind == "slow", left=result.left),
        per_tensor_section(result.after, result.model_file),
        _advice(result),
        notes(result.after.notes),
        wrote(result.written),
        *_cured_findings(result),
    ]
    return Document(Section(answer, label_width=8), sections, maps=_maps(result))


def _keep_original(result: Fixed) -> Iterator[Text]:
    if result.keep_original is True and result.conversion:
        yield Text(f"Keep your {result.conversion.format} file: the ONNX model is no better on this target.", "warn")


def _updates(before: CheckResult) -> Iterator[Section]:
    """The vendor's own cure comes first: it needs no new model, and no board has run ours."""
    for group in grouped_findings(before):
        if all(one.needs_only_firmware for one in group.findings):
            title = f"Try an update first: with {group.first.upgrade}, {group.first.rule} is predicted to go away."
            yield Section([Text(group.first.advice)] if group.first.advice else [], title)


def _maps(result: Fixed) -> list[GraphMap]:
    return [GraphMap("Before", result.before), GraphMap("After", result.after, is_fixed=True)]


def _changes(result: Fixed) -> list[Section]:
    """Each rewrite with its cost, and how the new model compares with the old."""
    alike: dict[tuple[str, ...], list[AppliedRewrite]] = defaultdict(list)
    for applied in result.rewrites:
        alike[*applied.chain, applied.grade].append(applied)
    first, *rest = *(_rewrite(group, result.operations_before) for group in alike.values()), _totals(result)
    return [first, *(replace(section, is_joined=True) for section in rest)]


def _advice(result: Fixed) -> Section:
    return Section(
        [Verbatim(one.lstrip(), indent=1) if isinstance(one, ToPaste) else Text(one) for one in result.advice]
    )


def _cured_findings(result: Fixed) -> Iterator[Section]:
    """For the page, the predicted findings that are gone. What a toolchain showed has sections of its own."""
    left = {group.first.rule for group in grouped_findings(result.after)}
    for group in grouped_findings(result.before):
        if group.first.rule not in left and group.first.origin != "toolchain":
            title = f"Gone: {finding_section(group).title}"
            yield Section(list(finding_facts(group)), title, "good", "cured", shown_in=PAGE)


def _rewrite(group: list[AppliedRewrite], operations_before: int) -> Section:
    names, ops = zip(*dict.fromkeys((applied.node, applied.op) for applied in group))
    parts: list[Content] = [NodeList("at", names, ops)]
    if cured := dict.fromkeys(rule for applied in group for rule in applied.cured):
        parts.append(Field("cures", ", ".join(cured)))
    nodes = count(sum(len(applied.added) for applied in group), "new node")
    work = _growth(sum(applied.added_operations for applied in group), operations_before)
    weights = sum(applied.added_weight_bytes for applied in group)
    parts.append(Field("cost", f"{nodes}, {work} compute" + f", {size(weights)} of new weights" * (weights >= 2**10)))
    worst = max(group, key=lambda applied: applied.largest_error)
    error = f"{worst.largest_error:.2g}" + (" quantisation steps" if worst.error_in_steps else "")
    parts.append(Field("error", f"{f'at most {error}' if worst.largest_error else 'none'} when run alone"))
    if limits := [limit for applied in group for limit in applied.limits]:
        parts.append(Field("holds", _only_while(limits, len(limits)), "warn", _only_while(limits, _MAX_LIMITS)))
    return Section(parts, f"{' + '.join(group[0].chain)} ({group[0].grade})", label_width=7)


def _totals(result: Fixed) -> Section:
    parts: list[Content] = [Field("Clean-ups", "; ".join(result.cleanups) + ".")] if result.cleanups else []
    if result.rewrites:
        growth = _growth(result.operations_after - result.operations_before, result.operations_before)
        nodes_before, nodes_after = len(result.before.nodes), len(result.after.nodes)
        before = "" if result.conversion else f" (before: {nodes_before:,})"  # another format counts otherwise
        parts.append(Field("In all", f"{count(nodes_after, 'node')}{before}, {growth} compute."))
    elif not (result.balancing and result.balancing.steps):
        parts.append(Text("No operator was rewritten."))
    is_sure = result.equivalence.status in ("identical", "rounding")
    parts.append(
        Field("Equivalent" if is_sure else "Checked", result.equivalence.detail, "plain" if is_sure else "warn")
    )
    return Section([*parts, *loss_parts(result.equivalence.loss)])


def _only_while(limits: list[TensorRange], most: int) -> str:
    def end(value: float | None, missing: str) -> str:
        return missing if value is None else f"{value:.3g}"

    ranges = [f"{one.tensor!r} is a number from {end(one.low, '-inf')} to {end(one.high, 'inf')}" for one in limits]
    if ranges[most:]:
        ranges[most:] = [f"likewise {count(len(ranges) - most, 'more tensor')}"]
    return f"only while {', and '.join(ranges)}. Every sample stays well inside that."


def _growth(added: int, total: int) -> str:
    share = percent(abs(added) / total) if total else f"{abs(added):,} operations"
    return f"{share} {'more' if added > 0 else 'less'}" if added else "the same"


def loss_parts(losses: Sequence[Loss]) -> Iterator[Content]:
    rows = [row for loss in losses for row in _loss_rows(loss)]
    yield Table(("SNR", "cosine", "largest error", "largest value", "same top 1", "output"), rows)
    for loss in losses:
        if loss.is_lost:
            lost = "is lost: it " if loss.usability.grade == "ruined" else ""
            yield Text(f"Output {loss.output!r} {lost}{loss.usability.remark}.", "bad")
        if loss.incomparable:
            samples = count(loss.incomparable, "sample")
            yield Text(f"In {samples}, {loss.output!r} has another shape, or is not finite where it was.", "warn")


def _loss_rows(loss: Loss) -> Iterator[tuple[str, ...]]:
    def ratio(db: float | None) -> str:
        return "no error" if db is None else f"{db:.1f} dB"

    top1 = "-" if loss.top1_agreement is None else percent(loss.top1_agreement)
    yield ratio(loss.snr_db), f"{loss.cosine:.4f}", f"{loss.largest_error:.3g}", f"{loss.peak:.3g}", top1, loss.output
    yield from ((ratio(part.snr_db), "", "", "", "", f"{loss.output}: {part.part}") for part in loss.parts)


def heal_document(result: Healed) -> Document:
    sections = [
        *fault_sections(result.faults),
        *other_findings(result.after),
        conversion_section(result.conversion),
        before_and_after(result, result.equivalence.loss, result.equivalence.status),
        *_changes(result),
        _advice(result),
        Section([Field("Learned", some(result.learned))] if result.learned else [], is_joined=True),
        wrote(result.written),
        *_cured_findings(result),
    ]
    return Document(Section(list(_measured_answer(result)), label_width=8), sections, maps=_maps(result))


def _measured_answer(result: Healed) -> Iterator[Content]:
    assert isinstance(result.after, ConfirmedResult)
    resumed = f", {result.resumed_calls} of them before the interruption" if result.resumed_calls else ""
    yield Text(
        f"Measured with {toolchain_label(result.after.toolchain)}: {count(result.calls, 'call')}{resumed}", "faint"
    )
    yield Field("Before", measured_state(result.before))
    yield Field("After", measured_state(result.after), "good" if result.ok else "bad")
    yield from _keep_original(result)
    if result.confirmed_right:
        yield Text(_confirmation(result.after.samples), "good")
    for doubt in result.unconfirmed:
        yield Field("Not confirmed", doubt, "warn")


def fault_sections(faults: list[FaultReport]) -> Iterator[Section]:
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


def other_findings(after: CheckResult) -> Iterator[Section]:
    """Without -v, only those that no fault tells of."""
    told = ("slow", "fallback") if _is_placed(after) else ("slow",)
    return finding_sections(after, is_detail=lambda one: one.origin == "toolchain" or one.kind in told, left=())


def _confirmation(samples: int) -> str:
    if samples == 1:
        return "Confirmed on this input: the outputs and the layers behind them match ONNX Runtime within noise."
    return (
        f"Confirmed on all {samples} samples: the outputs match ONNX Runtime within noise. "
        "So do the layers behind them, on the sample that was furthest off."
    )


def _is_placed(checked: CheckResult) -> bool:
    return any(getattr(node, "confirmed", None) for node in checked.nodes)


def measured_state(checked: CheckResult) -> str:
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
    if fault.cure or fault.cleanups:
        parts.append(Field("cure", " + ".join(fault.cure) or "; ".join(fault.cleanups)))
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
    unlocated = " on the model's form" if fault.cleanups else ", not located"
    what = fault.kind.replace("-", " ") + (f" in {' > '.join(fault.ops)}" if fault.ops else unlocated)
    if is_cured:
        return Section(parts, f"Cured: {what}", "good", "cured", _LABEL_WIDTH)
    return Section(parts, f"Remains: {what}", "bad", fault.kind, _LABEL_WIDTH)
