"""One model on several chips, SDK releases or firmware versions."""

from collections.abc import Sequence
from itertools import product

from msgspec import Struct

from npufit.errors import InputError
from npufit.prediction.result import CheckResult
from npufit.rules import catalog
from npufit.rules.target import find_device, releases_of
from npufit.rules.versions import compare, parse_version

MAX_CHOICES = 100
Choice = tuple[str | None, str | None, str | None]  # target, SDK, firmware


class SideBySide(Struct):
    checks: list[CheckResult]

    @property
    def ok(self) -> bool:
        return all(one.ok for one in self.checks)


def choices(targets: Sequence[str], sdks: Sequence[str], firmwares: Sequence[str]) -> list[Choice]:
    """Each target with each SDK of its vendor. TARGET@SDK names one pair, and `all` stands for every known one."""
    every = (device.name for one in catalog.entries() for device in one.family.device)
    named = [name for one in targets for name in (every if one.lower() == "all" else [one])]
    families = {find_device(one.partition("@")[0])[0] for one in named}
    pairs: list[tuple[str | None, str | None]] = [] if named else [(None, next(iter(sdks), None))]
    for name, _, own_sdk in (one.partition("@") for one in named):
        family, device = find_device(name)
        known = [release.version for release in releases_of(catalog.entry(family).family, device)]
        versions = [own_sdk] if own_sdk else [one for sdk in sdks for one in _versions(sdk, family, families, known)]
        pairs += [(device.name, version) for version in versions] or [(device.name, None)]
    wanted: list[str | None] = [*firmwares] or [None]
    found = list(dict.fromkeys((*pair, firmware) for pair, firmware in product(pairs, wanted)))
    if len(found) > MAX_CHOICES:
        raise InputError(f"That makes {len(found)} checks, and {MAX_CHOICES} is the limit. Name fewer versions.")
    return found


def _versions(sdk: str, family: str, families: set[str], known: list[str]) -> list[str]:
    if sdk.lower() == "all":
        return known
    is_another_vendors = not _has_release(family, sdk) and any(_has_release(other, sdk) for other in families)
    return [] if is_another_vendors else [sdk]


def _has_release(family: str, sdk: str) -> bool:
    wanted = (*parse_version(sdk), 0)
    return any(compare(wanted, parse_version(one.version)) == 0 for one in catalog.entry(family).family.release)
