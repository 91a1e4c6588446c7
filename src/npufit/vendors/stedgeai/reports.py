"""The files of one ST build, put together into one report."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from npufit.graph import Graph
from npufit.rules.schema import Placement
from npufit.rules.versions import compare, parse_version
from npufit.toolchain.build import (
    BuildReport,
    BuildStep,
    Located,
    Reading,
    UnusableLogError,
    different_builds,
    mark_gap,
    other_model,
    require_format,
    require_substance,
)
from npufit.toolchain.messages import explained
from npufit.toolchain.text import tidy
from npufit.vendors.stedgeai import c_info, console, network_c, nodes, vendor

_FORM_OF_ERRORS = re.compile(r"E\d{3}\(\w{1,40}\):|TOOL ERROR:|INTERNAL ERROR:|NOT IMPLEMENTED:")
_MOST_UNLISTED = 10_000  # a damaged total can be any number


@dataclass
class StReading(Reading):
    timings: list[BuildStep] = field(default_factory=list)
    layers: list[tuple[str, str]] = field(default_factory=list)
    tensors: Mapping[str, list[str]] = field(default_factory=dict)
    scales: set[float] | None = None  # of results and weights; only network.c has them
    names_nodes: bool = False  # its steps come from c_info.json or network.c
    is_own: bool = False  # of a build that we started ourselves
    is_validation: bool = False  # it holds a run of `validate` from its start
    timed_another_build: bool = False

    @property
    def unlisted(self) -> int:
        """Software epochs that the totals count and the rows leave out."""
        counts, steps = self.build.counts, self.build.steps
        if "cpu" in counts:
            return max(0, counts["cpu"] - sum(step.placement == "cpu" for step in steps))
        return max(0, counts.get("cpu or hybrid", 0) - sum(step.placement in ("cpu", "hybrid") for step in steps))

    @property
    def is_complete(self) -> bool:
        return (self.names_nodes or len(self.build.counts) > 1) and not self.unlisted

    def locate(self, graph: Graph, predicted: Mapping[str, Placement]) -> Located:
        if not self.build.signatures and not self.is_own:
            self._check_names(graph)
        # ST names no node of the NPU. They are known only as the rest, which a partial log cannot tell.
        is_complete = self.is_complete and not self.build.gap
        return nodes.locate(graph, self.build.steps, predicted, is_complete=is_complete)

    def _check_names(self, graph: Graph) -> None:
        build = self.build
        require_format(build.model, graph)
        known, total, marks = nodes.count_known(graph, self.layers), len(self.layers), "layer names"
        if self.scales:
            known, total, marks = nodes.count_scales(graph, self.scales), len(self.scales), "quantisation scales"
        if 2 * known < total:
            raise other_model(f"only {known} of its {total} {marks} are in this one")
        evidence = f"{known} of its {total} {marks} fit" if total else "nothing else identifies it"
        build.notes.append(f"The report has no signature of its model; {evidence}.")


def read_file(name: str, text: str) -> StReading | None:
    """None when it is not ST's."""
    if c_info.is_json(text):
        build, tensors = c_info.read_json(text, name)
        build.files = [name]
        return StReading(build, tensors=tensors, names_nodes=bool(build.steps), is_validation=bool(build.accuracy))
    text = tidy(text)
    if network_c.is_network(text):
        build, scales = network_c.read_network(text, name)
        return StReading(build, scales=scales, names_nodes=True)
    build = console.read_console(text)
    build.files = [name]
    reading = StReading(build, console.version_by_compiler(text), console.read_timings(text), console.layers(text))
    reading.is_validation = "setting validation data" in text.lower()
    mark_gap(build, text, console.STAGES, lacks_rows=console.lacks_rows(text, build, reading.timings))
    is_known = explained(build.messages, vendor) or _FORM_OF_ERRORS.search(text)
    has_facts = build.version or build.built or build.accuracy or build.signatures or reading.timings
    return reading if has_facts or is_known else None


