"""The document of `quantize`: the scheme, the loss, and what the target is predicted to do with the model."""

from __future__ import annotations

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from npufit.confirmation.findings import toolchain_label
from npufit.confirmation.result import ConfirmedResult
from npufit.estimation.result import too_close_ms
from npufit.quantizer.noise import LOST_OUTPUT, NoiseSource
from npufit.report.conversion import conversion_section
from npufit.report.cost import before_and_after
from npufit.report.document import (
    DETAIL,
    PAGE,
    TERMINAL,
    Content,
    Document,
    Field,
    NodeList,
    PlottedLayer,
    Section,
    Text,
    Tone,
    Verbatim,
    notes,
    wrote,
)
from npufit.report.findings import finding_sections, grouped_findings, prediction
from npufit.report.fix import fault_sections, loss_parts, measured_state, other_findings
from npufit.report.words import count, percent, some
from npufit.text import duration

if TYPE_CHECKING:
    from npufit.api.quantizing import Quantized

_LEGEND = ("what its rounding adds to the outputs, predicted", "error of its result, on one sample")
_NEXT_STEP = "On the new model, `npufit fix` tells why each of these is left, and `npufit split` cuts off a CPU tail."


def quantize_document(result: Quantized) -> Document:
    sections = [
        Section(list(_advice(result)), label_width=11),
        Section(list(_changes(result)), label_width=11),
        Section(list(_compile_options(result))),
        conversion_section(result.conversion),
        before_and_after(result, result.loss),
        *_on_target(result),
        notes(result.after.notes),
        Section([Text(note, "warn") for note in result.notes]),
        wrote(result.written),
    ]
    answer = Section([*_on_device(result), _verdict(result), *_slower(result), *_loss(result)])
    return Document(answer, sections, plotted=list(map(_plotted, result.noise)), plot_legend=_LEGEND)


def _on_target(result: Quantized) -> Iterator[Section]:
    if result.device:
        yield from (*fault_sections(result.device.faults), *other_findings(result.after))
        return
    yield prediction(result.after)
    yield from finding_sections(result.after, is_detail=lambda one: one.kind == "slow", left=result.left or None)
    if any(group.first.fails and group.first.rule != LOST_OUTPUT for group in grouped_findings(result.after)):
        yield Section([Text(_NEXT_STEP)])


def _on_device(result: Quantized) -> Iterator[Content]:
    """What the toolchain has shown comes first, and apart from what ONNX Runtime predicts of it."""
    if (device := result.device) is None:
        return
    assert isinstance(result.after, ConfirmedResult)
    yield Text(f"Measured with {toolchain_label(result.after.toolchain)}: {count(device.calls, 'call')}", "faint")
    if device.reaches_aim is not None:
        kept = "no error" if device.snr_db is None else f"{device.snr_db:.1f} dB"
        kept = "an output is lost" if any(loss.is_lost for loss in device.loss) else kept
        on_cpu = "" if device.cpu_snr_db is None else f", on which ONNX Runtime keeps {device.cpu_snr_db:.1f} dB"
        verb = "keeps" if device.reaches_aim else "misses"
        text = f"The device {verb} the aim of {result.min_snr:g} dB: {kept}, over {count(device.samples, 'sample')}"
        yield Text(f"{text}{on_cpu}.", "good" if device.reaches_aim else "bad")
    yield Text(measured_state(result.after), "good" if result.after.ok else "bad")
    yield from (Field("Not confirmed", doubt, "warn") for doubt in device.unconfirmed)
    yield Text("Predicted by ONNX Runtime:", "faint")


def _verdict(result: Quantized) -> Text:
    kept = "no error" if result.snr_db is None else f"{result.snr_db:.1f} dB"
    if not result.reaches_aim and kept == f"{result.min_snr:.1f} dB":
        kept = f"just under {kept}"
    if sum(max(len(loss.parts), 1) for loss in result.loss) > 1 and result.snr_db is not None:
        kept += " at worst"
    kept += ", simulated" * _is_simulated(result)
    if result.min_snr is None:
        return Text("Quantised from random data, so its accuracy is not known.", "warn")
    if any(loss.usability.grade == "ruined" for loss in result.loss):
        return Text(f"Misses the aim of {result.min_snr:g} dB: an output is lost.", "bad")
    if not result.reaches_aim:
        return Text(f"Misses the aim of {result.min_snr:g} dB: {kept}.", "bad")
    if not result.loss or any(loss.is_lost for loss in result.loss):
        return Text("Cannot tell what it keeps: an output was not compared.", "warn")
    if result.snr_db is None and any(loss.snr_db is not None for loss in result.loss):
        return Text("No output is lost. None that differs holds real numbers, so --min-snr does not apply.", "good")
    return Text(f"Keeps the aim of {result.min_snr:g} dB: {kept}.", "good")


