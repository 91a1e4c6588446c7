"""`npufit check`: where each node will run and what will go wrong, as predicted or as a toolchain confirms it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, overload

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from npufit.api.report import Report
from npufit.api.request import File, Files, NameList, Request, command, listed, paths, separated, silent
from npufit.confirmation.result import ConfirmedResult
from npufit.errors import InputError
from npufit.graph import Graph, ModelSource
from npufit.prediction.check import check as predicted_result
from npufit.prediction.policy import Policy
from npufit.prediction.ranking import Prospect
from npufit.prediction.result import CheckResult, Finding, NodeResult, passes
from npufit.report.check import check_document, side_by_side_document
from npufit.report.confirm import confirmed_document, log_document
from npufit.report.viewers import write_for_model_explorer, write_for_netron
from npufit.rules import catalog
from npufit.rules.target import Target, find_device, releases_of
from npufit.rules.versions import compare, parse_version
from npufit.toolchain.build import BuildReport, Reading

_MAX_CHECKS = 100
Several = list[str] | tuple[str, ...]


@dataclass(kw_only=True)
class CheckOptions(Request):
    log: Files = ()
    learn: File | None = None
    fail_on: NameList = ()
    accept: NameList = ()
    rank: bool = True
    html: File | None = None
    netron: File | None = None
    model_explorer: File | None = None
    several: list[list[str]] = field(default_factory=list, init=False)  # targets, SDKs and firmware, if one is a list

    def __post_init__(self) -> None:
        named: list[Any] = [self.target, self.sdk, self.firmware]
        if any(isinstance(one, list | tuple) for one in named):
            self.several = [listed(one or ()) for one in named]
            self.target = self.sdk = self.firmware = None
        super().__post_init__()
        self.only_predicts = not self.is_run

    @cached_property
    def policy(self) -> Policy:
        return Policy(separated(self.fail_on), listed(self.accept))


class Checked(Report, CheckResult, dict=True):
    command = "check"
    document = check_document


class Confirmed(ConfirmedResult, Checked):
    document = confirmed_document


class Logged(Report, Struct, kw_only=True, dict=True):
    """A log without its model. The vendor's own names are in `toolchain.steps`."""

    command = "check"
    document = log_document

    claim: str = "confirmed"
    target: str | None
    sdk: str | None
    whole: bool | None
    partitions: int | None
    findings: list[Finding]
    nodes: list[NodeResult] = []
    toolchain: BuildReport
    notes: list[str]
    fail_on: list[str] | UnsetType = UNSET

    @property
    def ok(self) -> bool:
        return passes(self, [self.whole]) and not (self.toolchain.gap or self.toolchain.blames_setup)


class CheckedSideBySide(Report, Struct, dict=True):
    command = "check"
    document = side_by_side_document

    checks: list[CheckResult]
    ranking: list[Prospect] = []  # best first; it has no say in `ok`

    @property
    def ok(self) -> bool:
        return all(one.ok for one in self.checks)


# The overloads tell a type checker which result a call gives.
@overload
def check(
    model: ModelSource, target: str | None = None, *, sdk: str | None = None, firmware: str | None = None, **more: Any
) -> Checked: ...
@overload
def check(model: ModelSource, target: str | Several, **more: Any) -> CheckedSideBySide: ...
@overload
def check(model: None = None, target: str | None = None, *, log: Files, **more: Any) -> Logged: ...
@command(CheckOptions)  # type: ignore[misc]  # `more` stands for its keywords
def check(options: CheckOptions) -> Checked | CheckedSideBySide | Logged:
    """Where each node will run, what will go wrong, and why.

    The keywords are the options of `npufit check`. With `run`, `runner` or `log` the result is `Confirmed`.
    A list of targets, SDKs or firmware versions gives `CheckedSideBySide`, and `log` without a model `Logged`.
    """
    policy, logs = options.policy, paths(options.log)
    _refuse_contradictions(options)
    targets = [] if logs else _targets(options)
    options.also_read += logs
    options.check_outputs(html=options.html, netron=options.netron, model_explorer=options.model_explorer)
    if options.learn is not None:
        from npufit.rules.profiles import existing_profile

        options.claim(learn=options.learn)
        existing_profile(Path(options.learn), [*options.data_files, *logs])
    if options.model is not None and policy.accept:
        policy.require_nodes(node_names(options.graph))
    if not logs and not options.is_run:  # a toolchain brings ids of its own
        policy.require_rules(targets[0])
    if options.several:
        return _side_by_side(options, targets).attach(options).with_page(options.html)

    result = _by_log(options, logs) if logs else _by_target(options, targets[0])
    policy.apply([result])
    if options.netron:
        write_for_netron(options.graph, result.nodes, Path(options.netron))
    if options.model_explorer:
        write_for_model_explorer(options.graph, result.nodes, Path(options.model_explorer))
    return result.attach(options).with_page(options.html)


def node_names(graph: Graph) -> list[str]:
    if imported := graph.source.imported:
        return [name for one in imported.operators for name in (one.name, f"#{one.position}")]
    return [graph.source.given_names.get(node.name, node.name) for node in graph.nodes]


def read_alone(target: Target, reading: Reading) -> Logged:
    """What a log says without its model."""
    from npufit.confirmation.logged import findings_without_model

    build = reading.build
    findings, whole = findings_without_model(reading)
    return Logged(
        target=target.name,
        sdk=target.sdk if build.version else None,
        whole=whole,
        partitions=build.partitions,
        findings=findings,
        toolchain=build,
        notes=build.notes,
    )


