"""The document of `compare`: the verdict, each cause with its pictures, then the layers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec import UNSET

from npufit.report.document import (
    DETAIL,
    PAGE,
    TERMINAL,
    Alarm,
    Content,
    Document,
    Field,
    GraphMap,
    NodeList,
    Pictures,
    Section,
    Table,
    Text,
    Verbatim,
    at_most,
    notes,
    only_in,
)
from npufit.report.words import count, percent, some

if TYPE_CHECKING:
    from npufit.api.comparing import Compared
    from npufit.comparison.summary import QuantizationLoss, Unmatched
    from npufit.device.examination import Culprit, Layer
    from npufit.numerics.diagnosis import HeatMaps

_SHOWN, _SHOWN_OUTPUTS = 10, 4
_METRIC_FORMATS = {"acc": ".2%", "rmse": ".9f", "mae": ".9f", "l2r": ".9f"}
_PLATFORMS = {
    "emulator": "on an emulator, not a board",
    "board": "on a board",
    "simulator": "on its simulator, which does not run the compiled model",
}


def compare_document(result: Compared) -> Document:
    causes = [_cause(first, repeats) for first, *repeats in _causes(result)]
    more = Text(f"And {count(len(causes) - _SHOWN, 'more cause')}; -v shows all.", "faint")
    sections = [
        *(Section([Field("Set-up", one.message, "plain" if one.harmless else "warn")]) for one in result.harness),
        *at_most(_SHOWN, causes, Section([more], is_joined=True)),
    ]
    if result.quantization_loss:
        sections.append(_quantization_loss(result.quantization_loss))
    if result.outputs:
        sections += [_metrics(result)] if result.source == "outputs" else only_in(DETAIL, [_metrics(result)])
    sections.append(Section([_layer_table(result.layers)], shown_in=DETAIL))
    if result.unmatched:
        sections.append(_unmatched(result.unmatched))
    sections.append(notes(result.notes))
    maps = [GraphMap("Layers", result)]
    return Document(Section(list(_answer(result))), sections, maps, maps_come_first=False, plotted=result.layers)


def _causes(result: Compared) -> list[list[Culprit]]:
    """The culprits, with those that fail in the same way together."""
    causes: dict[str, list[Culprit]] = {}
    for culprit in result.culprits:
        causes.setdefault(culprit.same_as or culprit.node, []).append(culprit)
    return list(causes.values())


def _answer(result: Compared) -> Iterator[Text]:
    judged = result.judged
    subject = count(judged, "output" if result.source == "outputs" else "layer")
    remarks = [f"Output {name!r} {one.remark}." for name, one in result.usability.items() if one.remark]
    within = f"{subject} within the noise of {result.precision}{_sample_words(result)}."
    unsure = [layer for layer in result.layers if layer.status == "unsure"]
    if result.verdict == "crash":
        yield Text(
            f"The toolchain gave no result ({result.failure}). `npufit reduce` finds the nodes that cause it.", "bad"
        )
    elif result.culprits:
        causes = len(_causes(result))
        alike = f", with {count(causes, 'cause')}" if causes < len(result.culprits) else ""
        yield Text(f"Mismatch: {count(len(result.culprits), 'culprit')} among {subject}{alike}.", "bad")
    elif not all(mistake.harmless for mistake in result.harness):
        yield Text("Mismatch, but the set-up explains everything. No layer is to blame.", "warn")
    elif result.verdict == "mismatch" and any(one.grade == "ruined" for one in result.usability.values()):
        yield Text("Mismatch: an output is too far off to be used.", "bad")
        asked = "Whether a layer is at fault depends on the device's precision. State it with --precision."
        yield Text(asked if unsure else f"No culprit was found: {within}")
    elif unsure:
        error = _share(max(layer.local_error for layer in unsure))
        yield Text(f"Mismatch: up to {error} off, which is more than floating point explains.", "bad")
        yield Text("8-bit noise could. State what the device computes in with --precision, as in --precision int8.")
    elif result.verdict == "incomplete":
        yield Text("No match, since an output was not compared.", "bad")
        yield Text(f"What was compared is right: {within}")
    else:
        left = f" {len(result.layers) - judged:,} more could not be judged." if len(result.layers) > judged else ""
        yield Text(f"Match: {within}{left}", "warn" if left or remarks else "good")
    for remark in remarks[:_SHOWN_OUTPUTS]:
        yield Text(remark, "warn" if result.ok else "plain")
    if len(remarks) > _SHOWN_OUTPUTS:
        yield Text(f"And {count(len(remarks) - _SHOWN_OUTPUTS, 'more output')}; --json lists all.", "faint")
    if result.platform:
        where = f"{result.source} {_PLATFORMS.get(result.platform, '')}".strip()
        yield Text(f"Run with {where}; {count(result.toolchain_calls, 'toolchain call')}.", "faint")
    for first in result.culprits[:1]:  # on a page, the plot stands between the answer and the causes
        yield Text(f"{first.node} ({first.op}): {first.diagnosis}", shown_in=PAGE)


def _sample_words(result: Compared) -> str:
    if result.examined_samples < result.samples:
        return f", on the {result.examined_samples} of {result.samples} samples that were furthest off"
    return f", on all {result.samples} samples" if result.samples > 1 else ""


def _cause(culprit: Culprit, repeats: Sequence[Culprit]) -> Section:
    parts: list[Content] = [NodeList("At", [culprit.node], shown_in=PAGE), Text(culprit.diagnosis)]
    if repeats:
        parts.append(NodeList(f"Likewise {len(repeats):,} more", [one.node for one in repeats]))
    if len(culprit.nodes) > 1:
        parts.append(Field("Judged as one" if culprit.located else "Somewhere in", some(culprit.nodes, 8)))
    judges = "ONNX Runtime and ONNX's own reference agree" if culprit.second_reference else "by ONNX Runtime alone"
    if math.isfinite(culprit.error):
        parts.append(Field("Error", f"{_share(culprit.error)} on the device's own inputs ({judges})"))
    for defect in culprit.known_defects:
        cure = " `npufit fix` has a rewrite." if defect.rewrites else ""
        parts.append(Field("Known defect", f"{defect.rule} ({defect.evidence}). {defect.message}"))
        parts.append(Text(f"See `npufit explain {defect.rule}`.{cure}", indent=1))
    if culprit.pictures:
        parts += _heat_maps(culprit.pictures, list(culprit.heat_maps.values()))
    index = "" if culprit.index is UNSET else f"#{culprit.index} "
    title = f"{'' if culprit.located else 'At or before '}{culprit.node} ({index}{culprit.op})"
    return Section(parts, title, "bad", "wrong-result")


def _heat_maps(maps: HeatMaps, paths: list[str]) -> Iterator[Content]:
    """The page holds the pictures, and the terminal names their files."""
    yield Pictures(maps, f"The worst channel, {list(maps.channel)}. Blue is negative, red positive, black not finite.")
    if paths:
        yield Text(f"Heat maps of its worst channel, {list(maps.channel)}:", shown_in=TERMINAL)
        yield from (Verbatim(path, "faint", 1, shown_in=TERMINAL) for path in paths)


def _quantization_loss(loss: QuantizationLoss) -> Section:
    cause = "That is quantisation loss, not a miscompile" if loss.layers else "Quantisation can explain as much"
    layers: list[Content] = [Text("These layers lose most:"), _layer_table(loss.layers)] if loss.layers else []
    return Section([*layers, Verbatim(loss.advice)], f"The output is {percent(loss.output_error)} off. {cause}.")


def _unmatched(traces: Sequence[Unmatched]) -> Section:
    lines = [Text(f"{trace.name}: {trace.reason}") for trace in traces]
    title = f"{count(len(traces), 'trace')} could not be matched:"
    return Section(at_most(_SHOWN, lines, Text("-v shows all.", "faint")), title, "warn")


def _layer_table(layers: Sequence[Layer]) -> Table:
    rows = [
        (
            Alarm(layer.status) if layer.status in ("wrong", "unsure") else layer.status,
            _share(layer.local_error),
            _share(layer.accumulated_error),
            _share(layer.clipped),
            layer.op,
            layer.node,
        )
        for layer in layers
    ]
    return Table(("status", "own error", "accumulated", "clipped", "op", "node"), rows)


def _metrics(result: Compared) -> Section:
    tables = []
    for names in ("acc", "rmse", "mae", "l2r"), ("mean", "std", "snr", "nse", "cos"):  # two, to fit 80 columns
        rows = [(*(_metric(name, getattr(one.metrics, name)) for name in names), one.name) for one in result.outputs]
        tables.append(Table((*names, "output"), rows))
    return Section(tables, "Metrics:")


def _metric(name: str, value: float | None) -> str:
    return "n.a." if value is None else format(value, _METRIC_FORMATS.get(name, ".6f"))


def _share(error: float) -> str:
    return "?" if math.isnan(error) else "infinite" if math.isinf(error) else percent(error)
