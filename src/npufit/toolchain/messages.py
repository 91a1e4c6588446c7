"""Finds the known errors and warnings in a log. They are data: each vendor's messages.toml, and the common one here."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from msgspec import Struct

from npufit.errors import SetupError
from npufit.plugins import Vendor, answers
from npufit.rules.catalog import read_toml
from npufit.rules.schema import Conditions, Evidence, Kind, Rule, SetupCause
from npufit.toolchain.build import Message
from npufit.toolchain.text import LONGEST_LINE, tidy

_LONGEST_QUOTE = 300
_MOST_UNEXPLAINED = 3  # one fault sets off a cascade of errors
_LONGEST_PASTE = 20_000  # a longer text was saved by a program, which wraps no lines
_GAP = re.compile(r"(?<!\\)\.\{0,\d+\}\??")


class Known(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    pattern: str  # searched in one line, in any letter case; a group called `subject` names the node
    meaning: str  # here and in `advice`, {NAME} stands for that group of the pattern
    source: str
    evidence: Evidence = "reported"
    kind: Kind | None = None
    advice: str = ""
    ops: list[str] = []
    when: Conditions = {}
    needs: str = ""  # a pattern that must be found somewhere in the same log
    setup: SetupCause | None = None
    doubtful: bool = False  # a failure on the model can bring this fault of the setup about
    yields: bool = False  # to whatever says more of the same failure or fallback
    generic: bool = False  # the form of any error, with no explanation of this one


class _File(Struct, forbid_unknown_fields=True):
    message: list[Known] = []
    sign: str = "(?!)"  # words that show whose log it is


@cache
def _file(vendor: Vendor | None) -> _File:
    path = (vendor.folder if vendor else Path(__file__).parent) / "messages.toml"
    return read_toml(path, _File) if path.is_file() else _File()


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE | re.MULTILINE)


@cache
def catalogue(vendor: Vendor | None) -> dict[str, Known]:
    """By id, in the order in which they are tried."""
    entries = [*_file(vendor).message, *_file(None).message]
    return {known.id: known for known in sorted(entries, key=lambda known: known.generic)}


def _every_entry() -> list[Known]:
    return [*(one for _, file in answers(_file) for one in file.message), *_file(None).message]


def as_rules() -> list[Rule]:
    """For `explain`: the entries that give a finding."""
    return [
        Rule(
            id=one.id,
            evidence=one.evidence,
            source=one.source,
            message=one.meaning,
            advice=one.advice,
            scope="model",
            kind=one.kind,
            placement="cpu" if one.kind == "fallback" else None,
        )
        for one in _every_entry()
        if one.kind
    ]


def find_messages(text: str, vendor: Vendor | None) -> list[Message]:
    """`text` is tidy. The first entry that fits a line explains it, and one entry's lines become one message."""
    return _find(text, catalogue(vendor).values())


def _find(text: str, entries: Iterable[Known]) -> list[Message]:
    entries = [known for known in entries if _compiled(known.needs).search(text)]
    lines = [line[at : at + LONGEST_LINE] for line in text.split("\n") for at in range(0, len(line), LONGEST_LINE)]
    lines = list(dict.fromkeys(_unwrapped(lines, entries) if len(text) <= _LONGEST_PASTE else lines))
    text = "\n".join(lines)
    present = [(known, pattern) for known in entries if (pattern := _compiled(known.pattern)).search(text)]
    found: dict[tuple[str, str], Message] = {}
    subjects: dict[tuple[str, str], dict[str, None]] = {}
    unexplained: Counter[str] = Counter()
    for line in lines:
        for known, pattern in present:
            if match := pattern.search(line):
                key = known.id, match[0].rstrip(". ") if known.generic else ""
                unexplained[known.id] += known.generic and key not in found
                if key in found or unexplained[known.id] <= _MOST_UNEXPLAINED:
                    is_far = match.end() > _LONGEST_QUOTE and match.start() > _LONGEST_QUOTE // 2
                    found.setdefault(key, _message(known, key[1] or line[match.start() if is_far else 0 :], match))
                    subjects.setdefault(key, {})[match.groupdict().get("subject") or ""] = None
                break
    for key, message in found.items():
        message.subjects = list(filter(None, subjects[key]))
    return list(found.values())


