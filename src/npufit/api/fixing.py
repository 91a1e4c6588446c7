"""`npufit fix`: searches for an equivalent model that fits the target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import UNSET, Struct, UnsetType

from npufit.api.checking import node_names
from npufit.api.report import WithModel
from npufit.api.request import File, NameList, Request, command, listed, require_at_least, separated
from npufit.errors import InputError
from npufit.estimation.result import too_close_ms
from npufit.graph import Graph, save
from npufit.graph.bodies import inline_branches
from npufit.graph.checker import checked
from npufit.graph.features.paths import model_reader
from npufit.graph.op_types import RECURRENT
from npufit.graph.planned import PlannedTypes
from npufit.graph.saving import given_bytes, saved_bytes
from npufit.graph.work import operations
from npufit.numerics.conversion import Conversion, converted, is_verified
from npufit.numerics.reference import Feeds
from npufit.prediction.check import check
from npufit.prediction.judge import Judge
from npufit.prediction.policy import Policy
from npufit.prediction.result import CheckResult, all_findings
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.coverage import left_in_float
from npufit.report.fix import fix_document
from npufit.rewrites.registry import Grade, all_rewrites
from npufit.rules.target import Target
from npufit.search.advice import advise, left_over
from npufit.search.options import SearchOptions
from npufit.search.result import AppliedRewrite, Balancing, Equivalence, LeftOver
from npufit.search.search import SearchResult, search


@dataclass(kw_only=True)
class FixOptions(Request):
    output: File | None = None
    use: NameList = ()
    forbid: NameList = ()
    keep: NameList = ()
    max_added_compute: float | None = None
    approximate: bool = False
    suspicions: bool = False
    whole: bool = False
    balance: bool = True
    max_calls: int | None = None
    learn: File | None = None
    reproducers: File | None = None
    restart: bool = False
    fail_on: NameList = ()
    accept: NameList = ()
    html: File | None = None

    @property
    def for_search(self) -> SearchOptions:
        use, keep = listed(self.use), listed(self.keep)
        if self.model is not None and (file := self.graph.source.imported):
            use, keep = (
                [_on_node(self.graph, entry) for entry in use],
                [one for name in keep for one in file.nodes_called(name)],
            )
        names = use, listed(self.forbid), keep
        return SearchOptions(*names, self.max_added_compute, self.approximate, self.suspicions, self.whole)


def _on_node(graph: Graph, entry: str) -> str:
    """For ID@OPERATOR of an imported file, the one of its nodes that the rewrite is about."""
    assert graph.source.imported
    rewrite, _, name = entry.partition("@")
    if not name or rewrite not in all_rewrites():
        return entry
    names = graph.source.imported.nodes_called(name)
    fitting = (node.name for node in map(graph.node, names) if node and node.op in all_rewrites()[rewrite].ops)
    return f"{rewrite}@{next(fitting, names[0])}"


class Fixed(WithModel, Struct, kw_only=True, dict=True):
    command = "fix"
    document = fix_document

    before: CheckResult
    after: CheckResult
    rewrites: list[AppliedRewrite]
    cleanups: list[str]
    left: list[LeftOver]
    equivalence: Equivalence
    operations_before: int
    operations_after: int
    advice: list[str]
    conversion: Conversion | None = None  # of a model that was not ONNX
    balancing: Balancing | None = None
    file_bytes_before: int | None = None
    file_bytes_after: int | None = None
    keep_original: bool | UnsetType = UNSET  # true when the user's file, which is not ONNX, does at least as well

    @property
    def ok(self) -> bool:
        return self.after.ok and is_verified(self.conversion)


@command(FixOptions)
def fix(options: FixOptions) -> Fixed:
    """An equivalent model that fits the target, as the result's `model`. It is written only if `output` is given.

    The keywords are the options of `npufit fix`. With `run` or `runner` the result is `Healed`.
    """
    output, max_calls, learn, reproducers = options.output, options.max_calls, options.learn, options.reproducers
    policy = Policy(separated(options.fail_on), listed(options.accept))
    options.refuse_without_toolchain(max_calls=max_calls, learn=learn, reproducers=reproducers, restart=options.restart)
    require_at_least(0, max_added_compute=options.max_added_compute)
    require_at_least(1, max_calls=max_calls)
    target, graph = options.resolve(required=not options.is_run), options.graph
    options.check_outputs(output=output, html=options.html)
    options.claim(learn=learn, reproducers=reproducers)
    graph, conversion = converted(graph, options.samples)
    result: Fixed
    if options.is_run:
        from npufit.api.healing import heal

        fixed, result = heal(graph, target, options, options.samples)
        fixed = checked(fixed, graph)
    else:
        policy.require_rules(target)
        fixed, result = fix_graph(graph, target, options.for_search, options.samples)
        if options.balance and options.samples and target.quantizes_float_models:
            from npufit.api.balancing import balanced_for_vendor

            fixed = balanced_for_vendor(graph, fixed, result, target, options)
        fixed = checked(fixed, graph)
        if conversion:
            result.before = check(options.graph, target)
        policy.require_nodes([*node_names(options.graph), *node_names(graph), *node_names(fixed)])
        if output is not None:
            result.file_bytes_after = save(fixed, Path(output))
    result.conversion, result.file_bytes_before = conversion, given_bytes(options.graph)
    result.file_bytes_after = result.file_bytes_after or saved_bytes(fixed)
    if (file := options.graph.source.imported) and file.format in target.family.formats:
        result.keep_original = not _is_better(result.after, result.before)
    policy.apply([result.before, result.after])
    return result.attach(options, fixed, written=output).with_page(options.html)


def _is_better(after: CheckResult, before: CheckResult) -> bool:
    """In the order of the search's objective: faults, accuracy, memory, time, and then being whole."""

    def faults(result: CheckResult) -> tuple[int, int, int, bool]:
        found = [one for one in all_findings(result) if one.kind not in ("fallback", "slow")]
        failing, lossy = sum(one.fails for one in found), sum(one.kind == "accuracy" for one in found)
        return failing, len(found) - failing - lossy, lossy, result.estimate.fits is False

    if faults(after) != faults(before):
        return faults(after) < faults(before)
    became_whole, old, new = bool(after.whole and not before.whole), before.estimate.ms, after.estimate.ms
    return became_whole or bool(old and new and new + too_close_ms(new) < old)


