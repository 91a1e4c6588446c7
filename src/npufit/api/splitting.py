"""`npufit split`: cuts a model into an NPU head and a CPU tail, and proves that together they equal the original."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx
from msgspec import UNSET, Struct, UnsetType

from npufit.api.report import Report
from npufit.api.request import File, NameList, Request, command, listed
from npufit.errors import InputError, first_line
from npufit.files import check_destination, output_folder
from npufit.graph import Graph, Node, Weight, cut, save, to_proto
from npufit.graph.checker import checked
from npufit.graph.cutting import before_opaque
from npufit.graph.imported import Imported
from npufit.graph.runtime import RunError
from npufit.graph.saving import is_marked, mark
from npufit.numerics.conversion import Conversion, converted, is_verified
from npufit.numerics.equivalence import Difference, output_difference
from npufit.numerics.reference import Feeds, Reference, is_random
from npufit.numerics.samples import random_inputs
from npufit.prediction.boundary import Boundary, best_boundary, boundary_at
from npufit.prediction.check import check
from npufit.prediction.cut_options import VendorOption, cut_options
from npufit.prediction.cut_time import CutTimes, cut_times
from npufit.prediction.judge import Judge
from npufit.prediction.result import CheckResult
from npufit.report.split import split_document
from npufit.rules.target import Target
from npufit.toolchain.process import interruptions_held

_SMALL_HEAD = 0.9
_MARK = "npufit.split"


@dataclass(kw_only=True)
class SplitOptions(Request):
    output: File | None = None
    at: NameList = ()


class ModelPart(Struct):
    operators: int
    compute_share: float
    inputs: list[str]
    outputs: list[str]
    path: str | None = None
    ms: float | None = None  # estimated; None without a target or static shapes


class BoundaryTensor(Struct):
    name: str
    dtype: str
    shape: list[int | None] | None
    bytes: int | None


class Obstacle(Struct):
    node: str
    op: str
    reason: str
    index: int | UnsetType = UNSET  # of the operator, in a file that numbers them


class Parted(Report, Struct, kw_only=True, dict=True):
    command = "split"
    document = split_document

    head: ModelPart
    tail: ModelPart
    uncut_ms: float | None = None  # the estimate for the model as one
    boundary: list[BoundaryTensor]
    obstacles: list[Obstacle]  # why the head ends where it does; empty for a cut at named tensors
    equivalent: bool | None  # on ONNX Runtime; None when it cannot run the model
    samples: int
    head_check: CheckResult | None  # the prediction for the head alone, when there is a target
    options: list[VendorOption]
    notes: list[str]
    conversion: Conversion | None = None  # of a model that was not ONNX

    @property
    def ok(self) -> bool:
        is_proven = self.equivalent is not None and is_verified(self.conversion)
        return is_proven and (self.head_check is None or self.head_check.ok)

    @property
    def models(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The head and the tail, which gives all of the model's outputs in their order."""
        head, tail = self._made()
        return to_proto(head), to_proto(tail)


@command(SplitOptions)
def split(options: SplitOptions) -> Parted:
    """Cut a model into an NPU head and a CPU tail. The keywords are the options of `npufit split`."""
    options.refuse_toolchain("split")
    target, graph = options.resolve(required=False), options.graph
    options.claim(output=options.output)
    files = None if options.output is None else _destinations(Path(options.output), options.files)
    graph, conversion = converted(graph, options.samples)
    has_rules = options.target or options.profile
    file = options.graph.source.imported
    in_file = file.for_writing() if file and file.for_writing else None
    head, tail, result = head_and_tail(
        graph, target if has_rules else None, listed(options.at), options.samples, in_file
    )
    head, tail = checked(head, graph), checked(tail, graph)
    result.conversion = conversion
    if files:
        _write(head, tail, files)
        result.head.path, result.tail.path = map(str, files)
    return result.attach(options, head, tail)


class _Cut(NamedTuple):
    head: Graph
    tail: Graph
    result: Parted


