"""What a failure's message and the end of its log name. That tells where to look first, and proves nothing."""

import re
from collections.abc import Iterator

from npufit.graph import Graph
from npufit.reduction.messages import WORD, ModelWords
from npufit.toolchain.interface import Outcome
from npufit.toolchain.text import lines_of

_LINES_WITH_NAMES = 120  # a compiler may print each operator of a pattern on a dozen lines
_LINES_WITH_TYPES = 8
_SHELL_SIGNALS = 128  # a shell reports a signal as this much more than its number
_SEPARATOR = re.compile(r"[^A-Za-z0-9]")
_IDENTIFIER = re.compile(r"[A-Za-z0-9]+(?:_+[A-Za-z0-9]+)+|[A-Za-z]+[a-z][A-Z]\w*")
_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SHORT_FORMS = {"average": "avg", "normalization": "norm"}
_LONGEST_PREFIX = 2  # letters by which a compiler marks its own form of an operator
_ABOUT_VERSIONS = re.compile(r"op(erator)?[ _-]?set|\bir[ _-]?version|onnx[ _-]version", re.IGNORECASE)


def named_operators(graph: Graph, outcome: Outcome) -> list[str]:
    """The operators whose name or result it mentions, the last to be mentioned first."""
    owners = {name: op.name for op in graph.ops() for name in (*op.node.outputs, op.name) if name}
    # A bare number or word may be anything, so it counts only in the message itself.
    telling = {name: owner for name, owner in owners.items() if not name.isdecimal() and not name.isalpha()}
    found = list(_owners_in(outcome.message.rpartition(" (exit status")[0] or outcome.message, owners))
    for line in reversed(lines_of(outcome.log)[-_LINES_WITH_NAMES:]):
        found += _owners_in(line, telling)
    return list(dict.fromkeys(found))


def _owners_in(line: str, owners: dict[str, str]) -> Iterator[str]:
    """A toolchain derives names by adding a suffix to ours."""
    for word in reversed(WORD.findall(line)):
        ends = [len(word), *reversed([found.start() for found in _SEPARATOR.finditer(word)])]
        name = next((word[:end] for end in ends if word[:end] in owners), None)
        if name and not (name.isdecimal() and not re.search(rf"['\"`]{name}['\"`]", line)):
            yield owners[name]


def named_types(graph: Graph, outcome: Outcome) -> set[str]:
    """The operator types that it mentions as words, or else within names such as `fuse_pad_into_avgpool`."""
    types = {op.type for op in graph.ops()}
    if exact := types.intersection(re.findall(r"[A-Za-z0-9]+", outcome.message)):
        return exact
    runs: set[str] = set()
    for line in (outcome.message, *lines_of(outcome.log)[-_LINES_WITH_TYPES:]):
        for name in _IDENTIFIER.findall(line):
            parts = [part.lower() for part in _PART.findall(name)]
            runs.update("".join(parts[at : at + size]) for at in range(len(parts)) for size in (1, 2, 3))
    runs |= {run[skip:] for run in runs for skip in range(1, _LONGEST_PREFIX + 1) if len(run) - skip > 4}
    return {name for name in types if not runs.isdisjoint(_spellings(name))}


def _spellings(op_type: str) -> set[str]:
    short = op_type.lower()
    for word, form in _SHORT_FORMS.items():
        short = short.replace(word, form)
    return {op_type.lower(), short}


def named_versions(outcome: Outcome) -> list[int] | None:
    """The numbers in a message about the opset or the file's version. None for any other message."""
    if not _ABOUT_VERSIONS.search(outcome.message):
        return None
    return [int(number) for number in re.findall(r"(?<![\d.])\d{1,2}(?!\d|\.\d)", outcome.message)]


def ending_signal(outcome: Outcome) -> int | None:
    """Also where a runner's shell has passed it on as an exit status."""
    status = outcome.exit_status or 0
    return outcome.signal or (status - _SHELL_SIGNALS if _SHELL_SIGNALS < status < 1.25 * _SHELL_SIGNALS else None)


def is_same_failure(graph: Graph, outcome: Outcome, first: Outcome) -> bool:
    """Whether it ends as `first` did, and says the same but for names and numbers. Before a signal is only chatter."""
    if outcome.status != first.status or ending_signal(outcome) != ending_signal(first):
        return False
    if first.status == "timeout" or ending_signal(first):
        return True
    words = ModelWords(graph)
    ours, theirs = words.signature(outcome.message), words.signature(first.message)
    return ours.words == theirs.words and (not theirs.types or bool(ours.types & theirs.types))
