"""Reads the built-in data and users' profiles."""

import json
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from npufit.errors import InputError, first_line
from npufit.files import read_bytes
from npufit.rules.schema import PROFILE_FORMAT, Conditions, Family, Profile, Rule, RuleFile

DATA = Path(__file__).parents[1] / "vendors"
MAX_PROFILE_BYTES = 16 << 20
_FAMILY_FILE = "family.toml"
T = TypeVar("T")


@cache
def families() -> dict[str, Family]:
    return {
        path.parent.name: _convert(_read(path), Family, path) for path in sorted(DATA.glob(f"*/rules/*/{_FAMILY_FILE}"))
    }


@cache
def built_in_rules(family: str) -> tuple[Rule, ...]:
    paths = (path for path in sorted(DATA.glob(f"*/rules/{family}/*.toml")) if path.name != _FAMILY_FILE)
    return tuple(rule for path in paths for rule in _convert(_read(path), RuleFile, path).rule)


def read_profile(path: Path) -> Profile:
    content = _read(path)
    if isinstance(stated := content.get("format"), int) and stated > PROFILE_FORMAT:
        raise InputError(f"{path} has profile format {stated}, which is newer than this npufit reads. Upgrade npufit.")
    return _convert(content, Profile, path)


def profile_text(path: Path) -> str:
    """In any Unicode encoding, such as UTF-16. A code page is never guessed, since the text may be written back."""
    content = read_bytes(path, MAX_PROFILE_BYTES)
    try:
        return content.decode(json.detect_encoding(content))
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