def head_and_tail(
    graph: Graph,
    target: Target | None = None,
    at: Sequence[str] = (),
    samples: Sequence[Feeds] = (),
    in_file: Graph | None = None,
) -> _Cut:
    """`in_file` is the same graph with its ties to an imported file, in whose terms the user names and gets things."""
    judge = Judge(target, graph) if target else None
    file = in_file.source.imported if in_file else None
    at = [_in_our_names(graph, file, name) for name in at] if file else at
    if at:
        marked, boundary = boundary_at(graph, at, target.family.boundary_codes if target else None)
    else:
        marked, boundary = graph, _chosen_boundary(graph, judge)
    if not boundary.tail:
        raise InputError(
            "The head would be the whole model, so there is nothing to cut. Name an earlier tensor with --at."
        )
    for name in boundary.tensors:
        if not marked.type(name).element and not marked.type(name).container:
            raise InputError(f"The type of {name!r} is not known, so it cannot cross the cut. Name others with --at.")
    head, tail = _part(marked, boundary.head, boundary.tensors), _part(marked, boundary.tail, graph.outputs)
    times = cut_times(graph, head, tail, target) if target else CutTimes(None, None, None)
    notes = _notes(graph, boundary, bool(at))
    try:
        compared = _compare(graph, head, tail, samples)
    except (RunError, _NotComparableError) as error:
        compared = 0
        notes.append(f"The two could not be compared with the original: {first_line(error, 200)}.")
    result = Parted(
        head=_summary(head, boundary.share, times.head),
        tail=_summary(tail, 1 - boundary.share, times.tail),
        uncut_ms=times.uncut,
        boundary=[_described(marked, name) for name in boundary.tensors],
        obstacles=[_obstacle(node, reason, file) for node, reason in boundary.obstacles.items()],
        equivalent=True if compared else None,
        samples=compared,
        head_check=check(head, judge.target) if judge else None,
        options=cut_options(in_file or graph, _as_in(graph, boundary), target) if target else [],
        notes=notes,
    )
    return _Cut(head, tail, result)


def _in_our_names(graph: Graph, file: Imported, text: str) -> str:
    """A tensor of the file, or an operator by its index, or a list of those."""
    if text in graph.inputs or text in graph.output_set:
        return text
    operator = file.operator_called(text)
    if operator and operator.nodes and len(operator.nodes) == 1 and text not in file.tensors:
        return operator.nodes[0]  # with all its results
    if held := file.tensors.get(operator.name if operator else text):
        return held.ours
    return ",".join(_in_our_names(graph, file, part.strip()) for part in text.split(",")) if "," in text else text


def _obstacle(node: Node, reason: str, file: Imported | None) -> Obstacle:
    operator = file and file.operator_of.get(node.name)
    return (
        Obstacle(operator.name, operator.type, reason, operator.position)
        if operator
        else Obstacle(node.name, node.op, reason)
    )


class _NotComparableError(Exception):
    pass


def _chosen_boundary(graph: Graph, judge: Judge | None) -> Boundary:
    boundary = best_boundary(graph, judge)
    if boundary is None:
        raise InputError(
            "No head is predicted to run whole, since the model's first operators do not. "
            "Run `npufit fix` first, or name the cut with --at."
        )
    if not boundary.tail:
        cause = "Every operator is predicted to fit" if judge else "No operator depends on the data"
        remedy = "Name a cut with --at" if judge else "Add -t TARGET, or name a cut with --at"
        raise InputError(f"{cause}, so there is nothing to cut off. {remedy}.")
    return boundary


def _part(graph: Graph, nodes: list[Node], outputs: Sequence[str]) -> Graph:
    """With the user's metadata, and the model's own inputs first and in their order."""
    part = cut(graph, nodes, outputs)
    constant = {name: Weight(graph.value(name)) for name in outputs if name in graph.constants}
    read = {*part.inputs, *(name for name in outputs if name not in part.producers and name not in constant)}
    return part.copy(
        inputs={name: graph.type(name) for name in (*graph.inputs, *graph.producers) if name in read},
        weights=part.weights | {name: weight for name, weight in constant.items() if name not in part.producers},
        source=replace(graph.source, stored_shapes=None, listed_weights=(), pinned_inputs=(), dynamic_inputs=()),
    )


