"""`npufit.check`."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, overload

from npufit.api.report import Report, refuse_other_page
from npufit.api.request import (
    File,
    Files,
    ModelOptions,
    Names,
    Request,
    RunOptions,
    entry_point,
    listed,
    paths,
    separated,
)
from npufit.confirmation.result import ConfirmedResult, LogResult
from npufit.errors import InputError
from npufit.graph import Graph, ModelSource
from npufit.prediction import summary
from npufit.prediction.policy import Policy
from npufit.prediction.result import CheckResult
from npufit.prediction.side_by_side import SideBySide, choices
from npufit.report.check import check_document
from npufit.report.confirm import confirmed_document, log_document
from npufit.report.side_by_side import side_by_side_document
from npufit.report.viewers import refuse_other_export, write_for_model_explorer, write_for_netron

Several = list[str] | tuple[str, ...]


class Checked(Report, CheckResult, dict=True):
    command = "check"
    document = check_document


class Confirmed(ConfirmedResult, Checked):
    document = confirmed_document


class Logged(Report, LogResult, dict=True):
    command = "check"
    document = log_document


class CheckedSideBySide(Report, SideBySide, dict=True):
    command = "check"
    document = side_by_side_document


class CheckOptions(ModelOptions, RunOptions, total=False):
    log: Files
    fail_on: Names
    accept: Names
    html: File | None
    netron: File | None
    model_explorer: File | None


@overload
def check(  # type: ignore[overload-overlap]  # the next one is meant for calls with at least one list
    model: ModelSource,
    target: str | None = None,
    *,
    sdk: str | None = None,
    firmware: str | None = None,
    **options: Unpack[CheckOptions],
) -> Checked: ...
@overload
def check(
    model: ModelSource,
    target: str | Several,
    *,
    sdk: str | Several | None = None,
    firmware: str | Several | None = None,
    **options: Unpack[CheckOptions],
) -> CheckedSideBySide: ...
@overload
def check(
    model: None = None,
    target: str | None = None,
    *,
    sdk: str | None = None,
    firmware: str | None = None,
    **options: Unpack[CheckOptions],
) -> Logged: ...
@entry_point
def check(
    model: ModelSource | None = None,
    target: str | Several | None = None,
    *,
    sdk: str | Several | None = None,
    firmware: str | Several | None = None,
    log: Files = (),
    fail_on: Names = (),
    accept: Names = (),
    html: File | None = None,
    netron: File | None = None,
    model_explorer: File | None = None,
    **options: Any,
) -> Checked | CheckedSideBySide | Logged:
    """Where each node will run, what will go wrong, and why.

    The keywords are the options of `npufit check`. With `run`, `runner` or `log` the result is `Confirmed`.
    A list of targets, SDKs or firmware versions gives `CheckedSideBySide`, and `log` without a model `Logged`.
    """
    policy, logs = Policy(separated(fail_on), listed(accept)), paths(log)
    if isinstance(target, list | tuple) or isinstance(sdk, list | tuple) or isinstance(firmware, list | tuple):
        request = Request(model, None, **options)
        if logs or request.is_run or netron or model_explorer:
            raise InputError("--run, --runner, --log and the exports take one target and SDK. Name just one.")
        return _side_by_side(request, [listed(one or ()) for one in (target, sdk, firmware)], policy, html)
    request = Request(model, target, sdk=sdk, firmware=firmware, **options)
    request.only_predicts = not request.is_run
    if logs and request.is_run:
        raise InputError("--log reads an earlier build, and --run makes a new one. Choose one of them.")
    request.refuse_without_toolchain(inputs=request.inputs)
    if model is None and (netron or model_explorer):
        raise InputError("--netron and --model-explorer describe a model's nodes. Give MODEL.")
    chosen = None if logs else request.resolve(required=not request.is_run)
    request.check_outputs(html=html, netron=netron, model_explorer=model_explorer)
    refuse_other_page(html, logs)
    refuse_other_export(netron, model_explorer)
    if model is not None and policy.accept:
        policy.require_nodes(node_names(request.graph))

    result: Checked | Logged
    if chosen is None:
        result = _by_log(request, logs)
    elif request.is_run:
        from npufit.confirmation.running import confirm_by_run
        from npufit.device.session import Session

        graph, samples = request.graph, request.samples
        with request.toolchain(chosen) as toolchain:
            request.tell(f"Asking {'the runner' if request.runner else toolchain.name} ...")
            result = Confirmed.of(confirm_by_run(graph, chosen, Session(toolchain), samples).result, request)
    else:
        policy.require_rules(chosen)
        result = Checked.of(summary.check(request.graph, chosen), request)
    policy.apply([result])
    if netron:
        write_for_netron(request.graph, result.nodes, Path(netron))
    if model_explorer:
        write_for_model_explorer(request.graph, result.nodes, Path(model_explorer))
    return result.with_page(html)


def node_names(graph: Graph) -> list[str]:
    return [graph.source.given_names.get(node.name, node.name) for node in graph.nodes]


def _side_by_side(request: Request, names: list[list[str]], policy: Policy, html: File | None) -> CheckedSideBySide:
    request.only_predicts = True
    request.refuse_without_toolchain(inputs=request.inputs)
    targets = [
        replace(request, target=name, sdk=sdk, firmware=firmware).resolve() for name, sdk, firmware in choices(*names)
    ]
    request.check_outputs(html=html)
    refuse_other_page(html)
    policy.require_rules(targets[0])
    policy.require_nodes(node_names(request.graph))
    checks = [summary.check(request.graph, target) for target in targets]
    for one, target in zip(checks, targets):
        if target.release and target.tools not in target.release.tools[:1] and target.tools != target.sdk:
            one.sdk = target.tools  # two builds of one release must not go by the same name
    policy.apply(checks)
    return CheckedSideBySide.of(SideBySide(checks), request).with_page(html)


def _by_log(request: Request, logs: list[Path]) -> Confirmed | Logged:
    from npufit.confirmation.logged import confirm_by_log, read_alone, target_of
    from npufit.toolchain.logs import read_logs

    request.other_paths += logs
    reading = read_logs(logs, next(iter(request.data_files), None), request.sdk)
    profiles = paths(request.profile)
    chosen = target_of(reading, request.target, request.sdk, request.firmware, request.precision, profiles)
    if request.model is None:
        return Logged.of(read_alone(chosen, reading), request)
    return Confirmed.of(confirm_by_log(request.graph, chosen, reading), request)
