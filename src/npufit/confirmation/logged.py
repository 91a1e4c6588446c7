"""`check --log`: reads the target from a log, and sets the log beside the prediction or lets it stand alone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npufit.confirmation import findings
from npufit.confirmation.merge import Merger, predicted_placements
from npufit.confirmation.result import ConfirmedResult
from npufit.errors import InputError
from npufit.graph import Graph
from npufit.prediction.check import check_nodes
from npufit.prediction.result import Finding
from npufit.rules import catalog
from npufit.rules.schema import Precision
from npufit.rules.target import Target, find_device, resolve
from npufit.rules.versions import compare, parse_version
from npufit.toolchain.build import BuildReport, GapKind, Reading
from npufit.toolchain.logs import ANY_TOOL

_LACKS: dict[GapKind, str] = {
    "end": "stops before the tool has finished",
    "rows": "has a table with fewer rows than it counts",
    "middle": "has lines left out",
    "excerpt": "shows no finished build or run for an NPU",
}


def target_of(
    reading: Reading,
    name: str | None = None,
    sdk: str | None = None,
    firmware: str | None = None,
    precision: Precision | None = None,
    profiles: Sequence[Path] = (),
) -> Target:
    """What the user says, and where they say nothing what the log says."""
    build, notes = reading.build, []
    logged = find_device(build.device) if build.device else None
    if name is None and logged is None:
        notes.append("The log does not name its chip, so nothing is predicted. Add -t to set our rules beside it.")
        return replace(resolve(None, precision=precision, profiles=profiles), notes=tuple(notes))
    family, device = find_device(name or build.device)
    tools = [one.family.title for one in catalog.entries() if one.vendor is catalog.entry(family).vendor]
    if build.tool not in (*tools, ANY_TOOL) or (logged and logged[0] != family):
        built_for = logged[1].title if logged else build.tool
        raise InputError(f"The log is of a build for {built_for}, not for {device.title}. Change or leave out -t.")
    if logged and logged[1] != device:
        notes.append(f"The log mentions {logged[1].title}, while the prediction is for {device.title}.")
    if sdk and build.version and compare(parse_version(build.version), parse_version(sdk)[:2]):
        notes.append(f"The log is of version {build.version}, while the prediction is for {sdk}.")
    if not sdk and not build.version and reading.assumed_version:
        notes.append(f"The log states no version; its wording fits {reading.assumed_version}. --sdk names another.")
    sdk = sdk or build.version or reading.assumed_version or None
    target = resolve(device.name, sdk, firmware or build.firmware or None, precision, profiles)
    return replace(target, notes=(*notes, *target.notes))


def confirm_by_log(graph: Graph, target: Target, reading: Reading) -> ConfirmedResult:
    build = reading.build
    _admit(build)
    graph = graph.as_in_file()
    predicted = check_nodes(graph, target)
    located = reading.locate(graph, predicted_placements(graph, predicted))
    return Merger(graph, target, predicted, build, located).merge()


def findings_without_model(reading: Reading) -> tuple[list[Finding], bool | None]:
    """The log's findings, and whether the model runs whole. None means that the log does not show it."""
    build = reading.build
    _admit(build)
    explained = [findings.from_message(message) for message in build.messages if message.kind]
    is_told = any(one.kind == "fallback" and one.fails for one in explained)
    on_cpu = findings.fallback_without_model(build) if is_told else _fallbacks(build)
    is_complete = reading.is_complete and not build.gap and (build.built or not build.shows_crash)
    found = [*explained, *findings.from_accuracy(build), *on_cpu, *findings.housekeeping(build)]
    return found, False if on_cpu or is_told else True if is_complete else None


def _fallbacks(build: BuildReport) -> list[Finding]:
    is_split = (build.partitions or 0) > 1
    return findings.fallback_without_model(build) or ([findings.split(build)] if is_split else [])


def _admit(build: BuildReport) -> None:
    """Note that a log is partial, or refuse it when what is left has nothing to tell."""
    if build.gap is None:
        return
    file = {"-": "the paste", "": "it"}.get(build.gap.file, build.gap.file)
    lack = f"{file} {_LACKS[build.gap.kind]}"
    is_profile = not build.counts and any(step.cycles for step in build.steps)
    shows_fault = any(one.kind for one in build.messages) or findings.from_accuracy(build) or _fallbacks(build)
    if not (shows_fault or is_profile):
        raise InputError(f"The log is cut short: {lack}. Give --log all that the tool printed, or its output folder.")
    build.built = False  # so that it clears no predicted crash
    build.notes.insert(0, f"The log is partial: {lack}. What it does not show is not confirmed.")