def _slower(result: Quantized) -> Iterator[Text]:
    """A model of many tiny layers can lose more by starting each on the NPU than it gains."""
    before, after = result.before.estimate.ms, result.after.estimate.ms
    if before and after and after > before + too_close_ms(before):
        yield Text(f"Your model is estimated faster as it is: {duration(before)} against {duration(after)}.", "warn")


def _loss(result: Quantized) -> Iterator[Content]:
    data = count(result.samples, "random sample" if result.random_data else "sample")
    data = (
        f"{result.held_out:,} of {data}, set aside for this" if result.held_out else f"the {data} that gave the ranges"
    )
    model = "your quantised model" if result.requantized else "the original"
    yield Text(f"Loss against {model} on ONNX Runtime, over {data}:", "faint")
    yield from loss_parts(result.loss)


def _advice(result: Quantized) -> Iterator[Content]:
    if result.noise_sources:
        places = [f"{one.node} ({one.op}, {percent(one.share)})" for one in result.noise_sources]
        yield Field("Noisiest", f"{', '.join(places)}.", short=f"{', '.join(places[:3])}.")
    for step in result.tried:
        kept = "no error" if step.snr_db is None else f"{step.snr_db:.1f} dB{', simulated' * step.is_simulated}"
        kept += f" with {count(step.lost_outputs, 'lost output')}" * bool(step.lost_outputs)
        tone: Tone = "good" if step.reaches_aim else "plain"
        label, shown_in = ("Would help", TERMINAL | PAGE) if step.helps else ("No help", DETAIL)
        if step.step == "allow-16-bits":
            text = f"Without --precision int8: {kept}, with {percent(step.mac_share)} of the compute in 16 bits."
            yield Field(label, text, tone, shown_in=shown_in)
        else:
            place = f"{count(step.on_cpu, 'operator')} on the CPU and {count(step.partitions, 'partition')}"
            yield Field(label, f"With these options: {kept}, and a prediction of {place}.", tone, shown_in=shown_in)
            options = " ".join(f"--keep-float {shlex.quote(name)}" for name in step.nodes)
            yield Verbatim(options, indent=1, shown_in=shown_in)
    if not result.reaches_aim and not any(step.helps for step in result.tried):
        yield Field("No help", "No option was found that gains a decibel. Check your task's accuracy on this model.")


def _compile_options(result: Quantized) -> Iterator[Content]:
    if result.widened and result.widened.compile_options:
        yield Text(
            "The model is in float, since the toolchain mixes widths only when it quantises by itself.", "strong"
        )
        yield Text("Its calibration differs from the one simulated here. Compile with your samples, and these options:")
        yield from (Verbatim(f"{key!r}: {value!r},", indent=1) for key, value in result.widened.compile_options.items())


def _is_simulated(result: Quantized) -> bool:
    return result.widened is not None and result.widened.form == "list"


def _plotted(source: NoiseSource) -> PlottedLayer:
    accumulated = math.nan if source.snr_db_after is None else 10 ** (-source.snr_db_after / 20)
    return PlottedLayer(source.node, math.sqrt(source.noise), accumulated)


def _changes(result: Quantized) -> Iterator[Content]:
    activations = f"{'symmetric ' if result.symmetric_activations else ''}{result.activations} activations"
    weights = f"{result.weights} weights per {'channel' if result.per_channel else 'tensor'}"
    label = "Simulated" if _is_simulated(result) else "Quantised"
    yield Field(label, f"{count(result.operators, 'operator')}, with {activations} and {weights}.")
    if result.method == "min-max" and not result.random_data and not _is_simulated(result):
        yield Field("", "Plain minima and maxima lost less than tuned ranges and weights, and so were kept.")
    if wide := result.widened:
        text = f"{count(len(wide.nodes), 'operator')} with {percent(wide.mac_share)} of the multiply-accumulates"
        narrow = "" if wide.narrow_snr_db is None else f" 8 bits alone keep {wide.narrow_snr_db:.1f} dB."
        yield Field("In 16 bits", f"{text}, for an estimated {wide.added_ms:.2g} ms more.{narrow}")
        yield NodeList("", wide.nodes, shown_in=DETAIL)
        if wide.used_held_out:
            yield Field(
                "", "The samples set aside showed that more layers were needed, so their figure is a little kind."
            )
    if result.cleanups:
        yield Field("Clean-ups", "; ".join(result.cleanups) + ".")
    if result.rewrites:
        yield Field("Rewrites", ", ".join(f"{name} ({times})" for name, times in result.rewrites.items()) + ".")
    by_reason: dict[str, list[str]] = defaultdict(list)
    for entry in result.in_float:
        by_reason[entry.reason].append(f"{entry.node} ({entry.op})")
    for reason, names in by_reason.items():
        yield Field("In float", f"{', '.join(names)}: {reason}.", short=f"{some(names)}: {reason}.")