def _refuse_contradictions(options: CheckOptions) -> None:
    exports = options.netron or options.model_explorer
    if options.several and (options.log or options.is_run or exports):
        raise InputError("--run, --runner, --log and the exports take one target and SDK. Name just one.")
    if options.log and options.is_run:
        raise InputError("--log reads an earlier build, and --run makes a new one. Choose one of them.")
    options.refuse_without_toolchain(inputs=options.inputs)
    if options.learn is not None and (options.model is None or not (options.log or options.is_run)):
        raise InputError("--learn sets a board's times against the estimate. Give MODEL, and --log or --run.")
    if options.model is None and exports:
        raise InputError("--netron and --model-explorer describe a model's nodes. Give MODEL.")


def _by_target(options: CheckOptions, target: Target) -> Checked:
    if not options.is_run:
        return Checked(**asdict(predicted_result(options.graph, target)))
    from npufit.confirmation.running import blame_wrong_layer, confirm_by_run

    graph, samples = options.graph, options.samples
    with options.session(target) as session:
        options.tell(f"Asking {'the runner' if options.runner else session.toolchain.name} ...")
        session.tell = silent  # that line stands for the usual single call
        run = confirm_by_run(graph, target, session, samples)
        session.tell = options.tell
        blame_wrong_layer(run, graph, target, session)
        return _learned(options, target, run.result)


def _by_log(options: CheckOptions, logs: list[Path]) -> Confirmed | Logged:
    from npufit.confirmation.logged import confirm_by_log, target_of
    from npufit.toolchain.logs import read_logs

    reading = read_logs(logs, next(iter(options.data_files), None), options.sdk)
    profiles = paths(options.profile)
    target = target_of(reading, options.target, options.sdk, options.firmware, options.precision, profiles)
    if options.model is None:
        return read_alone(target, reading)
    return _learned(options, target, confirm_by_log(options.graph, target, reading))


def _learned(options: CheckOptions, target: Target, result: ConfirmedResult) -> Confirmed:
    """With --learn, saves how the board's times compare with the estimate."""
    if options.learn is not None:
        from npufit.confirmation.timing import timed_run
        from npufit.rules.profiles import merge_timing

        name = next((file.name for file in options.graph.source.files), result.toolchain.model)
        merge_timing(Path(options.learn), timed_run(options.graph, target, result, name))
        result.notes.insert(0, f"With --profile {options.learn}, estimates for {target.name} now follow this board.")
    return Confirmed(**asdict(result))


def _side_by_side(options: CheckOptions, targets: list[Target]) -> CheckedSideBySide:
    checks = [predicted_result(options.graph, target) for target in targets]
    for one, target in zip(checks, targets):
        if target.release and target.tools not in target.release.tools[:1] and target.tools != target.sdk:
            one.sdk = target.tools  # two builds of one release must not go by the same name
    notes = options.policy.apply(checks)
    for one in checks[:-1]:  # they hold for every target
        one.notes += notes
    if not options.rank or len(targets) < 2:
        return CheckedSideBySide(checks)
    from npufit.api.ranking import rank_targets

    return CheckedSideBySide(checks, rank_targets(options.graph, targets, checks))


def _targets(options: CheckOptions) -> list[Target]:
    if not options.several:
        return [options.resolve(required=not options.is_run)]
    names, sdks, firmwares = options.several
    wanted: list[str | None] = [*firmwares] or [None]
    choices = dict.fromkeys(product(_chips_with_sdks(names, sdks), wanted))
    if len(choices) > _MAX_CHECKS:
        raise InputError(f"That makes {len(choices)} checks, and {_MAX_CHECKS} is the limit. Name fewer versions.")
    return [replace(options, target=name, sdk=sdk, firmware=firmware).resolve() for (name, sdk), firmware in choices]


def _chips_with_sdks(targets: Sequence[str], sdks: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """Each target with each SDK of its vendor. TARGET@SDK names one pair, and `all` stands for all that differ."""
    every = (device.name for one in catalog.entries() for device in one.family.device if not device.like)
    named = [name for one in targets for name in (every if one.lower() == "all" else [one])]
    families = {find_device(one.partition("@")[0])[0] for one in named}
    pairs: list[tuple[str | None, str | None]] = [] if named else [(None, next(iter(sdks), None))]
    for name, _, own_sdk in (one.partition("@") for one in named):
        family, device = find_device(name)
        known = [release.version for release in releases_of(catalog.entry(family).family, device)]
        versions = [own_sdk] if own_sdk else [one for sdk in sdks for one in _versions(sdk, family, families, known)]
        pairs += [(device.name, version) for version in versions] or [(device.name, None)]
    return pairs


def _versions(sdk: str, family: str, families: set[str], known: list[str]) -> list[str]:
    if sdk.lower() == "all":
        return known
    is_another_vendors = not _has_release(family, sdk) and any(_has_release(other, sdk) for other in families)
    return [] if is_another_vendors else [sdk]


def _has_release(family: str, sdk: str) -> bool:
    wanted = (*parse_version(sdk), 0)
    return any(compare(wanted, parse_version(one.version)) == 0 for one in catalog.entry(family).family.release)
