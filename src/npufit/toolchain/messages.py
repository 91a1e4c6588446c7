"""Finds the known errors and warnings in a log. Each vendor's are data, in the messages.toml of its package."""

import re
from collections import Counter
from functools import cache

from msgspec import Struct

from npufit.plugins import Vendor
from npufit.rules.catalog import read_toml
from npufit.rules.schema import Conditions, Evidence, Kind
from npufit.toolchain.build import Message
from npufit.toolchain.text import LONGEST_LINE, tidy

_LONGEST_QUOTE = 300
_MOST_UNEXPLAINED = 3  # one fault sets off a cascade of errors


class Known(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    pattern: str  # searched in one line, in any letter case; a group called `subject` names the node
    meaning: str
    source: str
    evidence: Evidence = "reported"
    kind: Kind | None = None
    advice: str = ""
    ops: list[str] = []
    when: Conditions = {}
    generic: bool = False  # the form of any error, with no explanation of this one


@cache
def catalogue(vendor: Vendor) -> list[tuple[Known, re.Pattern[str]]]:
    path = vendor.folder / "messages.toml"
    entries = read_toml(path, dict[str, list[Known]])["message"] if path.is_file() else []
    return [(known, re.compile(known.pattern, re.IGNORECASE)) for known in entries]


def find_messages(text: str, vendor: Vendor) -> list[Message]:
    """`text` is tidy. The first entry that fits a line explains it, and one entry's lines become one message."""
    found: dict[tuple[str, str], Message] = {}
    subjects: dict[tuple[str, str], dict[str, None]] = {}
    unexplained: Counter[str] = Counter()
    for line in dict.fromkeys(line[:LONGEST_LINE] for line in text.split("\n")):
        for known, pattern in catalogue(vendor):
            if match := pattern.search(line):
                key = known.id, match[0].rstrip(". ") if known.generic else ""
                unexplained[known.id] += known.generic and key not in found
                if key in found or unexplained[known.id] <= _MOST_UNEXPLAINED:
                    found.setdefault(key, _message(known, key[1] or line))
                    subjects.setdefault(key, {})[match.groupdict().get("subject") or ""] = None
                break
    for key, message in found.items():
        message.subjects = list(filter(None, subjects[key]))
    return list(found.values())


def known_messages(log: str, vendor: Vendor | None) -> list[Message]:
    """In the log of a call whose exit status is known, a line that merely looks like an error adds nothing."""
    return explained(find_messages(tidy(log), vendor), vendor) if vendor and catalogue(vendor) else []


def explained(messages: list[Message], vendor: Vendor) -> list[Message]:
    generic = {known.id for known, _ in catalogue(vendor) if known.generic}
    return [message for message in messages if message.id not in generic]


def _message(known: Known, text: str) -> Message:
    return Message(
        known.id,
        text[:_LONGEST_QUOTE],
        known.meaning,
        known.evidence,
        known.source,
        known.kind,
        known.advice,
        ops=known.ops,
        when=known.when,
    )
