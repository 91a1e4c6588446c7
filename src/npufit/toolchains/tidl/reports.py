"""The logs and artifacts of one TIDL build, put together into one account."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from npufit.errors import InputError
from npufit.graph import Graph
from npufit.targets.schema import Placement
from npufit.toolchains.account import Account, Located, Reading, Step
from npufit.toolchains.messages import is_explained
from npufit.toolchains.text import tidy
from npufit.toolchains.tidl import artifacts, console, nodes
from npufit.toolchains.tidl.artifacts import GraphvizNode, Layer
from npufit.toolchains.tidl.traces import parse_layer_info


@dataclass
class TidlReading(Reading):
    groups: list[list[int]] | None = None
    node_count: int | None = None
    graphviz: dict[int, GraphvizNode] = field(default_factory=dict)
    networks: dict[str, dict[int, Layer]] = field(default_factory=dict)  # the layers of each subgraph
    timings: dict[str, dict[int, Step]] = field(default_factory=dict)  # by file

    @property
    def is_complete(self) -> bool:
        return "cpu" in self.account.counts

    def locate(self, graph: Graph, predicted: Mapping[str, Placement]) -> Located:
        if self.account.model.lower().endswith(".tflite"):
            raise InputError(f"The log is of {self.account.model}, not of an ONNX model. Leave out MODEL to read it.")
        finder = nodes.Finder(graph, self.account, predicted)
        finder.by_name()
        if self.groups is not None:
            finder.by_index(self.groups, self.graphviz, self.node_count)
        finder.by_layers(list(self.networks.values()))
        finder.by_operator()
        return finder.finish()


def read_file(name: str, text: str) -> TidlReading | None:
    """None when it is not TIDL's."""
    text, file = tidy(text), PurePath(name).name
    account = console.read_console(text)
    account.files = [name]
    reading = TidlReading(account, console.version_by_wording(text), node_count=artifacts.read_node_count(text))
    if artifacts.is_allowed_nodes(file, text):
        reading.groups = artifacts.read_allowed_nodes(name, text)
    if graphviz := artifacts.read_graphviz(text):
        reading.graphviz, account.steps, account.messages = graphviz, [], []
    if layers := artifacts.read_net_log(text) or _layer_info(file, text):
        reading.networks = {re.sub(r"(?i)(\.layer_info|_netLog)?\.txt$", "", file): layers}
    if timings := artifacts.read_timings(text):
        reading.timings = {file: timings}
    has_facts = account.version or account.counts or account.steps or account.built or console.is_tidl(text)
    has_files = reading.groups is not None or reading.node_count or reading.graphviz or layers or timings
    is_known = any(is_explained(message, "tidl") for message in account.messages) or "VX_ZONE_ERROR" in text
    return reading if has_facts or has_files or is_known else None


def _layer_info(file: str, text: str) -> dict[int, Layer]:
    if "layer_info" not in file.lower() and not re.search(r"(?m)^0 0 \S.{0,600}\n1 1 \S", text):
        return {}
    rows = "\n".join(re.findall(r"(?ma)^\d{1,9} \d{1,9} .*$", text))
    return {index: Layer(tensor) for index, tensor in parse_layer_info(rows).items()}


def combine(readings: Sequence[TidlReading]) -> TidlReading:
    builds = {(one.account.partitions, *one.account.counts.values()): one for one in readings if one.account.counts}
    lists = [one for one in readings if one.groups is not None]
    if len(builds) > 1 or any(one.groups != lists[0].groups for one in lists):
        files = ", ".join(one.account.files[0] for one in (builds.values() if len(builds) > 1 else lists))
        raise InputError(f"These are of different builds: {files}. Give --log the files of one.")
    whole = TidlReading(Account(tool=console.TOOL), groups=lists[0].groups if lists else None)
    account = whole.account
    for one in sorted(readings, key=lambda one: -len(one.account.steps)):
        for key in ("version", "firmware", "device", "model", "built", "counts", "milliseconds", "steps"):
            setattr(account, key, getattr(account, key) or getattr(one.account, key))
        for key in ("assumed_version", "node_count", "graphviz"):
            setattr(whole, key, getattr(whole, key) or getattr(one, key))
        account.partitions = one.account.partitions if account.partitions is None else account.partitions
        account.platform = max(account.platform, one.account.platform, key=("compiler", "emulator", "board").index)
        account.files += one.account.files
        account.notes += one.account.notes
        account.messages += [message for message in one.account.messages if message not in account.messages]
        whole.timings |= one.timings
        for network, layers in one.networks.items():
            whole.networks[network] = _merged(whole.networks.get(network, {}), layers)
    _add_listed_nodes(whole)
    _add_layers(whole)
    return whole


def _merged(first: dict[int, Layer], second: dict[int, Layer]) -> dict[int, Layer]:
    """layer_info.txt has the whole names, and the netLog the kinds."""
    merged = first | second
    for index in first.keys() & second.keys():
        cut, whole = sorted((first[index], second[index]), key=lambda layer: not layer.kind)
        merged[index] = Layer(whole.tensor, cut.kind) if whole.tensor.endswith(cut.tensor) else cut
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
    offloaded, total = (
        {index for group in reading.groups for index in group},
        reading.node_count or len(reading.graphviz),
    )
    if account.counts and (account.partitions, account.counts.get("npu")) != (len(reading.groups), len(offloaded)):
        raise InputError("The log and allowedNode.txt are of different builds. Give --log the files of one.")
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
    timings = {file: dict(steps) for file, steps in reading.timings.items()}
    is_measured = any(step.cycles is not None for steps in timings.values() for step in steps.values())
    timings = {
        file: steps for file, steps in timings.items() if not is_measured or any(s.cycles for s in steps.values())
    }
    for network, layers in reading.networks.items():
        subgraph = re.search(r"subgraph_\d+_", network)
        is_only = len(reading.networks) == len(timings) == 1
        timed = next((steps for file, steps in timings.items() if is_only or (subgraph and subgraph[0] in file)), {})
        for index, layer in layers.items():
            step = timed.pop(index, None) or Step(f"layer {index}", "npu")
            step.op, step.tensors = layer.kind, [layer.tensor]
            reading.account.steps.append(step)
    reading.account.steps += [step for steps in timings.values() for step in steps.values()]
