"""Tells one failure from another by what the toolchain printed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from npufit.graph import Graph
from npufit.reduction.redaction import CODE, HIDDEN, WORD, redacted

_BEFORE_CODE = frozenset({"code", "errno", "error", "err", "status", "bug", "fault", "assertion", "signal"})
_INTEGER = re.compile(r"-?\d+|0x[0-9a-fA-F]{1,8}")


@dataclass(frozen=True)
class Gist:
    """A line without what changes from one candidate to the next: sizes, times, paths, and lists of names."""

    words: tuple[str, ...]
    names: frozenset[str]
    types: frozenset[str]

    def is_like(self, first: "Gist") -> bool:
        """A list of offenders may get shorter, but must still hold one of the first."""
        pairs = ((self.names, first.names), (self.types, first.types))
        return self.words == first.words and all(not theirs or ours & theirs for ours, theirs in pairs)


class Vocabulary:
    """The names and operator types of the user's model, as they may turn up in a message."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = {node.name for node in graph.nodes}
        self.names = {name for name in (*self._nodes, *graph.types) if not name.isdecimal()}
        self._types = {node.op for node in graph.nodes}

    def gist(self, line: str, old_names: Mapping[str, str]) -> Gist:
        words, names, types = [], set(), set()
        previous = ""
        for word in WORD.findall(self.scrubbed(line)):
            word = old_names.get(word, word)
            if word in self._types:
                types.add(word)
            elif word in self.names:
                names.update({word} & self._nodes)
            elif word == HIDDEN[1:-1]:
                pass
            elif CODE.fullmatch(word) or (previous in _BEFORE_CODE and _INTEGER.fullmatch(word)):
                words.append(word)
            elif not any(map(str.isdigit, word)) and any(map(str.isalpha, word)):
                words.append(word.removesuffix("s"))  # "1 node", "2 nodes"
            previous = word.lower()
        return Gist(tuple(words), frozenset(names), frozenset(types))

    def scrubbed(self, line: str) -> str:
        """Without paths, hosts, logins and credentials."""
        return redacted(line, lambda word: word in self.names or word in self._types)


def with_names_replaced(line: str, names: Mapping[str, str]) -> str:
    """Also inside longer names, such as a toolchain derives from them."""
    present = sorted((name for name in names if name in line), key=len, reverse=True)
    pattern = rf"(?<![^\W_])(?:{'|'.join(map(re.escape, present))})(?![^\W_])"
    return re.sub(pattern, lambda found: names[found[0]], line) if present else line
