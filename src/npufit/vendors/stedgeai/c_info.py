"""`<name>_c_info.json`, which names the compiler's nodes, and `<model>_OE_*_Q.json`, which ties them to the model."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from npufit.errors import first_line
from npufit.rules.schema import Placement
from npufit.toolchain.build import Accuracy, BuildReport, BuildStep, UnusableLogError
from npufit.toolchain.logs import log_text
from npufit.vendors.stedgeai.console import TOOL, epoch, read_metrics, release

_IDLE = frozenset({"Param", "Return"})
_SIGNATURE = re.compile(r"0x[0-9a-f]{32}")
_SOURCE_NODE = re.compile(r"[A-Za-z][A-Za-z0-9]{0,60}_\d{1,9}")


class _File(Struct):
    name: str = ""
    signature: str = ""


class _Model(Struct):
    model_files: list[_File] = []


class _Tool(Struct):
    name: str = ""
    version: str = ""
    arguments: str = ""
    input_model: _Model = field(default_factory=_Model)


class _Environment(Struct):
    device: str = ""
    tools: list[_Tool] = []


class _Part(Struct):
    name: str = ""
    type: str = ""  # from 3.0
    description: str = ""  # up to 2.2, as "Node kind=Conv"
    inputs: list[int] = []
    outputs: list[int] = []

    @property
    def op(self) -> str:
        return self.type or self.description.partition("kind=")[2]


class _Epoch(_Part):
    mapping: str = ""
    subgraph_nodes: list[_Part] = []


class _Graph(Struct):
    nodes: list[_Epoch] = []


class _Quantization(Struct):
    scales: list[float] = []


class _Buffer(Struct):
    id: int = -1
    is_param: bool = False
    intq: _Quantization | None = None


class _Validation(Struct):
    val_metrics: list[dict[str, Any]] = []


class _Names(Struct):
    names: list[str] = []


class _Document(Struct):
    environment: _Environment = field(default_factory=_Environment)
    graphs: list[_Graph] = []
    buffers: list[_Buffer] = []
    validation: _Validation = field(default_factory=_Validation)
    nodes: dict[str, _Names] = {}  # only in _Q.json


def name_table_beside(path: Path) -> list[Path]:
    """A c_info.json needs the _Q.json of its own build, which has the same signature."""
    if "c_info" not in path.name or not path.is_file():
        return []
    signatures = set(_SIGNATURE.findall(log_text(path)))
    tables = sorted(path.parent.glob("*_Q.json"))
    return [one for one in tables if signatures & set(_SIGNATURE.findall(log_text(one)))][:1]


def source_node(name: str) -> str:
    """The imported node that a lowered one comes from. One that the compiler inserted has none."""
    source = _SOURCE_NODE.match(name)
    return source[0] if source else ""


def is_json(text: str) -> bool:
    return any(key in text for key in ('"json_schema_version"', '"subgraph_nodes"', '"ST.EdgeAI.Core"'))


def read_json(text: str, file: str) -> tuple[BuildReport, dict[str, list[str]]]:
    """The report, and from a _Q.json the model's tensors by the compiler's node."""
    try:
        body = text[text.find("{") : text.rfind("}") + 1].replace("\u00a0", " ")
        # ST writes NaN for the metrics of an output that is all zeros, which only Python's own reader takes.
        document = msgspec.convert(json.loads(body), _Document, strict=False)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise UnusableLogError(
            f"{file} is cut off or damaged ({first_line(error)})", "Give the file as ST wrote it."
        ) from error
    tool = next((tool for tool in document.environment.tools if "EdgeAI" in tool.name), _Tool())
    model = next(iter(tool.input_model.model_files), _File())
    steps, device = _epochs(document), re.search(r"--target[ =](stm32\w{2,9})", tool.arguments)
    crossed = [row for row in document.validation.val_metrics if "X-cross" in str(row.get("desc"))]
    build = BuildReport(
        tool=TOOL,
        version=release(tool.version.partition(" ")[0]),
        device=device[1] if device else "stm32n6" if steps else "",
        platform="board" if document.environment.device.startswith("stm32") else "compiler",
        model=model.name,
        signatures=[model.signature.lower().removeprefix("0x")] if model.signature else [],
        built=bool(steps),
        steps=steps,
        accuracy=[
            Accuracy(f"#{number}", read_metrics({name: str(value) for name, value in row.items()}))
            for number, row in enumerate(crossed, 1)
        ],
    )
    tensors = {node: [name for name in one.names if name != "__FE_GENERATED__"] for node, one in document.nodes.items()}
    return build, tensors


def _epochs(document: _Document) -> list[BuildStep]:
    epochs = [one for graph in document.graphs[:1] for one in graph.nodes if one.mapping != "NODE_NO_X"]
    scales = _scales(document, [part for one in epochs for part in one.subgraph_nodes])
    steps = []
    for one in epochs:
        working = [part for part in one.subgraph_nodes if part.op not in _IDLE]
        label = one.name.replace("_", " ")
        if working and "NODE_SW" in one.mapping:
            part = working[0]
            placement: Placement = "hybrid" if one.mapping == "NODE_SW_HW" else "cpu"
            step = epoch(label, placement, part.op, lumps_hybrid=not part.type)
            step.name = source_node(part.name)
            step.scales = sorted(
                {scale for buffer in (*part.inputs, *part.outputs) for scale in scales.get(buffer, ())}
            )
            steps.append(step)
        elif working:
            steps.append(BuildStep(label, "npu" if one.mapping in ("NODE_HW", "NODE_EC") else "unknown"))
    return steps


def _scales(document: _Document, parts: list[_Part]) -> dict[int, list[float]]:
    """By buffer. A float buffer takes the scale of the integers that it is converted from or to."""
    scales = {one.id: one.intq.scales for one in document.buffers if one.intq and not one.is_param}
    for part in parts:
        if part.op == "DequantizeLinear" and part.inputs and part.outputs:
            scales[part.outputs[0]] = scales.get(part.inputs[0], [])
        elif part.op == "QuantizeLinear" and part.inputs and part.outputs:
            scales[part.inputs[0]] = scales.get(part.outputs[0], [])
    return scales
