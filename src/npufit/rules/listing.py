"""What `targets` and `explain` return. These objects are also their JSON."""

import difflib
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from msgspec import Struct

from npufit.errors import InputError
from npufit.rules import catalog
from npufit.rules.describe import show_limit, show_outcome, show_pattern, show_reach, show_subject
from npufit.rules.schema import Device, Evidence, Kind, Placement, Release, Rule
from npufit.rules.target import find_device, releases_of

_MAX_SUGGESTIONS = 5


class TargetEntry(Struct):
    name: str
    title: str
    aliases: list[str]
    family: str
    toolchain: str
    sdks: list[str]  # oldest first; the last is the default
    releases: list[Release]
    units: dict[str, int]
    caveat: str


class TargetList(Struct):
    targets: list[TargetEntry]


class Explanation(Struct):
    rule: str
    origin: str  # the family, or the profile's path
    subject: str
    outcome: str
    placement: Placement | None
    kind: Kind | None
    fails: bool
    message: str
    limit: str
    pattern: list[str]
    holds_for: str
    evidence: Evidence
    seen_on: str | None
    source: str
    rewrites: list[str]
    advice: str
    definition: Rule


def list_targets(name: str | None = None) -> TargetList:
    """Every chip, or the one that goes by `name`."""
    everything = ((key, device) for key, family, _ in catalog.entries() for device in family.device)
    return TargetList([_entry(*found) for found in (everything if name is None else [find_device(name)])])


def explain(rule_id: str, profiles: Sequence[Path] = (), messages: Sequence[Rule] = ()) -> Explanation:
    """A profile's rule outranks a built-in one of the same id, as it does in a check."""
    wanted, known = _plain(rule_id), []
    for origin, rule in chain(_all_rules(profiles, wanted), (("a log", one) for one in messages)):
        if _plain(rule.id) == wanted:
            return _explanation(rule, origin)
        known.append(rule.id)
    words = wanted.split("-")
    containing = sorted((one for one in known if all(word in _plain(one) for word in words)), key=len)
    close = containing[:_MAX_SUGGESTIONS] or difflib.get_close_matches(wanted, known, _MAX_SUGGESTIONS)
    hint = f"Did you mean {', '.join(close)}? " if close and wanted else ""
    raise InputError(f"Unknown rule {rule_id!r}. {hint}`npufit check` prints rule ids; add --profile for your own.")


def _entry(family_name: str, device: Device) -> TargetEntry:
    family = catalog.entry(family_name).family
    releases = releases_of(family, device)
    return TargetEntry(
        name=device.name,
        title=device.title,
        aliases=device.aliases,
        family=family_name,
        toolchain=family.title,
        sdks=[release.version for release in releases],
        releases=releases,
        units=device.units,
        caveat=family.caveat,
    )


def _plain(rule_id: str) -> str:
    return re.sub(r"[\s_-]+", "-", rule_id.strip().lower())


def _all_rules(profiles: Sequence[Path], wanted: str) -> Iterator[tuple[str, Rule]]:
    for path, profile in [(path, catalog.read_profile(path)) for path in profiles]:
        yield from ((str(path), rule) for rule in profile.rule)
    yield from catalog.all_rules(first=wanted.partition("-")[0])


def _explanation(rule: Rule, origin: str) -> Explanation:
    return Explanation(
        rule=rule.id,
        origin=origin,
        subject=show_subject(rule),
        outcome=show_outcome(rule),
        placement=rule.placement,
        kind=rule.kind,
        fails=rule.fails,
        message=rule.message,
        limit=show_limit(rule),
        pattern=show_pattern(rule),
        holds_for=show_reach(rule),
        evidence=rule.evidence,
        seen_on=rule.seen_on,
        source=rule.source,
        rewrites=rule.rewrites,
        advice=rule.advice,
        definition=rule,
    )