def _unwrapped(lines: list[str], entries: Sequence[Known]) -> list[str]:
    """Joins two lines where a terminal or an editor has broken the words of a known message, at a space or not."""
    # Without their gaps, so that no pattern takes its two halves from lines that have nothing to do with each other.
    patterns = [_compiled(_GAP.sub("", known.pattern)) for known in entries if not known.generic]
    flowed = f"{' '.join(lines)}\n{''.join(lines)}"
    patterns = [pattern for pattern in patterns if pattern.search(flowed)]
    joined = lines[:1]
    for line in lines[1:]:
        unmet = [pattern for pattern in patterns if not (pattern.search(joined[-1]) or pattern.search(line))]
        both = (joined[-1] + glue + line for glue in (" ", ""))
        whole = next((one for one in both if any(pattern.search(one) for pattern in unmet)), None)
        joined[-1:] = [whole] if whole else [joined[-1], line]
    return joined


def explained(messages: Sequence[Message], vendor: Vendor) -> list[Message]:
    """Those that only this vendor's tools print, and that have an entry of their own."""
    own = {known.id for known in _file(vendor).message if not known.generic}
    return [message for message in messages if message.id in own]


def is_signed(text: str, vendor: Vendor | None) -> bool:
    return bool(_compiled(_file(vendor).sign).search(text))


def prevailing(messages: Sequence[Message], vendor: Vendor | None, *, is_placed: bool) -> list[Message]:
    """Leaves out what only follows from another message. `is_placed`: the log says by itself where nodes run."""
    plain = Known("", "", "", "")  # for a message that a plug-in has made by itself
    entries = [(one, catalogue(vendor).get(one.id, plain)) for one in messages]
    crashes = [at for at, one in enumerate(messages) if one.is_crash and not one.setup]
    entries = [pair for at, pair in enumerate(entries) if not (pair[1].doubtful and crashes and crashes[0] < at)]
    causes = [one for one, known in entries if not (known.yields or known.generic)]
    is_setup = any(one.setup for one, _ in entries)

    def follows(message: Message, known: Known) -> bool:
        if message.setup:
            return known.yields and any(one.setup for one in causes)
        if is_setup or not known.yields:
            return is_setup and (known.yields or known.generic)
        if message.kind == "fallback":
            return is_placed or any(one.kind == "fallback" and one.evidence != "inferred" for one in causes)
        # A mere complaint gives way to any failure, and an unexplained error to an earlier one.
        earlier = messages[: messages.index(message)] if known.generic else []
        return any(one.is_crash for one in (messages if message.evidence == "inferred" else [*causes, *earlier]))

    return [one for one, known in entries if not follows(one, known)]


def known_messages(log: str, vendor: Vendor | None) -> list[Message]:
    """Where a call's exit status is known, a line that looks like an error or may follow one adds nothing."""
    entries = catalogue(vendor)
    found = find_messages(tidy(log), vendor)
    return [one for one in found if not (entries[one.id].generic or entries[one.id].doubtful)]


def require_sound_setup(log: str, noise: set[str], *, has_failed: bool) -> None:
    """Raises SetupError if the log of a call shows a fault that no model can cause. Lack of memory is not one.

    A call that ended well counts only if it left all to the CPU. Its other messages are added to `noise`, by id.
    """
    if not log.strip():
        return
    # A runner can stand for any vendor's tools. The harmless entries come along, since they hide others.
    wanted = {
        one.id: one
        for one in _every_entry()
        if not one.kind or (one.setup not in (None, "memory") and not one.doubtful)
    }
    found = [one for one in _find(tidy(log), wanted.values()) if one.setup and one.id not in noise]
    for one in sorted(found, key=lambda one: wanted[one.id].yields):
        if has_failed or one.kind == "fallback":
            raise SetupError(f'The setup is at fault, not the model: "{one.text}". {one.meaning} {one.advice}')
        noise.add(one.id)


def _message(known: Known, text: str, match: re.Match[str]) -> Message:
    def filled(sentence: str) -> str:
        for group, value in match.groupdict().items():
            sentence = sentence.replace(f"{{{group}}}", value or group.upper())
        return sentence

    return Message(
        known.id,
        text[:_LONGEST_QUOTE],
        filled(known.meaning),
        known.evidence,
        known.source,
        known.kind,
        filled(known.advice),
        ops=known.ops,
        when=known.when,
        setup=known.setup,
    )
