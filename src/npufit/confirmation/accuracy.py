"""Measures how often the rules alone agree with a real toolchain, over a folder of models."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from npufit.device.session import Session
from npufit.errors import InputError, ToolchainError
from npufit.files import read_text
from npufit.graph import Graph, load
from npufit.prediction.check import check_nodes
from npufit.prediction.result import CheckResult, all_findings
from npufit.rules.schema import Placement
from npufit.rules.target import Target
from npufit.text import table_rows
from npufit.toolchain.interface import Outcome, Platform

Shapes = Mapping[str, Sequence[int]]
MANIFEST = "MANIFEST.tsv"
_SUFFIXES = (".onnx", ".tflite")
_SHAPE_COLUMNS = ("shapes", "shapes_to_test")
_SHAPE = re.compile(r"(.+)\[([0-9,x ]{0,200})\]")


class Miss(Struct):
    node: str
    op: str
    predicted: Placement
    actual: Placement
    reason: str  # the toolchain's, or else our rule's id


class ModelAccuracy(Struct, kw_only=True):
    file: str
    status: Literal["compared", "not-compiled", "unreadable"]
    message: str = ""
    failure_predicted: bool | None = None  # for a model that did not compile: whether a rule foresaw a crash
    predicted_partitions: int | None = None
    actual_partitions: int | None = None
    predicted_cpu_ops: list[str] = []
    actual_cpu_ops: list[str] = []
    agrees: bool = False  # in the number of partitions and in the kinds of operator on the CPU
    nodes: int = 0  # operators that the toolchain placed; constants and Q/DQ nodes do not count
    misses: list[Miss] = []


class AccuracyResult(Struct, kw_only=True):
    target: str | None
    sdk: str | None
    toolchain: str
    version: str
    platform: Platform
    models_compared: int
    models_agreeing: int
    nodes: int
    nodes_agreeing: int
    models: list[ModelAccuracy]

    @property
    def ok(self) -> bool:
        unforeseen = any(model.failure_predicted is False for model in self.models)
        return self.models_agreeing == self.models_compared and self.nodes_agreeing == self.nodes and not unforeseen


def measure(
    folder: Path,
    target: Target,
    session: Session,
    shapes: Shapes,
    manifest: Path | None,
    progress: Callable[[str], None],
) -> AccuracyResult:
    """`shapes` pins the inputs of those names in every model that has them; a manifest's own shapes come first."""
    listed = list_models(folder, manifest)
    models = []
    for index, (file, own_shapes) in enumerate(listed.items(), 1):
        progress(f"[{index}/{len(listed)}] {file}")
        try:
            graph = session.toolchain.given(_load(folder / file, shapes, own_shapes))
            predicted = check_nodes(graph, target)
            models.append(_compare(file, graph.as_in_file(), predicted, session.run_one(graph, None, file)))
        except InputError as error:
            models.append(ModelAccuracy(file=file, status="unreadable", message=str(error)))
    if all(model.status == "unreadable" for model in models):
        raise InputError(f"No model in {folder} can be read. {models[0].message}")
    return AccuracyResult(
        target=target.name,
        sdk=target.sdk,
        toolchain=session.toolchain.name,
        version=session.toolchain.version,
        platform=session.toolchain.platform,
        models_compared=sum(model.status == "compared" for model in models),
        models_agreeing=sum(model.agrees for model in models),
        nodes=sum(model.nodes for model in models),
        nodes_agreeing=sum(model.nodes - len(model.misses) for model in models),
        models=models,
    )


def _load(path: Path, shared: Shapes, own: Shapes) -> Graph:
    graph = load(path, own)
    # A static input of the same name, in another model of the folder, is not what the user meant.
    wanted = {name: shape for name, shape in shared.items() if name in graph.source.dynamic_inputs}
    return load(path, {**wanted, **own}) if wanted else graph


def _compare(file: str, graph: Graph, predicted: CheckResult, outcome: Outcome) -> ModelAccuracy:
    if outcome.placement is None:
        if outcome.status == "ok":
            raise ToolchainError("The toolchain does not say where nodes run. A runner must write {placement}.")
        foreseen = any(finding.kind == "crash" and finding.fails for finding in all_findings(predicted))
        return ModelAccuracy(file=file, status="not-compiled", message=outcome.message, failure_predicted=foreseen)
    ours = dict(zip(graph.nodes, predicted.nodes))
    placed = [
        (op, ours[op.node], actual)
        for op in graph.ops()
        if (actual := outcome.placement.get(op.name, "unknown")) != "unknown"
    ]
    if not placed and any(graph.ops()):
        raise ToolchainError(f"The toolchain's placement names no node of {file}. It must use the model's node names.")
    predicted_cpu = sorted({op.type for op, node, _ in placed if node.placement == "cpu"})
    actual_cpu = sorted({op.type for op, _, actual in placed if actual == "cpu"})
    misses = []
    for op, node, actual in placed:
        if _side(node.placement) != _side(actual):
            ours_why = next((finding.rule for finding in node.findings if finding.kind == "fallback"), "")
            misses.append(Miss(node.name, op.type, node.placement, actual, outcome.reasons.get(op.name, ours_why)))
    return ModelAccuracy(
        file=file,
        status="compared",
        predicted_partitions=predicted.partitions,
        actual_partitions=outcome.partitions,
        predicted_cpu_ops=predicted_cpu,
        actual_cpu_ops=actual_cpu,
        agrees=predicted_cpu == actual_cpu and outcome.partitions in (None, predicted.partitions),
        nodes=len(placed),
        misses=misses,
    )


def _side(placement: Placement) -> Placement:
    """A node that is fused away costs the CPU nothing, just like one on the NPU. Our `unknown` agrees with nothing."""
    return "npu" if placement == "folded" else placement


def list_models(folder: Path, manifest: Path | None = None) -> dict[str, Shapes]:
    """Every model's path within the folder, with the input shapes that the manifest gives it."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name one that holds .onnx files; for one model, use check --run.")
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file())
    if not paths:
        raise InputError(f"{folder} holds no .onnx or .tflite file. Check the path.")
    if manifest is None and (folder / MANIFEST).is_file():
        manifest = folder / MANIFEST
    shapes = read_manifest(manifest) if manifest else {}
    files = (path.relative_to(folder).as_posix() for path in paths)
    return {file: shapes.get(file, {}) for file in files}


def read_manifest(path: Path) -> dict[str, Shapes]:
    """A table with the columns `file` and `shapes`, the latter written like `x[1,3,224,224]; rate[]`."""
    shapes = {}
    for cells, _ in table_rows(read_text(path).splitlines(), _SHAPE_COLUMNS):
        file = Path(cells.get("file", "").replace("\\", "/"))
        if file.suffix.lower() in _SUFFIXES:
            column = next(name for name in _SHAPE_COLUMNS if name in cells)
            shapes[file.as_posix()] = _parse_shapes(cells[column], path)
    if not shapes:
        raise InputError(f"{path} has no columns file and shapes with an .onnx file below. See docs/accuracy.md.")
    return shapes


def _parse_shapes(cell: str, path: Path) -> Shapes:
    shapes = {}
    for entry in filter(str.strip, cell.split(";")):
        match = _SHAPE.fullmatch(entry.strip())
        if not match:
            raise InputError(f"{path} has the shape {entry.strip()[:80]!r}. Write it like input[1,3,224,224].")
        shapes[match[1].strip()] = [int(size) for size in re.findall("[0-9]+", match[2])]
    return shapes
