"""Which engine the driver gives each operator: NN and TP are the NPU's cores, SH the GPU's shader, SW the CPU.

The driver renumbers its operations and keeps no names, so only the model's outputs tie the two graphs together.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import msgspec

from npufit.graph import Graph
from npufit.rules.schema import Placement

TOPOLOGY_FILE = "OpDump/after_0_0_GenerateOperationTable_op.json"
_CONVERSION = "VXNNE_OPERATOR_CONVERT_FORMAT"


class _Operation(msgspec.Struct):
    inputs: list[str] = []  # as "@op_3:out0"
    parameters: dict[str, Any] = {}

    @property
    def sources(self) -> list[str]:
        return [name.removeprefix("@").partition(":")[0] for name in self.inputs]


class _Topology(msgspec.Struct, rename="pascal"):
    layers: dict[str, _Operation]


def every_result(graph: Graph) -> Graph:
    """The graph with each operator's result as an output, which lets each be placed on its own."""
    results = (op.output.aliases[-1] for op in graph.ops())
    return graph.copy(outputs=list(dict.fromkeys((*graph.outputs, *results))))


def read_placement(graph: Graph, outputs: Sequence[str], topology: bytes) -> dict[str, Placement]:
    """`outputs` is in the driver's order. Where one stretch uses both sides, its operators are `unknown`."""
    operations = msgspec.json.decode(topology.decode(errors="replace"), type=_Topology).layers
    ends = [operations[f"outputs_{index}"].sources for index in range(len(outputs))]
    sources = {name: operation.sources for name, operation in operations.items()}
    # The dump leaves out the edges within a layer. An operation that feeds nothing feeds the one after it.
    read = {source for names in sources.values() for source in names}
    for name, following in pairwise(name for name in operations if name.startswith("op_")):
        if name not in read:
            sources[following].append(name)
    theirs = _stretches(ends, lambda name: sources.get(name, []))
    producers = {tensor: op for op in graph.ops() for result in op.outputs for tensor in result.aliases}
    ours = _stretches(
        [[producers[name].name] if name in producers else [] for name in outputs],
        {op.name: [earlier.name for earlier in op.producers] for op in graph.ops()}.__getitem__,
    )
    placement: dict[str, Placement] = {}
    for names, used in zip(ours, theirs):
        steps = [operations[name].parameters for name in used if name in operations]
        # The driver turns int8 inputs and outputs into uint8 on the shader, which says nothing of the operator.
        engines = {step.get("target") for step in steps if step.get("op name") != _CONVERSION} - {None}
        place = _place(engines, is_alone=len(names) == 1)
        placement |= {name: place if placement.get(name, place) == place else "unknown" for name in names}
    return placement


def _place(engines: set[Any], *, is_alone: bool) -> Placement:
    """A convolution whose input the shader rearranges first still does its arithmetic on the NPU."""
    if "SW" in engines:
        return "cpu" if is_alone else "unknown"
    if (engines and engines <= {"NN", "TP"}) or (is_alone and "NN" in engines):
        return "npu"
    return "gpu" if engines == {"SH"} or (is_alone and "SH" in engines) else "unknown"


def _stretches(ends: Sequence[Sequence[str]], before: Callable[[str], Iterable[str]]) -> list[list[str]]:
    """For each end, what leads up to it without passing another end."""
    stops = {name for names in ends for name in names}
    stretches = []
    for names in ends:
        stretch, seen = list(names), set(names)
        for name in stretch:
            fresh = [earlier for earlier in dict.fromkeys(before(name)) if earlier not in seen and earlier not in stops]
            seen.update(fresh)
            stretch += fresh
        stretches.append(stretch)
    return stretches
