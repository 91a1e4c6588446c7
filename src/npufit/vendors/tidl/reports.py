"""The logs and artifacts of one TIDL build, put together into one report."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Self

from npufit.graph import Graph
from npufit.rules.schema import Placement
from npufit.toolchain.build import (
    BuildReport,
    BuildStep,
    Gap,
    Located,
    NpuLayer,
    Placed,
    Reading,
    different_builds,
    mark_gap,
    require_format,
    require_substance,
)
from npufit.toolchain.messages import explained
from npufit.toolchain.text import tidy
from npufit.vendors.tidl import artifacts, console, nodes, vendor
from npufit.vendors.tidl.artifacts import GraphvizNode, ListedLayer
from npufit.vendors.tidl.traces import parse_layer_info


@dataclass
class TidlReading(Reading):
    groups: list[list[int]] | None = None
    node_count: int | None = None
    graphviz: dict[int, GraphvizNode] = field(default_factory=dict)
    networks: dict[str, dict[int, ListedLayer]] = field(default_factory=dict)  # the layers of each subgraph
    timings: dict[str, dict[int, NpuLayer]] = field(default_factory=dict)  # by file
    is_run: bool = False

    def absorb(self, other: Self) -> None:
        self.timings |= other.timings
        for network, layers in other.networks.items():
            self.networks[network] = _merged(self.networks.get(network, {}), layers)
        super().absorb(other)

    @property
    def is_complete(self) -> bool:
        return "cpu" in self.build.counts

    def locate(self, graph: Graph, predicted: Mapping[str, Placement]) -> Located:
        require_format(self.build.model, graph)
        finder = nodes.Finder(graph, self.build, predicted)
        finder.by_name()
        if self.groups is not None:
            finder.by_index(self.groups, self.graphviz, self.node_count)
        finder.by_layers(list(self.networks.values()))
        finder.by_operator()
        located = finder.finish()
        if self.build.gap:  # what was left out may well name them
            located.nodes = {name: one for name, one in located.nodes.items() if one != Placed("npu", "likely")}
        return located


def read_file(name: str, raw: str) -> TidlReading | None:
    """None when it is not TIDL's."""
    text, file = tidy(raw), PurePath(name).name
    build = console.read_console(text)
    build.files = [name]
    reading = TidlReading(build, console.version_by_wording(text), node_count=artifacts.read_node_count(text))
    if artifacts.is_allowed_nodes(file, text):
        reading.groups = artifacts.read_allowed_nodes(name, text)
    if graphviz := artifacts.read_graphviz(text):
        reading.graphviz, build.steps, build.messages = graphviz, [], []
    if layers := artifacts.read_net_log(text) or _layer_info(file, text):
        reading.networks = {re.sub(r"(?i)(\.layer_info|_netLog)?\.txt$", "", file): layers}
    if timings := artifacts.read_timings(raw):
        reading.timings = {file: timings}
    if any(step.cycles for step in timings.values()):  # the PC emulation prints the table too, full of zeros
        build.platform = "board"
    reading.is_run = console.is_run(text)
    lacks_rows = artifacts.lacks_rows(text, graphviz, layers) or artifacts.lacks_cycles(raw)
    mark_gap(build, text, console.stages(text), lacks_rows=lacks_rows, stops=console.lacks_subgraphs(text, build))
    has_facts = build.version or build.counts or build.steps or build.built or console.is_tidl(text)
    has_files = reading.groups is not None or reading.node_count or reading.graphviz or layers or timings
    is_known = explained(build.messages, vendor) or "VX_ZONE_ERROR" in text
    return reading if has_facts or has_files or is_known else None


def _layer_info(file: str, text: str) -> dict[int, ListedLayer]:
    if "layer_info" not in file.lower() and not re.search(r"(?m)^0 0 \S.{0,600}\n1 1 \S", text):
        return {}
    rows = "\n".join(re.findall(r"(?ma)^\d{1,9} \d{1,9} .*$", text))
    return {index: ListedLayer(tensor) for index, tensor in parse_layer_info(rows).items()}


