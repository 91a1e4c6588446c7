"""The logs and artifacts of one TIDL build, put together into one account."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Self

from npufit.graph import Graph
from npufit.rules.schema import Placement
from npufit.toolchain.account import (
    Account,
    Gap,
    Located,
    NpuLayer,
    Placed,
    Reading,
    Step,
    different_builds,
    mark_gap,
    other_format,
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
        return "cpu" in self.account.counts

    def locate(self, graph: Graph, predicted: Mapping[str, Placement]) -> Located:
        if self.account.model.lower().endswith(".tflite"):
            raise other_format(self.account.model)
        finder = nodes.Finder(graph, self.account, predicted)
        finder.by_name()
        if self.groups is not None:
            finder.by_index(self.groups, self.graphviz, self.node_count)
        finder.by_layers(list(self.networks.values()))
        finder.by_operator()
        located = finder.finish()
        if self.account.gap:  # what was left out may well name them
            located.nodes = {name: one for name, one in located.nodes.items() if one != Placed("npu", "likely")}
        return located


def read_file(name: str, raw: str) -> TidlReading | None:
    """None when it is not TIDL's."""
    text, file = tidy(raw), PurePath(name).name
    account = console.read_console(text)
    account.files = [name]
    reading = TidlReading(account, console.version_by_wording(text), node_count=artifacts.read_node_count(text))
    if artifacts.is_allowed_nodes(file, text):
        reading.groups = artifacts.read_allowed_nodes(name, text)
    if graphviz := artifacts.read_graphviz(text):
        reading.graphviz, account.steps, account.messages = graphviz, [], []
    if layers := artifacts.read_net_log(text) or _layer_info(file, text):
        reading.networks = {re.sub(r"(?i)(\.layer_info|_netLog)?\.txt$", "", file): layers}
    if timings := artifacts.read_timings(raw):
        reading.timings = {file: timings}
    if any(step.cycles for step in timings.values()):  # the PC emulation prints the table too, full of zeros
        account.platform = "board"
    reading.is_run = console.is_run(text)
    lacks_rows = artifacts.lacks_rows(text, graphviz, layers) or artifacts.lacks_cycles(raw)
    mark_gap(account, text, console.stages(text), lacks_rows=lacks_rows, stops=console.lacks_subgraphs(text, account))
    has_facts = account.version or account.counts or account.steps or account.built or console.is_tidl(text)
    has_files = reading.groups is not None or reading.node_count or reading.graphviz or layers or timings
    is_known = explained(account.messages, vendor) or "VX_ZONE_ERROR" in text
    return reading if has_facts or has_files or is_known else None


def _layer_info(file: str, text: str) -> dict[int, ListedLayer]:
    if "layer_info" not in file.lower() and not re.search(r"(?m)^0 0 \S.{0,600}\n1 1 \S", text):
        return {}
    rows = "\n".join(re.findall(r"(?ma)^\d{1,9} \d{1,9} .*$", text))
    return {index: ListedLayer(tensor) for index, tensor in parse_layer_info(rows).items()}


def combine(readings: Sequence[TidlReading]) -> TidlReading:
    builds = {(one.account.partitions, *one.account.counts.values()): one for one in readings if one.account.counts}
    lists = [one for one in readings if one.groups is not None]
    if len(builds) > 1 or any(one.groups != lists[0].groups for one in lists):
        raise different_builds(*(one.account.files[0] for one in (builds.values() if len(builds) > 1 else lists)))
    whole = TidlReading(Account(tool=console.TOOL))
    for one in sorted(readings, key=lambda one: -len(one.account.steps)):
        whole.absorb(one)
    _add_listed_nodes(whole)
    _add_layers(whole)
    has_listings = whole.node_count or whole.graphviz or whole.networks or whole.timings
    require_substance(whole.account, has_substance=bool(whole.account.counts or has_listings or whole.is_run))
    return whole


def _merged(first: dict[int, ListedLayer], second: dict[int, ListedLayer]) -> dict[int, ListedLayer]:
    """layer_info.txt has the whole names, and the netLog the kinds."""
    merged = first | second
    for index in first.keys() & second.keys():
        cut, whole = sorted((first[index], second[index]), key=lambda layer: not layer.kind)
        merged[index] = ListedLayer(whole.tensor, cut.kind) if whole.tensor.endswith(cut.tensor) else cut
    return merged


def _add_listed_nodes(reading: TidlReading) -> None:
    account = reading.account
    if reading.groups is None:
        named = {step.name for step in account.steps}
        for node in reading.graphviz.values():
            is_denied = re.search(r"(?i)unsupported|not supported|deny list", node.diagnosis)
            if is_denied and node.name not in named:
                account.steps.append(Step(node.name, "cpu", node.op, node.name, nodes.reason_of(node)))
        return
    offloaded = {index for group in reading.groups for index in group}
    total = reading.node_count or len(reading.graphviz)
    # A file that ends within a number: the total is then too low, or the last index is that of an earlier node.
    if 0 < total <= max(offloaded, default=-1) or any(set(last[-1:]) & set(last[:-1]) for last in reading.groups[-1:]):
        account.gap = account.gap or Gap("rows")
    if account.counts and (account.partitions, account.counts.get("npu")) != (len(reading.groups), len(offloaded)):
        raise different_builds("the log", "allowedNode.txt")
    account.partitions = len(reading.groups)
    # Without a total, the gaps between the indices are the least that is on the CPU.
    left = max(total, max(offloaded, default=-1) + 1) - len(offloaded)
    account.counts = account.counts or {"npu": len(offloaded)} | ({"cpu": left} if total or left else {})
    named = {step.name for step in account.steps if step.placement == "cpu"}
    denied = [node for index, node in reading.graphviz.items() if index not in offloaded and node.name not in named]
    if reading.graphviz:
        account.steps = [step for step in account.steps if step.name and step.placement == "cpu"]
        account.steps += [
            Step(one.name or f"a {one.op}", "cpu", one.op, one.name, nodes.reason_of(one)) for one in denied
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
            reading.account.steps.append(step)
    reading.account.steps += [step for steps in timings.values() for step in steps.values()]
