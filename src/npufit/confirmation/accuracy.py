"""Measures how often the rules alone agree with a real toolchain, over a folder of models."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from npufit.confirmation.manifest import Shapes, list_models
from npufit.errors import InputError, ToolchainError
from npufit.graph import Graph, load
from npufit.prediction.result import CheckResult
from npufit.prediction.summary import check
from npufit.rules.schema import Placement
from npufit.rules.target import Target
from npufit.toolchain.seam import Outcome, Platform, Toolchain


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
    nodes: int = 0  # operators that the toolchain placed; constants and Q/DQ wrappers do not count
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
    toolchain: Toolchain,
    shapes: Shapes | None = None,
    manifest: Path | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> AccuracyResult:
    """`shapes` pins the inputs of those names in every model that has them; a manifest's own shapes come first."""
    listed = list_models(folder, manifest)
    models = []
    for index, (file, own_shapes) in enumerate(listed.items(), 1):
        progress(f"[{index}/{len(listed)}] {file}")
        try:
            graph = _load(folder / file, shapes or {}, own_shapes)
            models.append(_compare(file, graph, check(graph, target), toolchain(graph, None)))
        except InputError as error:
            models.append(ModelAccuracy(file=file, status="unreadable", message=str(error)))
    if all(model.status == "unreadable" for model in models):
        raise InputError(f"No model in {folder} can be read. {models[0].message}")
    return AccuracyResult(
        target=target.name,
        sdk=target.sdk,
        toolchain=toolchain.name,
        version=toolchain.version,
        platform=toolchain.platform,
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
        findings = [*predicted.findings, *(finding for node in predicted.nodes for finding in node.findings)]
        foreseen = any(finding.kind == "crash" and finding.fails for finding in findings)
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