def _as_in(graph: Graph, boundary: Boundary) -> Boundary:
    """The vendor's options are applied to the user's file, which lacks the Q and DQ nodes that a named cut adds."""
    return replace(boundary, head=[node for node in boundary.head if graph.node(node.name)])


def _compare(graph: Graph, head: Graph, tail: Graph, samples: Sequence[Feeds]) -> int:
    """The number of samples that agree. The boundary is compared too, since a tail such as NMS may hide it."""
    if is_random(graph):
        raise _NotComparableError("the model draws random numbers")
    try:
        samples = samples or [random_inputs(graph, seed) for seed in range(2)]
    except InputError as error:
        raise _NotComparableError(error) from error
    graph, tail = before_opaque(graph), before_opaque(tail)
    same_meaning = [name for name in head.outputs if head.producers[name] is graph.producers.get(name)]
    run_whole, run_head, run_tail = Reference(graph, [*graph.outputs, *same_meaning]), Reference(head), Reference(tail)
    total = Difference()
    for feeds in samples:
        crossing = run_head(feeds)
        actual = feeds | crossing | run_tail(feeds | crossing)
        for name, expected in run_whole(feeds).items():
            total += output_difference(graph, name, expected, actual[name], is_network=False)
            if total.beyond:
                raise InputError(f"This cut would change {name!r}, so nothing was written. Name another with --at.")
    if not total.compared:
        raise _NotComparableError("its results are empty or NaN throughout")
    return len(samples)


def _summary(part: Graph, share: float, ms: float | None) -> ModelPart:
    return ModelPart(sum(1 for _ in part.ops()), share, list(part.inputs), list(part.outputs), ms=ms)


def _described(graph: Graph, name: str) -> BoundaryTensor:
    known = graph.type(name)
    size = None if known.size is None or known.dtype is None else known.size * known.dtype.itemsize
    return BoundaryTensor(name, str(known.dtype or "sequence"), None if known.dims is None else list(known.dims), size)


def _notes(graph: Graph, boundary: Boundary, is_named: bool) -> list[str]:
    notes = list(graph.source.notes)
    if not is_named and boundary.share < _SMALL_HEAD:
        notes.append("Much of the compute is in the tail. `npufit fix` may cure what ends the head; split its result.")
    pinned = [name for name in graph.source.dynamic_inputs if graph.inputs[name].shape is not None]
    return notes + [f"The symbolic batch of input {name!r} is 1 in both models." for name in pinned]


def _destinations(output: Path, inputs: Sequence[Path]) -> tuple[Path, Path]:
    """DIR gives DIR/head.onnx and DIR/tail.onnx. NAME.onnx gives NAME_head.onnx and NAME_tail.onnx."""
    if output.suffix.lower() == ".onnx" and not output.is_dir():
        paths = output.with_stem(f"{output.stem}_head"), output.with_stem(f"{output.stem}_tail")
    elif output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file. Give a folder, or a name that ends in .onnx.")
    else:
        paths = output / "head.onnx", output / "tail.onnx"
    for path in paths:
        if path.parent.exists() or path.parent != output:
            check_destination(path, inputs, partial(is_marked, key=_MARK))
        if path.is_symlink() or (path.exists() and not path.is_file()):  # the finished file is moved over it
            raise InputError(f"{path} is a link or a device, so it is left alone. Choose another output path.")
    return paths


def _write(head: Graph, tail: Graph, paths: tuple[Path, Path]) -> None:
    """Writes both models or neither."""
    folder = paths[0].parent
    with output_folder(folder), tempfile.TemporaryDirectory(prefix=".npufit-", dir=folder) as scratch:
        for role, part, path in zip(("head", "tail"), (head, tail), paths):
            try:
                save(part, Path(scratch, path.name), edit=partial(mark, key=_MARK, value=role))
            except InputError as error:  # it names the temporary file, which the user knows nothing of
                raise InputError(str(error).replace(str(Path(scratch)), str(folder))) from error
        finished = sorted(Path(scratch).iterdir(), reverse=True)  # external data before the model that needs it
        for final in (folder / file.name for file in finished):
            if final not in paths and final.exists():
                raise InputError(f"{final} exists already. Move it or choose another output path.")
        with interruptions_held():
            for file in finished:
                file.replace(folder / file.name)
