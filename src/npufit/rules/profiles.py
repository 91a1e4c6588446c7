"""Adds measured rules to a profile, and leaves every line that the user typed as it is.

Each rule that npufit writes stands under a comment with a checksum of its text. Only a rule whose checksum still
holds is ever replaced, so editing one makes it the user's.
"""

import hashlib
import re
import tomllib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import tomlkit

from npufit.errors import InputError
from npufit.files import as_unicode, check_destination, write_text
from npufit.rules.catalog import MAX_PROFILE_BYTES, profile_text, read_profile
from npufit.rules.performance import TimedRun
from npufit.rules.schema import PROFILE_FORMAT, Profile, Rule, Unfinished

_MARK = "# From `npufit {author}` ({checksum}). Once you edit this rule, npufit leaves it alone."
_BLOCK = re.compile(
    r"^\n?# From `npufit (?P<author>[^`\n]+)` \((?P<checksum>\w+)\)\. Once.*\n(?P<text>(?:.+\n)+)", re.MULTILINE
)
_HEADER = re.compile(r"""(?:(?:#.*\n|\n)*(?:format|toolchain|target) *= *(?:\d+|"[^"\n]*") *\n)+""")
_KEYS_FIRST = ("id", "ops", "pattern", "when", "unless", "otherwise", "placement", "kind", "message")


def existing_profile(path: Path, inputs: Iterable[Path] = ()) -> Profile | None:
    """Call it before the work: it refuses a path that cannot be written, or that holds something else."""
    check_destination(path, inputs)
    if not path.is_file():
        return None
    try:
        return read_profile(path)
    except InputError as error:
        raise InputError(f"The output exists and is no profile to add to, so it is left alone. {error}") from error


def merge_profile(
    path: Path,
    rules: Sequence[Rule],
    author: str,
    *,
    toolchain: str = "",
    target: str = "",
    is_outdated: Callable[[Rule], bool] = lambda rule: False,
    unfinished: Unfinished | msgspec.UnsetType | None = msgspec.UNSET,
) -> Profile:
    """Write `rules` into the profile at `path`, and return all that it then holds.

    `author` is the command, such as "probe". Its earlier rules go when they have the id of a new one, or are outdated.
    A new rule gives way to one of the user's with the same id. An `unfinished` of None takes that key out.
    """
    text, line_end = _stored(path)
    new_ids = {rule.id for rule in rules}

    def unless_replaced(block: re.Match[str]) -> str:
        if block["author"] != author or block["checksum"] != _checksum(block["text"]):
            return block[0]
        (rule,) = _parse(block["text"]).rule
        return "" if rule.id in new_ids or is_outdated(rule) else block[0]

    text = _with_header(_BLOCK.sub(unless_replaced, text), toolchain=toolchain, target=target, unfinished=unfinished)
    taken = {rule.id for rule in _parse(text).rule}
    for block in (rule_text(rule) for rule in rules if rule.id not in taken):
        text = text.rstrip("\n") + f"\n\n{_MARK.format(author=author, checksum=_checksum(block))}\n{block}"
    return _save(path, text, line_end, "rule")


def merge_timing(path: Path, run: TimedRun) -> Profile:
    """Write `run` into the profile at `path`, in the place of an earlier one of the same model and chip."""
    text, line_end = _stored(path)
    document = tomlkit.parse(_with_header(text))
    stated = {key: _inline(value) for key, value in msgspec.structs.asdict(run).items() if value is not None}
    same = [one for one in document.get("timing", ()) if (one["device"], one["model"]) == (run.device, stated["model"])]
    for table in same:  # in place, since the comment above the next rule is stored with this table
        for key in {*table} - {*stated}:
            del table[key]
        table.update(stated)
    lines = ["", "", "[[timing]]", *(f"{key} = {value.as_string()}" for key, value in stated.items())]
    return _save(
        path, document.as_string().rstrip("\n") + ("" if same else "\n".join(lines)) + "\n", line_end, "timing"
    )


def _stored(path: Path) -> tuple[str, str]:
    """The text with plain line ends, and the line end that the file has."""
    stored = None if existing_profile(path) is None else profile_text(path)
    line_end = "\r\n" if "\r\n" in (stored or "") else "\n"
    return "" if stored is None else stored.replace("\r\n", "\n").rstrip("\n") + "\n", line_end


def _save(path: Path, text: str, line_end: str, table: str) -> Profile:
    try:
        profile = _parse(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"No {table} can be added to {path}. Write each of its {table}s as a [[{table}]] table."
        ) from error
    if len(text.encode()) > MAX_PROFILE_BYTES:
        raise InputError(f"{path} would grow beyond {MAX_PROFILE_BYTES >> 20} MiB. Choose another output path.")
    write_text(path, text.replace("\n", line_end))
    return profile


def rule_text(rule: Rule) -> str:
    """A rule as docs/rules.md writes one: a line for each key, and for each step or exception."""
    content = msgspec.to_builtins(rule)
    lines = ["[[rule]]"]
    for key in dict.fromkeys([*(key for key in _KEYS_FIRST if key in content), *content]):
        value = _inline(content[key])
        if key in ("pattern", "unless") and len(value) > 1:
            value.multiline(True)
        lines.append(f"{key} = {value.as_string()}")
    return "\n".join(lines) + "\n"


def _inline(value: Any) -> Any:
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _inline(item) for key, item in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    return tomlkit.item(as_unicode(value) if isinstance(value, str) else value)


def _with_header(text: str, **stated: Any) -> str:
    """Sets these keys. None takes one out, and an empty text or UNSET leaves it as it is."""
    document, added = tomlkit.parse(text), ""
    for key, value in (({} if "format" in document else {"format": PROFILE_FORMAT}) | stated).items():
        if value is None:
            document.pop(key, None)
        elif value and key in document:
            document[key] = _inline(msgspec.to_builtins(value))
        elif value:
            added += f"{key} = {_inline(msgspec.to_builtins(value)).as_string()}\n"
    # tomlkit would put a new key between the first rule and the comment above it.
    text = document.as_string()
    end = found.end() if (found := _HEADER.match(text)) else 0
    return text[:end] + added + text[end:]


def _parse(text: str) -> Profile:
    return msgspec.convert(tomllib.loads(text), Profile)


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
