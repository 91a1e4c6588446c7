"""Reads a failure's message: tells one failure from another, and hides who ran what where, with which credentials."""

import getpass
import ipaddress
import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from npufit.graph import Graph

_BEFORE_CODE = frozenset({"code", "errno", "error", "err", "status", "bug", "fault", "assertion", "signal"})
_INTEGER = re.compile(r"-?\d+|0x[0-9a-fA-F]{1,8}")

HIDDEN = "<local>"
WORD = re.compile(r"[^\s'\"`(),\[\]{}<>;=]*[^\s'\"`(),\[\]{}<>;=.:!?]")
CODE = re.compile(r"[A-Z]{1,6}[-_]?\d{1,5}|#\d+")

_VALUE = r"""(?P<value>"[^"]*"?|'[^']*'?|[^\s'"](?:\S*[^\s,;)\]}])?)"""
_SECRET_KEY = (
    r"[\w.-]*(?:passw|passphrase|pwd|secret|credential|cookie|authoriz|token|key|licen[cs]e|serial)[\w.-]*(?<!error)"
)
_PLACE_KEY = r"(?:[\w.-]*[_.-])?(?:host(?:name)?|server|machine|user(?:name)?|login|account|pass|pin|auth|session)"
# key=..., "key": ... and --key ..., where the key says that its value is private.
_PRIVATE_PAIR = re.compile(
    rf"""(?<![\w.-])(?P<lead>(?:{_SECRET_KEY}|{_PLACE_KEY})["']?\s*(?:=|:(?!:))\s*(?:(?:basic|bearer)\s+)?"""
    rf"|--(?:{_SECRET_KEY}|{_PLACE_KEY})\s+|(?:bearer|password|passphrase)\s+(?:is\s+)?){_VALUE}",
    re.IGNORECASE,
)
_PAIR = re.compile(r"""(?<![\w.-])(?P<lead>(?P<key>[\w.-]+)(?:=| = )(?!=))(?P<value>"[^"]*"?|'[^']*'?|[^\s'"=,;&)]+)""")
# The values of these keys tell the fault. Those of any other stay only if they are numbers or words of the model.
_TELLING_KEY = re.compile(
    r"(.*[_.-])?(cause|code|d?type|err(no|or)?|format|kind|layout|message|mode|msg|op|pad|precision|reason|result"
    r"|stage|status|bytes|size|limit|max|min|expected|actual|got)",
    re.I,
)
_SIZES = re.compile(
    r"[(\[{]?(-?\d{1,5}(\.\d+)?(e[-+]?\d+)?(x\d+)*|true|false|none|nan|-?inf|u?int\d+|b?float\d+|(in|out|[ntw])\d+)"
    r"[)\]}.:]*",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"-?\d{1,6}(\.\d+)?|true|false", re.IGNORECASE)
_MODE_OPTION = re.compile(r"(.*[_:-])?(arch|flow|level|mode|optimization|platform|precision|priority|type)")

