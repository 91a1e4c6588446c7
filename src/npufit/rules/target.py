"""A target: one chip with one SDK, firmware and precision, and the rules that hold for exactly that."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from npufit.errors import InputError
from npufit.plugins import Vendor
from npufit.rules import catalog
from npufit.rules.performance import Performance, TimedRun, overlaid
from npufit.rules.schema import (
    Device,
    Family,
    MixedWidths,
    Partitioning,
    PerformanceTable,
    Precision,
    Profile,
    Release,
    RewriteParameters,
    Rule,
    Scheme,
    VersionRange,
)
from npufit.rules.versions import Version, compare, parse_version

NEWEST_SDK_NOTE = "No --sdk given, so the newest known is assumed: {}."
DEFAULT_FIRMWARE_NOTE = "Assuming this SDK's default firmware, {}; --firmware names another."
_NO_FAMILY = Family(title="no built-in target", float_precision="float32")
# Rules are compiled once for each object. The original is kept alive, and so its id unique.
_CARRIED_OVER: dict[int, tuple[Rule, Rule]] = {}
T = TypeVar("T", Rule, PerformanceTable)


@dataclass(frozen=True)
class Target:
    """Without -t, `family_name` is empty and only the profiles' rules apply."""

    family_name: str = ""
    device: Device | None = None
    release: Release | None = None
    tools: str = ""  # the exact build whose rules apply
    firmware: str = ""
    precision: Precision | None = None  # None until it is inferred from the model
    profiles: tuple[Profile, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str | None:
        return self.device.name if self.device else None

    @property
    def sdk(self) -> str | None:
        return self.release.version if self.release else None

    @property
    def family(self) -> Family:
        return catalog.entry(self.family_name).family if self.family_name else _NO_FAMILY

    @property
    def vendor(self) -> Vendor | None:
        return catalog.entry(self.family_name).vendor if self.family_name else None

    @property
    def usual_precision(self) -> Precision | None:
        """What the chip computes a float model in, unless told otherwise. None with no -t."""
        return (self.device.float_precision or self.family.float_precision) if self.device else None

    @property
    def partitioning(self) -> Partitioning:
        """That of an ONNX model."""
        return self.partitioning_of("onnx")

    def partitioning_of(self, file_format: str) -> Partitioning:
        ways = (way for way in self.family.partitioning if file_format in (way.formats or self.family.formats))
        return next((way for way in ways if self.has_sdk(way.sdk)), Partitioning())

    @property
    def scheme(self) -> Scheme:
        names = {self.device.name, self.device.like} if self.device else set()
        return next((one for one in self.family.scheme if not one.devices or names & set(one.devices)), Scheme())

    @property
    def mixed_widths(self) -> MixedWidths | None:
        return next((way for way in self.family.mixed_widths if self.has_sdk(way.sdk)), None)

    @cached_property
    def performance(self) -> Performance:
        """The chip's constants for time and memory, with what the profiles say of the user's board."""
        built_in = catalog.performance_tables(self.family_name) if self.family_name else ()
        constants = Performance()
        for table in (*built_in, *(table for profile in self.profiles for table in profile.performance)):
            if (not table.devices or not self.device or self.name in table.devices) and self.has_sdk(table.sdk):
                constants = overlaid(constants, table.set)
        return constants

    @property
    def timed_runs(self) -> list[TimedRun]:
        return [run for profile in self.profiles for run in profile.timing if run.device == self.name]

    @property
    def quantizes_float_models(self) -> bool:
        """Whether the toolchain itself brings a float model to 8 bits."""
        return bool(self.scheme.options) and (self.precision or self.usual_precision) == "int8"

    @property
    def quantized_note(self) -> str:
        """What the user of a model that is quantised already must know, or nothing."""
        models = self.family.quantized_models
        return models.note if self.has_sdk(models.sdk) else ""

    @cached_property
    def profile_rules(self) -> tuple[Rule, ...]:
        return tuple(self._graded(rule) for profile in self.profiles for rule in profile.rule if self.covers(rule))

    @cached_property
    def rules(self) -> tuple[Rule, ...]:
        replaced = {rule.id for rule in self.profile_rules}
        disabled = [pattern for profile in self.profiles for pattern in profile.disable]
        built_in = catalog.built_in_rules(self.family_name) if self.family_name else ()
        return self.profile_rules + tuple(
            self._graded(rule)
            for rule in built_in
            if self.covers(rule) and rule.id not in replaced and not any(fnmatchcase(rule.id, p) for p in disabled)
        )

    def _graded(self, rule: Rule) -> Rule:
        """Beyond its evidence a rule is only a suspicion, and silences no other."""
        if not rule.established or any(map(self.has_sdk, rule.established)):
            return rule
        if id(rule) not in _CARRIED_OVER:
            _CARRIED_OVER[id(rule)] = rule, msgspec.structs.replace(rule, evidence="inferred", overrides=[])
        return _CARRIED_OVER[id(rule)][1]

    def rewrite_parameters(self, findings: Sequence[Rule] = ()) -> RewriteParameters:
        """The limits for rewriting an operator with these findings.

        A limit is a fact about the chip, so one that the findings leave open comes from the first rule that has it.
        """
        stated: dict[str, Any] = {}
        for rule in (*findings, *self._rules_with_parameters):
            stated = rule.parameters | stated
        return RewriteParameters(**stated)

    @cached_property
    def _rules_with_parameters(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule.parameters)

    def has_sdk(self, span: VersionRange | None) -> bool:
        return not span or not self.tools or span.holds(parse_version(self.tools))

    def covers(self, rule: Rule) -> bool:
        return (
            (not rule.devices or not self.device or self.device.name in rule.devices)
            and self.has_sdk(rule.sdk)
            and (not rule.firmware or rule.firmware.holds(parse_version(self.firmware or "0")))
            and (not rule.precisions or self.precision in rule.precisions)
        )

    def upgrades(self) -> Iterator[tuple[str, Target]]:
        """Newer firmware, then newer tools and SDKs for this chip, each with how to name it to the user."""
        if not self.device or not self.release:
            return
        for firmware in self.release.firmware:
            if parse_version(firmware) > parse_version(self.firmware):
                yield f"firmware {firmware}", replace(self, firmware=firmware)
        for release in releases_of(self.family, self.device):
            for index, tools in enumerate(release.tools or [release.version]):
                if parse_version(tools) > parse_version(self.tools):
                    firmware = self.firmware if release.version == self.sdk else next(iter(release.firmware), "")
                    label = f"tools {tools}" if index else f"SDK {release.version}"
                    yield label, replace(self, release=release.at(tools), tools=tools, firmware=firmware)


def resolve(
    name: str | None,
    sdk: str | None = None,
    firmware: str | None = None,
    precision: Precision | None = None,
    profiles: Sequence[Path | str | Profile] = (),
) -> Target:
    loaded = tuple(item if isinstance(item, Profile) else catalog.read_profile(Path(item)) for item in profiles)
    if name is None:
        if sdk or firmware:
            raise InputError("--sdk and --firmware need a target. Add -t; `npufit targets` lists them.")
        return Target(precision=precision, profiles=loaded)
    family_name, device = find_device(name)
    loaded = tuple(map(_with_device_names, loaded))
    family = catalog.entry(family_name).family
    release, tools, notes = _pick_release(family, device, sdk)
    if release.note:
        notes.append(release.note)
    if firmware:
        parse_version(firmware)
        if not any(known.firmware for known in family.release):
            notes.append(f"No rule for {device.title} depends on firmware, so --firmware changes nothing.")
    elif release.firmware and sdk:
        notes.append(DEFAULT_FIRMWARE_NOTE.format(release.firmware[0]))
    firmware = firmware or next(iter(release.firmware), "")
    return Target(family_name, device, release.at(tools), tools, firmware, precision, loaded, tuple(notes))


def _with_device_names(profile: Profile) -> Profile:
    """A profile may spell a chip as -t does. A misspelt one would silence its rule without a word."""

    def named(entry: T, label: str) -> T:
        try:
            names = [find_device(name)[1].name for name in entry.devices]
        except InputError as error:
            raise InputError(f"{label} has a mistake in `devices`. {error}") from error
        return entry if names == entry.devices else msgspec.structs.replace(entry, devices=names)

    return msgspec.structs.replace(
        profile,
        rule=[named(rule, f"Rule {rule.id!r}") for rule in profile.rule],
        performance=[named(table, "A [[performance]] table") for table in profile.performance],
    )


def find_device(name: str) -> tuple[str, Device]:
    known: dict[str, str] = {}
    for family_name, family, _ in catalog.entries():
        for device in family.device:
            known |= {_bare(alias): device.name for alias in (device.name, *device.aliases)}
            if _bare(name) in known:
                return family_name, device
    close = dict.fromkeys(known[alias] for alias in difflib.get_close_matches(_bare(name), known, cutoff=0.7))
    hint = f"Did you mean {' or '.join(close)}? " if close else ""
    raise InputError(f"Unknown target {name!r}. {hint}`npufit targets` lists them.")


def releases_of(family: Family, device: Device) -> list[Release]:
    return [
        release
        for release in family.release
        if (not device.sdk or device.sdk.holds(parse_version(release.version)))
        and release.version not in device.skipped_sdks
    ]


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _pick_release(family: Family, device: Device, sdk: str | None) -> tuple[Release, str, list[str]]:
    releases = releases_of(family, device)
    if sdk is None:
        newest = releases[-1]
        return newest, _default_tools(newest), [NEWEST_SDK_NOTE.format(newest.version)]
    wanted: Version = (*parse_version(sdk), 0)[: max(2, len(parse_version(sdk)))]
    earlier = [release for release in releases if compare(wanted, parse_version(release.version)) >= 0]
    release = earlier[-1] if earlier else releases[0]
    if compare(wanted, parse_version(release.version)):
        note = f"No facts cover {family.title} {sdk} on {device.title}; the rules of {release.version} stand in."
        return release, _default_tools(release), [note]
    default = _default_tools(release)
    # A build older than the release's default still belongs to it.
    is_exact = (len(wanted) > 2 and wanted > parse_version(default)) or wanted in map(parse_version, release.previews)
    return release, sdk if is_exact else default, []


def _default_tools(release: Release) -> str:
    return next(iter(release.tools), release.version)