def fix_graph(
    graph: Graph, target: Target, options: SearchOptions | None = None, samples: Sequence[Feeds] = ()
) -> tuple[Graph, Fixed]:
    """The best equivalent graph that was found, by the rules alone, and what was done. `graph` is left as it is."""
    options = options or SearchOptions()
    options.validate(graph)
    found = search_graph(graph, target, options, samples)
    selection, cleanups = found.selection, list(found.cleanups)
    for node, rewrite in options.forced.items():
        if not any(cure.node.name == node for cure in selection.cures):
            why = next(iter(selection.reasons(node).values()), "that node computes nothing at run time")
            raise InputError(f"{rewrite} cannot be used on {node!r}: {why}. Choose another rewrite.")
    if selection.is_reordered:
        cleanups.append("reordered the nodes, so that those on the CPU break fewer partitions")
    judge = selection.judge
    return found.graph, Fixed(
        before=check(graph, judge.target),
        after=check(selection.graph, judge.target),
        rewrites=[cure.described() for cure in selection.cures],
        cleanups=cleanups,
        left=left_over(selection),
        equivalence=found.equivalence,
        operations_before=sum(map(operations, inline_branches(graph).graph.ops())),
        operations_after=sum(map(operations, selection.graph.ops())),
        advice=advise(selection),
    )


def search_graph(graph: Graph, target: Target, options: SearchOptions, samples: Sequence[Feeds] = ()) -> SearchResult:
    """The search alone. Ahead of `quantize`, a float model is judged as it will finally be."""
    judge = Judge(target, graph)
    if options.is_measured_later and not model_reader("model.quantized")(graph):
        graph = _with_plan(graph, judge.target)
        noisy = (one.id for one in all_rewrites().values() if one.grade is Grade.NOISE)
        options = replace(options, forbid=[*options.forbid, *noisy])  # rounding is the quantiser's job
        if not any(op.in_integers for op in graph.ops()):  # only a cure leaves anything to quantise
            options = replace(options, whole=True)
    return search(graph, judge, options, samples)


def _with_plan(graph: Graph, target: Target) -> Graph:
    """A float model that rules and prices see as quantised. What a recurrent layer is unrolled into will be so too."""
    scheme = QuantScheme.of(target.scheme, 16 if target.precision == "int16" else 8)
    in_float = frozenset(node.origin for node in left_in_float(graph, ()) if node.op not in RECURRENT)
    plan = PlannedTypes(scheme.activations, scheme.weights, scheme.per_channel, in_float)
    return graph.copy(source=replace(graph.source, planned=plan))