_PATH = re.compile(r"[/\\].*[/\\]|^([/~]|[A-Za-z]:\\)\w|\w[/\\].*\.\w+(:\d+)*$|\w\\\w")
_ADDRESS = re.compile(
    r"\w@\w|\d+\.\d+\.\d+\.\d+|([0-9a-f]{2}[:-]){5}[0-9a-f]{2}|^(?-i:[a-z][a-z\d-]+):\d{2,5}$", re.IGNORECASE
)
_DOTTED = re.compile(r"[\w-]\.[A-Za-z][\w-]")  # a host or a file
_SOURCE = re.compile(
    r"[\w-]+\.(c|cc|cpp|h|hpp|py)(:\d+)*(:[A-Z]+:?\w*)?|[\w.]+\.[A-Z][a-z]\w*|(ai\.onnx|com\.microsoft)\S*"
)
_PART = re.compile(r"[^\W_]+")
# Letters beside digits that are no name of a machine and no token: types, sizes, units, versions, times and such.
_TECHNICAL = re.compile(
    r"(u?int|b?float|b?fp?|u?fixed|complex|[iuq]|utf|x|arm|aarch|win|opset|v|l|conv|pool|relu|log|exp)\d+(d|e\dm\d\w*)?"
    r"|\d+(x\d+)+|0x[0-9a-f]{1,16}|\d+(e\d*|[num]?s|[kmgt]?i?b|bits?|bytes?|d|st|nd|rd|th|t\d+|z)"
    r"|(in|out|[ntw])\d+|(tda|am|stm|sm|rk|j|c)\d\w{0,7}|(?-i:([A-Z][a-z]+)+(\dD|V\d)([A-Z][a-z]+)*)",
    re.IGNORECASE,
)
_RANDOM_LETTERS = re.compile(r"[A-Z]{20}|[a-z]{24}|([A-Z]+[a-z]{1,2}(?![a-z])){5}")
# A bare word is taken for a name after these words, unless it is an ordinary one.
_BEFORE_NAME = re.compile(
    r"\b(host(name)?|server|machine|user(name)?|login|account|board|token|key|secret|ssh|resolve|reach|ping"
    r"|(connect\w*|login|logged in|route|upload\w*|ssh) (to|as|from)|denied for)[\s:'\"`]+$",
    re.IGNORECASE,
)
_LONGEST_CUE = 24
# After these it takes more: a hyphen, a number, or that the word ends its clause, as in "failed on zeus: ...".
_BEFORE_PLACE = re.compile(r"\b(on|at|from|by)[\s'\"`]+$", re.IGNORECASE)
_PLACE = re.compile(r"[A-Za-z]{2,}-\w|[A-Z]{3,}\d|(?<=on )[A-Za-z][a-z]{2,}(?=$|[.,:;]| \(| with | for )")
_ORDINARY = re.compile(
    r"an?|the|is|was|has|not|no|did|does|in|on|at|of|to|for|and|or|with|can\w*|\w+(ed|ing|able)|error|failure|timeout"
    r"|host(name)?|server|machine|user(name)?|board|device|target|node|layer|key|name|memory|buffer|lost|busy|down|ids?"
    r"|[cgn]pu|dsp|axis|inputs?|outputs?|tensors?|weights|hardware|chip|import|exit",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class MessageSignature:
    """A line without what changes from one candidate to the next: sizes, times, paths, and lists of names."""

    words: tuple[str, ...]
    nodes: frozenset[str]
    types: frozenset[str]


class ModelWords:
    """The names and operator types of the user's model, as they may turn up in a message."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = {node.name for node in graph.nodes}
        self.names = {name for name in (*self._nodes, *graph.types) if not name.isdecimal()}
        self._types = {node.op for node in graph.nodes}

    def is_like(self, line: str, first: str, old_names: Mapping[str, str]) -> bool:
        """Whether a line tells of the same failure as `first`. A list of offenders may shrink, but not to nothing."""
        ours, theirs = self.signature(line, old_names), self.signature(first)
        pairs = ((ours.nodes, theirs.nodes), (ours.types, theirs.types))
        return ours.words == theirs.words and all(not wanted or found & wanted for found, wanted in pairs)

    def signature(self, line: str, old_names: Mapping[str, str] | None = None) -> MessageSignature:
        words, nodes, types = [], set(), set()
        previous = ""
        for word in WORD.findall(self.redacted(line)):
            word = (old_names or {}).get(word, word)
            if word in self._types:
                types.add(word)
            elif word in self.names:
                nodes.update({word} & self._nodes)
            elif word == HIDDEN[1:-1]:
                pass
            elif CODE.fullmatch(word) or (previous in _BEFORE_CODE and _INTEGER.fullmatch(word)):
                words.append(word)
            elif not any(map(str.isdigit, word)) and any(map(str.isalpha, word)):
                words.append(word.removesuffix("s"))  # "1 node", "2 nodes"
            previous = word.lower()
        return MessageSignature(tuple(words), frozenset(nodes), frozenset(types))

    def redacted(self, line: str) -> str:
        """The line without paths, hosts, logins and credentials."""
        while (shorter := _redacted_once(line, self._is_known)) != line:  # so that a saved message reads the same again
            line = shorter
        return line

    def _is_known(self, word: str) -> bool:
        """Whether it is a word of the model, which stays: PyTorch's node names look like paths."""
        return word in self.names or word in self._types


def with_names_replaced(line: str, names: Mapping[str, str]) -> str:
    """Replaces names in a line, also inside longer ones such as a toolchain derives from them."""
    present = sorted((name for name in names if name in line), key=len, reverse=True)
    pattern = rf"(?<![^\W_])(?:{'|'.join(map(re.escape, present))})(?![^\W_])"
    return re.sub(pattern, lambda found: names[found[0]], line) if present else line


def _redacted_once(line: str, is_known: Callable[[str], bool]) -> str:
    def pair(found: re.Match[str]) -> str:
        value = found["value"].strip("'\"()[]{}.")
        stays = _TELLING_KEY.fullmatch(found["key"]) or _SIZES.fullmatch(found["value"]) or is_known(value)
        return found[0] if stays else found["lead"] + HIDDEN

    def private_pair(found: re.Match[str]) -> str:
        return found[0] if is_known(found["lead"].rstrip(": ")) else found["lead"] + HIDDEN

    line = _PAIR.sub(pair, _PRIVATE_PAIR.sub(private_pair, line))
    has_path = any(_PATH.search(word) and not is_known(word) for word in WORD.findall(line))

    def word(found: re.Match[str]) -> str:
        text, before = found[0], line[max(found.start() - _LONGEST_CUE, 0) : found.start()]
        if is_known(text) or line.startswith(HIDDEN, found.start() - 1):
            return text
        is_path = has_path and ("/" in text or "\\" in text)  # a path with spaces falls into several words
        is_odd = not (_ORDINARY.fullmatch(text) or _TECHNICAL.fullmatch(text) or text.isdecimal())
        is_place = _BEFORE_PLACE.search(before) and _PLACE.match(line, found.start())
        return (
            HIDDEN if is_path or (is_odd and (_BEFORE_NAME.search(before) or is_place)) or _is_private(text) else text
        )

    return WORD.sub(word, line)


def is_public_option(key: str, value: str) -> bool:
    """Whether a toolchain's option is a number, or one plain word under a key that asks for a mode."""
    is_mode = _MODE_OPTION.fullmatch(key) and re.fullmatch(r"\w+", value) and not _is_private(value)
    return not _PRIVATE_PAIR.search(f"{key.rpartition(':')[2]}={value}") and bool(is_mode or _NUMBER.fullmatch(value))


def _is_private(word: str) -> bool:
    """Whether a word by itself looks like a path, an address, a login, a machine's name or a token."""
    if (
        _PATH.search(word)
        or _is_ipv6(word)
        or not _own_names().isdisjoint([*_PART.findall(word.lower()), word.lower()])
    ):
        return True
    if _SOURCE.fullmatch(word) or CODE.fullmatch(word):
        return False
    if _ADDRESS.search(word) or _DOTTED.search(word) or _RANDOM_LETTERS.search(word):
        return True
    is_constant = word.isupper() and "_" in word and max(map(len, word.split("_"))) < 16  # QNN_ERROR_V2
    mixed = (part for part in _PART.findall(word) if not part.isalpha() and not part.isdecimal())
    is_numbered = re.fullmatch(r"[a-z][a-z-]+-\d+", word) and not word.startswith(("opset", "rank", "utf"))
    return not is_constant and bool(
        is_numbered or any(len(part) > 3 and not _TECHNICAL.fullmatch(part) for part in mixed)
    )


def _is_ipv6(word: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.IPv6Address(word)) and any(map(str.isdigit, word))
    return False


@cache
def _own_names() -> frozenset[str]:
    """The names of this machine and of its user."""
    names = {socket.gethostname().partition(".")[0]}
    with suppress(OSError, KeyError):  # a container may run under a number that no user has
        names.add(getpass.getuser())
    return frozenset(name.lower() for name in names if len(name) > 2 and not _ORDINARY.fullmatch(name)) - {"root"}