def combine(readings: Sequence[TidlReading]) -> TidlReading:
    builds = {(one.build.partitions, *one.build.counts.values()): one for one in readings if one.build.counts}
    lists = [one for one in readings if one.groups is not None]
    if len(builds) > 1 or any(one.groups != lists[0].groups for one in lists):
        raise different_builds(*(one.build.files[0] for one in (builds.values() if len(builds) > 1 else lists)))
    whole = TidlReading(BuildReport(tool=console.TOOL))
    for one in sorted(readings, key=lambda one: -len(one.build.steps)):
        whole.absorb(one)
    _add_listed_nodes(whole)
    _add_layers(whole)
    has_listings = whole.node_count or whole.graphviz or whole.networks or whole.timings
    require_substance(whole.build, has_substance=bool(whole.build.counts or has_listings or whole.is_run))
    return whole


def _merged(first: dict[int, ListedLayer], second: dict[int, ListedLayer]) -> dict[int, ListedLayer]:
    """layer_info.txt has the whole names, and the netLog the kinds."""
    merged = first | second
    for index in first.keys() & second.keys():
        cut, whole = sorted((first[index], second[index]), key=lambda layer: not layer.kind)
        merged[index] = ListedLayer(whole.tensor, cut.kind) if whole.tensor.endswith(cut.tensor) else cut
    return merged


def _add_listed_nodes(reading: TidlReading) -> None:
    build = reading.build
    if reading.groups is None:
        named = {step.name for step in build.steps}
        for node in reading.graphviz.values():
            is_denied = re.search(r"(?i)unsupported|not supported|deny list", node.diagnosis)
            if is_denied and node.name not in named:
                build.steps.append(BuildStep(node.name, "cpu", node.op, node.name, nodes.reason_of(node)))
        return
    offloaded = {index for group in reading.groups for index in group}
    total = reading.node_count or len(reading.graphviz)
    # A file that ends within a number: the total is then too low, or the last index is that of an earlier node.
    if 0 < total <= max(offloaded, default=-1) or any(set(last[-1:]) & set(last[:-1]) for last in reading.groups[-1:]):
        build.gap = build.gap or Gap("rows")
    if build.counts and (build.partitions, build.counts.get("npu")) != (len(reading.groups), len(offloaded)):
        raise different_builds("the log", "allowedNode.txt")
    build.partitions = len(reading.groups)
    # Without a total, the gaps between the indices are the least that is on the CPU.
    left = max(total, max(offloaded, default=-1) + 1) - len(offloaded)
    build.counts = build.counts or {"npu": len(offloaded)} | ({"cpu": left} if total or left else {})
    named = {step.name for step in build.steps if step.placement == "cpu"}
    denied = [node for index, node in reading.graphviz.items() if index not in offloaded and node.name not in named]
    if reading.graphviz:
        build.steps = [step for step in build.steps if step.name and step.placement == "cpu"]
        build.steps += [
            BuildStep(one.name or f"a {one.op}", "cpu", one.op, one.name, nodes.reason_of(one)) for one in denied
        ]


def _add_layers(reading: TidlReading) -> None:
    """Each layer becomes a step, with its time when there is one."""
    # Measured cycles outrank the compiler's estimate.
    measured = {file: steps for file, steps in reading.timings.items() if any(one.cycles for one in steps.values())}
    timings = {file: dict(steps) for file, steps in (measured or reading.timings).items()}
    for network, layers in reading.networks.items():
        subgraph = re.search(r"subgraph_\d+_", network)
        is_only = len(reading.networks) == len(timings) == 1
        timed = next((steps for file, steps in timings.items() if is_only or (subgraph and subgraph[0] in file)), {})
        for index, layer in layers.items():
            step = timed.pop(index, None) or NpuLayer(f"layer {index}", "npu")
            step.op, step.tensors = layer.kind, [layer.tensor]
            reading.build.steps.append(step)
    reading.build.steps += [step for steps in timings.values() for step in steps.values()]
