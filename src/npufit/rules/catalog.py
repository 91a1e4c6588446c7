"""Reads the vendors' rules and users' profiles."""

import re
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from npufit.errors import InputError, first_line
from npufit.files import read_bytes
from npufit.plugins import Vendor, skipped_if_broken, vendors
from npufit.rules.schema import (
    PROFILE_FORMAT,
    Conditions,
    Family,
    PerformanceFile,
    PerformanceTable,
    Profile,
    Rule,
    RuleFile,
)
from npufit.text import decode

MAX_PROFILE_BYTES = 16 << 20
_FAMILY_FILE = "family.toml"
_PERFORMANCE_FILE = "performance.toml"
_COMMON_RULES = Path(__file__).with_name("common.toml")
T = TypeVar("T")


class FamilyEntry(NamedTuple):
    name: str  # of its folder
    family: Family
    vendor: Vendor


def entries() -> Iterator[FamilyEntry]:
    """Every family of every vendor, each read only when the caller gets to it."""
    taken: set[str] = set()
    for vendor in vendors():
        for path in _family_files(vendor):
            with skipped_if_broken(vendor.folder.name):
                family, name = _family(path), path.parent.name
                names = {name, *(one for device in family.device for one in (device.name, *device.aliases))}
                if clashes := names & taken:
                    raise InputError(f"Another vendor has a family or chip called {min(clashes)!r}")
                taken |= names
                yield FamilyEntry(name, family, vendor)


@cache
def entry(name: str) -> FamilyEntry:
    return next(one for one in entries() if one.name == name)


def families() -> dict[str, Family]:
    return {one.name: one.family for one in entries()}


@cache
def built_in_rules(name: str) -> tuple[Rule, ...]:
    """The rules of one family: those that hold on any chip, those that it borrows, then its own."""
    _, family, vendor = entry(name)
    prefix = f"{family.rule_prefix or name}-"

    def renamed(path: Path, start: int) -> Iterator[Rule]:
        """Each id gets this family's prefix, in the place of its first `start` words."""
        for rule in read_toml(path, RuleFile).rule:
            own, *others = (prefix + old.split("-", start)[-1] for old in (rule.id, *rule.overrides))
            yield msgspec.structs.replace(rule, id=own, overrides=others)

    borrowed = (rule for file in family.borrows for rule in renamed(vendor.folder / "rules" / file, 1))
    files = sorted((vendor.folder / "rules" / name).glob("*.toml"))
    paths = (path for path in files if path.name not in (_FAMILY_FILE, _PERFORMANCE_FILE))
    own = (_with_like_devices(rule, family) for path in paths for rule in read_toml(path, RuleFile).rule)
    return (*renamed(_COMMON_RULES, 0), *borrowed, *own)


def _with_like_devices(rule: Rule, family: Family) -> Rule:
    alike = [device.name for device in family.device if device.like in rule.devices]
    return msgspec.structs.replace(rule, devices=[*rule.devices, *alike]) if alike else rule


@cache
def performance_tables(name: str) -> tuple[PerformanceTable, ...]:
    """The constants of one family: those that it borrows, then its own. Later tables count."""
    path = entry(name).vendor.folder / "rules" / name / _PERFORMANCE_FILE
    file = read_toml(path, PerformanceFile) if path.is_file() else PerformanceFile()
    return (*(performance_tables(file.borrows) if file.borrows else ()), *file.performance)


def all_rules(first: str = "") -> Iterator[tuple[str, Rule]]:
    """Each family's name with each of its rules. Parsing takes long, so those with the prefix `first` come first."""
    for name, _, vendor in sorted(entries(), key=lambda one: first != (one.family.rule_prefix or one.name)):
        with skipped_if_broken(vendor.folder.name):
            yield from ((name, rule) for rule in built_in_rules(name))


def read_toml(path: Path, kind: type[T]) -> T:
    return _convert(_read(path), kind, path)


@cache
def _family_files(vendor: Vendor) -> list[Path]:
    paths = sorted(vendor.folder.glob(f"rules/*/{_FAMILY_FILE}"))
    with skipped_if_broken(vendor.folder.name):
        if not paths:
            raise InputError(f"{vendor.folder} has no rules/FAMILY/{_FAMILY_FILE}")
    return paths


@cache
def _family(path: Path) -> Family:
    family = read_toml(path, Family)
    if not family.device or not family.release:
        raise InputError(f"{path} needs a [[device]] and a [[release]]")
    return family


def read_profile(path: Path) -> Profile:
    content = _read(path)
    if isinstance(stated := content.get("format"), int) and stated > PROFILE_FORMAT:
        raise InputError(f"{path} has profile format {stated}, which is newer than this npufit reads. Upgrade npufit.")
    return _convert(content, Profile, path)


def profile_text(path: Path) -> str:
    """In any Unicode encoding, such as UTF-16. A code page is never guessed, since the text may be written back."""
    content = read_bytes(path, MAX_PROFILE_BYTES)
    try:
        return decode(content)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(profile_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {first_line(error)}. Correct that line.") from error


def _with_keys(message: str, content: dict[str, Any]) -> str:
    """msgspec writes [...] for the key of a table, and a table of conditions is where users most often slip."""
    found = re.search(r"`\$\.rule\[(\d+)\]\.when\[\.\.\.\]", message)
    for feature, test in content["rule"][int(found[1])]["when"].items() if found else ():
        try:
            msgspec.convert({feature: test}, Conditions)
        except msgspec.ValidationError:
            return message.replace("[...]", f'."{feature}"', 1)
    return message


def _convert(content: dict[str, Any], kind: type[T], path: Path) -> T:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{path} has a mistake: {_with_keys(first_line(error), content)}. See docs/rules.md."
        ) from error