def combine(readings: Sequence[StReading], model: Path | None = None, sdk: str | None = None) -> StReading:
    """Join the files of one build. Those of other models and releases are left out."""
    # Nothing ties a network.c to a report, which also has the model's signature. So a whole report counts alone.
    reported = [one for one in readings if one.scales is None]
    if any(one.build.built and one.is_complete and not one.build.gap for one in reported):
        readings = reported
    kept = _of_one_release(_of_one_model(readings, _signature(model) if model else None), sdk)
    tables = sorted((one for one in kept if one.build.built), key=lambda one: not one.names_nodes)
    # A report of 2.1 may list an epoch without its kind, which the c_info.json of the same build has.
    full = (one for one in tables if one.is_complete and all(step.placement != "unknown" for step in one.build.steps))
    if len({tuple(step.op for step in _off_npu(one)) for one in full if not one.build.gap}) > 1:
        raise different_builds(*(one.build.files[0] for one in tables))
    whole = StReading(BuildReport(tool=console.TOOL))
    build = whole.build
    for one in (*tables, *(one for one in kept if not one.build.built)):
        whole.absorb(one)
    if left_out := [one.build.files[0] for one in readings if one not in kept]:
        build.notes.append(f"Left out, as being of another model or release: {', '.join(left_out)}.")
    for step in build.steps:
        step.tensors = whole.tensors.get(step.name, [])
    _add_timings(whole)
    if "cpu or hybrid" in build.counts and any(step.placement == "hybrid" for step in build.steps):
        build.notes.append("This release lists hybrid epochs as software. Those that only move data count as hybrid.")
    if unknown := [step.label for step in build.steps if step.placement == "unknown"]:
        build.notes.append(f"ST does not say where these run, nor count them as software: {', '.join(unknown[:8])}.")
    if whole.unlisted:
        build.steps += [BuildStep("an unlisted epoch", "cpu") for _ in range(min(whole.unlisted, _MOST_UNLISTED))]
        build.notes.append("The totals count software epochs that have no row.")
    require_substance(build, has_substance=bool(build.built or whole.is_validation or whole.tensors))
    return whole


def _signature(model: Path) -> str:
    with model.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _off_npu(reading: StReading) -> list[BuildStep]:
    return [step for step in reading.build.steps if step.placement in ("cpu", "hybrid")]


def _of_one_model(readings: Sequence[StReading], signature: str | None) -> list[StReading]:
    stated = list(dict.fromkeys(found for one in readings for found in one.build.signatures))
    if len(stated) > 1 and (signature is None or any(len(one.build.signatures) > 1 for one in readings)):
        raise UnusableLogError(f"The log holds reports of {len(stated)} different models", "Give --log those of one.")
    if signature is None or stated in ([], [signature]):
        return list(readings)
    matching = [one for one in readings if one.build.signatures == [signature]]
    if not matching:
        built = next(one.build for one in readings if one.build.signatures)
        raise other_model(
            f"its signature is 0x{stated[0]} ({built.model or 'unnamed'}), and this model's MD5 is 0x{signature}"
        )
    # A file without a signature is kept if it names a model file that only the matching ones name.
    strangers = {one.build.model for one in readings if one.build.signatures and one not in matching}
    names = {one.build.model for one in matching} - strangers
    return [one for one in readings if one in matching or (not one.build.signatures and one.build.model in names)]


def _of_one_release(readings: list[StReading], sdk: str | None) -> list[StReading]:
    versions = sorted({parse_version(one.build.version) for one in readings if one.build.version})
    wanted = [version for version in versions if sdk and not compare(version, parse_version(sdk))] or versions
    return [
        one for one in readings if not one.build.version or not compare(wanted[-1], parse_version(one.build.version))
    ]


def _add_timings(reading: StReading) -> None:
    build = reading.build
    timed = {step.label: step for step in reading.timings}
    if not build.steps:
        build.steps = reading.timings
        return
    listed = {step.label for step in _off_npu(reading)}
    if (
        timed
        and reading.is_complete
        and not build.gap
        and listed != {label for label, one in timed.items() if one.placement != "npu"}
    ):
        # `validate` measures whatever the board holds.
        build.notes.append(
            "The epochs that were timed are not those that were built, so the board probably held another build. "
            "Its timings and accuracy are left out; load the board again."
        )
        build.milliseconds, build.accuracy, build.platform = None, [], "compiler"
        reading.timed_another_build = True
        return
    for step in build.steps:
        step.milliseconds = timed[step.label].milliseconds if step.label in timed else None
