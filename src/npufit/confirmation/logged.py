"""`check --log`: reads the target from a log, and sets the log beside the prediction or lets it stand alone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npufit.confirmation import findings
from npufit.confirmation.merge import Merger, predicted_placements
from npufit.confirmation.result import ConfirmedResult
from npufit.errors import InputError
from npufit.graph import Graph
from npufit.prediction.check import check
from npufit.prediction.result import Finding
from npufit.rules import catalog
from npufit.rules.schema import Precision
from npufit.rules.target import Target, find_device, resolve
from npufit.rules.versions import compare, parse_version
from npufit.toolchain.account import Account, GapKind, Reading

_LACKS: dict[GapKind, str] = {
    "end": "stops before the tool has finished",
    "rows": "has a table with fewer rows than it counts",
    "middle": "has lines left out",
    "excerpt": "shows no finished build or run for an NPU",
}


def target_of(
    reading: Reading,
    name: str | None = None,
    sdk: str | None = None,
    firmware: str | None = None,
    precision: Precision | None = None,
    profiles: Sequence[Path] = (),
) -> Target:
    """What the user says, and where they say nothing what the log says."""
    account, notes = reading.account, []
    logged = find_device(account.device) if account.device else None
    if name is None and logged is None:
        notes.append("The log does not name its chip, so nothing is predicted. Add -t to set our rules beside it.")
        return replace(resolve(None, precision=precision, profiles=profiles), notes=tuple(notes))
    family, device = find_device(name or account.device)
    if catalog.entry(family).family.title != account.tool or (logged and logged[0] != family):
        built_for = logged[1].title if logged else account.tool
        raise InputError(f"The log is of a build for {built_for}, not for {device.title}. Change or leave out -t.")
    if logged and logged[1] != device:
        notes.append(f"The log mentions {logged[1].title}, while the prediction is for {device.title}.")
    if sdk and account.version and compare(parse_version(account.version), parse_version(sdk)[:2]):
        notes.append(f"The log is of version {account.version}, while the prediction is for {sdk}.")
    if not sdk and not account.version and reading.assumed_version:
        notes.append(f"The log states no version; its wording fits {reading.assumed_version}. --sdk names another.")
    sdk = sdk or account.version or reading.assumed_version or None
    target = resolve(device.name, sdk, firmware or account.firmware or None, precision, profiles)
    return replace(target, notes=(*notes, *target.notes))


def confirm_by_log(graph: Graph, target: Target, reading: Reading) -> ConfirmedResult:
    account = reading.account
    _admit(account)
    predicted = check(graph, target)
    located = reading.locate(graph, predicted_placements(graph, predicted))
    return Merger(graph, replace(target, precision=predicted.precision), predicted, account, located).merge()


def findings_without_model(reading: Reading) -> tuple[list[Finding], bool | None]:
    """The log's findings, and whether the model runs whole. None means that the log does not show it."""
    account = reading.account
    _admit(account)
    on_cpu = _fallbacks(account)
    explained = [findings.from_message(message) for message in account.messages if message.kind]
    is_complete = reading.is_complete and not account.gap and (account.built or not account.shows_crash)
    found = [*explained, *findings.from_accuracy(account), *on_cpu, *findings.conversions(account)]
    return found, False if on_cpu else True if is_complete else None


def _fallbacks(account: Account) -> list[Finding]:
    is_split = (account.partitions or 0) > 1
    return findings.fallback_without_model(account) or ([findings.split(account)] if is_split else [])


def _admit(account: Account) -> None:
    """Note that a log is partial, or refuse it when what is left has nothing to tell."""
    if account.gap is None:
        return
    file = {"-": "the paste", "": "it"}.get(account.gap.file, account.gap.file)
    lack = f"{file} {_LACKS[account.gap.kind]}"
    is_profile = not account.counts and any(step.cycles for step in account.steps)
    shows_fault = any(one.kind for one in account.messages) or findings.from_accuracy(account) or _fallbacks(account)
    if not (shows_fault or is_profile):
        raise InputError(f"The log is cut short: {lack}. Give --log all that the tool printed, or its output folder.")
    account.built = False  # so that it clears no predicted crash
    account.notes.insert(0, f"The log is partial: {lack}. What it does not show is not confirmed.")
